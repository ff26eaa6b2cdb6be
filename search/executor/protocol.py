"""The messages between the driver and the Ray host process. The host does not import torch."""

import hashlib
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path

MAX_SLOTS = 1024


def get_slot_resource(slot: int) -> str:
    """A private Ray has these resources instead of CPUs and GPUs, which the driver assigns itself."""
    return f"msa_search_slot_{slot}"


@cache
def get_build_id() -> str:
    """The package version and a digest of the training code, since two checkouts can have the same version."""
    root = Path(__file__).parents[2]
    sources = sorted(path for package in ("data", "models", "search") for path in (root / package).rglob("*.py"))
    return f"{version('msa-search')}+{hashlib.sha256(b''.join(map(Path.read_bytes, sources))).hexdigest()[:8]}"


@dataclass(frozen=True)
class HostConfig:
    """The driver's first message."""

    address: str | None  # None starts a private Ray
    slot_count: int  # of a private Ray
    prestarted_workers: int  # how many workers a private Ray starts in advance, and at most concurrently
    temp_directory: Path
    worker_class: str  # the class that runs jobs, as module:name


@dataclass(frozen=True)
class Node:
    id: str
    name: str
    cpus: int
    gpus: int
    build: str


@dataclass(frozen=True)
class JobRequest:
    job: str
    assignment: bytes  # pickled; a worker unpickles it only after checking that its build ID equals the driver's
    resources: dict[str, float]


# Each of the host's messages gets one reply.


@dataclass(frozen=True)
class Poll:
    """The reply lists the jobs to cancel: a running job's worker is killed, and a pending job is dequeued."""

    nodes: list[Node] | None  # None for a private Ray


@dataclass(frozen=True)
class NextJob:
    """The reply is a JobRequest, or None if no job can start."""


@dataclass(frozen=True)
class JobUpdate:
    """The reply is whether the job continues."""

    job: str
    node: str
    report: bytes | None  # a pickled WorkerReport; None when the job starts


@dataclass(frozen=True)
class WorkerLost:
    job: str
    cause: str


@dataclass(frozen=True)
class JobCancelled:
    job: str


@dataclass(frozen=True)
class HostError:
    """A fatal error in the host process."""

    reason: str


HostMessage = Poll | NextJob | JobUpdate | WorkerLost | JobCancelled | HostError
