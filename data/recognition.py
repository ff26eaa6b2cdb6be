"""Recognises the public data sets by their content, regardless of row order, letter case and float precision."""

from collections.abc import Iterable, Sequence

from msa_search.data.catalog import CORPORA, Corpus
from msa_search.data.dataset import SPLITS, Dataset, normalize_text, parse_clip_id
from msa_search.data.filesystem import compute_digest

_HASH_LENGTH, _SKETCH_SIZE = 7, 12
_MIN_COPY_BYTES = 20  # shorter phrases, such as "Okay", recur by chance


def _format_label(label: float) -> str:
    return f"{round(label, 3) + 0.0:.3f}"  # adding 0.0 removes the sign of -0.0


def _hash_texts(dataset: Dataset) -> set[str]:
    return {
        compute_digest(normalize_text(text))[:_HASH_LENGTH] for split in dataset.splits.values() for text in split.texts
    }


def digest_labels_by_id(ids: Iterable[str], labels: Iterable[float]) -> str:
    clips = zip(map(parse_clip_id, ids), labels, strict=True)
    # Spreadsheets drop leading zeros.
    return compute_digest(
        *sorted(f"{video} {clip.lstrip('0')} {_format_label(label)}" for (video, clip), label in clips)
    )


def describe_corpus(dataset: Dataset, title: str = "", label_limit: float = 0) -> Corpus:
    splits = dataset.splits
    clip_records = (
        f"{name} {normalize_text(text)} {_format_label(label)}"
        for name, split in splits.items()
        for text, label in zip(split.texts, split.labels.tolist(), strict=True)
    )
    return Corpus(
        title,
        sum(map(len, splits.values())),
        label_limit,
        compute_digest(*sorted({parse_clip_id(clip_id)[0] for split in splits.values() for clip_id in split.ids})),
        " ".join(sorted(_hash_texts(dataset))[:_SKETCH_SIZE]),
        compute_digest(*sorted(clip_records)),
        tuple(digest_labels_by_id(splits[name].ids, splits[name].labels.tolist()) for name in SPLITS if name in splits),
    )


def recognize_corpus(dataset: Dataset) -> tuple[str | None, bool]:
    """The name of the matching corpus or None, and whether `dataset` has its standard split and labels."""
    clip_count = sum(map(len, dataset.splits.values()))
    for name, corpus in CORPORA.items():
        if abs(clip_count / corpus.clip_count - 1) >= 0.05:
            continue
        actual, sketch = describe_corpus(dataset), corpus.text_sketch.split()
        has_matching_texts = 2 * len(_hash_texts(dataset).intersection(sketch)) >= len(sketch)
        if not (has_matching_texts or actual.video_digest == corpus.video_digest):
            continue
        labels = [label for split in dataset.splits.values() for label in split.labels.tolist()]
        if has_different_scale(labels, corpus):
            dataset.notes.append(f"These are {corpus.title}'s clips, but the labels are not on its scale.")
            return None, False
        # Pickles of the standard split can have different transcripts for some clips.
        return name, actual.content_digest == corpus.content_digest or (
            has_matching_texts and actual.label_digests == corpus.label_digests
        )
    return None, False


def has_different_scale(labels: Sequence[float], corpus: Corpus) -> bool:
    return min(labels) >= 0 or max(map(abs, labels)) > corpus.label_limit + 1e-6


def count_training_copies(dataset: Dataset) -> dict[str, int]:
    """Per non-training split, the number of clips with the text and label of a training clip. Omits counts of 0."""
    keys = {
        name: [(normalize_text(text), label) for text, label in zip(split.texts, split.labels.tolist(), strict=True)]
        for name, split in dataset.splits.items()
    }
    train_keys = {key for key in keys.pop("train") if len(key[0].encode()) >= _MIN_COPY_BYTES}
    return {name: count for name, split_keys in keys.items() if (count := sum(key in train_keys for key in split_keys))}
