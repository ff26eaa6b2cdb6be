"""Runs one job as a generator of reports, so that the driver can prune or stop it after any report."""

import os
import socket
import time
import traceback
import zipfile
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors import SafetensorError

from msa_search.data.errors import InputError, get_first_line
from msa_search.data.filesystem import remove_path, write_atomically
from msa_search.models.base import Model
from msa_search.models.encoders.text_encoder import count_parameters
from msa_search.models.runtime.device import (
    configure_allocator,
    get_device_name,
    get_memory_usage,
    release_memory,
    resolve_precision,
)
from msa_search.models.runtime.gpu_monitor import GpuMonitor, GpuUsage
from msa_search.models.runtime.openmp import limit_spinning_under_load
from msa_search.models.settings import Settings
from msa_search.models.training.data_module import DataModule
from msa_search.models.training.serialization import ModelBundle, save_bundle
from msa_search.models.training.trainer import CHECKPOINT_SECONDS, DivergenceError, Trainer, predict_split
from msa_search.search.executor.messages import (
    Assignment,
    EpochDone,
    EpochProgress,
    FatalError,
    JobFailure,
    JobFinished,
    Notice,
    WorkerReport,
)
from msa_search.search.executor.protocol import get_build_id
from msa_search.search.executor.worker.staging import FileTransfer, stage_cache_paths, stage_model, upload_on_exit
from msa_search.search.storage.records import OUT_OF_MEMORY_PREFIX, Environment, FailureKind, Outcome

_WARMUP_STEPS = 16  # after which the memory in use is near its peak
_REPORT_INTERVAL_SECONDS = 2.0
_OUT_OF_MEMORY_PATTERNS = (
    "out of memory",
    "can't allocate memory",
    "_ALLOC_FAILED",  # cuBLAS
    "_ALLOCATION_FAILED",  # cuDNN 9
)


@contextmanager
def _report_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError, SafetensorError) as error:  # torch wraps a failed write in a RuntimeError
        cause = error.__context__ if isinstance(error.__context__, OSError) else error
        reason = getattr(cause, "strerror", None) or cause
        raise InputError(f"cannot write {path} ({reason}); free some space, or allow the write") from error


def _initialize_device(assignment: Assignment, has_trained_before: bool) -> torch.device:
    if assignment.gpu_id is not None:
        os.environ["CUDA_VISIBLE_DEVICES"] = assignment.gpu_id
    device = torch.device("cuda" if assignment.gpu else "cpu")
    try:
        torch.ones(1, device=device).add_(1).item()
    except (AssertionError, RuntimeError) as error:  # a CPU build of torch asserts
        if _is_out_of_memory(error):
            raise
        if has_trained_before:
            os._exit(1)  # a previous trial's error corrupted the CUDA context, which only a new process resets
        raise InputError(
            f"torch {torch.__version__} cannot use the GPU that it was given ({get_first_line(error)}); install a CUDA "
            "build that matches the driver, or pass --gpus-per-trial 1 for a GPU in exclusive mode, or 0 for the CPU"
        ) from None
    return device


def _is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or any(pattern in str(error) for pattern in _OUT_OF_MEMORY_PATTERNS)


class JobRunner:
    def __init__(self, file_transfer: FileTransfer) -> None:
        configure_allocator()
        self.file_transfer = file_transfer
        self.data_module: DataModule | None = None
        self.model: type[Model] | None = None
        self.gpu_monitor: GpuMonitor | None = None
        self.sent_notices: set[str] = set()

    def run(self, assignment: Assignment) -> Generator[WorkerReport]:
        try:
            torch.set_num_threads(assignment.thread_count)
            with limit_spinning_under_load():
                yield from self._train(
                    assignment, _initialize_device(assignment, has_trained_before=self.data_module is not None)
                )
        except DivergenceError as error:
            yield JobFinished(divergence_reason=str(error))
        except InputError as error:
            yield FatalError(f"{socket.gethostname()}: {error}")
        except Exception as error:
            kind, prefix = FailureKind.EXCEPTION, type(error).__name__
            if _is_out_of_memory(error):
                kind, prefix = FailureKind.OUT_OF_MEMORY, OUT_OF_MEMORY_PREFIX
            yield JobFailure(kind, f"{prefix}: {get_first_line(error)}", traceback.format_exc())

    def _train(self, assignment: Assignment, device: torch.device) -> Iterator[WorkerReport]:
        last_checkpoint_time = last_report_time = time.monotonic()
        self.data_module = self.data_module or DataModule(
            stage_cache_paths(assignment, self.file_transfer), assignment.facts
        )
        release_memory(device, trim_heap=assignment.should_predict)
        has_shared_filesystem = assignment.marker_path.exists()
        model = self.model = self.model or stage_model(assignment.model).load()
        precision = yield from self._select_precision(assignment, device)
        settings = model.Settings.from_values({**assignment.values, "train.precision": precision})
        trainer = Trainer(
            model,
            settings,
            self.data_module,
            device,
            assignment.label_scale,
            assignment.metric,
            assignment.should_predict,
        )
        checkpoint = assignment.previous_checkpoint
        if has_shared_filesystem and checkpoint and not _restore_checkpoint(trainer, checkpoint):
            yield Notice(f"{checkpoint} is corrupt, so its trial restarts with the same settings.")
        for epoch in trainer.history[assignment.recorded_epoch_count :]:
            yield EpochDone(epoch, is_last=False)
        while not trainer.is_finished:
            for batch_count, fraction in enumerate(trainer.run_epoch(), 1):
                if time.monotonic() - last_report_time > _REPORT_INTERVAL_SECONDS:
                    is_warm = batch_count >= _WARMUP_STEPS * settings.train.accumulate
                    gpu_usage = self._measure_gpu(device) if is_warm else None
                    yield EpochProgress(len(trainer.history) + 1, fraction, gpu_usage)
                    last_report_time = time.monotonic()
            epoch = trainer.history[-1]
            if reason := trainer.fallback_reason:
                yield from self._notify_once(f"A trial trains without CUDA graphs, which is slower ({reason}).")
            yield EpochDone(epoch, trainer.is_finished, self._measure_gpu(device))
            # The driver has now recorded the epoch without pruning the trial, so a resume need not check it again.
            is_checkpoint_due = time.monotonic() - last_checkpoint_time + epoch.seconds > CHECKPOINT_SECONDS
            if has_shared_filesystem and not trainer.is_finished and is_checkpoint_due:
                _save_checkpoint(trainer, assignment)
                last_checkpoint_time = time.monotonic()
        if assignment.should_predict:
            yield JobFinished(
                self._compute_outcome(assignment, trainer, model.Settings.from_values(assignment.values), device)
            )
        else:
            yield JobFinished()

    def _select_precision(self, assignment: Assignment, device: torch.device) -> Generator[WorkerReport, None, str]:
        requested_precision = str(assignment.values["train.precision"])
        native_precision = resolve_precision(requested_precision, device)
        precision = (
            assignment.auto_precision
            if requested_precision == "auto" and assignment.auto_precision
            else native_precision
        )
        if precision != native_precision:
            drawback = "has no native bf16 and will be slow" if precision == "bf16" else "would be faster in bf16"
            yield from self._notify_once(
                f"This run began in {precision} and stays in it, although {socket.gethostname()} {drawback}."
            )
        yield Environment(
            job=assignment.job,
            precision=precision,
            device=get_device_name(device),
            threads=assignment.thread_count,
            build=get_build_id(),
            torch=torch.__version__,
        )
        return precision

    def _notify_once(self, text: str) -> Iterator[WorkerReport]:
        if text not in self.sent_notices:
            self.sent_notices.add(text)
            yield Notice(text)

    def _measure_gpu(self, device: torch.device) -> GpuUsage | None:
        if device.type != "cuda":
            return None
        self.gpu_monitor = self.gpu_monitor or GpuMonitor(device)
        return self.gpu_monitor.measure()

    def _compute_outcome(
        self, assignment: Assignment, trainer: Trainer, settings: Settings, device: torch.device
    ) -> Outcome:
        assert self.data_module is not None
        peak_memory, model = get_memory_usage(device), trainer.model
        model.load_state_dict(trainer.best_state)
        splits = [split for split in ("valid", "test") if split in self.data_module.dataset.splits]
        static = trainer.loaders["valid"].static
        loaders = {split: self.data_module.create_loader(settings, split, device, static) for split in splits}
        start_time = time.perf_counter()
        results = {split: predict_split(model, loader) for split, loader in loaders.items()}
        clips_per_second = sum(len(loader.split) for loader in loaders.values()) / (time.perf_counter() - start_time)
        if assignment.weights_directory:
            with (
                _report_write_errors(assignment.weights_directory),
                upload_on_exit(
                    assignment.weights_directory, assignment.marker_path.exists(), self.file_transfer
                ) as directory,
            ):
                save_bundle(directory, assignment.model.name, ModelBundle(model, settings, trainer.setup))
        trainable_count, total_count = count_parameters(model)
        return Outcome(
            predictions={split: predictions.tolist() for split, (predictions, _) in results.items()},
            diagnostics={name: [round(value, 4) for value in row] for name, row in results["valid"][1].items()},
            inputs=list(trainer.setup.features),
            streams=list(settings.inputs(assignment.facts).values()),
            cost={
                "peak_memory": peak_memory,
                "clips_per_second": clips_per_second,
                "trainable": trainable_count,
                "total": total_count,
            },
        )


def _save_checkpoint(trainer: Trainer, assignment: Assignment) -> None:
    with _report_write_errors(assignment.checkpoint):
        with write_atomically(assignment.checkpoint) as temp_path, temp_path.open("wb") as file:
            torch.save(trainer.state_dict(), file)
        if assignment.previous_checkpoint:
            remove_path(assignment.previous_checkpoint)


def _restore_checkpoint(trainer: Trainer, path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:  # torch writes checksums, but does not verify them
            if archive.testzip():
                return False
        state = torch.load(path, "cpu", weights_only=True)
    except Exception:  # a corrupt file can raise almost any exception type
        return False
    trainer.load_state_dict(state)
    return True
