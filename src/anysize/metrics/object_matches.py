"""Matching predicted with labelled objects, as COCO does.

The results equal those of pycocotools, but only objects whose boxes overlap are compared. pycocotools compares every
pair and stores whole-image RLE in 32 bits, neither of which suits a slide with 100,000 objects.

Shapes: D predicted objects, G labelled objects, K classes, S size ranges and T IoU thresholds.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from anysize.geometry import Window
from anysize.metrics.boundaries import compare_boundaries
from anysize.metrics.detection import COCO_THRESHOLDS, IGNORED, TRUE_POSITIVE, average_precision, match_pairs
from anysize.metrics.outcomes import SIZE_LIMITS, ImageDetections, MatchedObjects
from anysize.metrics.sequences import KeptPlane
from anysize.metrics.volumes import compare_volume
from anysize.structures import Labels
from anysize.structures.boxes import box_areas, find_overlaps, shared_box_areas
from anysize.structures.masks import CroppedMask
from anysize.structures.objects import Objects, shared_mask_areas

MOSTLY_UNLABELLED = "mostly_unlabelled"
"""The bool column of the objects that had at least half of their pixels outside the labelled region."""
_AREA_RANGES = np.array([(0, np.inf), *pairwise([0, *SIZE_LIMITS.values()])])


class ObjectMatches(NamedTuple):
    """The outcome of matching predicted with labelled objects, in one image or in many."""

    classes: np.ndarray
    scores: np.ndarray
    match_labels: np.ndarray
    """(D, S, T) int8: whether each prediction is a true positive, a false positive or ignored."""
    true_classes: np.ndarray
    is_target: np.ndarray
    """(G, S) bool: true for labelled objects that are in the size range and not a crowd."""

    @classmethod
    def concatenate(cls, images: Sequence["ObjectMatches"]) -> "ObjectMatches":
        return cls(*map(np.concatenate, zip(*images, strict=True)))

    def compute_aps(self, classes: int) -> np.ndarray:
        """Return AP (K, S, T) from 0 to 100, with NaN where no object is labelled."""
        aps = np.full((classes, self.is_target.shape[1], len(COCO_THRESHOLDS)), np.nan)
        order = np.argsort(-self.scores, kind="stable")
        for class_index in np.unique(self.true_classes):
            ranked = self.match_labels[order[self.classes[order] == class_index]]
            labelled = self.is_target[self.true_classes == class_index].sum(axis=0)
            for size in np.flatnonzero(labelled):
                for iou_index, column in enumerate(ranked[:, size].T):
                    is_match = column[column != IGNORED] == TRUE_POSITIVE
                    aps[class_index, size, iou_index] = average_precision(is_match, labelled[size])
        return 100 * aps

    def select(self, predicted: np.ndarray, labelled: np.ndarray) -> "ObjectMatches":
        """Keep the objects that (D,) and (G,) bools mark, and only the first size range, which holds all sizes."""
        kept = self.classes[predicted], self.scores[predicted], self.match_labels[predicted, :1]
        return ObjectMatches(*kept, self.true_classes[labelled], self.is_target[labelled, :1])


class ImageMatches(NamedTuple):
    masks: ObjectMatches
    boxes: ObjectMatches
    detections: ImageDetections
    """The matches at IoU 0.5, in which a mask that was predicted with several classes keeps only its best."""


def match_image(predicted: Objects, distinct: Objects, truth: Objects, region: Window) -> ImageMatches:
    """Match objects that are relative to `region`. `distinct` is `predicted` without its duplicates across classes."""
    masks, partners = _match_objects(predicted, truth)
    counted, partners = (masks, partners) if len(distinct) == len(predicted) else _match_objects(distinct, truth)
    boundaries = np.zeros((len(distinct), 2, 2), np.int64)
    for row in np.flatnonzero(counted.match_labels[:, 0, 0] == TRUE_POSITIVE).tolist():
        boundaries[row] = compare_boundaries(truth.patch(partners[row]), distinct.patch(row), region.size)
    corner = np.tile([region.left, region.top], 2)
    places = [(objects.boxes + corner, objects.pixel_counts()) for objects in (truth, distinct)]
    detections = _list_detections(counted, partners, places, boundaries)
    return ImageMatches(masks, _match_objects(predicted, truth, by_box=True)[0], detections)


def _list_detections(
    matches: ObjectMatches, partners: np.ndarray, places: list[tuple[np.ndarray, np.ndarray]], boundaries: np.ndarray
) -> ImageDetections:
    """`places` has the boxes and areas of the labels, then of the predictions. So has `boundaries` (D, 2, 2)."""
    (true_boxes, true_areas), (boxes, areas) = places
    match_labels = matches.match_labels[:, 0, 0]
    is_match = match_labels == TRUE_POSITIVE
    scores, true_boundaries = np.full(len(true_areas), np.nan), np.zeros((len(true_areas), 2), np.int64)
    scores[partners[is_match]], true_boundaries[partners[is_match]] = matches.scores[is_match], boundaries[is_match, 0]
    labelled = MatchedObjects(true_boxes, matches.true_classes, true_areas, scores, scores >= 0, true_boundaries)
    predicted = MatchedObjects(boxes, matches.classes, areas, matches.scores, is_match, boundaries[:, 1])
    return ImageDetections(labelled.select(matches.is_target[:, 0]), predicted.select(match_labels != IGNORED))


def _match_objects(predicted: Objects, truth: Objects, *, by_box: bool = False) -> tuple[ObjectMatches, np.ndarray]:
    """Match by mask IoU or box IoU. `predicted` is sorted by descending score. See `match_pairs` for the partners."""
    true_boxes = truth.given_boxes if by_box and truth.given_boxes is not None else truth.boxes
    # Each pair that overlaps is a cell of the sparse (D, G) matrix of IoUs, in row order.
    rows, columns = find_overlaps(predicted.boxes, true_boxes)
    is_same_class = predicted.classes[rows] == truth.classes[columns]
    rows, columns = rows[is_same_class], columns[is_same_class]
    if by_box:
        intersections = shared_box_areas(predicted.boxes[rows], true_boxes[columns])
        areas, true_areas = box_areas(predicted.boxes), box_areas(true_boxes)
    else:
        intersections = shared_mask_areas(predicted, truth, rows, columns)
        areas, true_areas = predicted.pixel_counts(), truth.pixel_counts()
    unions = np.where(truth.crowd[columns], areas[rows], areas[rows] + true_areas[columns] - intersections)
    ious = intersections / unions

    is_target = _is_in_area_ranges(truth.pixel_counts() if truth.areas is None else truth.areas) & ~truth.crowd[:, None]
    is_counted = ~predicted.columns.get(MOSTLY_UNLABELLED, np.zeros(len(predicted), bool))
    match_labels, partners = match_pairs(
        rows, columns, ious, _is_in_area_ranges(areas) & is_counted[:, None], is_target, truth.crowd
    )
    assert predicted.scores is not None
    return ObjectMatches(predicted.classes, predicted.scores, match_labels, truth.classes, is_target), partners


def match_volume(slices: Sequence[KeptPlane]) -> ImageMatches:
    """Match the objects of consecutive slices in 3D. An object's area is that of its largest mask."""
    predicted, scores, truth, mask_pairs, box_pairs = compare_volume(slices)
    is_counted = _is_in_area_ranges(predicted.areas) & ~predicted.crowd[:, None]
    is_target = _is_in_area_ranges(truth.areas) & ~truth.crowd[:, None]
    (masks, partners), (boxes, _) = (
        match_pairs(*pairs, is_counted, is_target, truth.crowd) for pairs in (mask_pairs, box_pairs)
    )
    matches = ObjectMatches(predicted.classes, scores, masks, truth.classes, is_target)
    places = [(objects.boxes[:, [0, 1, 3, 4]], objects.areas) for objects in (truth, predicted)]
    detections = _list_detections(matches, partners, places, np.zeros((len(scores), 2, 2), np.int64))
    return ImageMatches(matches, matches._replace(match_labels=boxes), detections)


def cut_to_labelled(objects: Objects, labels: Labels, region: Window) -> Objects:
    """Remove the unlabelled pixels from objects whose coordinates are relative to `region`."""
    labelled = labels.labelled
    assert labelled is not None

    def trim(cropped: CroppedMask) -> CroppedMask | None:
        inside = labelled.read(cropped.window.shift(region.top, region.left))[:, :, 0]
        return CroppedMask.tight(cropped.mask & inside, *cropped.window[:2])

    if labels.has_whole_objects:
        # Cut to the outline, a prediction that merges an object with its unlabelled neighbour would be perfect.
        inside = np.array([part.area if part else 0 for part in map(trim, objects.patches())], np.int64)
        return replace(objects, columns={MOSTLY_UNLABELLED: 2 * inside <= objects.pixel_counts()})
    cut = replace(objects, columns={"pixels": objects.pixel_counts()}).cut(trim)
    return replace(cut, columns={MOSTLY_UNLABELLED: 2 * cut.pixel_counts() <= cut.columns["pixels"]})


def _is_in_area_ranges(areas: np.ndarray) -> np.ndarray:
    low, high = _AREA_RANGES.T
    return (areas[:, None] >= low) & (areas[:, None] <= high)
