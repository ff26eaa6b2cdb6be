"""An exponential moving average (EMA) of a model's weights, for `train.ema`."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.optim.swa_utils import get_ema_multi_avg_fn

_UPDATES_PER_HORIZON = 10  # consecutive steps differ little, and each update reads every weight


def list_averaged_tensors(model: nn.Module) -> list[Tensor]:
    """The trainable parameters, and the running statistics that depend on them.

    Other buffers, such as queues and schedules, have no meaningful average, so they keep their current values.
    """
    norms = [module for module in model.modules() if isinstance(module, _NormBase)]
    statistics = [tensor for norm in norms for tensor in (norm.running_mean, norm.running_var) if tensor is not None]
    return [*(parameter for parameter in model.parameters() if parameter.requires_grad), *statistics]


class WeightAverage:
    """A step's weight in the average decays by a factor of e every `horizon` epochs.

    torch's AveragedModel is a second module, which the captured CUDA graphs would not read. Here the model's own
    tensors are overwritten in place.
    """

    def __init__(self, tensors: Sequence[Tensor], horizon: float) -> None:
        self._tensors, self._horizon = [tensor.detach() for tensor in tensors], horizon
        self.averages = [tensor.clone() for tensor in self._tensors]

    def update(self, epoch: int, step_index: int, steps_per_epoch: int) -> None:
        """Call after every optimizer step. The schedule depends only on the arguments, so it needs no checkpoint."""
        horizon_steps = self._horizon * steps_per_epoch
        interval = max(1, int(horizon_steps / _UPDATES_PER_HORIZON))
        new_step_count = step_index % interval + 1
        if not self.averages or (new_step_count < interval and step_index + 1 < steps_per_epoch):
            return
        total_step_count = (epoch - 1) * steps_per_epoch + step_index + 1
        # The denominator is the bias correction: the first update has weight 1, so the initial values have none.
        weight = math.expm1(-new_step_count / horizon_steps) / math.expm1(-total_step_count / horizon_steps)
        get_ema_multi_avg_fn(1 - weight)(self.averages, self._tensors, None)

    @contextmanager
    def apply(self) -> Iterator[None]:
        """The model has the averaged weights inside this context."""
        current_values = [tensor.clone() for tensor in self._tensors]
        _copy_tensors(self._tensors, self.averages)
        try:
            yield
        finally:
            _copy_tensors(self._tensors, current_values)

    def load_averages(self, averages: Sequence[Tensor]) -> None:
        for target, source in zip(self.averages, averages, strict=True):
            target.copy_(source)


def _copy_tensors(targets: list[Tensor], sources: list[Tensor]) -> None:
    if targets:
        torch._foreach_copy_(targets, sources)
