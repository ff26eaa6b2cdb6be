import shutil
from pathlib import Path

import pandas as pd
import pytest

from msa_search.search import api
from msa_search.search.storage.ledger import read_run
from msa_search.search.storage.run_state import RunState
from support import call_before_append, read_records, read_table, write_space

SEARCH_ARGS = ("--space", "space.yaml", "--out", "run", "--seeds", "1,11,111")


def list_weights():
    return sorted(path.name for path in Path("run/weights").glob("*") if not path.suffix)


def test_predict_and_results_use_the_mean_over_seeds(msa):
    write_space(space={}, fixed={"train.max_epochs": 1, "train.ema": True})
    msa(*SEARCH_ARGS)
    assert list_weights() == ["trial-0-seed-1", "trial-0-seed-11", "trial-0-seed-111"]
    recorded = read_table("run", "predictions").query("split == 'test'")
    expected = recorded.groupby("id").agg(
        mean=("prediction", "mean"), std=("prediction", "std"), label=("label", "max")
    )
    msa("predict", "run", "--data", "small.pkl")
    actual = pd.read_parquet("predictions.parquet").set_index("id").loc[expected.index]
    assert actual.prediction.to_numpy() == pytest.approx(expected["mean"].to_numpy(), abs=1e-6)
    assert actual.prediction_std.to_numpy() == pytest.approx(expected["std"].to_numpy(), abs=1e-6)

    ensemble_row = pd.read_csv("run/tables/results.csv", dtype=str).iloc[-1]
    assert ensemble_row.Model.endswith("ensemble")
    assert ensemble_row["MAE ↓"] == f"{(expected['mean'] - expected.label).abs().mean():.3f}"
    assert "**" not in Path("run/tables/results.md").read_text().partition("| Model")[2].partition("\n\n")[0]

    msa("predict", "run", "--data", "small.pkl", "--no-ensemble")
    single = pd.read_parquet("predictions.parquet")
    best_seed = read_table("run", "seeds").sort_values("valid_mae").seed.iloc[0]
    best = recorded[recorded.seed == best_seed]
    assert list(single) == ["id", "text", "prediction", "missing_modalities"]
    assert single.set_index("id").prediction[best.id].to_numpy() == pytest.approx(best.prediction.to_numpy(), abs=1e-6)
    assert api.open_run("run").predict("small.pkl", ensemble=False).equals(single)

    expected_table = api.open_run("run").predict("small.pkl")
    for seed in {1, 11, 111} - {best_seed}:
        shutil.rmtree(f"run/weights/trial-0-seed-{seed}")
    assert "--no-ensemble" in msa("predict", "run", "--data", "small.pkl", expect=2).err
    msa("--resume", "run")
    assert sum(job["purpose"] == "weights" for job in read_records("run", "job")) == 2
    assert api.open_run("run").predict("small.pkl").equals(expected_table)


def test_weights_of_a_beaten_finalist_are_removed_during_confirmation(msa, monkeypatch):
    write_space(fixed={"train.max_epochs": 1})
    counts = []
    with call_before_append(monkeypatch, lambda _: counts.append(len(list_weights()))):
        msa(*SEARCH_ARGS, "--confirm", 4)
    (verdict,) = read_records("run", "verdict")
    assert len(verdict["finalists"]) == 4
    assert max(counts) == 6
    assert list_weights() == [f"trial-{verdict['winner']}-seed-{seed}" for seed in (1, 11, 111)]


def test_confirmed_trial_that_is_no_longer_a_finalist_does_not_evict_the_winners_weights(msa, monkeypatch):
    write_space(fixed={"train.max_epochs": 1})
    msa(*SEARCH_ARGS[:-1], 1, "--confirm", 4, "--out", "parent")
    run = read_run(Path("parent"))
    worst_trial = next(job.trial for job in reversed(run.get_ranked_trials()) if job.trial)
    get_score = RunState.get_confirmed_score
    monkeypatch.setattr(
        RunState,
        "get_confirmed_score",
        lambda self, trial, seeds: 0.0 if trial == worst_trial else get_score(self, trial, seeds),
    )
    msa(*SEARCH_ARGS[:-1], 11, "--confirm", 1, "--from", "parent", "--trials", 5)
    assert worst_trial not in read_records("run", "verdict")[0]["finalists"]
    assert "weights" not in [job["purpose"] for job in read_records("run", "job")]
    assert len(list_weights()) == 1
