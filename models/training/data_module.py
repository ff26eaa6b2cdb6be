"""The data, tokens and pretrained weights that a process loads once, for all of its trials."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache, lru_cache
from pathlib import Path

import numpy as np
import torch

from msa_search.data import store
from msa_search.data.batching.device_sequences import DeviceSequences, StagedSequences, fits_on_device
from msa_search.data.batching.loader import MAX_EVAL_BATCH_SIZE, Loader
from msa_search.data.dataset import Sequences
from msa_search.data.preprocessing import Preprocessing, is_uppercase, should_lowercase
from msa_search.models.base import Moments, Setup
from msa_search.models.pretrained import PretrainedEncoder
from msa_search.models.runtime.device import get_compute_dtype
from msa_search.models.settings import MEAN_STREAM, Facts, Settings


@dataclass(frozen=True)
class CachePaths:
    """The cache directories of the data set, the text encoders and the frame features."""

    data: Path
    encoders: Mapping[str, Path]  # by `text.encoder`
    frames: Mapping[str, Path] = field(default_factory=dict)  # by stream


class DataModule:
    """Tokens, features and the weights of the last encoder used stay in device memory between trials."""

    def __init__(self, cache_paths: CachePaths, facts: Facts, preprocessing: Preprocessing | None = None) -> None:
        """`preprocessing` is that of a saved model. Without it, it is fitted on the training split."""
        self.cache_paths, self.facts, self._saved_preprocessing = cache_paths, facts, preprocessing
        self._fit_preprocessing = cache(self._compute_preprocessing)
        self.dataset = store.load_dataset(cache_paths.data)
        self._get_tokens = cache(self._tokenize_split)
        self._get_stream = cache(self._load_stream)
        self._get_moments = cache(self._compute_moments)
        self._get_encoder = lru_cache(maxsize=1)(
            lambda name, device: PretrainedEncoder(cache_paths.encoders[name], device)
        )
        self._resident_sequences: dict[tuple[str, str, torch.device], DeviceSequences] = {}

    def create_loader(self, settings: Settings, split: str, device: torch.device, static: bool = False) -> Loader:
        text, preprocessing = settings.text, self._get_preprocessing(settings)
        tokens = self._get_tokens(text.encoder, text.max_tokens, preprocessing.lowercase, split, device)
        max_clips = max(settings.train.batch_size * settings.train.accumulate + 1, MAX_EVAL_BATCH_SIZE)
        features = {
            name: self._upload_stream(stream, split, device, max_clips)
            for name, stream in settings.inputs(self.facts).items()
        }
        return Loader(self.dataset.splits[split], tokens, features, static, preprocessing)

    def create_setup(self, settings: Settings, device: torch.device) -> Setup:
        text, preprocessing = settings.text, self._get_preprocessing(settings)
        tokens = self._get_tokens(text.encoder, text.max_tokens, preprocessing.lowercase, "train", device)
        return Setup(
            self.facts,
            {name: self._get_moments(stream) for name, stream in settings.inputs(self.facts).items()},
            self._get_encoder(settings.text.encoder, device),
            np.unique(tokens.host_values),
            get_compute_dtype(settings.train.precision, device),
            preprocessing,
        )

    def _get_preprocessing(self, settings: Settings) -> Preprocessing:
        return self._saved_preprocessing or self._fit_preprocessing(
            settings.text.lowercase, settings.train.standardize_labels
        )

    def _compute_preprocessing(self, lowercase_setting: str, standardize_labels: bool) -> Preprocessing:
        train = self.dataset.splits["train"]
        lowercase = should_lowercase(lowercase_setting, is_uppercase(train.texts))
        if not standardize_labels:
            return Preprocessing(lowercase)
        labels = train.labels.astype(np.float64)
        return Preprocessing(lowercase, float(labels.mean()), float(labels.std()) if np.ptp(labels) else 1.0)

    def _tokenize_split(
        self, encoder: str, max_tokens: int, lowercase: bool, split: str, device: torch.device
    ) -> DeviceSequences:
        texts = [text.lower() if lowercase else text for text in self.dataset.splits[split].texts]
        token_ids = self._get_encoder(encoder, device).tokenize(texts, max_tokens)
        return DeviceSequences(np.concatenate(token_ids), np.cumsum([0, *map(len, token_ids)]), device)

    def _upload_stream(self, stream: str, split: str, device: torch.device, max_clips: int) -> DeviceSequences:
        sequences, key = self._get_stream(stream, split), (stream, split, device)
        if key not in self._resident_sequences:
            if not fits_on_device(sequences.frames.nbytes, device):
                return StagedSequences(sequences.frames, sequences.offsets, device, max_clips)
            self._resident_sequences[key] = DeviceSequences(sequences.frames, sequences.offsets, device)
        return self._resident_sequences[key]

    def _load_stream(self, stream: str, split: str) -> Sequences:
        if stream in self.cache_paths.frames:
            return store.load_dataset(self.cache_paths.frames[stream]).splits[split].features["frame"]
        sequences = self.dataset.splits[split].features[stream.removesuffix(MEAN_STREAM)]
        return sequences.compute_clip_means() if stream.endswith(MEAN_STREAM) else sequences

    def _compute_moments(self, stream: str) -> Moments:
        return Moments(*self._get_stream(stream, "train").compute_moments())
