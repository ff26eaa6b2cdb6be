import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import f1_score

from msa_search.data.metrics import compute_metrics, find_best_index


def test_mosi_metrics_match_reference_values():
    metrics = compute_metrics("mosi", [-3, -1.5, 0, 0, 0.5, 1, 2.5, 3], [-3.5, -2.25, -0.25, 0, 0, 1.5, 2, 2.75])
    expected = {"mae": 0.40625, "corr": 0.98445, "acc7": 0.875, "acc5": 0.875, "acc2_has0": 0.875}
    expected |= {"f1_has0": 0.8818, "acc2_non0": 0.8333, "f1_non0": 0.8381}
    assert {name: metrics[name] for name in expected} == pytest.approx(expected, abs=5e-5)


def test_sims_metrics_match_reference_values():
    metrics = compute_metrics(
        "sims", [-1, -0.6, -0.2, 0, 0, 0.2, 0.8, 1], [-1.5, -0.75, 0, 0.0625, -0.25, 0.5, 0.625, 1.25]
    )
    expected = {"mae": 0.1422, "corr": 0.9611, "acc2": 0.875, "f1": 0.8770, "acc3": 0.75, "acc5": 0.5}
    assert {name: metrics[name] for name in expected} == pytest.approx(expected, abs=5e-5)


@given(st.lists(st.tuples(st.integers(-3, 3), st.integers(-3, 3)), min_size=1, max_size=20))
def test_f1_matches_sklearn_weighted_f1(pairs):
    labels, predictions = np.array(pairs, dtype=float).T
    expected = f1_score(labels >= 0, predictions >= 0, average="weighted", zero_division=0)
    assert compute_metrics("mosi", labels, predictions)["f1_has0"] == pytest.approx(expected)


def test_unknown_corpus_has_only_regression_metrics_and_constant_predictions_have_nan_corr():
    metrics = compute_metrics(None, [1, 2, 3], [2, 2, 2])
    assert list(metrics) == ["mae", "mse", "corr"]
    assert math.isnan(metrics["corr"])


def test_find_best_index_follows_metric_direction_and_skips_nan():
    assert find_best_index("mae", [math.nan, 0.9, 0.7, 0.7]) == 2
    assert find_best_index("corr", [math.nan, 0.9, 0.7]) == 1
