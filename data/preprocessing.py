"""The transformations of text and labels that are fitted on the training split, and saved with a model."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_MIN_UPPERCASE_FRACTION = 0.95
_SAMPLE_SIZE = 1000


class Preprocessing(NamedTuple):
    """The defaults change nothing."""

    lowercase: bool = False
    label_mean: float = 0.0
    label_std: float = 1.0

    def standardize_labels(self, labels: NDArray[np.floating]) -> NDArray[np.floating]:
        return (labels - self.label_mean) / self.label_std

    def to_label_units(self, predictions: NDArray[np.float64]) -> NDArray[np.float64]:
        return predictions * self.label_std + self.label_mean


def sample_texts(texts: Sequence[str]) -> Sequence[str]:
    return texts[:: max(1, len(texts) // _SAMPLE_SIZE)]


def is_uppercase(texts: Sequence[str]) -> bool:
    """Whether nearly all letters are capitals. Letters without case, as in Chinese, count against it."""
    letters = [character for text in sample_texts(texts) for character in text if character.isalpha()]
    return sum(map(str.isupper, letters)) > _MIN_UPPERCASE_FRACTION * len(letters)


def should_lowercase(setting: str, is_training_text_uppercase: bool) -> bool:
    """`setting` is the value of `text.lowercase`."""
    return is_training_text_uppercase if setting == "auto" else setting == "true"
