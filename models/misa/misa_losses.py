"""The losses on pairs of codes. Codes are P x B x d for P pairs, and `mask` (P x B) marks the clips with both codes."""

from collections.abc import Callable

import torch
from torch import Tensor

from msa_search.models.masking import average_terms, get_mean_weights


def pair_modalities(rows: Tensor) -> tuple[Tensor, Tensor]:
    """M x ... -> both sides of each unordered pair of at most three modalities."""
    pair_count = len(rows) * (len(rows) - 1) // 2
    return rows[:pair_count], rows.roll(1, 0)[:pair_count]


def compute_mse(first: Tensor, second: Tensor, mask: Tensor) -> Tensor:  # Eq. 3, 5
    return average_terms((first - second).square().mean(-1), mask)


def compute_overlap(shared: Tensor, private: Tensor, mask: Tensor) -> Tensor:  # Eq. 4
    return average_terms((shared * private).abs().mean(-1), mask)


def compute_cmd(first: Tensor, second: Tensor, mask: Tensor) -> Tensor:
    """MISA's central moment discrepancy: the distances of the means and of the central moments 2 to 5."""
    codes, weights = torch.stack([first, second]), get_mean_weights(mask)[..., None]
    centred = codes - (codes * weights).sum(-2, keepdim=True)
    square = centred * centred
    fourth_power = square * square
    powers = torch.stack([codes, square, square * centred, fourth_power, fourth_power * centred], dim=1)
    moments = (powers * weights).sum(-2)
    # The distance can be 0 in a batch of one clip. There the norm's gradient is 0, while a square root's is NaN.
    distances = torch.linalg.vector_norm(torch.sub(*moments), dim=-1)  # 5 x P
    return (distances * get_mean_weights(mask.any(1))).sum()


def compute_orthogonality(first: Tensor, second: Tensor, mask: Tensor) -> Tensor:
    """MISA's difference loss, summed over the pairs."""
    codes = torch.stack([first, second])
    centred = (codes - (codes * get_mean_weights(mask)[..., None]).sum(-2, keepdim=True)) * mask[..., None]
    left, right = centred / (centred.detach().norm(dim=-1, keepdim=True) + 1e-6)
    return (left.mT @ right).square().sum() / first.shape[-1] ** 2


SIMILARITIES: dict[str, Callable[[Tensor, Tensor, Tensor], Tensor]] = {"mse": compute_mse, "cmd": compute_cmd}
