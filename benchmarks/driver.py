"""The driver under load, with trials that only sleep, over the bundled MISA-GMC space.

  python benchmarks/driver.py DIRECTORY --trials 2000 --workers 4 --sleep 0    overhead per trial
  python benchmarks/driver.py DIRECTORY --trials 2200 --workers 32 --sleep 5   worker utilization

A second run in the same directory resumes the first. Figures are from the last 100 trials that ended
while every worker still had work.
"""

import argparse
import contextlib
import io
import math
import os
import random
import time
from collections.abc import Iterator
from pathlib import Path

from msa_search.data.metrics import get_metric_names
from msa_search.models.training.trainer import EpochResult
from msa_search.search.config.options import SearchOptions
from msa_search.search.executor.driver import host_client
from msa_search.search.executor.messages import Assignment, EpochDone, JobFinished, WorkerReport
from msa_search.search.runner import run_session


class SleepingJobRunner:
    """Reports synthetic scores, with their optimum at a learning rate of 3e-4."""

    def __init__(self, file_transfer: object) -> None:
        self.seconds_per_epoch = float(os.environ["SLEEP"])

    def run(self, assignment: Assignment) -> Iterator[WorkerReport]:
        rng, max_epochs = random.Random(assignment.job), int(assignment.values["train.max_epochs"])
        for epoch in range(1, max_epochs + 1):
            start_time = time.monotonic()
            time.sleep(self.seconds_per_epoch * rng.uniform(0.5, 1.5))
            mae = (
                0.6
                + abs(math.log10(float(assignment.values["train.lr"]) / 3e-4)) / 5
                + 0.3 / epoch
                + rng.gauss(0, 0.02)
            )
            valid = dict.fromkeys(get_metric_names(assignment.label_scale), 1 / (1 + mae)) | {"mae": mae}
            yield EpochDone(
                EpochResult(epoch, time.monotonic() - start_time, {"task": mae}, valid), epoch == max_epochs
            )
        yield JobFinished()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--trials", type=int, required=True)
    parser.add_argument("--workers", type=int, required=True)
    parser.add_argument("--sleep", type=float, required=True, help="mean seconds per epoch")
    options = parser.parse_args()
    os.environ["SLEEP"] = str(options.sleep)
    os.environ["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).resolve().parent), os.environ.get("PYTHONPATH", "")])
    host_client.WORKER_CLASS = "driver:SleepingJobRunner"
    search_options = SearchOptions(
        "misa_gmc", out=options.directory, trials=options.trials, workers=options.workers, gpus_per_trial=0, confirm=0
    )
    with contextlib.redirect_stdout(io.StringIO()):
        run = run_session(search_options).run
    end_times = sorted(job.epochs[-1].time for job in run.trials)
    window_start, window_end = end_times[-101 - options.workers], end_times[-1 - options.workers]
    epochs = [epoch for job in run.trials for epoch in job.epochs]
    busy_seconds = sum(
        max(0, min(window_end, epoch.time) - max(window_start, epoch.time - epoch.seconds)) for epoch in epochs
    )
    window_seconds = window_end - window_start
    print(
        f"At {len(run.trials):,} trials, one ended every {window_seconds / 100:.3f} s, and the "
        f"{options.workers} workers were {busy_seconds / options.workers / window_seconds:.1%} busy."
    )


if __name__ == "__main__":
    main()
