"""Reusing freed memory. Only glibc needs this: it hands large blocks back at once, and fresh pages are costly."""

import ctypes
import platform
from functools import cache

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
"""Parameters of `mallopt`."""
_LARGEST_REUSED = 256 << 20
"""The holes that larger blocks leave in the heap would waste more than their reuse saves."""


@cache
def _glibc() -> ctypes.CDLL | None:
    return (
        ctypes.CDLL(None)
        if platform.system() == "Linux" and hasattr(ctypes.CDLL(None), "gnu_get_libc_version")
        else None
    )


def keep_freed_memory(largest: int = _LARGEST_REUSED) -> None:
    """From now on in this process, keep freed blocks of up to `largest` bytes for the next that are asked for."""
    if libc := _glibc():
        libc.mallopt(_MMAP_THRESHOLD, largest)
        libc.mallopt(_TRIM_THRESHOLD, 4 * largest)


def release_freed_memory() -> None:
    """Hand what was kept back to the system."""
    if libc := _glibc():
        libc.malloc_trim(0)
