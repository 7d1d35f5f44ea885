"""The order in which an image is swept, and what that order holds in memory.

An image is cut into stripes from left to right, a stripe into bands from top to bottom, and a band into panels. Where
a band is one panel, whole rows of tiles are held. Where it has a panel for each tile, only their lower margins are.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from anysize.geometry import Size, Window, round_up
from anysize.ops.fields import Field
from anysize.tiling.view import View

BLOCK_COPIES = 6
"""Of a block's scores, while they are resized, blended and averaged."""
_WORTH_PANELS = 4
"""Panels make for fewer and taller blocks, which is worth the memory of this many."""
_BAND_BYTES = 4
"""For each pixel: the 16-bit labels of the band that is filled, and of the one that is being written."""


@dataclass(frozen=True)
class TileCost:
    """What a decoded tile holds."""

    channels: int
    whole: float
    least: float
    """Bytes for each of its pixels: at first, and when it has given up all the rows that it can."""

    @classmethod
    def of(cls, tile: Field) -> "TileCost":
        pixels, last = tile.size[0] * tile.size[1], tile.below(tile.size[0] - 1)
        return cls(len(tile.read(Window(0, 0, 1, 1))), tile.held_bytes / pixels, last.held_bytes / pixels)


@dataclass(frozen=True)
class Course:
    """Ways to sweep `views`, resized to `size`."""

    views: Sequence[View]
    size: Size
    tile: TileCost
    step: int
    """Stripes are multiples of this wide."""
    block_bytes: int
    margin: int = 0
    """How far beyond each block the reader looks."""
    in_strips: bool = False
    """Whether blocks must be as wide as the stripe, as for scores on their way to a file."""

    def stripe_width(self, length: int, wished: int, room: float, widest: int) -> int:
        """Even stripes over `length` that hold at most `wished` bytes, or else `room`, or else as little as they can.

        Tiles on the border of two stripes are run twice, so a wish alone does not make them narrower than two tiles.
        """
        count = math.ceil(length / max(widest, 2 * self.narrowest))
        while True:
            width = round_up(math.ceil(length / count), self.step)
            limit = min(wished, room) if length / (count + 1) >= 2 * self.narrowest else room
            if width <= self.narrowest or self.held(width) <= limit:
                return max(width, self.narrowest)
            count += max(count // 16, 1)

    @cached_property
    def narrowest(self) -> int:
        """A stripe of one tile. A single tile stays in memory, and so can be read in stripes of any width."""
        tiled = [view for view in self.views if view.grid.tile != view.grid.size]
        return round_up(
            math.ceil(max((view.grid.tile[1] / self._zoom(view, 1) for view in tiled), default=1)), self.step
        )

    def held(self, width: int) -> float:
        """The most bytes that are held in stripes of `width`."""
        width = min(width, self.size[1])
        return self._held_in_panels(width) if self._by_tile(width) else self._held_in_rows(width)

    def panels(self, stripe: Window) -> Iterator[tuple[Window, Window]]:
        """Each panel in turn, with the band that holds it."""
        by_tile = self._by_tile(stripe.width)
        lefts = _between(self._edges(self.views[0], 1), stripe.left, stripe.right) if by_tile else []
        edges = {
            edge for view in self.views for edge in self._edges(view, 0)[:: self._rows_at_once(view, stripe.width)]
        }
        for top, bottom in pairwise([stripe.top, *_between(sorted(edges), stripe.top, stripe.bottom), stripe.bottom]):
            band = Window.between(top, stripe.left, bottom, stripe.right)
            if by_tile:
                sides = pairwise([stripe.left, *lefts, stripe.right])
                yield from ((band, Window.between(top, left, bottom, right)) for left, right in sides)
            else:
                yield from ((strip, strip) for strip in self.blocks(band))

    def blocks(self, panel: Window) -> Iterator[Window]:
        """Strips of a panel whose scores take about `block_bytes`."""
        height = self._block_height(panel.width)
        for top in range(panel.top, panel.bottom, height):
            yield Window(top, panel.left, min(height, panel.bottom - top), panel.width)

    def _by_tile(self, width: int) -> bool:
        return self._held_in_panels(width) < self._held_in_rows(width) + _WORTH_PANELS * self.block_bytes

    def _zoom(self, view: View, axis: int) -> float:
        return view.size[axis] / self.size[axis]

    def _reach(self, view: View, axis: int) -> int:
        """How many of the view's pixels beyond a block are read for it."""
        return math.ceil(self.margin * self._zoom(view, axis) + (view.size != self.size) * (2 + self._zoom(view, axis)))

    def _edges(self, view: View, axis: int) -> list[int]:
        """For each row or column of a view's tiles, where the blocks begin that may need it."""
        firsts = (view.grid.rows, view.grid.columns)[axis].spans[0]
        return [math.floor((first - self._reach(view, axis)) / self._zoom(view, axis)) for first in firsts]

    @cached_property
    def _pixel_bytes(self) -> float:
        zoom = max(self._zoom(view, 0) * self._zoom(view, 1) for view in self.views)
        return 4 * max(self.tile.channels, 4) * max(zoom, 1)

    def _block_height(self, width: int) -> int:
        return max(int(self.block_bytes / (self._pixel_bytes * width)), 2 * self.margin, 1)

    def _block_peak(self, width: int) -> float:
        height = min(self._block_height(width) + 2 * self.margin, self.size[0])
        return BLOCK_COPIES * self._pixel_bytes * height * (width + 2 * self.margin)

    def _across(self, view: View, width: float) -> int:
        """The most columns of tiles that a stripe of `width` needs."""
        firsts, ends = map(np.array, view.grid.columns.spans)
        length = width * self._zoom(view, 1) + 2 * self._reach(view, 1)
        return int((np.searchsorted(firsts, ends - 1 + length) - np.arange(len(ends))).max())

    def _rows_at_once(self, view: View, width: int) -> int:
        return min(math.ceil(view.at_once / self._across(view, width)), len(view.grid.rows.starts))

    def _tile_bytes(self, view: View) -> float:
        return self.tile.whole * view.grid.tile[0] * view.grid.tile[1]

    def _margins_bytes(self, view: View) -> float:
        """The most that one column keeps of the tiles above, when it comes to a new row."""
        rows = view.grid.rows
        firsts, most = rows.spans[0], 0.0
        # Rows are evenly spaced but for the last, so the last few tell all.
        for index in range(max(len(firsts) - 3, 1), len(firsts)):
            top = firsts[index] - 2 * self._reach(view, 0)
            above = (row for row in rows.counting(top, top + 1) if row < index)
            shares = [(rows.starts[row] + rows.tile - top) / rows.tile for row in above]
            most = max(most, sum(max(self.tile.whole * min(share, 1), self.tile.least) for share in shares))
        return most * view.grid.tile[0] * view.grid.tile[1]

    def _held_in_rows(self, width: int) -> float:
        tiles = sum(
            self._across(view, width)
            * (self._tile_bytes(view) * self._rows_at_once(view, width) + self._margins_bytes(view))
            for view in self.views
        )
        return tiles + self._block_peak(width)

    def _held_in_panels(self, width: int) -> float:
        view, *others = self.views
        if self.in_strips or others or view.mirrored or view.at_once > 1:
            return math.inf
        height, side = (view.grid.tile[axis] / self._zoom(view, axis) for axis in (0, 1))
        margins = (self._across(view, width) + self._across(view, 1)) * self._margins_bytes(view)
        tiles = self._across(view, 1) * self._tile_bytes(view)
        return tiles + margins + _BAND_BYTES * height * width + self._block_peak(min(math.ceil(side), width))


def _between(edges: list[int], start: int, end: int) -> list[int]:
    """The distinct ones of sorted `edges` that lie strictly between two pixels."""
    return sorted(set(edges[bisect_right(edges, start) : bisect_left(edges, end)]))
