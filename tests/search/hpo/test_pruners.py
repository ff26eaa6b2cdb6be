"""The pruner's threshold and exemptions, for a minimised and a maximised metric."""

from math import nan

import pytest
from run_builder import RunBuilder, make_config

from msa_search.search.hpo.pruners import Pruner
from msa_search.search.storage.records import Started
from support import patch_training, read_table, write_space


@pytest.fixture(params=["mae", "corr"])
def builder(request):
    return RunBuilder(make_config(metric=request.param))


def is_new_trial_pruned(builder, errors, **parameters):
    return Pruner(**parameters).should_prune(builder.run, builder.add_trial(errors, "running"))


@pytest.mark.parametrize(
    ("parameters", "error", "expected"),
    [
        ({}, 0.05, False),
        ({}, 0.179, False),
        ({}, 0.181, True),
        ({}, 0.9, True),
        ({"percentile": 50}, 0.299, False),
        ({"percentile": 50}, 0.301, True),
    ],
)
def test_threshold_is_the_percentile_of_the_other_trials(builder, parameters, error, expected):
    for other_error in (0.3, 0.1, 0.5, 0.2, 0.4):  # the 20th percentile is 0.18
        builder.add_trial([other_error] * 2)
    assert is_new_trial_pruned(builder, [error] * 2, **parameters) is expected


def test_trial_at_the_threshold_is_not_pruned(builder):
    builder.add_trial([0.5, 0.5])
    assert not is_new_trial_pruned(builder, [0.5, 0.5])


@pytest.mark.parametrize(
    ("parameters", "epoch_count", "expected"),
    [({}, 0, False), ({}, 1, False), ({}, 2, True), ({"first_epoch": 4}, 3, False), ({"first_epoch": 4}, 4, True)],
)
def test_pruning_starts_at_first_epoch(builder, parameters, epoch_count, expected):
    builder.add_trial([0.1] * 5)
    assert is_new_trial_pruned(builder, [0.9] * epoch_count, **parameters) is expected


@pytest.mark.parametrize("prune", [True, False])
def test_prune_option_enables_pruning(prune):
    builder = RunBuilder(make_config(prune=prune))
    builder.add_trial([0.1, 0.1])
    assert is_new_trial_pruned(builder, [0.9, 0.9]) is prune


def test_baseline_is_exempt(builder):
    baseline = builder.add_trial([0.9, 0.9], "running")
    builder.add_trial([0.1, 0.1])
    assert not Pruner().should_prune(builder.run, baseline)
    assert is_new_trial_pruned(builder, [0.9, 0.9])


@pytest.mark.parametrize("changes", [None, {"train.lr": 0.01}], ids=["confirmation", "ablation"])
def test_seed_job_is_exempt(builder, changes):
    builder.add_trial([0.1, 0.1])
    builder.add_trial([0.2, 0.2])
    job = builder.add_seed_job(1, 11, [0.9, 0.9], "running", changes=changes)
    assert not Pruner().should_prune(builder.run, job)


def test_restarted_trial_is_exempt_until_it_reaches_its_last_recorded_epoch(builder):
    builder.add_trial([0.1] * 5)
    job = builder.add_trial([0.9] * 4, "running")
    builder.run.apply(Started(job=job.name, attempt=2))
    decisions = []
    for epoch in range(1, 6):
        builder.add_epoch(job, 0.9, epoch)
        decisions.append(Pruner().should_prune(builder.run, job))
    assert decisions == [False, False, False, True, True]


@pytest.mark.parametrize(
    ("other_errors", "errors", "expected"),
    [
        pytest.param([0.5, 0.5], [0.1, 0.9], False, id="own best epoch, not the last"),
        pytest.param([0.1, 0.9], [0.5, 0.5], True, id="other trial's best epoch, not the last"),
        pytest.param([0.9, 0.9, 0.1], [0.5, 0.5], False, id="later epochs are ignored"),
        pytest.param([0.9, 0.1], [0.5, 0.5], True, id="the current epoch counts"),
        pytest.param([0.5, 0.5], [nan, nan], True, id="NaN is the worst score"),
        pytest.param([0.5, 0.5], [nan, 0.1], False, id="an earlier NaN is ignored"),
        pytest.param([nan, nan], [0.9, 0.9], False, id="no finite score to compare with"),
    ],
)
def test_best_scores_up_to_the_current_epoch_are_compared(builder, other_errors, errors, expected):
    builder.add_trial(other_errors)
    assert is_new_trial_pruned(builder, errors) is expected


@pytest.mark.parametrize(
    ("state", "epoch_count", "expected"),
    [
        ("running", 3, True),
        ("running", 2, False),
        ("running", 0, False),
        ("complete", 2, True),
        ("pruned", 2, True),
        ("failed", 2, False),
        ("diverged", 2, False),
    ],
)
def test_other_trial_counts_if_it_has_a_final_score_or_reached_the_epoch(builder, state, epoch_count, expected):
    builder.add_trial([0.1] * epoch_count, state)
    assert is_new_trial_pruned(builder, [0.9] * 3) is expected


def test_nan_scores_do_not_shift_the_threshold(builder):
    for error in (nan, nan, nan, 0.1):
        builder.add_trial([error] * 2)
    assert is_new_trial_pruned(builder, [0.2, 0.2])


def test_seed_jobs_do_not_shift_the_threshold(builder):
    builder.add_trial([0.6, 0.6])
    builder.add_seed_job(0, 1, [0.1, 0.1])
    assert not is_new_trial_pruned(builder, [0.5, 0.5])


@pytest.mark.parametrize(("max_epochs", "expected_state"), [(2, "complete"), (3, "pruned")])
def test_last_epoch_is_exempt(msa, monkeypatch, max_epochs, expected_state):
    patch_training(monkeypatch, lambda values: [0.1 if values["train.lr"] == 3e-3 else 0.9] * max_epochs)
    write_space(space={"train.lr": [3e-3, 1e-2]}, fixed={"train.max_epochs": max_epochs}, trials=2)
    msa("--space", "space.yaml", "--out", "run", "--confirm", 0)
    assert read_table("run", "trials").loc[1, ["state", "epochs"]].tolist() == [expected_state, 2]
