import os
import signal
import subprocess
import sys

import numpy as np
import pytest

from msa_search.search.api import InputError, SearchFailed, Stopped, open_run, search
from support import (
    ROOT,
    make_convex_curve,
    make_small_dataset,
    patch_training,
    read_code_blocks,
    read_records,
    read_scores,
    read_table,
    to_mmsa_columns,
    write_pickle,
    write_space,
)


def test_documented_example_runs(msa, capsys):
    namespace = {}
    exec(read_code_blocks("python.md", "python")[0], namespace)
    run = namespace["run"]
    assert run.table("trials").equals(read_table(run.folder, "trials")) and len(run.table("trials")) == 4
    assert run.best_settings["train.max_epochs"] == 2 and run.verdict in capsys.readouterr().out


def test_recorded_command_reproduces_search(msa, monkeypatch):
    patch_training(monkeypatch, make_convex_curve)
    search(write_space(), out="first", seed=0, confirm=0, time_limit=600, settings={"gate.norm": False})
    command = read_records("first", "session")[0]["command"]
    msa(*command.replace("first", "second").split()[1:])
    assert read_scores("first").equals(read_scores("second")) and open_run("second").best_settings["gate.norm"] is False


def test_undefined_metric_round_trips_as_nan(msa):
    content = to_mmsa_columns(make_small_dataset())
    content["valid"]["regression_labels"][:] = 1  # constant labels make the correlation undefined
    run = search(
        write_space(), data=write_pickle("constant_labels.pkl", content), trials=1, confirm=1, seeds=np.array([1, 2])
    )
    assert open_run(run).table("seeds").valid_corr.isna().tolist() == [True, True]


def test_invalid_input_timeout_interrupt_and_failure_are_reported(msa, monkeypatch):
    space = write_space()
    with pytest.raises(InputError, match="--trials is 2.5"):
        search(space, trials=2.5)
    assert search(space, out="timed_out", time_limit=1e-9).timed_out
    patch_training(monkeypatch, lambda values: os.kill(os.getpid(), signal.SIGINT) or make_convex_curve(values))
    with pytest.raises(Stopped, match="Ctrl-C"):
        search(space, out="stopped")
    assert open_run("stopped").table("trials").state.tolist() == ["running"]
    patch_training(monkeypatch, lambda values: 1 / 0)
    with pytest.raises(SearchFailed, match="ZeroDivisionError"):
        search(space, out="failed")
    with pytest.raises(InputError, match="did you mean trials"):
        open_run("failed").table("trial")


def test_open_run_does_not_import_torch():
    run_directory = next((ROOT / "tests/fixtures/format-1").rglob("ledger.jsonl")).parent
    code = "import sys, msa_search.search.api as a; print(len(a.open_run(sys.argv[1]).table('best')), *sys.modules)"
    row_count, *modules = subprocess.check_output([sys.executable, "-c", code, run_directory], text=True).split()
    assert int(row_count) > 0 and "torch" not in modules


def test_version_option_matches_recorded_version(msa):
    write_space(space={})
    msa("--space", "space.yaml", "--out", "run", "--confirm", 0)
    assert msa("--version").out.split() == ["msa-search", read_records("run", "run")[0]["versions"]["msa-search"]]
