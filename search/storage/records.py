"""The record types of ledger.jsonl. This is a stored format: see docs/run-directory.md before changing it."""

import time
from enum import StrEnum
from typing import Annotated, Literal

from pydantic import Field

from msa_search.data.read_options import ReadOptions
from msa_search.models.encoders.frame_encoder_info import FrameEncoderInfo
from msa_search.models.settings import Value
from msa_search.search.config.search_config import SearchConfig
from msa_search.search.config.space import FrozenModel, Space

FORMAT = 2
# Increment a version when the behaviour of its rule changes. Each session and verdict records the current versions.
RULE_VERSIONS = {"sampler": 2, "pruner": 2, "confirmation": 1}
_FORMAT_1_RULES = dict.fromkeys(RULE_VERSIONS, 1)
OUT_OF_MEMORY_PREFIX = "out of memory"  # of `Ended.reason` for an out-of-memory failure

FinalState = Literal["complete", "pruned", "diverged", "failed"]
# A "weights" job retrains missing weights and changes no score.
Purpose = Literal["search", "confirmation", "ablation", "weights"]
JobName = Annotated[str, Field(pattern=r"^[a-z0-9-]+$")]  # it becomes a file name


class FailureKind(StrEnum):
    EXCEPTION = "exception"
    OUT_OF_MEMORY = "out_of_memory"  # raised in the worker
    WORKER_OUT_OF_MEMORY = "worker_out_of_memory"  # killed by Ray's memory monitor
    WORKER_DIED = "worker_died"
    WORKER_HUNG = "worker_hung"
    WORKER_START_FAILED = "worker_start_failed"

    @property
    def is_out_of_memory(self) -> bool:
        return self in (FailureKind.OUT_OF_MEMORY, FailureKind.WORKER_OUT_OF_MEMORY)

    @property
    def is_worker_loss(self) -> bool:
        return self.startswith("worker_")


class TimestampedRecord(FrozenModel):
    time: float = Field(default_factory=lambda: round(time.time(), 3))


class Origin(FrozenModel):
    """The parent run, whose trials --from imported."""

    folder: str
    trials: int  # the imported trial count, including the baseline even if it is new
    looks: int  # the number of times that the parent run reported test scores


class Header(TimestampedRecord):
    type: Literal["run"] = "run"
    format: int = FORMAT
    plan: SearchConfig
    space: Space
    sets: dict[str, Value]
    versions: dict[str, str]
    origin: Origin | None = None


class Budget(FrozenModel):
    trials: int
    trials_chosen: bool  # whether --trials was passed, which then overrides the space file
    finalists: int
    seeds: list[int]

    def get_max_seed_jobs(self, trial_count: int) -> int:
        """The number of confirmation jobs if the baseline is not among the top `finalists` trials."""
        return min(self.finalists + 1, trial_count) * len(self.seeds) if self.finalists else 0


class Session(TimestampedRecord):
    """One invocation of the driver."""

    type: Literal["session"] = "session"
    command: str
    goal: Budget
    data: str | None
    cache_dir: str | None
    moved: dict[str, str]  # the current path of each moved encoder directory, by its original path
    workers: int
    threads: int
    hardware: str
    versions: dict[str, str]
    rules: dict[str, int] = _FORMAT_1_RULES
    read_options: ReadOptions = ReadOptions()
    model_signature: list[float] = []  # see models/signature.py
    frame_encoders: dict[str, FrameEncoderInfo] = {}  # by stream


class Queued(TimestampedRecord):
    """A search trial with its draw as `settings`, or a rerun with a `seed` and, in an ablation, changed `settings`."""

    type: Literal["job"] = "job"
    job: JobName
    purpose: Purpose
    trial: int
    seed: int | None = None
    settings: dict[str, Value]


class Started(TimestampedRecord):
    """The start of an attempt at a job. After an `Ended` record, it reopens the job."""

    type: Literal["start"] = "start"
    job: str
    attempt: int


class Environment(TimestampedRecord):
    """The precision, device and versions that an attempt's worker actually used."""

    type: Literal["environment"] = "environment"
    job: str
    precision: str  # fp32 or bf16
    device: str
    threads: int
    build: str
    torch: str


class Epoch(TimestampedRecord):
    """Replaces the records of previous attempts for `epoch` and all later epochs."""

    type: Literal["epoch"] = "epoch"
    job: str
    epoch: int
    seconds: float
    losses: dict[str, float]
    valid: dict[str, float]


class Crashed(TimestampedRecord):
    type: Literal["crash"] = "crash"
    job: str
    reason: str
    trace: str


class Outcome(FrozenModel):
    """Predictions and cost of a seeded job at its best validation epoch. A worker never scores the test split."""

    predictions: dict[str, list[float]]  # by split
    diagnostics: dict[str, list[float]]
    inputs: list[str]  # the input modalities other than text
    cost: dict[str, int | float]
    streams: list[str] | None = None  # the source streams of `inputs`; None in format 1


class Ended(TimestampedRecord):
    type: Literal["end"] = "end"
    job: str
    state: FinalState
    reason: str = ""
    outcome: Outcome | None = None
    kind: FailureKind | None = None  # of a failed job; None in format 1

    def get_failure_kind(self) -> FailureKind | None:
        if self.kind or self.state != "failed":
            return self.kind
        return FailureKind.OUT_OF_MEMORY if self.reason.startswith(OUT_OF_MEMORY_PREFIX) else FailureKind.EXCEPTION


class Exhausted(TimestampedRecord):
    """Every configuration of a finite space has been drawn."""

    type: Literal["exhausted"] = "exhausted"


class Clips(TimestampedRecord):
    """Ids and labels by split. They are written only once a winner is chosen."""

    type: Literal["clips"] = "clips"
    ids: dict[str, list[str]]
    labels: dict[str, list[float]]


class Verdict(TimestampedRecord):
    """A winner chosen on validation. Each verdict counts as one evaluation on the test split."""

    type: Literal["verdict"] = "verdict"
    winner: int
    finalists: list[int]
    seeds: list[int]
    trials: int
    revealed: list[str]  # the jobs whose test scores may be shown
    rule: int = 1  # the version of the confirmation rule


class Reconfirmed(TimestampedRecord):
    """Additional jobs or a changed budget reproduced the last verdict. It does not count as a test evaluation."""

    type: Literal["reconfirmed"] = "reconfirmed"


class AblationRow(FrozenModel):
    table: str
    name: str
    trial: int
    changes: dict[str, Value]


class Ablation(TimestampedRecord):
    type: Literal["ablation"] = "ablation"
    winner: int
    rows: list[AblationRow]
    skipped: dict[str, str] = {}  # the reason for each variant that has no row


Record = Annotated[
    Header
    | Session
    | Queued
    | Started
    | Environment
    | Epoch
    | Crashed
    | Ended
    | Exhausted
    | Clips
    | Verdict
    | Reconfirmed
    | Ablation,
    Field(discriminator="type"),
]
