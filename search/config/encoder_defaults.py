"""The default `train.encoder_lr` of an encoder other than the preset's."""

from collections.abc import Mapping

from msa_search.models.pretrained import Architecture
from msa_search.models.settings import Values

_MAX_SMALL_WIDTH, _MAX_BASE_WIDTH = 512, 768
_BASE_LR, _LARGE_LR = 2.5e-5, 1e-5


def get_default_encoder_lrs(preset: Values, architectures: Mapping[str, Architecture]) -> dict[str, float]:
    """A paper's rate is for its own encoder, and can be too high for others. Small encoders tolerate it."""
    preset_name, preset_lr = str(preset["text.encoder"]).rpartition("/")[2], float(preset["train.encoder_lr"])

    def get_lr(name: str, width: int) -> float:
        if name.rpartition("/")[2] == preset_name or width <= _MAX_SMALL_WIDTH:
            return preset_lr
        return min(preset_lr, _BASE_LR if width <= _MAX_BASE_WIDTH else _LARGE_LR)

    return {name: get_lr(name, architecture.width) for name, architecture in architectures.items()}
