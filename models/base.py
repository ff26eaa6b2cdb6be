"""The `Model` base class, and the types that it takes and returns."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from msa_search.data.batching.batch import Batch
from msa_search.data.preprocessing import Preprocessing
from msa_search.models import settings as base_settings
from msa_search.models.pretrained import PretrainedEncoder
from msa_search.models.settings import Facts, Train, Values
from msa_search.models.variant import Variant


class Moments(NamedTuple):
    """The mean and standard deviation of each column of a feature, over the training split."""

    mean: NDArray[np.float32]
    std: NDArray[np.float32]

    @property
    def width(self) -> int:
        return len(self.mean)


@dataclass(frozen=True)
class Setup:
    """A model's constructor inputs other than its settings."""

    facts: Facts
    features: Mapping[str, Moments]  # by the keys of `Settings.inputs`
    encoder: PretrainedEncoder
    vocabulary: NDArray[np.int64]  # for TextEncoder: the training split's token ids; empty in a loaded model
    dtype: torch.dtype  # for large matrix products
    preprocessing: Preprocessing = Preprocessing()  # already applied to every batch


class Loss(NamedTuple):
    value: Tensor
    weight: float | Tensor  # a tensor of shape () if it varies by epoch in a model that uses CUDA graphs


@dataclass(frozen=True)
class Output:
    prediction: Tensor  # B
    losses: Mapping[str, Loss] = field(default_factory=dict)  # added to the task loss in training
    diagnostics: Mapping[str, Tensor] = field(default_factory=dict)  # B x columns; one heat map row per key


class ParameterGroup(NamedTuple):
    parameters: Iterable[Tensor]
    lr: float
    weight_decay: float


_DATA_PRESETS: Mapping[str, Values] = {  # the values that a data set requires for every model
    "sims": {"text.encoder": "google-bert/bert-base-chinese", "text.max_tokens": 39},
    "demo": {"text.encoder": "tiny", "train.max_epochs": 8, "train.lr": 3e-3},
}

_GENERAL_PRESET: Values = {"train.ema": True, "train.standardize_labels": True}  # for data without a preset


class Model(nn.Module):
    """All of a model's state, queues and schedules included, must be in its `state_dict`."""

    title: ClassVar[str]
    Settings: ClassVar[type[base_settings.Settings]] = base_settings.Settings
    presets: ClassVar[
        Mapping[str, Values]
    ] = {}  # by data set: mosi, mosei, sims, demo; `none` overrides `mosi` for data without a preset
    published_on: ClassVar[tuple[str, ...]] = ()  # the presets whose values come from the model's paper
    heat_map: ClassVar[tuple[str, str]] = ("Diagnostics", "Column")  # the title and the column label
    components: ClassVar[Mapping[str, str]] = {}  # the label of each boolean setting that toggles a component
    supports_cuda_graphs: ClassVar[bool] = False  # true if a step's only host input is the batch shape

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.title = vars(cls).get("title", cls.__name__)
        cls.published_on = vars(cls).get("published_on", ())  # a subclass is not the published model
        cls.supports_cuda_graphs = vars(cls).get("supports_cuda_graphs", False)  # a subclass can break the condition
        # An inherited `forward_each` would bypass the subclass's `forward`.
        if "forward" in vars(cls) and "forward_each" not in vars(cls):
            cls.forward_each = Model.forward_each  # type: ignore[method-assign]

    @classmethod
    def get_preset_values(cls, name: str | None, encoder_corpus: str | None = None) -> Values:
        """The hyperparameters published for `name`, with the text encoder that `encoder_corpus` needs."""
        general = {**_GENERAL_PRESET, **cls.presets.get("none", {})} if name is None else {}
        name = name or "mosi"
        encoder_corpus = encoder_corpus or name
        required = _DATA_PRESETS.get(encoder_corpus, {})
        overrides = {key: value for key, value in cls.presets.get(encoder_corpus, {}).items() if key in required}
        return {**cls.presets.get(name, {}), **general, **required, **overrides}

    def __init__(self, settings: Any, setup: Setup) -> None:
        super().__init__()

    def forward(self, batch: Batch) -> Output:
        raise NotImplementedError

    def forward_each(self, batches: Sequence[Batch], joined: Batch) -> list[Output]:
        """One output for each of the accumulated `batches`. `joined` is their concatenation, for shared computation."""
        return [self(batch) for batch in batches]

    def start_epoch(self, epoch: int) -> None:
        """Called before each training epoch. `epoch` starts at 1."""

    def parameter_groups(self, train: Train) -> list[ParameterGroup]:
        """Groups that override the default learning rate: `train.encoder_lr` in a `TextEncoder`, else `train.lr`."""
        return []

    @classmethod
    def variants(cls, facts: Facts) -> list[Variant]:
        return []


class Standardise(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(self, moments: Moments) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(moments.mean))
        self.register_buffer("std", torch.tensor(moments.std))

    def forward(self, values: Tensor) -> Tensor:
        return (values - self.mean) / self.std
