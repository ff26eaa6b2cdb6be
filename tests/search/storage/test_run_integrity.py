"""External changes to a run's files, code or hardware must not lose results or mix incomparable scores."""

import os
import shutil
from pathlib import Path

import pandas as pd
import pytest

from msa_search.models.misa import misa_gmc
from msa_search.models.misa.misa_losses import compute_overlap
from msa_search.models.runtime import device
from msa_search.models.training import trainer
from msa_search.search.storage import run_state
from msa_search.search.storage.ledger import lock_run_directory
from support import (
    call_before_append,
    kill_before,
    make_convex_curve,
    patch_training,
    read_records,
    read_scores,
    read_table,
    write_pickle,
    write_space,
    write_table,
)

SEARCH_ARGS = ("--space", "space.yaml", "--out", "run", "--confirm", 0)
CONFIRM_ARGS = ("--space", "space.yaml", "--confirm", 1, "--seeds", "1,11")
LEDGER_PATH = Path("run/ledger.jsonl")


def replace_ledger(content):
    Path("copy").write_bytes(content)
    Path("copy").replace(LEDGER_PATH)


LEDGER_MUTATIONS = {
    "replaced": lambda: replace_ledger(LEDGER_PATH.read_bytes()),
    "replaced by other content": lambda: replace_ledger(b"edited\n"),
    "deleted": LEDGER_PATH.unlink,
    "truncated in place": lambda: os.truncate(LEDGER_PATH, 100),
    "directory deleted": lambda: shutil.rmtree("run"),
}


def is_start_of_trial_2(record):
    return record.type == "start" and record.job == "trial-2"


@pytest.mark.parametrize("mutation", LEDGER_MUTATIONS)
def test_ledger_modified_during_search_is_restored(msa, monkeypatch, mutation):
    patch_training(monkeypatch, make_convex_curve)
    write_space(trials=6)
    with call_before_append(monkeypatch, lambda record: is_start_of_trial_2(record) and LEDGER_MUTATIONS[mutation]()):
        assert "has been restored" in msa(*SEARCH_ARGS).out
    assert len(read_records("run", "end")) == 6 and "6 of 6 trials done" in msa("status", "run").out
    backups = [path.read_bytes() for path in Path("run").glob("ledger.jsonl.*")]
    assert backups == ([b"edited\n"] if mutation == "replaced by other content" else [])


def test_replaced_ledger_locked_by_second_driver_is_not_overwritten(msa, monkeypatch):
    def start_second_driver(record):
        if is_start_of_trial_2(record):
            replace_ledger(b"".join(LEDGER_PATH.read_bytes().splitlines(keepends=True)[:2]))
            shutil.rmtree("run/tables", ignore_errors=True)
            second_driver_lock.__enter__()

    patch_training(monkeypatch, make_convex_curve)
    write_space()
    second_driver_lock = lock_run_directory(Path("run"))
    with call_before_append(monkeypatch, start_second_driver):
        assert "another search now writes to it" in msa(*SEARCH_ARGS, expect=1).err
    second_driver_lock.__exit__(None, None, None)
    (recovered_path,) = Path("run").glob("ledger.jsonl.recovered-*")
    assert recovered_path.read_text().count('"type":"end"') == 2 and not read_records("run", "end")


def test_resume_rejects_changed_builtin_model_and_accepts_equivalent_code(msa, monkeypatch):
    patch_training(monkeypatch, make_convex_curve)
    write_space(trials=1)
    msa(*SEARCH_ARGS)
    monkeypatch.setattr(
        misa_gmc, "compute_overlap", lambda shared, private, mask: compute_overlap(private, shared, mask)
    )
    msa("--resume", "run", "--trials", 2)
    for edited_loss in (lambda *args: 1.1 * compute_overlap(*args), lambda *args: compute_overlap(*args) * -1):
        monkeypatch.setattr(misa_gmc, "compute_overlap", edited_loss)
        assert "computes other losses or predictions" in msa("--resume", "run", "--trials", 3, expect=2).err
    assert "computes other" in msa("--space", "space.yaml", "--from", "run", "--out", "next", expect=2).err
    assert len(read_records("run", "end")) == 2


@pytest.mark.parametrize(("has_bf16_initially", "has_bf16_on_resume"), [(True, False), (False, True)])
def test_auto_precision_is_preserved_on_resume(msa, monkeypatch, has_bf16_initially, has_bf16_on_resume):
    write_space(trials=2, fixed={"train.max_epochs": 1})
    monkeypatch.setattr(device, "has_native_bf16", lambda device: has_bf16_initially)
    msa(*SEARCH_ARGS, "--out", "reference")
    msa(*SEARCH_ARGS, "--trials", 1)
    monkeypatch.setattr(device, "has_native_bf16", lambda device: has_bf16_on_resume)
    assert "This run began in" in msa("--resume", "run", "--trials", 2).out
    assert read_scores("run").equals(read_scores("reference"))
    assert set(read_table("run", "trials").precision) == {"bf16" if has_bf16_initially else "fp32"}


def test_restarted_trial_is_not_pruned_at_previously_completed_epoch(msa, monkeypatch):
    curves = {3e-3: [0.9] * 5, 1e-3: [0.8, 0.8, 0.5, 0.4, 0.4]}
    patch_training(monkeypatch, lambda values: curves[values["train.lr"]])
    write_space(space={"train.lr": list(curves)}, fixed={"train.max_epochs": 5})
    with kill_before(monkeypatch, "epoch", "trial-1", 5):
        msa(*SEARCH_ARGS)
    curves[1e-3][:2] = 1.0, 1.0  # equivalent to the other trials improving before the restart
    msa(*SEARCH_ARGS)
    assert read_table("run", "trials").state.tolist() == ["complete", "complete"]


def test_three_consecutive_out_of_memory_failures_stop_search(msa, monkeypatch):
    def raise_out_of_memory(values):
        raise RuntimeError(f"CUDA out of memory. Tried to allocate {values['train.lr']} GiB")

    patch_training(monkeypatch, raise_out_of_memory)
    write_space(trials=9)
    assert "3 trials in a row failed with out of memory" in msa(*SEARCH_ARGS, expect=1).err
    assert len(read_records("run", "end")) == 3


def test_warm_start_with_different_metric_evaluates_test_split_at_its_best_epoch(msa, monkeypatch):
    compute_metrics = trainer.compute_metrics
    monkeypatch.setattr(
        trainer, "compute_metrics", lambda *args: (scores := compute_metrics(*args)) | {"corr": scores["mae"]}
    )
    msa(*CONFIRM_ARGS, "--space", write_space(space={}), "--out", "first")
    write_space(space={}, metric="corr")
    msa(*CONFIRM_ARGS, "--out", "warm_start", "--from", "first")
    msa(*CONFIRM_ARGS, "--out", "cold_start")
    assert read_table("first", "seeds").best_epoch.tolist() != read_table("cold_start", "seeds").best_epoch.tolist()
    assert read_scores("warm_start", "seeds").equals(read_scores("cold_start", "seeds"))


def test_recorded_verdict_is_unchanged_by_new_ranking_rule(msa, monkeypatch):
    write_space(trials=3, fixed={"train.max_epochs": 1})
    msa(*CONFIRM_ARGS, "--out", "run")
    assert read_records("run", "session")[0]["rules"].keys() == {"sampler", "pruner", "confirmation"}
    original_records = read_records("run", "verdict"), read_records("run", "start")
    monkeypatch.setattr(run_state, "find_best_index", lambda metric, values: values.index(max(values)))
    monkeypatch.setattr(run_state, "to_sort_key", lambda metric, value: -value)
    assert "gone on since this verdict" not in msa("status", "run").out
    monkeypatch.setattr(run_state.RunState, "best_winner_job", None)  # weight retention is not under test
    msa("--resume", "run")
    assert (read_records("run", "verdict"), read_records("run", "start")) == original_records


def test_commands_do_not_overwrite_inputs(msa):
    write_pickle("data/Processed/unaligned_50.pkl")
    content = write_table("data/label.csv").read_bytes()
    msa("--space", write_space(space={}, data="data/label.csv"), "--seeds", 1, "--out", "run")
    os.link("data/label.csv", "hard_link.csv")
    for data_path, output_path in (
        ("data", "data/label.csv"),
        ("data/label.csv", "hard_link.csv"),
        ("data/Processed", "data/label.csv"),
    ):
        assert "would be overwritten" in msa("predict", "run", "--data", data_path, "--out", output_path, expect=2).err
    for _ in range(2):
        msa("predict", "run", "--data", "data", "--out", "data/scored.csv")
    assert Path("data/label.csv").read_bytes() == content
    assert "is an input" in msa("--space", "run/best.yaml", "--out", "run", expect=2).err


def test_prediction_csv_preserves_clip_ids_and_escapes_formulas(msa):
    msa("--space", write_space(space={}, data=str(write_table("t.csv"))), "--seeds", 1, "--out", "run")
    Path("new.csv").write_text("id,text\n-3g5yACwYnA$_$10,-good\n-1+cmd|x,bad\n")
    msa("predict", "run", "--data", "new.csv", "--out", "scored.csv")
    scored = pd.read_csv("scored.csv")
    assert scored.id.tolist() == ["-3g5yACwYnA$_$10", "'-1+cmd|x"] and scored.text[0] == "'-good"
