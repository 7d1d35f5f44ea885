"""Identifying files and values by their content."""

import hashlib
import os
from pathlib import Path

_DIGITS = 32
_MAX_WHOLE_BYTES = 1 << 28
_SAMPLES, _SAMPLE_BYTES = 1024, 1 << 16


def value_digest(*values: object) -> str:
    """A digest of plain values, such as numbers, strings, and lists and dictionaries of them."""
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:_DIGITS]


def file_digest(path: Path, *, whole: bool = False) -> str:
    """A digest of a file's bytes, which a copy shares. Raises OSError if the file cannot be read.

    Of a file over 256 MB, only the length and 64 MB of evenly spread samples are read, unless `whole` is set.
    """
    with path.open("rb") as file:
        length = os.fstat(file.fileno()).st_size
        if whole or length <= _MAX_WHOLE_BYTES:
            return hashlib.file_digest(file, "sha256").hexdigest()[:_DIGITS]
        digest = hashlib.sha256(str(length).encode())
        for sample in range(_SAMPLES):
            file.seek((length - _SAMPLE_BYTES) * sample // (_SAMPLES - 1))
            digest.update(file.read(_SAMPLE_BYTES))
        return digest.hexdigest()[:_DIGITS]
