"""Splits clips by `split_ratios`."""

from collections import Counter
from collections.abc import Sequence

from msa_search.data.dataset import SPLITS
from msa_search.data.errors import InputError
from msa_search.data.filesystem import compute_digest

_SEED = 0  # fixed, so that searches with different --seed values share one split


def assign_splits(groups: Sequence[str], ratios: Sequence[float], location: str) -> list[str]:
    """The split of each clip. Clips of one group share a split, and the order of `groups` has no effect."""
    group_sizes = Counter(groups)
    if len(group_sizes) < len(ratios):
        raise InputError(
            f"{location}: --split-ratios needs {len(ratios)} videos or distinct texts, and there are "
            f"{len(group_sizes)}; add clips, or a split column"
        )
    shuffled_groups = sorted(group_sizes, key=lambda group: compute_digest(_SEED, group))
    target_sizes = [len(groups) * ratio / sum(ratios) for ratio in ratios]
    split_sizes, split_by_group = [0] * len(ratios), {}
    for group_index, group in enumerate(shuffled_groups):
        # Each split gets one group first. Then a group goes to the split furthest below its target size.
        split_index = (
            group_index
            if group_index < len(ratios)
            else max(range(len(ratios)), key=lambda i: target_sizes[i] - split_sizes[i])
        )
        split_sizes[split_index] += group_sizes[group]
        split_by_group[group] = SPLITS[split_index]
    return [split_by_group[group] for group in groups]
