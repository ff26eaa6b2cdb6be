"""Each published table format loads with the same fingerprint as the canonical CSV file."""

import json
import re
import shlex
from pathlib import Path

import pandas as pd
import pytest

from msa_search.data.errors import InputError
from msa_search.data.read_options import parse_read_options
from msa_search.data.source import open_source
from support import make_small_dataset, to_mmsa_columns, write_pickle, write_table

CANONICAL_TABLE = pd.DataFrame(
    {
        "text": ['well, he said "no"', "NA", "café; good", "None at all", "fine", "awful stuff"],
        "label": [-1.0, 0.0, 1.0, -1.0, 1.0, -1.0],
        "split": ["train", "train", "train", "valid", "valid", "test"],
    }
)
STRING_LABEL_TABLE = CANONICAL_TABLE.assign(
    label=CANONICAL_TABLE.label.map({-1: "Negative", 0: "so, so", 1: "POSITIVE "})
)
RENAMED_COLUMN_TABLE = CANONICAL_TABLE.rename(columns={"text": "The Sentence", "label": "Score, mean"}).assign(
    label="unrelated"
)


@pytest.fixture
def load_source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda path, **options: open_source(Path(path), tmp_path / "cache", options=parse_read_options(**options))


@pytest.fixture
def expected_fingerprint(load_source):
    CANONICAL_TABLE.to_csv("canonical.csv", index=False)
    return load_source("canonical.csv").fingerprint


def write_split_files(table, names, write_file):
    Path("splits").mkdir()
    for name, (_, split_rows) in zip(names, table.groupby("split", sort=False), strict=False):
        write_file(split_rows.drop(columns="split"), Path("splits", name))
    return "splits"


def write_tsv(table, path):
    table.to_csv(path, sep="\t", index=False)


@pytest.mark.parametrize(
    ("names", "write_file"),
    [
        (["train.tsv", "dev.tsv", "test.tsv"], write_tsv),
        (["MeldTrain.txt", "val_sent_emo.txt", "TESTSET-2.txt"], write_tsv),
        (
            ["train.jsonl", "valid.jsonl", "test.jsonl"],
            lambda table, path: table.to_json(path, orient="records", lines=True),
        ),
        ([f"{name}-00000-of-00001.parquet" for name in ("train", "validation", "test")], pd.DataFrame.to_parquet),
    ],
)
def test_reads_directory_with_one_table_per_split(load_source, expected_fingerprint, names, write_file):
    write_split_files(CANONICAL_TABLE, names, write_file)
    Path("splits/README.txt").write_text("not a table")
    assert load_source("splits").fingerprint == expected_fingerprint


def test_per_file_ids_are_prefixed_and_cross_split_duplicate_is_rejected(load_source):
    table_with_ids = CANONICAL_TABLE.assign(id=CANONICAL_TABLE.groupby("split").cumcount())
    write_split_files(table_with_ids, ["train.tsv", "dev.tsv", "test.tsv"], write_tsv)
    assert load_source("splits").dataset.splits["valid"].ids == ["valid-0", "valid-1"]
    Path("splits/dev.tsv").write_text("text\tlabel\tid\nNA\t0\t1\n")
    Path("splits/test.tsv").unlink()
    with pytest.raises(InputError, match="the clip 1 is in two splits"):
        load_source("splits")


@pytest.mark.parametrize(
    ("table", "csv_options", "options"),
    [
        (RENAMED_COLUMN_TABLE, {}, {"column_map": "text=the sentence,label=Score, mean"}),
        (RENAMED_COLUMN_TABLE, {"sep": ";", "decimal": ","}, {"column_map": {"text": "The Sentence", "label": 2}}),
        (RENAMED_COLUMN_TABLE, {}, {"column_map": "text=1,label=2"}),
        (CANONICAL_TABLE, {"header": False}, {"column_map": "text=1,label=2,split=3"}),
        (CANONICAL_TABLE, {"header": False, "sep": "\t"}, {"column_map": "text=1,label=2,split=3"}),
        (STRING_LABEL_TABLE, {}, {"label_map": "negative=-1,so, so=0,positive=1"}),
        (
            STRING_LABEL_TABLE,
            {"header": False},
            {"label_map": {"Negative": -1, "so, so": 0, "positive": 1}, "column_map": "text=1,label=2,mode=3"},
        ),
        (CANONICAL_TABLE.assign(label=CANONICAL_TABLE.label + 1), {}, {"label_map": "0=-1,1=0,2=1"}),
    ],
)
def test_column_map_and_label_map_preserve_fingerprint(load_source, expected_fingerprint, table, csv_options, options):
    table.to_csv("other.csv", index=False, **csv_options)
    assert load_source("other.csv", **options).fingerprint == expected_fingerprint


@pytest.mark.parametrize(
    ("name", "options"),
    [("a.jsonl", {"lines": True}), ("a.json", {"lines": True}), ("a.json", {"indent": 1}), ("a.json", {})],
)
def test_reads_json_lines_and_json_arrays(load_source, expected_fingerprint, name, options):
    Path("data").mkdir()
    CANONICAL_TABLE.to_json(Path("data", name), orient="records", **options)
    assert load_source("data").fingerprint == expected_fingerprint


def test_reads_json_keyed_by_id_or_split(load_source, expected_fingerprint):
    CANONICAL_TABLE.set_axis([f"row-{number}" for number in range(1, 7)]).to_json("by_id.json", orient="index")
    by_split = {
        name: split_rows.drop(columns="split").to_dict("records")
        for name, split_rows in CANONICAL_TABLE.groupby("split", sort=False)
    }
    Path("by_split.json").write_text(json.dumps(by_split))
    assert load_source("by_id.json").fingerprint == load_source("by_split.json").fingerprint == expected_fingerprint


def test_binary_parquet_column_is_decoded_as_text(load_source, expected_fingerprint):
    CANONICAL_TABLE.assign(text=CANONICAL_TABLE.text.str.encode("utf-8")).to_parquet("bytes.parquet")
    assert load_source("bytes.parquet").fingerprint == expected_fingerprint


@pytest.mark.parametrize("is_labelled", [True, False])
def test_unbalanced_quotes_never_merge_rows(load_source, tmp_path, is_labelled):
    texts = ["plain", '"we will be back', "between", 'the end"', '"Great" film']
    Path("a.tsv").write_text("text\tlabel\tsplit\n" + "".join(f"{text}\t1\ttrain\n" for text in texts))
    (split,) = open_source(Path("a.tsv"), tmp_path / "cache", is_labelled).dataset.splits.values()
    assert split.texts == texts
    Path("a.csv").write_text(Path("a.tsv").read_text().replace("\t", ",").replace('"Great"', "Great"))
    with pytest.raises(InputError, match="a.csv:3: .* closes on line 5"):
        open_source(Path("a.csv"), tmp_path / "cache", is_labelled)
    Path("a.csv").write_text('text,label,split\n"two\nlines",1,train\n')
    assert load_source("a.csv").dataset.splits["train"].texts == ["two\nlines"]


def test_split_ratios_group_by_video_and_ignore_row_order(load_source):
    table = pd.DataFrame(
        [
            {"video_id": f"v{video}", "clip_id": clip, "text": f"{video} {clip}", "label": 1}
            for video in range(60)
            for clip in range(video % 7 + 1)
        ]
    )
    assignments = []
    for rows in (table, table[::-1]):
        rows.to_csv("a.csv", index=False)
        splits = load_source("a.csv", split_ratios="80,10,10").dataset.splits
        assignments.append({(clip.partition("$")[0], name) for name, split in splits.items() for clip in split.ids})
    assert assignments[0] == assignments[1] and len(assignments[0]) == 60
    assert [len(split) / len(table) for split in splits.values()] == pytest.approx([0.8, 0.1, 0.1], abs=0.02)


def test_two_ratios_split_train_and_preserve_test_split(load_source):
    CANONICAL_TABLE.replace({"valid": "train"}).to_csv("a.csv", index=False)
    splits = load_source("a.csv", split_ratios=[0.8, 0.2]).dataset.splits
    assert {name: len(split) for name, split in splits.items()} == {"train": 4, "valid": 1, "test": 1}
    assert splits["test"].texts == ["awful stuff"]
    with pytest.raises(InputError, match="would make a test split, and it has one"):
        load_source("a.csv", split_ratios="80,10,10")


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        (
            "a.csv",
            "Utterance,Sentiment,split\ngood film,1,train\n",
            {},
            "'Utterance', 'Sentiment', 'split'.*--column-map text=Utterance,label=COLUMN",
        ),
        (
            "a.csv",
            "v1,0001,a good film,0.2,0.4,train\n",
            {},
            "3='a good film', 4='0.2'.*--column-map text=3,label=COLUMN,split=6",
        ),
        ("a.csv", "text,score,split\ngood,1,train\n", {}, "no label column.*--column-map label=COLUMN"),
        ("a.csv", "good,n/a\nbad,-1\n", {"column_map": "text=1,label=2"}, "a.csv:1: the label is 'n/a'"),
        ("a.csv", "text,label\ngood,1\n", {}, "--split-ratios 80,10,10"),
        (
            "a.csv",
            "text,label,split\na,Positive,train\nb,joy,test\n",
            {},
            "a.csv:2: .*--label-map joy=NUMBER,positive=1",
        ),
        (
            "a.csv",
            "text,label,split\na,pos,train\nb,meh,test\n",
            {"label_map": "pos=1"},
            "a.csv:3: .*'meh', which is missing from --label-map",
        ),
        ("a.csv", "text,label\na,1\n", {"column_map": "label=Score"}, "label=Score, and there is no such column"),
        ("a.csv", "text,label,split\n" + "a" * 200_000 + ",1,train\n", {}, "a.csv:2: a cell is longer than the limit"),
        ("a.jsonl", '{"text": "a", "label": 1}\n{"text": }\n', {}, "a.jsonl:2: invalid JSON"),
        ("a.json", '{"1": {"text": "a"}, "1": {"text": "b"}}', {}, "duplicate key '1'"),
        ("a.json", '[{"text": ["a"], "label": 1}]', {}, "item 1: text is"),
        ("a.json", "[1, 2]", {}, "give each clip as an object"),
        ("a.csv", "", {"column_map": "txt=1"}, "did you mean text"),
        ("a.csv", "", {"label_map": "good=high"}, "replace 'high' with a number"),
        ("a.csv", "", {"split_ratios": "80,30,10"}, "add up to 120"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_invalid_table_error_names_value_and_remedy(load_source, name, content, options, message):
    Path(name).write_text(content)
    with pytest.raises(InputError, match=message):
        load_source(name, **options)


def test_suggested_label_map_is_valid_shell_argument(load_source, expected_fingerprint):
    STRING_LABEL_TABLE.replace({"so, so": "neutral"}).to_csv("a.csv", index=False)
    with pytest.raises(InputError) as error:
        load_source("a.csv")
    (label_map,) = shlex.split(re.search(r"Add --label-map (.*)", str(error.value))[1])
    assert load_source("a.csv", label_map=label_map).fingerprint == expected_fingerprint


def test_prefixed_pickle_takes_precedence_over_meta_csv(load_source):
    path = write_pickle("v2/Processed/sims_unaligned.pkl")
    write_table("v2/meta.csv")
    assert load_source("v2").path == path.absolute()


def make_content_with_renamed_key(old_key, new_key):
    content = to_mmsa_columns(make_small_dataset())
    return {
        name: {key.replace(old_key, new_key): value for key, value in split.items()} for name, split in content.items()
    }


def test_visual_key_is_alias_of_vision_and_unread_arrays_are_listed(load_source):
    source = load_source(write_pickle("a.pkl", make_content_with_renamed_key("vision", "visual")))
    assert source.fingerprint == load_source(write_pickle("b.pkl")).fingerprint
    assert source.dataset.notes == ["The key visual is read as vision."]
    pose_source = load_source(write_pickle("c.pkl", make_content_with_renamed_key("vision", "pose")))
    assert "not read: pose." in pose_source.dataset.notes[0]


def test_pickle_errors_name_key_and_remedy(load_source):
    content = to_mmsa_columns(make_small_dataset())
    single_clip_features = {modality: content["train"][modality][0] for modality in ("audio", "vision")}
    content["train"]["vision"] = content["train"]["vision"][:, None]
    for invalid_content, message in (
        (
            make_content_with_renamed_key("regression_labels", "labels"),
            "regression_labels is missing, and labels was found",
        ),
        (content, r"vision of the clip train\$_\$0 is float64 of shape \(1, 16, 12\)"),
        (single_clip_features, "features of one clip .* raw_text; .* a table with one row"),
    ):
        with pytest.raises(InputError, match=message):
            load_source(write_pickle("a.pkl", invalid_content))
