"""Compares each equation of the MISA-GMC paper with a NumPy reference implementation."""

from itertools import combinations, permutations

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from msa_search.data.dataset import Sequences
from msa_search.models.contrastive import GmcSettings, MocoSettings, get_scheduled_weight
from msa_search.models.misa.lstm import BiLSTM
from support import accumulate_gradients, load_first_batch, make_small_dataset, make_trainer

MODALITIES = ("text", "audio", "vision")
NO_DROPOUT = {"text.dropout": 0.0, "fusion.dropout": 0.0, "head.dropout": 0.0}


def to_numpy(tensor):
    return tensor.detach().double().numpy().copy()


def apply_linear(layer, x):
    return x @ to_numpy(layer.weight).T + to_numpy(layer.bias)


def apply_mlp(hidden_layer, output_layer, x):
    return apply_linear(output_layer, np.maximum(apply_linear(hidden_layer, x), 0))


def apply_layer_norm(x):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)


def apply_sigmoid(x):
    return 1 / (1 + np.exp(-x))


def normalize_rows(x):
    return x / np.linalg.norm(x, axis=1, keepdims=True)


def compute_codes(model, batch):
    embeddings = {m: to_numpy(value) for m, value in model.embed(batch).items()}
    shared = {m: apply_sigmoid(apply_linear(model.shared, embeddings[m])) for m in embeddings}
    private = {m: apply_sigmoid(apply_linear(model.private[m], embeddings[m])) for m in embeddings}
    return embeddings, shared, private


def compute_info_nce(queries, keys, queue, temperature):
    positive = np.exp((queries * keys).sum(1) / temperature)
    return -np.log(positive / (positive + np.exp(queries @ queue.T / temperature).sum(1)))


@pytest.mark.parametrize("missing", [(), (1, 4, 5)])
def test_forward_matches_equations_2_to_22(missing):
    overrides = {"gate.bias": 0.2, "gate.temperature": 0.7, "moco.momentum": 0.9, "moco.temperature": 0.3}
    trainer = make_trainer(
        changes=NO_DROPOUT | overrides | {"train.max_epochs": 5}, dataset=make_small_dataset(missing=missing)
    )
    model, batch = trainer.model, load_first_batch(trainer)
    model.start_epoch(2)
    branches, strength = model.contrast.branches, 0.3 + (0.7 - 0.3) / 4
    present = {m: np.array([m != "vision" or row not in missing for row in range(8)]) for m in MODALITIES}
    with torch.no_grad():
        for branch in branches.values():
            branch.query[2].weight.add_(0.3)
    queues = {m: to_numpy(branches[m].queue) for m in MODALITIES}
    key_weights = {
        m: 0.9 * to_numpy(branch.key[2].weight) + 0.1 * to_numpy(branch.query[2].weight)
        for m, branch in branches.items()
    }
    embeddings, shared, private = compute_codes(model, batch)
    assert not embeddings["vision"][~present["vision"]].any()

    output = model(batch)

    alpha, gated, queries, keys = {}, {}, {}, {}
    for modality in MODALITIES:
        gate = model.gates[modality].mlp
        gate_input = apply_layer_norm(np.hstack([private[modality], shared[modality]]))
        alpha[modality] = apply_sigmoid((apply_mlp(gate[1], gate[3], gate_input) - 0.2) / 0.7)
        gated[modality] = apply_layer_norm(
            (1 - strength) * shared[modality]
            + strength * (alpha[modality] * shared[modality] + (1 - alpha[modality]) * private[modality])
        )
        queries[modality], keys[modality] = (
            normalize_rows(apply_mlp(head[0], head[2], gated[modality]))
            for head in (branches[modality].query, branches[modality].key)
        )
        np.testing.assert_allclose(to_numpy(branches[modality].key[2].weight), key_weights[modality], atol=1e-6)
        np.testing.assert_allclose(
            to_numpy(branches[modality].queue),
            np.vstack([keys[modality][present[modality]], queues[modality]])[:32],
            atol=1e-5,
        )
    expected = {
        "sim": np.mean(
            [((shared[m] - shared[n]) ** 2)[present[m] & present[n]].mean() for m, n in combinations(MODALITIES, 2)]
        ),
        "diff": np.mean([np.abs(shared[m] * private[m])[present[m]].mean() for m in MODALITIES]),
        "recon": np.mean(
            [
                ((apply_linear(model.reconstruct[m], shared[m] + private[m]) - embeddings[m]) ** 2)[present[m]].mean()
                for m in MODALITIES
            ]
        ),
        "gate": sum((alpha[m] * (1 - alpha[m]))[present[m]].mean() for m in MODALITIES),
        "moco": np.mean([compute_info_nce(queries[m], keys[m], queues[m], 0.3)[present[m]].mean() for m in MODALITIES]),
        "gmc": np.mean(
            [
                compute_info_nce(queries[m], keys[n], queues[n], 0.3)[present[m] & present[n]].mean()
                for m, n in permutations(MODALITIES, 2)
            ]
        ),
    }
    assert {name: loss.value.item() for name, loss in output.losses.items()} == pytest.approx(expected, rel=1e-4)

    tokens, fusion = np.stack([code[m] for m in MODALITIES for code in (gated, private)], axis=1), model.fusion
    projected = tokens @ to_numpy(fusion.self_attn.in_proj_weight).T + to_numpy(fusion.self_attn.in_proj_bias)
    query, key, value = projected.reshape(8, 6, 3, 2, 4).transpose(2, 0, 3, 1, 4)
    weights = np.exp(query @ key.swapaxes(2, 3) / 2)
    attended = (weights / weights.sum(-1, keepdims=True) @ value).swapaxes(1, 2).reshape(8, 6, 8)
    tokens = apply_layer_norm(tokens + apply_linear(fusion.self_attn.out_proj, attended))
    fused = apply_layer_norm(tokens + apply_mlp(fusion.linear1, fusion.linear2, tokens)).reshape(8, 48)
    np.testing.assert_allclose(
        to_numpy(output.prediction), apply_mlp(model.head[1], model.head[4], apply_layer_norm(fused))[:, 0], atol=1e-5
    )


def test_total_loss_matches_equation_23():
    trainers = [make_trainer(changes=NO_DROPOUT | {"gmc.weight_min": 0.02}) for _ in range(2)]
    batch = load_first_batch(trainers[0])
    accumulate_gradients(trainers[0], np.arange(8))
    output = trainers[1].model(batch)
    weights = {"diff": 0.1, "sim": 0.3, "recon": 1.0, "moco": 0.05, "gmc": 0.02, "gate": 0.4}
    total_loss = ((output.prediction - batch.labels) ** 2).mean() + sum(
        weight * output.losses[name].value for name, weight in weights.items()
    )
    total_loss.backward()
    assert_close(trainers[0].model.shared.weight.grad, trainers[1].model.shared.weight.grad)


def test_misa_losses_match_numpy_reference():
    trainer = make_trainer("misa", NO_DROPOUT)
    batch = load_first_batch(trainer)
    _, shared, private = compute_codes(trainer.model, batch)

    def compute_cmd(x, y):
        """Central moment discrepancy up to order 5."""
        moments = [(((x - x.mean(0)) ** n).mean(0), ((y - y.mean(0)) ** n).mean(0)) for n in (2, 3, 4, 5)]
        return sum(np.linalg.norm(x_moment - y_moment) for x_moment, y_moment in [(x.mean(0), y.mean(0)), *moments])

    def compute_difference_loss(x, y):
        return ((normalize_rows(x - x.mean(0)).T @ normalize_rows(y - y.mean(0))) ** 2).mean()

    losses, pairs = trainer.model(batch).losses, list(combinations(MODALITIES, 2))
    assert set(losses) == {"sim", "diff", "recon"}
    assert losses["sim"].value.item() == pytest.approx(
        np.mean([compute_cmd(shared[m], shared[n]) for m, n in pairs]), rel=1e-4
    )
    expected = sum(compute_difference_loss(private[m], shared[m]) for m in MODALITIES) + sum(
        compute_difference_loss(private[m], private[n]) for m, n in pairs
    )
    assert losses["diff"].value.item() == pytest.approx(expected, rel=1e-3)


def test_misa_parameter_count_matches_paper():
    dataset = make_small_dataset()
    for split in dataset.splits.values():
        split.features["vision"] = Sequences.join([np.ones((2, 20))] * len(split), 20)
    model = make_trainer("misa", {"codes.width": 128, "fusion.feedforward": 2048}, dataset).model
    non_encoder_count = sum(
        parameter.numel() for name, parameter in model.named_parameters() if not name.startswith("encoder.")
    )
    assert non_encoder_count + (768 - model.encoder.width) * 128 == 1_134_445


def test_loss_weight_schedules():
    moco_weights = [get_scheduled_weight(MocoSettings(), epoch, 24) for epoch in (1, 4, 8, 16, 18, 20, 24)]
    assert moco_weights == pytest.approx([0.05, 0.08, 0.12, 0.12, 0.05 + 0.035 * (1 + 0.5**0.5), 0.085, 0.05])
    gmc_weights = [get_scheduled_weight(GmcSettings(), epoch, 24) for epoch in (1, 3, 6, 10, 17, 24)]
    assert gmc_weights == pytest.approx([0, 0.02, 0.05, 0.05, 0.025, 0])
    rescaled_weights = [get_scheduled_weight(MocoSettings(), epoch, 47) for epoch in (1, 7, 15, 31, 35, 39, 47)]
    assert rescaled_weights == pytest.approx(moco_weights)


def test_padded_lstm_matches_packed_lstm():
    padded_lstm, packed_lstm = BiLSTM(3, 4), nn.LSTM(3, 4, bidirectional=True, batch_first=True)
    reverse_state = {f"{name}_reverse": tensor for name, tensor in padded_lstm.reverse.state_dict().items()}
    packed_lstm.load_state_dict(padded_lstm.onward.state_dict() | reverse_state)
    values, lengths = torch.randn(3, 6, 3), torch.tensor([2, 6, 1])
    outputs, final_states = padded_lstm(values, lengths)
    expected, (states, _) = packed_lstm(nn.utils.rnn.pack_padded_sequence(values, lengths, True, enforce_sorted=False))
    valid_mask = torch.arange(6) < lengths[:, None]
    assert_close(outputs[valid_mask], nn.utils.rnn.pad_packed_sequence(expected, True)[0][valid_mask])
    assert_close(final_states, torch.cat(list(states), dim=1))


def test_text_only_model_has_no_cross_modal_losses():
    trainer = make_trainer(changes={"features.audio": False, "features.vision": False})
    assert set(trainer.model(load_first_batch(trainer)).losses) == {"diff", "recon", "gate", "moco"}


@pytest.mark.parametrize(
    ("model", "overrides"), [("misa", {}), ("misa_gmc", {"moco.queue_size": 1, "moco.mask_self": True})]
)
@pytest.mark.parametrize("batch_size", [1, 5])
def test_gradients_are_finite_for_small_batch_and_queue_sizes(model, overrides, batch_size):
    trainer = make_trainer(model, overrides)
    for _ in range(2):
        accumulate_gradients(trainer, np.arange(batch_size))
    assert all(
        parameter.grad.isfinite().all() for parameter in trainer.model.parameters() if parameter.grad is not None
    )
