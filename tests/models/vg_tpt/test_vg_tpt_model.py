import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from msa_search.data.dataset import Sequences
from msa_search.models.encoders.text_encoder import count_parameters
from support import load_first_batch, make_small_dataset, make_trainer, write_encoder

DETERMINISTIC_SETTINGS = {"text.dropout": 0.0, "prompt.dropout": 0.0, "router.noise": 0.0}


def compute_reference_output(model, bert, batch, prompt_layers):
    """Per layer, as in the paper: build the prompt, insert it after [CLS], run the `bert` layer, remove the prompt."""
    settings, text = model.settings, batch.text
    frame_features = (batch.features["vision"].values[:, 0] - model.scale.mean) / model.scale.std
    hidden, alphas, prompt = bert.embeddings(input_ids=text.to_grid(text.tokens)), [], None
    for index, layer in enumerate(bert.encoder.layer):
        if index in prompt_layers and (prompt is None or settings.prompt.layerwise):
            bank, alpha = model.banks[str(index)], torch.full((len(batch), 4), 1 / 4)
            if settings.uses_router:
                router_inputs = [model.router.text(hidden[:, 0])] if settings.router.text_state else []
                alpha = (
                    torch.cat([*router_inputs, model.router.vision(frame_features)], 1) @ model.router.anchors / 0.1
                ).softmax(1)
                alphas.append(alpha)
            prompt_parts = [bank.static.expand(len(batch), -1, -1)] if bank.static is not None else []
            prompt_parts += [torch.einsum("bk,kmd->bmd", alpha, bank.bases)] if settings.prompt.adaptive else []
            prompt = torch.cat([*prompt_parts, F.gelu(model.instruct[0](frame_features))[:, None]], 1)
        inserted_prompt = prompt if index in prompt_layers else hidden[:, :0]
        prompt_length = inserted_prompt.shape[1]
        mask = torch.where(F.pad(text.mask, (prompt_length, 0), value=True), 0, -1e9)[:, None, None]
        output = layer(torch.cat([hidden[:, :1], inserted_prompt, hidden[:, 1:]], 1), mask)
        output = output[0] if isinstance(output, tuple) else output
        hidden = torch.cat([output[:, :1], output[:, 1 + prompt_length :]], 1)
    squared_cvs = [(alpha.sum(0).std() / alpha.sum(0).mean()) ** 2 for alpha in alphas]
    balance_loss = sum(squared_cv for squared_cv in squared_cvs if squared_cv > 0.1) / max(len(alphas), 1)
    return model.head(hidden[:, 0])[:, 0], balance_loss


@pytest.mark.parametrize(
    ("overrides", "prompt_layers"),
    [
        ({}, [0, 1, 2]),
        ({"prompt.layers": "2"}, [1]),
        ({"prompt.layers": "upper_half", "prompt.layerwise": False}, [1, 2]),
        ({"prompt.static": False}, [0, 1, 2]),
        ({"prompt.adaptive": False}, [0, 1, 2]),
        ({"router.text_state": False}, [0, 1, 2]),
        ({"router.enabled": False}, [0, 1, 2]),
    ],
)
def test_forward_and_gradients_match_reference_implementation(tmp_path, overrides, prompt_layers):
    bert = write_encoder(tmp_path, layers=3)
    trainer = make_trainer("vg_tpt", DETERMINISTIC_SETTINGS | overrides, encoder=str(tmp_path))
    model, batch = trainer.model, load_first_batch(trainer)
    output = model(batch)
    balance = output.losses["balance"].value if output.losses else 0
    expected_prediction, expected_balance = compute_reference_output(model, bert, batch, prompt_layers)
    assert_close(output.prediction, expected_prediction, atol=1e-5, rtol=1e-4)
    assert_close(balance + torch.tensor(0.0), expected_balance + torch.tensor(0.0), atol=1e-4, rtol=1e-4)
    parameters = list(model.parameters())
    gradients = torch.autograd.grad(output.prediction.square().sum() + balance, parameters)
    expected_gradients = torch.autograd.grad(expected_prediction.square().sum() + expected_balance, parameters)
    assert_close(gradients, expected_gradients, atol=2e-4, rtol=1e-3)


def test_trainable_parameter_counts_at_paper_dimensions(tmp_path):
    write_encoder(tmp_path, layers=12, width=768)
    dataset = make_small_dataset()
    for split in dataset.splits.values():
        split.features["vision"] = Sequences.join([np.ones((1, 1024))] * len(split), 1024)
    paper_settings = {"prompt.bases": 16, "prompt.length": 10}
    parameter_counts = [
        count_parameters(make_trainer("vg_tpt", paper_settings | overrides, dataset, str(tmp_path)).model)[0]
        for overrides in ({}, {"prompt.adaptive": False}, {"router.text_state": False}, {"router.enabled": False})
    ]
    assert parameter_counts == [2_436_705, 972_289, 2_387_489, 2_354_689]


def test_state_dict_has_orthonormal_anchors_and_no_encoder_weights():
    state = make_trainer("vg_tpt").model.state_dict()
    assert_close(state["router.anchors"].T @ state["router.anchors"], torch.eye(4))
    assert not [name for name in state if name.startswith("encoder.")]
