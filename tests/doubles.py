"""Runs the CLI on real Ray with a test double for `JobRunner`: python doubles.py RUNNER_CLASS GPU_COUNT ARGUMENT..."""

import json
import os
import signal
import sys
import time
from dataclasses import replace
from pathlib import Path

from msa_search.data.metrics import get_metric_names
from msa_search.models.runtime.gpu_monitor import GpuUsage
from msa_search.models.training.trainer import EpochResult
from msa_search.search.executor.messages import EpochDone, EpochProgress, JobFailure, JobFinished
from msa_search.search.executor.worker import job_runner
from msa_search.search.storage.records import FailureKind


class DefaultRunner(job_runner.JobRunner):
    pass


class CheckpointingRunner(job_runner.JobRunner):
    """Writes a checkpoint at every epoch."""

    def __init__(self, files):
        super().__init__(files)
        job_runner.CHECKPOINT_SECONDS = 0


class StubRunner:
    """Reports one epoch on a simulated 10 GB GPU, without training.

    Logs each attempt and its GPU id to attempts.jsonl, in the parent of the run directory.
    """

    def __init__(self, files):
        if os.environ.get("FAIL_ON_INIT"):
            raise ImportError("no module named oops")

    def run(self, job):
        attempt, start_time = int(job.checkpoint.suffixes[0][1:]), time.time()
        injected_failure = json.loads(os.environ.get("INJECTED_FAILURES", "{}")).get(f"{job.job} {attempt}")
        if injected_failure == "hang":
            os.kill(os.getpid(), signal.SIGSTOP)
        if injected_failure == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        yield EpochProgress(1, 0.5, GpuUsage(3 * 10**9, 10 * 10**9, 0.5, 1.0) if job.gpu else None)
        time.sleep(float(os.environ.get("SECONDS_PER_TRIAL", 0)))
        entry = {"job": job.job, "gpu": job.gpu_id, "attempt": attempt, "start_time": start_time}
        with (job.marker_path.parents[2] / "attempts.jsonl").open("a") as log:
            log.write(json.dumps(entry | {"end_time": time.time(), "pid": os.getpid()}) + "\n")
        if injected_failure == "out_of_memory":
            yield JobFailure(FailureKind.OUT_OF_MEMORY, "out of memory: CUDA", "")
        valid_metrics = dict.fromkeys(get_metric_names(job.label_scale), 0.5)
        yield EpochDone(EpochResult(1, 0.1, {}, valid_metrics), True)
        yield JobFinished()


def build_command(runner_class, *arguments, gpu_count=0):
    return [sys.executable, __file__, runner_class, str(gpu_count), *map(str, arguments)]


if __name__ == "__main__":
    from msa_search.search import cli
    from msa_search.search.executor.driver import dispatcher, host_client, resources
    from msa_search.search.executor.driver.placement import Placement

    runner_class, gpu_count = sys.argv.pop(1), int(sys.argv.pop(1))
    os.environ["PYTHONPATH"] = os.pathsep.join([str(Path(__file__).parent), os.environ.get("PYTHONPATH", "")])
    host_client.WORKER_CLASS = f"doubles:{runner_class}"
    dispatcher.HANG_TIMEOUT = float(os.environ.get("HANG_TIMEOUT", dispatcher.HANG_TIMEOUT))
    if os.environ.get("UNSATISFIABLE_FIRST_REQUEST"):
        unsatisfiable, get_resources = [{"nonexistent resource": 1}], Placement.get_resources
        Placement.get_resources = lambda *args, **kwargs: (
            unsatisfiable.pop() if unsatisfiable else get_resources(*args, **kwargs)
        )
        dispatcher.PENDING_TIMEOUT = 1
    machine, gpu_ids = resources.detect_machine(use_gpus=False), [f"MIG-{index}" for index in range(gpu_count)]
    resources.detect_machine = lambda use_gpus: replace(
        machine, gpu_ids=gpu_ids, cores=4 if gpu_count else machine.cores, memory=2**36
    )
    cli.main()
