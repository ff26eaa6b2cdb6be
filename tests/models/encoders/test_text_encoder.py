import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

from msa_search.data.cache import get_cache_root
from msa_search.data.errors import InputError
from msa_search.models.encoders.convert import convert_weights, fetch_encoder
from support import load_first_batch, make_trainer, write_encoder


@pytest.mark.parametrize(
    ("family", "options"), [("bert", {}), ("roberta", {}), ("distilbert", {}), ("electra", {"embedding_size": 16})]
)
def test_outputs_and_gradients_match_transformers(tmp_path, family, options):
    reference = write_encoder(tmp_path, family, **options)
    trainer = make_trainer(encoder=str(tmp_path))
    encoder, text = trainer.model.encoder.eval(), load_first_batch(trainer).text
    token_ids = text.to_grid(text.tokens).masked_fill(~text.mask, reference.config.pad_token_id)
    expected = reference(input_ids=token_ids, attention_mask=text.mask.long()).last_hidden_state[text.mask]
    actual = text.to_grid(encoder(text))[text.mask]
    assert not text.mask.all()
    assert_close(actual, expected, atol=2e-5, rtol=1e-4)

    output_gradient = torch.randn_like(actual)
    (actual * output_gradient).sum().backward()
    (expected * output_gradient).sum().backward()
    with torch.no_grad():
        for parameter in reference.parameters():
            parameter.copy_(0 if parameter.grad is None else parameter.grad)
    gradients = convert_weights(reference)
    assert gradients["words"].index_fill(0, encoder.vocabulary, 0).abs().max() == 0
    gradients["words"] = gradients["words"][encoder.vocabulary]
    for name, parameter in encoder.named_parameters():
        if (family, name) != ("distilbert", "segment"):
            assert_close(parameter.grad, gradients[name], atol=2e-4, rtol=1e-3)


def test_bf16_is_close_to_fp32():
    trainers = [make_trainer(changes={"train.precision": precision}) for precision in ("fp32", "bf16")]
    fp32_output, bf16_output = (trainer.model.encoder.eval()(load_first_batch(trainer).text) for trainer in trainers)
    assert 0 < (fp32_output - bf16_output).abs().max() < 0.1


def test_frozen_layers_are_excluded_from_state_dict():
    encoder = make_trainer(changes={"text.frozen_layers": 1}).model.encoder
    assert {name.rsplit(".", 2)[0] for name in encoder.state_dict()} == {"layers.1"}


def test_missing_weights_raise_input_error(tmp_path):
    write_encoder(tmp_path)
    weights = load_file(tmp_path / "model.safetensors")
    del weights["encoder.layer.1.output.dense.weight"]
    save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(InputError, match="no weights for encoder.layer.1.output.dense.weight"):
        fetch_encoder(str(tmp_path), get_cache_root(), [])
