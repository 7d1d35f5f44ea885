"""Finding image files, and opening each with the `Source` class that supports its format."""

import os
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path

import numpy as np
from PIL import Image

from anysize.errors import InputError
from anysize.io.arrays import ArraySource, PickleError
from anysize.io.axes import Axes, Plane, parse_axes
from anysize.io.band_files import BandFilesSource
from anysize.io.gdal import Jpeg2000Source
from anysize.io.ome_zarr import OmeZarrSource
from anysize.io.pictures import PictureSource, from_pillow
from anysize.io.source import HEAD_BYTES, ImageRef, PlaneRaster, Source, StoredImage, check_shape, report_read_errors
from anysize.io.tiff import TiffSource
from anysize.io.video import VideoSource, is_video
from anysize.io.views import load_if_small
from anysize.io.vrt import VrtSource
from anysize.structures.raster import ArrayRaster, Raster

SOURCES: tuple[type[Source], ...] = (
    TiffSource,
    PictureSource,
    Jpeg2000Source,
    VrtSource,
    OmeZarrSource,
    ArraySource,
    VideoSource,
)
"""A file is opened by the first of these that detects its content, regardless of its suffix."""
IMAGE_SUFFIXES = frozenset(suffix for kind in SOURCES for suffix in kind.suffixes) - VideoSource.suffixes
"""Videos are left out, since one that lies beside training images is not part of the data unless labels name it."""

_SYSTEM_FOLDERS = frozenset({"__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information"})


def is_tiff(path: str | Path) -> bool:
    """Return whether the path has the suffix of a TIFF."""
    return Path(path).suffix.lower() in TiffSource.suffixes


def is_array_file(path: Path) -> bool:
    """Return whether the path has the suffix of a NumPy or MATLAB file, which often holds other data than images."""
    return path.suffix.lower() in ArraySource.suffixes


def is_image(path: str | Path) -> bool:
    """Return whether the path has an image's suffix and is not a hidden file left by an operating system.

    A NumPy or MATLAB file must also hold an array that could be an image.
    """
    path = path if isinstance(path, Path) else Path(path)
    suffix = path.suffix.lower()
    if suffix not in IMAGE_SUFFIXES or path.name.startswith(".") or "__MACOSX" in path.parts:
        return False
    if suffix in ArraySource.suffixes and path.is_file():
        stat = path.stat()
        return _has_image(path, stat.st_ino, stat.st_mtime_ns, stat.st_size)
    return True


@lru_cache(1 << 16)
def _has_image(path: Path, *version: int) -> bool:
    try:
        return open_source(path).has_image()
    except InputError:
        return False


def explain_unreadable(path: Path) -> InputError | None:
    """Return the reason why a video or a pickled array is not among the images, or None for any other file."""
    if is_video(path):
        remedy = "Label it in SLEAP, or save some of its frames as images and label those."
        return InputError("this is a video, and no labels for its frames were found", remedy, path)
    if is_array_file(path):
        try:
            open_source(path).refs()
        except InputError as error:
            return error if isinstance(error, PickleError) else None
    return None


def _is_store(folder: Path) -> bool:
    return folder.name.lower().endswith(".zarr") and OmeZarrSource.detect(folder, b"")


def list_files(folder: str | Path) -> Iterator[Path]:
    """Yield every file below a folder that is not hidden. Links are followed, unless they would form a loop.

    A Zarr store is yielded like one file.
    """
    pending = [(Path(folder), frozenset[Path]())]
    while pending:
        current, ancestors = pending.pop()
        if _is_store(current):
            yield current
            continue
        resolved = current.resolve()
        if any(ancestor.is_relative_to(resolved) for ancestor in ancestors):
            continue
        try:
            entries = list(os.scandir(current))
        except OSError as error:
            if current.name == "lost+found":
                continue
            raise InputError(f"cannot be listed ({error.strerror})", "Give a folder you can read.", current) from error
        for entry in entries:
            if entry.name.startswith(".") or entry.name in _SYSTEM_FOLDERS:
                continue
            # `entry.is_dir` is faster, but it raises for a link that points to itself.
            is_folder = os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()  # noqa: PTH112
            if is_folder:
                pending.append((current / entry.name, ancestors | {resolved}))
            else:
                yield current / entry.name


def list_images(folder: str | Path) -> list[Path]:
    """List every image file below a folder, sorted. NumPy and MATLAB files count only if there is no other."""
    images = sorted(filter(is_image, list_files(folder)), key=lambda path: path.parts)
    return [path for path in images if not is_array_file(path)] or images


def open_source(path: str | Path, axes: str | None = None, band_files: Sequence[Path] = ()) -> Source:
    """Return the source for a file, chosen by its content, or for all `band_files`. Only the first bytes are read."""
    if len(band_files) > 1:
        members = [open_source(file, axes) for file in band_files]
        # Each file of an OME-TIFF set already reads its other bands from the rest.
        is_linked = ".ome." in members[0].path.name.lower() and set(band_files) <= set(members[0].list_files())
        return members[0] if is_linked else BandFilesSource(members)
    path, head = path if isinstance(path, Path) else Path(path), b""
    with report_read_errors(path):
        if path.is_file() or not path.exists():
            with path.open("rb", buffering=0) as file:
                head = file.read(HEAD_BYTES)
    for kind in SOURCES:
        if kind.detect(path, head):
            return kind(path, axes, head)
    if not path.is_file():
        raise InputError("this is not a file", "Give an image file.", path)
    if not head:
        raise InputError("the file is empty", "Copy or export it again, or remove it.", path)
    *names, last = (name for kind in SOURCES for name in kind.format_names)
    cause = f"this is not a {', '.join(names)} or {last} file"
    raise InputError(cause, "Export it in one of those formats, or remove it.", path)


def list_refs(
    path: str | Path, axes: str | None = None, band_files: Sequence[Path] = (), *, bands: int | None = None
) -> Sequence[ImageRef]:
    """List the images in a file by series, time and depth. Raise UndeclaredAxesError if its pages are in doubt.

    `bands` is the band count of the model that will read them. It settles that as many undeclared pages are bands.
    """
    source = open_source(path, axes, band_files)
    if axes is None and bands is not None and len(source.arrays) == 1 and len(band_files) < 2:
        array = source.arrays[0].squeeze()
        if array.bands == bands and array.count("PTZ") == 1:
            return [ImageRef(source.path)]
        # ImageJ calls the pages of any plain stack slices. Only a grey or an RGB model could read them one by one.
        if array.letters == "ZYX" and array.count("Z") == bands != 3:
            return open_source(path, "CYX").refs()
    return source.refs()


def as_ref(image: ImageRef | str | Path) -> ImageRef:
    """Return a reference unchanged, and turn a path into the reference to the file's only image."""
    if isinstance(image, ImageRef):
        return image
    return ImageRef(image if isinstance(image, Path) else Path(image))


def open_stored(image: ImageRef | Path) -> StoredImage:
    """Open an image without applying its palette or orientation, as masks need."""
    ref = as_ref(image)
    return open_source(ref.path, ref.axes, ref.band_files).open_stored(ref)


def open_raster(image: ImageRef | Path) -> Raster:
    """Open an image as a viewer displays it, at its stored bit depth. A large image is read by window."""
    ref = as_ref(image)
    return open_source(ref.path, ref.axes, ref.band_files).open(ref)


def as_raster(image: ImageRef | Path | str | np.ndarray | Image.Image | Raster) -> Raster:
    """Make a raster of a file, a PIL image, or an array of shape (H, W), (H, W, bands) or (bands, H, W)."""
    if isinstance(image, Raster):
        return image
    if isinstance(image, ImageRef):
        return open_raster(image)
    if isinstance(image, str | os.PathLike):
        return open_raster(Path(image).expanduser())
    if isinstance(image, Image.Image):
        name = getattr(image, "filename", "") or "the PIL image"
        check_shape((image.height, image.width), 1, name)
        with report_read_errors(name):
            return load_if_small(from_pillow(image).render())
    if not hasattr(image, "__array__"):
        raise InputError(f"a {type(image).__name__} is not an image", "Give a path, a NumPy array or a PIL image.")
    return _wrap_array(np.asarray(image))


def split_array(pixels: np.ndarray, axes: str) -> list[tuple[int | None, int | None, Raster]]:
    """List (t, z, raster) for each plane of an array with `axes`, such as TYX. The pixels are not copied."""
    letters = parse_axes(axes)
    if pixels.dtype.kind not in "buif" or len(letters) != pixels.ndim:
        cause = f"the axes {letters} do not fit an array of shape {pixels.shape} and type {pixels.dtype}"
        raise InputError(cause, "Pass a numeric array, and one letter for each of its axes, in order.")
    named = Axes(letters, pixels.shape)
    check_shape((named.count("Y"), named.count("X")), named.bands * min(named.count("TZ"), 1), "the array")
    return [
        (t, z, PlaneRaster(pixels, named, named.select(Plane(0, t, z)), "the array")) for _, t, z in named.list_planes()
    ]


def _wrap_array(pixels: np.ndarray) -> Raster:
    if pixels.ndim not in (2, 3) or pixels.dtype.kind not in "buif":
        cause = f"an array of shape {pixels.shape} and type {pixels.dtype} is not an image"
        raise InputError(cause, "Pass one numeric array of shape (height, width) or (height, width, bands).")
    if pixels.ndim == 3 and pixels.shape[2] > 4 and pixels.shape[0] < pixels.shape[2]:
        first, middle, last = pixels.shape
        last_may_be_width = last > 16 or first <= middle <= last  # False for a thin image such as (2, 500, 8).
        first_may_be_bands = first <= 16 or 2 * first < min(middle, last)  # False for a cube such as (145, 145, 200).
        if last_may_be_width and first_may_be_bands:
            pixels = pixels.transpose(1, 2, 0)
    pixels = np.atleast_3d(pixels * np.uint8(255) if pixels.dtype.kind == "b" else pixels)
    check_shape(pixels.shape[:2], pixels.shape[2], "the array")
    pixels = np.ascontiguousarray(pixels, pixels.dtype.newbyteorder("="))
    return ArrayRaster(pixels, has_alpha=pixels.shape[2] in (2, 4))
