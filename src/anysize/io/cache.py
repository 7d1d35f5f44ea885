"""A cache that is bounded in bytes, and the folder for what is kept on disk."""

import os
import sys
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Generic, TypeVar

T = TypeVar("T")


def cache_folder() -> Path | None:
    """The user's cache folder, which may not exist yet; None if ANYSIZE_CACHE is `off`."""
    if given := os.environ.get("ANYSIZE_CACHE"):
        return None if given.casefold() == "off" else Path(given).expanduser()
    base = os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME")
    return Path(base or Path.home() / ".cache") / "anysize"


class ByteCache(Generic[T]):
    """Drops what was used longest ago, but always keeps the newest entry. Safe from several threads."""

    def __init__(self, budget: int | Callable[[], int], weigh: Callable[[T], int]) -> None:
        self._budget = budget if callable(budget) else lambda: budget
        self._weigh = weigh
        self._entries: OrderedDict[Hashable, tuple[T, int]] = OrderedDict()
        self._making: dict[Hashable, threading.Lock] = {}
        self._lock = threading.Lock()
        self.held_bytes = 0

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        """The entry for `key`. Threads that miss it at the same time wait for one `make`."""
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
                return self._entries[key][0]
            making = self._making.setdefault(key, threading.Lock())
        with making:
            try:
                entry = self._entries.get(key)
                return self._put(key, make()) if entry is None else entry[0]
            finally:
                self._making.pop(key, None)

    def drop(self, key: Hashable) -> None:
        with self._lock:
            if key in self._entries:
                self.held_bytes -= self._entries.pop(key)[1]

    def _put(self, key: Hashable, value: T) -> T:
        weight = self._weigh(value)
        with self._lock:
            self.held_bytes += weight - self._entries.pop(key, (value, 0))[1]
            self._entries[key] = value, weight
            while self.held_bytes > self._budget() and len(self._entries) > 1:
                self.held_bytes -= self._entries.popitem(last=False)[1][1]
        return value
