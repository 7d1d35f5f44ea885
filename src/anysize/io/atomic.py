"""Writing files so that a final name never holds half a file."""

import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from anysize.errors import InputError

_TEMPORARY = re.compile(r"\.[0-9a-f]{12}\.part(\.\w+)?")


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failure to write `path` into an InputError."""
    try:
        yield
    except OSError as error:
        cause = f"cannot be written ({error.strerror or error})"
        raise InputError(cause, "Free some space, or choose a place that you can write to.", path) from error


@contextmanager
def atomic(path: Path, *, suffix: str | None = None) -> Iterator[Path]:
    """Yield a temporary path beside `path`, which takes its place only if the block ends without an error.

    It ends in `suffix`, or else as `path` does, for libraries that choose a format by it.
    """
    temporary = path.with_name(f".{uuid.uuid4().hex[:12]}.part{path.suffix if suffix is None else suffix}")
    try:
        with writing(path):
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
    """As `atomic`, but open. What a killed process leaves of it does not match a pattern such as `*.tif`."""
    with atomic(path, suffix="") as temporary, temporary.open("wb") as file:
        yield file


def write_text(path: Path, text: str) -> None:
    with atomic(path, suffix="") as temporary:
        # A file name that is not valid UTF-8 must not lose the whole report.
        temporary.write_text(text, encoding="utf-8", errors="replace")


def remove_leftovers(folder: Path, before: float) -> None:
    """Remove the temporary files of killed processes: those in `folder` that were last written before a time."""
    with suppress(OSError):
        for path in folder.iterdir():
            if _TEMPORARY.fullmatch(path.name) and path.stat().st_mtime < before:
                path.unlink()
