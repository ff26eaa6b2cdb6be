"""The jobs that are running in this session. The ledger records only that a job has not ended."""

import time
from dataclasses import dataclass, field

from msa_search.search.executor.messages import Assignment
from msa_search.search.storage.run_state import Job


@dataclass
class Allocation:
    """The resources that were requested from Ray for a job, and the state of its worker."""

    slot: int
    resources: dict[str, float]
    trials_per_gpu: int
    shares_memory: bool
    last_update_time: float = field(default_factory=time.monotonic)  # of the request, or of the worker's last report
    has_started: bool = False
    is_hung: bool = False
    node: str = ""


@dataclass
class ActiveJob:
    job: Job
    assignment: Assignment
    epoch: int
    epoch_fraction: float = 0.0
    allocation: Allocation | None = None  # None until the host sends NextJob


type ActiveJobs = dict[str, ActiveJob]  # by job name
