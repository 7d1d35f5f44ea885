"""Enlarging query masks, their sigmoid, their sum by class and the best class, on a few pixels at a time."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from anysize.geometry import Size, Window
from anysize.ops.cpu.launch import kernel
from anysize.ops.cpu.vectors import LANES, exp, helper, if_above, load, multiply, splat, store

_ROWS, _COLUMNS = 32, 4 * LANES
"""Of a piece of work."""


@helper
def _taps(index: int, source: int, target: int) -> tuple:
    """The cell before a pixel's centre, the one after it, and the latter's share."""
    position = min(max((index + 0.5) * source / target - 0.5, 0.0), source - 1.0)
    return int(position), min(int(position) + 1, source - 1), np.float32(position - int(position))


@helper
def _widen(masks: Any, row: int, cells: Any, shares: Any, out: Any) -> None:
    for query in range(len(masks)):
        for column in range(_COLUMNS):
            before = masks[query, row, cells[0, column]]
            out[query, column] = before + shares[column] * (masks[query, row, cells[1, column]] - before)


@helper
def _add(scores: Any, weights: Any, row: int, left: int, count: int, out: Any) -> None:
    whole = count - count % LANES
    for kind in range(len(scores)):
        for lane in range(0, whole, LANES):
            place = kind, row, left + lane
            store(out, place, load(out, place) + load(scores, (kind, lane)) * load(weights, (row, left + lane)))
        for column in range(whole, count):
            out[kind, row, left + column] += scores[kind, column] * weights[row, left + column]


@helper
def _keep_best(scores: Any, row: int, left: int, count: int, best: Any, out: Any) -> None:
    for lane in range(0, _COLUMNS, LANES):
        highest, winner, spoilt = splat(-np.inf), splat(0), splat(0)
        for kind in range(len(scores)):
            score = load(scores, (kind, lane))
            winner, highest = if_above(score, highest, kind, winner), if_above(score, highest, score, highest)
            spoilt += score * 0  # NaN wins no comparison, and must not be lost
        store(best, (0, lane), highest + spoilt)
        store(best, (1, lane), winner)
    for column in range(count):
        out[0, row, left + column], out[1, row, left + column] = best[0, column], best[1, column]


@kernel("f4[:, ::1], f4[:, :, ::1], UniTuple(i8, 4), f4[:, ::1], f4[:, :, :]")
def _combine(first: int, last: int, probabilities: Any, masks: Any, place: tuple, weights: Any, out: Any) -> None:
    """Add the weighted scores to `out` (K, h, w) or, if `weights` is empty, fill `out` (2, h, w) with the best."""
    (queries, classes), (full_height, full_width, window_top, window_left) = probabilities.shape, place
    cells, across = np.zeros((2, _COLUMNS), np.uint32), np.zeros(_COLUMNS, np.float32)
    upper, lower = np.zeros((queries, _COLUMNS), np.float32), np.zeros((queries, _COLUMNS), np.float32)
    inside, scores = np.zeros((queries, _COLUMNS), np.float32), np.zeros((classes, _COLUMNS), np.float32)
    best = np.zeros((2, _COLUMNS), np.float32)
    for piece in range(first, last):
        band, stripe = divmod(piece, -(-out.shape[2] // _COLUMNS))
        left, upper_row, lower_row = stripe * _COLUMNS, -1, -1
        for column in range(_COLUMNS):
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
                for lane in range(0, _COLUMNS, LANES):
                    start = load(upper, (query, lane))
                    store(inside, (query, lane), 1 / (1 + exp(down * (start - load(lower, (query, lane))) - start)))
            multiply(probabilities.T, inside, scores)
            if weights.size:
                _add(scores, weights, row, left, min(_COLUMNS, out.shape[2] - left), out)
            else:
                _keep_best(scores, row, left, min(_COLUMNS, out.shape[2] - left), best, out)


def _run(probabilities: Tensor, masks: Tensor, size: Size, window: Window, weights: Tensor, out: Tensor) -> None:
    pieces = -(-window.height // _ROWS) * -(-window.width // _COLUMNS)
    probabilities, masks, weights = (value.float().contiguous() for value in (probabilities, masks, weights))
    _combine(pieces, probabilities, masks, tuple(map(int, (*size, window.top, window.left))), weights, out)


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
