"""The sampler's draws, on an objective function in place of training."""

import copy
import math
from itertools import product
from random import Random
from statistics import median

import pytest
from optuna.trial import TrialState
from run_builder import RunBuilder, make_config

from msa_search.models.registry import MODELS
from msa_search.models.settings import Facts
from msa_search.search.config.conditional_space import ConditionalSpace
from msa_search.search.config.space import Range, contains_value
from msa_search.search.hpo.samplers import STARTUP_TRIALS, Sampler
from msa_search.search.hpo.study import get_distributions, to_optuna_trial
from msa_search.search.storage.records import FailureKind

MODEL = MODELS["misa_gmc"]
BASELINE = MODEL.Settings.from_values(
    {**MODEL.get_preset_values("mosi"), "text.encoder": "tiny", "train.lr": 1e-5}
).flatten()
CONTINUOUS_SPACE = {"train.lr": Range(low=1e-6, high=1e-1, log=True), "head.dropout": Range(low=0.0, high=0.8)}


def create_search(space=CONTINUOUS_SPACE, **changes):
    builder = RunBuilder(make_config(model="misa_gmc", paper=BASELINE, baseline=BASELINE, space=space, **changes))
    return builder, create_sampler(builder.run)


def create_sampler(run):
    facts = Facts(frozenset({"audio", "vision"}), run.config.depths)
    return Sampler(run, ConditionalSpace(MODEL.Settings, BASELINE, run.config.space, facts))


def compute_distance(draw):
    """From the optimum, in CONTINUOUS_SPACE scaled to the unit square. Its median over uniform draws is 0.51."""
    return math.hypot((math.log10(draw["train.lr"]) + 2) / 5, (draw["head.dropout"] - 0.6) / 0.8)


def run_trials(builder, sampler, trial_count, objective=compute_distance, state="complete"):
    """The draws of up to `trial_count` sequential trials."""
    draws = []
    while len(draws) < trial_count and (draw := sampler.propose_draw()) is not None:
        builder.add_trial([objective(draw)], state, draw)
        draws.append(draw)
    return draws


def select_guided_draws(draws):
    """After the baseline and the startup trials, every third draw is quasi-random, and the others are guided."""
    return [draw for index, draw in enumerate(draws[1 + STARTUP_TRIALS :]) if index % 3 != 2]


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("state", ["complete", "pruned"])
@pytest.mark.parametrize("metric", ["mae", "corr"])
def test_guided_draws_concentrate_near_the_optimum(metric, state, seed):
    draws = run_trials(*create_search(metric=metric, seed=seed), 45, state=state)
    assert median(map(compute_distance, select_guided_draws(draws)[-16:])) < 0.25


def test_every_third_draw_after_startup_is_independent_of_the_scores():
    draws = run_trials(*create_search(), 18)
    inverted_draws = run_trials(*create_search(), 18, lambda draw: 2 - compute_distance(draw))
    equal_indices = [index for index in range(18) if draws[index] == inverted_draws[index]]
    assert equal_indices == [*range(9), 11, 14, 17]


def test_first_draw_is_the_baseline():
    _, sampler = create_search()
    assert sampler.propose_draw() == {name: BASELINE[name] for name in CONTINUOUS_SPACE}


def test_seed_determines_the_draws():
    first, repeated, other = (run_trials(*create_search(seed=seed), 14) for seed in (3, 3, 4))
    assert first == repeated
    assert not any(draw in other for draw in first[1:])


def test_seed_changes_the_guided_draw_for_the_same_trials():
    startup_draws = run_trials(*create_search(), 1 + STARTUP_TRIALS)
    guided_draws = []
    for seed in (3, 4):
        builder, sampler = create_search(seed=seed)
        for draw in startup_draws:
            builder.add_trial([compute_distance(draw)], settings=draw)
        guided_draws.append(sampler.propose_draw())
    assert guided_draws[0] != guided_draws[1]


@pytest.mark.parametrize("worker_count", [1, 3])
def test_resumed_sampler_proposes_the_same_draw(worker_count):
    builder, sampler = create_search()
    for index in range(24):
        draw = sampler.propose_draw()
        assert create_sampler(copy.deepcopy(builder.run)).propose_draw() == draw, f"trial {index}"
        builder.add_trial(state="running", settings=draw)
        if len(builder.run.unfinished_jobs) == worker_count:
            job = next(iter(builder.run.unfinished_jobs.values()))
            builder.add_epoch(job, compute_distance(job.settings))
            builder.end_job(job, ("complete", "pruned", "complete", "failed", "diverged")[index % 5])


def test_resumed_sampler_proposes_the_same_draw_after_trials_end_out_of_order():
    builder, sampler = create_search()
    random = Random(0)
    for index in range(40):
        draw = sampler.propose_draw()
        assert create_sampler(copy.deepcopy(builder.run)).propose_draw() == draw, f"trial {index}"
        builder.add_trial(state="running", settings=draw)
        if len(builder.run.unfinished_jobs) == 8:
            job = random.choice(list(builder.run.unfinished_jobs.values()))
            builder.add_epoch(job, compute_distance(job.settings))
            builder.end_job(job)


def test_baseline_outside_the_space_does_not_affect_the_bounds_of_later_draws():
    space = CONTINUOUS_SPACE | {"train.lr": Range(low=1e-3, high=1e-1, log=True)}
    baseline, *draws = run_trials(*create_search(space), 14)
    assert baseline["train.lr"] == 1e-5 and len(draws) == 13
    assert all(contains_value(space[name], draw[name]) for draw in draws for name in space)


@pytest.mark.parametrize("state", ["complete", "running", "failed"])
def test_finite_space_is_exhausted_without_duplicates(state):
    batch_sizes = [BASELINE["train.batch_size"], 3, 5]
    space = {"train.batch_size": batch_sizes, "train.accumulate": Range(low=1, high=5)}
    draws = run_trials(*create_search(space), 20, lambda draw: draw["train.accumulate"] / 10, state)
    pairs = [(draw["train.batch_size"], draw["train.accumulate"]) for draw in draws]
    assert sorted(pairs) == sorted(product(batch_sizes, range(1, 6)))


def test_last_configuration_of_a_large_finite_space_is_found():
    """TPE ignores failed trials, and uniform draws are unlikely to find 1 configuration in 20,000."""
    builder, sampler = create_search({"train.seed": Range(low=1, high=20_000)})
    for seed in range(1, 20_001):
        if seed != 12_345:
            builder.add_trial(state="failed", settings={"train.seed": seed})
    assert sampler.propose_draw() == {"train.seed": 12_345}


def test_draws_that_differ_only_in_an_inactive_setting_are_duplicates():
    space = {"gate.enabled": [True, False], "gate.strength_max": [BASELINE["gate.strength_max"], 0.99]}
    draws = run_trials(*create_search(space), 10, lambda draw: 0.5)
    assert len(draws) == 3 and {"gate.enabled": False} in draws


def test_draws_with_a_conflict_are_never_proposed():
    space = {
        "moco.weight_min": [BASELINE["moco.weight_min"], 0.9],
        "moco.weight_max": [BASELINE["moco.weight_max"], 1.0],
    }
    draws = run_trials(*create_search(space), 10, lambda draw: 0.5)
    assert len(draws) == 3 and all(draw["moco.weight_min"] <= draw["moco.weight_max"] for draw in draws)


def test_empty_space_has_one_configuration():
    assert run_trials(*create_search({}), 3, lambda draw: 0.5) == [{}]


@pytest.mark.parametrize(
    ("state", "kind", "error", "expected_state", "expected_value"),
    [
        ("complete", None, 0.5, TrialState.COMPLETE, 0.5),
        ("complete", None, math.nan, TrialState.PRUNED, None),
        ("pruned", None, 0.5, TrialState.PRUNED, 0.5),
        ("diverged", None, 0.5, TrialState.PRUNED, None),
        ("failed", FailureKind.EXCEPTION, 0.5, TrialState.FAIL, None),
        ("failed", FailureKind.WORKER_DIED, 0.5, TrialState.FAIL, None),
        ("failed", FailureKind.OUT_OF_MEMORY, 0.5, TrialState.PRUNED, None),
        ("failed", FailureKind.WORKER_OUT_OF_MEMORY, 0.5, TrialState.PRUNED, None),
    ],
)
def test_optuna_ignores_only_failures_that_the_settings_did_not_cause(
    state, kind, error, expected_state, expected_value
):
    builder = RunBuilder(make_config())
    job = builder.add_trial([error], "running", {"train.lr": 1e-3})
    builder.end_job(job, state, kind=kind)
    trial = to_optuna_trial(job, get_distributions(builder.run.config))
    assert (trial.state, trial.value) == (expected_state, expected_value)
