"""The training loop that all models use."""

import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from itertools import batched, chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from msa_search.data.batching.loader import Loader
from msa_search.data.errors import get_first_line
from msa_search.data.metrics import compute_metrics, find_best_index
from msa_search.models.base import Model
from msa_search.models.runtime.device import release_memory
from msa_search.models.settings import Settings
from msa_search.models.training.averaging import WeightAverage, list_averaged_tensors
from msa_search.models.training.cuda_graphs import GraphCache
from msa_search.models.training.data_module import DataModule
from msa_search.models.training.executors import EagerExecutor, GraphExecutor, Window
from msa_search.models.training.optimizer import Optimizer, get_lr_factor
from msa_search.models.training.step import LossTotals, TrainingStep, evaluate_batch

# A crash must lose at most 120 s of training. The 20 s margin covers a slower epoch and the checkpoint write.
CHECKPOINT_SECONDS = 100.0
_MAX_LOOKAHEAD_EPOCHS = 30


class DivergenceError(Exception):
    pass


@dataclass(frozen=True)
class EpochResult:
    epoch: int  # 1-based
    seconds: float
    losses: dict[str, float]  # each term's mean over the training clips, unweighted
    valid: dict[str, float]


def predict_split(model: Model, loader: Loader) -> tuple[NDArray[np.float64], dict[str, list[float]]]:
    """Each clip's prediction, in the split's order, and the mean of each diagnostic over the clips."""
    model.eval()
    predictions = torch.empty(len(loader.split), device=loader.device)
    totals: dict[str, Tensor] = {}
    batches = loader.get_eval_indices()
    for batch, indices in zip(batches, loader.upload_indices(batches), strict=True):
        loader.stage_clips(batch)
        output = evaluate_batch(model, loader, indices, batch)
        predictions[indices] = output.prediction.float()
        for name, values in output.diagnostics.items():
            totals[name] = totals.get(name, 0) + values.sum(0)
    means = {name: (total / len(predictions)).tolist() for name, total in totals.items()}
    return loader.preprocessing.to_label_units(predictions.cpu().double().numpy()), means


class Trainer:
    """The RNGs are reseeded from `train.seed` at each epoch, so a resumed run reproduces an uninterrupted one.

    `static` selects the static-shape step, which is the default on a GPU for a model that `supports_cuda_graphs`.
    On a GPU that step is replayed from CUDA graphs, unless it falls back to eager mode and sets `fallback_reason`.
    """

    def __init__(
        self,
        model_class: type[Model],
        settings: Settings,
        data_module: DataModule,
        device: torch.device,
        preset: str | None = None,
        metric: str = "mae",
        keep_best: bool = False,
        static: bool | None = None,
    ) -> None:
        self.train_settings, self.preset, self.metric, self.keep_best = settings.train, preset, metric, keep_best
        self.settings, self.data_module, self.device = settings, data_module, device
        self.setup = data_module.create_setup(settings, device)
        torch.manual_seed(self._derive_random_state(epoch=0)[0])
        self.model = model_class(settings, self.setup).to(device)
        self.optimizer = Optimizer(self.model, self.train_settings)
        self.average = WeightAverage(
            list_averaged_tensors(self.model) if self.train_settings.ema else [], self.train_settings.ema_horizon
        )
        supports_replay = model_class.supports_cuda_graphs and self.setup.encoder.architecture.is_padding_free
        self._create_executor(device.type == "cuda" and supports_replay if static is None else static)
        self.fallback_reason = ""
        self.history: list[EpochResult] = []
        self.best_state: dict[str, Tensor] = {}

    @property
    def is_finished(self) -> bool:
        losses = [result.valid["mse" if self.train_settings.loss == "mse" else "mae"] for result in self.history]
        epochs_since_best = len(losses) - 1 - losses.index(min(losses)) if losses else 0
        return len(losses) >= self.train_settings.max_epochs or 0 < self.train_settings.patience <= epochs_since_best

    def run_epoch(self) -> Iterator[float]:
        """Train and validate once, yielding the fraction done after each forward pass. Appends to `history`."""
        start_time, epoch = time.perf_counter(), len(self.history) + 1
        torch.manual_seed(self._derive_random_state(epoch)[0])
        windows = self._get_windows(epoch)
        self.model.train()
        self.model.start_epoch(epoch)
        self._prepare_executor(windows, epoch)
        steps = range((epoch - 1) * len(windows), epoch * len(windows))
        loss_totals, clip_count = LossTotals(), 0
        lr_factors = [get_lr_factor(self.train_settings, step, len(windows)) for step in steps]
        update_average = partial(self.average.update, epoch, steps_per_epoch=len(windows))
        for record in self.executor.train(windows, lr_factors, update_average):
            loss_totals.add(record)
            clip_count += sum(batch_size for name, batch_size in record.terms if name == "task")
            yield clip_count / len(self.loaders["train"].split)
        losses = loss_totals.compute_means()
        if non_finite_names := [name for name, value in losses.items() if not math.isfinite(value)]:
            raise DivergenceError(f"the {non_finite_names[0]} loss was {losses[non_finite_names[0]]} in epoch {epoch}")
        with self.average.apply():
            valid = self.compute_validation_scores(epoch)
            scores = [*(result.valid[self.metric] for result in self.history), valid[self.metric]]
            if self.keep_best and find_best_index(self.metric, scores) == epoch - 1:
                self.best_state = {name: value.clone() for name, value in self.model.state_dict().items()}
        self.history.append(EpochResult(epoch, time.perf_counter() - start_time, losses, valid))

    def compute_validation_scores(self, epoch: int) -> dict[str, float]:
        """Uses the model's current weights. `epoch` is for the error message."""
        loader = self.loaders["valid"]
        batches = loader.get_eval_indices()
        predictions = self.executor.predict(batches).cpu().double().numpy()[np.concatenate(batches).argsort()]
        if not np.isfinite(predictions).all():
            raise DivergenceError(f"the validation predictions were not finite in epoch {epoch}")
        return compute_metrics(self.preset, loader.split.labels, loader.preprocessing.to_label_units(predictions))

    def state_dict(self) -> dict[str, Any]:
        return {
            "model": self.model.state_dict(),
            "optimiser": self.optimizer.adam.state_dict(),
            "history": [asdict(epoch) for epoch in self.history],
            "best": self.best_state,
            "average": self.average.averages,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimiser"])
        self._create_executor(self.loaders["train"].static)  # captured graphs hold the addresses of the old state
        self.history = [EpochResult(**epoch) for epoch in state["history"]]
        self.best_state = state["best"]
        self.average.load_averages(state.get("average", []))  # absent in format 1

    def _create_executor(self, static: bool) -> None:
        self.loaders = {
            split: self.data_module.create_loader(self.settings, split, self.device, static)
            for split in ("train", "valid")
        }
        step = TrainingStep(self.model, self.optimizer, self.loaders["train"])
        self.executor = EagerExecutor(step, self.loaders["valid"])
        if static and self.device.type == "cuda":
            self.executor = GraphExecutor(step, self.loaders["valid"], GraphCache(self.device))

    def _prepare_executor(self, windows: Sequence[Window], epoch: int) -> None:
        later_epochs = range(epoch + 1, min(self.train_settings.max_epochs, epoch + _MAX_LOOKAHEAD_EPOCHS) + 1)
        try:
            self.executor.prepare(windows, chain.from_iterable(map(self._get_windows, later_epochs)))
            return
        except Exception as error:  # an error of the model itself is raised again by the eager step
            self.fallback_reason = f"{type(error).__name__}: {get_first_line(error)}"
        self._create_executor(static=False)
        release_memory(self.device, trim_heap=False)

    def _get_windows(self, epoch: int) -> list[Window]:
        batches = self.loaders["train"].shuffle_indices(
            self.train_settings.batch_size, self._derive_random_state(epoch)[1]
        )
        return list(batched(batches, self.train_settings.accumulate, strict=False))

    def _derive_random_state(self, epoch: int) -> tuple[int, np.random.Generator]:
        """torch's seed for the epoch, and the generator of its clip order."""
        generator = np.random.default_rng([self.train_settings.seed, epoch])
        return int(generator.integers(2**63)), generator
