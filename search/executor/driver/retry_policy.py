"""Decides whether a failed job is retried, retried with exclusive resources, or recorded as failed."""

import re
from enum import Enum, auto

from msa_search.search.exceptions import SearchFailed
from msa_search.search.executor.messages import JobFailure
from msa_search.search.storage.records import FailureKind
from msa_search.search.storage.run_state import Job, get_job_name

_MAX_ERRORS = 2
_MAX_LOST_WORKERS = 4  # higher than _MAX_ERRORS, since an external process can kill the worker of a valid job
_LOST_WORKERS_BEFORE_EXCLUSIVE = 2  # the kernel gives no reason when it kills a process for memory
_MAX_CONSECUTIVE_FAILURES = 3


class RetryAction(Enum):
    RETRY = auto()
    RETRY_EXCLUSIVE = auto()  # on a whole GPU, or a whole machine
    FAIL = auto()


def choose_retry_action(
    kind: FailureKind, shares_memory: bool, error_count: int, lost_worker_count: int
) -> RetryAction:
    """`error_count` excludes this failure. `lost_worker_count` includes it, if it is a worker loss."""
    if kind.is_out_of_memory and shares_memory:
        return RetryAction.RETRY_EXCLUSIVE
    if not kind.is_worker_loss:
        return RetryAction.RETRY if error_count + 1 < _MAX_ERRORS else RetryAction.FAIL
    if lost_worker_count >= _MAX_LOST_WORKERS:
        return RetryAction.FAIL
    if shares_memory and lost_worker_count >= _LOST_WORKERS_BEFORE_EXCLUSIVE:
        return RetryAction.RETRY_EXCLUSIVE
    return RetryAction.RETRY


class FailureStreak:
    """Stops a search in which consecutive configurations fail for the same cause."""

    def __init__(self) -> None:
        self._cause = ""
        self._configurations: set[str] = set()

    def reset(self) -> None:
        self._configurations.clear()

    def record_failure(self, job: Job, failure: JobFailure) -> None:
        # Sizes and shapes in a message vary from trial to trial.
        cause = FailureKind.OUT_OF_MEMORY if failure.kind.is_out_of_memory else re.sub(r"[\d.]+", "", failure.reason)
        if cause != self._cause:
            self.reset()
        self._cause = cause
        self._configurations.add(get_job_name(job.trial, 0, job.settings if job.purpose == "ablation" else None))
        if len(self._configurations) >= _MAX_CONSECUTIVE_FAILURES:
            raise SearchFailed(
                f"{_MAX_CONSECUTIVE_FAILURES} trials in a row failed with {failure.reason}; the ledger's `crash` lines "
                "hold the tracebacks. Fix the cause, and resume with --retry-failed"
            )
