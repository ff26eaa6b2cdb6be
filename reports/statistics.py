"""Sample statistics of scores over seeds, and the comparison of the winner with the baseline."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from msa_search.data.formatting import METRIC_TITLES, format_count, format_score
from msa_search.data.metrics import get_metric_range, is_fraction, is_lower_better


@dataclass(frozen=True)
class SampleStats:
    mean: float
    std: float  # of the sample; NaN for one value
    count: int

    @classmethod
    def from_values(cls, values: Sequence[float]) -> Self:
        array = np.array(values, dtype=np.float64)
        mean = float(array.mean()) if len(array) else math.nan
        return cls(mean, float(array.std(ddof=1)) if len(array) > 1 else math.nan, len(array))

    @property
    def interval(self) -> tuple[float, float]:
        """Student's 95% interval of the mean."""
        from scipy.special import stdtrit

        half_width = math.nan
        if self.count > 1:
            half_width = float(stdtrit(self.count - 1, 0.975)) * self.std / math.sqrt(self.count)
        return self.mean - half_width, self.mean + half_width

    def format_mean(self, metric: str) -> str:
        return format_score(metric, self.mean) + (
            "" if math.isnan(self.std) else f" ± {format_score(metric, self.std)}"
        )

    def format_interval(self, metric: str, is_difference: bool = False) -> str:
        """Student's interval ignores the metric's range, so it is clipped to that range."""
        minimum, maximum = get_metric_range(metric)
        if is_difference:
            minimum, maximum = minimum - maximum, maximum - minimum
        low, high = np.clip(self.interval, minimum, maximum).tolist()
        return (
            format_score(metric, low)
            if math.isnan(low)
            else f"[{format_score(metric, low)}, {format_score(metric, high)}]"
        )


def format_verdict(
    metric: str,
    trial: int | None,
    winner_scores: Mapping[int, float],
    baseline_scores: Mapping[int, float],
    is_single_trial: bool,
    has_test_split: bool = True,
) -> str:
    """`winner` and `baseline` map seeds to test scores, or to validation scores if `has_test_split` is false.

    `trial` is None if the baseline won. `is_single_trial` means that the run has a single trial.
    """
    metric_title = METRIC_TITLES[metric]
    winner_stats = SampleStats.from_values(list(winner_scores.values()))
    result = f"{metric_title} {winner_stats.format_mean(metric)} over {format_count(len(winner_scores), 'seed')}"
    if not has_test_split:
        subject = "The one configuration" if is_single_trial else "The baseline" if trial is None else f"Trial {trial}"
        verb, choice = ("has", "epoch") if is_single_trial else ("wins, with", "winner")
        return (
            f"{subject} {verb} validation {result}. The data has no test split, so there is no test score. "
            f"Validation also chose the {choice}, so this one is optimistic."
        )
    result = f"test {result}"
    if is_single_trial:
        return f"The one configuration scores {result}."
    if trial is None:
        return f"The baseline wins on validation, and scores {result}."
    sign = -1 if is_lower_better(metric) else 1
    gain = SampleStats.from_values(
        [sign * (score - baseline_scores[seed]) for seed, score in winner_scores.items() if seed in baseline_scores]
    )
    summary = f"Trial {trial} wins on validation, and scores {result}."
    if math.isnan(gain.mean):
        return f"{summary} There is no baseline score to compare it with."
    magnitude = format_score(metric, abs(gain.mean)) + (" points" if is_fraction(metric) else "")
    comparison = f"{magnitude} {'better' if gain.mean >= 0 else 'worse'} than the baseline"
    if gain.count < 2:
        return f"{summary} That is {comparison} on one seed, which cannot distinguish a gain from seed noise."
    low, high = gain.interval
    interval = f"the 95% interval of the gain, paired by seed, is {gain.format_interval(metric, is_difference=True)}"
    if low <= 0 <= high:
        return f"{summary} Its difference from the baseline lies within seed noise: it is {comparison}, and {interval}."
    return f"{summary} That is {comparison}; {interval}, which covers seed noise only."
