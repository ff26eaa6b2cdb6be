"""A numerical signature of a built-in model's computation, invariant to moving or renaming code.

It contains predictions, losses and gradient norms for generated clips and weights, and the learning-rate schedule.
"""

import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from msa_search.data.batching.device_sequences import DeviceSequences
from msa_search.data.batching.loader import Loader
from msa_search.data.dataset import Split
from msa_search.models.base import Model, Moments, Setup
from msa_search.models.encoders.convert import make_tiny_weights
from msa_search.models.pretrained import Architecture, PretrainedEncoder
from msa_search.models.registry import MODELS
from msa_search.models.settings import Facts, Settings, Value, Values
from msa_search.models.training.optimizer import get_lr_factor
from msa_search.models.training.step import compute_losses

_LENGTHS = {"text": [5, 3, 7, 4], "audio": [2, 5, 3, 4], "vision": [4, 0, 2, 6]}
_FEATURE_WIDTH, _VOCABULARY_SIZE = 3, 20
_RANDOM_SETTINGS = ("dropout", "noise")
_RELATIVE_TOLERANCE, _ABSOLUTE_TOLERANCE = 1e-3, 1e-5


def compute_signature(
    model_class: type[Model], baseline: Values, choices: Mapping[str, Sequence[Value]], facts: Facts
) -> list[float]:
    """For `baseline`, and for each value in `choices` separately. Empty if `model_class` has no built-in base."""
    built_in_class = next((base for base in model_class.__mro__ if base in MODELS.values()), None)
    if built_in_class is None or not issubclass(built_in_class, Model):
        return []
    changes = [{name: value} for name in sorted(choices) for value in choices[name] if value != baseline[name]]
    signature: list[float] = []
    with torch.random.fork_rng([]):
        for change in [{}, *changes]:
            values = {
                name: value
                for name, value in {**baseline, **change}.items()
                if name in built_in_class.Settings.get_fields()
            }
            settings = built_in_class.Settings.from_values(
                values | {name: 0.0 for name in values if name.endswith(_RANDOM_SETTINGS)}
            )
            if not settings.conflicts(facts):
                signature += (float(f"{value:.6g}") for value in _compute_probe_values(built_in_class, settings, facts))
    return signature


def is_same_signature(first: Sequence[float], second: Sequence[float]) -> bool:
    return len(first) == len(second) and np.allclose(first, second, _RELATIVE_TOLERANCE, _ABSOLUTE_TOLERANCE, True)


def _generate_array(name: str, *shape: int) -> NDArray[np.float32]:
    """Uniform in [-1, 1), and independent of torch's version and of the order in which modules are built."""
    return (2 * np.random.default_rng(zlib.crc32(name.encode())).random(shape) - 1).astype(np.float32)


def _compute_probe_values(model_class: type[Model], settings: Settings, facts: Facts) -> Iterator[float]:
    modalities, train, device = list(settings.inputs(facts)), settings.train, torch.device("cpu")
    model = _build_model(model_class, settings, facts, modalities)
    for module in model.modules():
        if isinstance(module, nn.Dropout) and module.p:  # a rate that no setting controls
            yield module.p
            module.p = 0
    offsets = {name: np.cumsum([0, *lengths]) for name, lengths in _LENGTHS.items()}
    features = {
        modality: DeviceSequences(
            _generate_array(modality, offsets[modality][-1], _FEATURE_WIDTH), offsets[modality], device
        )
        for modality in modalities
    }
    tokens = DeviceSequences(np.arange(offsets["text"][-1]), offsets["text"], device)
    loader = Loader(Split(list("abcd"), [], np.array([1.5, -2.0, 0.0, 0.5])), tokens, features)
    for epoch in sorted({1, math.ceil(train.max_epochs / 5), math.ceil(train.max_epochs * 0.8)}):
        model.train().start_epoch(epoch)
        batch = loader.load_batch(np.arange(4))
        terms = [loss.weight * loss.value for _, loss in sorted(compute_losses(train, batch, model(batch)).items())]
        torch.stack(terms).sum().backward()
        yield from (term.item() for term in terms)
        yield nn.utils.get_total_norm([p.grad for p in model.parameters() if p.grad is not None]).item()
        yield get_lr_factor(train, 10 * epoch - 7, 10)
    with torch.no_grad():
        yield from model.eval()(loader.load_batch(np.arange(4), is_labelled=False)).prediction.tolist()


def _build_model(model_class: type[Model], settings: Settings, facts: Facts, modalities: Sequence[str]) -> Model:
    architecture = Architecture(8, facts.depths[settings.text.encoder], 2, 16, _VOCABULARY_SIZE, 8, 1e-12)
    weights = {name: _generate_tensor_like(name, weight) for name, weight in make_tiny_weights(architecture).items()}
    encoder = cast("PretrainedEncoder", SimpleNamespace(architecture=architecture, weights=weights))
    moments = Moments(np.full(_FEATURE_WIDTH, 0.1, np.float32), np.full(_FEATURE_WIDTH, 0.8, np.float32))
    setup = Setup(facts, dict.fromkeys(modalities, moments), encoder, np.arange(_VOCABULARY_SIZE), torch.float32)
    model = model_class(settings, setup)
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point() and not name.endswith((".mean", ".std")):
            tensor.copy_(_generate_tensor_like(name, tensor))
    return model


def _generate_tensor_like(name: str, tensor: torch.Tensor) -> torch.Tensor:
    """Scaled so that activations neither vanish nor explode with depth."""
    values = torch.as_tensor(_generate_array(name, tensor.numel())).view(tensor.shape)
    if tensor.ndim >= 2:
        return values * (2 / tensor.shape[-1]) ** 0.5
    return 0.1 * values + name.endswith("weight")
