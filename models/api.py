"""The public API for custom models, documented in docs/custom-models.md."""

from msa_search.data.batching.batch import Batch, Frames, Text
from msa_search.models.base import Loss, Model, Moments, Output, ParameterGroup, Setup, Standardise
from msa_search.models.encoders.text_encoder import TextEncoder
from msa_search.models.settings import Facts, Group, Settings, Train
from msa_search.models.variant import Variant

__all__ = [
    "Batch",
    "Facts",
    "Frames",
    "Group",
    "Loss",
    "Model",
    "Moments",
    "Output",
    "ParameterGroup",
    "Settings",
    "Setup",
    "Standardise",
    "Text",
    "TextEncoder",
    "Train",
    "Variant",
]
