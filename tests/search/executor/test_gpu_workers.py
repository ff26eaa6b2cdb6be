"""GPU handling in the driver and the worker. These tests need no GPU."""

import pytest

from msa_search.models.training.executors import EagerExecutor
from msa_search.search.executor.driver.coordinator import Coordinator
from msa_search.search.executor.worker import job_runner
from support import make_convex_curve, patch_training, read_records, write_space

SEARCH_ARGS = ("--space", "space.yaml", "--out", "run", "--confirm", 0)


@pytest.mark.parametrize(
    "message", ["cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", "CUBLAS_STATUS_ALLOC_FAILED"]
)
def test_library_allocation_failure_is_classified_as_out_of_memory(msa, monkeypatch, message):
    def raise_allocation_error(self, job, device):
        raise RuntimeError(message)

    monkeypatch.setattr(job_runner.JobRunner, "_train", raise_allocation_error)
    write_space(trials=1)
    msa(*SEARCH_ARGS, expect=1)
    assert read_records("run", "end")[0]["reason"].startswith("out of memory")


def test_eager_fallback_is_reported_once(msa, monkeypatch):
    def raise_capture_error(self, *windows):
        raise RuntimeError("capture failed")

    monkeypatch.setattr(EagerExecutor, "prepare", raise_capture_error)
    write_space(trials=2)
    assert msa(*SEARCH_ARGS).out.count("without CUDA graphs, which is slower (RuntimeError: capture failed)") == 1


def test_concurrency_is_limited_to_quarter_of_budget_while_sampling(msa, monkeypatch):
    limits, start_next_job = [], Coordinator.start_next_job

    def record_limit(coordinator):
        limits.append(coordinator.get_concurrency_limit())
        return start_next_job(coordinator)

    monkeypatch.setattr(Coordinator, "start_next_job", record_limit)
    patch_training(monkeypatch, make_convex_curve)
    write_space(trials=40)
    msa(*SEARCH_ARGS)
    assert set(limits[:40]) == {10} and limits[-1] is None


def test_zero_valued_option_before_subcommand_is_rejected(msa):
    assert "options precede the command" in msa("--gpus-per-trial", 0, "ablate", "run", expect=2).err
