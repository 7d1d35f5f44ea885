"""What is kept of each image of a dataset, and the sizes of their objects."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from typing import Protocol

import cv2
import numpy as np

from anysize.data.dataset import Dataset, Record
from anysize.formats.rle import connected_components
from anysize.geometry import Window
from anysize.io.conversion import mask_fills
from anysize.io.intensity import find_fills, mark_fills
from anysize.io.scan_cache import ScanResult
from anysize.structures import IGNORE
from anysize.structures.raster import (
    ArrayRaster,
    Georeference,
    Quantity,
    Raster,
    Spacing,
    sample_pixels,
    split_into_blocks,
)

THUMBNAIL_SIDE = 32
_MAX_OVERVIEW_PIXELS = 1 << 22
_SAMPLED_PIXELS_PER_DATASET = 1 << 22
_SMALL_SAMPLE, _LARGE_SAMPLE = 1 << 12, 1 << 16
_MAX_ANNOTATIONS_MEASURED, _MAX_MASKS_MEASURED = 2000, 50
_MAX_MEASURED_SIDE = 4096


@dataclass(frozen=True, slots=True)
class ImageStatistics:
    """What is kept of an image after it has been decoded once."""

    sample: Raster
    """Some of its pixels as an (N, 1, C) raster, with the image's type and metadata. Fill values are nodata."""
    fingerprint: bytes
    """A hash that is equal for images with equal pixels."""
    bands: int
    """The number of bands, not counting a final alpha band that is really opacity."""
    thumbnail: np.ndarray | None
    """(32, 32) uint8 grey levels, stretched from 0 to 255, or all 0 for a uniform image. It is None for an image that
    is read by window and has no overview."""
    fill: float | None = None
    """An undeclared fill value that the sample had."""

    @classmethod
    def measure(cls, image: Raster, image_count: int) -> "ImageStatistics":
        """Measure one image. The larger the dataset's `image_count`, the fewer pixels are kept."""
        is_in_memory, wanted = isinstance(image, ArrayRaster), sample_size(image_count)
        pixels = sample_pixels(image, _SMALL_SAMPLE if is_in_memory and wanted <= _SMALL_SAMPLE else _LARGE_SAMPLE)
        # A sum depends on every pixel, at a fraction of the cost of hashing them all.
        data = np.ascontiguousarray(image.read() if is_in_memory else pixels).reshape(-1).view(np.uint8)
        # Leading bytes are dropped so that the rest can be summed as 64-bit words.
        checksum = data[len(data) % 8 :].view(np.uint64).sum()
        fingerprint = hashlib.sha256(repr((image.size, int(checksum))).encode() + pixels.tobytes()).digest()
        odd_step = (len(pixels) // wanted) | 1
        kept, fills, fill = pixels[::odd_step].copy(), find_fills([image]), None
        sample = ArrayRaster(kept, image.georeference, image.nodata)
        if fills:
            if len(filled := pixels[mark_fills(pixels, fills)]):
                fill = float(filled[0, np.abs(filled[0].astype(np.float64)).argmax()])
            masked = mask_fills(sample, fills)
            sample = ArrayRaster(masked.read(), image.georeference, masked.nodata)
        sample.has_alpha, sample.spacing = image.has_alpha, image.spacing
        sample.band_names, sample.value_scale = image.band_names, image.value_scale
        # Near infrared is often declared as alpha. Real opacity is either full or zero nearly everywhere.
        last_band = pixels[:, 0, -1]
        is_opacity = image.has_alpha and np.mean((last_band == 0) | (last_band == last_band.max())) >= 0.75
        bands = image.channels - 1 if is_opacity else image.channels
        return cls(sample, fingerprint, bands, _make_thumbnail(image, fills), fill)

    def to_facts(self) -> ScanResult:
        """Convert the statistics to what the scan cache stores."""
        sample = self.sample
        georeference = astuple(sample.georeference) if sample.georeference else None
        header = self.fingerprint.hex(), self.bands, sample.nodata, sample.has_alpha, georeference
        metadata = sample.spacing, sample.band_names, sample.value_scale, self.fill
        return {"header": header, "metadata": metadata, "sample": sample.read(), "thumbnail": self.thumbnail}

    @classmethod
    def from_facts(cls, facts: ScanResult) -> "ImageStatistics":
        fingerprint, bands, nodata, has_alpha, stored = facts["header"]
        spacing, band_names, value_scale, fill = facts["metadata"]
        georeference = Georeference(stored[0], tuple(stored[1])) if stored else None
        sample = ArrayRaster(facts["sample"], georeference, nodata, has_alpha)
        if spacing:
            sample.spacing = Spacing(Quantity(*spacing[0]), Quantity(*spacing[1]))
        sample.band_names, sample.value_scale = tuple(band_names), tuple(map(tuple, value_scale))
        return cls(sample, bytes.fromhex(fingerprint), bands, facts["thumbnail"], fill)


def _make_thumbnail(image: Raster, fills: Sequence[float]) -> np.ndarray | None:
    if not isinstance(image, ArrayRaster):
        image = image.pick_level((THUMBNAIL_SIDE, THUMBNAIL_SIDE))
        if Window.of(image.size).area > _MAX_OVERVIEW_PIXELS:
            return None
    # It is enough to average four to eight pixels a side for each pixel of the thumbnail.
    row_step, column_step = (max(length // (4 * THUMBNAIL_SIDE), 1) for length in image.size)
    pixels = image.read()[row_step // 2 :: row_step, column_step // 2 :: column_step]
    grey = np.zeros(pixels.shape[:2])
    with np.errstate(all="ignore"):
        for band in range(min(max(image.channels - image.has_alpha, 1), 3)):
            grey += pixels[:, :, band]
        if image.may_have_nodata or fills:
            valid = image.valid(pixels) & ~mark_fills(pixels, fills)
            grey[~valid] = grey[valid].mean() if valid.any() else 0
        small = cv2.resize(grey - grey.min(), (THUMBNAIL_SIDE, THUMBNAIL_SIDE), interpolation=cv2.INTER_AREA)
        return np.nan_to_num(np.rint((small - small.min()) / np.ptp(small) * 255)).astype(np.uint8)


class MeasuredImage(Protocol):
    """A record with the statistics of its image."""

    @property
    def record(self) -> Record: ...

    @property
    def statistics(self) -> ImageStatistics: ...


def read_through(image: Raster) -> None:
    """Read every block of an image, which is the only way to find a damaged tile."""
    for window in split_into_blocks(Window.of(image.size)):
        image.read(window)


def sample_size(images: int) -> int:
    """Return how many pixels to keep of each image. It is a power of two, so that adding images seldom changes it."""
    return max(_SAMPLED_PIXELS_PER_DATASET >> (images - 1).bit_length(), 128)


def centre_window(region: Window, side: int) -> Window:
    """Return the middle of a region, at most `side` pixels high and wide."""
    top, left = (max(length - side, 0) // 2 for length in region.size)
    return Window(region.top + top, region.left + left, side, side).intersect(region)


def measure_object_sizes(dataset: Dataset) -> tuple[np.ndarray, int]:
    """Return the square root of each object's area in a sample of the training images, and the number of those images.

    In semantic labels, an object is a connected component of any class but the background.
    """
    records = dataset.splits["train"]
    _, example = dataset.open(records[0])
    limit = _MAX_ANNOTATIONS_MEASURED if example.semantic is None else _MAX_MASKS_MEASURED
    records = records[:: math.ceil(len(records) / limit)]
    areas: list[float] = []
    for record in records:
        if example.semantic is not None:
            indices = dataset.open(record)[1].crop(centre_window(record.region, _MAX_MEASURED_SIDE)).class_indices()
            for index, components in connected_components(ArrayRaster(indices), IGNORE, record.labels).items():
                if index != dataset.schema.background:
                    areas.extend(component.area for component in components)
        elif example.keypoints is not None:
            points = dataset.annotations(record)
            areas.extend(points.areas[np.unique(points.objects, return_index=True)[1]])
        else:
            objects = dataset.annotations(record)
            areas.extend(objects.areas[~objects.crowd])
    return np.sqrt(np.array([area for area in areas if area > 0], np.float64)), len(records)
