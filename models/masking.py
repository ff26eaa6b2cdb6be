"""Losses over the clips that have a modality. Masks replace row selection, so no shape depends on the data."""

from typing import Self

from torch import Tensor

from msa_search.models.base import Loss


class MaskedLoss(Loss):
    """A loss that is undefined for some batches: `value` is then 0, `defined` is false, and the epoch mean skips it."""

    defined: Tensor

    def __new__(cls, value: Tensor, weight: float | Tensor, defined: Tensor) -> Self:
        loss = super().__new__(cls, value, weight)
        loss.defined = defined
        return loss


def get_mean_weights(mask: Tensor) -> Tensor:
    """Weights for a mean over the last dimension where `mask` is true. They are all 0 if `mask` is all false."""
    return mask / mask.sum(-1, keepdim=True).clamp(min=1)


def average_terms(values: Tensor, mask: Tensor) -> Tensor:
    """values, mask: terms x B. Averages each term over its clips, and then over the terms that have any clip."""
    return (values * (get_mean_weights(mask) * get_mean_weights(mask.any(1))[:, None])).sum()
