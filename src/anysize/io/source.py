"""The interface to image files: a `Source` contains images, and an `ImageRef` identifies one.

A new kind of source is a subclass of `Source` in its own file, and an entry of `SOURCES` in `anysize.io.open`.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import ClassVar, NamedTuple

import numpy as np
import psutil

from anysize.errors import InputError
from anysize.geometry import Size, describe
from anysize.io.views import MappedRaster, MaskedRaster, apply_orientation, load_if_small
from anysize.structures.raster import Georeference, Raster, Spacing

MAX_BANDS = 1024
MAX_PIXELS = 1 << 40
MAX_DECODED_BYTES = 1 << 34
"""The limit on what is decoded in one piece: a picture that cannot be streamed, or one strip or tile of a TIFF."""
_ALWAYS_FITS_BYTES = 1 << 27


class ImageRef(NamedTuple):
    """Identifies one two-dimensional image. It is hashable, and it is the only key under which images are cached."""

    path: Path
    series: int = 0
    """The index of the series, in a file with several unrelated images."""
    t: int | None = None
    """The index of the time point, or None if the source has no time axis."""
    z: int | None = None
    """The index of the slice, or None if the source has no depth axis."""
    axes: str | None = None
    """The axes that the user gave in place of the file's, such as `ZYX`. `t` and `z` count along them."""
    band_files: tuple[Path, ...] = ()
    """All files of an image whose bands are separate files, in band order. `path` is the first."""


@dataclass(frozen=True, eq=False)
class StoredImage:
    """An image's raw pixel values, which masks need, and the metadata for displaying it."""

    raster: Raster
    """One-bit pixels are read as 0 and 255."""
    palette: np.ndarray | None = None
    """The (N, 3) uint8 colours, if the raster contains palette indices."""
    orientation: int = 1
    """The EXIF orientation, where 1 is upright."""
    lossy: bool = False
    white_is_zero: bool = False
    mask: Raster | None = None
    """GDAL's mask band, which is 0 where the image has no data."""

    def render(self) -> Raster:
        """Return the image as a viewer displays it, with its palette, mask band and orientation applied."""
        raster = self.raster if self.palette is None else _apply_palette(self.raster, self.palette)
        if self.white_is_zero:
            raster = MappedRaster(raster, np.invert, None if raster.nodata is None else 255 - raster.nodata)
        if self.mask is not None:
            raster = MaskedRaster(raster, self.mask)
        return apply_orientation(raster, self.orientation)


def _apply_palette(indices: Raster, palette: np.ndarray) -> Raster:
    """Look up each pixel's colour. The result has one band if the palette is grey, and three otherwise."""
    table: np.ndarray = np.zeros((max(len(palette), 256), 3), np.uint8)
    table[: len(palette)] = palette
    if (table == table[:, :1]).all():
        table = table[:, :1]
    if indices.nodata is not None:
        # Valid pixels may have the same colour as the nodata entry, so that entry becomes NaN.
        table = np.where(np.arange(len(table))[:, None] == indices.nodata, np.float32("nan"), table)
    return MappedRaster(indices, lambda pixels: table.take(pixels[:, :, 0], axis=0, mode="clip"))


class Source(ABC):
    """A file that contains images. The constructor reads nothing, and metadata is read on first use."""

    suffixes: ClassVar[frozenset[str]]
    """The lower-case suffixes by which files of this kind are found in a folder."""
    format_names: ClassVar[tuple[str, ...]]
    """The names of its file formats, for messages."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @staticmethod
    @abstractmethod
    def detect(path: Path, head: bytes) -> bool:
        """Return whether the content is of this kind. `head` is a file's first 32 bytes, and empty for a folder."""

    @abstractmethod
    def _read(self, ref: ImageRef) -> StoredImage:
        """Open one of `refs()`. Any exception is reported as damage to the file."""

    def refs(self) -> Sequence[ImageRef]:
        """List the images in the source, in order."""
        return [ImageRef(self.path)]

    def open_stored(self, ref: ImageRef) -> StoredImage:
        """Open an image without applying its palette or orientation."""
        if ref not in self.refs():
            cause = f"the file has no image with series={ref.series}, t={ref.t} and z={ref.z}"
            raise InputError(cause, "Choose one of the images that it contains.", self.path)
        with report_read_errors(self.path):
            return self._read(ref)

    def open(self, ref: ImageRef) -> Raster:
        """Open an image as a viewer displays it, at its stored bit depth. A large image is read by window."""
        return load_if_small(self.open_stored(ref).render())

    @cached_property
    def bands(self) -> tuple[str | None, ...]:
        """The name of each band of an opened image, or None for a band that the file does not name."""
        return (None,) * self.open_stored(self.refs()[0]).render().channels

    @cached_property
    def georeference(self) -> Georeference | None:
        """The position of the images on a map, if the file declares it."""
        return None

    @cached_property
    def spacing(self) -> Spacing | None:
        """The physical size of a pixel, if the file declares it. A print resolution (DPI) does not count."""
        return None


def check_shape(size: Size, bands: int, name: str | Path) -> None:
    """Raise InputError if an image is empty or has too many bands or pixels."""
    if min(*size, bands) < 1:
        raise InputError("the image has no pixels", "Give an image of at least 1x1.", name)
    if bands > MAX_BANDS:
        remedy = "If it is a stack of images, save each as a separate file."
        raise InputError(f"the image has {bands} bands, and the limit is {MAX_BANDS}", remedy, name)
    if size[0] * size[1] > MAX_PIXELS:
        cause = f"the image is {describe(size)}, and the limit is {MAX_PIXELS:,} pixels"
        raise InputError(cause, "Cut it into parts.", name)


def check_fits(decoded_bytes: int, path: Path) -> None:
    """Raise InputError if free memory is too small to decode this many bytes, which needs about twice as many."""
    if decoded_bytes <= _ALWAYS_FITS_BYTES:
        return
    limit = min(MAX_DECODED_BYTES, psutil.virtual_memory().available // 2)
    if decoded_bytes > limit:
        cause = f"it must be decoded in one piece of {decoded_bytes / 1e9:.1f} GB, and {limit / 1e9:.1f} GB is allowed"
        remedy = "Save it as a tiled TIFF, which is read by window: gdal_translate -co TILED=YES IN OUT.tif"
        raise InputError(cause, remedy, path)


@contextmanager
def report_read_errors(path: str | Path) -> Iterator[None]:
    """Turn any exception into an InputError, because decoders raise all kinds of exceptions on damaged files."""
    try:
        yield
    except InputError:
        raise
    except FileNotFoundError as error:
        raise InputError("there is no such file", "Check the path.", path) from error
    except (PermissionError, IsADirectoryError) as error:
        raise InputError(f"cannot be opened ({error.strerror})", "Give a file that you can read.", path) from error
    except Exception as error:
        cause = f"the image is damaged, cut short or of an unsupported kind ({str(error) or type(error).__name__})"
        raise InputError(cause, "Copy or export it again, or remove it.", path) from error
