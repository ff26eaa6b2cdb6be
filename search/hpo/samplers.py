"""Proposes the next trial. It depends only on the ledger, so a resumed search proposes the same trials."""

from collections.abc import Collection, Iterator
from itertools import chain, count, islice, product
from random import Random

from optuna.samplers import BaseSampler, TPESampler
from optuna.storages import InMemoryStorage
from optuna.trial import TrialState
from torch.quasirandom import SobolEngine

from msa_search.search.config.conditional_space import ConditionalSpace, Draw
from msa_search.search.config.space import Range, get_grid_size, get_grid_value, get_value_at, get_value_near
from msa_search.search.hpo.study import create_study, get_distributions, is_in_space, to_optuna_trial
from msa_search.search.storage.run_state import RunState

STARTUP_TRIALS = 8
_MAX_TPE_ATTEMPTS, _MAX_UNIFORM_ATTEMPTS = 8, 2000


class Sampler:
    def __init__(self, run: RunState, conditional_space: ConditionalSpace) -> None:
        self.run, self.conditional_space, self.distributions = run, conditional_space, get_distributions(run.config)
        self._reset_study()

    def propose_draw(self) -> Draw | None:
        """A new draw without conflicts, or None if the space is exhausted."""
        run, conditional_space = self.run, self.conditional_space
        if not run.trials:
            return conditional_space.get_baseline_draw()
        random = Random(f"{run.config.seed} {len(run.trials)}")
        candidates = chain(
            # Repaired instead of replaced, since a replacement would leave a gap in the Sobol sequence.
            (conditional_space.repair_conflicts(draw, random) for draw in self.iter_quasi_random_draws()),
            islice(self._iter_optuna_draws(random), _MAX_TPE_ATTEMPTS),
            islice(conditional_space.sample_uniformly(random), _MAX_UNIFORM_ATTEMPTS),
            _iter_grid_draws(conditional_space, random),
        )
        seen_draws = {frozenset(job.settings.items()) for job in run.trials}
        for draw in map(conditional_space.select_active, candidates):
            if frozenset(draw.items()) not in seen_draws and not conditional_space.find_conflicts(draw):
                return draw
        return None

    def iter_quasi_random_draws(self) -> Iterator[Draw]:
        """The first STARTUP_TRIALS draws alternate: global, then local to the baseline or the best imported trial.

        After that, every third draw is global, since TPE otherwise converges on settings with good early epochs.
        """
        run, space = self.run, self.run.config.space
        draw_count = len(run.trials) - max(1, run.imported_trial_count)
        cycle_index, cycle_offset = divmod(draw_count - STARTUP_TRIALS + 1, 3)
        if not space or (draw_count >= STARTUP_TRIALS and cycle_offset):
            return
        index, is_local = (
            divmod(draw_count, 2) if draw_count < STARTUP_TRIALS else (STARTUP_TRIALS // 2 - 1 + cycle_index, 0)
        )
        imported_trials = [job for job in run.get_ranked_trials() if job.trial < run.imported_trial_count]
        centre = run.get_settings(imported_trials[0]) if imported_trials else run.config.baseline
        point = _get_sobol_point(
            space, index, Random(f"{run.config.seed} {is_local} {run.imported_trial_count}").getrandbits(32)
        )
        yield {
            name: get_value_near(space[name], centre[name], fraction)
            if is_local
            else get_value_at(space[name], fraction)
            for name, fraction in point.items()
        }

    def create_optuna_sampler(self, seed: int) -> BaseSampler:
        return TPESampler(seed=seed, n_startup_trials=STARTUP_TRIALS, multivariate=True, group=True)

    def _iter_optuna_draws(self, random: Random) -> Iterator[Draw]:
        """Samples every setting. `propose_draw` removes the inactive ones afterwards."""
        self._sync_study()
        while True:
            self.study.sampler = self.create_optuna_sampler(random.getrandbits(32))
            trial = self.study.ask(self.distributions)
            self.study.tell(next(self.trial_numbers), state=TrialState.FAIL)
            yield {
                name: dimension.round_to_grid(value)
                if isinstance(dimension := self.run.config.space[name], Range)
                else value
                for name, value in trial.params.items()
            }

    def _reset_study(self) -> None:
        self._storage = InMemoryStorage()  # it holds one study, so a trial's id equals its number
        self.study = create_study(self.run.config.metric, [], self._storage)
        self.synced_trials: dict[int, tuple[str, int]] = {}  # by trial: its state and its number in `study`
        self.trial_numbers = count()

    def _sync_study(self) -> None:
        """Incremental, since a rebuild costs ten times as much as a draw. TPE ignores the trials marked FAIL.

        A trial that ends is updated in place. TPE depends on the order of trials, which must equal a resumed study's.
        """
        if any(
            state not in ("running", self.run.trials[trial].state) for trial, (state, _) in self.synced_trials.items()
        ):
            self._reset_study()  # a failed trial was retried, and Optuna cannot reopen a finished trial
        for job in self.run.trials:
            state, number = self.synced_trials.get(job.trial, ("", 0))
            if state == job.state or not is_in_space(self.run.config, job):
                continue
            optuna_trial = to_optuna_trial(job, self.distributions)
            if state:
                for step, value in optuna_trial.intermediate_values.items():
                    self._storage.set_trial_intermediate_value(number, step, value)
                self._storage.set_trial_state_values(number, optuna_trial.state, optuna_trial.values)
            else:
                self.study.add_trial(optuna_trial)
                number = next(self.trial_numbers)
            self.synced_trials[job.trial] = job.state, number


def _get_sobol_point(names: Collection[str], index: int, seed: int) -> dict[str, float]:
    """Unlike uniform draws, each block of four Sobol points covers every quarter of every range."""
    point = SobolEngine(len(names), scramble=True, seed=seed).draw(index + 1)[-1].tolist()
    return dict(zip(sorted(names), point, strict=True))


def _iter_grid_draws(conditional_space: ConditionalSpace, random: Random) -> Iterator[Draw]:
    """Every combination of the discrete settings, to find the remaining configurations of a finite space."""
    sizes = {
        name: size for name in sorted(conditional_space.space) if (size := get_grid_size(conditional_space.space[name]))
    }
    for indices, draw in zip(
        product(*map(range, sizes.values())), conditional_space.sample_uniformly(random), strict=False
    ):
        yield draw | {
            name: get_grid_value(conditional_space.space[name], index)
            for name, index in zip(sizes, indices, strict=True)
        }
