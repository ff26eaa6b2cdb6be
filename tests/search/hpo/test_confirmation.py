"""Confirmation, ablations and prediction, with real training."""

import json
import shlex
import shutil
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
from optuna import load_study
from optuna.storages.journal import JournalFileBackend, JournalStorage

from msa_search.data.errors import InputError
from msa_search.data.metrics import compute_metrics, get_metric_names
from msa_search.search.executor.worker import job_runner
from msa_search.search.executor.worker.job_runner import JobRunner
from support import (
    make_small_dataset,
    read_records,
    read_scores,
    read_table,
    to_mmsa_columns,
    write_pickle,
    write_space,
    write_table,
)

CONFIRM_ARGS = ("--space", "space.yaml", "--confirm", 2, "--seeds", "1,11")


@pytest.fixture
def verdict(msa):
    write_space(fixed={"train.lr": 1e-5})
    output = msa(*CONFIRM_ARGS, "--out", "run").out
    assert "up to 6 full trainings" in output
    return read_records("run", "verdict")[0]


def test_winner_has_best_validation_mean_and_only_winner_and_baseline_have_test_scores(verdict):
    seeds = read_table("run", "seeds")
    assert set(seeds.trial) == {0, *read_table("run", "best").trial[:2]} and len(set(seeds.trial)) == 3
    assert verdict["winner"] == seeds.groupby("trial").valid_mae.mean().idxmin()
    assert (
        set(seeds.dropna(subset="test_mae").trial)
        == set(read_table("run", "predictions").trial)
        == {0, verdict["winner"]}
    )
    expected_weights = {f"trial-{verdict['winner']}-seed-{seed}" for seed in verdict["seeds"]}
    assert {path.name for path in Path("run/weights").iterdir()} == expected_weights
    assert "provisional" not in Path("run/best.yaml").read_text()
    record_types = [json.loads(line)["type"] for line in Path("run/ledger.jsonl").read_text().splitlines()]
    assert record_types[-2:] == ["clips", "verdict"]  # test labels are written only just before the verdict


def test_selection_is_independent_of_test_labels(msa, verdict):
    content = to_mmsa_columns(make_small_dataset())
    content["test"]["regression_labels"] *= -1
    msa(*CONFIRM_ARGS, "--out", "other", "--data", write_pickle("other.pkl", content))
    assert read_scores("other").equals(read_scores("run"))
    assert read_records("other", "verdict")[0] | {"time": 0} == verdict | {"time": 0}
    assert read_table("other", "seeds").test_mae.mean() != read_table("run", "seeds").test_mae.mean()


def test_reported_metrics_match_stored_predictions(msa, verdict):
    msa("ablate", "run")
    predictions = (
        read_table("run", "predictions")
        .fillna({"variant": ""})
        .set_index(["variant", "trial", "seed", "split"])
        .sort_index()
    )
    rows = pd.concat(
        [read_table("run", "seeds").dropna(subset="test_mae").assign(variant=""), read_table("run", "ablations")]
    )
    for row in rows.to_dict("records"):
        for split in ("valid", "test"):
            clips = predictions.loc[row["variant"], row["trial"], row["seed"], split]
            actual = {name: row[f"{split}_{name}"] for name in get_metric_names("mosi")}
            assert actual == pytest.approx(compute_metrics("mosi", clips.label, clips.prediction), nan_ok=True)
    test_maes = rows[(rows.variant == "") & (rows.trial == verdict["winner"])].test_mae
    assert pd.read_csv("run/tables/results.csv")["MAE ↓"][0] == f"{test_maes.mean():.3f} ± {test_maes.std():.3f}"

    components = pd.read_csv("run/tables/ablation-components.csv").Model.tolist()
    assert components == ["MISA", "No gate, MoCo or GMC", "Gate", "MoCo", "MoCo + gate", "MoCo + gate + GMC"]
    assert pd.read_csv("run/tables/ablation-missing-modalities.csv").Inputs.tolist() == ["T+A+V", "T+A", "T+V", "T"] * 2
    assert len(read_records("run", "end")) == 4 + 3 * 2 + 11 * 2  # rows with identical settings share jobs
    assert read_records("run", "verdict") == [verdict]


def test_best_yaml_reproduces_confirmed_seed(msa, verdict):
    msa("--space", "run/best.yaml", "--set", "train.seed=11", "--confirm", 0, "--out", "reproduced")
    seeds = read_table("run", "seeds").set_index(["trial", "seed"])
    assert read_table("reproduced", "trials").valid_mae.tolist() == [seeds.valid_mae[verdict["winner"], 11]]


def test_predict_matches_stored_predictions(msa, verdict):
    msa("predict", "run", "--data", "small.pkl", "--no-ensemble")
    seed = read_table("run", "seeds").query(f"trial == {verdict['winner']}").sort_values("valid_mae").seed.iloc[0]
    stored = read_table("run", "predictions").query(f"trial == {verdict['winner']} and seed == {seed}")
    assert (
        pd.read_parquet("predictions.parquet").set_index("id").prediction[stored.id].tolist()
        == stored.prediction.tolist()
    )
    assert "reads audio features of width 5" in msa("predict", "run", "--data", write_table("t.csv"), expect=2).err


def test_predict_scores_unlabelled_text_with_unknown_tokens(msa):
    write_space(space={}, data=str(write_table("t.csv")))
    msa("--space", "space.yaml", "--seeds", 1, "--out", "run")
    Path("new.csv").write_text("Text\nthe zeppelin was superb\n=1+1\n")
    msa("predict", "run", "--data", "new.csv", "--out", "scored.csv")
    scored = pd.read_csv("scored.csv")
    assert scored.text.tolist() == ["the zeppelin was superb", "'=1+1"] and np.isfinite(scored.prediction).all()
    assert "would be overwritten" in msa("predict", "run", "--data", "new.csv", "--out", "new.csv", expect=2).err


def test_extended_run_reuses_seed_jobs_and_counts_test_evaluations(msa, verdict):
    msa("--resume", "run", "--seeds", "11,1")
    assert read_records("run", "verdict") == [verdict]
    assert "shown 2 times" in msa("--resume", "run", "--trials", 6).out
    assert "shown 2 times" in Path("run/report.html").read_text()
    assert {record["attempt"] for record in read_records("run", "start")} == {1}
    assert len(list(Path("run/weights").iterdir())) == len(verdict["seeds"])


def test_deleted_weights_are_retrained_with_identical_predictions(msa, verdict):
    original_scores, start_count = read_scores("run", "seeds"), len(read_records("run", "start"))
    msa("predict", "run", "--data", "small.pkl", "--out", "original.parquet")
    weights_directory = min(Path("run/weights").iterdir())
    (weights_directory / "model.safetensors").write_bytes(b"truncated")
    assert "delete that directory" in msa("predict", "run", "--data", "small.pkl", expect=2).err
    shutil.rmtree(weights_directory)
    assert "--resume" in msa("predict", "run", "--data", "small.pkl", expect=2).err
    msa("--resume", "run")
    msa("predict", "run", "--data", "small.pkl", "--out", "retrained.parquet")
    pd.testing.assert_frame_equal(
        pd.read_parquet("retrained.parquet"), pd.read_parquet("original.parquet"), check_exact=True
    )
    assert weights_directory.is_dir() and len(list(Path("run/weights").iterdir())) == len(verdict["seeds"])
    assert len(read_records("run", "start")) == start_count + 1  # only the deleted seed is retrained
    assert read_scores("run", "seeds").equals(original_scores) and read_records("run", "verdict") == [verdict]


@contextmanager
def inject_failure(monkeypatch, should_fail):
    train = JobRunner._train
    with monkeypatch.context() as patch:
        patch.setattr(
            JobRunner, "_train", lambda self, job, device: 1 / 0 if should_fail(job) else train(self, job, device)
        )
        yield


def test_finalist_with_failed_seed_is_reported_and_can_win_after_retry(msa, verdict, monkeypatch):
    with inject_failure(monkeypatch, lambda job: job.job == f"trial-{verdict['winner']}-seed-11"):
        assert (
            f"Trial {verdict['winner']} could not win, as its seed 11 failed"
            in msa(*CONFIRM_ARGS, "--out", "other").out
        )
    msa("--resume", "other", "--retry-failed")
    first_verdict, second_verdict = read_records("other", "verdict")
    assert first_verdict["winner"] != second_verdict["winner"] == verdict["winner"]
    assert read_scores("other", "seeds").equals(read_scores("run", "seeds"))
    msa("predict", "other", "--data", "small.pkl")


def test_failed_ablations_exit_with_error_and_retry_excludes_search_trials(msa, verdict, monkeypatch):
    with inject_failure(monkeypatch, lambda job: job.job == "trial-4" or not job.values["features.audio"]):
        msa("--resume", "run", "--trials", 5, "--seeds", 1)
        assert "4 ablation jobs failed (ZeroDivisionError" in msa("ablate", "run", expect=1).err
    msa("ablate", "run", "--retry-failed")
    assert (
        set(read_table("run", "ablations").state) == {"complete"} and read_table("run", "trials").state[4] == "failed"
    )


def test_obsolete_seed_jobs_are_cleaned_up(msa, monkeypatch):
    write_space(space={})
    monkeypatch.setattr(job_runner, "CHECKPOINT_SECONDS", 0)
    with monkeypatch.context() as patch:
        patch.setattr(JobRunner, "_compute_outcome", Mock(side_effect=InputError("the disk is full")))
        msa("--space", "space.yaml", "--seeds", 11, "--out", "run", expect=1)
    assert list(Path("run/checkpoints").iterdir())
    msa("--resume", "run", "--seeds", 1)
    assert read_table("run", "seeds").seed.tolist() == [1] and not Path("run/checkpoints").exists()
    assert "seed 11" not in msa("status", "run").out


def test_report_removes_stale_tables_and_preserves_user_files(msa, verdict):
    user_file = Path("run/tables/results-user.tex")
    user_file.write_text("user content")
    assert Path("run/tables/intervals.tex").exists()
    msa("--resume", "run", "--seeds", 1)
    assert user_file.exists() and not Path("run/tables/intervals.tex").exists()


def test_ablate_requires_winner_and_runs_four_vg_tpt_variants(msa):
    write_space(model="vg_tpt", space={})
    msa("--space", "space.yaml", "--confirm", 0, "--out", "run")
    assert "no confirmed winner" in msa("ablate", "run", expect=2).err
    msa("--resume", "run", "--confirm", 1, "--seeds", 1)
    msa("ablate", "run")
    ablations = read_table("run", "ablations")
    assert ablations.variant.str.startswith("w/o").sum() == 4 and ablations.test_mae.is_unique


def test_optuna_export_loads_as_study(msa, verdict):
    msa("report", "run", "--optuna")
    study = load_study(study_name=None, storage=JournalStorage(JournalFileBackend("run/optuna.log")))
    assert [trial.value for trial in study.trials] == read_table("run", "trials").valid_mae.tolist()


@pytest.mark.parametrize("command", [["ablate"], ["predict", "--data", "small.pkl"]])
def test_suggested_command_quotes_directory_name(msa, command):
    write_space(space={})
    msa("--space", "space.yaml", "--out", "my run; 2", "--confirm", 0, "--seeds", 1)
    suggested_command = msa(*command, "my run; 2", expect=2).err.partition("with msa-search ")[2]
    assert "The one configuration scores" in msa(*shlex.split(suggested_command)).out
