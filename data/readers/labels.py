"""Parses a table's labels as numbers."""

import math
import re
import shlex
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from msa_search.data.errors import ErrorList, InputError, format_list, truncate_repr
from msa_search.data.read_options import get_label_key
from msa_search.data.readers.cells import Row

_NUMBER_PATTERN = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?")
_MAX_CLASS_COUNT = 30
_POLARITY_SCORES = {"negative": "-1", "neg": "-1", "neutral": "0", "neu": "0", "positive": "1", "pos": "1"}


def is_number(text: str) -> bool:
    return bool(_NUMBER_PATTERN.fullmatch(text.strip().replace("−", "-")))


def read_labels(rows: Sequence[Row], label_map: Mapping[str, float], errors: ErrorList) -> NDArray[np.float64]:
    texts = [row.get_text("label") for row in rows]
    distinct_keys = dict.fromkeys(get_label_key(text) for text in texts if text)
    has_classes = len(distinct_keys) <= _MAX_CLASS_COUNT and 2 * sum(map(is_number, distinct_keys)) < len(distinct_keys)
    if not label_map and not has_classes:
        return read_numbers(rows, "label", errors)
    errors += [
        f"{row.location}: the label is empty; write its score, or remove the row"
        for row in rows
        if not row.get_text("label")
    ]
    with errors.collect():
        return map_labels(texts, [row.location for row in rows], label_map)
    return np.full(len(rows), np.nan)


def map_labels(texts: Sequence[str], locations: Sequence[str], label_map: Mapping[str, float]) -> NDArray[np.float64]:
    """An empty string in `texts` maps to NaN."""
    keys = list(map(get_label_key, texts))
    if unmapped_keys := [key for key in dict.fromkeys(keys) if key and key not in label_map]:
        index = keys.index(unmapped_keys[0])
        pairs = {key: f"{number:g}" for key, number in label_map.items()}
        pairs |= {key: _POLARITY_SCORES.get(key, "NUMBER") for key in sorted(unmapped_keys)[:_MAX_CLASS_COUNT]}
        option = shlex.quote(",".join(f"{key}={number}" for key, number in pairs.items()))
        raise InputError(
            f"{locations[index]}: the label is {truncate_repr(texts[index])}, "
            f"{'which is missing from --label-map' if label_map else 'not a number'}; the labels without a number are "
            f"{format_list(sorted(unmapped_keys), _MAX_CLASS_COUNT)}. Add --label-map {option}"
            + (", with a score for each NUMBER" if "NUMBER" in pairs.values() else "")
        )
    return np.array([label_map.get(key, math.nan) for key in keys])


def read_numbers(rows: Sequence[Row], column: str, errors: ErrorList, is_required: bool = True) -> NDArray[np.float64]:
    texts = [row.get_text(column).replace("−", "-") for row in rows]
    comma_indices = [index for index, text in enumerate(texts) if "," in text and is_number(text)]
    # The comma in 1,234 can be a thousands separator, unless another cell shows that it is a decimal separator.
    is_ambiguous = all(re.fullmatch(r"[+-]?[1-9]\d{0,2},\d{3}", texts[index]) for index in comma_indices)
    if comma_indices and (is_ambiguous or any("." in text for text in texts)):
        cause = "could mark decimals or thousands" if is_ambiguous else "conflicts with decimal points in other rows"
        errors.append(
            f"{rows[comma_indices[0]].location}: the comma in the {column} {texts[comma_indices[0]]!r} {cause}; "
            "write every number with a decimal point"
        )
    values = np.array([float(text.replace(",", ".")) if is_number(text) else math.nan for text in texts])
    for index in np.flatnonzero(~np.isfinite(values)).tolist() if is_required else ():
        description = f"{truncate_repr(texts[index])}, not a number" if texts[index] else "empty"
        errors.append(f"{rows[index].location}: the {column} is {description}; write its score, or remove the row")
    return values
