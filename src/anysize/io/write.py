"""Writing a raster window by window, as a TIFF, PNG or JPEG. Only a JPEG is assembled in memory."""

import io
import math
import struct
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import IO, Any, NamedTuple

import imagecodecs
import numpy as np
import tifffile
from numpy.typing import DTypeLike

from anysize.errors import InputError
from anysize.geometry import Size, Window, describe
from anysize.io.atomic import atomic_file, report_write_errors
from anysize.io.memory import buffer_bytes
from anysize.io.open import is_tiff
from anysize.io.write_metadata import make_band_name_tags, make_georeference_tags, make_imagej_options, make_nodata_tags
from anysize.structures.raster import Georeference, Raster, Spacing

Write = Callable[[Window, np.ndarray], None]

TILE = 256
"""The side of a written tile. Images with very many bands use smaller tiles."""
_MIN_TILE, _MAX_TILE_BYTES = 16, 1 << 21
_MAX_PNG_PIXELS, _MAX_PNG_SIDE = 1 << 27, 1_000_000
"""Pillow and libpng cannot read a larger PNG."""
_MAX_JPEG_SIDE = 65_500
MAX_CLASSIC_TIFF_BYTES = 7 << 29
"""More tile data than this needs a BigTIFF, because the offsets of a classic TIFF end at 4 GB."""
_PNG_COLOUR_TYPES = {1: 0, 2: 4, 3: 2, 4: 6}
_PNG_INDEXED, _PNG_UP_FILTER = 3, 2
_MIN_PNG_DENSITY, _MAX_PNG_DENSITY = 1000, (1 << 31) - 1


def fits_png(size: Size, dtype: DTypeLike) -> bool:
    """Return whether other programs could open a PNG of this size and type."""
    small = size[0] * size[1] <= _MAX_PNG_PIXELS and max(size) <= _MAX_PNG_SIDE
    return small and np.dtype(dtype) in (np.uint8, np.uint16)


class RasterSpec(NamedTuple):
    """All about a raster that is to be written, except its pixels."""

    size: Size
    channels: int
    dtype: DTypeLike
    georeference: Georeference | None = None
    spacing: Spacing | None = None
    nodata: float | None = None
    palette: np.ndarray | None = None
    """(N, 3) uint8, indexed by pixel value."""
    band_names: Sequence[str] = ()

    @property
    def is_rgb(self) -> bool:
        return self.channels == 3 and np.dtype(self.dtype) == np.uint8


@contextmanager
def raster_writer(path: Path, size: Size, channels: int, dtype: DTypeLike, **metadata: Any) -> Iterator[Write]:
    """Yield `write(window, pixels)`, for (h, w, channels) pixels. The file appears if the block ends without an error.

    The order of the windows does not change the file. Pixels that are never written are `nodata`, or else 0.
    `metadata` has the other fields of `RasterSpec`. Only a TIFF keeps the georeference, nodata and band names.
    """
    spec = RasterSpec(size, channels, dtype, **metadata)
    if not is_tiff(path):
        _check_picture_format(path, size, channels, np.dtype(dtype))
    with report_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with TileStore(path.parent, spec) as store:
            with write_in_background(store, path) as write:
                yield write
            store.flush()
            if is_tiff(path):
                _write_tiff(path, store, spec)
            elif path.suffix.lower() == ".png":
                _write_png(path, store, spec)
            else:
                write_jpeg(path, store.read())


def compress(pixels: np.ndarray) -> bytes:
    """Return the pixels as a zlib stream."""
    # Higher levels take nearly twice as long, and make label images only a seventh smaller.
    return bytes(imagecodecs.deflate_encode(pixels.tobytes(), level=1))


def _check_picture_format(path: Path, size: Size, channels: int, dtype: np.dtype) -> None:
    jpeg = dtype == np.uint8 and channels in (1, 3) and max(size) <= _MAX_JPEG_SIDE
    png = fits_png(size, dtype) and (channels == 1 or (dtype == np.uint8 and channels <= 4))
    if not {".png": png, ".jpg": jpeg, ".jpeg": jpeg}.get(path.suffix.lower()):
        cause = f"{channels} {dtype} band(s) of {describe(size)} cannot be written as '{path.suffix}'"
        raise InputError(cause, "Use a name that ends in .tif.", path)


class TileStore(Raster, ExitStack):
    """A raster that is being written, kept as compressed tiles in unnamed temporary files in `folder`.

    Windows may arrive in any order. Unlike other rasters, it is not thread-safe.
    """

    def __init__(self, folder: Path, spec: RasterSpec) -> None:
        ExitStack.__init__(self)
        size, channels, dtype, nodata = spec.size, spec.channels, np.dtype(spec.dtype), spec.nodata
        self._folder, self.size, self.channels, self.dtype, self.nodata = folder, size, channels, dtype, nodata
        self.side = TILE
        while self.side > _MIN_TILE and self.side**2 * channels * dtype.itemsize > _MAX_TILE_BYTES:
            self.side //= 2
        self._tile_file = self._open_temporary_file(in_memory=1 << 18)
        self._byte_ranges = np.zeros((*(math.ceil(length / self.side) for length in size), 2), np.int64)
        """The offset and the length of each compressed tile in `_tile_file`. An unwritten tile has length 0."""
        self._fragment_file, self._fragments_end = self._open_temporary_file(in_memory=buffer_bytes()), 0
        self._fragments: dict[tuple[int, int], list[tuple[Window, int]]] = {}
        """For each incomplete tile, the windows that have arrived and their offsets in `_fragment_file`."""
        self._blank = compress(self._make_blank_tile())

    @property
    def compressed_bytes(self) -> int:
        lengths = self._byte_ranges[:, :, 1]
        return int(np.where(lengths, lengths, len(self._blank)).sum())

    def write(self, window: Window, pixels: np.ndarray) -> None:
        """Store the (h, w, channels) pixels of a window. A tile is compressed as soon as it is complete."""
        for index, tile_window in self._find_tiles(window):
            overlap = tile_window.intersect(window)
            fragment = pixels[overlap.relative_to(window).slices]
            earlier = self._fragments.setdefault(index, [])
            if overlap.area + sum(part.area for part, _ in earlier) < tile_window.area:
                self._fragment_file.seek(self._fragments_end)
                earlier.append((overlap.relative_to(tile_window), self._fragments_end))
                self._fragments_end += self._fragment_file.write(fragment.tobytes())
            else:
                tile = self._assemble(index)
                tile[overlap.relative_to(tile_window).slices] = fragment
                self._store(index, tile)

    def flush(self) -> None:
        """Compress the tiles that are still incomplete."""
        for index in list(self._fragments):
            self._store(index, self._assemble(index))
        self._fragment_file.close()

    def read(self, window: Window | None = None) -> np.ndarray:
        window = window or Window.of(self.size)
        pixels = np.empty((*window.size, self.channels), self.dtype)
        for index, tile_window in self._find_tiles(window):
            overlap, tile = tile_window.intersect(window), self._decompress(index)
            pixels[overlap.relative_to(window).slices] = tile[overlap.relative_to(tile_window).slices]
        return pixels

    def read_compressed_tiles(self) -> Iterator[bytes]:
        """Yield the tiles row by row, each as a zlib stream of (side, side, channels) pixels."""
        return (self._load(index) for index, _ in self._find_tiles(Window.of(self.size)))

    def halve(self) -> "TileStore":
        """Return a store of every other pixel of every other row. It is closed together with this one."""
        size = math.ceil(self.size[0] / 2), math.ceil(self.size[1] / 2)
        half = self.enter_context(
            TileStore(self._folder, RasterSpec(size, self.channels, self.dtype, nodata=self.nodata))
        )
        for _, window in half._find_tiles(Window.of(size)):
            doubled = Window(*(2 * length for length in window)).intersect(Window.of(self.size))
            half.write(window, self.read(doubled)[::2, ::2])
        return half

    def _open_temporary_file(self, in_memory: int) -> IO[bytes]:
        return self.enter_context(SpooledTemporaryFile(in_memory, dir=str(self._folder)))

    def _find_tiles(self, window: Window) -> Iterator[tuple[tuple[int, int], Window]]:
        """Yield the (row, column) of each tile that overlaps `window`, and the pixels that the tile covers."""
        for row, column, cell in window.find_cells((self.side, self.side)):
            yield (row, column), cell.intersect(Window.of(self.size))

    def _assemble(self, index: tuple[int, int]) -> np.ndarray:
        tile = self._decompress(index).copy() if self._byte_ranges[index][1] else self._make_blank_tile()
        for window, offset in self._fragments.pop(index):
            self._fragment_file.seek(offset)
            data = self._fragment_file.read(window.area * self.channels * self.dtype.itemsize)
            tile[window.slices] = np.frombuffer(data, self.dtype).reshape(*window.size, self.channels)
        if not self._fragments:
            self._fragments_end = 0
        return tile

    def _store(self, index: tuple[int, int], tile: np.ndarray) -> None:
        offset = self._tile_file.seek(0, io.SEEK_END)
        self._byte_ranges[index] = offset, self._tile_file.write(compress(tile))

    def _load(self, index: tuple[int, int]) -> bytes:
        offset, length = self._byte_ranges[index].tolist()
        self._tile_file.seek(offset)
        return self._tile_file.read(length) or self._blank

    def _decompress(self, index: tuple[int, int]) -> np.ndarray:
        shape = self.side, self.side, self.channels
        data = imagecodecs.deflate_decode(self._load(index), out=math.prod(shape) * self.dtype.itemsize)
        return np.frombuffer(data, self.dtype).reshape(shape)

    def _make_blank_tile(self) -> np.ndarray:
        return np.full((self.side, self.side, self.channels), self.nodata or 0, self.dtype)


@contextmanager
def write_in_background(store: TileStore, path: Path) -> Iterator[Write]:
    """Yield a `write` that compresses on another thread, and that blocks only while the queue is full."""
    queue: deque[tuple[Future[None], int]] = deque()

    def wait_for_queue(max_bytes: int) -> None:
        with report_write_errors(path):
            while queue and (queue[0][0].done() or sum(nbytes for _, nbytes in queue) > max_bytes):
                queue.popleft()[0].result()

    def write(window: Window, pixels: np.ndarray) -> None:
        wait_for_queue(buffer_bytes() // 2 - pixels.nbytes)
        # The caller may reuse its array, so the queue takes a copy.
        copy = np.array(np.atleast_3d(pixels), store.dtype)
        queue.append((thread.submit(store.write, window, copy), copy.nbytes))

    with ThreadPoolExecutor(1, "anysize-writer") as thread:
        yield write
        wait_for_queue(-1)  # Wait until the queue is empty.


def _write_tiff(path: Path, store: TileStore, spec: RasterSpec) -> None:
    """Write a tiled TIFF with overviews down to one tile. They use nearest-neighbour sampling, as labels need."""
    levels = [store]
    while max(levels[-1].size) > TILE:
        levels.append(levels[-1].halve())
    options: dict[str, Any] = {"tile": (store.side, store.side), "compression": "zlib", "dtype": store.dtype}
    options |= {"metadata": None, "software": "anysize", "extratags": make_nodata_tags(spec.nodata)}
    options |= choose_colour_options(spec)
    tags = make_georeference_tags(spec.georeference) + make_band_name_tags(spec.band_names)
    first_page = {"extratags": options["extratags"] + tags}
    if spec.spacing is not None and (spec.georeference is None or spec.georeference.crs is None):
        # ImageJ's format takes every page for a plane, so the overviews go below the first page.
        first_page |= make_imagej_options(spec.spacing, {"images": 1}) | {"subifds": len(levels) - 1}
    is_big = sum(level.compressed_bytes for level in levels) > MAX_CLASSIC_TIFF_BYTES
    with atomic_file(path) as file, tifffile.TiffWriter(file, bigtiff=is_big) as tiff:
        for level in levels:
            shape = level.size if store.channels == 1 else (*level.size, store.channels)
            page: dict[str, Any] = first_page if level is store else {"subfiletype": 1}
            tiff.write(level.read_compressed_tiles(), shape=shape, **options | page)


def choose_colour_options(spec: RasterSpec) -> dict[str, Any]:
    """Return tifffile's options for a page with these bands."""
    dtype = np.dtype(spec.dtype)
    if spec.channels > 1:
        return {"photometric": "rgb" if spec.is_rgb else "minisblack", "planarconfig": "contig"}
    if spec.palette is None or dtype not in (np.uint8, np.uint16):
        return {"photometric": "minisblack"}
    table = np.zeros((1 << 8 * dtype.itemsize, 3), np.uint16)
    table[: len(spec.palette)] = np.asarray(spec.palette, np.uint16)[: len(table)] * 257
    return {"photometric": "palette", "colormap": table.T}


def png_chunk(kind: bytes, data: bytes) -> bytes:
    """Return a PNG chunk with its length and checksum."""
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def _make_pixel_size_chunk(spacing: Spacing | None) -> bytes:
    """Return the pixel size as whole pixels per metre, or nothing if that would be inexact, as it is for a map."""
    if spacing is None:
        return b""
    densities = [round(1 / (side.convert("m") or math.inf)) for side in (spacing.x, spacing.y)]
    if not all(_MIN_PNG_DENSITY <= density <= _MAX_PNG_DENSITY for density in densities):
        return b""
    return png_chunk(b"pHYs", struct.pack(">IIB", *densities, 1))


def _write_png(path: Path, raster: Raster, spec: RasterSpec) -> None:
    (height, width), palette = raster.size, spec.palette
    is_indexed = palette is not None and raster.channels == 1 and raster.dtype == np.uint8
    colour_type = _PNG_INDEXED if is_indexed else _PNG_COLOUR_TYPES[raster.channels]
    previous_row = np.zeros((1, width * raster.channels * raster.dtype.itemsize), np.uint8)
    step = min(max(buffer_bytes() // previous_row.size, 1), TILE)
    deflate = zlib.compressobj(3)
    with atomic_file(path) as file:
        file.write(b"\x89PNG\r\n\x1a\n")
        file.write(png_chunk(b"IHDR", struct.pack(">IIBBxxx", width, height, 8 * raster.dtype.itemsize, colour_type)))
        if is_indexed:
            # The palette is padded to 256 entries, because some readers reject an index beyond its end.
            file.write(png_chunk(b"PLTE", np.asarray(palette, np.uint8).tobytes()[:768].ljust(768, b"\0")))
        file.write(_make_pixel_size_chunk(spec.spacing))
        for top in range(0, height, step):
            pixels = raster.read(Window(top, 0, min(step, height - top), width))
            rows = pixels.astype(raster.dtype.newbyteorder(">"), copy=False).reshape(len(pixels), -1).view(np.uint8)
            filtered = np.insert(np.diff(rows, axis=0, prepend=previous_row), 0, _PNG_UP_FILTER, axis=1)
            previous_row = rows[-1:]
            if data := deflate.compress(filtered.data):
                file.write(png_chunk(b"IDAT", data))
        file.write(png_chunk(b"IDAT", deflate.flush()) + png_chunk(b"IEND", b""))


def write_jpeg(path: Path, pixels: np.ndarray) -> None:
    """Write (H, W, 1 or 3) uint8 pixels. Unlike Pillow, imagecodecs does not copy them."""
    with atomic_file(path) as file:
        file.write(imagecodecs.jpeg8_encode(np.ascontiguousarray(pixels), level=90))
