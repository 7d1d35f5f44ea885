"""Reading an image's blended tiles block by block, in an order that runs few tiles twice and keeps few in memory.

Tiles are what the network runs on. The output is divided separately, and its blocks are read in this order:

    |<---- stripe ---->|<---- stripe ---->|
    +--------+---------+--------+---------+ --
    |   1    |    3    |   9    |   11    |
    + - - - -+- - - - -+ - - - -+- - - - -+ section
    |   2    |    4    |   10   |   12    |
    +--------+---------+--------+---------+ --
    |   5    |    7    |   13   |   15    |
    + - - - -+- - - - -+ - - - -+- - - - -+
    |   6    |    8    |   14   |   16    |
    +--------+---------+--------+---------+
    |<panel >|

A stripe is as wide as the memory allows, and only the tiles on a border between stripes run twice. A block is what is
read at once. With a panel for each tile, as drawn, a section is a row of tiles, and a finished tile keeps only its
overlap with the next row. Otherwise each block spans the stripe, is its own panel and section, and whole rows of tiles
stay in memory.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch

from anysize.geometry import Size, Window, round_up
from anysize.ops.fields import CroppedField, Field, MirroredField, ResizedField
from anysize.progress import bar
from anysize.tiling.blend import TiledField
from anysize.tiling.view import View, ViewGrid

BLOCK_BYTES = 8 << 20
"""The size of one block's scores, which is small enough to stay in a CPU's cache."""
MAX_BYTES_PER_VIEW = 640 << 20
"""A sweep aims to stay below this, even if more memory is available."""
STRIPE_STEP = 256
"""Stripe widths are multiples of this, so that stripes align with the tiles of a written TIFF."""
_MAX_STRIPE_WIDTH = 64 * STRIPE_STEP
_MAX_GPU_BLOCK_BYTES = 256 << 20
_BLOCK_COPIES = 6
"""How many copies of a block's scores exist while they are resized, blended and averaged."""
_TILE_PANEL_EXTRA_BLOCKS = 4
"""A panel for each tile gives fewer and taller blocks, so it is preferred even if it needs this many more blocks."""
_SECTION_BYTES_PER_PIXEL = 4
"""The int16 labels of the section that is being filled, and of the one that is being written."""


class TileCost(NamedTuple):
    """The memory that a decoded tile uses."""

    channels: int
    full_bytes_per_pixel: float
    min_bytes_per_pixel: float
    """What remains after the tile has released all the rows that it can."""

    @classmethod
    def of(cls, tile: Field) -> "TileCost":
        channels, pixels = len(tile.read(Window(0, 0, 1, 1))), math.prod(tile.size)
        last_row_only = tile.below(tile.size[0] - 1)
        return cls(channels, tile.memory_bytes / pixels, last_row_only.memory_bytes / pixels)


class Panel(NamedTuple):
    """A part of a section, with its blocks from top to bottom."""

    window: Window
    section: Window
    blocks: Iterator[Window]


class Sweep:
    """One pass over an image's views, which are its test-time augmentations (scale, flip).

    `fields` contains each view's blended tiles, unflipped and resized to `size`. `tiled` has them on its grid.
    """

    def __init__(self, views: Sequence[View], size: Size, align_corners: bool = False) -> None:
        self.size, self._views = size, views
        self.tiled = [TiledField(view.grid, view.run, view.is_blank) for view in views]
        self.fields: list[Field] = []
        for view, tiled in zip(views, self.tiled, strict=True):
            unpadded = CroppedField(tiled, view.size)
            unflipped = MirroredField(unpadded) if view.mirrored else unpadded
            self.fields.append(ResizedField(unflipped, size, align_corners))

    def windows(self, region: Window) -> Iterator[Window]:
        """Cover `region` with blocks that are as wide as their stripe, in the order in which to read the fields."""
        return (panel.window for panel in self.panels(region, full_width=True))

    def panels(self, region: Window, *, margin: int = 0, full_width: bool = False) -> Iterator[Panel]:
        """Cover `region` with panels, in the order in which to read the fields. See `SweepSchedule` for the options."""
        with bar("Predicting") as show:
            show(0)
            schedule, width = self._choose_schedule(region, margin, full_width)
            done = 0
            for left in range(region.left, region.right, width):
                stripe = region._replace(left=left, width=min(width, region.right - left))
                for view in self._views:
                    cells = view.grid.contributing(self._map_to_grid(view, stripe, margin))
                    view.prefetch([view.grid.window(*cell) for cell in cells])
                for section, window in schedule.panels(stripe):
                    rest_of_section = Window.between(section.top, window.left, section.bottom, section.right)
                    rest_of_stripe = Window.between(section.bottom, stripe.left, stripe.bottom, stripe.right)
                    unread = [part for part in (rest_of_section, rest_of_stripe) if part.area]
                    for view, tiled in zip(self._views, self.tiled, strict=True):
                        tiled.set_unread(*(self._map_to_grid(view, part, margin) for part in unread))
                    yield Panel(window, section, schedule.blocks(window))
                    done += window.area
                    show(done / region.area)

    def _choose_schedule(self, region: Window, margin: int, full_width: bool) -> tuple["SweepSchedule", int]:
        """Return the schedule and its stripe width. This runs the first tile, to measure its memory."""
        view = self._views[0]
        with torch.no_grad():
            tile = self.tiled[0].run_first_tile(self._map_to_grid(view, region, margin))
            schedule = SweepSchedule(self._views, self.size, TileCost.of(tile), margin, full_width)
            on_cpu = tile.read(Window(0, 0, 1, 1)).is_cpu
        max_bytes = math.inf if view.max_bytes is None else view.max_bytes
        width = schedule.choose_stripe_width(region.width, max_bytes)
        if not on_cpu:
            # Larger blocks are faster on a GPU, where each operation has a fixed cost and there is no cache to fit.
            spare = max(max_bytes - schedule.peak_bytes(width), 0) / _BLOCK_COPIES
            schedule = replace(schedule, extra_block_bytes=int(min(spare, _MAX_GPU_BLOCK_BYTES - BLOCK_BYTES)))
        return schedule, width

    def _map_to_grid(self, view: View, window: Window, margin: int) -> Window:
        """Return the part of a view's grid that is read for `window`. It may be a pixel or two too large."""
        spans = []
        for span, view_side, side in zip(window.slices, view.size, self.size, strict=True):
            interpolation_margin = 0 if view.size == self.size else 1 + view_side / side / 2
            start = (span.start - margin) * view_side / side - interpolation_margin
            end = (span.stop + margin) * view_side / side + interpolation_margin
            spans.append((max(math.floor(start), 0), min(math.ceil(end), view_side)))
        (top, bottom), (left, right) = spans
        if view.mirrored:
            left, right = view.size[1] - right, view.size[1] - left
        return Window.between(top, left, bottom, right)


@dataclass(frozen=True)
class SweepSchedule:
    """The order of a sweep over `views` resized to `size`, and the memory that it needs. No tile is run for this."""

    views: Sequence[ViewGrid]
    size: Size
    tile: TileCost
    margin: int = 0
    """How many pixels beyond each block the caller reads."""
    full_width: bool = False
    """Whether blocks must be as wide as the stripe, as they must when scores are written to a file."""
    extra_block_bytes: int = 0

    def min_bytes(self) -> int:
        """Return the memory that the sweep needs with its narrowest stripes."""
        return math.ceil(self.peak_bytes(self._min_width))

    def peak_bytes(self, width: int) -> float:
        """Return the memory that the sweep needs with stripes of `width`."""
        width = min(width, self.size[1])
        return (
            self._bytes_with_tile_panels(width)
            if self._has_panel_per_tile(width)
            else self._bytes_with_whole_rows(width)
        )

    def choose_stripe_width(self, length: int, max_bytes: float) -> int:
        """Return the width of the fewest equal stripes over `length` that fit in `max_bytes`, or the minimum width.

        MAX_BYTES_PER_VIEW applies only while stripes stay two tiles wide, since the tiles on their borders run twice.
        """
        count = math.ceil(length / max(_MAX_STRIPE_WIDTH, 2 * self._min_width))
        while True:
            width = round_up(math.ceil(length / count), STRIPE_STEP)
            limit = max_bytes
            if length / (count + 1) >= 2 * self._min_width:
                limit = min(limit, MAX_BYTES_PER_VIEW * len(self.views))
            if width <= self._min_width or self.peak_bytes(width) <= limit:
                return max(width, self._min_width)
            count += max(count // 16, 1)  # Growing steps keep the search short for very wide images.

    def panels(self, stripe: Window) -> Iterator[tuple[Window, Window]]:
        """Yield (section, panel) for each panel of a stripe."""
        has_panel_per_tile = self._has_panel_per_tile(stripe.width)
        lefts = self._tile_edges(self.views[0], 1) if has_panel_per_tile else []
        tops: list[int] = []
        for view in self.views:
            tops += self._tile_edges(view, 0)[:: self._rows_at_once(view, stripe.width)]
        for top, bottom in _split_range(stripe.top, stripe.bottom, sorted(tops)):
            section = Window.between(top, stripe.left, bottom, stripe.right)
            if has_panel_per_tile:
                for left, right in _split_range(stripe.left, stripe.right, lefts):
                    yield section, Window.between(top, left, bottom, right)
            else:
                yield from ((block, block) for block in self.blocks(section))

    def blocks(self, panel: Window) -> Iterator[Window]:
        """Cut a panel, from top to bottom, into blocks that are small enough to be read at once."""
        height = self._block_height(panel.width)
        for top in range(panel.top, panel.bottom, height):
            yield Window(top, panel.left, min(height, panel.bottom - top), panel.width)

    @cached_property
    def _min_width(self) -> int:
        """The width of one tile. A view that is a single tile stays in memory, so it allows any width."""
        widths = [view.grid.tile[1] / self._scale(view, 1) for view in self.views if view.grid.tile != view.grid.size]
        return round_up(math.ceil(max(widths, default=1)), STRIPE_STEP)

    @cached_property
    def _block_bytes_per_pixel(self) -> float:
        area_scale = max(self._scale(view, 0) * self._scale(view, 1) for view in self.views)
        # Scores are float32. The minimum of four channels allows for the buffers that do not depend on their count.
        return 4 * max(self.tile.channels, 4) * max(area_scale, 1)

    def _scale(self, view: ViewGrid, axis: int) -> float:
        return view.size[axis] / self.size[axis]

    def _view_margin(self, view: ViewGrid, axis: int) -> int:
        """Return how many of the view's pixels beyond a block are read, including those for interpolation."""
        scale = self._scale(view, axis)
        return math.ceil(self.margin * scale + (0 if view.size == self.size else 2 + scale))

    def _tile_edges(self, view: ViewGrid, axis: int) -> list[int]:
        """Return, for each row (axis 0) or column (axis 1) of a view's tiles, the first pixel that may need it."""
        starts = (view.grid.rows, view.grid.columns)[axis].spans[0]
        return [math.floor((start - self._view_margin(view, axis)) / self._scale(view, axis)) for start in starts]

    def _columns_needed(self, view: ViewGrid, width: float) -> int:
        """Return the maximum number of tile columns that a stripe of `width` needs."""
        starts, ends = map(np.array, view.grid.columns.spans)
        length = width * self._scale(view, 1) + 2 * self._view_margin(view, 1)
        # The worst case is a stripe that begins at the last pixel of a column.
        stop_columns = np.searchsorted(starts, ends - 1 + length)
        return int((stop_columns - np.arange(len(ends))).max())

    def _rows_at_once(self, view: ViewGrid, width: int) -> int:
        """Return how many rows of tiles it takes to fill a batch."""
        return min(math.ceil(view.batch / self._columns_needed(view, width)), len(view.grid.rows.starts))

    def _block_height(self, width: int) -> int:
        height = int((BLOCK_BYTES + self.extra_block_bytes) / (self._block_bytes_per_pixel * width))
        return max(height, 2 * self.margin, 1)

    def _block_peak_bytes(self, width: int) -> float:
        height = min(self._block_height(width) + 2 * self.margin, self.size[0])
        return _BLOCK_COPIES * self._block_bytes_per_pixel * height * (width + 2 * self.margin)

    def _tile_bytes(self, view: ViewGrid) -> float:
        return self.tile.full_bytes_per_pixel * view.grid.tile[0] * view.grid.tile[1]

    def _overlap_bytes(self, view: ViewGrid) -> float:
        """Return the maximum memory that one column of tiles still uses for earlier rows when it starts a new row."""
        rows = view.grid.rows
        starts, max_bytes_per_pixel = rows.spans[0], 0.0
        # All rows but the last are evenly spaced, so it is enough to check the last few.
        for index in range(max(len(starts) - 3, 1), len(starts)):
            top = starts[index] - 2 * self._view_margin(view, 0)
            earlier_rows = (row for row in rows.contributing(top, top + 1) if row < index)
            unread_fractions = (min((rows.starts[row] + rows.tile - top) / rows.tile, 1) for row in earlier_rows)
            bytes_per_pixel = sum(
                max(self.tile.full_bytes_per_pixel * fraction, self.tile.min_bytes_per_pixel)
                for fraction in unread_fractions
            )
            max_bytes_per_pixel = max(max_bytes_per_pixel, bytes_per_pixel)
        return max_bytes_per_pixel * view.grid.tile[0] * view.grid.tile[1]

    def _has_panel_per_tile(self, width: int) -> bool:
        tolerance = _TILE_PANEL_EXTRA_BLOCKS * (BLOCK_BYTES + self.extra_block_bytes)
        return self._bytes_with_tile_panels(width) < self._bytes_with_whole_rows(width) + tolerance

    def _bytes_with_whole_rows(self, width: int) -> float:
        tiles = 0.0
        for view in self.views:
            column = self._tile_bytes(view) * self._rows_at_once(view, width) + self._overlap_bytes(view)
            tiles += self._columns_needed(view, width) * column
        return tiles + self._block_peak_bytes(width)

    def _bytes_with_tile_panels(self, width: int) -> float:
        view, *others = self.views
        if self.full_width or others or view.mirrored or view.batch > 1:
            return math.inf
        tile_height, tile_width = (view.grid.tile[axis] / self._scale(view, axis) for axis in (0, 1))
        tiles = self._columns_needed(view, 1) * self._tile_bytes(view)
        overlaps = (self._columns_needed(view, width) + self._columns_needed(view, 1)) * self._overlap_bytes(view)
        section = _SECTION_BYTES_PER_PIXEL * tile_height * width
        return tiles + overlaps + section + self._block_peak_bytes(min(math.ceil(tile_width), width))


def _split_range(start: int, end: int, edges: list[int]) -> Iterator[tuple[int, int]]:
    """Split the range from `start` to `end` at those of the sorted `edges` that lie inside it."""
    return pairwise([start, *sorted(set(edges[bisect_right(edges, start) : bisect_left(edges, end)])), end])
