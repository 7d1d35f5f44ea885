"""Writing a stack plane by plane, as an ImageJ hyperstack: one TIFF with a page for each time point, slice and band."""

import io
import json
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

import imagecodecs
import numpy as np
import tifffile

from anysize.geometry import Window
from anysize.io.atomic import atomic_file, report_write_errors
from anysize.io.memory import buffer_bytes
from anysize.io.spools import Spools
from anysize.io.write import (
    MAX_CLASSIC_TIFF_BYTES,
    TILE,
    RasterSpec,
    TileStore,
    Write,
    choose_colour_options,
    compress,
    write_in_background,
)
from anysize.io.write_metadata import make_georeference_tags, make_imagej_options, make_nodata_tags
from anysize.structures.raster import ArrayRaster, Quantity, Raster

_MAX_STRIP_VALUES = 1 << 20
_PAGE_BYTES = 512
"""More than the tags of one page need."""


class _SpooledPlane(NamedTuple):
    number: int
    dtype: str
    nodata: float | None
    byte_ranges: list[list[int]]
    """The offset and the length of each compressed strip in the spool, page by page."""


class StackWriter:
    """A stack that is being written in order. Its finished planes wait, compressed, in `spools`.

    All planes have the same size and bands. If their types differ, as those of ids may, the file gets the widest.
    Planes that are left out are nodata, or else 0. Pages are stored in strips, because ImageJ cannot read tiles.
    """

    def __init__(
        self, path: Path, spools: Spools, frames: int, slices: int, frame_interval: Quantity | None = None
    ) -> None:
        self._path, self._frames, self._slices, self._frame_interval = path, frames, slices, frame_interval
        name = path.name.partition(".")[2]
        self._strips, self._planes = spools.open(f"{name}.strips"), spools.open(f"{name}.planes")
        self._first: RasterSpec | None = None

    @contextmanager
    def open_plane(self, index: int, spec: RasterSpec) -> Iterator[Write]:
        """Yield `write(window, pixels)` for the plane number `t * slices + z`. It replaces any earlier attempt."""
        self._first = self._first or spec
        shape = *spec.size, spec.channels
        with report_write_errors(self._path), ExitStack() as stack:
            if math.prod(shape) * np.dtype(spec.dtype).itemsize <= buffer_bytes():
                pixels = np.full(shape, spec.nodata or 0, spec.dtype)
                yield lambda window, block: np.copyto(pixels[window.slices], np.atleast_3d(block), "unsafe")
                plane: Raster = ArrayRaster(pixels)
            else:
                plane = store = stack.enter_context(TileStore(self._path.parent, spec))
                with write_in_background(store, self._path) as write:
                    yield write
                store.flush()
            strips = [[self._append(page) for page in _split_pages(plane.read(rows), spec)] for rows in _cut(spec)]
            byte_ranges = [strip for page in zip(*strips, strict=True) for strip in page]
            nodata = None if spec.nodata is None else float(spec.nodata)
            self._planes.write(
                f"{json.dumps(_SpooledPlane(index, np.dtype(spec.dtype).str, nodata, byte_ranges))}\n".encode()
            )

    def _append(self, pixels: np.ndarray) -> list[int]:
        return [self._strips.seek(0, io.SEEK_END), self._strips.write(compress(pixels))]

    def _read_planes(self) -> Iterator[_SpooledPlane]:
        self._planes.seek(0)
        planes = (_SpooledPlane(*json.loads(line)) for line in self._planes)
        return (list(attempts)[-1] for _, attempts in groupby(planes, lambda plane: plane.number))

    def finish(self) -> None:
        """Write the file. It has the position and calibration of the first plane that this object was given."""
        first, count = self._first, self._frames * self._slices
        assert first is not None
        types = {plane.dtype: plane.nodata for plane in self._read_planes()}
        dtype = max(types, key=lambda name: np.dtype(name).itemsize)
        nodata = types[dtype]
        widest = first._replace(dtype=dtype, nodata=int(nodata) if nodata and nodata.is_integer() else nodata)
        channels = 1 if first.is_rgb else first.channels
        pages = count * channels
        lengths = {"channels": channels, "slices": self._slices, "frames": self._frames}
        counts = {"images": pages} | {axis: length for axis, length in lengths.items() if length > 1}
        tags = make_nodata_tags(widest.nodata) + make_georeference_tags(first.georeference)
        if first.band_names:
            labels = [name.encode(errors="replace").decode() for name in first.band_names]
            tags += tifffile.imagej_metadata_tag({"Labels": labels * count}, "<")
        # A strip that is widened can become twice as long.
        growth = 1 if len(types) == 1 else 2
        strip_bytes = self._strips.seek(0, io.SEEK_END) + self._planes.tell()
        blank_bytes = sum(map(len, _make_blank_strips(widest))) * (count - sum(1 for _ in self._read_planes()))
        is_big = growth * strip_bytes + blank_bytes + pages * _PAGE_BYTES > MAX_CLASSIC_TIFF_BYTES
        with atomic_file(self._path) as file, tifffile.TiffWriter(file, bigtiff=is_big, byteorder="<") as tiff:
            tiff.write(
                self._read_strips(widest),
                shape=(pages, *first.size, 3) if first.is_rgb else (pages, *first.size),
                dtype=widest.dtype,
                rowsperstrip=_cut(first)[0].height,
                compression="zlib",
                metadata=None,
                software="anysize",
                extratags=tags,
                **choose_colour_options(first if first.is_rgb else widest._replace(channels=1)),
                **make_imagej_options(first.spacing, counts, self._frame_interval),
            )

    def _read_strips(self, wanted: RasterSpec) -> Iterator[bytes]:
        """Yield all compressed strips page by page, in the type and with the nodata value of `wanted`."""
        planes = self._read_planes()
        plane = next(planes, None)
        for index in range(self._frames * self._slices):
            if plane is None or plane.number != index:
                yield from _make_blank_strips(wanted)
                continue
            for offset, length in plane.byte_ranges:
                self._strips.seek(offset)
                strip = self._strips.read(length)
                if plane.dtype != wanted.dtype:
                    pixels = np.frombuffer(imagecodecs.deflate_decode(strip), plane.dtype).astype(wanted.dtype)
                    if plane.nodata is not None:
                        pixels[pixels == plane.nodata] = wanted.nodata
                    strip = compress(pixels)
                yield strip
            plane = next(planes, None)


def _cut(spec: RasterSpec) -> list[Window]:
    """Return the window of each strip. They do not depend on the type, which may change from plane to plane."""
    height, width = spec.size
    rows = min(max(_MAX_STRIP_VALUES // (width * spec.channels), 1), TILE)
    return [Window(top, 0, min(rows, height - top), width) for top in range(0, height, rows)]


def _split_pages(pixels: np.ndarray, spec: RasterSpec) -> list[np.ndarray]:
    return [pixels] if spec.is_rgb else [pixels[:, :, band] for band in range(spec.channels)]


def _make_blank_strips(spec: RasterSpec) -> list[bytes]:
    blocks = (np.full((*rows.size, spec.channels), spec.nodata or 0, spec.dtype) for rows in _cut(spec))
    return [compress(_split_pages(block, spec)[0]) for block in blocks] * (1 if spec.is_rgb else spec.channels)
