import os
import pickle

import numpy as np
import pytest

from msa_search.data import catalog, source
from msa_search.data.errors import InputError
from msa_search.data.filesystem import compute_checksum
from msa_search.data.recognition import describe_corpus
from msa_search.data.source import open_source, require_splits
from support import get_real_data, make_small_dataset, to_mmsa_columns, write_pickle, write_table


@pytest.fixture
def load_pickle(tmp_path):
    def write_and_load(content=None, name="set.pkl"):
        return open_source(write_pickle(tmp_path / name, content), tmp_path / "cache")

    return write_and_load


def to_clip_records(split, make_features):
    return [
        (
            make_features(split.texts[index].split(), split.features["vision"][index], split.features["audio"][index]),
            np.array([[label]]),
            clip_id,
        )
        for index, (clip_id, label) in enumerate(zip(split.ids, split.labels, strict=True))
    ]


def test_mmsa_layout_strips_only_padding(load_pickle):
    actual, expected = load_pickle().dataset.splits["valid"], make_small_dataset().splits["valid"]
    assert (actual.ids, actual.texts, actual.labels.tolist()) == (
        expected.ids,
        expected.texts,
        expected.labels.tolist(),
    )
    for modality, sequences in expected.features.items():
        np.testing.assert_array_equal(actual.features[modality].frames, sequences.frames)
        np.testing.assert_array_equal(actual.features[modality].offsets, sequences.offsets)


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_reads_all_protocols_and_numpy_1_module_names(tmp_path, load_pickle, protocol):
    content = pickle.dumps(to_mmsa_columns(make_small_dataset()), protocol)
    (tmp_path / "old.pkl").write_bytes(content.replace(b"numpy._core", b"numpy.core") if protocol < 4 else content)
    assert open_source(tmp_path / "old.pkl", tmp_path / "cache").fingerprint == load_pickle().fingerprint


def test_mag_bert_misa_and_mmim_layouts_have_equal_fingerprints(tmp_path, load_pickle):
    splits = dict(zip(["train", "dev", "test"], make_small_dataset().splits.values(), strict=True))
    expected = load_pickle().fingerprint
    mag_bert_content = {name: to_clip_records(split, lambda *features: features) for name, split in splits.items()}
    assert load_pickle(mag_bert_content).fingerprint == expected
    layouts = {
        "misa": lambda words, vision, audio: (np.arange(len(words)), vision, audio, words),
        "mmim": lambda words, vision, audio: (
            [],
            np.pad(vision, ((0, 3), (0, 0))),
            audio,
            words,
            len(vision),
            len(audio),
        ),
    }
    for layout, make_features in layouts.items():
        for name, split in splits.items():
            write_pickle(tmp_path / layout / f"{name}.pkl", to_clip_records(split, make_features))
        assert open_source(tmp_path / layout, tmp_path / "cache").fingerprint == expected
        assert open_source(tmp_path / layout / "dev.pkl", tmp_path / "cache").fingerprint == expected
    assert list(open_source(tmp_path / "misa/test.pkl", tmp_path / "cache", is_labelled=False).dataset.splits) == [
        "test"
    ]


def test_mosei_label_is_first_of_seven_columns(load_pickle):
    clip = ((["good"], np.ones((1, 2)), np.ones((1, 3))), np.array([[-1.5, 1, 0, 0, 0, 0, 2]]), "video[0]")
    assert load_pickle({"train": [clip]}).dataset.splits["train"].labels.tolist() == [-1.5]


def test_wrong_lengths_and_left_padding_drop_no_frames(load_pickle):
    content = to_mmsa_columns(make_small_dataset())
    train = content["train"]
    max_length_index = train["vision_lengths"].index(16)
    train["vision_lengths"][max_length_index] = 900
    train["audio_lengths"] = [2] * len(train["id"])
    valid = content["valid"]
    valid["vision"] = [
        np.roll(clip, 16 - length, 0) for clip, length in zip(valid["vision"], valid["vision_lengths"], strict=True)
    ]
    assert load_pickle(content, "irregular.pkl").fingerprint == load_pickle().fingerprint


def test_aligned_lengths_come_from_text_mask(load_pickle):
    content = to_mmsa_columns(make_small_dataset())
    for columns in content.values():
        columns["text_bert"] = np.zeros((len(columns["id"]), 3, 16))
        columns["text_bert"][:, 1, :9] = 1
        columns["audio"][:, 7:] = 0
        del columns["audio_lengths"], columns["vision_lengths"], columns["vision"]
    assert set(load_pickle(content).dataset.splits["test"].features["audio"].lengths) == {9}


def test_mmsa_fet_layout_allows_config_key_and_missing_modality(load_pickle):
    content = to_mmsa_columns(make_small_dataset())
    for columns in content.values():
        columns.update(audio=[], audio_lengths=[], regression_labels_T=np.full(len(columns["id"]), np.nan))
    loaded = load_pickle({"config": {"video": {"tool": "openface"}}, **content}, "feature.pkl")
    assert loaded.dataset.widths == {"vision": 12}


def test_non_finite_float32_values_are_zeroed_and_counted(load_pickle):
    content = to_mmsa_columns(make_small_dataset())
    content["train"]["audio"][0, 0, :4] = [-np.inf, np.nan, 1e300, np.finfo(np.float32).max]
    dataset = load_pickle(content).dataset
    assert dataset.splits["train"].features["audio"][0][0, :4].tolist() == [0, 0, 0, 0]
    assert dataset.notes == ["4 audio values were not finite in float32, and were set to 0."]


def test_unpickling_executes_no_code(tmp_path, load_pickle):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    with pytest.raises(InputError, match="references posix.mkdir"):
        load_pickle({"train": Payload()})
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("fraction", [0, 0.01, 0.5, 0.999])
def test_truncated_file_is_rejected(tmp_path, fraction):
    path = write_pickle(tmp_path / "cut.pkl")
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    with pytest.raises(InputError, match="cut.pkl: truncated"):
        open_source(path, tmp_path / "cache")


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (
            lambda content: content["test"]["id"].__setitem__(2, "train$_$0"),
            r"duplicate id '.*train\$_\$0' .train row 1, test row 3",
        ),
        (
            lambda content: content["train"]["regression_labels"].__setitem__(1, np.nan),
            r"train has no label for train\$_\$1",
        ),
        (
            lambda content: content["valid"].update(audio=content["valid"]["audio"][:-1]),
            "valid: audio has 15 rows and raw_text has 16",
        ),
        (lambda content: content["valid"].update(audio=content["valid"]["audio"][..., :3]), "feature widths"),
        (
            lambda content: content.update(train={"text": np.zeros((2, 3, 300)), "labels": np.zeros((2, 1, 1))}),
            "MulT's layout",
        ),
        (lambda content: content.update(train=[1, 2]), "not in a known layout"),
        (lambda content: content.clear(), "not train, valid and test"),
    ],
)
def test_invalid_content_raises_specific_error(load_pickle, corrupt, message):
    content = to_mmsa_columns(make_small_dataset())
    corrupt(content)
    with pytest.raises(InputError, match=message):
        load_pickle(content)


def test_discovery_order_is_unaligned_aligned_table(tmp_path):
    files = [write_pickle(tmp_path / "Custom/Processed" / name) for name in ("unaligned_50.pkl", "aligned_50.pkl")]
    for file in [*files, write_table(tmp_path / "Custom/label.csv")]:
        loaded = open_source(tmp_path / "Custom", tmp_path / "cache")
        assert (loaded.path, loaded.name) == (file, "Custom")
        file.unlink()


def test_conversion_is_cached_memory_mapped_and_invalidated_on_change(tmp_path, monkeypatch):
    path, cache = write_pickle(tmp_path / "data/set.pkl"), tmp_path / "cache"
    original, original_stat = open_source(path, cache), path.stat()
    with monkeypatch.context() as patch:
        patch.setattr(source, "read_pickles", None)
        assert isinstance(open_source(path, cache).dataset.splits["train"].features["audio"].frames.base, np.memmap)
    content = to_mmsa_columns(make_small_dataset())
    content["train"]["audio"][0, 0, 0] += 1
    write_pickle(path, content)
    os.utime(path, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    assert open_source(path, cache).fingerprint != original.fingerprint
    assert list(path.parent.iterdir()) == [path]


def test_official_file_is_recognized_by_checksum(tmp_path, monkeypatch):
    path = write_pickle(tmp_path / "renamed.pkl", to_mmsa_columns(make_small_dataset()))
    resplit_dataset = make_small_dataset((42, 15, 16))
    monkeypatch.setitem(catalog.CORPORA, "mosi", describe_corpus(resplit_dataset, "CMU-MOSI", 3))
    assert not open_source(path, tmp_path / "first").standard_split
    monkeypatch.setitem(catalog.OFFICIAL_FILES, compute_checksum(path), ("mosi", "unaligned_50.pkl"))
    loaded = open_source(path, tmp_path / "second")
    assert loaded.standard_split
    assert "MMSA's unaligned_50.pkl" in loaded.dataset.notes[-1]


@pytest.mark.parametrize(
    ("name", "corpus", "is_standard_split"),
    [("mosi", "mosi", True), ("mosei", "mosei", True), ("sims", "sims", True), ("mosi_trimodal.pkl", "mosi", False)],
)
def test_real_corpora_are_recognized(tmp_path, name, corpus, is_standard_split):
    loaded = open_source(get_real_data(name), tmp_path)
    assert (loaded.corpus, loaded.standard_split) == (corpus, is_standard_split)


def test_reads_real_misa_layout(tmp_path):
    loaded = open_source(get_real_data("misa_layout_dev.pkl"), tmp_path)
    valid = loaded.dataset.splits["valid"]
    assert (len(valid), loaded.dataset.widths) == (229, {"audio": 74, "vision": 47})
    assert valid.features["audio"].lengths.tolist() == [len(text.split()) for text in valid.texts]
    with pytest.raises(InputError, match="no train or test split"):
        require_splits(loaded, ("train", "valid"))
