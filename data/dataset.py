"""The `Dataset` type that every reader returns."""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from numpy.typing import NDArray

SPLITS = ("train", "valid", "test")
MODALITIES = ("audio", "vision")
UNSPLIT = "new"  # the split name of clips for prediction, from a file without splits
ID_SEPARATOR = "$_$"

_SPLIT_ALIASES = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["valid", "val", "validation", "dev", "development"], "valid"),
    **dict.fromkeys(["test", "testing"], "test"),
}


def parse_split_name(name: object) -> str | None:
    return _SPLIT_ALIASES.get(str(name).strip().lower())


def normalize_text(text: str) -> str:
    """Equal for texts that differ only in letter case, spacing, punctuation or Unicode form."""
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", text).casefold())


def parse_clip_id(clip_id: str) -> tuple[str, str]:
    """Parse MMSA's `video$_$clip` or the CMU SDK's `video[clip]` into (video, clip)."""
    match = re.fullmatch(r"(.*)\$_\$(.*)|(.*)\[(\d+)\]", clip_id)
    if match is None:
        return clip_id, ""
    video, clip = (group for group in match.groups() if group is not None)
    return video, clip


@dataclass(frozen=True)
class Sequences:
    """The concatenated frames of all clips, without padding. A clip with 0 frames has a missing modality."""

    frames: NDArray[np.float32]  # total frames x width
    offsets: NDArray[np.int64]  # clips + 1

    @classmethod
    def join(cls, clips: Iterable[NDArray[np.generic]], width: int) -> Self:
        clips = [clip.reshape(-1, width) for clip in clips]
        offsets = np.cumsum([0, *map(len, clips)], dtype=np.int64)
        with np.errstate(over="ignore"):
            frames = np.concatenate([np.empty((0, width)), *clips], dtype=np.float32, casting="unsafe")
        return cls(frames, offsets)

    @property
    def width(self) -> int:
        return int(self.frames.shape[1])

    @property
    def lengths(self) -> NDArray[np.int64]:
        return np.diff(self.offsets)

    def __getitem__(self, index: int) -> NDArray[np.float32]:
        return self.frames[self.offsets[index] : self.offsets[index + 1]]

    def get_blocks(self) -> list[NDArray[np.float32]]:
        """Views of `frames` with about 2**20 values each, which bounds the size of temporary copies."""
        row_count = max(1, 2**20 // self.width)
        return [self.frames[start : start + row_count] for start in range(0, len(self.frames), row_count)]

    def compute_clip_means(self) -> Sequences:
        clips = (self[index] for index in range(len(self.offsets) - 1))
        means = (clip.mean(axis=0, dtype=np.float64) if len(clip) else clip for clip in clips)
        return Sequences.join(means, self.width)

    def compute_moments(self) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """Each column's mean and standard deviation. A constant column's standard deviation is returned as 1."""
        frame_count, zeros = max(len(self.frames), 1), np.zeros(self.width)
        mean = sum((block.sum(axis=0, dtype=np.float64) for block in self.get_blocks()), zeros) / frame_count
        std = np.sqrt(sum((((block - mean) ** 2).sum(axis=0) for block in self.get_blocks()), zeros) / frame_count)
        return mean.astype(np.float32), np.where(std > 1e-6, std, 1).astype(np.float32)


@dataclass(frozen=True)
class Split:
    ids: list[str]
    texts: list[str]
    labels: NDArray[np.float64]  # NaN for an unlabelled clip
    features: dict[str, Sequences] = field(default_factory=dict)
    extra_labels: dict[str, NDArray[np.float64]] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.ids)


@dataclass
class Dataset:
    splits: dict[str, Split]
    notes: list[str] = field(default_factory=list)  # messages for the user about how the data was read
    media: dict[str, str] = field(default_factory=dict)  # clip id -> path of its video or image

    @property
    def widths(self) -> dict[str, int]:
        first_split = next(iter(self.splits.values()))
        return {name: sequences.width for name, sequences in first_split.features.items()}
