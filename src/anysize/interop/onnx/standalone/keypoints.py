"""Keypoints: the peaks of heatmaps."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from anysize.geometry import Window
from anysize.interop.onnx.standalone.pairs import find_close_pairs
from anysize.interop.onnx.standalone.settings import (
    GROUPS_POINTS,
    KINDS,
    MAX_POINTS,
    MAY_HAVE_NODATA,
    NAMES,
    OBJECT_SIZE,
    ONE_OBJECT,
    SEPARATION,
    SHIFT,
    SIGMA,
    THRESHOLD,
)
from anysize.interop.onnx.standalone.tiles import BaseModel, WorkingImage, split_into_rows
from anysize.methods.grouping import Votes, group_votes
from anysize.methods.heatmaps import _EXTRA_PEAKS, _MAX_PLATEAU_RADIUS, MIN_SCORE
from anysize.methods.peaks import Peaks, find_local_maxima, fit_radius, refine_peaks


class Result(NamedTuple):
    """N points, sorted by heatmap and then by descending score."""

    points: np.ndarray
    """(N, 2) as (x, y). The centre of the top left pixel is (0, 0)."""
    scores: np.ndarray
    names: list[str]
    object_ids: np.ndarray
    """(N,) the object of each point, counting from 1."""


class Model(BaseModel):
    def decode(self, image: WorkingImage) -> Result:
        if GROUPS_POINTS:
            # Weak peaks take part whatever the threshold, so that the threshold does not change the groups.
            peaks = group_peaks(find_peaks(image, min(THRESHOLD, MIN_SCORE)), image)
        else:
            peaks = find_peaks(image, THRESHOLD)
        names = [NAMES[channel] for channel in peaks.channels]
        return Result(peaks.positions - 0.5, peaks.scores, names, peaks.number_objects(ONE_OBJECT) + 1)


def find_peaks(image: WorkingImage, min_score: float) -> Peaks:
    """Return the peaks in the image's own pixels."""
    limits = np.array([limit or np.inf for limit in MAX_POINTS])
    found = [search_rows(image, rows, min_score, limits) for rows in split_into_rows(image.size, 256)]
    peaks = Peaks.concatenate(found)
    # A point on the border may be placed just beyond it. A peak further out belongs to something out of view.
    tolerance, ends = max(SIGMA / 2, 1), np.array(image.size[::-1])
    peaks = peaks[((peaks.positions > -tolerance) & (peaks.positions < ends + tolerance)).all(axis=1)]
    kept = np.ones(len(peaks), bool)
    for higher, lower, _ in zip(*find_close_pairs(peaks.positions, peaks.positions, SEPARATION), strict=True):
        if higher < lower and kept[higher] and peaks.channels[higher] == peaks.channels[lower]:
            kept[lower] = False
    source_ends = np.array(image.source.size[::-1])
    positions = np.clip(peaks.positions * source_ends / ends + SHIFT, 0.5, source_ends - 0.01)
    peaks = replace(peaks, positions=positions)[kept]
    return peaks[peaks.ranks() < limits[peaks.channels]]


def search_rows(image: WorkingImage, rows: Window, min_score: float, limits: np.ndarray) -> Peaks:
    """Return the peaks in some rows, in working pixels. They are read with a margin."""
    window = rows.grow(max(SEPARATION + fit_radius(SIGMA), _MAX_PLATEAU_RADIUS)).intersect(Window.of(image.size))
    if GROUPS_POINTS:
        heat, x_offsets, y_offsets = np.split(image.blend(window, ["heatmaps", "offsets"]), 3)
    else:
        heat = image.blend(window, ["heatmaps"])
    if MAY_HAVE_NODATA:
        heat = heat * np.isfinite(image.read(window)[:, :, 0])
    parts = []
    for channel, plane in enumerate(heat):
        maxima, scores = find_local_maxima(plane, SEPARATION, min_score)
        kept = np.flatnonzero((rows.top <= maxima[:, 1] + window.top) & (maxima[:, 1] + window.top < rows.bottom))
        kept = kept[np.argsort(-scores[kept], kind="stable")][: int(min(limits[channel] + _EXTRA_PEAKS, len(kept)))]
        parts.append(Peaks(maxima[kept], np.full(len(kept), channel), scores[kept]))
    peaks = Peaks.concatenate(parts)
    positions = refine_peaks(heat, peaks.channels, peaks.positions, SIGMA)
    if GROUPS_POINTS:
        x, y = np.clip(positions, 0, (window.width - 1, window.height - 1)).astype(np.intp).T
        peaks = replace(peaks, offsets=np.stack([planes[peaks.channels, y, x] for planes in (x_offsets, y_offsets)], 1))
    return replace(peaks, positions=positions + np.array([0, window.top]))


def group_peaks(peaks: Peaks, image: WorkingImage) -> Peaks:
    """Number the objects. A peak that belongs to none, or to a very weak one, is dropped."""
    assert peaks.offsets is not None
    centres = peaks.positions * np.divide(image.size, image.source.size)[::-1] + peaks.offsets
    sizes = np.maximum(2 * np.linalg.norm(peaks.offsets, axis=1), OBJECT_SIZE)
    objects = np.full(len(peaks), -1)
    for channels, min_strength, is_unique in KINDS:
        rows = np.flatnonzero(np.isin(peaks.channels, channels))
        found = np.zeros(len(rows), np.int64)
        if len(rows) and not is_unique:
            found = group_votes(Votes(centres[rows], sizes[rows], peaks.channels[rows], peaks.scores[rows]))
            found[np.bincount(found + 1, peaks.scores[rows])[found + 1] < min_strength] = -1
        objects[rows] = np.where(found < 0, -1, found + objects.max(initial=-1) + 1)
    return replace(peaks, objects=objects)[objects >= 0].filter_by_score(THRESHOLD).renumber_objects()
