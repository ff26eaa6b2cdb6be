"""The messages between the driver and a worker."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from msa_search.models.registry import ModelRef
from msa_search.models.runtime.gpu_monitor import GpuUsage
from msa_search.models.settings import Facts, Values
from msa_search.models.training.data_module import CachePaths
from msa_search.models.training.trainer import EpochResult
from msa_search.search.storage.records import Environment, FailureKind, Outcome


@dataclass(frozen=True)
class Assignment:
    job: str
    model: ModelRef
    values: Values
    metric: str
    label_scale: str | None
    auto_precision: str | None  # the required result of `train.precision: auto`; None until a job has resolved it
    cache_paths: CachePaths
    fingerprints: Mapping[str, str]
    facts: Facts
    marker_path: Path  # exists on a node only if that node has the run directory on a shared filesystem
    previous_checkpoint: Path | None
    checkpoint: Path  # unique per attempt, like `weights_directory`, so a stale worker cannot overwrite a newer file
    recorded_epoch_count: int
    should_predict: bool  # whether the job returns an Outcome; true for every seeded job
    weights_directory: Path | None  # for the weights at the best epoch; None if they are not saved
    thread_count: int
    gpu: bool = False
    gpu_id: str | None = None  # an entry of CUDA_VISIBLE_DEVICES; None if Ray has selected the GPU


@dataclass(frozen=True)
class EpochProgress:
    epoch: int
    fraction: float
    gpu_usage: GpuUsage | None = None


@dataclass(frozen=True)
class EpochDone:
    epoch: EpochResult
    is_last: bool
    gpu_usage: GpuUsage | None = None


@dataclass(frozen=True)
class JobFinished:
    outcome: Outcome | None = None
    divergence_reason: str = ""  # empty unless training diverged


@dataclass(frozen=True)
class JobFailure:
    kind: FailureKind
    reason: str
    trace: str


@dataclass(frozen=True)
class Notice:
    text: str


@dataclass(frozen=True)
class FatalError:
    """An error outside the trial, such as a full disk, that stops the search."""

    reason: str


WorkerReport = Environment | EpochProgress | EpochDone | JobFinished | JobFailure | Notice | FatalError
