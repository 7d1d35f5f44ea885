"""Image-level and object-level metrics over the outcomes of many images, in all, by class and by size."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from anysize.metrics.outcomes import SIZE_LIMITS, Count, ImageOutcome


def percentage(part: Any, whole: Any) -> float | None:
    return float(100 * part / whole) if whole else None


class Rate(NamedTuple):
    """A proportion, as each image's counts (N,)."""

    hits: np.ndarray
    trials: np.ndarray

    def compute(self) -> float | None:
        return percentage(self.hits.sum(), self.trials.sum())


def list_image_rates(is_positive: np.ndarray, is_negative: np.ndarray, is_flagged: np.ndarray) -> dict[str, Rate]:
    """Return the rates of the decision "this image has any object", from (N,) bools."""
    is_found, is_false_alarm = is_flagged & is_positive, is_flagged & is_negative
    return {
        "precision": Rate(is_found, is_found | is_false_alarm),
        "recall": Rate(is_found, is_positive),
        "false_alarm_rate": Rate(is_false_alarm, is_negative),
    }


def summarise_images(rates: dict[str, Rate]) -> dict[str, Any]:
    (found, positives), (false_alarms, negatives) = rates["recall"], rates["false_alarm_rate"]
    counts = {"positives": positives, "found": found, "negatives": negatives, "false_alarms": false_alarms}
    return {key: rate.compute() for key, rate in rates.items()} | {
        key: int(is_so.sum()) for key, is_so in counts.items()
    }


class Totals:
    """The counts of N images, with a row for each class that occurs in an image. Points have no `has_areas`."""

    def __init__(self, outcomes: Sequence[ImageOutcome], *, has_areas: bool) -> None:
        self._has_areas, self._is_counted = has_areas, np.array([image.is_counted for image in outcomes], bool)
        self._images = np.repeat(np.arange(len(outcomes)), [len(image.classes) for image in outcomes])
        self._classes = np.concatenate([image.classes for image in outcomes])
        self._counts = np.concatenate([image.counts for image in outcomes])

    def _select(self, classes: Sequence[int] | None, size: int | None) -> tuple[np.ndarray, np.ndarray]:
        """Return the counts (..., 2, len(Count)) of some classes and one size or all: by row, and by image."""
        rows = slice(None) if classes is None else np.isin(self._classes, classes)
        by_row = self._counts[rows].sum(axis=1) if size is None else self._counts[rows, size]
        by_image = np.zeros((len(self._is_counted), 2, len(Count)), np.int64)
        np.add.at(by_image, self._images[rows], by_row)
        return by_row, by_image

    def _list_image_rates(self, by_image: np.ndarray) -> dict[str, Rate]:
        is_positive, is_flagged = by_image[:, :, Count.OBJECTS].T > 0
        return list_image_rates(is_positive, ~is_positive & self._is_counted, is_flagged)

    def list_rates(self, classes: Sequence[int] | None = None) -> dict[str, Rate]:
        """Return the proportions among the metrics, by dotted JSON key."""
        by_image = self._select(classes, None)[1]
        rates = {f"image_level.{key}": rate for key, rate in self._list_image_rates(by_image).items()}
        for side, key in enumerate(("recall", "precision")):
            rates[f"object_level.{key}"] = Rate(by_image[:, side, Count.MATCHED], by_image[:, side, Count.OBJECTS])
        return rates

    def summarise_objects(self, classes: Sequence[int] | None = None) -> dict[str, Any]:
        return self._summarise_objects(*self._select(classes, None))

    def summarise(self, classes: Sequence[int] | None = None) -> dict[str, dict[str, Any]]:
        """Return the JSON's `image_level` and `object_level`, for some classes or all."""
        by_row, by_image = self._select(classes, None)
        images, objects = summarise_images(self._list_image_rates(by_image)), self._summarise_objects(by_row, by_image)
        if self._has_areas:
            sizes = {name: self._select(classes, size) for size, name in enumerate(SIZE_LIMITS)}
            objects["by_size"] = {name: self._summarise_objects(*counts) for name, counts in sizes.items()}
            # An image has the size of its largest labelled object, which is the easiest to find.
            has_size = np.array([counts[1][:, 0, Count.OBJECTS] > 0 for counts in sizes.values()])
            images["by_size"] = {}
            for size, name in enumerate(SIZE_LIMITS):
                is_positive = has_size[size] & ~has_size[size + 1 :].any(axis=0)
                positives, found = int(is_positive.sum()), int((by_image[is_positive, 1, Count.OBJECTS] > 0).sum())
                images["by_size"][name] = {
                    "recall": percentage(found, positives),
                    "positives": positives,
                    "found": found,
                }
        return {"image_level": images, "object_level": objects}

    def _summarise_objects(self, by_row: np.ndarray, by_image: np.ndarray) -> dict[str, Any]:
        labelled, predicted = by_image.sum(axis=0).tolist()
        recall, precision = (percentage(side[Count.MATCHED], side[Count.OBJECTS]) for side in (labelled, predicted))
        surplus = np.diff(by_image[self._is_counted, :, Count.OBJECTS])
        metrics = {
            "precision": precision,
            "recall": recall,
            "f1": _compute_f1(precision, recall),
            "labelled": labelled[Count.OBJECTS],
            "missed": labelled[Count.OBJECTS] - labelled[Count.MATCHED],
            "predicted": predicted[Count.OBJECTS],
            "false_alarms": predicted[Count.OBJECTS] - predicted[Count.MATCHED],
            "count_error": float(np.abs(surplus).mean()) if len(surplus) else None,
            "count_bias": float(surplus.mean()) if len(surplus) else None,
        }
        if self._has_areas:
            extra_areas = np.diff(by_row[:, :, Count.AREA])
            metrics["area_error"] = percentage(np.abs(extra_areas).sum(), labelled[Count.AREA])
            metrics["area_bias"] = percentage(extra_areas.sum(), labelled[Count.AREA])
            shares = (percentage(side[Count.MATCHED_BOUNDARY], side[Count.BOUNDARY]) for side in (labelled, predicted))
            metrics["boundary_f1"] = _compute_f1(*shares)
        return metrics


def _compute_f1(first: float | None, second: float | None) -> float | None:
    if first == 0 or second == 0:
        return 0.0
    return None if first is None or second is None else 2 * first * second / (first + second)
