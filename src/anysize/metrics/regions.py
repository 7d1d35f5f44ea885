"""Comparing the connected regions of a predicted mask with those of the labels, block by block.

A region has a match if the other mask has its class on a tenth of its pixels. IoU would fail a crack that is found
one pixel to the side, and pairing regions would fail a road that is found in two pieces.
"""

from collections.abc import Iterator
from typing import NamedTuple

import cv2
import numpy as np

from anysize.geometry import Window
from anysize.metrics.boundaries import BOUNDARY_TOLERANCE, find_boundary, find_near
from anysize.metrics.outcomes import ImageOutcome, MatchedObjects
from anysize.metrics.thresholds import Kept, ThresholdCounts
from anysize.structures import IGNORE
from anysize.structures.raster import Raster, split_into_blocks
from anysize.tiling.regions import RegionBlock, Regions, find_row_runs, label_regions, label_runs, read_padded

_MATCH_DIVISOR = 10
_COUNTING_BLOCK_SIDE = 1024
# The columns that describe a part of a region. The first five are summed over its parts, and the rest are maxima.
_PIXELS, _SCORED, _SHARED, _BOUNDARY, _NEAR, _LEVEL, _CLASS, _BOX = range(8)


class Confidence(NamedTuple):
    """A foreground probability for each pixel, rounded down to one of some thresholds."""

    levels: Raster
    """How many of the thresholds each pixel reaches."""
    thresholds: np.ndarray


def _judge(pixels: np.ndarray, scored: np.ndarray, shared: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return whether each region is matched, and whether it counts. One that is mostly unlabelled is not false."""
    is_matched = (shared > 0) & (_MATCH_DIVISOR * shared >= scored)
    return is_matched, is_matched | (2 * scored > pixels)


def compare_regions(
    truth: Raster,
    predicted: Raster,
    region: Window,
    classes: int,
    background: int | None,
    confidence: Confidence | None,
) -> ImageOutcome:
    """Compare two rasters of class indices within `region`. `truth` must be IGNORE wherever `predicted` is."""
    labelled = _match_regions(Regions(truth, background, region), predicted, None)
    return ImageOutcome.of(labelled, _match_regions(Regions(predicted, background, region), truth, confidence), classes)


def _match_regions(regions: Regions, other: Raster, confidence: Confidence | None) -> Iterator[MatchedObjects]:
    """Yield the regions that end in each block. Only those that continue are kept in memory."""
    open_ids, open_rows = np.zeros(0, np.int64), np.zeros((0, _BOX + 4), np.int64)
    score_of_level = np.append(np.nan, [] if confidence is None else confidence.thresholds)
    for block in regions.blocks():
        if not len(block.ids):
            continue
        parts = np.concatenate([open_rows, _measure_parts(block, regions, other, confidence)])
        ids, rows = _reduce(np.concatenate([open_ids, block.ids]), parts)
        has_ended = np.isin(ids, block.ids[block.is_last])
        open_ids, open_rows, rows = ids[~has_ended], rows[~has_ended], rows[has_ended]
        is_matched, is_counted = _judge(*rows[:, :_BOUNDARY].T)
        boxes, scores = np.abs(rows[:, _BOX:]), score_of_level[rows[:, _LEVEL]]
        found = MatchedObjects(boxes, rows[:, _CLASS], rows[:, _SCORED], scores, is_matched, rows[:, _BOUNDARY:_LEVEL])
        yield found.select(is_counted)


def _reduce(ids: np.ndarray, parts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Join the rows that have the same id. Return the sorted ids and their rows."""
    order = np.argsort(ids)
    ids, parts = ids[order], parts[order]
    starts = np.flatnonzero(np.diff(ids, prepend=-1))
    sums, maxima = np.add.reduceat(parts[:, :_LEVEL], starts), np.maximum.reduceat(parts[:, _LEVEL:], starts)
    return ids[starts], np.hstack([sums, maxima])


def _measure_parts(block: RegionBlock, regions: Regions, other: Raster, confidence: Confidence | None) -> np.ndarray:
    """Return a row for each part in a block. The box's left and top are negated, so that all its sides are maxima."""
    window, margin = block.window, BOUNDARY_TOLERANCE + 1
    first, second = (read_padded(raster, window, margin, regions.region) for raster in (regions.classes, other))
    is_unknown = (first == IGNORE) | (second == IGNORE)
    on_boundary, is_near = np.zeros((2, *first.shape), bool)
    for index in np.unique(block.classes).tolist():
        boundary = find_boundary(first == index, is_unknown)
        on_boundary |= boundary
        is_near |= boundary & find_near(find_boundary(second == index, is_unknown))

    starts, lengths, labels = find_row_runs(block.labels)
    inner = np.s_[margin:-margin, margin:-margin]
    masks = ~is_unknown, first == second, on_boundary, is_near
    sums = [np.add.reduceat(mask[inner].ravel().view(np.uint8), starts, dtype=np.uint16) for mask in masks]
    levels = np.zeros_like(starts)
    if confidence is not None:
        levels = np.maximum.reduceat(confidence.levels.read(window).ravel(), starts)
    y, x = np.divmod(starts, window.width)
    y, x = y + window.top, x + window.left
    runs = np.column_stack([lengths, *sums, levels, block.classes[labels - 1], -x, -y, x + lengths, y + 1])
    return _reduce(labels[labels > 0], runs[labels > 0])[1]


def count_at_thresholds(
    truth: Raster,
    foreground: Raster,
    levels: Raster,
    region: Window,
    background: int,
    steps: np.ndarray,
    areas: np.ndarray,
) -> ThresholdCounts:
    """Count the regions and pixels that remain at each of the rising `steps` of `levels`, and each of the `areas`.

    `foreground` has each pixel's likeliest class besides the background. For speed, regions are not joined across
    blocks here, so the counts of a larger image are estimates.
    """
    by_class: dict[int, list[np.ndarray]] = {}
    scored = 0
    for window in split_into_blocks(region, _COUNTING_BLOCK_SIDE):
        true_block, *predicted = (raster.read(window)[:, :, 0] for raster in (truth, foreground, levels))
        counts = _count_block(true_block, *predicted, background=background, steps=steps, areas=areas)
        scored += counts.scored
        for index, *columns in zip(counts.classes.tolist(), *counts[1:4], strict=True):
            by_class[index] = list(map(np.add, by_class[index], columns)) if index in by_class else columns
    shapes = (len(areas),), (2,), (len(steps), len(areas), len(Kept))
    labelled, totals, kept = (
        np.array([row[column] for row in by_class.values()], np.int64).reshape(-1, *shape)
        for column, shape in enumerate(shapes)
    )
    return ThresholdCounts(np.array(list(by_class), np.int64), labelled, totals, kept, scored)


def _count_block(
    truth: np.ndarray,
    foreground: np.ndarray,
    levels: np.ndarray,
    *,
    background: int,
    steps: np.ndarray,
    areas: np.ndarray,
) -> ThresholdCounts:
    true_labels, true_classes = label_regions(truth, background)
    true_areas = np.bincount(true_labels[true_labels > 0], minlength=len(true_classes) + 1)[1:]
    reached = cv2.LUT(levels, np.searchsorted(steps, np.arange(256), side="right").astype(np.uint8))
    reached[foreground == IGNORE] = 0
    # Each threshold keeps or drops whole runs, so the work below follows the outlines and not the area.
    starts, lengths, _ = find_row_runs(reached, foreground, truth)
    columns = (values.ravel()[starts] for values in (reached, foreground, truth, true_labels))
    runs = np.stack([starts, lengths, *columns])
    runs = runs[:, runs[2] > 0]
    classes = np.union1d(true_classes, runs[3])
    true_rows, width = np.searchsorted(classes, true_classes), truth.shape[1]

    def count_reaching(rows: np.ndarray, sizes: np.ndarray, weights: np.ndarray | None, length: int) -> np.ndarray:
        """Sum weights (length, A) by row, over the entries whose sizes reach each area."""
        cells = rows * (len(areas) + 1) + np.searchsorted(areas, sizes, side="right")
        sums = np.bincount(cells, weights, length * (len(areas) + 1)).reshape(length, len(areas) + 1)
        return sums[:, :0:-1].cumsum(axis=1)[:, ::-1]

    kept = np.zeros((len(classes), len(steps), len(areas), len(Kept)), np.int64)
    for index in range(runs[2].max(initial=0)):
        before, runs = runs.shape[1], runs[:, runs[2] > index]
        if index and runs.shape[1] == before:
            kept[:, index] = kept[:, index - 1]
            continue
        starts, lengths, _, run_classes, run_truth, true_ids = runs
        ends, is_first = starts + lengths, starts % width == 0
        is_first[0] = True
        is_first[1:] |= (starts[1:] != ends[:-1]) | (run_classes[1:] != run_classes[:-1])
        labels, region_classes = label_runs(starts[is_first], ends[np.roll(is_first, -1)], run_classes[is_first], width)
        labels, rows = labels[np.cumsum(is_first) - 1], np.searchsorted(classes, region_classes)
        is_hit = run_truth == run_classes
        sizes, unscored, shared = (np.bincount(labels, lengths * some) for some in (1, run_truth == IGNORE, is_hit))
        is_matched, is_counted = _judge(sizes, sizes - unscored, shared)
        for column, weights in enumerate((is_counted, is_matched, sizes - unscored, shared), Kept.PREDICTED):
            kept[:, index, :, column] = count_reaching(rows, sizes, weights, len(classes))
        covered = count_reaching(true_ids[is_hit] - 1, sizes[labels[is_hit]], lengths[is_hit], len(true_areas))
        np.add.at(kept[:, index, :, Kept.FOUND], true_rows, _MATCH_DIVISOR * covered >= true_areas[:, None])
    totals = np.column_stack([np.bincount(true_rows, weights, len(classes)) for weights in (None, true_areas)])
    return ThresholdCounts(
        classes,
        count_reaching(true_rows, true_areas, None, len(classes)),
        totals,
        kept,
        int(np.count_nonzero(truth != IGNORE)),
    )
