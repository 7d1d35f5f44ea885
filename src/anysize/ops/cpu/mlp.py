"""A transformer's feed-forward block, fused: both layers run on a few tokens, so the hidden layer stays in the cache.

A panel (channels, LANES) contains LANES tokens, one in each lane. So the weights are read as stored, without repacking.
"""

from math import ceil
from typing import Any

import numpy as np
from torch import Tensor

from anysize.ops.cpu.runtime import kernel
from anysize.ops.cpu.vectors import LANES, PRODUCT_ROWS, exp, helper, if_greater, load, matmul, store
from anysize.ops.memory import allocate

_PANELS = 4
"""A work item is this many panels."""
_WEIGHT_ROWS = 4 * PRODUCT_ROWS
"""This many rows of a weight are applied to every panel before the next rows are read."""
_NONE, _RELU, _GELU = range(3)


@helper
def _gelu(x: Any) -> Any:
    """Return GELU by formula 7.1.26 of Abramowitz and Stegun, whose error in erf is at most 1.5e-7."""
    t = 1 / (1 + 0.3275911 / 2**0.5 * if_greater(x, 0, x, 0 - x))
    series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))))
    tail = 0.5 * series * exp(-0.5 * x * x)
    return x * if_greater(x, 0, 1 - tail, tail)


@helper
def _apply_layer(weight: Any, bias: Any, activation: int, inputs: Any, outputs: Any) -> None:
    """Apply a linear layer (K, C) and its activation to panels (P, C, LANES), and fill `outputs` (P, K, LANES)."""
    for start in range(0, len(weight), _WEIGHT_ROWS):
        end = min(start + _WEIGHT_ROWS, len(weight))
        for panel in range(len(inputs)):
            matmul(weight[start:end], inputs[panel], outputs[panel, start:end])
    for panel in range(len(inputs)):
        for unit in range(len(weight)):
            value = load(outputs, (panel, unit, 0)) + bias[unit]
            if activation != _NONE:
                value = _gelu(value) if activation == _GELU else if_greater(0, value, 0, value)
            store(outputs, (panel, unit, 0), value)


@kernel("f4[:, ::1], f4[:, ::1], f4[::1], f4[:, ::1], f4[::1], i8, f4[:, ::1]")
def _forward(
    first: int, last: int, tokens: Any, weight1: Any, bias1: Any, weight2: Any, bias2: Any, activation: int, out: Any
) -> None:
    inputs = np.zeros((_PANELS, tokens.shape[1], LANES), np.float32)
    hidden = np.zeros((_PANELS, len(weight1), LANES), np.float32)
    outputs = np.zeros((_PANELS, len(weight2), LANES), np.float32)
    for item in range(first, last):
        start = item * _PANELS * LANES
        count = min(_PANELS * LANES, len(tokens) - start)
        for row in range(count):
            for channel in range(tokens.shape[1]):
                inputs[row // LANES, channel, row % LANES] = tokens[start + row, channel]
        _apply_layer(weight1, bias1, activation, inputs, hidden)
        _apply_layer(weight2, bias2, np.int64(_NONE), hidden, outputs)
        for row in range(count):
            for channel in range(out.shape[1]):
                out[start + row, channel] = outputs[row // LANES, channel, row % LANES]


def mlp(tokens: Tensor, weight1: Tensor, bias1: Tensor, weight2: Tensor, bias2: Tensor, gelu: bool) -> Tensor:
    """Compute `anysize.ops.transformer.mlp`, in float32 and without gradients."""
    out = allocate(len(tokens), len(weight2))
    inputs = (value.contiguous() for value in (tokens, weight1, bias1, weight2, bias2))
    _forward(ceil(len(tokens) / (_PANELS * LANES)), *inputs, _GELU if gelu else _RELU, out)
    return out
