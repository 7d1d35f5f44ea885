"""Attention inside shifted windows, read from and written to the map itself: nothing is padded, rolled or masked.

Scores are held as (key, query), so that the softmax runs down whole vectors of queries. A piece of work is one head
in one row of windows.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from anysize.ops.buffers import empty
from anysize.ops.cpu.launch import kernel, whole_vectors
from anysize.ops.cpu.vectors import LANES, exp, helper, if_above, load, multiply, splat, store
from anysize.ops.windows import BLOCKED

_INPUTS = "f4[:, :, :, :, :, ::1], f4[:, :, ::1], f4[:, :, ::1], Tuple((i8, i8, f8))"


@helper
def _locate(height: int, width: int, top: int, left: int, side: int, shift: int, places: Any, wraps: Any) -> None:
    """Each cell's row and column on the map, the row being -1 in the padding, and a code for how it wrapped round."""
    rows, columns = height + -height % side, width + -width % side
    for down in range(side):
        for across in range(side):
            row, column, cell = top + down + shift, left + across + shift, down * side + across
            wraps[cell] = 2 * (row >= rows) + (column >= columns)
            row, column = row - rows * (row >= rows), column - columns * (column >= columns)
            places[cell, 0], places[cell, 1] = row if row < height and column < width else -1, column


@helper
def _gather(projected: Any, padding: Any, image: int, head: int, places: Any, cells: Any) -> None:
    """Fill `cells` (3, cells, D) with a window's queries, keys and values."""
    for cell in range(len(places)):
        row, column = places[cell, 0], places[cell, 1]
        for part in range(3):
            for lane in range(0, cells.shape[2], LANES):
                if row < 0:
                    store(cells, (part, cell, lane), load(padding, (part, head, lane)))
                else:
                    store(cells, (part, cell, lane), load(projected, (image, row, column, part, head, lane)))


@helper
def _dot_rows(left: Any, right: Any, turned: Any, out: Any) -> None:
    """out = left @ right.T"""
    for row in range(len(right)):
        for column in range(right.shape[1]):
            turned[column, row] = right[row, column]
    multiply(left, turned, out)


@helper
def _softmax(scores: Any, scale: float, bias: Any, wraps: Any) -> None:
    for lane in range(0, scores.shape[1], LANES):
        highest, mass = splat(-np.inf), splat(0)
        for key in range(len(scores)):
            apart = load(wraps, (lane,)) - wraps[key]
            score = load(scores, (key, lane)) * scale + load(bias, (key, lane)) + if_above(apart * apart, 0, BLOCKED, 0)
            store(scores, (key, lane), score)
            highest = if_above(score, highest, score, highest)
        for key in range(len(scores)):
            share = exp(load(scores, (key, lane)) - highest)
            store(scores, (key, lane), share)
            mass += share
        inverse = 1 / mass
        for key in range(len(scores)):
            store(scores, (key, lane), load(scores, (key, lane)) * inverse)


@helper
def _scratch(count: int, lanes: int, depth: int) -> tuple:
    places, wraps = np.zeros((count, 2), np.int64), np.zeros(lanes, np.float32)
    cells, turned = np.zeros((3, count, depth), np.float32), np.zeros((depth, lanes), np.float32)
    return places, wraps, cells, turned, np.zeros((count, lanes), np.float32), np.zeros((count, depth), np.float32)


@kernel(f"{_INPUTS}, f4[:, :, :, :, ::1]")
def _forward(first: int, last: int, projected: Any, padding: Any, bias: Any, settings: tuple, out: Any) -> None:
    (_, height, width, heads, depth), (side, shift, scale) = out.shape, settings
    places, wraps, cells, turned, shares, mixed = _scratch(bias.shape[1], bias.shape[2], depth)
    for piece in range(first, last):
        head, (image, band) = piece % heads, divmod(piece // heads, -(-height // side))
        for left in range(0, width, side):
            _locate(height, width, band * side, left, side, shift, places, wraps)
            _gather(projected, padding, image, head, places, cells)
            _dot_rows(cells[1], cells[0], turned, shares)
            _softmax(shares, scale, bias[head], wraps)
            multiply(shares.T, cells[2], mixed)
            for cell in range(len(places)):
                for lane in range(0, depth if places[cell, 0] >= 0 else 0, LANES):
                    store(out, (image, places[cell, 0], places[cell, 1], head, lane), load(mixed, (cell, lane)))


@kernel(f"{_INPUTS}, f4[:, :, :, :, ::1], f4[:, :, :, :, :, ::1], f4[:, :, ::1], f4[:, :, ::1]")
def _backward(
    first: int,
    last: int,
    projected: Any,
    padding: Any,
    bias: Any,
    settings: tuple,
    d_out: Any,
    d_projected: Any,
    d_padding: Any,
    d_bias: Any,
) -> None:
    """`d_padding` and `d_bias` have an entry for each piece."""
    (_, height, width, heads, depth), (side, shift, scale) = d_out.shape, settings
    places, wraps, cells, turned, shares, d_mixed = _scratch(bias.shape[1], bias.shape[2], depth)
    _, _, d_cells, _, d_scores, _ = _scratch(bias.shape[1], bias.shape[2], depth)
    for piece in range(first, last):
        head, (image, band) = piece % heads, divmod(piece // heads, -(-height // side))
        for left in range(0, width, side):
            _locate(height, width, band * side, left, side, shift, places, wraps)
            _gather(projected, padding, image, head, places, cells)
            _dot_rows(cells[1], cells[0], turned, shares)
            _softmax(shares, scale, bias[head], wraps)
            for cell in range(len(places)):
                row, column = places[cell, 0], places[cell, 1]
                for lane in range(0, depth, LANES):
                    store(d_mixed, (cell, lane), splat(0) if row < 0 else load(d_out, (image, row, column, head, lane)))
            _dot_rows(cells[2], d_mixed, turned, d_scores)
            for lane in range(0, shares.shape[1], LANES):
                mean = splat(0)
                for key in range(len(shares)):
                    mean += load(shares, (key, lane)) * load(d_scores, (key, lane))
                for key in range(len(shares)):
                    d_score = load(shares, (key, lane)) * (load(d_scores, (key, lane)) - mean)
                    store(d_bias, (piece, key, lane), load(d_bias, (piece, key, lane)) + d_score)
                    store(d_scores, (key, lane), d_score * scale)
            multiply(d_scores.T, cells[1], d_cells[0])
            multiply(d_scores, cells[0], d_cells[1])
            multiply(shares, d_mixed, d_cells[2])
            for cell in range(len(places)):
                row, column = places[cell, 0], places[cell, 1]
                for part in range(3):
                    for lane in range(0, depth, LANES):
                        gradient = load(d_cells, (part, cell, lane))
                        if row < 0:
                            store(d_padding, (piece, part, lane), load(d_padding, (piece, part, lane)) + gradient)
                        else:
                            store(d_projected, (image, row, column, part, head, lane), gradient)


def _pieces(projected: Tensor, side: int) -> int:
    return len(projected) * -(-projected.shape[1] // side) * projected.shape[4]


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, projected: Tensor, padding: Tensor, bias: Tensor, settings: tuple[int, int, float]) -> Tensor:
        ctx.save_for_backward(projected, padding, bias)
        ctx.settings = settings
        out = empty(*projected.shape[:3], *projected.shape[4:])
        _forward(_pieces(projected, settings[0]), projected, padding, bias, settings, out)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        projected, padding, bias = inputs = ctx.saved_tensors
        pieces, heads = _pieces(projected, ctx.settings[0]), len(bias)
        d_projected = empty(*projected.shape)
        d_padding, d_bias = padding.new_zeros(pieces, 3, padding.shape[2]), bias.new_zeros(pieces, *bias.shape[1:])
        _backward(pieces, *inputs, ctx.settings, d_out.contiguous(), d_projected, d_padding, d_bias)
        d_padding, d_bias = (parts.unflatten(0, (-1, heads)).sum(dim=0) for parts in (d_padding, d_bias))
        return d_projected, d_padding.transpose(0, 1), d_bias, None


def attend(projected: Tensor, padding: Tensor, bias: Tensor, side: int, shift: int) -> Tensor:
    """As `anysize.ops.windows.window_attention`."""
    depth = projected.shape[5]
    inputs = map(whole_vectors, (projected, padding, bias.transpose(1, 2)))
    return _Attend.apply(*inputs, (side, shift, depth**-0.5))[..., :depth].flatten(3).to(projected.dtype)
