"""What a survey found in each file, kept in the user's cache folder until the file changes."""

import hashlib
import json
import pickle
import sqlite3
import time
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from anysize.errors import InputError
from anysize.io.cache import cache_folder
from anysize.io.threads import visit

T = TypeVar("T")
Facts = dict[str, Any]
"""Each value is a NumPy array or something that JSON holds."""

_MAX_BYTES = 1 << 30
_MAX_ENTRY_BYTES = 1 << 24
_BATCH = 256
# Within a clock tick of its last change, a file can change again and keep its time.
_SETTLED_SECONDS = 2


def cache_file() -> Path | None:
    folder = cache_folder()
    return folder and folder / "survey.sqlite"


def visit_once(
    items: Sequence[T],
    files: Callable[[T], Sequence[Path | bytes]],
    work: Callable[[T], Facts],
    context: str,
    title: str,
) -> Iterator[tuple[T, Facts | InputError]]:
    """As `visit`, but the facts of unchanged files are recalled. `context` is all else that they depend on.

    Bytes among an item's files are content of its own that the facts depend on.
    Failures are not kept, and a cache that cannot be used is passed over.
    """
    store = _open_store()
    if store is None:
        yield from visit(items, work, title)
        return
    prefix = hashlib.sha256(_code_version() + ascii((title, context)).encode()).digest()

    def recalled(item: T) -> tuple[Facts, tuple[bytes, bytes] | None]:
        key = _key(prefix, files(item))
        with suppress(sqlite3.Error, zlib.error, ValueError):
            for (data,) in store.execute("SELECT facts FROM seen WHERE key = ?", (key,)).fetchall():
                return _loaded(data), None
        facts = work(item)
        return facts, None if key is None else (key, _dumped(facts))

    with closing(store):
        fresh: list[tuple[bytes, bytes]] = []
        for item, result in visit(items, recalled, title):
            if not isinstance(result, InputError) and result[1] and len(result[1][1]) <= _MAX_ENTRY_BYTES:
                fresh.append(result[1])
            if len(fresh) == _BATCH:
                _keep(store, fresh)
            yield item, result if isinstance(result, InputError) else result[0]
        _keep(store, fresh)


def content_of(value: object) -> bytes:
    """Bytes that differ where values do, for `visit_once`. They are only hashed, never loaded."""
    return pickle.dumps(value)


def _open_store() -> sqlite3.Connection | None:
    try:
        path = cache_file()
        # Threads share the connection, which SQLite allows only in its serialised mode.
        if path is None or sqlite3.threadsafety < 3:
            return None
        path.parent.mkdir(parents=True, exist_ok=True)
        if path.exists() and path.stat().st_size > _MAX_BYTES:
            path.unlink()
        store = sqlite3.connect(path, timeout=1, check_same_thread=False, cached_statements=0)
    except (OSError, RuntimeError, sqlite3.Error):
        return None
    try:
        store.execute("CREATE TABLE IF NOT EXISTS seen (key BLOB PRIMARY KEY, facts BLOB)")
    except sqlite3.Error as error:
        store.close()
        if not isinstance(error, sqlite3.OperationalError):
            with suppress(OSError):
                path.unlink()
        return None
    return store


def _keep(store: sqlite3.Connection, fresh: list[tuple[bytes, bytes]]) -> None:
    with suppress(sqlite3.Error), store:
        store.executemany("INSERT OR REPLACE INTO seen VALUES (?, ?)", fresh)
    fresh.clear()


@cache
def _code_version() -> bytes:
    """Any change to the code that reads files makes what it found stale."""
    package = Path(__file__).parents[1]
    folders = ("geometry", "structures", "io", "formats", "data")
    sources = sorted(path for folder in folders for path in (package / folder).rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in sources)).digest()


def _key(prefix: bytes, sources: Sequence[Path | bytes]) -> bytes | None:
    paths = [source for source in sources if isinstance(source, Path)]
    prefix = b"".join([prefix, *(source for source in sources if isinstance(source, bytes))])
    try:
        states = [path.stat() for path in paths]
    except OSError:
        return None
    if any(abs(time.time() - state.st_mtime) < _SETTLED_SECONDS for state in states):
        return None
    stamps = [(state.st_size, state.st_mtime_ns, state.st_ctime_ns, state.st_ino) for state in states]
    return hashlib.sha256(prefix + ascii(([str(path.absolute()) for path in paths], stamps)).encode()).digest()


def _dumped(facts: Facts) -> bytes:
    arrays = {name: value for name, value in facts.items() if isinstance(value, np.ndarray)}
    plain = {name: value for name, value in facts.items() if name not in arrays}
    head = json.dumps([plain, [(name, array.dtype.str, array.shape) for name, array in arrays.items()]])
    # Level 0 only adds a checksum.
    return zlib.compress(b"".join([head.encode(), b"\n", *(array.tobytes() for array in arrays.values())]), 0)


def _loaded(data: bytes) -> Facts:
    head, _, body = zlib.decompress(data).partition(b"\n")
    facts, arrays = json.loads(head)
    offset = 0
    for name, dtype, shape in arrays:
        facts[name] = np.frombuffer(body, dtype, int(np.prod(shape)), offset).reshape(shape).copy()
        offset += facts[name].nbytes
    return facts
