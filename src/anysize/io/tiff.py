"""TIFF and the formats built on it (GeoTIFF, OME-TIFF, slides): which pages are the image, and what its values mean."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from tifffile import COMPRESSION, PHOTOMETRIC

from anysize.errors import InputError
from anysize.io.source import ImageRef, Source, Spacing, StoredImage, check_fits, check_shape, report_read_errors
from anysize.io.tiff_metadata import find_mask_file, read_band_names, read_georeference_and_nodata, read_spacing
from anysize.io.tiff_pixels import SegmentedTiff, UncompressedTiff, find_page_file
from anysize.io.views import MappedRaster
from anysize.structures.raster import ArrayRaster, Georeference, Raster

_ALPHA_SAMPLES = (tifffile.EXTRASAMPLE.ASSOCALPHA, tifffile.EXTRASAMPLE.UNASSALPHA)
_JPEG_COMPRESSIONS = (COMPRESSION.JPEG, COMPRESSION.OJPEG, COMPRESSION.ALT_JPEG, COMPRESSION.JPEG_LOSSY)
_YCBCR_TO_RGB = np.array([[1, 1, 1], [0, -0.344136, 1.772], [1.402, -0.714136, 0]], np.float32)

# Without a handler, tifffile would print its warnings about unusual tags between our messages.
logging.getLogger("tifffile").addHandler(logging.NullHandler())


class TiffSource(Source):
    """A TIFF file, read as one image at full resolution. The file is not kept open between reads."""

    suffixes = frozenset(
        {".tif", ".tiff", ".btf", ".tf8", ".gtif", ".gtiff", ".svs", ".ndpi", ".scn", ".bif", ".qptiff"}
    )
    format_names = ("TIFF",)

    @staticmethod
    def detect(path: Path, head: bytes) -> bool:
        return head.startswith((b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"))

    @cached_property
    def bands(self) -> tuple[str | None, ...]:
        with self._open_file() as tiff:
            return read_band_names(tiff, _find_main_series(tiff).keyframe, len(super().bands))

    @cached_property
    def georeference(self) -> Georeference | None:
        with self._open_file() as tiff:
            return read_georeference_and_nodata(self.path, _find_main_series(tiff).keyframe)[0]

    @cached_property
    def spacing(self) -> Spacing | None:
        with self._open_file() as tiff:
            return read_spacing(tiff, _find_main_series(tiff).keyframe, self.georeference)

    @contextmanager
    def _open_file(self) -> Iterator[tifffile.TiffFile]:
        with report_read_errors(self.path), self.path.open("rb") as file, tifffile.TiffFile(file) as tiff:
            yield tiff

    def _read(self, ref: ImageRef) -> StoredImage:
        path = self.path
        with self._open_file() as tiff:
            mask = _open_mask_band(path, tiff)
            series = _find_main_series(tiff)
            page = series.keyframe
            if page.dtype is None or page.dtype.kind not in "buif":
                raise InputError("its samples are not real numbers", "Save it with integer or float bands.", path)
            georeference, nodata = read_georeference_and_nodata(path, page)
            raster = _open_pixels(path, [series, *_find_band_series(tiff, series)], nodata)
            raster.nodata, raster.georeference = nodata, georeference
            raster.levels = list(_open_pyramid_levels(path, series, raster))
            if raster.channels in (2, 4) and page.extrasamples:
                raster.has_alpha = page.extrasamples[-1] in _ALPHA_SAMPLES
            palette = _read_palette(page) if raster.channels == 1 else None
            photometric = page.tags.valueof("PhotometricInterpretation")
            return StoredImage(
                _convert_to_grey_or_rgb(raster, page, has_palette=palette is not None),
                palette,
                orientation=1 if georeference else int(page.tags.valueof("Orientation", 1)),
                lossy=page.compression in _JPEG_COMPRESSIONS,
                white_is_zero=photometric == PHOTOMETRIC.MINISWHITE and page.bitspersample in (1, 8),
                mask=mask if mask is not None and mask.size == raster.size else None,
            )


def _find_main_series(tiff: Any) -> Any:
    # A Leica slide begins with a photograph of the whole slide, and some other files with a thumbnail.
    if tiff.is_scn or tiff.series[0].keyframe.is_reduced:
        return max(tiff.series, key=lambda series: series.size)
    return tiff.series[0]


def _find_band_series(tiff: Any, series: Any) -> list[Any]:
    """List the other series that are bands of this one. A script that writes band by band makes a series of each."""
    similar = (other for other in tiff.series if (other.shape, other.dtype) == (series.shape, series.dtype))
    return [other for other in similar if other is not series and series.ndim == 2 and not other.keyframe.subfiletype]


def _open_pixels(path: Path, all_series: list[Any], nodata: float | None) -> Raster:
    """Open one or more series of the same shape as one raster, with a band for each plane."""
    series, page = all_series[0], all_series[0].keyframe
    planes_per_page, depth, height, width, samples = page.shaped
    planes = len(all_series) * series.size // max(height * width * samples, 1)
    if depth > 1 or (planes > planes_per_page and planes_per_page * samples > 1):
        cause = f"it contains a stack of {planes // planes_per_page} images"
        raise InputError(cause, "Save each image as a separate file.", path)
    # tifffile saves an (H, W, bands) array as H pages of W rows, unless it interprets the bands as RGB.
    rows_are_pages = series.kind == "shaped" and series.axes == "QYX" and width < min(planes, height + 1)
    shape = (1, planes, height, width) if rows_are_pages else (planes, height, width, samples)
    check_shape(shape[1:3], shape[0] * shape[3], path)
    if len(all_series) == 1 and page.is_final and page.dtype.kind != "b" and series.dataoffset is not None:
        dtype = page.dtype.newbyteorder(page.parent.byteorder)
        return UncompressedTiff(find_page_file(page, path), series.dataoffset, shape, dtype)
    if rows_are_pages:
        check_fits(math.prod(shape) * page.dtype.itemsize, path)
        return ArrayRaster(series.asarray())
    pages = [band for other in all_series for band in other.pages]
    if any(band is None for band in pages):
        raise InputError("some of its bands are in other files, which are missing", "Copy them beside it.", path)
    return SegmentedTiff(path, pages, nodata).choose_reader()


def _open_pyramid_levels(path: Path, series: Any, full: Raster) -> Iterator[Raster]:
    """Yield the tiled levels of a pyramid. They only speed up previews, so a level that cannot be read is skipped."""
    for level in series.levels[1:]:
        page = level.keyframe
        if page.is_tiled and (page.photometric, page.dtype) == (series.keyframe.photometric, full.dtype):
            with suppress(InputError, ValueError):
                raster = _open_pixels(path, [level], full.nodata)
                if raster.channels == full.channels:
                    yield raster


def _open_mask_band(path: Path, tiff: Any) -> Raster | None:
    """Open GDAL's mask band, which is among the overviews that follow the image, or in a sidecar file."""
    for page in takewhile(lambda page: page.keyframe.subfiletype, islice(tiff.pages, 1, None)):
        if page.keyframe.is_mask and not page.keyframe.is_reduced:
            return SegmentedTiff(path, [page]).choose_reader()
    sidecar = find_mask_file(path)
    return None if sidecar is None else TiffSource(sidecar).open_stored(ImageRef(sidecar)).raster


def _convert_to_grey_or_rgb(raster: Raster, page: Any, has_palette: bool) -> Raster:
    if raster.dtype.kind == "b":
        return MappedRaster(raster, lambda bits: bits * np.uint8(1 if has_palette else 255))
    if page.photometric == PHOTOMETRIC.SEPARATED and raster.channels >= 4 and raster.dtype.kind == "u":
        return MappedRaster(raster, _cmyk_to_rgb)
    # The JPEG decoder already returns RGB.
    if page.photometric == PHOTOMETRIC.YCBCR and raster.channels == 3 and page.compression not in _JPEG_COMPRESSIONS:
        return MappedRaster(raster, _ycbcr_to_rgb)
    return raster


def _cmyk_to_rgb(pixels: np.ndarray) -> np.ndarray:
    inverted = np.invert(pixels).astype(np.float32)
    return np.rint(inverted[:, :, :3] * inverted[:, :, 3:4] / np.iinfo(pixels.dtype).max).astype(pixels.dtype)


def _ycbcr_to_rgb(pixels: np.ndarray) -> np.ndarray:
    return np.rint((pixels - np.array([0, 128, 128], np.float32)) @ _YCBCR_TO_RGB).clip(0, 255).astype(np.uint8)


def _read_palette(page: Any) -> np.ndarray | None:
    if page.photometric != PHOTOMETRIC.PALETTE or page.colormap is None:
        return None
    # The entries should have 16 bits, but some programs write 8.
    return (page.colormap.T >> (8 if page.colormap.max() > 255 else 0)).astype(np.uint8)
