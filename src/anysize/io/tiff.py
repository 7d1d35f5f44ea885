"""TIFF and the formats built on it (GeoTIFF, OME-TIFF, slides): which pages are the image, and what its values mean."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from tifffile import COMPRESSION, PHOTOMETRIC

from anysize.errors import InputError
from anysize.io.axes import Axes, Index, Plane
from anysize.io.georeference import MapMetadata, parse_nodata
from anysize.io.memory import ByteCache, buffer_bytes
from anysize.io.sidecars import Sidecars, find_sidecars
from anysize.io.source import ImageRef, Source, StoredImage, lazy_property, report_read_errors
from anysize.io.tiff_metadata import list_ome_pixels, read_band_names, read_calibration, read_map_metadata
from anysize.io.tiff_pixels import SegmentedTiff
from anysize.io.tiff_series import TiffArray, find_images, read_array
from anysize.io.views import MappedRaster
from anysize.structures.raster import Quantity, Raster, Spacing

_MIN_CACHED_LAYERS = 8
_ALPHA_SAMPLES = (tifffile.EXTRASAMPLE.ASSOCALPHA, tifffile.EXTRASAMPLE.UNASSALPHA)
_COLOUR_SPACES = (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR, PHOTOMETRIC.SEPARATED)
_JPEG_COMPRESSIONS = (COMPRESSION.JPEG, COMPRESSION.OJPEG, COMPRESSION.ALT_JPEG, COMPRESSION.JPEG_LOSSY)
_YCBCR_TO_RGB = np.array([[1, 1, 1], [0, -0.344136, 1.772], [1.402, -0.714136, 0]], np.float32)

# Without a handler, tifffile would print its warnings about unusual tags between our messages.
logging.getLogger("tifffile").addHandler(logging.NullHandler())


@dataclass(frozen=True, eq=False)
class _TiffImage:
    """All that the file says about one image or stack, so that a plane can be opened without parsing it again."""

    array: TiffArray
    levels: list[TiffArray]
    metadata: MapMetadata
    steps: dict[str, Quantity]
    """The calibrated step along each axis that has one, by its letter."""
    band_names: tuple[str | None, ...]
    palette: np.ndarray | None
    orientation: int
    white_is_zero: bool
    mask_page: Any


def _estimate_bytes(images: list[_TiffImage]) -> int:
    arrays = [array for image in images for array in (image.array, *image.levels)]
    return sum(16_000 + len(array.pages) * (300 + 80 * len(array.keyframe.dataoffsets)) for array in arrays)


# Parsing a stack takes time for each of its pages, so doing it for each plane would be quadratic.
_parsed_stacks: ByteCache[list[_TiffImage]] = ByteCache(buffer_bytes, _estimate_bytes)


class TiffSource(Source):
    """A TIFF file, read at full resolution. The file is not kept open between reads."""

    suffixes = frozenset(
        {".tif", ".tiff", ".btf", ".tf8", ".gtif", ".gtiff", ".svs", ".ndpi", ".scn", ".bif", ".qptiff", ".lsm", ".stk"}
    )
    format_names = ("TIFF",)

    @staticmethod
    def detect(path: Path, head: bytes) -> bool:
        return head.startswith((b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"))

    @lazy_property
    def _sidecars(self) -> Sidecars:
        return find_sidecars(self.path)

    @lazy_property
    def _images(self) -> list[_TiffImage]:
        stat = self.path.stat()
        key = self.path, stat.st_ino, stat.st_mtime_ns, stat.st_size, self._sidecars
        images = _parsed_stacks.get(key, partial(_parse, self.path, self._sidecars))
        if len(images) + len(images[0].array.layers) <= _MIN_CACHED_LAYERS:
            _parsed_stacks.drop(key)
        return images

    def list_files(self) -> list[Path]:
        files = [self.path, *self._sidecars.list_files()]
        if ".ome." in self.path.name.lower():
            # A damaged file is reported when it is opened.
            with suppress(InputError), report_read_errors(self.path):
                files += [file for image in self._images for file in image.array.list_files()]
        return list(dict.fromkeys(files))

    @property
    def frame_interval(self) -> Quantity | None:
        with report_read_errors(self.path):
            return self._images[0].steps.get("T")

    def _read_axes(self) -> list[Axes]:
        return [image.array.axes for image in self._images]

    def _read(self, array: int, plane: Plane) -> StoredImage:
        image, axes = self._images[array], self.arrays[array]
        page, index = image.array.keyframe, axes.select(plane)
        nodata = parse_nodata(image.metadata.nodata, page.dtype)
        raster = image.array.open_plane(axes, index, nodata)
        image.metadata.apply_to(raster)
        raster.levels = list(_open_pyramid_levels(image, axes, index, nodata))
        if raster.channels == page.samplesperpixel and raster.channels in (2, 4) and page.extrasamples:
            raster.has_alpha = page.extrasamples[-1] in _ALPHA_SAMPLES
        palette = image.palette if raster.channels == 1 else None
        raster = _convert_to_grey_or_rgb(raster, page, has_palette=palette is not None)
        raster.spacing = _complete_spacing(raster.spacing, image.steps)
        if len(image.band_names) == raster.channels and any(image.band_names):
            raster.band_names = image.band_names
        is_inverted_in_place = image.white_is_zero and page.bitspersample in (1, 8)
        if image.white_is_zero and not is_inverted_in_place and raster.dtype.kind == "u":
            raster.value_scale = ((-1, 2**page.bitspersample - 1),) * raster.channels
        mask = _open_mask_band(self.path, image.mask_page, self._sidecars.mask)
        return StoredImage(
            raster,
            palette,
            image.orientation,
            lossy=page.compression in _JPEG_COMPRESSIONS,
            white_is_zero=is_inverted_in_place,
            is_colour=raster.channels >= 3 and page.photometric in _COLOUR_SPACES,
            mask=mask if mask is not None and mask.size == raster.size else None,
        )


def _complete_spacing(on_map: Spacing | None, steps: dict[str, Quantity]) -> Spacing | None:
    x, y = (steps.get("X"), steps.get("Y")) if on_map is None else on_map[:2]
    return None if x is None or y is None else Spacing(x, y, steps.get("Z"), steps.get("T"))


def _parse(path: Path, sidecars: Sidecars) -> list[_TiffImage]:
    with path.open("rb") as file, tifffile.TiffFile(file) as tiff:
        mask_page, ome_pixels = _find_mask_page(tiff), list_ome_pixels(tiff)
        images: list[_TiffImage] = []
        found = find_images(tiff)
        numbers = {id(series): number for number, series in enumerate(tiff.series)}
        for all_series in found:
            series, page = all_series[0], all_series[0].keyframe
            if page.dtype is None or page.dtype.kind not in "buif":
                raise InputError("its samples are not real numbers", "Save it with integer or float bands.", path)
            if (array := read_array(path, all_series)) is None:
                continue
            pixels = ome_pixels[min(numbers[id(series)], len(ome_pixels) - 1)] if ome_pixels else None
            metadata = read_map_metadata(path, page, sidecars, is_first=not images)
            photometric = page.tags.valueof("PhotometricInterpretation")
            image = _TiffImage(
                array,
                _find_pyramid_levels(path, series) if len(all_series) == 1 else [],
                metadata,
                read_calibration(tiff, page, pixels),
                read_band_names(tiff, pixels),
                _read_palette(page),
                orientation=1 if metadata.georeference else int(page.tags.valueof("Orientation", 1)),
                white_is_zero=photometric == PHOTOMETRIC.MINISWHITE,
                mask_page=mask_page,
            )
            images.append(image)
    if not images:
        raise InputError("its pixels are all in other files", "Give those files instead.", path)
    return images


def _find_pyramid_levels(path: Path, series: Any) -> list[TiffArray]:
    """List the tiled levels of a pyramid. They only speed up previews, so a level that cannot be read is skipped."""
    levels, full = [], series.keyframe
    for level in series.levels[1:]:
        page = level.keyframe
        if page.is_tiled and (page.photometric, page.dtype) == (full.photometric, full.dtype):
            with suppress(ValueError):
                levels.append(read_array(path, [level]))
    return [level for level in levels if level is not None]


def _open_pyramid_levels(image: _TiffImage, axes: Axes, index: Index, nodata: float | None) -> Iterator[Raster]:
    for level in image.levels:
        if len(level.axes.shape) == len(axes.shape):
            level_axes = Axes(axes.letters, level.axes.shape)
            if all(level_axes.count(letters) == axes.count(letters) for letters in ("P", "T", "Z", "CSQ")):
                with suppress(InputError, ValueError):
                    yield level.open_plane(level_axes, index, nodata)


def _find_mask_page(tiff: Any) -> Any:
    """Return the page of GDAL's mask band, which is among the overviews that follow the image, or None."""
    if not tiff.pages.is_multipage:
        return None
    for page in takewhile(lambda page: page.keyframe.subfiletype, islice(tiff.pages, 1, None)):
        if page.keyframe.is_mask and not page.keyframe.is_reduced:
            _ = page.keyframe.decode
            return page
    return None


def _open_mask_band(path: Path, page: Any, sidecar: Path | None) -> Raster | None:
    if page is not None:
        return SegmentedTiff(path, [(page, 0)]).choose_reader()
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
