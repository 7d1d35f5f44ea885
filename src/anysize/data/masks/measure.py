"""The second pass over a dataset: where each class lies, and how much of it there is."""

import zlib
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from anysize.data.masks.planes import runs
from anysize.geometry import Window
from anysize.io.scan_cache import Facts
from anysize.structures import IGNORE
from anysize.structures.raster import Raster, blocks

_ANCHORS = 16
"""For each class, in each block of about four megapixels."""


@dataclass(frozen=True, eq=False, slots=True)
class Measure:
    pixels: np.ndarray
    """(K,) int64, without nodata."""
    outline: np.ndarray
    """(K,) pixel sides shared with anything else."""
    class_locations: dict[int, np.ndarray]
    gaps: int
    """Pixels where the image has no data."""

    def facts(self) -> Facts:
        return {
            "measured": np.stack([self.pixels, self.outline]),
            "gaps": self.gaps,
            "anchored": [(index, len(points)) for index, points in self.class_locations.items()],
            "class_locations": np.concatenate([np.zeros((0, 2), np.int64), *self.class_locations.values()]),
        }

    @classmethod
    def of(cls, facts: Facts) -> "Measure":
        ends = accumulate(length for _, length in facts["anchored"])
        spans = zip(facts["anchored"], ends, strict=True)
        class_locations = {index: facts["class_locations"][end - length : end] for (index, length), end in spans}
        return cls(facts["measured"][0], facts["measured"][1], class_locations, facts["gaps"])


def measure(image: Raster | None, labels: Raster, region: Window, classes: int, name: str) -> Measure:
    """`image` may be left out where it is known to be sound, and to have no gaps."""
    random = np.random.default_rng(zlib.crc32(ascii(name).encode()))
    pixels, outline, gaps = np.zeros(classes + 1, np.int64), np.zeros(classes + 1, np.int64), 0
    class_locations: dict[int, list[np.ndarray]] = {}
    for window in blocks(region):
        plane = labels.read(window)[:, :, 0]
        if image is not None:
            # Reading is also what finds a damaged tile.
            picture = image.read(window)
            if image.may_have_gaps:
                valid = image.valid(picture)
                plane, gaps = np.where(valid, plane, IGNORE), gaps + int((~valid).sum())
        starts, lengths, values = runs(plane)
        pixels += np.bincount(values + 1, lengths, classes + 1).astype(np.int64)
        flat = plane.ravel()
        across = starts[starts % window.width > 0]
        down = np.flatnonzero(flat[window.width :] != flat[: -window.width])
        sides = flat[np.concatenate([across, across - 1, down, down + window.width])]
        outline += np.bincount(sides + 1, minlength=classes + 1)
        for index, points in _draw(starts, lengths, values, window, random).items():
            class_locations.setdefault(index, []).append(points)
    return Measure(
        pixels[1:],
        outline[1:],
        {index: np.concatenate(class_locations[index]) for index in sorted(class_locations)},
        gaps,
    )


def _draw(
    starts: np.ndarray, lengths: np.ndarray, values: np.ndarray, window: Window, random: np.random.Generator
) -> dict[int, np.ndarray]:
    """(row, column) of a few pixels of each class, one from each equal share of its pixels."""
    order = np.argsort(values, kind="stable")
    ends = np.cumsum(lengths[order])
    indices, firsts = np.unique(values[order], return_index=True)
    bounds = np.append(ends[firsts] - lengths[order][firsts], ends[-1])
    shares = (np.arange(_ANCHORS) + random.random((len(indices), _ANCHORS))) / _ANCHORS
    ranks = bounds[:-1, None] + (shares * np.diff(bounds)[:, None]).astype(np.int64)
    run = np.searchsorted(ends, ranks, side="right")
    places = (starts + lengths)[order][run] - (ends[run] - ranks)
    points = np.stack(np.divmod(places, window.width), axis=2) + window[:2]
    # A class of fewer pixels than shares has some drawn twice.
    fresh = np.diff(ranks, axis=1, prepend=-1) > 0
    return {index: points[row, fresh[row]] for row, index in enumerate(indices.tolist()) if index != IGNORE}


def overview(image: Raster, labels: Raster, side: int = 1024) -> np.ndarray:
    """(h, w) class indices at about `side` pixels a side; IGNORE where the image has no data."""
    step = max(int((labels.size[0] * labels.size[1]) ** 0.5 / side), 1)
    result = np.empty([-(-length // step) for length in labels.size], np.int16)
    for window in blocks(Window.of(labels.size)):
        thinned = np.s_[-window.top % step :: step, -window.left % step :: step]
        part = np.where(image.valid(image.read(window)[thinned]), labels.read(window)[thinned][:, :, 0], IGNORE)
        result[Window(-(-window.top // step), -(-window.left // step), *part.shape).slices] = part
    return result
