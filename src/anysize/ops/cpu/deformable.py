"""Multi-scale deformable attention, which adds up each bilinear sample as it is read and stores none of them.

Values are laid out as (N, heads, T, D), so a sample reads four contiguous rows and one head's rows share the cache.
`levels` (3, samples) contains the first token, the height and the width of the pyramid level of each sample of a query.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from anysize.geometry import Size
from anysize.ops.cpu.runtime import choose_dtype, kernel
from anysize.ops.cpu.vectors import LANES, exp, helper, if_greater, load, pad_lanes, splat, store, sum_lanes, to_float

_INPUTS = "fx[:, :, :, ::1], f4[:, ::1], f4[:, ::1], fx[:, :, :, :, ::1], fx[:, :, :, ::1]"
_ATTENTION, _X, _Y, _TOKEN, _EXISTS, _WEIGHT, _TABLE_ROWS = 0, 1, 2, 3, 7, 11, 15
"""The layout of `table`, which has a column for each sample of one query and head.

Its rows are the attention weight, the fractional x and y, and then four rows each, one per bilinear corner, for the
token index, whether that token is on the map, and its total weight.
"""
_ROUNDER = 1.5 * 2**23
"""Adding and then subtracting this rounds a float32 to an integer."""


@helper
def _find_taps(centre: Any, offset: Any, side: Any) -> tuple:
    """Return the two cells around a point on one axis, whether each is on the map (0 or 1), and the second's weight."""
    position = centre * side - 0.5 + offset
    # A NaN or infinite position reads no cell, but `position * 0` below makes its weight, and so the result, NaN.
    clamped = if_greater(position, -2, if_greater(position, side, side, position), -2)
    cell = clamped + _ROUNDER - _ROUNDER
    cell = if_greater(cell, clamped, cell - 1, cell)
    has_before = if_greater(cell, -1, if_greater(side, cell, 1, 0), 0)
    has_after = if_greater(cell, -2, if_greater(side - 1, cell, 1, 0), 0)
    return (cell * has_before, (cell + 1) * has_after), (has_before, has_after), clamped - cell + position * 0


@helper
def _fill_table(
    levels: Any, centres: Any, offsets: Any, logits: Any, image: int, query: int, head: int, table: Any
) -> None:
    """Fill `table` for one query and head."""
    samples, highest, denominator = logits.shape[3], to_float(logits[image, query, head, 0]), splat(0)
    for sample in range(samples):
        logit = to_float(logits[image, query, head, sample])
        highest = max(highest, logit)
        table[_ATTENTION, sample] = logit
        table[_X, sample] = to_float(offsets[image, query, head, sample, 0])
        table[_Y, sample] = to_float(offsets[image, query, head, sample, 1])
    for lane in range(0, samples, LANES):
        # Lanes past the last sample have a width of 0.
        attention = if_greater(load(levels, (2, lane)), 0, exp(load(table, (_ATTENTION, lane)) - highest), 0)
        store(table, (_ATTENTION, lane), attention)
        denominator += attention
    for lane in range(0, samples, LANES):
        start, height, width = load(levels, (0, lane)), load(levels, (1, lane)), load(levels, (2, lane))
        columns, column_exists, x_fraction = _find_taps(centres[query, 0], load(table, (_X, lane)), width)
        rows, row_exists, y_fraction = _find_taps(centres[query, 1], load(table, (_Y, lane)), height)
        attention = load(table, (_ATTENTION, lane)) / sum_lanes(denominator)
        store(table, (_ATTENTION, lane), attention)
        store(table, (_X, lane), x_fraction)
        store(table, (_Y, lane), y_fraction)
        for corner in range(4):
            y, x = corner >> 1, corner & 1
            exists = row_exists[y] * column_exists[x]
            store(table, (_TOKEN + corner, lane), start + rows[y] * width + columns[x])
            store(table, (_EXISTS + corner, lane), exists)
            weight = exists * attention * (y_fraction if y else 1 - y_fraction) * (x_fraction if x else 1 - x_fraction)
            store(table, (_WEIGHT + corner, lane), weight)


@kernel(f"{_INPUTS}, fx[:, :, :, ::1]")
def _forward(
    first: int, last: int, values: Any, levels: Any, centres: Any, offsets: Any, logits: Any, out: Any
) -> None:
    """Fill `out` (N, Q, heads, D). A work item is one query of one image."""
    _, queries, heads, samples = logits.shape
    table = np.zeros((_TABLE_ROWS, levels.shape[1]), np.float32)
    for head in range(heads):
        for item in range(first, last):
            image, query = divmod(item, queries)
            _fill_table(levels, centres, offsets, logits, image, query, head, table)
            for lane in range(0, values.shape[3], LANES):
                attended = splat(0)
                for sample in range(samples):
                    part = table[_WEIGHT, sample] * load(values, (image, head, int(table[_TOKEN, sample]), lane))
                    for corner in range(1, 4):
                        index = image, head, int(table[_TOKEN + corner, sample]), lane
                        part += table[_WEIGHT + corner, sample] * load(values, index)
                    attended += part
                store(out, (image, query, head, lane), attended)


@helper
def _load_corner(values: Any, table: Any, corner: int, sample: int, image: int, head: int, lane: int) -> Any:
    return table[_EXISTS + corner, sample] * load(values, (image, head, int(table[_TOKEN + corner, sample]), lane))


@kernel(f"{_INPUTS}, fx[:, :, :, ::1], f4[:, :, :, ::1], f4[:, :, :, :, ::1], f4[:, :, :, ::1]")
def _backward(
    first: int,
    last: int,
    values: Any,
    levels: Any,
    centres: Any,
    offsets: Any,
    logits: Any,
    d_out: Any,
    d_values: Any,
    d_offsets: Any,
    d_logits: Any,
) -> None:
    """Fill the gradients. A work item is one head of one image, since all of its queries add to the same `d_values`."""
    _, queries, heads, samples = logits.shape
    table, d_attentions = np.zeros((_TABLE_ROWS, levels.shape[1]), np.float32), np.zeros(samples, np.float32)
    for item in range(first, last):
        image, head = divmod(item, heads)
        for query in range(queries):
            _fill_table(levels, centres, offsets, logits, image, query, head, table)
            mean = np.float32(0)
            for sample in range(samples):
                attention, x_fraction, y_fraction = table[_ATTENTION, sample], table[_X, sample], table[_Y, sample]
                d_attention = d_x = d_y = splat(0)
                for lane in range(0, values.shape[3], LANES):
                    gradient = load(d_out, (image, query, head, lane))
                    upper = _load_corner(values, table, 0, sample, image, head, lane)
                    upper_slope = _load_corner(values, table, 1, sample, image, head, lane) - upper
                    lower = _load_corner(values, table, 2, sample, image, head, lane)
                    lower_slope = _load_corner(values, table, 3, sample, image, head, lane) - lower
                    upper += x_fraction * upper_slope
                    y_slope = lower + x_fraction * lower_slope - upper
                    d_attention += gradient * (upper + y_fraction * y_slope)
                    d_x += gradient * (upper_slope + y_fraction * (lower_slope - upper_slope))
                    d_y += gradient * y_slope
                    for corner in range(4):
                        index = image, head, int(table[_TOKEN + corner, sample]), lane
                        store(d_values, index, load(d_values, index) + table[_WEIGHT + corner, sample] * gradient)
                d_offsets[image, query, head, sample, 0] = attention * sum_lanes(d_x)
                d_offsets[image, query, head, sample, 1] = attention * sum_lanes(d_y)
                d_attentions[sample] = sum_lanes(d_attention)
                mean += attention * d_attentions[sample]
            for sample in range(samples):
                d_logits[image, query, head, sample] = table[_ATTENTION, sample] * (d_attentions[sample] - mean)


class _DeformableAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, levels: Tensor, centres: Tensor, offsets: Tensor, logits: Tensor) -> Tensor:
        ctx.save_for_backward(values, levels, centres, offsets, logits)
        out = values.new_empty(*logits.shape[:3], values.shape[3])
        _forward(len(out) * out.shape[1], values, levels, centres, offsets, logits, out)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        values, _, _, offsets, logits = inputs = ctx.saved_tensors
        # Many queries add to one value's gradient, which needs float32. Autograd rounds it to the input's type.
        d_values, d_offsets, d_logits = (torch.zeros(value.shape) for value in (values, offsets, logits))
        _backward(len(values) * values.shape[1], *inputs, d_out.contiguous(), d_values, d_offsets, d_logits)
        return d_values, None, None, d_offsets, d_logits


def deformable_attention(
    values: Tensor, sizes: Sequence[Size], centres: Tensor, offsets: Tensor, logits: Tensor
) -> Tensor:
    """Compute `anysize.ops.transformer.deformable_attention`, for at most 2 ** 24 tokens."""
    starts = np.cumsum([0, *(height * width for height, width in sizes[:-1])])
    levels = pad_lanes(torch.from_numpy(np.column_stack([starts, sizes]).repeat(offsets.shape[4], axis=0)).T)
    dtype = choose_dtype(values, offsets, logits)
    samples = (value.to(dtype).contiguous() for value in (offsets.flatten(3, 4), logits.flatten(3)))
    padded = pad_lanes(values.transpose(1, 2), dtype)
    attended = _DeformableAttention.apply(padded, levels, centres.float().contiguous(), *samples)
    return attended[..., : values.shape[3]].flatten(2)
