"""JSON lines, a JSON list of objects, an object of objects keyed by id, or an object of such tables keyed by split."""

import io
import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from msa_search.data.dataset import MODALITIES, parse_split_name
from msa_search.data.errors import InputError, truncate_repr
from msa_search.data.filesystem import read_text
from msa_search.data.readers.cells import SAMPLE_ROW_COUNT, CellTable, ColumnOptions, Row, resolve_columns

type _Entry = tuple[str, Any, dict[str, str]]  # the location, the object, and the cells that its keys imply


def read_json_cells(path: Path, column_options: ColumnOptions) -> CellTable:
    entries = list(_read_entries(path))
    if not entries:
        raise InputError(f"{path}: contains no clips; add an object for each clip")
    for location, item, _ in entries:
        if not isinstance(item, dict):
            raise InputError(
                f'{location}: found {truncate_repr(item)}; give each clip as an object, such as {{"text": "..."}}'
            )
    header = list(dict.fromkeys(key for _, item, _ in entries for key in item))
    sample = [[item.get(key) for key in header] for _, item, _ in entries[:SAMPLE_ROW_COUNT]]
    keys = {
        column: header[index] for column, index in resolve_columns(header, sample, column_options, str(path)).items()
    }
    rows = []
    for location, item, implied_cells in entries:
        for column, key in keys.items():
            if isinstance(item.get(key), dict if column in MODALITIES else dict | list):
                raise InputError(
                    f"{location}: {key} is {truncate_repr(item[key])}; give one scalar value, or ignore the column "
                    f"with --column-map {column}="
                )
        rows.append(Row(location, implied_cells | {column: item.get(key) for column, key in keys.items()}))
    return CellTable(list(rows[0].cells), rows)


def _read_entries(path: Path) -> Iterator[_Entry]:
    text = read_text(path)
    lines = [(number, line) for number, line in enumerate(io.StringIO(text, newline=None), 1) if line.strip()]
    is_object_per_line = all(line.strip().startswith("{") and line.strip().endswith("}") for _, line in lines[:2])
    if is_object_per_line and (len(lines) != 1 or path.suffix.lower() != ".json"):
        yield from ((f"{path}:{number}", _parse_json(line, path, number), {}) for number, line in lines)
        return
    content = _parse_json(text, path, 1)
    if isinstance(content, dict) and content and all(map(parse_split_name, content)):
        for name, table in content.items():
            yield from _get_entries(table, f"{path}, {name}", {"split": name})
    else:
        yield from _get_entries(content, str(path), {})


def _get_entries(table: Any, location: str, implied_cells: dict[str, str]) -> Iterator[_Entry]:
    if isinstance(table, list):
        yield from ((f"{location}, item {number}", item, implied_cells) for number, item in enumerate(table, 1))
    elif isinstance(table, dict) and any(isinstance(item, dict) for item in table.values()):
        yield from ((f"{location}, key {key}", item, implied_cells | {"id": key}) for key, item in table.items())
    else:
        yield location, table, implied_cells


def _parse_json(text: str, path: Path, first_line_number: int) -> Any:
    def reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(result := dict(pairs)) < len(pairs):
            key = Counter(key for key, _ in pairs).most_common(1)[0][0]
            raise InputError(f"{path}: duplicate key {key!r} in one object; remove or rename one")
        return result

    try:
        return json.loads(text, object_pairs_hook=reject_duplicate_keys)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path}:{first_line_number + error.lineno - 1}: invalid JSON at column {error.colno} ({error.msg}); "
            "correct it, or save the file again if it is truncated"
        ) from None
    except RecursionError:
        raise InputError(f"{path}: the JSON is nested too deeply; give each clip as one flat object") from None
