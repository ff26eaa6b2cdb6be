"""Writes a text encoder to the cache: converted from Hugging Face's format, or generated if it is `tiny`."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors
from torch import Tensor

from msa_search.data.cache import build_once
from msa_search.data.errors import InputError
from msa_search.data.filesystem import compute_digest
from msa_search.models.encoders.backbone import POOLER_PREFIX, convert_backbone, describe_backbone
from msa_search.models.encoders.hub import get_cache_key, load_model, report_load_errors
from msa_search.models.pretrained import Architecture, PretrainedEncoder, write_pretrained

TINY_ENCODER = "tiny"

_BERT_LAYER = {
    "qkv": ("attention.self.query", "attention.self.key", "attention.self.value"),
    "out": ("attention.output.dense",),
    "attention_norm": ("attention.output.LayerNorm",),
    "up": ("intermediate.dense",),
    "down": ("output.dense",),
    "output_norm": ("output.LayerNorm",),
}
_DISTILBERT_LAYER = {
    "qkv": ("attention.q_lin", "attention.k_lin", "attention.v_lin"),
    "out": ("attention.out_lin",),
    "attention_norm": ("sa_layer_norm",),
    "up": ("ffn.lin1",),
    "down": ("ffn.lin2",),
    "output_norm": ("output_layer_norm",),
}
_ROBERTA_FAMILIES = ("roberta", "xlm-roberta", "camembert")
FAMILIES = ("bert", "distilbert", "electra", *_ROBERTA_FAMILIES)


def describe_encoder(name: str, cache: Path) -> Architecture:
    """Does not download the weights."""
    if name == TINY_ENCODER:
        return _make_tiny_architecture(_TINY_VOCABULARY_SIZE)
    if _get_cache_path(name, cache).exists():
        return PretrainedEncoder(_get_cache_path(name, cache)).architecture
    with report_load_errors(name):
        from transformers import AutoConfig

        return get_architecture(AutoConfig.from_pretrained(name, trust_remote_code=False), name)


def fetch_encoder(name: str, cache: Path, training_texts: Sequence[str]) -> PretrainedEncoder:
    if name == TINY_ENCODER:
        cache_path = cache / "encoders" / f"tiny-{compute_digest(*training_texts)}"
        return PretrainedEncoder(
            build_once(cache_path, lambda directory: _write_tiny_encoder(directory, training_texts))
        )

    def write_encoder(directory: Path) -> None:
        with report_load_errors(name):
            model = load_model(name, unused_prefix=POOLER_PREFIX)
            architecture = get_architecture(model.config, name)
            if architecture.is_padding_free:
                weights = convert_weights(model)
            else:
                architecture, weights = convert_backbone(model, name)
        write_pretrained(directory, architecture, weights, fetch_tokenizer(name, cache))

    return PretrainedEncoder(build_once(_get_cache_path(name, cache), write_encoder))


def fetch_tokenizer(name: str, cache: Path) -> Tokenizer:
    """Does not download the weights."""
    if _get_cache_path(name, cache).exists():
        return PretrainedEncoder(_get_cache_path(name, cache)).tokenizer
    with report_load_errors(name):
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError(f"the encoder {name} has no tokenizer files; save its tokenizer in the same directory")
    if not tokenizer.is_fast:
        raise InputError(
            f"the encoder {name} has a tokenizer written in Python ({type(tokenizer).__name__}), which cannot be saved "
            "with a model; choose an encoder that has a tokenizer.json"
        )
    return tokenizer.backend_tokenizer


def _get_cache_path(name: str, cache: Path) -> Path:
    return cache / "encoders" / get_cache_key(name)


def _get_position_offset(config: Any) -> int:
    return config.pad_token_id + 1 if config.model_type in _ROBERTA_FAMILIES else 0


def get_architecture(config: Any, name: str) -> Architecture:
    is_distilbert = config.model_type == "distilbert"
    if (
        config.model_type not in FAMILIES
        or (config.activation if is_distilbert else config.hidden_act) != "gelu"
        or getattr(config, "embedding_size", config.hidden_size) != config.hidden_size
        or getattr(config, "position_embedding_type", "absolute") != "absolute"
        or getattr(config, "is_decoder", False)
    ):
        return describe_backbone(config, name)
    return Architecture(
        width=config.hidden_size,
        depth=config.num_hidden_layers,
        heads=config.num_attention_heads,
        inner=config.hidden_dim if is_distilbert else config.intermediate_size,
        words=config.vocab_size,
        positions=config.max_position_embeddings - _get_position_offset(config),
        norm_eps=1e-12 if is_distilbert else config.layer_norm_eps,
    )


def convert_weights(model: Any) -> dict[str, Tensor]:
    state, config = model.state_dict(), model.config
    is_distilbert = config.model_type == "distilbert"
    prefix, layer_mapping = (
        ("transformer.layer", _DISTILBERT_LAYER) if is_distilbert else ("encoder.layer", _BERT_LAYER)
    )
    segments = state.get("embeddings.token_type_embeddings.weight", torch.zeros(1, config.hidden_size))
    weights = {
        "words": state["embeddings.word_embeddings.weight"],
        "positions": state["embeddings.position_embeddings.weight"][_get_position_offset(config) :],
        "segment": segments[0],
    }
    for parameter_name in ("weight", "bias"):
        weights[f"norm.{parameter_name}"] = state[f"embeddings.LayerNorm.{parameter_name}"]
        for layer in range(config.num_hidden_layers):
            for module_name, sources in layer_mapping.items():
                tensors = [state[f"{prefix}.{layer}.{source}.{parameter_name}"] for source in sources]
                weights[f"layers.{layer}.{module_name}.{parameter_name}"] = torch.cat(tensors)
    return weights


_TINY_VOCABULARY_SIZE = 8000


def _make_tiny_architecture(vocabulary_size: int) -> Architecture:
    return Architecture(width=32, depth=2, heads=2, inner=64, words=vocabulary_size, positions=128, norm_eps=1e-12)


def _write_tiny_encoder(directory: Path, texts: Sequence[str]) -> None:
    normalizer, pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    counts = Counter(
        word for text in texts for word, _ in pre_tokenizer.pre_tokenize_str(normalizer.normalize_str(text))
    )
    words = ["[UNK]", "[CLS]", "[SEP]", *(word for word, _ in counts.most_common(_TINY_VOCABULARY_SIZE - 3))]
    tokenizer = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, "[UNK]"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, pre_tokenizer
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))

    architecture = _make_tiny_architecture(len(words))
    write_pretrained(directory, architecture, make_tiny_weights(architecture), tokenizer)


def make_tiny_weights(architecture: Architecture) -> dict[str, Tensor]:
    width, inner_width, generator = architecture.width, architecture.inner, torch.Generator().manual_seed(0)
    weights = {
        "words": 0.02 * torch.randn(architecture.words, width, generator=generator),
        "positions": 0.005 * torch.randn(architecture.positions, width, generator=generator),
        "segment": torch.zeros(width),
    }
    matrix_shapes = {
        "qkv": (3 * width, width),
        "out": (width, width),
        "up": (inner_width, width),
        "down": (width, inner_width),
    }
    norm_names = ["norm"]
    for layer in range(architecture.depth):
        norm_names += [f"layers.{layer}.attention_norm", f"layers.{layer}.output_norm"]
        for module_name, shape in matrix_shapes.items():
            weights[f"layers.{layer}.{module_name}.weight"] = torch.randn(shape, generator=generator) / shape[1] ** 0.5
            weights[f"layers.{layer}.{module_name}.bias"] = torch.zeros(shape[0])
    for norm in norm_names:
        weights[f"{norm}.weight"], weights[f"{norm}.bias"] = torch.ones(width), torch.zeros(width)
    return weights
