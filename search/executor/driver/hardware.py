"""Detects this machine's cores, memory and GPUs, within the limits of SLURM and cgroups."""

import math
import os
import platform
import re
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

import psutil
import torch

from msa_search.data.errors import InputError
from msa_search.data.formatting import format_count
from msa_search.models.runtime.device import get_device_name
from msa_search.search.executor.protocol import get_build_id

_LIBRARIES = ("torch", "transformers", "ray", "optuna", "numpy")


@dataclass(frozen=True)
class Machine:
    cores: int
    memory: int
    gpu_ids: Sequence[str]  # entries for CUDA_VISIBLE_DEVICES
    description: str


def detect_machine(use_gpus: bool = True) -> Machine:
    cores = _count_cores()
    gpu_ids = _find_gpus() if use_gpus and torch.cuda.is_available() else []
    if use_gpus and not gpu_ids and _has_nvidia_gpu():
        raise InputError(
            f"this machine has an NVIDIA GPU that torch {torch.__version__} cannot use; install a CUDA build of torch "
            "that matches the driver, or train on the CPU with --gpus-per-trial 0"
        )
    slurm_limits = [
        *_read_environment_limit("SLURM_MEM_PER_NODE", 2**20),
        *_read_environment_limit("SLURM_MEM_PER_CPU", cores * 2**20),
    ]
    memory = min([psutil.virtual_memory().total, *_read_cgroup_limits("memory.max"), *slurm_limits])
    processor = f"{format_count(cores, 'core')} of {get_device_name(torch.device('cpu'))}"
    description = f"{len(gpu_ids)} x {torch.cuda.get_device_name(0)}, {processor}" if gpu_ids else processor
    return Machine(cores, memory, gpu_ids, description)


def _find_gpus() -> list[str]:
    """Creates no CUDA context, so it takes no GPU memory."""
    with warnings.catch_warnings(action="ignore"):  # torch's long warning duplicates the error of `_check_architecture`
        for index in range(torch.cuda.device_count()):
            _check_architecture(index)
    entries = [entry.strip() for entry in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if entry.strip()]
    if entries and all(entry.startswith("MIG-") for entry in entries):
        return entries  # CUDA counts only one MIG instance per process
    return entries[: torch.cuda.device_count()] or [str(index) for index in range(torch.cuda.device_count())]


def _check_architecture(index: int) -> None:
    major, minor = torch.cuda.get_device_capability(index)
    versions = [int(match[0]) for name in torch.cuda.get_arch_list() if (match := re.search(r"(?<=^sm_)\d+", name))]
    if versions and 10 * major + minor < min(versions):
        release = torch.__version__.partition("+")[0]
        raise InputError(
            f"torch {torch.__version__} has no kernels for GPU {index}, a {torch.cuda.get_device_name(index)} of "
            f"compute capability {major}.{minor}; install the CUDA 12.6 build (uv pip install --reinstall "
            f"torch=={release} --index-url https://download.pytorch.org/whl/cu126), or pass --gpus-per-trial 0"
        )


def get_versions() -> dict[str, str]:
    return {
        "msa-search": get_build_id(),
        "python": platform.python_version(),
        **{name: version(name) for name in _LIBRARIES},
    }


def _count_cores() -> int:
    limits = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    if quota := _read_cgroup_limits("cpu.max"):
        limits.append(math.ceil(quota[0] / quota[1]))
    limits += _read_environment_limit("SLURM_CPUS_PER_TASK") or _read_environment_limit("SLURM_CPUS_ON_NODE")
    return min(limits)


def _read_environment_limit(variable: str, unit: int = 1) -> list[int]:
    text = os.environ.get(variable, "")
    return [int(text) * unit] if text.isdigit() and int(text) else []


def _read_cgroup_limits(name: str) -> list[int]:
    with suppress(OSError, ValueError):  # no cgroup, or "max"
        return [int(value) for value in Path("/sys/fs/cgroup", name).read_text().split()]
    return []


def _has_nvidia_gpu() -> bool:
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    # A SLURM job without GPUs still sees the node's device files.
    is_cpu_slurm_job = visible_devices is None and "SLURM_JOB_ID" in os.environ
    is_hidden = visible_devices in ("", "-1", "NoDevFiles") or is_cpu_slurm_job
    return not is_hidden and any(Path("/dev").glob("nvidia[0-9]*"))
