"""The pickle layouts of MMSA, MMSA-FET, MAG-BERT, MISA and MMIM."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from msa_search.data.dataset import ID_SEPARATOR, MODALITIES, UNSPLIT, Dataset, Sequences, Split, parse_split_name
from msa_search.data.errors import InputError, format_list, truncate_repr
from msa_search.data.readers.safe_unpickler import load_pickle_safely

_FEATURE_ALIASES = {"visual": "vision", "acoustic": "audio"}
_LAYOUTS_HINT = "docs/data.md lists the layouts that can be read"


def _parse_file_split(path: Path) -> str | None:
    return parse_split_name(re.split(r"[_\-. ]", path.stem)[-1])


def read_pickles(paths: Sequence[Path], is_labelled: bool = True) -> Dataset:
    """Read one file of all splits, or a file for each. A clip without a label gets NaN."""
    splits: dict[str, Split] = {}
    notes: list[str] = []
    for path in paths:
        content = load_pickle_safely(path)
        if isinstance(content, list):
            content = {_parse_file_split(path) or UNSPLIT: content}
        if isinstance(content, dict) and "raw_text" in content:
            content = {_parse_file_split(path) or UNSPLIT: content}
        if isinstance(content, dict) and content.keys() & set(MODALITIES):
            raise InputError(
                f"{path}: contains the features of one clip ({_describe_content(content)}), without its words in "
                "raw_text; save each modality as a .npy file, and give --data a table with one row and the columns "
                "text, audio, vision"
            )
        keys = list(content) if isinstance(content, dict) else []
        keys = [key for key in keys if parse_split_name(key) or key == UNSPLIT]
        if not keys:
            raise InputError(
                f"{path}: contains {_describe_content(content)}, not train, valid and test; {_LAYOUTS_HINT}"
            )
        # MMSA's precomputed text features are a quarter of the file, and are never used.
        for key in keys:
            if isinstance(content[key], dict) and "raw_text" in content[key]:
                content[key].pop("text", None)
        for key in keys:
            split_name, location = parse_split_name(key) or UNSPLIT, f"{path}: {key}"
            if split_name in splits:
                raise InputError(f"{location}: duplicate {split_name} split; keep one of them")
            split_content = content.pop(key)
            try:
                if isinstance(split_content, dict):
                    split = _read_column_layout(split_content, split_name, location, is_labelled, notes)
                else:
                    split = _read_tuple_layout(split_content, location)
            except (TypeError, ValueError, IndexError) as error:
                raise InputError(f"{location}: not in a known layout ({error}); {_LAYOUTS_HINT}") from None
            if len(split):
                splits[split_name] = split
    return Dataset(splits, list(dict.fromkeys(notes)))


def _describe_content(content: object) -> str:
    return f"the keys {truncate_repr(list(content))}" if isinstance(content, dict) else f"a {type(content).__name__}"


def _decode_text(value: object) -> str:
    if isinstance(value, bytes):
        return value.decode()
    if isinstance(value, str):
        return str(value)
    raise TypeError(f"expected text, got {truncate_repr(value)}")


def _decode_clip_id(value: Any) -> str:
    if isinstance(value, list | tuple | np.ndarray):
        return ID_SEPARATOR.join(map(_decode_clip_id, value))
    return value.decode() if isinstance(value, bytes) else str(value)


def _read_column_layout(
    columns: dict[str, Any], split_name: str, location: str, is_labelled: bool, notes: list[str]
) -> Split:
    """MMSA and MMSA-FET: a dict of columns."""
    if "raw_text" not in columns:
        if "text" in columns and "labels" in columns:
            raise InputError(
                f"{location}: this is MulT's layout, with GloVe vectors but no words, so BERT cannot use it; "
                "use MMSA's unaligned_50.pkl, linked from the README of github.com/thuiar/MMSA"
            )
        raise InputError(f"{location}: has {_describe_content(columns)} but no raw_text; {_LAYOUTS_HINT}")
    texts = [_decode_text(text) for text in columns["raw_text"]]
    clip_count = len(texts)
    used_key_pattern = re.compile(r"id|text_bert|(audio|vision)(_lengths)?|regression_labels(_[TAV])?")
    for alias, modality in _FEATURE_ALIASES.items():
        if alias in columns and modality not in columns:
            notes.append(f"The key {alias} is read as {modality}.")
            for suffix in ("", "_lengths"):
                columns[modality + suffix] = columns.pop(alias + suffix, [])
    unused_keys = [str(key) for key in columns if not used_key_pattern.fullmatch(str(key))]
    if is_labelled and "regression_labels" not in columns:
        label_keys = [key for key in unused_keys if "label" in key.lower()]
        remedy = (
            f", and {format_list(label_keys)} was found; rename the one with the scores"
            if label_keys
            else "; add the labels"
        )
        raise InputError(f"{location}: the key regression_labels is missing{remedy}")
    if feature_keys := [key for key in unused_keys if _is_feature_column(columns.get(key), clip_count)]:
        notes.append(
            f"These feature arrays are not read: {format_list(feature_keys)}. Only the keys audio and vision are."
        )
    columns = {
        key: columns.pop(key) for key in list(columns) if used_key_pattern.fullmatch(str(key)) and len(columns[key])
    }
    for key in columns:
        if len(columns[key]) != clip_count:
            raise InputError(
                f"{location}: {key} has {len(columns[key])} rows and raw_text has {clip_count}; extract the file again"
            )

    def read_labels(key: str) -> NDArray[np.float64]:
        return np.asarray(columns.get(key, [np.nan] * clip_count), dtype=np.float64).reshape(clip_count)

    ids = [
        _decode_clip_id(value) for value in columns.get("id", [f"{split_name}-{index}" for index in range(clip_count)])
    ]
    features = {}
    for modality in (modality for modality in MODALITIES if modality in columns):
        declared_lengths = columns.get(f"{modality}_lengths")
        if declared_lengths is None and "text_bert" in columns:
            masks = np.asarray(columns["text_bert"])[:, 1]
            if all(len(clip) == masks.shape[1] for clip in columns[modality]):  # word-aligned
                declared_lengths = masks.sum(axis=1)
        clips = [
            _remove_padding(
                _to_frame_array(clip, f"{location}: {modality} of the clip {ids[index]}"),
                0 if declared_lengths is None else int(declared_lengths[index]),
            )
            for index, clip in enumerate(columns.pop(modality))
        ]
        features[modality] = _join_clips(clips, f"{location}: {modality}")
    extra_labels = {f"label_{key[-1]}": read_labels(key) for key in columns if key.startswith("regression_labels_")}
    return Split(
        ids,
        texts,
        read_labels("regression_labels"),
        features,
        {key: values for key, values in extra_labels.items() if not np.isnan(values).all()},
    )


def _remove_padding(clip: NDArray[Any], declared_length: int) -> NDArray[Any]:
    """`declared_length` can be too long or too short, so a nonzero frame is never removed."""
    nonzero_indices = np.flatnonzero(clip.any(axis=1))
    if len(nonzero_indices) == 0 or nonzero_indices[-1] < declared_length:
        return clip[:declared_length]
    if nonzero_indices[0] >= len(clip) - declared_length:  # MMSA-FET can pad on the left
        return clip[len(clip) - declared_length :]
    return clip[: nonzero_indices[-1] + 1]


def _is_feature_column(column: Any, clip_count: int) -> bool:
    if not isinstance(column, list | np.ndarray) or not 0 < clip_count == len(column):
        return False
    return isinstance(column[0], np.ndarray) and column[0].dtype.kind == "f" and column[0].size > 1


def _to_frame_array(clip: object, location: str) -> NDArray[Any]:
    array = np.asarray(clip)
    if array.dtype.kind not in "fiub" or array.ndim not in (1, 2):
        raise InputError(f"{location} is {array.dtype} of shape {array.shape}; save each clip as frames x width")
    return np.atleast_2d(array)


def _join_clips(clips: Sequence[NDArray[Any]], location: str) -> Sequences:
    index_by_width = {clip.shape[1]: index for index, clip in reversed(list(enumerate(clips))) if clip.shape[1]}
    if len(index_by_width) != 1:
        description = " and ".join(
            f"{width} wide (clip {index + 1})" for width, index in sorted(index_by_width.items())
        )
        raise InputError(f"{location} is {description or 'empty'}; give every clip the same number of columns")
    return Sequences.join(clips, next(iter(index_by_width)))


def _read_tuple_layout(clips: Sequence[Any], location: str) -> Split:
    """MAG-BERT, MISA and MMIM: a list of (parts, label, id). Vision comes before audio in all three."""
    ids, texts, labels, vision, audio = [], [], [], [], []
    for parts, label, clip_id in clips:
        if len(parts) not in (3, 4, 6):
            raise ValueError(f"a clip has {len(parts)} parts")
        words = parts[0] if len(parts) == 3 else parts[3]
        ids.append(_decode_clip_id(clip_id))
        texts.append(_decode_text(words) if isinstance(words, str | bytes) else " ".join(map(_decode_text, words)))
        scores = np.asarray(label, dtype=np.float64).ravel()
        labels.append((scores[:1] if len(scores) == 7 else scores).item())  # MOSEI's six emotions can follow
        lengths = parts[4:] if len(parts) == 6 else (None, None)
        vision.append(_to_frame_array(parts[1], f"{location}: vision of the clip {ids[-1]}")[: lengths[0]])
        audio.append(_to_frame_array(parts[2], f"{location}: audio of the clip {ids[-1]}")[: lengths[1]])
    features = {"audio": audio, "vision": vision} if ids else {}
    sequences = {name: _join_clips(frames, f"{location}: {name}") for name, frames in features.items()}
    return Split(ids, texts, np.array(labels, dtype=np.float64), sequences)
