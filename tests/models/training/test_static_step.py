"""The static-shape training step that GPUs use, tested on a CPU."""

import json

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from msa_search.data.dataset import Sequences
from msa_search.models.misa import lstm_kernels
from msa_search.models.misa.lstm import BiLSTM
from msa_search.models.registry import MODELS
from msa_search.models.training import data_module
from support import (
    ALL_LOSSES,
    DETERMINISTIC,
    ROOT,
    accumulate_gradients,
    average_losses,
    get_curve,
    get_gradients,
    make_small_dataset,
    make_trainer,
    train_to_completion,
)

MISSING_VISION = {"complete": (), "partial": (1, 4, 5, 9), "empty_batch": range(8, 13)}
FIXTURE_SETTINGS = {
    "misa_gmc": {"gmc.weight_min": 0.02, "moco.mask_self": True},
    "misa": {},
    "vg_tpt": {"gmc.weight_min": 0.02},
}


def project_by_module(tensors):
    """Return each module's norm and its projection onto a fixed vector, the two values that the fixture stores."""
    modules = {}
    for name, tensor in tensors.items():
        modules.setdefault(".".join(name.split(".")[:2]), []).append(tensor.flatten().double())
    vectors = {name: torch.cat(parts) for name, parts in modules.items()}
    return {
        name: [vector.norm().item(), (vector @ torch.arange(len(vector)).double().cos()).item()]
        for name, vector in vectors.items()
    }


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("case", MISSING_VISION)
@pytest.mark.parametrize("model", MODELS)
def test_losses_gradients_and_queues_match_commit_11f0a5c(model, case, static):
    expected = json.loads((ROOT / "tests/fixtures/step-11f0a5c.json").read_text())[f"{model} {case}"]
    overrides = ALL_LOSSES[model] | DETERMINISTIC[model] | FIXTURE_SETTINGS[model]
    trainer = make_trainer(model, overrides, make_small_dataset(missing=MISSING_VISION[case]), static=static)
    trainer.model.start_epoch(2)
    losses = average_losses(accumulate_gradients(trainer, np.arange(8), np.arange(8, 13)))
    assert losses == pytest.approx(expected["losses"], rel=1e-5)
    queues = {name: value for name, value in trainer.model.state_dict().items() if name.endswith(("queue", "owners"))}
    actual = project_by_module(get_gradients(trainer) | queues)
    assert actual.keys() == expected["projections"].keys()
    for name, (norm, projection) in expected["projections"].items():
        assert actual[name] == pytest.approx([norm, projection], abs=1e-4 * norm + 1e-7), name


@pytest.mark.parametrize("model", MODELS)
def test_static_padding_matches_exact_padding(model):
    overrides = ALL_LOSSES[model] | DETERMINISTIC[model] | {"train.decay": "linear", "train.batch_size": 20}
    exact_trainer, static_trainer = (
        train_to_completion(make_trainer(model, overrides, make_small_dataset(missing=(2, 9)), static=is_static))
        for is_static in (False, True)
    )
    for (actual_losses, actual_mae), (losses, mae) in zip(
        get_curve(static_trainer), get_curve(exact_trainer), strict=True
    ):
        assert actual_losses | {"mae": actual_mae} == pytest.approx(losses | {"mae": mae}, rel=1e-3)


@pytest.mark.parametrize("static", [False, True])
def test_staged_features_match_resident_features(monkeypatch, static):
    dataset = make_small_dataset(sizes=(300, 16, 16), missing=(2, 9))
    expected = train_to_completion(make_trainer(changes={"train.max_epochs": 1}, dataset=dataset, static=static))
    monkeypatch.setattr(data_module, "fits_on_device", lambda byte_count, device: False)
    staged_trainer = train_to_completion(make_trainer(changes={"train.max_epochs": 1}, dataset=dataset, static=static))
    assert len(staged_trainer.loaders["train"].features["audio"].values) < len(
        dataset.splits["train"].features["audio"].frames
    )
    assert get_curve(staged_trainer) == get_curve(expected)


def test_modality_missing_from_all_clips_omits_its_losses():
    dataset = make_small_dataset(missing=range(41))
    for split in dataset.splits.values():
        split.features["audio"] = Sequences.join([np.empty((0, 5))] * len(split), 5)
    trainer = train_to_completion(make_trainer(dataset=dataset, static=True))
    assert set(trainer.history[0].losses) == {"task", "diff", "recon", "gate", "moco"}


@pytest.mark.parametrize(
    ("is_packed", "dtype", "tolerance"),
    [(True, torch.float32, 1e-5), (True, torch.bfloat16, 5e-2), (False, torch.float32, 1e-5)],
)
def test_wide_lstm_kernels_match_fused_outputs_and_gradients(monkeypatch, is_packed, dtype, tolerance):
    torch.manual_seed(0)
    lstm, values, lengths = BiLSTM(3, 5, dtype), torch.randn(4, 7, 3, requires_grad=True), torch.tensor([2, 6, 0, 6])

    def compute_outputs_and_gradients():
        outputs, final_states = lstm(values, lengths)
        result = torch.cat([outputs[torch.arange(7) < lengths[:, None]], final_states])
        loss = (result.flatten() * torch.arange(result.numel()).cos()).sum()
        return result, torch.autograd.grad(loss, [values, *lstm.parameters()])

    expected = compute_outputs_and_gradients()
    monkeypatch.setattr(lstm_kernels, "MIN_WIDE_HIDDEN_SIZE", 1)
    monkeypatch.setattr(lstm_kernels, "skips_padding", lambda lstm: is_packed)
    assert_close(compute_outputs_and_gradients(), expected, atol=tolerance, rtol=tolerance)
