"""Triton kernels for deformable attention and Mask2Former's class scores. `Kernels` imports them on first use.

A name that starts with `d_` is a gradient. A tap is one of the two cells that interpolation reads along an axis.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from anysize.geometry import Size, Window

_VALUES_PER_PROGRAM = 512
_PIXELS, _QUERY_BLOCK, _MAX_CLASS_BLOCK = 32, 16, 256
"""The block sizes of `_scores_kernel`. With eight warps and one stage, it compiles without spilling registers."""
_GEOMETRY = ["full_height", "full_width", "top", "left", "height", "width", "plane_step", "row_step"]
"""These arguments change with every window, and must not cause a new compilation."""


@triton.jit
def _find_sample_taps(centre: tl.tensor, offset: tl.tensor, side: tl.tensor) -> tuple:
    """Return the cell before a point and the next one's weight. A NaN or infinite point reads no cell."""
    position = centre * side - 0.5 + offset
    floor = tl.floor(position)
    return tl.where((floor >= -1) & (floor < side), floor, -2.0).to(tl.int32), position - floor


@triton.jit
def _deformable_kernel(
    values: tl.tensor,
    centres: tl.tensor,
    offsets: tl.tensor,
    attentions: tl.tensor,
    out: tl.tensor,
    d_values: tl.tensor,
    d_offsets: tl.tensor,
    d_attentions: tl.tensor,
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
    """Compute deformable attention into `out`. Each program computes ROWS queries, for one head of one image.

    If BACKWARD, `out` contains the output's gradient, and the `d_` tensors are filled. `d_values` must start as zeros.
    """
    program, blocks = tl.program_id(0).to(tl.int64), (queries + ROWS - 1) // ROWS
    head, image = program % HEADS, program // HEADS // blocks
    query, lane = program // HEADS % blocks * ROWS + tl.arange(0, ROWS), tl.arange(0, LANES)
    is_query = query < queries
    is_element = is_query[:, None] & (lane < DEPTH)[None, :]
    query_head = (image * queries + query) * HEADS + head
    out_index = query_head[:, None] * DEPTH + lane[None, :]
    centre_x, centre_y = tl.load(centres + 2 * query, is_query, 0.0), tl.load(centres + 2 * query + 1, is_query, 0.0)
    attended = tl.zeros((ROWS, LANES), tl.float32)
    if BACKWARD:
        gradient = tl.load(out + out_index, is_element, 0.0)
    for level in tl.static_range(LEVELS):
        start, height, width = starts[level], heights[level], widths[level]
        for point in range(POINTS):
            sample = (query_head * LEVELS + level) * POINTS + point
            attention = tl.load(attentions + sample, is_query, 0.0)
            left, x_fraction = _find_sample_taps(centre_x, tl.load(offsets + 2 * sample, is_query, 0.0), width)
            top, y_fraction = _find_sample_taps(centre_y, tl.load(offsets + 2 * sample + 1, is_query, 0.0), height)
            d_attention = tl.zeros((ROWS,), tl.float32)
            d_x = tl.zeros((ROWS,), tl.float32)
            d_y = tl.zeros((ROWS,), tl.float32)
            for corner in tl.static_range(4):
                row, column = top + corner // 2, left + corner % 2
                row_weight = y_fraction if corner // 2 == 1 else 1 - y_fraction
                column_weight = x_fraction if corner % 2 == 1 else 1 - x_fraction
                on_map = is_element & ((row >= 0) & (row < height) & (column >= 0) & (column < width))[:, None]
                token = image * tokens + start + row * width + column
                index = (token * HEADS + head)[:, None] * DEPTH + lane[None, :]
                value, weight = tl.load(values + index, on_map, 0.0), (attention * row_weight * column_weight)[:, None]
                if BACKWARD:
                    tl.atomic_add(d_values + index, weight * gradient, on_map, sem="relaxed")
                    d_weight = tl.sum(value * gradient, 1)
                    d_attention += row_weight * column_weight * d_weight
                    d_x += (corner % 2 * 2 - 1) * row_weight * d_weight
                    d_y += (corner // 2 * 2 - 1) * column_weight * d_weight
                else:
                    attended += weight * value
            if BACKWARD:
                tl.store(d_attentions + sample, d_attention, is_query)
                tl.store(d_offsets + 2 * sample, attention * d_x, is_query)
                tl.store(d_offsets + 2 * sample + 1, attention * d_y, is_query)
    if not BACKWARD:
        tl.store(out + out_index, attended, is_element)


def _launch_deformable(
    inputs: Sequence[Tensor], sizes: Sequence[Size], out: Tensor, gradients: Sequence[Tensor] = ()
) -> None:
    images, tokens, heads, depth = inputs[0].shape
    _, queries, _, levels, points, _ = inputs[2].shape
    lanes = triton.next_power_of_2(depth)
    rows = max(_VALUES_PER_PROGRAM // lanes, 1)
    # Sizes are passed by value: copying a tensor of them would stall the device, and cannot be part of a CUDA graph.
    starts = tuple(accumulate((height * width for height, width in sizes[:-1]), initial=0))
    with torch.cuda.device_of(out):
        _deformable_kernel[(images * triton.cdiv(queries, rows) * heads,)](
            *(*inputs, out, *(gradients or [out] * 3), starts, *zip(*sizes, strict=True), tokens, queries),
            *(heads, depth, points, levels, rows, lanes, bool(gradients)),
        )


class _DeformableAttentionOnGpu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sizes: Sequence[Size], *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*inputs)
        ctx.sizes, (values, _, offsets, _) = sizes, inputs
        out = values.new_empty(*offsets.shape[:3], values.shape[3])
        _launch_deformable(inputs, sizes, out)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        values, _, offsets, attentions = inputs = ctx.saved_tensors
        gradients = torch.zeros_like(values), torch.empty_like(offsets), torch.empty_like(attentions)
        _launch_deformable(inputs, ctx.sizes, d_out.contiguous(), gradients)
        return None, gradients[0], None, *gradients[1:]


def deformable_attention(
    values: Tensor, sizes: Sequence[Size], centres: Tensor, offsets: Tensor, logits: Tensor
) -> Tensor:
    """Compute `anysize.ops.transformer.deformable_attention`."""
    inputs = (value.float().contiguous() for value in (values, centres, offsets, logits.float().softmax(dim=3)))
    return _DeformableAttentionOnGpu.apply(sizes, *inputs).flatten(2)


@triton.jit
def _find_resize_taps(index: tl.tensor, source: tl.tensor, target: tl.tensor) -> tuple:
    """Return the source cells before and after a target pixel's centre, and the second's weight, using integers."""
    # The source position is numerator / (2 * target).
    numerator = tl.maximum((2 * index + 1) * source - target, 0)
    before = tl.minimum(numerator // (2 * target), source - 1)
    return before, tl.minimum(before + 1, source - 1), (numerator % (2 * target)).to(tl.float32) / (2 * target)


@triton.jit(do_not_specialize=_GEOMETRY)
def _scores_kernel(
    probabilities: tl.tensor,
    masks: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    mask_height: tl.tensor,
    mask_width: tl.tensor,
    full_height: tl.tensor,
    full_width: tl.tensor,
    top: tl.tensor,
    left: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    plane_step: tl.tensor,
    row_step: tl.tensor,
    QUERIES: tl.constexpr,
    CLASSES: tl.constexpr,
    PIXELS: tl.constexpr,
    QUERY_BLOCK: tl.constexpr,
    CLASS_BLOCK: tl.constexpr,
    BEST: tl.constexpr,
) -> None:
    """Compute Mask2Former's class scores. Each program computes PIXELS consecutive pixels of the window.

    The scores times `weights` are added to `out` (K, h, w). If BEST, `out` (2, h, w) gets their max and argmax instead.
    """
    pixel = tl.program_id(0).to(tl.int64) * PIXELS + tl.arange(0, PIXELS)
    row, column = pixel // width, pixel % width
    is_pixel, address = row < height, out + row * row_step + column
    above, below, y_fraction = _find_resize_taps(top + row, mask_height, full_height)
    before, after, x_fraction = _find_resize_taps(left + column, mask_width, full_width)
    highest = tl.full((PIXELS,), float("-inf"), tl.float32)
    best_label = tl.zeros((PIXELS,), tl.float32)
    nan_or_zero = tl.zeros((PIXELS,), tl.float32)
    for first_class in range(0, CLASSES, CLASS_BLOCK):
        label = (first_class + tl.arange(0, CLASS_BLOCK)).to(tl.int64)
        scores = tl.zeros((CLASS_BLOCK, PIXELS), tl.float32)
        for first_query in range(0, QUERIES, QUERY_BLOCK):
            query = (first_query + tl.arange(0, QUERY_BLOCK)).to(tl.int64)
            planes, is_query = masks + query[:, None] * mask_height * mask_width, (query < QUERIES)[:, None]
            upper = _lerp(planes + (above * mask_width)[None, :], before, after, x_fraction, is_query)
            lower = _lerp(planes + (below * mask_width)[None, :], before, after, x_fraction, is_query)
            sigmoids = 1 / (1 + tl.exp(y_fraction[None, :] * (upper - lower) - upper))
            in_block = (label < CLASSES)[:, None] & (query < QUERIES)[None, :]
            block = tl.load(probabilities + query[None, :] * CLASSES + label[:, None], in_block, 0.0)
            scores = tl.dot(block, sigmoids, scores, input_precision="ieee")
        if BEST:
            nan_or_zero += tl.sum(scores * 0, 0)  # Comparisons ignore NaN, so it is propagated separately.
            scores = tl.where((label < CLASSES)[:, None], scores, float("-inf"))
            peak = tl.max(scores, 0)
            first = tl.min(tl.where(scores == peak[None, :], label[:, None], CLASSES - 1), 0)
            best_label = tl.where(peak > highest, first.to(tl.float32), best_label)
            highest = tl.where(peak > highest, peak, highest)
        else:
            addresses = address[None, :] + label[:, None] * plane_step
            valid = (label < CLASSES)[:, None] & is_pixel[None, :]
            tl.store(addresses, tl.load(addresses, valid) + scores * tl.load(weights + pixel, is_pixel)[None, :], valid)
    if BEST:
        tl.store(address, highest + nan_or_zero, is_pixel)
        tl.store(address + plane_step, best_label, is_pixel)


@triton.jit
def _lerp(rows: tl.tensor, before: tl.tensor, after: tl.tensor, fraction: tl.tensor, is_query: tl.tensor) -> tl.tensor:
    start = tl.load(rows + before[None, :], is_query, 0.0)
    return start + fraction[None, :] * (tl.load(rows + after[None, :], is_query, 0.0) - start)


def _launch_scores(
    probabilities: Tensor, masks: Tensor, size: Size, window: Window, weights: Tensor | None, out: Tensor
) -> None:
    queries, classes = probabilities.shape
    inputs = (value.float().contiguous() for value in (probabilities, masks, out if weights is None else weights))
    geometry = map(int, (*size, window.top, window.left, *window.size, *out.stride()[:2]))
    class_block = min(max(triton.next_power_of_2(classes), 16), _MAX_CLASS_BLOCK)
    with torch.cuda.device_of(out):
        _scores_kernel[(triton.cdiv(int(window.area), _PIXELS),)](
            *(*inputs, out, *masks.shape[1:], *geometry),
            *(queries, classes, _PIXELS, _QUERY_BLOCK, class_block, weights is None),
            num_warps=8,
            num_stages=1,
        )


def add_scores(
    probabilities: Tensor, masks: Tensor, size: Size, window: Window, weights: Tensor, total: Tensor
) -> Tensor:
    """Compute `anysize.ops.transformer.add_scores`. The rows of `total` must be contiguous."""
    _launch_scores(probabilities, masks, size, window, weights, total)
    return total


def best_scores(probabilities: Tensor, masks: Tensor, size: Size, window: Window) -> tuple[Tensor, Tensor]:
    """Compute `anysize.ops.transformer.best_scores`."""
    out = masks.new_empty(2, *window.size, dtype=torch.float32)
    _launch_scores(probabilities, masks, size, window, None, out)
    return out[0], out[1].int()
