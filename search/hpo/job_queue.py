"""Adds jobs to the ledger for the phases, and selects the next job that can start."""

from collections.abc import Container, Iterable, Sequence

from msa_search.data.dataset import Dataset
from msa_search.models.settings import Values
from msa_search.search.config.conditional_space import ConditionalSpace
from msa_search.search.hpo.samplers import STARTUP_TRIALS, Sampler
from msa_search.search.storage.ledger import Ledger
from msa_search.search.storage.records import Exhausted, Purpose, Queued
from msa_search.search.storage.run_state import Job, get_job_name


class JobQueue:
    def __init__(
        self,
        ledger: Ledger,
        conditional_space: ConditionalSpace,
        dataset: Dataset,
        active_jobs: Container[str],
        retry_failed: bool,
    ) -> None:
        self.ledger, self.run, self.dataset = ledger, ledger.run, dataset
        self._active_jobs, self._sampler = active_jobs, Sampler(self.run, conditional_space)
        self._jobs_to_retry = {name for name, job in self.run.jobs.items() if retry_failed and job.state == "failed"}

    @property
    def max_concurrent_trials(self) -> int:
        """Running trials give the sampler no score, so at most a quarter of the budget runs concurrently."""
        return max(STARTUP_TRIALS, self.run.budget // 4)

    def get_or_add_job(self, name: str, purpose: Purpose, trial: int, seed: int | None, settings: Values) -> Job:
        if name not in self.run.jobs:
            self.ledger.append(Queued(job=name, purpose=purpose, trial=trial, seed=seed, settings=dict(settings)))
        return self.run.jobs[name]

    def claim_job(self, job: Job) -> bool:
        """Whether `job` can start now. A job that `retry_failed` selected is claimed only once."""
        if job.name in self._jobs_to_retry:
            self._jobs_to_retry.remove(job.name)
            return True
        return job.state == "running" and job.name not in self._active_jobs

    def claim_trial(self) -> Job | None:
        """An interrupted or retried trial, or else a new one while the budget and the space allow."""
        run = self.run
        for job in (run.jobs[name] for name in [*run.unfinished_jobs, *sorted(self._jobs_to_retry)]):
            if job.purpose == "search" and self.claim_job(job):
                return job
        if len(run.trials) < run.budget:
            if (draw := self._sampler.propose_draw()) is not None:
                return self.get_or_add_job(get_job_name(len(run.trials)), "search", len(run.trials), None, draw)
            self.ledger.append(Exhausted())
        return None

    def claim_seed_job(self, variants: Iterable[tuple[int, Values]], seeds: Sequence[int]) -> Job | None:
        """The first job that can start, over each (trial, changes) pair in `variants` and each seed in `seeds`."""
        for trial, changes in variants:
            purpose: Purpose = "ablation" if changes else "confirmation"
            for seed in seeds:
                job = self.get_or_add_job(get_job_name(trial, seed, changes), purpose, trial, seed, changes)
                if self.claim_job(job):
                    return job
        return None
