"""The description of one ablation variant. Does not import torch, so the phases of a run can use it."""

from dataclasses import dataclass

from msa_search.models.settings import Values


@dataclass(frozen=True)
class Variant:
    """A row of an ablation table: `changes` applied to the winner, or to the baseline if `from_baseline`."""

    table: str
    name: str
    changes: Values
    from_baseline: bool = False
    skip_reason: str = ""  # if set, the row is not trained, and the tables give the reason
