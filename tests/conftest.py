import os
import sys
from contextlib import contextmanager
from dataclasses import dataclass

import pytest
import torch
from hypothesis import settings

from msa_search.search import cli
from msa_search.search.executor.driver import placement, ray_backend
from support import InProcessHost

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def isolated_environment(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["HF_HUB_OFFLINE"] = "1"
    torch.set_num_threads(1)


def pytest_collection_modifyitems(items):
    for item in items:
        if "gpu" in item.keywords and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@dataclass
class CliResult:
    exit_code: int
    out: str
    err: str


@pytest.fixture
def msa(tmp_path, monkeypatch, capsys):
    """A function that runs the CLI in this process, in an empty directory, with `InProcessHost` instead of Ray."""

    @contextmanager
    def start_in_process_host(*args, **options):
        yield InProcessHost()

    def run_cli(*arguments, expect=0):
        monkeypatch.setattr(sys, "argv", ["msa-search", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            cli.main()
        result = CliResult(exit_info.value.code, *capsys.readouterr())
        assert result.exit_code == expect, result.out + result.err
        return result

    monkeypatch.setattr(ray_backend, "start_ray_host", start_in_process_host)
    monkeypatch.setattr(placement, "_MAX_CPU_TRIALS", 1)
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.chdir(tmp_path)
    return run_cli
