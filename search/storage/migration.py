"""Upgrades the header of a format-1 ledger. Every other format-1 line is valid in format 2."""

from typing import Any

from msa_search.data.catalog import CORPORA
from msa_search.data.recognition import digest_labels_by_id
from msa_search.search.config.search_config import SearchConfig
from msa_search.search.storage.records import FORMAT, Clips

_MISA_COMPONENTS = {"gate.enabled": "gate", "moco.enabled": "MoCo", "gmc.enabled": "GMC"}
# `Model.components` at the time of the migration, since reading a run imports no model.
_COMPONENTS = {
    "misa": _MISA_COMPONENTS,
    "misa_gmc": _MISA_COMPONENTS,
    "vg_tpt": {
        "regulariser.enabled": "MoCo/GMC regulariser",
        "prompt.adaptive": "adaptive prompt",
        "prompt.layerwise": "layer-wise updating",
        "router.text_state": "text state",
        "router.enabled": "prompt selection",
    },
}
# The values with which these settings compute what format 1 did.
_ADDED_SETTINGS = {
    "text.lowercase": "false",
    "train.ema": False,
    "train.ema_horizon": 1.0,
    "train.standardize_labels": False,
}


def migrate_header(header: dict[str, Any]) -> dict[str, Any]:
    """In format 1, the preset chose both the hyperparameters and the metrics."""
    config = header["plan"]
    added_fields = {
        "label_scale": config["preset"],
        "components": _COMPONENTS.get(config["model"], {}),
        "keeps_ensemble": False,
        **{key: _ADDED_SETTINGS | config[key] for key in ("paper", "baseline")},
    }
    return header | {"format": FORMAT, "plan": config | added_fields}


def recheck_standard_split(config: SearchConfig, clips: Clips | None) -> SearchConfig:
    """Format 1 set `standard_split` from the ids only. The labels in `clips` must match the corpus too."""

    if not (config.data.standard_split and config.data.corpus and clips):
        return config
    actual_digests = tuple(digest_labels_by_id(clips.ids[split], clips.labels[split]) for split in ("valid", "test"))
    is_standard = actual_digests == CORPORA[config.data.corpus].label_digests[1:]
    return config.model_copy(update={"data": config.data.model_copy(update={"standard_split": is_standard})})
