"""Runs a text encoder through transformers, for architectures whose layers are not BERT's.

The word embeddings are held by `TextEncoder` and passed as `inputs_embeds`, so they are trained, frozen and saved in
the same way for every architecture.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from msa_search.data.batching.batch import Text
from msa_search.data.errors import InputError
from msa_search.models.encoders.hub import configure_transformers
from msa_search.models.pretrained import Architecture

POOLER_PREFIX = "pooler."  # masked-language-model checkpoints have no weights for it, and no model here uses it
_STATE_PREFIX = "backbone.model."  # in the state_dict of `TextEncoder`
_DROPOUT_SUFFIXES = ("dropout", "dropout_prob", "dropout_rate", "_pdrop")
_DEFAULT_POSITION_COUNT = 512
_RESERVED_POSITION_COUNT = 2  # some architectures number their positions from pad_token_id + 1


def _get_encoder(model: Any) -> Any:
    return model.get_encoder() if model.config.is_encoder_decoder else model


def _build_encoder(config: Mapping[str, Any]) -> Any:
    """Its parameters are not initialised."""
    configure_transformers()
    from transformers import AutoConfig, AutoModel
    from transformers.initialization import no_init_weights

    with no_init_weights():
        model = AutoModel.from_config(AutoConfig.for_model(**config), dtype=torch.float32, trust_remote_code=False)
    return _get_encoder(model)


class _PaddingEmbedding(nn.Module):
    """Replaces the word embeddings. Some architectures look up the padding token, or read the table's dtype."""

    weight: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("weight", torch.zeros(1, width), persistent=False)

    def forward(self, token_ids: Tensor) -> Tensor:
        return self.weight[torch.zeros_like(token_ids)]


def _remove_word_embeddings(encoder: Any) -> None:
    encoder.set_input_embeddings(_PaddingEmbedding(encoder.get_input_embeddings().embedding_dim))


def describe_backbone(config: Any, name: str) -> Architecture:
    if not all(hasattr(config, key) for key in ("vocab_size", "hidden_size", "num_hidden_layers")):
        raise InputError(f"the encoder {name} is a {config.model_type} model, not a text encoder; choose a text model")
    config_values = config.to_diff_dict()
    with torch.device("meta"):
        parameters = dict(_build_encoder(config_values).named_parameters())
    position_count = getattr(config, "max_position_embeddings", 0)
    return Architecture(
        width=config.hidden_size,
        depth=config.num_hidden_layers,
        heads=0,
        inner=0,
        words=config.vocab_size,
        positions=position_count - _RESERVED_POSITION_COUNT if position_count > 0 else _DEFAULT_POSITION_COUNT,
        norm_eps=0,
        transformers_config=config_values,
        parameter_count=sum(value.numel() for key, value in parameters.items() if not key.startswith(POOLER_PREFIX)),
    )


@torch.no_grad()
def convert_backbone(model: Any, name: str) -> tuple[Architecture, dict[str, Tensor]]:
    """Runs `model` to check that `Backbone` computes its states. It removes the word embeddings of `model`."""
    encoder = _get_encoder(model)
    embeddings = encoder.get_input_embeddings()
    words = embeddings(torch.arange(embeddings.num_embeddings))  # called, since some architectures scale the rows
    token_ids = torch.tensor([[5, 6, 7, 8, 9, 10], [5, 6, 7, 8, 9, 11]])
    mask = torch.ones_like(token_ids)
    expected = encoder(input_ids=token_ids, attention_mask=mask).last_hidden_state
    if torch.equal(expected[0, :-1], expected[1, :-1]):
        raise InputError(
            f"the encoder {name} is a decoder: its tokens do not attend to later ones; choose a "
            "bidirectional model, such as FacebookAI/roberta-base"
        )
    _remove_word_embeddings(encoder)
    actual = encoder(inputs_embeds=words[token_ids], attention_mask=mask).last_hidden_state
    if actual.shape[:2] != token_ids.shape or not torch.allclose(actual, expected, atol=1e-4):
        raise InputError(
            f"the encoder {name} does not give one state per token from `inputs_embeds`; choose another architecture"
        )
    mask[:, -1] = 0  # the two sequences now differ only in their padding
    padded = encoder(inputs_embeds=words[token_ids], attention_mask=mask).last_hidden_state[:, :-1]
    architecture = replace(
        describe_backbone(model.config, name),
        masks_padding=torch.allclose(padded[0], padded[1], atol=1e-5),
        supports_bf16=_supports_bf16(encoder, words[token_ids], mask),
    )
    state = {key: value for key, value in encoder.state_dict().items() if not key.startswith(POOLER_PREFIX)}
    return architecture, {"words": words} | {_STATE_PREFIX + key: value.clone() for key, value in state.items()}


def _supports_bf16(encoder: Any, words: Tensor, mask: Tensor) -> bool:
    try:
        with torch.autocast("cpu", torch.bfloat16):
            return bool(encoder(inputs_embeds=words, attention_mask=mask).last_hidden_state.isfinite().all())
    except RuntimeError:  # DeBERTa v1 masks with a constant that bf16 cannot represent
        return False


class Backbone(nn.Module):
    def __init__(
        self,
        architecture: Architecture,
        weights: Mapping[str, Tensor],
        dtype: torch.dtype,
        dropout_rate: float,
        frozen_layers: int,
    ) -> None:
        super().__init__()
        from transformers import AutoConfig

        assert architecture.transformers_config is not None
        config = AutoConfig.for_model(**architecture.transformers_config).to_dict()
        config |= {
            key: dropout_rate
            for key, value in config.items()
            if key.endswith(_DROPOUT_SUFFIXES) and isinstance(value, int | float)
        }
        self.model, self.masks_padding = _build_encoder(config), architecture.masks_padding
        self.uses_bf16 = dtype == torch.bfloat16 and architecture.supports_bf16
        _remove_word_embeddings(self.model)
        state = {
            key: torch.zeros_like(value) if key.startswith(POOLER_PREFIX) else weights[_STATE_PREFIX + key]
            for key, value in self.model.state_dict().items()
        }
        self.model.load_state_dict(state)
        self._freeze_parameters(frozen_layers, architecture.depth)

    def forward(self, words: Tensor, text: Text) -> Tensor:
        """words: N x e -> N x d. Each length bucket is padded separately."""
        buckets = text.buckets
        with torch.autocast(words.device.type, torch.bfloat16, enabled=self.uses_bf16):
            encode = self._encode_padded if self.masks_padding else self._encode_by_length
            grids = list(map(encode, buckets.pad_tokens(words), buckets.masks, strict=True))
        return buckets.pack_tokens(grids)

    def _encode_padded(self, grid: Tensor, mask: Tensor) -> Tensor:
        states: Tensor = self.model(inputs_embeds=grid, attention_mask=mask.long()).last_hidden_state
        return states.float()

    def _encode_by_length(self, grid: Tensor, mask: Tensor) -> Tensor:
        """Convolutions and Fourier transforms ignore the mask, so only clips of equal length share a call."""
        lengths = mask.sum(1)
        states = grid.new_zeros(*mask.shape, self.model.config.hidden_size)
        for length in lengths.unique().tolist():
            rows = lengths == length
            states[rows, :length] = self._encode_padded(grid[rows, :length], mask[rows, :length])
        return states

    def _freeze_parameters(self, frozen_layers: int, depth: int) -> None:
        """Freezes the pooler, and the parameters that precede the first trainable layer."""
        module_lists = (module for module in self.model.modules() if isinstance(module, nn.ModuleList))
        layers = next((modules for modules in module_lists if len(modules) == depth), None)
        if layers is None and 0 < frozen_layers < depth:
            raise ValueError(  # fails the trial, whereas an InputError would stop the search
                f"{frozen_layers} layers of a {self.model.config.model_type} encoder cannot be frozen, since its "
                f"layers are shared or nested; set text.frozen_layers to 0 or {depth}"
            )
        first_trainable = next(layers[frozen_layers].parameters()) if layers and frozen_layers < depth else None
        is_frozen = frozen_layers > 0
        for name, parameter in self.model.named_parameters():
            is_frozen = is_frozen and parameter is not first_trainable
            if is_frozen or name.startswith(POOLER_PREFIX):
                parameter.requires_grad_(False)
