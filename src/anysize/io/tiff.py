"""TIFF and its kin: which pages are the image, and what its samples mean."""

import logging
import math
import warnings
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from tifffile import COMPRESSION, PHOTOMETRIC

from anysize.errors import InputError
from anysize.io.limits import check_fits, check_shape
from anysize.io.sidecars import mask_file, placing_files
from anysize.io.stored import Stored
from anysize.io.tiff_pixels import PlainTiff, SegmentedTiff, home_of
from anysize.io.views import Mapped
from anysize.structures.raster import ArrayRaster, Georeference, Raster

_GEO_TAGS = (33550, 33922, 34264)
_NODATA_TAG = 42113
_ALPHAS = (tifffile.EXTRASAMPLE.ASSOCALPHA, tifffile.EXTRASAMPLE.UNASSALPHA)
_JPEGS = (COMPRESSION.JPEG, COMPRESSION.OJPEG, COMPRESSION.ALT_JPEG, COMPRESSION.JPEG_LOSSY)
_YCBCR_TO_RGB = np.array([[1, 1, 1], [0, -0.344136, 1.772], [1.402, -0.714136, 0]], np.float32)

# Without a handler, tifffile's remarks on odd tags would be printed between our own messages.
logging.getLogger("tifffile").addHandler(logging.NullHandler())


def read_tiff(path: Path) -> Stored:
    """Open the full-resolution image of a TIFF. No pixel is read yet, and the file is not kept open."""
    with path.open("rb") as file, tifffile.TiffFile(file) as tiff:
        mask = _mask(path, tiff)
        # A Leica slide begins with a photograph of the glass, and some files with a thumbnail.
        skip_first = tiff.is_scn or tiff.series[0].keyframe.is_reduced
        series = max(tiff.series, key=lambda series: series.size) if skip_first else tiff.series[0]
        page = series.keyframe
        if page.dtype is None or page.dtype.kind not in "buif":
            raise InputError("its samples are not real numbers", "Save it with integer or float bands.", path)
        place, declared = _placing(path, tagged=any(tag in page.tags for tag in _GEO_TAGS))
        nodata = _nodata(page.tags.valueof(_NODATA_TAG) if declared is None else declared, page.dtype)
        raster = _pixels(path, series, _further_bands(tiff, series), nodata)
        raster.nodata, raster.georeference, raster.levels = nodata, place, list(_levels(path, series, raster, nodata))
        raster.has_alpha = raster.channels in (2, 4) and any(extra in _ALPHAS for extra in page.extrasamples[-1:])
        palette = _palette(page) if raster.channels == 1 else None
        raster = _as_grey_or_rgb(raster, page, indexed=palette is not None)
        return Stored(
            raster,
            palette,
            orientation=1 if raster.georeference else int(page.tags.valueof("Orientation", 1)),
            lossy=page.compression in _JPEGS,
            white_is_zero=page.tags.valueof(262) == PHOTOMETRIC.MINISWHITE and page.bitspersample in (1, 8),
            mask=mask if mask is not None and mask.size == raster.size else None,
        )


def _further_bands(tiff: Any, series: Any) -> list[Any]:
    """A script that writes one band after another makes a series of each."""
    alike = (other for other in tiff.series if (other.shape, other.dtype) == (series.shape, series.dtype))
    return [other for other in alike if other is not series and series.ndim == 2 and not other.keyframe.subfiletype]


def _pixels(path: Path, series: Any, further: list[Any], nodata: float | None) -> Raster:
    page, alike = series.keyframe, [series, *further]
    separate, depth, height, width, samples = page.shaped
    planes = len(alike) * series.size // max(height * width * samples, 1)
    if depth > 1 or (planes > separate and separate * samples > 1):
        cause = f"it holds a stack of {planes // separate} images"
        raise InputError(cause, "Save each as a file of its own.", path)
    # tifffile saves an (H, W, bands) array as H pages of W rows, unless it takes the bands for RGB.
    rows_are_pages = series.kind == "shaped" and series.axes == "QYX" and width < min(planes, height + 1)
    shape = (1, planes, height, width) if rows_are_pages else (planes, height, width, samples)
    check_shape(shape[1:3], shape[0] * shape[3], path)
    if len(alike) == 1 and page.is_final and page.dtype.kind != "b" and series.dataoffset is not None:
        return PlainTiff(home_of(page, path), series.dataoffset, shape, page.dtype.newbyteorder(page.parent.byteorder))
    if rows_are_pages:
        check_fits(math.prod(shape) * page.dtype.itemsize, path)
        return ArrayRaster(series.asarray())
    pages = [part for other in alike for part in other.pages]
    if any(part is None for part in pages):
        raise InputError("some of its bands lie in other files, which are missing", "Copy them beside it.", path)
    segmented = SegmentedTiff(path, pages)
    segmented.nodata = nodata
    return segmented.for_windows()


def _levels(path: Path, series: Any, full: Raster, nodata: float | None) -> Iterator[Raster]:
    """The tiled levels of a pyramid. They only make a look quicker, so one that cannot be read is passed over."""
    for level in series.levels[1:]:
        page = level.keyframe
        if page.is_tiled and (page.photometric, page.dtype) == (series.keyframe.photometric, full.dtype):
            with suppress(InputError, ValueError):
                if (raster := _pixels(path, level, [], nodata)).channels == full.channels:
                    yield raster


def _mask(path: Path, tiff: Any) -> Raster | None:
    """GDAL's mask band, which lies among the overviews that follow the image, or in a file beside it."""
    for page in takewhile(lambda page: page.keyframe.subfiletype, islice(tiff.pages, 1, None)):
        if page.keyframe.is_mask and not page.keyframe.is_reduced:
            return SegmentedTiff(path, [page]).for_windows()
    beside = mask_file(path)
    return None if beside is None else read_tiff(beside).raster


def _as_grey_or_rgb(raster: Raster, page: Any, indexed: bool) -> Raster:
    if raster.dtype.kind == "b":
        return Mapped(raster, lambda bits: bits * np.uint8(1 if indexed else 255))
    if page.photometric == PHOTOMETRIC.SEPARATED and raster.channels >= 4 and raster.dtype.kind == "u":
        return Mapped(raster, _cmyk_to_rgb)
    # The JPEG decoder has converted its own output.
    if page.photometric == PHOTOMETRIC.YCBCR and raster.channels == 3 and page.compression not in _JPEGS:
        return Mapped(raster, _ycbcr_to_rgb)
    return raster


def _cmyk_to_rgb(inks: np.ndarray) -> np.ndarray:
    paper = np.invert(inks).astype(np.float32)
    return np.rint(paper[:, :, :3] * paper[:, :, 3:4] / np.iinfo(inks.dtype).max).astype(inks.dtype)


def _ycbcr_to_rgb(pixels: np.ndarray) -> np.ndarray:
    return np.rint((pixels - np.array([0, 128, 128], np.float32)) @ _YCBCR_TO_RGB).clip(0, 255).astype(np.uint8)


def _palette(page: Any) -> np.ndarray | None:
    if page.photometric != PHOTOMETRIC.PALETTE or page.colormap is None:
        return None
    # Entries should be 16-bit, but some writers store 8.
    return (page.colormap.T >> (8 if page.colormap.max() > 255 else 0)).astype(np.uint8)


def _nodata(text: Any, dtype: np.dtype) -> float | None:
    """The declared nodata value, if the samples can hold it."""
    try:
        value = float(str(text).replace(",", "."))
    except ValueError:
        return None
    if dtype.kind == "f":
        # The lowest float32 is often written with too few digits.
        largest = float(np.finfo(dtype).max)
        return math.copysign(largest, value) if abs(value) > largest * (1 - 1e-5) else value
    fits = dtype.kind != "b" and value.is_integer() and np.iinfo(dtype).min <= value <= np.iinfo(dtype).max
    return value if fits else None


def _placing(path: Path, tagged: bool) -> tuple[Georeference | None, float | None]:
    """The georeference and the nodata value as GDAL reads them, from the tags or from files beside the image."""
    if not tagged and not placing_files(path):
        return None, None
    import rasterio

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", rasterio.errors.NotGeoreferencedWarning)
        with rasterio.open(path.absolute(), driver="GTiff") as source:
            if source.transform.is_identity and not source.crs:
                return None, source.nodata
            return Georeference(source.crs.to_wkt() if source.crs else None, tuple(source.transform)[:6]), source.nodata
