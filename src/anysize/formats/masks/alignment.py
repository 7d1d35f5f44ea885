"""Laying a georeferenced mask on its image's pixel grid, whatever its origin, extent, pixel size and CRS."""

from collections.abc import Callable
from functools import lru_cache

import numpy as np

from anysize.errors import InputError
from anysize.formats.masks.names import ImageFile
from anysize.geometry import Size, Window
from anysize.io.open import open_stored
from anysize.io.views import RasterView
from anysize.structures.raster import Georeference, Raster, split_into_blocks

_PixelMap = Callable[[np.ndarray], np.ndarray]
"""Maps (..., 2) continuous pixel coordinates (x, y) of one raster to those of another."""

_BLOCK_SIDE = 512
_LATTICE_STEP = 16
"""Positions are converted exactly at every this many pixels, and interpolated between them."""
_MAX_READ_PIXELS = 1 << 22
_ROUNDING = 1e-6
"""This is added to pixel coordinates, so that a centre on the edge of a mask's pixel always falls to the same side."""


def is_on_map(georeference: Georeference | None) -> bool:
    """Return whether a georeference gives a position. GDAL writes the identity for an image that has none."""
    if georeference is None:
        return False
    a, b, c, d, e, f = georeference.transform
    return (a, b, c, d, abs(e), f) != (1, 0, 0, 0, 1, 0) and bool(np.isfinite(a * e - b * d)) and a * e != b * d


def align_with_image(
    raster: Raster, mask: ImageFile, image: ImageFile, fill: int, pixels: Raster | None = None
) -> Raster:
    """Return a raster that was read from `mask` on the grid of `image`, with `fill` where the mask does not reach.

    It is returned unchanged unless both are georeferenced and their grids differ. `pixels` is the image, if it is open.
    """
    if not is_on_map(raster.georeference):
        return raster
    pixels = pixels or open_stored(image.ref).raster
    source, target = raster.georeference, pixels.georeference
    if source is None or target is None or not is_on_map(target) or (source, raster.size) == (target, pixels.size):
        return raster
    try:
        to_mask = _make_pixel_map(target, source)
        in_mask = to_mask(_spread_points(pixels.size))
    except Exception as error:  # GDAL's errors share no public base class.
        cause = f"the mask's CRS cannot be converted to that of its image {image.path} ({error})"
        raise InputError(cause, "Save the mask in the image's CRS.", mask.path) from error
    # Programs disagree by half a pixel on whether a position is a pixel's corner or its centre.
    if raster.size == pixels.size and np.abs(in_mask - _spread_points(pixels.size)).max() <= 0.5 + _ROUNDING:
        return raster
    if not _spans_part_of(in_mask, raster.size):
        cause = (
            f"the mask and its image {image.path} do not overlap on the map: the mask's centre is at "
            f"{_describe_centre(source, raster.size)}, and the image's is at {_describe_centre(target, pixels.size)}"
        )
        remedy = (
            "Check that they belong together, and correct the mask's position or CRS. "
            "A mask that is saved without a georeference is laid on its image pixel for pixel."
        )
        raise InputError(cause, remedy, mask.path)
    return _WarpedRaster(raster, pixels, to_mask, fill)


class _WarpedRaster(RasterView):
    """Gives each pixel of `grid` the value of the source's pixel under its centre, or `fill` if there is none."""

    def __init__(self, source: Raster, grid: Raster, to_source: _PixelMap, fill: int) -> None:
        super().__init__(source)
        self.size, self.georeference = grid.size, grid.georeference
        self.dtype = np.promote_types(source.dtype, np.min_scalar_type(fill)) if fill else source.dtype
        self._to_source, self._fill = to_source, fill

    def read(self, window: Window | None = None) -> np.ndarray:
        window = window or Window.of(self.size)
        values = np.full((*window.size, self.channels), self._fill, self.dtype)
        for block in split_into_blocks(window, _BLOCK_SIDE):
            columns, rows = np.floor(self._locate(block) + _ROUNDING).transpose(2, 0, 1)
            is_inside = (rows >= 0) & (rows < self.source.size[0]) & (columns >= 0) & (columns < self.source.size[1])
            if is_inside.any():
                found = self._gather(rows[is_inside].astype(np.int64), columns[is_inside].astype(np.int64))
                values[block.relative_to(window).slices][is_inside] = found
        return values

    def _locate(self, block: Window) -> np.ndarray:
        """Return the (h, w, 2) positions in the source of the pixel centres. They do not depend on the block."""
        (rows, row_shares), (columns, column_shares) = (
            np.divmod((np.arange(part.start, part.stop) + 0.5) / _LATTICE_STEP, 1) for part in block.slices
        )
        lattice = np.meshgrid(np.arange(columns[0], columns[-1] + 2), np.arange(rows[0], rows[-1] + 2))
        exact = self._to_source(np.stack(lattice, axis=-1) * _LATTICE_STEP)
        left, top = (columns - columns[0]).astype(int), (rows - rows[0]).astype(int)
        across = exact[:, left] + np.diff(exact, axis=1)[:, left] * column_shares[:, None]
        return across[top] + np.diff(across, axis=0)[top] * row_shares[:, None, None]

    def _gather(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Return the source's (N, channels) values. A much finer source is read in parts, to bound the memory."""
        needed = Window.between(int(rows.min()), int(columns.min()), int(rows.max()) + 1, int(columns.max()) + 1)
        if needed.area <= _MAX_READ_PIXELS:
            return self.source.read(needed)[rows - needed.top, columns - needed.left]
        half = len(rows) // 2
        return np.concatenate([self._gather(rows[:half], columns[:half]), self._gather(rows[half:], columns[half:])])


def _make_pixel_map(start: Georeference, end: Georeference) -> _PixelMap:
    """If only one of the two states a CRS, the other is taken to have the same."""
    forward, backward = np.reshape(start.transform, (2, 3)), np.reshape(end.transform, (2, 3))
    inverse = np.linalg.inv(backward[:, :2])
    has_same_crs = _is_same_crs(start.crs, end.crs)

    def convert(points: np.ndarray) -> np.ndarray:
        on_map = points.reshape(-1, 2) @ forward[:, :2].T + forward[:, 2]
        if not has_same_crs:
            on_map = _reproject(on_map, start.crs, end.crs)
        return ((on_map - backward[:, 2]) @ inverse.T).reshape(points.shape)

    return convert


@lru_cache(maxsize=64)
def _is_same_crs(first: str | None, second: str | None) -> bool:
    if first is None or second is None or first == second:
        return True
    from rasterio.crs import CRS

    return bool(CRS.from_wkt(first) == CRS.from_wkt(second))


def _reproject(points: np.ndarray, start: str | None, end: str | None) -> np.ndarray:
    """Convert (N, 2) map coordinates. A point that the other CRS cannot express becomes NaN."""
    from rasterio.warp import transform

    converted = np.transpose(transform(start, end, *points.T))
    return np.where(np.isfinite(converted), converted, np.nan)


def _spread_points(size: Size) -> np.ndarray:
    """Return (N, 2) points (x, y) all over a raster, its corners included."""
    return np.stack(np.meshgrid(np.linspace(0, size[1], 9), np.linspace(0, size[0], 9)), axis=-1).reshape(-1, 2)


def _spans_part_of(points: np.ndarray, size: Size) -> bool:
    """Return whether the bounding box of (N, 2) points (x, y) overlaps a raster."""
    points = points[np.isfinite(points).all(axis=1)]
    if not len(points):
        return False
    return bool((points.max(axis=0) > _ROUNDING).all() and (points.min(axis=0) + _ROUNDING < size[::-1]).all())


def _describe_centre(georeference: Georeference, size: Size) -> str:
    x, y = np.reshape(georeference.transform, (2, 3)) @ (size[1] / 2, size[0] / 2, 1)
    place = f"({x:.9g}, {y:.9g})"
    if georeference.crs is None:
        return f"{place} with no CRS"
    # The name of a CRS is the first quoted text of its WKT.
    return " in ".join([place, *georeference.crs.split('"')[1:2]])
