"""The types and descriptions of the Parquet tables' columns."""

from collections.abc import Mapping

import pyarrow as pa

from msa_search.data.formatting import METRIC_TITLES

COLUMNS = {
    "rank": (pa.int64(), "1 is the best search score."),
    "trial": (pa.int64(), "The search trial. Trial 0 is the baseline."),
    "seed": (pa.int64(), "The training seed."),
    "table": (pa.string(), "The ablation table that the variant is a row of."),
    "variant": (pa.string(), "The ablation's name. Null for the winner and the baseline themselves."),
    "state": (pa.string(), "complete, pruned, diverged, failed, or running if it has not ended."),
    "reason": (pa.string(), "Why it did not complete."),
    "epoch": (pa.int64(), "Counted from 1."),
    "epochs": (pa.int64(), "Epochs trained."),
    "best_epoch": (pa.int64(), "The epoch with the best validation score. The row's scores are from it."),
    "seconds": (pa.float64(), "Time spent in training and validation."),
    "precision": (pa.string(), "fp32 or bf16, as the worker computed. Null for jobs from format 1."),
    "inputs": (pa.string(), "The modalities read, such as T+A+V."),
    "encoder": (pa.string(), "The text encoder."),
    "peak_memory": (pa.int64(), "Bytes: reserved on the GPU, or the worker's resident size on a CPU."),
    "clips_per_second": (pa.float64(), "Inference over the validation and test splits, from cached frame vectors."),
    "trainable": (pa.int64(), "Trainable parameters."),
    "total": (pa.int64(), "All parameters, apart from a frozen vision encoder."),
    "frame_seconds": (pa.float64(), "Time to decode and encode one clip's frame; 0 if the model reads none."),
    "frame_parameters": (pa.int64(), "Parameters of the frozen vision encoder; 0 if there is none."),
    "split": (pa.string(), "valid or test."),
    "id": (pa.string(), "The clip."),
    "label": (pa.float64(), "Its label."),
    "prediction": (pa.float64(), "The model's output, unclipped."),
    "row": (pa.string(), "The heat map's row: a modality's gate, or a layer's routing."),
    "column": (pa.int64(), "The heat map's column, from 1."),
    "value": (pa.float64(), "The mean over the validation clips."),
}
_SETTING_TYPES = {bool: pa.bool_(), int: pa.int64(), float: pa.float64(), str: pa.string()}


def build_schema(names: list[str], baseline: Mapping[str, object]) -> pa.Schema:
    """Each field has a `description` entry in its metadata."""

    def build_field(name: str) -> pa.Field:
        prefix, _, suffix = name.partition("_")
        if name in COLUMNS:
            data_type, description = COLUMNS[name]
        elif name in baseline:
            data_type, description = (
                _SETTING_TYPES[type(baseline[name])],
                "The setting. Null where it was switched off.",
            )
        elif prefix == "loss":
            data_type, description = pa.float64(), f"The {suffix} loss, unweighted, averaged over the training clips."
        else:
            data_type, description = pa.float64(), f"{METRIC_TITLES[suffix]} on the {prefix} split."
        return pa.field(name, data_type, metadata={"description": description})

    return pa.schema([build_field(name) for name in names])
