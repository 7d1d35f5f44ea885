"""Simplifying outlines that follow the edges of pixels, without moving any pixel's centre to another polygon.

Each pixel edge of an outline lies between two pixel centres, and a chord from corner to corner replaces a stretch of
edges only if it passes between each such pair. No two stretches share a pair, so chords cannot cross. Such a chord cuts
off as much as it adds, so areas stay exact. An arc, which runs from one junction to the next, is simplified in the same
direction for the polygons on both its sides, so neighbours leave no gaps.
"""

import numpy as np

from anysize.formats.rle import expand_ranges

_MAX_STEPS = 48
"""The most pixel edges that a slanted chord replaces."""
_ARCS_AT_ONCE = 1024


def find_junctions(keys: np.ndarray) -> np.ndarray:
    """Return (h + 1, w + 1) bools for the corners of a block's pixels at which three or more boundaries meet.

    `keys` (h + 2, w + 2) has a margin of one pixel, and differs across boundaries. The block's sides count as such.
    """
    across, down = keys[1:] != keys[:-1], keys[:, 1:] != keys[:, :-1]
    across[[0, -1]], down[:, [0, -1]] = True, True
    return across[:, 1:].astype(np.int8) + across[:, :-1] + down[1:] + down[:-1] >= 3


def simplify_rings(
    corners: np.ndarray, bounds: np.ndarray, junctions: np.ndarray, clearance: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return fewer corners and their bounds. Ring i is `corners[bounds[i] : bounds[i + 1]]`, and is closed.

    `corners` (N, 2) are whole numbers (x, y) that index `junctions`. Chords pass pixel centres by over `clearance`.
    """
    points, bounds = _list_steps(corners, bounds)
    is_junction = junctions[points[:, 1], points[:, 0]]
    # Where a ring without junctions starts, and which way an arc runs, must not depend on the ring's direction.
    ranks = points[:, 1] * junctions.shape[1] + points[:, 0]
    firsts, lengths = _find_maxima(is_junction * junctions.size + ranks, bounds[:-1]), np.diff(bounds)
    ring, steps = expand_ranges(np.zeros_like(lengths), lengths + 1)
    order = bounds[ring] + (firsts[ring] - bounds[ring] + steps) % lengths[ring]
    is_end = is_junction[order] | (steps == 0) | (steps == lengths[ring])
    points, ranks, ends = points[order], ranks[order], np.flatnonzero(is_end)
    is_arc = ring[ends[1:]] == ring[ends[:-1]]
    starts, stops = ends[:-1][is_arc], ends[1:][is_arc]
    is_reversed = np.where(
        ranks[starts] == ranks[stops], ranks[starts + 1] > ranks[stops - 1], ranks[starts] > ranks[stops]
    )
    arc, path = expand_ranges(starts, stops + 1)
    path = np.where(is_reversed[arc], (starts + stops)[arc] - path, path)
    lasts = np.cumsum(stops - starts + 1) - 1
    positions, current = (points[:, 0] + 1j * points[:, 1])[path], lasts - (stops - starts)
    is_kept = is_end.copy()
    while len(current):
        batches = (slice(first, first + _ARCS_AT_ONCE) for first in range(0, len(current), _ARCS_AT_ONCE))
        current = np.concatenate([_find_longest_chords(positions, current[at], lasts[at], clearance) for at in batches])
        is_kept[path[current]] = True
        current, lasts = current[current < lasts], lasts[current < lasts]
    points, ring, is_kept = points[is_kept], ring[is_kept], is_end[is_kept]
    before, after = points[1:-1] - points[:-2], points[2:] - points[1:-1]
    is_kept[1:-1] |= before[:, 0] * after[:, 1] != before[:, 1] * after[:, 0]
    return points[is_kept], np.searchsorted(ring[is_kept], np.arange(len(bounds)))


def _find_longest_chords(positions: np.ndarray, starts: np.ndarray, lasts: np.ndarray, clearance: float) -> np.ndarray:
    """Return the furthest of the complex `positions`, up to `lasts`, that a chord from each of `starts` can reach.

    A chord must pass between the two pixel centres of each step, and further than `clearance` from both.
    """
    ahead = starts[:, None] + np.arange(_MAX_STEPS + 1)
    walk = positions[np.minimum(ahead, lasts[:, None])] - positions[starts, None]
    # Each walk is turned so that its first step goes right. The chords that pass are then a range of slopes.
    walk *= walk[:, 1:2].conj()
    middles, across = (walk[:, 1:] + walk[:, :-1]) / 2, 1j * (0.5 - clearance) * np.diff(walk)
    lows = np.maximum.accumulate(_slope(middles - across), axis=1)
    highs = np.minimum.accumulate(_slope(middles + across), axis=1)
    slopes = _slope(walk[:, 1:])
    is_possible = (lows < slopes) & (slopes < highs) & (ahead[:, 1:] <= lasts[:, None])
    return starts + _MAX_STEPS - is_possible[:, ::-1].argmax(axis=1)


def _slope(points: np.ndarray) -> np.ndarray:
    return points.imag / np.maximum(points.real, 1e-9)


def _list_steps(corners: np.ndarray, bounds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the start of each pixel edge of the rings, and the rings' bounds among those."""
    sides = np.diff(corners, axis=0)
    sides[bounds[1:-1] - 1] = 0
    lengths = np.abs(sides).sum(axis=1)
    side, steps = expand_ranges(np.zeros_like(lengths), lengths)
    totals = np.concatenate([[0], np.cumsum(lengths), [lengths.sum()]])
    return corners[side] + np.sign(sides)[side] * steps[:, None], totals[bounds]


def _find_maxima(values: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Return the index of the first maximum in each of the consecutive groups that begin at `starts`."""
    maxima = np.repeat(np.maximum.reduceat(values, starts), np.diff(starts, append=len(values)))
    found = np.flatnonzero(values == maxima)
    return found[np.searchsorted(found, starts)]
