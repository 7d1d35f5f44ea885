"""Grids of overlapping tiles. A tile's blending weights are the outer product of its weights along the two axes."""

import math
from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from anysize.geometry.sizes import Size, Window, round_up


@dataclass(frozen=True)
class Axis:
    """Overlapping tiles along one side of an image."""

    length: int
    tile: int
    starts: tuple[int, ...]
    halo: int | None
    """The margin of a tile that is discarded where a neighbour covers it. With None, overlaps are averaged."""

    @classmethod
    def cover(cls, length: int, tile: int, stride: int, halo: int | None) -> "Axis":
        """Place a tile every `stride` pixels, with the last shifted back to end at the edge of the image."""
        tile = min(tile, length)
        return cls(length, tile, (*range(0, length - tile, stride), length - tile), halo)

    def overlapping(self, start: int, end: int) -> list[int]:
        """Return the indices of the tiles that overlap the pixels from `start` to `end`."""
        return list(range(bisect_right(self.starts, start - self.tile), bisect_left(self.starts, end)))

    @cached_property
    def spans(self) -> tuple[list[int], list[int]]:
        """The start and the end of the range of pixels in which each tile's weight is above 0, as two lists."""
        overlaps = (start + self.tile - next_start for start, next_start in pairwise(self.starts))
        halos = [0, *map(self._limit_halo, overlaps), 0]
        firsts = [start + halo for start, halo in zip(self.starts, halos, strict=False)]
        return firsts, [start + self.tile - halo for start, halo in zip(self.starts, halos[1:], strict=True)]

    def contributing(self, start: int, end: int) -> range:
        """Return the indices of the tiles whose weight is above 0 anywhere from `start` to `end`."""
        firsts, ends = self.spans
        return range(bisect_right(ends, start), bisect_left(firsts, end))

    def split_by_tiles(self, start: int, end: int) -> list[tuple[int, int]]:
        """Split the pixels from `start` to `end` into ranges, within each of which the same tiles contribute."""
        cuts = {edges[index] for edges in self.spans for index in self.contributing(start, end)}
        return list(pairwise([start, *sorted(cut for cut in cuts if start < cut < end), end]))

    @cached_property
    def weights(self) -> np.ndarray:
        """The (tiles, tile) float32 blending weights. At every pixel, those of the tiles that cover it sum to one."""
        weights = np.ones((len(self.starts), self.tile))
        if self.halo is not None:
            for index, step in enumerate(np.diff(self.starts).tolist()):
                ramp = self._compute_ramp(self.tile - step)
                weights[index + 1, : len(ramp)] *= ramp
                weights[index, step:] *= ramp[::-1]
        total = np.zeros(self.length)
        for start, row in zip(self.starts, weights, strict=True):
            total[start : start + self.tile] += row
        for start, row in zip(self.starts, weights, strict=True):
            row /= total[start : start + self.tile]
        return weights.astype(np.float32)

    def _limit_halo(self, overlap: int) -> int:
        return min(self.halo or 0, overlap // 2)

    def _compute_ramp(self, overlap: int) -> np.ndarray:
        """Return a tile's weights where it overlaps the previous tile: 0 in the halo, then a raised cosine up to 1."""
        halo = self._limit_halo(overlap)
        position = (np.arange(overlap) + 0.5 - halo) / max(overlap - 2 * halo, 1e-9)
        return np.sin(np.clip(position, 0, 1) * np.pi / 2) ** 2


def fit_tiles(length: int, max_side: int, overlap: int, multiple: int) -> tuple[int, int]:
    """Return the tile side and stride that cover `length` with the fewest tiles, and then with the smallest ones."""
    max_stride = (max_side - overlap) // multiple * multiple
    if length <= max_side or not max_stride:
        return max_side, max_side - overlap
    count = math.ceil((length - overlap) / max_stride)
    stride = round_up(math.ceil((length - overlap) / count), multiple)
    return min(round_up(stride + overlap, multiple), max_side), stride


@dataclass(frozen=True)
class TileGrid:
    """Overlapping tiles that cover an image. A tile is named by its (row, column) in the grid."""

    rows: Axis
    columns: Axis

    @property
    def size(self) -> Size:
        return self.rows.length, self.columns.length

    @property
    def tile(self) -> Size:
        return self.rows.tile, self.columns.tile

    def overlapping(self, window: Window) -> list[tuple[int, int]]:
        """List the tiles that overlap `window`, row by row."""
        columns = self.columns.overlapping(window.left, window.right)
        return [(row, column) for row in self.rows.overlapping(window.top, window.bottom) for column in columns]

    def contributing(self, window: Window) -> list[tuple[int, int]]:
        """List the tiles whose weight is above 0 anywhere in `window`, row by row."""
        columns = self.columns.contributing(window.left, window.right)
        return [(row, column) for row in self.rows.contributing(window.top, window.bottom) for column in columns]

    def span(self, row: int, column: int) -> Window:
        """Return the part of a tile's window in which its weight is above 0."""
        (tops, bottoms), (lefts, rights) = self.rows.spans, self.columns.spans
        return Window.between(tops[row], lefts[column], bottoms[row], rights[column])

    def window(self, row: int, column: int) -> Window:
        return Window(self.rows.starts[row], self.columns.starts[column], *self.tile)
