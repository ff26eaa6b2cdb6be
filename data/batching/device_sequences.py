"""The tokens or frames of a split as tensors, from which a device gathers batches by clip index."""

import numpy as np
import torch
from numpy.typing import NDArray

from msa_search.data.batching.batch import Indices

_MAX_FREE_MEMORY_FRACTION = 0.25  # of a GPU, for one modality of one split


class DeviceSequences:
    """Concatenated sequences in device memory. On a CPU, `values` shares the memory-mapped cache file."""

    def __init__(self, values: NDArray[np.generic], offsets: Indices, device: torch.device) -> None:
        self.host_values = values
        if not len(values):  # padding reads index 0
            values = np.zeros((1, *values.shape[1:]), dtype=values.dtype)
        self.values = torch.from_dlpack(values).to(device)  # from_numpy warns about a read-only array
        self.host_lengths = np.diff(offsets)
        self.max_length = max(1, int(self.host_lengths.max(initial=0)))
        self.starts = torch.tensor(offsets[:-1], device=device)
        self.lengths = torch.tensor(self.host_lengths, device=device)

    def stage_clips(self, indices: Indices) -> None:
        """Make the clips at `indices` available to the next gather. A no-op here, since all clips are on the device."""


class StagedSequences(DeviceSequences):
    """Sequences that stay in host memory. `values` buffers the clips of one step, at most `max_clips`."""

    def __init__(self, values: NDArray[np.generic], offsets: Indices, device: torch.device, max_clips: int) -> None:
        capacity = int(np.sort(np.diff(offsets))[-max_clips:].sum())
        super().__init__(np.zeros((capacity, *values.shape[1:]), dtype=values.dtype), offsets, device)
        self.host_values, self._offsets = values, offsets
        is_cuda = device.type == "cuda"
        self._pinned_values = torch.zeros_like(self.values, device="cpu", pin_memory=is_cuda)
        self._pinned_starts = torch.zeros_like(self.starts, device="cpu", pin_memory=is_cuda)
        self._copy_event = torch.cuda.Event() if is_cuda else None

    def stage_clips(self, indices: Indices) -> None:
        if self._copy_event:
            self._copy_event.synchronize()  # the previous copy may still be reading the pinned buffers
        lengths = self.host_lengths[indices]
        frame_count = int(lengths.sum())
        clips = [self.host_values[self._offsets[index] : self._offsets[index + 1]] for index in indices]
        np.concatenate(clips, out=self._pinned_values.numpy()[:frame_count])
        self._pinned_starts.numpy()[indices] = lengths.cumsum() - lengths
        self.values[:frame_count].copy_(self._pinned_values[:frame_count], non_blocking=True)
        self.starts.copy_(self._pinned_starts, non_blocking=True)
        if self._copy_event:
            self._copy_event.record()


def fits_on_device(byte_count: int, device: torch.device) -> bool:
    return device.type != "cuda" or byte_count <= _MAX_FREE_MEMORY_FRACTION * torch.cuda.mem_get_info(device)[0]
