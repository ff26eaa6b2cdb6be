"""Recommended next steps, each emitted only if its condition holds in a run's tables."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from msa_search.data.formatting import format_count, format_value
from msa_search.reports.importance import compute_effects
from msa_search.reports.run_facts import NumericRange
from msa_search.reports.run_results import RunResults, to_floats

_BOUNDARY_FRACTION = 0.25  # of a range, from each bound


def get_recommendations(run: RunResults) -> list[str]:
    return [
        line
        for check in (
            _check_failures,
            _check_learning,
            _check_divergence,
            _check_range_bounds,
            _check_trial_budget,
            _check_epoch_limit,
        )
        for line in check(run)
    ]


def _check_failures(run: RunResults) -> Iterator[str]:
    for reason, count in run.trials.reason[run.trials.state == "failed"].value_counts().head(3).items():
        yield f"{format_count(count, 'trial')} failed with {reason}. Fix the cause, then resume with --retry-failed."


def _get_best_jobs(run: RunResults) -> tuple[str, pd.DataFrame]:
    """Prefer the winner's seed jobs, since the best search score has selection bias."""
    if run.facts.verdict:
        return "The confirmed winner", run.get_seed_jobs(run.facts.verdict.winner)
    return "The best trial", run.ranked_trials.head(1)


def _check_learning(run: RunResults) -> Iterator[str]:
    if run.ranked_trials.empty:
        return
    subject, jobs = _get_best_jobs(run)
    mae, mean_mae = jobs.valid_mae.mean(), run.facts.data.mean_mae
    if np.isnan(to_floats(jobs.valid_corr)).all():
        yield f"{subject}'s predictions, or the validation labels, are all the same, so nothing was learned."
    elif mae > 0.97 * mean_mae:
        yield (
            f"{subject} (validation MAE {mae:.3f}) does little or no better than predicting the mean "
            f"({mean_mae:.3f}). Check the labels, the learning rates and the number of epochs."
        )


def _check_divergence(run: RunResults) -> Iterator[str]:
    finished = run.trials[run.trials.state.isin(["complete", "pruned", "diverged"])]
    diverged_mask = finished.state == "diverged"
    if not diverged_mask.any():
        return
    message = f"{diverged_mask.sum()} of {format_count(len(finished), 'trial')} diverged."
    # A setting is named only if one threshold nearly separates the diverged trials from the rest.
    for name in run.facts.space:
        if (
            diverged_mask.sum() >= 3
            and (~diverged_mask).sum() >= 3
            and pd.api.types.is_any_real_numeric_dtype(finished[name])
        ):
            diverged_values, stable_values = (
                finished[name][diverged_mask].dropna(),
                finished[name][~diverged_mask].dropna(),
            )
            if (
                len(diverged_values) >= 3
                and len(stable_values) >= 3
                and (stable_values < diverged_values.min()).mean() >= 0.9
            ):
                message += (
                    f" All had {name} of {diverged_values.min():g} or more, so lower the upper bound of that range."
                )
            elif (
                len(diverged_values) >= 3
                and len(stable_values) >= 3
                and (stable_values > diverged_values.max()).mean() >= 0.9
            ):
                message += (
                    f" All had {name} of {diverged_values.max():g} or less, so raise the lower bound of that range."
                )
    yield message


def _check_range_bounds(run: RunResults) -> Iterator[str]:
    """Only for significant settings, since samples also cluster in settings that have no effect."""
    best_rows = run.ranked_trials.head(5)
    for name in (effect.setting for effect in compute_effects(run) if effect.is_significant):
        dimension = run.facts.space[name]
        is_ordered = isinstance(dimension, NumericRange) or (
            len(dimension) > 2 and all(type(choice) in (int, float) for choice in dimension)
        )
        if not is_ordered or best_rows[name].isna().any():
            continue
        fractions = run.normalize_values(name, best_rows[name])
        low, high = (
            (dimension.low, dimension.high) if isinstance(dimension, NumericRange) else (min(dimension), max(dimension))
        )
        for bound_name, value, distances in (("lower", low, fractions), ("upper", high, 1 - fractions)):
            if value != 0 and distances[0] <= _BOUNDARY_FRACTION and np.sum(distances <= _BOUNDARY_FRACTION) >= 4:
                yield (
                    f"The best trials are near the {bound_name} bound of {name}'s range ({format_value(value)}). "
                    "Widen it in a new run, and import these trials with --from."
                )


def _check_trial_budget(run: RunResults) -> Iterator[str]:
    trial_count = len(run.trials)
    if (
        trial_count >= 8
        and run.facts.is_search_finished
        and (best_trial := run.facts.best_trial or 0) >= 0.75 * trial_count
    ):
        subject, _ = _get_best_jobs(run)
        yield (
            f"{subject} was found late, as trial {best_trial} of {trial_count}, so more may help: "
            f"try --trials {2 * trial_count}."
        )


def _check_epoch_limit(run: RunResults) -> Iterator[str]:
    best_rows = (
        _get_best_jobs(run)[1]
        if run.facts.verdict
        else run.ranked_trials[run.ranked_trials.state == "complete"].head(3)
    )
    last_epoch_count = sum(np.equal(to_floats(best_rows.best_epoch), to_floats(best_rows.epochs)))
    if 2 * last_epoch_count > len(best_rows):
        subject = (
            "The best trial was"
            if len(best_rows) == 1
            else f"Of the best {len(best_rows)} trials, {last_epoch_count} were"
        )
        subject = (
            f"On {last_epoch_count} of {format_count(len(best_rows), 'seed')}, the confirmed winner was"
            if run.facts.verdict
            else subject
        )
        yield f"{subject} still improving in the last epoch. A new run with a higher train.max_epochs may do better."
