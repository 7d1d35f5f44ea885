"""Deformable attention with channels innermost: a sample is four whole rows of values."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from anysize.geometry import Size
from anysize.ops.cpu.launch import kernel, whole_vectors
from anysize.ops.cpu.vectors import LANES, exp, helper, load, splat, store, total

_INPUTS = "f4[:, :, :, ::1], i8[:, ::1], f4[:, ::1], f4[:, :, :, :, ::1], f4[:, :, :, ::1]"
_ZERO, _HALF, _ONE = np.float32(0), np.float32(0.5), np.float32(1)


@helper
def _softmax(logits: Any, image: int, query: int, head: int, shares: Any) -> None:
    samples = logits.shape[3]
    highest, mass = logits[image, query, head, 0], _ZERO
    for sample in range(samples):
        highest = max(highest, logits[image, query, head, sample])
        shares[sample] = logits[image, query, head, sample]
    for lane in range(0, samples, LANES):
        store(shares, (lane,), exp(load(shares, (lane,)) - highest))
    for sample in range(samples):
        mass += shares[sample]
    for lane in range(0, samples, LANES):
        store(shares, (lane,), load(shares, (lane,)) / mass)


@helper
def _taps(centre: Any, offset: Any, side: int) -> tuple:
    """Along one axis: the cells before and after a point, whether each exists (0 or 1), and the latter's share."""
    position = centre * np.float32(side) - _HALF + offset
    floor = np.floor(position)
    # NaN and infinity fail this test. They index nothing, and spoil the result through the share.
    cell = int(floor) if -1 <= floor < side else -2
    before, after = _ONE if cell >= 0 else _ZERO, _ONE if -1 <= cell < side - 1 else _ZERO
    return max(cell, 0), max(min(cell + 1, side - 1), 0), before, after, position - floor


@helper
def _corners(levels: Any, centres: Any, offsets: Any, image: int, query: int, head: int, sample: int) -> tuple:
    """A sample's four tokens in reading order, which of them exist, and its shares of the right and lower ones."""
    start, height, width = levels[sample, 0], levels[sample, 1], levels[sample, 2]
    x0, x1, left, right, across = _taps(centres[query, 0], offsets[image, query, head, sample, 0], width)
    y0, y1, upper, lower, down = _taps(centres[query, 1], offsets[image, query, head, sample, 1], height)
    above, below = start + y0 * width, start + y1 * width
    exist = upper * left, upper * right, lower * left, lower * right
    return (above + x0, above + x1, below + x0, below + x1), exist, across, down


@helper
def _weights(exist: tuple, across: Any, down: Any, share: Any) -> tuple:
    upper, lower, left = share * (_ONE - down), share * down, _ONE - across
    return exist[0] * upper * left, exist[1] * upper * across, exist[2] * lower * left, exist[3] * lower * across


@kernel(f"{_INPUTS}, f4[:, :, :, ::1]")
def _forward(
    first: int, last: int, values: Any, levels: Any, centres: Any, offsets: Any, logits: Any, out: Any
) -> None:
    """A piece is one query of one image."""
    _, queries, heads, samples = logits.shape
    shares = np.zeros(samples + LANES, np.float32)
    for piece in range(first, last):
        image, query = divmod(piece, queries)
        for head in range(heads):
            _softmax(logits, image, query, head, shares)
            for lane in range(0, values.shape[3], LANES):
                store(out, (image, query, head, lane), splat(0))
            for sample in range(samples):
                tokens, exist, across, down = _corners(levels, centres, offsets, image, query, head, sample)
                weights = _weights(exist, across, down, shares[sample])
                for lane in range(0, values.shape[3], LANES):
                    mixed = weights[0] * load(values, (image, tokens[0], head, lane))
                    for corner in range(1, 4):
                        mixed += weights[corner] * load(values, (image, tokens[corner], head, lane))
                    store(out, (image, query, head, lane), load(out, (image, query, head, lane)) + mixed)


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
    shares, d_shares = np.zeros(samples + LANES, np.float32), np.zeros(samples + LANES, np.float32)
    for piece in range(first, last):
        image, head = divmod(piece, heads)
        for query in range(queries):
            _softmax(logits, image, query, head, shares)
            mean = _ZERO
            for sample in range(samples):
                tokens, exist, across, down = _corners(levels, centres, offsets, image, query, head, sample)
                weights = _weights(exist, across, down, shares[sample])
                d_share = d_across = d_down = splat(0)
                for lane in range(0, values.shape[3], LANES):
                    gradient = load(d_out, (image, query, head, lane))
                    upper = exist[0] * load(values, (image, tokens[0], head, lane))
                    upper_slope = exist[1] * load(values, (image, tokens[1], head, lane)) - upper
                    lower = exist[2] * load(values, (image, tokens[2], head, lane))
                    lower_slope = exist[3] * load(values, (image, tokens[3], head, lane)) - lower
                    upper += across * upper_slope
                    fall = lower + across * lower_slope - upper
                    d_share += gradient * (upper + down * fall)
                    d_across += gradient * (upper_slope + down * (lower_slope - upper_slope))
                    d_down += gradient * fall
                    for corner in range(4):
                        place = image, tokens[corner], head, lane
                        store(d_values, place, load(d_values, place) + weights[corner] * gradient)
                d_offsets[image, query, head, sample, 0] = shares[sample] * total(d_across)
                d_offsets[image, query, head, sample, 1] = shares[sample] * total(d_down)
                d_shares[sample] = total(d_share)
                mean += shares[sample] * d_shares[sample]
            for sample in range(samples):
                d_logits[image, query, head, sample] = shares[sample] * (d_shares[sample] - mean)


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
        _backward(len(values) * values.shape[2], *inputs, d_out.contiguous(), d_values, d_offsets, d_logits)
        return d_values, None, None, d_offsets, d_logits


def attend(values: Tensor, sizes: Sequence[Size], centres: Tensor, offsets: Tensor, logits: Tensor) -> Tensor:
    """As `anysize.ops.deformable.deformable_attention`."""
    starts = np.cumsum([0, *(height * width for height, width in sizes[:-1])])
    # For each sample of a query: the first token, the height and the width of its level.
    levels = torch.from_numpy(np.column_stack([starts, sizes]).astype(np.int64).repeat(offsets.shape[4], axis=0))
    inputs = (value.float().contiguous() for value in (centres, offsets.flatten(3, 4), logits.flatten(3)))
    return _Attend.apply(whole_vectors(values), levels, *inputs)[..., : values.shape[3]].flatten(2)
