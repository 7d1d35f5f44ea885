"""Arrays saved by NumPy (`.npy`, `.npz`) and MATLAB (`.mat`, versions 5 to 7.3), or as text. Nothing is unpickled."""

import math
import os
import re
import zipfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from anysize.errors import InputError
from anysize.geometry import Window
from anysize.io.axes import Axes, Index, Plane, Shape, guess_axes
from anysize.io.disk_copy import PixelLayout, RowChunks, stream_to_disk
from anysize.io.memory import ByteCache
from anysize.io.source import (
    HEAD_BYTES,
    PlaneRaster,
    Source,
    StackedBands,
    StoredImage,
    check_fits,
    lazy_property,
    report_read_errors,
)
from anysize.io.text import read_head, read_text
from anysize.io.views import RasterView
from anysize.structures.raster import ArrayRaster, Raster

_MIN_SIDE = 8
"""A narrower array, such as a list of centroids or boxes, is a table and not an image."""
_IMAGE_NAME = re.compile(r"(.*[._])?(image|img|im|raw|volume|vol)s?", re.IGNORECASE)
_MATLAB_TYPES = {"double": "f8", "single": "f4", "logical": "u1"} | {
    f"{kind}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)
}

TEXT_SUFFIXES = frozenset({".txt", ".csv", ".tsv"})
"""Such files are seldom matrices, so they are not listed as images. They are opened only as the masks of images."""
_NUMBERS = re.compile(rb"(\xef\xbb\xbf)?(#.*\n)*\s*-?\d[-+\d.eE,;\s]{100,}")

_MAX_COPIED_BYTES = 1 << 33

# A compressed stack can only be loaded whole, so its planes are copied to disk once.
_stacks: ByteCache[Raster] = ByteCache(_MAX_COPIED_BYTES, lambda copy: copy.nbytes)


class PickleError(InputError):
    """A file holds pickled Python objects."""


class _Variable(NamedTuple):
    name: str
    axes: Axes
    dtype: np.dtype
    read: Callable[[Index], np.ndarray]
    is_windowed: bool = True
    """Whether a part can be read without loading the whole array."""


class _LazyArray:
    def __init__(self, variable: _Variable) -> None:
        self.dtype, self._read = variable.dtype, variable.read

    def __getitem__(self, index: Index) -> np.ndarray:
        return self._read(index)


class _Rows(RasterView):
    """The rows of a raster from `top` on."""

    def __init__(self, source: Raster, top: int, height: int) -> None:
        super().__init__(source)
        self._top, self.size = top, (height, source.size[1])

    def read(self, window: Window | None = None) -> np.ndarray:
        window = window or Window.of(self.size)
        return self.source.read(Window(self._top + window.top, window.left, *window.size))


@dataclass(frozen=True, eq=False)
class ImageWithMasks(StoredImage):
    """A file with an image and its labels. `raster` holds the labels, which must never become bands of the image."""

    image: Raster | None = None

    def render(self) -> Raster:
        return StoredImage(self.image or self.raster).render()


class ArraySource(Source):
    """A file of arrays. Several variables of one size are bands, named after the variables."""

    suffixes = frozenset({".npy", ".npz", ".mat"})
    format_names = ("NumPy", "MATLAB")

    @staticmethod
    def detect(path: Path, head: bytes) -> bool:
        is_npz = head.startswith(b"PK\3\4") and (path.suffix.lower() == ".npz" or b".npy" in head)
        return is_npz or _starts_matrix(path, head) or head.startswith((b"\x93NUMPY", b"MATLAB "))

    def has_image(self) -> bool:
        """Return whether the file holds an image, and not only tables, settings or pickles."""
        try:
            with report_read_errors(self.path):
                return any(_is_large_enough(variable.axes) for variable in self._all_variables)
        except PickleError:
            return False
        except InputError:
            # It is reported as damaged when it is opened.
            return True

    @lazy_property
    def _all_variables(self) -> list[_Variable]:
        if _starts_matrix(self.path, self.head):
            return list(_list_text(self.path))
        if self.head.startswith(b"MATLAB "):
            listed = _list_hdf5 if self.head.startswith(b"MATLAB 7.3") else _list_matlab
        else:
            listed = _list_npz if self.head.startswith(b"PK") else _list_npy
        return list(listed(self.path))

    @lazy_property
    def _variables(self) -> list[_Variable]:
        """The variables of the largest height and width, beginning with those whose names say that they are images."""
        variables = [variable for variable in self._all_variables if _is_large_enough(variable.axes)]
        variables = variables or self._all_variables
        if not variables:
            cause = "the file holds no array of numbers with a height and a width"
            raise InputError(cause, "Save the image or mask in it as such an array.", self.path)
        largest = max(variables, key=lambda variable: variable.axes.count("YX"))
        kept = [variable for variable in variables if _get_size(variable.axes) == _get_size(largest.axes)]
        return sorted(kept, key=lambda variable: not _IMAGE_NAME.fullmatch(variable.name))

    def _read_axes(self) -> list[Axes]:
        return [self._variables[0].axes]

    def _read(self, array: int, plane: Plane) -> StoredImage:
        images = [variable for variable in self._variables if _IMAGE_NAME.fullmatch(variable.name)]
        others = self._variables[len(images) :]
        if images and others:
            return ImageWithMasks(self._open_bands(others, plane), image=self._open_bands(images, plane))
        return StoredImage(self._open_bands(self._variables, plane))

    def _open_bands(self, variables: list[_Variable], plane: Plane) -> Raster:
        parts = []
        for variable in variables:
            axes = variable.axes.resolve(self.axes, self.path)
            if any(axes.count(letter) != self.arrays[0].count(letter) for letter in "PTZYX"):
                cause = f"its variables {self._variables[0].name} and {variable.name} have different numbers of planes"
                raise InputError(cause, "Save each of them in a separate file.", self.path)
            parts.append(_open_plane(self.path, variable, axes, plane))
        if len(self._variables) == 1:
            return parts[0]
        return StackedBands(parts, [variable.name if len(variables) > 1 else None for variable in variables])


def _open_plane(path: Path, variable: _Variable, axes: Axes, plane: Plane) -> Raster:
    raster = PlaneRaster(_LazyArray(variable), axes, axes.select(plane), path)
    if variable.is_windowed:
        return raster
    nbytes, planes = math.prod(axes.shape) * variable.dtype.itemsize, axes.count("TZ")
    check_fits(nbytes, path)
    if planes == 1:
        return ArrayRaster(raster.read())

    def stream_planes() -> RowChunks:
        array = variable.read((slice(None),) * len(axes.shape))
        for other in axes.list_planes():
            yield PlaneRaster(array, axes, axes.select(other), path).read()

    def copy_planes() -> Raster:
        layout = PixelLayout((planes * height, width), raster.channels, raster.dtype)
        if (copy := stream_to_disk(layout, path, stream_planes, nbytes)) is None:
            raise InputError("the disk is too full to hold its planes", "Free some space.", path)
        return copy

    (height, width), stat = raster.size, path.stat()
    key = os.getpid(), path.absolute(), variable.name, axes, stat.st_ino, stat.st_mtime_ns, stat.st_size
    return _Rows(_stacks.get(key, copy_planes), ((plane.t or 0) * axes.count("Z") + (plane.z or 0)) * height, height)


def _get_size(axes: Axes) -> tuple[int, int]:
    return axes.count("Y"), axes.count("X")


def _is_large_enough(axes: Axes) -> bool:
    return min(_get_size(axes)) >= _MIN_SIDE


def _is_numeric(shape: Shape, dtype: np.dtype) -> bool:
    return len(shape) >= 2 and dtype.kind in "buif"


def _read_header(file: IO[bytes]) -> tuple[Shape, np.dtype]:
    is_first_version = np.lib.format.read_magic(file) == (1, 0)
    read = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
    shape, _, dtype = read(file)
    return shape, dtype


def _refuse_pickle(path: Path) -> PickleError:
    cause = "the file holds pickled Python objects, which are never loaded because that can run any code"
    if path.name.endswith("_seg.npy"):
        remedy = "Export the masks from Cellpose: File > Save masks as PNG/tif, or its option --save_tif."
    else:
        remedy = "Where the file was made, save the image or mask alone as an array of numbers, with numpy.save."
    return PickleError(cause, remedy, path)


def _starts_matrix(path: Path, head: bytes) -> bool:
    return path.suffix.lower() in TEXT_SUFFIXES and _NUMBERS.fullmatch(head) is not None


def is_text_matrix(path: Path) -> bool:
    """Return whether a text file starts with numbers and nothing else."""
    return _starts_matrix(path, read_head(path, HEAD_BYTES))


def _list_text(path: Path) -> Iterator[_Variable]:
    """Read a line for each row, or else a line with the width and the height and then all values, row by row."""
    text = read_text(path).replace(",", " ").replace(";", " ")
    lines = [line for line in text.splitlines() if line.strip() and not line.startswith("#")]
    try:
        if len(first := lines[0].split()) == 2:
            matrix = np.loadtxt(lines[1:]).reshape(int(first[1]), int(first[0]))
        else:
            matrix = np.loadtxt(lines, ndmin=2)
    except ValueError as error:
        cause = "its numbers do not form a matrix with rows of equal length"
        raise InputError(cause, "Save the mask again, with a line for each row of pixels.", path) from error
    if np.abs(matrix).max() < 2**31 and (matrix == matrix.round()).all():
        matrix = matrix.astype(np.int32 if matrix.min() < 0 else np.min_scalar_type(int(matrix.max())))
    yield _Variable("", guess_axes(matrix.shape), matrix.dtype, matrix.__getitem__, is_windowed=False)


def _list_npy(path: Path) -> Iterator[_Variable]:
    with path.open("rb") as file:
        shape, dtype = _read_header(file)
    if dtype.hasobject:
        raise _refuse_pickle(path)
    if _is_numeric(shape, dtype):
        # The file is mapped only while it is read, because touched pages count as memory of this process.
        yield _Variable("", guess_axes(shape), dtype, lambda index: np.array(np.load(path, mmap_mode="r")[index]))


def _list_npz(path: Path) -> Iterator[_Variable]:
    def read(name: str, index: Index) -> np.ndarray:
        with np.load(path, allow_pickle=False) as arrays:
            return arrays[name][index]

    headers = {}
    with zipfile.ZipFile(path) as archive:
        for member in archive.namelist():
            if member.endswith(".npy"):
                with archive.open(member) as file:
                    headers[member.removesuffix(".npy")] = _read_header(file)
    numeric = {name: header for name, header in headers.items() if _is_numeric(*header)}
    if not numeric and any(dtype.hasobject for _, dtype in headers.values()):
        raise _refuse_pickle(path)
    for name, (shape, dtype) in numeric.items():
        yield _Variable(name, guess_axes(shape), dtype, partial(read, name), is_windowed=False)


def _name_matlab_axes(shape: Shape) -> Axes:
    """MATLAB puts the height and the width first, and up to four colours after them."""
    colour = "C" if len(shape) > 2 and shape[2] <= 4 else ""
    return Axes(("YX" + colour).ljust(len(shape), "Q"), shape)


def _list_matlab(path: Path) -> Iterator[_Variable]:
    from scipy.io import loadmat, whosmat

    def read(name: str, index: Index) -> np.ndarray:
        value = loadmat(path, variable_names=[name])[name]
        if np.iscomplexobj(value):
            raise InputError("its samples are not real numbers", "Save it with integer or float bands.", path)
        return value[index]

    for name, shape, kind in whosmat(path):
        if kind in _MATLAB_TYPES:
            dtype = np.dtype(_MATLAB_TYPES[kind])
            yield _Variable(name, _name_matlab_axes(shape), dtype, partial(read, name), is_windowed=False)
        elif kind in ("struct", "cell"):
            yield from _list_fields(name, loadmat(path, variable_names=[name], simplify_cells=True)[name])


def _list_fields(name: str, value: Any) -> Iterator[_Variable]:
    """Yield the arrays within a struct or a cell array, named like `GTinst.Segmentation` or `groundTruth.1`."""
    if isinstance(value, dict):
        for key, field in value.items():
            yield from _list_fields(f"{name}.{key}", field)
    elif isinstance(value, list) or (isinstance(value, np.ndarray) and value.dtype.hasobject):
        for number, cell in enumerate(value if isinstance(value, list) else value.ravel(), 1):
            yield from _list_fields(f"{name}.{number}", cell)
    elif isinstance(value, np.ndarray) and _is_numeric(value.shape, value.dtype):
        yield _Variable(name, _name_matlab_axes(value.shape), value.dtype, value.__getitem__)


def _list_hdf5(path: Path) -> Iterator[_Variable]:
    import h5py

    def read(name: str, index: Index) -> np.ndarray:
        # MATLAB stores its arrays by column, so HDF5 sees the axes in reverse.
        with h5py.File(path, "r") as file:
            return file[name][index[::-1]].T

    def visit(name: str, item: Any) -> None:
        # External and virtual datasets would read other files.
        is_stored = isinstance(item, h5py.Dataset) and not (item.external or item.is_virtual)
        if is_stored and _is_numeric(item.shape, item.dtype) and item.attrs.get("MATLAB_class") != b"char":
            axes = _name_matlab_axes(item.shape[::-1])
            variables.append(_Variable(name.replace("/", "."), axes, item.dtype, partial(read, name)))

    variables: list[_Variable] = []
    with h5py.File(path, "r") as file:
        file.visititems(visit)
    yield from variables
