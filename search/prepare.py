"""Fetches encoders and encodes frames, after which a search needs no network."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from msa_search.data.dataset import Dataset
from msa_search.data.errors import format_list
from msa_search.models.dry_run import run_dry_run
from msa_search.models.encoders.convert import fetch_encoder
from msa_search.models.encoders.frame_encoder_info import FrameEncoderInfo
from msa_search.models.encoders.frame_features import FrameFeatures, check_frame_encoder, encode_frames
from msa_search.models.runtime.device import get_default_device
from msa_search.models.runtime.subprocess_call import call_on_device
from msa_search.models.settings import ENCODER_SETTINGS, FRAME_STREAM, Value
from msa_search.models.signature import compute_signature
from msa_search.models.training.data_module import CachePaths
from msa_search.search.config.search_config import SearchConfig
from msa_search.search.output.console import print_line, print_status_if_slow, show_progress_bar
from msa_search.search.resolver import ResolvedConfig


class PreparedInputs(NamedTuple):
    config: SearchConfig  # with `fingerprints` filled in
    cache_paths: CachePaths
    frame_encoders: dict[str, FrameEncoderInfo]  # by stream


def prepare_inputs(
    resolved: ResolvedConfig, use_gpu: bool = True, raise_if_stopped: Callable[[], None] = lambda: None
) -> PreparedInputs:
    """`raise_if_stopped` is called at each point where an interruption loses no work."""
    dataset, encoders = resolved.source.dataset, {}
    for name in resolved.config.depths:
        with print_status_if_slow(f"Fetching {name}"):
            encoders[name] = fetch_encoder(
                resolved.moved_encoders.get(name, name), resolved.cache_root, dataset.splits["train"].texts
            )
    frames = prepare_frames(
        dataset, resolved.config.streams, resolved.cache_root, resolved.moved_encoders, use_gpu, raise_if_stopped
    )
    fingerprints = {name: item.fingerprint for group in (encoders, frames) for name, item in group.items()}
    fingerprints |= resolved.model.fingerprints
    cache_paths = CachePaths(
        resolved.source.directory,
        {name: encoder.directory for name, encoder in encoders.items()},
        {stream: frame_features.directory for stream, frame_features in frames.items()},
    )
    config = resolved.config.model_copy(update={"fingerprints": fingerprints})
    return PreparedInputs(
        config, cache_paths, {stream: frame_features.encoder for stream, frame_features in frames.items()}
    )


def check_frame_encoders(resolved: ResolvedConfig) -> None:
    for name in (
        stream.removeprefix(FRAME_STREAM) for stream in resolved.config.streams if stream.startswith(FRAME_STREAM)
    ):
        with print_status_if_slow(f"Checking {name}"):
            check_frame_encoder(name, resolved.cache_root)


def compute_model_signature(resolved: ResolvedConfig, config: SearchConfig) -> list[float]:
    """Covers each code path that the run's settings can select. The recorded `config` keeps the probes constant."""
    choices: dict[str, Sequence[Value]] = dict.fromkeys(config.components, (False, True))
    for name, dimension in config.space.items():
        if isinstance(dimension, list) and isinstance(dimension[0], bool | str) and name not in ENCODER_SETTINGS:
            choices[name] = dimension
    return compute_signature(resolved.model.load(), config.baseline, choices, config.facts)


def check_custom_model(resolved: ResolvedConfig, cache_paths: CachePaths, use_gpu: bool) -> None:
    if resolved.model.source:
        with print_status_if_slow(f"Checking {resolved.model.name}"):
            config = resolved.config
            dry_run = partial(
                run_dry_run,
                resolved.model,
                config.baseline,
                {*config.space, *config.departures} - ({"train.encoder_lr"} if config.encoder_lrs else set()),
                cache_paths,
                config.facts,
            )
            call_on_device(get_default_device(use_gpu), dry_run)


def prepare_frames(
    dataset: Dataset,
    streams: list[str],
    cache_root: Path,
    moved_encoders: Mapping[str, str],
    use_gpu: bool = True,
    raise_if_stopped: Callable[[], None] = lambda: None,
) -> dict[str, FrameFeatures]:
    def report_progress(done_count: int, total_count: int) -> None:
        update_progress_bar(done_count, total_count)
        raise_if_stopped()

    frames, device = {}, get_default_device(use_gpu)
    for stream in (stream for stream in streams if stream.startswith(FRAME_STREAM)):
        name = stream.removeprefix(FRAME_STREAM)
        with show_progress_bar("Encoding middle frames") as update_progress_bar:
            frames[stream] = frame_features = encode_frames(
                dataset, moved_encoders.get(name, name), cache_root, device, report_progress
            )
        if frame_features.missing:
            print_line(
                f"Clips treated as missing vision ({len(frame_features.missing)}): "
                f"{format_list(frame_features.missing, 20)}"
            )
    return frames
