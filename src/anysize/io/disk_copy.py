"""Decoded copies of large images on disk, for formats that can be decoded only in whole rows.

An image is decoded once and then read by window from its copy. All the copies of one process share one unnamed
scratch file, which disappears however the process ends.
"""

import os
import shutil
import tempfile
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from anysize.errors import InputError
from anysize.geometry import Size, Window
from anysize.io.cache_folder import cache_folder
from anysize.io.memory import buffer_bytes, chunk_bytes, whole_image_bytes
from anysize.io.source import report_read_errors
from anysize.structures.raster import Raster

RowChunks = Iterator[np.ndarray]
"""An image from top to bottom, as arrays of shape (rows, W, channels)."""

MIN_SPILLED_BYTES = 1 << 22
_MAX_SKIPPED_BYTES, _READ_BYTES = 1 << 13, 1 << 20
_MAX_SCRATCH_BYTES = 64 << 30
"""The limit on the scratch file, unless it contains only one image."""


class PixelLayout(NamedTuple):
    """The shape and type of a decoded image."""

    size: Size
    channels: int
    dtype: np.dtype

    @property
    def nbytes(self) -> int:
        return self.size[0] * self.size[1] * self.channels * self.dtype.itemsize


class _ScratchFile:
    """A temporary file that stops growing when free disk space falls to half of what it was at creation."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.file = folder, tempfile.TemporaryFile(buffering=0, dir=folder)  # noqa: SIM115
        weakref.finalize(self, self.file.close)
        self.lock = threading.Lock()
        self.allocations: weakref.WeakSet[_Allocation] = weakref.WeakSet()
        self._min_free_bytes = shutil.disk_usage(folder).free // 2

    def find_space(self, length: int) -> int | None:
        """Return the first offset at which `length` bytes are unused, or None if the file may not grow enough."""
        start, allocations = 0, sorted(self.allocations, key=lambda allocation: allocation.start)
        for allocation in allocations:
            if allocation.start - start >= length:
                return start
            start = allocation.start + allocation.length
        growth = max(start + length - max(os.fstat(self.file.fileno()).st_size, start), 0)
        unwritten = sum(allocation.length - allocation.written for allocation in allocations)
        fits_disk = shutil.disk_usage(self.folder).free - unwritten - growth >= self._min_free_bytes
        return start if fits_disk and (start == 0 or start + length <= _MAX_SCRATCH_BYTES) else None


class _Allocation:
    """A range of bytes in the scratch file. It is freed when it is garbage collected."""

    def __init__(self, scratch: _ScratchFile, start: int, length: int) -> None:
        self.scratch, self.start, self.length, self.written = scratch, start, length, 0
        scratch.allocations.add(self)

    def write(self, position: int, data: memoryview) -> None:
        rest = data.cast("B")
        try:
            with self.scratch.lock:
                self.scratch.file.seek(self.start + position)
                while rest:
                    rest = rest[self.scratch.file.write(rest) :]
        except OSError as error:
            cause = f"the decoded pixels of a large image cannot be cached here ({error.strerror or error})"
            remedy = "Free some space, or set ANYSIZE_CACHE to a folder on another disk."
            raise InputError(cause, remedy, self.scratch.folder) from error
        self.written += data.nbytes

    def read(self, raster: Raster, window: Window) -> np.ndarray:
        """Return a window of the raster whose rows are stored here."""
        pixels = np.empty((*window.size, raster.channels), raster.dtype)
        with self.scratch.lock:
            read_raw_window(self.scratch.file.fileno(), self.start, raster.size[1], raster.dtype, window, pixels)
        return pixels


# The key is the process id, because a forked child must not write into its parent's file.
_scratch_files: weakref.WeakValueDictionary[int, _ScratchFile] = weakref.WeakValueDictionary()
_allocation_lock = threading.Lock()


def _allocate(length: int) -> _Allocation | None:
    with _allocation_lock, suppress(OSError):
        scratch = _scratch_files[os.getpid()] = _scratch_files.get(os.getpid()) or _create_scratch_file()
        if (start := scratch.find_space(length)) is not None:
            return _Allocation(scratch, start, length)
    return None


def _create_scratch_file() -> _ScratchFile:
    with suppress(OSError):
        if (folder := cache_folder()) is not None:
            return _ScratchFile(folder)
    return _ScratchFile(Path(tempfile.gettempdir()))


def read_raw_window(descriptor: int, start: int, width: int, dtype: np.dtype, window: Window, out: np.ndarray) -> None:
    """Fill the (h, w, samples) `out` from a file's uncompressed rows of `width` pixels, which begin at byte `start`.

    This moves the file's position. It does not map the file: on Windows that too moves the position, behind the back
    of other threads, and on macOS it flushes the file to disk.
    """
    pixel_bytes = out.shape[2] * dtype.itemsize
    row_bytes = width * pixel_bytes
    # Reading the rest of a short row costs less than a further system call.
    reads_whole_rows = (width - window.width) * pixel_bytes <= _MAX_SKIPPED_BYTES
    left, length = (0, width) if reads_whole_rows else (window.left, window.width)
    step = max(min(buffer_bytes(), _READ_BYTES) // max(length * pixel_bytes, 1), 1)
    buffer = np.empty((min(step, window.height), length, out.shape[2]), dtype)
    with open(descriptor, "rb", buffering=0, closefd=False) as file:
        for top in range(0, window.height, step):
            rows = buffer[: window.height - top]
            for index, part in enumerate([rows] if reads_whole_rows else rows):
                file.seek(start + (window.top + top + index) * row_bytes + left * pixel_bytes)
                if file.readinto(part.reshape(-1).view(np.uint8).data) != part.nbytes:
                    raise EOFError("the file ends before its last pixel")
            out[top : top + step] = rows[:, window.left - left :][:, : window.width]


class ScratchRaster(Raster):
    """A raster of one band that is written and read by window. Unless it is small, its pixels are on disk."""

    def __init__(self, size: Size, dtype: type[np.generic]) -> None:
        self.size, self.channels, self.dtype = size, 1, np.dtype(dtype)
        self._allocation = None if self.nbytes <= buffer_bytes() else _allocate(self.nbytes)
        if self._allocation is None and self.nbytes > whole_image_bytes():
            cause = f"there is no room on disk for {self.nbytes / 1e9:.1f} GB of temporary results"
            remedy = "Free some space, or set ANYSIZE_CACHE to a folder on another disk."
            raise InputError(cause, remedy, cache_folder() or tempfile.gettempdir())
        self._pixels = np.empty((*size, 1) if self._allocation is None else 0, dtype)

    def write(self, window: Window, values: np.ndarray) -> None:
        """Store the (h, w) values of a window."""
        self.write_rows(np.arange(window.top, window.bottom), values, window.left)

    def write_rows(self, rows: np.ndarray, values: np.ndarray, left: int = 0) -> None:
        """Store values (N, w) in the rows with the given (N,) indices, from the column `left` on."""
        if self._allocation is None:
            self._pixels[rows, left : left + values.shape[1], 0] = values
            return
        positions = (rows * self.size[1] + left) * self.dtype.itemsize
        values = np.ascontiguousarray(values, self.dtype)
        # Rows that follow each other in the file are written in one call.
        starts = np.flatnonzero(np.diff(positions, prepend=-np.inf) != values[:1].nbytes).tolist()
        for start, stop in pairwise([*starts, len(rows)]):
            self._allocation.write(int(positions[start]), values[start:stop].data)

    def read(self, window: Window | None = None) -> np.ndarray:
        """Return a copy of a window, all of which must have been written."""
        window = window or Window.of(self.size)
        return self._pixels[window.slices].copy() if self._allocation is None else self._allocation.read(self, window)


class DiskCopy(Raster, ABC):
    """A raster whose rows are decoded to disk when first read. `decode_bytes` is the memory that decoding needs."""

    def __init__(self, allocation: _Allocation, layout: PixelLayout, name: str | Path, decode_bytes: int) -> None:
        self.size, self.channels, self.dtype = layout
        self._allocation, self._name, self._decode_bytes = allocation, name, decode_bytes
        self._missing_rows = np.ones(self.size[0], bool)
        self._lock = threading.Lock()

    @property
    def decode_bytes(self) -> int:
        return self._decode_bytes if self._missing_rows.any() else 0

    def read(self, window: Window | None = None) -> np.ndarray:
        window = window or Window.of(self.size)
        self.decode_rows(window)
        return self._allocation.read(self, window)

    def decode_rows(self, window: Window) -> None:
        """Decode those rows of a window that are not on disk yet."""
        missing = self._missing_rows[window.slices[0]]
        while missing.any():
            with self._lock, report_read_errors(self._name):
                if missing.any():
                    self._decode(window.top + int(missing.argmax()))

    @abstractmethod
    def _decode(self, row: int) -> None:
        """Decode at least this row, and pass it to `_store`."""

    def _store(self, top: int, rows: np.ndarray) -> None:
        self._allocation.write(top * (self.nbytes // self.size[0]), np.ascontiguousarray(rows, self.dtype).data)
        self._missing_rows[top : top + len(rows)] = False


class _RandomAccessCopy(DiskCopy):
    def __init__(self, allocation: _Allocation, source: Raster, name: str | Path, rows: int) -> None:
        layout = PixelLayout(source.size, source.channels, source.dtype)
        super().__init__(allocation, layout, name, source.decode_bytes)
        self._source: Raster | None = source
        row_bytes = self.nbytes // self.size[0]
        self._step = rows * max(chunk_bytes() // (rows * row_bytes), 1)

    def _decode(self, row: int) -> None:
        assert self._source is not None
        window = Window(row - row % self._step, 0, self._step, self.size[1]).intersect(Window.of(self.size))
        self._store(window.top, self._source.read(window))
        if not self._missing_rows.any():
            self._source = None


class _SequentialCopy(DiskCopy):
    def __init__(
        self, allocation: _Allocation, layout: PixelLayout, path: Path, start: Callable[[], RowChunks], memory: int
    ) -> None:
        super().__init__(allocation, layout, path, memory)
        self._start_decoder = start
        self._paused: tuple[int, RowChunks] | None = None

    def _decode(self, row: int) -> None:
        top, chunks = self._paused or (0, self._start_decoder())
        # If decoding fails, the next read starts from the top and raises the same error.
        self._paused = None
        # Prediction asks for the next row, so the decoder pauses after it. A training crop jumps ahead, and then all
        # rows are decoded, because a paused decoder for each image of a dataset would exhaust memory and file handles.
        # A decoder that needs much memory never pauses either.
        end = row + 1 if row == top and not self._decode_bytes else self.size[0]
        while top < end:
            rows = next(chunks)
            self._store(top, rows)
            top += len(rows)
        if top < self.size[0]:
            self._paused = top, chunks


def stream_to_disk(layout: PixelLayout, path: Path, start: Callable[[], RowChunks], memory: int = 0) -> Raster | None:
    """Open a file that can be decoded only from the top, or return None if the disk is too full.

    `start` begins the decoding, which needs `memory` bytes beyond the shared buffers.
    """
    allocation = _allocate(layout.nbytes)
    return None if allocation is None else _SequentialCopy(allocation, layout, path, start, memory)


def copy_to_disk(source: Raster, name: str | Path, rows: int = 1) -> DiskCopy | None:
    """Copy a raster lazily, in full-width multiples of `rows` rows, or return None if the disk is too full."""
    allocation = _allocate(source.nbytes)
    return None if allocation is None else _RandomAccessCopy(allocation, source, name, rows)


def spill_to_disk(raster: Raster) -> Raster:
    """Move a raster's pixels from memory to disk. It is returned unchanged if it is small or the disk is too full."""
    if raster.memory_bytes < MIN_SPILLED_BYTES or (copy := copy_to_disk(raster, "the image")) is None:
        return raster
    copy.georeference, copy.nodata, copy.has_alpha = raster.georeference, raster.nodata, raster.has_alpha
    copy.spacing, copy.band_names, copy.value_scale = raster.spacing, raster.band_names, raster.value_scale
    with suppress(InputError):
        copy.decode_rows(Window.of(raster.size))
        return copy
    return raster
