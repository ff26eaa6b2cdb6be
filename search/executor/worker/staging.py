"""Downloads a job's data and model, and uploads its weights, on a node without the driver's filesystem."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from msa_search.data.cache import build_once, get_cache_root
from msa_search.models.pretrained import PretrainedEncoder
from msa_search.models.registry import ModelRef
from msa_search.models.training.data_module import CachePaths
from msa_search.search.executor.messages import Assignment


class FileTransfer(Protocol):
    """Copies directories from and to the driver's node."""

    def download(self, source: Path, target: Path) -> None: ...
    def upload(self, source: Path, target: Path) -> None: ...


def stage_cache_paths(assignment: Assignment, file_transfer: FileTransfer) -> CachePaths:
    """The driver's cache entries if this node can read them, or else copies downloaded once to the node's cache."""

    def download_to_cache(source: Path, name: str) -> Path:
        return build_once(
            get_cache_root() / source.parent.name / name, lambda temp_path: file_transfer.download(source, temp_path)
        )

    def stage_data(source: Path) -> Path:  # content-addressed, so an existing path has the expected data
        return source if source.exists() else download_to_cache(source, source.name)

    def stage_encoder(source: Path, fingerprint: str) -> Path:
        if source.exists() and PretrainedEncoder(source).fingerprint == fingerprint:
            return source
        return download_to_cache(source, fingerprint)

    return CachePaths(
        stage_data(assignment.cache_paths.data),
        {
            name: stage_encoder(source, assignment.fingerprints[name])
            for name, source in assignment.cache_paths.encoders.items()
        },
        {stream: stage_data(source) for stream, source in assignment.cache_paths.frames.items()},
    )


def stage_model(model: ModelRef) -> ModelRef:
    """Uses a custom model's source files if they are unchanged on this node, or else caches the driver's copy."""
    if model.source is None or model.source.is_unchanged_on_disk():
        return model
    root = build_once(get_cache_root() / "models" / model.source.digest, model.source.write)
    return replace(model, source=replace(model.source, root=root))


@contextmanager
def upload_on_exit(target: Path, has_shared_filesystem: bool, file_transfer: FileTransfer) -> Iterator[Path]:
    """Yield an output directory whose content is at `target` on the driver's node after the context exits."""
    if has_shared_filesystem:
        yield target
        return
    with tempfile.TemporaryDirectory(prefix="msa-weights-") as temp_path:
        yield Path(temp_path, "weights")
        file_transfer.upload(Path(temp_path, "weights"), target)
