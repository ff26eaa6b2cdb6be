import numpy as np
import pandas as pd
import pytest

from msa_search.data.errors import InputError
from msa_search.data.source import open_source

CANONICAL_CSV = """video_id,clip_id,text,label,mode
-3a,0001,"well, it was good",1.5,train
007,0002,NA,-0.25,train
007,0003,café,0.0001,valid
x,1,None,-2,test
"""


@pytest.fixture
def load_csv(tmp_path):
    def write_and_load(content, name="label.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return open_source(tmp_path / name, tmp_path / "cache")

    return write_and_load


def test_ids_and_texts_are_parsed_as_strings(load_csv):
    splits = load_csv(CANONICAL_CSV).dataset.splits
    assert splits["train"].ids == ["-3a$_$0001", "007$_$0002"]
    assert [text for split in splits.values() for text in split.texts] == ["well, it was good", "NA", "café", "None"]
    assert splits["train"].labels.tolist() == [1.5, -0.25]


def replace_delimiter(delimiter):
    return CANONICAL_CSV.replace(",", delimiter).replace(f'"well{delimiter} it was good"', "well, it was good")


@pytest.mark.parametrize(
    "variant",
    [
        "\ufeff" + CANONICAL_CSV,
        CANONICAL_CSV.replace("\n", "\r\n"),
        CANONICAL_CSV.replace("\n", "\r"),
        replace_delimiter(";").replace(".", ","),
        replace_delimiter("\t"),
        "sep=;\n" + replace_delimiter(";"),
        CANONICAL_CSV.replace("video_id,clip_id,text,label,mode", "Video ID, CLIP_ID,Text,Label ,Split"),
        CANONICAL_CSV.replace("valid", "Validation").replace("train", "TRAIN"),
        CANONICAL_CSV.replace("valid", "dev"),
        CANONICAL_CSV.replace("\n", "\n\n,,,,\n"),
        '"Clips" of 2024,,,,\n\n' + CANONICAL_CSV,
        CANONICAL_CSV.replace("0.0001", "1e-4").replace("-2", "−2").replace("1.5", " +1.5"),
        CANONICAL_CSV.replace("\n", ",,\n"),
        CANONICAL_CSV.rstrip(),
    ],
)
def test_csv_dialects_have_equal_fingerprints(load_csv, variant):
    assert load_csv(variant, "other.csv").fingerprint == load_csv(CANONICAL_CSV).fingerprint


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CANONICAL_CSV.partition("\n")[2], "label.csv:1: no header row"),
        ("", "the file is empty"),
        (CANONICAL_CSV.replace("mode", "part"), "no split column"),
        (CANONICAL_CSV.replace("-0.25", ""), "label.csv:3: the label is empty"),
        (CANONICAL_CSV.replace("-0.25", "nan"), "label.csv:3: the label is 'nan', not a number"),
        (
            CANONICAL_CSV.replace("1.5", '"1,5"'),
            "label.csv:2: the comma in the label '1,5' conflicts with decimal points",
        ),
        ('text,label,split\ngood,"1,250",train', "label.csv:2: .* decimals or thousands"),
        (CANONICAL_CSV + "007,0002,again,1,train\n", r"label.csv:6: .* is duplicated \(first at .*label.csv:3"),
        (CANONICAL_CSV + "007,0002,again,1,test\n", "label.csv:6: .* is in two splits, train and test"),
        (CANONICAL_CSV.replace("test", "holdout"), "label.csv:5: the split is 'holdout'"),
        (CANONICAL_CSV.replace("None", ""), "label.csv:5: the text is empty"),
        (CANONICAL_CSV.encode("cp1252"), "label.csv:4: .* another encoding"),
        (CANONICAL_CSV.encode("utf-16"), "another encoding"),
        (CANONICAL_CSV.replace('"', ""), "label.csv:2: 6 cells under a header of 5"),
        (CANONICAL_CSV.replace("NA", '"NA'), "label.csv:3: invalid quoting"),
        (
            "label,split,text,note\n1,train,fine,\n-2,train,good, but awful,\n",
            "label.csv:3: 5 cells under a header of 4",
        ),
        (CANONICAL_CSV[:-9], "label.csv:5: 3 cells"),
        (CANONICAL_CSV.replace("mode", "mode,split"), "'mode' and 'split' both name the split column"),
    ],
)
def test_invalid_csv_error_includes_location(load_csv, content, message):
    with pytest.raises(InputError, match=message):
        load_csv(content)


def test_npy_paths_and_parquet_lists_have_equal_fingerprints(tmp_path, load_csv):
    clips = [np.arange(6.0).reshape(3, 2), None, np.ones((1, 2))]
    for name, clip in (("a", clips[0]), ("c", clips[2][0])):
        np.save(tmp_path / f"{name}.npy", clip)
    loaded = load_csv("text,label,split,audio\none,1,train,a.npy\ntwo,2,train,\nthree,3,valid,c.npy\n")
    assert loaded.dataset.splits["train"].features["audio"].lengths.tolist() == [3, 0]
    columns = {"text": ["one", "two", "three"], "label": [1.0, 2, 3], "split": ["train", "train", "valid"]}
    pd.DataFrame(columns | {"audio": [clip if clip is None else clip.tolist() for clip in clips]}).to_parquet(
        tmp_path / "t.parquet"
    )
    assert open_source(tmp_path / "t.parquet", tmp_path / "cache").fingerprint == loaded.fingerprint
    np.save(tmp_path / "c.npy", np.zeros(2))
    assert open_source(tmp_path / "label.csv", tmp_path / "cache").fingerprint != loaded.fingerprint


@pytest.mark.parametrize(("column", "cell"), [("text", ["a", "b"]), ("image", {"path": "a"}), ("audio", {"path": "a"})])
def test_nested_parquet_column_error_names_column(tmp_path, column, cell):
    pd.DataFrame([{"text": "a", "label": 1, "split": "train", column: cell}]).to_parquet(tmp_path / "t.parquet")
    with pytest.raises(InputError, match=f"the {column} column contains"):
        open_source(tmp_path / "t.parquet", tmp_path / "cache")


def test_missing_pickled_and_wrong_width_feature_files_are_all_reported(tmp_path, load_csv):
    np.save(tmp_path / "a.npy", np.ones((3, 2)))
    np.save(tmp_path / "b.npy", np.ones((3, 4)))
    np.save(tmp_path / "c.npy", np.array([{}], dtype=object))
    with pytest.raises(InputError) as error:
        load_csv("text,label,split,vision\n" + "".join(f"word,1,train,{name}.npy\n" for name in "abcd"))
    assert sorted(message.split(":")[1] for message in error.value.messages) == ["3", "4", "5"]
