"""Device selection, compute precision and memory management."""

import ctypes
import gc
import platform

import psutil
import torch

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h


def get_default_device(use_gpu: bool = True) -> torch.device:
    return torch.device("cuda" if use_gpu and torch.cuda.is_available() else "cpu")


def get_device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return str(torch.cpu.get_capabilities().get("cpu_name") or platform.machine())


def has_native_bf16(device: torch.device) -> bool:
    """Emulated bf16 is slower than fp32."""
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    features = torch.cpu.get_capabilities()
    return bool(features.get("avx512_bf16") or features.get("amx_bf16"))


def resolve_precision(precision: str, device: torch.device) -> str:
    return precision if precision != "auto" else "bf16" if has_native_bf16(device) else "fp32"


def get_compute_dtype(precision: str, device: torch.device) -> torch.dtype:
    return torch.bfloat16 if resolve_precision(precision, device) == "bf16" else torch.float32


def configure_allocator() -> None:
    """Make glibc reuse freed blocks. By default each large tensor gets a new mapping, which causes page faults."""
    # THP_MEM_ALLOC_ENABLE stays unset: its page-aligned blocks fragment this heap, which then grows at every step.
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def release_memory(device: torch.device, trim_heap: bool) -> None:
    """Free the memory of previous trials. `trim_heap` also returns it to the OS, for measuring the resident size."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
    elif trim_heap and platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def get_memory_usage(device: torch.device) -> int:
    """In bytes: the peak reserved memory on a GPU, or else the resident size, which includes freed heap blocks."""
    return int(torch.cuda.max_memory_reserved(device) if device.type == "cuda" else psutil.Process().memory_info().rss)
