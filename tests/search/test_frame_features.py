from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from videos import write_video

from msa_search.data import store
from msa_search.data.readers import video as video_reader
from msa_search.data.source import open_source
from msa_search.models.encoders.frame_features import encode_frames
from support import (
    make_convex_curve,
    make_small_dataset,
    patch_training,
    read_records,
    read_table,
    write_pickle,
    write_space,
)

CLIP_IDS = [clip_id.split("$_$") for split in make_small_dataset().splits.values() for clip_id in split.ids]


@pytest.fixture
def corpus(tmp_path):
    """A data directory in MMSA's layout with generated videos. Also saves a small random Swin model to swin/."""
    config = transformers.SwinConfig(image_size=32, embed_dim=8, depths=[1, 1], num_heads=[1, 2], window_size=4)
    transformers.SwinModel(config).save_pretrained(tmp_path / "swin")
    (tmp_path / "swin/preprocessor_config.json").write_text('{"image_processor_type": "ViTImageProcessor", "size": 32}')
    write_pickle(tmp_path / "Set/Processed/unaligned_50.pkl")
    for index, (video_id, clip_id) in enumerate(CLIP_IDS):
        write_video(tmp_path / f"Set/Raw/{video_id}/{clip_id}.mp4", [0, 40, 80], first=index % 37)
    return tmp_path / "Set"


def test_video_search_reports_clips_with_missing_video(msa, corpus):
    (corpus / "Raw/train/3.mp4").unlink()
    (corpus / "Raw/test/5.mp4").write_bytes(b"corrupt")
    write_space(model="vg_tpt", data="Set", space={}, fixed={"guidance.encoder": "swin"})
    assert "time limit" in msa("--space", "space.yaml", "--out", "run", "--time-limit", "0s", expect=75).err
    assert "--resume run" in msa("status", "run", expect=2).err
    output = msa("--resume", "run", "--seeds", 1).out
    assert "middle frame, through" in output
    assert "missing vision (2): train$_$3" in output and "test$_$5" in output
    msa("predict", "run", "--data", "Set")
    stored = read_table("run", "predictions")
    assert (
        pd.read_parquet("predictions.parquet").set_index("id").prediction[stored.id].tolist()
        == stored.prediction.tolist()
    )

    missing = pd.read_parquet("predictions.parquet").query("missing_modalities != ''")
    assert missing.set_index("id").missing_modalities.to_dict() == {"train$_$3": "vision", "test$_$5": "vision"}
    seed_row, cost_row = read_table("run", "seeds").iloc[0], pd.read_csv("run/tables/cost.csv", thousands=",").iloc[0]
    assert seed_row.frame_seconds > 0 and cost_row["Inference (clips/s)"] < 1 / seed_row.frame_seconds + 0.5
    assert cost_row.Parameters - seed_row.total == transformers.SwinModel.from_pretrained("swin").num_parameters()

    feature_options = ("--set", "guidance.source=features", "--confirm", 0)
    assert "time-averaged vision features" in msa("--space", "space.yaml", "--out", "other", *feature_options).out
    assert read_table("other", "trials").valid_mae[0] != read_table("run", "trials").valid_mae[0]


def test_resume_rejects_changed_or_missing_videos(msa, corpus, monkeypatch):
    patch_training(monkeypatch, make_convex_curve)
    write_space(model="vg_tpt", data="Set", space={}, fixed={"guidance.encoder": "swin"})
    msa("--space", "space.yaml", "--confirm", 0, "--out", "run")
    msa("--resume", "run", "--cache-dir", "new-cache")
    write_video(corpus / "Raw/train/0.mp4", [0, 40], first=20)
    assert "the content of frame:" in msa("--resume", "run", expect=2).err
    for video in corpus.glob("Raw/train/*"):
        video.unlink()
    assert "41 of 73 clips have no usable video" in msa("--resume", "run", expect=2).err
    (corpus / "Raw").rename(corpus / "Renamed")
    assert "the source of features was frame:" in msa("--resume", "run", expect=2).err
    assert len(read_records("run", "session")) == 2


def test_frame_encoding_resumes_after_interrupt_and_is_cached(tmp_path, corpus, monkeypatch):
    dataset = open_source(corpus, tmp_path / "cache").dataset
    decoded_paths, read_middle_frame = [], video_reader.read_middle_frame
    monkeypatch.setattr(
        video_reader, "read_middle_frame", lambda path: decoded_paths.append(path) or read_middle_frame(path)
    )

    def encode_dataset(on_progress=lambda encoded_count, total_count: None):
        return encode_frames(dataset, str(tmp_path / "swin"), tmp_path / "cache", torch.device("cpu"), on_progress)

    def interrupt_encoding(encoded_count, total_count):
        if encoded_count >= 16:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        encode_dataset(interrupt_encoding)
    assert encode_dataset() == encode_dataset()
    assert sorted(decoded_paths) == sorted(map(Path, dataset.media.values()))
    vectors = store.load_dataset(encode_dataset().directory).splits["train"].features["frame"]
    assert vectors.width == 16
    np.testing.assert_allclose(vectors[0], vectors[37], atol=1e-5)  # clips 0 and 37 have identical frames
    assert not np.allclose(vectors[0], vectors[20], atol=1e-3)


def test_predict_rejects_changed_vision_encoder_and_check_rejects_corrupt_one(msa, corpus):
    write_space(model="vg_tpt", data="Set", space={}, fixed={"guidance.encoder": "swin", "train.max_epochs": 1})
    msa("--space", "space.yaml", "--seeds", 1, "--out", "run")
    transformers.SwinModel(transformers.SwinConfig.from_pretrained("swin")).save_pretrained("swin")
    assert "other weights or preprocessing" in msa("predict", "run", "--data", "Set", expect=2).err
    Path("swin/model.safetensors").write_bytes(b"truncated")
    assert "swin cannot be loaded" in msa("check", "--space", "space.yaml", expect=2).err
