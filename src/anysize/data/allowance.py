"""Keeping what a dataset holds within `--memory`, where that is given."""

from anysize.io.allowance import USUAL_IO_BYTES, cache_bytes


def is_memory_tight() -> bool:
    return cache_bytes() < USUAL_IO_BYTES // 6


def within_allowance(usual: int) -> int:
    """The bytes that one of a dataset's caches may hold."""
    return min(usual, cache_bytes() // 2) if is_memory_tight() else usual
