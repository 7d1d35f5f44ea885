"""Counting the values of masks, and separating classes from antialiasing and JPEG noise."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from anysize.formats.masks.planes import (
    COLOUR,
    find_edges,
    gather_neighbours,
    key_distance,
    measure_ramps,
    pack_colours,
    unpack_colours,
)
from anysize.formats.rle import find_runs
from anysize.geometry import Window
from anysize.structures.raster import Raster, split_into_blocks
from anysize.structures.schema import MAX_CLASSES

JPEG_NOISE = 24
"""How far JPEG compression moves the values inside a uniform area."""

MIN_SOLID_SHARE = 0.1
"""A value forms areas if this share of its pixels is solid, as in a square of 3 by 3 pixels."""
SMALL_IDS = 16
"""Values below this are likely to be class numbers."""
_MAX_PIXELS_EXAMINED = 20_000
MAX_DRIFT = 6
"""How far strong JPEG compression moves the value of a whole uniform area."""


class ValueHistogram:
    """Counts the pixels of each key, and how they are arranged. `keys` is (N,) and ascending, and `counts` is (6, N).

    The rows of `counts` are named below. The last four are counted only for values that form no areas.

    - `pixels`: all pixels with the key.
    - `solid`: those equal to all eight neighbours.
    - `smooth`: those within JPEG_NOISE of all neighbours.
    - `blended`: those whose key is between the keys of two opposite neighbours.
    - `boundary`: those that touch two other keys.
    - `isolated`: those with no equal neighbour.
    """

    def __init__(self, keys: np.ndarray, counts: np.ndarray) -> None:
        self.keys, self.counts = keys, counts
        self.pixels, self.solid, self.smooth, self.blended, self.boundary, self.isolated = counts

    @property
    def forms_areas(self) -> np.ndarray:
        return self.solid >= MIN_SOLID_SHARE * self.pixels

    def select(self, chosen: np.ndarray) -> "ValueHistogram":
        return ValueHistogram(self.keys[chosen], self.counts[:, chosen])


def sum_histograms(histograms: Sequence[ValueHistogram]) -> ValueHistogram:
    if len(histograms) == 1:
        return histograms[0]
    keys, bins = np.unique(np.concatenate([histogram.keys for histogram in histograms]), return_inverse=True)
    rows = np.concatenate([histogram.counts for histogram in histograms], axis=1)
    return ValueHistogram(keys, np.stack([np.bincount(bins, row, len(keys)) for row in rows]))


def count_values(plane: Raster) -> ValueHistogram:
    return sum_histograms(
        [_count_block(plane.read(window)[:, :, 0]) for window in split_into_blocks(Window.of(plane.size))]
    )


def count_keys(values: np.ndarray, keys: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    """Return how often each of the ascending `keys` occurs in (N,) `values`, which hold no other."""
    if values.dtype == np.uint8:
        return np.bincount(values, weights, 256)[keys]
    return np.bincount(np.searchsorted(keys, values), weights, len(keys))


def _count_block(block: np.ndarray) -> ValueHistogram:
    starts, lengths, values = find_runs(block)
    keys = np.flatnonzero(np.bincount(values)) if values.dtype == np.uint8 else np.unique(values)
    counts = np.zeros((6, len(keys)))
    counts[0] = count_keys(values, keys, lengths)
    at_edges = block.take(np.flatnonzero(find_edges(block)))  # Indexing by the mask itself is several times slower.
    counts[1] = counts[0] - count_keys(at_edges, keys)
    is_thin = counts[1] < MIN_SOLID_SHARE * counts[0]
    if is_thin.any():
        run_bins = np.searchsorted(keys, values)
        pixels = np.flatnonzero(np.repeat(is_thin[run_bins], lengths))
        if len(pixels) > _MAX_PIXELS_EXAMINED:
            # The first pixel of every value is kept, so that rare values are examined too.
            firsts = starts[np.unique(run_bins, return_index=True)[1]][is_thin]
            pixels = np.union1d(np.random.default_rng(0).choice(pixels, _MAX_PIXELS_EXAMINED), firsts)
        centres, neighbours = block.ravel()[pixels], gather_neighbours(block, pixels)
        differs = neighbours != centres
        first_other = np.take_along_axis(neighbours, differs.argmax(axis=0)[None], axis=0)
        smooth = key_distance(neighbours, centres).max(axis=0) <= JPEG_NOISE
        blended = measure_ramps(centres, neighbours) > 0
        boundary = (differs & (neighbours != first_other)).any(axis=0)
        isolated = differs.all(axis=0)
        bins = np.searchsorted(keys, centres)
        weights = counts[0] / np.maximum(np.bincount(bins, minlength=len(keys)), 1)
        counts[2:] = [np.bincount(bins, row, len(keys)) * weights for row in (smooth, blended, boundary, isolated)]
    return ValueHistogram(keys.astype(np.int64), counts)


@dataclass(frozen=True)
class ClassValues:
    """The keys of a dataset's masks that are not noise, in ascending order."""

    keys: list[int]
    antialiased: bool
    """Whether edges are antialiased throughout, so that even a pixel with a class's key may be a blend."""

    def snap_to(self, known: list[int]) -> list[int]:
        """Return the keys. In antialiased masks, a key that is close to a `known` key is replaced by it."""
        if not self.antialiased or not known:
            return self.keys
        distances = key_distance(np.array(self.keys, np.int64)[:, None], np.array(known)[None])
        rows = zip(self.keys, distances, strict=True)
        return sorted({known[row.argmin()] if row.min() <= JPEG_NOISE / 2 else key for key, row in rows})


def undo_drift(values: ClassValues, histogram: ValueHistogram, lossy: bool) -> ClassValues:
    """Move class values back to 0, 128 or 255 if JPEG has shifted them. At quality 40, black is decoded as 1."""
    if not values.antialiased or not values.keys or COLOUR > max(values.keys) > 255:
        return values
    levels = unpack_colours(np.array([key for key in values.keys if not _is_faded_edge(key, values.keys, histogram)]))
    for level, drift in (
        (0, MAX_DRIFT),
        (255, MAX_DRIFT),
        (128, MAX_DRIFT // 2 if max(values.keys) >= COLOUR else 0),
    ):
        # Blending alone gives no value beyond those of the classes, but JPEG's ringing does.
        if lossy or (level != 128 and (unpack_colours(histogram.keys) == level).any()):
            levels[np.abs(levels - level) <= drift] = level
    keys = sorted(set(pack_colours(levels.T.astype(np.uint8)[None]).ravel().tolist()))
    return ClassValues(keys, antialiased=True)


def drop_soft_edges(values: ClassValues, histogram: ValueHistogram) -> ClassValues:
    """Of black and white masks with every grey between, drop the greys that are hardly commoner than the others.

    A soft brush, or enlarging a mask, leaves small uniform areas of any grey.
    """
    is_grey = (histogram.keys > 0) & (histogram.keys < 255)
    if not values.antialiased or not {0, 255} < set(values.keys) or is_grey.sum() < 128:
        return values
    pixels = histogram.pixels[np.isin(histogram.keys, values.keys) & (histogram.keys != 0) & (histogram.keys != 255)]
    is_binary = max(values.keys) == 255 and pixels.max(initial=0) < 8 * np.median(histogram.pixels[is_grey])
    return ClassValues([0, 255], antialiased=True) if is_binary else values


def _is_faded_edge(key: int, classes: list[int], histogram: ValueHistogram) -> bool:
    """Return whether a colour only lines a class of the same hue. JPEG stores colour coarsely, which fades edges."""
    near = key_distance(histogram.keys, np.array([key])) <= JPEG_NOISE / 2
    if key < COLOUR or (histogram.solid + histogram.smooth)[near].sum() >= 0.3 * histogram.pixels[near].sum():
        return False
    colours = unpack_colours(np.array([key, *classes])).T
    chroma = colours - colours.mean(axis=1, keepdims=True)
    lengths = np.linalg.norm(chroma, axis=1)
    return bool(((lengths > lengths[0]) & (chroma @ chroma[0] > 0.95 * lengths * lengths[0])).any())


def distance_to_nearest(keys: np.ndarray, targets: list[int]) -> np.ndarray:
    """Return the (N,) distances from N keys to the nearest of the target keys."""
    nearest = np.full(len(keys), np.inf, np.float32)
    for target in targets:
        np.minimum(nearest, key_distance(keys, np.array([target])), out=nearest)
    return nearest


def find_class_values(histogram: ValueHistogram, lossy: bool) -> ClassValues:
    keys, forms_areas = histogram.keys, histogram.forms_areas
    blends = int((~forms_areas & (histogram.blended >= 0.3 * histogram.pixels)).sum())
    # Among small class numbers, tiny objects and thin rings look like blends, so more evidence is needed.
    if keys[keys != 255].max(initial=0) < SMALL_IDS:
        antialiased = blends >= max(3, forms_areas.sum() / 4) and forms_areas.sum() > 1
    else:
        antialiased = blends >= max(2, forms_areas.sum() / 4)
    if not (antialiased or lossy):
        return ClassValues(keys[~_find_rare_noise(histogram, forms_areas)].tolist(), antialiased=False)
    if not lossy and not forms_areas.any() and len(keys) <= SMALL_IDS:
        return ClassValues(keys.tolist(), antialiased=False)
    classes = _find_large_classes(histogram, forms_areas, is_noisy=lossy or keys[-1] >= COLOUR)
    _add_small_classes(histogram, classes)
    _add_outlying_classes(histogram, classes)
    return ClassValues(sorted(classes), antialiased=True)


def _find_rare_noise(histogram: ValueHistogram, forms_areas: np.ndarray) -> np.ndarray:
    """In clean masks, flag the rare keys that are on boundaries, are single pixels, or are very near a class's key."""
    keys, pixels = histogram.keys, histogram.pixels
    classes = keys[forms_areas]
    if not 2 <= len(classes) <= MAX_CLASSES:
        return np.zeros(len(keys), bool)
    is_rare = pixels <= 0.05 * (pixels - histogram.solid).sum()
    is_near = distance_to_nearest(keys, classes.tolist()) <= 4
    is_scattered = (histogram.boundary >= 0.7 * pixels) | ((histogram.isolated == pixels) & (pixels < 10))
    is_class_number = (keys < SMALL_IDS) & (histogram.isolated + histogram.boundary < pixels / 2)
    # If the classes are numbered closely, a nearby number is a class however few pixels it has.
    ids = classes[classes != 255]
    if classes[-1] < COLOUR and len(ids) > 1 and np.diff(ids).min() < SMALL_IDS:
        is_class_number |= (keys <= 2 * ids.max(initial=0) + SMALL_IDS) | np.isin(keys, (255, 65535))
    return ~forms_areas & is_rare & (is_near | is_scattered) & ~is_class_number


def _find_large_classes(histogram: ValueHistogram, forms_areas: np.ndarray, is_noisy: bool) -> list[int]:
    classes: list[int] = []
    for index in sorted(np.flatnonzero(forms_areas), key=lambda index: -histogram.solid[index])[: MAX_CLASSES + 1]:
        # JPEG leaves uniform blocks that are slightly off the true value, so a key near a larger class is dropped.
        is_mostly_solid = histogram.solid[index] >= max(0.5 * histogram.pixels[index], 64)
        radius = (3 if is_mostly_solid else JPEG_NOISE) if is_noisy else 0
        if not classes or key_distance(np.array(classes), histogram.keys[[index]]).min() > radius:
            classes.append(int(histogram.keys[index]))
    return classes


def _add_small_classes(histogram: ValueHistogram, classes: list[int]) -> None:
    """Add the classes that have no uniform area left, but whose pixels cluster about one key and are not blends."""
    unassigned = distance_to_nearest(histogram.keys, classes) > JPEG_NOISE
    # Smooth pixels count most. The epsilon ranks every unassigned key above the assigned ones.
    score = histogram.smooth + (histogram.pixels - histogram.blended) / 8 + 1e-6
    for _ in range(256):
        if not unassigned.any():
            break
        peak = int(np.argmax(np.where(unassigned, score, 0)))
        distances = key_distance(histogram.keys, histogram.keys[[peak]])
        near, surrounding = unassigned & (distances <= JPEG_NOISE / 2), distances <= 1.5 * JPEG_NOISE
        pixels, smooth, blended = (row[near].sum() for row in (histogram.pixels, histogram.smooth, histogram.blended))
        at_peak = histogram.pixels[peak]
        is_exact = at_peak >= max(0.7 * pixels, 10) and histogram.blended[peak] < 0.2 * at_peak
        is_cluster = smooth >= max(0.3 * pixels, 8, 0.55 * histogram.smooth[surrounding].sum())
        if is_exact or (is_cluster and blended < 0.9 * pixels):
            classes.append(int(histogram.keys[peak]))
            unassigned &= ~surrounding
        else:
            unassigned &= ~near


def _add_outlying_classes(histogram: ValueHistogram, classes: list[int]) -> None:
    """Add the keys that no mixture of the classes could give. They are all that JPEG leaves of a tiny class."""
    colours = unpack_colours(histogram.keys)
    while 0 < len(classes) <= MAX_CLASSES:
        known = unpack_colours(np.array(classes))
        outside = colours - colours.clip(known.min(axis=1, keepdims=True), known.max(axis=1, keepdims=True))
        excess = np.sqrt(np.square(outside, dtype=np.float64).mean(axis=0))
        near_extreme = key_distance(histogram.keys, histogram.keys[[excess.argmax()]]) <= 2 * JPEG_NOISE
        outlying = (excess > 2.5 * JPEG_NOISE) & near_extreme
        if histogram.pixels[outlying].sum() < 9:
            break
        # The median of the outlying pixels is the best estimate of the class's key.
        order = np.flatnonzero(outlying)[np.argsort(excess[outlying])]
        totals = np.cumsum(histogram.pixels[order])
        classes.append(int(histogram.keys[order[np.searchsorted(totals, totals[-1] / 2)]]))
