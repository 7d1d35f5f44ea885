"""Numba kernels for flows: drawing them for a raster of objects, and following them to their sinks."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from anysize.ops.cpu.runtime import kernel
from anysize.ops.cpu.vectors import helper

_FAR = 1e9
_MAX_ROUNDS = 16
"""Each round of four sweeps gets around one more turn of an object, so this many suffice for a spiral."""


@kernel("int64[::1], int64[::1], int64[::1]")
def _follow(first: int, last: int, successors: Any, sinks: Any, path: Any) -> None:
    unvisited, on_path = -1, -2
    sinks[:] = unvisited
    for start in range(len(successors)):
        length, node = 0, start
        while sinks[node] == unvisited:
            sinks[node], path[length] = on_path, node
            length, node = length + 1, successors[node]
        sink = sinks[node]
        if sink == on_path:  # The path has closed a new cycle, which runs from `node` to its end.
            sink, position = node, length - 1
            while path[position] != node:
                sink, position = min(sink, path[position]), position - 1
        for position in range(length):
            sinks[path[position]] = sink


def find_sinks(successors: Tensor) -> Tensor:
    """Like `anysize.ops.flows.find_sinks_by_doubling`, but each node is visited once."""
    sinks = torch.empty_like(successors)
    _follow(1, successors.contiguous().numpy(), sinks.numpy(), np.empty(len(successors), np.int64))
    return sinks


@helper
def _get_time(times: Any, ids: Any, number: int, row: int, column: int) -> float:
    return times[row, column] if ids[row, column] == number else _FAR


@helper
def _sweep(ids: Any, depths: Any, times: Any, box: Any, number: int) -> None:
    """Solve |grad times| = 1 / depths inside one object, by the fast sweeping method (Zhao, 2005)."""
    top, left, bottom, right = box[0], box[1], box[2], box[3]
    for _ in range(_MAX_ROUNDS):
        change = 0.0
        for direction in range(4):
            for down in range(bottom - top):
                row = top + down if direction < 2 else bottom - 1 - down
                for across in range(right - left):
                    column = left + across if direction % 2 else right - 1 - across
                    if ids[row, column] != number:
                        continue
                    a = min(
                        _get_time(times, ids, number, row - 1, column), _get_time(times, ids, number, row + 1, column)
                    )
                    b = min(
                        _get_time(times, ids, number, row, column - 1), _get_time(times, ids, number, row, column + 1)
                    )
                    cost = 1 / depths[row, column]
                    time = min(a, b) + cost
                    if abs(a - b) < cost:
                        time = (a + b + np.sqrt(2 * cost * cost - (a - b) ** 2)) / 2
                    if time < times[row, column]:
                        change = max(change, times[row, column] - time)
                        times[row, column] = time
        if change < 0.02:
            break


@kernel("int32[:, ::1], float32[:, ::1], int64[:, ::1], float64[:, ::1], float32[:, :, ::1]")
def _draw(first: int, last: int, ids: Any, depths: Any, boxes: Any, times: Any, flows: Any) -> None:
    for index in range(first, last):
        top, left, bottom, right, number = boxes[index, 0], boxes[index, 1], boxes[index, 2], boxes[index, 3], index + 1
        area, y, x, deepest = 0, 0.0, 0.0, 0.0
        for row in range(top, bottom):
            for column in range(left, right):
                if ids[row, column] == number:
                    area, y, x, deepest = area + 1, y + row, x + column, max(deepest, depths[row, column])
        # The sink is the pixel nearest to the centre of mass, among those that are well inside.
        nearest, sink_row, sink_column = _FAR, top, left
        for row in range(top, bottom):
            for column in range(left, right):
                distance = (row - y / area) ** 2 + (column - x / area) ** 2
                if ids[row, column] == number and depths[row, column] >= 0.6 * deepest and distance < nearest:
                    nearest, sink_row, sink_column = distance, row, column
        times[sink_row, sink_column] = 0
        _sweep(ids, depths, times, boxes[index], number)
        for row in range(top, bottom):
            for column in range(left, right):
                time = times[row, column]
                if ids[row, column] != number or time == 0:
                    continue
                # Beyond the outline, time is taken to rise as fast as it can, so that flows lead away from it.
                outside = time + 1 / depths[row, column]
                dy = min(_get_time(times, ids, number, row - 1, column), outside)
                dy -= min(_get_time(times, ids, number, row + 1, column), outside)
                dx = min(_get_time(times, ids, number, row, column - 1), outside)
                dx -= min(_get_time(times, ids, number, row, column + 1), outside)
                length = max(np.sqrt(dy * dy + dx * dx), 1e-12)
                flows[0, row, column], flows[1, row, column] = dy / length, dx / length


def draw_flows(ids: np.ndarray, depths: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Return unit vectors (2, H, W) as (y, x) that lead each object's pixels inwards and then along it to its centre.

    `ids` (H, W) int32 numbers the connected objects from 1, and is 0 on its border. `depths` (H, W) float32 is each
    pixel's distance to its object's outline. `boxes` (N, 4) int64 are (top, left, bottom, right).
    """
    flows = np.zeros((2, *ids.shape), np.float32)
    _draw(len(boxes), ids, depths, boxes, np.full(ids.shape, _FAR), flows)
    return flows
