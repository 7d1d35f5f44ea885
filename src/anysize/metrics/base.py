"""`Scores`, the base class of a task's metrics over a set of images."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np

from anysize.metrics.boundaries import BOUNDARY_TOLERANCE
from anysize.metrics.detection import describe_failure
from anysize.metrics.intervals import Interval, Resampling
from anysize.metrics.outcomes import Collector, ImageOutcome, count_confusions
from anysize.metrics.sequences import KeptPlane
from anysize.metrics.tables import describe_choice, format_metric, tabulate_images, tabulate_objects
from anysize.metrics.thresholds import ThresholdChoice
from anysize.metrics.totals import Rate, Totals
from anysize.metrics.tracks import TRACK_DEFINITION, TRACK_LABELS
from anysize.structures import Schema


def mean_score(scores: np.ndarray | Sequence[float | None]) -> float | None:
    """Return the mean of the scores that are neither NaN nor None, or None if there are none."""
    values = np.asarray(scores, np.float64)
    values = values[~np.isnan(values)]
    return float(values.mean()) if len(values) else None


def key_by_class_name(schema: Schema, metrics: Sequence[dict[str, Any]]) -> dict[str, dict[str, Any]]:
    """Turn a list of each class's metrics into the JSON's `per_class`. A repeated name gets the class's value added."""
    per_class: dict[str, dict[str, Any]] = {}
    for entry, class_metrics in zip(schema.classes, metrics, strict=True):
        name = f"{entry.name} ({entry.value})" if entry.name in per_class else entry.name
        per_class[name] = {"value": entry.value, **class_metrics}
    return per_class


class PartialScores(NamedTuple):
    """One rank's picklable statistics, by image name."""

    statistics: dict[str, Any]
    per_image: dict[str, float | None]
    planes: dict[str, KeptPlane]
    collectors: dict[str, Collector]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Scores(ABC):
    """A task's metrics over a set of images. Scores run from 0 to 100, and are None where they are undefined."""

    table_headings: ClassVar[dict[str, str]]
    """The heading of each column of `table`, by JSON key. The first column's key is "name"."""
    noun: ClassVar[str]
    """What the object-level metrics count, in the singular."""
    has_areas: ClassVar[bool] = True

    per_image: dict[str, float | None]
    """The primary metric of each image."""
    tracks: dict[str, Any] = field(default_factory=dict)
    """The metrics of tracks by JSON key, if the labels have tracks."""
    threshold: float | None = None
    """The lowest score or foreground probability that counts. None means that the likeliest class does."""
    choice: ThresholdChoice | None = None
    """How the threshold was chosen, if these images had a part in it."""
    outcomes: dict[str, ImageOutcome] = field(default_factory=dict)
    """Each image's result at the threshold, in the order of `per_image`."""
    curve_points: dict[str, Any] = field(default_factory=dict)
    resampling: Resampling | None = None
    error_of_miss: float = 0.0
    """About what one missed point adds to the sum of the errors, in pixels."""
    trained_on: frozenset[str] = frozenset()
    """The images that the model was trained on."""
    collected: dict[str, Any] = field(default_factory=dict)
    """What each `Collector` returned."""
    partial: PartialScores | None = None
    """The statistics of all images, which can be pooled with those of other images."""

    @abstractmethod
    def _compute_headline(self, keep: np.ndarray, classes: Sequence[int] | slice) -> dict[str, float | None]:
        """Return the task's main metrics, the primary one first, on the images that (N,) bools keep."""

    @abstractmethod
    def _compute_metrics(self) -> dict[str, Any]:
        """Return the metrics by JSON key, with those of each class under `per_class`."""

    @abstractmethod
    def _summary_labels(self) -> dict[str, str]:
        """Return the label of each metric in `summary` by JSON key, with the primary metric first."""

    @abstractmethod
    def definition(self) -> str:
        """Return a sentence or two on how the metrics are computed."""

    @abstractmethod
    def foreground_score(self) -> float | None:
        """Return a score that is 0 for any constant prediction, or None if the labels have no foreground."""

    @abstractmethod
    def failure(self) -> str | None:
        """If the model is useless on these images, say why, as a sentence without its subject "the model"."""

    @abstractmethod
    def missed_classes(self) -> list[str]:
        """Return the names of the classes that are labelled but never predicted."""

    @property
    def primary_metric(self) -> float:
        """The primary metric, by which training picks the best weights."""
        return self.foreground_score() or 0.0

    def _describe_detection_failure(self) -> str | None:
        """Implement `failure` for objects and points."""
        assert self.threshold is not None
        counts = self._totals.summarise_objects()
        found = counts["labelled"] - counts["missed"]
        return describe_failure(f"{self.noun}s", found, counts["predicted"], counts["labelled"], self.threshold)

    def calibration(self) -> dict[str, Any]:
        """Return the settings that were tuned on these images, by plan key. They are stored with the weights."""
        return {}

    def confusion(self) -> np.ndarray | None:
        """Return the confusion matrix, with a row for each labelled class, if there are several classes.

        That of objects or points is (K + 1, K + 1), and its last row and column stand for nothing.
        """
        classes = len(self._metrics["per_class"])
        return count_confusions(self.outcomes.values(), classes) if classes > 1 else None

    def curves(self) -> dict[str, Any]:
        """Return rising `thresholds`, and lists of rates at them under `images`, `objects` and perhaps `pixels`."""
        return self.curve_points

    @cached_property
    def _totals(self) -> Totals:
        return Totals(list(self.outcomes.values()), has_areas=self.has_areas)

    def proportions(self, classes: Sequence[int] | None = None) -> dict[str, Rate]:
        """Return each image's counts for the metrics of `headline` that are plain rates."""
        return self._totals.list_rates(classes)

    def headline(self, weights: np.ndarray, classes: Sequence[int] | None = None) -> dict[str, np.ndarray]:
        """Return the main metrics (R,) by dotted JSON key, the primary one first, with NaN where one is undefined.

        Each row of `weights` (R, N) is 1 for the images to score, in the order of `per_image`, and otherwise 0.
        """
        rows = [self._compute_headline(row > 0, slice(None) if classes is None else classes) for row in weights]
        metrics = {key: np.array([row[key] for row in rows], np.float64) for key in rows[0]}
        with np.errstate(invalid="ignore"):
            for key, (hits, trials) in self.proportions(classes).items():
                metrics[key] = 100 * (weights @ hits.astype(np.float64)) / (weights @ trials.astype(np.float64))
        return metrics

    def headline_labels(self) -> dict[str, str]:
        """Return a label for each key of `headline`, and for the other metrics of the summary."""
        noun = self.noun.capitalize()
        return self._summary_labels() | {
            "object_level.recall": f"{noun} recall",
            "object_level.precision": f"{noun} precision",
            "image_level.recall": "Image recall",
            "image_level.precision": "Image precision",
            "image_level.false_alarm_rate": "Image false-alarm rate",
        }

    @cached_property
    def intervals(self) -> dict[str, Interval | None]:
        """The 95% confidence intervals of the metrics of `headline`. None means that there are too few images."""
        if self.resampling is None:
            return {}
        return self.resampling.compute_intervals(
            self.headline, self.proportions(), unbounded=("mean_error",), error_of_miss=self.error_of_miss
        )

    @cached_property
    def _metrics(self) -> dict[str, Any]:
        metrics = self._compute_metrics()
        if self.outcomes:
            metrics |= self._totals.summarise()
            metrics["image_level"]["threshold"] = self.threshold
            metrics["image_level"]["cross_fitted"] = self.choice.cross_fitted if self.choice else None
            for index, class_metrics in enumerate(metrics["per_class"].values()):
                class_metrics |= self._totals.summarise([index])
        choice: dict[str, Any] = {"threshold_chosen_here": self.choice is not None}
        choice |= {"target_recall": self.choice.target_recall} if self.choice and self.choice.target_recall else {}
        return metrics | {"threshold": self.threshold} | choice | self.tracks | {"images": len(self.per_image)}

    def as_json(self) -> dict[str, Any]:
        return self._metrics | {
            "intervals": {key: interval and list(interval) for key, interval in self.intervals.items()},
            "sources": self.resampling.sources if self.resampling else None,
            "remarks": self.remarks(),
            "curves": self.curves(),
            "per_image": self.per_image,
            "suspects": self.collected.get("suspects", []),
        }

    def _has_negatives(self) -> bool:
        return bool(self.outcomes and self._metrics["image_level"]["negatives"])

    def summary_rows(self) -> list[tuple[str, str, str]]:
        """Return the main metrics as a label, a formatted value, and its interval or nothing."""
        labels = self.headline_labels() if self.outcomes else self._summary_labels()
        labels |= (TRACK_LABELS if self.tracks else {}) | {"images": "Images"}
        rows = []
        for key, label in labels.items():
            section, _, name = key.rpartition(".")
            if section == "image_level" and not self._has_negatives():
                continue
            value, interval = self._metrics.get(section, self._metrics)[name], self.intervals.get(key)
            rows.append((label, format_metric(key, value), "({:.2f} to {:.2f})".format(*interval) if interval else ""))
        return rows

    def summary(self) -> list[tuple[str, str]]:
        """Return the main metrics as pairs of a label and a formatted value, with its interval."""
        return [(label, f"{value} {interval}".strip()) for label, value, interval in self.summary_rows()]

    def remarks(self) -> list[str]:
        """Return the sentences that say how far the scores can be trusted."""
        remarks = describe_choice(self.choice, self._metrics, self.noun) if self.choice else []
        return remarks + ([self.resampling.describe(self.intervals)] if self.resampling else [])

    def explain(self) -> str:
        """Return `definition`, followed by those of the metrics that all tasks share."""
        text = f"{self.definition()} An image is flagged if any {self.noun} is predicted in it. "
        text += "Count error is the mean difference between an image's predicted and labelled counts."
        if self.has_areas:
            text += (
                " Area error is that of the areas, as a percentage of the labelled area. Boundary F1 compares the "
                f"outlines of matched {self.noun}s, within {BOUNDARY_TOLERANCE} px. Small is under 32x32 px of area, "
                "and large is from 96x96 px."
            )
        return f"{text} {TRACK_DEFINITION}" if self.tracks else text

    def table(self) -> list[list[str]]:
        """Return a row of headings, then a row of formatted metrics for each class."""
        keys = list(self.table_headings)[1:]
        rows = [list(self.table_headings.values())]
        for name, metrics in self._metrics["per_class"].items():
            rows.append([name, *(format_metric(key, metrics[key]) for key in keys)])
        return rows

    def tables(self) -> dict[str, list[list[str]]]:
        """Return `table`, and those of objects and of images by size and by class, by title."""
        tables = {"Classes": self.table()}
        if self.outcomes:
            tables[f"{self.noun.capitalize()}s"] = tabulate_objects(self._metrics, self.noun)
        if self._has_negatives():
            tables["Images"] = tabulate_images(self._metrics, self.noun)
        return tables
