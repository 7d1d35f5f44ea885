"""Masks with several bands that are no colours: a band for each class, or a band of object ids with one of classes."""

from itertools import permutations

import numpy as np

from anysize.formats.masks.names import split_words
from anysize.structures.raster import Raster

_ID_WORDS = {"inst", "instance", "instances", "id", "ids", "object", "objects"}
_CLASS_WORDS = {"type", "types", "class", "classes", "semantic", "category"}
_NESTED_SHARE = 0.9
"""A class is a part of another, as the optic cup is of the disc, if this share of its pixels lies inside it."""


def find_id_and_class_bands(raster: Raster, sample: np.ndarray) -> tuple[int, int] | None:
    """Return the band of object ids and the band of their classes, if a mask has both. `sample` is (N, bands).

    Named bands, such as HoVer-Net's `inst_map` and `type_map`, are found by name. Of two unnamed bands that cover the
    same pixels, the one with more values holds the ids.
    """
    words = [set(split_words(name or "")) for name in raster.band_names]
    classes = [band for band, found in enumerate(words) if found & _CLASS_WORDS]
    ids = [band for band, found in enumerate(words) if found & _ID_WORDS and band not in classes]
    if ids and classes:
        return ids[0], classes[0]
    if raster.channels != 2 or raster.has_alpha:
        return None
    covered = sample != 0
    if covered.all(axis=1).sum() < 0.95 * covered.any(axis=1).sum() or (sample[:, 0] == sample[:, 1]).all():
        return None
    return (0, 1) if len(np.unique(sample[:, 0])) >= len(np.unique(sample[:, 1])) else (1, 0)


def are_binary_bands(sample: np.ndarray) -> bool:
    """Return whether each band of an (N, bands) sample holds 0 and at most one other whole number."""
    highest = sample.max(axis=0)
    return bool(((sample == 0) | (sample == highest)).all() and (highest == np.rint(highest)).all())


def find_segmentation_band(raster: Raster) -> int | None:
    """Return the first `Segmentation` band of a struct in the Berkeley style. Its `Boundaries` add nothing."""
    fields = [(name or "").rpartition(".")[2].casefold() for name in raster.band_names]
    return fields.index("segmentation") if set(fields) == {"segmentation", "boundaries"} else None


def are_id_bands(sample: np.ndarray) -> bool:
    """Return whether the bands of an (N, bands) sample hold whole numbers, and hardly overlap."""
    marks = np.count_nonzero(sample, axis=1)
    return bool((marks > 1).sum() < 0.05 * (marks > 0).sum() and (sample == np.rint(sample)).all())


class IdBands:
    """Reads a band of object ids for each class, as PanNuke has. A last or first band may mark the background.

    It gives each pixel its class, counted from 1, or with `ids` a key that is unique to its object.
    """

    def __init__(self, sample: np.ndarray, ids: bool) -> None:
        self._ids, self._bands = ids, list(range(sample.shape[1]))
        binary = [band for band in (-1, 0) if sample[:, band].max() == 1]
        if binary and sample.any(axis=1).mean() > 0.99:
            del self._bands[max(binary, key=lambda band: np.count_nonzero(sample[:, band]))]

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        """Convert (h, w, bands) pixels to (h, w, 1) keys."""
        bands = pixels[:, :, self._bands]
        first = (bands != 0).argmax(axis=2)[:, :, None]
        ids = np.take_along_axis(bands, first, axis=2).astype(np.int64)
        return np.where(ids == 0, 0, ((first + 1) << 32) + ids if self._ids else first + 1)


class ClassBands:
    """Gives each pixel the number of the band that marks it, counted from `first`, or 0 if none does.

    Where bands overlap, a class that is a part of the others wins. Any other overlap gets the value `unlabelled`.
    """

    def __init__(self, sample: np.ndarray, first: int, unlabelled: int) -> None:
        self._first, self._unlabelled = first, unlabelled
        marked = sample != 0
        overlaps, areas = marked[marked.sum(axis=1) > 1], marked.sum(axis=0)
        self._parts = [
            (part, whole)
            for part, whole in permutations(np.flatnonzero(overlaps.any(axis=0)).tolist(), 2)
            if _NESTED_SHARE * areas[part] <= (overlaps[:, part] & overlaps[:, whole]).sum()
            and areas[part] < areas[whole]
        ]

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        """Convert (h, w, bands) pixels to (h, w, 1) values."""
        marked = pixels != 0
        for part, whole in self._parts:
            marked[:, :, whole] &= pixels[:, :, part] == 0
        count = marked.sum(axis=2)
        values = np.where(count == 1, marked.argmax(axis=2) + self._first, 0)
        return np.where(count > 1, self._unlabelled, values)[:, :, None]
