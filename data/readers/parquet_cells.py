"""Reads a Parquet table of clips."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow
import pyarrow.parquet

from msa_search.data.dataset import MODALITIES
from msa_search.data.errors import InputError
from msa_search.data.readers.cells import SAMPLE_ROW_COUNT, CellTable, ColumnOptions, Row, resolve_columns


def read_parquet_cells(path: Path, column_options: ColumnOptions) -> CellTable:
    try:
        table = pyarrow.parquet.read_table(path)
        sample = [list(row.values()) for row in table.slice(0, SAMPLE_ROW_COUNT).to_pylist()]
        indices = resolve_columns(table.column_names, sample, column_options, str(path))
        columns = {name: _read_column(table.column(index), name, path) for name, index in indices.items()}
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        raise InputError(f"{path}: truncated, or not a Parquet table of clips ({error}); save it again") from None
    rows = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
    return CellTable(list(columns), [Row(f"{path}, row {number}", row) for number, row in enumerate(rows, 1)])


def _read_column(column: Any, name: str, path: Path) -> list[Any]:
    if not pyarrow.types.is_nested(column.type):
        try:
            return [value.decode() if isinstance(value, bytes) else value for value in column.to_pylist()]
        except UnicodeDecodeError as error:
            raise InputError(
                f"{path}: the {name} column contains bytes that are not UTF-8 ({error.object[:20]!r}); save it as "
                f"strings, or ignore it with --column-map {name}="
            ) from None
    if name not in MODALITIES or not hasattr(column.type, "value_type"):
        expected = "a path or a list of numbers" if name in MODALITIES else "one scalar value"
        raise InputError(
            f"{path}: the {name} column contains {column.type}; give each row {expected}, or ignore it with "
            f"--column-map {name}="
        )
    # Convert through NumPy, since a Python float for each feature value would take ten times the memory.
    clips = column.to_numpy()
    return [np.stack(clip) if clip is not None and len(clip) and clip.dtype == object else clip for clip in clips]
