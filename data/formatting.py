"""Formats values, scores, counts, durations and sizes for display."""

import math
from collections.abc import Mapping

from msa_search.data.metrics import is_fraction

METRIC_TITLES = {
    "mae": "MAE",
    "mse": "MSE",
    "corr": "Corr",
    "acc7": "Acc-7",
    "acc5": "Acc-5",
    "acc3": "Acc-3",
    "acc2": "Acc-2",
    "f1": "F1",
    "acc2_has0": "Acc-2 (Has0)",
    "f1_has0": "F1 (Has0)",
    "acc2_non0": "Acc-2 (Non0)",
    "f1_non0": "F1 (Non0)",
}
MISSING_VALUE = "–"


def format_value(value: object) -> str:
    """A setting's value in command-line syntax."""
    return str(value).lower() if isinstance(value, bool) else str(value)


def format_score(metric: str, value: float | None, digits: int = 3) -> str:
    if value is None or math.isnan(value):
        return MISSING_VALUE
    return f"{100 * value:.2f}" if is_fraction(metric) else f"{value:.{digits}f}"


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"


def format_size(byte_count: float) -> str:
    return f"{byte_count / 1e9:.1f} GB" if byte_count >= 1e9 else f"{math.ceil(byte_count / 1e6)} MB"


def describe_training_copies(counts: Mapping[str, int]) -> str:
    clip_counts = " and ".join(format_count(count, f"{split} clip") for split, count in counts.items())
    return f"Exact copies of training clips, in text and label: {clip_counts}. They inflate the scores, so remove them."
