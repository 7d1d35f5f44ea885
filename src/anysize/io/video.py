"""Recognising video files, which are not read, in order to say how their frames can be."""

import os
import shlex
import subprocess
from pathlib import Path

from anysize.errors import InputError

VIDEO_SUFFIXES = frozenset({".mp4", ".m4v", ".mov", ".avi", ".mkv", ".webm", ".mpg", ".mpeg", ".wmv", ".flv", ".mts"})
_MAGIC = (b"\x1a\x45\xdf\xa3", b"\0\0\1\xba", b"\0\0\1\xb3", b"\x30\x26\xb2\x75", b"FLV\1")
"""Matroska, two kinds of MPEG, ASF and Flash."""
_STILL_BRANDS = (b"heic", b"heix", b"mif1", b"avif", b"crx ")


def is_video(path: Path, head: bytes = b"") -> bool:
    """Return whether a file is a video, by its suffix or its first bytes."""
    is_mp4 = head[4:8] == b"ftyp" and head[8:12] not in _STILL_BRANDS
    return is_mp4 or head[8:12] == b"AVI " or head.startswith(_MAGIC) or path.suffix.lower() in VIDEO_SUFFIXES


def explain_video(path: Path) -> InputError:
    """Return the error for a video that was given as an image."""
    folder = path.with_name(f"{path.stem}_frames")
    pattern = Path(str(folder).replace("%", "%%"), "frame_%06d.png")
    join = subprocess.list2cmdline if os.name == "nt" else shlex.join
    make_folder = join(["mkdir", str(folder)])
    extract = join(["ffmpeg", "-i", str(path), "-start_number", "0", str(pattern)])
    remedy = f"Extract its frames into a folder, and use that: {make_folder} && {extract}"
    return InputError("this is a video, and videos are not read directly", remedy, path)
