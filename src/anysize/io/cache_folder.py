"""Where anysize keeps what it can compute again."""

import os
import sys
import tempfile
from functools import cache
from pathlib import Path


def cache_folder() -> Path | None:
    """Return the user's cache folder, which may not exist yet, or None if ANYSIZE_CACHE is `off`."""
    if given := os.environ.get("ANYSIZE_CACHE"):
        return None if given.casefold() == "off" else Path(given).expanduser()
    base = os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME")
    return Path(base or Path.home() / ".cache") / "anysize"


@cache
def _open_temporary_root() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="anysize-")


def make_temporary_folder() -> Path:
    """Return a new folder for images that exist only inside their label files. It is removed when the program ends."""
    return Path(tempfile.mkdtemp(dir=_open_temporary_root().name))
