"""Replacements for torch's linear layer and dropout that are faster on a CPU."""

from contextlib import AbstractContextManager
from contextvars import ContextVar
from functools import lru_cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

_MIN_ONEDNN_MULTIPLICATIONS = 2**23  # below this, changing the layout costs more than it saves
_MASK_OFFSET_COUNT = 2**20
# torch gives fp32 products to MKL, which does not use AVX-512 on AMD's processors. With AVX2 alone, MKL is faster.
_PREFER_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"
_cpu_kernels_enabled = ContextVar("cpu_kernels_enabled", default=True)


def enable_cpu_kernels(enabled: bool) -> AbstractContextManager[object]:
    """With `enabled` false, a CPU runs the same operators as a GPU, so the GPU code path can be checked on a CPU."""
    return _cpu_kernels_enabled.set(enabled)


def uses_cpu_kernels(tensor: Tensor) -> bool:
    return tensor.is_cpu and _cpu_kernels_enabled.get()


def linear(rows: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Computed in, and returned as, `dtype`."""
    rows, weight, bias = rows.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
    is_large = rows.numel() * len(weight) >= _MIN_ONEDNN_MULTIPLICATIONS
    if is_large and dtype == torch.float32 and uses_cpu_kernels(rows) and _PREFER_ONEDNN:
        return F.linear(rows.to_mkldnn(), weight, bias).to_dense()
    return F.linear(rows, weight, bias)


@lru_cache(maxsize=8)
def _get_dropout_mask(rate: float, dtype: torch.dtype, size: int) -> Tensor:
    """`size` independent factors with mean 1: each is 0, or 1 / (1 - rate) rounded to `dtype`."""
    scale = torch.tensor(1 / (1 - rate), dtype=dtype)
    return torch.from_numpy(np.random.default_rng(0).random(size, dtype=np.float32) < 1 / scale.item()) * scale


def dropout(values: Tensor, rate: float) -> Tensor:
    if rate == 0 or not uses_cpu_kernels(values):
        return F.dropout(values, rate) if rate else values
    # A CPU generates random numbers serially, so each mask is a slice of a cached mask at a random offset.
    element_count = values.numel()
    cached_mask = _get_dropout_mask(
        rate, values.dtype, _MASK_OFFSET_COUNT + max(_MASK_OFFSET_COUNT, 1 << element_count.bit_length())
    )
    offset = int(torch.randint(_MASK_OFFSET_COUNT, ()))
    return values * cached_mask[offset : offset + element_count].view(values.shape)


class Linear(nn.Linear):
    def __init__(self, in_features: int, out_features: int, dtype: torch.dtype) -> None:
        super().__init__(in_features, out_features)
        self.dtype = dtype

    def forward(self, rows: Tensor) -> Tensor:
        return linear(rows, self.weight, self.bias, self.dtype)


class Dropout(nn.Dropout):
    def forward(self, values: Tensor) -> Tensor:
        return dropout(values, self.p * self.training)
