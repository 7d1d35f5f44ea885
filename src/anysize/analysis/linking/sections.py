"""Deciding which of the masks in a volume's slices are one object, from their areas, centres and overlaps.

A *section* is one mask in one slice. Sections are numbered through the volume, slice by slice.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np

from anysize.ops.assignment import assign

_MIN_COVER = 0.5
"""Sections of neighbouring slices may be one object if they share this much of the smaller."""
_MIN_BRIDGE_IOU = 0.4
"""The same across a slice in which the object was missed, as a share of their union."""
_MAX_WAIST = 0.7
"""Two objects touch along Z where the cross-section is below this share of its peaks on both sides."""
_MIN_STEP = 0.7
"""They also touch where the centre moves sideways by this many radii, if a step fits its path better than a line."""


def label_sections(areas: np.ndarray, centres: np.ndarray, near: Any, far: Any) -> np.ndarray:
    """Return each section's object as (S,) numbers from 0, or -1 for a section that is several objects merged.

    `centres` is (S, 2). `near` and `far` are sparse (S, S) arrays of the pixels that a section shares with one in the
    next slice, and with one in the slice after that.
    """
    from scipy.sparse import csr_array

    groups = _join_split_sections(areas, near)
    members = csr_array((np.ones(len(areas)), (groups, np.arange(len(areas)))), shape=(groups.max() + 1, len(areas)))
    centres = members @ (centres * areas[:, None]) / (members @ areas)[:, None]
    areas, near, far = members @ areas, members @ near @ members.T, members @ far @ members.T
    # The sections on both sides of a merged one are bridged instead, which divides it between them.
    is_merged = _find_merged(_find_partners(areas, near), _find_partners(areas, near.T))

    following = np.full(len(areas), -1)
    for overlaps, is_bridge in ((near.tocoo(), False), (far.tocoo(), True)):
        first, second, shared = overlaps.row, overlaps.col, overlaps.data
        ious = shared / (areas[first] + areas[second] - shared)
        fits = ious >= _MIN_BRIDGE_IOU if is_bridge else shared >= _MIN_COVER * np.minimum(areas[first], areas[second])
        fits &= ~is_merged[first] & ~is_merged[second] & (following[first] < 0) & ~np.isin(second, following)
        chosen = np.flatnonzero(fits)[assign(first[fits], second[fits], ious[fits])]
        following[first[chosen]] = second[chosen]

    def look_up(overlaps: Any, partners: np.ndarray) -> np.ndarray:
        return np.where(partners >= 0, overlaps[np.arange(len(areas)), partners], 0)

    to_next = look_up(near + far, following)
    to_second = look_up(far, np.where(following >= 0, following[following], -1))
    labels, count = np.full(len(areas), -1), 0
    for start in np.setdiff1d(np.flatnonzero(~is_merged), following).tolist():
        chain = [start]
        while following[chain[-1]] >= 0:
            chain.append(following[chain[-1]])
        for part in _cut_at_waists(np.array(chain), areas, to_next, to_second):
            for piece in _cut_at_steps(part, areas, centres):
                labels[piece], count = count, count + 1
    return labels[groups]


def _find_partners(areas: np.ndarray, overlaps: Any) -> np.ndarray:
    """Return for each row the column that it overlaps most, or -1 if that is too little for one object."""
    overlaps = overlaps.tocoo()
    order = np.argsort(overlaps.data, kind="stable")
    order = order[(overlaps.data >= _MIN_COVER * np.minimum(areas[overlaps.row], areas[overlaps.col]))[order]][::-1]
    rows, best = np.unique(overlaps.row[order], return_index=True)
    partners = np.full(len(areas), -1)
    partners[rows] = overlaps.col[order[best]]
    return partners


def _find_merged(below: np.ndarray, above: np.ndarray) -> np.ndarray:
    """Return (S,) bools for the sections that are the partner of several others on both sides."""
    return np.logical_and(*(np.bincount(side[side >= 0], minlength=len(side)) > 1 for side in (below, above)))


def _join_split_sections(areas: np.ndarray, near: Any) -> np.ndarray:
    """Return (S,) group numbers. Sections that are one on one side are joined, unless they are two on the other."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    below, above = _find_partners(areas, near), _find_partners(areas, near.T)
    # A section that is really several objects merged says nothing about its neighbours.
    is_merged = _find_merged(below, above)
    pairs = [np.empty((2, 0), np.intp)]
    for side, other_side in ((below, above), (above, below)):
        order = np.flatnonzero((side >= 0) & ~is_merged[side])
        order = order[np.lexsort((other_side[order], side[order]))]
        first, second = order[:-1], order[1:]
        are_one = (side[first] == side[second]) & ((other_side[first] < 0) | (other_side[first] == other_side[second]))
        pairs.append(np.stack([first[are_one], second[are_one]]))
    first, second = np.concatenate(pairs, axis=1)
    return connected_components(coo_array((np.ones(len(first)), (first, second)), shape=near.shape), directed=False)[1]


def _cut_at_waists(
    chain: np.ndarray, areas: np.ndarray, to_next: np.ndarray, to_second: np.ndarray
) -> Iterator[np.ndarray]:
    """Yield the parts of a chain of sections. It is cut where they become small, or where they shift sideways."""
    ends, waiting = [0], [(0, len(chain))]
    while waiting:
        start, end = waiting.pop()
        part = chain[start:end]
        if len(part) < 4:
            ends.append(end)
            continue
        # Each link is as wide as the best of those around it, so that one poor slice makes no waist.
        sizes, skipping = areas[part], to_second[part[:-2]]
        shared = np.maximum(to_next[part[:-1]], np.maximum(np.append(skipping, 0), np.append(0, skipping)))
        by_area = np.maximum(sizes[1:-2], sizes[2:-1]) / _find_lower_peaks(sizes)[1:-1]
        by_overlap = shared[1:-1] / np.minimum(_find_lower_peaks(shared)[:-1], _find_lower_peaks(shared)[1:])
        waists = np.flatnonzero(np.minimum(by_area, by_overlap) < _MAX_WAIST) + 1
        if len(waists):
            cut = start + 1 + int(waists[to_next[part[waists]].argmin()])
            waiting += [(cut, end), (start, cut)]
        else:
            ends.append(end)
    return (chain[start:end] for start, end in pairwise(ends))


def _cut_at_steps(chain: np.ndarray, areas: np.ndarray, centres: np.ndarray) -> list[np.ndarray]:
    """Return the parts of a chain between the places where it steps sideways.

    Two objects that lie diagonally above one another are often one mask where both are in a slice, and have no waist.
    """
    if len(chain) < 6:
        return [chain]
    weights = areas[chain] / areas[chain].sum()
    offsets = centres[chain] - weights @ centres[chain]
    depths = np.arange(len(chain)) - weights @ np.arange(len(chain))
    total = weights @ (offsets**2).sum(axis=1)
    line_error = total - (((weights * depths) @ offsets) ** 2).sum() / (weights @ depths**2)
    # Each part has at least three sections.
    before, sums = weights.cumsum()[2:-3], (weights[:, None] * offsets).cumsum(axis=0)[2:-3]
    steps = np.hypot(*sums.T) / (before * (1 - before))
    step_errors = total - steps**2 * before * (1 - before)
    best, radius = int(step_errors.argmin()), (weights @ areas[chain] / np.pi) ** 0.5
    if steps[best] < _MIN_STEP * radius or step_errors[best] > line_error:
        return [chain]
    return [piece for part in np.split(chain, [best + 3]) for piece in _cut_at_steps(part, areas, centres)]


def _find_lower_peaks(values: np.ndarray) -> np.ndarray:
    """Return, for each of the N - 1 places between values, the lower of the maxima before it and after it."""
    return np.minimum(np.maximum.accumulate(values)[:-1], np.maximum.accumulate(values[::-1])[-2::-1])
