"""The false rims that smooth resizing leaves in masks of numbers, such as a rim of 1 between the values 0 and 2.

A rim holds valid class numbers or ids, so no count of values shows it. It is thin, its value lies between those on its
two sides, and that value forms regions of its own elsewhere. A real boundary class occurs only as a rim.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from anysize.formats.masks.planes import SEARCH_RADII, snap_to_neighbours
from anysize.formats.rle import find_runs
from anysize.geometry import Window
from anysize.io.views import RasterView
from anysize.structures.raster import Raster

_MIN_EDGE_SHARES = {1: 0.25, 2: 0.7}
"""For each radius, the share of the edges that rims must line. A region is thin if no square of that radius fits in it.

Shrinking a mask leaves thin rims on about half of the edges. Enlarging it, up to eight times, leaves them on all.
"""
_MIN_STANDALONE_SHARE = 0.15
_MAX_CLASSES = 32
_PRECISION = 16


def _dilate(plane: np.ndarray, radius: int) -> np.ndarray:
    import cv2

    return cv2.dilate(plane, np.ones((2 * radius + 1, 2 * radius + 1), np.uint8))


def _find_thick_pixels(values: np.ndarray, radius: int) -> np.ndarray:
    is_flat = _dilate(values, radius) == -_dilate(-values, radius)
    return _dilate(is_flat.view(np.uint8), radius).view(bool)


def _find_rim_pixels(keys: np.ndarray, radius: int, are_ids: bool = False) -> np.ndarray:
    values = keys.astype(np.float32)
    is_between = values < _dilate(values, 2 * radius)
    # In a narrow gap between two objects, the background may be blended away. A thin class there may be real.
    if not are_ids:
        is_between &= -values < _dilate(-values, 2 * radius)
    return is_between & ~_find_thick_pixels(values, radius) & (keys > 0)


def remove_rims(keys: np.ndarray, radius: int, are_ids: bool = False) -> np.ndarray:
    """Return (h, w) keys in which each rim pixel has the value of the side that it is closest to."""
    import cv2

    rims = np.flatnonzero(_find_rim_pixels(keys, radius, are_ids))
    if not len(rims):
        return keys
    _, lengths, run_values = find_runs(keys)
    distinct = np.unique(run_values)
    entries = np.repeat(np.searchsorted(distinct, run_values), lengths).reshape(keys.shape)
    values = keys.astype(np.float32)
    # A rim's value may be exactly halfway, so its surroundings count too. Halves were rounded up, so a tie goes down.
    surroundings = cv2.blur(values, (2 * radius + 1, 2 * radius + 1), borderType=cv2.BORDER_REPLICATE)
    estimates = np.rint(_PRECISION * (values + surroundings) / 2).astype(np.int64) - 1
    snap_to_neighbours(estimates, entries, distinct.astype(np.int64) * _PRECISION, rims, SEARCH_RADII)
    return distinct[entries]


class WithoutRims(RasterView):
    def __init__(self, keys: Raster, radius: int, are_ids: bool) -> None:
        super().__init__(keys)
        self._radius, self._are_ids = radius, are_ids

    def read(self, window: Window | None = None) -> np.ndarray:
        window = window or Window.of(self.size)
        margin = SEARCH_RADII[-1] + 2 * self._radius
        grown = Window(window.top - margin, window.left - margin, window.height + 2 * margin, window.width + 2 * margin)
        outer = grown.intersect(Window.of(self.size))
        keys = remove_rims(self.source.read(outer)[:, :, 0], self._radius, self._are_ids)
        return keys[window.relative_to(outer).slices][:, :, None]


def find_rim_radius(masks: Sequence[np.ndarray]) -> int:
    """Return the radius with which `remove_rims` cleans a sample of (h, w) masks, or 0 if they have no false rims."""
    shares = {radius: _measure_lined_edges(masks, radius) for radius in _MIN_EDGE_SHARES}
    for radius, share in shares.items():
        if share >= max(_MIN_EDGE_SHARES[radius], 0.8 * max(shares.values())) and _are_rims_false(masks, radius):
            return radius
    return 0


def _measure_lined_edges(masks: Sequence[np.ndarray], radius: int) -> float:
    """Return the share of the edges that a rim lines. Edges between 0 and 1 can have none, and are not counted."""
    lined = total = 0
    for keys in masks:
        cleaned = remove_rims(keys, radius)
        is_changed = cleaned != keys
        for values, changed in ((cleaned, is_changed), (cleaned.T, is_changed.T)):
            is_edge = (values[1:] != values[:-1]) & (np.maximum(values[1:], values[:-1]) > 1)
            total += int(np.count_nonzero(is_edge))
            lined += int(np.count_nonzero(is_edge & (changed[1:] | changed[:-1])))
    return lined / max(total, 1)


def _are_rims_false(masks: Sequence[np.ndarray], radius: int) -> bool:
    """Return whether the values of the rims are those of other regions, or are too many to be classes."""
    rims = [Counter(keys[_find_rim_pixels(keys, radius)].tolist()) for keys in masks]
    thick = [set(np.unique(keys[_find_thick_pixels(keys.astype(np.float32), radius)]).tolist()) for keys in masks]
    total = sum(found.total() for found in rims)
    if total > 0.6 * sum(map(np.count_nonzero, masks)):
        return False  # These are tiny objects that touch each other.
    if sum(len(found.keys() - values) for found, values in zip(rims, thick, strict=True)) > 4 * sum(map(len, thick)):
        return True
    # The ids of objects mean nothing in another mask.
    if len(set().union(*thick)) <= _MAX_CLASSES:
        if 2 * sum(_count_detached_pixels(keys, radius) for keys in masks) < total:
            return False
        thick = [_find_standalone_values(masks, radius)] * len(masks)
    borrowed = sum(found[value] for found, values in zip(rims, thick, strict=True) for value in values)
    return borrowed >= _MIN_STANDALONE_SHARE * total


def _count_detached_pixels(keys: np.ndarray, radius: int) -> int:
    """Count the rim pixels that are not merely the thin side of a region, as where a nucleus nears its cell's edge."""
    import cv2

    is_rim, is_thick = _find_rim_pixels(keys, radius), _find_thick_pixels(keys.astype(np.float32), radius)
    detached = 0
    for value in np.unique(keys[is_rim]).tolist():
        count, labels = cv2.connectedComponents((keys == value).view(np.uint8))
        rim, thick = (np.bincount(labels[part], minlength=count)[1:] for part in (is_rim, is_thick))
        detached += int(rim[thick <= 0.2 * rim].sum())
    return detached


def _find_standalone_values(masks: Sequence[np.ndarray], radius: int) -> set[int]:
    """Return the values that form thick regions which are not layers between a lower and a higher value."""
    import cv2

    pixels, standalone = Counter[int](), Counter[int]()
    for keys in masks:
        values = remove_rims(keys, radius).astype(np.float32)
        is_thick = _find_thick_pixels(values, radius + 1)
        sides = _dilate(values, 1) > values, _dilate(-values, 1) > -values
        for value in np.unique(keys[is_thick]).tolist():
            count, labels = cv2.connectedComponents((values == value).view(np.uint8))
            higher, lower, thick = (np.bincount(labels[part], minlength=count)[1:] for part in (*sides, is_thick))
            pixels[value] += int((keys == value).sum())
            standalone[value] += int(thick[np.minimum(higher, lower) <= 0.15 * (higher + lower)].sum())
    return {value for value, total in pixels.items() if standalone[value] >= 0.1 * total}
