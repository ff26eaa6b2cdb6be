"""Scores new clips with a run's winner."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from safetensors import SafetensorError

from msa_search.data.batching.loader import Loader
from msa_search.data.cache import get_cache_root
from msa_search.data.errors import ErrorList, InputError
from msa_search.data.filesystem import write_atomically
from msa_search.data.formatting import format_count
from msa_search.data.read_options import parse_read_options
from msa_search.data.source import DataSource, open_source
from msa_search.models.base import Model
from msa_search.models.encoders.frame_features import FrameFeatures
from msa_search.models.registry import find_model
from msa_search.models.runtime.device import get_default_device
from msa_search.models.runtime.openmp import limit_spinning_under_load
from msa_search.models.settings import FRAME_STREAM, MEAN_STREAM
from msa_search.models.training.data_module import CachePaths, DataModule
from msa_search.models.training.serialization import ModelBundle, load_bundle
from msa_search.models.training.trainer import predict_split
from msa_search.reports.renderers import format_csv
from msa_search.search.config.options import get_confirm_command, get_resume_command, to_relative_path
from msa_search.search.output.console import print_line
from msa_search.search.prepare import prepare_frames
from msa_search.search.storage.ledger import read_run
from msa_search.search.storage.run_state import Job, RunState


def open_clips(run: RunState, data_path: Path, cache_dir: Path | None, column_map: object) -> DataSource:
    """If `column_map` is None, the run's read options apply where they match the data."""
    options = run.session.read_options if column_map is None else parse_read_options(column_map=column_map)
    return open_source(
        data_path, get_cache_root(cache_dir or run.cache_dir), False, options, is_inherited=column_map is None
    )


def predict_clips(run: RunState, source: DataSource, cache_dir: Path | None, ensemble: bool) -> pd.DataFrame:
    """One row per clip: in input order for a table, otherwise grouped by split."""
    jobs, model_class, device = _select_jobs(run, ensemble), _load_model_class(run), get_default_device()
    bundles = (_load_weights(run, job, model_class, device) for job in jobs)  # lazily, to bound the memory
    bundle = next(bundles)
    # The seeds of one trial share their tokenizer and preprocessing, and therefore their loaders.
    loaders = _create_loaders(run, source, bundle, get_cache_root(cache_dir or run.cache_dir), device)
    with limit_spinning_under_load():
        predictions = np.array(
            [
                np.concatenate([predict_split(member.model, loader)[0] for loader in loaders])
                for member in chain([bundle], bundles)
            ]
        )
    missing_modalities = [
        ",".join(name for name, features in loader.features.items() if not features.host_lengths[index])
        for loader in loaders
        for index in range(len(loader.split))
    ]
    if missing_count := sum(map(bool, missing_modalities)):
        print_line(
            f"{format_count(missing_count, 'clip')} scored without a modality; see the column missing_modalities."
        )
    data_note = ", trained on generated data" if run.config.data.generated else ""
    seeds = f"{'the mean of seeds' if len(jobs) > 1 else 'seed'} {', '.join(str(job.seed) for job in jobs)}"
    print_line(f"Scored with trial {jobs[0].trial}, {seeds}{data_note}.")
    splits = source.dataset.splits.values()
    table = pd.DataFrame(
        {
            "id": [clip_id for split in splits for clip_id in split.ids],
            "text": [text for split in splits for text in split.texts],
            "prediction": predictions.mean(0),
            "missing_modalities": missing_modalities,
        }
    )
    return table.assign(prediction_std=predictions.std(0, ddof=1) if len(jobs) > 1 else np.nan) if ensemble else table


def _get_retrain_command(run: RunState) -> str:
    return get_confirm_command(run.directory, run.session.goal.finalists)


def _select_jobs(run: RunState, ensemble: bool) -> list[Job]:
    best_job, directory = run.best_winner_job, to_relative_path(run.directory)
    if best_job is None or not run.get_weights_directory(best_job).exists():
        raise InputError(
            f"{directory}: has no weights of a confirmed winner; train them with {_get_retrain_command(run)}"
        )
    jobs = run.ensemble_jobs if ensemble else [best_job]
    if missing_seeds := [str(job.seed) for job in jobs if not run.get_weights_directory(job).exists()]:
        raise InputError(
            f"{directory}: the ensemble has no weights for seed {', '.join(missing_seeds)}; train them with "
            f"{_get_retrain_command(run)}, or pass --no-ensemble"
        )
    return jobs


def _load_model_class(run: RunState) -> type[Model]:
    model_ref = find_model(run.config.model)
    if changed_paths := [
        path for path, fingerprint in model_ref.fingerprints.items() if run.config.fingerprints.get(path) != fingerprint
    ]:
        raise InputError(
            f"{changed_paths[0]} has changed since {run.directory} was trained; predict from a directory that contains "
            f"the original files, which are saved in {run.directory / 'source'}"
        )
    return model_ref.load()


def _load_weights(run: RunState, job: Job, model_class: type[Model], device: torch.device) -> ModelBundle:
    try:
        return load_bundle(run.get_weights_directory(job), model_class, device)
    except (OSError, ValueError, SafetensorError) as error:
        raise InputError(
            f"{run.get_weights_directory(job)}: these weights are corrupt ({error}); delete that directory, and "
            f"retrain them with {_get_retrain_command(run)}"
        ) from None


def _create_loaders(
    run: RunState, source: DataSource, bundle: ModelBundle, cache_root: Path, device: torch.device
) -> list[Loader]:
    _check_features(source, bundle)
    for note in source.dataset.notes:
        print_line(note)
    if bundle.setup.preprocessing.lowercase:
        print_line("The text is lower-cased, as in training.")
    streams = bundle.settings.inputs(bundle.setup.facts)
    frames = prepare_frames(source.dataset, list(streams.values()), cache_root, run.session.moved)
    _check_frame_encoders(run, frames)
    cache_paths = CachePaths(
        source.directory,
        {bundle.settings.text.encoder: bundle.setup.encoder.directory},
        {stream: frame_features.directory for stream, frame_features in frames.items()},
    )
    data_module = DataModule(cache_paths, bundle.setup.facts, bundle.setup.preprocessing)
    return [data_module.create_loader(bundle.settings, name, device) for name in source.dataset.splits]


def predict_to_file(
    directory: Path, data_path: Path, output_path: Path, ensemble: bool, cache_dir: Path | None, column_map: str | None
) -> None:
    if output_path.suffix.lower() not in (".parquet", ".csv"):
        raise InputError(f"--out is {output_path}; give it a name that ends in .parquet or .csv")
    run = read_run(directory)
    source = open_clips(run, data_path, cache_dir, column_map)
    _check_output_is_not_input(
        output_path, [data_path, *source.files, *([Path(run.session.data)] if run.session.data else [])]
    )
    predictions_table = predict_clips(run, source, cache_dir, ensemble)
    try:
        with write_atomically(output_path) as temp_path:
            if output_path.suffix.lower() == ".csv":
                temp_path.write_text(
                    format_csv(list(predictions_table), predictions_table.itertuples(index=False), id_column=0),
                    encoding="utf-8",
                )
            else:
                predictions_table.to_parquet(temp_path, index=False)
    except OSError as error:
        raise InputError(
            f"--out {output_path}: cannot write it ({error.strerror or error}); name another file"
        ) from None
    print_line(f"Wrote {format_count(len(predictions_table), 'prediction')} to {output_path}.")


def _check_output_is_not_input(output_path: Path, input_paths: Sequence[Path]) -> None:
    """Also protects unread files in a data directory, such as label.csv next to a pickle."""
    if not output_path.is_file():
        return
    for path in (path.expanduser() for path in input_paths):
        is_input = path.exists() and output_path.samefile(path)
        if is_input or (output_path.resolve().is_relative_to(path.resolve()) and not _is_predictions_file(output_path)):
            raise InputError(f"--out {output_path} is part of the data, which would be overwritten; name another file")


def _is_predictions_file(path: Path) -> bool:
    with suppress(OSError, ValueError):
        table = pd.read_csv(path, nrows=0) if path.suffix.lower() == ".csv" else pd.read_parquet(path)
        return list(table)[:3] == ["id", "text", "prediction"]
    return False


def _check_frame_encoders(run: RunState, frames: Mapping[str, FrameFeatures]) -> None:
    for stream, frame_features in frames.items():
        name, recorded_encoder = stream.removeprefix(FRAME_STREAM), run.session.frame_encoders.get(stream)
        if recorded_encoder is None:
            print_line(
                f"This run has no record of {name}'s weights to check against; "
                f"{get_resume_command(run.directory)} adds one."
            )
        elif recorded_encoder.fingerprint != frame_features.encoder.fingerprint:
            raise InputError(
                f"the vision encoder {run.session.moved.get(name, name)} has other weights or preprocessing than the "
                f"one that {to_relative_path(run.directory)} was trained with; restore that one"
            )


def _check_features(source: DataSource, bundle: ModelBundle) -> None:
    errors = ErrorList()
    for name, stream in bundle.settings.inputs(bundle.setup.facts).items():
        modality, expected_width = stream.removesuffix(MEAN_STREAM), bundle.setup.features[name].width
        if stream.startswith(FRAME_STREAM):
            if not source.dataset.media:
                errors.append(f"{source.path}: the winner reads frames; add a video or image column")
        elif (actual_width := source.dataset.widths.get(modality)) != expected_width:
            errors.append(
                f"{source.path}: the winner reads {modality} features of width {expected_width}, and these clips have "
                f"{f'{actual_width}' if actual_width else 'none'}; extract them as for the training data"
            )
    errors.raise_if_any()
