"""Which pages of a TIFF are images, and how they are arranged along its axes."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from anysize.errors import InputError
from anysize.io.axes import Axes, Index, guess_axes
from anysize.io.source import check_fits, check_shape, is_slide_photograph
from anysize.io.tiff_pixels import SegmentedTiff, UncompressedTiff, find_page_file
from anysize.structures.raster import ArrayRaster, Raster

_SLIDE_KINDS = ("svs", "ndpi", "scn", "bif", "qpi", "philips")
_UNDECLARED_KINDS = ("generic", "uniform", "shaped")
_MANY_PAGES = 64
_LETTERS = {letter: letter for letter in "TZCYXSQ"} | {"I": "Q", "E": "C", "H": "C"}
"""tifffile's letters: I is a sequence, E a wavelength and H a lifetime. The rest are tiles, angles and the like."""


@dataclass(frozen=True, eq=False)
class TiffArray:
    """An array that is stored in pages of one shape. It can be read after tifffile has closed the file.

    A layer is one (H, W, samples) block: a page, or one band of a page that stores its bands separately.
    """

    path: Path
    axes: Axes
    keyframe: Any
    layers: np.ndarray
    """The number of each layer of the array, in row-major order."""
    offset: int | None
    """Where the first layer begins, if all are uncompressed and follow each other."""
    pages: list[Any]
    """The pages, if there is no `offset`. A page is None if its file is missing."""

    def open_plane(self, axes: Axes, index: Index, nodata: float | None) -> Raster:
        """Open the plane that `index` takes from the array, when the array is read as having `axes`."""
        height, width, samples = self.keyframe.shaped[2:]
        size = axes.count("Y"), axes.count("X")
        check_shape(size, axes.bands, self.path)
        if axes.letters in ("YX", "YXS") and size == (height, width):
            return self._open_layers([0], nodata)
        # The axes before `split` count layers, and the others lie within a layer.
        split = next(axis for axis in range(len(index) + 1) if math.prod(axes.shape[:axis]) == len(self.layers))
        layers = self.layers.reshape(axes.shape[:split])[index[:split]]
        within = Axes(axes.letters[split:], axes.shape[split:]).squeeze().letters
        if size == (height, width) and re.fullmatch("YX[CSQ]?", within):
            return self._open_layers(layers.ravel().tolist(), nodata)
        # tifffile saves an (H, W, bands) array as H pages of W rows, unless it interprets the bands as RGB.
        if self.offset is not None and re.fullmatch("[PTZ]*YX[CSQ]", axes.squeeze().letters):
            start = self._locate(int(layers.flat[0]))
            return UncompressedTiff(self.path, [start], (*size, axes.bands), self._stored_dtype)
        check_fits(layers.size * height * width * samples * self.keyframe.dtype.itemsize, self.path)
        pixels = self._open_layers(layers.ravel().tolist(), nodata).read().reshape(height, width, -1, samples)
        block = np.moveaxis(pixels, 2, 0).reshape(*layers.shape, *axes.shape[split:])
        return ArrayRaster(np.ascontiguousarray(axes.arrange(block[..., *index[split:]])))

    def list_files(self) -> list[Path]:
        """List the files that hold its pages. An OME-TIFF may have one for each band."""
        pages = [self.pages[layer // self.keyframe.shaped[0]] for layer in self.layers] if self.pages else []
        one_per_file = {id(page.parent): page for page in pages if page is not None}
        files = [find_page_file(page, self.path) for page in one_per_file.values()]
        return [self.path.with_name(file.name) if file.parent.samefile(self.path.parent) else file for file in files]

    @property
    def _stored_dtype(self) -> np.dtype:
        return self.keyframe.dtype.newbyteorder(self.keyframe.parent.byteorder)

    def _locate(self, layer: int) -> int:
        return (self.offset or 0) + layer * math.prod(self.keyframe.shaped[2:]) * self.keyframe.dtype.itemsize

    def _open_layers(self, layers: list[int], nodata: float | None) -> Raster:
        if self.offset is not None:
            offsets = [self._locate(layer) for layer in layers]
            return UncompressedTiff(self.path, offsets, self.keyframe.shaped[2:], self._stored_dtype)
        layers_per_page, depth = self.keyframe.shaped[:2]
        if depth > 1:
            raise InputError("its slices are stored in three-dimensional tiles", "Save it as an OME-TIFF.", self.path)
        parts = [(self.pages[layer // layers_per_page], layer % layers_per_page) for layer in layers]
        if any(page is None for page, _ in parts):
            cause = "some of its bands or planes are in other files, which are missing"
            raise InputError(cause, "Copy them beside it.", self.path)
        return SegmentedTiff(self.path, parts, nodata).choose_reader()


def find_images(tiff: Any) -> list[list[Any]]:
    """List the tifffile series of each image in a file, without labels, thumbnails and pyramid levels.

    An image has several series if a script wrote it page by page.
    """
    # tifffile makes a series of each page that was written alone, and compares every series with every other.
    if tiff.is_shaped and _is_written_by_page(tiff):
        tiff.is_shaped = False
    main = tiff.series[0]
    if main.kind in ("generic", "uniform") and _is_cut_short(tiff, main):
        raise ValueError("the file ends before its last page")
    # A Leica slide begins with a photograph of the whole slide, and some other files with a thumbnail.
    if main.kind == "scn" or main.keyframe.is_reduced or is_slide_photograph(main.name):
        main = max(tiff.series, key=lambda series: series.size)
    if len(tiff.series) == 1 or main.kind in _SLIDE_KINDS:
        return [[main]]
    images = [[main]]
    for series in tiff.series:
        if series is main or _is_preview(series, images[-1][0]):
            continue
        is_page = series.kind in _UNDECLARED_KINDS and series.size == series.keyframe.size
        if is_page and (series.shape, series.dtype) == (main.shape, main.dtype):
            images[0].append(series)
        else:
            images.append([series])
    return images


def _is_written_by_page(tiff: Any) -> bool:
    pages = tiff.pages
    return len(pages) > _MANY_PAGES and pages[1].description == pages.first.description and tiff.is_uniform


def _is_cut_short(tiff: Any, series: Any) -> bool:
    """Return whether pages are missing from a stack, which tifffile would read as a shorter one.

    A description that names more pages is not enough, because a program that saves a single frame may copy it.
    """
    if len(series) == 1 and not (tiff.is_imagej or tiff.is_ome or tiff.is_shaped):
        return False
    file = tiff.filehandle
    file.seek(tiff.pages.next_page_offset)
    has_next_page = any(file.read(tiff.tiff.offsetsize))
    # An ImageJ stack of over 4 GB describes only its first page.
    is_longer_stack = (tiff.imagej_metadata or {}).get("images", 1) > len(series)
    return has_next_page or (is_longer_stack and file.size > (1 << 16) + 2 * series.nbytes)


def _is_preview(series: Any, image: Any) -> bool:
    """Return whether a series is a mask band, a photograph of the slide, or a smaller copy of the image before it."""
    page, full = series.keyframe, image.keyframe
    if page.is_reduced or page.is_mask or is_slide_photograph(series.name):
        return True
    factor = full.imagewidth / max(page.imagewidth, 1)
    has_same_shape = abs(full.imagelength / factor - page.imagelength) <= 1.5
    if series.kind in _UNDECLARED_KINDS:
        return factor > 1.9 and (has_same_shape or (full.is_tiled and not page.is_tiled))
    # Bio-Formats can write the levels of a slide's pyramid as images of their own. Small positions are not tiled.
    return factor > 1.9 and has_same_shape and full.is_tiled


def read_array(path: Path, all_series: list[Any]) -> TiffArray | None:
    """Describe one or more series of the same shape as one array. Return None if other files hold all its pages."""
    series, page = all_series[0], all_series[0].keyframe
    axes = _read_axes(series)
    if len(all_series) > 1:
        axes = Axes("Q" + axes.letters, (len(all_series), *axes.shape))
    layers = np.arange(math.prod(axes.shape) // max(math.prod(page.shaped[2:]), 1))
    is_contiguous = len(all_series) == 1 and page.is_final and page.dtype.kind != "b" and not series.is_multifile
    if is_contiguous and series.dataoffset is not None:
        return TiffArray(path, axes, page, layers, series.dataoffset, [])
    pages = [other for part in all_series for other in part.pages]
    for keyframe in {other.keyframe for other in pages if other is not None}:
        # tifffile builds the decoder on first use, and may need the open file to do so.
        _ = keyframe.decode
    if series.is_multifile:
        is_here = np.array([other is not None and find_page_file(other, path) == path for other in pages])
        if not is_here.any():
            return None
        axes, layers = _keep_planes(axes, layers, is_here.repeat(len(layers) // len(pages)))
    return TiffArray(path, axes, page, layers, None, pages)


def _read_axes(series: Any) -> Axes:
    axes = Axes("".join(_LETTERS.get(letter, "P") for letter in series.axes.upper()), series.shape)
    if axes.letters in ("YX", "YXS"):
        return axes
    letters = axes.squeeze().letters
    is_undeclared = series.kind == "shaped" and re.fullmatch("Q+YX", letters) and min(axes.squeeze().shape) > 1
    if is_undeclared or letters.count("Y") != 1 or letters.count("X") != 1:
        return guess_axes(series.shape)
    return axes


def _keep_planes(axes: Axes, layers: np.ndarray, is_here: np.ndarray) -> tuple[Axes, np.ndarray]:
    """Keep the planes that are in this file. Each file of an OME-TIFF set describes the planes of all the files."""
    split = axes.letters.index("Y")
    layers, is_here = layers.reshape(axes.shape[:split]), is_here.reshape(axes.shape[:split])
    for axis, letter in enumerate(axes.letters[:split]):
        if letter in "PTZ":
            kept = is_here.any(axis=tuple(other for other in range(split) if other != axis))
            layers, is_here = layers.compress(kept, axis), is_here.compress(kept, axis)
    return Axes(axes.letters, layers.shape + axes.shape[split:]), layers.ravel()
