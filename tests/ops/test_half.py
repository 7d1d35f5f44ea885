from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F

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
