"""Counting the pixels of each class in a mask, and sampling the locations of each class."""

import zlib
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from anysize.formats.masks.noise import count_keys
from anysize.formats.masks.planes import ClassIndices, LookupTable, MaskPlane
from anysize.formats.rle import find_runs
from anysize.geometry import Size, Window
from anysize.io.scan_cache import ScanResult
from anysize.structures import IGNORE
from anysize.structures.raster import Raster, split_into_blocks

_LOCATIONS_PER_BLOCK = 16
"""How many pixels of each class are sampled in each block of about four megapixels."""
_MAX_RAW_VALUES = 48
"""A mask with more values is likely to have noise values, whose classes depend on their neighbours."""


@dataclass(frozen=True, eq=False, slots=True)
class ClassCounts:
    """The size and sampled locations of each of the K classes in a region of an image."""

    counts: np.ndarray
    """(K,) int64 counts of pixels without nodata, or else of objects or points."""
    perimeters: np.ndarray
    """(K,) counts of the pixel edges that each class shares with anything else."""
    class_locations: dict[int, np.ndarray]
    """Sampled (N, 2) locations as (row, column), by class index."""
    nodata_pixels: int = 0

    def to_cache(self) -> ScanResult:
        return {
            "class_counts": np.array([self.counts, self.perimeters]),
            "nodata_pixels": self.nodata_pixels,
            "location_counts": [(index, len(points)) for index, points in self.class_locations.items()],
            "class_locations": np.concatenate([np.zeros((0, 2), np.int64), *self.class_locations.values()]),
        }

    @classmethod
    def from_cache(cls, cached: ScanResult) -> "ClassCounts":
        ends = accumulate(length for _, length in cached["location_counts"])
        parts = zip(cached["location_counts"], ends, strict=True)
        locations = {index: cached["class_locations"][end - length : end] for (index, length), end in parts}
        return cls(cached["class_counts"][0], cached["class_counts"][1], locations, cached["nodata_pixels"])


def count_pixels(
    image: Raster | None, labels: Raster, region: Window, classes: int, name: str, keys: np.ndarray | None = None
) -> ClassCounts:
    """Count the class indices of `labels` in a region. The image's `name` seeds the sampled locations.

    `image` may be None if it is known to be readable and to have no nodata. If `labels` has raw values, `keys` lists
    all of them in ascending order, and a value's position there is its class.
    """

    def count(values: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
        """The first bin is for IGNORE."""
        if keys is None:
            return np.bincount(values + 1, weights, classes + 1)
        return np.concatenate([[0], count_keys(values, keys, weights)])

    random = np.random.default_rng(zlib.crc32(ascii(name).encode()))
    pixels, perimeters, nodata = np.zeros(classes + 1, np.int64), np.zeros(classes + 1, np.int64), 0
    locations: dict[int, list[np.ndarray]] = {}
    for window in split_into_blocks(region):
        plane = labels.read(window)[:, :, 0]
        if image is not None:
            image_pixels = image.read(window)  # Reading also detects damaged tiles.
            if image.may_have_nodata:
                valid = image.valid(image_pixels)
                plane, nodata = np.where(valid, plane, IGNORE), nodata + int((~valid).sum())
        starts, lengths, values = find_runs(plane)
        areas = count(values, lengths).astype(np.int64)
        pixels += areas
        flat = plane.ravel()
        across = starts[starts % window.width > 0]
        down = np.flatnonzero(flat[window.width :] != flat[: -window.width])
        perimeters += count(flat.take(np.concatenate([across, across - 1, down, down + window.width])))
        for index, points in _sample_locations(starts, lengths, values, areas, window, random).items():
            locations.setdefault(index, []).append(points)
    joined = {index: np.concatenate(parts) if parts[1:] else parts[0] for index, parts in sorted(locations.items())}
    return ClassCounts(pixels[1:], perimeters[1:], joined, nodata)


def _sample_locations(
    starts: np.ndarray,
    lengths: np.ndarray,
    values: np.ndarray,
    areas: np.ndarray,
    window: Window,
    random: np.random.Generator,
) -> dict[int, np.ndarray]:
    """Draw a stratified sample of (row, column) locations for each class from a window's runs.

    `areas` has the pixels of IGNORE and then of each class, which is also the order of the `values`.
    """
    order = np.argsort(values, kind="stable")
    ends = np.cumsum(lengths[order])
    bins = np.flatnonzero(areas)
    offsets = random.random((len(bins), _LOCATIONS_PER_BLOCK))
    quantiles = (np.arange(_LOCATIONS_PER_BLOCK) + offsets) / _LOCATIONS_PER_BLOCK
    ranks = (areas.cumsum() - areas)[bins, None] + (quantiles * areas[bins, None]).astype(np.int64)
    run = np.searchsorted(ends, ranks, side="right")
    positions = starts[order[run]] + lengths[order[run]] - (ends[run] - ranks)
    points = np.stack(np.divmod(positions, window.width), axis=2) + window[:2]
    # A class with fewer pixels than strata has some of them drawn twice.
    is_new = np.ones(ranks.shape, bool)
    is_new[:, 1:] = ranks[:, 1:] > ranks[:, :-1]
    points, bounds = points[is_new], [0, *accumulate(is_new.sum(axis=1).tolist())]
    return {index - 1: points[bounds[row] : bounds[row + 1]] for row, index in enumerate(bins.tolist()) if index}


def count_raw_values(plane: MaskPlane, keys: np.ndarray, name: str) -> ScanResult:
    """Return what `from_cache` needs, or nothing if the mask may be noisy. `keys` are all of its values."""
    if plane.lossy or not plane.keys.memory_bytes or not 0 < len(keys) <= _MAX_RAW_VALUES:
        return {}
    labels, size = plane.keys, plane.keys.size
    raw_keys: np.ndarray | None = keys
    if labels.dtype != np.uint8:  # It may have NaN, which is none of the keys.
        slots = {key: slot for slot, key in enumerate(keys.tolist())}
        labels, raw_keys = ClassIndices(labels, LookupTable(slots)), None
    return {"size": size} | count_pixels(None, labels, Window.of(size), len(keys), name, raw_keys).to_cache()


@dataclass(frozen=True, eq=False, slots=True)
class RawValueCounts:
    """A mask's counts by raw value. They are taken before the classes are known, which saves decoding it again."""

    size: Size
    keys: np.ndarray
    cached: ScanResult
    """The `ClassCounts` by key. They are not needed if those by class are cached too."""

    @classmethod
    def from_cache(cls, cached: ScanResult, keys: np.ndarray) -> "RawValueCounts":
        height, width = cached["size"]
        return cls((height, width), keys, cached)

    def by_class(self, table: LookupTable, classes: int) -> ClassCounts | None:
        """Return the counts by class, or None unless each raw value is ignored or is a class by itself."""
        slots = np.minimum(np.searchsorted(table.keys, self.keys), len(table.keys) - 1)
        indices = table.indices[slots].tolist()
        kept = {index: slot for slot, index in enumerate(indices) if index != IGNORE}
        has_noise = table.antialiased or (table.keys[slots] != self.keys).any()
        merges_values = len(kept) + indices.count(IGNORE) < len(slots)
        if has_noise or merges_values:
            return None
        counts, by_key = np.zeros((2, classes), np.int64), ClassCounts.from_cache(self.cached).class_locations
        counts[:, list(kept)] = self.cached["class_counts"][:, list(kept.values())]
        locations = {index: by_key[kept[index]] for index in sorted(kept)}
        return ClassCounts(counts[0], counts[1], locations)
