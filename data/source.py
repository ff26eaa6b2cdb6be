"""Loads a data set from a path: reads, validates, recognises and caches it."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from msa_search.data import store
from msa_search.data.catalog import CORPORA, OFFICIAL_FILES
from msa_search.data.dataset import SPLITS, Dataset
from msa_search.data.errors import ErrorList, InputError, format_list
from msa_search.data.filesystem import compute_checksum, compute_digest, compute_stat_key
from msa_search.data.read_options import ReadOptions
from msa_search.data.readers.discovery import PICKLE_SUFFIXES, find_data_files, find_raw_videos
from msa_search.data.readers.labels import map_labels
from msa_search.data.readers.pickles import read_pickles
from msa_search.data.readers.synthetic import generate_demo_dataset
from msa_search.data.readers.tabular import read_tables
from msa_search.data.recognition import recognize_corpus

DEMO = "demo"
_READER_VERSION = 2  # increment when the pickle reader's output changes, to invalidate cached conversions
_GENERIC_NAMES = {"label", "meta", "feature", "processed", "train", "dev", "valid", "test", "aligned", "unaligned"}


@dataclass(frozen=True)
class DataSource:
    path: Path | None  # the file, or the directory of a table per split; None for the demo set
    directory: Path  # in the cache
    dataset: Dataset
    corpus: str | None
    standard_split: bool
    files: Sequence[Path] = ()  # the tables or pickles that were read

    @property
    def fingerprint(self) -> str:
        return self.directory.name

    @property
    def name(self) -> str:
        if self.corpus or self.path is None:
            return self.corpus or DEMO
        names = (self.path.stem, *(directory.name for directory in self.path.parents), "data")
        return next(name for name in names if name and name.lower().rstrip("_0123456789") not in _GENERIC_NAMES)


def open_source(
    path: Path | None,
    cache_root: Path,
    is_labelled: bool = True,
    options: ReadOptions | None = None,
    is_inherited: bool = False,
) -> DataSource:
    """If `path` is None, open the generated demo set. If `is_labelled` is false, clips need no label or split.

    `is_inherited` means that `options` come from a run's training data, and need not match this file.
    """
    options = options or ReadOptions()
    if path is None:
        _reject_options(options.format_values(), "the demo set is generated; pass --data too")
        directory = store.save_dataset(generate_demo_dataset(), cache_root)
        return DataSource(None, directory, store.load_dataset(directory), None, False)
    try:
        files = find_data_files(path, include_siblings=is_labelled)
        media: dict[str, str] = {}
        if files[0].suffix.lower() in PICKLE_SUFFIXES:
            if not is_inherited:
                _reject_options(options.format_values().keys() - {"label_map"}, f"{files[0]} is a pickle; remove it")
            path, metadata = (
                files[0],
                _load_or_convert_pickles(files, cache_root, is_labelled, options.label_map if is_labelled else {}),
            )
        else:
            # Tables are always reread: they are fast to parse, and the files that they reference can change.
            table = read_tables(files, options, is_labelled, is_inherited)
            path = files[0] if len(files) == 1 else path.expanduser().absolute()
            metadata, media = _convert_dataset(table, path, cache_root), table.media
    except OSError as error:
        raise InputError(f"{error.filename or path}: {error.strerror}; check the path and its permissions") from None
    directory = cache_root / "data" / metadata["fingerprint"]
    dataset = store.load_dataset(directory)
    dataset.notes = metadata["notes"]
    dataset.media = media or find_raw_videos(files[0], dataset)
    if is_labelled:
        _validate_labels(dataset, path)
    return DataSource(path, directory, dataset, metadata["corpus"], metadata["standard_split"], files)


def _reject_options(names: Collection[str], reason: str) -> None:
    ErrorList(f"--{name.replace('_', '-')} is for tables, and {reason}" for name in sorted(names)).raise_if_any()


def select_modalities(source: DataSource, modalities: Collection[str], cache_root: Path) -> DataSource:
    """Restrict `source` to a run's original `modalities`, since a newer reader can find more in the same file."""
    if source.dataset.widths.keys() <= set(modalities):
        return source
    splits = {
        name: replace(split, features={key: frames for key, frames in split.features.items() if key in modalities})
        for name, split in source.dataset.splits.items()
    }
    dataset = replace(source.dataset, splits=splits, notes=[])
    return replace(source, directory=store.save_dataset(dataset, cache_root), dataset=dataset)


def require_splits(source: DataSource, required_splits: tuple[str, ...]) -> None:
    missing_splits = [name for name in SPLITS if name not in source.dataset.splits]
    if set(missing_splits) & set(required_splits):
        split_sizes = ", ".join(f"{name} ({len(split)} clips)" for name, split in source.dataset.splits.items())
        remedy = "add them; in MISA's layout, put train.pkl, dev.pkl and test.pkl in one directory"
        if source.files[0].suffix.lower() not in PICKLE_SUFFIXES:
            remedy = (
                "add it" if "train" in missing_splits else "add --split-ratios 90,10 to take a valid split from train"
            )
        raise InputError(f"{source.path}: has {split_sizes} but no {' or '.join(missing_splits)} split; {remedy}")


def _load_or_convert_pickles(
    files: list[Path], cache_root: Path, is_labelled: bool, label_map: dict[str, float]
) -> dict[str, Any]:
    def convert_pickles() -> dict[str, Any]:
        dataset = read_pickles(files, is_labelled)
        for name, split in dataset.splits.items() if label_map else ():
            texts = ["" if np.isnan(label) else f"{label:.7g}" for label in split.labels]
            labels = map_labels(texts, [f"{files[0]}, clip {clip_id}" for clip_id in split.ids], label_map)
            dataset.splits[name] = replace(split, labels=labels)
        metadata = _convert_dataset(dataset, files[0], cache_root)
        if metadata["corpus"] and not label_map and (official_file := OFFICIAL_FILES.get(compute_checksum(files[0]))):
            corpus, file_name = official_file
            metadata.update(corpus=corpus, standard_split=True)
            metadata["notes"].append(f"By its checksum, this is MMSA's {file_name} for {CORPORA[corpus].title}.")
        return metadata

    cache_key = compute_digest(compute_stat_key(*files), _READER_VERSION, sorted(label_map.items()))
    return store.load_or_convert(cache_root / "pickles" / f"{cache_key}.json", convert_pickles, cache_root)


def _convert_dataset(dataset: Dataset, path: Path, cache_root: Path) -> dict[str, Any]:
    _validate_clips(dataset, path)
    split_order = {name: index for index, name in enumerate(SPLITS)}
    dataset.splits = dict(sorted(dataset.splits.items(), key=lambda item: split_order.get(item[0], len(split_order))))
    for modality in dataset.widths:
        non_finite_count = missing_count = 0
        for split in dataset.splits.values():
            missing_count += int((split.features[modality].lengths == 0).sum())
            for block in split.features[modality].get_blocks():
                non_finite_mask = ~(np.abs(block) < 1e38)  # MMIM's files store infinities as the largest float
                non_finite_count += int(non_finite_mask.sum())
                block[non_finite_mask] = 0
        if non_finite_count:
            dataset.notes.append(
                f"{non_finite_count:,} {modality} values were not finite in float32, and were set to 0."
            )
        if missing_count:
            dataset.notes.append(f"{missing_count:,} clips have no {modality} frames, and count as missing {modality}.")
    corpus, is_standard_split = recognize_corpus(dataset)
    fingerprint = store.save_dataset(dataset, cache_root).name
    return {"fingerprint": fingerprint, "corpus": corpus, "standard_split": is_standard_split, "notes": dataset.notes}


def _validate_clips(dataset: Dataset, path: Path) -> None:
    if not dataset.splits:
        raise InputError(f"{path}: contains no clips; extract the file again")
    errors = ErrorList()
    first_split_name = next(iter(dataset.splits))
    for name, split in dataset.splits.items():
        widths = {modality: sequences.width for modality, sequences in split.features.items()}
        if widths != dataset.widths:
            errors.append(
                f"{path}: the feature widths are {widths} in {name} but {dataset.widths} in {first_split_name}; "
                "extract all splits the same way"
            )
    id_counts = Counter(clip_id for split in dataset.splits.values() for clip_id in split.ids)
    for clip_id in [clip_id for clip_id, count in id_counts.items() if count > 1][:10]:
        locations = [
            f"{name} row {row_number}"
            for name, split in dataset.splits.items()
            for row_number, other_id in enumerate(split.ids, 1)
            if other_id == clip_id
        ]
        errors.append(f"{path}: duplicate id {clip_id!r} ({format_list(locations)}); keep one of them")
    errors.raise_if_any()


def _validate_labels(dataset: Dataset, path: Path) -> None:
    errors = ErrorList()
    for name, split in dataset.splits.items():
        if unlabelled_ids := [split.ids[index] for index in np.flatnonzero(~np.isfinite(split.labels))]:
            errors.append(
                f"{path}: {name} has no label for {format_list(unlabelled_ids)}; label these clips, or remove them"
            )
    errors.raise_if_any()
