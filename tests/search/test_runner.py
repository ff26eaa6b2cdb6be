"""Sampling, pruning and failures, with synthetic learning curves instead of training."""

from pathlib import Path

import pyarrow.parquet
import pytest

from msa_search.models.training.trainer import DivergenceError
from support import make_convex_curve, patch_training, read_records, read_scores, read_table, write_space

SEARCH_ARGS = ("--space", "space.yaml", "--out", "run", "--confirm", "0")


def test_search_converges_and_never_prunes_baseline(msa, monkeypatch):
    patch_training(monkeypatch, make_convex_curve)
    write_space(fixed={"train.lr": 0.5, "train.max_epochs": 8}, trials=30)
    msa(*SEARCH_ARGS)
    trials = read_table("run", "trials")
    assert trials.trial.tolist() == list(range(30))
    assert trials.loc[0, ["train.lr", "state", "epochs"]].tolist() == [0.5, "complete", 8]  # train.lr is out of range
    assert trials["train.lr"].is_unique
    pruned = trials[trials.state == "pruned"]
    assert len(pruned) > 10 and set(pruned.epochs) == {2}
    best_trials = read_table("run", "best")
    assert best_trials["rank"].tolist() == list(range(1, 11)) and best_trials.valid_mae.is_monotonic_increasing
    assert best_trials["train.lr"][0] == pytest.approx(1e-3, rel=0.2)
    assert len(read_table("run", "epochs")) == trials.epochs.sum()
    assert not [column for column in trials if column.startswith("test")]
    assert "provisional" in Path("run/best.yaml").read_text()


def test_startup_trials_alternate_global_and_near_baseline_sampling(msa, monkeypatch):
    patch_training(monkeypatch, make_convex_curve)
    write_space(space={"gate.bias": {"low": 0, "high": 4}, "sim.weight": {"low": 0, "high": 4}}, trials=9)
    msa(*SEARCH_ARGS)
    for name in ("gate.bias", "sim.weight"):  # baseline values: 0 and 0.3
        values = read_table("run", "trials")[name]
        assert sorted(values[1::2].astype(int)) == [0, 1, 2, 3]
        assert (values[2::2] < 1.3).sum() >= 3


def test_conflict_repair_preserves_stratification_of_other_settings(msa, monkeypatch):
    patch_training(monkeypatch, make_convex_curve)
    overlapping_ranges = {
        f"{group}.weight_{bound}": {"low": 0, "high": 1} for group in ("moco", "gmc") for bound in ("min", "max")
    }
    write_space(space={"sim.weight": {"low": 0, "high": 4}, **overlapping_ranges}, trials=9)
    for seed in range(4):
        msa("--space", "space.yaml", "--confirm", 0, "--out", f"run{seed}", "--seed", seed)
        assert sorted(read_table(f"run{seed}", "trials")["sim.weight"][1::2].astype(int)) == [0, 1, 2, 3]


def test_pruning_can_be_disabled(msa, monkeypatch):
    patch_training(monkeypatch, make_convex_curve)
    write_space(trials=12, prune=False)
    msa(*SEARCH_ARGS)
    assert set(read_table("run", "trials").state) == {"complete"}


def test_trial_score_is_best_epoch_in_metric_direction(msa, monkeypatch):
    patch_training(monkeypatch, lambda values: [3, 1, 2])
    write_space(space={}, metric="acc7")
    msa(*SEARCH_ARGS)
    assert read_table("run", "trials").loc[0, ["best_epoch", "valid_mae", "valid_acc7"]].tolist() == [2, 1, 0.5]


def test_seed_determines_sampled_values(msa, monkeypatch):
    patch_training(monkeypatch, make_convex_curve)
    write_space()
    for directory, seed in (("a", 1), ("b", 1), ("c", 2)):
        msa("--space", "space.yaml", "--confirm", 0, "--out", directory, "--seed", seed)
    assert read_scores("a").equals(read_scores("b")) and not read_scores("a").equals(read_scores("c"))


def test_samples_have_ordered_bounds_and_omit_inactive_settings(msa, monkeypatch):
    patch_training(monkeypatch, make_convex_curve)
    weight_range = {"low": 0.0, "high": 0.3}
    space = {"moco.weight_min": weight_range, "moco.weight_max": weight_range, "regulariser.enabled": [False, True]}
    write_space(
        model="vg_tpt", space=space | {"prompt.length": {"low": 1, "high": 99}, "train.loss": ["l1", "mse"]}, trials=25
    )
    msa(*SEARCH_ARGS)
    trials = read_table("run", "trials")
    enabled = trials[trials["regulariser.enabled"]]
    assert len(enabled) > 3 and (enabled["moco.weight_min"] <= enabled["moco.weight_max"]).all()
    assert trials.drop(enabled.index)["moco.weight_min"].isna().all()
    column_types = pyarrow.parquet.read_schema("run/tables/trials.parquet").types[-5:]
    assert list(map(str, column_types)) == ["double", "double", "bool", "int64", "string"]


def test_finite_space_is_exhausted_without_duplicates(msa, monkeypatch):
    patch_training(monkeypatch, make_convex_curve)
    write_space(space={"gate.enabled": [True, False], "gate.temperature": [0.5, 1.4, 2.0]}, trials=50)
    assert "holds only 4 configurations" in msa(*SEARCH_ARGS).out
    assert sorted(read_table("run", "trials")["gate.temperature"].fillna(0)) == [0, 0.5, 1.4, 2.0]


def test_set_option_removes_setting_from_space_and_overrides_fixed(msa, monkeypatch):
    trial_values = []
    patch_training(monkeypatch, lambda values: trial_values.append(values) or make_convex_curve(values))
    write_space(space={"train.lr": [0.1, 0.2], "gate.bias": [0.0, 1.0]})
    msa(*SEARCH_ARGS, "--set", "train.lr=5e-4")
    assert [(values["train.lr"], values["gate.bias"]) for values in trial_values] == [(5e-4, 0), (5e-4, 1)]
    assert "train.lr" not in read_table("run", "trials")


def test_diverged_and_failed_trials_record_reason(msa, monkeypatch):
    def make_failing_curve(values):
        yield 1.0
        if values["train.lr"] > 0.05:
            raise DivergenceError("the task loss was nan") if values["train.lr"] == 0.1 else KeyError("boom")
        yield 0.9

    patch_training(monkeypatch, make_failing_curve)
    write_space(space={"train.lr": [3e-3, 0.1, 0.2, 0.01]})
    msa(*SEARCH_ARGS)
    trials = read_table("run", "trials").set_index("train.lr")
    assert trials.loc[0.1, ["state", "reason"]].tolist() == ["diverged", "the task loss was nan"]
    assert trials.loc[0.2, ["state", "reason"]].tolist() == ["failed", "KeyError: 'boom'"]
    assert len(read_records("run", "crash")) == 2
    assert sorted(read_table("run", "best")["train.lr"]) == [3e-3, 0.01]


def test_three_identical_failures_stop_search_and_only_failed_trials_are_retried(msa, monkeypatch):
    patch_training(monkeypatch, lambda values: make_convex_curve(values) if values["train.lr"] == 3e-3 else 1 / 0)
    write_space(trials=6)
    assert "3 trials in a row failed with ZeroDivisionError" in msa(*SEARCH_ARGS, expect=1).err
    assert read_table("run", "trials").state.tolist() == ["complete", "failed", "failed", "failed"]
    patch_training(monkeypatch, make_convex_curve)
    msa("--resume", "run", "--retry-failed")
    assert set(read_table("run", "trials").state) <= {"complete", "pruned"}
    assert [record["job"] for record in read_records("run", "start")].count("trial-0") == 1


def test_demo_data_is_labelled_generated_and_caps_budget(msa, monkeypatch):
    patch_training(monkeypatch, make_convex_curve)
    assert "generated demo set" in msa("--space", "spaces/misa_gmc.yaml", "--confirm", 0).out.splitlines()[0]
    assert len(read_table("runs/misa_gmc-demo", "trials")) == 12
    assert "generated" in Path("runs/misa_gmc-demo/tables/leaders.tex").read_text()
    assert "12 of 12 trials done" in msa("status", "runs/misa_gmc-demo").out
