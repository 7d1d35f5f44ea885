"""Reading a window of a TIFF: from uncompressed bytes, from strips or tiles, or by streaming very large strips."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import product
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
from tifffile import COMPRESSION, PREDICTOR, TIFF

from anysize.geometry import Size, Window
from anysize.io import streams
from anysize.io.disk_copy import PixelLayout, RowChunks, copy_to_disk, read_raw_window, stream_to_disk
from anysize.io.memory import ByteCache, buffer_bytes, cache_bytes, chunk_bytes, whole_image_bytes
from anysize.io.source import check_fits, report_read_errors
from anysize.structures.raster import Raster

_ROWS_IN_USE = 2048
"""Roughly how many rows tiled prediction reads from at one time."""
_DECOMPRESSORS: dict[int, Callable[[Iterable[bytes]], Iterable[bytes]]] = {
    COMPRESSION.NONE: iter,
    COMPRESSION.ADOBE_DEFLATE: streams.decompress_deflate,
    COMPRESSION.DEFLATE: streams.decompress_deflate,
    COMPRESSION.LZW: streams.decompress_lzw,
    COMPRESSION.PACKBITS: streams.decompress_packbits,
}

# All files share this cache. Neighbouring windows need the same strips, because a strip spans the whole width.
_segment_cache: ByteCache[np.ndarray] = ByteCache(cache_bytes, lambda segment: segment.nbytes + 256)


class _TiffPlane(NamedTuple):
    """One or more bands that are stored together in a tifffile page, from the strip or tile `first_segment` on."""

    path: Path
    page: Any
    first_segment: int


class UncompressedTiff(Raster):
    """Pixels that are stored as plain (H, W, samples) arrays, one at each of `offsets`."""

    def __init__(self, path: Path, offsets: Sequence[int], shape: tuple[int, int, int], dtype: np.dtype) -> None:
        if max(offsets) + math.prod(shape) * dtype.itemsize > path.stat().st_size:
            raise ValueError("the file ends before its pixels do")
        self._path, self._offsets, self._stored_dtype = path, offsets, dtype
        self.size, self.channels, self.dtype = shape[:2], len(offsets) * shape[2], dtype.newbyteorder("=")

    def read(self, window: Window | None = None) -> np.ndarray:
        window = window or Window.of(self.size)
        pixels = np.empty((*window.size, len(self._offsets), self.channels // len(self._offsets)), self.dtype)
        with report_read_errors(self._path), self._path.open("rb") as file:
            for plane, start in enumerate(self._offsets):
                read_raw_window(file.fileno(), start, self.size[1], self._stored_dtype, window, pixels[:, :, plane])
        return pixels.reshape(*window.size, self.channels)


class SegmentedTiff(Raster):
    """Pixels that are stored in segments (strips or tiles), in one page or in one page for each band.

    Each of `parts` is a tifffile page, with the index of a band if the page stores its bands separately, and else 0.
    """

    def __init__(self, path: Path, parts: Sequence[tuple[Any, int]], nodata: float | None = None) -> None:
        first = parts[0][0].keyframe
        self._path, self._use_cache, self.nodata = path, True, nodata
        height, width, self._samples = first.shaped[2:]
        self.size, self.channels, self.dtype = (height, width), len(parts) * self._samples, first.dtype
        self._segment_size = _get_segment_size(first)
        self._segment_bytes = math.prod(self._segment_size) * self._samples * self.dtype.itemsize
        self._segments_per_row = math.ceil(width / self._segment_size[1])
        segments_per_plane = math.ceil(height / self._segment_size[0]) * self._segments_per_row
        self._planes: list[_TiffPlane] = []
        self._file_versions = {}
        for page, plane in parts:
            page_path = find_page_file(page, path)
            stat = page_path.stat()
            self._file_versions[page_path] = page_path.absolute(), stat.st_mtime_ns, stat.st_size
            self._planes.append(_TiffPlane(page_path, page, plane * segments_per_plane))
            if min(len(page.dataoffsets), len(page.databytecounts)) < (plane + 1) * segments_per_plane:
                raise ValueError("some strips or tiles are missing")
            if _get_segment_size(page.keyframe) != self._segment_size:
                raise ValueError("its bands are cut into strips or tiles of different sizes")
            if max(map(sum, zip(page.dataoffsets, page.databytecounts, strict=False))) > stat.st_size:
                raise ValueError("the file ends before its pixels do")

    @property
    def decode_bytes(self) -> int:
        """A segment is in memory three times: compressed, decoded and copied."""
        return 3 * self._segment_bytes

    def choose_reader(self) -> Raster:
        """Return this raster, or a copy on disk if every window would otherwise decode the same large strips again."""
        is_large_and_striped = self._segment_size[1] == self.size[1] and self.nbytes > whole_image_bytes()
        exceeds_buffer = self._segment_bytes * len(self._planes) > buffer_bytes()
        exceeds_cache = self.nbytes // self.size[0] * _ROWS_IN_USE > cache_bytes()
        if is_large_and_striped and exceeds_buffer and all(map(_can_stream, self._planes)):
            layout = PixelLayout(self.size, self.channels, self.dtype)
            if copy := stream_to_disk(layout, self._path, self._stream_strips):
                return copy
        check_fits(self._segment_bytes, self._path)
        if is_large_and_striped and (exceeds_buffer or exceeds_cache):
            copy = copy_to_disk(self, self._path, self._segment_size[0])
            self._use_cache = copy is None
            return copy or self
        return self

    def read(self, window: Window | None = None) -> np.ndarray:
        window = window or Window.of(self.size)
        # A sparse file leaves out the segments that contain no data.
        pixels = np.full((*window.size, self.channels), self.nodata or 0, self.dtype)
        with report_read_errors(self._path), ExitStack() as stack:
            files = {path: stack.enter_context(path.open("rb")) for path in self._file_versions}
            cells = window.find_cells(self._segment_size)
            for (number, plane), (row, column, cell) in product(enumerate(self._planes), cells):
                path, page, first_segment = plane
                index = first_segment + row * self._segments_per_row + column
                if not (page.dataoffsets[index] and page.databytecounts[index]):
                    continue
                key = self._file_versions[path], page.dataoffsets[index], index
                decode = partial(_decode_segment, files[path], page, index)
                segment = _segment_cache.get(key, decode) if self._use_cache else decode()
                overlap = cell.intersect(window)
                bands = slice(number * self._samples, (number + 1) * self._samples)
                pixels[*overlap.relative_to(window).slices, bands] = segment[overlap.relative_to(cell).slices]
        return pixels

    def _stream_strips(self) -> RowChunks:
        step = max(chunk_bytes() // (self.nbytes // self.size[0]), 1)
        with ExitStack() as stack:
            files = {path: stack.enter_context(path.open("rb")) for path in self._file_versions}
            for parts in zip(*(_stream_plane(files[plane.path], plane, step) for plane in self._planes), strict=True):
                yield np.concatenate(parts, axis=2)


def find_page_file(page: Any, path: Path) -> Path:
    """Return the file that contains a page of the TIFF at `path`. An OME-TIFF may have one file per band."""
    page_path = Path(page.parent.filehandle.path)
    return path if page_path.samefile(path) else page_path


def _get_segment_size(page: Any) -> Size:
    if page.is_tiled:
        return page.tilelength, page.tilewidth
    return min(page.rowsperstrip, page.imagelength), page.imagewidth


def _decode_segment(file: IO[bytes], page: Any, index: int) -> np.ndarray:
    file.seek(page.dataoffsets[index])
    data = file.read(page.databytecounts[index])
    return page.keyframe.decode(data, index, jpegtables=page.jpegtables, jpegheader=page.keyframe.jpegheader)[0][0]


def _can_stream(plane: _TiffPlane) -> bool:
    tags = plane.page.keyframe
    if tags.compression == COMPRESSION.LZW:
        with plane.path.open("rb") as file:
            file.seek(plane.page.dataoffsets[plane.first_segment])
            # The oldest LZW files store their bits in the reverse order.
            if file.read(1) != b"\x80":
                return False
    has_simple_samples = tags.bitspersample in (1, 2, 4, 8 * tags.dtype.itemsize) and not tags.is_subsampled
    has_all_strips = not tags.is_tiled and all(plane.page.databytecounts)
    return tags.compression in _DECOMPRESSORS and tags.fillorder == 1 and has_simple_samples and has_all_strips


def _stream_plane(file: IO[bytes], plane: _TiffPlane, step: int) -> Iterator[np.ndarray]:
    """Decode the strips of one plane, as (step, W, samples) arrays."""
    page, tags = plane.page, plane.page.keyframe
    _, _, height, width, samples = tags.shaped
    bits = tags.bitspersample
    # The floating-point predictor orders the bytes itself.
    dtype = tags.dtype if tags.predictor >= PREDICTOR.FLOATINGPOINT else tags.dtype.newbyteorder(tags.parent.byteorder)
    for index, top in enumerate(range(0, height, tags.rowsperstrip), plane.first_segment):
        pieces = streams.read_pieces(file, page.dataoffsets[index], page.databytecounts[index])
        data, strip_height = _DECOMPRESSORS[tags.compression](pieces), min(tags.rowsperstrip, height - top)
        for rows in streams.group_rows(data, (width * samples * bits + 7) // 8, strip_height, step):
            values = streams.unpack_samples(rows, bits, width * samples) if bits < 8 else rows.view(dtype)
            yield TIFF.UNPREDICTORS[tags.predictor](values.astype(tags.dtype).reshape(-1, width, samples), axis=-2)
