"""Both layers of a feed-forward step on a few tokens at a time, so that the hidden layer never leaves the cache.

Vectors run across tokens. The weights are then read as they are stored, and need no packed copy.
"""

from typing import Any

import numpy as np
from torch import Tensor

from anysize.ops.buffers import empty
from anysize.ops.cpu.launch import kernel
from anysize.ops.cpu.vectors import LANES, PRODUCT_ROWS, exp, helper, if_above, load, multiply, store

_PANELS = 4
"""A piece of work is this many vectors of tokens."""
_UNITS = 4 * PRODUCT_ROWS
"""Rows of weights that serve every panel before the next are read."""
_NONE, _RELU, _GELU = range(3)


@helper
def _gelu(x: Any) -> Any:
    """By formula 7.1.26 of Abramowitz and Stegun, whose erf is good to 1.5e-7."""
    t = 1 / (1 + 0.3275911 / 2**0.5 * if_above(x, 0, x, 0 - x))
    series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))))
    tail = 0.5 * series * exp(-0.5 * x * x)
    return x * if_above(x, 0, 1 - tail, tail)


@helper
def _layer(weight: Any, bias: Any, activation: int, inputs: Any, outputs: Any) -> None:
    """From panels (P, C, LANES) to (P, K, LANES)."""
    for start in range(0, len(weight), _UNITS):
        end = min(start + _UNITS, len(weight))
        for panel in range(len(inputs)):
            multiply(weight[start:end], inputs[panel], outputs[panel, start:end])
    for panel in range(len(inputs)):
        for unit in range(len(weight)):
            value = load(outputs, (panel, unit, 0)) + bias[unit]
            if activation != _NONE:
                value = _gelu(value) if activation == _GELU else if_above(0, value, 0, value)
            store(outputs, (panel, unit, 0), value)


@kernel("f4[:, ::1], f4[:, ::1], f4[::1], f4[:, ::1], f4[::1], i8, f4[:, ::1]")
def _forward(
    first: int, last: int, rows: Any, up: Any, up_bias: Any, down: Any, down_bias: Any, activation: int, out: Any
) -> None:
    inputs, hidden = _panels(rows.shape[1]), _panels(len(up))
    outputs = _panels(len(down))
    for piece in range(first, last):
        start = piece * _PANELS * LANES
        count = min(_PANELS * LANES, len(rows) - start)
        for row in range(count):
            for channel in range(rows.shape[1]):
                inputs[row // LANES, channel, row % LANES] = rows[start + row, channel]
        _layer(up, up_bias, activation, inputs, hidden)
        _layer(down, down_bias, np.int64(_NONE), hidden, outputs)
        for row in range(count):
            for channel in range(out.shape[1]):
                out[start + row, channel] = outputs[row // LANES, channel, row % LANES]


@helper
def _panels(channels: int) -> Any:
    return np.zeros((_PANELS, channels, LANES), np.float32)


def perceptron(
    rows: Tensor, first: Tensor, first_bias: Tensor, second: Tensor, second_bias: Tensor, gelu: bool
) -> Tensor:
    """As `anysize.ops.perceptron.perceptron`, in float32 and without gradients."""
    out = empty(len(rows), len(second))
    inputs = (value.contiguous() for value in (rows, first, first_bias, second, second_bias))
    _forward(-(-len(rows) // (_PANELS * LANES)), *inputs, _GELU if gelu else _RELU, out)
    return out
