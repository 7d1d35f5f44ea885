"""An image whose bands are separate files."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from anysize.errors import InputError
from anysize.geometry import Size, Window, describe
from anysize.io.axes import Axes, Plane
from anysize.io.band_groups import name_bands
from anysize.io.source import ImageRef, Source, StackedBands, StoredImage
from anysize.io.views import RasterView
from anysize.structures.raster import Georeference, Quantity, Raster


class BandFilesSource(Source):
    """Stacks the bands of several sources on the grid of the finest. It is never detected: the caller names them."""

    def __init__(self, members: Sequence[Source]) -> None:
        super().__init__(members[0].path, members[0].axes)
        self._members = members
        self._files = tuple(member.path for member in members)

    @staticmethod
    def detect(path: Path, head: bytes) -> bool:
        return False

    def list_files(self) -> list[Path]:
        return list(dict.fromkeys(file for member in self._members for file in member.list_files()))

    @property
    def frame_interval(self) -> Quantity | None:
        return self._members[0].frame_interval

    def _read_axes(self) -> Sequence[Axes]:
        first = self._members[0]
        for member in self._members[1:]:
            if _count_planes(member) != _count_planes(first):
                cause = f"it is a band of the same image as {first.path.name}, but has another number of planes"
                raise InputError(cause, "Export both again, with the same planes.", member.path)
        return first._read_axes()

    def _list_planes(self) -> list[ImageRef]:
        return [ref._replace(band_files=self._files) for ref in super()._list_planes()]

    def _read(self, array: int, plane: Plane) -> StoredImage:
        series = sum(axes.count("P") for axes in self.arrays[:array]) + plane.position
        stored = [member.open_stored(ImageRef(member.path, series, plane.t, plane.z)) for member in self._members]
        parts = [_render_band(image) for image in stored]
        finest = max(range(len(parts)), key=lambda number: _measure_resolution(parts[number]))
        aligned = [
            _align(part, file, parts[finest], self._files[finest])
            for part, file in zip(parts, self._files, strict=True)
        ]
        declared = [part.band_names[0] if len(part.band_names) == 1 else None for part in parts]
        is_declared = all(declared) and len(set(declared)) == len(parts)
        raster = StackedBands(aligned, declared if is_declared else name_bands(self._files))
        raster.georeference, raster.spacing = parts[finest].georeference, parts[finest].spacing
        return StoredImage(raster, lossy=any(image.lossy for image in stored))


def _count_planes(source: Source) -> list[list[int]]:
    return [[axes.count(letter) for letter in "PTZQ"] for axes in source.arrays]


def _render_band(image: StoredImage) -> Raster:
    """Render an image, but without a palette that only tints its intensities, as ImageJ's green or red one does."""
    is_ramp = (
        image.palette is not None
        and len(image.palette) == 256
        and (np.diff(image.palette.astype(int), axis=0) >= 0).all()
    )
    return (replace(image, palette=None) if is_ramp else image).render()


def _get_matrix(place: Georeference) -> np.ndarray:
    return np.array([*place.transform, 0, 0, 1], np.float64).reshape(3, 3)


def _measure_resolution(raster: Raster) -> float:
    """Return the number of pixels in a unit of map area, or 0 without a georeference."""
    return 0 if raster.georeference is None else 1 / abs(np.linalg.det(_get_matrix(raster.georeference)))


def _align(band: Raster, file: Path, grid: Raster, grid_file: Path) -> Raster:
    place, target = band.georeference, grid.georeference
    if place is None or target is None or place.is_fitted or target.is_fitted:
        if band.size == grid.size:
            return band
        cause = (
            f"it is {describe(band.size)}, but {grid_file.name}, another band of its image, is {describe(grid.size)}"
        )
        raise InputError(cause, "Export the bands at one size, or each with its georeference.", file)
    if place.crs and target.crs and place.crs != target.crs:
        from rasterio import CRS

        if CRS.from_wkt(place.crs) != CRS.from_wkt(target.crs):
            cause = f"its coordinate system differs from that of {grid_file.name}, another band of its image"
            raise InputError(cause, "Reproject it to that system with gdalwarp.", file)
    to_band = np.linalg.inv(_get_matrix(place)) @ _get_matrix(target)
    if band.size == grid.size and np.allclose(to_band, np.eye(3), atol=1e-6):
        return band
    height, width = grid.size
    corners = to_band[:2] @ np.array([[0, width, 0, width], [0, 0, height, height], [1, 1, 1, 1]])
    limits = np.array(band.size[::-1])
    if (corners.max(axis=1) <= 0).any() or (corners.min(axis=1) >= limits).any():
        cause = f"it is named like a band of the same image as {grid_file.name}, but shows other ground"
        raise InputError(cause, "Rename it, or move it to another folder.", file)
    is_covered = bool((corners.min(axis=1) >= -1).all() and (corners.max(axis=1) <= limits + 1).all())
    return _ResampledBand(band, to_band, grid.size, is_covered)


class _ResampledBand(RasterView):
    """Reads its source on another grid, by nearest neighbour. Ground that the source does not cover is NaN."""

    def __init__(self, source: Raster, to_source: np.ndarray, size: Size, is_covered: bool) -> None:
        super().__init__(source)
        self._to_source, self.size, self._is_covered = to_source, size, is_covered
        if not is_covered:
            self.dtype = np.result_type(source.dtype, np.float32)

    def read(self, window: Window | None = None) -> np.ndarray:
        window = window or Window.of(self.size)
        if not window.area:
            return np.empty((*window.size, self.channels), self.dtype)
        y, x = (axis + 0.5 for axis in np.ogrid[window.slices])
        (a, b, c), (d, e, f), _ = self._to_source
        # Without rotation, the indices stay one row and one column instead of a value for each pixel.
        columns = np.floor(a * x + c + (b * y if b else 0)).astype(np.intp)
        rows = np.floor(e * y + f + (d * x if d else 0)).astype(np.intp)
        near_rows, near_columns = rows.clip(0, self.source.size[0] - 1), columns.clip(0, self.source.size[1] - 1)
        top, left = int(near_rows.min()), int(near_columns.min())
        block = self.source.read(Window.between(top, left, int(near_rows.max()) + 1, int(near_columns.max()) + 1))
        pixels = block[near_rows - top, near_columns - left].astype(self.dtype, copy=False)
        if not self._is_covered:
            pixels[(near_rows != rows) | (near_columns != columns)] = np.nan
        return pixels
