"""Validates a custom model's class and outputs against the `Model` interface."""

from collections.abc import Mapping
from typing import Any, Literal, get_origin

from torch import Tensor

from msa_search.data.catalog import CORPORA
from msa_search.data.errors import ErrorList, InputError, suggest_name
from msa_search.data.source import DEMO
from msa_search.models.base import Loss, Model, Output
from msa_search.models.settings import Facts, Group, Settings


def validate_model_class(name: str, model: Any) -> type[Model]:
    if not (isinstance(model, type) and issubclass(model, Model)):
        raise InputError(f"{name} is not a subclass of Model; derive it from msa_search.models.api.Model")
    errors = ErrorList()
    if model.forward is Model.forward:
        errors.append("it has no forward method; add one that takes a Batch and returns an Output")
    if isinstance(model.Settings, type) and issubclass(model.Settings, Settings):
        settings_errors = _find_settings_errors(model.Settings)
        errors += settings_errors or _find_preset_errors(model) + _find_hook_errors(model.Settings)
    else:
        errors.append("its Settings is not a subclass of Settings; derive it from msa_search.models.api.Settings")
    if not (isinstance(model.title, str) and isinstance(model.heat_map, tuple) and len(model.heat_map) == 2):
        errors.append("its title must be a string, and its heat_map a tuple of a title and a column label")
    ErrorList(f"{name}: {error}" for error in errors).raise_if_any()
    return model


def _find_settings_errors(settings: type[Settings]) -> list[str]:
    ungrouped_names = [name for name, field in settings.model_fields.items() if not isinstance(field.default, Group)]
    if ungrouped_names:
        return [
            f"Settings.{name} is not a group; put settings in a subclass of Group, and add that as "
            "`head: Head = Head()`"
            for name in ungrouped_names
        ]
    return [
        f"the setting {name} must have a lower-case name, and be a bool, int, float, str or Literal"
        for name, field in settings.get_fields().items()
        if name != name.lower()
        or not (field.annotation in (bool, int, float, str) or get_origin(field.annotation) is Literal)
    ]


def _find_hook_errors(settings: type[Settings]) -> list[str]:
    defaults = settings()
    facts = Facts(frozenset({"audio", "vision"}), {defaults.text.encoder: 12})
    return [
        f"Settings.{hook} returned {_describe_type(actual)}; return a {expected_type.__name__}, which may be empty"
        for hook, expected_type in {"inputs": dict, "switched_off": dict, "conflicts": list}.items()
        if not isinstance(actual := getattr(defaults, hook)(facts), expected_type)
    ]


def _find_preset_errors(model: type[Model]) -> list[str]:
    errors, known_fields = [], model.Settings.get_fields()
    for preset, values in model.presets.items():
        if preset not in (*CORPORA, DEMO, "none") or not isinstance(values, Mapping):
            errors.append(
                f"presets has the key {preset!r}; give a dict of values for any of {', '.join(CORPORA)}, demo, none"
            )
            continue
        for name, value in values.items():
            try:
                model.Settings.convert(name, value)
            except KeyError:
                errors.append(
                    f"its preset {preset} sets {name}, which is not a setting; {suggest_name(name, known_fields)}"
                )
            except ValueError as error:
                errors.append(f"its preset {preset} sets {name} to {value!r}; {error}")
    return errors


def find_output_errors(output: Any, clip_count: int) -> list[str]:
    if not isinstance(output, Output):
        return [f"forward returned {_describe_type(output)}; return Output(prediction), with any further losses"]
    errors = []
    if not isinstance(output.prediction, Tensor) or output.prediction.shape != (clip_count,):
        actual = _describe_type(output.prediction)
        errors.append(f"the prediction for {clip_count} clips is {actual}; give the shape ({clip_count},)")
    for name, loss in output.losses.items():
        if name == "task":
            errors.append("a loss is named task, which is reserved for the task loss; rename it")
        elif not (isinstance(loss, Loss) and isinstance(loss.value, Tensor) and loss.value.ndim == 0):
            actual = _describe_type(loss.value if isinstance(loss, Loss) else loss)
            errors.append(f"the loss {name} is {actual}; give Loss(value, weight), whose value is a tensor of shape ()")
    return errors + [
        f"the diagnostic {name} is {_describe_type(values)}; give a tensor of shape ({clip_count}, columns)"
        for name, values in output.diagnostics.items()
        if not isinstance(values, Tensor) or values.ndim != 2 or len(values) != clip_count
    ]


def _describe_type(value: object) -> str:
    return f"a tensor of shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
