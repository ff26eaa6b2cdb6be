"""The on-disk format of a cached data set: content-addressed, and memory-mapped when loaded."""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from msa_search.data.cache import build_once
from msa_search.data.dataset import Dataset, Sequences, Split
from msa_search.data.errors import InputError


def compute_fingerprint(dataset: Dataset) -> str:
    """Depends only on the clips, so the same data in another file format has the same fingerprint."""
    hasher = hashlib.sha256()
    for name, split in sorted(dataset.splits.items()):
        hasher.update(json.dumps([name, _serialize_split(split)], sort_keys=True).encode())
        for _, sequences in sorted(split.features.items()):
            hasher.update(sequences.offsets.data)
            hasher.update(sequences.frames.reshape(-1).data)
    return hasher.hexdigest()[:16]


def save_dataset(dataset: Dataset, cache_root: Path) -> Path:
    def write_dataset(directory: Path) -> None:
        directory.mkdir()
        for name, split in dataset.splits.items():
            for modality, sequences in split.features.items():
                np.save(directory / f"{name}.{modality}.frames.npy", sequences.frames)
                np.save(directory / f"{name}.{modality}.offsets.npy", sequences.offsets)
        columns = {name: _serialize_split(split) for name, split in dataset.splits.items()}
        (directory / "clips.json").write_text(json.dumps(columns))

    return build_once(cache_root / "data" / compute_fingerprint(dataset), write_dataset)


def load_or_convert(entry: Path, convert: Callable[[], dict[str, Any]], cache_root: Path) -> dict[str, Any]:
    """The metadata that `convert` returns, cached as JSON at `entry`.

    `convert` runs if `entry` is missing, or if the data set under the metadata's `fingerprint` is.
    """

    def load_metadata() -> dict[str, Any]:
        return dict(json.loads(build_once(entry, lambda path: path.write_text(json.dumps(convert()))).read_text()))

    if not (cache_root / "data" / (metadata := load_metadata())["fingerprint"]).exists():
        entry.unlink(missing_ok=True)
        metadata = load_metadata()
    return metadata


def load_dataset(directory: Path) -> Dataset:
    def load_sequences(prefix: str) -> Sequences:
        frames = np.load(directory / f"{prefix}.frames.npy", mmap_mode="r")
        return Sequences(np.asarray(frames), np.load(directory / f"{prefix}.offsets.npy"))

    try:
        splits = {
            name: Split(
                columns["ids"],
                columns["texts"],
                np.array(columns["labels"], dtype=np.float64),
                {modality: load_sequences(f"{name}.{modality}") for modality in columns["features"]},
                {key: np.array(values, dtype=np.float64) for key, values in columns["extra"].items()},
            )
            for name, columns in json.loads((directory / "clips.json").read_text()).items()
        }
    except (OSError, ValueError, EOFError) as error:
        raise InputError(
            f"{directory}: this cache entry is corrupt ({error}); delete the directory, and it will be rebuilt"
        ) from error
    return Dataset(splits)


def _serialize_split(split: Split) -> dict[str, object]:
    return {
        "ids": split.ids,
        "texts": split.texts,
        "labels": split.labels.tolist(),
        "features": {modality: sequences.width for modality, sequences in split.features.items()},
        "extra": {key: values.tolist() for key, values in split.extra_labels.items()},
    }
