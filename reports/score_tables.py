"""Tables of test scores, in the format of multimodal sentiment analysis papers."""

import csv
import math
from collections.abc import Callable, Mapping, Sequence
from importlib.resources import files

import pandas as pd

from msa_search.data.formatting import (
    METRIC_TITLES,
    MISSING_VALUE,
    describe_training_copies,
    format_score,
    format_value,
)
from msa_search.data.metrics import is_lower_better, to_sort_key
from msa_search.reports.renderers import Cell, Span, Table
from msa_search.reports.run_results import RunResults, to_floats
from msa_search.reports.statistics import SampleStats

Columns = Mapping[str, Sequence[str]]  # each title's metrics; two are shown as Has0 / Non0
_SCORE_TITLES = {"test": "Test scores", "valid": "Validation scores (there is no test split)"}
_LABEL_HEADERS = ["Model", "Inputs", "Text encoder", "Seeds"]


def _get_score_columns(run: RunResults) -> Columns:
    def build_columns(*metrics: str) -> Columns:
        return {f"{METRIC_TITLES[metric]} {'↓' if is_lower_better(metric) else '↑'}": [metric] for metric in metrics}

    if run.facts.label_scale is None:
        return build_columns("mae", "mse", "corr")
    if run.facts.label_scale == "sims":
        return build_columns("acc5", "acc3", "acc2", "f1", "mae", "corr")
    pairs = {"Acc-2 (Has0/Non0) ↑": ["acc2_has0", "acc2_non0"], "F1 (Has0/Non0) ↑": ["f1_has0", "f1_non0"]}
    return {**build_columns("acc7"), **pairs, **build_columns("mae", "corr")}


def get_row_labels(name: str, seed_jobs: pd.DataFrame) -> list[Cell]:
    if seed_jobs.empty:
        return [name, MISSING_VALUE, MISSING_VALUE, "0"]
    return [name, seed_jobs.inputs.iloc[0], seed_jobs.encoder.iloc[0].rpartition("/")[2], str(len(seed_jobs))]


def _join_spans(parts: list[Span]) -> list[Span]:
    return [span for part in parts for span in (Span(" / "), part)][1:]


def _build_score_rows(
    groups: Mapping[str, pd.DataFrame], split: str, columns: Columns, format_stats: Callable[[SampleStats, str], str]
) -> list[list[Cell]]:
    """A row for each group of seed jobs. Each metric's best mean is bold, as is any mean that rounds to it."""
    rows = [get_row_labels(name, seed_jobs) for name, seed_jobs in groups.items()]
    for metrics in columns.values():
        cells: list[list[Span]] = [[] for _ in rows]
        for metric in metrics:
            group_stats = [
                SampleStats.from_values(to_floats(seed_jobs[f"{split}_{metric}"])) for seed_jobs in groups.values()
            ]
            best_mean = min((stats.mean for stats in group_stats), key=lambda mean: to_sort_key(metric, mean))
            for cell, stats in zip(cells, group_stats, strict=True):
                is_best = (
                    len(rows) > 1
                    and not math.isnan(best_mean)
                    and format_score(metric, stats.mean) == format_score(metric, best_mean)
                )
                cell.append(Span(format_stats(stats, metric), is_best))
        for row, cell in zip(rows, cells, strict=True):
            row.append(_join_spans(cell))
    return rows


def _get_row_name(name: str, run: RunResults, all_runs: Sequence[RunResults]) -> str:
    return f"{name} [{run.name}]" if len(all_runs) > 1 else name


def get_named_groups(runs: Sequence[RunResults], all_runs: Sequence[RunResults]) -> dict[str, pd.DataFrame]:
    """The seed jobs of `runs` by row name."""
    return {
        _get_row_name(name, run, all_runs): seed_jobs
        for run in runs
        for name, seed_jobs in run.get_result_groups().items()
    }


def _get_run_notes(runs: Sequence[RunResults]) -> list[str]:
    """Table notes on non-standard settings, modified models and duplicated training clips."""
    notes = []
    for run in runs:
        suffix, title = f" of {run.name}" if len(runs) > 1 else "", run.facts.title
        if run.facts.departures:
            notes.append(
                f"The {'baseline' if run.facts.space else 'configuration'}{suffix} differs from the "
                f"{'paper’s settings' if run.facts.has_paper else 'preset'} in: "
                f"{', '.join(f'{name} = {format_value(value)}' for name, value in run.facts.departures.items())}."
            )
        notes += [
            f"{modified_title} has other components than the published {title}."
            for modified_title in run.facts.modified_titles
        ]
        if copy_counts := run.facts.data.training_copies:
            notes.append(describe_training_copies(copy_counts))
    return list(dict.fromkeys(notes))


def build_result_tables(all_runs: Sequence[RunResults]) -> list[Table]:
    """Runs share a table when they share a test split and its metrics."""
    runs_by_split: dict[tuple[str, str | None], list[RunResults]] = {}
    for run in (run for run in all_runs if run.get_result_groups()):
        runs_by_split.setdefault((run.facts.data.split_key, run.facts.label_scale), []).append(run)
    tables = []
    for number, runs in enumerate(runs_by_split.values(), 1):
        first_run, groups = runs[0], get_named_groups(runs, all_runs)
        suffix = f"-{number}" if len(runs_by_split) > 1 else ""
        columns, caption = (
            _get_score_columns(first_run),
            f"{_SCORE_TITLES[first_run.score_split]} on {first_run.facts.data.title}",
        )
        header, notes = [*_LABEL_HEADERS, *columns], _get_run_notes(runs)
        rows = _build_score_rows(groups, first_run.score_split, columns, SampleStats.format_mean)
        ensemble_rows = [row for run in runs for row in _build_ensemble_rows(run, all_runs, columns)]
        if ensemble_rows:
            notes.append("An ensemble row scores the mean of the seeds' predictions. It is never in bold.")
        results_table = Table(
            f"results{suffix}",
            f"{caption}: mean ± standard deviation over seeds.",
            header,
            rows + ensemble_rows,
            3,
            notes,
        )
        if corpus := first_run.facts.data.published_corpus:
            results_table.separator_index = len(results_table.rows)
            results_table.rows += _read_published_rows(corpus, columns)
            results_table.notes = [
                *notes,
                "Published rows are copied from Tables 3 to 7 of the MISA-GMC paper, and from the VG-TPT paper. "
                "Bold marks the best of the rows measured here.",
            ]
        tables.append(results_table)
        if any(len(seed_jobs) > 1 for seed_jobs in groups.values()):
            caption += ": 95% intervals of the mean over seeds."
            tables.append(
                Table(
                    f"intervals{suffix}",
                    caption,
                    header,
                    _build_score_rows(groups, first_run.score_split, columns, SampleStats.format_interval),
                    3,
                )
            )
    return tables


def _build_ensemble_rows(run: RunResults, all_runs: Sequence[RunResults], columns: Columns) -> list[list[Cell]]:
    """One row, or none if the winner has a single seed."""
    verdict = run.facts.verdict
    if verdict is None or not verdict.ensemble_scores:
        return []
    name = _get_row_name(f"{verdict.row_names[verdict.winner]}, ensemble", run, all_runs)
    cells = (
        _join_spans(
            [
                Span(format_score(metric, verdict.ensemble_scores.get(f"{run.score_split}_{metric}")))
                for metric in metrics
            ]
        )
        for metrics in columns.values()
    )
    return [[*get_row_labels(name, run.get_seed_jobs(verdict.winner)), *cells]]


def _read_published_rows(corpus: str, columns: Columns) -> list[list[Cell]]:
    lines = files("msa_search.reports").joinpath("published.csv").read_text(encoding="utf-8").splitlines()
    return [
        [
            f"{row['model']} (published{', ' if row['caveat'] else ''}{row['caveat']})",
            row["inputs"],
            "BERT",
            row["seeds"] or MISSING_VALUE,
            *(_join_spans([Span(row[metric] or MISSING_VALUE) for metric in metrics]) for metrics in columns.values()),
        ]
        for row in csv.DictReader(lines)
        if row["corpus"] == corpus
    ]


def build_ablation_tables(run: RunResults) -> list[Table]:
    tables = []
    for title, jobs in run.ablations.groupby("table", sort=False):
        complete_jobs = jobs[jobs.state == "complete"]
        common_seeds = [
            seed
            for seed, seed_jobs in complete_jobs.groupby("seed")
            if len(seed_jobs) == complete_jobs.variant.nunique()
        ]
        common_jobs = complete_jobs[complete_jobs.seed.isin(common_seeds)]
        groups = {name: common_jobs[common_jobs.variant == name] for name in jobs.variant.unique()}
        notes = [
            f"Each row changes {run.facts.title}’s winner (trial {run.facts.best_trial}), "
            "and is retrained without tuning."
        ]
        if baseline_variants := list(dict.fromkeys(jobs.variant[jobs.trial != run.facts.best_trial])):
            notes.append(
                "These start from the untuned baseline, so they are not comparable with the rest: "
                f"{'; '.join(baseline_variants)}."
            )
        if incomplete_variants := list(jobs.variant[jobs.state != "complete"].unique()):
            notes.append(
                f"Only seeds that every row completed are counted. Incomplete: {'; '.join(incomplete_variants)}."
            )
        notes += run.facts.ablation_notes
        caption = (
            f"{title}: {_SCORE_TITLES[run.score_split].lower()} on {run.facts.data.title}, "
            "mean ± standard deviation over seeds."
        )
        rows = _build_score_rows(groups, run.score_split, _get_score_columns(run), SampleStats.format_mean)
        name = f"ablation-{title.lower().replace(' ', '-')}"
        tables.append(
            Table(name, caption, [*_LABEL_HEADERS, *_get_score_columns(run)], rows, 3, notes + _get_run_notes([run]))
        )
    return tables
