"""Reads a space file and `--set` options, and checks each value against the model's settings."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ruamel.yaml.error import YAMLError

from msa_search.data.errors import ErrorList, InputError, suggest_name, truncate_repr
from msa_search.data.metrics import ALL_METRICS
from msa_search.data.read_options import ReadOptions, parse_read_option
from msa_search.models.registry import MODELS, find_model
from msa_search.models.settings import ENCODER_SETTINGS, Settings, Value
from msa_search.search.config.bundled_spaces import find_space
from msa_search.search.config.options import MAX_TRIALS, PRESET_NAMES
from msa_search.search.config.space import Dimension, Range, Space
from msa_search.search.config.yaml_loader import Entry, YamlFile, parse_yaml, to_builtin

_KEYS = ("model", "metric", "trials", "prune", "data", "preset", "fixed", "space", *ReadOptions.model_fields)
_CHOICES: dict[str, Iterable[str]] = {"metric": ALL_METRICS, "preset": PRESET_NAMES}


def read_space(path_or_name: str, errors: ErrorList) -> Space:
    """Returns the valid entries and appends errors to `errors`. An error that prevents further parsing is raised."""
    path = find_space(path_or_name)
    try:
        file = YamlFile(path, path_or_name)
    except OSError as error:
        raise InputError(f"{path_or_name}: {error.strerror}; check the file's permissions") from None
    entries = list(file.iter_entries(file.content)) if isinstance(file.content, dict) else []
    if {"parameters", "method"} <= {entry.key for entry in entries}:
        raise InputError(
            f"{path_or_name}: this is a W&B sweep; in a space file, `parameters` becomes `space`, `min` and `max` "
            "become `low` and `high`, `values` becomes a plain list, and `model: misa_gmc` replaces the other keys"
        )
    top_level: dict[str, Any] = {}
    for entry in _iter_unique_entries((replace(entry, key=entry.key.replace("-", "_")) for entry in entries), errors):
        with errors.collect():
            top_level[entry.key] = _parse_top_level_value(entry, path.parent)
    if "model" not in top_level:
        has_model_key = any(entry.key == "model" for entry in entries)
        missing_model_error = f"{path_or_name}:1: no model is named; add a line such as `model: misa_gmc`"
        raise InputError(*([] if has_model_key else [missing_model_error]))
    settings = find_model(top_level["model"]).load().Settings
    for block, parse_entry in (("fixed", _parse_setting), ("space", _parse_dimension)):
        raw_block, top_level[block] = top_level.get(block), {}
        for entry in _iter_unique_entries(_flatten_entries(file, raw_block, settings) if raw_block else [], errors):
            with errors.collect():
                top_level[block][entry.key] = parse_entry(
                    settings, _check_setting_name(settings, entry), entry.value, path.parent
                )
    read_options = ReadOptions(**{name: top_level.pop(name) for name in ReadOptions.model_fields if name in top_level})
    return Space(name=path.stem, read_options=read_options, **top_level)


def read_overrides(overrides: Mapping[str, Any], settings: type[Settings], errors: ErrorList) -> dict[str, Value]:
    """The values of --set or `settings=`. A string is parsed as YAML, unless the setting's type is `str`."""
    values = {}
    for name, value in overrides.items():
        with errors.collect():
            if value is None:
                raise InputError(f"--set {name}: there is no value; write KEY=VALUE, as in train.lr=1e-3")
            entry = _check_setting_name(settings, Entry(name, value, "--set", f"{name}={value}"))
            if isinstance(value, str) and settings.get_fields()[name].annotation is not str:
                with suppress(YAMLError, ValueError):
                    value = to_builtin(parse_yaml(value))
            values[name] = _parse_setting(settings, entry, value, Path())
    return values


def _iter_unique_entries(entries: Iterable[Entry], errors: ErrorList) -> Iterator[Entry]:
    seen: dict[str, Entry] = {}
    for entry in entries:
        if seen.setdefault(entry.key, entry) is entry:
            yield entry
        else:
            errors.append(
                f"{entry.location}: duplicate key {entry.key}, first at {seen[entry.key].location}; keep one of them"
            )


def _parse_top_level_value(entry: Entry, directory: Path) -> Any:
    key, value = entry.key, entry.value
    if key not in _KEYS:
        remedy = "indent it under `fixed:` or `space:`" if "." in key else suggest_name(key, _KEYS)
        raise InputError(f"{entry.location}: {key} is not a key of a space file; {remedy}")
    if key in ReadOptions.model_fields:
        return parse_read_option(key, value, f"{entry.location}: {key}")
    name = str(value).strip().lower().replace("-", "_")
    if key == "model":
        try:
            return find_model(name if name in MODELS else str(value).strip()).name
        except InputError as error:
            remedy = str(error)
    elif key in _CHOICES:
        if name in _CHOICES[key]:
            return name
        remedy = suggest_name(name, _CHOICES[key])
    elif key == "trials":
        if type(value) in (int, float) and 1 <= value <= MAX_TRIALS and value == int(value):
            return int(value)
        remedy = f"it must be an integer from 1 to {MAX_TRIALS:,}"
    elif key == "prune":
        if isinstance(value, bool):
            return value
        remedy = "it must be true or false"
    elif key == "data":
        if isinstance(value, str) and value.strip():
            return str((directory / Path(value).expanduser()).absolute())
        remedy = "it must be a path"
    else:
        if value is None or isinstance(value, dict):
            return entry.raw
        remedy = "indent one `name: value` line under it for each setting"
    raise InputError(f"{entry.location}: {key} is {truncate_repr(value)}; {remedy}")


def _flatten_entries(file: YamlFile, block: Any, settings: type[Settings]) -> Iterator[Entry]:
    """`gate: {temperature: 1}` means the same as `gate.temperature: 1`."""
    for entry in file.iter_entries(block):
        if entry.key in settings.model_fields and isinstance(entry.raw, dict):
            yield from (
                replace(nested_entry, key=f"{entry.key}.{nested_entry.key}")
                for nested_entry in file.iter_entries(entry.raw)
            )
        else:
            yield entry


def _check_setting_name(settings: type[Settings], entry: Entry) -> Entry:
    names = settings.get_fields()
    if entry.key not in names:
        suffix_matches = [name for name in names if name.endswith(f".{entry.key}")]
        remedy = f"did you mean {' or '.join(suffix_matches)}?" if suffix_matches else ""
        remedy = remedy or suggest_name(entry.key, names, "`msa-search check --space FILE` lists them")
        raise InputError(f"{entry.location}: {entry.key} is not a setting; {remedy}")
    return entry


def _parse_setting(settings: type[Settings], entry: Entry, value: Any, directory: Path) -> Value:
    try:
        converted = settings.convert(entry.key, value)
    except ValueError as error:
        remedy = str(error)
        if isinstance(value, list | dict):
            remedy = "a range or a list of choices belongs under `space:`, and contains only scalars"
        elif re.fullmatch(r"-?\d+,\d+", str(value)):
            remedy = "write it with a decimal point"
        raise InputError(f"{entry.location}: {entry.key} is {truncate_repr(value)}; {remedy}") from None
    if entry.key in ENCODER_SETTINGS and converted != "tiny":
        local_path = directory / Path(str(converted)).expanduser()
        return str(local_path.resolve()) if local_path.is_dir() else converted
    return converted


def _parse_dimension(settings: type[Settings], entry: Entry, value: Any, directory: Path) -> Dimension:
    def create_error(message: str) -> InputError:
        return InputError(f"{entry.location}: {entry.key} {message}")

    source_line = entry.line.partition("#")[0]
    if re.search(r"\d,\d", source_line) and (isinstance(value, dict) or re.search(r"[,;]\s|;", source_line)):
        raise create_error(
            f"seems to have decimal commas ({source_line.strip()}); use decimal points, and `, ` between values"
        )
    if isinstance(value, list) and value:
        choices = [_parse_setting(settings, entry, choice, directory) for choice in value]
        if len(set(choices)) < len(choices):
            raise create_error(f"has a duplicate choice in {truncate_repr(value)}; list each once")
        return choices
    if not isinstance(value, dict):
        raise create_error(
            f"is {truncate_repr(value)}; give {{low: .., high: ..}} or a list of choices, or move it under `fixed:`"
        )
    if settings.get_fields()[entry.key].annotation not in (int, float):
        raise create_error("is not a number, so it has no range; give a list of choices")
    if not {"low", "high"} <= set(value) <= {"low", "high", "log", "step"}:
        raise create_error(f"has the keys {', '.join(value)}; a range needs low and high, and may have log or step")
    low, high = (_parse_setting(settings, entry, value[bound], directory) for bound in ("low", "high"))
    assert isinstance(low, int | float) and isinstance(high, int | float)
    log, step = value.get("log", False), value.get("step")
    if low >= high:
        raise create_error(
            f"ranges from {low} to {high}; low must be below high, and a single value belongs under `fixed:`"
        )
    if not isinstance(log, bool) or (log and (low <= 0 or step is not None)):
        raise create_error(f"has log: {log} from {low}; log is true or false, and needs low above 0 and no step")
    if step is not None:
        is_valid_step = type(step) in (int, type(low)) and 0 < step <= high - low + 1e-12
        if not is_valid_step or not math.isclose((high - low) / step, round((high - low) / step)):
            raise create_error(f"has the step {truncate_repr(step)}; choose one that divides {low} to {high} evenly")
    return Range(low=low, high=high, log=log, step=step)
