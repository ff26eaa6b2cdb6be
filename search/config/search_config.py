"""Everything that a run's scores depend on, as its ledger records it."""

from collections.abc import Container, Iterable

from pydantic import Field

from msa_search.data.formatting import format_value
from msa_search.data.preprocessing import should_lowercase
from msa_search.models.settings import Facts, Value, Values
from msa_search.search.config.space import Dimension, FrozenModel, format_dimension


class DataFacts(FrozenModel):
    name: str
    fingerprint: str
    generated: bool
    corpus: str | None
    standard_split: bool
    sizes: dict[str, int]
    widths: dict[str, int]
    modalities: list[str]
    mean_mae: float  # the validation MAE of predicting the mean training label
    is_uppercase: bool = False  # whether `text.lowercase: auto` lower-cases it
    training_copies: dict[str, int] = {}  # by split, the number of duplicates of training clips


class SearchConfig(FrozenModel):
    model: str
    title: str
    heat_map: tuple[str, str]
    published_on: list[str]
    metric: str
    preset: str | None  # the corpus whose hyperparameters are used
    label_scale: str | None  # the corpus whose metrics are used
    components: dict[str, str]  # see Model.components
    seed: int
    prune: bool
    data: DataFacts
    paper: dict[str, Value]  # the preset's value of every setting
    baseline: dict[str, Value]
    space: dict[str, Dimension]  # excludes settings that are always inactive
    dropped: dict[str, str]  # the reason for each setting excluded from `space`
    depths: dict[str, int]
    streams: list[str]
    transformers_encoders: list[str] = []  # see Facts
    cased_encoders: list[str] = []  # those whose tokens depend on the training text's letter case
    encoder_lrs: dict[str, float] = {}  # each encoder's `train.encoder_lr`; empty if the user sets or searches it
    keeps_ensemble: bool = True  # whether the weights of all the winner's seeds are kept, or only the best seed's
    fingerprints: dict[str, str] = Field(default_factory=dict)  # of encoders, frames, and a custom model's files

    @property
    def facts(self) -> Facts:
        return Facts(frozenset(self.data.modalities), self.depths, frozenset(self.transformers_encoders))

    def get_values(self, draw: Values) -> dict[str, Value]:
        """Every setting of a trial that drew `draw`."""
        values = {**self.baseline, **draw}
        encoder_lr = self.encoder_lrs.get(str(values["text.encoder"]))
        return values if encoder_lr is None else values | {"train.encoder_lr": encoder_lr}

    def is_case_changed(self, values: Values) -> bool:
        """Whether `text.lowercase` changes the tokens."""
        lowercase = should_lowercase(str(values["text.lowercase"]), self.data.is_uppercase)
        return lowercase and values["text.encoder"] in self.cased_encoders

    @property
    def departures(self) -> dict[str, Value]:
        """The baseline values that differ from the preset."""
        return {name: value for name, value in self.baseline.items() if value != self.paper[name]}

    def get_model_title(self, values: Values) -> str:
        """The title, with the components in which `values` differ from the published model."""
        changed = {name: label for name, label in self.components.items() if values[name] != self.paper[name]}
        added = [label for name, label in changed.items() if values[name]]
        removed = [label for name, label in changed.items() if not values[name]]
        return " + ".join([self.title, *added]) + (f" w/o {' and '.join(removed)}" if removed else "")

    def describe_changes(self, new_config: SearchConfig) -> list[str]:
        """The differences that make the scores of `new_config` incomparable with this run's."""
        old_values, new_values = self._get_resume_fields(), new_config._get_resume_fields()
        # A setting that a later release added does not count as a change while it has its default value.
        added = {
            name for name in new_config.baseline if name not in self.baseline and name not in new_config.departures
        }
        return _describe_differences(old_values, new_values, ignored_names=added)

    def describe_incompatibilities(self, new_config: SearchConfig) -> list[str]:
        """The differences that change the score of identical settings."""
        common_fingerprints = {
            name: value for name, value in self.fingerprints.items() if name in new_config.fingerprints
        }
        return _describe_differences(
            self._get_compatibility_fields(common_fingerprints),
            new_config._get_compatibility_fields(common_fingerprints),
        )

    def _get_compatibility_fields(self, fingerprint_names: Iterable[str]) -> dict[str, str]:
        return {
            "the model": self.model,
            "the preset": self.preset or "none",
            "the label scale": self.label_scale or "none",
            "the data's content": self.data.fingerprint,
            **{f"the content of {name}": self.fingerprints[name] for name in fingerprint_names},
        }

    def _get_resume_fields(self) -> dict[str, str]:
        return {
            **self._get_compatibility_fields(self.fingerprints),
            "the metric": self.metric,
            "--seed": str(self.seed),
            "prune": format_value(self.prune),
            "the source of features": ", ".join(self.streams) or "text alone",
            **{name: format_value(value) for name, value in self.baseline.items()},
            **{f"the range of {name}": format_dimension(dimension) for name, dimension in self.space.items()},
        }


def _describe_differences(
    old_values: dict[str, str], new_values: dict[str, str], ignored_names: Container[str] = ()
) -> list[str]:
    return [
        f"{name} was {old_values.get(name, 'absent')}, and is now {new_values.get(name, 'absent')}"
        for name in dict.fromkeys([*old_values, *new_values])
        if old_values.get(name) != new_values.get(name) and name not in ignored_names
    ]
