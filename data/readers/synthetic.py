"""The generated demo set. Each modality encodes the label with independent noise, so all three are informative."""

import numpy as np

from msa_search.data.dataset import Dataset, Sequences, Split

_SPLIT_SIZES = {"train": 480, "valid": 128, "test": 128}
_FEATURE_WIDTHS = {"audio": 5, "vision": 12}
_CORRUPTED_FRACTION = 0.1  # the fraction of clips in which a modality is pure noise
_OPINIONS = (  # for the labels -3 to 3
    "awful dreadful unbearable",
    "bad boring clumsy",
    "flat slow uneven",
    "average plain ordinary",
    "decent nice pleasant",
    "good moving clever",
    "superb brilliant wonderful",
)
_SUBJECTS = ("film", "plot", "acting", "music", "ending", "script", "cast", "camera work")
_PREFIXES = ("", "i think", "to be honest", "well", "you know i felt that", "all in all")


def generate_demo_dataset() -> Dataset:
    rng = np.random.default_rng(0)
    directions = {modality: rng.choice([-1.0, 1.0], width) for modality, width in _FEATURE_WIDTHS.items()}

    def generate_text(label: float) -> str:
        levels = np.clip(np.round(label + rng.normal(0, 0.9, rng.integers(1, 4))), -3, 3).astype(int)
        opinions = [rng.choice(_OPINIONS[level + 3].split()) for level in levels]
        clauses = [f"the {rng.choice(_SUBJECTS)} was {opinion}" for opinion in opinions]
        return f"{rng.choice(_PREFIXES)} {' and '.join(clauses)}".strip()

    def generate_frames(label: float, modality: str) -> np.ndarray:
        noise = rng.normal(0, 0.5, (rng.integers(4, 17), _FEATURE_WIDTHS[modality]))
        if rng.random() < _CORRUPTED_FRACTION:
            return 4 * noise
        return noise + 0.3 * (label + rng.normal(0, 0.9)) * directions[modality]

    splits = {}
    for name, size in _SPLIT_SIZES.items():
        labels = np.round(rng.uniform(-3, 3, size) * 5) / 5
        splits[name] = Split(
            [f"generated-{name}-{index}" for index in range(size)],
            [generate_text(label) for label in labels],
            labels,
            {
                modality: Sequences.join([generate_frames(label, modality) for label in labels], width)
                for modality, width in _FEATURE_WIDTHS.items()
            },
        )
    return Dataset(splits)
