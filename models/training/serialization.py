"""Saves and loads a trained model as a self-contained directory of safetensors and JSON files."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from msa_search.data.filesystem import write_atomically
from msa_search.data.preprocessing import Preprocessing
from msa_search.models.base import Model, Moments, Setup
from msa_search.models.encoders.text_encoder import TextEncoder
from msa_search.models.pretrained import PretrainedEncoder, write_pretrained
from msa_search.models.runtime.device import get_compute_dtype
from msa_search.models.settings import Facts, Settings


@dataclass(frozen=True)
class ModelBundle:
    model: Model
    settings: Settings
    setup: Setup


def _find_text_encoder(model: Model) -> tuple[tuple[str, ...], TextEncoder | None]:
    """The text encoder's `state_dict` prefixes, and the encoder, which is saved in full in a separate directory."""
    encoders_by_prefix = {
        f"{name}.": module
        for name, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, TextEncoder)
    }
    if len(set(encoders_by_prefix.values())) > 1:
        raise ValueError("a model can hold one TextEncoder at most")
    return tuple(encoders_by_prefix), next(iter(encoders_by_prefix.values()), None)


def save_bundle(directory: Path, name: str, bundle: ModelBundle) -> None:
    (prefixes, encoder), setup = _find_text_encoder(bundle.model), bundle.setup
    state = bundle.model.state_dict()  # copied below, since safetensors rejects tied weights
    non_encoder_state = {
        key: value.cpu().contiguous().clone() for key, value in state.items() if not key.startswith(prefixes)
    }
    metadata = {
        "model": name,
        "settings": bundle.settings.flatten(),
        "modalities": sorted(setup.facts.modalities),
        "features": {key: [moments.mean.tolist(), moments.std.tolist()] for key, moments in setup.features.items()},
        "preprocessing": setup.preprocessing._asdict(),
    }
    with write_atomically(directory) as temp_path:
        temp_path.mkdir()
        weights = encoder.get_full_weights() if encoder else setup.encoder.weights
        write_pretrained(temp_path / "encoder", setup.encoder.architecture, weights, setup.encoder.tokenizer)
        save_file(non_encoder_state, temp_path / "model.safetensors")
        (temp_path / "model.json").write_text(json.dumps(metadata, indent=1))


def load_bundle(directory: Path, model_class: type[Model], device: torch.device) -> ModelBundle:
    metadata = json.loads((directory / "model.json").read_text())
    encoder = PretrainedEncoder(directory / "encoder")
    settings = model_class.Settings.from_values(metadata["settings"])
    setup = Setup(
        Facts(frozenset(metadata["modalities"]), {settings.text.encoder: encoder.architecture.depth}),
        {key: Moments(*np.array(rows, dtype=np.float32)) for key, rows in metadata["features"].items()},
        encoder,
        np.empty(0, dtype=np.int64),
        get_compute_dtype(settings.train.precision, device),
        Preprocessing(**metadata.get("preprocessing", {})),  # absent in format 1
    )
    model = model_class(settings, setup)
    prefixes, _ = _find_text_encoder(model)
    encoder_state = {key: value for key, value in model.state_dict().items() if key.startswith(prefixes)}
    model.load_state_dict(encoder_state | load_file(directory / "model.safetensors"))
    return ModelBundle(model.to(device), settings, setup)
