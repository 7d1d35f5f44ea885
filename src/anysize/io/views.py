"""Rasters that are computed from another raster as they are read."""

from collections.abc import Callable
from copy import copy

import numpy as np

from anysize.geometry import Size, Window, nearest_indices
from anysize.io.memory import whole_image_bytes
from anysize.structures.raster import ArrayRaster, Raster, split_into_blocks

WHOLE_BYTES = 1 << 26
"""An image up to this size is kept decoded in memory, instead of being read by window."""


class RasterView(Raster):
    """A raster that has the properties of its source, except those that a subclass changes."""

    def __init__(self, source: Raster) -> None:
        self.source = source
        self.size, self.channels, self.dtype = source.size, source.channels, source.dtype
        self.georeference, self.nodata, self.has_alpha = source.georeference, source.nodata, source.has_alpha
        self.spacing, self.band_names, self.value_scale = source.spacing, source.band_names, source.value_scale

    @property
    def memory_bytes(self) -> int:
        return self.source.memory_bytes

    @property
    def decode_bytes(self) -> int:
        return self.source.decode_bytes


class MappedRaster(RasterView):
    """Applies a per-pixel function, which maps an (h, w, bands) array to an (h, w, new bands) array."""

    def __init__(
        self, source: Raster, function: Callable[[np.ndarray], np.ndarray], nodata: float | None = None
    ) -> None:
        super().__init__(source)
        self._function = function
        example = function(np.zeros((1, 1, source.channels), source.dtype))
        self.channels, self.dtype, self.nodata, self.has_alpha = example.shape[2], example.dtype, nodata, False
        if self.channels != source.channels:
            self.band_names = self.value_scale = ()

    def read(self, window: Window | None = None) -> np.ndarray:
        return self._function(self.source.read(window))

    def pick_level(self, size: Size) -> Raster:
        level = copy(self)
        level.source = self.source.pick_level(size)
        level.size = level.source.size
        return level


class MaskedRaster(RasterView):
    """Sets pixels to nodata where a mask of the same size is 0.

    An integer image without a nodata value is given one, and valid pixels that happen to have it are changed by 1.
    In 8 bits that is only the last band of black. In wider types it is any band, since each is measured by itself.
    """

    def __init__(self, source: Raster, mask: Raster) -> None:
        super().__init__(source)
        self._mask = mask
        if not source.may_have_nodata:
            self.nodata = 0 if self.dtype == np.uint8 else np.iinfo(self.dtype).max

    def read(self, window: Window | None = None) -> np.ndarray:
        pixels = self.source.read(window).copy()
        if not self.source.may_have_nodata:
            if self.nodata:
                pixels[pixels == self.nodata] -= 1
            else:
                pixels[:, :, -1][~self.valid(pixels)] = 1
        pixels[~self._mask.read(window).any(axis=2)] = np.nan if self.nodata is None else self.nodata
        return pixels


class ResizedRaster(RasterView):
    """Resizes its source by nearest neighbour."""

    def __init__(self, source: Raster, size: Size) -> None:
        super().__init__(source)
        self.size = size

    def read(self, window: Window | None = None) -> np.ndarray:
        window = window or Window.of(self.size)
        if not window.area:
            return np.empty((*window.size, self.channels), self.dtype)
        rows, columns = map(nearest_indices, self.source.size, self.size, window.slices)
        needed = Window.between(int(rows[0]), int(columns[0]), int(rows[-1]) + 1, int(columns[-1]) + 1)
        return self.source.read(needed)[rows - needed.top][:, columns - needed.left]


class _OrientedRaster(RasterView):
    """Applies an EXIF orientation: first the transposition, and then the flips."""

    def __init__(self, source: Raster, orientation: int) -> None:
        super().__init__(source)
        self._transpose = orientation >= 5
        self._flip_rows, self._flip_columns = orientation in (3, 4, 7, 8), orientation in (2, 3, 6, 7)
        if self._transpose:
            self.size = source.size[1], source.size[0]
            if source.spacing is not None:
                self.spacing = source.spacing._replace(x=source.spacing.y, y=source.spacing.x)

    def read(self, window: Window | None = None) -> np.ndarray:
        window = window or Window.of(self.size)
        top = self.size[0] - window.bottom if self._flip_rows else window.top
        left = self.size[1] - window.right if self._flip_columns else window.left
        if self._transpose:
            pixels = self.source.read(Window(left, top, window.width, window.height)).transpose(1, 0, 2)
        else:
            pixels = self.source.read(Window(top, left, *window.size))
        return np.ascontiguousarray(pixels[:: -1 if self._flip_rows else 1, :: -1 if self._flip_columns else 1])


def apply_orientation(raster: Raster, orientation: int) -> Raster:
    """Rotate and flip a raster according to its EXIF orientation."""
    return _OrientedRaster(raster, orientation) if 2 <= orientation <= 8 else raster


def load_if_small(raster: Raster) -> Raster:
    """Read a small raster into memory once. A large raster is returned unchanged."""
    if raster.nbytes > min(WHOLE_BYTES, whole_image_bytes()) or isinstance(raster, ArrayRaster):
        return raster
    pixels = np.empty((*raster.size, raster.channels), raster.dtype)
    for window in split_into_blocks(Window.of(raster.size), 1024):
        pixels[window.slices] = raster.read(window)
    loaded = ArrayRaster(pixels, raster.georeference, raster.nodata, raster.has_alpha)
    loaded.spacing, loaded.band_names, loaded.value_scale = raster.spacing, raster.band_names, raster.value_scale
    return loaded
