import numpy as np
import pytest
import torch
from torch.testing import assert_close

from msa_search.data.cache import get_cache_root
from msa_search.data.errors import InputError
from msa_search.models.encoders.convert import describe_encoder, fetch_encoder
from msa_search.models.encoders.text_encoder import count_parameters
from msa_search.models.training.serialization import ModelBundle, load_bundle, save_bundle
from msa_search.models.training.trainer import predict_split
from support import get_curve, load_first_batch, make_trainer, reload_state, train_to_completion, write_encoder

ARCHITECTURES = {
    "bert": {"hidden_act": "relu"},
    "mpnet": {"pad_token_id": 1},
    "modernbert": {"bos_token_id": 1, "eos_token_id": 2, "cls_token_id": 1, "sep_token_id": 2, "local_attention": 4},
    "deberta-v2": {"relative_attention": True, "position_biased_input": False, "pos_att_type": ["p2c", "c2p"]},
    "albert": {"embedding_size": 8},
    "t5": {"d_kv": 8, "d_ff": 32},
}


@pytest.mark.parametrize("family", ARCHITECTURES)
def test_states_match_transformers_and_survive_export(tmp_path, family):
    reference = write_encoder(tmp_path / "encoder", family, **ARCHITECTURES[family])
    reference = reference.get_encoder() if family == "t5" else reference
    trainer = make_trainer(encoder=str(tmp_path / "encoder"), changes={"train.max_epochs": 1})
    encoder, text = trainer.model.encoder.eval(), load_first_batch(trainer).text
    token_ids = text.to_grid(text.tokens).masked_fill(~text.mask, reference.config.pad_token_id)
    if family == "mpnet":  # its padding id is fixed at 1, which is [CLS] in the generated vocabulary
        inputs = {"inputs_embeds": reference.get_input_embeddings()(token_ids)}
    else:
        inputs = {"input_ids": token_ids}
    expected = reference(**inputs, attention_mask=text.mask.long()).last_hidden_state[text.mask]
    initial_states = text.to_grid(encoder(text))[text.mask]
    assert encoder.backbone is not None
    assert_close(initial_states, expected, atol=2e-5, rtol=1e-4)
    expected_count = sum(value.numel() for name, value in reference.named_parameters() if "pooler" not in name)
    assert count_parameters(encoder) == (expected_count, expected_count)

    train_to_completion(trainer)
    assert not torch.allclose(text.to_grid(encoder(text))[text.mask], initial_states, atol=1e-4)
    save_bundle(tmp_path / "model", "misa_gmc", ModelBundle(trainer.model, trainer.settings, trainer.setup))
    loaded = load_bundle(tmp_path / "model", type(trainer.model), torch.device("cpu"))
    actual, expected = (predict_split(model, trainer.loaders["valid"])[0] for model in (loaded.model, trainer.model))
    assert actual.tolist() == expected.tolist()


@pytest.mark.parametrize(
    ("family", "options"),
    [("convbert", {"embedding_size": 16}), ("longformer", {"attention_window": 4, "pad_token_id": 0})],
)
def test_states_do_not_depend_on_the_batch(tmp_path, family, options):
    write_encoder(tmp_path, family, **options)
    trainer = make_trainer(encoder=str(tmp_path), changes={"train.max_epochs": 1})
    encoder, text = train_to_completion(trainer).model.encoder.eval(), load_first_batch(trainer).text
    for index, (states, mask) in enumerate(zip(text.to_grid(encoder(text)), text.mask, strict=True)):
        single_text = trainer.loaders["train"].load_batch(np.array([index])).text
        assert_close(states[mask], single_text.to_grid(encoder(single_text))[0], atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize(("family", "uses_bf16"), [("deberta", False), ("mpnet", True)])
def test_bf16_is_used_where_the_architecture_supports_it(tmp_path, family, uses_bf16):
    write_encoder(tmp_path, family)
    trainer = make_trainer(encoder=str(tmp_path), changes={"train.precision": "bf16", "train.max_epochs": 1})
    assert train_to_completion(trainer).model.encoder.backbone.uses_bf16 == uses_bf16


def test_resumed_training_equals_uninterrupted(tmp_path):
    write_encoder(tmp_path, "deberta-v2", **ARCHITECTURES["deberta-v2"])
    options = {"encoder": str(tmp_path), "changes": {"train.max_epochs": 2, "train.ema": True}}
    interrupted, resumed = make_trainer(**options), make_trainer(**options)
    list(interrupted.run_epoch())
    resumed.load_state_dict(reload_state(interrupted.state_dict()))
    assert get_curve(train_to_completion(resumed)) == get_curve(train_to_completion(make_trainer(**options)))


@pytest.mark.parametrize(("rate", "is_deterministic"), [(0.0, True), (0.3, False)])
def test_text_dropout_sets_the_backbone_dropout(tmp_path, rate, is_deterministic):
    write_encoder(tmp_path, "mpnet")
    trainer = make_trainer(encoder=str(tmp_path), changes={"text.dropout": rate})
    encoder, text = trainer.model.encoder.train(), load_first_batch(trainer).text
    assert torch.equal(encoder(text), encoder(text)) == is_deterministic


def test_frozen_layers_are_not_trainable(tmp_path):
    write_encoder(tmp_path, "mpnet")
    encoder = make_trainer(encoder=str(tmp_path), changes={"text.frozen_layers": 1}).model.encoder
    trainable_names = " ".join(name for name, value in encoder.named_parameters() if value.requires_grad)
    assert "layer.1." in trainable_names
    assert not any(part in trainable_names for part in ("layer.0.", "embeddings", "words"))


def test_decoder_is_rejected(tmp_path):
    write_encoder(tmp_path, "gpt2", bos_token_id=1, eos_token_id=2)
    with pytest.raises(InputError, match="is a decoder"):
        fetch_encoder(str(tmp_path), get_cache_root(), [])


def test_vision_model_is_rejected(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "vit"}')
    with pytest.raises(InputError, match="not a text encoder"):
        describe_encoder(str(tmp_path), get_cache_root())


def test_repository_code_is_not_run(tmp_path):
    (tmp_path / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (tmp_path / "config.json").write_text('{"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config"}}')
    with pytest.raises(InputError, match="cannot be loaded"):
        describe_encoder(str(tmp_path), get_cache_root())
    assert not (tmp_path / "ran").exists()
