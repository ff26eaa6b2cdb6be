"""Measures the utilization of a worker's GPU, and a trial's peak and available GPU memory."""

import threading
import time
from dataclasses import dataclass
from statistics import fmean

import pynvml
import torch

_SAMPLE_SECONDS = 0.1
_CUDA_CONTEXT_BYTES = 700_000_000  # held by a process beyond what torch reserves


@dataclass(frozen=True)
class GpuUsage:
    peak_bytes: int  # of the current trial, with its CUDA context
    available_bytes: int  # free, or held by this worker
    utilization: float  # the fraction of `seconds` in which any process ran a kernel
    seconds: float  # since the previous measurement; 0 if there is no sample


class GpuMonitor:
    """Samples in a thread for the lifetime of the worker, so the gaps between trials are measured too."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._samples: list[float] = []
        threading.Thread(target=self._sample_utilization, daemon=True).start()

    def _sample_utilization(self) -> None:
        try:
            pynvml.nvmlInit()
            handle = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(self._device).uuid}")
            while True:
                time.sleep(_SAMPLE_SECONDS)
                utilization = pynvml.nvmlDeviceGetUtilizationRates(handle).gpu / 100
                self._samples.append(utilization)
        except pynvml.NVMLError:
            return  # a MIG instance reports no utilization, and so is not shared by default

    def measure(self) -> GpuUsage:
        samples, self._samples = self._samples, []
        return GpuUsage(
            torch.cuda.max_memory_reserved(self._device) + _CUDA_CONTEXT_BYTES,
            torch.cuda.mem_get_info(self._device)[0] + torch.cuda.memory_reserved(self._device) + _CUDA_CONTEXT_BYTES,
            fmean(samples or [0]),
            len(samples) * _SAMPLE_SECONDS,
        )
