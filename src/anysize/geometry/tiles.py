"""Tile grids. A grid is the product of two axes, so its blending weights are too."""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from anysize.geometry.window import Size, Window, round_up


@dataclass(frozen=True)
class Axis:
    """Overlapping tiles along one side of an image."""

    length: int
    tile: int
    starts: tuple[int, ...]
    halo: int | None
    """The margin of a tile that is discarded where a neighbour covers it. None: overlaps are averaged evenly."""

    @classmethod
    def cover(cls, length: int, tile: int, stride: int, halo: int | None) -> "Axis":
        """Tiles every `stride` pixels. The last is shifted back to end on the edge; none is longer than the side."""
        tile = min(tile, length)
        return cls(length, tile, (*range(0, length - tile, stride), length - tile), halo)

    def touching(self, start: int, end: int) -> list[int]:
        """Indices of the tiles that reach into pixels `start` to `end`."""
        return list(range(bisect_right(self.starts, start - self.tile), bisect_left(self.starts, end)))

    @cached_property
    def spans(self) -> tuple[list[int], list[int]]:
        """For each tile, the pixel at which its weight rises above 0, and the one at which it is 0 again."""
        halos = [0, *(self._halo_of(self.tile - later + start) for start, later in pairwise(self.starts)), 0]
        firsts = [start + halo for start, halo in zip(self.starts, halos, strict=False)]
        return firsts, [start + self.tile - halo for start, halo in zip(self.starts, halos[1:], strict=True)]

    def counting(self, start: int, end: int) -> range:
        """Indices of the tiles that have any weight in pixels `start` to `end`."""
        firsts, ends = self.spans
        return range(bisect_right(ends, start), bisect_left(firsts, end))

    def zones(self, start: int, end: int) -> list[tuple[int, int]]:
        """Pixels `start` to `end`, cut wherever a tile's weight begins or ends."""
        cuts = {edges[index] for edges in self.spans for index in self.counting(start, end)}
        return list(pairwise([start, *sorted(cut for cut in cuts if start < cut < end), end]))

    @property
    def depth(self) -> int:
        """The most tiles that cover one pixel."""
        return max(len(self.touching(start, start + 1)) for start in self.starts)

    @cached_property
    def weights(self) -> np.ndarray:
        """(tiles, tile) float32. At every pixel, the weights of the tiles that cover it sum to one."""
        weights = np.ones((len(self.starts), self.tile))
        if self.halo is not None:
            for index, step in enumerate(np.diff(self.starts).tolist()):
                rise = self._rise(self.tile - step)
                weights[index + 1, : len(rise)] *= rise
                weights[index, step:] *= rise[::-1]
        total = np.zeros(self.length)
        for start, row in zip(self.starts, weights, strict=True):
            total[start : start + self.tile] += row
        shares = [row / total[start : start + self.tile] for start, row in zip(self.starts, weights, strict=True)]
        return np.array(shares, dtype=np.float32)

    def _halo_of(self, overlap: int) -> int:
        return min(self.halo or 0, overlap // 2)

    def _rise(self, overlap: int) -> np.ndarray:
        """A tile's weight across its overlap with the one before: 0 in the halo, then a raised cosine up to 1."""
        halo = self._halo_of(overlap)
        position = (np.arange(overlap) + 0.5 - halo) / max(overlap - 2 * halo, 1e-9)
        return np.sin(np.clip(position, 0, 1) * np.pi / 2) ** 2


def even_tiles(length: int, largest: int, overlap: int, multiple: int) -> tuple[int, int]:
    """The side and stride of the fewest tiles of up to `largest` that cover `length`, made as small as they can be."""
    longest = (largest - overlap) // multiple * multiple
    if length <= largest or not longest:
        return largest, largest - overlap
    count = -(-(length - overlap) // longest)
    stride = round_up(-(-(length - overlap) // count), multiple)
    return min(round_up(stride + overlap, multiple), largest), stride


@dataclass(frozen=True)
class TileGrid:
    rows: Axis
    columns: Axis

    @property
    def size(self) -> Size:
        return self.rows.length, self.columns.length

    @property
    def tile(self) -> Size:
        return self.rows.tile, self.columns.tile

    def touching(self, window: Window) -> list[tuple[int, int]]:
        """(row, column) of each tile that reaches into `window`, in reading order."""
        columns = self.columns.touching(window.left, window.right)
        return [(row, column) for row in self.rows.touching(window.top, window.bottom) for column in columns]

    def counting(self, window: Window) -> list[tuple[int, int]]:
        """Those of `touching` that have any weight in `window`."""
        columns = self.columns.counting(window.left, window.right)
        return [(row, column) for row in self.rows.counting(window.top, window.bottom) for column in columns]

    def span(self, row: int, column: int) -> Window:
        """The part of a tile's window in which it has any weight."""
        (tops, bottoms), (lefts, rights) = self.rows.spans, self.columns.spans
        return Window.between(tops[row], lefts[column], bottoms[row], rights[column])

    def window(self, row: int, column: int) -> Window:
        return Window(self.rows.starts[row], self.columns.starts[column], *self.tile)
