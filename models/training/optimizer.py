"""The optimiser, its schedule and gradient clipping."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from msa_search.models.base import Model, ParameterGroup
from msa_search.models.encoders.text_encoder import TextEncoder
from msa_search.models.settings import Train


def get_lr_factor(train: Train, step: int, steps_per_epoch: int) -> float:
    """The fraction of the base learning rate at the 0-based `step`."""
    total_steps = train.max_epochs * steps_per_epoch
    warmup_steps = math.ceil(train.warmup * total_steps)
    decay_progress = max(0, step - warmup_steps) / max(1, total_steps - warmup_steps)
    decay = {
        "none": 1.0,
        "linear": 1 - decay_progress,
        "cosine": (1 + math.cos(math.pi * decay_progress)) / 2,
        "halving": 0.5 ** (4 * (step // steps_per_epoch) // train.max_epochs),
    }
    return min(1, (step + 1) / (warmup_steps + 1)) * decay[train.decay]


class Optimizer:
    """Fused AdamW."""

    def __init__(self, model: Model, train: Train) -> None:
        self.train_settings = train
        self.parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        encoders = [module for module in model.modules() if isinstance(module, TextEncoder)]
        declared_groups = [  # The last group that lists a parameter sets its lr and weight_decay.
            ParameterGroup(self.parameters, train.lr, train.weight_decay),
            *(ParameterGroup(encoder.parameters(), train.encoder_lr, train.weight_decay) for encoder in encoders),
            # Only the training tokens' embeddings are parameters, so weight decay would shrink them and no others.
            *(ParameterGroup([encoder.words], train.encoder_lr, 0) for encoder in encoders if encoder.tunes_words),
            *model.parameter_groups(train),
        ]
        hyperparameters = {
            id(parameter): (group.lr, group.weight_decay) for group in declared_groups for parameter in group.parameters
        }
        groups: dict[tuple[float, float], list[Tensor]] = {}
        for parameter in self.parameters:
            groups.setdefault(hyperparameters[id(parameter)], []).append(parameter)
        device = self.parameters[0].device
        # Tensors, so that a replayed step reads the current values.
        self.base_rates = torch.tensor([rate for rate, _ in groups], device=device)
        self.rates = self.base_rates.clone()
        self.adam = torch.optim.AdamW(
            [{"params": parameters, "weight_decay": decay} for (_, decay), parameters in groups.items()],
            fused=True,
        )
        self._bind_rates()

    def set_lr_factor(self, factor: float) -> None:
        torch.mul(self.base_rates, factor, out=self.rates)

    def step(self) -> None:
        if self.train_settings.clip and self.train_settings.clip_by == "value":
            # The foreach implementation makes two passes over the gradients, so it is faster only on a GPU.
            nn.utils.clip_grad_value_(self.parameters, self.train_settings.clip, foreach=self.parameters[0].is_cuda)
        elif self.train_settings.clip:
            nn.utils.clip_grad_norm_(self.parameters, self.train_settings.clip)
        self.adam.step()
        self.adam.zero_grad()

    @contextmanager
    def allow_capture(self) -> Iterator[None]:
        """Fused Adam can always be captured. torch requires this flag for it, and warns about it at other times."""
        for group in self.adam.param_groups:
            group["capturable"] = True
        try:
            yield
        finally:
            self.adam.zero_grad()  # a failed capture leaves gradients that were never computed
            for group in self.adam.param_groups:
                group["capturable"] = False

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Only Adam's moments and step counts are loaded. Its options depend on the current device."""
        self.adam.load_state_dict({**self.adam.state_dict(), "state": state["state"]})
        self._bind_rates()

    def _bind_rates(self) -> None:
        for group, rate in zip(self.adam.param_groups, self.rates, strict=True):
            group["lr"] = rate
