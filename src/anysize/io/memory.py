"""The memory limit of reading and writing. Every I/O cache and buffer gets a fixed share of this one limit."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

T = TypeVar("T")

MIN_IO_BYTES = 48 << 20
MAX_IO_BYTES = 768 << 20
"""The limit outside `limit_io_memory`. More memory would make nothing faster."""

_limit = MAX_IO_BYTES
_sharing_processes = 1


@contextmanager
def limit_io_memory(total: int) -> Iterator[None]:
    """Limit I/O in all threads to `total` bytes within the block. Enter it before opening the images."""
    global _limit
    previous, _limit = _limit, min(max(total, MIN_IO_BYTES), MAX_IO_BYTES)
    try:
        yield
    finally:
        _limit = previous


def whole_image_bytes() -> int:
    """The largest image to decode in one piece. Decoding needs two copies, while the next input is being opened."""
    return _limit // 6


def cache_bytes() -> int:
    """The size of the cache of decoded strips and tiles that all TIFFs share."""
    return _limit // 6


def buffer_bytes() -> int:
    """The size of one buffer of a reader or a writer."""
    return _limit // 24


def chunk_bytes() -> int:
    """The size of the rows that are decoded at a time. They are copied several times, so they should fit CPU caches."""
    return min(buffer_bytes(), 1 << 20)


def overlay_bytes() -> int:
    """The memory for an overlay, which is drawn after the writers have finished."""
    return _limit // 2


def is_memory_tight() -> bool:
    """Return whether the limit is below its default."""
    return _limit < MAX_IO_BYTES


def share_caches(processes: int) -> None:
    """From now on, size a dataset's caches for one of so many processes that read it."""
    global _sharing_processes
    _sharing_processes = processes


def limit_cache_bytes(wanted: int) -> int:
    """Return the size of one of a dataset's caches: this process's share of `wanted`, or less if memory is tight."""
    wanted //= _sharing_processes
    return min(wanted, cache_bytes() // 2) if is_memory_tight() else wanted


class ByteCache(Generic[T]):
    """A thread-safe least-recently-used cache with a budget in bytes. It always keeps its newest entry."""

    def __init__(self, budget: int | Callable[[], int], size_of: Callable[[T], int]) -> None:
        self._budget = budget if callable(budget) else lambda: budget
        self._size_of = size_of
        self._entries: OrderedDict[Hashable, tuple[T, int]] = OrderedDict()
        self._key_locks: dict[Hashable, threading.Lock] = {}
        self._lock = threading.Lock()
        self.memory_bytes = 0

    def __reduce__(self) -> tuple[type, tuple]:
        """A copy in another process starts empty."""
        return ByteCache, (self._budget, self._size_of)

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        """Return the entry for `key`, calling `make` if there is none. Threads that miss together share one call."""
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
                return self._entries[key][0]
            key_lock = self._key_locks.setdefault(key, threading.Lock())
        with key_lock:
            try:
                entry = self._entries.get(key)
                return self._put(key, make()) if entry is None else entry[0]
            finally:
                self._key_locks.pop(key, None)

    def drop(self, key: Hashable) -> None:
        with self._lock:
            if key in self._entries:
                self.memory_bytes -= self._entries.pop(key)[1]

    def _put(self, key: Hashable, value: T) -> T:
        size = self._size_of(value)
        with self._lock:
            _, replaced_size = self._entries.pop(key, (value, 0))
            self.memory_bytes += size - replaced_size
            self._entries[key] = value, size
            while self.memory_bytes > self._budget() and len(self._entries) > 1:
                _, (_, evicted_size) = self._entries.popitem(last=False)
                self.memory_bytes -= evicted_size
        return value
