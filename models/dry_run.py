"""Runs each operation of a search once on a custom model, to find its errors before a run records its source."""

import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch

from msa_search.data.errors import ErrorList, InputError
from msa_search.models.custom.tracing import NotReplayableError, check_replayable
from msa_search.models.custom.validation import find_output_errors
from msa_search.models.encoders.text_encoder import TextEncoder
from msa_search.models.registry import ModelRef
from msa_search.models.settings import Facts, Values
from msa_search.models.training.data_module import CachePaths, DataModule
from msa_search.models.training.serialization import ModelBundle, load_bundle, save_bundle
from msa_search.models.training.trainer import Trainer


def run_dry_run(
    model_ref: ModelRef,
    values: Values,
    user_setting_names: Collection[str],
    cache_paths: CachePaths,
    facts: Facts,
    device: torch.device,
) -> None:
    """`user_setting_names` are the settings that the user searches or overrides."""

    @contextmanager
    def report_errors(stage: str) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"{model_ref.name} failed {stage}: {model_ref.format_user_error(error)}") from error

    def predict_batch(model: torch.nn.Module, is_training: bool) -> torch.Tensor:
        output = model.train(is_training)(loader.load_batch(indices, is_labelled=is_training))
        ErrorList(f"{model_ref.name}: {message}" for message in find_output_errors(output, len(indices))).raise_if_any()
        return torch.as_tensor(output.prediction)

    model, data_module = model_ref.load(), DataModule(cache_paths, facts)
    settings = model.Settings.from_values(values)
    with report_errors("when built from (settings, setup)"):
        trainer = Trainer(model, settings, data_module, device, static=False)
    has_encoder = any(isinstance(module, TextEncoder) for module in trainer.model.modules())
    if (
        "train.encoder_lr" in user_setting_names
        and not has_encoder
        and not trainer.model.parameter_groups(settings.train)
    ):
        raise InputError(
            f"{model_ref.name} has no TextEncoder, so train.encoder_lr would do nothing; assign that rate to your "
            "encoder in parameter_groups, or remove the setting"
        )
    loader = trainer.loaders["train"]
    indices = np.arange(min(3, len(loader.split)))
    with report_errors("in a training step"):
        trainer.model.start_epoch(1)
        predict_batch(trainer.model, is_training=True)
        list(trainer.executor.train([[indices, indices]], [1.0]))
        trainer.model.start_epoch(settings.train.max_epochs)  # the state that this changes must be saved too
    with report_errors("on clips without labels"), torch.no_grad():
        expected = predict_batch(trainer.model, is_training=False)
    with report_errors("when saved and loaded"), torch.no_grad(), tempfile.TemporaryDirectory() as temp_path:
        save_bundle(Path(temp_path, "model"), model_ref.name, ModelBundle(trainer.model, settings, trainer.setup))
        actual = predict_batch(load_bundle(Path(temp_path, "model"), model, device).model, is_training=False)
    if not torch.allclose(expected, actual, atol=1e-3, rtol=1e-2, equal_nan=True):
        raise InputError(
            f"{model_ref.name} predicts differently once saved and loaded; keep all its state in parameters and "
            "buffers, and draw no random numbers outside training"
        )
    with report_errors("in fp32 on a CPU"):
        fp32_settings = model.Settings.from_values({**values, "train.precision": "fp32"})
        fp32_trainer = Trainer(model, fp32_settings, data_module, torch.device("cpu"))
        fp32_trainer.model.load_state_dict(trainer.model.state_dict())
        _check_batch_independence(model_ref, fp32_trainer)
    if model.supports_cuda_graphs and trainer.setup.encoder.architecture.is_padding_free:
        with report_errors("on a static batch, which supports_cuda_graphs requires"):
            try:
                check_replayable(Trainer(model, settings, data_module, device, static=True))
            except NotReplayableError as error:
                raise InputError(
                    f"{model_ref.name} declares supports_cuda_graphs, but {error}; keep every value that varies in a "
                    "buffer that is updated in place, use masks instead of branches, or remove the declaration"
                ) from None


@torch.no_grad()
def _check_batch_independence(model_ref: ModelRef, trainer: Trainer) -> None:
    """The shortest and longest clips of each modality are included, to detect a dependence on padding too."""
    model, loader = trainer.model.eval(), trainer.loaders["train"]
    lengths = [sequences.host_lengths for sequences in (loader.tokens, *loader.features.values())]
    extreme_indices = [index for counts in lengths for index in (counts.argmin(), counts.argmax())]
    indices = np.unique([*extreme_indices, *range(min(4, len(loader.split)))])
    batched_predictions = model(loader.load_batch(indices, is_labelled=False)).prediction.float()
    for position, index in enumerate(indices):
        single_prediction = model(loader.load_batch(np.array([index]), is_labelled=False)).prediction.float()
        if not torch.allclose(single_prediction, batched_predictions[position], atol=1e-5, rtol=1e-3, equal_nan=True):
            raise InputError(
                f"{model_ref.name} predicts {single_prediction.item():.5g} for the clip {loader.split.ids[index]} "
                f"alone, and {batched_predictions[position]:.5g} in a batch; outside training, use no statistic over "
                "the batch, and mask the padding with `lengths` and `text.mask`"
            )
