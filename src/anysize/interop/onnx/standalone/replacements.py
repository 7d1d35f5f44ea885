"""NumPy versions of the definitions that need another library, or far more of anysize.

In the script, each takes the place of the definition of the same name.
"""

import heapq
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any

import numpy as np

from anysize.geometry import Window
from anysize.interop.onnx.standalone.pairs import find_close_pairs
from anysize.methods.grouping import Votes
from anysize.methods.peaks import _FLAT_TOLERANCE
from anysize.structures.boxes import shared_box_areas, windows_to_boxes
from anysize.structures.masks import CroppedMask
from anysize.tiling.regions import label_regions

InputSpec = SimpleNamespace
InstanceSettings = SimpleNamespace
ImageFilter = SimpleNamespace
View = Any


class Raster:
    """An image (H, W, C). In one of floats, a pixel that is not finite has no data."""

    def __init__(self, pixels: np.ndarray) -> None:
        self._pixels, self.size, self.channels, self.dtype = pixels, pixels.shape[:2], pixels.shape[2], pixels.dtype
        self.may_have_nodata, self.georeference = pixels.dtype.kind == "f", None

    def read(self, window: Window | None = None) -> np.ndarray:
        return self._pixels if window is None else self._pixels[window.slices]

    def valid(self, pixels: np.ndarray) -> np.ndarray:
        return np.asarray(np.isfinite(pixels).all(axis=2))


ArrayRaster = Raster


class RasterView(Raster):
    def __init__(self, source: Raster) -> None:
        vars(self).update(vars(source), source=source)


@dataclass(frozen=True, eq=False)
class Objects:
    """A table with a row for each object."""

    windows: np.ndarray
    """(N, 4) as (top, left, height, width), tight around the masks."""
    masks: list[np.ndarray]
    """Bool arrays, each the size of its window."""
    classes: np.ndarray
    scores: np.ndarray

    @classmethod
    def of(cls, cropped_masks: Iterable[CroppedMask | None], classes: Any, *, scores: Any) -> "Objects":
        """Build the table. An object whose mask is None is left out."""
        kept = {row: cropped for row, cropped in enumerate(cropped_masks) if cropped is not None}
        windows = np.array([cropped.window for cropped in kept.values()], np.int64).reshape(-1, 4)
        masks, rows = [cropped.mask for cropped in kept.values()], list(kept)
        return cls(windows, masks, np.asarray(classes, np.int64)[rows], np.asarray(scores, np.float64)[rows])

    def __len__(self) -> int:
        return len(self.masks)

    def __getitem__(self, which: np.ndarray) -> "Objects":
        rows = np.arange(len(self))[which]
        return Objects(self.windows[rows], [self.masks[row] for row in rows], self.classes[rows], self.scores[rows])

    @property
    def boxes(self) -> np.ndarray:
        return windows_to_boxes(self.windows)

    def patch(self, index: int) -> CroppedMask:
        return CroppedMask(Window(*self.windows[index].tolist()), self.masks[index])

    def patches(self) -> Iterator[CroppedMask]:
        return map(self.patch, range(len(self)))

    def pixel_counts(self) -> np.ndarray:
        return np.array([np.count_nonzero(mask) for mask in self.masks], np.int64)

    def find_overlapping(self, window: Window) -> np.ndarray:
        return np.flatnonzero(shared_box_areas(self.boxes, windows_to_boxes(np.array([window]))))

    def shift(self, down: int, right: int) -> "Objects":
        return replace(self, windows=self.windows + np.array([down, right, 0, 0]))

    def cut(self, trim: Callable[[CroppedMask], CroppedMask | None]) -> "Objects":
        return Objects.of(map(trim, self.patches()), self.classes, scores=self.scores)

    def crop(self, window: Window) -> "Objects":
        return self.cut(lambda cropped: cropped.clip(window)).shift(-window.top, -window.left)


def find_local_maxima(heat: np.ndarray, radius: int, min_score: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the positions (N, 2) and heights (N,) of the maxima within `radius`. A flat maximum gives its centre."""
    if heat.max() < min_score:
        return np.empty((0, 2)), np.empty(0)
    highest = heat
    for _ in range(2):  # Each pass takes the maximum down the columns, and transposes.
        padded = np.pad(highest, ((radius, radius), (0, 0)), "edge")
        highest = np.lib.stride_tricks.sliding_window_view(padded, len(highest), axis=0).max(axis=0)
    is_maximum = (heat >= highest * (1 - _FLAT_TOLERANCE)) & (highest >= min_score) & (heat > 0)
    rows, columns = np.nonzero(is_maximum)
    components = label_regions(is_maximum.view(np.int8), 0)[0][rows, columns] - 1
    areas = np.bincount(components)
    heights = np.zeros(len(areas))
    np.maximum.at(heights, components, highest[rows, columns])
    return np.column_stack([np.bincount(components, axis) / areas + 0.5 for axis in (columns, rows)]), heights


def _find_sinks(successors: np.ndarray) -> np.ndarray:
    """Follow `successors` (N,) from each node until a cycle is reached, and return that cycle's lowest node."""
    lowest = np.arange(len(successors))
    for _ in range(len(successors).bit_length()):
        lowest, successors = np.minimum(lowest, lowest[successors]), successors[successors]
    return np.asarray(lowest[successors])


def _find_nearest(votes: Votes, places: np.ndarray, count: int, reach: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the distances (N, count) to the nearest places in units of the object's size, and their indices.

    The index is -1 beyond `reach`.
    """
    peaks, found, lengths = find_close_pairs(votes.centres, places, reach * votes.sizes)
    order = np.lexsort((lengths, peaks))
    ranks = np.arange(len(peaks)) - np.searchsorted(peaks, peaks)
    order, ranks = order[ranks < count], ranks[ranks < count]
    distances, indices = np.full((len(votes.sizes), count), np.inf), np.full((len(votes.sizes), count), -1)
    distances[peaks[order], ranks], indices[peaks[order], ranks] = lengths[order], found[order]
    return distances / votes.sizes[:, None], indices


def assign(rows: np.ndarray, columns: np.ndarray, gains: np.ndarray) -> np.ndarray:
    """Return the indices of the pairs with the highest total gain in which no row and no column occurs twice.

    This is the Hungarian method, by shortest augmenting paths. Each row has a spare column that leaves it unpaired.
    """
    costs: dict[int, dict[int, float]] = {}
    for row, column, gain in zip(rows.tolist(), columns.tolist(), gains.tolist(), strict=True):
        costs.setdefault(row, {-1 - row: 0.0})[column] = -gain
    row_of: dict[int, int] = {}
    column_of: dict[int, int] = {}
    prices: dict[int, float] = {}
    for start in costs:
        reached: dict[int, tuple[float, int]] = {}
        queue, row, length = [(math.inf, 0, 0)], start, 0.0
        while True:
            for column, cost in costs[row].items():
                heapq.heappush(queue, (length + cost + prices.get(column, 0), column, row))
            while (entry := heapq.heappop(queue))[1] in reached:
                pass
            distance, column, row = entry
            reached[column] = distance, row
            if column not in row_of:
                break
            row = row_of[column]
            length = distance - costs[row][column] - prices.get(column, 0)
        for other, (other_distance, _) in reached.items():
            prices[other] = prices.get(other, 0) + distance - other_distance
        while start not in column_of:
            row = row_of[column] = reached[column][1]
            column_of[row], column = column, column_of.get(row, column)
    return np.flatnonzero([column_of[row] == column for row, column in zip(rows, columns, strict=True)])
