"""The MoCo and GMC regulariser (MISA-GMC, Eq. 13 to 17), which both models use."""

import copy
import math
from collections.abc import Mapping, Sequence
from typing import Annotated, cast

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn
from torch.optim.swa_utils import get_ema_multi_avg_fn

from msa_search.data.batching.batch import Batch
from msa_search.models.base import Loss
from msa_search.models.layers import linear
from msa_search.models.masking import MaskedLoss, average_terms
from msa_search.models.settings import Count, Facts, Fraction, Group, Positive, Settings, Weight

_PAPER_EPOCHS = 24
_PaperEpoch = Annotated[int, Field(ge=2, lt=_PAPER_EPOCHS)]


class MocoSettings(Group):
    enabled: bool = True
    """Enable the contrastive loss within each modality (Eq. 15)."""
    weight_min: Weight = 0.05
    """Loss weight in the first and the last epoch."""
    weight_max: Weight = 0.12
    """Loss weight on the plateau."""
    rise_until: _PaperEpoch = 8
    """The epoch, out of 24, in which the weight reaches the plateau."""
    hold_until: _PaperEpoch = 16
    """The epoch, out of 24, after which the weight follows a cosine decay."""
    queue_size: Count = 4096
    """Keys in each modality's queue. GMC uses the same queues, heads and temperature."""
    momentum: Fraction = 0.995
    """Momentum of the key head's exponential moving average, which is updated at each batch."""
    temperature: Positive = 0.06
    """InfoNCE's temperature."""
    width: Count = 256
    """Width of queries and keys."""
    mask_self: bool = False
    """Exclude a clip's queued keys from its negatives."""


class GmcSettings(Group):
    enabled: bool = True
    """Enable the contrastive loss between modalities (Eq. 17)."""
    weight_min: Weight = 0.0
    """Loss weight in the first and the last epoch."""
    weight_max: Weight = 0.05
    """Loss weight on the plateau."""
    rise_until: _PaperEpoch = 6
    """The epoch, out of 24, in which the weight reaches the plateau."""
    hold_until: _PaperEpoch = 10
    """The epoch, out of 24, after which the weight decays linearly."""


class ContrastSettings(Settings):
    moco: MocoSettings = MocoSettings()
    gmc: GmcSettings = GmcSettings()

    def switched_off(self, facts: Facts) -> dict[str, str]:
        inactive = super().switched_off(facts)
        for group, config in (("moco", self.moco), ("gmc", self.gmc)):
            plateau_settings = [f"{group}.{name}" for name in ("weight_max", "rise_until", "hold_until")]
            if not config.enabled:
                inactive |= dict.fromkeys([f"{group}.weight_min", *plateau_settings], f"{group}.enabled is false")
            elif self.train.max_epochs < 3:
                inactive |= dict.fromkeys(plateau_settings, "train.max_epochs is under 3")
        if not self.inputs(facts):
            inactive |= dict.fromkeys(self.get_names("gmc"), "text is the only modality")
        if not self.moco.enabled and not (self.gmc.enabled and self.inputs(facts)):
            queue_settings = [name for name in self.get_names("moco") if name != "moco.enabled"]
            inactive = dict.fromkeys(queue_settings, "neither MoCo nor GMC is on") | inactive
        return inactive

    def conflicts(self, facts: Facts) -> list[str]:
        bounds = (("weight_min", "weight_max"), ("rise_until", "hold_until"))
        pairs = [(f"{group}.{low}", f"{group}.{high}") for group in ("moco", "gmc") for low, high in bounds]
        return super().conflicts(facts) + self.find_order_conflicts(facts, *pairs)


def get_epoch_fraction(epoch: int, max_epochs: int) -> float:
    """0 in the first epoch and 1 in the last."""
    return (epoch - 1) / max(max_epochs - 1, 1)


def get_scheduled_weight(config: MocoSettings | GmcSettings, epoch: int, max_epochs: int) -> float:
    paper_epoch = 1 + get_epoch_fraction(epoch, max_epochs) * (_PAPER_EPOCHS - 1)
    if paper_epoch <= config.hold_until:
        ramp_factor = min(1, (paper_epoch - 1) / (config.rise_until - 1))
    else:
        decay_progress = (paper_epoch - config.hold_until) / (_PAPER_EPOCHS - config.hold_until)
        ramp_factor = (
            (1 + math.cos(math.pi * decay_progress)) / 2 if isinstance(config, MocoSettings) else 1 - decay_progress
        )
    return config.weight_min + ramp_factor * (config.weight_max - config.weight_min)


class Branch(nn.Module):
    """One modality's query head, key head and queue."""

    queue: Tensor
    owners: Tensor

    def __init__(self, width: int, moco: MocoSettings) -> None:
        super().__init__()
        self.query = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, moco.width))
        self.key = copy.deepcopy(self.query).requires_grad_(False)
        self.register_buffer("queue", F.normalize(torch.randn(moco.queue_size, moco.width), dim=1))
        self.register_buffer("owners", torch.full((moco.queue_size,), -1))

    def enqueue(self, keys: Tensor, clips: Tensor, mask: Tensor) -> None:
        """Prepend the `keys` where `mask` is true to the queue, in place, so that the buffers keep their addresses."""
        size = len(self.queue)
        retained_indices = torch.nonzero_static(F.pad(mask, (0, size), value=True), size=size)[:, 0]
        torch.index_select(torch.cat([keys, self.queue]), 0, retained_indices, out=self.queue)
        torch.index_select(torch.cat([clips, self.owners]), 0, retained_indices, out=self.owners)


class Contrast(nn.Module):
    weights: Tensor  # the current epoch's weight for each of `loss_settings`

    def __init__(self, settings: ContrastSettings, widths: Mapping[str, int]) -> None:
        super().__init__()
        self.moco, self.max_epochs = settings.moco, settings.train.max_epochs
        candidates: dict[str, MocoSettings | GmcSettings] = {"moco": settings.moco}
        if len(widths) > 1:
            candidates["gmc"] = settings.gmc
        self.loss_settings = {name: config for name, config in candidates.items() if config.enabled}
        self.branches = nn.ModuleDict(
            {name: Branch(width, self.moco) for name, width in widths.items() if self.loss_settings}
        )
        self.register_buffer("weights", torch.zeros(len(self.loss_settings)), persistent=False)
        self.start_epoch(1)

    def start_epoch(self, epoch: int) -> None:
        for weight, config in zip(self.weights, self.loss_settings.values(), strict=True):
            weight.fill_(get_scheduled_weight(config, epoch, self.max_epochs))

    def forward(self, codes: Mapping[str, Tensor], batch: Batch) -> dict[str, Loss]:
        """codes: B x width for each of M modalities. Training only: it updates the key heads and the queues."""
        if not self.loss_settings:
            return {}
        branches = cast("dict[str, Branch]", dict(self.branches.items()))
        with torch.no_grad():  # Eq. 13
            get_ema_multi_avg_fn(self.moco.momentum)(
                [parameter for branch in branches.values() for parameter in branch.key.parameters()],
                [parameter for branch in branches.values() for parameter in branch.query.parameters()],
                None,
            )
            keys = F.normalize(
                torch.stack([branch.key(codes[modality]) for modality, branch in branches.items()]), dim=-1
            )
        queries = F.normalize(
            torch.stack([branch.query(codes[modality]) for modality, branch in branches.items()]), dim=-1
        )
        losses = self._compute_info_nce(queries, keys, list(branches.values()), batch.clips).flatten(0, 1)
        modality_mask = batch.get_modality_mask(list(branches))
        for branch, key, mask in zip(branches.values(), keys, modality_mask, strict=True):
            branch.enqueue(key, batch.clips, mask)
        pairs = (modality_mask[:, None] & modality_mask).flatten(0, 1)
        is_same_modality = torch.arange(len(pairs), device=pairs.device)[:, None] % (len(modality_mask) + 1) == 0
        masks = {"moco": pairs & is_same_modality, "gmc": pairs & ~is_same_modality}  # Eq. 15, 17
        return {
            name: MaskedLoss(average_terms(losses, masks[name]), weight, masks[name].any())
            for name, weight in zip(self.loss_settings, self.weights, strict=True)
        }

    def _compute_info_nce(self, queries: Tensor, keys: Tensor, branches: Sequence[Branch], clips: Tensor) -> Tensor:
        """Eq. 14. queries, keys: M x B x width -> M x M x B, by the query's modality and then the key's."""
        queries = queries / self.moco.temperature
        queues = torch.cat([branch.queue for branch in branches])  # a copy, as backward needs the state before enqueue
        negatives = linear(queries, queues, None, queries.dtype)
        if self.moco.mask_self:
            negatives = negatives.masked_fill(clips[:, None] == torch.cat([branch.owners for branch in branches]), -1e9)
        positive = (queries[:, None] * keys).sum(-1)
        return torch.logaddexp(positive, negatives.unflatten(-1, (len(branches), -1)).logsumexp(-1).mT) - positive
