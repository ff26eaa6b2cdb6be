"""Tables of finalists, settings, best trials and cost."""

from collections.abc import Sequence

import pandas as pd

from msa_search.data.formatting import METRIC_TITLES, MISSING_VALUE, format_count, format_score, format_value
from msa_search.reports.renderers import Cell, Span, Table
from msa_search.reports.run_results import RunResults, to_floats
from msa_search.reports.score_tables import get_named_groups, get_row_labels
from msa_search.reports.statistics import SampleStats

_MAX_LEADERBOARD_ROWS = 10


def _format_nullable_score(metric: str, value: float) -> str:
    return MISSING_VALUE if pd.isna(value) else format_score(metric, value)


def build_confirmation_table(run: RunResults) -> list[Table]:
    if run.facts.verdict is None:
        return []
    metric, title, rows = run.facts.metric, METRIC_TITLES[run.facts.metric], list[list[Cell]]()
    for trial in run.facts.verdict.finalists:
        seed_jobs, is_winner = run.get_seed_jobs(trial), trial == run.facts.verdict.winner
        rows.append(
            [
                [Span(run.facts.trial_names[trial] + (" (winner)" if is_winner else ""), is_winner)],
                _format_nullable_score(metric, run.trials[run.score_column][trial]),
                f"{len(seed_jobs)} of {len(run.facts.verdict.seeds)}",
                *(
                    SampleStats.from_values(to_floats(seed_jobs[f"{split}_{metric}"])).format_mean(metric)
                    for split in ("valid", "test")
                ),
            ]
        )
    header = ["Finalist", f"Search {title}", "Seeds", f"Validation {title}", f"Test {title}"]
    caption = f"The finalists of {run.facts.title} on {run.facts.data.title}, retrained on new seeds."
    note = (
        "The search's score is the best of many on one seed, so it is optimistic. The validation mean picks the winner."
    )
    return [Table("confirmation", caption, header, rows, notes=[note])]


def build_settings_table(run: RunResults) -> list[Table]:
    facts, rows = run.facts, list[list[Cell]]()
    changed_names = [name for name, value in facts.best_settings.items() if value != facts.baseline[name]]
    names = list(dict.fromkeys([*facts.space, *facts.departures, *changed_names]))
    if run.facts.best_trial is None or not names:
        return []
    has_baseline = bool(run.facts.departures and facts.space)
    for name in names:
        best_value = run.trials[name][run.facts.best_trial] if name in facts.space else facts.best_settings[name]
        best_value = (
            "off"
            if pd.isna(best_value)
            else format_value(best_value.item() if hasattr(best_value, "item") else best_value)
        )
        row = [
            name,
            run.facts.range_texts.get(name, "by encoder" if name in changed_names else "fixed"),
            format_value(facts.preset[name]),
        ]
        rows.append([*row, *([format_value(facts.baseline[name])] if has_baseline else []), best_value])
    best_title = "Winner" if run.facts.verdict else "Provisional best"
    header = [
        "Setting",
        "Searched",
        "Paper" if run.facts.has_paper else "Preset",
        *(["Baseline"] if has_baseline else []),
        f"{best_title} ({run.facts.trial_names[run.facts.best_trial]})",
    ]
    return [Table("settings", f"The best settings of {facts.title} on {run.facts.data.title}.", header, rows, 2)]


def build_leaderboard_table(run: RunResults) -> list[Table]:
    metrics = list(dict.fromkeys([run.facts.metric, "mae", "corr"]))
    rows: list[list[Cell]] = [
        [
            run.facts.trial_names[row["trial"]],
            row["state"],
            f"{row['best_epoch']} of {row['epochs']}",
            *(_format_nullable_score(metric, row[f"valid_{metric}"]) for metric in metrics),
        ]
        for row in run.ranked_trials.head(_MAX_LEADERBOARD_ROWS).to_dict("records")
    ]
    header = ["Trial", "State", "Best epoch", *(f"Validation {METRIC_TITLES[metric]}" for metric in metrics)]
    caption = f"The best of {format_count(len(run.trials), 'trial')} on {run.facts.data.title}, on one seed."
    return [Table("leaders", caption, header, rows, 2)] if rows else []


def _format_inference_speed(seed_jobs: pd.DataFrame) -> str:
    if seed_jobs[["clips_per_second", "frame_seconds"]].isna().any(axis=None):
        return MISSING_VALUE
    clips_per_second = 1 / (1 / seed_jobs.clips_per_second.mean() + seed_jobs.frame_seconds.mean())
    return f"{clips_per_second:,.0f}" if clips_per_second >= 10 else f"{clips_per_second:.2g}"


def build_cost_table(runs: Sequence[RunResults]) -> list[Table]:
    rows: list[list[Cell]] = [
        [
            *get_row_labels(name, seed_jobs)[:3],
            run.facts.data.title,
            f"{seed_jobs.seconds.sum() / seed_jobs.epochs.sum():.2f}",
            f"{seed_jobs.peak_memory.max() / 1e9:.2f}",
            _format_inference_speed(seed_jobs),
            f"{seed_jobs.trainable.iloc[0]:,}",
            MISSING_VALUE
            if seed_jobs.frame_parameters.isna().any()
            else f"{(seed_jobs.total + seed_jobs.frame_parameters).iloc[0]:,}",
        ]
        for run in runs
        for name, seed_jobs in get_named_groups([run], runs).items()
    ]
    header = ["Model", "Inputs", "Text encoder", "Data", "Epoch (s)", "Peak memory (GB)", "Inference (clips/s)"]
    machines = dict.fromkeys(machine for run in runs if run.get_result_groups() for machine in run.facts.machines)
    note = f"Measured during confirmation, on {'; '.join(machines)}. An epoch includes its validation."
    frame_parameters = [seed_jobs.frame_parameters for run in runs for seed_jobs in run.get_result_groups().values()]
    if any(column.isna().any() for column in frame_parameters):
        note += " A dash means that the vision encoder's cost was not recorded; resuming the run adds it."
    if any(column.sum() for column in frame_parameters):
        note += " Inference and parameters include the vision encoder, which training runs once, before its epochs."
    return [Table("cost", "Cost.", [*header, "Trainable", "Parameters"], rows, 4, [note])] if rows else []
