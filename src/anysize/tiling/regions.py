"""The connected regions of a raster of classes, found block by block and joined across blocks."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from anysize.formats.masks.class_table import is_background
from anysize.formats.rle import expand_ranges
from anysize.geometry import Size, Window
from anysize.io.calibration import Calibration
from anysize.io.disk_copy import ScratchRaster
from anysize.io.views import MappedRaster
from anysize.structures import IGNORE, Schema
from anysize.structures.min_area import MinArea
from anysize.structures.raster import Raster

_BLOCK_SIDE = 512
_TOO_SMALL = IGNORE - 1


class RegionBlock(NamedTuple):
    """The N parts of regions in one window. A region may have several parts in one window."""

    window: Window
    labels: np.ndarray
    """(h, w) int32: 1 + the index of the part at each pixel, or 0."""
    ids: np.ndarray
    """(N,) the number of each part's region, from 1."""
    classes: np.ndarray
    is_last: np.ndarray
    """(N,) bool, true if no later block has a part of the region."""
    totals: np.ndarray
    """(N, k) the sums that `Regions.measure` gives, over each part's whole region."""


def find_background(schema: Schema) -> int | None:
    """Return the index of the background class. An imported model declares none, but may name one."""
    named = (index for index, name in enumerate(schema.names) if is_background(name))
    return next(named, None) if schema.background is None else schema.background


def make_class_raster(size: Size, schema: Schema) -> ScratchRaster:
    """Return an unwritten raster for class indices."""
    return ScratchRaster(size, np.int8 if len(schema.classes) <= np.iinfo(np.int8).max else np.int16)


def list_blocks(region: Window) -> list[Window]:
    """Cover a region with squares, row by row."""
    side = _BLOCK_SIDE
    rows, columns = range(region.top, region.bottom, side), range(region.left, region.right, side)
    return [Window(top, left, side, side).intersect(region) for top in rows for left in columns]


def read_padded(raster: Raster, window: Window, margin: int, region: Window) -> np.ndarray:
    """Return the values in a window and a margin around it, with IGNORE outside `region`."""
    grown = window.grow(margin)
    values, inside = np.full(grown.size, IGNORE, raster.dtype), grown.intersect(region)
    values[inside.relative_to(grown).slices] = raster.read(inside)[:, :, 0]
    return values


def find_row_runs(values: np.ndarray, *others: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the flat start index, the length and the value of each run of equal values (h, w) within a row.

    A run also ends where any of `others` changes.
    """
    is_start = np.ones(values.shape, bool)
    is_start[:, 1:] = values[:, 1:] != values[:, :-1]
    for other in others:
        is_start[:, 1:] |= other[:, 1:] != other[:, :-1]
    starts = np.flatnonzero(is_start)
    return starts, np.diff(starts, append=values.size), values.ravel()[starts]


def _connect(first: np.ndarray, second: np.ndarray, count: int) -> np.ndarray:
    """Return the component (count,) of each node, given edges. Components are numbered by their first nodes."""
    # Each round hooks roots onto smaller ones. On graphs as small as a block's, this is quicker than importing SciPy's.
    roots = np.arange(count)
    while (is_open := roots[first] != roots[second]).any():
        first, second = roots[first[is_open]], roots[second[is_open]]
        np.minimum.at(roots, np.maximum(first, second), np.minimum(first, second))
        while ((higher := roots[roots]) != roots).any():
            roots = higher
    return (np.cumsum(roots == np.arange(count)) - 1)[roots]


def label_runs(begins: np.ndarray, ends: np.ndarray, classes: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the 8-connected region of each run, from 0, and each region's class. Runs are sorted flat ranges."""
    # These are the runs of the next row that touch a run, if only at a corner.
    lows = np.searchsorted(ends, begins + width - (begins % width > 0), side="right")
    upper, lower = expand_ranges(lows, np.searchsorted(begins, ends + width + (ends % width > 0)))
    is_same = classes[upper] == classes[lower]
    components = _connect(upper[is_same], lower[is_same], len(begins))
    region_classes = np.empty(components.max(initial=-1) + 1, np.int64)
    region_classes[components] = classes
    return components, region_classes


def label_regions(values: np.ndarray, background: int | None) -> tuple[np.ndarray, np.ndarray]:
    """Return the labels (h, w) of the 8-connected regions of equal values, from 1, and each region's value."""
    starts, lengths, classes = find_row_runs(values)
    kept, labels = np.flatnonzero((classes != IGNORE) & (classes != background)), np.zeros(len(starts), np.int32)
    components, region_classes = label_runs(starts[kept], (starts + lengths)[kept], classes[kept], values.shape[1])
    labels[kept] = components + 1
    return np.repeat(labels, lengths).reshape(values.shape), region_classes


def _link(line: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Return (2, E) pairs of nodes that touch. The lines are (node, class) by pixel, (2, n) and (2, n + 2)."""
    neighbours = np.lib.stride_tricks.sliding_window_view(other, line.shape[1], axis=1)
    shifts, places = np.nonzero((neighbours[1] == line[1]) & (line[1] != IGNORE))
    pairs = np.unique(line[0, places] << 32 | neighbours[0, shifts, places])
    return np.stack([pairs >> 32, pairs & 0xFFFFFFFF])


class Regions:
    """The 8-connected regions of each class but the background, in a raster of class indices or in a `region` of it.

    Only the parts that touch a block's edge are kept in memory. They are the nodes of a graph, which is built here.
    `measure(window, labels, count)` returns (count, k) values for a block's parts, which are summed for each region.
    """

    def __init__(
        self,
        classes: Raster,
        background: int | None,
        region: Window | None = None,
        measure: Callable[[Window, np.ndarray, int], np.ndarray] = lambda window, labels, count: np.empty((count, 0)),
    ) -> None:
        self.classes, self.background, self.measure = classes, background, measure
        self.region = region = region or Window.of(classes.size)
        self._edge_parts: list[np.ndarray] = []
        self._only_block = None
        if max(region.size) <= _BLOCK_SIDE:
            self._only_block = region, *label_regions(classes.read(region)[:, :, 0], background)
        links, values, nodes, parts = [], [], 0, 0
        above, below = np.full((2, 2, region.width + 2), IGNORE, np.int64)
        for window, labels, part_classes in self._label_blocks():
            edge = np.setdiff1d(np.concatenate([labels[0], labels[-1], labels[:, 0], labels[:, -1]]), 0)
            by_label = np.full((2, len(part_classes) + 1), IGNORE, np.int64)
            by_label[:, edge] = nodes + np.arange(len(edge)), part_classes[edge - 1]
            if (left := window.left - region.left) == 0:
                above, below, before = below, above, np.full((2, window.height + 2), IGNORE, np.int64)
            links.append(_link(by_label[:, labels[0]], above[:, left : left + window.width + 2]))
            links.append(_link(by_label[:, labels[:, 0]], before))
            below[:, left + 1 : left + 1 + window.width] = by_label[:, labels[-1]]
            before[:, 1:-1] = by_label[:, labels[:, -1]]
            self._edge_parts.append(edge - 1)
            values.append(measure(window, labels, len(part_classes))[edge - 1])
            nodes, parts = nodes + len(edge), parts + len(part_classes)
        first, second = np.concatenate(links, axis=1)
        self._components = _connect(first, second, nodes)
        joined = self._components.max(initial=-1) + 1
        self.count = int(parts - nodes + joined)
        self._totals = np.zeros((joined, values[0].shape[1]))
        np.add.at(self._totals, self._components, np.concatenate(values))

    def _label_blocks(self) -> Iterator[tuple[Window, np.ndarray, np.ndarray]]:
        for window in list_blocks(self.region):
            yield self._only_block or (window, *label_regions(self.classes.read(window)[:, :, 0], self.background))

    def blocks(self) -> Iterator[RegionBlock]:
        """Yield the blocks row by row. Regions are numbered by their first block, and by their first pixel in it."""
        parts_left, known_ids = np.bincount(self._components), np.zeros(len(self._totals), np.int64)
        node = count = 0
        for (window, labels, classes), edge in zip(self._label_blocks(), self._edge_parts, strict=True):
            components = self._components[node : node + len(edge)]
            distinct, firsts = np.unique(components, return_index=True)
            new = firsts[known_ids[distinct] == 0]
            is_new, is_last = np.ones((2, len(classes)), bool)
            is_new[edge], is_new[edge[new]] = False, True
            ids = count + np.cumsum(is_new)
            known_ids[components[new]] = ids[edge[new]]
            np.subtract.at(parts_left, components, 1)
            totals = self.measure(window, labels, len(classes))
            ids[edge], is_last[edge] = known_ids[components], parts_left[components] == 0
            totals[edge] = self._totals[components]
            yield RegionBlock(window, labels, ids, classes, is_last, totals)
            node, count = node + len(edge), count + int(is_new.sum())


def remove_small_regions(
    blocks: Iterable[tuple[Window, np.ndarray]],
    image: Raster,
    region: Window,
    schema: Schema,
    limit: MinArea | None,
    counted: Raster | None = None,
) -> Iterator[tuple[Window, np.ndarray]]:
    """Take the int16 class indices that cover `region`, and yield them without the regions that are under `limit`.

    Small regions that touch each other get the class that they share the longest boundary with. If they have no
    neighbour, they become background, where there is one. Regions of the background are never removed.
    If `counted` is given, only the pixels at which it is 1 count for the area, and a region needs at least one.
    """
    if limit is None and counted is None:
        yield from blocks
        return
    limit = limit or MinArea.parse("1")
    calibration, background = Calibration.of(image), find_background(schema)
    calibration.check(limit)
    classes, marked = (make_class_raster(image.size, schema) for _ in range(2))
    windows, is_present = [], np.zeros(len(schema.classes) + 1, bool)
    for window, indices in blocks:
        classes.write(window, indices)
        is_present[find_row_runs(indices)[2]] = True
        windows.append(window)
    present = np.flatnonzero(is_present[:-1])

    def measure_share_of_limit(window: Window, labels: np.ndarray, count: int) -> np.ndarray:
        starts, lengths, owners = find_row_runs(labels if counted is None else labels * counted.read(window)[:, :, 0])
        rows, columns = np.divmod(starts, window.width)
        centres = np.stack([window.left + columns + lengths / 2, window.top + rows + 0.5], axis=1)
        shares = lengths / np.maximum(calibration.count_pixels(limit, centres), 1)
        return np.bincount(owners, shares, count + 1)[1:, None]

    def measure_boundaries(window: Window, labels: np.ndarray, count: int) -> np.ndarray:
        padded, (rows, columns) = read_padded(marked, window, 1, region), np.nonzero(labels)
        beside = np.stack([padded[rows + down, columns + right] for down, right in ((0, 1), (1, 0), (1, 2), (2, 1))])
        cells = (labels[rows, columns] - 1).astype(np.int64) * len(present) + np.searchsorted(present, beside)
        return np.bincount(cells[beside >= 0], minlength=count * len(present)).reshape(count, len(present))

    for block in Regions(classes, background, region, measure_share_of_limit).blocks():
        is_small = np.append(False, block.totals[:, 0] < 1 - 1e-11)[block.labels]
        marked.write(block.window, np.where(is_small, _TOO_SMALL, classes.read(block.window)[:, :, 0]))
    small = MappedRaster(marked, lambda values: (values == _TOO_SMALL).view(np.int8))
    for block in Regions(small, 0, region, measure_boundaries).blocks():
        if len(block.ids):
            alone = IGNORE if background is None else background
            chosen = np.where(block.totals.any(axis=1), present[block.totals.argmax(axis=1)], alone)
            new = np.append(IGNORE, chosen)[block.labels]
            classes.write(block.window, np.where(new == IGNORE, classes.read(block.window)[:, :, 0], new))
    for window in windows:
        yield window, classes.read(window)[:, :, 0].astype(np.int16)
