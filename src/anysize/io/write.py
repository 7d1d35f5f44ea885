"""Writing a raster window by window, on a thread of its own."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import imagecodecs
import numpy as np
from numpy.typing import DTypeLike

from anysize.errors import InputError
from anysize.geometry import Size, Window, describe
from anysize.io.allowance import buffer_bytes
from anysize.io.atomic import atomic_file, writing
from anysize.io.encoders import encode_png, encode_tiff
from anysize.io.open import is_tiff
from anysize.io.spool import TILE as TILE
from anysize.io.spool import TileSpool
from anysize.structures.raster import Georeference

Write = Callable[[Window, np.ndarray], None]

_MAX_PNG_PIXELS = 1 << 27
_MAX_PNG_SIDE = 1_000_000
"""Beyond these, Pillow and libpng refuse to read a PNG back."""
_MAX_JPEG_SIDE = 65_500


def fits_png(size: Size, dtype: DTypeLike) -> bool:
    """Whether a PNG can hold such a raster that other programs can open."""
    small = size[0] * size[1] <= _MAX_PNG_PIXELS and max(size) <= _MAX_PNG_SIDE
    return small and np.dtype(dtype) in (np.uint8, np.uint16)


@contextmanager
def raster_writer(
    path: Path,
    size: Size,
    channels: int,
    dtype: DTypeLike,
    *,
    georeference: Georeference | None = None,
    nodata: float | None = None,
    palette: np.ndarray | None = None,
    band_names: Sequence[str] = (),
) -> Iterator[Write]:
    """Yield `write(window, (h, w, channels) pixels)`. The file appears when the block ends without an error.

    Windows may come in any order, which does not change the file. What is never written is `nodata`, or else 0.
    `palette` is (N, 3) uint8, indexed by pixel value. Only a TIFF keeps georeference, nodata and band names.
    """
    dtype = np.dtype(dtype)
    if not is_tiff(path):
        _check_picture(path, size, channels, dtype)
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with TileSpool(path.parent, size, channels, dtype, nodata) as spool:
            with _in_background(spool, path) as write:
                yield write
            spool.settle()
            if path.suffix.lower() in (".jpg", ".jpeg"):
                write_jpeg(path, spool.read())
                return
            with atomic_file(path) as file:
                if is_tiff(path):
                    encode_tiff(file, spool, georeference, palette, band_names)
                else:
                    encode_png(file, spool, palette)


@contextmanager
def _in_background(spool: TileSpool, path: Path) -> Iterator[Write]:
    """Tiles are compressed while the caller computes the next. It waits if the queue is full."""
    queue: deque[tuple[Future[None], int]] = deque()

    def drain(room: int) -> None:
        with writing(path):
            while queue and (queue[0][0].done() or sum(weight for _, weight in queue) > room):
                queue.popleft()[0].result()

    def write(window: Window, pixels: np.ndarray) -> None:
        drain(buffer_bytes() // 2 - pixels.nbytes)
        # A copy, since the caller may use its array again.
        own = np.array(np.atleast_3d(pixels), spool.dtype)
        queue.append((thread.submit(spool.put, window, own), own.nbytes))

    with ThreadPoolExecutor(1, "anysize-writer") as thread:
        yield write
        drain(-1)


def write_jpeg(path: Path, pixels: np.ndarray) -> None:
    """Write (H, W, 1 or 3) uint8 pixels. Unlike Pillow, imagecodecs needs no copy of them."""
    with atomic_file(path) as file:
        file.write(imagecodecs.jpeg8_encode(np.ascontiguousarray(pixels), level=90))


def _check_picture(path: Path, size: Size, channels: int, dtype: np.dtype) -> None:
    ordinary = dtype == np.uint8 and channels in (1, 3)
    jpeg = ordinary and max(size) <= _MAX_JPEG_SIDE
    png = fits_png(size, dtype) and (channels == 1 or (dtype == np.uint8 and channels <= 4))
    if not {".png": png, ".jpg": jpeg, ".jpeg": jpeg}.get(path.suffix.lower()):
        cause = f"{channels} {dtype} band(s) of {describe(size)} cannot be written as '{path.suffix}'"
        raise InputError(cause, "Use a name that ends in .tif.", path)
