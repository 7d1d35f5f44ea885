"""The two ways to read a window of a TIFF: from plain bytes, and from compressed strips or tiles."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from anysize.geometry import Size, Window
from anysize.io.allowance import buffer_bytes, cache_bytes, whole_image_bytes
from anysize.io.cache import ByteCache
from anysize.io.disk_copy import copied, copy_window, shape_of, streamed
from anysize.io.limits import check_fits, decoding
from anysize.io.tiff_strips import Plane, can_stream, strip_bands
from anysize.structures.raster import Raster

_ROWS_IN_USE = 2048
"""About as many as the tiles of a sweep read at one time."""

# Shared by all files. Neighbouring windows meet the same strips, which span the whole width.
_segments: ByteCache[np.ndarray] = ByteCache(cache_bytes, lambda segment: segment.nbytes + 256)


class PlainTiff(Raster):
    """Uncompressed pixels in one run of bytes, of shape (planes, H, W, samples)."""

    def __init__(self, path: Path, offset: int, shape: tuple[int, int, int, int], dtype: np.dtype) -> None:
        if offset + math.prod(shape) * dtype.itemsize > path.stat().st_size:
            raise ValueError("the file ends before its pixels do")
        self._path, self._offset, self._shape, self._stored_dtype = path, offset, shape, dtype
        self.size, self.channels, self.dtype = shape[1:3], shape[0] * shape[3], dtype.newbyteorder("=")

    def read(self, window: Window | None = None) -> np.ndarray:
        window = window or Window.of(self.size)
        planes, height, width, samples = self._shape
        pixels = np.empty((*window.size, planes, samples), self.dtype)
        with decoding(self._path), self._path.open("rb") as file:
            for plane in range(planes):
                start = self._offset + plane * height * width * samples * self.dtype.itemsize
                copy_window(file.fileno(), start, width, self._stored_dtype, window, pixels[:, :, plane])
        return pixels.reshape(*window.size, self.channels)


class SegmentedTiff(Raster):
    """Strips or tiles, of one page or of several alike that are its bands."""

    def __init__(self, path: Path, pages: Sequence[Any]) -> None:
        first = pages[0].keyframe
        self._path, self._cached = path, True
        planes, _, height, width, self._samples = first.shaped
        self.size, self.channels, self.dtype = (height, width), len(pages) * planes * self._samples, first.dtype
        self._step = _segment_size(first)
        self._segment_bytes = math.prod(self._step) * self._samples * self.dtype.itemsize
        self._across = math.ceil(width / self._step[1])
        per_plane = math.ceil(height / self._step[0]) * self._across
        self._planes: list[Plane] = []
        self._versions = {}
        for page in pages:
            home = home_of(page, path)
            status = home.stat()
            self._versions[home] = home.absolute(), status.st_mtime_ns, status.st_size
            self._planes += [(home, page, plane * per_plane) for plane in range(planes)]
            if min(len(page.dataoffsets), len(page.databytecounts)) < planes * per_plane:
                raise ValueError("some strips or tiles are missing")
            if _segment_size(page.keyframe) != self._step:
                raise ValueError("its bands are cut into strips or tiles of different sizes")
            if max(map(sum, zip(page.dataoffsets, page.databytecounts, strict=False))) > status.st_size:
                raise ValueError("the file ends before its pixels do")
            # tifffile builds the decoder on first use, and may need the open file for it.
            _ = page.keyframe.decode

    @property
    def reading_bytes(self) -> int:
        """A segment as it is stored, decoded, and copied."""
        return 3 * self._segment_bytes

    def for_windows(self) -> Raster:
        """Itself, or a copy on disk where each window would decode the same large strips again."""
        strips_bytes = self._segment_bytes * len(self._planes)
        too_wide = self.nbytes // self.size[0] * _ROWS_IN_USE > cache_bytes()
        in_strips = self._across == 1 and self._step[1] == self.size[1] and self.nbytes > whole_image_bytes()
        streams = in_strips and strips_bytes > buffer_bytes() and can_stream(self._planes)
        if streams and (raster := streamed(shape_of(self), self._path, partial(strip_bands, self._planes))):
            return raster
        check_fits(self._segment_bytes, self._path)
        if (
            in_strips
            and (too_wide or strips_bytes > buffer_bytes())
            and (raster := copied(self, self._path, self._step[0]))
        ):
            self._cached = False
            return raster
        return self

    def read(self, window: Window | None = None) -> np.ndarray:
        window = window or Window.of(self.size)
        # Sparse files leave out the tiles that hold nothing.
        pixels = np.full((*window.size, self.channels), self.nodata or 0, self.dtype)
        rows, columns = (
            range(span.start // step, math.ceil(span.stop / step))
            for span, step in zip(window.slices, self._step, strict=True)
        )
        with decoding(self._path), ExitStack() as stack:
            files = {home: stack.enter_context(home.open("rb")) for home in self._versions}
            for (plane, (home, page, start)), row, column in product(enumerate(self._planes), rows, columns):
                index = start + row * self._across + column
                if not (page.dataoffsets[index] and page.databytecounts[index]):
                    continue
                key, decode = (
                    (self._versions[home], page.dataoffsets[index], index),
                    partial(_decode, files[home], page, index),
                )
                segment = _segments.get(key, decode) if self._cached else decode()
                place = Window(row * self._step[0], column * self._step[1], *self._step)
                shared = place.intersect(window)
                bands = slice(plane * self._samples, (plane + 1) * self._samples)
                pixels[*shared.relative_to(window).slices, bands] = segment[shared.relative_to(place).slices]
        return pixels


def home_of(page: Any, path: Path) -> Path:
    """The file that holds a page of the TIFF at `path`: an OME-TIFF may keep each band in a file of its own."""
    own = Path(page.parent.filehandle.path)
    return path if own.samefile(path) else own


def _segment_size(page: Any) -> Size:
    if page.is_tiled:
        return page.tilelength, page.tilewidth
    return min(page.rowsperstrip, page.imagelength), page.imagewidth


def _decode(file: Any, page: Any, index: int) -> np.ndarray:
    file.seek(page.dataoffsets[index])
    data = file.read(page.databytecounts[index])
    return page.keyframe.decode(data, index, jpegtables=page.jpegtables, jpegheader=page.keyframe.jpegheader)[0][0]
