"""Results at many thresholds and minimum areas: their curves, and the choice of one operating point.

Shapes: N images, C classes, T thresholds and A minimum areas.
"""

from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import Any, NamedTuple, Self

import numpy as np

from anysize.metrics.outcomes import ImageDetections
from anysize.metrics.totals import list_image_rates, percentage, summarise_images

_NEAR_ONE = [0.998, 0.999, 0.9995, 0.9999, 0.99999]
FINE_THRESHOLDS = np.array([0.001, 0.002, 0.005, *np.arange(1, 100) / 100, 0.995, *_NEAR_ONE])
COARSE_THRESHOLDS = np.array([0.02, 0.05, *np.arange(1, 10) / 10, 0.95, 0.98, 0.995, 0.999, 0.9999, 0.99999])
"""A semantic model's regions must be found again for each threshold, so it gets these unless a recall is asked for."""
MIN_AREAS = np.array([0, *2 ** np.arange(2, 13)])
DEFAULT_THRESHOLD = 0.5

_MIN_IMAGES_OF_EACH_KIND = 3
_IMAGE_WEIGHT, _REGION_WEIGHT = 2.0, 0.1
_COST_OF_CHANGE, _COST_PER_STEP = 0.002, 0.0005
"""A setting leaves its default only for a gain above these, so a few images that cannot tell change nothing."""
_MIN_KEPT_SHARE = 0.75
_MIN_IOU = 0.01
_FOLDS = 5


class ThresholdChoice(NamedTuple):
    """A threshold that was chosen on the images that it is reported on, now or earlier."""

    target_recall: float | None = None
    cross_fitted: dict[str, Any] | None = None
    """The image-level metrics from `cross_fit`."""
    earlier_images: int = 0
    """If it was chosen earlier, how many of the images had a part in that."""


class OperatingPoint(NamedTuple):
    """The indices of a threshold and of a minimum area, and whether outlines stay at the default threshold."""

    threshold: int
    area: int = 0
    uses_hysteresis: bool = False


class Kept(IntEnum):
    """What is counted at each operating point. FOUND counts labelled objects, and CORRECT predicted ones."""

    FOUND, PREDICTED, CORRECT, PIXELS, CORRECT_PIXELS = range(5)


class ThresholdCounts(NamedTuple):
    """One image's counts at each operating point."""

    classes: np.ndarray
    labelled: np.ndarray
    """(C, A) the number of labelled objects that reach each area."""
    totals: np.ndarray
    """(C, 2) the number of labelled objects and of their pixels."""
    kept: np.ndarray
    """(C, T, A, len(Kept))."""
    scored: int
    """The number of pixels that are not ignored. For objects and points, it is 1 if the image counts at all."""

    @classmethod
    def of(cls, detections: ImageDetections, is_counted: bool, thresholds: np.ndarray) -> Self:
        """Count objects or points, with all classes as one, and without their pixels."""
        labelled, predicted = detections
        kept = np.zeros((1, len(thresholds), 1, len(Kept)), np.int32)
        groups = labelled.scores[labelled.is_matched], predicted.scores, predicted.scores[predicted.is_matched]
        for index, scores in enumerate(groups):
            kept[0, :, 0, index] = len(scores) - np.searchsorted(np.sort(scores), thresholds)
        count = len(labelled.classes)
        return cls(np.zeros(1, np.int64), np.array([[count]]), np.array([[count, 0]]), kept, int(is_counted))

    def at(self, thresholds: np.ndarray, areas: list[int] | slice = slice(None)) -> "ThresholdCounts":
        """Keep the thresholds and the minimum areas with these indices."""
        return self._replace(labelled=self.labelled[:, areas], kept=self.kept[:, thresholds][:, :, areas])


class PooledCounts:
    """The counts of N images, summed by class, with the image-level decisions."""

    def __init__(self, images: Sequence[ThresholdCounts]) -> None:
        classes = np.unique(np.concatenate([image.classes for image in images]))
        self.labelled, self.totals, self.kept = (
            np.zeros((len(classes), *column.shape[1:]), np.int64) for column in images[0][1:4]
        )
        for image in images:
            rows = np.searchsorted(classes, image.classes)
            self.labelled[rows] += image.labelled
            self.totals[rows] += image.totals
            self.kept[rows] += image.kept
        self.is_positive = np.array([image.totals.any() for image in images])
        self.is_negative = ~self.is_positive & [image.scored > 0 for image in images]
        self._scored = sum(image.scored for image in images)
        self.is_flagged = np.array([image.kept[..., Kept.PREDICTED].any(axis=0) for image in images])
        """(N, T, A)."""

    def compute_curves(self, thresholds: np.ndarray) -> dict[str, Any]:
        """Return precision and recall at each threshold and the first minimum area."""
        kept, (objects, pixels) = self.kept[:, :, 0].sum(axis=0), self.totals.sum(axis=0)
        rates = [list_image_rates(self.is_positive, self.is_negative, flags) for flags in self.is_flagged[:, :, 0].T]
        curves: dict[str, Any] = {"thresholds": thresholds.tolist()}
        curves["images"] = {key: [rate[key].compute() for rate in rates] for key in rates[0]}
        curves["objects"] = {
            "precision": [percentage(row[Kept.CORRECT], row[Kept.PREDICTED]) for row in kept],
            "recall": [percentage(row[Kept.FOUND], objects) for row in kept],
        }
        if pixels:
            curves["pixels"] = {
                "precision": [percentage(row[Kept.CORRECT_PIXELS], row[Kept.PIXELS]) for row in kept],
                "recall": [percentage(row[Kept.CORRECT_PIXELS], pixels) for row in kept],
            }
        return curves

    def choose_by_recall(self, target: float, area: int = 0) -> int | None:
        """Return the index of the highest threshold that flags `target` of the images with objects, if there are any.

        If all images have objects, one detection in each would do, so the share must hold for the objects too.
        Where no threshold reaches it, the result is the highest one that comes closest.
        """
        if not self.is_positive.any():
            return None
        recalls = [self.is_flagged[self.is_positive, :, area].mean(axis=0)]
        if not self.is_negative.any():
            recalls.append(self.kept[:, :, area, Kept.FOUND].sum(axis=0) / self.totals[:, 0].sum())
        return min(int(np.flatnonzero(recall >= min(target - 1e-9, recall.max()))[-1]) for recall in recalls)

    def choose_best(self, thresholds: np.ndarray) -> OperatingPoint:
        """Return the threshold and the minimum area that serve a semantic model best.

        The measure is IoU, a little of the regions' F1 and, as far as there are images without any region, the
        image-level recall less the false-alarm rate. With such images, a higher threshold may only drop regions, and
        leave the outlines of the others as they are.
        """
        default = int(np.abs(thresholds - DEFAULT_THRESHOLD).argmin())
        is_labelled = self.totals[:, 0] > 0
        if not is_labelled.any():
            return OperatingPoint(default)
        found, predicted, correct, pixels, correct_pixels = np.moveaxis(self.kept[is_labelled], -1, 0)
        objects, labelled_pixels = self.totals[is_labelled].T[:, :, None, None]
        recall, precision = found / objects, correct / np.maximum(predicted, 1)
        f1 = 2 * recall * precision / np.maximum(recall + precision, 1e-9)
        unions = labelled_pixels + pixels - correct_pixels
        iou = (correct_pixels / unions).mean(axis=0)
        background_iou = (self._scored - unions.sum(axis=0)) / np.maximum(self._scored - correct_pixels.sum(axis=0), 1)
        # The best operating point of a model that is no better than a constant would fit noise, and hide its failure.
        gain = len(objects) * iou + background_iou - 1 + labelled_pixels.sum() / self._scored
        if len(thresholds) > 1 and (len(objects) * iou[default, 0] < _MIN_IOU or gain[default, 0] <= 0):
            return OperatingPoint(default)
        overlap = iou + background_iou / len(objects)
        value = overlap + _REGION_WEIGHT * f1.mean(axis=0)
        positives, negatives = self.is_flagged[self.is_positive], self.is_flagged[self.is_negative]
        uses_hysteresis = np.zeros(value.shape, bool)
        if min(len(positives), len(negatives)) >= _MIN_IMAGES_OF_EACH_KIND:
            uses_hysteresis = (overlap <= overlap[default]) | (thresholds < DEFAULT_THRESHOLD)[:, None]
            value[default:] += np.maximum(overlap[default] - overlap[default:], 0)
            weight = _IMAGE_WEIGHT * min(2 * len(negatives) / (len(positives) + len(negatives)), 1)
            # A change from the default counts for one standard error less than these images show.
            changes = (
                (flags != flags[:, default, 0, None, None]).mean(axis=0) / len(flags)
                for flags in (positives, negatives)
            )
            measured = positives.mean(axis=0) - negatives.mean(axis=0)
            separation = _smooth(measured, thresholds)
            # A lower threshold widens every outline, so a larger margin alone is no reason for it.
            separation[:default] = np.minimum(separation, separation[default] + measured - measured[default])[:default]
            value += weight * (separation - np.sqrt(sum(changes)))
        for steps in np.ix_(np.abs(np.arange(len(thresholds)) - default), np.arange(value.shape[1])):
            value -= _COST_OF_CHANGE * (steps > 0) + _COST_PER_STEP * steps
        # New images have smaller objects than the smallest of a few, so the limit is at most a quarter of a usual size.
        is_usual = (self.labelled >= _MIN_KEPT_SHARE * self.totals[:, :1]).all(axis=0)
        value[:, max(is_usual.sum() - 2, 1) :] = -np.inf
        threshold, area = np.unravel_index(value.argmax(), value.shape)
        return OperatingPoint(int(threshold), int(area), bool(uses_hysteresis[threshold, area]))


def _smooth(values: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """Average neighbouring operating points (T, A). That prefers one with a margin to one that just fits the images.

    Along the thresholds, it gives the values that would be expected if each image's logit had logistic noise.
    """
    odds = thresholds / np.maximum(1 - thresholds, 1e-9)
    between = np.sqrt(odds[1:] * odds[:-1])
    values = np.diff(between / (between + odds[:, None]), prepend=0, append=1) @ values
    padded = np.pad(values, ((0, 0), (1, 1)), mode="edge")
    # An area that removes no false alarm must get no credit for those that the next one removes.
    return np.minimum(values, (padded[:, :-2] + 2 * padded[:, 1:-1] + padded[:, 2:]) / 4)


def cross_fit(
    flag: Callable[[np.ndarray], np.ndarray], counts: PooledCounts, units: np.ndarray
) -> dict[str, Any] | None:
    """Return image-level metrics in which each image is judged by a threshold that other sources chose.

    `flag(keep)` chooses on the images that (N,) bools keep, and returns (N,) bools for the images that this flags.
    `units` (N,) has each image's source. The result is None if there are too few images with objects or without.
    """
    with_objects, without = (np.unique(units[is_kind]) for is_kind in (counts.is_positive, counts.is_negative))
    if min(len(with_objects), len(without)) < _MIN_IMAGES_OF_EACH_KIND:
        return None
    # The sources with objects are dealt first, so that every fold has its share of them.
    fold_of = np.zeros(units.max() + 1, np.int64)
    order = np.concatenate([with_objects, np.setdiff1d(without, with_objects)])
    fold_of[order] = np.arange(len(order)) % _FOLDS
    is_flagged = np.zeros(len(units), bool)
    for fold in np.unique(fold_of[units]):
        is_left_out = fold_of[units] == fold
        is_flagged[is_left_out] = flag(~is_left_out)[is_left_out]
    return summarise_images(list_image_rates(counts.is_positive, counts.is_negative, is_flagged))
