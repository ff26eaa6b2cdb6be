"""Writes report.html and the papers' tables, for one run or for a comparison of several."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined
from plotly.offline import get_plotlyjs

from msa_search.data.filesystem import write_text
from msa_search.data.formatting import METRIC_TITLES, describe_training_copies, format_count, format_score
from msa_search.reports.figures import build_figures
from msa_search.reports.recommendations import get_recommendations
from msa_search.reports.renderers import RENDERERS, Table, to_spans
from msa_search.reports.run_results import RunResults
from msa_search.reports.score_tables import build_ablation_tables, build_result_tables
from msa_search.reports.summary_tables import (
    build_confirmation_table,
    build_cost_table,
    build_leaderboard_table,
    build_settings_table,
)

_MANIFEST_FILE_NAME = ".written"  # lists the previous report's table files, so that user files are never removed


def build_report(directories: Sequence[Path], output_directory: Path) -> None:
    runs = [RunResults(directory) for directory in directories]
    if len({run.name for run in runs}) < len(runs):
        for number, run in enumerate(runs, 1):
            run.name += f" ({number})"
    tables = build_result_tables(runs)
    for number, run in enumerate(runs, 1):
        run_tables = [
            *build_confirmation_table(run),
            *build_settings_table(run),
            *build_ablation_tables(run),
            *build_leaderboard_table(run),
        ]
        has_multiple_runs = len(runs) > 1
        tables += [
            replace(table, name=f"{table.name}-{number}", caption=f"{run.name}: {table.caption}")
            if has_multiple_runs
            else table
            for table in run_tables
        ]
    tables += build_cost_table(runs)
    _write_tables(tables, output_directory / "tables")
    environment = Environment(
        loader=PackageLoader("msa_search.reports", "."), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    figures = build_figures(runs[0]) if len(runs) == 1 else []
    page = environment.get_template("report.html.jinja").render(
        runs=runs,
        tables=tables,
        figures=figures,
        plotly_js=get_plotlyjs() if figures else "",
        format_status_lines=_format_status_lines,
        get_recommendations=get_recommendations,
        to_spans=to_spans,
    )
    write_text(output_directory / "report.html", page)


def _write_tables(tables: list[Table], directory: Path) -> None:
    texts = {
        directory / f"{table.name}{suffix}": render_table(table)
        for table in tables
        for suffix, render_table in RENDERERS.items()
    }
    for path, text in texts.items():
        write_text(path, text)
    manifest_path = directory / _MANIFEST_FILE_NAME
    previous_names = manifest_path.read_text(encoding="utf-8").splitlines() if manifest_path.exists() else []
    for path in directory.glob("*"):
        if path.name in previous_names and path not in texts:  # stale, such as a previous winner's ablations
            path.unlink(missing_ok=True)
    write_text(manifest_path, "".join(f"{path.name}\n" for path in texts))


def _format_status_lines(run: RunResults) -> list[str]:
    """The verdict, followed by its caveats."""
    if run.ranked_trials.empty:
        return ["No trial has a score." if run.facts.is_search_finished else "No trial has finished with a score yet."]
    best_row = run.ranked_trials.iloc[0]
    score = f"{METRIC_TITLES[run.facts.metric]} {format_score(run.facts.metric, best_row[run.score_column])}"
    best_summary = f"{run.facts.trial_names[best_row.trial]} leads, with validation {score}."
    copy_counts = run.facts.data.training_copies
    warnings = [describe_training_copies(copy_counts)] if copy_counts else []
    if run.facts.verdict is None:
        return [f"Provisional: {best_summary}", "It is not confirmed over seeds, so no test score is shown.", *warnings]
    test_view_count = run.facts.test_evaluation_count
    lines = [run.facts.verdict.text, *warnings, *run.facts.ablation_notes]
    if test_view_count:
        lines.append(
            f"This run's test scores have been shown {'once' if test_view_count == 1 else f'{test_view_count} times'}."
        )
    if not run.facts.verdict.is_current:
        lines.append(
            f"This verdict is from {format_count(run.facts.verdict.trial_count, 'trial')}, and the run continued. "
            f"Provisional: {best_summary}"
        )
    return lines
