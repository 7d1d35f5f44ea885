"""Enlarging query masks, their sigmoid, their sum by class and the best class, on a few pixels at a time."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from anysize.geometry import Size, Window
from anysize.ops.cpu.launch import kernel
from anysize.ops.cpu.vectors import LANES, exp, helper, if_above, load, multiply, splat, store

_ROWS = 32
"""A piece of work is one vector of columns on this many rows."""


@helper
def _taps(index: int, source: int, target: int) -> tuple:
    """The cell before a pixel's centre, the one after it, and the latter's share."""
    position = min(max((index + 0.5) * source / target - 0.5, 0.0), source - 1.0)
    return int(position), min(int(position) + 1, source - 1), np.float32(position - int(position))


@helper
def _widen(masks: Any, row: int, cells: Any, shares: Any, out: Any) -> None:
    for query in range(len(masks)):
        for column in range(LANES):
            before = masks[query, row, cells[0, column]]
            out[query, column] = before + shares[column] * (masks[query, row, cells[1, column]] - before)


@helper
def _add(scores: Any, weights: Any, row: int, left: int, out: Any) -> None:
    for kind in range(len(scores)):
        if left + LANES <= out.shape[2]:
            place = kind, row, left
            store(out, place, load(out, place) + load(scores, (kind, 0)) * load(weights, (row, left)))
        else:
            for column in range(left, out.shape[2]):
                out[kind, row, column] += scores[kind, column - left] * weights[row, column]


@helper
def _keep_best(scores: Any, row: int, left: int, best: Any, out: Any) -> None:
    highest, winner, spoilt = splat(-np.inf), splat(0), splat(0)
    for kind in range(len(scores)):
        score = load(scores, (kind, 0))
        winner, highest = if_above(score, highest, kind, winner), if_above(score, highest, score, highest)
        spoilt += score * 0  # NaN wins no comparison, and must not be lost
    store(best, (0, 0), highest + spoilt)
    store(best, (1, 0), winner)
    for column in range(min(LANES, out.shape[2] - left)):
        out[0, row, left + column], out[1, row, left + column] = best[0, column], best[1, column]


@kernel("f4[:, ::1], f4[:, :, ::1], UniTuple(i8, 4), f4[:, ::1], f4[:, :, :]")
def _combine(first: int, last: int, by_class: Any, masks: Any, place: tuple, weights: Any, out: Any) -> None:
    """Add the weighted scores to `out` (K, h, w) or, if `weights` is empty, fill `out` (2, h, w) with the best."""
    (classes, queries), (full_height, full_width, window_top, window_left) = by_class.shape, place
    cells, across = np.zeros((2, LANES), np.uint32), np.zeros(LANES, np.float32)
    upper, lower = np.zeros((queries, LANES), np.float32), np.zeros((queries, LANES), np.float32)
    inside, scores = np.zeros((queries, LANES), np.float32), np.zeros((classes, LANES), np.float32)
    best = np.zeros((2, LANES), np.float32)
    for piece in range(first, last):
        band, stripe = divmod(piece, -(-out.shape[2] // LANES))
        left, upper_row, lower_row = stripe * LANES, -1, -1
        for column in range(LANES):
            taps = _taps(window_left + left + column, masks.shape[2], full_width)
            cells[0, column], cells[1, column], across[column] = taps
        for row in range(band * _ROWS, min((band + 1) * _ROWS, out.shape[1])):
            above, below, down = _taps(window_top + row, masks.shape[1], full_height)
            if above != upper_row:
                if above == lower_row:
                    upper, lower = lower, upper
                else:
                    _widen(masks, above, cells, across, upper)
                _widen(masks, below, cells, across, lower)
                upper_row, lower_row = above, below
            for query in range(queries):
                start = load(upper, (query, 0))
                store(inside, (query, 0), 1 / (1 + exp(down * (start - load(lower, (query, 0))) - start)))
            multiply(by_class, inside, scores)
            if weights.size:
                _add(scores, weights, row, left, out)
            else:
                _keep_best(scores, row, left, best, out)


def _run(probabilities: Tensor, masks: Tensor, size: Size, window: Window, weights: Tensor, out: Tensor) -> None:
    pieces = -(-window.height // _ROWS) * -(-window.width // LANES)
    by_class, masks, weights = (value.float().contiguous() for value in (probabilities.T, masks, weights))
    _combine(pieces, by_class, masks, tuple(map(int, (*size, window.top, window.left))), weights, out)


def add_scores(
    probabilities: Tensor, masks: Tensor, size: Size, window: Window, weights: Tensor, total: Tensor
) -> Tensor:
    """As `anysize.ops.queries.add_scores`. The rows of `total` must be contiguous."""
    _run(probabilities, masks, size, window, weights, total)
    return total


def best_scores(probabilities: Tensor, masks: Tensor, size: Size, window: Window) -> tuple[Tensor, Tensor]:
    """As `anysize.ops.queries.best_scores`."""
    out = masks.new_empty(2, *window.size, dtype=torch.float32)
    _run(probabilities, masks, size, window, out.new_empty(0, 0), out)
    return out[0], out[1].int()
