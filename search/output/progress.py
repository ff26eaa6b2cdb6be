"""Shows a running search: a live panel on a terminal, and plain lines in a log."""

import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

from rich.console import Group
from rich.live import Live
from rich.text import Text

from msa_search.data.formatting import format_duration, format_score
from msa_search.search.executor.driver.active_jobs import ActiveJob, ActiveJobs
from msa_search.search.hpo.phases import Phase, estimate_remaining_seconds, format_progress
from msa_search.search.output.console import LOG_INTERVAL, console, print_line
from msa_search.search.storage.run_state import Job, RunState

_LIVE_INTERVAL = 0.5  # seconds


class ProgressDisplay:
    def __init__(self, run: RunState, phases: Sequence[Phase], active_jobs: ActiveJobs) -> None:
        self._run, self._phases, self._active_jobs = run, phases, active_jobs
        self._live = Live(console=console, auto_refresh=False, transient=True) if console.is_terminal else None
        self._last_refresh_time = time.monotonic()

    def show(self) -> AbstractContextManager[object]:
        return self._live or nullcontext()

    def on_notice(self, text: str) -> None:
        print_line(text)

    def on_job_ended(self, job: Job) -> None:
        result = job.reason
        if job.has_score and job.best:
            result = f"{_format_job_score(job)} at epoch {job.best.epoch} of {len(job.epochs)}"
        line = f"{job.label} {job.state}: {result}"
        print_line(line if self._live else f"{line}. {self._format_headline()}")
        self._last_refresh_time = 0 if self._live else time.monotonic()

    def refresh(self) -> None:
        if time.monotonic() - self._last_refresh_time < (_LIVE_INTERVAL if self._live else LOG_INTERVAL):
            return
        self._last_refresh_time = time.monotonic()
        job_lines = list(map(self._format_active_job, self._active_jobs.values()))
        if self._live is None:
            print_line(f"{'; '.join(job_lines[:4])}. {self._format_headline()}")
            return
        top_jobs = self._run.get_ranked_trials()[:3]
        top_scores = ", ".join(f"{self._run.get_trial_name(job.trial)}: {_format_job_score(job)}" for job in top_jobs)
        lines = [*map(Text, job_lines[:16]), Text(f"Leaders: {top_scores or 'none yet'}")]
        self._live.update(Group(Text(), Text(self._format_headline(), "bold"), *lines), refresh=True)

    def _format_active_job(self, active_job: ActiveJob) -> str:
        job, max_epochs = active_job.job, active_job.assignment.values["train.max_epochs"]
        best_score = f", best {_format_job_score(job)}" if job.best else ""
        return f"{job.label}: epoch {active_job.epoch} of {max_epochs} at {active_job.epoch_fraction:.0%}{best_score}"

    def _format_headline(self) -> str:
        remaining_seconds = estimate_remaining_seconds(self._run, self._phases)
        return format_progress(self._phases) + (
            f"; about {format_duration(remaining_seconds)} left" if remaining_seconds else ""
        )


def _format_job_score(job: Job) -> str:
    return f"{job.metric} {format_score(job.metric, job.score, digits=4)}"
