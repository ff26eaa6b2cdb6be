"""Options for reading a table: `column_map`, `label_map` and `split_ratios`."""

import math
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, Self

from pydantic import BaseModel, ConfigDict

from msa_search.data.errors import InputError, suggest_name, truncate_repr

COLUMNS = (
    *("text", "label", "split", "id", "video_id", "clip_id", "video", "image", "audio", "vision"),
    *("label_t", "label_a", "label_v"),
)
_EXAMPLES = {
    "column_map": "text=Sentence,label=Score or text=3,label=4",
    "label_map": "negative=-1,neutral=0,positive=1",
    "split_ratios": "80,10,10",
}


class ReadOptions(BaseModel):
    model_config = ConfigDict(frozen=True)

    column_map: dict[str, str] = {}  # standard column -> a header name, a 1-based position, or "" to ignore the column
    label_map: dict[str, float] = {}  # keyed by `get_label_key`
    split_ratios: list[float] = []  # of train, valid and optionally test

    def override(self, other: ReadOptions) -> Self:
        return self.model_copy(update=other.model_dump(exclude_defaults=True))

    def format_values(self) -> dict[str, str]:
        """The options that are set, in command-line syntax."""
        values = {
            "column_map": ",".join(f"{column}={source}" for column, source in self.column_map.items()),
            "label_map": ",".join(f"{key}={number:.15g}" for key, number in self.label_map.items()),
            "split_ratios": ",".join(f"{ratio:.15g}" for ratio in self.split_ratios),
        }
        return {name: text for name, text in values.items() if text}


def normalize_name(name: str) -> str:
    return "_".join(name.lower().replace("-", " ").split())


def get_label_key(value: object) -> str:
    """Equal for labels that differ only in letter case, spacing or number format."""
    text = " ".join(str(value).casefold().split())
    with suppress(ValueError):
        return f"{float(text) + 0.0:.15g}"
    return text


def parse_read_options(**values: Any) -> ReadOptions:
    """Accepts command-line strings, and the Python API's strings, mappings and sequences."""
    provided_values = {name: value for name, value in values.items() if value is not None}
    return ReadOptions(
        **{
            name: parse_read_option(name, value, f"--{name.replace('_', '-')}")
            for name, value in provided_values.items()
        }
    )


def parse_read_option(name: str, value: Any, location: str) -> Any:
    parse_value = {"column_map": _parse_column_map, "label_map": _parse_label_map, "split_ratios": _parse_ratios}[name]
    try:
        return parse_value(value)
    except ValueError as error:
        raise InputError(f"{location} is {truncate_repr(value)}; {error}, as in {_EXAMPLES[name]}") from None


def _parse_pairs(value: Any, separator: str) -> list[tuple[Any, Any]]:
    if isinstance(value, Mapping):
        return list(value.items())
    parts = [part.partition("=") for part in re.split(separator, value.strip())] if isinstance(value, str) else []
    if not parts or not all(key.strip() and equals for key, equals, _ in parts):
        raise ValueError("write KEY=VALUE pairs, separated by commas")
    return [(key, item) for key, _, item in parts]


def _to_unique_dict[T](pairs: Iterable[tuple[str, T]]) -> dict[str, T]:
    result: dict[str, T] = {}
    for key, item in pairs:
        if key in result:
            raise ValueError(f"give {key} once")
        result[key] = item
    return result


def _to_number(value: Any) -> float:
    with suppress(ValueError, TypeError):
        if math.isfinite(number := float(str(value).replace("−", "-"))):
            return number
    raise ValueError(f"replace {truncate_repr(value)} with a number")


def _parse_column_map(value: Any) -> dict[str, str]:
    pairs = _parse_pairs(value, r",(?=[^,=]+=)")  # a header name can contain a comma
    sources = ((normalize_name(str(key)), "" if source is None else str(source).strip()) for key, source in pairs)
    column_map = _to_unique_dict(("split" if key == "mode" else key, source) for key, source in sources)
    for column in column_map.keys() - set(COLUMNS):
        raise ValueError(
            f"{column} is not a column that is read ({suggest_name(column, COLUMNS)}); write the standard name first"
        )
    return column_map


def _parse_label_map(value: Any) -> dict[str, float]:
    if isinstance(value, str):  # a label can contain a comma, and a number cannot
        value = re.sub(r"(=[^,=]*),", "\\1\n", value)
    return _to_unique_dict((get_label_key(key), _to_number(number)) for key, number in _parse_pairs(value, "\n"))


def _parse_ratios(value: Any) -> list[float]:
    parts = value.split(",") if isinstance(value, str) else value if isinstance(value, Iterable) else [value]
    ratios = list(map(_to_number, parts))
    if len(ratios) not in (2, 3) or min(ratios[:2]) <= 0 or ratios[-1] < 0:
        raise ValueError("give positive ratios for train, valid and optionally test")
    if not any(math.isclose(sum(ratios), total, rel_tol=0.011) for total in (1, 10, 100)):
        raise ValueError(f"the ratios add up to {sum(ratios):g}, and must add up to 100")
    return ratios if ratios[-1] else ratios[:2]
