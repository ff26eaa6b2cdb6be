"""The data's content determines its metrics and its comparability with published rows. Options only control parsing."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from msa_search.data import catalog
from msa_search.data.recognition import describe_corpus
from msa_search.data.source import open_source
from msa_search.search import api
from support import (
    ROOT,
    get_real_data,
    make_small_dataset,
    read_records,
    read_report,
    read_scores,
    read_table,
    write_encoder,
    write_pickle,
    write_space,
    write_table,
)

CHECK_ARGS = ("check", "--space", "space.yaml")
SEARCH_ARGS = ("--space", "space.yaml", "--out", "run", "--seeds", 1)


@pytest.fixture
def clips(msa):
    """The generated table as a DataFrame. Tests modify it and save it as t.csv."""
    write_space(space={}, data="t.csv", preset=None, fixed={"train.max_epochs": 1})
    return pd.read_csv(write_table("t.csv"))


@pytest.fixture
def mosei_catalog_entry(monkeypatch):
    monkeypatch.setitem(catalog.CORPORA, "mosei", describe_corpus(make_small_dataset(), "CMU-MOSEI", 3))


TABLE_EDITS = {
    "no ids": (lambda df: df.drop(columns=["video_id", "clip_id", "id"], errors="ignore"), True, True),
    "float32, shuffled, lower case": (
        lambda df: df.assign(label=df.label.astype("float32").astype(float), text=df.text.str.lower())[
            ["text", "label", "mode"]
        ].sample(frac=1, random_state=0),
        True,
        True,
    ),
    "one label changed": (lambda df: df.assign(label=df.label.mask(df.index == 5, 0.123)), True, False),
    "texts replaced": (lambda df: df.assign(text="clip " + df.index.astype(str)), True, False),
    "new split, no ids": (
        lambda df: df.assign(mode=df["mode"].to_numpy()[::-1])[["text", "label", "mode"]],
        True,
        False,
    ),
    "binary labels": (lambda df: df.assign(label=(df.label > 0).astype(int)), False, False),
    "equal sizes only": (
        lambda df: df.assign(text="clip " + df.index.astype(str))[["text", "label", "mode"]],
        False,
        False,
    ),
}


@pytest.mark.parametrize("edit", TABLE_EDITS)
@pytest.mark.parametrize("data", ["generated", "mosi"])
def test_standard_split_requires_standard_clips_and_labels(tmp_path, mosei_catalog_entry, data, edit):
    path = write_table(tmp_path / "t.csv") if data == "generated" else get_real_data("mosi/label.csv")
    apply_edit, is_recognised, is_standard = TABLE_EDITS[edit]
    apply_edit(pd.read_csv(path, dtype={"clip_id": str}).rename(columns={"split": "mode"})).to_csv(
        tmp_path / "edited.csv", index=False
    )
    source = open_source(tmp_path / "edited.csv", tmp_path / "cache")
    assert (source.corpus, source.standard_split) == (
        {"generated": "mosei"}.get(data, data) if is_recognised else None,
        is_standard,
    )


def test_format_1_run_with_nonstandard_labels_omits_published_rows(msa):
    Path("old").mkdir()
    content = (ROOT / "tests/fixtures/format-1/run/ledger.jsonl").read_text()
    Path("old/ledger.jsonl").write_text(
        content.replace('"corpus":null,"standard_split":false', '"corpus":"mosi","standard_split":true')
    )
    msa("report", "old")
    assert "published" not in Path("old/tables/results.csv").read_text()


def test_preset_sets_hyperparameters_and_data_sets_metrics_and_published_rows(msa, clips, mosei_catalog_entry):
    write_space(space={}, data="t.csv", preset="sims", fixed={"train.max_epochs": 1})
    assert "preset sims, and the metrics CMU-MOSEI's" in msa(*SEARCH_ARGS).out
    baseline = read_records("run", "run")[0]["plan"]["baseline"]
    assert baseline["recon.weight"] == 0.8 and baseline["text.max_tokens"] == 50
    results = pd.read_csv("run/tables/results.csv").set_index("Model")
    assert results["Acc-7 ↑"]["TFN (published)"] == 51.68 and "paper" not in results.index[0]


def test_labels_outside_scale_are_rejected_and_remedies_work(msa, clips):
    clips.assign(label=np.sign(clips.label).astype(int) + 1).to_csv("t.csv", index=False)
    error = msa(*CHECK_ARGS, "--preset", "mosi", expect=2).err
    assert "look like class codes: none is negative" in error and "--label-map 0=-1,1=0,2=1" in error
    msa(*CHECK_ARGS, "--preset", "mosi", "--label-map", "0=-1,1=0,2=1")
    msa(*SEARCH_ARGS, "--preset", "none")
    assert "valid_acc7" not in read_table("run", "trials")
    clips.assign(label=clips.label.mask(clips.id == "test$_$3", 25)).to_csv("t.csv", index=False)
    assert "the test clip test$_$3 has the label 25" in msa(*CHECK_ARGS, "--preset", "mosi", expect=2).err


def test_text_with_only_unknown_tokens_is_rejected(msa, clips):
    write_encoder("bert")
    msa(*CHECK_ARGS, "--set", "text.encoder=bert")
    clips.assign(text="那场戏还算凑合").to_csv("t.csv", index=False)
    error = msa(*CHECK_ARGS, "--set", "text.encoder=bert", expect=2).err
    assert "100% of the training text's tokens are unknown" in error and "bert-base-chinese" in error


def test_sims_v2_directory_selects_chinese_encoder_and_sims_metrics(msa):
    split = {"raw_text": ["那场戏还算凑合", "这趟旅行很好"], "regression_labels": [-0.4, 1.0]}
    write_pickle("v2/Processed/sims_unaligned.pkl", {name: dict(split) for name in ("train", "valid", "test")})
    write_space(space={}, data="v2", preset=None, fixed={"train.max_epochs": 1})
    msa(*SEARCH_ARGS)
    assert read_records("run", "run")[0]["plan"]["paper"]["text.encoder"] == "google-bert/bert-base-chinese"
    assert "valid_acc3" in read_table("run", "trials")


def test_duplicates_of_training_rows_are_counted_except_short_texts(msa, clips):
    clips.loc[[0, 60], ["text", "label"]] = "Okay", 0.0
    clips.drop(columns="id").to_csv("t.csv", index=False)
    assert "Exact copies" not in msa(*CHECK_ARGS).out
    long_rows = clips[(clips.split == "train") & (clips.text.str.len() > 30)][:3]
    pd.concat([clips, long_rows.assign(split="test")]).drop(columns="id").to_csv("t.csv", index=False)
    assert all(
        "text and label: 3 test clips" in text for text in (msa(*CHECK_ARGS).out, msa(*SEARCH_ARGS).out, read_report())
    )


def test_data_without_test_split_is_confirmed_on_validation(msa, clips):
    clips[clips.split != "test"].to_csv("t.csv", index=False)
    write_space(data="t.csv", trials=2, fixed={"train.max_epochs": 1})
    assert "no test split, so there is no test score" in msa(*SEARCH_ARGS).out
    msa("ablate", "run")
    msa("predict", "run", "--data", "t.csv")
    seeds = read_table("run", "seeds")
    assert (
        seeds.test_mae.isna().all()
        and read_records("run", "verdict")[0]["winner"] == seeds.trial[seeds.valid_mae.idxmin()]
    )
    assert "Validation scores (there is no test split)" in read_report() and "Test scores" not in read_report()
    assert pd.read_csv("run/tables/ablation-components.csv")["MAE ↓"].dtype == float


def test_read_options_persist_for_resume_best_yaml_and_predict(msa, clips):
    table = pd.DataFrame({"Sentence": clips.text, "Mood": np.where(clips.label > 0, "good", "bad")})
    table.to_csv("t.csv", index=False)
    options = {"column_map": "text=Sentence,label=Mood", "label_map": "bad=-1,good=1", "split_ratios": "60,20,20"}
    msa(
        *SEARCH_ARGS,
        *(argument for name, value in options.items() for argument in (f"--{name.replace('_', '-')}", value)),
    )
    msa("--resume", "run")
    msa("--space", "run/best.yaml", "--out", "best", "--confirm", 0)
    api.search("space.yaml", out="python", confirm=0, **options | {"label_map": {"bad": -1, "good": 1}})
    Path("keys.yaml").write_text(json.dumps(json.loads(Path("space.yaml").read_text()) | options))
    msa("--space", "keys.yaml", "--out", "keys", "--confirm", 0)
    assert all(read_scores(name).equals(read_scores("run")) for name in ("best", "python", "keys"))
    table[["Sentence"]].to_csv("mapped_columns.csv", index=False)
    clips[["text"]].to_csv("default_columns.csv", index=False)
    run = api.open_run("run")
    assert run.predict("mapped_columns.csv").equals(run.predict("default_columns.csv"))


def test_wandb_sweep_file_produces_single_line_error(msa):
    Path("sweep.yaml").write_text(
        "program: fit.py\nproject: a\nmethod: random\nparameters:\n  lr: {min: 0.1, max: 1}\n"
    )
    (line,) = msa("check", "--space", "sweep.yaml", expect=2).err.splitlines()
    assert "W&B sweep" in line and "`parameters` becomes `space`" in line
