import psutil
import pytest
import torch
from processes import wait_until

from msa_search.models.runtime import openmp


def test_sleeping_threads_exist_only_under_contention_and_preserve_results(monkeypatch):
    load = {"is_contended": True}
    monkeypatch.setattr(openmp, "_POLL_SECONDS", 0.01)
    monkeypatch.setattr(openmp, "_is_contended", lambda previous, current: load["is_contended"])
    process, values = psutil.Process(), torch.randn(10**6)
    torch.set_num_threads(2)
    try:
        expected, thread_count = values.sum(), process.num_threads()
        with openmp.limit_spinning_under_load():
            wait_until(lambda: process.num_threads() >= thread_count + len(process.cpu_affinity()) + 2, 20)
            assert values.sum() == expected and torch.get_num_threads() == 2
            load["is_contended"] = False
            wait_until(lambda: process.num_threads() <= thread_count + 1, 20)
    finally:
        torch.set_num_threads(1)


@pytest.mark.parametrize(
    ("run_seconds", "wait_seconds", "expected"), [(0.12, 0.12, True), (0.25, 0.005, False), (0.001, 0.1, False)]
)
def test_contention_requires_compute_thread_waiting_for_cpu(run_seconds, wait_seconds, expected):
    previous, current = {"1": (5.0, 1.0)}, {"1": (5 + run_seconds, 1 + wait_seconds), "2": (9.0, 9.0)}
    assert openmp._is_contended(previous, current) == expected
