"""The report's figures, as Plotly's plain JSON."""

import html
import math
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from msa_search.data.formatting import METRIC_TITLES, format_count, format_value
from msa_search.data.metrics import is_fraction, is_lower_better, to_classes
from msa_search.reports.importance import compute_effects, get_min_trial_count
from msa_search.reports.run_facts import NumericRange
from msa_search.reports.run_results import RunResults, to_floats

Json = dict[str, Any]
_BLUE, _ORANGE, _GREY = "#2563eb", "#ea580c", "#a8b1bf"
_BLUE_COLOR_SCALE = [[0, "#f3f7ff"], [1, "#1e40af"]]
_MAX_POINTS, _MAX_LINES, _MAX_HIGHLIGHTED_LINES = 500, 100, 5  # per figure


@dataclass(frozen=True)
class Figure:
    title: str
    caption: str
    plots: list[Json]  # each has `data` and `layout`
    size: str = "half"  # a CSS class: "half" or "full" page width, or a "grid" of small plots


def build_figures(run: RunResults) -> list[Figure]:
    builders = (
        _build_progress_figure,
        _build_curves_figure,
        _build_importance_figure,
        _build_slice_figure,
        _build_parallel_coordinates,
        _build_confusion_matrix,
        _build_heat_map,
    )
    return [figure for build in builders if len(run.ranked_trials) for figure in build(run)]


def _escape_text(value: object) -> str:
    return html.escape(format_value(value), quote=False)  # Plotly parses HTML tags in its labels


def _round_values(values: Any) -> list[float | None]:
    return [float(f"{value:.5g}") if math.isfinite(value) else None for value in values]


def _get_scores(run: RunResults, rows: pd.DataFrame) -> list[float | None]:
    return _round_values(np.array(to_floats(rows[run.score_column])) * (100 if is_fraction(run.facts.metric) else 1))


def _build_axis(title: str, **overrides: Any) -> Json:
    return {
        "title": {"text": _escape_text(title)},
        "automargin": True,
        "zeroline": False,
        "gridcolor": "#eceff3",
        **overrides,
    }


def _build_score_axis(run: RunResults) -> Json:
    return _build_axis(f"Validation {METRIC_TITLES[run.facts.metric]}")


def _sample_trials(run: RunResults, max_count: int) -> tuple[pd.DataFrame, str]:
    """At most `max_count` trials: the best, and evenly spaced ranks of the rest. Also returns a caption note."""
    trials, top_count = run.ranked_trials, max_count // 5
    if len(trials) <= max_count:
        return trials, ""
    sampled_indices = np.linspace(top_count, len(trials) - 1, max_count - top_count).astype(int)
    note = f" Shown: the best {top_count}, and {max_count - top_count} spread over the rest."
    return trials.iloc[[*range(top_count), *sampled_indices]], note


def _build_scatter_traces(run: RunResults, rows: pd.DataFrame, x: pd.Series) -> list[Json]:
    non_baseline_mask = rows.trial != run.facts.baseline_trial
    groups = [
        ("pruned", non_baseline_mask & (rows.state == "pruned"), _GREY),
        ("complete", non_baseline_mask & (rows.state == "complete"), _BLUE),
    ]
    return [
        {
            "name": name,
            "mode": "markers",
            "x": x[rows.index[mask]].tolist(),
            "y": _get_scores(run, rows[mask]),
            "text": [run.facts.trial_names[trial] for trial in rows.trial[mask]],
            "marker": {"color": color, "size": 7, "opacity": 0.85},
        }
        for name, mask, color in [
            *groups,
            (run.facts.trial_names[run.facts.baseline_trial], ~non_baseline_mask, _ORANGE),
        ]
        if mask.any()
    ]


def _build_progress_figure(run: RunResults) -> Iterator[Figure]:
    elapsed = run.trials.seconds.cumsum()
    unit, seconds_per_unit = ("minutes", 60) if elapsed.iloc[-1] > 300 else ("seconds", 1)
    elapsed, chronological_trials = (elapsed / seconds_per_unit).round(2), run.ranked_trials.sort_index()
    aggregation = "cummin" if is_lower_better(run.facts.metric) else "cummax"
    running_best = chronological_trials.assign(
        **{run.score_column: chronological_trials[run.score_column].agg(aggregation)}
    )
    line = {"name": "best so far", "mode": "lines", "line": {"shape": "hv", "color": "#111827", "width": 1.5}}
    rows, sampling_note = _sample_trials(run, _MAX_POINTS)
    data = [
        line | {"x": elapsed[running_best.index].tolist(), "y": _get_scores(run, running_best)},
        *_build_scatter_traces(run, rows, elapsed),
    ]
    layout = {"xaxis": _build_axis(f"Training time, summed over trials ({unit})"), "yaxis": _build_score_axis(run)}
    yield Figure("Progress", f"Each trial at its best epoch.{sampling_note}", [{"data": data, "layout": layout}])


def _group_trials(run: RunResults) -> tuple[list[tuple[str, list[int], Json]], str]:
    """The name, trials and line style of each group in z-order, and the sampling note for the caption."""
    rows, sampling_note = _sample_trials(run, _MAX_LINES)
    trials = [int(trial) for trial in rows.trial if trial != run.facts.baseline_trial]
    groups = [
        ("other trials", trials[_MAX_HIGHLIGHTED_LINES:], {"color": _GREY, "width": 1}),
        ("best trials", trials[:_MAX_HIGHLIGHTED_LINES], {"color": _BLUE, "width": 1.6}),
        (
            run.facts.trial_names[run.facts.baseline_trial],
            [run.facts.baseline_trial] if (run.ranked_trials.trial == run.facts.baseline_trial).any() else [],
            {"color": _ORANGE, "width": 2.2},
        ),
    ]
    return [group for group in groups if group[1]], sampling_note


def _build_line_trace(
    run: RunResults, name: str, style: Json, series_by_trial: dict[int, tuple[list[Any], list[Any]]]
) -> Json:
    """One trace for many trials, separated by null points."""
    return {
        "name": name,
        "mode": "lines+markers",
        "line": style,
        "marker": {"size": 3},
        "x": [value for x, _ in series_by_trial.values() for value in [*x, None]],
        "y": [value for _, y in series_by_trial.values() for value in [*y, None]],
        "text": [run.facts.trial_names[trial] for trial, (x, _) in series_by_trial.items() for _ in range(len(x) + 1)],
    }


def _build_curves_figure(run: RunResults) -> Iterator[Figure]:
    (groups, sampling_note), curves = _group_trials(run), run.epochs.groupby("trial")

    def get_curve(trial: int) -> tuple[list[Any], list[Any]]:
        return curves.get_group(trial).epoch.tolist(), _get_scores(run, curves.get_group(trial))

    data = [
        _build_line_trace(run, name, style, {trial: get_curve(trial) for trial in trials})
        for name, trials, style in groups
    ]
    layout = {
        "xaxis": _build_axis("Epoch", dtick=math.ceil(run.epochs.epoch.max() / 12)),
        "yaxis": _build_score_axis(run),
    }
    yield Figure(
        "Learning curves", f"A line ends where its trial stopped.{sampling_note}", [{"data": data, "layout": layout}]
    )


def _build_importance_figure(run: RunResults) -> Iterator[Figure]:
    if len(run.facts.space) < 2:
        return
    effects = compute_effects(run)[::-1]
    if not effects:
        caption = (
            f"Not shown: {format_count(len(run.ranked_trials), 'trial')} with a score cannot rank "
            f"{len(run.facts.space)} settings. It needs at least {get_min_trial_count(run)}, with differing scores."
        )
        yield Figure("Importance", caption, [], "full")
        return
    bars = {
        "type": "bar",
        "orientation": "h",
        "x": _round_values(effect.fraction for effect in effects),
        "y": [_escape_text(effect.setting) for effect in effects],
        "marker": {"color": [_BLUE if effect.is_significant else _GREY for effect in effects]},
    }
    axes = {
        "xaxis": _build_axis("Fraction of rank variance explained", range=[0, 1]),
        "yaxis": _build_axis("", dtick=1),
    }
    significant_names = ", ".join(effect.setting for effect in reversed(effects) if effect.is_significant)
    caption = (
        f"Significant: {significant_names or 'none'}. A grey bar is not significant. Each setting is tested separately "
        "(Kruskal-Wallis), and the sampler correlates settings, so their effects can be confounded."
    )
    layout = axes | {"height": 90 + 22 * len(effects), "showlegend": False}
    yield Figure("Importance", caption, [{"data": [bars], "layout": layout}], "full")


def _build_range_axis(name: str, dimension: NumericRange, values: list[float]) -> Json:
    """The axis spans all of `dimension`, so that a cluster of `values` near one bound is visible."""
    bounds = [dimension.low, dimension.high]
    extent = (
        np.log10([*bounds, *(value for value in values if value > 0)])
        if dimension.log
        else np.array([*bounds, *values])
    )
    margin = 0.06 * np.ptp(extent)
    ticks = [bounds[0], math.sqrt(math.prod(bounds)) if dimension.log else sum(bounds) / 2, bounds[1]]
    return _build_axis(
        name,
        type="log" if dimension.log else "linear",
        range=[float(extent.min() - margin), float(extent.max() + margin)],
        tickvals=ticks,
        ticktext=[f"{tick:.{2 if dimension.log else 4}g}" for tick in ticks],
    )


def _build_slice_figure(run: RunResults) -> Iterator[Figure]:
    (rows, sampling_note), plots = _sample_trials(run, _MAX_POINTS), []
    for name, dimension in run.facts.space.items():
        active_rows = rows.dropna(subset=name)
        if isinstance(dimension, list):
            x = active_rows[name].astype(object).map(_escape_text)
            axis = _build_axis(
                name, type="category", categoryorder="array", categoryarray=[_escape_text(value) for value in dimension]
            )
        else:
            x = active_rows[name]
            axis = _build_range_axis(name, dimension, to_floats(x))
        layout = {"xaxis": axis, "yaxis": _build_axis(""), "height": 200, "showlegend": False}
        plots.append({"data": _build_scatter_traces(run, active_rows, x), "layout": layout})
    caption = f"Validation {METRIC_TITLES[run.facts.metric]}. Blue completed, grey was pruned, orange is the baseline."
    if plots:
        yield Figure("Score against each setting", caption + sampling_note, plots, "grid")


def _build_parallel_coordinates(run: RunResults) -> Iterator[Figure]:
    """Drawn as lines, since Plotly's parcoords trace requires WebGL."""
    names, (groups, sampling_note) = list(run.facts.space), _group_trials(run)
    if len(names) < 2:
        return
    fractions = np.array([run.normalize_values(name, run.trials[name]) for name in names])
    range_texts = (
        _escape_text(textwrap.shorten(run.facts.range_texts[name], 30, placeholder=" ...")) for name in names
    )
    axis_labels = [
        f'{_escape_text(name)}<br><span style="font-size:10px">{text}</span>'
        for name, text in zip(names, range_texts, strict=True)
    ]
    data = [
        _build_line_trace(
            run, name, style, {trial: (_round_values(fractions[:, trial]), axis_labels) for trial in trials}
        )
        | {"hoverinfo": "text"}
        for name, trials, style in groups
    ]
    layout = {
        "xaxis": _build_axis("Position in the range", tickvals=[0, 0.5, 1], ticktext=["low", "middle", "high"]),
        "yaxis": _build_axis("", autorange="reversed", type="category", dtick=1, gridcolor="#cbd2dc"),
        "height": 110 + 40 * len(names),
    }
    caption = f"A line for each trial. Where the best trials cluster, the setting matters.{sampling_note}"
    yield Figure("Parallel coordinates", caption, [{"data": data, "layout": layout}], "full")


def _build_confusion_matrix(run: RunResults) -> Iterator[Figure]:
    rows, preset = run.predictions, run.facts.label_scale
    rows = rows[(rows.trial == run.facts.best_trial) & rows.variant.isna() & (rows.split == "test")]
    if rows.empty or preset is None:
        return
    class_names = (
        ["neg", "weak neg", "neutral", "weak pos", "pos"]
        if preset == "sims"
        else [str(score) for score in range(-3, 4)]
    )
    counts = np.zeros((len(class_names), len(class_names)))
    classes = (
        to_classes(preset, np.array(to_floats(rows[column])), len(class_names)) for column in ("label", "prediction")
    )
    np.add.at(counts, tuple(classes), 1)
    percentages = 100 * counts / counts.sum(axis=1, keepdims=True).clip(min=1)
    trace = {
        "type": "heatmap",
        "colorscale": _BLUE_COLOR_SCALE,
        "showscale": False,
        "texttemplate": "%{z:.0f}",
        "zmin": 0,
    }
    layout = {
        "xaxis": _build_axis("Predicted", type="category"),
        "yaxis": _build_axis("Label", type="category", autorange="reversed"),
    }
    caption = f"The winner on the test split, over {format_count(rows.seed.nunique(), 'seed')}, in percent of each row."
    data = [trace | {"x": class_names, "y": class_names, "z": percentages.round(1).tolist()}]
    yield Figure("Confusion matrix", caption, [{"data": data, "layout": layout}])


def _build_heat_map(run: RunResults) -> Iterator[Figure]:
    if run.diagnostics.empty:
        return
    (title, x_title), rows = run.facts.heat_map, dict(list(run.diagnostics.groupby("row", sort=False)))
    trace = {"type": "heatmap", "colorscale": _BLUE_COLOR_SCALE, "x0": 1, "colorbar": {"thickness": 10}}
    data = [
        trace | {"y": [_escape_text(name) for name in rows], "z": [_round_values(row.value) for row in rows.values()]}
    ]
    layout = {"xaxis": _build_axis(x_title), "yaxis": _build_axis("", type="category", autorange="reversed", dtick=1)}
    caption = f"The winner's best seed ({run.diagnostics.seed.iloc[0]}), averaged over the validation clips."
    yield Figure(title, caption, [{"data": data, "layout": layout}])
