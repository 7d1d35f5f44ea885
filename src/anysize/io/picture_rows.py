"""Large PNGs and JPEGs, decoded a band of rows at a time.

Both go through Pillow's own decoders, so the pixels are those of a small file. GDAL also streams them, but the
libjpeg in rasterio's wheels upsamples colours otherwise, which moves values by tens of levels.
"""

import mmap
import struct
import sys
import zlib
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image

from anysize.geometry import Size
from anysize.io.allowance import band_bytes, buffer_bytes
from anysize.io.disk_copy import Bands
from anysize.io.streams import in_rows, inflated, pieces, samples

PNG_CHANNELS = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}
"""By colour type."""
_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
_MOST_GROWTH = 1024
"""Bytes of RGBX from one byte of a JPEG: a block of 64 pixels takes at least two bits."""
_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)


def png_chunks(file: IO[bytes]) -> Iterator[tuple[bytes, int, int]]:
    """The kind of each chunk, and the start and length of its data."""
    position = 8
    while file.seek(position) and len(head := file.read(8)) == 8 and head[4:] != b"IEND":
        length, kind = struct.unpack(">I4s", head)
        yield kind, position + 8, length
        position += length + 12


def png_bands(path: Path, size: Size, depth: int, colour_type: int) -> Bands:
    """Of a PNG that is not interlaced. Greys of under 8 bits are stretched to 255, and indices are left as they are."""
    (height, width), channels = size, PNG_CHANNELS[colour_type]
    above = np.zeros((width * channels * depth + 7) // 8, np.uint8)
    step = max(band_bytes() // (width * channels * max(depth // 8, 1)), 1)
    with path.open("rb") as file:
        data = chain.from_iterable(pieces(file, *span) for kind, *span in png_chunks(file) if kind == b"IDAT")
        for filtered in in_rows(inflated(data), len(above) + 1, height, step):
            rows = _unfiltered(filtered, above, max(channels * depth // 8, 1))
            above = rows[-1]
            if depth < 8:
                rows = samples(rows, depth, width) * np.uint8(1 if colour_type else 255 // ((1 << depth) - 1))
            yield (rows.view(">u2") if depth == 16 else rows).reshape(-1, width, channels)


def _unfiltered(filtered: np.ndarray, above: np.ndarray, pixel_bytes: int) -> np.ndarray:
    """Rows that each begin with their filter's byte, as plain bytes. They are decoded as an image below `above`."""
    lines = np.concatenate([np.insert(above, 0, 0)[None], filtered])
    stored = lines[:, 1:].reshape(len(lines), -1, pixel_bytes)
    parts = []
    # A filter joins only the same bytes of neighbouring pixels, so a deep pixel can be taken in two halves.
    for lanes in np.split(stored, 1 if pixel_bytes <= 4 else 2, axis=2):
        mode, data = _MODES[lanes.shape[2]], np.hstack([lines[:, :1], lanes.reshape(len(lines), -1)])
        image = Image.frombytes(mode, (stored.shape[1], len(lines)), zlib.compress(data.data, 0), "zip", mode)
        parts.append(np.atleast_3d(np.asarray(image))[1:])
    return np.concatenate(parts, axis=2).reshape(len(filtered), -1)


def jpeg_bands(path: Path, size: Size, channels: int) -> Bands:
    """Of a grey or RGB JPEG that is not progressive.

    Pillow decodes a file as it is fed, but only into an image of its whole size. So that image is given address space
    alone, and its pages are handed back once they are copied. A row has come when its fourth byte is set.
    """
    import cv2

    height, width = size
    memory = _address_space(4 * height * width)
    pixels = np.frombuffer(memory, np.uint8).reshape(height, width, 4)
    image = Image.frombuffer("RGBX", (width, height), memory, "raw", "RGBX", 0, 1)  # type: ignore[arg-type]
    decoder = Image._getdecoder("RGB", "jpeg", ("RGB", ""))
    decoder.setimage(image.im, (0, 0, width, height))
    top, waiting = 0, b""
    try:
        with path.open("rb") as file:
            while top < height:
                fed = file.read(max(buffer_bytes() // _MOST_GROWTH, 1 << 10))
                used, error = decoder.decode(waiting + fed)
                waiting, bottom = (waiting + fed)[used:], top
                while bottom < height and pixels[bottom, -1, 3]:
                    bottom += 1
                if bottom < height and (used < 0 or not fed):
                    raise ValueError("broken data" if error < 0 else "the file ends before its pixels do")
                if bottom > top:
                    band = cv2.cvtColor(pixels[top:bottom], cv2.COLOR_RGBA2RGB)[:, :, :channels]
                    _hand_back(memory, 4 * width * top, 4 * width * bottom)
                    top = bottom
                    yield band
    finally:
        decoder.cleanup()


def _address_space(length: int) -> mmap.mmap:
    if sys.platform == "win32":
        return mmap.mmap(-1, length)
    return mmap.mmap(-1, length, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)


def _hand_back(memory: mmap.mmap, start: int, end: int) -> None:
    """Give up the whole pages before `end`. Windows has no such call, and pages them out when memory is short."""
    first, last = (position - position % mmap.PAGESIZE for position in (start, end))
    if sys.platform != "win32" and last > first:
        memory.madvise(mmap.MADV_DONTNEED if sys.platform == "linux" else mmap.MADV_FREE, first, last - first)
