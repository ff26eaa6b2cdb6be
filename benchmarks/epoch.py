"""Times one epoch of each variant, in a new process with all cores, on the same data. It needs no Ray or Optuna.

Transcripts and labels are real; audio and vision are generated. A variant is `mmsa`, or MODEL:PRECISION, with
`:plain` for the plain version, `:ema` for weight averaging, `:x4` for four concurrent trials, or a final `@ENCODER`.
"""

import argparse
import multiprocessing
import os
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from pathlib import Path
from statistics import fmean
from threading import Barrier

import mmsa_reference
import torch
from plain import PLAIN_MODELS
from workload import Workload, load_data_module, write_pickle

from msa_search.data.filesystem import write_atomically
from msa_search.models.registry import MODELS
from msa_search.models.runtime.device import configure_allocator
from msa_search.models.training.trainer import CHECKPOINT_SECONDS, Trainer

DEFAULT_VARIANTS = [
    *("mmsa", "misa:fp32", "misa:bf16"),
    *("misa_gmc:bf16:plain", "misa_gmc:bf16", "vg_tpt:bf16:plain", "vg_tpt:bf16"),
]


def time_trainer_epoch(variant: str, workload: Workload, start_barrier: Barrier) -> float:
    options, _, encoder = variant.partition("@")
    (name, precision, *flags), encoder = options.split(":"), encoder or workload.encoder
    if "plain" not in flags:
        configure_allocator()
    model = (PLAIN_MODELS if "plain" in flags else MODELS)[name]
    values = {
        **model.get_preset_values(workload.corpus),
        "text.encoder": encoder,
        "train.precision": precision,
        "train.ema": "ema" in flags,
    }
    trainer = Trainer(
        model,
        model.Settings.from_values(values),
        load_data_module(workload.data_path, encoder),
        workload.device,
        workload.corpus,
    )
    list(islice(trainer.run_epoch(), 2))  # warm-up
    start_barrier.wait()
    for _ in range(workload.epoch_count):
        list(trainer.run_epoch())
    if trainer.fallback_reason:
        print(f"{variant} trained eagerly: {trainer.fallback_reason}")
    seconds, start_time = fmean(epoch.seconds for epoch in trainer.history), time.perf_counter()
    with (
        tempfile.TemporaryDirectory(dir=workload.data_path.parent) as directory,
        write_atomically(Path(directory, "checkpoint")) as temp_path,
    ):
        torch.save(trainer.state_dict(), temp_path)
    return seconds + (time.perf_counter() - start_time) * min(1, seconds / CHECKPOINT_SECONDS)


def measure_epoch(variant: str, workload: Workload, thread_count: int, start_barrier: Barrier) -> tuple[float, int]:
    """Seconds per epoch, and peak memory in bytes."""
    torch.set_num_threads(thread_count)
    seconds = (
        mmsa_reference.time_epoch(workload)
        if variant == "mmsa"
        else time_trainer_epoch(variant, workload, start_barrier)
    )
    if workload.device.type == "cuda":
        return seconds, torch.cuda.max_memory_reserved(workload.device)
    return seconds, 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def compare_epochs(
    table_path: Path, variants: list[str], encoder: str, device: torch.device, fraction: float, epoch_count: int
) -> None:
    spawn_context, reference_seconds = multiprocessing.get_context("spawn"), 0.0
    os.environ.update(TQDM_DISABLE="1", TRANSFORMERS_VERBOSITY="error", PYTHONWARNINGS="ignore")  # for MMSA
    with tempfile.TemporaryDirectory() as temp_path, spawn_context.Manager() as manager:
        data_path = Path(temp_path, "data.pkl")
        with ProcessPoolExecutor(1, spawn_context) as pool:  # a child inherits its parent's peak memory
            corpus = pool.submit(write_pickle, table_path, data_path, encoder, fraction).result()
        workload = Workload(data_path, corpus, encoder, device, epoch_count)
        for variant in variants:
            trial_count = int(variant.partition("@")[0].partition(":x")[2] or 1)
            thread_count = max(1, torch.get_num_threads() // trial_count)
            with ProcessPoolExecutor(trial_count, spawn_context) as pool:
                start_barrier = manager.Barrier(trial_count)
                futures = [
                    pool.submit(measure_epoch, variant, workload, thread_count, start_barrier)
                    for _ in range(trial_count)
                ]
                results = [future.result() for future in futures]
            seconds = 1 / sum(1 / trial_seconds for trial_seconds, _ in results)
            peak_bytes = max(trial_bytes for _, trial_bytes in results)
            reference_seconds = reference_seconds or seconds
            speedup = reference_seconds / seconds
            print(f"{variant:<22}{seconds:8.2f} s per epoch{speedup:7.2f} x{peak_bytes / 1e9:7.2f} GB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path, help="the label.csv of CMU-MOSI, CMU-MOSEI or CH-SIMS")
    parser.add_argument("variants", nargs="*", default=DEFAULT_VARIANTS, help="speedups are relative to the first")
    parser.add_argument("--encoder", default="google-bert/bert-base-uncased")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--fraction", type=float, default=1, help="of each split")
    parser.add_argument("--epochs", type=int, default=1, help="number of epochs to average")
    options = parser.parse_intermixed_args()
    compare_epochs(options.table, options.variants, options.encoder, options.device, options.fraction, options.epochs)


if __name__ == "__main__":
    main()
