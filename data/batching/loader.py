"""Gathers batches on the device. Every shape is computed on the host, so no step waits for a GPU."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from msa_search.data.batching.batch import Batch, Frames, Indices, LengthBuckets, Text, bucket_by_length
from msa_search.data.batching.device_sequences import DeviceSequences
from msa_search.data.dataset import Split
from msa_search.data.preprocessing import Preprocessing

MAX_EVAL_BATCH_SIZE = 256
_MIN_EVAL_BATCH_SIZE = 64
_EVAL_CELL_COUNT = 2**14  # clips x max_tokens of a static evaluation batch
# oneDNN, which is used with AVX-512, compiles a kernel per shape, so it gets a larger token multiple.
_TOKEN_MULTIPLE = 16 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 4
_MIN_STATIC_TOKENS = 64
_STATIC_TOKENS_PER_CLIP = 4  # the granularity of a static token count


class Padding(NamedTuple):
    """The sizes that a batch is padded to."""

    token_count: int
    max_tokens: int
    frame_counts: tuple[int, ...]  # in the order of `Loader.features`


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def _next_power_of_two(value: int) -> int:
    return 1 << (value - 1).bit_length()


class Loader:
    """A tokenised split, with the features that one model reads.

    A `static` loader pads to a few shapes, and its batches depend on the host only through their shape, as a CUDA
    graph requires. Otherwise a batch is padded to its own longest clip, and a CPU also buckets it by length.
    """

    def __init__(
        self,
        split: Split,
        tokens: DeviceSequences,
        features: Mapping[str, DeviceSequences],
        static: bool = False,
        preprocessing: Preprocessing = Preprocessing(),
    ) -> None:
        self.split, self.tokens, self.features, self.static = split, tokens, features, static
        self.device, self.preprocessing = tokens.values.device, preprocessing
        self.labels, *extra_labels = (
            torch.tensor(preprocessing.standardize_labels(values), dtype=torch.float32, device=self.device)
            for values in (split.labels, *split.extra_labels.values())
        )
        self.extra_labels = dict(zip(split.extra_labels, extra_labels, strict=True))

    def shuffle_indices(self, batch_size: int, rng: np.random.Generator) -> list[Indices]:
        """A final batch of one clip, which has no batch statistics, is merged into the previous batch."""
        clip_count = len(self.split)
        return np.split(rng.permutation(clip_count), range(batch_size, clip_count - (batch_size > 1), batch_size))

    def get_eval_indices(self) -> list[Indices]:
        """Batches of all clips, sorted by length to minimize padding."""
        batch_size = _MIN_EVAL_BATCH_SIZE
        if self.static:
            batch_size = min(MAX_EVAL_BATCH_SIZE, max(batch_size, _EVAL_CELL_COUNT // self.tokens.max_length))
        order = np.argsort(self.tokens.host_lengths, kind="stable")
        return np.split(order, range(batch_size, len(order), batch_size))

    def load_batch(self, indices: Indices, is_labelled: bool = True) -> Batch:
        self.stage_clips(indices)
        return self.gather(self.upload_indices([indices])[0], indices, self.get_padding([indices]), is_labelled)

    def upload_indices(self, index_arrays: Sequence[Indices]) -> Sequence[Tensor]:
        """Copy `index_arrays` to the device in one transfer."""
        concatenated = torch.from_numpy(np.concatenate(index_arrays)).to(self.device, non_blocking=True)
        return concatenated.split([len(indices) for indices in index_arrays])

    def stage_clips(self, indices: Indices) -> None:
        for sequences in self.features.values():
            sequences.stage_clips(indices)

    def get_padding(self, batches: Sequence[Indices]) -> Padding:
        """A padding that is large enough for each of `batches`."""
        indices = np.concatenate(batches)
        token_count = max(int(self.tokens.host_lengths[batch].sum()) for batch in batches)
        max_tokens = int(self.tokens.host_lengths[indices].max())
        frame_counts = [max(1, int(sequences.host_lengths[indices].max())) for sequences in self.features.values()]
        if not self.static:
            return Padding(_round_up(token_count, _TOKEN_MULTIPLE), max_tokens, tuple(frame_counts))
        token_multiple = max(_MIN_STATIC_TOKENS, _STATIC_TOKENS_PER_CLIP * _next_power_of_two(max(map(len, batches))))
        max_tokens = min(max(_MIN_STATIC_TOKENS, _next_power_of_two(max_tokens)), _round_up(self.tokens.max_length, 8))
        # All modalities share one divisor of their maximum length, which keeps the number of shapes small.
        max_lengths = [sequences.max_length for sequences in self.features.values()]
        divisor = next(
            divisor
            for divisor in (4, 2, 1)
            if all(
                count <= -(-max_length // divisor) for count, max_length in zip(frame_counts, max_lengths, strict=True)
            )
        )
        return Padding(
            _round_up(token_count, token_multiple),
            max_tokens,
            tuple(-(-max_length // divisor) for max_length in max_lengths),
        )

    def gather(self, indices: Tensor, host_indices: Indices, padding: Padding, is_labelled: bool) -> Batch:
        """The batch of the staged clips at `indices`. A static loader does not read `host_indices`."""
        features = {}
        for (name, sequences), frame_count in zip(self.features.items(), padding.frame_counts, strict=True):
            lengths, frame_indices = sequences.lengths[indices], self._arange(frame_count)
            mask = frame_indices < lengths[:, None]
            row_indices = (sequences.starts[indices][:, None] + frame_indices) * mask
            values = (
                sequences.values.index_select(0, row_indices.view(-1))
                .unflatten(0, row_indices.shape)
                .mul_(mask[..., None])
            )
            features[name] = Frames(values, lengths, None if self.static else sequences.host_lengths[host_indices])
        return Batch(
            indices,
            self._gather_text(indices, host_indices, padding),
            features,
            self.labels[indices] if is_labelled else None,
            {name: values[indices] for name, values in self.extra_labels.items() if is_labelled},
        )

    def _gather_text(self, indices: Tensor, host_indices: Indices, padding: Padding) -> Text:
        lengths, columns = self.tokens.lengths[indices], self._arange(padding.max_tokens)
        ends = lengths.cumsum(0)
        starts, mask = ends - lengths, columns < lengths[:, None]
        # Padding cells index different rows, to avoid contention between the backward pass's atomic adds.
        grid = (starts[:, None] + columns) % padding.token_count
        token_indices = self._arange(padding.token_count).minimum(ends[-1] - 1)  # padding repeats the last token
        clip_indices = torch.searchsorted(ends, token_indices, right=True)
        positions = token_indices - starts[clip_indices]
        tokens = self.tokens.values[self.tokens.starts[indices][clip_indices] + positions]
        if self.static or self.device.type != "cpu":  # on a GPU, more kernel launches cost more than the padding
            buckets = LengthBuckets(None, grid.view(-1), clip_indices * padding.max_tokens + positions, (mask,))
        else:
            buckets = _bucket_text(self.tokens.host_lengths[host_indices], grid, mask, clip_indices, positions)
        return Text(tokens, positions, grid, mask, buckets)

    def _arange(self, size: int) -> Tensor:
        return torch.arange(size, device=self.device)


def _bucket_text(
    lengths: Indices, grid: Tensor, mask: Tensor, clip_indices: Tensor, positions: Tensor
) -> LengthBuckets:
    buckets = bucket_by_length(lengths)
    clip_order, widths = np.concatenate(buckets), [lengths[bucket].max() for bucket in buckets]
    clip_widths = np.repeat(widths, [len(bucket) for bucket in buckets])
    first_cells = torch.from_numpy((clip_widths.cumsum() - clip_widths)[clip_order.argsort()])
    return LengthBuckets(
        torch.from_numpy(clip_order) if len(buckets) > 1 else None,
        torch.cat([grid[bucket, :width].flatten() for bucket, width in zip(buckets, widths, strict=True)]),
        first_cells[clip_indices] + positions,
        tuple(mask[bucket, :width] for bucket, width in zip(buckets, widths, strict=True)),
    )
