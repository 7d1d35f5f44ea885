"""Atomic writes: a file gets its final name only when it is complete."""

import os
import re
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from anysize.errors import InputError

_TEMPORARY_NAME = re.compile(r"\.[0-9a-f]{12}\.part(\.\w+)?")
_RETRY_SECONDS = (0.02, 0.05, 0.1, 0.3, 0.5, 1.0, 2.0)
"""On Windows a file cannot be replaced while it is open, and virus scanners and indexers open new files briefly."""


@contextmanager
def report_write_errors(path: Path) -> Iterator[None]:
    """Turn a failure to write `path` into an InputError."""
    try:
        yield
    except OSError as error:
        cause = f"cannot be written ({error.strerror or error})"
        remedy = "Free some space, or choose a place that you can write to."
        if isinstance(error, PermissionError):
            remedy = "Close it if it is open in another program, or choose a place that you can write to."
        raise InputError(cause, remedy, path) from error


def replace_file(source: Path, target: Path, *, wait: bool = True) -> None:
    """Rename `source` to `target`. With `wait`, try again for a few seconds while another program has either open."""
    for seconds in _RETRY_SECONDS if wait else ():
        with suppress(PermissionError):
            source.replace(target)
            return
        time.sleep(seconds)
    source.replace(target)


@contextmanager
def atomic(path: Path, *, suffix: str | None = None, wait: bool = True) -> Iterator[Path]:
    """Yield a temporary path beside `path`, and rename it to `path` if the block ends without an error.

    The temporary name ends in `suffix`, by default that of `path`, because some libraries choose the format by it.
    """
    temporary = path.with_name(f".{uuid.uuid4().hex[:12]}.part{path.suffix if suffix is None else suffix}")
    try:
        with report_write_errors(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            yield temporary
            with temporary.open("rb+") as file:
                os.fsync(file.fileno())
            replace_file(temporary, path, wait=wait)
    finally:
        with suppress(OSError):
            temporary.unlink(missing_ok=True)


@contextmanager
def atomic_file(path: Path) -> Iterator[IO[bytes]]:
    """Like `atomic`, but yield an open file. If the process is killed, the temporary file does not match `*.tif`."""
    with atomic(path, suffix="") as temporary, temporary.open("wb") as file:
        yield file


def write_text(path: Path, text: str, *, wait: bool = True) -> None:
    """Write UTF-8 text atomically."""
    with atomic(path, suffix="", wait=wait) as temporary:
        # A report may mention a file name that is not valid UTF-8, and must still be written.
        temporary.write_text(text, encoding="utf-8", errors="replace")


def remove_leftovers(folder: Path, before: float) -> None:
    """Remove the temporary files that killed processes left in `folder`, if they are older than the time `before`."""
    with suppress(OSError):
        for path in folder.iterdir():
            if _TEMPORARY_NAME.fullmatch(path.name) and path.stat().st_mtime < before:
                path.unlink()
