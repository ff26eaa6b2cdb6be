"""`Trainer` behaviour, including the contract that every registered model must satisfy."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from msa_search.models.registry import MODELS
from msa_search.models.settings import Train
from msa_search.models.training.optimizer import get_lr_factor
from msa_search.models.training.serialization import ModelBundle, load_bundle, save_bundle
from msa_search.models.training.trainer import DivergenceError, EpochResult, predict_split
from support import (
    ALL_LOSSES,
    DETERMINISTIC,
    accumulate_gradients,
    average_losses,
    get_curve,
    get_gradients,
    make_small_dataset,
    make_trainer,
    reload_state,
    train_to_completion,
    write_encoder,
)

parametrize_models = pytest.mark.parametrize("model", MODELS)


@parametrize_models
def test_prediction_is_batch_independent_and_evaluation_preserves_state(model):
    trainer = train_to_completion(make_trainer(model, ALL_LOSSES[model], make_small_dataset(missing=(2, 3))))
    state_before, loader = reload_state(trainer.model.state_dict()), trainer.loaders["valid"]
    batched_predictions, _ = predict_split(trainer.model, loader)
    with torch.no_grad():
        single_predictions = [
            trainer.model(loader.load_batch(np.array([row]), is_labelled=False)).prediction.item() for row in range(16)
        ]
    np.testing.assert_allclose(batched_predictions, single_predictions, atol=1e-5)
    assert_close(trainer.model.state_dict(), state_before, atol=0, rtol=0)


@parametrize_models
def test_resumed_training_matches_uninterrupted_training(model):
    overrides = ALL_LOSSES[model] | {"train.warmup": 0.3, "train.decay": "cosine"}
    interrupted, resumed = make_trainer(model, overrides), make_trainer(model, overrides)
    list(interrupted.run_epoch())
    resumed.load_state_dict(reload_state(interrupted.state_dict()))
    assert get_curve(train_to_completion(resumed)) == get_curve(train_to_completion(make_trainer(model, overrides)))


@parametrize_models
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_loaded_bundle_matches_predictions_with_unseen_tokens(tmp_path, model, precision):
    dataset = make_small_dataset(sizes=(6, 16, 16))
    write_encoder(tmp_path / "bert")
    trainer = train_to_completion(
        make_trainer(model, {"train.precision": precision, "train.lr": 1e-2}, dataset, str(tmp_path / "bert"))
    )
    assert set(trainer.loaders["valid"].tokens.host_values) - set(trainer.setup.vocabulary)
    save_bundle(tmp_path / "saved", model, ModelBundle(trainer.model, trainer.model.settings, trainer.setup))
    loaded = load_bundle(tmp_path / "saved", MODELS[model], torch.device("cpu"))
    assert (
        predict_split(loaded.model, trainer.loaders["valid"])[0].tolist()
        == predict_split(trainer.model, trainer.loaders["valid"])[0].tolist()
    )


@parametrize_models
def test_meta_device_step_keeps_all_tensors_on_device_without_host_reads(model):
    overrides = (
        ALL_LOSSES[model] | {"moco.mask_self": True} | ({} if model == "vg_tpt" else {"features.cut_to_text": True})
    )
    trainer = make_trainer(model, overrides, make_small_dataset(missing=(2,)), device="meta")
    trainer.model.start_epoch(2)
    assert accumulate_gradients(trainer, np.arange(8), np.arange(8, 13))[-1].values.is_meta
    assert {tensor.device.type for tensor in [*trainer.model.buffers(), *trainer.model.parameters()]} == {"meta"}


@parametrize_models
def test_joint_and_separate_accumulation_have_equal_gradients(model):
    overrides = ALL_LOSSES[model] | DETERMINISTIC[model]
    joint_trainer, separate_trainer = (
        make_trainer(model, overrides, make_small_dataset(missing=(2, 9))) for _ in range(2)
    )
    batches = [np.arange(8), np.arange(8, 13)]
    separate_records = [record for indices in batches for record in accumulate_gradients(separate_trainer, indices)]
    assert average_losses(accumulate_gradients(joint_trainer, *batches)) == pytest.approx(
        average_losses(separate_records)
    )
    assert_close(get_gradients(joint_trainer), get_gradients(separate_trainer))


ALTERNATIVE_VALUES = {
    "text.max_tokens": 4,
    "train.patience": 1,
    "train.warmup": 0.5,
    "train.weight_decay": 0.5,
    "train.clip": 1e-3,
    "gate.bias": 0.5,
    "text.frozen_layers": 1,
    "gmc.weight_min": 0.03,
    "moco.rise_until": 15,
    "gmc.rise_until": 10,
    "gmc.hold_until": 20,
    "moco.hold_until": 9,
    "prompt.layers": "upper_half",
    "balance.threshold": 100.0,
    "fusion.heads": 4,
}
# Covered by test_text_encoder.py, test_training_defaults.py and test_frame_features.py.
EXCLUDED_SETTINGS = {"text.encoder", "text.lowercase", "guidance.source", "guidance.encoder"}


@pytest.mark.parametrize("model", ["misa_gmc", "vg_tpt"])
def test_every_active_setting_changes_learning_curve(model):
    # train.lr=0.3 makes the validation loss increase in some epoch; otherwise train.patience would have no effect.
    base_overrides = ALL_LOSSES[model] | {
        "train.max_epochs": 4,
        "train.lr": 0.3,
        "train.batch_size": 4,
        "train.clip": 0.05,
    }

    def train_with_overrides(overrides):
        trainer = train_to_completion(
            make_trainer(model, base_overrides | overrides, make_small_dataset(sizes=(10, 6, 2)))
        )
        return trainer, get_curve(trainer)

    trainer, expected = train_with_overrides({})
    settings, ineffective_settings = trainer.model.settings, []
    for name, value in settings.flatten().items():
        if name in EXCLUDED_SETTINGS:
            continue
        if name in ALTERNATIVE_VALUES:
            alternative = ALTERNATIVE_VALUES[name]
        elif isinstance(value, str):
            alternative = next(
                choice for choice in reversed(settings.get_fields()[name].annotation.__args__) if choice != value
            )
        elif isinstance(value, bool):
            alternative = not value
        else:
            alternative = value + 2 if isinstance(value, int) else value * 0.6
        if train_with_overrides({name: alternative})[1] == expected:
            ineffective_settings.append(name)
    assert set(ineffective_settings) == set(settings.switched_off(trainer.setup.facts)) - EXCLUDED_SETTINGS


def test_final_partial_accumulation_window_is_applied():
    trainer = make_trainer(changes={"train.batch_size": 16, "train.accumulate": 2})  # three batches
    list(trainer.run_epoch())
    assert trainer.optimizer.adam.state[trainer.model.shared.weight]["step"] == 2


def test_each_parameter_group_uses_its_learning_rate():
    trainer = make_trainer(changes={"train.lr": 1e-2, "train.encoder_lr": 1e-4, "train.batch_size": 64})
    parameters = [trainer.model.shared.weight, trainer.model.encoder.layers[0].up.weight]
    initial_values = [parameter.detach().clone() for parameter in parameters]
    list(trainer.run_epoch())
    max_updates = [
        (parameter - initial).abs().max().item() for parameter, initial in zip(parameters, initial_values, strict=True)
    ]
    assert max_updates == pytest.approx([1e-2, 1e-4], rel=0.01)  # Adam's first update has magnitude lr


def test_learning_rate_schedules():
    def get_lr_factors(steps, **settings):
        return [get_lr_factor(Train(max_epochs=20, **settings), step, 10) for step in steps]

    assert get_lr_factors([0, 49, 50, 100, 150, 199], decay="halving") == [1, 1, 0.5, 0.25, 0.125, 0.125]
    assert get_lr_factors([0, 20, 110], decay="linear", warmup=0.1) == pytest.approx([1 / 21, 1, 0.5])
    assert get_lr_factors([0, 50, 100], decay="cosine") == pytest.approx([1, 0.5 + 0.5**1.5, 0.5])


def test_early_stopping_counts_epochs_since_best_validation_loss():
    trainer, finished_flags = make_trainer(changes={"train.patience": 2, "train.max_epochs": 9}), []
    for epoch, loss in enumerate([3, 2, 2.5, 1.9, 1.9, 2], 1):
        trainer.history.append(EpochResult(epoch, 0, {}, {"mse": loss}))
        finished_flags.append(trainer.is_finished)
    assert finished_flags == [False] * 5 + [True]


def test_divergence_raises_error_with_epoch():
    with pytest.raises(DivergenceError, match="in epoch 1"):
        train_to_completion(make_trainer(changes={"train.lr": 1e30, "train.accumulate": 1}))
