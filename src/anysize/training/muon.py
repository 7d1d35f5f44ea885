"""Muon (Jordan et al., 2024): the update of each hidden layer's matrix is orthogonalised, and AdamW trains the rest.

Plain gradients are dominated by a few directions. Equal steps in all of them learn more in the same number of steps.
`torch.optim.Muon` takes no convolutions, and computes in bfloat16, which most CPUs only emulate.
"""

from typing import Any

import torch
from torch import Tensor, nn

from anysize.ops.linear import linear

_POLYNOMIAL = 3.4445, -4.7750, 2.0315
"""Five Newton-Schulz iterations with these coefficients bring singular values from 0.002 up to between 0.6 and 1.2."""
_ITERATIONS = 5
_ADAM_RMS = 0.2
"""The typical size of AdamW's updates (Liu et al., 2025). At that size, one rate and weight decay suit both."""
_MIN_CHANNELS, _MAX_RANK = 16, 256
"""The cost grows with the cube of the rank. At 512 it is a third of a ResNet-18's training step on a CPU."""


def is_hidden_matrix(name: str, layer: nn.Module, parameter: Tensor) -> bool:
    """Return whether Muon suits a parameter of `layer`. It does not suit rows that are classes or separate filters."""
    is_dense = isinstance(layer, nn.Linear) or (isinstance(layer, nn.Conv2d) and layer.groups == 1)
    if not is_dense or parameter.ndim == 1 or "classifier" in name:
        return False
    return min(parameter.shape[:2]) >= _MIN_CHANNELS and min(parameter.flatten(1).shape) <= _MAX_RANK


def orthogonalise(matrix: Tensor) -> Tensor:
    """Return a matrix with the same singular vectors, whose singular values are about 1 unless they were nearly 0."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalise(matrix.T).T
    # Each iteration multiplies the matrix by a polynomial of its Gram matrix, so only that smaller one is updated.
    # Both the Gram matrix and its polynomials are symmetric, so `linear` multiplies by them.
    gram = linear(matrix, matrix)
    scale = gram.norm().clamp(min=1e-30)
    gram, product = gram / scale, None
    for remaining in reversed(range(_ITERATIONS)):
        factor = linear(gram, gram).mul_(_POLYNOMIAL[2]).add_(gram, alpha=_POLYNOMIAL[1])
        factor.diagonal().add_(_POLYNOMIAL[0])
        product = factor if product is None else linear(product, factor)
        if remaining:
            gram = linear(linear(factor, gram), factor)
    assert product is not None
    return linear(product * scale.rsqrt(), matrix.T)


class Muon(torch.optim.AdamW):
    """AdamW, except in the parameter groups whose `is_orthogonal` is true. Their momentum is the first of `betas`."""

    def __init__(self, groups: list[dict[str, Any]], **options: Any) -> None:
        super().__init__(groups, **options)
        self._step_supports_amp_scaling = False  # The gradient scaler must unscale, and skip a step that overflowed.

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        """Take one step. This uses up the gradients."""
        for group in self.param_groups:
            for parameter in group["params"] if group["is_orthogonal"] else ():
                if parameter.grad is not None:
                    self._update(parameter, parameter.grad, group)
                    parameter.grad = None
        super().step()

    def _update(self, parameter: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        if not (state := self.state[parameter]):
            state["exp_avg"] = torch.zeros_like(parameter)
        momentum = group["betas"][0]
        nesterov = gradient.lerp_(state["exp_avg"].lerp_(gradient, 1 - momentum), momentum)
        # The order of the columns does not matter, and in this one a channels-last weight needs no copy.
        matrix = nesterov.movedim(1, -1).flatten(1)
        update = orthogonalise(matrix).view_as(parameter.movedim(1, -1)).movedim(-1, 1)
        parameter.mul_(1 - group["lr"] * group["weight_decay"])
        parameter.add_(update, alpha=-group["lr"] * _ADAM_RMS * max(matrix.shape) ** 0.5)
