"""Measuring the region of each value in a sample of masks, and whether a value is the same thing in all of them."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from anysize.errors import InputError
from anysize.formats.masks.conventions import list_object_ids
from anysize.formats.masks.names import Pair
from anysize.formats.masks.planes import read_centre
from anysize.formats.masks.reading import MaskReading
from anysize.formats.rle import RLE, connected_components
from anysize.geometry import Size
from anysize.io.open import open_raster
from anysize.structures.raster import ArrayRaster

_MAX_SIDE = 4096
_AREA, _POSITION, _BRIGHTNESS = slice(0, 1), slice(1, 3), slice(3, 6)


class MaskRegions(NamedTuple):
    """The N values of one mask, without its background."""

    values: list[int]
    """In ascending order."""
    is_scattered: np.ndarray
    """(N,): whether a value's second largest component has at least a tenth of the area of its largest."""
    features: np.ndarray
    """(N, 6): the log of the area, the centre as shares of the height and the width, and three bands' brightness.

    Brightness is counted in deviations of the image from its median, and is 0 if the image cannot be compared.
    """
    is_in_scan_order: bool
    """Whether the values ascend as the regions are met, row by row or column by column."""


def measure_regions(pair: Pair, reading: MaskReading) -> MaskRegions:
    """Measure the regions of a pair's mask. Of a very large mask, only the centre is read."""
    plane = reading.open(pair.mask.ref).keys
    keys = ArrayRaster(read_centre(plane, _MAX_SIDE))
    components = connected_components(keys, 0, pair.mask.path)
    values = [value for value in list_object_ids(components) if value > 0]
    image = _read_normalised_image(pair, plane.size) if values else None
    features, is_scattered, firsts = np.zeros((len(values), 6)), np.zeros(len(values), bool), np.zeros((len(values), 2))
    height, width = keys.size
    for row, value in enumerate(values):
        areas = sorted(rle.area for rle in components[value])
        is_scattered[row] = len(areas) > 1 and areas[-2] >= 0.1 * areas[-1]
        columns, tops, bottoms = RLE(*map(np.concatenate, zip(*components[value], strict=True)))
        weights, middles = (bottoms - tops) / sum(areas), (tops + bottoms) // 2
        features[row, :3] = np.log(sum(areas)), weights @ middles / height, weights @ columns / width
        if image is not None:
            samples = (tops + ((bottoms - tops) * share).astype(int) for share in (0.2, 0.5, 0.8))
            features[row, _BRIGHTNESS] = weights @ np.mean([image[rows, columns] for rows in samples], axis=0)
        firsts[row] = (tops * width + columns).min(), (columns * height + tops).min()
    return MaskRegions(values, is_scattered, features, bool((np.diff(firsts, axis=0) > 0).all(axis=0).any()))


def _read_normalised_image(pair: Pair, size: Size) -> np.ndarray | None:
    """Return (h, w, 1 or 3) float32 for the part of the mask that is measured, if the image has the mask's size."""
    with suppress(InputError):
        if (image := open_raster(pair.image.ref)).size == size:
            pixels = read_centre(image, _MAX_SIDE)[:, :, : 3 if image.channels >= 3 else 1]
            pixels = pixels.astype(np.float32)
            pixels[~np.isfinite(pixels)] = 0
            step = max(pixels.shape) // 256 + 1
            sample = pixels[::step, ::step].reshape(-1, pixels.shape[2])
            pixels -= np.median(sample, axis=0)
            pixels /= max(float(sample.std(axis=0).max()), 1e-12)
            return pixels
    return None


@dataclass
class RegionStatistics:
    """Compares the regions of a sample. Each item of `files` has the masks of one file, several if it is a stack."""

    files: Sequence[Sequence[MaskRegions]]

    @cached_property
    def masks(self) -> list[MaskRegions]:
        return [mask for masks in self.files for mask in masks if mask.values]

    @property
    def scattered_share(self) -> float:
        return float(np.concatenate([mask.is_scattered for mask in self.masks]).mean()) if self.masks else 0.0

    @property
    def are_mostly_specks(self) -> bool:
        """Whether most values cover only a few pixels, as those that antialiasing leaves do."""
        return not self.masks or np.median(np.concatenate([mask.features[:, 0] for mask in self.masks])) < np.log(4)

    @property
    def are_in_scan_order(self) -> bool:
        """Whether the regions are numbered as a labelling program meets them, in too many masks to be chance."""
        several = [mask for mask in self.masks if len(mask.values) > 1]
        ordered = [len(mask.values) for mask in several if mask.is_in_scan_order]
        return len(ordered) >= 0.9 * len(several) and sum(math.lgamma(count + 1) - 0.7 for count in ordered) > 9

    @property
    def have_fixed_places(self) -> bool:
        """Whether each value keeps its place. This is assumed if no value recurs."""
        return self._compare(_POSITION)[0] >= 0.75

    @property
    def have_typical_sizes(self) -> bool:
        """Whether each value keeps its size, and the values differ much in size."""
        share, spread = self._compare(_AREA)
        return share >= 0.6 and spread >= 0.6

    @property
    def have_typical_colours(self) -> bool:
        share, spread = self._compare(_BRIGHTNESS)
        return share >= 0.6 and spread >= 0.35

    @property
    def have_similar_sizes(self) -> bool:
        return bool(np.median([_measure_spread(mask.features[:, _AREA]) for mask in self.masks]) < 0.9)

    @property
    def stand_out_alike(self) -> bool:
        """Whether nearly all regions are brighter than most of their image, or nearly all are darker."""
        brightness = np.concatenate([mask.features[:, _BRIGHTNESS] for mask in self.masks])
        return bool(max((brightness > 0.5).mean(axis=0).max(), (brightness < -0.5).mean(axis=0).max()) >= 0.9)

    @cached_property
    def _by_value(self) -> list[np.ndarray]:
        """For each value, (N, 6): its mean features in each of the N files that hold it."""
        rows: dict[int, dict[int, list[np.ndarray]]] = {}
        for number, masks in enumerate(self.files):
            for mask in masks:
                for value, features in zip(mask.values, mask.features, strict=True):
                    rows.setdefault(value, {}).setdefault(number, []).append(features)
        return [np.array([np.mean(found, axis=0) for found in by_file.values()]) for by_file in rows.values()]

    def _compare(self, columns: slice) -> tuple[float, float]:
        """Return the share of a feature's variance that the value explains, and the feature's spread between values."""
        groups = [features[:, columns] for features in self._by_value]
        spread = _measure_spread(np.array([group.mean(axis=0) for group in groups]))
        repeats = sum(len(group) - 1 for group in groups)
        if repeats < 2:
            return 1.0, spread
        within = sum(group.var(axis=0).sum() * len(group) for group in groups) / repeats
        return 1 - within / max(np.concatenate(groups).var(axis=0, ddof=1).sum(), 1e-12), spread


def _measure_spread(features: np.ndarray) -> float:
    """Return the largest standard deviation among the columns of (N, K) features, estimated from percentiles."""
    low, high = np.percentile(features, (16, 84), axis=0)
    return float((high - low).max() / 2)
