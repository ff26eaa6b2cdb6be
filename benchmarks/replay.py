"""Samplers and pruning rules compared on recorded validation curves, with no training.

Pruning rules replay up to 40 trials in random order. Samplers need a curve for any draw: it is that of a recorded
trial in the same leaf of a random tree, from a forest fitted to the best MAEs. So noise and shapes are real, and
detail finer than the recorded trials is lost.
"""

import argparse
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from random import Random

import numpy as np
import optuna
import pandas as pd
from record_curves import CURVES_DIRECTORY, resolve_curve_space
from scipy.stats import sem, spearmanr
from sklearn.ensemble import ExtraTreesRegressor

from msa_search.search.config.conditional_space import Draw
from msa_search.search.config.space import Range
from msa_search.search.hpo.pruners import Pruner
from msa_search.search.hpo.samplers import Sampler
from msa_search.search.resolver import ResolvedConfig
from msa_search.search.storage.records import Ended, Epoch, Header, Queued
from msa_search.search.storage.run_state import Job, RunState, get_job_name

Curve = Sequence[float]
Rule = Callable[[RunState, Job], bool]


class OptunaRule:
    """One of Optuna's pruners, which, like msa-search's, never prunes trial 0."""

    def __init__(self, pruner: optuna.pruners.BasePruner) -> None:
        self.study = optuna.create_study(pruner=pruner)
        self.job: Job | None = None
        self.trial: optuna.Trial

    def __call__(self, run: RunState, job: Job) -> bool:
        if job is not self.job:
            if self.job and self.job.state == "complete":
                self.trial.report(self.job.score, len(self.job.epochs))
                self.study.tell(self.trial, self.job.score)
            self.job, self.trial = job, self.study.ask()
        self.trial.report(job.score, len(job.epochs))
        return self.trial.should_prune() and job.trial > 0


RULES: dict[str, Callable[[], Rule]] = {
    "msa-search": lambda: Pruner().should_prune,
    "ours from epoch 1": lambda: Pruner(first_epoch=1).should_prune,
    "ours from epoch 3": lambda: Pruner(first_epoch=3).should_prune,
    "median from epoch 2": lambda: OptunaRule(optuna.pruners.MedianPruner(3, 2)),
    "halving from epoch 2": lambda: OptunaRule(optuna.pruners.SuccessiveHalvingPruner(2, 2)),
    "ASHA's defaults": lambda: OptunaRule(optuna.pruners.SuccessiveHalvingPruner(1, 4)),
}


def create_run(resolved: ResolvedConfig, seed: int = 0) -> RunState:
    config = resolved.config.model_copy(update={"seed": seed})
    return RunState(Path(), Header(plan=config, space=resolved.space, sets={}, versions={}))


def replay_trial(run: RunState, draw: Draw, curve: Curve, rule: Rule) -> list[float]:
    """Add a trial to the run, and return the part of its curve that was trained."""
    name = get_job_name(len(run.trials))
    run.apply(Queued(job=name, purpose="search", trial=len(run.trials), settings=draw))
    for epoch, mae in enumerate(curve, 1):
        run.apply(Epoch(job=name, epoch=epoch, seconds=0, losses={}, valid={"mae": mae}))
        if epoch < len(curve) and rule(run, run.jobs[name]):
            break
    run.apply(Ended(job=name, state="pruned" if epoch < len(curve) else "complete"))
    return list(curve[:epoch])


def iter_trial_orders(curves: list[Curve], repetition_count: int, is_baseline_first: bool) -> Iterator[list[int]]:
    for seed in range(repetition_count):
        prefix = [0] if is_baseline_first else []
        other_indices = range(len(prefix), len(curves))
        yield prefix + Random(seed).sample(other_indices, min(40 - len(prefix), len(other_indices)))


def compare_rules(
    resolved: ResolvedConfig, groups: list[list[Curve]], repetition_count: int, is_baseline_first: bool
) -> None:
    def print_savings(name: str, replay_curves: Callable[[list[Curve]], list[Curve]]) -> None:
        savings, gaps = [], []
        for curves in groups:
            for order in iter_trial_orders(curves, repetition_count, is_baseline_first):
                full_curves = [curves[index] for index in order]
                trained_curves = replay_curves(full_curves)
                savings.append(sum(map(len, full_curves)) / sum(map(len, trained_curves)))
                gaps.append(100 * (min(map(min, trained_curves)) / min(map(min, full_curves)) - 1))
        print(
            f"  {name:<26}{np.mean(savings):5.2f} x fewer epochs {np.mean(gaps):5.2f} ± {sem(gaps):.2f}% above the best"
        )

    def prune_curves(create_rule: Callable[[], Rule], full_curves: list[Curve]) -> list[Curve]:
        run, should_prune = create_run(resolved), create_rule()
        return [replay_trial(run, {}, curve, should_prune) for curve in full_curves]

    for name, create_rule in RULES.items():
        print_savings(name, partial(prune_curves, create_rule))
    print_savings("one epoch, then the top 3", screen_curves)


def screen_curves(curves: list[Curve]) -> list[Curve]:
    """Truncates each curve to one epoch, except the 3 with the lowest MAE after that epoch."""
    top_indices = np.argsort([curve[0] for curve in curves])[:3]
    first_epochs = [curve[:1] for index, curve in enumerate(curves) if index not in top_indices]
    return first_epochs + [curves[index] for index in top_indices]


def print_warmup_correlations(recorded_trials: pd.DataFrame) -> None:
    """Tests whether a larger increase of the MoCo weight correlates with a trial's gain in rank after the warm-up."""
    early_ranks = recorded_trials.valid_mae.map(lambda curve: min(curve[: Pruner().first_epoch])).rank()
    late_ranks = recorded_trials.valid_mae.map(min).rank()
    weight_increase = recorded_trials["moco.weight_max"] - recorded_trials["moco.weight_min"]
    variables = {"the increase of the MoCo weight": weight_increase, "train.lr": recorded_trials["train.lr"]}
    for name, variable in variables.items():
        result = spearmanr(variable, early_ranks - late_ranks, nan_policy="omit")
        print(f"  late gain in rank, against {name}: rho {result.statistic:.2f}, p {result.pvalue:.3f}")


class CurveSurrogate:
    def __init__(self, resolved: ResolvedConfig, recorded_trials: pd.DataFrame) -> None:
        self.space, self.curves = resolved.config.space, list(recorded_trials.valid_mae)
        self.baseline = resolved.conditional_space.get_baseline_draw()
        points = np.array([self.encode_draw(row.dropna().to_dict()) for _, row in recorded_trials.iterrows()])
        self.forest = ExtraTreesRegressor(200, min_samples_leaf=3, random_state=0).fit(
            points, list(map(min, self.curves))
        )
        self.leaves = self.forest.apply(points)

    def encode_draw(self, draw: Draw) -> list[float]:
        return [
            -1
            if name not in draw
            else dimension.get_fraction(draw[name])
            if isinstance(dimension, Range)
            else dimension.index(draw[name])
            for name, dimension in self.space.items()
        ]

    def sample_curve(self, draw: Draw, rng: Random) -> Curve:
        if draw == self.baseline:
            return self.curves[0]
        tree_index = rng.randrange(len(self.forest))
        leaf = self.forest[tree_index].apply([self.encode_draw(draw)])[0]
        return self.curves[rng.choice(np.flatnonzero(self.leaves[:, tree_index] == leaf).tolist())]


class DefaultTpeSampler(Sampler):
    def iter_quasi_random_draws(self) -> Iterator[Draw]:
        return iter(())

    def create_optuna_sampler(self, seed: int) -> optuna.samplers.BaseSampler:
        return optuna.samplers.TPESampler(seed=seed)


class DefaultGpSampler(DefaultTpeSampler):
    def create_optuna_sampler(self, seed: int) -> optuna.samplers.BaseSampler:
        # GPSampler uses complete trials only, and with pruning would never reach the default n_startup_trials=10.
        return optuna.samplers.GPSampler(seed=seed, n_startup_trials=3, warn_independent_sampling=False)


class UniformSampler(DefaultTpeSampler):
    def create_optuna_sampler(self, seed: int) -> optuna.samplers.BaseSampler:
        return optuna.samplers.RandomSampler(seed=seed)


SAMPLERS = {"msa-search": Sampler, "random": UniformSampler, "TPE": DefaultTpeSampler, "GP": DefaultGpSampler}


def compare_samplers(
    resolved: ResolvedConfig, recorded_trials: pd.DataFrame, repetition_count: int, budgets: list[int]
) -> None:
    """Each sampler begins with the baseline, and uses msa-search's pruner. One-epoch screening does neither."""
    surrogate = CurveSurrogate(resolved, recorded_trials)

    def simulate_search(sampler_class: type[Sampler], seed: int) -> list[float]:
        run, rng, maes = create_run(resolved, seed), Random(seed), []
        sampler = sampler_class(run, resolved.conditional_space)
        while len(maes) < max(budgets):
            draw = sampler.propose_draw()
            maes += replay_trial(run, draw, surrogate.sample_curve(draw, rng), Pruner().should_prune)
        return [min(maes[:budget]) for budget in budgets]

    def simulate_screening(seed: int) -> list[float]:
        def find_best_mae(budget: int) -> float:
            draws = map(
                resolved.conditional_space.select_active,
                islice(resolved.conditional_space.sample_uniformly(rng), max(3, budget - 3 * max_curve_length)),
            )
            return min(np.concatenate(screen_curves([surrogate.sample_curve(draw, rng) for draw in draws]))[:budget])

        rng, max_curve_length = Random(seed), max(map(len, surrogate.curves))
        return list(map(find_best_mae, budgets))

    strategies = {name: partial(simulate_search, sampler_class) for name, sampler_class in SAMPLERS.items()}
    for name, strategy in (strategies | {"one epoch, then the top 3": simulate_screening}).items():
        best_maes = np.array([strategy(seed) for seed in range(repetition_count)]).T
        cells = (
            f"{np.mean(maes):.4f} ± {sem(maes):.4f} after {budget} epochs"
            for budget, maes in zip(budgets, best_maes, strict=True)
        )
        print(f"  {name:<26}" + "   ".join(cells), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", type=Path, help="CMU-MOSI's label.csv")
    parser.add_argument("--logs", type=Path, help="other curves: a Parquet file of model, trial, epoch and valid_mae")
    parser.add_argument("--orders", type=int, default=50, help="number of trial orders per pruning rule")
    parser.add_argument("--searches", type=int, default=20, help="number of searches per sampler")
    options = parser.parse_args()
    for space in ("misa_gmc", "vg_tpt"):
        resolved = resolve_curve_space(space, options.table)
        recorded_trials = pd.read_parquet(CURVES_DIRECTORY / f"{space}.parquet")
        print(f"{resolved.config.title}, {len(recorded_trials)} recorded trials")
        compare_rules(resolved, [list(recorded_trials.valid_mae)], options.orders, is_baseline_first=True)
        print_warmup_correlations(recorded_trials)
        if options.searches:
            compare_samplers(resolved, recorded_trials, options.searches, [60, 200])
    if options.logs:
        curves = pd.read_parquet(options.logs).sort_values("epoch").groupby(["model", "trial"]).valid_mae.agg(list)
        print(f"{options.logs.name}, {len(curves)} trials")
        compare_rules(
            resolved,
            [list(model_curves) for _, model_curves in curves.groupby("model")],
            options.orders,
            is_baseline_first=False,
        )


if __name__ == "__main__":
    main()
