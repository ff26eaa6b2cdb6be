"""The two ways to execute the steps of `step.py`: eagerly, or by replaying CUDA graphs."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np
import torch
from torch import Tensor

from msa_search.data.batching.batch import Indices
from msa_search.data.batching.loader import Loader
from msa_search.models.training.cuda_graphs import GraphCache
from msa_search.models.training.step import LossRecord, StepShape, TrainingStep, evaluate_batch

Window = Sequence[Indices]  # the batches of one optimizer step

# Atomic additions make gradients vary in their last digits, and Adam and bf16 rounding amplify that.
_RELATIVE_TOLERANCE, _ABSOLUTE_TOLERANCE = 2e-2, 1e-2
_warm_shapes: set[Hashable] = set()  # the shapes that this process has run eagerly, which loads their kernels


class ReplayMismatchError(Exception):
    pass


class EagerExecutor:
    def __init__(self, step: TrainingStep, valid_loader: Loader) -> None:
        self.step, self.valid_loader = step, valid_loader

    def prepare(self, windows: Sequence[Window], later_windows: Iterable[Window]) -> None:
        """Called before each epoch, with its `windows` and those of later epochs. Changes no training state."""

    def train(
        self,
        windows: Sequence[Window],
        lr_factors: Sequence[float],
        after_step: Callable[[int], None] = lambda _: None,
    ) -> Iterator[LossRecord]:
        """`after_step` is called with the step's index in `windows`, once the weights are updated."""
        self.step.model.train()
        host_indices = [np.concatenate(window) for window in windows]
        steps = zip(windows, host_indices, self.step.loader.upload_indices(host_indices), lr_factors, strict=True)
        for step_index, (window, clips, indices, lr_factor) in enumerate(steps):
            self.step.loader.stage_clips(clips)
            self.step.optimizer.set_lr_factor(lr_factor)
            yield from self._run_step(indices, window)
            after_step(step_index)

    def predict(self, batches: Sequence[Indices]) -> Tensor:
        """The predictions for `batches` of the validation split, concatenated."""
        self.step.model.eval()
        predictions = []
        for batch, indices in zip(batches, self.valid_loader.upload_indices(batches), strict=True):
            self.valid_loader.stage_clips(batch)
            predictions.append(self._predict_batch(indices, batch))
        return torch.cat(predictions)

    def _run_step(self, indices: Tensor, window: Window) -> Iterator[LossRecord]:
        return self.step.run(indices, window)

    def _predict_batch(self, indices: Tensor, batch: Indices) -> Tensor:
        return evaluate_batch(self.step.model, self.valid_loader, indices, batch).prediction.float()


class GraphExecutor(EagerExecutor):
    """Replays one graph per shape. It needs static loaders, and a model that `supports_cuda_graphs`."""

    def __init__(self, step: TrainingStep, valid_loader: Loader, graphs: GraphCache) -> None:
        super().__init__(step, valid_loader)
        self.graphs, self._eager_executor = graphs, EagerExecutor(step, valid_loader)

    def prepare(self, windows: Sequence[Window], later_windows: Iterable[Window]) -> None:
        """Capture the new shapes. The first call also compares a few replayed steps with eager ones."""
        windows_by_shape = {self.step.get_shape(window): window for window in windows}
        if len(self.graphs):
            self._capture_graphs(windows_by_shape)
            return
        all_shapes = {self.step.get_shape(window): window for window in later_windows} | windows_by_shape
        sample_windows = [*windows[:2], *windows[2:][-1:]]  # the last step has the smallest batches
        with self.graphs.use_capture_streams():
            expected = self._summarize_steps(self._eager_executor, sample_windows)
            self._warm_up(all_shapes)
        self.graphs.release_eager_memory()
        # With the trial's largest step in the pool from the start, later graphs reuse its blocks.
        largest_shape = max(all_shapes, key=_get_size_key)
        self._capture_graphs(windows_by_shape | {largest_shape: all_shapes[largest_shape]})
        for name, actual in self._summarize_steps(self, sample_windows).items():
            absolute_tolerance = _ABSOLUTE_TOLERANCE * expected[name].abs().nanmedian().nan_to_num()
            tolerance = _RELATIVE_TOLERANCE * expected[name].abs() + absolute_tolerance
            is_close = (actual - expected[name]).abs() <= tolerance
            if not (is_close | ~(actual.isfinite() | expected[name].isfinite())).all():
                raise ReplayMismatchError(f"replayed and eager steps gave different {name}")

    def _warm_up(self, windows_by_shape: dict[StepShape, Window]) -> None:
        batches = {self._get_eval_key(batch): batch for batch in self.valid_loader.get_eval_indices()}
        if windows := [window for shape, window in windows_by_shape.items() if shape not in _warm_shapes]:
            with self._restore_state():
                list(self._eager_executor.train(windows, [0.0] * len(windows)))
        if not _warm_shapes.issuperset(batches):
            self._eager_executor.predict(list(batches.values()))
        _warm_shapes.update(windows_by_shape, batches)

    def _capture_graphs(self, windows_by_shape: dict[StepShape, Window]) -> None:
        step, loader = self.step, self.valid_loader
        step.model.train()
        for shape in sorted(windows_by_shape, key=_get_size_key, reverse=True):
            if shape not in self.graphs:
                (indices,) = step.loader.upload_indices([np.concatenate(windows_by_shape[shape])])
                with step.optimizer.allow_capture():
                    self.graphs.capture(shape, partial(self._collect_step, window=windows_by_shape[shape]), indices)
        step.model.eval()
        for batch in reversed(loader.get_eval_indices()):
            if (key := self._get_eval_key(batch)) not in self.graphs:
                self.graphs.capture(
                    key, partial(super()._predict_batch, batch=batch), loader.upload_indices([batch])[0]
                )

    def _collect_step(self, indices: Tensor, window: Window) -> list[LossRecord]:
        return list(self.step.run(indices, window))

    def _run_step(self, indices: Tensor, window: Window) -> Iterator[LossRecord]:
        return iter(self.graphs.replay(self.step.get_shape(window), indices))

    def _predict_batch(self, indices: Tensor, batch: Indices) -> Tensor:
        return self.graphs.replay(self._get_eval_key(batch), indices).clone()

    def _get_eval_key(self, batch: Indices) -> tuple[object, ...]:
        return "valid", len(batch), self.valid_loader.get_padding([batch])

    def _summarize_steps(self, executor: EagerExecutor, windows: Sequence[Window]) -> dict[str, Tensor]:
        """Summarize what `executor` computes for one validation batch and for `windows`, and restore the state."""
        with self._restore_state() as (state, initial_state):
            predictions = executor.predict(self.valid_loader.get_eval_indices()[:1])
            # The factors differ, so that a graph which keeps one learning rate is detected.
            records = executor.train(windows, [0.5**index for index in range(len(windows))])
            losses = torch.cat([record.values[0].clone() for record in records])
            moments = [moments["exp_avg"] for moments in self.step.optimizer.adam.state.values()]
            return {
                "predictions": predictions,
                "losses": losses,
                "gradients": torch.stack(list(map(torch.linalg.vector_norm, moments))),
                "weights": torch.stack([_get_distance(*pair) for pair in zip(state, initial_state, strict=True)]),
            }

    @contextmanager
    def _restore_state(self) -> Iterator[tuple[list[Tensor], list[Tensor]]]:
        """Yield the model's state and a copy of it. On exit, restore the model, Adam and RNG states in place."""
        adam, device = self.step.optimizer.adam, self.valid_loader.device
        state = list(self.step.model.state_dict().values())
        initial_state = [tensor.clone() for tensor in state]
        initial_moments = {
            tensor: tensor.clone() for moments in adam.state.values() if moments["step"] for tensor in moments.values()
        }
        try:
            with torch.random.fork_rng([device] if device.type == "cuda" else []):
                yield state, initial_state
        finally:
            adam.zero_grad()
            for tensor, initial in zip(state, initial_state, strict=True):
                tensor.copy_(initial)
            for tensor in (tensor for moments in adam.state.values() for tensor in moments.values()):
                # Adam creates its state in the first step, and a zeroed state is equivalent to no state.
                if tensor in initial_moments:
                    tensor.copy_(initial_moments[tensor])
                else:
                    tensor.zero_()


def _get_size_key(shape: StepShape) -> tuple[object, ...]:
    return shape.padding, shape.groups


def _get_distance(first: Tensor, second: Tensor) -> Tensor:
    return torch.dist(first.float(), second.float())
