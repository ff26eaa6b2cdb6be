"""Warm-starts a new run by importing each trial of a parent run that lies in the new run's space."""

from collections import defaultdict
from collections.abc import Iterator

from msa_search.data.errors import InputError
from msa_search.data.metrics import find_best_index
from msa_search.models.settings import Value
from msa_search.search.config.conditional_space import ConditionalSpace, Draw
from msa_search.search.config.search_config import SearchConfig
from msa_search.search.config.space import contains_value
from msa_search.search.storage.records import Ended, Origin, Queued, Record, Started
from msa_search.search.storage.run_state import BASELINE_TRIAL, Job, RunState, get_job_name


def import_trials(
    parent_run: RunState | None, config: SearchConfig, conditional_space: ConditionalSpace
) -> tuple[Origin | None, list[Record]]:
    """The origin and initial records of the new ledger. Trial 0 is the new baseline, even if it is not imported."""
    if parent_run is None:
        return None, []
    if changes := parent_run.config.describe_incompatibilities(config):
        raise InputError(
            f"--from {parent_run.directory}: its scores are not comparable with this search's:",
            *(f"  {change}" for change in changes),
            "Undo the change, or omit --from.",
        )
    baseline = conditional_space.get_baseline_draw()
    imported_trials: list[tuple[Draw, Job | None]] = [(baseline, None)]
    seen_draws, skip_reasons = set[frozenset[tuple[str, Value]]](), []
    has_same_pruning = config.prune and config.metric == parent_run.config.metric
    importable_states = ("complete", "diverged", "pruned") if has_same_pruning else ("complete", "diverged")
    for job in (job for job in parent_run.trials if job.state in importable_states):
        values = {**config.paper, **parent_run.get_settings(job)}
        if values["text.encoder"] not in config.depths:
            skip_reasons.append(f"its trial {job.trial} has text.encoder = {values['text.encoder']}")
            continue
        settings = conditional_space.build_settings(values)
        draw, inactive = conditional_space.select_active(values), settings.switched_off(config.facts)
        expected_values = config.get_values(draw)
        if config.is_case_changed(values) == config.is_case_changed(expected_values):
            values["text.lowercase"] = expected_values["text.lowercase"]
        mismatched_names = [
            name
            for name in config.baseline
            if name not in inactive and values[name] != expected_values[name] and name not in config.space
        ]
        if settings.inputs(parent_run.config.facts) != settings.inputs(config.facts):
            raise InputError(f"--from {parent_run.directory}: it read other features than this search; omit --from")
        out_of_range_names = [
            name for name in draw if draw != baseline and not contains_value(config.space[name], draw[name])
        ]
        if mismatched_names or out_of_range_names:
            skip_reasons.append(
                f"its trial {job.trial} has {(name := [*mismatched_names, *out_of_range_names][0])} = {values[name]}"
            )
        elif draw == baseline:
            imported_trials[BASELINE_TRIAL] = imported_trials[BASELINE_TRIAL] if job.state == "pruned" else (draw, job)
        elif frozenset(draw.items()) not in seen_draws:
            seen_draws.add(frozenset(draw.items()))
            imported_trials.append((draw, job))
    if not any(job for _, job in imported_trials):
        reason = skip_reasons[0] if skip_reasons else "none has finished"
        raise InputError(
            f"--from {parent_run.directory}: none of its trials lies in this space ({reason}); "
            "search over that setting too, or omit --from"
        )
    records: list[Record] = []
    seed_jobs: dict[int, list[Job]] = defaultdict(list)
    for job in (job for job in parent_run.jobs.values() if job.purpose == "confirmation" and job.has_score):
        # Predictions are from the best epoch by the parent run's metric. Retrain if `config.metric` selects another.
        if job.epochs[find_best_index(config.metric, [epoch.valid[config.metric] for epoch in job.epochs])] is job.best:
            seed_jobs[job.trial].append(job)
    for trial, (draw, parent_job) in enumerate(imported_trials):
        records.append(Queued(job=get_job_name(trial), purpose="search", trial=trial, settings=draw))
        if parent_job:
            records += _iter_result_records(parent_job, get_job_name(trial))
            for seed_job in seed_jobs[parent_job.trial]:
                name = get_job_name(trial, seed_job.seed)
                records.append(Queued(job=name, purpose="confirmation", trial=trial, seed=seed_job.seed, settings={}))
                records += _iter_result_records(seed_job, name)
    return Origin(
        folder=str(parent_run.directory.resolve()), trials=len(imported_trials), looks=parent_run.test_evaluation_count
    ), records


def _iter_result_records(job: Job, name: str) -> Iterator[Record]:
    yield Started(job=name, attempt=1)
    if job.environment:
        yield job.environment.model_copy(update={"job": name})
    yield from (epoch.model_copy(update={"job": name}) for epoch in job.epochs)
    yield Ended.model_validate({"job": name, "state": job.state, "reason": job.reason, "outcome": job.outcome})
