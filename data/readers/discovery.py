"""Resolves a `--data` path to data files."""

import re
from pathlib import Path

from msa_search.data.dataset import ID_SEPARATOR, SPLITS, Dataset, parse_clip_id, parse_split_name
from msa_search.data.errors import InputError, format_list

PICKLE_SUFFIXES = (".pkl", ".pickle")
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".parquet", *JSON_SUFFIXES)
_PREFERRED_PATTERNS = (
    *("unaligned*.pkl", "aligned*.pkl", "feature.pkl", "train.pkl", "*unaligned*.pkl", "*aligned*.pkl"),
    *("label.csv", "meta.csv"),
)
_SHARD_SUFFIX_PATTERN = re.compile(r"-\d+-of-\d+.*")  # Hugging Face's naming of a split's shards


def find_data_files(path: Path, include_siblings: bool = True) -> list[Path]:
    """One file, or the files of each split. With `include_siblings`, one split's pickle selects all splits."""
    path = path.expanduser().absolute()
    if not path.exists():
        raise InputError(f"{path}: no such file or directory; give --data a data set's directory, pickle or table")
    if path.is_dir():
        (path, *other_paths), include_siblings = _select_data_files(path), True
        if other_paths:
            return [path, *other_paths]
    if path.suffix.lower() not in PICKLE_SUFFIXES + TABLE_SUFFIXES:
        raise InputError(
            f"{path}: files ending in {path.suffix or 'nothing'} are not read; "
            f"save or unpack it as one of {', '.join(PICKLE_SUFFIXES + TABLE_SUFFIXES)}"
        )
    if include_siblings and path.suffix.lower() in PICKLE_SUFFIXES and parse_split_name(path.stem):
        return sorted(file for file in path.parent.glob(f"*{path.suffix}") if parse_split_name(file.stem))
    return [path]


def get_file_split(path: Path) -> str | None:
    """The split named in `path.stem`, as in train_sent_emo.csv or SemEvalDev.tsv. None unless there is exactly one."""
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", path.stem)
    names = {parse_split_name(re.sub(r"(set|data)$", "", word.lower())) for word in words} - {None}
    return names.pop() if len(names) == 1 else None


def _select_data_files(directory: Path) -> list[Path]:
    files = sorted(
        file
        for file in [*directory.glob("*"), *directory.glob("[Pp]rocessed/*")]
        if file.is_file() and not file.name.startswith(".")
    )
    candidate_groups = [
        [file for file in files if Path(file.name.lower()).match(pattern)] for pattern in _PREFERRED_PATTERNS
    ]
    if not any(candidate_groups) and (split_tables := _find_split_tables(directory, files)):
        return split_tables
    # A .txt file is usually a README, and a JSON file is often metadata beside the table.
    primary_suffixes = {*PICKLE_SUFFIXES, *TABLE_SUFFIXES} - {".txt", *JSON_SUFFIXES}
    for suffixes in (primary_suffixes, JSON_SUFFIXES):
        candidate_groups.append([file for file in files if file.suffix.lower() in suffixes])
    matches = next((group for group in candidate_groups if group), [])
    if not matches:
        raise InputError(
            f"{directory}: contains no pickle or table; give --data the directory that contains Processed/, "
            "label.csv or a table for each split"
        )
    if len(matches) > 1:
        names = format_list([str(file.relative_to(directory)) for file in matches])
        raise InputError(f"{directory}: contains several data files ({names}); give --data the one to use")
    return matches


def _find_split_tables(directory: Path, files: list[Path]) -> list[Path]:
    """The tables of two or more splits, in the order train, valid, test."""
    tables = [file for file in files if file.suffix.lower() in TABLE_SUFFIXES]
    tables_by_split = {name: [file for file in tables if get_file_split(file) == name] for name in SPLITS}
    if sum(map(bool, tables_by_split.values())) < 2:
        return []
    for name, split_files in tables_by_split.items():
        if len({_SHARD_SUFFIX_PATTERN.sub("", file.name) for file in split_files}) > 1:
            raise InputError(
                f"{directory}: contains several {name} tables ({format_list([file.name for file in split_files])}); "
                "give --data a directory with one table for each split"
            )
    return [file for split_files in tables_by_split.values() for file in split_files]


def find_raw_videos(source: Path, dataset: Dataset) -> dict[str, str]:
    """Each clip's path in MMSA's `Raw/` directory, if it exists. Clips are matched by id, never by row."""
    root = source.parent.parent if source.parent.name.lower() == "processed" else source.parent
    raw_directory = next((directory for directory in root.glob("[Rr]aw") if directory.is_dir()), None)
    ids = [clip_id for split in dataset.splits.values() for clip_id in split.ids if ID_SEPARATOR in clip_id]
    return (
        {clip_id: "{}/{}/{}.mp4".format(raw_directory, *parse_clip_id(clip_id)) for clip_id in ids}
        if raw_directory
        else {}
    )
