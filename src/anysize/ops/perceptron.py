"""A transformer's feed-forward step."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from anysize.ops.tuning import Kernels, may_tune

ROWS_A_THREAD = 128
"""With fewer, threads would stand idle, where a library's product also divides the columns."""


def perceptron(
    rows: Tensor, first: Tensor, first_bias: Tensor, second: Tensor, second_bias: Tensor, gelu: bool
) -> Tensor:
    """Two linear layers on `rows` (R, C), with GELU or else ReLU between them."""
    hidden = F.linear(rows, first, first_bias)
    return F.linear(F.gelu(hidden) if gelu else hidden.relu(), second, second_bias)


def fused_perceptron(tokens: Tensor, first: nn.Linear, second: nn.Linear, *, gelu: bool) -> Tensor | None:
    """`perceptron` on tokens (..., C) by a kernel, or None where that would not be quicker."""
    if not may_tune(tokens) or torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"):
        return None
    # Wider vectors and matrix units have better products in torch's own libraries.
    suits = tokens.is_cpu and tokens.dtype == torch.float32 and torch.backends.cpu.get_cpu_capability() == "AVX2"
    rows = tokens.flatten(0, -2)
    if not suits or len(rows) < ROWS_A_THREAD * torch.get_num_threads() or not (kernel := KERNELS.choose(tokens)):
        return None
    return kernel(rows, first.weight, first.bias, second.weight, second.bias, gelu).unflatten(0, tokens.shape[:-1])


def _example(generator: torch.Generator) -> tuple:
    shapes = (70, 9), (29, 9), (29,), (9, 29), (9,)
    return *(torch.randn(shape, generator=generator) for shape in shapes), True


KERNELS = Kernels("feed-forward layers", perceptron, _example, cpu="anysize.ops.cpu.perceptron:perceptron")
