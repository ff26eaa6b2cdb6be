"""A run's tables, from its ledger."""

from collections.abc import Callable, Iterable

import pyarrow as pa

from msa_search.data.errors import InputError, suggest_name
from msa_search.data.metrics import get_metric_names
from msa_search.reports.schema import build_schema
from msa_search.search.output.run_rows import (
    TableRow,
    add_prefix,
    get_ablation_jobs,
    get_job_row,
    get_revealed_jobs,
    get_seed_job_row,
)
from msa_search.search.storage.run_state import RunState

_BEST_TABLE_ROW_COUNT = 10
_JOB_COLUMNS = ["state", "reason", "epochs", "best_epoch", "seconds", "precision"]
_COST_COLUMNS = [
    "inputs",
    "encoder",
    "peak_memory",
    "clips_per_second",
    "trainable",
    "total",
    "frame_seconds",
    "frame_parameters",
]
TableContent = tuple[list[str], Iterable[TableRow]]  # the columns, and the rows


def build_table(run: RunState, name: str) -> pa.Table:
    if name not in TABLE_BUILDERS:
        raise InputError(f"a run has no table {name!r}; {suggest_name(name, TABLE_BUILDERS)}")
    columns, rows = TABLE_BUILDERS[name](run)
    return pa.Table.from_pylist(list(rows), build_schema(columns, run.config.baseline))


def _get_score_columns(run: RunState, split: str = "valid") -> list[str]:
    return [f"{split}_{name}" for name in get_metric_names(run.config.label_scale)]


def _get_seed_job_columns(run: RunState) -> list[str]:
    return ["trial", "seed", *_JOB_COLUMNS, *_get_score_columns(run), *_get_score_columns(run, "test"), *_COST_COLUMNS]


def _build_trials_table(run: RunState) -> TableContent:
    rows = (get_job_row(job) | job.settings for job in run.trials)
    return ["trial", *_JOB_COLUMNS, *_get_score_columns(run), *run.config.space], rows


def _build_best_table(run: RunState) -> TableContent:
    rows = [
        get_job_row(job) | job.settings | {"rank": rank}
        for rank, job in enumerate(run.get_ranked_trials()[:_BEST_TABLE_ROW_COUNT], 1)
    ]
    return ["rank", "trial", "state", "best_epoch", *_get_score_columns(run), *run.config.space], rows


def _build_epochs_table(run: RunState) -> TableContent:
    loss_columns = dict.fromkeys(f"loss_{name}" for job in run.trials for epoch in job.epochs for name in epoch.losses)
    rows = (
        {"trial": job.trial, "epoch": epoch.epoch, "seconds": epoch.seconds}
        | add_prefix("loss", epoch.losses)
        | add_prefix("valid", epoch.valid)
        for job in run.trials
        for epoch in job.epochs
    )
    return ["trial", "epoch", "seconds", *loss_columns, *_get_score_columns(run)], rows


def _build_seeds_table(run: RunState) -> TableContent:
    revealed_jobs, obsolete_jobs = get_revealed_jobs(run), run.get_obsolete_jobs()
    seed_jobs = [job for job in run.jobs.values() if job.purpose == "confirmation" and job not in obsolete_jobs]
    rows = (get_seed_job_row(run, job, include_test=job in revealed_jobs) for job in seed_jobs)
    return _get_seed_job_columns(run), rows


def _build_ablations_table(run: RunState) -> TableContent:
    rows = (
        get_seed_job_row(run, job, include_test=True) | {"table": row.table, "variant": row.name}
        for row, job in get_ablation_jobs(run)
    )
    return ["table", "variant", *_get_seed_job_columns(run)], rows


def _build_predictions_table(run: RunState) -> TableContent:
    rows: list[TableRow] = []
    for variant, job in [
        *((None, job) for job in get_revealed_jobs(run)),
        *((row.name, job) for row, job in get_ablation_jobs(run)),
    ]:
        if run.clips and job.outcome:
            for split, values in job.outcome.predictions.items():
                job_columns = {"trial": job.trial, "variant": variant, "seed": job.seed, "split": split}
                for clip_id, label, value in zip(run.clips.ids[split], run.clips.labels[split], values, strict=True):
                    rows.append(job_columns | {"id": clip_id, "label": label, "prediction": value})
    return ["trial", "variant", "seed", "split", "id", "label", "prediction"], rows


def _build_diagnostics_table(run: RunState) -> TableContent:
    """Uses the winner's best seed. Columns are not comparable across seeds, so they are not averaged."""
    job = run.best_winner_job
    rows: list[TableRow] = []
    if job and job.outcome:
        for name, values in job.outcome.diagnostics.items():
            for column, value in enumerate(values, 1):
                rows.append({"trial": job.trial, "seed": job.seed, "row": name, "column": column, "value": value})
    return ["trial", "seed", "row", "column", "value"], rows


TABLE_BUILDERS: dict[str, Callable[[RunState], TableContent]] = {
    "trials": _build_trials_table,
    "best": _build_best_table,
    "epochs": _build_epochs_table,
    "seeds": _build_seeds_table,
    "ablations": _build_ablations_table,
    "predictions": _build_predictions_table,
    "diagnostics": _build_diagnostics_table,
}
