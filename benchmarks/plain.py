"""Reference implementations of the models: through transformers, padded per batch, with standard torch layers.

They use msa-search's training loop and fused optimizer, so only the forward and backward passes differ.
"""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence

from msa_search.data.batching.batch import Batch, Text
from msa_search.models.base import Model, Output, ParameterGroup, Setup
from msa_search.models.encoders.hub import load_model, report_load_errors
from msa_search.models.misa.misa_gmc import MisaGmc
from msa_search.models.misa.misa_settings import MisaSettings
from msa_search.models.settings import Train
from msa_search.models.vg_tpt.vg_tpt_model import VgTpt
from msa_search.models.vg_tpt.vg_tpt_settings import VgTptSettings


def pad_batch(batch: Batch) -> Batch:
    """Returns `batch` with one token row for every position of `text.mask`, including padding."""
    text = batch.text
    grid = torch.arange(text.mask.numel(), device=text.mask.device).view_as(text.mask)
    return replace(batch, text=replace(text, tokens=(text.to_grid(text.tokens) * text.mask).flatten(), grid=grid))


def create_autocast(tensor: Tensor, dtype: torch.dtype) -> torch.autocast:
    return torch.autocast(tensor.device.type, torch.bfloat16, enabled=dtype == torch.bfloat16)


class PromptedLayer(nn.Module):
    def __init__(self, layer: nn.Module, dtype: torch.dtype) -> None:
        super().__init__()
        self.layer, self.dtype = layer, dtype

    def forward(self, rows: Tensor, text: Text, prompt: Tensor | None, cls_only: bool) -> Tensor:
        grid = rows.unflatten(0, text.mask.shape)
        prompt = grid[:, :0] if prompt is None else prompt
        mask = F.pad(text.mask, (prompt.shape[1], 0), value=True)[:, None, None]
        with create_autocast(rows, self.dtype):
            grid = self.layer(torch.cat([prompt, grid], dim=1), mask)[:, prompt.shape[1] :].float()
        return grid[:, 0] if cls_only else grid.flatten(0, 1)


class Bert(nn.Module):
    def __init__(self, name: str, dtype: torch.dtype) -> None:
        super().__init__()
        with report_load_errors(name):
            self.bert, self.dtype = load_model(name, unused_prefix="pooler."), dtype
        self.bert.pooler = None
        self.layers = [PromptedLayer(layer, dtype) for layer in self.bert.encoder.layer]

    def embed(self, text: Text) -> Tensor:
        return self.bert.embeddings(text.tokens.view_as(text.mask)).flatten(0, 1)

    def forward(self, text: Text) -> Tensor:
        with create_autocast(text.tokens, self.dtype):
            return self.bert(text.tokens.view_as(text.mask), text.mask).last_hidden_state.flatten(0, 1).float()


class PackedLSTMs(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first = nn.LSTM(width, width, bidirectional=True)
        self.norm = nn.LayerNorm(2 * width)
        self.second = nn.LSTM(2 * width, width, bidirectional=True)

    def forward(self, values: Tensor, lengths: Tensor, host_lengths: object) -> Tensor:
        packed = pack_padded_sequence(values, lengths.clamp(min=1).cpu(), batch_first=True, enforce_sorted=False)
        outputs, (first_hidden, _) = self.first(packed)
        _, (second_hidden, _) = self.second(outputs._replace(data=self.norm(outputs.data)))
        return torch.cat([*first_hidden, *second_hidden], dim=1)


class PlainMisaGmc(MisaGmc):
    def __init__(self, settings: MisaSettings, setup: Setup) -> None:
        super().__init__(settings, setup)
        self.encoder = Bert(settings.text.encoder, setup.dtype)
        self.sequences = nn.ModuleDict(
            {modality: PackedLSTMs(moments.width) for modality, moments in setup.features.items()}
        )
        fusion = settings.fusion
        self.fusion = nn.TransformerEncoderLayer(
            settings.codes.width, fusion.heads, fusion.feedforward, fusion.dropout, batch_first=True
        )

    def parameter_groups(self, train: Train) -> list[ParameterGroup]:
        return [ParameterGroup(self.encoder.parameters(), train.encoder_lr, train.weight_decay)]

    def forward(self, batch: Batch) -> Output:
        return super().forward(pad_batch(batch))


class PlainVgTpt(VgTpt):
    def __init__(self, settings: VgTptSettings, setup: Setup) -> None:
        super().__init__(settings, setup)
        self.encoder = Bert(settings.text.encoder, setup.dtype).requires_grad_(False)

    def forward(self, batch: Batch) -> Output:
        return super().forward(pad_batch(batch))


PLAIN_MODELS: dict[str, type[Model]] = {"misa_gmc": PlainMisaGmc, "vg_tpt": PlainVgTpt}
