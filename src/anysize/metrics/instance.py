"""Metrics of objects: COCO's mask and box AP, and counts at one score threshold.

The results equal those of pycocotools, but only objects whose boxes overlap are compared. pycocotools compares every
pair and stores whole-image RLE in 32 bits, neither of which suits a slide with 100,000 objects.

Shapes: D predicted objects, G labelled objects, K classes, S size ranges and T IoU thresholds.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np

from anysize.analysis.linking.candidates import list_linkable, list_trackable, take_min_voxels
from anysize.data.dataset import Record
from anysize.drawing.overlays import draw_objects
from anysize.drawing.pictures import EXAMPLE_SIDE, DrawPictures, render_image, shrink_to_fit
from anysize.geometry import Size, Window, scale_size
from anysize.methods.objects import InstancePrediction, crop_to_valid
from anysize.methods.settings import InstanceSettings
from anysize.metrics.base import Scorer, Scores, key_by_class_name, mean_score
from anysize.metrics.detection import (
    COCO_THRESHOLDS,
    IGNORED,
    TRUE_POSITIVE,
    average_precision,
    best_threshold,
    describe_failure,
    match_pairs,
)
from anysize.metrics.sequences import KeptPlane, list_volumes
from anysize.metrics.volumes import VolumePairs, compare_volume
from anysize.structures import Labels, Schema
from anysize.structures.boxes import box_areas, find_overlaps, shared_box_areas
from anysize.structures.masks import CroppedMask
from anysize.structures.objects import Objects, find_duplicates, shared_mask_areas

_AREA_RANGES = {"all": (0, np.inf), "small": (0, 32**2), "medium": (32**2, 96**2), "large": (96**2, np.inf)}
_SCORE_THRESHOLDS = np.arange(1, 20) / 20
_F1_TOLERANCE = 0.01
"""On a few images, which threshold has the very best F1 is mostly noise."""
_MAX_OBJECTS_IN_EXAMPLE = 400
_MOSTLY_UNLABELLED = "mostly_unlabelled"
"""The bool column of the objects that had at least half of their pixels outside the labelled region."""
_AP_LABELS = {"mask_ap": "Mask AP", "mask_ap50": "AP50", "mask_ap75": "AP75", "box_ap": "Box AP"}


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
        aps = np.full((classes, len(_AREA_RANGES), len(COCO_THRESHOLDS)), np.nan)
        order = np.argsort(-self.scores, kind="stable")
        for class_index in np.unique(self.true_classes):
            ranked = self.match_labels[order[self.classes[order] == class_index]]
            labelled = self.is_target[self.true_classes == class_index].sum(axis=0)
            for size in np.flatnonzero(labelled):
                for iou_index, column in enumerate(ranked[:, size].T):
                    is_match = column[column != IGNORED] == TRUE_POSITIVE
                    aps[class_index, size, iou_index] = average_precision(is_match, labelled[size])
        return 100 * aps

    def count_by_class(self, classes: int, threshold: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the counts (K,) of true positives, predictions and labels, at a score threshold and IoU 0.5."""
        match_labels = np.where(self.scores >= threshold, self.match_labels[:, 0, 0], IGNORED)
        return (
            np.bincount(self.classes[match_labels == TRUE_POSITIVE], minlength=classes),
            np.bincount(self.classes[match_labels != IGNORED], minlength=classes),
            np.bincount(self.true_classes[self.is_target[:, 0]], minlength=classes),
        )


def _match_objects(predicted: Objects, truth: Objects, *, by_box: bool = False) -> ObjectMatches:
    """Match by mask IoU or box IoU, as COCO does. `predicted` is sorted by descending score."""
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
    is_counted = ~predicted.columns.get(_MOSTLY_UNLABELLED, np.zeros(len(predicted), bool))
    match_labels = match_pairs(
        rows, columns, ious, _is_in_area_ranges(areas) & is_counted[:, None], is_target, truth.crowd
    )
    assert predicted.scores is not None
    return ObjectMatches(predicted.classes, predicted.scores, match_labels, truth.classes, is_target)


def _match_volume(slices: Sequence[KeptPlane]) -> tuple[ObjectMatches, ...]:
    """Return an image's three statistics for consecutive slices. An object's size range is that of its largest mask."""
    predicted, scores, truth, mask_pairs, box_pairs = compare_volume(slices)
    is_counted = _is_in_area_ranges(predicted.areas) & ~predicted.crowd[:, None]
    is_target = _is_in_area_ranges(truth.areas) & ~truth.crowd[:, None]

    def match(pairs: VolumePairs) -> ObjectMatches:
        match_labels = match_pairs(*pairs, is_counted, is_target, truth.crowd)
        return ObjectMatches(predicted.classes, scores, match_labels, truth.classes, is_target)

    masks = match(mask_pairs)
    return masks, match(box_pairs), masks


def _cut_to_labelled(objects: Objects, labels: Labels, region: Window) -> Objects:
    """Remove the unlabelled pixels from objects whose coordinates are relative to `region`."""
    labelled = labels.labelled
    assert labelled is not None

    def trim(cropped: CroppedMask) -> CroppedMask | None:
        inside = labelled.read(cropped.window.shift(region.top, region.left))[:, :, 0]
        return CroppedMask.tight(cropped.mask & inside, *cropped.window[:2])

    if labels.has_whole_objects:
        # Cut to the outline, a prediction that merges an object with its unlabelled neighbour would be perfect.
        inside = np.array([part.area if part else 0 for part in map(trim, objects.patches())], np.int64)
        return replace(objects, columns={_MOSTLY_UNLABELLED: 2 * inside <= objects.pixel_counts()})
    cut = replace(objects, columns={"pixels": objects.pixel_counts()}).cut(trim)
    return replace(cut, columns={_MOSTLY_UNLABELLED: 2 * cut.pixel_counts() <= cut.columns["pixels"]})


def _is_in_area_ranges(areas: np.ndarray) -> np.ndarray:
    low, high = np.array(list(_AREA_RANGES.values())).T
    return (areas[:, None] >= low) & (areas[:, None] <= high)


@dataclass(frozen=True, eq=False, repr=False)
class InstanceScores(Scores):
    """The primary metric is mask AP, over the classes that have labelled objects."""

    table_headings: ClassVar = {
        "name": "Class",
        "value": "Value",
        **_AP_LABELS,
        "objects": "Labelled",
        "found": "Found",
    }

    schema: Schema
    masks: ObjectMatches
    boxes: ObjectMatches
    distinct_masks: ObjectMatches
    """The same as `masks`, but a mask that was predicted with several classes keeps only its best. Counts use this."""
    threshold: float
    volumes: int = 0
    """The number of z-stacks that were scored in 3D."""
    single_slices: int = 0
    """The number of slices that were not."""

    @cached_property
    def _aps(self) -> dict[str, np.ndarray]:
        classes = len(self.schema.classes)
        return {"mask": self.masks.compute_aps(classes), "box": self.boxes.compute_aps(classes)}

    @cached_property
    def _counts(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return self.distinct_masks.count_by_class(len(self.schema.classes), self.threshold)

    def foreground_score(self) -> float | None:
        return mean_score(self._aps["mask"][:, 0])

    def failure(self) -> str | None:
        true_positives, predicted, labelled = (int(counts.sum()) for counts in self._counts)
        return describe_failure("objects", true_positives, predicted, labelled, self.threshold)

    def missed_classes(self) -> list[str]:
        per_class = self._compute_metrics()["per_class"]
        return [name for name, metrics in per_class.items() if metrics["objects"] and not metrics["found"]]

    def calibration(self) -> dict[str, Any]:
        return {"instance.score_threshold": self.threshold}

    def definition(self) -> str:
        text = (
            "AP is COCO's, over IoU 0.5 to 0.95, at full resolution and with no limit on the objects in an image. "
            "A class with no labelled object is shown as - and is left out of the means. "
            "Objects found, precision and recall are counted at the score threshold and IoU 0.5."
        )
        if self.volumes:
            text += " The objects of z-stacks are counted and matched in 3D, but each slice's own score is in 2D."
        if self.single_slices:
            text += (
                " Slices without labelled neighbours, or whose labels do not keep their ids from slice to slice, "
                "are scored in 2D and without --min-area."
            )
        return text

    def _summarise_aps(self, classes: slice) -> dict[str, float | None]:
        """Return COCO's six AP figures for masks and for boxes, as means over some classes."""
        metrics = {}
        for kind, aps in self._aps.items():
            metrics[f"{kind}_ap"] = mean_score(aps[classes, 0])
            metrics[f"{kind}_ap50"] = mean_score(aps[classes, 0, 0])
            metrics[f"{kind}_ap75"] = mean_score(aps[classes, 0, 5])
            for index, size in enumerate(list(_AREA_RANGES)[1:], 1):
                metrics[f"{kind}_ap_{size}"] = mean_score(aps[classes, index])
        return metrics

    def _compute_metrics(self) -> dict[str, Any]:
        true_positives, predicted, labelled = (counts.tolist() for counts in self._counts)
        per_class = [
            self._summarise_aps(slice(index, index + 1)) | {"objects": labelled[index], "found": predicted[index]}
            for index in range(len(self.schema.classes))
        ]
        return {
            **self._summarise_aps(slice(None)),
            "score_threshold": self.threshold,
            "objects": sum(labelled),
            "found": sum(predicted),
            "precision": 100 * sum(true_positives) / sum(predicted) if any(predicted) else None,
            "recall": 100 * sum(true_positives) / sum(labelled) if any(labelled) else None,
            "volumes": self.volumes,
            "single_slices": self.single_slices,
            "per_class": key_by_class_name(self.schema, per_class),
        }

    def _summary_labels(self) -> dict[str, str]:
        labels = _AP_LABELS | {f"mask_ap_{size}": f"Mask AP, {size}" for size in list(_AREA_RANGES)[1:]}
        labels |= {"score_threshold": "Score threshold", "precision": "Precision", "recall": "Recall"}
        labels |= {"objects": "Objects labelled", "found": "Objects found"}
        if self.volumes:
            labels["volumes"] = "Stacks scored in 3D"
        return labels | ({"single_slices": "Slices scored in 2D"} if self.single_slices else {})


class InstanceScorer(Scorer):
    """An image's statistics are three `ObjectMatches`, in the order that `InstanceScores` takes.

    Masks are kept only for slices and frames, which are scored together at the end.
    """

    _settings: InstanceSettings

    def _score_image(
        self, record: Record, prediction: InstancePrediction, labels: Labels
    ) -> tuple[tuple[ObjectMatches, ...], float | None, DrawPictures]:
        assert labels.objects is not None
        region = record.region
        min_voxels = 0.0 if record.ref.z is None else take_min_voxels(prediction)
        predicted = prediction.objects(region)
        truth = crop_to_valid(labels.objects, prediction.image, region).pack_masks()
        if labels.labelled is not None:
            # An object that lies mostly outside may or may not have been labelled, so it is neither missed nor false.
            predicted, truth = (_cut_to_labelled(objects, labels, region) for objects in (predicted, truth))
            truth = replace(truth, crowd=truth.crowd | truth.columns[_MOSTLY_UNLABELLED])
        distinct = predicted[~find_duplicates(predicted, self._settings.duplicate_iou, across_classes=True)]
        masks, boxes = _match_objects(predicted, truth), _match_objects(predicted, truth, by_box=True)
        distinct_masks = masks if len(distinct) == len(predicted) else _match_objects(distinct, truth)
        if record.ref.z is not None:
            outside = predicted.columns.get(_MOSTLY_UNLABELLED, predicted.crowd)
            linkable = list_linkable(prediction, replace(predicted, crowd=outside))
            self._kept = KeptPlane(record.ref, region, linkable, truth, min_voxels)
        elif self.scores_tracks_of(record):
            self.keep_frame(record, list_trackable(prediction, predicted), truth)

        def draw() -> dict[str, np.ndarray]:
            window = _choose_example_window(truth, region.size)
            size = shrink_to_fit(window.size, EXAMPLE_SIDE)
            picture = render_image(prediction.image, window.shift(region.top, region.left), size)
            confident = distinct[distinct_masks.scores >= self._choose_threshold(self._statistics.values())]
            return {
                "Labels": draw_objects(picture.copy(), truth.crop(window), window.size, self._schema),
                "Prediction": draw_objects(picture, confident.crop(window), window.size, self._schema),
            }

        return (masks, boxes, distinct_masks), mean_score(masks.compute_aps(len(self._schema.classes))[:, 0]), draw

    def _choose_threshold(self, statistics: Collection[tuple[ObjectMatches, ...]]) -> float:
        best = None
        if self._calibrate and statistics:
            matches = ObjectMatches.concatenate([distinct for _, _, distinct in statistics])
            is_counted = matches.match_labels[:, 0, 0] != IGNORED
            is_match = matches.match_labels[is_counted, 0, 0] == TRUE_POSITIVE
            labelled = int(matches.is_target[:, 0].sum())
            best = best_threshold(matches.scores[is_counted], is_match, labelled, _SCORE_THRESHOLDS, _F1_TOLERANCE)
        return best or self._settings.score_threshold

    def result(self) -> InstanceScores:
        statistics, volumes = dict(self._statistics), list_volumes(self._planes)
        for names in volumes:
            for name in names[1:]:
                del statistics[name]
            statistics[names[0]] = _match_volume([self._planes[name] for name in names])
        masks, boxes, distinct = map(ObjectMatches.concatenate, zip(*statistics.values(), strict=True))
        threshold = self._choose_threshold(statistics.values())
        single_slices = sum(plane.ref.z is not None for plane in self._planes.values()) - sum(map(len, volumes))
        return InstanceScores(
            self._schema,
            masks,
            boxes,
            distinct,
            threshold,
            len(volumes),
            single_slices,
            per_image=self._per_image,
            worst_and_best=self._examples,
        )


def _choose_example_window(truth: Objects, size: Size) -> Window:
    """Return the whole image or, if it has too many objects for a small picture, a window around one of them."""
    if len(truth) <= _MAX_OBJECTS_IN_EXAMPLE:
        return Window.of(size)
    shown = scale_size(size, math.sqrt(_MAX_OBJECTS_IN_EXAMPLE / len(truth)))
    corner = truth.windows[len(truth) // 2, :2] - np.array(shown) // 2
    top, left = np.clip(corner, 0, np.subtract(size, shown)).tolist()
    return Window(top, left, *shown)
