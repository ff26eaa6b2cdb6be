"""Each setting's effect size on the score, and its statistical significance."""

from dataclasses import dataclass

import pandas as pd

from msa_search.reports.run_results import RunResults, to_floats

_BIN_COUNT = 4  # quantile bins per numeric range
_MIN_SAMPLE_COUNT = 20  # per setting; a conditional setting has fewer samples than there are trials


@dataclass(frozen=True)
class Effect:
    setting: str
    fraction: float  # of the variance of the score ranks, minus its expectation under the null hypothesis
    is_significant: bool


def get_min_trial_count(run: RunResults) -> int:
    return max(30, 2 * len(run.facts.space))


def compute_effects(run: RunResults) -> list[Effect]:
    """A Kruskal-Wallis test per setting, at a family-wise error rate of 5%. Sorted by descending `fraction`."""
    if len(run.ranked_trials) < get_min_trial_count(run):
        return []
    from scipy.stats import kruskal

    effects = []
    for name, dimension in run.facts.space.items():
        trials = run.ranked_trials.dropna(subset=name)
        if len(trials) < _MIN_SAMPLE_COUNT or trials[run.score_column].nunique() < 2 or trials[name].nunique() < 2:
            continue
        keys = trials[name] if isinstance(dimension, list) else pd.qcut(trials[name], _BIN_COUNT, duplicates="drop")
        groups = [to_floats(scores) for _, scores in trials[run.score_column].groupby(keys, observed=True)]
        if 1 < len(groups) < len(trials):
            statistic, p_value = kruskal(*groups)
            fraction = max(0.0, float(statistic - len(groups) + 1) / (len(trials) - len(groups)))
            effects.append(Effect(name, fraction, bool(p_value * len(run.facts.space) < 0.05)))
    return sorted(effects, key=lambda effect: -effect.fraction)
