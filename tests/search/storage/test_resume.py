import errno
import os
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch

from msa_search.search.executor.worker import job_runner
from msa_search.search.storage.ledger import lock_run_directory
from support import (
    ROOT,
    kill_before,
    make_convex_curve,
    make_small_dataset,
    patch_training,
    read_records,
    read_scores,
    read_table,
    to_mmsa_columns,
    write_encoder,
    write_pickle,
    write_space,
)

SEARCH_ARGS = ("--space", "space.yaml", "--out", "run", "--confirm", "0")


@pytest.fixture
def interrupted_run(msa, monkeypatch):
    """A search killed before it recorded epoch 3 of trial 1, with a checkpoint of epoch 2."""
    monkeypatch.setattr(job_runner, "CHECKPOINT_SECONDS", 0)
    write_space(trials=2)
    msa("--space", "space.yaml", "--out", "reference", "--confirm", 0)
    with kill_before(monkeypatch, "epoch", "trial-1", 3):
        msa(*SEARCH_ARGS)


def read_trial_1_epochs():
    return [record["epoch"] for record in read_records("run", "epoch") if record["job"] == "trial-1"]


def test_running_trial_resumes_from_checkpoint(msa, interrupted_run):
    assert "stopped" in msa("status", "run").out
    msa("--resume", "run")
    assert read_trial_1_epochs() == [1, 2, 3]
    assert read_scores("run", "epochs").equals(read_scores("reference", "epochs"))
    assert not Path("run/checkpoints").exists()


def test_checkpoint_ahead_of_ledger_restores_missing_epochs(msa, interrupted_run):
    path = Path("run/ledger.jsonl")
    path.write_text("".join(path.read_text().splitlines(keepends=True)[:-2]))
    msa("--resume", "run")
    assert read_scores("run", "epochs").equals(read_scores("reference", "epochs"))


@pytest.mark.parametrize("corruption", ["truncated", "overwritten", "pickle payload"])
def test_corrupt_checkpoint_is_reported_and_trial_restarts(msa, interrupted_run, corruption):
    class Payload:
        def __reduce__(self):
            return os.mkdir, ("payload_executed",)

    (path,) = Path("run/checkpoints").glob("*.pt")
    content, midpoint = path.read_bytes(), path.stat().st_size // 2
    if corruption == "truncated":
        path.write_bytes(content[:midpoint])
    elif corruption == "overwritten":
        path.write_bytes(content[:midpoint] + b"\xff" * 999 + content[midpoint + 999 :])
    else:
        torch.save(Payload(), path)
    assert "is corrupt" in msa("--resume", "run").out
    assert read_trial_1_epochs() == [1, 2, 1, 2, 3]
    assert read_scores("run", "epochs").equals(read_scores("reference", "epochs"))
    assert not Path("payload_executed").exists()


def test_stale_worker_does_not_overwrite_newer_checkpoint(msa, monkeypatch):
    monkeypatch.setattr(job_runner, "CHECKPOINT_SECONDS", 0)
    write_space(trials=2, prune=False, fixed={"train.max_epochs": 5, "train.patience": 5})
    msa("--space", "space.yaml", "--out", "reference", "--confirm", 0)
    with kill_before(monkeypatch, "epoch", "trial-1", 3):
        msa(*SEARCH_ARGS)
    (stale_path,) = Path("run/checkpoints").glob("*.pt")
    stale_content = stale_path.read_bytes()
    with kill_before(monkeypatch, "epoch", "trial-1", 5):
        msa("--resume", "run")
    stale_path.write_bytes(stale_content)  # attempt 1 writes epoch 2 after attempt 2 has written epoch 4
    msa("--resume", "run")
    assert read_trial_1_epochs() == [1, 2, 3, 4, 5]  # a resume from stale_content would repeat epochs 3 and 4
    assert read_scores("run", "epochs").equals(read_scores("reference", "epochs"))
    assert not Path("run/checkpoints").exists()


def test_truncated_ledger_resumes_to_identical_tables(msa, monkeypatch):
    patch_training(monkeypatch, make_convex_curve)
    write_space(trials=11)
    msa("--space", "space.yaml", "--out", "reference", "--confirm", 0)
    content = Path("reference/ledger.jsonl").read_bytes()
    line_ends = [index + 1 for index, byte in enumerate(content) if byte == 10]
    for length in [0, 50, line_ends[0], *line_ends[-6:-1], *range(line_ends[1], len(content), 2500)]:
        shutil.rmtree("run", ignore_errors=True)
        Path("run").mkdir()
        Path("run/ledger.jsonl").write_bytes(content[:length])
        msa(*SEARCH_ARGS)
        assert read_scores("run").equals(read_scores("reference"))
        assert read_scores("run", "epochs").equals(read_scores("reference", "epochs"))
        assert len(read_records("run", "end")) == 11


def test_increased_trial_budget_extends_run_and_persists(msa, monkeypatch):
    patch_training(monkeypatch, make_convex_curve)
    write_space()
    msa("--space", "space.yaml", "--out", "reference", "--confirm", 0, "--trials", 12)
    msa(*SEARCH_ARGS)
    msa("--resume", "run", "--trials", 12)
    msa(*SEARCH_ARGS)
    assert read_scores("run").equals(read_scores("reference"))
    assert read_records("run", "session")[-1]["goal"]["trials"] == len(read_records("run", "start")) == 12


def change_train_label():
    content = to_mmsa_columns(make_small_dataset())
    content["train"]["regression_labels"][0] = 0.123
    write_pickle("small.pkl", content)


@pytest.mark.parametrize(
    ("apply_change", "arguments", "message"),
    [
        (write_space, ["--set", "gate.bias=1"], "gate.bias was 0.0, and is now 1.0"),
        (write_space, ["--seed", 3], "--seed was 0, and is now 3"),
        (
            lambda: write_space(space={"train.lr": [0.1]}),
            [],
            "the range of train.lr was 0.0001 to 0.01, log, and is now 0.1",
        ),
        (lambda: write_space(metric="corr"), [], "the metric was mae"),
        (lambda: write_space(model="misa"), [], "the model was misa_gmc"),
        (change_train_label, [], "the data's content was"),
    ],
)
def test_resume_rejects_change_that_affects_scores(msa, monkeypatch, apply_change, arguments, message):
    patch_training(monkeypatch, make_convex_curve)
    write_space(trials=1)
    msa(*SEARCH_ARGS)
    original_ledger = Path("run/ledger.jsonl").read_bytes()
    apply_change()
    error = msa(*SEARCH_ARGS, *arguments, expect=2).err
    assert message in error and "--resume run" in error and "--out" in error
    assert Path("run/ledger.jsonl").read_bytes() == original_ledger


def test_moved_run_resumes_with_relocated_data(msa, monkeypatch):
    patch_training(monkeypatch, make_convex_curve)
    write_space()
    msa(*SEARCH_ARGS)
    Path("run").rename("moved")
    Path("small.pkl").rename("relocated.pkl")
    assert "--data" in msa("--resume", "moved", expect=2).err
    msa("--resume", "moved", "--data", "relocated.pkl", "--cache-dir", "new-cache", "--trials", 5)
    assert len(read_table("moved", "trials")) == 5
    assert "relocated.pkl" in Path("moved/best.yaml").read_text()


def test_resume_accepts_moved_encoder_and_rejects_changed_encoder(msa, monkeypatch):
    patch_training(monkeypatch, make_convex_curve)
    write_encoder("bert")
    write_encoder("other", layers=1)
    write_space(fixed={"text.encoder": "bert"})
    msa(*SEARCH_ARGS)
    Path("bert").rename("moved")
    assert "the content of" in msa("--resume", "run", "--set", "text.encoder=other", expect=2).err
    msa("--resume", "run", "--set", "text.encoder=moved")
    msa("--resume", "run", "--trials", 5)
    assert "/moved" in Path("run/best.yaml").read_text()


def test_resume_rejects_space_of_different_model(msa, monkeypatch):
    patch_training(monkeypatch, make_convex_curve)
    write_space()
    msa(*SEARCH_ARGS, "--set", "gate.bias=1")
    assert "the model was" in msa("--resume", "run", "--space", write_space(model="vg_tpt"), expect=2).err


def test_corrupt_ledger_is_rejected_and_not_overwritten(msa, monkeypatch):
    patch_training(monkeypatch, make_convex_curve)
    write_space()
    msa(*SEARCH_ARGS)
    path = Path("run/ledger.jsonl")
    lines = path.read_text().splitlines(keepends=True)
    for corrupt_text, message in (
        ("".join([*lines[:5], "{oops\n", *lines[6:]]), "ledger.jsonl:6: this line is corrupt"),
        ("".join([*lines[:5], *lines[6:]]), "ledger.jsonl:6: this line is corrupt"),
        ("".join(lines).replace('"format":2', '"format":3'), "upgrade msa-search"),
        ("".join(lines).replace('"job":"trial-1"', '"job":"../x"'), "is corrupt"),
        ("", "no usable ledger.jsonl"),
    ):
        path.write_text(corrupt_text)
        assert message in msa(*SEARCH_ARGS, expect=2).err
        assert path.read_text() == corrupt_text


def test_second_driver_is_rejected_and_status_reports_running(msa, monkeypatch):
    patch_training(monkeypatch, make_convex_curve)
    write_space()
    msa(*SEARCH_ARGS)
    original_ledger = Path("run/ledger.jsonl").read_bytes()
    with lock_run_directory(Path("run")):
        assert "another search is running" in msa(*SEARCH_ARGS, expect=2).err
        assert ": running." in msa("status", "run").out
    assert Path("run/ledger.jsonl").read_bytes() == original_ledger


def test_full_disk_during_checkpoint_does_not_fail_trial(msa, monkeypatch):
    def raise_disk_full(*arguments):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    write_space(trials=1)
    monkeypatch.setattr(job_runner, "CHECKPOINT_SECONDS", 0)
    with monkeypatch.context() as patch:
        patch.setattr(torch, "save", raise_disk_full)
        assert "No space left on device" in msa(*SEARCH_ARGS, expect=1).err
    msa(*SEARCH_ARGS)
    assert read_table("run", "trials").state.tolist() == ["complete"] and not read_records("run", "crash")


def test_time_limit_exits_with_code_75(msa):
    write_space()
    assert (
        "Stopped by the time limit. Resume with: msa-search --resume run"
        in msa(*SEARCH_ARGS, "--time-limit", "0s", expect=75).out
    )
    assert read_table("run", "trials").empty


@pytest.mark.parametrize(
    ("fixture", "variant_count", "tolerance"),
    [("format-1", 5, 0.02), ("format-1-misa-gmc", 14, 1e-5), ("format-2", 14, 1e-5)],  # format-1 was trained in bf16
)
def test_stored_run_of_each_format_supports_report_predict_and_resume(msa, fixture, variant_count, tolerance):
    shutil.copytree(ROOT / "tests/fixtures" / fixture, "old")
    msa("report", "old/run")
    stored = {name: read_table("old/run", name) for name in ("trials", "seeds", "ablations", "predictions")}
    assert stored["trials"].state.tolist() == ["complete", "complete", "running"]
    assert stored["seeds"].test_mae.notna().any() and stored["ablations"].variant.nunique() == variant_count
    msa("predict", "old/run", "--data", "old/clips.parquet")
    winner = read_records("old/run", "verdict")[0]["winner"]
    expected = stored["predictions"].query(f"variant.isna() and trial == {winner} and seed == 1")
    actual = pd.read_parquet("predictions.parquet").set_index("id").prediction[expected.id]
    assert actual.tolist() == pytest.approx(expected.prediction.tolist(), abs=tolerance) and len(expected) == 12
    msa("--resume", "old/run", "--data", "old/clips.parquet")
    assert read_table("old/run", "trials")[:2].equals(stored["trials"][:2])
    assert [record["epoch"] for record in read_records("old/run", "epoch") if record["job"] == "trial-2"] == [1, 2]
    assert len(read_records("old/run", "verdict")) == 2
    migrated, original = (
        Path(root, "run/ledger.jsonl").read_text().splitlines() for root in ("old", ROOT / "tests/fixtures" / fixture)
    )
    assert read_records("old/run", "run")[0]["format"] == 2 and migrated[1 : len(original)] == original[1:]
    msa("--resume", "old/run")
    assert len(read_records("old/run", "verdict")) == 2
