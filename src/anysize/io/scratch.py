"""Disk space for decoded pixels: one nameless file for each process, which vanishes however the process ends."""

import os
import shutil
import tempfile
import threading
import weakref
from contextlib import suppress
from pathlib import Path

from anysize.errors import InputError
from anysize.io.cache import cache_folder

_MOST_BYTES = 64 << 30
"""Of several images together."""


class _Arena:
    """Takes at most half of what was free when it was made. Other processes that do the same share that half."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder, self.file = folder, tempfile.TemporaryFile(buffering=0, dir=folder)  # noqa: SIM115
        weakref.finalize(self, self.file.close)
        self.lock = threading.Lock()
        self.extents: weakref.WeakSet[Extent] = weakref.WeakSet()
        self._left_free = shutil.disk_usage(folder).free // 2

    def first_gap(self, length: int) -> int | None:
        start, extents = 0, sorted(self.extents, key=lambda extent: extent.start)
        for extent in extents:
            if extent.start - start >= length:
                return start
            start = extent.start + extent.length
        growth = max(start + length - max(os.fstat(self.file.fileno()).st_size, start), 0)
        promised = sum(extent.length - extent.written for extent in extents)
        fits = shutil.disk_usage(self.folder).free - promised - growth >= self._left_free
        return start if fits and (not start or start + length <= _MOST_BYTES) else None


class Extent:
    """A run of bytes in the file. It is given back when nothing refers to it."""

    def __init__(self, arena: _Arena, start: int, length: int) -> None:
        self._arena, self.start, self.length, self.written = arena, start, length, 0

    def fileno(self) -> int:
        return self._arena.file.fileno()

    def write(self, position: int, data: memoryview) -> None:
        rest = data.cast("B")
        try:
            with self._arena.lock:
                self._arena.file.seek(self.start + position)
                while rest:
                    rest = rest[self._arena.file.write(rest) :]
        except OSError as error:
            cause = f"the decoded pixels of a large image cannot be kept here ({error.strerror or error})"
            remedy = "Free some space, or set ANYSIZE_CACHE to a folder on another disk."
            raise InputError(cause, remedy, self._arena.folder) from error
        self.written += data.nbytes


# By process id, since a forked child must not write into its parent's file.
_arenas: weakref.WeakValueDictionary[int, _Arena] = weakref.WeakValueDictionary()
_reserving = threading.Lock()


def reserve(length: int) -> Extent | None:
    """Space in the user's cache folder, or else among the system's temporary files; None if there is too little."""
    with _reserving, suppress(OSError):
        arena = _arenas[os.getpid()] = _arenas.get(os.getpid()) or _new_arena()
        if (start := arena.first_gap(length)) is not None:
            arena.extents.add(extent := Extent(arena, start, length))
            return extent
    return None


def _new_arena() -> _Arena:
    with suppress(OSError):
        if (folder := cache_folder()) is not None:
            return _Arena(folder)
    return _Arena(Path(tempfile.gettempdir()))
