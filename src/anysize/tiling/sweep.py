"""Reading an image's views block by block, in an order that runs few tiles twice and keeps few in memory."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch

from anysize.geometry import Size, Window
from anysize.ops.fields import CroppedField, Field, MirroredField, ResizedField
from anysize.ops.fields import require_finite as require_finite
from anysize.progress import bar
from anysize.tiling.blend import TiledField
from anysize.tiling.schedule import BLOCK_COPIES, Course, TileCost
from anysize.tiling.view import View

BLOCK_BYTES = 8 << 20
"""Of class scores at one time: few enough to stay in a CPU's cache."""
TILE_BYTES = 640 << 20
"""For each view, the most that a sweep holds even where there is room for more."""
STRIPE_STEP = 256
"""Stripes begin on the tiles of a written TIFF."""
_WIDEST_STRIPE = 64 * STRIPE_STEP
_GPU_BLOCK_BYTES = 256 << 20


class Panel(NamedTuple):
    window: Window
    band: Window
    """The strip, as wide as the stripe, that it is part of. A band's panels come from left to right."""
    blocks: Iterator[Window]
    """Strips of the panel, each small enough to be read at once."""


class Sweep:
    """`fields` holds each view's blended tiles, upright and resized to `size`."""

    def __init__(self, views: Sequence[View], size: Size, align_corners: bool = False) -> None:
        self.size, self._views = size, views
        self._tiled = [TiledField(view.grid, view.run, view.is_blank) for view in views]
        self.fields: list[Field] = []
        for view, tiled in zip(views, self._tiled, strict=True):
            unpadded = CroppedField(tiled, view.size)
            upright = MirroredField(unpadded) if view.mirrored else unpadded
            self.fields.append(ResizedField(upright, size, align_corners))

    def least_room(self, tile: TileCost, *, margin: int = 0, in_strips: bool = False) -> int:
        """The bytes that `panels` needs at least."""
        course = self._course(tile, margin, in_strips)
        return math.ceil(course.held(course.narrowest))

    def windows(self, region: Window, least_height: int = 1) -> Iterator[Window]:
        """Cover `region` with strips from top to bottom, in stripes from left to right."""
        return (panel.window for panel in self.panels(region, margin=least_height // 2, in_strips=True))

    def panels(self, region: Window, *, margin: int = 0, in_strips: bool = False) -> Iterator[Panel]:
        """Cover `region` in the order of `Course`, for a reader that looks `margin` pixels beyond each block."""
        with bar("Predicting") as show:
            show(0)
            course, width = self._planned(region, margin, in_strips)
            done = 0
            for left in range(region.left, region.right, width):
                stripe = region._replace(left=left, width=min(width, region.right - left))
                for view in self._views:
                    places = view.grid.counting(self._in_grid(view, stripe, margin))
                    view.expect([view.grid.window(*place) for place in places])
                for band, window in course.panels(stripe):
                    ahead = Window.between(band.top, window.left, band.bottom, band.right)
                    later = Window.between(band.bottom, stripe.left, stripe.bottom, stripe.right)
                    for view, tiled in zip(self._views, self._tiled, strict=True):
                        tiled.keep(*(self._in_grid(view, part, margin) for part in (ahead, later) if part.area))
                    yield Panel(window, band, course.blocks(window))
                    done += window.area
                    show(done / region.area)

    def _course(self, tile: TileCost, margin: int, in_strips: bool) -> Course:
        return Course(self._views, self.size, tile, STRIPE_STEP, BLOCK_BYTES, margin, in_strips)

    def _planned(self, region: Window, margin: int, in_strips: bool) -> tuple[Course, int]:
        """The course and the width of its stripes. The first tile is run to see what a tile holds."""
        view = self._views[0]
        with torch.no_grad():
            tile = self._tiled[0].sample(self._in_grid(view, region, margin))
            course = self._course(TileCost.of(tile), margin, in_strips)
            on_cpu = tile.read(Window(0, 0, 1, 1)).is_cpu
        room = math.inf if view.room is None else view.room
        width = course.stripe_width(region.width, TILE_BYTES * len(self._views), room, _WIDEST_STRIPE)
        if not on_cpu:
            # On a GPU, each operation has a fixed cost, and there is no cache to stay in.
            spare = max(room - course.held(width), 0) / BLOCK_COPIES
            course = replace(course, block_bytes=int(min(BLOCK_BYTES + spare, _GPU_BLOCK_BYTES)))
        return course, width

    def _in_grid(self, view: View, window: Window, margin: int) -> Window:
        """The part of a view's grid that is read for `window`, or a pixel or two more."""
        spans = []
        for span, own, side in zip(window.slices, view.size, self.size, strict=True):
            slack = (view.size != self.size) * (1 + own / side / 2)
            start, end = (span.start - margin) * own / side - slack, (span.stop + margin) * own / side + slack
            spans.append((max(math.floor(start), 0), min(math.ceil(end), own)))
        (top, bottom), (left, right) = spans
        if view.mirrored:
            left, right = view.size[1] - right, view.size[1] - left
        return Window.between(top, left, bottom, right)
