"""Ray Tune as the executor: its searcher, scheduler and callback all delegate to the driver."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ray
from ray import tune
from ray.tune.experiment import Trial
from ray.tune.schedulers import FIFOScheduler
from ray.tune.search import Searcher

from msa_search.search.executor.host.cluster import Cluster
from msa_search.search.executor.host.trainable import TuneWorker
from msa_search.search.executor.protocol import (
    HostConfig,
    HostMessage,
    JobCancelled,
    JobRequest,
    JobUpdate,
    NextJob,
    Poll,
    WorkerLost,
    get_build_id,
)

_POLL_INTERVAL_SECONDS = 1.0
DriverCall = Callable[[HostMessage], Any]


class _DriverProxy:
    """Tune deep-copies and pickles its arguments. A copy of this object is itself, and pickles omit its state."""

    def __init__(self, call_driver: DriverCall, cluster: Cluster | None) -> None:
        self.call_driver, self.cluster = call_driver, cluster
        self.jobs_to_cancel: set[str] = set()

    def __deepcopy__(self, memo: object) -> _DriverProxy:
        return self

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return object, ()

    def poll_driver(self) -> None:
        self.jobs_to_cancel = set(self.call_driver(Poll(self.cluster.poll_nodes() if self.cluster else None)))


def _get_job_name(trial: Trial) -> str:
    return str(trial.config["request"].job)


class _Searcher(Searcher):
    def __init__(self, driver: _DriverProxy, worker_class: str) -> None:
        super().__init__()
        self.driver, self.worker_class = driver, worker_class

    def suggest(self, trial_id: str) -> dict[str, Any] | None:
        request: JobRequest | None = self.driver.call_driver(NextJob())
        return {"request": request, "worker_class": self.worker_class, "build": get_build_id()} if request else None

    def on_trial_complete(self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False) -> None:
        pass  # the scheduler or the callback has already notified the driver

    def save(self, checkpoint_path: str) -> None:
        pass  # all state is in the ledger


class _Scheduler(FIFOScheduler):
    def __init__(self, driver: _DriverProxy, should_retain_workers: bool) -> None:
        super().__init__()
        self.driver, self.should_retain_workers = driver, should_retain_workers
        self.retained_requests: set[tune.PlacementGroupFactory] = set()

    def on_trial_result(self, tune_controller: Any, trial: Trial, result: dict[str, Any]) -> str:
        should_continue = self.driver.call_driver(JobUpdate(_get_job_name(trial), result["node"], result["report"]))
        return self.CONTINUE if should_continue else self.STOP

    def choose_trial_to_run(self, tune_controller: Any) -> Trial | None:
        """Also cancels `jobs_to_cancel`, since only a scheduler has access to `tune_controller`."""
        live_trials = tune_controller.get_live_trials()
        for trial in [trial for trial in live_trials if _get_job_name(trial) in self.driver.jobs_to_cancel]:
            if trial.status == Trial.RUNNING and trial.temporary_state.ray_actor:
                ray.kill(trial.temporary_state.ray_actor)
            elif trial.status == Trial.PENDING:
                tune_controller.stop_trial(trial)
                self.driver.call_driver(JobCancelled(_get_job_name(trial)))
        self.driver.jobs_to_cancel.clear()
        # The inherited method iterates over all trials, including finished ones, at every step.
        pending_trials = [trial for trial in tune_controller.get_live_trials() if trial.status == Trial.PENDING]
        if pending_trials and self.should_retain_workers:
            self._retain_workers(tune_controller, {trial.placement_group_factory for trial in pending_trials})
        return next(iter(pending_trials), None)

    def _retain_workers(self, tune_controller: Any, requests: set[tune.PlacementGroupFactory]) -> None:
        """Tune terminates an idle worker unless a pending trial needs it, and a new one takes seconds to start.

        So each slot's worker is retained, until one of the pending `requests` needs that slot together with others.
        """
        retained_requests = {
            candidate
            for candidate in self.retained_requests | requests
            if all(
                candidate == other or candidate.required_resources.keys().isdisjoint(other.required_resources)
                for other in requests
            )
        }
        for request in retained_requests ^ self.retained_requests:
            tune_controller._actor_cache.increase_max(request, 1 if request in retained_requests else -1)
        self.retained_requests = retained_requests


class _DriverCallback(tune.Callback):
    def __init__(self, driver: _DriverProxy) -> None:
        self.driver, self.last_poll_time = driver, 0.0

    def on_step_begin(self, iteration: int, trials: list[Trial], **info: Any) -> None:
        if time.monotonic() - self.last_poll_time > _POLL_INTERVAL_SECONDS:
            self.last_poll_time = time.monotonic()
            self.driver.poll_driver()

    def on_trial_start(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        self.driver.call_driver(JobUpdate(_get_job_name(trial), "", None))

    def on_trial_error(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        self.driver.poll_driver()  # updates the node list, so the driver can detect a lost node
        error_path, cause = Path(trial.error_file or ""), ""
        if error_path.is_file():  # all trials share this file, and Tune appends to it
            cause = error_path.read_text(errors="replace")
            error_path.unlink()
        self.driver.call_driver(WorkerLost(_get_job_name(trial), cause))


def run_tune(host_config: HostConfig, call_driver: DriverCall) -> None:
    """Runs until the driver closes the connection."""
    driver = _DriverProxy(call_driver, Cluster() if host_config.address else None)
    driver.poll_driver()
    tune.Tuner(
        TuneWorker,
        tune_config=tune.TuneConfig(
            search_alg=_Searcher(driver, host_config.worker_class),
            scheduler=_Scheduler(driver, should_retain_workers=host_config.address is None),
            num_samples=-1,
            reuse_actors=True,
            trial_dirname_creator=lambda trial: "trial",
        ),
        run_config=tune.RunConfig(
            name="tune",
            storage_path=str(host_config.temp_directory),
            verbose=0,
            callbacks=[_DriverCallback(driver)],
            checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
        ),
    ).fit()
