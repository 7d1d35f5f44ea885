"""Run-length encoded masks. Their cost grows with a mask's outline, and not with its area or its image."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from anysize.errors import InputError
from anysize.geometry import Size, Window
from anysize.structures.raster import Raster

MAX_COMPONENTS = 1 << 22
MAX_SIDE = 1 << 20
"""The longest side that a file may state for a mask. Decoding takes memory in proportion to it."""
_STRIP_WIDTH = 256


class RLE(NamedTuple):
    """A binary mask as vertical runs of pixels. Each field is (N,) int64. No two runs overlap, and none is empty."""

    columns: np.ndarray
    tops: np.ndarray
    bottoms: np.ndarray
    """The row after the last pixel of each run."""

    @classmethod
    def without_empty_runs(cls, columns: np.ndarray, tops: np.ndarray, bottoms: np.ndarray) -> "RLE":
        kept = bottoms > tops
        return cls(columns[kept], tops[kept], bottoms[kept])

    @classmethod
    def from_mask(cls, mask: np.ndarray, top: int = 0, left: int = 0) -> "RLE":
        """Encode an (h, w) bool mask whose corner is at (top, left) in the image."""
        columns, rows = np.nonzero(np.diff(mask.T, axis=1, prepend=False, append=False))
        return cls(columns[::2].astype(np.int64) + left, rows[::2] + top, rows[1::2] + top)

    @classmethod
    def from_counts(cls, counts: np.ndarray, height: int) -> "RLE":
        """Decode COCO's counts, which alternate between background and object, and go down each column in turn."""
        ends = np.cumsum(counts, dtype=np.int64)
        return cls.from_ranges(ends[:-1:2], ends[1::2], height)

    @classmethod
    def from_ranges(cls, starts: np.ndarray, stops: np.ndarray, height: int) -> "RLE":
        """Decode disjoint ranges of pixel numbers, which start at 0 and go down each column in turn."""
        run, columns = expand_ranges(starts // height, (stops - 1) // height + 1)
        origin = columns * height
        tops, bottoms = np.maximum(starts[run] - origin, 0), np.minimum(stops[run] - origin, height)
        return cls.without_empty_runs(columns, tops, bottoms)

    def to_counts(self, height: int) -> np.ndarray:
        """Return COCO's counts for an image of this height, without the last run of background."""
        edges = np.concatenate([self.columns * height + rows for rows in (self.tops, self.bottoms)])
        # A run that ends one column and a run that begins the next are a single run.
        positions, repeats = np.unique(edges, return_counts=True)
        return np.diff(positions[repeats == 1], prepend=0)

    @property
    def area(self) -> int:
        return int((self.bottoms - self.tops).sum())

    @property
    def window(self) -> Window:
        """The tight bounding box. Its area is 0 if the mask is empty."""
        if not len(self.columns):
            return Window(0, 0, 0, 0)
        top, left, bottom, last = self.tops.min(), self.columns.min(), self.bottoms.max(), self.columns.max()
        return Window.between(int(top), int(left), int(bottom), int(last) + 1)

    def clip(self, window: Window) -> "RLE":
        inside = (self.columns >= window.left) & (self.columns < window.right)
        tops, bottoms = np.maximum(self.tops, window.top), np.minimum(self.bottoms, window.bottom)
        return RLE.without_empty_runs(self.columns[inside], tops[inside], bottoms[inside])

    def shift(self, down: int, right: int) -> "RLE":
        return RLE(self.columns + right, self.tops + down, self.bottoms + down)

    def transpose(self) -> "RLE":
        """Return the mask with rows and columns swapped. This is how runs that go along the rows are read."""

        def list_pixels(mask: RLE) -> tuple[np.ndarray, np.ndarray]:
            run, rows = expand_ranges(mask.tops, mask.bottoms)
            order = np.lexsort((mask.columns[run], rows))
            return rows[order], mask.columns[run][order]

        # A horizontal run starts at a pixel that has none to its left, and stops at a gap that has one.
        shifted = self.shift(0, 1)
        rows, starts = list_pixels(difference(self, shifted))
        return RLE(rows, starts, list_pixels(difference(shifted, self))[1])

    def decode(self, window: Window) -> np.ndarray:
        """Return the pixels of a window of the image as a bool array."""
        columns, tops, bottoms = self.clip(window)
        steps = np.zeros((window.height + 1, window.width), np.int8)
        steps[tops - window.top, columns - window.left] = 1
        steps[bottoms - window.top, columns - window.left] -= 1
        return np.cumsum(steps[:-1], axis=0, dtype=np.int8).view(bool)

    def resize(self, old: Size, new: Size) -> "RLE":
        """Return the mask for an image of another size. Each new pixel takes the value under its centre."""
        if old == new:
            return self

        def scale_edges(edges: np.ndarray, axis: int) -> np.ndarray:
            # This is ceil(edges * new / old - 0.5), in exact integer arithmetic.
            return -((old[axis] - 2 * edges * new[axis]) // (2 * old[axis]))

        run, columns = expand_ranges(scale_edges(self.columns, 1), scale_edges(self.columns + 1, 1))
        return RLE.without_empty_runs(columns, scale_edges(self.tops, 0)[run], scale_edges(self.bottoms, 0)[run])


EMPTY = RLE(*np.empty((3, 0), np.int64))

Components = dict[int, list[RLE]]
"""The connected components of each value of a mask."""


def find_runs(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the flat start index, the length and the value of each run of equal pixels, in row-major order."""
    flat = keys.ravel()
    starts = np.concatenate([np.zeros(min(flat.size, 1), np.intp), np.flatnonzero(flat[1:] != flat[:-1]) + 1])
    return starts, np.append(starts[1:], flat.size)[: len(starts)] - starts, flat[starts]


def expand_ranges(starts: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the range index and the value of every integer in the ranges.

    For example, starts [2, 7] and stops [4, 8] give ([0, 0, 1], [2, 3, 7]).
    """
    lengths = np.maximum(stops - starts, 0)
    which = np.repeat(np.arange(len(lengths)), lengths)
    return which, np.arange(len(which)) + (starts - np.cumsum(lengths) + lengths)[which]


def union(masks: list[RLE]) -> RLE:
    return masks[0] if len(masks) == 1 else _where_positive(masks, [1] * len(masks))


def difference(kept: RLE, removed: RLE) -> RLE:
    return _where_positive([kept, removed], [1, -1])


def _where_positive(masks: list[RLE], weights: list[int]) -> RLE:
    """Return the pixels at which the weights of the masks that cover them add up to more than 0."""
    columns, tops, bottoms = (np.concatenate(values) for values in zip(*masks, strict=True))
    run_weights = np.repeat(weights, [len(mask.columns) for mask in masks])
    # Going down a column, a run adds its weight at its top and subtracts it at its bottom.
    columns, rows = np.tile(columns, 2), np.concatenate([tops, bottoms])
    deltas = np.concatenate([run_weights, -run_weights])
    order = np.lexsort((-deltas, rows, columns))
    is_positive = np.cumsum(deltas[order]) > 0
    edges = order[np.diff(is_positive, prepend=False)]
    return RLE.without_empty_runs(columns[edges[::2]], rows[edges[::2]], rows[edges[1::2]])


def encode_values(plane: Raster, background: int) -> dict[int, RLE]:
    """Return the mask of each value of a one-channel raster, by ascending value. The raster is read in strips."""
    table = _run_table(plane, background)
    values, firsts = np.unique(table[0], return_index=True)
    masks = (RLE(*part) for part in np.split(table[1:], firsts[1:], axis=1))
    return dict(zip(values.tolist(), masks, strict=False))


def connected_components(plane: Raster, background: int, path: Path) -> Components:
    """Return the 8-connected components of each value of a one-channel raster, by ascending value."""
    return _find_components(_run_table(plane, background), plane.size, path)


def split_components(mask: RLE, size: Size, path: Path) -> list[RLE]:
    """Return the 8-connected components of a mask on an image of `size`."""
    table = np.array([np.ones_like(mask.columns), *mask])
    return _find_components(table[:, np.lexsort((mask.tops, mask.columns))], size, path).get(1, [])


def _find_components(table: np.ndarray, size: Size, path: Path) -> Components:
    from scipy.sparse import coo_array, csgraph

    height, width = size
    values, columns, tops, bottoms = table
    # Pack (value, column, row) into one sorted key, then binary-search for touching runs in the next column.
    origins = (np.unique(values, return_inverse=True)[1] * (width + 1) + columns) * (height + 1)
    next_origins = origins + height + 1
    starts = np.searchsorted(origins + bottoms, next_origins + tops)
    stops = np.searchsorted(origins + tops, next_origins + bottoms, side="right")
    links = expand_ranges(starts, stops)
    adjacency = coo_array((np.ones(len(links[0]), bool), links), (len(values), len(values)))
    count, labels = csgraph.connected_components(adjacency)
    if count > MAX_COMPONENTS:
        cause = f"the mask has {count:,} connected components, and the limit is {MAX_COMPONENTS:,}"
        raise InputError(cause, "Cut it into tiles.", path)
    components: Components = {}
    sorted_table = table[:, np.argsort(labels, kind="stable")]
    for runs in np.split(sorted_table, np.cumsum(np.bincount(labels)), axis=1)[:-1]:
        components.setdefault(int(runs[0, 0]), []).append(RLE(*runs[1:]))
    return components


def _run_table(plane: Raster, background: int) -> np.ndarray:
    """Return (4, N) int64: the value, column, top and bottom of each vertical run, sorted in that order."""
    height, width = plane.size
    tables = []
    for left in range(0, width, _STRIP_WIDTH):
        strip = plane.read(Window(0, left, height, min(_STRIP_WIDTH, width - left)))[:, :, 0]
        starts, lengths, values = find_runs(strip.T)
        starts, lengths, values = (array[values != background] for array in (starts, lengths, values))
        run, columns = expand_ranges(starts // height, (starts + lengths - 1) // height + 1)
        tops = starts[run] - columns * height
        bottoms = np.minimum(tops + lengths[run], height)
        tables.append(np.array([values[run], columns + left, np.maximum(tops, 0), bottoms], np.int64))
    table = np.concatenate(tables, axis=1)
    return table[:, np.argsort(table[0], kind="stable")]
