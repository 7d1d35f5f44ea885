"""Atomic writes: a file gets its final name only when it is complete."""

import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from anysize.errors import InputError

_TEMPORARY_NAME = re.compile(r"\.[0-9a-f]{12}\.part(\.\w+)?")


@contextmanager
def report_write_errors(path: Path) -> Iterator[None]:
    """Turn a failure to write `path` into an InputError."""
    try:
        yield
    except OSError as error:
        cause = f"cannot be written ({error.strerror or error})"
        raise InputError(cause, "Free some space, or choose a place that you can write to.", path) from error


@contextmanager
def atomic(path: Path, *, suffix: str | None = None) -> Iterator[Path]:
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
            temporary.replace(path)
    finally:
        with suppress(OSError):
            temporary.unlink(missing_ok=True)


@contextmanager
def atomic_file(path: Path) -> Iterator[IO[bytes]]:
    """Like `atomic`, but yield an open file. If the process is killed, the temporary file does not match `*.tif`."""
    with atomic(path, suffix="") as temporary, temporary.open("wb") as file:
        yield file


def write_text(path: Path, text: str) -> None:
    """Write UTF-8 text atomically."""
    with atomic(path, suffix="") as temporary:
        # A report may mention a file name that is not valid UTF-8, and must still be written.
        temporary.write_text(text, encoding="utf-8", errors="replace")


def remove_leftovers(folder: Path, before: float) -> None:
    """Remove the temporary files that killed processes left in `folder`, if they are older than the time `before`."""
    with suppress(OSError):
        for path in folder.iterdir():
            if _TEMPORARY_NAME.fullmatch(path.name) and path.stat().st_mtime < before:
                path.unlink()
