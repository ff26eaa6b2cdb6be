"""A run's results as rows. Test scores are computed only in this module, and only after a verdict."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from msa_search.data.metrics import compute_metrics
from msa_search.models.settings import FRAME_STREAM
from msa_search.reports.statistics import format_verdict
from msa_search.search.config.options import get_resume_command
from msa_search.search.hpo.phases import AblationPhase
from msa_search.search.storage.records import AblationRow
from msa_search.search.storage.run_state import BASELINE_TRIAL, Job, RunState, get_job_name

TableRow = dict[str, Any]


def add_prefix(prefix: str, values: Mapping[str, float]) -> TableRow:
    return {f"{prefix}_{name}": value for name, value in values.items()}


def get_job_row(job: Job) -> TableRow:
    return {
        "trial": job.trial,
        "state": job.state,
        "reason": job.reason or None,
        "epochs": len(job.epochs),
        "best_epoch": job.best.epoch if job.best else None,
        "seconds": job.seconds,
        "precision": job.environment.precision if job.environment else None,
        **add_prefix("valid", job.best.valid if job.best else {}),
    }


def get_revealed_jobs(run: RunState) -> list[Job]:
    """The confirmation jobs whose test scores may be shown: the winner's and the baseline's."""
    return [run.jobs[name] for name in run.verdict.revealed] if run.verdict else []


def get_ablation_seeds(run: RunState) -> list[int]:
    """The verdict's seeds on which every row has a job, so that all rows are compared on the same ones."""
    rows, seeds = (run.ablation.rows, run.verdict.seeds) if run.ablation and run.verdict else ([], [])
    return [seed for seed in seeds if all(get_job_name(row.trial, seed, row.changes) in run.jobs for row in rows)]


def get_ablation_jobs(run: RunState) -> Iterator[tuple[AblationRow, Job]]:
    seeds = get_ablation_seeds(run)
    for row in run.ablation.rows if run.ablation else ():
        yield from ((row, run.jobs[get_job_name(row.trial, seed, row.changes)]) for seed in seeds)


def get_ablation_notes(run: RunState) -> list[str]:
    """Notes on the rows and seeds that are missing from the ablation tables, with the reasons."""
    if not run.ablations or run.verdict is None:
        return []
    command = get_resume_command(run.directory, AblationPhase.command)
    if run.ablation is None:
        previous_winner = run.get_trial_name(run.ablations[-1].winner)
        return [
            f"The ablations are of an earlier winner ({previous_winner}), and are not shown; "
            f"for this one, run {command}."
        ]
    notes = [f"Ablation not run, as {reason}: {name}." for name, reason in run.ablation.skipped.items()]
    if missing_seeds := [str(seed) for seed in run.verdict.seeds if seed not in get_ablation_seeds(run)]:
        seeds = ", ".join(missing_seeds)
        notes.append(f"The ablation tables omit seeds that are missing from some rows ({seeds}); run {command}.")
    names_by_job: dict[tuple[str, str], list[str]] = defaultdict(list)
    for row in run.ablation.rows:
        names_by_job[row.table, get_job_name(row.trial, 0, row.changes)].append(row.name)
    return notes + [
        f"These ablation rows are one model, given the winner's other settings: {'; '.join(variant_names)}."
        for variant_names in names_by_job.values()
        if len(variant_names) > 1
    ]


def compute_test_scores(run: RunState, job: Job) -> dict[str, float]:
    if run.clips is None or job.outcome is None or "test" not in run.clips.labels:
        return {}
    return compute_metrics(run.config.label_scale, run.clips.labels["test"], job.outcome.predictions["test"])


def compute_ensemble_scores(run: RunState) -> dict[str, float]:
    """The scores of the mean prediction of the winner's seeds, as `valid_*` and `test_*`. Empty for a single seed."""
    jobs = run.get_seed_jobs(run.verdict.winner, run.verdict.seeds) if run.verdict else []
    outcomes = [job.outcome for job in jobs if job.outcome]
    scores: dict[str, float] = {}
    for split, labels in run.clips.labels.items() if run.clips and len(outcomes) > 1 else ():
        predictions = np.mean([outcome.predictions[split] for outcome in outcomes], axis=0)
        scores |= add_prefix(split, compute_metrics(run.config.label_scale, labels, predictions))
    return scores


def get_seed_job_row(run: RunState, job: Job, include_test: bool) -> TableRow:
    row = get_job_row(job) | {"seed": job.seed, "encoder": run.get_settings(job)["text.encoder"]}
    if job.outcome:
        row |= job.outcome.cost | {"inputs": "+".join(name[0].upper() for name in ["text", *job.outcome.inputs])}
        row |= _get_frame_cost(run, run.config.streams if job.outcome.streams is None else job.outcome.streams)
    return row | add_prefix("test", compute_test_scores(run, job) if include_test else {})


def _get_frame_cost(run: RunState, streams: Sequence[str]) -> TableRow:
    """Zero for a job that reads no frames, and null if its vision encoder was not recorded."""
    encoders = [run.session.frame_encoders.get(stream) for stream in streams if stream.startswith(FRAME_STREAM)]
    recorded_encoders = list(filter(None, encoders))
    if len(recorded_encoders) < len(encoders):
        return {}
    return {
        "frame_seconds": sum(encoder.seconds_per_clip for encoder in recorded_encoders),
        "frame_parameters": sum(encoder.parameters for encoder in recorded_encoders),
    }


def format_run_verdict(run: RunState) -> str | None:
    if (verdict := run.verdict) is None:
        return None
    metric, has_test_split = run.config.metric, "test" in run.config.data.sizes
    winner, baseline = (
        {
            job.seed or 0: compute_test_scores(run, job)[metric] if has_test_split else job.score
            for job in get_revealed_jobs(run)
            if job.trial == trial
        }
        for trial in (verdict.winner, BASELINE_TRIAL)
    )
    text = format_verdict(
        metric,
        None if verdict.winner == BASELINE_TRIAL else verdict.winner,
        winner,
        baseline,
        is_single_trial=verdict.trials == 1,
        has_test_split=has_test_split,
    )
    for trial in verdict.finalists:
        jobs = [run.jobs[get_job_name(trial, seed)] for seed in verdict.seeds]
        if unscored_job := next((job for job in jobs if job.state != "running" and not job.has_score), None):
            cause = f"{unscored_job.state} ({unscored_job.reason})" if unscored_job.reason else "has no score"
            remedy = "; --retry-failed runs it again" if unscored_job.state == "failed" else ""
            text += f" Trial {trial} could not win, as its seed {unscored_job.seed} {cause}{remedy}."
    return text
