"""MISA's encoder of audio and vision."""

from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from msa_search.data.batching.batch import Indices, bucket_by_length
from msa_search.models.misa.lstm_kernels import run_lstm, skips_padding
from msa_search.models.runtime.streams import run_concurrently


class BiLSTM(nn.Module):
    """A bidirectional LSTM over padded rows. torch's packed sequences cannot use the fused CPU kernel."""

    def __init__(self, input_size: int, width: int, dtype: torch.dtype = torch.float32) -> None:
        super().__init__()
        self.onward = nn.LSTM(input_size, width, batch_first=True)
        self.reverse = nn.LSTM(input_size, width, batch_first=True)
        self.dtype = dtype

    def forward(self, values: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """B x T x input_size -> the outputs (B x T x 2 width), and both final states (B x 2 width)."""
        reverse_outputs, forward_outputs = run_concurrently(
            [partial(self._run_reverse, values, lengths), partial(run_lstm, self.onward, values, lengths, self.dtype)]
        )
        last_rows = torch.arange(len(values), device=values.device) * values.shape[1] + (lengths - 1).clamp(min=0)
        forward_states = forward_outputs.flatten(0, 1).index_select(0, last_rows)
        final_states = torch.cat([forward_states, reverse_outputs[:, 0]], dim=-1)
        return torch.cat([forward_outputs, reverse_outputs], dim=-1), final_states

    def _run_reverse(self, values: Tensor, lengths: Tensor) -> Tensor:
        clip_count, step_count = values.shape[:2]
        last_steps, steps = (lengths - 1)[:, None], torch.arange(step_count, device=values.device)
        starts = torch.arange(clip_count, device=values.device)[:, None] * step_count
        reversed_rows = (starts + torch.where(steps <= last_steps, last_steps - steps, steps)).view(-1)

        def reverse_clips(rows: Tensor) -> Tensor:  # reverses each clip within its length
            return rows.flatten(0, 1).index_select(0, reversed_rows).unflatten(0, (clip_count, step_count))

        return reverse_clips(run_lstm(self.reverse, reverse_clips(values), lengths, self.dtype))


class SequenceEncoder(nn.Module):
    def __init__(self, width: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.first = BiLSTM(width, width, dtype)
        self.norm = nn.LayerNorm(2 * width)
        self.second = BiLSTM(2 * width, width, dtype)

    def forward(self, values: Tensor, lengths: Tensor, host_lengths: Indices | None) -> Tensor:
        """B x T x width -> B x 4 width, the final states of both layers and directions."""
        if host_lengths is None or not values.is_cpu or skips_padding(self.first.onward):
            return self._encode_padded(values, lengths)
        buckets = bucket_by_length(host_lengths)
        states = [
            self._encode_padded(values[rows, : max(1, host_lengths[rows].max())], lengths[rows]) for rows in buckets
        ]
        return torch.cat(states)[np.concatenate(buckets).argsort()]

    def _encode_padded(self, values: Tensor, lengths: Tensor) -> Tensor:
        outputs, first_states = self.first(values, lengths)
        return torch.cat([first_states, self.second(self.norm(outputs), lengths)[1]], dim=-1)
