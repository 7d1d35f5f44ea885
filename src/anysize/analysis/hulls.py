"""Convex hulls of many objects at once, with scikit-image's definitions of the convex area and the Feret diameter.

A hull is two chains of points from top to bottom, and all chains are the rows of one (P, 3) int64 array, as
(chain, y, x). Chain 2i is the left side of object i. Chain 2i + 1 is its right side with x negated, so that both are
treated alike. Points are pixel indices.
"""

import numpy as np

from anysize.formats.rle import expand_ranges

_DIAMOND = np.array([[0, -1, 0], [0, 0, -1], [0, 1, 0]])
"""The middles of a pixel's upper, outer and lower edges, in half pixels from its centre."""


def list_run_ends(objects: np.ndarray, rows: np.ndarray, firsts: np.ndarray, lasts: np.ndarray) -> np.ndarray:
    """Return the points at both ends of horizontal runs, given as four (R,) arrays."""
    return np.concatenate([np.stack([2 * objects, rows, firsts], 1), np.stack([2 * objects + 1, rows, -lasts], 1)])


def _make_keys(chains: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return (chains << 32) + rows


def find_vertices(points: np.ndarray) -> np.ndarray:
    """Return the corners of the convex chains around points in any order, sorted by chain and then by y."""
    keys = _make_keys(points[:, 0], points[:, 1])
    order = np.argsort(keys, kind="stable")
    firsts = np.flatnonzero(np.diff(keys[order], prepend=-2))
    chain, y, x = points[order[firsts], 0], points[order[firsts], 1], np.minimum.reduceat(points[order, 2], firsts)
    while True:
        # A point on or inside the line between its neighbours is no corner, whether or not they are.
        dy, dx = np.diff(y), np.diff(x)
        is_inside = (dx[:-1] * dy[1:] >= dx[1:] * dy[:-1]) & (chain[:-2] == chain[2:])
        if not is_inside.any():
            return np.stack([chain, y, x], axis=1)
        kept = np.flatnonzero(np.concatenate([[True], ~is_inside, [True]]))
        chain, y, x = chain[kept], y[kept], x[kept]


def fill_hulls(vertices: np.ndarray) -> np.ndarray:
    """Return the outermost pixel of each row of each chain, for the hull of the middles of the pixels' edges."""
    chain, y, x = find_vertices((vertices[:, None] * [1, 2, 2] + _DIAMOND).reshape(-1, 3)).T
    # In half pixels, the rows' centres are the even numbers. Each edge takes those from its start to before its end.
    starts = (y + 1) // 2
    edge, rows = expand_ranges(starts[:-1], np.where(chain[:-1] == chain[1:], starts[1:], starts[:-1]))
    dy, dx = np.diff(y)[edge], np.diff(x)[edge]
    columns = -(-(x[edge] * dy + dx * (2 * rows - y[edge])) // (2 * dy))
    return np.stack([chain[edge], rows, columns], axis=1)


def count_pixels(filled: np.ndarray) -> np.ndarray:
    """Return each object's convex area (N,), given the result of `fill_hulls`."""
    return np.bincount(filled[:, 0] // 2, 0.5 - filled[:, 2])


def measure_diameters(filled: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Return the longest distance (N,) between the middles of two pixel edges in each hull from `fill_hulls`.

    `steps` (N, 2, 2) take a step (x, y) in pixels to the unit of the result.
    """
    chain, y, x = find_vertices(filled).T
    bounds = np.searchsorted(chain, np.arange(2 * len(steps) + 1))
    lefts = np.flatnonzero(chain % 2 == 0)
    pair, right = expand_ranges(bounds[chain[lefts] + 1], bounds[chain[lefts] + 2])
    left = lefts[pair]
    dx, dy, owners = -x[right] - x[left], y[right] - y[left], chain[left] // 2
    metrics = steps.transpose(0, 2, 1) @ steps
    xx, xy, yy = metrics[owners, 0, 0], metrics[owners, 0, 1], metrics[owners, 1, 1]
    along_x, along_y = xx * dx + xy * dy, xy * dx + yy * dy
    # From the pixels' centres to their edges, the distance grows by one pixel along x or along y.
    squares = dx * along_x + dy * along_y + np.maximum(2 * abs(along_x) + xx, 2 * abs(along_y) + yy)
    return np.sqrt(np.maximum.reduceat(squares, np.searchsorted(owners, np.arange(len(steps)))))
