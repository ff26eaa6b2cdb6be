"""Parses YAML with line numbers, and with limits on file size, nesting depth and value count."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError
from ruamel.yaml.scalarbool import ScalarBoolean

from msa_search.data.errors import InputError
from msa_search.data.filesystem import read_text

MAX_BYTES = 64 * 1024
MAX_DEPTH = 10
MAX_VALUES = 10_000  # with aliases expanded


@dataclass(frozen=True)
class Entry:
    key: str
    raw: Any
    location: str
    line: str  # the source text

    @property
    def value(self) -> Any:
        return to_builtin(self.raw)


def to_builtin(value: Any) -> Any:
    """Convert ruamel's subclasses to built-in types, recursively."""
    if isinstance(value, dict):
        return {str(key).lower(): to_builtin(item) for key, item in value.items()}
    if isinstance(value, list):
        return [to_builtin(item) for item in value]
    if isinstance(value, ScalarBoolean):
        return bool(value)
    return next((builtin(value) for builtin in (bool, int, float, str) if isinstance(value, builtin)), value)


def parse_yaml(text: str) -> Any:
    yaml = YAML()
    yaml.max_depth = MAX_DEPTH
    content = yaml.load(text)
    stack, value_count = [content], 0
    while stack:
        item = stack.pop()
        stack += [*item, *item.values()] if isinstance(item, dict) else item if isinstance(item, list | tuple) else []
        if (value_count := value_count + 1) > MAX_VALUES:
            raise YAMLError(f"it contains more than {MAX_VALUES:,} values")
    return content


class YamlFile:
    def __init__(self, path: Path, display_name: str) -> None:
        if (size := path.stat().st_size) > MAX_BYTES:
            raise InputError(
                f"{display_name}: {size:,} bytes is over the limit of {MAX_BYTES:,}; is this the space file?"
            )
        text = read_text(path)
        self.display_name, self.lines = display_name, text.splitlines()
        try:
            self.content = parse_yaml(text)
        except (YAMLError, ValueError, TypeError) as error:
            mark = getattr(error, "problem_mark", None)
            line_index = min(mark.line, len(self.lines) - 1) if mark else 0
            problem, remedy = (
                getattr(error, "problem", None) or str(error),
                "correct the YAML here or just above",
            )
            if "\t" in self.lines[line_index]:
                problem, remedy = "a tab is on this line", "YAML allows only spaces"
            elif "duplicate key" in problem:
                problem, remedy = (
                    f"{problem.partition(' with value')[0].removeprefix('found ')}",
                    "keep one of them",
                )
            elif "depth" in problem:
                problem, remedy = f"nested more than {MAX_DEPTH} deep", "a space file needs 4 levels at most"
            raise InputError(f"{display_name}:{line_index + 1}: {problem.splitlines()[0][:200]}; {remedy}") from None

    def iter_entries(self, mapping: Any) -> Iterator[Entry]:
        key_positions = mapping.lc.data or {}  # a merged key has no line of its own
        for key, value in mapping.items():
            line_index = key_positions[key][0] if key in key_positions else mapping.lc.line
            yield Entry(
                str(key).strip().lower(), value, f"{self.display_name}:{line_index + 1}", self.lines[line_index]
            )
