"""Finding the files beside an image that change how it is read: world files, `.prj`, `.aux.xml`, RPCs and masks."""

import os
import time
from pathlib import Path
from typing import NamedTuple

_ENDINGS = ("w", ".wld", ".prj", ".aux.xml", ".msk", ".rpb", "_rpc.txt")
_OTHER_WORLD_SUFFIXES = {".tif": (".tiffw",), ".tiff": (".tifw",), ".jpg": (".jpegw", ".jpw"), ".jpeg": (".jpgw",)}
_CLOCK_TICK_NS = 2 * 10**9
"""A folder may change twice within this time and keep its time stamp."""
_SMALL_FOLDER, _MAX_FOLDERS = 64, 256


class Sidecars(NamedTuple):
    """The sidecar files of one image."""

    world: Path | None = None
    pam: Path | None = None
    """GDAL's `.aux.xml`."""
    mask: Path | None = None
    """GDAL's mask band."""
    projection: Path | None = None
    rpcs: Path | None = None

    def list_files(self) -> list[Path]:
        return [path for path in self if path is not None]


class _Listing(NamedTuple):
    modified: int
    is_settled: bool
    entries: int
    names: dict[str, str]
    """The names of the files that may be sidecars, by their lower-case form."""


_listings: dict[str, _Listing] = {}


def find_sidecars(path: Path) -> Sidecars:
    """Find an image's sidecars, in any letter case. In a folder that does not change, this costs one system call."""
    folder, name = os.path.split(path)
    names = _list_candidates(folder or ".")
    if names is not None and not names:
        return Sidecars()

    def find(stem: str, *endings: str) -> Path | None:
        for ending in endings:
            if names is None:
                spellings = [stem + ending, stem + ending.upper()]
            else:
                spellings = [names.get((stem + ending).lower(), "")]
            for spelling in spellings:
                if spelling and os.path.isfile(os.path.join(folder, spelling)):  # noqa: PTH113, PTH118
                    return path.with_name(spelling)
        return None

    stem, suffix = path.stem, path.suffix.lower()
    world = find(stem, f"{suffix[:2]}{suffix[-1:]}w", f"{suffix}w", *_OTHER_WORLD_SUFFIXES.get(suffix, ()), ".wld")
    pam = find(name, ".aux.xml")
    return Sidecars(world, pam, find(name, ".msk"), find(stem, ".prj"), find(stem, ".rpb", "_rpc.txt"))


def _list_candidates(folder: str) -> dict[str, str] | None:
    """List a folder's possible sidecars. Return None if it cannot be listed, or is large and being written to."""
    try:
        modified = os.stat(folder).st_mtime_ns  # noqa: PTH116
        listing = _listings.get(folder)
        if listing is not None and listing.is_settled and listing.modified == modified:
            return listing.names
        is_settled = abs(time.time_ns() - modified) > _CLOCK_TICK_NS
        if listing is not None and not is_settled and listing.entries > _SMALL_FOLDER:
            return None
        entries = os.listdir(folder)  # noqa: PTH208
    except OSError:
        return None
    names = {entry.lower(): entry for entry in entries if entry.lower().endswith(_ENDINGS)}
    if len(_listings) >= _MAX_FOLDERS:
        _listings.clear()
    _listings[folder] = _Listing(modified, is_settled, len(entries), names)
    return names
