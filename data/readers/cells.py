"""The rows of a table in any format, keyed by the standard column names."""

import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from msa_search.data.dataset import parse_split_name
from msa_search.data.errors import InputError, format_list, truncate_repr
from msa_search.data.read_options import COLUMNS, normalize_name

SAMPLE_ROW_COUNT = 20  # rows used for header detection and error messages
_COLUMN_ALIASES = {"mode": "split"}


@dataclass(frozen=True)
class Row:
    location: str
    cells: dict[str, Any]

    def get_text(self, column: str) -> str:
        value = self.cells.get(column)
        return "" if value is None else str(value).strip()


@dataclass
class CellTable:
    columns: list[str]
    rows: list[Row]
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class ColumnOptions:
    column_map: Mapping[str, str]
    is_labelled: bool
    label_keys: Collection[str] = ()
    is_inherited: bool = False  # `column_map` comes from a run, and applies only to the columns that exist

    def get_text_header_names(self) -> set[str]:
        """The header names that can identify the text column."""
        source = self.column_map.get("text", "text")
        return {normalize_name(source), *(["text"] if self.is_inherited else [])}


def to_column_name(header_name: str) -> str:
    name = normalize_name(header_name)
    return _COLUMN_ALIASES.get(name, name)


def resolve_columns(
    header: Sequence[str] | None, sample: Sequence[Sequence[Any]], column_options: ColumnOptions, location: str
) -> dict[str, int]:
    """The index of each column that is read. `sample` is the first rows; `header` is None if the table has none."""
    names, column_count = [normalize_name(name) for name in header or []], len(sample[0] if header is None else header)
    column_map = column_options.column_map
    if column_options.is_inherited and "text" in names and normalize_name(column_map.get("text", "text")) not in names:
        column_map = {}  # the table uses the standard column names
    indices = {}
    for column in COLUMNS:
        source = column_map.get(column)
        if source is None:
            matches = [index for index, name in enumerate(names) if to_column_name(name) == column]
        else:
            matches = [index for index, name in enumerate(names) if source and name == normalize_name(source)]
            if not matches and source.isdecimal() and 1 <= int(source) <= column_count:
                matches = [int(source) - 1]
            if source and not matches and not (column_options.is_inherited and column != "text"):
                raise InputError(
                    f"{location}: --column-map has {column}={source}, and there is no such column; "
                    f"{_describe_columns(header, sample)}"
                )
        if header and len(matches) > 1:
            raise InputError(
                f"{location}: {' and '.join(repr(header[index]) for index in matches)} both name the {column} column; "
                f"choose one by its position, as in --column-map {column}={matches[0] + 1}"
            )
        if matches:
            indices[column] = matches[0]
    required_columns = ("text", "label") if column_options.is_labelled else ("text",)
    if missing_columns := [column for column in required_columns if column not in indices]:
        reason = "no header row" if header is None and not column_map else f"no {' or '.join(missing_columns)} column"
        suggestion = _suggest_column_map(header, sample, column_map, indices, missing_columns)
        raise InputError(f"{location}: {reason}; {_describe_columns(header, sample)}. {suggestion}")
    return indices


def _describe_columns(header: Sequence[str] | None, sample: Sequence[Sequence[Any]]) -> str:
    if header is not None:
        return f"the columns are {format_list([repr(name) for name in header], 30)}"
    cells = [f"{position}={truncate_repr(cell, 30)}" for position, cell in enumerate(sample[0], 1)]
    return f"the first row, by position, is {format_list(cells, 30)}"


def _suggest_column_map(
    header: Sequence[str] | None,
    sample: Sequence[Sequence[Any]],
    column_map: Mapping[str, str],
    indices: Mapping[str, int],
    missing_columns: Sequence[str],
) -> str:
    """The label column is never inferred, since a wrong column would produce plausible but incorrect scores."""
    names = header if header is not None else [str(position) for position in range(1, len(sample[0]) + 1)]
    columns = [[row[index] for row in sample if index < len(row)] for index in range(len(names))]
    suggestion = dict(column_map)
    if "text" in missing_columns and columns:
        mean_byte_counts = [
            fmean([len(cell.encode()) for cell in cells if isinstance(cell, str)] or [0]) for cells in columns
        ]
        unused_indices = [index for index in range(len(names)) if index not in indices.values()]
        suggestion["text"] = (
            names[max(unused_indices, key=mean_byte_counts.__getitem__)] if unused_indices else "COLUMN"
        )
    if "label" in missing_columns:
        suggestion["label"] = "COLUMN"
    split_columns = [
        name for name, cells in zip(names, columns, strict=True) if cells and all(map(parse_split_name, cells))
    ]
    if split_columns and "split" not in indices:
        suggestion["split"] = split_columns[0]
    option = shlex.quote(",".join(f"{column}={source}" for column, source in suggestion.items()))
    reference_type = "name" if header else "position"
    return f"Add --column-map {option}" + (
        f", with the label's {reference_type} for COLUMN" if "label" in missing_columns else ""
    )
