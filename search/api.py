"""The Python API for searches, documented in docs/python.md."""

import inspect
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msa_search.data.errors import InputError
from msa_search.models.settings import Value
from msa_search.search.config.options import SEARCH_COMMAND, SearchOptions, get_option_specs, parse_options, parse_path
from msa_search.search.exceptions import SearchFailed
from msa_search.search.executor.signals import Stopped
from msa_search.search.hpo.phases import create_phases, format_progress
from msa_search.search.storage.ledger import read_run
from msa_search.search.storage.run_state import RunState

if TYPE_CHECKING:
    from pandas import DataFrame

__all__ = ["InputError", "Run", "SearchFailed", "Stopped", "ablate", "open_run", "search"]

type PathLike = str | os.PathLike[str]


class Run:
    """A snapshot of a run directory. Reading it writes nothing, and imports no model."""

    def __init__(self, folder: PathLike | RunState, timed_out: bool = False) -> None:
        self._state = folder if isinstance(folder, RunState) else read_run(parse_path(folder))
        self.folder: Path = self._state.directory
        self.timed_out = timed_out

    def __fspath__(self) -> str:
        return str(self.folder)

    def __repr__(self) -> str:
        return f"<Run {self.folder}: {format_progress(create_phases(self._state))}>"

    def table(self, name: str) -> DataFrame:
        """`name` is one of trials, epochs, best, seeds, ablations, predictions and diagnostics."""
        from msa_search.search.output.run_tables import build_table

        return build_table(self._state, name).to_pandas()

    @property
    def verdict(self) -> str | None:
        """A summary of the confirmed winner's test score, or None before confirmation ends."""
        from msa_search.search.output.run_rows import format_run_verdict

        return format_run_verdict(self._state)

    @property
    def best_settings(self) -> dict[str, Value] | None:
        """Every setting of the confirmed winner, or else of the best trial so far."""
        return self._state.get_settings(job) if (job := self._state.best_trial) else None

    def predict(
        self,
        data: PathLike,
        cache_dir: PathLike | None = None,
        column_map: Mapping[str, str | int] | str | None = None,
        ensemble: bool = True,
    ) -> DataFrame:
        """The winner's predictions, with the columns of `msa-search predict`. `ensemble=False` is --no-ensemble."""
        from msa_search.search.predict import open_clips, predict_clips

        cache_path = None if cache_dir is None else parse_path(cache_dir)
        return predict_clips(
            self._state, open_clips(self._state, parse_path(data), cache_path, column_map), cache_path, ensemble
        )


def open_run(folder: PathLike) -> Run:
    return Run(folder)


def _add_options_to_signature[F: Callable[..., Run]](command: str) -> Callable[[F], F]:
    """Add the options of `command` to the function's signature, for `help` and notebook autocompletion."""

    def set_signature(function: F) -> F:
        signature = inspect.signature(function)
        first_parameter, _ = signature.parameters.values()
        option_names = [name for name in get_option_specs(command) if name != first_parameter.name]
        option_parameters = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None) for name in option_names
        ]
        function.__signature__ = signature.replace(parameters=[first_parameter, *option_parameters])  # type: ignore[attr-defined]
        return function

    return set_signature


@_add_options_to_signature(SEARCH_COMMAND)
def search(space: PathLike | None = None, **options: Any) -> Run:
    """Start or resume a search. The options are the command line's, with `settings` for --set."""
    return _execute_session(parse_options(SEARCH_COMMAND, {"space": space, **options}))


@_add_options_to_signature("ablate")
def ablate(folder: PathLike, **options: Any) -> Run:
    """Start or resume the ablations of a run's confirmed winner."""
    return _execute_session(parse_options("ablate", options, parse_path(folder)))


def _execute_session(options: SearchOptions) -> Run:
    from msa_search.search.runner import run_session

    result = run_session(options)
    return Run(result.run, result.timed_out)
