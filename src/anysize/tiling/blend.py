"""Fields that combine several others: the tiles of one image, and the views of test-time augmentation."""

from collections.abc import Callable, Sequence
from functools import lru_cache

import torch
from torch import Tensor

from anysize.geometry import Window
from anysize.geometry.tiles import TileGrid
from anysize.ops.fields import Field, best_class

_VERDICTS_KEPT = 4096

Place = tuple[int, int]
"""A tile's row and column in its grid."""


class TiledField(Field):
    """The weighted blend of a grid's tiles. `run` gives the fields of tile windows, and is called on demand.

    Before it runs more tiles, it gives up what lies outside that read and outside the windows last given to `keep`.
    Tiles are summed in a fixed order, whatever the window. One that `is_blank` counts as 0.
    """

    def __init__(
        self,
        grid: TileGrid,
        run: Callable[[Sequence[Window]], list[Field]],
        is_blank: Callable[[Window], bool] = lambda window: False,
    ) -> None:
        self.grid = grid
        self.size = grid.size
        self._run = run
        self._is_blank = lru_cache(_VERDICTS_KEPT)(is_blank)
        self._tiles: dict[Place, tuple[Field, int]] = {}
        """Each with the first row of the grid for which it can still be read."""
        self._kept: tuple[Window, ...] = ()
        self._pixel: Tensor | None = None

    @property
    def held_bytes(self) -> int:
        return sum(tile.held_bytes for tile, _ in self._tiles.values())

    @property
    def tile_bytes(self) -> int:
        """What one tile holds; 0 until something has been read."""
        return self.held_bytes // max(len(self._tiles), 1)

    def keep(self, *windows: Window) -> None:
        """Name what is still to be read. The first window is read before the others, and they do not rise above it."""
        self._kept = windows

    def sample(self, window: Window) -> Field:
        """The first tile that counts in `window`, blank or not."""
        place = self.grid.counting(window)[0]
        self._hold([place], self.grid.window(*place))
        return self._tiles[place][0]

    def read(self, window: Window) -> Tensor:
        tiles = self._tiles_of(window)
        if len(tiles) == 1 == len(self.grid.counting(window)):
            ((place, tile),) = tiles.items()
            return tile.read(window.relative_to(self.grid.window(*place)))
        if self._pixel is None:
            self.sample(window)
        assert self._pixel is not None
        total = self._pixel.new_zeros(len(self._pixel), *window.size)
        for (row, column), tile in tiles.items():
            shared = self.grid.span(row, column).intersect(window)
            own = shared.relative_to(self.grid.window(row, column))
            down, across = (
                torch.from_numpy(axis.weights[index, part]).to(total.device, non_blocking=True)
                for axis, index, part in zip(
                    (self.grid.rows, self.grid.columns), (row, column), own.slices, strict=True
                )
            )
            tile.add_to(total[:, *shared.relative_to(window).slices], own, down[:, None] * across)
        return total

    def best(self, window: Window) -> tuple[Tensor, Tensor]:
        """Zone by zone, since most of an image lies where one tile decides and nothing has to be blended."""
        tiles = self._tiles_of(window)

        def of_zone(zone: Window) -> tuple[Tensor, Tensor]:
            place, *others = self.grid.counting(zone)
            if others or place not in tiles:
                return best_class(self.read(zone))
            return tiles[place].best(zone.relative_to(self.grid.window(*place)))

        highest = classes = None
        for top, bottom in self.grid.rows.zones(window.top, window.bottom):
            for left, right in self.grid.columns.zones(window.left, window.right):
                zone = Window.between(top, left, bottom, right)
                own = of_zone(zone)
                if highest is None or classes is None:
                    highest, classes = (own[0].new_empty(window.size, dtype=kind) for kind in (torch.float, torch.int))
                part = zone.relative_to(window).slices
                highest[part], classes[part] = own
        assert highest is not None and classes is not None
        return highest, classes

    def _tiles_of(self, window: Window) -> dict[Place, Field]:
        places = [place for place in self.grid.counting(window) if not self._is_blank(self.grid.window(*place))]
        self._hold(places, window)
        return {place: self._tiles[place][0] for place in places}

    def _hold(self, places: list[Place], window: Window) -> None:
        """Have these tiles ready to be read within `window`."""
        for place in places:
            if place in self._tiles and self._tiles[place][1] > max(window.top, self.grid.span(*place).top):
                del self._tiles[place]
        if missing := [place for place in places if place not in self._tiles]:
            self._give_up(window)
            windows = [self.grid.window(*place) for place in missing]
            for place, own, tile in zip(missing, windows, self._run(windows), strict=True):
                self._tiles[place] = tile, own.top
            if self._pixel is None:
                self._pixel = tile.read(Window(0, 0, 1, 1)).clone()

    def _give_up(self, window: Window) -> None:
        reach = max(part.bottom for part in (window, *self._kept[:1]))
        for place in list(self._tiles):
            (tile, top), span = self._tiles.pop(place), self.grid.span(*place)
            tops = [part.top for part in (window, *self._kept) if part.intersect(span).area]
            # A tile further down is left from the stripe before.
            if tops and span.top < reach:
                top = max(top, min(tops))
                self._tiles[place] = tile.below(top - self.grid.rows.starts[place[0]]), top


class MeanSoftmaxField(Field):
    """The mean over fields of one size of the softmax of their scores."""

    def __init__(self, fields: Sequence[Field]) -> None:
        self._fields = fields
        self.size = fields[0].size

    @property
    def held_bytes(self) -> int:
        return sum(field.held_bytes for field in self._fields)

    def read(self, window: Window) -> Tensor:
        total = self._fields[0].read(window).softmax(0)
        for field in self._fields[1:]:
            total += field.read(window).softmax(0)
        return total.div_(len(self._fields))
