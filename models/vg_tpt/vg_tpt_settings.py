"""Settings and presets of VG-TPT."""

import re
from collections.abc import Mapping
from typing import Annotated, Literal

from pydantic import Field

from msa_search.models.contrastive import ContrastSettings
from msa_search.models.encoders.convert import FAMILIES
from msa_search.models.settings import (
    FRAME_STREAM,
    MEAN_STREAM,
    Count,
    DropoutRate,
    Facts,
    Group,
    Positive,
    Train,
    Values,
    Weight,
)


class GuidanceSettings(Group):
    source: Literal["auto", "frames", "features"] = "auto"
    """Each clip's middle frame, or its time-averaged vision features; `auto` prefers frames."""
    encoder: Annotated[str, Field(min_length=1)] = "microsoft/swin-base-patch4-window7-224"
    """The frozen Hugging Face vision encoder that encodes the frames."""


class PromptSettings(Group):
    layers: str = "all"
    """The prompted layers: `all`, `lower_half`, `upper_half`, or numbers from 1, such as `7-12`."""
    bases: Annotated[int, Field(ge=2)] = 16
    """Prompt bases K in each layer's bank."""
    length: Count = 10
    """Rows M in a prompt."""
    dropout: DropoutRate = 0.1
    """Dropout of the instruction token, and again of the whole prompt."""
    static: bool = True
    """Add a static prompt to the adaptive one."""
    adaptive: bool = True
    """If false, learned static rows replace the adaptive prompt (w/o adaptive prompt)."""
    layerwise: bool = True
    """If false, the first prompted layer's prompt is reused in the later layers (w/o layer-wise updating)."""


class RouterSettings(Group):
    enabled: bool = True
    """If false, the bases are averaged (w/o prompt selection)."""
    text_state: bool = True
    """If false, routing uses only vision (w/o text state)."""
    temperature: Positive = 0.1
    """Softmax temperature of the router; a lower value concentrates the weights on fewer bases."""
    noise: Weight = 1 / 256
    """Standard deviation of the noise added to the routing scores in training."""
    text_width: Count = 64
    """Width of the text part of the routing space."""
    vision_width: Count = 32
    """Width of the visual part of the routing space."""

    @property
    def width(self) -> int:
        return self.vision_width + self.text_width * self.text_state


class BalanceSettings(Group):
    weight: Weight = 0.01
    """Weight of the loss that balances the usage of the bases within a batch."""
    threshold: Weight = 0.1
    """A layer's imbalance is penalised only above this threshold."""


class RegularizerSettings(Group):
    enabled: bool = False
    """Add MoCo and GMC over the text and vision pair. This is not in the paper."""


class VgTptSettings(ContrastSettings):
    train: Train = Train(
        max_epochs=20, patience=0, batch_size=32, loss="l1", decay="halving", weight_decay=0.01, clip=1.0
    )
    guidance: GuidanceSettings = GuidanceSettings()
    prompt: PromptSettings = PromptSettings()
    router: RouterSettings = RouterSettings()
    balance: BalanceSettings = BalanceSettings()
    regulariser: RegularizerSettings = RegularizerSettings()

    @property
    def uses_router(self) -> bool:
        return self.prompt.adaptive and self.router.enabled

    def uses_frames(self, facts: Facts) -> bool:
        return self.guidance.source == "frames" or (self.guidance.source == "auto" and "frames" in facts.modalities)

    def get_prompted_layers(self, depth: int) -> range:
        """0-based layer indices. Empty if `prompt.layers` is invalid for an encoder of `depth` layers."""
        halves = {"lower_half": range(max(1, depth // 2)), "upper_half": range(depth // 2, depth)}
        if match := re.fullmatch(r"([1-9]\d*)(?:-([1-9]\d*))?", self.prompt.layers):
            first, last = int(match[1]), int(match[2] or match[1])
            return range(first - 1, last if last <= depth else 0)
        return {"all": range(depth), **halves}.get(self.prompt.layers, range(0))

    def inputs(self, facts: Facts) -> Mapping[str, str]:
        return {"vision": FRAME_STREAM + self.guidance.encoder if self.uses_frames(facts) else "vision" + MEAN_STREAM}

    def switched_off(self, facts: Facts) -> dict[str, str]:
        inactive = super().switched_off(facts) | {"train.encoder_lr": "VG-TPT's encoder is frozen"}
        if not self.uses_frames(facts):
            inactive["guidance.encoder"] = "the guidance comes from vision features"
        if not self.regulariser.enabled:
            inactive |= dict.fromkeys(self.get_names("moco", "gmc"), "regulariser.enabled is false")
        if not self.router.text_state:
            inactive["router.text_width"] = "router.text_state is false"
        if not self.router.enabled:
            inactive |= {
                name: "router.enabled is false"
                for name in self.get_names("router", "balance")
                if name != "router.enabled"
            }
        if not self.prompt.adaptive:
            inactive |= dict.fromkeys(
                ["prompt.bases", *self.get_names("router", "balance")], "prompt.adaptive is false"
            )
        return inactive

    def conflicts(self, facts: Facts) -> list[str]:
        conflicts, depth = super().conflicts(facts), facts.depths[self.text.encoder]
        if self.text.encoder in facts.transformers_encoders:
            conflicts.append(
                f"VG-TPT cannot insert prompts into the layers of {self.text.encoder}; choose a text.encoder with "
                f"BERT's layers, from the families {', '.join(FAMILIES)}"
            )
        if not self.get_prompted_layers(depth):
            conflicts.append(
                f"prompt.layers is {self.prompt.layers!r}; use all, lower_half, upper_half, or a range within "
                f"1-{depth}, the layers of {self.text.encoder}"
            )
        if self.uses_router and self.prompt.bases > self.router.width:
            conflicts.append(
                f"prompt.bases ({self.prompt.bases}) is more than the routing space's width ({self.router.width}), "
                "so the anchors cannot be orthonormal; raise router.vision_width, or use fewer bases"
            )
        if ("frames" if self.uses_frames(facts) else "vision") not in facts.modalities:
            missing_inputs = {"auto": "visual input", "frames": "videos or images", "features": "vision features"}
            conflicts.append(
                f"VG-TPT needs vision, and the data has no {missing_inputs[self.guidance.source]} (guidance.source is "
                f"{self.guidance.source}); put MMSA's Raw/ directory next to label.csv, add a video, image or "
                "vision column to the table, or use a pickle with vision features"
            )
        return conflicts


PRESETS: Mapping[str, Values] = {
    "demo": {"moco.width": 32},
    "none": {"train.ema": False},  # the prompts converge slowly, so an average lags behind them
}
