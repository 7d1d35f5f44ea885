"""Images that can be decoded only in whole rows. They are decoded once, to disk, and read by window from there."""

import mmap
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from anysize.errors import InputError
from anysize.geometry import Size, Window
from anysize.io.allowance import band_bytes, buffer_bytes
from anysize.io.limits import decoding
from anysize.io.scratch import Extent, reserve
from anysize.structures.raster import Raster

Shape = tuple[Size, int, np.dtype]
"""Size, channels and type."""
Bands = Iterator[np.ndarray]
"""(rows, W, channels) pixels, each band below the one before."""

_LEAST_PARKED_BYTES = 1 << 22


def copy_window(descriptor: int, start: int, width: int, stored: np.dtype, window: Window, out: np.ndarray) -> None:
    """Fill (h, w, samples) from the plain rows of `width` pixels that begin at the byte `start` of a file."""
    row_bytes = width * out.shape[2] * stored.itemsize
    # A few rows are mapped at a time, since the pages that have been touched count as this process's memory.
    step = max(buffer_bytes() // row_bytes, 1)
    for top in range(0, window.height, step):
        count, first = min(step, window.height - top), start + (window.top + top) * row_bytes
        slack = first % mmap.ALLOCATIONGRANULARITY
        mapped = mmap.mmap(descriptor, slack + count * row_bytes, access=mmap.ACCESS_READ, offset=first - slack)
        rows = np.frombuffer(mapped, stored, offset=slack).reshape(count, width, out.shape[2])
        out[top : top + count] = rows[:, window.slices[1]]


class DiskCopy(Raster, ABC):
    """Rows are decoded when a read first needs them. `work_bytes` is the memory that decoding them takes."""

    def __init__(self, extent: Extent, shape: Shape, name: str | Path, work_bytes: int) -> None:
        self.size, self.channels, self.dtype = shape
        self._extent, self._name, self._work_bytes = extent, name, work_bytes
        self._missing = np.ones(self.size[0], bool)
        self._lock = threading.Lock()

    @property
    def reading_bytes(self) -> int:
        return self._work_bytes if self._missing.any() else 0

    def read(self, window: Window | None = None) -> np.ndarray:
        window = window or Window.of(self.size)
        self.prepare(window)
        pixels = np.empty((*window.size, self.channels), self.dtype)
        copy_window(self._extent.fileno(), self._extent.start, self.size[1], self.dtype, window, pixels)
        return pixels

    def prepare(self, window: Window) -> None:
        missing = self._missing[window.slices[0]]
        while missing.any():
            with self._lock, decoding(self._name):
                if missing.any():
                    self._decode(window.top + int(missing.argmax()))

    @abstractmethod
    def _decode(self, row: int) -> None:
        """`_keep` a band that holds this row, and perhaps more."""

    def _keep(self, top: int, band: np.ndarray) -> None:
        self._extent.write(top * (self._extent.length // self.size[0]), np.ascontiguousarray(band, self.dtype).data)
        self._missing[top : top + len(band)] = False


class _InAnyOrder(DiskCopy):
    def __init__(self, extent: Extent, source: Raster, name: str | Path, rows: int) -> None:
        super().__init__(extent, shape_of(source), name, source.reading_bytes)
        self._source: Raster | None = source
        self._rows = rows * max(band_bytes() * self.size[0] // (extent.length * rows), 1)

    def _decode(self, row: int) -> None:
        assert self._source is not None
        band = Window(row - row % self._rows, 0, self._rows, self.size[1]).intersect(Window.of(self.size))
        self._keep(band.top, self._source.read(band))
        if not self._missing.any():
            self._source = None


class _FromTheTop(DiskCopy):
    def __init__(self, extent: Extent, shape: Shape, name: Path, bands: Callable[[], Bands], work_bytes: int) -> None:
        super().__init__(extent, shape, name, work_bytes)
        self._bands = bands
        self._paused: tuple[int, Bands] | None = None

    def _decode(self, row: int) -> None:
        # After a failure, the next read starts afresh and meets it again.
        (top, bands), self._paused = self._paused or (0, self._bands()), None
        # A sweep asks for the next row, and a crop jumps. Then all is decoded, since a decoder that is left open for
        # each image of a dataset would use up the memory and the file handles. So is all where that takes much memory.
        end = row + 1 if row == top and not self._work_bytes else self.size[0]
        while top < end:
            self._keep(top, band := next(bands))
            top += len(band)
        if top < self.size[0]:
            self._paused = top, bands


def shape_of(raster: Raster) -> Shape:
    return raster.size, raster.channels, raster.dtype


def decoded_bytes(shape: Shape) -> int:
    return shape[0][0] * shape[0][1] * shape[1] * shape[2].itemsize


def streamed(shape: Shape, path: Path, bands: Callable[[], Bands], work_bytes: int = 0) -> Raster | None:
    """A file that can be decoded only from its top; None if the disk has no room for it."""
    extent = reserve(decoded_bytes(shape))
    return None if extent is None else _FromTheTop(extent, shape, path, bands, work_bytes)


def copied(source: Raster, name: str | Path, rows: int = 1) -> DiskCopy | None:
    """A raster that is best read at its whole width, in multiples of `rows`; None if the disk has no room for it."""
    extent = reserve(source.nbytes)
    return None if extent is None else _InAnyOrder(extent, source, name, rows)


def parked(raster: Raster) -> Raster:
    """The same pixels on disk in place of memory, if they are many and there is room."""
    if raster.held_bytes < _LEAST_PARKED_BYTES or (copy := copied(raster, "the image")) is None:
        return raster
    copy.georeference, copy.nodata, copy.has_alpha = raster.georeference, raster.nodata, raster.has_alpha
    with suppress(InputError):
        copy.prepare(Window.of(raster.size))
        return copy
    return raster
