"""Loads Hugging Face models with logging suppressed and weights checked, and converts load errors to InputError."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from msa_search.data.errors import InputError, format_list
from msa_search.data.filesystem import compute_digest, compute_stat_key


def get_cache_key(name: str) -> str:
    """A hub name's key is constant, which pins the first revision fetched. A directory's key changes with its files."""
    if Path(name).is_dir():
        return compute_stat_key(*sorted(path for path in Path(name).iterdir() if path.is_file()))
    return f"{name.rpartition('/')[2][:60]}-{compute_digest(name)}"


def configure_transformers() -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    # Otherwise transformers asks the hub, in a thread, to convert a repository that has no safetensors.
    os.environ.setdefault("DISABLE_SAFETENSORS_CONVERSION", "1")
    import huggingface_hub.utils
    from transformers.utils import logging

    huggingface_hub.utils.logging.set_verbosity_error()
    logging.set_verbosity_error()
    logging.disable_progress_bar()


@contextmanager
def report_load_errors(name: str) -> Iterator[None]:
    configure_transformers()
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # the hub's client, safetensors and transformers share no base class
        cause = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
        raise InputError(
            f"the encoder {name} cannot be loaded ({cause}); give a Hugging Face name or a directory saved by "
            "save_pretrained, and for offline use run `msa-search prepare` first with network access"
        ) from None


def load_model(name: str, unused_prefix: str | None = None) -> Any:
    """Raises InputError if the checkpoint is missing weights whose names do not start with `unused_prefix`."""
    import torch
    from transformers import AutoModel

    model, loading_info = AutoModel.from_pretrained(
        name, dtype=torch.float32, output_loading_info=True, trust_remote_code=False
    )
    missing = sorted(
        key for key in loading_info["missing_keys"] if not (unused_prefix and key.startswith(unused_prefix))
    )
    if missing:
        raise InputError(f"the encoder {name} has no weights for {format_list(missing, 3)}; use a complete checkpoint")
    return model.eval()
