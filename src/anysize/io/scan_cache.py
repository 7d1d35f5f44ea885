"""Scanning a dataset's files in threads, and caching the results in the user's cache folder until a file changes."""

import hashlib
import json
import math
import os
import pickle
import sqlite3
import time
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import cache, lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from anysize.errors import InputError
from anysize.io.cache_folder import cache_folder
from anysize.io.memory import is_memory_tight
from anysize.io.open import as_ref, is_image, open_source
from anysize.io.sidecars import find_sidecars
from anysize.io.source import ImageRef
from anysize.progress import bar

T = TypeVar("T")
R = TypeVar("R")
ScanResult = dict[str, Any]
"""What was measured in one item. Each value is a NumPy array or is JSON-serialisable."""
Dependency = Path | ImageRef | bytes
"""What a result depends on: a file or one of its planes, with its sidecars, or bytes from `to_key_bytes`."""
_VersionReader = Callable[[Path, tuple[Path, ...]], bytes | None]

_SINGLE_FILE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff")
_MAX_THREADS = 8
"""Each thread needs memory for a decoded image, and more threads would only wait for the GIL."""
_BATCHES_PER_THREAD, _MIN_BATCHES, _MAX_BATCH_SIZE = 4, 64, 16
_MAX_DATABASE_BYTES, _MAX_ENTRY_BYTES = 1 << 30, 1 << 24
_ENTRIES_PER_COMMIT = 256
_SETTLED_SECONDS = 2
"""A file that was modified more recently is not cached, because it could change again and keep its timestamp."""


def count_cores() -> int:
    """Return the number of logical cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def scan_in_threads(
    items: Sequence[T],
    work: Callable[[T], R],
    title: str,
    look_up: Callable[[Sequence[T]], Sequence[R | None]] = lambda batch: [None] * len(batch),
) -> Iterator[tuple[T, R | InputError]]:
    """Run `work` in threads under a progress bar. Yield each item in order, with its result or its InputError.

    `look_up` gives the results of a batch that are already known, and None for the others. It runs in the calling
    thread, since threads that do so little between system calls would mostly wait for the GIL.
    """

    def attempt(item: T, known: R | None) -> R | InputError:
        try:
            return work(item) if known is None else known
        except InputError as error:
            # The copy has no traceback, which would keep the decoded pixels alive.
            return InputError(error.cause, error.remedy, error.path)

    threads = 1 if is_memory_tight() else min(count_cores(), _MAX_THREADS)
    # Items are submitted in batches, because submitting one small file costs a tenth as much as reading it.
    size = min(len(items) // _MIN_BATCHES + 1, _MAX_BATCH_SIZE)
    pool = ThreadPoolExecutor(threads)

    def submit(batch: Sequence[T]) -> Callable[[], list[R | InputError]]:
        known = look_up(batch)
        run: Callable[[], list[R | InputError]] = partial(list, map(attempt, batch, known))
        return pool.submit(run).result if any(result is None for result in known) else run

    starts = range(0, len(items), size)
    futures = (submit(items[start : start + size]) for start in starts)
    try:
        with bar(title) as show:
            # Only a few batches are submitted ahead, so that results cannot pile up if the caller is slow.
            pending = deque(islice(futures, _BATCHES_PER_THREAD * threads))
            for start in starts:
                results = pending.popleft()()
                pending.extend(islice(futures, 1))
                show((start + len(results)) / len(items), f"{start + len(results)}/{len(items)}")
                yield from zip(items[start : start + size], results, strict=True)
    finally:
        pool.shutdown(cancel_futures=True)


def scan_with_cache(
    items: Sequence[T],
    files: Callable[[T], Sequence[Dependency]],
    work: Callable[[T], ScanResult],
    context: str,
    title: str,
) -> Iterator[tuple[T, ScanResult | InputError]]:
    """Like `scan_in_threads`, but reuse an item's cached result if nothing that it depends on has changed.

    `files` lists what one item's result depends on, and `context` describes what all the results depend on.
    Errors are not cached, and a cache that cannot be used is ignored.
    """
    database = _open_database()
    if database is None:
        yield from scan_in_threads(items, work, title)
        return
    prefix = hashlib.sha256(_hash_reading_code() + ascii((title, context)).encode()).digest()
    # The planes of a stack come one after another, and a Zarr store may have thousands of files.
    read_version = lru_cache(maxsize=64)(_read_version)
    unsaved: deque[tuple[bytes, bytes]] = deque()
    keys: list[bytes | None] = []

    def look_up(numbers: Sequence[int]) -> list[ScanResult | None]:
        wanted = [_make_key(prefix, files(items[number]), read_version) for number in numbers]
        keys.extend(wanted)
        with suppress(sqlite3.Error, zlib.error, ValueError):
            query = f"SELECT key, facts FROM seen WHERE key IN ({','.join('?' * len(wanted))})"
            found = dict(database.execute(query, wanted).fetchall())
            return [_deserialise(found[key]) if key in found else None for key in wanted]
        return [None] * len(wanted)

    def compute(number: int) -> ScanResult:
        result, key = work(items[number]), keys[number]
        if key is not None and len(data := _serialise(result)) <= _MAX_ENTRY_BYTES:
            unsaved.append((key, data))
        return result

    def commit() -> None:
        entries = [unsaved.popleft() for _ in range(len(unsaved))]
        with suppress(sqlite3.Error), database:
            database.executemany("INSERT OR REPLACE INTO seen VALUES (?, ?)", entries)

    with closing(database):
        for number, result in scan_in_threads(range(len(items)), compute, title, look_up):
            if len(unsaved) >= _ENTRIES_PER_COMMIT:
                commit()
            yield items[number], result
        commit()


def to_key_bytes(value: object) -> bytes:
    """Turn a value into bytes for a key of `scan_with_cache`. They are only hashed, and never unpickled."""
    return pickle.dumps(value)


def _open_database() -> sqlite3.Connection | None:
    try:
        folder = cache_folder()
        if folder is None:
            return None
        folder.mkdir(parents=True, exist_ok=True)
        path = folder / "survey.sqlite"
        if path.exists() and path.stat().st_size > _MAX_DATABASE_BYTES:
            path.unlink()
        database = sqlite3.connect(path, timeout=1)
    except (OSError, RuntimeError, sqlite3.Error):
        return None
    try:
        database.execute("CREATE TABLE IF NOT EXISTS seen (key BLOB PRIMARY KEY, facts BLOB)")
    except sqlite3.Error as error:
        database.close()
        # An operational error means that the file is locked or read-only. Any other means that it is corrupt.
        if not isinstance(error, sqlite3.OperationalError):
            with suppress(OSError):
                path.unlink()
        return None
    return database


@cache
def _hash_reading_code() -> bytes:
    """Hash the source code that reads datasets, because any change to it makes the cached results stale."""
    package = Path(__file__).parents[1]
    folders = ("geometry", "structures", "io", "formats", "data")
    sources = sorted(path for folder in folders for path in (package / folder).rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).digest()


def _make_key(prefix: bytes, dependencies: Sequence[Dependency], read_version: _VersionReader) -> bytes | None:
    """Return the key of a result, or None if one of its files is missing or has only just been modified."""
    parts = [prefix]
    for dependency in dependencies:
        if isinstance(dependency, bytes):
            parts.append(dependency)
            continue
        ref = as_ref(dependency)
        if (version := read_version(ref.path, ref.band_files)) is None:
            return None
        parts += [version, ascii((ref.series, ref.t, ref.z, ref.axes)).encode()]
    return hashlib.sha256(b"".join(parts)).digest()


def _read_version(path: Path, band_files: tuple[Path, ...]) -> bytes | None:
    """Hash the state of a file and of those that it depends on, such as a world file or the sources of a VRT."""
    try:
        # Listing a source's files opens it, which ordinary pictures and TIFFs do not need.
        if band_files or (path.suffix.lower() not in _SINGLE_FILE_SUFFIXES and (path.is_dir() or is_image(path))):
            paths = open_source(path, band_files=band_files).list_files()
        else:
            paths = [path, *find_sidecars(path).list_files()]
        stats = [file.stat() for file in paths]
    except (OSError, InputError):
        return None
    if any(abs(time.time() - stat.st_mtime) < _SETTLED_SECONDS for stat in stats):
        return None
    versions = [(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino) for stat in stats]
    return hashlib.sha256(ascii(([str(file.absolute()) for file in paths], versions)).encode()).digest()


def _serialise(result: ScanResult) -> bytes:
    """Encode a result as one line of JSON, followed by the bytes of its arrays."""
    arrays = {name: value for name, value in result.items() if isinstance(value, np.ndarray)}
    plain = {name: value for name, value in result.items() if name not in arrays}
    header = json.dumps([plain, [(name, array.dtype.str, array.shape) for name, array in arrays.items()]])
    # Compression level 0 only adds a checksum.
    return zlib.compress(b"".join([header.encode(), b"\n", *(array.tobytes() for array in arrays.values())]), 0)


def _deserialise(data: bytes) -> ScanResult:
    header, _, body = zlib.decompress(data).partition(b"\n")
    result, arrays = json.loads(header)
    offset = 0
    for name, dtype, shape in arrays:
        result[name] = np.frombuffer(body, dtype, math.prod(shape), offset).reshape(shape).copy()
        offset += result[name].nbytes
    return result
