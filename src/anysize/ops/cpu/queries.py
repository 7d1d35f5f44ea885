"""Mask2Former's class scores in one pass: resize the query masks, take their sigmoid, and sum them by class.

Only one vector of pixels exists at full resolution at a time. Its scores are added to a total, or reduced to an argmax.
"""

from math import ceil
from typing import Any

import numpy as np
import torch
from torch import Tensor

from anysize.geometry import Size, Window
from anysize.ops.cpu.runtime import kernel
from anysize.ops.cpu.vectors import LANES, exp, helper, if_greater, load, matmul, splat, store

_BLOCK_ROWS = 32
"""A work item is a block of this many rows and LANES columns."""


@helper
def _find_taps(index: int, source: int, target: int) -> tuple:
    """Return the source cells before and after the centre of a target pixel, and the weight of the second."""
    position = min(max((index + 0.5) * source / target - 0.5, 0.0), source - 1.0)
    return int(position), min(int(position) + 1, source - 1), np.float32(position - int(position))


@helper
def _interpolate_row(masks: Any, row: int, cells: Any, fractions: Any, out: Any) -> None:
    """Interpolate one row of every mask horizontally into `out` (Q, LANES), between the columns `cells` (2, LANES)."""
    for query in range(len(masks)):
        for column in range(LANES):
            before = masks[query, row, cells[0, column]]
            out[query, column] = before + fractions[column] * (masks[query, row, cells[1, column]] - before)


@helper
def _add_weighted(scores: Any, weights: Any, row: int, left: int, out: Any) -> None:
    """Add `scores` (K, LANES) times their weights to `out` (K, h, w), from the pixel (row, left) onwards."""
    for label in range(len(scores)):
        if left + LANES <= out.shape[2]:
            index = label, row, left
            store(out, index, load(out, index) + load(scores, (label, 0)) * load(weights, (row, left)))
        else:
            for column in range(left, out.shape[2]):
                out[label, row, column] += scores[label, column - left] * weights[row, column]


@helper
def _write_best(scores: Any, row: int, left: int, best: Any, out: Any) -> None:
    """Write the maximum and the argmax of `scores` (K, LANES) to `out` (2, h, w). `best` is scratch space."""
    highest, best_label, nan_or_zero = splat(-np.inf), splat(0), splat(0)
    for label in range(len(scores)):
        score = load(scores, (label, 0))
        best_label = if_greater(score, highest, label, best_label)
        highest = if_greater(score, highest, score, highest)
        nan_or_zero += score * 0  # Comparisons ignore NaN, so it is propagated separately.
    store(best, (0, 0), highest + nan_or_zero)
    store(best, (1, 0), best_label)
    for column in range(min(LANES, out.shape[2] - left)):
        out[0, row, left + column], out[1, row, left + column] = best[0, column], best[1, column]


@kernel("f4[:, ::1], f4[:, :, ::1], UniTuple(i8, 4), f4[:, ::1], f4[:, :, :]")
def _compute_scores(
    first: int, last: int, probabilities: Any, masks: Any, geometry: tuple, weights: Any, out: Any
) -> None:
    """Add the weighted scores to `out` (K, h, w). If `weights` is empty, fill `out` (2, h, w) with max and argmax."""
    (classes, queries), (full_height, full_width, window_top, window_left) = probabilities.shape, geometry
    cells, x_fractions = np.zeros((2, LANES), np.uint32), np.zeros(LANES, np.float32)
    upper, lower = np.zeros((queries, LANES), np.float32), np.zeros((queries, LANES), np.float32)
    sigmoids, scores = np.zeros((queries, LANES), np.float32), np.zeros((classes, LANES), np.float32)
    best = np.zeros((2, LANES), np.float32)
    for item in range(first, last):
        block_row, block_column = divmod(item, -(-out.shape[2] // LANES))
        left, upper_row, lower_row = block_column * LANES, -1, -1
        for column in range(LANES):
            taps = _find_taps(window_left + left + column, masks.shape[2], full_width)
            cells[0, column], cells[1, column], x_fractions[column] = taps
        for row in range(block_row * _BLOCK_ROWS, min((block_row + 1) * _BLOCK_ROWS, out.shape[1])):
            above, below, y_fraction = _find_taps(window_top + row, masks.shape[1], full_height)
            if above != upper_row:  # Several target rows are between the same two source rows.
                if above == lower_row:
                    upper, lower = lower, upper
                else:
                    _interpolate_row(masks, above, cells, x_fractions, upper)
                _interpolate_row(masks, below, cells, x_fractions, lower)
                upper_row, lower_row = above, below
            for query in range(queries):
                start = load(upper, (query, 0))
                store(sigmoids, (query, 0), 1 / (1 + exp(y_fraction * (start - load(lower, (query, 0))) - start)))
            matmul(probabilities, sigmoids, scores)
            if weights.size:
                _add_weighted(scores, weights, row, left, out)
            else:
                _write_best(scores, row, left, best, out)


def _run(probabilities: Tensor, masks: Tensor, size: Size, window: Window, weights: Tensor, out: Tensor) -> None:
    items = ceil(window.height / _BLOCK_ROWS) * ceil(window.width / LANES)
    probabilities, masks, weights = (value.float().contiguous() for value in (probabilities.T, masks, weights))
    _compute_scores(items, probabilities, masks, tuple(map(int, (*size, window.top, window.left))), weights, out)


def add_scores(
    probabilities: Tensor, masks: Tensor, size: Size, window: Window, weights: Tensor, total: Tensor
) -> Tensor:
    """Compute `anysize.ops.transformer.add_scores`. The rows of `total` must be contiguous."""
    _run(probabilities, masks, size, window, weights, total)
    return total


def best_scores(probabilities: Tensor, masks: Tensor, size: Size, window: Window) -> tuple[Tensor, Tensor]:
    """Compute `anysize.ops.transformer.best_scores`."""
    out = masks.new_empty(2, *window.size, dtype=torch.float32)
    _run(probabilities, masks, size, window, out.new_empty(0, 0), out)
    return out[0], out[1].int()
