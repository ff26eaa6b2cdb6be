"""Rejects data on which a new run would raise no error but produce invalid scores or an invalid model."""

import unicodedata
from collections.abc import Sequence

import numpy as np
from tokenizers import Tokenizer

from msa_search.data.catalog import CORPORA
from msa_search.data.errors import InputError
from msa_search.data.preprocessing import is_uppercase, sample_texts, should_lowercase
from msa_search.data.source import DataSource

_MAX_UNKNOWN_FRACTION = 0.2
_UNKNOWN_TOKENS = ("[UNK]", "<unk>")
_MAX_CLASS_CODES = 7


def check_label_scale(source: DataSource, label_scale: str | None) -> None:
    """The accuracy metrics clamp labels to the range of `label_scale` and use their sign, so the labels must match."""
    if label_scale not in CORPORA:
        return
    corpus = CORPORA[label_scale]
    scale_description = f"the preset {label_scale} is for {corpus.title}'s scale of ±{corpus.label_limit:g}"
    labels = np.unique(np.concatenate([split.labels for split in source.dataset.splits.values()]))
    if labels.min() >= 0:
        if 1 < len(labels) <= _MAX_CLASS_CODES and (labels == labels.round()).all():
            scores = np.linspace(-1, 1, len(labels)) * min(corpus.label_limit, len(labels) // 2)
            example_map = ",".join(f"{label:g}={score:.3g}" for label, score in zip(labels, scores, strict=True))
            raise InputError(
                f"{source.path}: its labels ({', '.join(f'{label:g}' for label in labels)}) look like class codes: "
                f"none is negative, and {scale_description}; map them to scores, as in "
                f"--label-map {example_map}, or pass --preset none"
            )
        raise InputError(
            f"{source.path}: no label is negative, and {scale_description}; rescale them, or pass --preset none"
        )
    for name, split in source.dataset.splits.items():
        for index in np.flatnonzero(np.abs(split.labels) > corpus.label_limit + 1e-6)[:1]:
            raise InputError(
                f"{source.path}: the {name} clip {split.ids[index]} has the label {split.labels[index]:g}, and "
                f"{scale_description}; correct or rescale the labels, or pass --preset none"
            )


def check_vocabulary(source: DataSource, encoder: str, tokenizer: Tokenizer, lowercase_setting: str) -> None:
    sample = sample_texts(source.dataset.splits["train"].texts)
    if should_lowercase(lowercase_setting, is_uppercase(sample)):
        sample = [text.lower() for text in sample]
    tokenizer.no_padding()
    tokenizer.no_truncation()
    encodings = tokenizer.encode_batch_fast(sample, add_special_tokens=False)
    token_ids = [token_id for encoding in encodings for token_id in encoding.ids]
    unknown_ids = set(map(tokenizer.token_to_id, _UNKNOWN_TOKENS))
    unknown_fraction = sum(token_id in unknown_ids for token_id in token_ids) / max(1, len(token_ids))
    if unknown_fraction > _MAX_UNKNOWN_FRACTION:
        suggested_encoder = "google-bert/bert-base-chinese" if is_chinese(sample) else "FacebookAI/xlm-roberta-base"
        raise InputError(
            f"{source.path}: {unknown_fraction:.0%} of the training text's tokens are unknown to {encoder}; "
            f"use an encoder for its language, such as --set text.encoder={suggested_encoder}"
        )


def is_cased(source: DataSource, tokenizer: Tokenizer) -> bool:
    """Whether lower-casing changes the training text's tokens."""
    texts = sample_texts(source.dataset.splits["train"].texts)
    return any(tokenizer.encode(text).ids != tokenizer.encode(text.lower()).ids for text in texts)


def is_chinese(texts: Sequence[str]) -> bool:
    letters = [character for text in sample_texts(texts) for character in text if character.isalpha()]
    return sum(unicodedata.name(letter, "").startswith("CJK") for letter in letters) > 0.6 * len(letters)
