"""Linear layers and attention in 16-bit integers, against float64."""

import pytest
import torch
import torch.nn.functional as F

from anysize.models.backbones.vit import ViT
from anysize.ops import timing
from anysize.ops.cpu import attention
from anysize.ops.linear import linear
from anysize.ops.precision import use_precision
from anysize.ops.transformer import fast_self_attention, self_attention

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


@pytest.mark.parametrize("seed", range(10))
def test_attention_is_close_to_float64_from_flat_to_sharp(seed):
    torch.manual_seed(seed)
    tokens = (1, 2, 16, 17)[seed] if seed < 4 else int(torch.randint(18, 700, ()))
    qkv = torch.randn(2, tokens, 3, 1 + seed % 3, 32 * (1 + seed % 2))
    qkv[:, :, 0] *= seed / 2
    qkv[:, :, 2] = (qkv[:, :, 2] + 1) * 10 ** (2 * torch.randn(qkv.shape[4]))
    expected = self_attention(qkv.double())
    errors = (attention.self_attention(qkv) - expected).abs()
    assert errors.any() and (errors <= 0.005 * qkv[:, :, 2].flatten(2).abs().amax(1, keepdim=True)).all()


def test_attention_keeps_images_apart_and_keeps_what_is_not_a_number():
    torch.manual_seed(0)
    qkv = torch.randn(4, 21, 3, 1, 32)
    for part in range(3):
        qkv[part, 5, part, 0, 7] = torch.nan
    output = attention.self_attention(qkv)
    assert torch.equal(output.isnan(), self_attention(qkv.double()).isnan())
    assert torch.equal(output[3:], attention.self_attention(qkv[3:]))
    assert attention.self_attention(qkv.bfloat16()).dtype == torch.bfloat16


def test_attention_in_float32_is_torch_s(monkeypatch):
    monkeypatch.setitem(timing.speedups, "attention in int16", 2.0)
    qkv = torch.randn(1, 40, 3, 2, 32)
    with torch.no_grad():
        assert torch.equal(fast_self_attention(qkv), self_attention(qkv))
        with use_precision(CPU, "int16"):
            assert torch.equal(fast_self_attention(qkv), attention.self_attention(qkv))
