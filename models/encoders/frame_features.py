"""Encodes each clip's middle frame with a frozen vision encoder, and caches the vectors."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
import torch

from msa_search.data import store
from msa_search.data.cache import report_write_errors
from msa_search.data.dataset import Dataset, Sequences
from msa_search.data.errors import InputError, format_list
from msa_search.data.filesystem import compute_checksum, compute_digest, compute_stat_key, write_atomically, write_text
from msa_search.models.encoders.frame_encoder_info import FrameEncoderInfo
from msa_search.models.encoders.hub import get_cache_key
from msa_search.models.runtime.device import release_memory
from msa_search.models.runtime.openmp import limit_spinning_under_load
from msa_search.models.runtime.subprocess_call import call_on_device

_BATCH_SIZES = {"cpu": 8, "cuda": 64}
_INFO_FILE = "encoder.json"
ProgressCallback = Callable[[int, int], None]  # done, total


@dataclass(frozen=True)
class FrameFeatures:
    directory: Path  # a stored data set, whose only feature is `frame`
    fingerprint: str  # of the encoder and the files. The vectors' last digits vary with the hardware.
    missing: list[str]  # a message for each clip without a usable video or image
    encoder: FrameEncoderInfo


def check_frame_encoder(name: str, cache: Path) -> None:
    """Raise InputError unless the encoder `name` already has cached vectors, or can be loaded and run."""
    from msa_search.models.encoders.vision_encoder import VisionEncoder

    if not (_get_cache_directory(name, cache) / _INFO_FILE).exists():
        VisionEncoder(name, torch.device("cpu"))


def _get_cache_directory(name: str, cache: Path) -> Path:
    return cache / "frames" / get_cache_key(name)


def find_media(dataset: Dataset) -> tuple[dict[str, Path], list[str]]:
    """Each clip's media file, and a message for each clip without one. Raises InputError if over half are missing."""
    clips = [clip for split in dataset.splits.values() for clip in split.ids]
    files = {clip: Path(file) for clip in clips if (file := dataset.media.get(clip)) and Path(file).is_file()}
    missing = [f"{clip} ({dataset.media.get(clip, 'no file named')}: missing)" for clip in clips if clip not in files]
    _check_missing_fraction(missing, len(clips))
    return files, missing


def _check_missing_fraction(missing: list[str], clip_count: int) -> None:
    if 2 * len(missing) > clip_count:
        raise InputError(
            f"{len(missing)} of {clip_count} clips have no usable video or image: {format_list(missing, 3)}; "
            "check the paths, or take the guidance from vision features with --set guidance.source=features"
        )


def encode_frames(
    dataset: Dataset, name: str, cache: Path, device: torch.device, progress: ProgressCallback
) -> FrameFeatures:
    files, missing = find_media(dataset)
    directory = _get_cache_directory(name, cache)
    entries = {clip: directory / "clips" / f"{compute_stat_key(file)}.npz" for clip, file in files.items()}

    def build_features() -> dict[str, Any]:
        encode = partial(
            _encode_uncached, {entries[clip]: file for clip, file in files.items()}, name, directory / _INFO_FILE
        )
        unreadable = call_on_device(device, encode, progress)
        release_memory(torch.device("cpu"), trim_heap=True)  # the trials need the memory
        vectors, sources = {}, set()
        for clip, entry in entries.items():
            if entry in unreadable:
                missing.append(f"{clip} ({files[clip]}: {unreadable[entry]})")
            else:
                with np.load(entry) as saved:
                    vectors[clip] = saved["vector"]
                    sources.add(f"{clip} {saved['source']}")
        _check_missing_fraction(missing, sum(map(len, dataset.splits.values())))
        width, empty_vector = len(next(iter(vectors.values()))), np.empty(0)
        splits = {
            key: replace(
                split,
                features={"frame": Sequences.join((vectors.get(clip, empty_vector) for clip in split.ids), width)},
            )
            for key, split in dataset.splits.items()
        }
        dataset_directory = store.save_dataset(Dataset(splits), cache)
        return {
            "fingerprint": dataset_directory.name,
            "sources": compute_digest(*sorted(sources)),
            "lacking": missing,
            "encoder": (directory / _INFO_FILE).read_text(),
        }

    clips = [(key, clip, entries.get(clip)) for key, split in dataset.splits.items() for clip in split.ids]
    metadata = store.load_or_convert(directory / f"{compute_digest(_INFO_FILE, *clips)}.json", build_features, cache)
    encoder = FrameEncoderInfo.model_validate_json(metadata["encoder"])
    return FrameFeatures(cache / "data" / metadata["fingerprint"], metadata["sources"], metadata["lacking"], encoder)


def _encode_uncached(
    files: dict[Path, Path], name: str, info_path: Path, device: torch.device, progress: ProgressCallback
) -> dict[Path, str]:
    """Write each missing entry from its file, and `info_path`. Returns the reason for each unreadable file."""
    from msa_search.data.readers import video
    from msa_search.models.encoders.vision_encoder import VisionEncoder

    def load_pixels(entry: Path) -> tuple[torch.Tensor, str] | None:
        try:
            return encoder.preprocess(video.read_middle_frame(files[entry])), compute_checksum(files[entry])
        except video.UnreadableMediaError as error:
            unreadable[entry] = str(error)
            return None

    batch_size, unreadable = _BATCH_SIZES[device.type], dict[Path, str]()
    recorded_info = FrameEncoderInfo.model_validate_json(info_path.read_text()) if info_path.exists() else None
    pending = [entry for entry in files if not entry.exists()]
    if not recorded_info:  # if vectors are cached without `info_path`, one batch is encoded again to time it
        pending += [entry for entry in files if entry.exists()][:batch_size]
    if not pending:
        return unreadable
    progress(done_count := len(files) - len(pending), len(files))
    encoder, start_time, encoded_count = VisionEncoder(name, device), time.perf_counter(), 0
    if recorded_info and recorded_info.fingerprint != encoder.fingerprint:
        raise InputError(
            f"the vision encoder {name} has changed since it made the vectors in {info_path.parent}; restore it, or "
            "delete that directory to encode all frames again"
        )
    with limit_spinning_under_load(), ThreadPoolExecutor(torch.get_num_threads()) as pool:  # decoding releases the GIL
        for batch in batched(pending, batch_size, strict=False):
            loaded = {entry: item for entry, item in zip(batch, pool.map(load_pixels, batch), strict=True) if item}
            vectors = encoder.encode([pixels for pixels, _ in loaded.values()]) if loaded else np.empty(0)
            for (entry, (_, file_checksum)), vector in zip(loaded.items(), vectors, strict=True):
                if not entry.exists():
                    with report_write_errors(entry), write_atomically(entry) as temp_path:
                        np.savez(temp_path, vector=vector, source=compute_digest(encoder.weights_digest, file_checksum))
            encoded_count += len(loaded)
            if loaded and not recorded_info:
                seconds = (time.perf_counter() - start_time) / encoded_count
                info = FrameEncoderInfo(
                    fingerprint=encoder.fingerprint, parameters=encoder.parameter_count, seconds_per_clip=seconds
                )
                with report_write_errors(info_path):
                    write_text(info_path, info.model_dump_json())
            progress(done_count := done_count + len(batch), len(files))
    return unreadable
