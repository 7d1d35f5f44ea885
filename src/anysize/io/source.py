"""The interface to image files: a `Source` contains images, and an `ImageRef` identifies one.

A new kind of source is a subclass of `Source` in its own file, and an entry of `SOURCES` in `anysize.io.open`.
"""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np
import psutil

from anysize.errors import InputError
from anysize.geometry import Size, Window, describe
from anysize.io.axes import Axes, Index, Plane, parse_axes
from anysize.io.views import MappedRaster, MaskedRaster, apply_orientation, load_if_small
from anysize.structures.raster import Georeference, Quantity, Raster, Spacing

T = TypeVar("T")

MAX_BANDS = 1024
MAX_PIXELS = 1 << 40
MAX_DECODED_BYTES = 1 << 34
"""The limit on what is decoded in one piece: a picture that cannot be streamed, or one strip or tile of a TIFF."""
HEAD_BYTES = 4096
_ALWAYS_FITS_BYTES = 1 << 27
_SLIDE_PHOTOGRAPH = re.compile(r"(^|[ _-])(label|macro|overview|thumbnail|preview)( image)?$", re.IGNORECASE)


class lazy_property(cached_property[T]):
    """A `cached_property` without Python 3.11's lock, which would let only one thread open a file at a time."""

    def __init__(self, function: Callable[[Any], T]) -> None:
        super().__init__(function)
        self.lock = nullcontext()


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
    is_colour: bool = False
    """Whether the file declares its bands as red, green and blue."""

    def render(self) -> Raster:
        """Return the image as a viewer displays it, with its palette, mask band and orientation applied."""
        raster = self.raster if self.palette is None else _apply_palette(self.raster, self.palette)
        if self.white_is_zero:
            raster = MappedRaster(raster, np.invert, None if raster.nodata is None else 255 - raster.nodata)
        if self.mask is not None:
            raster = MaskedRaster(raster, self.mask)
        raster = apply_orientation(raster, self.orientation)
        raster.band_names = raster.band_names if any(raster.band_names) else ()
        return raster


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


class PlaneRaster(Raster):
    """One plane of any array that NumPy's slices can read, such as a Zarr array. Booleans are read as 0 and 255."""

    def __init__(self, array: Any, axes: Axes, index: Index, name: str | Path) -> None:
        self._array, self._axes, self._index, self._name = array, axes, index, name
        self.size, self.channels = (axes.count("Y"), axes.count("X")), axes.bands
        self.dtype = np.dtype(np.uint8) if array.dtype.kind == "b" else array.dtype.newbyteorder("=")
        check_shape(self.size, self.channels, name)

    def read(self, window: Window | None = None) -> np.ndarray:
        index, letters = list(self._index), self._axes.letters
        index[letters.index("Y")], index[letters.index("X")] = (window or Window.of(self.size)).slices
        with report_read_errors(self._name):
            pixels = self._axes.arrange(np.asarray(self._array[tuple(index)]))
            return np.ascontiguousarray(pixels * np.uint8(255) if pixels.dtype.kind == "b" else pixels, self.dtype)


class StackedBands(Raster):
    """The bands of several rasters of one size. If these differ in nodata value, it is read as NaN."""

    def __init__(self, parts: Sequence[Raster], names: Sequence[str | None]) -> None:
        self._parts = parts
        self.size, self.channels = parts[0].size, sum(part.channels for part in parts)
        self.dtype = np.result_type(*(part.dtype for part in parts))
        self._needs_nan = len({str(part.nodata) for part in parts}) > 1
        if self._needs_nan:
            self.dtype = np.result_type(self.dtype, np.float32)
        self.nodata = None if self._needs_nan else parts[0].nodata
        self.band_names = tuple(
            name if name is None or part.channels == 1 else f"{name}_{band + 1}"
            for part, name in zip(parts, names, strict=True)
            for band in range(part.channels)
        )
        if any(part.value_scale for part in parts):
            self.value_scale = tuple(pair for part in parts for pair in part.value_scale or [(1, 0)] * part.channels)

    def read(self, window: Window | None = None) -> np.ndarray:
        pixels, first = np.empty((*(window or Window.of(self.size)).size, self.channels), self.dtype), 0
        for part in self._parts:
            bands = pixels[:, :, first : first + part.channels]
            bands[:] = values = part.read(window)
            if self._needs_nan:
                bands[~part.valid(values)] = np.nan
            first += part.channels
        return pixels

    @property
    def memory_bytes(self) -> int:
        return sum(part.memory_bytes for part in self._parts)

    @property
    def decode_bytes(self) -> int:
        return max(part.decode_bytes for part in self._parts)


class Source(ABC):
    """A file that contains images. The constructor reads nothing, and metadata is read on first use."""

    suffixes: ClassVar[frozenset[str]]
    """The lower-case suffixes by which files of this kind are found in a folder."""
    format_names: ClassVar[tuple[str, ...]]
    """The names of its file formats, for messages."""

    def __init__(self, path: Path, axes: str | None = None, head: bytes = b"") -> None:
        self.path, self.head = path, head
        self.axes = None if axes is None else parse_axes(axes)
        """The axes that the user gave in place of the file's."""

    @staticmethod
    @abstractmethod
    def detect(path: Path, head: bytes) -> bool:
        """Return whether the content is of this kind. `head` is a file's first 4 KB, and empty for a folder."""

    @abstractmethod
    def _read_axes(self) -> Sequence[Axes]:
        """Return the axes of each array in the file, as the file declares them."""

    @abstractmethod
    def _read(self, array: int, plane: Plane) -> StoredImage:
        """Open a plane of one of `arrays`. Any exception is reported as damage to the file."""

    def has_image(self) -> bool:
        """Return whether the file holds an image. Only general-purpose formats, such as MATLAB's, may hold none."""
        return True

    @lazy_property
    def arrays(self) -> list[Axes]:
        """The axes by which each array in the file is read. A still picture gives a placeholder of one pixel."""
        with report_read_errors(self.path):
            return [axes.resolve(self.axes, self.path) for axes in self._read_axes()]

    def refs(self) -> Sequence[ImageRef]:
        """List the images by series, time and depth. Raise UndeclaredAxesError if pages may be bands or planes."""
        for axes in self.arrays:
            axes.check_declared(self.path)
        return self._list_planes()

    def _list_planes(self) -> Sequence[ImageRef]:
        refs, first_series = [], 0
        for axes in self.arrays:
            override = None if axes.is_one_picture else self.axes
            refs += [ImageRef(self.path, first_series + series, t, z, override) for series, t, z in axes.list_planes()]
            first_series += axes.count("P")
        return refs

    def open_stored(self, ref: ImageRef) -> StoredImage:
        """Open an image without applying its palette or orientation. Undeclared pages are read as its bands."""
        position = ref.series
        for array, axes in enumerate(self.arrays):
            positions = axes.count("P") if "P" in axes.letters else 1
            if 0 <= position < positions and axes.has_plane(ref.t, ref.z):
                with report_read_errors(self.path):
                    return self._read(array, Plane(position, ref.t, ref.z))
            position -= positions
        if (ref.series, ref.t, ref.z) == (0, None, None):
            cause = f"the file is a stack of {self.arrays[0].count('TZ')} planes, where a single image is needed"
            raise InputError(cause, "Save each plane as a separate file.", self.path)
        cause = f"the file has no image with series={ref.series}, t={ref.t} and z={ref.z}"
        raise InputError(cause, "Choose one of the images that it contains.", self.path)

    def open(self, ref: ImageRef) -> Raster:
        """Open an image as a viewer displays it, at its stored bit depth. A large image is read by window."""
        return load_if_small(self.open_stored(ref).render())

    def list_files(self) -> list[Path]:
        """List every file whose content decides the images: the file itself, and then those that it depends on."""
        return [self.path]

    @lazy_property
    def _first_image(self) -> Raster:
        return self.open_stored(self._list_planes()[0]).render()

    @property
    def bands(self) -> tuple[str | None, ...]:
        """The name of each band of the first image, or None for a band that the file does not name."""
        return self._first_image.band_names or (None,) * self._first_image.channels

    @property
    def georeference(self) -> Georeference | None:
        """The position of the first image on a map, if the file declares it."""
        return self._first_image.georeference

    @property
    def spacing(self) -> Spacing | None:
        """The physical size of a pixel, if the file declares it. A print resolution (DPI) does not count."""
        return self._first_image.spacing

    @property
    def frame_interval(self) -> Quantity | None:
        """The time between frames, which a file may declare without a pixel size."""
        return None if self.spacing is None else self.spacing.t


def is_slide_photograph(name: str) -> bool:
    """Return whether the name of a series says that it is a slide's label, overview or thumbnail."""
    return _SLIDE_PHOTOGRAPH.search(name) is not None


def check_shape(size: Size, bands: int, name: str | Path) -> None:
    """Raise InputError if an image is empty or has too many bands or pixels."""
    if min(*size, bands) < 1:
        raise InputError("the image has no pixels", "Give an image of at least 1x1.", name)
    if bands > MAX_BANDS:
        remedy = "If it is a stack, pass --axes ZYX for slices or --axes TYX for time points."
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
def report_read_errors(path: str | Path, kind: str = "image") -> Iterator[None]:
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
        cause = f"the {kind} is damaged, cut short or of an unsupported kind ({str(error) or type(error).__name__})"
        raise InputError(cause, "Copy or export it again, or remove it.", path) from error
