"""Finding images, and opening them as rasters."""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image

from anysize.errors import InputError
from anysize.io.limits import check_shape, decoding
from anysize.io.pictures import from_pillow, read_picture
from anysize.io.stored import Stored
from anysize.io.views import held
from anysize.structures.raster import ArrayRaster, Raster

_TIFF_SUFFIXES = frozenset(
    {".tif", ".tiff", ".btf", ".tf8", ".gtif", ".gtiff", ".svs", ".ndpi", ".scn", ".bif", ".qptiff"}
)
IMAGE_SUFFIXES = _TIFF_SUFFIXES | {
    ".png",
    ".jpg",
    ".jpeg",
    ".jpe",
    ".jfif",
    ".bmp",
    ".webp",
    ".gif",
    ".pgm",
    ".ppm",
    ".pnm",
}
_TIFF_MAGIC = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_JUNK_FOLDERS = frozenset({"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information"})


def is_tiff(path: str | Path) -> bool:
    return Path(path).suffix.lower() in _TIFF_SUFFIXES


def is_image(path: str | Path) -> bool:
    """Whether the name is an image's, and not one of the hidden files that operating systems leave beside them."""
    path = path if isinstance(path, Path) else Path(path)
    return path.suffix.lower() in IMAGE_SUFFIXES and not path.name.startswith(".") and "__MACOSX" not in path.parts


def list_files(folder: str | Path) -> Iterator[Path]:
    """Every file below a folder that is not hidden. Links are followed, except to a folder above themselves."""
    pending = [(Path(folder), frozenset[Path]())]
    while pending:
        current, above = pending.pop()
        real = current.resolve()
        if any(ancestor.is_relative_to(real) for ancestor in above):
            continue
        try:
            entries = list(os.scandir(current))
        except OSError as error:
            if current.name == "lost+found":
                continue
            raise InputError(f"cannot be listed ({error.strerror})", "Give a folder you can read.", current) from error
        for entry in entries:
            if entry.name.startswith(".") or entry.name in _JUNK_FOLDERS:
                continue
            # Unlike the entry's own test, this one is false for a link that leads to itself.
            if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():  # noqa: PTH112
                pending.append((current / entry.name, above | {real}))
            else:
                yield current / entry.name


def list_images(folder: str | Path) -> list[Path]:
    """Every image below a folder, sorted."""
    return sorted(filter(is_image, list_files(folder)), key=lambda path: path.parts)


def open_stored(path: Path) -> Stored:
    """A file's pixels as stored, with its palette and orientation beside them."""
    with decoding(path):
        if path.exists() and not path.is_file():
            raise InputError("this is not a file", "Give an image file.", path)
        with path.open("rb") as file:
            head = file.read(32)
        if not head:
            raise InputError("the file is empty", "Copy or export it again, or remove it.", path)
        if not head.startswith(_TIFF_MAGIC):
            return read_picture(path, head)
        from anysize.io.tiff import read_tiff

        return read_tiff(path)


def open_raster(path: Path) -> Raster:
    """An image as a viewer shows it, at its own depth. A large TIFF, PNG or JPEG is read by window."""
    return held(open_stored(Path(path)).shown())


def as_raster(source: Path | str | np.ndarray | Image.Image | Raster) -> Raster:
    """A raster of a file, a PIL image, or an array that is (H, W), (H, W, bands) or evidently (bands, H, W)."""
    if isinstance(source, Raster):
        return source
    if isinstance(source, str | os.PathLike):
        return open_raster(Path(source).expanduser())
    if isinstance(source, Image.Image):
        name = getattr(source, "filename", "") or "the PIL image"
        check_shape((source.height, source.width), 1, name)
        with decoding(name):
            return held(from_pillow(source).shown())
    if not hasattr(source, "__array__"):
        raise InputError(f"a {type(source).__name__} is not an image", "Give a path, a NumPy array or a PIL image.")
    return _from_array(np.asarray(source))


def _from_array(pixels: np.ndarray) -> Raster:
    if pixels.ndim not in (2, 3) or pixels.dtype.kind not in "buif":
        cause = f"an array of shape {pixels.shape} and type {pixels.dtype} is not an image"
        raise InputError(cause, "Give numbers of shape (height, width) or (height, width, bands), one image at a time.")
    if pixels.ndim == 3 and pixels.shape[2] > 4 and pixels.shape[0] < pixels.shape[2]:
        first, middle, last = pixels.shape
        # A strip such as (2, 500, 8) has its bands last, and so has a cube such as (145, 145, 200).
        if (last > 16 or first <= middle <= last) and (first <= 16 or 2 * first < min(middle, last)):
            pixels = pixels.transpose(1, 2, 0)
    pixels = np.atleast_3d(pixels * np.uint8(255) if pixels.dtype.kind == "b" else pixels)
    check_shape(pixels.shape[:2], pixels.shape[2], "the array")
    raster = ArrayRaster(np.ascontiguousarray(pixels, pixels.dtype.newbyteorder("=")))
    raster.has_alpha = raster.channels in (2, 4)
    return raster
