"""A confirmation job predicts with the weights of the epoch that the ledger reports as its best."""

from itertools import cycle
from math import nan

import pytest

from msa_search.data.metrics import compute_metrics
from msa_search.models.training import trainer
from support import read_records, read_table, write_space

# By epoch. Each metric has a tie for its best score, and neither is best in the last epoch alone.
SCORES = [{"mae": 0.9, "corr": nan}, {"mae": 0.5, "corr": 0.1}, {"mae": 0.7, "corr": 0.8}, {"mae": 0.5, "corr": 0.8}]


@pytest.mark.parametrize(("metric", "expected_epoch"), [("mae", 2), ("corr", 3)])
def test_stored_predictions_are_from_the_earliest_best_epoch(msa, monkeypatch, metric, expected_epoch):
    scores, epoch_predictions = cycle(SCORES), []

    def compute_scripted_metrics(preset, labels, predictions):
        epoch_predictions.append(predictions.tolist())
        return compute_metrics(preset, labels, predictions) | next(scores)

    monkeypatch.setattr(trainer, "compute_metrics", compute_scripted_metrics)
    write_space(model="vg_tpt", space={}, fixed={"train.max_epochs": len(SCORES)}, metric=metric)
    msa("--space", "space.yaml", "--out", "run", "--seeds", 1)
    stored = read_records("run", "end")[-1]["outcome"]["predictions"]["valid"]
    matching_epochs = [
        epoch
        for epoch, predictions in enumerate(epoch_predictions[-len(SCORES) :], 1)
        if predictions == pytest.approx(stored, abs=1e-5)
    ]
    assert matching_epochs == read_table("run", "seeds").best_epoch.tolist() == [expected_epoch]
