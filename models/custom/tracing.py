"""Checks, on any device, that a model's static steps could be replayed from a CUDA graph.

A graph replays the operators, constants and addresses that it captured. So two steps of the same shape must match in
all three, for any clips and any epoch, and neither may read a value back to the host.
"""

import traceback
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import batched, cycle, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from msa_search.models.training.executors import Window
from msa_search.models.training.step import evaluate_batch
from msa_search.models.training.trainer import Trainer

_BATCH_SIZE = 3
_MAX_TRACED_EPOCHS = 30
_LIBRARY_PATHS = (str(Path(torch.__file__).parent), __file__)
_HOST_METHODS = {Tensor.tolist, Tensor.numpy, Tensor.cpu, Tensor.__array__}  # on a CPU these dispatch no operator
_DATA_DEPENDENT_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class NotReplayableError(Exception):
    pass


class Operation(NamedTuple):
    name: str
    # For a tensor: its shape and dtype, and its address if the step did not create it.
    arguments: tuple[object, ...]


def _get_caller() -> str:
    """The innermost frame outside torch. The backward pass is attributed to the call that started it."""
    for frame, line_number in traceback.walk_stack(None):
        filename = frame.f_code.co_filename
        if not filename.startswith(_LIBRARY_PATHS):
            return f"{filename}:{line_number}"
    return "an unknown location"


class _HostAccessGuard(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _HOST_METHODS:
            raise NotReplayableError(f"{func.__name__}() reads a tensor back to the host, at {_get_caller()}")
        return func(*args, **(kwargs or {}))


class _Trace(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.operations: list[Operation] = []
        self.callers: list[str] = []
        self._created_addresses: set[int] = set()
        self._external_tensors: list[Tensor] = []  # referenced, so that later tensors cannot reuse their addresses

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace == "profiler":
            return func(*args, **(kwargs or {}))
        inputs = tree_leaves((args, kwargs))
        tensors = [value for value in inputs if isinstance(value, Tensor)]
        if func is torch.ops.aten.index.Tensor:
            is_data_dependent = any(index is not None and index.dtype == torch.bool for index in args[1])
        else:
            is_data_dependent = bool(_DATA_DEPENDENT_TAGS.intersection(func.tags))
        if is_data_dependent:
            raise NotReplayableError(f"{func} synchronizes with the host to read a tensor's values, at {_get_caller()}")
        if func is torch.ops.aten.lift_fresh.default:
            if args[0].ndim:
                raise NotReplayableError(f"a tensor is created from host data, at {_get_caller()}")
            inputs, tensors = [args[0].item()], []
        self.operations.append(Operation(str(func), tuple(map(self._describe_argument, inputs))))
        self.callers.append(_get_caller())
        result = func(*args, **(kwargs or {}))
        outputs = [value for value in tree_leaves(result) if isinstance(value, Tensor)]
        self._created_addresses |= {*map(_get_storage_address, outputs)} - {*map(_get_storage_address, tensors)}
        return result

    def _describe_argument(self, value: object) -> object:
        if not isinstance(value, Tensor):
            return repr(value)
        if _get_storage_address(value) in self._created_addresses:
            return value.shape, value.dtype
        self._external_tensors.append(value)
        return value.shape, value.dtype, value.data_ptr()


def _get_storage_address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _record_trace(function: Callable[[], object]) -> _Trace:
    with _HostAccessGuard(), _Trace() as trace:
        function()
    return trace


def _compare_traces(first: _Trace, other: _Trace, epoch: int) -> None:
    for expected, actual, caller in zip_longest(first.operations, other.operations, other.callers):
        if expected == actual:
            continue
        if expected is None or actual is None or expected.name != actual.name:
            difference = (
                f"runs {actual.name if actual else 'nothing'} instead of {expected.name if expected else 'nothing'}"
            )
        else:
            expected_argument, actual_argument = next(
                pair for pair in zip_longest(expected.arguments, actual.arguments) if pair[0] != pair[1]
            )
            argument = (
                f"{actual_argument} instead of {expected_argument}"
                if isinstance(actual_argument, str)
                else "a different tensor"
            )
            difference = f"calls {actual.name} with {argument}"
        raise NotReplayableError(f"a later step, in epoch {epoch}, {difference}, at {caller or 'its end'}")


def _find_same_shape_windows(trainer: Trainer) -> Sequence[Window]:
    batches = trainer.loaders["train"].shuffle_indices(_BATCH_SIZE, np.random.default_rng(0))
    by_shape: dict[object, list[Window]] = defaultdict(list)
    for window in batched(batches, min(2, trainer.train_settings.accumulate), strict=False):
        eval_padding = trainer.loaders["train"].get_padding([np.concatenate(window)])
        by_shape[trainer.executor.step.get_shape(window), eval_padding].append(window)
    return max(by_shape.values(), key=len)


def check_replayable(trainer: Trainer) -> None:
    """Raise NotReplayableError unless the steps of a static `trainer` match. This trains its model for a few steps."""
    model, step, loader = trainer.model, trainer.executor.step, trainer.loaders["train"]
    windows, max_epochs = cycle(_find_same_shape_windows(trainer)), trainer.train_settings.max_epochs
    (indices,) = loader.upload_indices([np.concatenate(next(windows))])

    def record_steps(epoch: int) -> list[_Trace]:
        window = next(windows)
        clips = np.concatenate(window)
        loader.stage_clips(clips)
        indices.copy_(loader.upload_indices([clips])[0])
        model.train().start_epoch(epoch)
        trainer.optimizer.set_lr_factor(1 / epoch)
        traces = [_record_trace(lambda: list(step.run(indices, window)))]
        model.eval()
        return [*traces, _record_trace(lambda: evaluate_batch(model, loader, indices, clips))]

    record_steps(1)  # creates the optimizer's state
    first_traces = record_steps(1)
    for epoch in np.unique(np.linspace(1, max_epochs, _MAX_TRACED_EPOCHS).round().astype(int)).tolist():
        for first, other in zip(first_traces, record_steps(epoch), strict=True):
            _compare_traces(first, other, epoch)
