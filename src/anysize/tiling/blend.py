"""Fields that combine several others: the tiles of one view, and the views of test-time augmentation."""

from collections.abc import Callable, Sequence
from functools import lru_cache

import torch
from torch import Tensor

from anysize.geometry import Window
from anysize.geometry.tiles import TileGrid
from anysize.ops.devices import upload
from anysize.ops.fields import Field, best_class

_BLANK_CACHE_SIZE = 4096

Cell = tuple[int, int]
"""A tile's row and column in its grid."""


class TiledField(Field):
    """The weighted blend of a grid's tiles. `run` gives the fields of tiles, and is called when a read needs them.

    Before more tiles are run, everything outside the current read and the `set_unread` windows is released.
    Tiles are summed in a fixed order, so the values do not depend on the window. A blank tile counts as 0.
    """

    def __init__(
        self, grid: TileGrid, run: Callable[[Sequence[Window]], list[Field]], is_blank: Callable[[Window], bool]
    ) -> None:
        self.grid, self.size, self._run = grid, grid.size, run
        self._is_blank = lru_cache(_BLANK_CACHE_SIZE)(is_blank)
        self._tiles: dict[Cell, tuple[Field, int]] = {}
        """Each tile in memory, with the first pixel row of the grid at which it can still be read."""
        self._unread: tuple[Window, ...] = ()
        self._first_pixel: Tensor | None = None
        """One pixel of the first tile, which gives the channel count, type and device of all reads."""

    @property
    def memory_bytes(self) -> int:
        return sum(tile.memory_bytes for tile, _ in self._tiles.values())

    def set_unread(self, *windows: Window) -> None:
        """Declare what is still to be read. The first window is read first, and no other may begin above it."""
        self._unread = windows

    def run_first_tile(self, window: Window) -> Field:
        """Return the first tile that has weight in `window`, even if it is blank."""
        cell = self.grid.contributing(window)[0]
        self._load([cell], self.grid.window(*cell))
        return self._tiles[cell][0]

    def read(self, window: Window) -> Tensor:
        tiles = self.load_tiles(window)
        if len(tiles) == 1 and len(self.grid.contributing(window)) == 1:
            ((cell, tile),) = tiles.items()
            return tile.read(window.relative_to(self.grid.window(*cell)))
        if self._first_pixel is None:
            self.run_first_tile(window)
        assert self._first_pixel is not None
        total = self._first_pixel.new_zeros(len(self._first_pixel), *window.size)
        for (row, column), tile in tiles.items():
            shared = self.grid.span(row, column).intersect(window)
            in_tile = shared.relative_to(self.grid.window(row, column))
            ys, xs = in_tile.slices
            weights = self.grid.rows.weights[row, ys], self.grid.columns.weights[column, xs]
            y_weights, x_weights = (upload(torch.from_numpy(part), total.device) for part in weights)
            tile.add_to(total[:, *shared.relative_to(window).slices], in_tile, y_weights[:, None] * x_weights)
        return total

    def best(self, window: Window) -> tuple[Tensor, Tensor]:
        """Split the window where the contributing tiles change, since pixels in a single tile need no blending."""
        tiles = self.load_tiles(window)
        scores = classes = None
        for top, bottom in self.grid.rows.split_by_tiles(window.top, window.bottom):
            for left, right in self.grid.columns.split_by_tiles(window.left, window.right):
                zone = Window.between(top, left, bottom, right)
                cell, *others = self.grid.contributing(zone)
                if others or cell not in tiles:
                    best = best_class(self.read(zone))
                else:
                    best = tiles[cell].best(zone.relative_to(self.grid.window(*cell)))
                if scores is None or classes is None:
                    scores = best[0].new_empty(window.size, dtype=torch.float)
                    classes = best[0].new_empty(window.size, dtype=torch.int)
                part = zone.relative_to(window).slices
                scores[part], classes[part] = best
        assert scores is not None and classes is not None
        return scores, classes

    def load_tiles(self, window: Window) -> dict[Cell, Field]:
        """Return the tiles that have weight in `window`, and run those that are not in memory."""
        cells = [cell for cell in self.grid.contributing(window) if not self._is_blank(self.grid.window(*cell))]
        self._load(cells, window)
        return {cell: self._tiles[cell][0] for cell in cells}

    def _load(self, cells: list[Cell], window: Window) -> None:
        """Run those of the tiles that are not in memory, or that have released rows of `window`."""
        for cell in cells:
            if cell in self._tiles:
                _, first_row = self._tiles[cell]
                if first_row > max(window.top, self.grid.span(*cell).top):
                    del self._tiles[cell]
        if missing := [cell for cell in cells if cell not in self._tiles]:
            self._release_unneeded(window)
            windows = [self.grid.window(*cell) for cell in missing]
            for cell, tile_window, tile in zip(missing, windows, self._run(windows), strict=True):
                self._tiles[cell] = tile, tile_window.top
            if self._first_pixel is None:
                self._first_pixel = tile.read(Window(0, 0, 1, 1)).clone()

    def _release_unneeded(self, window: Window) -> None:
        bottom = max(part.bottom for part in (window, *self._unread[:1]))
        for cell in list(self._tiles):
            (tile, top), span = self._tiles.pop(cell), self.grid.span(*cell)
            needed_from = [part.top for part in (window, *self._unread) if part.intersect(span).area]
            # A tile below `bottom` is left over from the previous stripe.
            if needed_from and span.top < bottom:
                top = max(top, min(needed_from))
                self._tiles[cell] = tile.below(top - self.grid.rows.starts[cell[0]]), top


class MeanSoftmaxField(Field):
    """The mean of the softmax of several fields of one size."""

    def __init__(self, fields: Sequence[Field]) -> None:
        self._fields, self.size = fields, fields[0].size

    @property
    def memory_bytes(self) -> int:
        return sum(field.memory_bytes for field in self._fields)

    def read(self, window: Window) -> Tensor:
        total = self._fields[0].read(window).softmax(0)
        for field in self._fields[1:]:
            total += field.read(window).softmax(0)
        return total.div_(len(self._fields))
