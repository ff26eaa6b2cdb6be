import numpy as np
import pytest
import torch
from torch.testing import assert_close

from msa_search.data.dataset import Sequences
from msa_search.data.readers.synthetic import generate_demo_dataset
from msa_search.models.misa.misa_gmc import MisaGmc
from msa_search.models.registry import MODELS
from msa_search.models.training import data_module
from msa_search.models.training.executors import EagerExecutor, GraphExecutor
from msa_search.models.training.trainer import DivergenceError, predict_split
from support import (
    ALL_LOSSES,
    DETERMINISTIC,
    accumulate_gradients,
    get_curve,
    get_gradients,
    make_small_dataset,
    make_trainer,
    reload_state,
    train_to_completion,
)

pytestmark = pytest.mark.gpu
parametrize_models = pytest.mark.parametrize("model", MODELS)
SCHEDULE_SETTINGS = {"train.lr": 3e-3, "train.warmup": 0.3, "train.decay": "cosine", "train.max_epochs": 4}


def assert_replayed(trainer):
    assert not trainer.fallback_reason and isinstance(trainer.executor, GraphExecutor) and len(trainer.executor.graphs)


def assert_same_curve(actual, expected, tolerance=1e-3):
    for (actual_losses, actual_mae), (losses, mae) in zip(get_curve(actual), get_curve(expected), strict=True):
        assert actual_losses | {"mae": actual_mae} == pytest.approx(losses | {"mae": mae}, rel=tolerance, abs=1e-5)


@parametrize_models
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-2), ("bf16", 0.1)])
def test_gpu_training_converges_and_predictions_match_cpu(model, precision, tolerance):
    """The vision features equal the label, so every model must reach a lower MAE than the mean predictor."""
    dataset = generate_demo_dataset()
    for split in dataset.splits.values():
        split.features["vision"] = Sequences.join((np.full((2, 4), label) for label in split.labels), 4)
    overrides = ALL_LOSSES[model] | {"train.lr": 5e-3, "train.max_epochs": 8, "train.batch_size": 16}
    gpu_trainer = train_to_completion(
        make_trainer(model, overrides | {"train.precision": precision}, dataset, device="cuda")
    )
    assert_replayed(gpu_trainer)
    mean_predictor_mae = np.abs(dataset.splits["valid"].labels - dataset.splits["train"].labels.mean()).mean()
    assert min(epoch.valid["mae"] for epoch in gpu_trainer.history) < 0.6 * mean_predictor_mae
    cpu_trainer = make_trainer(model, overrides, dataset)
    cpu_trainer.model.load_state_dict(reload_state(gpu_trainer.model.state_dict()))
    np.testing.assert_allclose(
        *(predict_split(trainer.model, trainer.loaders["valid"])[0] for trainer in (gpu_trainer, cpu_trainer)),
        atol=tolerance,
    )


@parametrize_models
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_graph_replay_matches_eager_static_step(model, precision):
    overrides = ALL_LOSSES[model] | SCHEDULE_SETTINGS | {"train.precision": precision}
    graph_trainer, eager_trainer = (
        make_trainer(model, overrides, make_small_dataset(missing=range(0, 41, 3)), device="cuda") for _ in range(2)
    )
    eager_trainer.executor = EagerExecutor(eager_trainer.executor.step, eager_trainer.loaders["valid"])
    assert_same_curve(
        train_to_completion(graph_trainer), train_to_completion(eager_trainer), 1e-3 if precision == "fp32" else 2e-2
    )
    assert_replayed(graph_trainer)


def test_wide_lstm_gradients_match_cpu():
    dataset, rng = make_small_dataset(), np.random.default_rng(0)
    for split in dataset.splits.values():
        clips = (rng.standard_normal((length, 261)) for length in split.features["vision"].lengths)
        split.features["vision"] = Sequences.join(clips, 261)
    trainers = [make_trainer("misa", DETERMINISTIC["misa"], dataset, device=device) for device in ("cuda", "cpu")]
    for trainer in trainers:
        accumulate_gradients(trainer, np.arange(8))
    assert_close(*map(get_gradients, trainers), atol=2e-3, rtol=2e-2, check_device=False)
    assert_replayed(train_to_completion(trainers[0]))


def test_staged_features_match_resident_features(monkeypatch):
    dataset = make_small_dataset(sizes=(300, 16, 16), missing=(2, 9))
    expected = train_to_completion(make_trainer(dataset=dataset, device="cuda"))
    monkeypatch.setattr(data_module, "fits_on_device", lambda byte_count, device: False)
    staged_trainer = train_to_completion(make_trainer(dataset=dataset, device="cuda"))
    assert_replayed(staged_trainer)
    assert_same_curve(staged_trainer, expected)


@parametrize_models
@pytest.mark.parametrize("devices", [("cuda", "cpu"), ("cpu", "cuda"), ("cuda", "cuda")])
def test_checkpoint_loads_across_devices(model, devices):
    source_trainer, target_trainer = (
        make_trainer(model, ALL_LOSSES[model] | SCHEDULE_SETTINGS, device=device) for device in devices
    )
    list(source_trainer.run_epoch())
    target_trainer.load_state_dict(reload_state(source_trainer.state_dict()))
    expected = predict_split(source_trainer.model, source_trainer.loaders["valid"])[0]
    assert predict_split(target_trainer.model, target_trainer.loaders["valid"])[0] == pytest.approx(expected, abs=1e-2)
    assert [epoch.epoch for epoch in train_to_completion(target_trainer).history] == [1, 2, 3, 4]
    assert not target_trainer.fallback_reason
    if devices[0] == devices[1]:
        assert_same_curve(target_trainer, train_to_completion(source_trainer))


def test_divergence_raises_under_graph_replay():
    trainer = make_trainer(changes={"train.lr": 1e30, "train.accumulate": 1}, device="cuda")
    with pytest.raises(DivergenceError, match="in epoch 1"):
        train_to_completion(trainer)


@pytest.mark.parametrize(
    ("failure", "reason"),
    [
        ("read_back", "synchronizing"),
        ("device_synchronize", "captur"),
        ("out_of_memory", "OutOfMemoryError"),
        ("host_counter", "ReplayMismatchError"),
    ],
)
def test_unreplayable_model_falls_back_to_eager_training(failure, reason):
    class UnreplayableModel(MisaGmc):
        supports_cuda_graphs = True
        call_count = 0

        def _embed_text(self, batch):
            embedding = super()._embed_text(batch)
            self.call_count += 1
            if failure == "read_back":
                embedding.sum().item()
            if failure == "device_synchronize":
                torch.cuda.synchronize()
            if failure == "out_of_memory" and torch.cuda.is_current_stream_capturing():
                torch.empty(2**40, device="cuda")
            return embedding * (self.call_count if failure == "host_counter" else 1)

    trainer = train_to_completion(make_trainer(device="cuda", model_class=UnreplayableModel))
    assert reason in trainer.fallback_reason and len(trainer.history) == 3
    if failure != "host_counter":
        assert_same_curve(trainer, train_to_completion(make_trainer(device="cuda", static=False)))
    assert_replayed(train_to_completion(make_trainer(device="cuda")))


@parametrize_models
def test_replayed_validation_reads_the_averaged_weights(model):
    overrides = DETERMINISTIC[model] | SCHEDULE_SETTINGS | {"train.ema": True}
    replayed, eager = (
        train_to_completion(make_trainer(model, overrides, device="cuda", static=static)) for static in (True, False)
    )
    assert_replayed(replayed)
    assert_same_curve(replayed, eager, tolerance=1e-2)
    assert replayed.compute_validation_scores(4)["mae"] != replayed.history[-1].valid["mae"]
