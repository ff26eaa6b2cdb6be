"""The options of a search, each declared once. The command line and the Python API are generated from them.

This module is imported by `--help`, so it imports no third-party library at module level.
"""

import operator
import os
import re
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msa_search.data.catalog import CORPORA
from msa_search.data.errors import ErrorList, InputError, suggest_name

if TYPE_CHECKING:
    from msa_search.data.read_options import ReadOptions

DEFAULT_FINALIST_COUNT = 3
MAX_TRIALS = 100_000
NO_PRESET = "none"
PRESET_NAMES = (*CORPORA, NO_PRESET)
SEARCH_COMMAND = "search"  # the default command, which has no subcommand name

_MAX_SEED = 2**32 - 1
_SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_DATA_COMMANDS = (SEARCH_COMMAND, "check", "prepare")
_TRAINING_COMMANDS = (SEARCH_COMMAND, "ablate")


@dataclass(frozen=True)
class OptionSpec:
    help: str
    metavar: str | None = None
    commands: tuple[str, ...] = (SEARCH_COMMAND,)
    cli_type: Any = str
    parse: Callable[[Any], Any] = lambda value: value  # accepts a command-line string or a Python value
    limits: tuple[int, int] | None = None  # of an integer, or of each integer in a list
    flag: str | None = None  # None derives the flag from the field's name


def _declare_option(help_text: str, metavar: str | None = None, **spec: Any) -> Any:
    return field(default=None, metadata={"spec": OptionSpec(help_text, metavar, **spec)})


def _declare_path(help_text: str, metavar: str | None = "DIR", **spec: Any) -> Any:
    return _declare_option(help_text, metavar, cli_type=Path, parse=parse_path, **spec)


def _declare_read_option(name: str, help_text: str, metavar: str) -> Any:
    return _declare_option(help_text, metavar, commands=_DATA_COMMANDS, parse=partial(_parse_read_option, name))


def parse_path(path: str | os.PathLike[str]) -> Path:
    return Path(path).expanduser()


def _parse_read_option(name: str, value: Any) -> Any:
    from msa_search.data.read_options import parse_read_options

    return getattr(parse_read_options(**{name: value}), name)


def _parse_duration(duration: str | float) -> float:
    if isinstance(duration, int | float):
        return duration
    component_pattern = r"(\d+(?:\.\d+)?)([smhd])"
    if not re.fullmatch(f"(?:{component_pattern})+", str(duration).lower()):
        raise InputError(f"--time-limit is {duration!r}; give each number a unit, as in 90s, 45m, 1h30m or 2d")
    return sum(
        float(number) * _SECONDS_PER_UNIT[unit] for number, unit in re.findall(component_pattern, duration.lower())
    )


def _parse_settings(settings: Any) -> dict[str, Any]:
    """Values from KEY=VALUE stay strings until the setting's type is known. Without "=", the value is None."""
    if isinstance(settings, Mapping):
        return {str(name).strip().lower(): _to_builtin(value) for name, value in settings.items()}
    parts = [text.partition("=") for text in ([settings] if isinstance(settings, str) else settings)]
    return {name.strip().lower(): value.strip() if separator else None for name, separator, value in parts}


def _to_builtin(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.item() if hasattr(value, "item") else value  # a NumPy scalar, such as a DataFrame cell


def _parse_seeds(seeds: Any) -> list[int]:
    try:
        return [int(seed) for seed in seeds.split(",")] if isinstance(seeds, str) else list(map(operator.index, seeds))
    except TypeError, ValueError:
        raise InputError(f"--seeds is {seeds!r}; give comma-separated integers, as in 1,11,111") from None


@dataclass(frozen=True)
class SearchOptions:
    """None means that an option was not given."""

    space: str | None = _declare_option(
        "A space file, or the name of a bundled space.", "FILE", commands=_DATA_COMMANDS, parse=os.fspath
    )
    data: Path | None = _declare_path(
        "A pickle, a table, or a directory of either.", "PATH", commands=(*_DATA_COMMANDS, "ablate")
    )
    preset: str | None = _declare_option(
        "The hyperparameter preset: mosi, mosei, sims or none.", "NAME", commands=_DATA_COMMANDS, parse=str.lower
    )
    column_map: dict[str, str] | None = _declare_read_option(
        "column_map", "A table's columns, by name or position.", "text=NAME,label=4"
    )
    label_map: dict[str, float] | None = _declare_read_option("label_map", "The score for each label.", "bad=-1,good=1")
    split_ratios: list[float] | None = _declare_read_option(
        "split_ratios", "Split a table at random, by video.", "80,10,10"
    )
    cache_dir: Path | None = _declare_path(
        "For converted data, encoders and frame features.", commands=(*_DATA_COMMANDS, "ablate")
    )
    out: Path | None = _declare_path("The run directory: runs/<space>-<dataset>.")
    resume: Path | None = _declare_path("Resume the run in this directory.")
    start_from: Path | None = _declare_path("Import this run's trials, as after widening a range.", flag="--from")
    trials: int | None = _declare_option(
        "Total trial count; increase it to extend a run.", "N", cli_type=int, limits=(1, MAX_TRIALS)
    )
    time_limit: float | None = _declare_option(
        "Stop, resumably, after this duration: 90s, 45m, 1h30m.",
        "2h",
        commands=_TRAINING_COMMANDS,
        parse=_parse_duration,
    )
    settings: dict[str, Any] | None = _declare_option(
        "Fix one setting. Repeatable.",
        "KEY=VALUE",
        commands=_DATA_COMMANDS,
        cli_type=list[str],
        parse=_parse_settings,
        flag="--set",
    )
    seed: int | None = _declare_option("The sampler's seed (0).", "N", cli_type=int, limits=(0, _MAX_SEED))
    workers: int | None = _declare_option(
        "Concurrent trials. By default, as many as the hardware allows.",
        "N",
        commands=(*_TRAINING_COMMANDS, "check"),
        cli_type=int,
        limits=(1, 1024),
    )
    gpus_per_trial: float | None = _declare_option(
        "Fraction of one GPU, such as 0.25; 0 trains on the CPU.",
        "FRACTION",
        commands=(*_TRAINING_COMMANDS, "check"),
        cli_type=float,
    )
    address: str | None = _declare_option("Join this Ray cluster.", "HOST:PORT", commands=_TRAINING_COMMANDS)
    confirm: int | None = _declare_option(
        f"Finalists to retrain over seeds ({DEFAULT_FINALIST_COUNT}); 0 for none.",
        "K",
        commands=(SEARCH_COMMAND, "check"),
        cli_type=int,
        limits=(0, 100),
    )
    seeds: list[int] | None = _declare_option(
        "The confirmation's seeds.", "1,11", parse=_parse_seeds, limits=(0, _MAX_SEED)
    )
    retry_failed: bool | None = _declare_option(
        "Run the failed trials again.", commands=_TRAINING_COMMANDS, cli_type=bool
    )
    command: str = SEARCH_COMMAND  # selects the phases that run

    @property
    def read_options(self) -> ReadOptions:
        from msa_search.data.read_options import ReadOptions

        return ReadOptions(**{name: value for name in ReadOptions.model_fields if (value := getattr(self, name))})

    @property
    def allows_gpus(self) -> bool:
        return self.gpus_per_trial != 0

    def format_command(self) -> str:
        """The command line that parses to these options."""
        is_search = self.command == SEARCH_COMMAND
        arguments = ["msa-search"] if is_search else ["msa-search", self.command, str(self.resume)]
        formatted_values = self.read_options.format_values()
        if self.time_limit is not None:
            formatted_values["time_limit"] = f"{self.time_limit:.10g}s"
        if self.seeds:
            formatted_values["seeds"] = ",".join(map(str, self.seeds))
        for name in get_option_specs(self.command):
            flag, value = get_flag(name), getattr(self, name)
            if name == "settings":
                arguments += [argument for key, item in (value or {}).items() for argument in (flag, f"{key}={item}")]
            elif value is True:
                arguments.append(flag)
            elif value is not None and value is not False:
                arguments += [flag, formatted_values.get(name, str(value))]
        return shlex.join(arguments)

    def find_errors(self) -> ErrorList:
        errors = ErrorList()
        if self.space is None and self.resume is None:
            errors.append("no space is named; pass --space spaces/misa_gmc.yaml, or --resume DIR to resume a run")
        if self.out and self.resume and self.out.resolve() != self.resume.resolve():
            errors.append(f"--out {self.out} and --resume {self.resume} name two directories; pass one of them")
        if self.preset is not None and self.preset not in PRESET_NAMES:
            errors.append(f"--preset is {self.preset!r}; {suggest_name(self.preset, PRESET_NAMES)}")
        for name, spec in _SPECS.items():
            if spec.limits and (value := getattr(self, name)) is not None:
                low, high = spec.limits
                errors += [
                    f"{get_flag(name)} is {number!r}; it must be from {low} to {high:,}, and an integer"
                    for number in (value if isinstance(value, list) else [value])
                    if not (isinstance(number, Integral) and low <= int(number) <= high)
                ]
        if self.gpus_per_trial and not 0.01 <= self.gpus_per_trial <= 1:
            errors.append(
                f"--gpus-per-trial is {self.gpus_per_trial:g}; a trial uses one GPU at most, so give a fraction from "
                "0.01 to 1, or 0 for the CPU"
            )
        if self.seeds is not None and (not self.seeds or len(set(self.seeds)) < len(self.seeds)):
            errors.append(f"--seeds is {','.join(map(str, self.seeds))!r}; list each seed once, as in 1,11,111")
        return errors


_SPECS: dict[str, OptionSpec] = {item.name: item.metadata["spec"] for item in fields(SearchOptions) if item.metadata}


def get_option_specs(command: str) -> dict[str, OptionSpec]:
    return {name: spec for name, spec in _SPECS.items() if command in spec.commands}


def get_flag(name: str) -> str:
    return _SPECS[name].flag or f"--{name.replace('_', '-')}"


def parse_options(command: str, values: Mapping[str, Any], run_directory: Path | None = None) -> SearchOptions:
    """`values` are the options of `command`. `run_directory` is the argument of a command that resumes a run."""
    specs = get_option_specs(command)
    for name in values.keys() - specs.keys():
        raise TypeError(f"{command}() has no option {name!r}; {suggest_name(name, specs)}")
    parsed = {name: specs[name].parse(value) for name, value in values.items() if value is not None}
    return SearchOptions(command=command, **{"resume": run_directory, **parsed})


def to_relative_path(directory: Path) -> Path:
    return directory.relative_to(Path.cwd()) if directory.is_relative_to(Path.cwd()) else directory


def get_resume_command(directory: Path, command: str = SEARCH_COMMAND) -> str:
    return SearchOptions(resume=to_relative_path(directory), command=command).format_command()


def get_confirm_command(directory: Path, finalist_count: int) -> str:
    """Uses DEFAULT_FINALIST_COUNT if `finalist_count` is 0, as in a run that skipped confirmation."""
    options = SearchOptions(resume=to_relative_path(directory), confirm=finalist_count or DEFAULT_FINALIST_COUNT)
    return options.format_command()
