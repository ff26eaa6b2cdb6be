"""A model's input batch, which `loader.py` builds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Indices = NDArray[np.int64]


def bucket_by_length(lengths: Indices) -> list[Indices]:
    """Split the clips into at most three buckets of similar length, which need less padding than one batch."""
    bucket_ids = (lengths[:, None] <= lengths.max() * np.array([0.3, 0.55])).sum(1)
    return [np.flatnonzero(bucket_ids == bucket_id) for bucket_id in np.unique(bucket_ids)]


@dataclass(frozen=True)
class LengthBuckets:
    """A batch's tokens as one padded grid per bucket of clips. The cells of all grids are concatenated."""

    clip_order: Tensor | None  # B, the clip indices sorted by bucket; None if there is a single bucket
    cell_tokens: Tensor  # the token index of each cell
    token_cells: Tensor  # N, the cell index of each token
    masks: tuple[Tensor, ...]  # per bucket, clips x max_tokens; true in cells that contain a non-padding token

    def pad_tokens(self, rows: Tensor) -> list[Tensor]:
        """N x d -> per bucket, clips x max_tokens x d."""
        cells = rows.index_select(0, self.cell_tokens)
        parts = [cells] if self.clip_order is None else cells.split([mask.numel() for mask in self.masks])
        return [part.unflatten(0, mask.shape) for part, mask in zip(parts, self.masks, strict=True)]

    def pack_tokens(self, grids: Sequence[Tensor]) -> Tensor:
        cells = [grid.flatten(0, 1) for grid in grids]
        return (cells[0] if self.clip_order is None else torch.cat(cells)).index_select(0, self.token_cells)

    def split_clips(self, rows: Tensor) -> Sequence[Tensor]:
        """B x ... -> the rows of each bucket's clips."""
        if self.clip_order is None:
            return [rows]
        return rows.index_select(0, self.clip_order).split([len(mask) for mask in self.masks])

    def merge_clips(self, parts: Sequence[Tensor]) -> Tensor:
        if self.clip_order is None:
            return parts[0]
        return torch.cat(list(parts)).index_select(0, self.clip_order.argsort())


@dataclass(frozen=True)
class Text:
    """The concatenated tokens of B clips (N, with trailing padding), and their indices in a B x T grid."""

    tokens: Tensor  # N
    positions: Tensor  # N, within the clip
    grid: Tensor  # B x T, the token index of each cell
    mask: Tensor  # B x T, true in cells that contain a non-padding token
    buckets: LengthBuckets

    def to_grid(self, rows: Tensor) -> Tensor:
        """N x d -> B x T x d. Cells outside `mask` contain copies of other rows."""
        return rows.index_select(0, self.grid.view(-1)).unflatten(0, self.grid.shape)

    def first(self, rows: Tensor) -> Tensor:
        """Each clip's [CLS] row."""
        return rows.index_select(0, self.grid[:, 0])

    def mean(self, rows: Tensor) -> Tensor:
        return (self.to_grid(rows) * self.mask[..., None]).sum(1) / self.mask.sum(1, keepdim=True)


@dataclass(frozen=True)
class Frames:
    values: Tensor  # B x T x width, zero-padded on the right
    lengths: Tensor  # B, 0 if the clip's modality is missing
    host_lengths: Indices | None  # None in a static batch: a replayed CUDA graph would keep a stale value


@dataclass(frozen=True)
class Batch:
    clips: Tensor  # B, each clip's index in its split
    text: Text
    features: Mapping[str, Frames]
    labels: Tensor | None  # in training only
    extra_labels: Mapping[str, Tensor]  # in training only

    def __len__(self) -> int:
        return len(self.clips)

    def get_modality_mask(self, modalities: Sequence[str]) -> Tensor:
        """len(modalities) x B, true where the clip has the modality."""
        return torch.stack([self.text.mask[:, 0] if m == "text" else self.features[m].lengths > 0 for m in modalities])
