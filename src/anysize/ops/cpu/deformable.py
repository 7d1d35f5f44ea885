"""Deformable attention on values (N, heads, T, D): a sample is four whole rows, and a head's rows share the cache."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from anysize.geometry import Size
from anysize.ops.cpu.launch import kernel, whole_vectors
from anysize.ops.cpu.vectors import LANES, exp, helper, if_above, load, splat, store, total

_INPUTS = "f4[:, :, :, ::1], f4[:, ::1], f4[:, ::1], f4[:, :, :, :, ::1], f4[:, :, :, ::1]"
_SHARE, _ACROSS, _DOWN, _TOKEN, _EXISTS, _WEIGHT, _ROWS = 0, 1, 2, 3, 7, 11, 15
"""The rows of a table with a column for each sample. The last three have a row for each corner, in reading order."""
_ROUNDER = 1.5 * 2**23
"""Adding this and taking it off again rounds a float32 to an integer."""


@helper
def _taps(centre: Any, offset: Any, side: Any) -> tuple:
    """Along one axis: the cells before and after a point, whether each exists (0 or 1), and the latter's share."""
    position = centre * side - 0.5 + offset
    # NaN and infinity index no cell, and spoil the result through the share.
    near = if_above(position, -2, if_above(position, side, side, position), -2)
    cell = near + _ROUNDER - _ROUNDER
    cell = if_above(cell, near, cell - 1, cell)
    before, after = (
        if_above(cell, -1, if_above(side, cell, 1, 0), 0),
        if_above(cell, -2, if_above(side - 1, cell, 1, 0), 0),
    )
    return (cell * before, (cell + 1) * after), (before, after), near - cell + position * 0


@helper
def _tabulate(
    levels: Any, centres: Any, offsets: Any, logits: Any, image: int, query: int, head: int, table: Any
) -> None:
    samples, highest, mass = logits.shape[3], logits[image, query, head, 0], splat(0)
    for sample in range(samples):
        highest = max(highest, logits[image, query, head, sample])
        table[_SHARE, sample] = logits[image, query, head, sample]
        table[_ACROSS, sample] = offsets[image, query, head, sample, 0]
        table[_DOWN, sample] = offsets[image, query, head, sample, 1]
    for lane in range(0, samples, LANES):
        # Lanes past the last sample have a width of 0.
        share = if_above(load(levels, (2, lane)), 0, exp(load(table, (_SHARE, lane)) - highest), 0)
        store(table, (_SHARE, lane), share)
        mass += share
    for lane in range(0, samples, LANES):
        start, height, width = load(levels, (0, lane)), load(levels, (1, lane)), load(levels, (2, lane))
        columns, in_width, across = _taps(centres[query, 0], load(table, (_ACROSS, lane)), width)
        rows, in_height, down = _taps(centres[query, 1], load(table, (_DOWN, lane)), height)
        share = load(table, (_SHARE, lane)) / total(mass)
        store(table, (_SHARE, lane), share)
        store(table, (_ACROSS, lane), across)
        store(table, (_DOWN, lane), down)
        for corner in range(4):
            y, x = corner >> 1, corner & 1
            exists = in_height[y] * in_width[x]
            store(table, (_TOKEN + corner, lane), start + rows[y] * width + columns[x])
            store(table, (_EXISTS + corner, lane), exists)
            store(
                table,
                (_WEIGHT + corner, lane),
                exists * share * (down if y else 1 - down) * (across if x else 1 - across),
            )


@kernel(f"{_INPUTS}, f4[:, :, :, ::1]")
def _forward(
    first: int, last: int, values: Any, levels: Any, centres: Any, offsets: Any, logits: Any, out: Any
) -> None:
    """A piece is one query of one image."""
    _, queries, heads, samples = logits.shape
    table = np.zeros((_ROWS, levels.shape[1]), np.float32)
    for head in range(heads):
        for piece in range(first, last):
            image, query = divmod(piece, queries)
            _tabulate(levels, centres, offsets, logits, image, query, head, table)
            for lane in range(0, values.shape[3], LANES):
                mixed = splat(0)
                for sample in range(samples):
                    part = table[_WEIGHT, sample] * load(values, (image, head, int(table[_TOKEN, sample]), lane))
                    for corner in range(1, 4):
                        place = image, head, int(table[_TOKEN + corner, sample]), lane
                        part += table[_WEIGHT + corner, sample] * load(values, place)
                    mixed += part
                store(out, (image, query, head, lane), mixed)


@helper
def _corner(values: Any, table: Any, corner: int, sample: int, image: int, head: int, lane: int) -> Any:
    return table[_EXISTS + corner, sample] * load(values, (image, head, int(table[_TOKEN + corner, sample]), lane))


@kernel(f"{_INPUTS}, f4[:, :, :, ::1], f4[:, :, :, ::1], f4[:, :, :, :, ::1], f4[:, :, :, ::1]")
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
    """A piece is one head of one image: all of its queries add to the same values."""
    _, queries, heads, samples = logits.shape
    table, d_shares = np.zeros((_ROWS, levels.shape[1]), np.float32), np.zeros(samples, np.float32)
    for piece in range(first, last):
        image, head = divmod(piece, heads)
        for query in range(queries):
            _tabulate(levels, centres, offsets, logits, image, query, head, table)
            mean = np.float32(0)
            for sample in range(samples):
                share, across, down = table[_SHARE, sample], table[_ACROSS, sample], table[_DOWN, sample]
                d_share = d_across = d_down = splat(0)
                for lane in range(0, values.shape[3], LANES):
                    gradient = load(d_out, (image, query, head, lane))
                    upper = _corner(values, table, 0, sample, image, head, lane)
                    upper_slope = _corner(values, table, 1, sample, image, head, lane) - upper
                    lower = _corner(values, table, 2, sample, image, head, lane)
                    lower_slope = _corner(values, table, 3, sample, image, head, lane) - lower
                    upper += across * upper_slope
                    fall = lower + across * lower_slope - upper
                    d_share += gradient * (upper + down * fall)
                    d_across += gradient * (upper_slope + down * (lower_slope - upper_slope))
                    d_down += gradient * fall
                    for corner in range(4):
                        place = image, head, int(table[_TOKEN + corner, sample]), lane
                        store(d_values, place, load(d_values, place) + table[_WEIGHT + corner, sample] * gradient)
                d_offsets[image, query, head, sample, 0] = share * total(d_across)
                d_offsets[image, query, head, sample, 1] = share * total(d_down)
                d_shares[sample] = total(d_share)
                mean += share * d_shares[sample]
            for sample in range(samples):
                d_logits[image, query, head, sample] = table[_SHARE, sample] * (d_shares[sample] - mean)


class _Attend(torch.autograd.Function):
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
        d_values, d_offsets, d_logits = torch.zeros_like(values), torch.empty_like(offsets), torch.empty_like(logits)
        _backward(len(values) * values.shape[1], *inputs, d_out.contiguous(), d_values, d_offsets, d_logits)
        return d_values, None, None, d_offsets, d_logits


def attend(values: Tensor, sizes: Sequence[Size], centres: Tensor, offsets: Tensor, logits: Tensor) -> Tensor:
    """As `anysize.ops.deformable.deformable_attention`. Tokens are counted in float32, so T is at most 2 ** 24."""
    starts = np.cumsum([0, *(height * width for height, width in sizes[:-1])])
    # For each sample of a query: the first token, the height and the width of its level.
    levels = whole_vectors(torch.from_numpy(np.column_stack([starts, sizes]).repeat(offsets.shape[4], axis=0)).T)
    inputs = (value.float().contiguous() for value in (centres, offsets.flatten(3, 4), logits.flatten(3)))
    mixed = _Attend.apply(whole_vectors(values.transpose(1, 2)), levels, *inputs)
    return mixed[..., : values.shape[3]].flatten(2)
