"""The text encoder. BERT's layers are computed on non-padding tokens only, with the results of transformers."""

from collections.abc import Mapping
from itertools import zip_longest

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from msa_search.data.batching.batch import Text
from msa_search.models.base import Setup
from msa_search.models.encoders.backbone import Backbone
from msa_search.models.layers import dropout, linear, uses_cpu_kernels


def _register_weight(module: nn.Module, name: str, pretrained: Tensor, is_frozen: bool) -> None:
    """A frozen weight is a non-persistent buffer, which excludes it from the `state_dict` and from checkpoints."""
    if is_frozen:
        module.register_buffer(name, pretrained, persistent=False)
    else:
        module.register_parameter(name, nn.Parameter(pretrained.clone()))


class _Affine(nn.Module):
    weight: Tensor
    bias: Tensor

    def __init__(self, setup: Setup, name: str, is_frozen: bool, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype
        for parameter_name in ("weight", "bias"):
            pretrained = setup.encoder.weights[f"{name}.{parameter_name}"]
            _register_weight(self, parameter_name, pretrained.to(dtype) if is_frozen else pretrained, is_frozen)


class _Linear(_Affine):
    def __init__(self, setup: Setup, name: str, is_frozen: bool) -> None:
        super().__init__(setup, name, is_frozen, setup.dtype)

    def forward(self, rows: Tensor, output_slice: slice | None = None) -> Tensor:
        weight, bias = (
            (self.weight[output_slice], self.bias[output_slice]) if output_slice else (self.weight, self.bias)
        )
        return linear(rows, weight, bias, self.dtype)


class _Norm(_Affine):
    def __init__(self, setup: Setup, name: str, is_frozen: bool) -> None:
        super().__init__(setup, name, is_frozen, torch.float32)
        self.eps = setup.encoder.architecture.norm_eps

    def forward(self, rows: Tensor) -> Tensor:
        return F.layer_norm(rows, self.weight.shape, self.weight, self.bias, self.eps)


class EncoderLayer(nn.Module):
    def __init__(self, setup: Setup, name: str, is_frozen: bool, dropout_rate: float) -> None:
        super().__init__()
        self.head_count, self.dropout_rate = setup.encoder.architecture.heads, dropout_rate
        self.qkv, self.out, self.up, self.down = (
            _Linear(setup, f"{name}.{part}", is_frozen) for part in ("qkv", "out", "up", "down")
        )
        self.attention_norm = _Norm(setup, f"{name}.attention_norm", is_frozen)
        self.output_norm = _Norm(setup, f"{name}.output_norm", is_frozen)

    def forward(self, rows: Tensor, text: Text, prompt: Tensor | None = None, cls_only: bool = False) -> Tensor:
        """rows: N x d -> N x d, or B x d for only the [CLS] rows if `cls_only`.

        prompt: B x P x d, rows that every token may attend to. Their outputs would be discarded, so they are
        used only as keys and values.
        """
        dropout_rate, width, buckets = self.dropout_rate * self.training, rows.shape[-1], text.buckets
        prompts = () if prompt is None else buckets.split_clips(self.qkv(prompt, slice(width, None)))
        contexts = []
        for grid, mask, prompt_key_value in zip_longest(buckets.pad_tokens(self.qkv(rows)), buckets.masks, prompts):
            query, key_value = grid.split([width, 2 * width], dim=-1)
            if prompt_key_value is not None:
                key_value = torch.cat([prompt_key_value, key_value], dim=1)
                mask = F.pad(mask, (prompt_key_value.shape[1], 0), value=True)
            contexts.append(self._compute_attention(query[:, :1] if cls_only else query, key_value, mask, dropout_rate))
        if cls_only:
            rows, context = text.first(rows), buckets.merge_clips(contexts)[:, 0]
        else:
            context = buckets.pack_tokens(contexts)
        rows = self.attention_norm(rows + dropout(self.out(context), dropout_rate))
        return self.output_norm(rows + dropout(self.down(F.gelu(self.up(rows))), dropout_rate))

    def _compute_attention(self, query: Tensor, key_value: Tensor, mask: Tensor, dropout_rate: float) -> Tensor:
        parts = (query, *key_value.chunk(2, dim=-1))
        query, key, value = (part.unflatten(-1, (self.head_count, -1)).transpose(1, 2) for part in parts)
        mask = mask[:, None, None]
        if uses_cpu_kernels(query):  # the fused CPU kernel has no dropout, and a slow backward pass in bf16
            scores = (query @ key.transpose(2, 3)).float() * query.shape[-1] ** -0.5
            weights = (scores + torch.where(mask, 0.0, -torch.inf)).softmax(-1)
            context = dropout(weights.to(value.dtype), dropout_rate) @ value
        else:
            context = F.scaled_dot_product_attention(query, key, value, mask, dropout_rate)
        return context.transpose(1, 2).flatten(2)


class TextEncoder(nn.Module):
    """`frozen_layers` above 0 freezes the embeddings and the first `frozen_layers` layers."""

    table: Tensor
    vocabulary: Tensor
    slots: Tensor
    words: Tensor
    positions: Tensor
    segment: Tensor

    def __init__(self, setup: Setup, rate: float = 0.1, frozen_layers: int = 0) -> None:
        super().__init__()
        self.pretrained, self.rate, self.tunes_words = setup.encoder, rate, frozen_layers == 0
        weights, architecture = setup.encoder.weights, setup.encoder.architecture
        self.width = architecture.width
        _register_weight(self, "table", weights["words"], is_frozen=True)
        if self.tunes_words:
            # Adam never updates the embedding of a token absent from training, so only the others are parameters.
            vocabulary = torch.from_numpy(setup.vocabulary)
            slots = torch.full((architecture.words,), -1).index_copy(0, vocabulary, torch.arange(len(vocabulary)))
            _register_weight(self, "vocabulary", vocabulary, is_frozen=True)
            _register_weight(self, "slots", slots, is_frozen=True)
            _register_weight(self, "words", weights["words"][vocabulary], is_frozen=False)
        self.backbone: Backbone | None = None
        if not architecture.is_padding_free:
            self.backbone = Backbone(architecture, weights, setup.dtype, rate, frozen_layers)
            return
        _register_weight(self, "positions", weights["positions"], frozen_layers > 0)
        _register_weight(self, "segment", weights["segment"], frozen_layers > 0)
        self.norm = _Norm(setup, "norm", frozen_layers > 0)
        self.layers = nn.ModuleList(
            EncoderLayer(setup, f"layers.{index}", index < frozen_layers, rate) for index in range(architecture.depth)
        )

    def _embed_words(self, text: Text) -> Tensor:
        words = F.embedding(text.tokens, self.table)
        if self.tunes_words and len(self.words):
            slots = self.slots[text.tokens]
            words = torch.where(slots[:, None] >= 0, F.embedding(slots.clamp(min=0), self.words), words)
        return words

    def embed(self, text: Text) -> Tensor:
        rows = self.norm(self._embed_words(text) + self.segment + F.embedding(text.positions, self.positions))
        return dropout(rows, self.rate * self.training)

    def forward(self, text: Text) -> Tensor:
        """The last layer's N x d rows; `text.mean` and `text.first` pool them."""
        if self.backbone is not None:
            return self.backbone(self._embed_words(text), text)
        rows = self.embed(text)
        for layer in self.layers:
            rows = layer(rows, text)
        return rows

    def get_full_weights(self) -> Mapping[str, Tensor]:
        """The current value of every weight, including the frozen ones and the full word embedding table."""
        weights = {**self.pretrained.weights, **self.state_dict()}
        if self.tunes_words:
            weights["words"] = self.table.index_copy(0, self.vocabulary, self.words.detach())
        return weights


def count_parameters(model: nn.Module) -> tuple[int, int]:
    """The trainable and total counts. A fine-tuned word embedding table counts in full, as in transformers."""
    trainable = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    total = sum(parameter.numel() for parameter in model.parameters())
    for encoder in (module for module in model.modules() if isinstance(module, TextEncoder)):
        total += encoder.pretrained.architecture.parameters - sum(p.numel() for p in encoder.parameters())
        trainable += encoder.table.numel() - encoder.words.numel() if encoder.tunes_words else 0
    return trainable, total
