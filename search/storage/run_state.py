"""The state of a run, replayed from its ledger."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean

from msa_search.data.filesystem import compute_digest
from msa_search.data.metrics import find_best_index, to_sort_key
from msa_search.models.settings import Value, Values
from msa_search.search.config.search_config import SearchConfig
from msa_search.search.storage import records
from msa_search.search.storage.records import (
    RULE_VERSIONS,
    Ablation,
    Budget,
    Clips,
    Epoch,
    Header,
    Outcome,
    Purpose,
    Record,
    Session,
    Verdict,
)

BASELINE_TRIAL = 0


def get_job_name(trial: int, seed: int | None = None, changes: Values | None = None) -> str:
    variant = f"-{compute_digest(*sorted(changes.items()))[:8]}" if changes else ""
    return f"trial-{trial}" + ("" if seed is None else f"-seed-{seed}{variant}")


@dataclass(eq=False)
class Job:
    name: str
    purpose: Purpose
    trial: int
    seed: int | None  # None in the search
    settings: dict[str, Value]
    metric: str
    state: str = "running"
    reason: str = ""
    epochs: list[Epoch] = field(default_factory=list)
    best: Epoch | None = None
    attempt_count: int = 0
    crash_count: int = 0
    outcome: Outcome | None = None
    failure_kind: records.FailureKind | None = None
    queued_time: float = 0.0
    environment: records.Environment | None = None  # of the last attempt; None in format 1
    max_epoch: int = 0  # the highest epoch that any attempt reached

    @property
    def label(self) -> str:
        purpose = {"ablation": ", ablation", "weights": ", for its weights"}.get(self.purpose, "")
        return f"Trial {self.trial}" + ("" if self.seed is None else f", seed {self.seed}{purpose}")

    @property
    def score(self) -> float:
        return self.best.valid[self.metric] if self.best else math.nan

    @property
    def has_score(self) -> bool:
        return self.state in ("complete", "pruned") and not math.isnan(self.score)

    @property
    def seconds(self) -> float:
        return sum(epoch.seconds for epoch in self.epochs)

    def add_epoch(self, epoch: Epoch) -> None:
        if not 1 <= epoch.epoch <= len(self.epochs) + 1:
            raise ValueError(f"epoch {epoch.epoch} follows epoch {len(self.epochs)}")
        self.max_epoch = max(self.max_epoch, epoch.epoch)
        is_repeated_epoch = epoch.epoch <= len(self.epochs)
        self.epochs[epoch.epoch - 1 :] = [epoch]
        candidates = [self.best, epoch] if self.best and not is_repeated_epoch else self.epochs
        self.best = candidates[find_best_index(self.metric, [record.valid[self.metric] for record in candidates])]


class RunState:
    def __init__(self, directory: Path, header: Header) -> None:
        self.directory, self.header = directory, header
        self.sessions: list[Session] = []
        self.jobs: dict[str, Job] = {}
        self.trials: list[Job] = []
        self.unfinished_jobs: dict[str, Job] = {}  # an index of the jobs without an `end` record, active or not
        self.is_exhausted = False
        self.clips: Clips | None = None
        self.verdicts: list[Verdict] = []
        self.ablations: list[Ablation] = []
        self.auto_precision: str | None = None  # what `train.precision: auto` resolved to in the first such job
        self._verdict_budget: Budget | None = (
            None  # of the last verdict; reset when a search or confirmation job starts
        )

    @property
    def config(self) -> SearchConfig:
        return self.header.plan

    def apply(self, record: Record) -> None:
        match record:
            case Epoch():
                self.jobs[record.job].add_epoch(record)
            case records.Queued():
                job = Job(record.job, record.purpose, record.trial, record.seed, record.settings, self.config.metric)
                job.queued_time = record.time
                if job.name in self.jobs or (job.seed is None and job.trial != len(self.trials)):
                    raise ValueError(f"{job.name} is out of order")
                self.jobs[job.name] = self.unfinished_jobs[job.name] = job
                if job.seed is None:
                    self.trials.append(job)
            case records.Started():
                job = self.unfinished_jobs[record.job] = self.jobs[record.job]
                if job.state != "running":
                    job.state, job.reason, job.crash_count, job.outcome = "running", "", 0, None
                    job.failure_kind = None
                job.attempt_count = record.attempt
                if job.purpose in ("search", "confirmation"):
                    self._verdict_budget = None
            case records.Environment():
                job = self.jobs[record.job]
                job.environment = record
                if self.get_settings(job)["train.precision"] == "auto":
                    self.auto_precision = self.auto_precision or record.precision
            case records.Crashed():
                self.jobs[record.job].crash_count += 1
            case records.Ended():
                job = self.unfinished_jobs.pop(record.job)
                job.state, job.reason, job.outcome = record.state, record.reason, record.outcome
                job.failure_kind = record.get_failure_kind()
            case Session():
                self.sessions.append(record)
            case records.Exhausted():
                self.is_exhausted = True
            case Clips():
                self.clips = record
            case Verdict():
                self.verdicts.append(record)
                self._verdict_budget = self.session.goal
            case records.Reconfirmed():
                self._verdict_budget = self.session.goal
            case Ablation():
                self.ablations.append(record)
            case Header():
                raise ValueError("duplicate header")

    @property
    def session(self) -> Session:
        return self.sessions[-1]

    @property
    def cache_dir(self) -> Path | None:
        """The last session's `cache_dir`, if it exists on this machine."""
        recorded_path = self.session.cache_dir
        return Path(recorded_path) if recorded_path and Path(recorded_path).is_dir() else None

    @property
    def budget(self) -> int:
        return len(self.trials) if self.is_exhausted else max(len(self.trials), self.session.goal.trials)

    @property
    def finished_trial_count(self) -> int:
        return len(self.trials) - sum(job.seed is None for job in self.unfinished_jobs.values())

    @property
    def verdict(self) -> Verdict | None:
        return self.verdicts[-1] if self.verdicts else None

    @property
    def test_evaluation_count(self) -> int:
        """The number of verdicts and ablations that reported test scores, including those of the parent run."""
        if "test" not in self.config.data.sizes:
            return 0
        ablation_count = sum(self._has_scores(ablation) for ablation in self.ablations)
        return len(self.verdicts) + ablation_count + (self.header.origin.looks if self.header.origin else 0)

    def _has_scores(self, ablation: Ablation) -> bool:
        seeds = {seed for verdict in self.verdicts for seed in verdict.seeds}
        return any(self.get_seed_jobs(row.trial, list(seeds), row.changes) for row in ablation.rows if row.changes)

    @property
    def imported_trial_count(self) -> int:
        return self.header.origin.trials if self.header.origin else 0

    @property
    def best_trial(self) -> Job | None:
        """The confirmed winner, or else the top-ranked trial."""
        return self.trials[self.verdict.winner] if self.verdict else next(iter(self.get_ranked_trials()), None)

    def compute_verdict(self) -> Verdict | None:
        """The verdict for the current budget, or None until all of its search and confirmation jobs have ended."""
        finalists, seeds = self.get_finalists(), self.session.goal.seeds
        if self.finished_trial_count < self.budget or not all(map(self.has_ended, self.get_confirmation_job_names())):
            return None
        scores = [self.get_confirmed_score(trial, seeds) for trial in finalists]
        if all(map(math.isnan, scores)):
            return None
        winner = finalists[find_best_index(self.config.metric, scores)]
        revealed_jobs = [
            job.name for trial in dict.fromkeys([winner, BASELINE_TRIAL]) for job in self.get_seed_jobs(trial, seeds)
        ]
        return Verdict(
            winner=winner,
            finalists=finalists,
            seeds=seeds,
            trials=len(self.trials),
            revealed=revealed_jobs,
            rule=RULE_VERSIONS["confirmation"],
        )

    @property
    def is_verdict_current(self) -> bool:
        """Whether the last verdict is still valid for the current jobs and budget."""
        if self.verdict is None or self.has_final_verdict:
            return self.has_final_verdict
        expected = self.compute_verdict()
        return expected is not None and self.verdict == expected.model_copy(
            update=self.verdict.model_dump(include={"time", "rule"})
        )

    @property
    def has_final_verdict(self) -> bool:
        """Whether the last verdict's inputs are unchanged. If so, no version of the confirmation rule is reapplied."""
        if self.verdict is None or self._verdict_budget is None:
            return False
        budget = self.session.goal
        is_same_budget = (
            budget.seeds == self._verdict_budget.seeds and budget.finalists <= self._verdict_budget.finalists
        )
        return is_same_budget and self.budget == self.verdict.trials

    def get_trial_name(self, trial: int) -> str:
        """A pruned trial is marked, since its score is from a few epochs. An empty space has no baseline."""
        if trial == BASELINE_TRIAL:
            return "baseline" if self.config.space else "fixed settings"
        return f"trial {trial} (pruned)" if self.trials[trial].state == "pruned" else f"trial {trial}"

    def has_ended(self, name: str) -> bool:
        return name in self.jobs and name not in self.unfinished_jobs

    def get_confirmation_job_names(self) -> list[str]:
        return [get_job_name(trial, seed) for trial in self.get_finalists() for seed in self.session.goal.seeds]

    def get_ablation_job_names(self) -> list[str]:
        rows, seeds = (self.ablation.rows, self.verdict.seeds) if self.ablation and self.verdict else ([], [])
        return list(dict.fromkeys(get_job_name(row.trial, seed, row.changes) for row in rows for seed in seeds))

    def get_obsolete_jobs(self) -> list[Job]:
        """Unfinished jobs that are no longer required, since the seeds, the finalists or the winner changed."""
        ablation_names, is_verdict_current = self.get_ablation_job_names(), self.is_verdict_current
        return [
            job
            for job in self.unfinished_jobs.values()
            if job.name not in ablation_names
            and (job.purpose == "ablation" or (job.purpose == "confirmation" and is_verdict_current))
        ]

    @property
    def ablation(self) -> Ablation | None:
        """The latest ablation of the current winner."""
        winner = self.verdict.winner if self.verdict else None
        return next((ablation for ablation in reversed(self.ablations) if ablation.winner == winner), None)

    def get_ranked_trials(self) -> list[Job]:
        return sorted((job for job in self.trials if job.has_score), key=lambda job: to_sort_key(job.metric, job.score))

    def get_finalists(self) -> list[int]:
        """The top-ranked trials, the baseline and the finalists of previous verdicts, sorted by trial number."""
        if self.verdict and self.has_final_verdict:
            return self.verdict.finalists
        trials = {job.trial for job in self.get_ranked_trials()[: self.session.goal.finalists]}
        if trials and self.trials[BASELINE_TRIAL].state != "failed":
            trials.add(BASELINE_TRIAL)
        return sorted(trials.union(*(verdict.finalists for verdict in self.verdicts)))

    def get_settings(self, job: Job) -> dict[str, Value]:
        values = self.config.get_values(self.trials[job.trial].settings) | job.settings
        return values if job.seed is None else values | {"train.seed": job.seed}

    def get_seed_jobs(self, trial: int, seeds: Sequence[int], changes: Values | None = None) -> list[Job]:
        """The jobs of `trial` on `seeds` that have a score."""
        jobs = (self.jobs.get(get_job_name(trial, seed, changes)) for seed in seeds)
        return [job for job in jobs if job and job.has_score]

    def get_confirmed_score(self, trial: int, seeds: Sequence[int]) -> float:
        """The mean score over `seeds`, or NaN unless every seed has a score."""
        seed_jobs = self.get_seed_jobs(trial, seeds)
        return fmean(job.score for job in seed_jobs) if len(seed_jobs) == len(seeds) else math.nan

    def get_best_seed_job(self, trial: int, seeds: Sequence[int]) -> Job | None:
        return min(self.get_seed_jobs(trial, seeds), key=lambda job: to_sort_key(job.metric, job.score), default=None)

    @property
    def best_winner_job(self) -> Job | None:
        """The job of the winner's best seed."""
        return self.get_best_seed_job(self.verdict.winner, self.verdict.seeds) if self.verdict else None

    def get_retained_jobs(self, trial: int, seeds: Sequence[int]) -> list[Job]:
        """The jobs whose weights are kept if `trial` wins."""
        if self.config.keeps_ensemble:
            return self.get_seed_jobs(trial, seeds)
        return list(filter(None, [self.get_best_seed_job(trial, seeds)]))

    @property
    def ensemble_jobs(self) -> list[Job]:
        return self.get_retained_jobs(self.verdict.winner, self.verdict.seeds) if self.verdict else []

    def get_checkpoints(self, job: Job) -> list[Path]:
        """Sorted by attempt, with the latest last."""
        return sorted((self.directory / "checkpoints").glob(f"{job.name}.*.pt"))

    def get_weights_directory(self, job: Job) -> Path:
        return self.directory / "weights" / get_job_name(job.trial, job.seed)
