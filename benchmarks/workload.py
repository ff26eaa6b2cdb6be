"""The data that the benchmarks train on: a data set's real transcripts and labels, with generated audio and vision."""

import pickle
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from msa_search.data.cache import get_cache_root
from msa_search.data.source import open_source
from msa_search.models.encoders.convert import fetch_encoder
from msa_search.models.settings import Facts
from msa_search.models.training.data_module import CachePaths, DataModule

# (max length, width, mean length) in MMSA's unaligned files. The mean length is an assumption, except for MOSI.
SHAPES = {
    "mosi": {"audio": (375, 5, 39), "vision": (500, 20, 43)},
    "mosei": {"audio": (500, 74, 146), "vision": (500, 35, 110)},
    "sims": {"audio": (400, 33, 158), "vision": (55, 709, 22)},
}
MAX_TOKENS = {"mosi": 50, "mosei": 50, "sims": 39}
COMMAND = [sys.executable, "-c", "from msa_search.search.cli import main; main()"]
SMALL_ENCODER = "google/bert_uncased_L-2_H-128_A-2"


class Workload(NamedTuple):
    data_path: Path
    corpus: str
    encoder: str
    device: torch.device
    epoch_count: int


def write_pickle(table_path: Path, output_path: Path, encoder: str, fraction: float = 1) -> str:
    """Write `fraction` of each split in MMSA's layout, and return the corpus name. Longer texts get more frames."""
    source, rng, splits = open_source(table_path, get_cache_root()), np.random.default_rng(0), {}
    if source.corpus is None:
        raise SystemExit(f"{table_path} is not the label.csv of CMU-MOSI, CMU-MOSEI or CH-SIMS")
    pretrained = fetch_encoder(encoder, get_cache_root(), source.dataset.splits["train"].texts)
    for name, split in source.dataset.splits.items():
        rows = np.sort(rng.permutation(len(split))[: round(fraction * len(split))])
        texts, labels = [split.texts[row] for row in rows], split.labels[rows]
        tokens = np.zeros((len(rows), 3, MAX_TOKENS[source.corpus]), dtype=np.int64)
        for clip, ids in zip(tokens, pretrained.tokenize(texts, tokens.shape[2]), strict=True):
            clip[0, : len(ids)], clip[1, : len(ids)] = ids, 1
        columns = {"id": [split.ids[row] for row in rows], "raw_text": texts, "text_bert": tokens}
        columns |= {f"regression_labels{suffix}": labels for suffix in ("", "_T", "_A", "_V")}
        duration = np.array([len(text) for text in texts]) * rng.lognormal(0, 0.25, len(rows))
        for modality, (max_length, width, mean_length) in SHAPES[source.corpus].items():
            lengths = np.clip(np.round(mean_length * duration / duration.mean()), 1, max_length).astype(int)
            frames = rng.standard_normal((len(rows), max_length, width), dtype=np.float32)
            columns[modality] = frames * (np.arange(max_length) < lengths[:, None])[..., None]
            columns[f"{modality}_lengths"] = lengths.tolist()
        splits[name] = columns
    with output_path.open("wb") as file:
        pickle.dump(splits, file)
    return source.corpus


def load_data_module(data_path: Path, encoder: str) -> DataModule:
    source = open_source(data_path, get_cache_root())
    pretrained = fetch_encoder(encoder, get_cache_root(), source.dataset.splits["train"].texts)
    depths: Mapping[str, int] = {encoder: pretrained.architecture.depth}
    return DataModule(
        CachePaths(source.directory, {encoder: pretrained.directory}), Facts(frozenset(source.dataset.widths), depths)
    )
