"""Semantic segmentation: the class with the highest score at each pixel."""

from typing import NamedTuple

import numpy as np

from anysize.geometry import Window
from anysize.interop.onnx.standalone.resizing import align_corners, find_neighbours, interpolate
from anysize.interop.onnx.standalone.settings import (
    ALIGN_CORNERS,
    BACKGROUND,
    GIVES_LOGITS,
    HAS_THRESHOLD,
    MAY_HAVE_NODATA,
    MIN_AREA,
    NAMES,
    NODATA_VALUE,
    OUTLINE_THRESHOLD,
    RESCALES,
    THRESHOLD,
    USES_HYSTERESIS,
    VALUE_DTYPE,
    VALUES,
)
from anysize.interop.onnx.standalone.tiles import BaseModel, WorkingImage, split_into_rows
from anysize.structures import IGNORE
from anysize.tiling.regions import label_regions


class Result(NamedTuple):
    labels: np.ndarray
    """(H, W) in the training data's own values, or (H, W, 3) if those are colours."""
    indices: np.ndarray
    """(H, W) int16 indices into `names`, with -1 where the image has no data."""
    names: list[str]


class Model(BaseModel):
    def decode(self, image: WorkingImage) -> Result:
        indices = np.empty(image.source.size, np.int16)
        if MIN_AREA:
            is_counted = np.ones(image.source.size, bool)
        for window in split_into_rows(image.source.size):
            scores = read_scores(image, window)
            if HAS_THRESHOLD:
                probability = find_foreground_probability(scores)
                scores[BACKGROUND] = np.where(probability >= OUTLINE_THRESHOLD, -np.inf, np.inf)
                if USES_HYSTERESIS:
                    is_counted[window.slices] = probability >= THRESHOLD
            indices[window.slices] = scores.argmax(axis=0)
        if MAY_HAVE_NODATA:
            indices[~image.source.valid(image.source.read())] = IGNORE
        if MIN_AREA:
            remove_small_regions(indices, is_counted)
        values = np.array(VALUES, VALUE_DTYPE)
        if MAY_HAVE_NODATA:
            values = np.concatenate([values, np.full_like(values[:1], NODATA_VALUE)])
        return Result(values[indices], indices, NAMES)


def read_scores(image: WorkingImage, window: Window) -> np.ndarray:
    """Return the scores (K, h, w) in a window of the image at its own size."""
    if RESCALES:
        sides = zip(image.size, image.source.size, window.slices, strict=True)
        if ALIGN_CORNERS:
            rows, columns = (align_corners(*side) for side in sides)
        else:
            rows, columns = (find_neighbours(*side) for side in sides)
        scores = interpolate(lambda needed: image.blend(needed, ["scores"]), rows, columns)
    else:
        scores = image.blend(window, ["scores"])
    return scores


def find_foreground_probability(scores: np.ndarray) -> np.ndarray:
    """Return the probability (h, w) of all classes but the background together."""
    shares = np.exp(scores - scores.max(axis=0)) if GIVES_LOGITS else scores
    return 1 - shares[BACKGROUND] / shares.sum(axis=0).clip(1e-12)


def remove_small_regions(indices: np.ndarray, is_counted: np.ndarray) -> None:
    """Give regions with fewer than MIN_AREA counted pixels the class that they share the longest boundary with."""
    regions, found = label_regions(indices, BACKGROUND)
    is_small = (np.bincount(regions[is_counted], minlength=len(found) + 1) < MIN_AREA)[regions] & (regions > 0)
    regions, found = label_regions(is_small.view(np.int8), 0)
    rows, columns = np.nonzero(is_small)
    owners, around = regions[rows, columns] - 1, np.pad(np.where(is_small, IGNORE, indices), 1, constant_values=IGNORE)
    boundaries = np.zeros((len(found), len(NAMES)), np.int32)
    for down, right in ((0, 1), (1, 0), (1, 2), (2, 1)):
        beside = around[rows + down, columns + right]
        np.add.at(boundaries, (owners[beside >= 0], beside[beside >= 0]), 1)
    alone = IGNORE if BACKGROUND is None else BACKGROUND
    chosen = np.where(boundaries.any(axis=1), boundaries.argmax(axis=1), alone)[owners]
    indices[rows, columns] = np.where(chosen == IGNORE, indices[rows, columns], chosen)
