from pathlib import Path

from support import (
    make_convex_curve,
    make_small_dataset,
    patch_training,
    read_records,
    read_scores,
    read_table,
    to_mmsa_columns,
    write_pickle,
    write_space,
)

NARROW_SPACE = {"train.lr": {"low": 2e-3, "high": 1e-2, "log": True}}
WIDE_SPACE = {"train.lr": {"low": 1e-4, "high": 1e-2, "log": True}}


def test_wider_space_imports_all_trials_without_retraining_and_resumes(msa, monkeypatch):
    trained_learning_rates = []
    patch_training(
        monkeypatch, lambda values: trained_learning_rates.append(values["train.lr"]) or make_convex_curve(values)
    )
    msa("--space", write_space(space=NARROW_SPACE, trials=6), "--out", "first", "--confirm", 0)
    wider_space = write_space(space=WIDE_SPACE | {"gate.bias": [0.0, 1.0]}, trials=10)
    command = ["--space", wider_space, "--out", "second", "--from", "first", "--confirm", 0]
    assert "6 trials imported" in msa(*command).out
    first_trials, second_trials = read_scores("first"), read_scores("second")
    assert second_trials[first_trials.columns][:6].equals(first_trials) and (second_trials["gate.bias"][:6] == 0).all()
    assert len(second_trials) == len(trained_learning_rates) == 16
    assert second_trials.valid_mae.min() < first_trials.valid_mae.min()
    Path("first/ledger.jsonl").unlink()
    msa(*command)
    assert len(trained_learning_rates) == 16


def test_import_skips_out_of_range_trials_and_pruned_trials_if_pruning_is_disabled(msa, monkeypatch):
    patch_training(monkeypatch, make_convex_curve)
    msa("--space", write_space(space=WIDE_SPACE, trials=12), "--out", "first", "--confirm", 0)
    space = write_space(space=NARROW_SPACE, fixed={"train.lr": 5e-3}, trials=1, prune=False)
    msa("--space", space, "--out", "second", "--from", "first", "--confirm", 0)
    first_trials, second_trials = read_table("first", "trials"), read_table("second", "trials")
    in_range = first_trials[first_trials["train.lr"] >= 2e-3]
    assert set(in_range.state) == {"complete", "pruned"} and len(in_range) < len(first_trials)
    assert second_trials["train.lr"].tolist()[:-1] == [5e-3, *in_range["train.lr"][in_range.state == "complete"]]
    assert set(second_trials.state) == {"complete"}


def test_seed_jobs_and_test_evaluation_count_are_imported(msa):
    options = ["--confirm", 1, "--seeds", "1,11"]
    msa("--space", write_space(space=NARROW_SPACE, trials=2), "--out", "first", *options)
    output = msa("--space", write_space(space=WIDE_SPACE, trials=1), "--out", "second", "--from", "first", *options)
    assert "shown 2 times" in output.out and "Trial 0, seed 1 " not in output.out
    assert read_scores("second", "seeds").query("trial == 0").equals(read_scores("first", "seeds").query("trial == 0"))
    msa("predict", "second", "--data", "small.pkl")


def test_incompatible_source_run_is_rejected(msa, monkeypatch):
    patch_training(monkeypatch, make_convex_curve)
    space = write_space()
    msa("--space", space, "--out", "first", "--confirm", 0)
    original_sessions = read_records("first", "session")
    command = ["--space", space, "--from", "first", "--confirm", 0, "--out"]
    assert "name another with --out" in msa(*command, "first", expect=2).err
    assert "train.max_epochs = 3" in msa(*command, "second", "--set", "train.max_epochs=5", expect=2).err
    assert "pass --trials 7" in msa(*command, "second", "--trials", 3, expect=2).err
    other_data = write_pickle("other.pkl", to_mmsa_columns(make_small_dataset((30, 16, 16))))
    assert "the data's content" in msa(*command, "second", "--data", other_data, expect=2).err
    assert read_records("first", "session") == original_sessions and not Path("second").exists()
