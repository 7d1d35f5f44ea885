"""Enlarging query masks, their sigmoid, their sum by class and the best class. A program takes a run of pixels."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from anysize.geometry import Size, Window

_PIXELS, _QUERIES_AT_ONCE, _MOST_CLASSES_AT_ONCE = 32, 16, 256
"""With eight warps and one stage, these compile without spilling registers."""
_GEOMETRY = ["full_height", "full_width", "top", "left", "height", "width", "plane_step", "row_step"]


@triton.jit
def _taps(index: tl.tensor, source: tl.tensor, target: tl.tensor) -> tuple:
    """The cell before a pixel's centre, the one after it, and the latter's share. Integers keep it exact."""
    halves = tl.maximum((2 * index + 1) * source - target, 0)
    before = tl.minimum(halves // (2 * target), source - 1)
    return before, tl.minimum(before + 1, source - 1), (halves % (2 * target)).to(tl.float32) / (2 * target)


@triton.jit(do_not_specialize=_GEOMETRY)
def _combine(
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
    """Add the weighted scores to `out` (K, h, w) or, if BEST, fill `out` (2, h, w) with the best score and class."""
    pixel = tl.program_id(0).to(tl.int64) * PIXELS + tl.arange(0, PIXELS)
    row, column = pixel // width, pixel % width
    live, place = row < height, out + row * row_step + column
    above, below, down = _taps(top + row, mask_height, full_height)
    before, after, across = _taps(left + column, mask_width, full_width)
    highest = tl.full((PIXELS,), float("-inf"), tl.float32)
    winner = tl.zeros((PIXELS,), tl.float32)
    spoilt = tl.zeros((PIXELS,), tl.float32)
    for first_class in range(0, CLASSES, CLASS_BLOCK):
        kind = (first_class + tl.arange(0, CLASS_BLOCK)).to(tl.int64)
        scores = tl.zeros((CLASS_BLOCK, PIXELS), tl.float32)
        for first_query in range(0, QUERIES, QUERY_BLOCK):
            query = (first_query + tl.arange(0, QUERY_BLOCK)).to(tl.int64)
            planes, known = masks + query[:, None] * mask_height * mask_width, (query < QUERIES)[:, None]
            upper = _between(planes + (above * mask_width)[None, :], before, after, across, known)
            lower = _between(planes + (below * mask_width)[None, :], before, after, across, known)
            inside = 1 / (1 + tl.exp(down[None, :] * (upper - lower) - upper))
            wanted = (kind < CLASSES)[:, None] & (query < QUERIES)[None, :]
            shares = tl.load(probabilities + query[None, :] * CLASSES + kind[:, None], wanted, 0.0)
            scores = tl.dot(shares, inside, scores, input_precision="ieee")
        if BEST:
            spoilt += tl.sum(scores * 0, 0)  # NaN wins no comparison, and must not be lost
            scores = tl.where((kind < CLASSES)[:, None], scores, float("-inf"))
            peak = tl.max(scores, 0)
            first = tl.min(tl.where(scores == peak[None, :], kind[:, None], CLASSES - 1), 0)
            winner = tl.where(peak > highest, first.to(tl.float32), winner)
            highest = tl.where(peak > highest, peak, highest)
        else:
            places, kept = place[None, :] + kind[:, None] * plane_step, (kind < CLASSES)[:, None] & live[None, :]
            tl.store(places, tl.load(places, kept) + scores * tl.load(weights + pixel, live)[None, :], kept)
    if BEST:
        tl.store(place, highest + spoilt, live)
        tl.store(place + plane_step, winner, live)


@triton.jit
def _between(rows: tl.tensor, before: tl.tensor, after: tl.tensor, share: tl.tensor, known: tl.tensor) -> tl.tensor:
    start = tl.load(rows + before[None, :], known, 0.0)
    return start + share[None, :] * (tl.load(rows + after[None, :], known, 0.0) - start)


def _launch(
    probabilities: Tensor, masks: Tensor, size: Size, window: Window, weights: Tensor | None, out: Tensor
) -> None:
    queries, classes = probabilities.shape
    inputs = (value.float().contiguous() for value in (probabilities, masks, out if weights is None else weights))
    geometry = map(int, (*size, window.top, window.left, *window.size, *out.stride()[:2]))
    class_block = min(max(triton.next_power_of_2(classes), 16), _MOST_CLASSES_AT_ONCE)
    with torch.cuda.device_of(out):
        _combine[(triton.cdiv(int(window.area), _PIXELS),)](
            *(*inputs, out, *masks.shape[1:], *geometry),
            *(queries, classes, _PIXELS, _QUERIES_AT_ONCE, class_block, weights is None),
            num_warps=8,
            num_stages=1,
        )


def add_scores(
    probabilities: Tensor, masks: Tensor, size: Size, window: Window, weights: Tensor, total: Tensor
) -> Tensor:
    """As `anysize.ops.queries.add_scores`. The rows of `total` must be contiguous."""
    _launch(probabilities, masks, size, window, weights, total)
    return total


def best_scores(probabilities: Tensor, masks: Tensor, size: Size, window: Window) -> tuple[Tensor, Tensor]:
    """As `anysize.ops.queries.best_scores`."""
    out = masks.new_empty(2, *window.size, dtype=torch.float32)
    _launch(probabilities, masks, size, window, None, out)
    return out[0], out[1].int()
