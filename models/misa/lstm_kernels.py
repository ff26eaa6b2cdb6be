"""Computes a one-layer `nn.LSTM` with the implementation that is fastest for its width and device."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from msa_search.models.layers import linear, uses_cpu_kernels

MIN_WIDE_HIDDEN_SIZE = 256  # from this hidden size, matrix products dominate the per-step overhead
_ALIGNMENT = 8  # tensor cores are several times slower on other widths


def skips_padding(lstm: nn.LSTM) -> bool:
    return lstm.hidden_size >= MIN_WIDE_HIDDEN_SIZE and uses_cpu_kernels(next(lstm.parameters()))


def run_lstm(lstm: nn.LSTM, values: Tensor, lengths: Tensor, dtype: torch.dtype) -> Tensor:
    """B x T x input_size -> B x T x hidden_size in fp32. Outputs at padding steps are finite but unspecified."""
    if skips_padding(lstm):
        return _run_packed(lstm, values, lengths, dtype)
    if lstm.hidden_size >= MIN_WIDE_HIDDEN_SIZE:
        return _run_aligned(lstm, values)
    return lstm(values)[0]


def _run_aligned(lstm: nn.LSTM, values: Tensor) -> Tensor:
    """Pad both widths with zero weights. The state of an added unit stays 0, so it changes no other unit."""
    width = lstm.hidden_size
    added_inputs, added_units = -lstm.input_size % _ALIGNMENT, -width % _ALIGNMENT
    weights = [
        F.pad(parameter.view(4, width, -1), (0, added_columns, 0, added_units)).flatten(0, 1).squeeze(1)
        for parameter, added_columns in zip(lstm.parameters(), (added_inputs, added_units, 0, 0), strict=True)
    ]
    # cuDNN needs the weights in one buffer.
    parts = torch.cat([weight.flatten() for weight in weights]).split([weight.numel() for weight in weights])
    weights = [part.view_as(weight) for part, weight in zip(parts, weights, strict=True)]
    state = values.new_zeros(1, len(values), width + added_units)
    options: dict[str, Any] = {
        "has_biases": True,
        "num_layers": 1,
        "dropout": 0.0,
        "bidirectional": False,
        "batch_first": True,
    }
    outputs = torch.lstm(F.pad(values, (0, added_inputs)), (state, state), weights, train=lstm.training, **options)[0]
    return outputs[..., :width]


class _DeferredWeightGradient(torch.autograd.Function):
    """The identity on `gates`, whose backward computes `weight`'s gradient in one product instead of one per step.

    By the time of the backward pass, `previous_states` must contain the input hidden state for each row of `gates`.
    """

    @staticmethod
    def forward(ctx: Any, gates: Tensor, weight: Tensor, previous_states: list[Tensor]) -> Tensor:
        ctx.previous_states = previous_states
        return gates.view_as(gates)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        return gradient, (gradient.T @ torch.cat(ctx.previous_states)).float(), None


def _run_packed(lstm: nn.LSTM, values: Tensor, lengths: Tensor, dtype: torch.dtype) -> Tensor:
    """Compute non-padding frames only, with the matrix products in `dtype`. The cell state stays in fp32."""
    input_weight, recurrent_weight, input_bias, recurrent_bias = lstm.parameters()
    clip_count, step_count = values.shape[:2]
    lengths, order = lengths.clamp(min=1).sort(descending=True, stable=True)
    mask = torch.arange(int(lengths[0]))[:, None] < lengths  # steps x clips
    rows = (order * step_count + torch.arange(len(mask))[:, None])[mask]
    previous_states: list[Tensor] = []
    projected = linear(values.flatten(0, 1).index_select(0, rows), input_weight, input_bias + recurrent_bias, dtype)
    projected = _DeferredWeightGradient.apply(projected, recurrent_weight, previous_states)
    weight, outputs = recurrent_weight.detach().to(dtype), []
    state = cell = values.new_zeros(clip_count, lstm.hidden_size)
    for step_input in projected.split(mask.sum(1).tolist()):
        state = state[: len(step_input)].to(dtype)
        previous_states.append(state.detach())
        gates = torch.addmm(step_input, state, weight.T).float()
        input_gate, forget_gate, candidate, output_gate = gates.chunk(4, dim=1)
        cell = forget_gate.sigmoid() * cell[: len(gates)] + input_gate.sigmoid() * candidate.tanh()
        state = output_gate.sigmoid() * cell.tanh()
        outputs.append(state)
    padded = values.new_zeros(clip_count * step_count, lstm.hidden_size).index_copy_(0, rows, torch.cat(outputs))
    return padded.unflatten(0, (clip_count, step_count))
