"""Table row labels match the trained configurations, and the run's results support each statement in the report."""

import os
import re
import sys
from pathlib import Path

import pandas as pd
import pytest
from optuna import load_study
from optuna.storages.journal import JournalFileBackend, JournalStorage

from msa_search.reports.statistics import SampleStats
from msa_search.search.executor.worker import job_runner
from msa_search.search.storage.ledger import read_run
from support import make_convex_curve, patch_training, read_records, read_report, read_table, write_space, write_table

CONFIRM_ARGUMENTS = ("--space", "space.yaml", "--out", "run", "--confirm", 1, "--seeds", 1)
LR_SEARCH_SPACE = {"space": {"train.lr": [1e-6, 1e-2]}, "fixed": {"train.lr": 1e-6, "train.max_epochs": 2}}


def read_model_column(table_name):
    return pd.read_csv(f"run/tables/{table_name}.csv").Model.tolist()


def test_ablations_use_winner_settings_and_seeds_and_count_as_test_evaluation(msa):
    write_space(**LR_SEARCH_SPACE, data=str(write_table("t.csv")))
    msa(*CONFIRM_ARGUMENTS)
    output = msa("ablate", "run").out
    assert set(read_table("run", "ablations").trial) == {read_records("run", "verdict")[0]["winner"]} == {1}
    assert "shown 2 times" in read_report()
    assert all("no audio or vision: MoCo + gate + GMC" in text for text in (output, read_report()))
    msa("--resume", "run", "--seeds", "1,11")
    assert (
        set(read_table("run", "ablations").seed) == {1}
        and "seeds that are missing from some rows (11)" in read_report()
    )
    msa("ablate", "run")
    assert set(pd.read_csv("run/tables/ablation-components.csv").Seeds) == {2}


def test_report_flags_ablations_of_previous_winner(msa):
    write_space(**LR_SEARCH_SPACE, data=str(write_table("t.csv")))
    msa(*CONFIRM_ARGUMENTS, "--trials", 1)
    msa("ablate", "run")
    msa("--resume", "run", "--trials", 2)
    assert "The ablations are of an earlier winner (baseline)" in read_report()


def test_subclass_row_uses_subclass_name(msa, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("extended.py").write_text(
        "from msa_search.models.misa.misa_gmc import MisaGmc\nclass Extended(MisaGmc): pass\n"
    )
    write_space(model="extended:Extended", space={}, data=str(write_table("t.csv")), fixed={"train.max_epochs": 1})
    msa(*CONFIRM_ARGUMENTS)
    msa("ablate", "run")
    assert read_model_column("ablation-components")[0] == "Extended on plain MISA"


def test_enabled_regulariser_is_titled_and_ablated_and_single_config_is_not_baseline(msa):
    write_space(model="vg_tpt", space={}, fixed={"regulariser.enabled": True, "train.max_epochs": 1})
    assert "baseline" not in msa(*CONFIRM_ARGUMENTS).out
    msa("ablate", "run")
    title = "VG-TPT + MoCo/GMC regulariser"
    assert read_model_column("results") == [f"{title}, fixed settings"]
    assert read_model_column("ablation-components")[::5] == [title, "w/o MoCo/GMC regulariser"]
    assert "other components than the published VG-TPT" in read_report() and "baseline" not in read_report().lower()


def test_recommendations_use_confirmed_score(msa, monkeypatch):
    original_train = job_runner.JobRunner._train
    write_space(space={}, fixed={"train.lr": 1e-9, "train.encoder_lr": 1e-9, "train.max_epochs": 1})
    patch_training(monkeypatch, lambda values: [9.0])
    fake_train = job_runner.JobRunner._train
    monkeypatch.setattr(
        job_runner.JobRunner,
        "_train",
        lambda self, job, device: (original_train if job.should_predict else fake_train)(self, job, device),
    )
    msa(*CONFIRM_ARGUMENTS)
    assert f"confirmed winner (validation MAE {read_table('run', 'seeds').valid_mae[0]:.3f})" in read_report()


def test_intervals_are_clamped_to_metric_range():
    assert SampleStats.from_values([0.55, 0.95]).format_interval("f1_non0") == "[0.00, 100.00]"
    assert SampleStats.from_values([0.2, 0.9]).format_interval("corr") == "[-1.000, 1.000]"
    assert SampleStats.from_values([0.2, 0.9]).format_interval("mae").startswith("[0.000, ")


def test_top_trials_mark_pruned_state(msa, monkeypatch):
    patch_training(monkeypatch, make_convex_curve)
    write_space(trials=3, fixed={"train.lr": 1e-3})
    output = msa("--space", "space.yaml", "--out", "run", "--confirm", 0).out
    top_trials = read_table("run", "best")[:4]
    marked_trials = set(map(int, re.findall(r"trial (\d+) \(pruned\)", output)))
    assert marked_trials == set(top_trials.trial[top_trials.state == "pruned"]) != set()


def test_optuna_export_has_ledger_timestamps_and_marks_winner(msa):
    write_space(**LR_SEARCH_SPACE)
    msa(*CONFIRM_ARGUMENTS)
    msa("report", "run", "--optuna")
    study = load_study(study_name=None, storage=JournalStorage(JournalFileBackend("run/optuna.log")))
    for trial, job in zip(study.trials, read_run(Path("run")).trials, strict=True):
        assert trial.duration.total_seconds() == pytest.approx(job.seconds, abs=1e-3)
        assert trial.datetime_complete.timestamp() == pytest.approx(job.epochs[-1].time, abs=1e-3)
    assert [trial.user_attrs["confirmed_winner"] for trial in study.trials] == [False, True]


def test_report_on_read_only_run_requires_output_directory(msa, monkeypatch):
    def mkdir_outside_run(path, *args, **kwargs):
        if path.resolve().is_relative_to(Path("run").resolve()):
            raise PermissionError(13, "Permission denied", str(path))
        return original_mkdir(path, *args, **kwargs)

    write_space(space={}, fixed={"train.max_epochs": 1})
    msa(*CONFIRM_ARGUMENTS)
    original_mkdir, original_access = Path.mkdir, os.access
    monkeypatch.setattr(Path, "mkdir", mkdir_outside_run)  # chmod has no effect when the tests run as root
    monkeypatch.setattr(
        os, "access", lambda path, mode: (Path(path), mode) != (Path("run"), os.W_OK) and original_access(path, mode)
    )
    assert "--out DIR" in msa("report", "run", expect=2).err
    msa("report", "run", "--out", "output", "--optuna")
    assert read_report("output") == read_report("run") and Path("output/optuna.log").exists()
