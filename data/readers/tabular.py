"""A table of clips, or one for each split: MMSA's label.csv, or a user's own CSV, JSON or Parquet files."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from msa_search.data.dataset import (
    ID_SEPARATOR,
    MODALITIES,
    UNSPLIT,
    Dataset,
    Sequences,
    Split,
    normalize_text,
    parse_clip_id,
    parse_split_name,
)
from msa_search.data.errors import ErrorList, InputError, truncate_repr
from msa_search.data.read_options import ReadOptions
from msa_search.data.readers.cells import CellTable, ColumnOptions, Row
from msa_search.data.readers.csv_cells import read_csv_cells
from msa_search.data.readers.discovery import JSON_SUFFIXES, get_file_split
from msa_search.data.readers.json_cells import read_json_cells
from msa_search.data.readers.labels import read_labels, read_numbers
from msa_search.data.readers.splitting import assign_splits

_EXTRA_LABELS = {"label_t": "label_T", "label_a": "label_A", "label_v": "label_V"}


def read_tables(paths: Sequence[Path], options: ReadOptions, is_labelled: bool, is_inherited: bool) -> Dataset:
    """If `is_labelled` is false, the label and split columns are neither required nor read."""
    column_options = ColumnOptions(options.column_map, is_labelled, options.label_map.keys(), is_inherited)
    table, directory, errors = _concatenate_tables(paths, column_options), paths[0].parent, ErrorList()
    rows = table.rows
    ids = _read_ids(table, len(paths) > 1, errors)
    split_names = (
        _read_splits(table, ids, options.split_ratios, paths[0], errors) if is_labelled else [UNSPLIT] * len(ids)
    )
    indices_by_split: dict[str, list[int]] = defaultdict(list)
    for index, (row, name) in enumerate(zip(rows, split_names, strict=True)):
        indices_by_split[name].append(index)
        if not row.get_text("text"):
            errors.append(f"{row.location}: the text is empty; fill it in, or remove the row")
    labels = read_labels(rows, options.label_map, errors) if is_labelled else np.full(len(rows), np.nan)
    extra_labels = {
        name: read_numbers(rows, column, errors, is_required=False)
        for column, name in _EXTRA_LABELS.items()
        if is_labelled and any(row.get_text(column) for row in rows)
    }
    clips = {
        modality: _read_features(rows, modality, directory, errors)
        for modality in MODALITIES
        if modality in table.columns
    }
    errors.raise_if_any(max_count=10)

    widths = {modality: next((clip.shape[1] for clip in arrays if clip.size), 0) for modality, arrays in clips.items()}
    splits = {
        name: Split(
            [ids[index] for index in indices],
            [rows[index].get_text("text") for index in indices],
            labels[indices],
            {
                modality: Sequences.join((clips[modality][index] for index in indices), width)
                for modality, width in widths.items()
                if width
            },
            {key: values[indices] for key, values in extra_labels.items()},
        )
        for name, indices in indices_by_split.items()
    }
    media_files = (row.get_text("video") or row.get_text("image") for row in rows)
    media = {
        clip_id: str(_resolve_path(directory, file)) for clip_id, file in zip(ids, media_files, strict=True) if file
    }
    return Dataset(splits, table.notes, media)


def _read_cells(path: Path, column_options: ColumnOptions) -> CellTable:
    if path.suffix.lower() == ".parquet":
        from msa_search.data.readers.parquet_cells import read_parquet_cells

        table = read_parquet_cells(path, column_options)
    else:
        table = (read_json_cells if path.suffix.lower() in JSON_SUFFIXES else read_csv_cells)(path, column_options)
    if not table.rows:
        raise InputError(f"{path}: there is no row below the header; add a row for each clip")
    return table


def _concatenate_tables(paths: Sequence[Path], column_options: ColumnOptions) -> CellTable:
    """One table, or several whose file names specify their splits."""
    if len(paths) == 1:
        return _read_cells(paths[0], column_options)
    combined_table = CellTable(["split"], [])
    for path in paths:
        table, name = _read_cells(path, column_options), get_file_split(path)
        for row in table.rows:
            if parse_split_name(row.get_text("split")) not in (None, name):
                raise InputError(
                    f"{row.location}: the split is {truncate_repr(row.get_text('split'))}, and the file name "
                    f"specifies {name}; correct one of them, or ignore the column with --column-map split="
                )
            combined_table.rows.append(Row(row.location, row.cells | {"split": name}))
        combined_table.columns += [column for column in table.columns if column not in combined_table.columns]
        combined_table.notes += table.notes
    combined_table.notes.append(f"The splits are read from {', '.join(path.name for path in paths)}.")
    return combined_table


def _read_splits(
    table: CellTable, ids: Sequence[str], ratios: Sequence[float], path: Path, errors: ErrorList
) -> list[str]:
    if "split" not in table.columns and not ratios:
        directory_hint = f", or give --data the directory {path.parent} if it has a table for each split"
        errors.append(
            f"{path}: no split column; add --split-ratios 80,10,10 to split it at random, or name the column with "
            f"--column-map split=COLUMN{directory_hint if get_file_split(path) else ''}"
        )
    names = [parse_split_name(row.get_text("split")) if "split" in table.columns else "train" for row in table.rows]
    errors += [
        f"{row.location}: the split is {truncate_repr(row.get_text('split'))}; write train, valid or test"
        for row, name in zip(table.rows, names, strict=True)
        if name is None
    ]
    if ratios and not errors:
        if existing_splits := [name for name in ("valid", "test")[: len(ratios) - 1] if name in names]:
            remedy = (
                "remove the option" if "valid" in existing_splits else "give two ratios, as in 90,10, to divide train"
            )
            raise InputError(
                f"{path}: --split-ratios would make a {existing_splits[0]} split, and it has one; {remedy}"
            )
        indices = [index for index, name in enumerate(names) if name == "train"]
        groups = [_get_group_key(table.rows[index], ids[index]) for index in indices]
        for index, name in zip(indices, assign_splits(groups, ratios, str(path)), strict=True):
            names[index] = name
    return [name or UNSPLIT for name in names]


def _get_group_key(row: Row, clip_id: str) -> str:
    """The clip's video, or else its normalized text, so that duplicate rows are assigned to the same split."""
    video, clip = parse_clip_id(clip_id)
    return (
        row.get_text("video_id")
        or (video if clip else "")
        or row.get_text("video")
        or normalize_text(row.get_text("text"))
    )


def _resolve_path(directory: Path, file: str) -> Path:
    return (directory / Path(file.replace("\\", "/")).expanduser()).absolute()


def _read_ids(table: CellTable, has_split_files: bool, errors: ErrorList) -> list[str]:
    candidates, rows = (["video_id", "clip_id"], ["id"], ["clip_id"]), table.rows
    columns = next((candidate for candidate in candidates if set(candidate) <= set(table.columns)), None)
    if columns is None:
        return [f"row-{number}" for number in range(1, len(rows) + 1)]
    ids = [ID_SEPARATOR.join(row.get_text(column) for column in columns) for row in rows]
    texts = (row.get_text("text") for row in rows)
    if has_split_files and len(set(ids)) < len(set(zip(ids, texts, strict=True))):
        table.notes.append("The files reuse ids for different clips, so each id is prefixed with its split.")
        ids = [f"{row.get_text('split')}-{clip_id}" for clip_id, row in zip(ids, rows, strict=True)]
    first_rows: dict[str, Row] = {}
    for clip_id, row in zip(ids, rows, strict=True):
        first_row = first_rows.setdefault(clip_id, row)
        if empty_columns := [column for column in columns if not row.get_text(column)]:
            errors.append(f"{row.location}: the {empty_columns[0]} is empty; give every clip a unique value")
        elif first_row is not row:
            is_cross_split = parse_split_name(first_row.get_text("split")) != parse_split_name(row.get_text("split"))
            cause = (
                f"is in two splits, {first_row.get_text('split')} and {row.get_text('split')}"
                if is_cross_split
                else "is duplicated"
            )
            errors.append(
                f"{row.location}: the clip {clip_id} {cause} (first at {first_row.location}); remove one row, give it "
                f"another id, or ignore the ids with --column-map {columns[-1]}="
            )
    return ids


def _read_features(rows: list[Row], column: str, directory: Path, errors: ErrorList) -> list[NDArray[Any]]:
    """An array of frames x width for each row. An empty cell produces an array with 0 frames."""
    clips = []
    for row in rows:
        clip = np.empty((0, 0))
        with errors.collect():
            clip = _read_clip_features(row, column, directory)
        clips.append(clip)
    width = next((clip.shape[1] for clip in clips if clip.size), 0)
    for row, clip in zip(rows, clips, strict=True):
        if clip.size and clip.shape[1] != width:
            errors.append(
                f"{row.location}: {column} has shape {clip.shape}, and previous rows are {width} wide; "
                "save every clip as frames x width"
            )
    return [clip if clip.size else np.empty((0, width)) for clip in clips]


def _read_clip_features(row: Row, column: str, directory: Path) -> NDArray[Any]:
    value = row.cells.get(column)
    if value is None or (isinstance(value, str) and not value.strip()):
        return np.empty((0, 0))
    try:
        if isinstance(value, str):
            with _resolve_path(directory, value.strip()).open("rb") as file:
                value = np.lib.format.read_array(file)
        clip = np.asarray(value)
        if clip.size and (clip.ndim not in (1, 2) or clip.dtype.kind not in "fiub"):
            raise ValueError(f"it contains {clip.dtype} of shape {clip.shape}")
    except (OSError, ValueError, EOFError) as error:
        cause = error.strerror if isinstance(error, OSError) else error
        raise InputError(
            f"{row.location}: cannot read the {column} features {truncate_repr(row.get_text(column))} ({cause}); "
            "give the path of a .npy array of frames x width, relative to the table, or leave the cell empty"
        ) from None
    return np.atleast_2d(clip)
