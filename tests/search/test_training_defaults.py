"""The defaults that depend on the data and the encoder: letter case, label scale and `train.encoder_lr`."""

import shutil
from pathlib import Path

import pandas as pd
import pytest

from msa_search.data.cache import get_cache_root
from msa_search.data.preprocessing import is_uppercase
from msa_search.data.readers.synthetic import generate_demo_dataset
from msa_search.models.encoders.convert import fetch_encoder
from msa_search.models.pretrained import Architecture
from msa_search.search import api
from msa_search.search.config import encoder_defaults
from msa_search.search.config.encoder_defaults import get_default_encoder_lrs
from msa_search.search.storage.ledger import read_run
from support import ROOT, read_records, read_scores, read_table, write_encoder, write_space, write_table

SEARCH_ARGS = ("--space", "space.yaml", "--seeds", 1)


@pytest.fixture
def clips(msa):
    return pd.read_csv(write_table("t.csv"))


def write_cased_encoder(directory):
    """Its vocabulary has each word in both cases."""
    import transformers

    tokenizer = fetch_encoder("tiny", get_cache_root(), generate_demo_dataset().splits["train"].texts).tokenizer
    words = dict.fromkeys(form for word in sorted(tokenizer.get_vocab()) for form in (word, word.upper()))
    vocabulary = {word: index for index, word in enumerate(["[PAD]", "[MASK]", *words])}
    config = transformers.BertConfig(
        vocab_size=len(vocabulary), hidden_size=12, num_hidden_layers=1, intermediate_size=8
    )
    transformers.BertModel(config).save_pretrained(directory)
    transformers.BertTokenizer(vocabulary, do_lower_case=False).save_pretrained(directory)


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["A LOT OF SAD PARTS", "IT'S OK"], True),
        (["I LOVED it, a lot"], False),
        (["这部电影很OK"], False),
        (["1"], False),
    ],
)
def test_is_uppercase(texts, expected):
    assert is_uppercase(texts) == expected


def test_capitals_are_lowercased_in_training_and_prediction(msa, clips):
    write_cased_encoder("cased")
    clips.assign(text=clips.text.str.upper()).to_csv("upper.csv")
    write_space(space={}, data="t.csv", fixed={"text.encoder": "cased", "train.max_epochs": 1})
    assert "lower-cased" not in msa(*SEARCH_ARGS, "--out", "lower").out
    assert "lower-cased" in msa(*SEARCH_ARGS, "--out", "upper", "--data", "upper.csv").out
    msa(*SEARCH_ARGS, "--out", "off", "--data", "upper.csv", "--set", "text.lowercase=false")
    assert read_scores("upper", "seeds").equals(read_scores("lower", "seeds"))
    assert not read_scores("off", "seeds").equals(read_scores("lower", "seeds"))

    def predict(directory, data):
        return api.open_run(directory).predict(data).prediction.tolist()

    assert predict("upper", "upper.csv") == predict("upper", "t.csv") == predict("lower", "t.csv")
    assert predict("lower", "upper.csv") != predict("lower", "t.csv")  # the training split decides, not the new clips
    error = msa(*SEARCH_ARGS, "--out", "new", "--data", "upper.csv", "--from", "off", expect=2).err
    assert "text.lowercase = false" in error


def test_scaling_the_labels_scales_scores_and_predictions(msa, clips):
    write_space(space={}, data="t.csv", preset=None)
    clips.assign(label=20 * clips.label + 60).to_csv("scaled.csv")
    msa(*SEARCH_ARGS, "--out", "unit")
    msa(*SEARCH_ARGS, "--out", "scaled", "--data", "scaled.csv")
    unit, scaled = (read_table(name, "seeds").iloc[0] for name in ("unit", "scaled"))
    assert (scaled.valid_mae, scaled.test_mae) == pytest.approx((20 * unit.valid_mae, 20 * unit.test_mae), rel=1e-3)
    unit, scaled = (api.open_run(name).predict("t.csv").prediction.to_numpy() for name in ("unit", "scaled"))
    assert scaled == pytest.approx(20 * unit + 60, abs=0.1)


@pytest.mark.parametrize(
    ("name", "width", "expected"),
    [
        ("/models/bert-base-uncased", 768, 1e-4),
        ("minilm", 384, 1e-4),
        ("roberta-base", 768, 2.5e-5),
        ("large", 1024, 1e-5),
    ],
)
def test_default_encoder_lr(name, width, expected):
    preset = {"text.encoder": "google-bert/bert-base-uncased", "train.encoder_lr": 1e-4}
    assert get_default_encoder_lrs(preset, {name: Architecture(width, 1, 1, 1, 1, 1, 0)}) == {name: expected}


def test_searched_encoders_get_their_own_lr_unless_it_is_set(msa, monkeypatch):
    monkeypatch.setattr(encoder_defaults, "_MAX_SMALL_WIDTH", 32)
    write_encoder("wide", "mpnet", width=64)
    write_space(space={"text.encoder": ["tiny", "wide"]}, fixed={"train.max_epochs": 1})
    assert "train.encoder_lr is 2.5e-05" in msa(*SEARCH_ARGS, "--out", "default").out
    msa(*SEARCH_ARGS, "--out", "set", "--set", "train.encoder_lr=1e-4", "--confirm", 0)
    for directory, expected in (("default", [1e-4, 2.5e-5]), ("set", [1e-4, 1e-4])):
        run = read_run(Path(directory))
        assert [run.get_settings(job)["train.encoder_lr"] for job in run.trials] == expected
    is_equal = read_table("default", "trials").valid_mae == read_table("set", "trials").valid_mae
    assert is_equal.tolist() == [True, False]
    write_space(fixed={"train.max_epochs": 1})
    msa(*SEARCH_ARGS, "--out", "narrow", "--from", "default", "--trials", 2, "--confirm", 0)
    assert read_run(Path("narrow")).imported_trial_count == 1


def test_vg_tpt_names_the_encoders_that_it_can_prompt(msa):
    write_encoder("mpnet", "mpnet")
    error = msa("check", "--space", write_space(model="vg_tpt", fixed={"text.encoder": "mpnet"}), expect=2).err
    assert "cannot insert prompts" in error
    assert "roberta" in error


@pytest.mark.parametrize("fixture", ["format-1", "format-1-misa-gmc"])
def test_format_1_run_keeps_its_meaning(msa, fixture):
    shutil.copytree(ROOT / "tests/fixtures" / fixture / "run", "run")
    run = read_run(Path("run"))
    values = run.get_settings(run.trials[0])
    assert (values["text.lowercase"], values["train.ema"], values["train.standardize_labels"]) == (
        "false",
        False,
        False,
    )
    assert run.ensemble_jobs == [run.best_winner_job]


def test_repeated_command_resumes_with_the_recorded_defaults(msa, clips, monkeypatch):
    write_space(data="t.csv", preset=None, fixed={"train.max_epochs": 1})
    with monkeypatch.context() as patch:
        patch.setattr("msa_search.models.base._GENERAL_PRESET", {})
        msa(*SEARCH_ARGS, "--out", "run", "--trials", 1, "--confirm", 0)
    msa(*SEARCH_ARGS, "--out", "run", "--trials", 2)
    assert len(read_records("run", "end")) == 2
    assert api.open_run("run").best_settings["train.ema"] is False
