"""The labelled part of a partly labelled image: its pixels, and how crops and the holdout stay inside it."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from anysize.data.dataset import Record
from anysize.data.groups.holdout import split_by_region
from anysize.formats.rle import RLE, difference, union
from anysize.formats.shapes import Shape
from anysize.geometry import Size, Window
from anysize.structures.raster import Raster

_LOCATIONS = 2048
_SURROUNDINGS = 512
"""Sparse labels are trained on with the pixels this far beyond their bounding box."""


class LabelledRegion(Raster):
    """One bool band that is true where an image is labelled. It is stored as runs, so a slide's takes little memory."""

    def __init__(self, rle: RLE, size: Size) -> None:
        self.size, self.channels, self.dtype = size, 1, np.dtype(bool)
        order = np.lexsort((rle.tops, rle.columns))
        self._rle = RLE(*(values[order] for values in rle))

    @classmethod
    def of(cls, inside: Sequence[Shape], outside: Sequence[Shape], size: Size) -> "LabelledRegion | None":
        """Return the pixels of `inside`, or of the image if that is empty, less those of `outside`. None means all."""
        if not inside and not outside:
            return None
        if inside:
            rle = union([shape.to_rle(size) for shape in inside])
        else:
            rle = RLE(np.arange(size[1]), np.zeros(size[1], np.int64), np.full(size[1], size[0]))
        return cls(difference(rle, union([shape.to_rle(size) for shape in outside])) if outside else rle, size)

    @property
    def share(self) -> float:
        return self._rle.area / Window.of(self.size).area

    def read(self, window: Window | None = None) -> np.ndarray:
        window = window or Window.of(self.size)
        first, last = np.searchsorted(self._rle.columns, [window.left, window.right])
        return RLE(*(values[first:last] for values in self._rle)).decode(window)[:, :, None]

    def contains(self, pixels: np.ndarray) -> np.ndarray:
        """Return (N,) bools for (N, 2) pixels of the image as (row, column)."""
        columns, tops, bottoms = self._rle
        positions = pixels[:, 1].astype(np.int64) * self.size[0] + pixels[:, 0].astype(np.int64)
        started = np.searchsorted(columns * self.size[0] + tops, positions, side="right")
        return positions < np.append(0, columns * self.size[0] + bottoms)[started]

    def sample_locations(self) -> np.ndarray:
        """Return (N, 2) evenly drawn pixels as (row, column), and the four that lie furthest out."""
        columns, tops, bottoms = self._rle
        ends = np.cumsum(bottoms - tops)
        drawn = np.random.default_rng(0).integers(ends[-1], size=min(_LOCATIONS, int(ends[-1])))
        extremes = [0, ends[-1] - 1, ends[bottoms.argmax()] - 1, (ends - bottoms + tops)[tops.argmin()]]
        offsets = np.concatenate([drawn, extremes])
        runs = np.searchsorted(ends, offsets, side="right")
        return np.column_stack([bottoms[runs] - (ends[runs] - offsets), columns[runs]]).astype(np.int32)


def focus_on_marks(record: Record, marks: np.ndarray, surroundings_share: float) -> Record:
    """Make crops and the holdout stay near (N, 2) marked pixels. A share of crops is placed anywhere between them."""
    low = np.maximum(marks.min(axis=0) - _SURROUNDINGS, 0)
    high = np.minimum(marks.max(axis=0) + _SURROUNDINGS + 1, record.size)
    rng, count = np.random.default_rng(0), round(surroundings_share * _LOCATIONS)
    locations = np.vstack([rng.choice(marks, _LOCATIONS - count), rng.integers(low, high, (count, 2)), low, high - 1])
    share = float(np.prod((high - low) / record.size))
    return replace(record, labelled_locations=locations.astype(np.int32), labelled_share=share)


def _list_locations_in_region(record: Record) -> np.ndarray:
    locations, region = record.labelled_locations, record.region
    assert locations is not None
    return locations[((locations >= region[:2]) & (locations < (region.bottom, region.right))).all(axis=1)]


def share_labelled(record: Record) -> float:
    """Estimate the share of the record's region that is labelled."""
    if record.labelled_locations is None:
        return 1.0
    in_region = len(_list_locations_in_region(record)) / len(record.labelled_locations)
    return min(record.labelled_share * Window.of(record.size).area * in_region / record.region.area, 1.0)


def draw_labelled_point(record: Record, rng: np.random.Generator) -> np.ndarray | None:
    """Draw a point (x, y) that a crop should contain. For a fully labelled image, return None and draw nothing."""
    if record.labelled_locations is None or not len(locations := _list_locations_in_region(record)):
        return None
    return rng.choice(locations)[::-1] + 0.5


def split_labelled_part(overview: np.ndarray, record: Record, share: float) -> tuple[Window, Window]:
    """Do what `split_by_region` does, within the bounding box of the record's labelled pixels."""
    assert record.labelled_locations is not None
    low, high = record.labelled_locations.min(axis=0), record.labelled_locations.max(axis=0) + 1
    scale = np.divide(overview.shape, record.size)
    (top, left), (bottom, right) = np.floor(low * scale).astype(int), np.ceil(high * scale).astype(int)
    bounds = Window.between(*low.tolist(), *high.tolist())
    train, val = split_by_region(overview[top:bottom, left:right], bounds.size, share, is_sparse=True)
    return train.shift(bounds.top, bounds.left), val.shift(bounds.top, bounds.left)
