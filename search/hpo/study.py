"""The ledger's trials as an Optuna study."""

import math
import warnings
from collections.abc import Iterable
from dataclasses import replace
from datetime import datetime
from pathlib import Path

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.storages import BaseStorage
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.study import StudyDirection
from optuna.trial import FrozenTrial, TrialState

from msa_search.data.filesystem import write_atomically
from msa_search.data.metrics import is_lower_better
from msa_search.search.config.search_config import SearchConfig
from msa_search.search.config.space import Dimension, contains_value
from msa_search.search.storage.run_state import Job, RunState

optuna.logging.set_verbosity(optuna.logging.ERROR)
warnings.filterwarnings("ignore", category=optuna.exceptions.ExperimentalWarning)


def to_distribution(dimension: Dimension) -> BaseDistribution:
    if isinstance(dimension, list):
        return CategoricalDistribution(dimension)
    if isinstance(dimension.low, int):
        return IntDistribution(dimension.low, int(dimension.high), dimension.log, int(dimension.step or 1))
    return FloatDistribution(dimension.low, dimension.high, dimension.log, dimension.step)


def get_distributions(config: SearchConfig) -> dict[str, BaseDistribution]:
    return {name: to_distribution(config.space[name]) for name in sorted(config.space)}


def is_in_space(config: SearchConfig, job: Job) -> bool:
    """Only the baseline trial can be outside the ranges."""
    return all(contains_value(config.space[name], value) for name, value in job.settings.items())


def to_optuna_trial(job: Job, distributions: dict[str, BaseDistribution]) -> FrozenTrial:
    """A diverged or out-of-memory job becomes PRUNED: TPE ignores FAIL, but ranks PRUNED without a score last."""
    is_out_of_memory = job.failure_kind is not None and job.failure_kind.is_out_of_memory
    states = {"running": TrialState.RUNNING, "failed": TrialState.FAIL}
    state = TrialState.PRUNED if is_out_of_memory else states.get(job.state, TrialState.PRUNED)
    return optuna.trial.create_trial(
        state=TrialState.COMPLETE if job.state == "complete" and job.has_score else state,
        value=job.score if job.has_score else None,
        params=job.settings,
        distributions={name: distributions[name] for name in job.settings},
        intermediate_values={len(job.epochs): job.score} if job.has_score else {},
    )


def create_study(
    metric: str, trials: Iterable[FrozenTrial], storage: BaseStorage | None = None, name: str | None = None
) -> optuna.Study:
    direction = StudyDirection.MINIMIZE if is_lower_better(metric) else StudyDirection.MAXIMIZE
    study = optuna.create_study(direction=direction, storage=storage, study_name=name)
    study.add_trials(trials)
    return study


def write_journal(run: RunState, path: Path) -> None:
    """Write the trials to `path` as a journal file for optuna-dashboard."""
    config, distributions = run.config, get_distributions(run.config)
    with write_atomically(path) as temp_path:
        study = create_study(
            config.metric,
            [],
            JournalStorage(JournalFileBackend(str(temp_path))),
            f"{config.model}-{config.data.name}",
        )
        for job in run.trials:
            trial = to_optuna_trial(job if is_in_space(config, job) else replace(job, settings={}), distributions)
            trial.intermediate_values = {epoch.epoch: epoch.valid[config.metric] for epoch in job.epochs}
            trial.user_attrs = {"state": job.state, "reason": job.reason}
            # The duration is the training time, excluding the interval between a stop and a resume.
            end_time = job.epochs[-1].time if job.epochs else job.queued_time
            trial.datetime_start = datetime.fromtimestamp(end_time - job.seconds)
            trial.datetime_complete = datetime.fromtimestamp(end_time) if trial.state.is_finished() else None
            if run.verdict and job.trial in run.verdict.finalists:
                trial.user_attrs["confirmed_winner"] = job.trial == run.verdict.winner
                if not math.isnan(score := run.get_confirmed_score(job.trial, run.verdict.seeds)):
                    trial.user_attrs[f"confirmed_valid_{config.metric}"] = score
            study.add_trial(trial)
        if run.verdict:
            study.set_user_attr("confirmed_winner", run.verdict.winner)
