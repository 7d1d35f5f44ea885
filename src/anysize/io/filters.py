"""Filtering a whole 8-bit image, window by window: gamma, and contrast-limited adaptive histogram equalisation."""

import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import pairwise, product

import numpy as np

from anysize.geometry import Size, Window
from anysize.io.views import RasterView
from anysize.structures.raster import Raster, split_into_blocks
from anysize.structures.schema import ImageFilter

_BLOCK_SIDE = 1024
_CACHE_BYTES = 1 << 26


def _to_bytes(pixels: np.ndarray) -> np.ndarray:
    """An image with nodata that was converted to 8-bit units is float32."""
    return pixels if pixels.dtype == np.uint8 else np.rint(np.nan_to_num(pixels)).clip(0, 255).astype(np.uint8)


def _find_tile_size(size: Size, grid: Size) -> Size:
    """Return the size of CLAHE's tiles. Unless the grid divides both sides, OpenCV extends both."""
    extra = bool(size[0] % grid[0] or size[1] % grid[1])
    return size[0] // grid[0] + extra, size[1] // grid[1] + extra


def _reflect(part: slice, length: int) -> np.ndarray:
    """Return the indices of a part of an axis that is extended by mirroring at its last pixel."""
    period = max(2 * length - 2, 1)
    indices = np.arange(part.start, part.stop) % period
    return np.minimum(indices, period - indices)


def measure_tables(image: Raster, settings: ImageFilter) -> np.ndarray:
    """Return the filter's result for each value in each tile, as (rows, columns, C, 256) uint8."""
    gamma = ((np.arange(256) / 255) ** settings.gamma * 255).astype(np.uint8)
    if settings.gamma == 1:
        gamma = np.arange(256, dtype=np.uint8)
    if settings.clahe is None:
        return np.broadcast_to(gamma, (1, 1, image.channels, 256))
    tile = _find_tile_size(image.size, settings.grid)
    counts = np.zeros((*settings.grid, image.channels, 256), np.int64)
    for block in split_into_blocks(Window(0, 0, tile[0] * settings.grid[0], tile[1] * settings.grid[1]), _BLOCK_SIDE):
        rows, columns = map(_reflect, block.slices, image.size)
        window = Window.between(int(rows.min()), int(columns.min()), int(rows.max()) + 1, int(columns.max()) + 1)
        pixels = gamma[_to_bytes(image.read(window))].take(rows - window.top, 0).take(columns - window.left, 1)
        for row, column, cell in block.find_cells(tile):
            part = pixels[cell.intersect(block).relative_to(block).slices]
            for band in range(image.channels):
                counts[row, column, band] += np.bincount(part[:, :, band].ravel(), minlength=256)
    return _equalise(counts, math.prod(tile), settings.clahe)[..., gamma]


def _equalise(counts: np.ndarray, area: int, clip_limit: float) -> np.ndarray:
    """Turn histograms (..., 256) of `area` pixels into lookup tables (Zuiderveld, 1994), rounding as OpenCV does."""
    limit = max(int(min(clip_limit, 256) * area / 256), 1)
    clipped = counts.clip(max=limit)
    share, remainder = np.divmod(area - clipped.sum(axis=-1, keepdims=True), 256)
    # What does not divide evenly goes to bins at equal steps, starting with the first.
    turn, offset = np.divmod(np.arange(256), 256 // remainder.clip(min=1))
    cumulative = (clipped + share + ((offset == 0) & (turn < remainder))).cumsum(axis=-1)
    return np.rint(cumulative.astype(np.float32) * (np.float32(255) / np.float32(area))).astype(np.uint8)


def _list_spans(pixels: slice, tile: int, count: int) -> Iterator[tuple[slice, int, int, np.ndarray]]:
    """Split a range of pixels at the tiles' centres.

    Yield each part relative to the range, the tiles before and after it, and each pixel's weight for the latter.
    """
    positions = np.arange(pixels.start, pixels.stop, dtype=np.float32) * np.float32(1 / tile) - np.float32(0.5)
    before = np.floor(positions)
    for first, last in pairwise([*np.unique(before, return_index=True)[1].tolist(), len(before)]):
        index, part = int(before[first]), slice(first, last)
        yield part, min(max(index, 0), count - 1), min(index + 1, count - 1), positions[part] - before[part]


class FilteredRaster(RasterView):
    """Looks each value up in the `tables` of the four nearest tiles, and interpolates. Nodata stays as it is."""

    def __init__(self, source: Raster, tables: np.ndarray) -> None:
        super().__init__(source)
        self._tables = tables

    def read(self, window: Window | None = None) -> np.ndarray:
        window = window or Window.of(self.size)
        result = np.empty((*window.size, self.channels), self.dtype)
        for block in split_into_blocks(window, _BLOCK_SIDE):
            pixels = self.source.read(block)
            filtered = self._look_up(_to_bytes(pixels), block)
            if self.may_have_nodata:
                filtered = np.where((self.valid(pixels) & self.valid(filtered))[:, :, None], filtered, pixels)
            result[block.relative_to(window).slices] = filtered
        return result

    def _look_up(self, pixels: np.ndarray, block: Window) -> np.ndarray:
        grid = self._tables.shape[0], self._tables.shape[1]
        tile, result = _find_tile_size(self.size, grid), np.empty_like(pixels)
        for (rows, top, bottom, y), (columns, left, right, x) in product(*map(_list_spans, block.slices, tile, grid)):
            indices = pixels[rows, columns].transpose(2, 0, 1) + 256 * np.arange(self.channels)[:, None, None]
            upper, lower = (
                self._tables[row, left].take(indices) * (1 - x) + self._tables[row, right].take(indices) * x
                for row in (top, bottom)
            )
            result[rows, columns] = np.rint(upper * (1 - y[:, None]) + lower * y[:, None]).transpose(1, 2, 0)
        return result


def apply_filters(image: Raster, filters: Iterable[ImageFilter]) -> Raster:
    """Return the filtered image. Each CLAHE reads it once now, in blocks."""
    for settings in filters:
        image = FilteredRaster(image, measure_tables(image, settings))
    return image


class FilterCache:
    """Filters the same images again and again. It keeps their tables, up to a limit."""

    def __init__(self, filters: Sequence[ImageFilter]) -> None:
        self._filters = filters
        self._tables: dict[Hashable, np.ndarray] = {}

    def apply(self, image: Raster, key: Hashable) -> Raster:
        for index, settings in enumerate(self._filters):
            if (tables := self._tables.get((key, index))) is None:
                tables = measure_tables(image, settings)
                if len(self._tables) * tables.nbytes < _CACHE_BYTES:
                    self._tables[key, index] = tables
            image = FilteredRaster(image, tables)
        return image
