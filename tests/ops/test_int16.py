"""The linear layer in 16-bit integers, against float64."""

import pytest
import torch
import torch.nn.functional as F

from anysize.models.backbones.vit import ViT
from anysize.ops.precision import linear, use_precision

CPU = torch.device("cpu")


def in_int16(*arguments):
    with use_precision(CPU, "int16"), torch.no_grad():
        return linear(*arguments)


@pytest.mark.parametrize("seed", range(12))
def test_the_error_is_a_small_share_of_each_token_s_length(seed):
    torch.manual_seed(seed)
    rows, outputs, inputs = (step * int(torch.randint(1, most, ())) for step, most in ((1, 300), (16, 9), (32, 100)))
    tokens, weight = torch.randn(rows, inputs) * 10 ** (3 * torch.randn(rows, 1)), torch.randn(outputs, inputs)
    # Parallel vectors give the largest possible sums, and a single channel gives the largest integers.
    tokens[0], weight[1], weight[2] = -weight[0], torch.eye(inputs)[5], 0
    tokens[-1, 5] = 1e6
    errors = (in_int16(tokens, weight, torch.zeros(outputs)) - F.linear(tokens.double(), weight.double())).abs()
    assert errors.any() and (errors <= 1e-4 * tokens.norm(dim=1)[:, None] * weight.norm(dim=1)).all()


def test_rows_are_independent_and_keep_what_is_not_a_number():
    torch.manual_seed(0)
    tokens, weight, bias = torch.randn(2, 70, 64), torch.randn(32, 64), torch.randn(32)
    tokens[0, 0], tokens[0, 1, 3], tokens[0, 2, 40] = 0, torch.nan, torch.inf
    output = in_int16(tokens, weight, bias)
    assert torch.equal(output[0, 0], bias) and not output[0, 1:3].isfinite().any()
    assert torch.equal(output[1, 5:9], in_int16(tokens[1, 5:9], weight, bias))


def test_a_transformer_uses_it_only_when_asked_and_without_gradients():
    torch.manual_seed(0)
    backbone, images = ViT(3, width=64, heads=2, depth=2, out_indices=(1,)).eval(), torch.randn(2, 3, 48, 80)
    (exact,) = backbone(images)
    with use_precision(CPU, "int16"):
        assert torch.equal(backbone(images)[0], exact)
        with torch.no_grad():
            assert 0 < (backbone(images)[0] - exact).norm() / exact.norm() < 1e-4
