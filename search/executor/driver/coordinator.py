"""Starts the phases' jobs, and writes their workers' reports to the ledger. It is independent of Ray and placement."""

import time
import uuid
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Protocol

from msa_search.data.filesystem import remove_path, write_text
from msa_search.models.registry import ModelRef
from msa_search.models.training.data_module import CachePaths
from msa_search.search.exceptions import SearchFailed
from msa_search.search.executor import messages
from msa_search.search.executor.driver.active_jobs import ActiveJob, ActiveJobs
from msa_search.search.executor.driver.retry_policy import FailureStreak
from msa_search.search.executor.messages import Assignment, JobFailure, WorkerReport
from msa_search.search.hpo.job_queue import JobQueue
from msa_search.search.hpo.phases import Phase
from msa_search.search.hpo.pruners import Pruner
from msa_search.search.storage import records
from msa_search.search.storage.retention import remove_unused_weights
from msa_search.search.storage.run_state import Job


class Listener(Protocol):
    def on_job_ended(self, job: Job) -> None: ...
    def on_notice(self, text: str) -> None: ...


class Coordinator:
    def __init__(
        self,
        queue: JobQueue,
        phases: Sequence[Phase],
        active_jobs: ActiveJobs,
        model: ModelRef,
        cache_paths: CachePaths,
        listener: Listener,
    ) -> None:
        self.active_jobs, self.listener = active_jobs, listener
        self._queue, self._phases, self._ledger, self._run = queue, phases, queue.ledger, queue.run
        self._model, self._cache_paths = model, cache_paths
        self._pruner, self._failure_streak = Pruner(), FailureStreak()
        self._marker_path = self._run.directory / "checkpoints" / f"session-{uuid.uuid4().hex}"

    def start_next_job(self) -> ActiveJob | None:
        """None if no job can start now. If `active_jobs` is also empty, all jobs have ended."""
        job = next(filter(None, (phase.claim_job(self._queue) for phase in self._phases)), None)
        if job is None:
            return None
        self._ledger.append(records.Started(job=job.name, attempt=job.attempt_count + 1))
        if not self._marker_path.exists():
            write_text(self._marker_path, "")
        self.active_jobs[job.name] = ActiveJob(job, self._create_assignment(job), epoch=len(job.epochs) + 1)
        return self.active_jobs[job.name]

    def get_concurrency_limit(self) -> int | None:
        return min(filter(None, (phase.get_concurrency_limit(self._queue) for phase in self._phases)), default=None)

    def record_layout(self, worker_count: int, thread_count: int) -> None:
        session = self._run.session
        if (worker_count, thread_count) != (session.workers, session.threads):
            changes = {"time": round(time.time(), 3), "workers": worker_count, "threads": thread_count}
            self._ledger.append(session.model_copy(update=changes))

    def handle_report(self, active_job: ActiveJob, report: WorkerReport) -> None:
        """The worker continues if its job is still in `active_jobs` afterwards."""
        job = active_job.job
        match report:
            case records.Environment():
                self._record_environment(job, report)
            case messages.EpochProgress(epoch, fraction):
                active_job.epoch, active_job.epoch_fraction = epoch, fraction
            case messages.EpochDone(epoch, is_last):
                self._ledger.append(records.Epoch(job=job.name, **asdict(epoch)))
                active_job.epoch, active_job.epoch_fraction = epoch.epoch, 1
                if not is_last and self._pruner.should_prune(self._run, job):
                    reason = f"behind the best trials after epoch {epoch.epoch}"
                    self._end_job(job, records.Ended(job=job.name, state="pruned", reason=reason))
            case messages.JobFinished(outcome, divergence_reason):
                if outcome and (attempt_directory := active_job.assignment.weights_directory):
                    remove_path(self._run.get_weights_directory(job))
                    attempt_directory.rename(self._run.get_weights_directory(job))
                state: records.FinalState = "diverged" if divergence_reason else "complete"
                self._end_job(job, records.Ended(job=job.name, state=state, reason=divergence_reason, outcome=outcome))
            case messages.Notice(text):
                self.listener.on_notice(text)
            case messages.FatalError(reason):
                raise SearchFailed(f"{reason}. No trial was lost, so resume once that is done")

    def requeue_job(self, job: Job, explanation: str) -> None:
        self.listener.on_notice(f"{job.label} {explanation}.")
        del self.active_jobs[job.name]

    def record_error(self, job: Job, failure: JobFailure) -> None:
        self._ledger.append(records.Crashed(job=job.name, reason=failure.reason, trace=failure.trace))

    def fail_job(self, job: Job, failure: JobFailure) -> None:
        self.record_error(job, failure)
        self._end_job(job, records.Ended(job=job.name, state="failed", reason=failure.reason, kind=failure.kind))
        self._failure_streak.record_failure(job, failure)

    def _create_assignment(self, job: Job) -> Assignment:
        run, config = self._run, self._run.config
        return Assignment(
            job=job.name,
            model=self._model,
            values=run.get_settings(job),
            metric=config.metric,
            label_scale=config.label_scale,
            auto_precision=run.auto_precision,
            cache_paths=self._cache_paths,
            fingerprints=config.fingerprints,
            facts=config.facts,
            marker_path=self._marker_path,
            previous_checkpoint=next(reversed(run.get_checkpoints(job)), None),
            checkpoint=self._marker_path.with_name(f"{job.name}.{job.attempt_count:04}.pt"),
            recorded_epoch_count=len(job.epochs),
            should_predict=job.seed is not None,
            weights_directory=self._get_attempt_weights_directory(job),
            thread_count=run.session.threads,
        )

    def _get_attempt_weights_directory(self, job: Job) -> Path | None:
        should_save_weights = job.purpose in ("confirmation", "weights")
        return self._run.directory / "weights" / f"{job.name}.{job.attempt_count:04}" if should_save_weights else None

    def _record_environment(self, job: Job, environment: records.Environment) -> None:
        """Workers that start together, on different hardware, can resolve `train.precision: auto` differently."""
        is_auto = self._run.get_settings(job)["train.precision"] == "auto"
        expected_precision = self._run.auto_precision if is_auto else None
        if expected_precision in (None, environment.precision):
            self._ledger.append(environment)
        else:
            self.requeue_job(job, f"restarts in {expected_precision}, the precision of this run")

    def _end_job(self, job: Job, record: records.Ended) -> None:
        self._ledger.append(record)
        for checkpoint in self._run.get_checkpoints(job):
            remove_path(checkpoint)
        if record.outcome:
            remove_unused_weights(self._run)
        del self.active_jobs[job.name]
        self.listener.on_job_ended(job)
        if record.state != "failed":
            self._failure_streak.reset()
