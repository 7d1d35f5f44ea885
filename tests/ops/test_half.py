from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F

from anysize.ops.cpu import attention, deformable, runtime, vectors, windows
from anysize.ops.precision import _Float32Matmuls


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_widened_products_agree_with_torchs_own(dtype):
    results = []
    for context in (nullcontext(), _Float32Matmuls(dtype)):
        torch.manual_seed(0)
        conv, linear = torch.nn.Conv2d(3, 4, 3), torch.nn.Linear(8, 8)
        with context:
            with torch.autocast("cpu", dtype):
                tokens = linear(conv(torch.randn(2, 3, 10, 10)))
                output = F.scaled_dot_product_attention(tokens, tokens, tokens) @ tokens
            output.float().square().mean().backward()
        results.append([output, conv.weight.grad, linear.weight.grad])
    assert results[1][0].dtype == dtype
    torch.testing.assert_close(*results, atol=0.03, rtol=0.03)


@runtime.kernel("f4[::1], fx[::1], f4[::1]")
def _store_and_load(first, last, source, stored, loaded):
    for start in range(first * vectors.LANES, last * vectors.LANES, vectors.LANES):
        vectors.store(stored, (start,), vectors.load(source, (start,)))
        vectors.store(loaded, (start,), vectors.load(stored, (start,)))


def test_kernels_round_every_kind_of_number_to_bfloat16_as_torch_does():
    upper, lower = torch.arange(-(2**15), 2**15), torch.tensor([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    source = ((upper[:, None] << 16) + lower).int().view(torch.float32).flatten()
    stored, loaded = torch.zeros_like(source, dtype=torch.bfloat16), torch.zeros_like(source)
    _store_and_load(len(source) // vectors.LANES, source, stored, loaded)
    expected = [source.bfloat16(), source.bfloat16().float()]
    torch.testing.assert_close([stored, loaded], expected, atol=0, rtol=0, equal_nan=True)


def _attend_in_windows(qkv):
    return windows.window_attention(qkv, torch.ones(3, 2, 24), torch.eye(25).repeat(2, 1, 1), 5, 2)


def _sample(values, offsets, logits):
    return deformable.deformable_attention(values, [(2, 3), (4, 6)], torch.full((7, 2), 0.4), offsets, logits)


@pytest.mark.parametrize(
    ("function", "shapes", "has_gradients"),
    [
        (_attend_in_windows, [(2, 9, 6, 3, 2, 24)], True),
        (_sample, [(2, 30, 2, 24), (2, 7, 2, 2, 3, 2), (2, 7, 2, 6)], True),
        (attention.self_attention, [(2, 37, 3, 2, 32)], False),
    ],
)
def test_a_kernel_gives_bfloat16_the_rounded_results_of_float32(function, shapes, has_gradients):
    results = []
    for dtype in (torch.bfloat16, torch.float32):
        torch.manual_seed(0)
        inputs = [torch.randn(shape).bfloat16().to(dtype).requires_grad_(has_gradients) for shape in shapes]
        output = function(*inputs)
        assert output.dtype == dtype
        weights = torch.randn(output.shape).bfloat16().to(dtype)
        gradients = torch.autograd.grad(output, inputs, weights) if has_gradients else []
        results.append([result.bfloat16() for result in (output, *gradients)])
    torch.testing.assert_close(*results, atol=1e-5, rtol=2**-7)
