from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from msa_search.data.batching.device_sequences import DeviceSequences
from msa_search.data.batching.loader import Loader
from msa_search.data.dataset import Split


def make_loader(token_counts, frame_counts, static):
    """Tokens and frames are numbered from 1 across the split."""

    def make_sequences(counts, *width):
        values = np.arange(1, sum(counts) + 1).reshape(-1, *width)
        return DeviceSequences(values, np.cumsum([0, *counts]), torch.device("cpu"))

    labels = np.arange(float(len(token_counts)))
    split = replace(Split(list(map(str, labels)), [], labels), extra_labels={"label_T": -labels})
    return Loader(split, make_sequences(token_counts), {"audio": make_sequences(frame_counts, 1)}, static)


@pytest.mark.parametrize("static", [False, True])
@given(
    clip_lengths=st.lists(st.tuples(st.integers(1, 150), st.integers(0, 30)), min_size=1, max_size=9), data=st.data()
)
def test_batch_contains_tokens_and_frames_of_each_clip(static, clip_lengths, data):
    token_counts, frame_counts = zip(*clip_lengths, strict=True)
    indices = np.array(data.draw(st.lists(st.integers(0, len(clip_lengths) - 1), min_size=1, max_size=9)))
    batch = make_loader(token_counts, frame_counts, static).load_batch(indices)
    text, frames = batch.text, batch.features["audio"]
    for row, index in enumerate(indices):
        first_token, first_frame = sum(token_counts[:index]) + 1, sum(frame_counts[:index]) + 1
        positions = np.arange(token_counts[index])
        assert text.to_grid(text.positions)[row, text.mask[row]].tolist() == positions.tolist()
        assert text.to_grid(text.tokens)[row, text.mask[row]].tolist() == (first_token + positions).tolist()
        expected = [*range(first_frame, first_frame + frame_counts[index])]
        assert frames.values[row, :, 0].tolist() == expected + [0] * (frames.values.shape[1] - len(expected))
    assert torch.equal(text.buckets.pack_tokens(text.buckets.pad_tokens(text.tokens)), text.tokens)
    assert torch.equal(text.buckets.merge_clips(text.buckets.split_clips(batch.clips)), batch.clips)


def test_static_loader_limits_distinct_batch_shapes():
    rng = np.random.default_rng(0)
    token_counts = rng.lognormal(2.5, 0.6, 3200).clip(3, 50).astype(int)
    shape_counts = {}
    for static in (False, True):
        loader = make_loader(token_counts, 3 * token_counts + rng.integers(0, 40, 3200), static)
        shape_counts[static] = len({loader.get_padding([indices]) for indices in loader.shuffle_indices(32, rng)})
    assert shape_counts[True] <= 6 and shape_counts[False] > 50


def test_labels_are_loaded_only_if_labelled():
    loader = make_loader([3, 4], [1, 2], static=False)
    labelled, unlabelled = (loader.load_batch(np.array([1]), is_labelled) for is_labelled in (True, False))
    assert (labelled.labels.tolist(), labelled.extra_labels["label_T"].tolist()) == ([1], [-1])
    assert (unlabelled.labels, unlabelled.extra_labels) == (None, {})
