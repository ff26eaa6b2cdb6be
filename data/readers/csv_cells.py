"""Reads delimited text, detecting the delimiter and the header row."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from msa_search.data.dataset import parse_split_name
from msa_search.data.errors import ErrorList, InputError, truncate_repr
from msa_search.data.filesystem import read_text
from msa_search.data.read_options import COLUMNS, get_label_key, normalize_name
from msa_search.data.readers.cells import (
    SAMPLE_ROW_COUNT,
    CellTable,
    ColumnOptions,
    Row,
    resolve_columns,
    to_column_name,
)
from msa_search.data.readers.labels import is_number

_DELIMITERS = ",;\t|"
_HEADER_NAME_PATTERN = re.compile(r"[^\W\d][\w ,()-]*")
_MISSING_VALUES = ("na", "nan", "inf", "none", "null")


class _Record(NamedTuple):
    line_number: int  # of its first line, 1-based
    cells: list[str]


def read_csv_cells(path: Path, column_options: ColumnOptions) -> CellTable:
    lines = io.StringIO(read_text(path), newline="").readlines()
    delimiters = sorted(_DELIMITERS, key=lambda delimiter: delimiter != "\t" or path.suffix.lower() != ".tsv")
    samples = {delimiter: list(islice(_parse_records(lines, delimiter), SAMPLE_ROW_COUNT)) for delimiter in delimiters}
    if not any(line.strip() for line in lines) or not all(samples.values()):
        raise InputError(
            f"{path}:1: the file is empty; add a header such as id,text,label,split, and a row for each clip"
        )
    delimiter, first_record = _find_header(samples, column_options) or _find_first_row(samples)
    records = _read_records(lines, first_record, delimiter, path)
    has_header = _is_header(first_record.cells, records[1:], column_options)
    header, records = (first_record.cells, records[1:]) if has_header else (None, records)
    sample = [record.cells for record in records[:SAMPLE_ROW_COUNT]]
    indices = resolve_columns(header, sample, column_options, f"{path}:{first_record.line_number}")
    table, errors = CellTable(list(indices), []), ErrorList()
    if any(line.strip(f"{delimiter} \r\n") for line in lines[: first_record.line_number - 1]):
        table.notes.append(
            f"The table starts on line {first_record.line_number} of {path.name}; the preceding lines were skipped."
        )
    if has_header and column_options.column_map.get("text", "").isdecimal():
        table.notes.append(f"Line {first_record.line_number} of {path.name} was read as a header.")
    # Trailing empty cells are valid if every row has them. Otherwise they indicate an unquoted delimiter.
    column_count = len(first_record.cells)
    max_cell_count = max(column_count, min((len(record.cells) for record in records), default=0))
    for line_number, cells in records:
        if not max(indices.values()) < len(cells) <= max_cell_count or any(
            cell.strip() for cell in cells[column_count:]
        ):
            errors.append(
                f"{path}:{line_number}: {len(cells)} cells under a {'header' if has_header else 'first row'} of "
                f"{column_count} ({truncate_repr(delimiter.join(cells))}); quote a cell that contains "
                f"{delimiter!r}, complete the row, or remove it"
            )
        else:
            table.rows.append(Row(f"{path}:{line_number}", {column: cells[index] for column, index in indices.items()}))
    errors.raise_if_any(max_count=10)
    return table


def _parse_records(lines: Sequence[str], delimiter: str, strict_path: Path | None = None) -> Iterator[_Record]:
    """Yield each non-blank record. If `strict_path` is None, the first error ends the iteration."""
    reader, line_number = csv.reader(lines, delimiter=delimiter, strict=strict_path is not None), 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield _Record(line_number, cells)
            line_number = reader.line_num + 1
    except csv.Error as error:
        if strict_path is None:
            yield _Record(line_number, lines[line_number - 1].rstrip("\r\n").split(delimiter))
        elif "field limit" in str(error) and reader.line_num == line_number:
            raise InputError(
                f"{strict_path}:{line_number}: a cell is longer than the limit of {csv.field_size_limit():,} "
                "characters; shorten it, or save the table as Parquet or JSON lines"
            ) from None
        else:
            raise InputError(
                f'{strict_path}:{line_number}: invalid quoting ({error}); put the whole cell in "..." and '
                "double each mark inside it"
            ) from None


def _find_header(samples: dict[str, list[_Record]], column_options: ColumnOptions) -> tuple[str, _Record] | None:
    """Of the rows that name the text column, the one with the most known column names, and its delimiter."""
    text_names = {name for name in column_options.get_text_header_names() if not name.isdecimal()}
    known_names = {*COLUMNS, *map(to_column_name, column_options.column_map.values())}
    candidates = [
        (delimiter, record)
        for delimiter, records in samples.items()
        for record in records
        if text_names.intersection(map(normalize_name, record.cells))
    ]

    def get_rank(candidate: tuple[str, _Record]) -> tuple[int, int]:
        return sum(to_column_name(cell) in known_names for cell in candidate[1].cells), -candidate[1].line_number

    return max(candidates, key=get_rank, default=None)


def _find_first_row(samples: dict[str, list[_Record]]) -> tuple[str, _Record]:
    """Choose the delimiter that gives most rows the same cell count. Ties prefer a tab, which is rare in text."""

    def get_rank(delimiter: str) -> tuple[int, bool, bool]:
        cell_count, row_count = Counter(len(record.cells) for record in samples[delimiter]).most_common(1)[0]
        return (row_count, delimiter == "\t", delimiter != ",") if cell_count > 1 else (0, False, False)

    delimiter = max(samples, key=get_rank)
    records = samples[delimiter]
    return delimiter, records[1] if len(records) > 1 and records[0].cells[0].startswith("sep=") else records[0]


def _is_header(cells: Sequence[str], other_records: Sequence[_Record], column_options: ColumnOptions) -> bool:
    """An ambiguous first row is read as data, so that an invalid label in it is reported instead of skipped."""
    names = list(map(normalize_name, cells))
    if names == list(map(str, range(len(names)))):  # pandas' default header
        return True
    if any(not name.isdecimal() for name in column_options.get_text_header_names().intersection(names)):
        return True
    if any(is_number(cell) or parse_split_name(cell) for cell in cells):
        return False
    position = column_options.column_map.get("label", "")
    if position.isdecimal() and 1 <= int(position) <= len(cells):
        index = int(position) - 1
        labels = {get_label_key(record.cells[index]) for record in other_records if index < len(record.cells)}
        label = get_label_key(cells[index])
        return bool(_HEADER_NAME_PATTERN.fullmatch(label)) and label not in {
            *labels,
            *column_options.label_keys,
            *_MISSING_VALUES,
        }
    if column_options.column_map.get("text", "").isdecimal() and not column_options.is_labelled:
        return False
    return not any(
        cell.strip() and cell in record.cells for record in other_records[:SAMPLE_ROW_COUNT] for cell in cells
    )


def _read_records(lines: list[str], first_record: _Record, delimiter: str, path: Path) -> list[_Record]:
    """Tab-separated files are often written without quoting, so an unmatched quote in one is read as text."""
    lines = ["\n"] * (first_record.line_number - 1) + lines[first_record.line_number - 1 :]
    try:
        records = list(_parse_records(lines, delimiter, path))
        for record in records:
            _reject_merged_rows(record, lines, delimiter, path)
        return records
    except InputError:
        with suppress(csv.Error):
            reader = csv.reader(lines, delimiter=delimiter, quoting=csv.QUOTE_NONE)
            records = [_Record(number, cells) for number, cells in enumerate(reader, 1) if "".join(cells).strip()]
            is_quoted = (
                any(cell.startswith('"') for cell in records[0].cells) and records[0].cells != first_record.cells
            )
            if delimiter == "\t" and len({len(record.cells) for record in records}) == 1 and not is_quoted:
                return records
        raise


def _reject_merged_rows(record: _Record, lines: Sequence[str], delimiter: str, path: Path) -> None:
    """Reject a quoted cell that spans lines, each of which would be a complete row without the quotation marks."""
    line_count = 1 + len(re.findall(r"\r\n?|\n", "".join(record.cells)))
    if line_count == 1:
        return
    spanned_lines = [
        line for line in lines[record.line_number - 1 : record.line_number - 1 + line_count] if line.strip()
    ]
    if all(line.count(delimiter) == len(record.cells) - 1 for line in spanned_lines):
        raise InputError(
            f"{path}:{record.line_number}: the quotation mark that opens here closes on line "
            f"{record.line_number + line_count - 1}, which joins {len(spanned_lines)} rows into one; put each of their "
            'texts in "..." and double each mark inside it, or if this is one text, save the table as JSON lines or '
            "Parquet"
        )
