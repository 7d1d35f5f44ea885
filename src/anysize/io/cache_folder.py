"""Where anysize keeps what it can compute again."""

import os
import sys
from pathlib import Path


def cache_folder() -> Path | None:
    """Return the user's cache folder, which may not exist yet, or None if ANYSIZE_CACHE is `off`."""
    if given := os.environ.get("ANYSIZE_CACHE"):
        return None if given.casefold() == "off" else Path(given).expanduser()
    base = os.environ.get("LOCALAPPDATA" if sys.platform == "win32" else "XDG_CACHE_HOME")
    return Path(base or Path.home() / ".cache") / "anysize"
