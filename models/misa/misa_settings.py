"""Settings and presets of MISA-GMC and MISA."""

from collections.abc import Mapping
from typing import Annotated, Literal

from pydantic import Field

from msa_search.models.contrastive import ContrastSettings
from msa_search.models.settings import (
    Count,
    DropoutRate,
    Facts,
    Fraction,
    Group,
    Positive,
    TextSettings,
    Train,
    Values,
    Weight,
)


class TunedTextSettings(TextSettings):
    frozen_layers: Annotated[int, Field(ge=0)] = 0
    """Number of bottom encoder layers to freeze; above 0, the embeddings are frozen too."""


class FeatureSettings(Group):
    audio: bool = True
    """Read the audio features, if the data has them."""
    vision: bool = True
    """Read the vision features, if the data has them."""
    standardize: bool = False
    """Scale each column to mean 0 and standard deviation 1 on the training split."""
    cut_to_text: bool = False
    """Read only as many frames as the text has tokens, as MMSA does."""


class CodeSettings(Group):
    width: Count = 128
    """Width d of the shared and private codes."""


class SimilaritySettings(Group):
    weight: Weight = 0.3
    """Weight of the similarity loss between the shared codes."""
    kind: Literal["mse", "cmd"] = "mse"
    """MISA-GMC's Eq. 3, or MISA's central moment discrepancy."""


class DifferenceSettings(Group):
    weight: Weight = 0.1
    """Weight of the difference loss between the shared and private codes."""
    kind: Literal["overlap", "orthogonality"] = "overlap"
    """MISA-GMC's Eq. 4, or MISA's cross product."""


class ReconstructionSettings(Group):
    weight: Weight = 1.0
    """Weight of the reconstruction loss (Eq. 5)."""


class GateSettings(Group):
    enabled: bool = True
    """Mix shared and private codes through the gate (Eq. 7 to 11)."""
    temperature: Positive = 1.4
    """Temperature of the gate's sigmoid; a lower value gives outputs closer to 0 or 1."""
    bias: float = 0.0
    """Subtracted from the gate's logits; a higher value gives the private code more weight."""
    weight: Weight = 0.4
    """Weight of the regulariser that penalises gate outputs between 0 and 1 (Eq. 12)."""
    strength_min: Fraction = 0.3
    """Gate strength in the first epoch."""
    strength_max: Fraction = 0.7
    """Gate strength in epoch `train.max_epochs`."""
    norm: bool = True
    """LayerNorm after the gate."""


class FusionSettings(Group):
    heads: Count = 2
    """Attention heads of the fusion layer."""
    feedforward: Count = 2048
    """Feed-forward width of the fusion layer."""
    dropout: DropoutRate = 0.1
    """Dropout of the fusion layer."""


class HeadSettings(Group):
    dropout: DropoutRate = 0.2
    """Dropout of the prediction head."""
    norm: bool = True
    """LayerNorm and dropout before the head."""


class MisaSettings(ContrastSettings):
    text: TunedTextSettings = TunedTextSettings()
    train: Train = Train(accumulate=2, clip=0.8, clip_by="value")
    features: FeatureSettings = FeatureSettings()
    codes: CodeSettings = CodeSettings()
    sim: SimilaritySettings = SimilaritySettings()
    diff: DifferenceSettings = DifferenceSettings()
    recon: ReconstructionSettings = ReconstructionSettings()
    gate: GateSettings = GateSettings()
    fusion: FusionSettings = FusionSettings()
    head: HeadSettings = HeadSettings()

    def inputs(self, facts: Facts) -> Mapping[str, str]:
        return {name: stream for name, stream in super().inputs(facts).items() if getattr(self.features, name)}

    def switched_off(self, facts: Facts) -> dict[str, str]:
        inactive = super().switched_off(facts)
        inactive |= {f"features.{m}": f"the data has no {m}" for m in ("audio", "vision") if m not in facts.modalities}
        if not self.inputs(facts):
            unused = ["features.standardize", "features.cut_to_text", *self.get_names("sim")]
            inactive |= dict.fromkeys(unused, "text is the only modality")
        if self.train.max_epochs == 1:
            inactive["gate.strength_max"] = "train.max_epochs is 1"
        if not self.gate.enabled:
            inactive |= {name: "gate.enabled is false" for name in self.get_names("gate") if name != "gate.enabled"}
        if self.text.frozen_layers >= facts.depths[self.text.encoder]:
            inactive["train.encoder_lr"] = "the whole encoder is frozen"
        return inactive

    def conflicts(self, facts: Facts) -> list[str]:
        conflicts = super().conflicts(facts)
        conflicts += self.find_order_conflicts(facts, ("gate.strength_min", "gate.strength_max"))
        if self.codes.width % self.fusion.heads:
            conflicts.append(
                f"codes.width ({self.codes.width}) is not a multiple of fusion.heads ({self.fusion.heads}); "
                "change one of them"
            )
        if self.text.frozen_layers > (depth := facts.depths[self.text.encoder]):
            conflicts.append(
                f"text.frozen_layers ({self.text.frozen_layers}) is more than the {depth} layers of "
                f"{self.text.encoder}; use {depth} to freeze them all"
            )
        return conflicts


# The defaults above are the paper's values for CMU-MOSI.
PRESETS: Mapping[str, Values] = {
    "mosi": {},
    "mosei": {"train.batch_size": 64, "head.dropout": 0.5, "diff.weight": 0.3, "sim.weight": 0.8},
    "sims": {
        "train.batch_size": 64,
        "train.clip": 1.0,
        "head.dropout": 0.0,
        "diff.weight": 0.3,
        "sim.weight": 1.0,
        "recon.weight": 0.8,
        "gate.weight": 0.1,
        "gmc.weight_min": 0.02,
    },
    "none": {  # the best configuration found on CMU-MOSI's validation split, rounded
        "train.max_epochs": 8,
        "train.warmup": 0.1,
        "train.decay": "linear",
        "train.loss": "l1",
        "train.lr": 2e-4,
        "train.encoder_lr": 5e-5,
        "head.dropout": 0.03,
        "recon.weight": 0.2,
        "gate.weight": 0.1,
        "moco.weight_min": 0.001,
        "moco.weight_max": 0.02,
    },
    "demo": {
        "train.max_epochs": 6,
        "train.batch_size": 32,
        "train.accumulate": 1,
        "train.lr": 5e-4,
        "codes.width": 32,
        "fusion.feedforward": 128,
        "moco.width": 32,
    },
}

NO_COMPONENTS: Values = {"gate.enabled": False, "moco.enabled": False, "gmc.enabled": False}
PLAIN_MISA: Values = {**NO_COMPONENTS, "sim.kind": "cmd", "diff.kind": "orthogonality", "head.norm": False}
