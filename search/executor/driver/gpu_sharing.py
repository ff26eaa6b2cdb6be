"""Chooses how many trials share a GPU, from the workers' measurements."""

import math

from msa_search.models.runtime.gpu_monitor import GpuUsage

MAX_TRIALS_PER_GPU = 6
_MEMORY_HEADROOM = 1.25
_TARGET_UTILIZATION = 0.9
_WINDOW_SECONDS = 2.0  # of utilization samples per slot, for each update of the limit


class GpuSharing:
    """Starts with one trial per GPU, and adds trials while utilization is below the target and memory suffices."""

    def __init__(self) -> None:
        self._utilization_limit, self._failure_limit = 1, MAX_TRIALS_PER_GPU
        self._required_bytes, self._available_bytes = 1.0, math.inf
        self._warm_slots: set[int] = set()
        self._busy_seconds = self._window_seconds = 0.0

    @property
    def trials_per_gpu(self) -> int:
        memory_limit = self._available_bytes / self._required_bytes
        return max(1, int(min(self._utilization_limit, self._failure_limit, memory_limit)))

    def record_memory(self, usage: GpuUsage, is_only_trial: bool) -> None:
        """Free memory counts only while no other trial of the search shares the GPU."""
        self._required_bytes = max(self._required_bytes, _MEMORY_HEADROOM * usage.peak_bytes)
        if is_only_trial:
            self._available_bytes = min(self._available_bytes, usage.available_bytes)

    def record_utilization(self, usage: GpuUsage, slot: int, slot_count: int, trials_per_gpu: int) -> None:
        """`usage` must be measured with all `slot_count` slots occupied. Worker startup is excluded."""
        self._warm_slots.add(slot)
        if not self._warm_slots.issuperset(range(slot_count)):
            return
        self._busy_seconds += usage.utilization * usage.seconds
        self._window_seconds += usage.seconds
        if self._window_seconds < _WINDOW_SECONDS * slot_count:
            return
        utilization = max(0.01, self._busy_seconds / self._window_seconds)
        self._busy_seconds = self._window_seconds = 0.0
        if utilization < _TARGET_UTILIZATION:
            self._utilization_limit = math.ceil(trials_per_gpu * _TARGET_UTILIZATION / utilization)

    def record_out_of_memory(self, trials_per_gpu: int) -> None:
        self._failure_limit = max(1, min(self._failure_limit, trials_per_gpu - 1))
