"""The vision encoder's metadata, stored in the cache and in runs. Does not import torch, so the ledger can use it."""

from pydantic import BaseModel, ConfigDict


class FrameEncoderInfo(BaseModel):
    model_config = ConfigDict(frozen=True)

    fingerprint: str  # of its weights and preprocessing
    parameters: int
    seconds_per_clip: float  # including decoding, on the machine that wrote the cache entries
