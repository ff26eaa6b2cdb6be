"""The action after each kind of failure, and the limit on consecutive failures."""

import pytest

from msa_search.search.exceptions import SearchFailed
from msa_search.search.executor.driver.retry_policy import FailureStreak, RetryAction, choose_retry_action
from msa_search.search.executor.messages import JobFailure
from msa_search.search.storage.records import FailureKind
from msa_search.search.storage.run_state import Job, get_job_name
from support import patch_training, read_records, read_table, write_space

RETRY, EXCLUSIVE, FAIL = RetryAction.RETRY, RetryAction.RETRY_EXCLUSIVE, RetryAction.FAIL
# By kind and `shares_memory`, the actions after a job's first four failures of that kind.
ERROR_ACTIONS = {
    (FailureKind.EXCEPTION, False): [RETRY, FAIL, FAIL, FAIL],
    (FailureKind.EXCEPTION, True): [RETRY, FAIL, FAIL, FAIL],
    (FailureKind.OUT_OF_MEMORY, False): [RETRY, FAIL, FAIL, FAIL],
    (FailureKind.OUT_OF_MEMORY, True): [EXCLUSIVE] * 4,
}
WORKER_LOSS_ACTIONS = {
    (FailureKind.WORKER_OUT_OF_MEMORY, False): [RETRY, RETRY, RETRY, FAIL],
    (FailureKind.WORKER_OUT_OF_MEMORY, True): [EXCLUSIVE] * 4,
    (FailureKind.WORKER_DIED, False): [RETRY, RETRY, RETRY, FAIL],
    (FailureKind.WORKER_DIED, True): [RETRY, EXCLUSIVE, EXCLUSIVE, FAIL],
    (FailureKind.WORKER_HUNG, False): [RETRY, RETRY, RETRY, FAIL],
    (FailureKind.WORKER_HUNG, True): [RETRY, EXCLUSIVE, EXCLUSIVE, FAIL],
    (FailureKind.WORKER_START_FAILED, False): [RETRY, RETRY, RETRY, FAIL],
    (FailureKind.WORKER_START_FAILED, True): [RETRY, EXCLUSIVE, EXCLUSIVE, FAIL],
}


def test_tables_cover_every_failure_kind():
    assert {kind for kind, _ in ERROR_ACTIONS | WORKER_LOSS_ACTIONS} == set(FailureKind)


@pytest.mark.parametrize("lost_worker_count", [0, 4])
@pytest.mark.parametrize(("kind", "shares_memory"), ERROR_ACTIONS)
def test_action_after_an_error_depends_on_error_count(kind, shares_memory, lost_worker_count):
    actions = [choose_retry_action(kind, shares_memory, count, lost_worker_count) for count in range(4)]
    assert actions == ERROR_ACTIONS[kind, shares_memory]


@pytest.mark.parametrize("error_count", [0, 2])
@pytest.mark.parametrize(("kind", "shares_memory"), WORKER_LOSS_ACTIONS)
def test_action_after_a_worker_loss_depends_on_lost_worker_count(kind, shares_memory, error_count):
    actions = [choose_retry_action(kind, shares_memory, error_count, count) for count in range(1, 5)]
    assert actions == WORKER_LOSS_ACTIONS[kind, shares_memory]


def add_failure(streak, trial, reason="ValueError", kind=FailureKind.EXCEPTION, seed=None, changes=None):
    purpose = "ablation" if changes else "search" if seed is None else "confirmation"
    job = Job(get_job_name(trial, seed, changes), purpose, trial, seed, changes or {}, "mae")
    streak.record_failure(job, JobFailure(kind, reason, ""))


@pytest.mark.parametrize(
    "failures",
    [
        pytest.param([{"trial": trial} for trial in range(3)], id="same reason"),
        pytest.param([{"trial": trial, "reason": f"size {trial * 7.5}"} for trial in range(3)], id="different numbers"),
        pytest.param([{"trial": 1, "seed": 1, "changes": {"width": width}} for width in range(3)], id="ablation rows"),
        pytest.param(
            [
                {"trial": 0, "reason": "CUDA", "kind": FailureKind.OUT_OF_MEMORY},
                {"trial": 1, "reason": "killed", "kind": FailureKind.WORKER_OUT_OF_MEMORY},
                {"trial": 2, "reason": "CPU", "kind": FailureKind.OUT_OF_MEMORY},
            ],
            id="out of memory with different reasons",
        ),
    ],
)
def test_third_consecutive_configuration_with_the_same_cause_stops_the_search(failures):
    streak = FailureStreak()
    add_failure(streak, **failures[0])
    add_failure(streak, **failures[1])
    with pytest.raises(SearchFailed, match="--retry-failed"):
        add_failure(streak, **failures[2])


@pytest.mark.parametrize("changes", [None, {"width": 8}], ids=["confirmation", "ablation"])
def test_seeds_of_one_configuration_count_once(changes):
    streak = FailureStreak()
    for seed in range(5):
        add_failure(streak, 1, seed=seed, changes=changes)


def test_different_cause_restarts_the_count():
    streak = FailureStreak()
    for trial, reason in enumerate(["KeyError", "KeyError", "OSError", "KeyError", "KeyError"]):
        add_failure(streak, trial, reason)
    with pytest.raises(SearchFailed, match="KeyError"):
        add_failure(streak, 5, "KeyError")


def test_reset_restarts_the_count():
    streak = FailureStreak()
    add_failure(streak, 0)
    add_failure(streak, 1)
    streak.reset()
    add_failure(streak, 2)
    add_failure(streak, 3)
    with pytest.raises(SearchFailed):
        add_failure(streak, 4)


def test_successful_trial_restarts_the_count(msa, monkeypatch):
    def make_curve(values):
        if read_records("run", "start")[-1]["job"] != "trial-2":
            raise KeyError("missing")
        return [0.5] * 3

    patch_training(monkeypatch, make_curve)
    write_space(trials=5)
    msa("--space", "space.yaml", "--out", "run", "--confirm", 0)
    assert read_table("run", "trials").state.tolist() == ["failed", "failed", "complete", "failed", "failed"]
