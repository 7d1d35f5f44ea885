"""Swin's shifted-window attention, which reads and writes the feature map directly, without padding or rolling it.

Attention logits are stored as (key, query), so that one softmax step handles a whole vector of queries. A work item is
one head in one row of windows. `settings` is the window's side, the shift, and the scale of the logits.
"""

from math import ceil
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from anysize.ops.cpu.runtime import choose_dtype, kernel
from anysize.ops.cpu.vectors import LANES, exp, helper, if_greater, load, matmul, pad_lanes, splat, store
from anysize.ops.memory import allocate
from anysize.ops.transformer import SHIFT_MASK_VALUE

_INPUTS = "fx[:, :, :, :, :, ::1], f4[:, :, ::1], f4[:, :, ::1], Tuple((i8, i8, f8))"


@helper
def _locate_cells(
    height: int, width: int, top: int, left: int, side: int, shift: int, positions: Any, regions: Any
) -> None:
    """Fill `positions` with the (row, column) on the map of each cell of a window. The row of a padded cell is -1.

    `regions` gets a code for the edges across which the shift wrapped the cell round.
    """
    rows, columns = height + -height % side, width + -width % side
    for y in range(side):
        for x in range(side):
            row, column, cell = top + y + shift, left + x + shift, y * side + x
            regions[cell] = 2 * (row >= rows) + (column >= columns)
            row, column = row - rows * (row >= rows), column - columns * (column >= columns)
            positions[cell, 0], positions[cell, 1] = row if row < height and column < width else -1, column


@helper
def _gather(qkv: Any, padding: Any, image: int, head: int, positions: Any, cells: Any) -> None:
    """Fill `cells` (3, cells, D) with a window's queries, keys and values."""
    for cell in range(len(positions)):
        row, column = positions[cell, 0], positions[cell, 1]
        for part in range(3):
            for lane in range(0, cells.shape[2], LANES):
                if row < 0:
                    store(cells, (part, cell, lane), load(padding, (part, head, lane)))
                else:
                    store(cells, (part, cell, lane), load(qkv, (image, row, column, part, head, lane)))


@helper
def _matmul_transposed(left: Any, right: Any, transposed: Any, out: Any) -> None:
    """Set `out` to `left @ right.T`. `transposed` is scratch space."""
    for row in range(len(right)):
        for column in range(right.shape[1]):
            transposed[column, row] = right[row, column]
    matmul(left, transposed, out)


@helper
def _softmax(logits: Any, scale: float, bias: Any, regions: Any) -> None:
    """Turn dot products (key, query) into attention weights in place: scale, add the bias and mask, and normalise."""
    for lane in range(0, logits.shape[1], LANES):
        highest, denominator = splat(-np.inf), splat(0)
        for key in range(len(logits)):
            difference = load(regions, (lane,)) - regions[key]
            mask = if_greater(difference * difference, 0, SHIFT_MASK_VALUE, 0)
            logit = load(logits, (key, lane)) * scale + load(bias, (key, lane)) + mask
            store(logits, (key, lane), logit)
            highest = if_greater(logit, highest, logit, highest)
        for key in range(len(logits)):
            weight = exp(load(logits, (key, lane)) - highest)
            store(logits, (key, lane), weight)
            denominator += weight
        inverse = 1 / denominator
        for key in range(len(logits)):
            store(logits, (key, lane), load(logits, (key, lane)) * inverse)


@helper
def _allocate_scratch(bias: Any, depth: int) -> tuple:
    _, count, lanes = bias.shape
    positions, regions = np.zeros((count, 2), np.int64), np.zeros(lanes, np.float32)
    cells, transposed = np.zeros((3, count, depth), np.float32), np.zeros((depth, lanes), np.float32)
    attention, attended = np.zeros((count, lanes), np.float32), np.zeros((count, depth), np.float32)
    return positions, regions, cells, transposed, attention, attended


@kernel(f"{_INPUTS}, fx[:, :, :, :, ::1]")
def _forward(first: int, last: int, qkv: Any, padding: Any, bias: Any, settings: tuple, out: Any) -> None:
    """Fill `out` (N, H, W, heads, D). `bias` is (heads, key, query)."""
    (_, height, width, heads, depth), (side, shift, scale) = out.shape, settings
    positions, regions, cells, transposed, attention, attended = _allocate_scratch(bias, depth)
    for item in range(first, last):
        head, (image, window_row) = item % heads, divmod(item // heads, -(-height // side))
        for left in range(0, width, side):
            _locate_cells(height, width, window_row * side, left, side, shift, positions, regions)
            _gather(qkv, padding, image, head, positions, cells)
            _matmul_transposed(cells[1], cells[0], transposed, attention)
            _softmax(attention, scale, bias[head], regions)
            matmul(attention.T, cells[2], attended)
            for cell in range(len(positions)):
                row, column = positions[cell, 0], positions[cell, 1]
                if row >= 0:
                    for lane in range(0, depth, LANES):
                        store(out, (image, row, column, head, lane), load(attended, (cell, lane)))


@kernel(f"{_INPUTS}, fx[:, :, :, :, ::1], fx[:, :, :, :, :, ::1], f4[:, :, ::1], f4[:, :, ::1]")
def _backward(
    first: int,
    last: int,
    qkv: Any,
    padding: Any,
    bias: Any,
    settings: tuple,
    d_out: Any,
    d_qkv: Any,
    d_padding: Any,
    d_bias: Any,
) -> None:
    """Recompute the attention and fill the gradients. `d_padding` and `d_bias` get one partial sum for each item."""
    (_, height, width, heads, depth), (side, shift, scale) = d_out.shape, settings
    positions, regions, cells, transposed, attention, d_attended = _allocate_scratch(bias, depth)
    _, _, d_cells, _, d_logits, _ = _allocate_scratch(bias, depth)
    for item in range(first, last):
        head, (image, window_row) = item % heads, divmod(item // heads, -(-height // side))
        for left in range(0, width, side):
            _locate_cells(height, width, window_row * side, left, side, shift, positions, regions)
            _gather(qkv, padding, image, head, positions, cells)
            _matmul_transposed(cells[1], cells[0], transposed, attention)
            _softmax(attention, scale, bias[head], regions)
            for cell in range(len(positions)):
                row, column = positions[cell, 0], positions[cell, 1]
                for lane in range(0, depth, LANES):
                    gradient = splat(0) if row < 0 else load(d_out, (image, row, column, head, lane))
                    store(d_attended, (cell, lane), gradient)
            _matmul_transposed(cells[2], d_attended, transposed, d_logits)
            for lane in range(0, attention.shape[1], LANES):  # This is the backward pass of the softmax.
                mean = splat(0)
                for key in range(len(attention)):
                    mean += load(attention, (key, lane)) * load(d_logits, (key, lane))
                for key in range(len(attention)):
                    d_logit = load(attention, (key, lane)) * (load(d_logits, (key, lane)) - mean)
                    store(d_bias, (item, key, lane), load(d_bias, (item, key, lane)) + d_logit)
                    store(d_logits, (key, lane), d_logit * scale)
            matmul(d_logits.T, cells[1], d_cells[0])
            matmul(d_logits, cells[0], d_cells[1])
            matmul(attention, d_attended, d_cells[2])
            for cell in range(len(positions)):
                row, column = positions[cell, 0], positions[cell, 1]
                for part in range(3):
                    for lane in range(0, depth, LANES):
                        gradient = load(d_cells, (part, cell, lane))
                        if row < 0:
                            store(d_padding, (item, part, lane), load(d_padding, (item, part, lane)) + gradient)
                        else:
                            store(d_qkv, (image, row, column, part, head, lane), gradient)


def _count_items(qkv: Tensor, side: int) -> int:
    return len(qkv) * ceil(qkv.shape[1] / side) * qkv.shape[4]


class _WindowAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, padding: Tensor, bias: Tensor, settings: tuple[int, int, float]) -> Tensor:
        ctx.save_for_backward(qkv, padding, bias)
        ctx.settings = settings
        out = allocate(*qkv.shape[:3], *qkv.shape[4:], dtype=qkv.dtype)
        _forward(_count_items(qkv, settings[0]), qkv, padding, bias, settings, out)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        qkv, padding, bias = inputs = ctx.saved_tensors
        items, heads = _count_items(qkv, ctx.settings[0]), len(bias)
        d_qkv = allocate(*qkv.shape, dtype=qkv.dtype)
        d_padding, d_bias = padding.new_zeros(items, 3, padding.shape[2]), bias.new_zeros(items, *bias.shape[1:])
        _backward(items, *inputs, ctx.settings, d_out.contiguous(), d_qkv, d_padding, d_bias)
        d_padding, d_bias = (parts.unflatten(0, (-1, heads)).sum(dim=0) for parts in (d_padding, d_bias))
        return d_qkv, d_padding.transpose(0, 1), d_bias, None


def window_attention(qkv: Tensor, padding: Tensor, bias: Tensor, side: int, shift: int) -> Tensor:
    """Compute `anysize.ops.transformer.window_attention`."""
    depth = qkv.shape[5]
    inputs = pad_lanes(qkv, choose_dtype(qkv)), pad_lanes(padding), pad_lanes(bias.transpose(1, 2))
    return _WindowAttention.apply(*inputs, (side, shift, depth**-0.5))[..., :depth].flatten(3).to(qkv.dtype)
