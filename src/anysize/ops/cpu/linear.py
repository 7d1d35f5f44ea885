"""A linear layer in 16-bit integers, which a CPU multiplies twice as fast as float32.

Each token and each row of the weight is scaled to the same length and rounded. A word is two such integers in the bits
of one float32: those of channels `c` and `c + LANES`.
"""

from math import ceil
from typing import Any

import numpy as np
from torch import Tensor

from anysize.ops.cpu.runtime import kernel
from anysize.ops.cpu.vectors import LANES, PRODUCT_ROWS, load, matmul_words, quantise_row, store
from anysize.ops.memory import allocate

_TOKENS_PER_ITEM = 16 * PRODUCT_ROWS
"""This many tokens stay in the cache while every panel of the weight is applied to them."""


@kernel("f4[:, ::1], f4[:, :, ::1], f4[::1]")
def _pack_weight(first: int, last: int, weight: Any, panels: Any, steps: Any) -> None:
    """Round `weight` (K, C) into `panels` (K / LANES, C / 2, LANES), and fill its rows' `steps` (K,)."""
    words = np.empty((LANES, panels.shape[1]), np.float32)
    for panel in range(first, last):
        for lane in range(LANES):
            steps[panel * LANES + lane] = quantise_row(weight, panel * LANES + lane, words, lane)
        for word in range(panels.shape[1]):
            for lane in range(LANES):
                panels[panel, word, lane] = words[lane, word]


@kernel("f4[:, ::1], f4[:, :, ::1], f4[::1], f4[::1], f4[:, ::1]")
def _apply(first: int, last: int, tokens: Any, panels: Any, weight_steps: Any, bias: Any, out: Any) -> None:
    words, steps = np.empty((_TOKENS_PER_ITEM, panels.shape[1]), np.float32), np.empty(_TOKENS_PER_ITEM, np.float32)
    sums = np.empty((_TOKENS_PER_ITEM, LANES), np.float32)
    for start in range(first * _TOKENS_PER_ITEM, min(last * _TOKENS_PER_ITEM, len(tokens)), _TOKENS_PER_ITEM):
        count = min(_TOKENS_PER_ITEM, len(tokens) - start)
        for row in range(count):
            steps[row] = quantise_row(tokens, start + row, words, row)
        for panel in range(len(panels)):
            matmul_words(words[:count], panels[panel], sums[:count])
            scales, offsets = load(weight_steps, (panel * LANES,)), load(bias, (panel * LANES,))
            for row in range(count):
                store(out, (start + row, panel * LANES), load(sums, (row, 0)) * scales * steps[row] + offsets)


def linear(tokens: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """Apply `weight` (K, C) and `bias` to `tokens` (R, C). K is a multiple of LANES, and C of twice that."""
    outputs, inputs = weight.shape
    panels, steps, out = (
        allocate(outputs // LANES, inputs // 2, LANES),
        allocate(outputs),
        allocate(len(tokens), outputs),
    )
    _pack_weight(len(panels), weight.contiguous(), panels, steps)
    _apply(ceil(len(tokens) / _TOKENS_PER_ITEM), tokens.contiguous(), panels, steps, bias.contiguous(), out)
    return out
