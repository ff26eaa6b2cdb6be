"""The run metadata that `search` exports under the key `facts` of run.json. Reports recompute none of it."""

from pydantic import BaseModel, ConfigDict

type SettingValue = bool | int | float | str


class _FrozenModel(BaseModel):
    model_config = ConfigDict(frozen=True)


class NumericRange(_FrozenModel):
    low: int | float
    high: int | float
    log: bool


class DataSummary(_FrozenModel):
    title: str
    generated: bool
    split_key: str  # equal for runs that share a test split
    sizes: dict[str, int]
    fingerprint: str
    mean_mae: float  # of predicting the training mean, on validation
    training_copies: dict[str, int]
    published_corpus: str | None  # the corpus whose published scores are comparable with this run's


class VerdictSummary(_FrozenModel):
    winner: int
    finalists: list[int]
    seeds: list[int]
    trial_count: int
    text: str
    is_current: bool  # false once the run has been extended
    row_names: dict[int, str]  # of the winner and the baseline, by trial
    ensemble_scores: dict[str, float]  # the defined valid_* and test_* of the winner's mean prediction over seeds


class RunFacts(_FrozenModel):
    title: str
    modified_titles: list[str]  # of the best trial and the baseline, if their components differ from the paper's
    metric: str
    label_scale: str | None
    heat_map: tuple[str, str]
    data: DataSummary
    has_paper: bool  # whether the preset has a paper's settings for this data
    space: dict[str, NumericRange | list[SettingValue]]
    range_texts: dict[str, str]
    preset: dict[str, SettingValue]
    baseline: dict[str, SettingValue]
    departures: dict[str, SettingValue]  # the baseline's settings that differ from the preset
    baseline_trial: int
    best_trial: int | None  # the winner, or else the first of `ranking`
    best_settings: dict[str, SettingValue]  # every setting of `best_trial`
    ranking: list[int]  # the trials that have a score, best first
    trial_names: list[str]
    verdict: VerdictSummary | None
    test_evaluation_count: int
    ablation_notes: list[str]
    progress: str
    is_search_finished: bool
    sampler_seed: int
    commands: list[str]
    machines: list[str]
    versions: list[dict[str, str]]  # one entry for each change between sessions
    fingerprints: dict[str, str]
