"""Writing a stack plane by plane, as an ImageJ hyperstack: one TIFF with a page for each time point, slice and band."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryFile
from typing import NamedTuple

import imagecodecs
import numpy as np
import tifffile

from anysize.geometry import Window
from anysize.io.atomic import atomic_file, report_write_errors
from anysize.io.write import (
    MAX_CLASSIC_TIFF_BYTES,
    RasterSpec,
    TileStore,
    Write,
    choose_colour_options,
    compress,
    write_in_background,
)
from anysize.io.write_metadata import make_georeference_tags, make_imagej_options, make_nodata_tags
from anysize.structures.raster import Quantity

_MAX_STRIP_BYTES = 1 << 21
_PAGE_BYTES = 512
"""More than the tags of one page need."""


class _Plane(NamedTuple):
    spec: RasterSpec
    byte_ranges: np.ndarray
    """(pages, strips, 2): the offset and the length of each compressed strip in the temporary file."""


class StackWriter:
    """A stack that is being written. Its finished planes wait, compressed, in an unnamed file beside `path`.

    All planes have the same size and bands. If their types differ, as those of ids may, the file gets the widest.
    Pages are stored in strips, because ImageJ cannot read tiles.
    """

    def __init__(self, path: Path, frames: int, slices: int, frame_interval: Quantity | None = None) -> None:
        self._path, self._frames, self._slices, self._frame_interval = path, frames, slices, frame_interval
        self._planes: dict[int, _Plane] = {}
        self._strip_rows = 0
        with report_write_errors(path):
            self._strips = TemporaryFile(dir=path.parent)  # noqa: SIM115 (`close` closes it)

    def close(self) -> None:
        self._strips.close()

    @contextmanager
    def open_plane(self, index: int, spec: RasterSpec) -> Iterator[Write]:
        """Yield `write(window, pixels)` for the plane number `t * slices + z`. It replaces any earlier attempt."""
        with report_write_errors(self._path), TileStore(self._path.parent, spec) as store:
            with write_in_background(store, self._path) as write:
                yield write
            store.flush()
            self._planes[index] = _Plane(spec, self._store_strips(store, spec))

    def _store_strips(self, store: TileStore, spec: RasterSpec) -> np.ndarray:
        height, width = spec.size
        if not self._strip_rows:
            fitting = _MAX_STRIP_BYTES // (width * spec.channels * store.dtype.itemsize)
            self._strip_rows = min(max(fitting, 1), store.side, height)
        byte_ranges = []
        for top in range(0, height, self._strip_rows):
            pixels = store.read(Window(top, 0, min(self._strip_rows, height - top), width))
            pages = [pixels] if spec.is_rgb else [pixels[:, :, band] for band in range(spec.channels)]
            byte_ranges.append([(self._strips.seek(0, io.SEEK_END), self._strips.write(compress(p))) for p in pages])
        return np.array(byte_ranges, np.int64).swapaxes(0, 1)

    def finish(self) -> None:
        """Write the file, once every plane is there. It has the first plane's position and calibration."""
        planes = [self._planes[index] for index in range(self._frames * self._slices)]
        first = planes[0].spec
        widest = max((plane.spec for plane in planes), key=lambda spec: np.dtype(spec.dtype).itemsize)
        channels = len(planes[0].byte_ranges)
        pages = len(planes) * channels
        lengths = {"channels": channels, "slices": self._slices, "frames": self._frames}
        counts = {"images": pages} | {axis: length for axis, length in lengths.items() if length > 1}
        tags = make_nodata_tags(widest.nodata) + make_georeference_tags(first.georeference)
        if first.band_names:
            labels = [name.encode(errors="replace").decode() for name in first.band_names]
            tags += tifffile.imagej_metadata_tag({"Labels": labels * len(planes)}, "<")
        # A strip that is widened can become twice as long.
        growth = 1 if all(plane.spec.dtype == widest.dtype for plane in planes) else 2
        strip_bytes = sum(int(plane.byte_ranges[:, :, 1].sum()) + plane.byte_ranges.nbytes for plane in planes)
        is_big = growth * strip_bytes + pages * _PAGE_BYTES > MAX_CLASSIC_TIFF_BYTES
        with atomic_file(self._path) as file, tifffile.TiffWriter(file, bigtiff=is_big, byteorder="<") as tiff:
            tiff.write(
                (strip for plane in planes for strip in self._read_strips(plane, widest)),
                shape=(pages, *first.size, 3) if first.is_rgb else (pages, *first.size),
                dtype=widest.dtype,
                rowsperstrip=self._strip_rows,
                compression="zlib",
                metadata=None,
                software="anysize",
                extratags=tags,
                **choose_colour_options(first if first.is_rgb else widest._replace(channels=1)),
                **make_imagej_options(first.spacing, counts, self._frame_interval),
            )

    def _read_strips(self, plane: _Plane, wanted: RasterSpec) -> Iterator[bytes]:
        """Yield a plane's compressed strips page by page, in the type and with the nodata value of `wanted`."""
        for offset, length in plane.byte_ranges.reshape(-1, 2).tolist():
            self._strips.seek(offset)
            strip = self._strips.read(length)
            if plane.spec.dtype != wanted.dtype:
                pixels = np.frombuffer(imagecodecs.deflate_decode(strip), plane.spec.dtype).astype(wanted.dtype)
                if plane.spec.nodata is not None:
                    pixels[pixels == plane.spec.nodata] = wanted.nodata
                strip = compress(pixels)
            yield strip
