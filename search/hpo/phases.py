"""The phases of a run: search, confirmation and ablation. A command runs its phases in the order of `PHASES`.

`status` uses them too, so this module imports neither torch nor Optuna.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import TYPE_CHECKING, ClassVar

from msa_search.data.formatting import format_count, format_score
from msa_search.models.settings import Value
from msa_search.search.config.options import SEARCH_COMMAND
from msa_search.search.hpo.ablation_plan import plan_ablation
from msa_search.search.storage.records import Budget, Clips, Reconfirmed, Record
from msa_search.search.storage.run_state import BASELINE_TRIAL, Job, RunState

if TYPE_CHECKING:
    from msa_search.search.hpo.job_queue import JobQueue
    from msa_search.search.resolver import ResolvedConfig

_RECENT_TRIAL_COUNT = 20  # the window of the mean that estimates the next trial's duration


class Phase(ABC):
    command: ClassVar[str]

    def __init__(self, run: RunState) -> None:
        self.run = run

    @classmethod
    def create_records(cls, run: RunState, resolved: ResolvedConfig) -> list[Record]:
        """The records to append to an existing run's ledger before the phase starts. May raise InputError."""
        return []

    @abstractmethod
    def claim_job(self, queue: JobQueue) -> Job | None:
        """The next job, or None if none of this phase can start now."""

    @abstractmethod
    def count_remaining_jobs(self) -> int: ...

    @abstractmethod
    def describe_jobs(self, workers: str) -> str:
        """The line printed at the start, or "" for none. `workers` describes the hardware."""

    @abstractmethod
    def format_progress(self) -> str:
        """The phase's part of the progress line, or "" for none."""

    @abstractmethod
    def find_failure(self) -> str | None:
        """The reason that the phase has no result, or None. Call it only after all jobs have ended."""

    def get_concurrency_limit(self, queue: JobQueue) -> int | None:
        return None

    def estimate_job_seconds(self, full_training_seconds: float) -> float:
        return full_training_seconds

    def _count_unfinished_jobs(self, job_names: Sequence[str]) -> int:
        return sum(not self.run.has_ended(name) for name in job_names)


class SearchPhase(Phase):
    command = SEARCH_COMMAND

    def claim_job(self, queue: JobQueue) -> Job | None:
        return queue.claim_trial()

    def count_remaining_jobs(self) -> int:
        return self.run.budget - self.run.finished_trial_count

    def describe_jobs(self, workers: str) -> str:
        config, trials_text = self.run.config, format_count(self.run.budget, "trial")
        return f"{config.title}: {trials_text} over {format_count(len(config.space), 'setting')}; {workers}."

    def format_progress(self) -> str:
        run = self.run
        text = f"{run.finished_trial_count:,} of {format_count(run.budget, 'trial')} done"
        if state_counts := Counter(job.state for job in run.trials if job.state not in ("running", "complete")):
            text += f" ({', '.join(f'{count} {state}' for state, count in state_counts.items())})"
        if not ConfirmationPhase(run).get_job_names() and (ranked_trials := run.get_ranked_trials()):
            best_job, state = ranked_trials[0], ", pruned" if ranked_trials[0].state == "pruned" else ""
            text += f", best {format_score(best_job.metric, best_job.score, digits=4)} (trial {best_job.trial}{state})"
        return text

    def find_failure(self) -> str | None:
        if self.run.get_ranked_trials():
            return None
        first_trial = self.run.trials[0]
        reason = first_trial.reason or f"its {first_trial.metric} is undefined"
        return f"no trial has a score (trial 0 {first_trial.state}: {reason})"

    def get_concurrency_limit(self, queue: JobQueue) -> int | None:
        return queue.max_concurrent_trials if len(self.run.trials) < self.run.budget else None

    def estimate_job_seconds(self, full_training_seconds: float) -> float:
        ended_trials = [
            job for job in self.run.trials if job.epochs and job.state != "running" and job.trial != BASELINE_TRIAL
        ]
        return (
            fmean(job.seconds for job in ended_trials[-_RECENT_TRIAL_COUNT:]) if ended_trials else full_training_seconds
        )


class ConfirmationPhase(Phase):
    command = SEARCH_COMMAND

    def __init__(self, run: RunState) -> None:
        super().__init__(run)
        self._claimed_weights_jobs: set[str] = set()

    @property
    def _has_started(self) -> bool:
        return bool(self.run.session.goal.finalists) and self.run.finished_trial_count == self.run.budget

    def get_job_names(self) -> list[str]:
        return self.run.get_confirmation_job_names() if self._has_started else []

    def claim_job(self, queue: JobQueue) -> Job | None:
        if not self._has_started:
            return None
        finalists: list[tuple[int, dict[str, Value]]] = [(trial, {}) for trial in self.run.get_finalists()]
        if job := queue.claim_seed_job(finalists, self.run.session.goal.seeds):
            return job
        self._record_verdict(queue)
        return self._claim_weights_job(queue)

    def count_remaining_jobs(self) -> int:
        """Before the search ends, an upper bound."""
        if self._has_started:
            return self._count_unfinished_jobs(self.get_job_names())
        return self.run.session.goal.get_max_seed_jobs(self.run.budget)

    def describe_jobs(self, workers: str) -> str:
        return describe_confirmation(self.run.session.goal, self.run.budget)

    def format_progress(self) -> str:
        names = self.get_job_names()
        done_count = len(names) - self._count_unfinished_jobs(names)
        return f"{done_count} of {format_count(len(names), 'confirmation job')}" if names else ""

    def find_failure(self) -> str | None:
        if self.run.session.goal.finalists and not self.run.is_verdict_current:
            return "no finalist finished every seed; tables/seeds.parquet has the reasons"
        return None

    def _record_verdict(self, queue: JobQueue) -> None:
        run = self.run
        if run.has_final_verdict:
            return
        if run.is_verdict_current:
            queue.ledger.append(Reconfirmed())
        elif verdict := run.compute_verdict():
            if run.clips is None:  # test labels enter the run directory only once the winner is chosen
                splits = {name: split for name, split in queue.dataset.splits.items() if name in ("valid", "test")}
                labels = {name: split.labels.tolist() for name, split in splits.items()}
                queue.ledger.append(Clips(ids={name: split.ids for name, split in splits.items()}, labels=labels))
            queue.ledger.append(verdict)

    def _claim_weights_job(self, queue: JobQueue) -> Job | None:
        """Missing weights are retrained by a separate job, once per session, so the recorded scores do not change."""
        for seed_job in self.run.ensemble_jobs if self.run.is_verdict_current else []:
            if not self.run.get_weights_directory(seed_job).exists():
                job = queue.get_or_add_job(f"{seed_job.name}-weights", "weights", seed_job.trial, seed_job.seed, {})
                if job.name not in self._claimed_weights_jobs or queue.claim_job(job):
                    self._claimed_weights_jobs.add(job.name)
                    return job
        return None


class AblationPhase(Phase):
    command = "ablate"

    @classmethod
    def create_records(cls, run: RunState, resolved: ResolvedConfig) -> list[Record]:
        ablation = plan_ablation(run, resolved.conditional_space, resolved.model.load().variants(run.config.facts))
        return [] if run.ablation and run.ablation.rows == ablation.rows else [ablation]

    def claim_job(self, queue: JobQueue) -> Job | None:
        """Jobs are ordered by seed, since a table shows only the seeds that every row has."""
        assert self.run.verdict and self.run.ablation
        variants = [(row.trial, row.changes) for row in self.run.ablation.rows]
        return next(filter(None, (queue.claim_seed_job(variants, [seed]) for seed in self.run.verdict.seeds)), None)

    def count_remaining_jobs(self) -> int:
        return self._count_unfinished_jobs(self.run.get_ablation_job_names())

    def describe_jobs(self, workers: str) -> str:
        trainings_text = format_count(self.count_remaining_jobs(), "full training")
        return f"Ablations of {self.run.config.title}: {trainings_text} to do; {workers}."

    def format_progress(self) -> str:
        job_count = len(self.run.get_ablation_job_names())
        return f"{job_count - self.count_remaining_jobs()} of {format_count(job_count, 'ablation job')} done"

    def find_failure(self) -> str | None:
        jobs = (self.run.jobs[name] for name in self.run.get_ablation_job_names())
        if not (failed_jobs := [job for job in jobs if job.state == "failed"]):
            return None
        return (
            f"{format_count(len(failed_jobs), 'ablation job')} failed ({failed_jobs[0].reason}); "
            "fix the cause, and ablate again with --retry-failed"
        )


PHASES: tuple[type[Phase], ...] = (SearchPhase, ConfirmationPhase, AblationPhase)


def create_phases(run: RunState, command: str = SEARCH_COMMAND) -> list[Phase]:
    return [phase(run) for phase in PHASES if phase.command == command]


def find_unfinished_command(run: RunState) -> str | None:
    """The command of the last phase that has remaining jobs."""
    return next((phase.command for phase in reversed(PHASES) if phase(run).count_remaining_jobs()), None)


def format_progress(phases: Sequence[Phase]) -> str:
    return ", ".join(filter(None, (phase.format_progress() for phase in phases)))


def estimate_remaining_seconds(run: RunState, phases: Sequence[Phase]) -> float | None:
    """None until an epoch has been timed."""
    timed_trials = [job for job in run.trials if job.epochs]
    if not timed_trials:
        return None
    complete_seconds = [job.seconds for job in timed_trials if job.state == "complete"]
    max_seconds = (
        timed_trials[0].seconds
        / len(timed_trials[0].epochs)
        * int(run.get_settings(timed_trials[0])["train.max_epochs"])
    )
    full_seconds = fmean(complete_seconds) if complete_seconds else max_seconds
    total_seconds = sum(phase.count_remaining_jobs() * phase.estimate_job_seconds(full_seconds) for phase in phases)
    elapsed_seconds = sum(min(job.seconds, full_seconds) for job in run.unfinished_jobs.values())
    return max(0, total_seconds - elapsed_seconds) / run.session.workers


def describe_confirmation(budget: Budget, trial_count: int) -> str:
    if not budget.finalists:
        return ""
    subject = f"the best {budget.finalists} and the baseline" if trial_count > 1 else "it"
    seeds_text = f"{'seeds' if len(budget.seeds) > 1 else 'seed'} {', '.join(map(str, budget.seeds))}"
    trainings_text = format_count(budget.get_max_seed_jobs(trial_count), "full training")
    return f"Confirmation then retrains {subject} on {seeds_text}: up to {trainings_text} (--confirm 0 skips it)."
