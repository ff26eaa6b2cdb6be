"""Verification and eager fallback of CUDA graph replay, tested on a CPU."""

from contextlib import nullcontext

import pytest
import torch

from msa_search.models.custom.tracing import NotReplayableError, check_replayable
from msa_search.models.misa import lstm_kernels
from msa_search.models.misa.misa_gmc import MisaGmc
from msa_search.models.registry import MODELS
from msa_search.models.training.executors import GraphExecutor
from support import ALL_LOSSES, get_curve, make_small_dataset, make_trainer, reload_state, train_to_completion

SCHEDULE_SETTINGS = {"train.warmup": 0.3, "train.decay": "cosine", "train.clip": 0.5}


class FakeGraphCache(dict):
    """Calls the captured function again, with the host-side arguments that it had at capture."""

    use_capture_streams = nullcontext

    def capture(self, key, function, indices):
        self[key] = function, indices.clone()

    def replay(self, key, indices):
        function, static_indices = self[key]
        return function(static_indices.copy_(indices))

    def release_eager_memory(self):
        pass


class StaleIndicesCache(FakeGraphCache):
    def replay(self, key, indices):
        return super().replay(key, self[key][1])


class OutOfMemoryCache(FakeGraphCache):
    def capture(self, key, function, indices):
        raise torch.OutOfMemoryError("CUDA out of memory")


def attach_graph_executor(trainer, graph_cache):
    trainer.executor = GraphExecutor(trainer.executor.step, trainer.loaders["valid"], graph_cache)
    return trainer


@pytest.mark.parametrize("model", MODELS)
def test_verification_and_replay_preserve_learning_curve(model):
    def make_static_trainer():
        return make_trainer(
            model, ALL_LOSSES[model] | SCHEDULE_SETTINGS, make_small_dataset(missing=(2, 9)), static=True
        )

    uninterrupted, resumed = attach_graph_executor(make_static_trainer(), FakeGraphCache()), make_static_trainer()
    list(uninterrupted.run_epoch())
    resumed.load_state_dict(reload_state(uninterrupted.state_dict()))
    train_to_completion(attach_graph_executor(resumed, FakeGraphCache()))
    train_to_completion(uninterrupted)
    assert get_curve(uninterrupted) == get_curve(resumed) == get_curve(train_to_completion(make_static_trainer()))
    assert uninterrupted.fallback_reason == resumed.fallback_reason == "" and len(uninterrupted.executor.graphs) >= 3


@pytest.mark.parametrize(
    ("cache_class", "reason"),
    [(StaleIndicesCache, "replayed and eager steps gave different"), (OutOfMemoryCache, "CUDA out of memory")],
)
def test_failed_replay_falls_back_to_eager_with_same_curve(cache_class, reason):
    trainer = train_to_completion(
        attach_graph_executor(make_trainer(changes={"train.batch_size": 2}, static=True), cache_class())
    )
    assert reason in trainer.fallback_reason
    assert get_curve(trainer) == get_curve(train_to_completion(make_trainer(changes={"train.batch_size": 2})))


@pytest.mark.parametrize(
    ("model", "overrides"),
    [
        ("misa_gmc", {"moco.mask_self": True, "features.cut_to_text": True, "features.standardize": True}),
        ("misa", {"train.clip_by": "norm", "train.precision": "bf16"}),
        ("vg_tpt", {}),
    ],
)
def test_equal_shape_steps_have_equal_operators_constants_and_addresses(monkeypatch, model, overrides):
    monkeypatch.setattr(lstm_kernels, "MIN_WIDE_HIDDEN_SIZE", 6)  # one modality on each kernel
    trainer = make_trainer(
        model,
        ALL_LOSSES[model] | SCHEDULE_SETTINGS | overrides,
        make_small_dataset(missing=range(0, 41, 2)),
        static=True,
    )
    check_replayable(trainer)
    step_counts = {int(state["step"]) for state in trainer.optimizer.adam.state.values()}
    assert step_counts == {5}  # 2 initial steps, then 1 step in each of the 3 epochs


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda model, batch, embedding: embedding * embedding.mean().item(), "synchronizes with the host"),
        (lambda model, batch, embedding: embedding * max(batch.clips.tolist()), r"tolist\(\) reads a tensor back"),
        (lambda model, batch, embedding: embedding + embedding[batch.clips > 3].sum(), "synchronizes with the host"),
        (lambda model, batch, embedding: embedding * torch.tensor([2.0]), "created from host data"),
        (
            lambda model, batch, embedding: embedding * model.epoch,
            "in epoch 2, calls aten.mul.Tensor with 2 instead of 1",
        ),
        (
            lambda model, batch, embedding: embedding.relu() if model.epoch == 2 else embedding,
            "in epoch 2, runs aten.relu",
        ),
        (lambda model, batch, embedding: embedding * model.scale, "calls aten.mul.Tensor with a different tensor"),
    ],
)
def test_trace_detects_unreplayable_operations(transform, message):
    class TransformedModel(MisaGmc):
        def start_epoch(self, epoch):
            self.epoch, self.scale = epoch, torch.full((), 1.0)

        def _embed_text(self, batch):
            return transform(self, batch, super()._embed_text(batch))

    with pytest.raises(NotReplayableError, match=rf"{message}.*test_replay.py:\d+"):
        check_replayable(make_trainer(model_class=TransformedModel, static=True))


def test_subclass_does_not_inherit_cuda_graph_support():
    assert all(model.supports_cuda_graphs for model in MODELS.values())
    assert not type("Derived", (MisaGmc,), {}).supports_cuda_graphs
