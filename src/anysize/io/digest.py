"""Identifying files and values by their content."""

import hashlib
import os
from pathlib import Path
from typing import IO

DIGITS = 32
_MAX_WHOLE_BYTES = 1 << 28
_SAMPLES, _SAMPLE_BYTES = 1024, 1 << 16
_READ_BYTES = 1 << 20


def value_digest(*values: object) -> str:
    """A digest of plain values, such as numbers, strings, and lists and dictionaries of them."""
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:DIGITS]


def prefix_digest(file: IO[bytes], length: int) -> str:
    """A digest of the first `length` bytes of an open file."""
    digest = hashlib.sha256()
    file.seek(0)
    while data := file.read(min(length, _READ_BYTES)):
        digest.update(data)
        length -= len(data)
    return digest.hexdigest()[:DIGITS]


def file_digest(path: Path, *, whole: bool = False) -> str:
    """A digest of a file's bytes, which a copy shares. Raises OSError if the file cannot be read.

    Of a file over 256 MB, only the length and 64 MB of evenly spread samples are read, unless `whole` is set.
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
