import numpy as np
import pytest
import torch
from torch import nn

from msa_search.models.training.averaging import WeightAverage, list_averaged_tensors
from msa_search.models.training.trainer import predict_split
from support import ALL_LOSSES, get_curve, make_trainer, reload_state, train_to_completion

EMA = {"train.ema": True}


@pytest.mark.parametrize(("steps_per_epoch", "horizon"), [(7, 1.0), (43, 1.0), (43, 0.1), (5, 30.0)])
def test_average_equals_the_normalized_exponential_weighting(steps_per_epoch, horizon):
    """The value equals the step, so sampling it every few steps shifts the average by under one interval."""
    tensor = torch.tensor([1e6], dtype=torch.float64)  # an initial value that must have no weight
    average, horizon_steps = WeightAverage([tensor], horizon), horizon * steps_per_epoch
    steps = np.arange(1, 3 * steps_per_epoch + 1)
    for step in steps.tolist():
        tensor.fill_(step)
        average.update((step - 1) // steps_per_epoch + 1, (step - 1) % steps_per_epoch, steps_per_epoch)
    expected = np.average(steps, weights=np.exp(steps / horizon_steps))
    interval = max(1, int(horizon_steps / 10))
    assert -1e-6 < average.averages[0].item() - expected < (interval - 1) * 0.6 + 1e-6


def test_apply_overwrites_in_place_and_restores():
    tensor = torch.ones(3)
    average, address = WeightAverage([tensor], 1.0), tensor.data_ptr()
    tensor.fill_(5)
    with average.apply():
        assert (tensor.tolist(), tensor.data_ptr()) == ([1, 1, 1], address)
    assert (tensor.tolist(), tensor.data_ptr()) == ([5, 5, 5], address)


def test_only_trainable_parameters_and_running_statistics_are_averaged():
    model = nn.Sequential(nn.Linear(2, 2).requires_grad_(False), nn.BatchNorm1d(2))
    model.register_buffer("queue", torch.zeros(4))
    averaged_ids = set(map(id, list_averaged_tensors(model)))
    names = {name for name, value in model.state_dict(keep_vars=True).items() if id(value) in averaged_ids}
    assert names == {"1.weight", "1.bias", "1.running_mean", "1.running_var"}


@pytest.mark.parametrize("model", ["misa_gmc", "vg_tpt"])
@pytest.mark.parametrize("static", [False, True])
def test_averaging_changes_validation_but_not_training(model, static):
    plain, averaged = (
        train_to_completion(make_trainer(model, ALL_LOSSES[model] | changes, static=static, keep_best=True))
        for changes in ({}, EMA)
    )
    assert [epoch.losses for epoch in averaged.history] == [epoch.losses for epoch in plain.history]
    assert averaged.compute_validation_scores(3) == plain.history[-1].valid != averaged.history[-1].valid
    averaged.model.load_state_dict(averaged.best_state)
    loader = averaged.loaders["valid"]
    best_mae = np.abs(predict_split(averaged.model, loader)[0] - loader.split.labels).mean()
    assert best_mae == pytest.approx(min(epoch.valid["mae"] for epoch in averaged.history), abs=1e-7)


@pytest.mark.parametrize("model", ["misa_gmc", "vg_tpt"])
def test_resumed_average_equals_uninterrupted(model):
    interrupted, resumed = make_trainer(model, EMA), make_trainer(model, EMA)
    list(interrupted.run_epoch())
    resumed.load_state_dict(reload_state(interrupted.state_dict()))
    assert get_curve(train_to_completion(resumed)) == get_curve(train_to_completion(make_trainer(model, EMA)))
