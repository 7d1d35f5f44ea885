"""Rasters that are computed from another as they are read."""

from collections.abc import Callable
from copy import copy

import numpy as np

from anysize.geometry import Size, Window
from anysize.io.allowance import whole_image_bytes
from anysize.structures.raster import ArrayRaster, Raster, blocks

WHOLE_BYTES = 1 << 26
"""Up to this size, pixels are kept decoded rather than read by window."""

# EXIF orientation: whether to transpose, and then whether to reverse the rows and the columns.
_TURNS = {
    2: (False, False, True),
    3: (False, True, True),
    4: (False, True, False),
    5: (True, False, False),
    6: (True, False, True),
    7: (True, True, True),
    8: (True, True, False),
}


class View(Raster):
    """Like its source in all that a subclass does not change."""

    def __init__(self, source: Raster) -> None:
        self.source = source
        self.size, self.channels, self.dtype = source.size, source.channels, source.dtype
        self.georeference, self.nodata, self.has_alpha = source.georeference, source.nodata, source.has_alpha

    @property
    def held_bytes(self) -> int:
        return self.source.held_bytes

    @property
    def reading_bytes(self) -> int:
        return self.source.reading_bytes


class Mapped(View):
    """A function of each pixel, from (h, w, bands) to (h, w, other bands)."""

    def __init__(
        self, source: Raster, function: Callable[[np.ndarray], np.ndarray], nodata: float | None = None
    ) -> None:
        super().__init__(source)
        self._function = function
        example = function(np.zeros((1, 1, source.channels), source.dtype))
        self.channels, self.dtype, self.nodata, self.has_alpha = example.shape[2], example.dtype, nodata, False

    def read(self, window: Window | None = None) -> np.ndarray:
        return self._function(self.source.read(window))

    def coarser(self, size: Size) -> Raster:
        level = copy(self)
        level.source = self.source.coarser(size)
        level.size = level.source.size
        return level


class Masked(View):
    """With gaps where a mask of the same size is 0.

    Integers that declare no nodata value are given one. Where a pixel holds it by chance, its last band moves by 1.
    """

    def __init__(self, source: Raster, mask: Raster) -> None:
        super().__init__(source)
        self._mask = mask
        if not source.may_have_gaps:
            self.nodata = 0 if self.dtype == np.uint8 else np.iinfo(self.dtype).max

    def read(self, window: Window | None = None) -> np.ndarray:
        pixels = self.source.read(window).copy()
        if not self.source.may_have_gaps:
            pixels[:, :, -1][~self.valid(pixels)] = self.nodata - 1 if self.nodata else 1
        pixels[~self._mask.read(window).any(axis=2)] = np.nan if self.nodata is None else self.nodata
        return pixels


class _Turned(View):
    def __init__(self, source: Raster, orientation: int) -> None:
        super().__init__(source)
        self._transpose, self._reverse_rows, self._reverse_columns = _TURNS[orientation]
        if self._transpose:
            self.size = source.size[1], source.size[0]

    def read(self, window: Window | None = None) -> np.ndarray:
        window = window or Window.of(self.size)
        top = self.size[0] - window.bottom if self._reverse_rows else window.top
        left = self.size[1] - window.right if self._reverse_columns else window.left
        if self._transpose:
            pixels = self.source.read(Window(left, top, window.width, window.height)).transpose(1, 0, 2)
        else:
            pixels = self.source.read(Window(top, left, *window.size))
        return np.ascontiguousarray(pixels[:: -1 if self._reverse_rows else 1, :: -1 if self._reverse_columns else 1])


def turned(raster: Raster, orientation: int) -> Raster:
    """The raster as an EXIF orientation says it is to be shown."""
    return _Turned(raster, orientation) if orientation in _TURNS else raster


class Stretched(View):
    """Another size; each pixel takes the value under its centre."""

    def __init__(self, source: Raster, size: Size) -> None:
        super().__init__(source)
        self.size = size

    def read(self, window: Window | None = None) -> np.ndarray:
        window = window or Window.of(self.size)
        if not window.area:
            return np.empty((*window.size, self.channels), self.dtype)
        rows, columns = (
            (2 * np.arange(span.start, span.stop) + 1) * old // (2 * new)
            for span, old, new in zip(window.slices, self.source.size, self.size, strict=True)
        )
        under = Window.between(int(rows[0]), int(columns[0]), int(rows[-1]) + 1, int(columns[-1]) + 1)
        return self.source.read(under)[rows - under.top][:, columns - under.left]


def held(raster: Raster) -> Raster:
    """The same pixels, computed once and kept if they are few enough."""
    if raster.nbytes > min(WHOLE_BYTES, whole_image_bytes()) or isinstance(raster, ArrayRaster):
        return raster
    pixels = np.empty((*raster.size, raster.channels), raster.dtype)
    for window in blocks(Window.of(raster.size), 1024):
        pixels[window.slices] = raster.read(window)
    result = ArrayRaster(pixels, raster.georeference, raster.nodata)
    result.has_alpha = raster.has_alpha
    return result
