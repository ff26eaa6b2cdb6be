"""The models in `plain` are the benchmark baselines, so their predictions must match the optimized models'."""

import numpy as np
import pytest
from plain import PLAIN_MODELS

from msa_search.models.training.trainer import predict_split
from support import make_small_dataset, make_trainer, write_encoder


@pytest.mark.parametrize("name", PLAIN_MODELS)
def test_reference_model_predictions_match_optimized_model(tmp_path, name):
    write_encoder(tmp_path)
    trainer = make_trainer(name, dataset=make_small_dataset(missing=(2,)), encoder=str(tmp_path))
    reference_model, state_dict = PLAIN_MODELS[name](trainer.model.settings, trainer.setup), {}
    for key, value in trainer.model.state_dict().items():
        suffix = "_reverse" if ".reverse." in key else ""
        state_dict[key.replace(".onward.", ".").replace(".reverse.", ".") + suffix] = value
    assert all(
        key.startswith("encoder.") for key in reference_model.load_state_dict(state_dict, strict=False).missing_keys
    )
    np.testing.assert_allclose(
        *(predict_split(model, trainer.loaders["valid"])[0] for model in (trainer.model, reference_model)), atol=1e-4
    )
