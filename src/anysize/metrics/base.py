"""Base classes: a `Scorer` accumulates statistics image by image, and `Scores` presents the result."""

from abc import ABC, abstractmethod
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

import numpy as np

from anysize.data.dataset import Record
from anysize.drawing.pictures import DrawPictures, Example, keep_worst_and_best
from anysize.metrics.sequences import KeptPlane
from anysize.metrics.tracks import TRACK_DEFINITION, TRACK_LABELS, is_frame, score_tracks
from anysize.structures import Labels, Schema
from anysize.structures.objects import Objects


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


def _format_metric(key: str, value: Any) -> str:
    if key == "value":
        return str(value)
    if value is None:
        return "-"
    return f"{value:,}" if isinstance(value, int) else f"{value:.2f}"


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Scores(ABC):
    """A task's metrics over a set of images. Scores run from 0 to 100, and are None where they are undefined."""

    table_headings: ClassVar[dict[str, str]]
    """The heading of each column of `table`, by JSON key. The first column's key is "name"."""

    per_image: dict[str, float | None]
    """The primary metric of each image."""
    worst_and_best: list[Example] = field(default_factory=list)
    """A few images, sorted by score."""
    tracks: dict[str, Any] = field(default_factory=dict)
    """The metrics of tracks by JSON key, if the labels have tracks."""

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

    def calibration(self) -> dict[str, Any]:
        """Return the settings that were tuned on these images, by plan key. They are stored with the weights."""
        return {}

    def confusion(self) -> np.ndarray | None:
        """Return the (K, K) confusion matrix, with a row for each labelled class, if the task has one."""
        return None

    def as_json(self) -> dict[str, Any]:
        return self._compute_metrics() | self.tracks | {"images": len(self.per_image), "per_image": self.per_image}

    def summary(self) -> list[tuple[str, str]]:
        """Return the main metrics as pairs of a label and a formatted value."""
        metrics = self.as_json()
        labels = self._summary_labels() | (TRACK_LABELS if self.tracks else {}) | {"images": "Images"}
        return [(label, _format_metric(key, metrics[key])) for key, label in labels.items()]

    def explain(self) -> str:
        """Return `definition`, followed by that of the metrics of tracks if there are any."""
        return f"{self.definition()} {TRACK_DEFINITION}" if self.tracks else self.definition()

    def table(self) -> list[list[str]]:
        """Return a row of headings, then a row of formatted metrics for each class."""
        keys = list(self.table_headings)[1:]
        rows = [list(self.table_headings.values())]
        for name, metrics in self._compute_metrics()["per_class"].items():
            rows.append([name, *(_format_metric(key, metrics[key]) for key in keys)])
        return rows

    def examples(self) -> dict[str, list[Example]]:
        """Return the worst and the best images, by heading."""
        half = (len(self.worst_and_best) + 1) // 2
        worst, best = self.worst_and_best[:half], self.worst_and_best[half:][::-1]
        return {"Worst images": worst, "Best images": best} if best else {"Images, worst first": worst}


def unused_name(record: Record, taken: Container[str]) -> str:
    """Return the image's name, with the record's region added if another region of the image already has that name."""
    name, copies = record.name, 1
    while name in taken:
        name = f"{record.name} at {tuple(record.region)}" + (f" ({copies})" if copies > 1 else "")
        copies += 1
    return name


class PartialScores(NamedTuple):
    """One rank's picklable statistics, by image name."""

    statistics: dict[str, Any]
    per_image: dict[str, float | None]
    examples: list[Example]
    planes: dict[str, KeptPlane]


class Scorer(ABC):
    """Keeps each image's statistics separate until the end, so that the result does not depend on which rank scored it.

    `settings` is the task's section of the plan. With `calibrate`, as in validation, a scorer may tune settings such
    as the score threshold, and then scores with those.
    """

    def __init__(self, schema: Schema, settings: Any, *, calibrate: bool) -> None:
        self._schema, self._settings, self._calibrate = schema, settings, calibrate
        self._statistics: dict[str, Any] = {}
        self._per_image: dict[str, float | None] = {}
        self._examples: list[Example] = []
        self._planes: dict[str, KeptPlane] = {}
        self._kept: KeptPlane | None = None

    @abstractmethod
    def _score_image(self, record: Record, prediction: Any, labels: Labels) -> tuple[Any, float | None, DrawPictures]:
        """Return an image's statistics, its primary metric, and a function that draws it as an example."""

    @abstractmethod
    def result(self) -> Scores:
        """Compute the metrics over all images that were added."""

    def scores_tracks_of(self, record: Record) -> bool:
        return not self._calibrate and is_frame(record.ref)

    def keep_frame(self, record: Record, predicted: Objects, truth: Objects, radius: float = 0.0) -> None:
        """Keep an image's counted objects if it is a frame, to score their tracks. `_score_image` calls this."""
        if self.scores_tracks_of(record):
            self._kept = KeptPlane(record.ref, record.region, predicted, truth, radius=radius)

    def score_tracks(self) -> dict[str, Any]:
        """Return the metrics of tracks. Validation has none, since it chooses the threshold that they depend on."""
        threshold = getattr(self._settings, "score_threshold", 0.0)
        return {} if self._calibrate else score_tracks(self._planes.values(), threshold)

    def add(self, record: Record, prediction: Any, labels: Labels, name: str | None = None) -> None:
        """Score the record's region of an image, given the prediction from `Method.merge`."""
        name = name or unused_name(record, self._statistics)
        self._kept = None
        statistics, score, draw = self._score_image(record, prediction, labels)
        if score is not None:
            keep_worst_and_best(self._examples, name, score, draw)
        # This comes last because drawing reads the image again, and an image that fails must not be counted.
        self._statistics[name], self._per_image[name] = statistics, score
        if self._kept is not None:
            self._planes[name] = self._kept

    def partial_scores(self) -> PartialScores:
        """Return what this rank has scored, to be sent to the rank that computes the result."""
        return PartialScores(self._statistics, self._per_image, self._examples, self._planes)

    def merge(self, parts: Sequence[PartialScores], names: Sequence[str]) -> None:
        """Add the other ranks' statistics, and put the images in the order of `names`."""
        for statistics, per_image, examples, planes in parts:
            self._planes |= planes
            self._statistics |= statistics
            self._per_image |= per_image
            for example in list(examples):
                keep_worst_and_best(self._examples, example.name, example.score, example.pictures.copy)
        self._statistics = {name: self._statistics[name] for name in names}
        self._per_image = {name: self._per_image[name] for name in names}
        self._planes = {name: self._planes[name] for name in names if name in self._planes}
