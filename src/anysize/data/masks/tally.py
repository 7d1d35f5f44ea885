"""Counting the values of masks, and how their pixels lie: that is what tells a class from a stray."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from anysize.data.masks.planes import BLANK, distance, runs
from anysize.geometry import Window
from anysize.structures.raster import Raster, blocks

PLATEAU_SHARE = 0.1
"""A value with this share of solid pixels forms areas. A square of three pixels a side does."""
NOISE = 24
"""How far JPEG moves the values inside an area."""

_EXAMINED = 20_000
# Opposite neighbours are four apart.
AROUND = np.array([(0, 1), (1, 0), (1, 1), (1, -1), (0, -1), (-1, 0), (-1, -1), (-1, 1)])


@dataclass(frozen=True, eq=False)
class Tally:
    keys: np.ndarray
    """(N,) ascending."""
    counts: np.ndarray
    """(6, N): the rows that the properties name. The last four are kept only for values that form no areas."""

    pixels = property(lambda self: self.counts[0])
    solid = property(lambda self: self.counts[1], doc="Pixels equal to all eight neighbours.")
    calm = property(lambda self: self.counts[2], doc="Pixels within NOISE of all their neighbours.")
    sloped = property(lambda self: self.counts[3], doc="Pixels whose value lies between two opposite neighbours'.")
    seam = property(lambda self: self.counts[4], doc="Pixels that touch two other values.")
    alone = property(lambda self: self.counts[5], doc="Pixels with no equal neighbour.")

    @classmethod
    def sum(cls, tallies: Sequence["Tally"]) -> "Tally":
        if len(tallies) == 1:
            return tallies[0]
        keys, slots = np.unique(np.concatenate([tally.keys for tally in tallies]), return_inverse=True)
        rows = np.concatenate([tally.counts for tally in tallies], axis=1)
        return cls(keys, np.stack([np.bincount(slots, row, len(keys)) for row in rows]))


def tally_of(plane: Raster) -> Tally:
    total = Tally.sum([_tally(plane.read(window)[:, :, 0]) for window in blocks(Window.of(plane.size))])
    return Tally(total.keys[total.keys != BLANK], total.counts[:, total.keys != BLANK])


def neighbours(keys: np.ndarray, places: np.ndarray, reach: int = 1) -> np.ndarray:
    """(8, N) values around the pixels at flat indices `places`, in the order of AROUND; the border repeats."""
    rows, columns = np.divmod(places, keys.shape[1])
    rows = np.clip(rows + reach * AROUND[:, :1], 0, keys.shape[0] - 1)
    return keys[rows, np.clip(columns + reach * AROUND[:, 1:], 0, keys.shape[1] - 1)]


def slope(own: np.ndarray, around: np.ndarray) -> np.ndarray:
    """(N,) the largest step between opposite neighbours that each pixel's value lies within; 0 where there is none."""
    away, across = distance(around, own), distance(around[:4], around[4:])
    between = (np.minimum(away[:4], away[4:]) > 0) & (np.maximum(away[:4], away[4:]) < across)
    return (across * between).max(axis=0)


def edge_pixels(keys: np.ndarray) -> np.ndarray:
    """(h, w) bool: pixels that differ from one of their eight neighbours."""
    if keys.dtype in (np.uint8, np.int16, np.uint16):
        import cv2

        return cv2.morphologyEx(np.ascontiguousarray(keys), cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8)) != 0
    across, down = keys[:, 1:] != keys[:, :-1], keys[1:] != keys[:-1]
    in_row = np.zeros(keys.shape, bool)
    in_row[:, 1:] = across
    in_row[:, :-1] |= across
    edge = in_row.copy()
    edge[1:] |= in_row[:-1] | down
    edge[:-1] |= in_row[1:] | down
    return edge


def _tally(plane: np.ndarray) -> Tally:
    starts, lengths, values = runs(plane)
    keys, slots = np.unique(values, return_inverse=True)
    edge = np.flatnonzero(edge_pixels(plane))
    counts = np.zeros((6, len(keys)))
    counts[0] = np.bincount(slots, lengths)
    counts[1] = counts[0] - np.bincount(np.searchsorted(keys, plane.ravel()[edge]), minlength=len(keys))
    thin = counts[1] < PLATEAU_SHARE * counts[0]
    if thin.any():
        places = np.flatnonzero(np.repeat(thin[slots], lengths))
        if len(places) > _EXAMINED:
            # The first run of every value is kept, so that rare ones are examined too.
            firsts = starts[np.unique(slots, return_index=True)[1]][thin]
            places = np.union1d(np.random.default_rng(0).choice(places, _EXAMINED), firsts)
        own, around = plane.ravel()[places], neighbours(plane, places)
        other = around != own
        one_other = np.take_along_axis(around, other.argmax(axis=0)[None], axis=0)
        calm = distance(around, own).max(axis=0) <= NOISE
        marks = calm, slope(own, around) > 0, (other & (around != one_other)).any(axis=0), other.all(axis=0)
        slot = np.searchsorted(keys, own)
        weight = counts[0] / np.maximum(np.bincount(slot, minlength=len(keys)), 1)
        counts[2:] = [np.bincount(slot, mark, len(keys)) * weight for mark in marks]
    return Tally(keys.astype(np.int64), counts)
