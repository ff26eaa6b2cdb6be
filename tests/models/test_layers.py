import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from msa_search.models.layers import dropout, linear


@pytest.mark.parametrize("shape", [(4, 256), (3, 50, 256)])
def test_linear_matches_torch_outputs_and_gradients(shape):
    torch.manual_seed(0)
    inputs = [torch.randn(size, requires_grad=True) for size in (shape, (300, 256), (300,))]
    actual, expected = linear(*inputs, torch.float32), F.linear(*inputs)
    output_gradient = torch.randn_like(actual)
    assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    assert_close(
        *(torch.autograd.grad(output, inputs, output_gradient) for output in (actual, expected)), atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_dropout_preserves_mean_and_masks_are_independent(rate, dtype):
    torch.manual_seed(0)
    first_output, second_output = (dropout(torch.ones(400_001, 4, dtype=dtype), rate).float() for _ in range(2))
    assert_close((first_output == 0).float().mean(0), torch.full((4,), rate), atol=0.005, rtol=0)
    assert first_output.mean() == pytest.approx(1, abs=0.003)
    assert ((first_output == 0) & (second_output == 0)).float().mean() == pytest.approx(rate**2, abs=0.003)


def test_dropout_is_determined_by_torch_seed():
    masks = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        masks.append(dropout(torch.ones(200), 0.5).tolist())
    assert masks[0] == masks[1] != masks[2]
