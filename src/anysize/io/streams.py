"""Compressed bytes, expanded a bounded piece at a time. imagecodecs takes a stream only whole."""

import zlib
from collections.abc import Iterable, Iterator
from typing import IO

import numpy as np

from anysize.io.allowance import band_bytes

Pieces = Iterable[bytes]

_PIECE_BYTES = 1 << 16
_CLEAR, _END = 256, 257
_LZW_WIDTHS = np.repeat([9, 10, 11, 12], [254, 512, 1024, 3400])
"""Of the codes that follow a clear code, in bits: more of them than the table has room for."""
_LZW_ENDS = np.cumsum(_LZW_WIDTHS)
_LZW_BYTES = int(_LZW_ENDS[-1]) // 8 + 8


def pieces(file: IO[bytes], start: int, length: int) -> Iterator[bytes]:
    """A run of a file's bytes. Several of these may share the file."""
    for position in range(start, start + length, _PIECE_BYTES):
        file.seek(position)
        if not (piece := file.read(min(_PIECE_BYTES, start + length - position))):
            return
        yield piece


def in_rows(source: Pieces, row_bytes: int, height: int, step: int) -> Iterator[np.ndarray]:
    """(step, row_bytes) uint8 at a time, or fewer rows at the end."""
    waiting, source = bytearray(), iter(source)
    for top in range(0, height, step):
        wanted = min(step, height - top) * row_bytes
        while len(waiting) < wanted:
            if (piece := next(source, None)) is None:
                raise ValueError("the file ends before its pixels do")
            waiting += piece
        if top + step >= height:
            # A checksum may follow the last pixel.
            next(source, None)
        rows = np.frombuffer(waiting[:wanted], np.uint8).reshape(-1, row_bytes)
        del waiting[:wanted]
        yield rows


def inflated(source: Pieces) -> Iterator[bytes]:
    stream = zlib.decompressobj()
    for piece in source:
        while not stream.eof and (data := stream.decompress(piece, band_bytes())):
            yield data
            piece = stream.unconsumed_tail
        if stream.eof:
            return


def unpacked(source: Pieces) -> Iterator[bytes]:
    """PackBits, cut between its runs."""
    import imagecodecs

    rest = b""
    for piece in source:
        data, end = rest + piece, 0
        while end < len(data):
            length = data[end] + 2 if data[end] < 128 else 1 + (data[end] > 128)
            if end + length > len(data):
                break
            end += length
        rest = data[end:]
        yield bytes(imagecodecs.packbits_decode(data[:end]))


def unzipped_lzw(source: Pieces) -> Iterator[bytes]:
    """TIFF's LZW, cut at its clear codes: what lies between two of them needs nothing that came before."""
    import imagecodecs

    source, data, bit = iter(source), b"", 0
    while True:
        while len(data) < bit // 8 + _LZW_BYTES and (piece := next(source, b"")):
            data, bit = data[bit // 8 :] + piece, bit % 8
        near = data[bit // 8 : bit // 8 + _LZW_BYTES]
        length, code = _next_stop(near, bit % 8)
        if length > 9:
            # The codes with the one that stops them, behind a clear code of their own, and then an end code.
            codes = int.from_bytes(near) >> (8 * len(near) - bit % 8 - length) & ((1 << length) - 1)
            whole = ((_CLEAR << length | codes) << 9 | _END) if code == _CLEAR else _CLEAR << length | codes
            bits = whole.bit_length()
            yield bytes(imagecodecs.lzw_decode((whole << -bits % 8).to_bytes((bits + 7) // 8)))
        if code != _CLEAR:
            return
        bit += length


def _next_stop(near: bytes, bit: int) -> tuple[int, int]:
    """The first clear or end code from a bit of `near` on, and how many bits lead up to its own end."""
    ends = bit + _LZW_ENDS[: np.searchsorted(_LZW_ENDS, 8 * len(near) - bit, "right")]
    widths = _LZW_WIDTHS[: len(ends)]
    words = np.ndarray(len(near) + 1, ">u4", bytes(4) + near, strides=1)
    codes = words[(ends + 7) >> 3] >> (-ends & 7) & ((1 << widths) - 1)
    stops = np.flatnonzero(codes >> 1 == _CLEAR >> 1)
    if len(stops):
        return int(_LZW_ENDS[stops[0]]), int(codes[stops[0]])
    # Some writers leave out the end code.
    return int(ends[-1]) - bit if len(ends) else 0, _END


def samples(rows: np.ndarray, bits: int, count: int) -> np.ndarray:
    """The first `count` values of 1, 2 or 4 bits in each row of bytes, as uint8."""
    shifts = np.arange(8 - bits, -1, -bits, dtype=np.uint8)
    return (rows[:, :, None] >> shifts & np.uint8((1 << bits) - 1)).reshape(len(rows), -1)[:, :count]
