"""The training and evaluation steps, as functions of clip indices on the device. Neither syncs with the host."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import batched, islice
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from msa_search.data.batching.batch import Batch, Indices
from msa_search.data.batching.loader import Loader, Padding
from msa_search.models.base import Loss, Model, Output
from msa_search.models.layers import enable_cpu_kernels
from msa_search.models.masking import MaskedLoss
from msa_search.models.settings import Train
from msa_search.models.training.optimizer import Optimizer

# cuDNN's attention is excluded, since it builds an execution plan for each new shape.
_ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
# Accumulated batches share a forward pass up to these sizes. Larger ones are accumulated to save memory.
_MAX_JOINED_CLIPS = 32
_MAX_STATIC_JOINED_CELLS = 8192  # clips x max_tokens


class StepShape(NamedTuple):
    """All host inputs of a static step, and therefore the cache key of its CUDA graph."""

    groups: tuple[tuple[int, ...], ...]  # the batch sizes of each forward pass
    padding: Padding


class LossRecord(NamedTuple):
    """The unweighted loss terms of one forward pass. Under replay, `values` is valid only until the next step."""

    terms: tuple[tuple[str, int], ...]  # the name of each term, and the size of its batch
    values: Tensor  # 2 x terms: the value, and whether the term is defined


@contextmanager
def _select_kernels(loader: Loader) -> Iterator[None]:
    with sdpa_kernel(_ATTENTION_BACKENDS), enable_cpu_kernels(not loader.static):
        yield


class TrainingStep:
    def __init__(self, model: Model, optimizer: Optimizer, loader: Loader) -> None:
        self.model, self.optimizer, self.loader, train = model, optimizer, loader, optimizer.train_settings
        self._always_defined = torch.ones((), dtype=torch.bool, device=loader.device)
        max_clips = max(_MAX_JOINED_CLIPS, _MAX_STATIC_JOINED_CELLS // loader.tokens.max_length if loader.static else 0)
        joins_batches = type(model).forward_each is not Model.forward_each
        self._group_size = max(1, max_clips // train.batch_size) if joins_batches else 1

    def get_shape(self, batches: Sequence[Indices]) -> StepShape:
        groups = list(batched(batches, self._group_size, strict=False))
        sizes = tuple(tuple(map(len, group)) for group in groups)
        return StepShape(sizes, self.loader.get_padding([np.concatenate(group) for group in groups]))

    def run(self, indices: Tensor, batches: Sequence[Indices]) -> Iterator[LossRecord]:
        """Sum the gradients of the staged `batches`, whose concatenation on the device is `indices`, and update."""
        yield from self.accumulate_gradients(indices, batches)
        self.optimizer.step()

    def accumulate_gradients(self, indices: Tensor, batches: Sequence[Indices]) -> Iterator[LossRecord]:
        shape, remaining = self.get_shape(batches), iter(batches)
        for sizes, group_indices in zip(shape.groups, indices.split(list(map(sum, shape.groups))), strict=True):
            yield self._run_group(group_indices, list(islice(remaining, len(sizes))), shape.padding)

    def _run_group(self, indices: Tensor, group: Sequence[Indices], padding: Padding) -> LossRecord:
        joined = self._gather_batch(indices, np.concatenate(group), padding)
        with _select_kernels(self.loader):
            if len(group) == 1:
                batches, outputs = [joined], [self.model(joined)]
            else:
                parts = zip(indices.split(list(map(len, group))), group, strict=True)
                batches = [self._gather_batch(*part, padding) for part in parts]
                outputs = self.model.forward_each(batches, joined)
        terms = [
            (name, len(batch), loss)
            for batch, output in zip(batches, outputs, strict=True)
            for name, loss in compute_losses(self.optimizer.train_settings, batch, output).items()
        ]
        torch.stack([loss.weight * loss.value for *_, loss in terms]).sum().backward()  # MISA-GMC, Eq. 23
        values = torch.stack([loss.value.detach() for *_, loss in terms])
        defined = torch.stack(
            [loss.defined if isinstance(loss, MaskedLoss) else self._always_defined for *_, loss in terms]
        )
        return LossRecord(tuple(term[:2] for term in terms), torch.stack([values, defined]))

    def _gather_batch(self, indices: Tensor, host_indices: Indices, static_padding: Padding) -> Batch:
        padding = static_padding if self.loader.static else self.loader.get_padding([host_indices])
        return self.loader.gather(indices, host_indices, padding, is_labelled=True)


def compute_losses(train: Train, batch: Batch, output: Output) -> dict[str, Loss]:
    assert batch.labels is not None
    task = (F.mse_loss if train.loss == "mse" else F.l1_loss)(output.prediction, batch.labels)
    return {"task": Loss(task, 1.0), **output.losses}


class LossTotals:
    """Sums an epoch's loss records on the device."""

    def __init__(self) -> None:
        self._sums: dict[tuple[tuple[str, int], ...], Tensor] = {}

    def add(self, record: LossRecord) -> None:
        if record.terms in self._sums:
            self._sums[record.terms].add_(record.values)
        else:
            self._sums[record.terms] = record.values.clone()

    def compute_means(self) -> dict[str, float]:
        """Each term's mean over the clips of the batches in which it is defined. This reads back from the device."""
        totals: dict[str, float] = defaultdict(float)
        clip_counts: dict[str, float] = defaultdict(float)
        for terms, sums in self._sums.items():
            for (name, batch_size), value, batch_count in zip(terms, *sums.tolist(), strict=True):
                totals[name] += value * batch_size
                clip_counts[name] += batch_count * batch_size
        return {name: total / clip_counts[name] for name, total in totals.items() if clip_counts[name]}


@torch.no_grad()
def evaluate_batch(model: Model, loader: Loader, indices: Tensor, host_indices: Indices) -> Output:
    """The output for the staged clips at `indices`, from a `model` in evaluation mode."""
    with _select_kernels(loader):
        return model(loader.gather(indices, host_indices, loader.get_padding([host_indices]), is_labelled=False))
