"""How much memory reading and writing may keep. Every cache and buffer of this folder is a share of one figure."""

from collections.abc import Iterator
from contextlib import contextmanager

LEAST_IO_BYTES = 48 << 20
USUAL_IO_BYTES = 768 << 20
"""Holds outside `io_memory`. More would make nothing quicker."""

_total = USUAL_IO_BYTES


@contextmanager
def io_memory(total: int) -> Iterator[None]:
    """Within the block, and in all threads, keep to `total` bytes. Enter it before the images are opened."""
    global _total
    before, _total = _total, min(max(total, LEAST_IO_BYTES), USUAL_IO_BYTES)
    try:
        yield
    finally:
        _total = before


def whole_image_bytes() -> int:
    """Of an image that is decoded in one piece. Decoding holds it twice, and the next input is opened meanwhile."""
    return _total // 6


def cache_bytes() -> int:
    """Of the decoded strips and tiles of all TIFFs."""
    return _total // 6


def buffer_bytes() -> int:
    """Of one buffer of a reader or a writer."""
    return _total // 24


def band_bytes() -> int:
    """Of the rows that are decoded at a time. They pass through several copies, which should stay in a CPU cache."""
    return min(buffer_bytes(), 1 << 20)


def overlay_bytes() -> int:
    """Of an overlay, which is drawn once the writers are done."""
    return _total // 2


def is_memory_tight() -> bool:
    return cache_bytes() < USUAL_IO_BYTES // 6


def within_allowance(usual: int) -> int:
    """The bytes that one of a dataset's caches may hold."""
    return min(usual, cache_bytes() // 2) if is_memory_tight() else usual
