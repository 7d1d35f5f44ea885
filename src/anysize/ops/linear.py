"""Linear layers on a CPU, by the fastest means that the precision allows.

torch multiplies float32 matrices with MKL, which leaves half of an AMD processor's AVX-512 unused. oneDNN uses it all.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from anysize.ops.precision import uses_int16
from anysize.ops.tuning import Kernels, can_use_kernels

_MIN_PRODUCTS = 1 << 21
"""Below this many multiplications, starting oneDNN costs more than it saves."""


def onednn_linear(tokens: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(tokens, weight, bias, "none", [], "")  # type: ignore[no-any-return]


def _make_example(generator: torch.Generator) -> tuple:
    # The values are small, so that rounding them stays within the tolerance of the comparison.
    return tuple(torch.randn(shape, generator=generator) / 8 for shape in ((110, 64), (48, 64), (48,)))


def _make_workload() -> tuple:
    return torch.ones(512, 384), torch.ones(384, 384), torch.ones(384)


INT16_KERNELS = Kernels("int16 linear layers", F.linear, _make_example, cpu="anysize.ops.cpu.linear:linear")
# The two are either about equal or a factor of two apart, so a busy moment does not change the choice.
ONEDNN_KERNELS = Kernels(
    "linear layers", F.linear, _make_example, _make_workload, 1.4, cpu="anysize.ops.linear:onednn_linear"
)


def linear(tokens: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return `F.linear`. In the precision `int16` and without gradients, its relative error is under 0.1%."""
    if not (can_use_kernels(tokens) and tokens.is_cpu) or torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"):
        return F.linear(tokens, weight, bias)
    kernel = None
    if uses_int16() and bias is not None and weight.shape[0] % 16 == weight.shape[1] % 32 == 0:
        kernel = INT16_KERNELS.choose(tokens)
    elif tokens.dtype == torch.float32 and tokens.numel() * len(weight) >= _MIN_PRODUCTS:
        kernel = ONEDNN_KERNELS.choose(tokens) if torch.backends.mkldnn.is_available() else None
    if kernel is None:
        return F.linear(tokens, weight, bias)
    output: Tensor = kernel(tokens.reshape(-1, tokens.shape[-1]), weight, bias)
    return output.view(*tokens.shape[:-1], len(weight))
