"""Digests that identify values, files and decoded images by their content."""

import hashlib
import os
from pathlib import Path
from typing import IO

import numpy as np

from anysize.geometry import Window
from anysize.structures.raster import Raster

DIGITS = 32
_MAX_WHOLE_BYTES = 1 << 28
_SAMPLES, _SAMPLE_BYTES = 1024, 1 << 16
_READ_BYTES = 1 << 20
_RASTER_DIGITS, _BLOCK_SIDE = 16, 1024


def value_digest(*values: object) -> str:
    """Return a digest of plain values, such as numbers, strings, and lists and dictionaries of them."""
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:DIGITS]


def prefix_digest(file: IO[bytes], length: int) -> str:
    """Return a digest of the first `length` bytes of an open file."""
    digest = hashlib.sha256()
    file.seek(0)
    while data := file.read(min(length, _READ_BYTES)):
        digest.update(data)
        length -= len(data)
    return digest.hexdigest()[:DIGITS]


def file_digest(path: Path, *, whole: bool = False) -> str:
    """Return a digest of a file's bytes. Raise OSError if the file cannot be read.

    For a file over 256 MB, only the length and 64 MB of evenly spread samples are read, unless `whole` is set.
    """
    with path.open("rb") as file:
        length = os.fstat(file.fileno()).st_size
        if whole or length <= _MAX_WHOLE_BYTES:
            return prefix_digest(file, length)
        digest = hashlib.sha256(str(length).encode())
        for sample in range(_SAMPLES):
            file.seek((length - _SAMPLE_BYTES) * sample // (_SAMPLES - 1))
            digest.update(file.read(_SAMPLE_BYTES))
        return digest.hexdigest()[:DIGITS]


def raster_digest(raster: Raster, max_blocks: int | None = None) -> str:
    """Return a digest of a raster's size and pixels, reading at most `max_blocks` evenly spread blocks of it.

    Trained models store these digests, so the computation must never change.
    """
    height, width = raster.size
    corners = [(top, left) for top in range(0, height, _BLOCK_SIDE) for left in range(0, width, _BLOCK_SIDE)]
    if max_blocks is not None and len(corners) > max_blocks:
        corners = [corners[index * (len(corners) - 1) // (max_blocks - 1)] for index in range(max_blocks)]
    digest = hashlib.sha256(f"{height}x{width}".encode())
    for top, left in corners:
        pixels = raster.read(Window(top, left, _BLOCK_SIDE, _BLOCK_SIDE).intersect(Window.of(raster.size)))
        digest.update(np.ascontiguousarray(pixels, pixels.dtype.newbyteorder("<")).data)
    return digest.hexdigest()[:_RASTER_DIGITS]
