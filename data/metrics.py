"""Each data set's metrics, as MMSA defines them. Accuracies and F1 are fractions."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

_REGRESSION_METRICS = ("mae", "mse", "corr")
_CMU_METRICS = (*_REGRESSION_METRICS, "acc7", "acc5", "acc2_has0", "f1_has0", "acc2_non0", "f1_non0")
_METRICS_BY_PRESET = {
    "mosi": _CMU_METRICS,
    "mosei": _CMU_METRICS,
    "demo": _CMU_METRICS,
    "sims": (*_REGRESSION_METRICS, "acc5", "acc3", "acc2", "f1"),
}
ALL_METRICS = tuple(dict.fromkeys(name for names in _METRICS_BY_PRESET.values() for name in names))
_SIMS_BIN_EDGES = {2: [0.0], 3: [-0.1, 0.1], 5: [-0.7, -0.1, 0.1, 0.7]}


def get_metric_names(preset: str | None) -> tuple[str, ...]:
    return _METRICS_BY_PRESET.get(preset or "", _REGRESSION_METRICS)


def is_lower_better(metric: str) -> bool:
    return metric in ("mae", "mse")


def to_sort_key(metric: str, value: float) -> float:
    """A sort key that puts the best score first, and NaN last."""
    return math.inf if math.isnan(value) else value if is_lower_better(metric) else -value


def find_best_index(metric: str, values: Sequence[float]) -> int:
    """The index of the best score in `values`; the lowest index on a tie."""
    return min(range(len(values)), key=lambda index: to_sort_key(metric, values[index]))


def is_fraction(metric: str) -> bool:
    return metric not in _REGRESSION_METRICS


def get_metric_range(metric: str) -> tuple[float, float]:
    return (0, 1) if is_fraction(metric) else (-1, 1) if metric == "corr" else (0, math.inf)


def to_classes(preset: str | None, values: NDArray[np.float64], class_count: int) -> NDArray[np.int64]:
    """Each value's class index, from 0 to `class_count` - 1."""
    if preset == "sims":
        return np.digitize(values, _SIMS_BIN_EDGES[class_count], right=True)
    max_score = class_count // 2
    return (np.round(np.clip(values, -max_score, max_score)) + max_score).astype(np.int64)


def compute_metrics(preset: str | None, labels: ArrayLike, predictions: ArrayLike) -> dict[str, float]:
    """A metric that is undefined, such as the correlation of constant predictions, is NaN."""
    y_true, y_pred = np.asarray(labels, dtype=np.float64), np.asarray(predictions, dtype=np.float64)
    if preset == "sims":
        y_true, y_pred = y_true.clip(-1, 1), y_pred.clip(-1, 1)
    has_variance = np.ptp(y_true) > 0 and np.ptp(y_pred) > 0
    scores = {
        "mae": _compute_mean(np.abs(y_true - y_pred)),
        "mse": _compute_mean((y_true - y_pred) ** 2),
        "corr": float(np.corrcoef(y_true, y_pred)[0, 1]) if has_variance else math.nan,
    }
    for class_count in (7, 5, 3, 2):
        if f"acc{class_count}" in get_metric_names(preset):
            scores[f"acc{class_count}"] = _compute_mean(
                to_classes(preset, y_true, class_count) == to_classes(preset, y_pred, class_count)
            )
    polarities = {
        "": (y_true > 0, y_pred > 0),
        "_has0": (y_true >= 0, y_pred >= 0),
        "_non0": (y_true[y_true != 0] > 0, y_pred[y_true != 0] > 0),
    }
    for suffix, (actual, predicted) in polarities.items():
        scores[f"acc2{suffix}"] = _compute_mean(actual == predicted)
        scores[f"f1{suffix}"] = _compute_weighted_f1(actual, predicted)
    return {name: scores[name] for name in get_metric_names(preset)}


def _compute_mean(values: NDArray[np.generic]) -> float:
    return float(values.mean()) if len(values) else math.nan


def _compute_weighted_f1(actual: NDArray[np.bool_], predicted: NDArray[np.bool_]) -> float:
    class_masks = [(actual, predicted), (~actual, ~predicted)]
    terms = [a.mean() * 2 * (a & p).sum() / (a.sum() + p.sum()) for a, p in class_masks if a.any()]
    return float(sum(terms)) if terms else math.nan
