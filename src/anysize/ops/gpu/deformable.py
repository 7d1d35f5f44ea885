"""Deformable attention. A program takes a block of queries, for one head of one image."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from anysize.geometry import Size

_VALUES_A_PROGRAM = 512


@triton.jit
def _taps(centre: tl.tensor, offset: tl.tensor, side: tl.tensor) -> tuple:
    """The cell before a point, and the next one's share. NaN and infinity read nothing, and spoil the share."""
    position = centre * side - 0.5 + offset
    floor = tl.floor(position)
    return tl.where((floor >= -1) & (floor < side), floor, -2.0).to(tl.int32), position - floor


@triton.jit
def _attend(
    values: tl.tensor,
    centres: tl.tensor,
    offsets: tl.tensor,
    shares: tl.tensor,
    out: tl.tensor,
    d_values: tl.tensor,
    d_offsets: tl.tensor,
    d_shares: tl.tensor,
    starts: tl.tuple,
    heights: tl.tuple,
    widths: tl.tuple,
    tokens: tl.tensor,
    queries: tl.tensor,
    HEADS: tl.constexpr,
    DEPTH: tl.constexpr,
    POINTS: tl.constexpr,
    LEVELS: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
    BACKWARD: tl.constexpr,
) -> None:
    """Fill `out` or, if BACKWARD, read its gradient there and fill the three others. `d_values` starts as zeros."""
    program, blocks = tl.program_id(0).to(tl.int64), (queries + ROWS - 1) // ROWS
    head, image = program % HEADS, program // HEADS // blocks
    query, lane = program // HEADS % blocks * ROWS + tl.arange(0, ROWS), tl.arange(0, LANES)
    live = query < queries
    filled = live[:, None] & (lane < DEPTH)[None, :]
    reader = (image * queries + query) * HEADS + head
    own = reader[:, None] * DEPTH + lane[None, :]
    centre_x, centre_y = tl.load(centres + 2 * query, live, 0.0), tl.load(centres + 2 * query + 1, live, 0.0)
    mixed = tl.zeros((ROWS, LANES), tl.float32)
    if BACKWARD:
        gradient = tl.load(out + own, filled, 0.0)
    for level in tl.static_range(LEVELS):
        start, height, width = starts[level], heights[level], widths[level]
        for point in range(POINTS):
            sample = (reader * LEVELS + level) * POINTS + point
            share = tl.load(shares + sample, live, 0.0)
            left, across = _taps(centre_x, tl.load(offsets + 2 * sample, live, 0.0), width)
            top, down = _taps(centre_y, tl.load(offsets + 2 * sample + 1, live, 0.0), height)
            d_share = tl.zeros((ROWS,), tl.float32)
            d_across = tl.zeros((ROWS,), tl.float32)
            d_down = tl.zeros((ROWS,), tl.float32)
            for corner in tl.static_range(4):
                row, column = top + corner // 2, left + corner % 2
                row_weight = down if corner // 2 == 1 else 1 - down
                column_weight = across if corner % 2 == 1 else 1 - across
                exists = filled & ((row >= 0) & (row < height) & (column >= 0) & (column < width))[:, None]
                token = image * tokens + start + row * width + column
                place = (token * HEADS + head)[:, None] * DEPTH + lane[None, :]
                value, weight = tl.load(values + place, exists, 0.0), (share * row_weight * column_weight)[:, None]
                if BACKWARD:
                    tl.atomic_add(d_values + place, weight * gradient, exists, sem="relaxed")
                    pull = tl.sum(value * gradient, 1)
                    d_share += row_weight * column_weight * pull
                    d_across += (corner % 2 * 2 - 1) * row_weight * pull
                    d_down += (corner // 2 * 2 - 1) * column_weight * pull
                else:
                    mixed += weight * value
            if BACKWARD:
                tl.store(d_shares + sample, d_share, live)
                tl.store(d_offsets + 2 * sample, share * d_across, live)
                tl.store(d_offsets + 2 * sample + 1, share * d_down, live)
    if not BACKWARD:
        tl.store(out + own, mixed, filled)


def _launch(inputs: Sequence[Tensor], sizes: Sequence[Size], out: Tensor, gradients: Sequence[Tensor] = ()) -> None:
    images, tokens, heads, depth = inputs[0].shape
    _, queries, _, levels, points, _ = inputs[2].shape
    lanes = triton.next_power_of_2(depth)
    rows = max(_VALUES_A_PROGRAM // lanes, 1)
    # Sizes go by value: copying them to the device would stall it, and cannot be part of a CUDA graph.
    starts = tuple(accumulate((height * width for height, width in sizes[:-1]), initial=0))
    with torch.cuda.device_of(out):
        _attend[(images * triton.cdiv(queries, rows) * heads,)](
            *(*inputs, out, *(gradients or [out] * 3), starts, *zip(*sizes, strict=True), tokens, queries),
            *(heads, depth, points, levels, rows, lanes, bool(gradients)),
        )


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sizes: Sequence[Size], *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*inputs)
        ctx.sizes, (values, _, offsets, _) = sizes, inputs
        out = values.new_empty(*offsets.shape[:3], values.shape[3])
        _launch(inputs, sizes, out)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        values, _, offsets, shares = inputs = ctx.saved_tensors
        gradients = torch.zeros_like(values), torch.empty_like(offsets), torch.empty_like(shares)
        _launch(inputs, ctx.sizes, d_out.contiguous(), gradients)
        return None, gradients[0], None, *gradients[1:]


def attend(values: Tensor, sizes: Sequence[Size], centres: Tensor, offsets: Tensor, logits: Tensor) -> Tensor:
    """As `anysize.ops.deformable.deformable_attention`."""
    inputs = (value.float().contiguous() for value in (values, centres, offsets, logits.softmax(dim=3)))
    return _Attend.apply(sizes, *inputs).flatten(2)
