"""Telling whether a data file has changed, without reading all of a large dataset. A copy counts as unchanged."""

import os
import zlib
from pathlib import Path

from anysize.data.dataset import Dataset

Fingerprint = tuple[int, int, int]
"""A file's size, time of last change and checksum."""

_PIECE = 1 << 12
_IMAGE_PIECES = 4
_LABEL_PIECES = 1 << 14
"""So labels of up to 64 MB are read whole: a corrected mask often keeps its size and most of its bytes."""


def _checksum(path: Path, size: int, pieces: int) -> int:
    with path.open("rb") as file:
        if size <= pieces * _PIECE:
            return zlib.crc32(file.read())
        checksum = 0
        for piece in range(pieces):
            file.seek((size - _PIECE) * piece // (pieces - 1))
            checksum = zlib.crc32(file.read(_PIECE), checksum)
        return checksum


def fingerprints(dataset: Dataset, known: dict[str, Fingerprint]) -> dict[str, Fingerprint]:
    """By path below the data's folder. A file with the size and time that `known` has is not read."""
    root = dataset.root if dataset.root.is_dir() else dataset.root.parent
    records = [record for records in dataset.splits.values() for record in records]
    files = {record.image: _IMAGE_PIECES for record in records} | {record.labels: _LABEL_PIECES for record in records}
    found = {}
    for path, pieces in files.items():
        name = (Path(os.path.relpath(path, root)) if path.anchor == root.anchor else path).as_posix()
        status = path.stat()
        stamp = status.st_size, status.st_mtime_ns
        if name in known and known[name][:2] == stamp:
            found[name] = known[name]
        elif path.is_file():
            found[name] = *stamp, _checksum(path, status.st_size, pieces)
    return found


def changed(before: dict[str, Fingerprint], now: dict[str, Fingerprint]) -> set[str]:
    return {name for name in before.keys() & now.keys() if before[name][::2] != now[name][::2]}
