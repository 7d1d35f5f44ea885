"""Decompressing data in pieces of bounded size, and decoding large PNGs and JPEGs a few rows at a time.

imagecodecs cannot decode incrementally. PNGs and JPEGs go through Pillow's decoders, so that a large file gives the
same pixels as a small one. GDAL can stream them too, but the libjpeg in rasterio's wheels upsamples colour
differently, which changes values by tens of levels.
"""

import mmap
import struct
import sys
import zlib
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import IO

import imagecodecs
import numpy as np
from PIL import Image

from anysize.geometry import Size
from anysize.io.disk_copy import RowChunks
from anysize.io.memory import buffer_bytes, chunk_bytes

PNG_CHANNELS = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}
"""The number of channels of each PNG colour type."""
CAN_STREAM_JPEG = hasattr(Image, "_getdecoder")
"""Pillow has no public way to decode a JPEG in parts. Without this private function, JPEGs are decoded in one piece."""

_PIECE_BYTES = 1 << 16
_LZW_CLEAR, _LZW_END = 256, 257
_LZW_WIDTHS = np.repeat([9, 10, 11, 12], [254, 512, 1024, 3400])
"""The width in bits of each code after a clear code, for more codes than the LZW table can hold."""
_LZW_ENDS = np.cumsum(_LZW_WIDTHS)
_LZW_BYTES = int(_LZW_ENDS[-1]) // 8 + 8
_PILLOW_MODES = {1: "L", 2: "LA", 3: "RGB", 4: "RGBA"}
_MAX_JPEG_EXPANSION = 1024
"""The maximum number of RGBX bytes from one byte of a JPEG: a block of 64 pixels takes at least two bits."""
_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)


def read_pieces(file: IO[bytes], start: int, length: int) -> Iterator[bytes]:
    """Yield a range of a file's bytes. It seeks before each read, so several of these iterators may share the file."""
    for position in range(start, start + length, _PIECE_BYTES):
        file.seek(position)
        if not (piece := file.read(min(_PIECE_BYTES, start + length - position))):
            return
        yield piece


def group_rows(pieces: Iterable[bytes], row_bytes: int, height: int, step: int) -> Iterator[np.ndarray]:
    """Regroup bytes into (step, row_bytes) uint8 arrays. The last one may have fewer rows."""
    buffer, pieces = bytearray(), iter(pieces)
    for top in range(0, height, step):
        wanted = min(step, height - top) * row_bytes
        while len(buffer) < wanted:
            if (piece := next(pieces, None)) is None:
                raise ValueError("the file ends before its pixels do")
            buffer += piece
        if top + step >= height:
            # Reading on lets the decompressor verify a checksum that follows the last pixel.
            next(pieces, None)
        rows = np.frombuffer(buffer[:wanted], np.uint8).reshape(-1, row_bytes)
        del buffer[:wanted]
        yield rows


def unpack_samples(rows: np.ndarray, bits: int, count: int) -> np.ndarray:
    """Unpack the first `count` values of 1, 2 or 4 bits from each row of bytes, as (rows, count) uint8."""
    shifts = np.arange(8 - bits, -1, -bits, dtype=np.uint8)
    return (rows[:, :, None] >> shifts & np.uint8((1 << bits) - 1)).reshape(len(rows), -1)[:, :count]


def decompress_deflate(pieces: Iterable[bytes]) -> Iterator[bytes]:
    stream = zlib.decompressobj()
    for piece in pieces:
        while not stream.eof and (data := stream.decompress(piece, chunk_bytes())):
            yield data
            piece = stream.unconsumed_tail
        if stream.eof:
            return


def decompress_packbits(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """Decompress PackBits, splitting the stream between its runs."""
    rest = b""
    for piece in pieces:
        data, end = rest + piece, 0
        while end < len(data):
            # A header below 128 precedes that many literal bytes plus one, and one above 128 precedes a repeated byte.
            header = data[end]
            length = header + 2 if header < 128 else 2 if header > 128 else 1
            if end + length > len(data):
                break
            end += length
        rest = data[end:]
        yield bytes(imagecodecs.packbits_decode(data[:end]))


def decompress_lzw(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """Decompress TIFF's LZW, splitting the stream at its clear codes, each of which resets the decoder's table."""
    pieces, data, bit = iter(pieces), b"", 0
    while True:
        while len(data) < bit // 8 + _LZW_BYTES and (piece := next(pieces, b"")):
            data, bit = data[bit // 8 :] + piece, bit % 8
        lookahead = data[bit // 8 : bit // 8 + _LZW_BYTES]
        length, stop_code = _find_lzw_stop(lookahead, bit % 8)
        if length > 9:
            # Make a complete stream of these codes: a clear code comes before them, and an end code after.
            codes = int.from_bytes(lookahead) >> (8 * len(lookahead) - bit % 8 - length) & ((1 << length) - 1)
            stream = _LZW_CLEAR << length | codes
            if stop_code == _LZW_CLEAR:
                stream = stream << 9 | _LZW_END
            bits = stream.bit_length()
            yield bytes(imagecodecs.lzw_decode((stream << -bits % 8).to_bytes((bits + 7) // 8)))
        if stop_code != _LZW_CLEAR:
            return
        bit += length


def _find_lzw_stop(data: bytes, bit: int) -> tuple[int, int]:
    """Find the first clear or end code from `bit` on. Return the number of bits up to its end, and the code."""
    ends = bit + _LZW_ENDS[: np.searchsorted(_LZW_ENDS, 8 * len(data) - bit, "right")]
    widths = _LZW_WIDTHS[: len(ends)]
    # Word i contains the four bytes before byte i, so every code can be shifted out of one word.
    words = np.ndarray(len(data) + 1, ">u4", bytes(4) + data, strides=1)
    codes = words[(ends + 7) >> 3] >> (-ends & 7) & ((1 << widths) - 1)
    stops = np.flatnonzero((codes == _LZW_CLEAR) | (codes == _LZW_END))
    if len(stops):
        return int(_LZW_ENDS[stops[0]]), int(codes[stops[0]])
    # Some programs leave out the end code.
    length = int(ends[-1]) - bit if len(ends) else 0
    return length, _LZW_END


def find_png_chunks(file: IO[bytes], kind: bytes) -> Iterator[tuple[int, int]]:
    """Yield the offset and the length of the data of each PNG chunk of one kind. The file is left at that offset."""
    position = 8
    while True:
        file.seek(position)
        header = file.read(8)
        if len(header) < 8 or header[4:] == b"IEND":
            return
        (length,) = struct.unpack_from(">I", header)
        if header[4:] == kind:
            yield position + 8, length
        position += length + 12  # The length, type and CRC fields have 4 bytes each.


def stream_png(path: Path, size: Size, depth: int, colour_type: int) -> RowChunks:
    """Decode a PNG that is not interlaced. Greys of under 8 bits are scaled to 255, and palette indices are not."""
    (height, width), channels = size, PNG_CHANNELS[colour_type]
    previous_row = np.zeros((width * channels * depth + 7) // 8, np.uint8)
    step = max(chunk_bytes() // (width * channels * max(depth // 8, 1)), 1)
    with path.open("rb") as file:
        data = chain.from_iterable(read_pieces(file, *chunk) for chunk in find_png_chunks(file, b"IDAT"))
        for filtered in group_rows(decompress_deflate(data), len(previous_row) + 1, height, step):
            rows = _undo_png_filters(filtered, previous_row, max(channels * depth // 8, 1))
            previous_row = rows[-1]
            if depth < 8:
                rows = unpack_samples(rows, depth, width) * np.uint8(1 if colour_type else 255 // ((1 << depth) - 1))
            yield (rows.view(">u2") if depth == 16 else rows).reshape(-1, width, channels)


def _undo_png_filters(filtered: np.ndarray, previous_row: np.ndarray, pixel_bytes: int) -> np.ndarray:
    """Turn rows that begin with a filter byte into plain bytes, by having Pillow decode them below `previous_row`."""
    lines = np.concatenate([np.insert(previous_row, 0, 0)[None], filtered])
    pixels = lines[:, 1:].reshape(len(lines), -1, pixel_bytes)
    decoded = []
    # A filter combines only corresponding bytes of neighbouring pixels, so a pixel of over 4 bytes can be split.
    for part in np.split(pixels, 1 if pixel_bytes <= 4 else 2, axis=2):
        mode, data = _PILLOW_MODES[part.shape[2]], np.hstack([lines[:, :1], part.reshape(len(lines), -1)])
        image = Image.frombytes(mode, (pixels.shape[1], len(lines)), zlib.compress(data.data, 0), "zip", mode)
        decoded.append(np.atleast_3d(np.asarray(image))[1:])
    return np.concatenate(decoded, axis=2).reshape(len(filtered), -1)


def stream_jpeg(path: Path, size: Size, channels: int) -> RowChunks:
    """Decode a grey or RGB JPEG that is not progressive.

    Pillow decodes a file as it is fed, but only into an image of the full size. That image therefore gets only
    address space, and its pages are released once they are copied. A row is complete when its last byte is set.
    """
    import cv2

    height, width = size
    memory = _reserve_address_space(4 * height * width)
    pixels = np.frombuffer(memory, np.uint8).reshape(height, width, 4)
    image = Image.frombuffer("RGBX", (width, height), memory, "raw", "RGBX", 0, 1)  # type: ignore[arg-type]
    decoder = Image._getdecoder("RGB", "jpeg", ("RGB", ""))
    decoder.setimage(image.im, (0, 0, width, height))
    top, unused = 0, b""
    try:
        with path.open("rb") as file:
            while top < height:
                piece = file.read(max(buffer_bytes() // _MAX_JPEG_EXPANSION, 1 << 10))
                consumed, error = decoder.decode(unused + piece)
                unused, bottom = (unused + piece)[consumed:], top
                while bottom < height and pixels[bottom, -1, 3]:
                    bottom += 1
                if bottom < height and (consumed < 0 or not piece):
                    raise ValueError("the JPEG data is corrupt" if error < 0 else "the file ends before its pixels do")
                if bottom > top:
                    rows = cv2.cvtColor(pixels[top:bottom], cv2.COLOR_RGBA2RGB)[:, :, :channels]
                    _release_pages(memory, 4 * width * top, 4 * width * bottom)
                    top = bottom
                    yield rows
    finally:
        decoder.cleanup()


def _reserve_address_space(length: int) -> mmap.mmap:
    if sys.platform == "win32":
        return mmap.mmap(-1, length)
    return mmap.mmap(-1, length, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE)


def _release_pages(memory: mmap.mmap, start: int, end: int) -> None:
    """Release the whole pages before `end`. Windows has no such call, and pages them out when memory is short."""
    first, last = (position - position % mmap.PAGESIZE for position in (start, end))
    if sys.platform != "win32" and last > first:
        memory.madvise(mmap.MADV_DONTNEED if sys.platform == "linux" else mmap.MADV_FREE, first, last - first)
