"""A raster that is being written: windows arrive in any order, and wait as compressed tiles in nameless files."""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import product
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import IO

import imagecodecs
import numpy as np

from anysize.geometry import Size, Window
from anysize.io.allowance import buffer_bytes
from anysize.structures.raster import Raster

TILE = 256
_LEAST_TILE = 16
_MOST_TILE_BYTES = 1 << 21
_COMPRESSED_IN_MEMORY = 1 << 18


class TileSpool(Raster, ExitStack):
    """Its files lie in `folder` and vanish with the process. What is never put is `nodata`, or else 0.

    Unlike other rasters, it serves one thread at a time.
    """

    def __init__(self, folder: Path, size: Size, channels: int, dtype: np.dtype, nodata: float | None) -> None:
        ExitStack.__init__(self)
        self._folder, self.size, self.channels, self.dtype, self.nodata = folder, size, channels, dtype, nodata
        self.side = TILE
        while self.side > _LEAST_TILE and self.side**2 * channels * dtype.itemsize > _MOST_TILE_BYTES:
            self.side //= 2
        self._tiles = self._file(_COMPRESSED_IN_MEMORY)
        self._spans = np.zeros((*(math.ceil(length / self.side) for length in size), 2), np.int64)
        """Of each tile, the start and the length of its bytes."""
        self._pieces = self._file(buffer_bytes())
        self._pieces_end = 0
        self._waiting: dict[tuple[int, int], list[tuple[Window, int]]] = {}
        """Of each tile that is not yet whole, its pieces and where their bytes start."""
        self._blank = self._encoded(self._empty_tile())

    @property
    def compressed_bytes(self) -> int:
        lengths = self._spans[:, :, 1]
        return int(np.where(lengths, lengths, len(self._blank)).sum())

    def put(self, window: Window, pixels: np.ndarray) -> None:
        """Take (h, w, channels) pixels."""
        for place, covered in self._touching(window):
            part = covered.intersect(window)
            given = pixels[part.relative_to(window).slices]
            earlier = self._waiting.setdefault(place, [])
            if part.area + sum(piece.area for piece, _ in earlier) < covered.area:
                self._pieces.seek(self._pieces_end)
                earlier.append((part.relative_to(covered), self._pieces_end))
                self._pieces_end += self._pieces.write(given.tobytes())
            else:
                tile = self._assembled(place)
                tile[part.relative_to(covered).slices] = given
                self._store(place, tile)

    def settle(self) -> None:
        """Store the tiles of which some part never came."""
        for place in list(self._waiting):
            self._store(place, self._assembled(place))
        self._pieces.close()

    def read(self, window: Window | None = None) -> np.ndarray:
        window = window or Window.of(self.size)
        pixels = np.empty((*window.size, self.channels), self.dtype)
        for place, covered in self._touching(window):
            part = covered.intersect(window)
            pixels[part.relative_to(window).slices] = self._decoded(place)[part.relative_to(covered).slices]
        return pixels

    def compressed_tiles(self) -> Iterator[bytes]:
        """Row by row, each a zlib stream of (side, side, channels) pixels."""
        return (self._stored(place) for place, _ in self._touching(Window.of(self.size)))

    def halved(self) -> "TileSpool":
        """Every other pixel of every other row. It is closed with this spool."""
        size = math.ceil(self.size[0] / 2), math.ceil(self.size[1] / 2)
        half = self.enter_context(TileSpool(self._folder, size, self.channels, self.dtype, self.nodata))
        for _, covered in half._touching(Window.of(size)):
            under = Window(*(2 * length for length in covered)).intersect(Window.of(self.size))
            half.put(covered, self.read(under)[::2, ::2])
        return half

    def _file(self, in_memory: int) -> IO[bytes]:
        return self.enter_context(SpooledTemporaryFile(in_memory, dir=str(self._folder)))

    def _touching(self, window: Window) -> Iterator[tuple[tuple[int, int], Window]]:
        """The row and column of each tile, and the pixels that it covers."""
        side = self.side
        for row, column in product(*(range(span.start // side, math.ceil(span.stop / side)) for span in window.slices)):
            yield (row, column), Window(row * side, column * side, side, side).intersect(Window.of(self.size))

    def _assembled(self, place: tuple[int, int]) -> np.ndarray:
        tile = self._decoded(place).copy() if self._spans[place][1] else self._empty_tile()
        for piece, start in self._waiting.pop(place):
            self._pieces.seek(start)
            data = self._pieces.read(piece.area * self.channels * self.dtype.itemsize)
            tile[piece.slices] = np.frombuffer(data, self.dtype).reshape(*piece.size, self.channels)
        if not self._waiting:
            self._pieces_end = 0
        return tile

    def _store(self, place: tuple[int, int], tile: np.ndarray) -> None:
        self._spans[place] = self._tiles.seek(0, 2), self._tiles.write(self._encoded(tile))

    def _stored(self, place: tuple[int, int]) -> bytes:
        start, length = self._spans[place].tolist()
        self._tiles.seek(start)
        return self._tiles.read(length) or self._blank

    def _decoded(self, place: tuple[int, int]) -> np.ndarray:
        shape = self.side, self.side, self.channels
        data = imagecodecs.deflate_decode(self._stored(place), out=math.prod(shape) * self.dtype.itemsize)
        return np.frombuffer(data, self.dtype).reshape(shape)

    def _encoded(self, tile: np.ndarray) -> bytes:
        # Higher levels take nearly twice as long, for labels a seventh smaller.
        return bytes(imagecodecs.deflate_encode(tile.tobytes(), level=1))

    def _empty_tile(self) -> np.ndarray:
        return np.full((self.side, self.side, self.channels), self.nodata or 0, self.dtype)
