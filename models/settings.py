"""Typed settings. Each has one dotted name, the same in YAML, `--set`, Parquet and the docs."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError
from pydantic.fields import FieldInfo

Value = bool | int | float | str
Values = Mapping[str, Value]

Count = Annotated[int, Field(ge=1)]
Positive = Annotated[float, Field(gt=0)]
Weight = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, le=1)]
DropoutRate = Annotated[float, Field(ge=0, lt=1)]

FRAME_STREAM = "frame:"  # followed by the name of a vision encoder
MEAN_STREAM = "_mean"  # after the name of a modality
ENCODER_SETTINGS = ("text.encoder", "guidance.encoder")  # the settings that can name a directory

_STRICT = ConfigDict(strict=True, allow_inf_nan=False)


class Group(BaseModel):
    """The settings whose dotted names share a prefix. A field's docstring is its help text."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True, **_STRICT)


@dataclass(frozen=True)
class Facts:
    """The properties of the data and the text encoders that settings can depend on."""

    modalities: frozenset[str]  # a subset of audio, vision (features) and frames (videos or images)
    depths: Mapping[str, int]  # the number of layers of each text encoder
    transformers_encoders: frozenset[str] = frozenset()  # those that run through transformers, with padding


class TextSettings(Group):
    encoder: Annotated[str, Field(min_length=1)] = "google-bert/bert-base-uncased"
    """A Hugging Face name or directory, or `tiny` for a small untrained encoder that needs no download."""
    max_tokens: Annotated[int, Field(ge=3)] = 50
    """Longer texts are truncated to this many tokens, [CLS] and [SEP] included."""
    dropout: DropoutRate = 0.1
    """Dropout inside the encoder."""
    lowercase: Literal["auto", "true", "false"] = "auto"
    """Lower-case the text; `auto` does so if the training text is nearly all capitals."""


class Train(Group):
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 42
    """Seeds the initial weights, the order of clips, and dropout."""
    max_epochs: Count = 24
    """Maximum number of epochs. Every schedule is scaled to this length."""
    patience: Annotated[int, Field(ge=0)] = 8
    """Stop after this many epochs without a better validation loss; 0 never stops early."""
    batch_size: Count = 16
    """Clips in a batch."""
    accumulate: Count = 1
    """Batches whose gradients are summed for one optimiser step."""
    loss: Literal["mse", "l1"] = "mse"
    """The task loss."""
    lr: Positive = 1e-4
    """Learning rate of everything outside the text encoder."""
    encoder_lr: Positive = 1e-4
    """Learning rate of the text encoder."""
    warmup: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """Fraction of all steps over which the learning rates increase from 0."""
    decay: Literal["none", "linear", "cosine", "halving"] = "none"
    """Learning-rate decay schedule; `halving` halves the rates after each quarter of the epochs."""
    weight_decay: Weight = 0.0
    """AdamW's weight decay, applied to all parameters except the word embeddings."""
    clip: Weight = 0.0
    """Gradient clipping threshold; 0 disables clipping."""
    clip_by: Literal["value", "norm"] = "norm"
    """Clip each value, or the norm of all gradients together."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """Precision of the large matrix products, such as the text encoder's; `auto` selects bf16 if natively supported."""
    ema: bool = False
    """Validate, test and export an exponential moving average of the weights."""
    ema_horizon: Positive = 1.0
    """The number of epochs over which a step's weight in that average decays by a factor of e."""
    standardize_labels: bool = False
    """Train on labels with the training split's mean 0 and deviation 1. Scores and predictions keep their units."""


class Settings(Group):
    """A model's settings: a subclass adds a field for each of its groups."""

    text: TextSettings = TextSettings()
    train: Train = Train()

    def inputs(self, facts: Facts) -> Mapping[str, str]:
        """Maps the model's name for each input feature to its source stream.

        Streams are `audio` and `vision`, the same with `_mean` for a clip's time average, and
        `frame:NAME` for its middle frame encoded by the vision encoder NAME.
        """
        return {name: name for name in ("audio", "vision") if name in facts.modalities}

    def switched_off(self, facts: Facts) -> dict[str, str]:
        """The settings that have no effect, given the others and the data, each with the reason."""
        inactive = {} if self.train.clip else {"train.clip_by": "train.clip is 0"}
        return inactive if self.train.ema else inactive | {"train.ema_horizon": "train.ema is false"}

    def conflicts(self, facts: Facts) -> list[str]:
        """An error message for each invalid combination of values. Empty if the settings are valid."""
        return []

    def get_names(self, *groups: str) -> list[str]:
        return [name for name in self.get_fields() if name.partition(".")[0] in groups]

    def find_order_conflicts(self, facts: Facts, *pairs: tuple[str, str]) -> list[str]:
        """An error message for each (low, high) pair of active settings in which low exceeds high."""
        values, inactive = self.flatten(), self.switched_off(facts)
        return [
            f"{low} ({values[low]}) is above {high} ({values[high]}); lower the first or raise the second"
            for low, high in pairs
            if low not in inactive and high not in inactive and values[low] > values[high]
        ]

    def flatten(self) -> dict[str, Any]:
        groups = self.model_dump()
        return {f"{group}.{name}": value for group, values in groups.items() for name, value in values.items()}

    @classmethod
    def from_values(cls, values: Values) -> Self:
        groups = cls().model_dump()
        for dotted_name, value in values.items():
            group, _, name = dotted_name.partition(".")
            groups[group][name] = value
        return cls.model_validate(groups)

    @classmethod
    @cache
    def get_fields(cls) -> dict[str, FieldInfo]:
        return {
            f"{group}.{name}": field
            for group, group_field in cls.model_fields.items()
            for name, field in type(group_field.default).model_fields.items()
        }

    @classmethod
    def convert(cls, name: str, value: object) -> Value:
        """`value` as the setting's type. A ValueError states the constraint that it violates."""
        field = cls.get_fields()[name]
        if field.annotation is int and isinstance(value, float) and value.is_integer():
            value = int(value)
        if field.annotation is str and type(value) is int:
            value = str(value)
        if isinstance(value, bool) and str(value).lower() in get_args(field.annotation):
            value = str(value).lower()
        annotation: Any = Annotated[field.annotation, *field.metadata, name]
        try:
            converted: Value = TypeAdapter(annotation, config=_STRICT).validate_python(value)
        except ValidationError as error:
            raise ValueError(error.errors()[0]["msg"].replace("Input should", "it must")) from None
        return converted
