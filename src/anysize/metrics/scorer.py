"""A `Scorer` accumulates statistics image by image, and turns them into `Scores`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from anysize.data.dataset import Record
from anysize.metrics.base import PartialScores, Scores
from anysize.metrics.intervals import Resampling
from anysize.metrics.outcomes import Collector, ImageDetections, ImageOutcome, ScoredImage
from anysize.metrics.sequences import KeptPlane
from anysize.metrics.thresholds import FINE_THRESHOLDS, PooledCounts, ThresholdChoice, ThresholdCounts, cross_fit
from anysize.metrics.tracks import is_frame, score_tracks
from anysize.structures import Labels, Schema
from anysize.structures.objects import Objects
from anysize.structures.raster import Raster


def unused_name(record: Record, taken: Container[str]) -> str:
    """Return the image's name, with the record's region added if another region of the image already has that name."""
    name, copies = record.name, 1
    while name in taken:
        name = f"{record.name} at {tuple(record.region)}" + (f" ({copies})" if copies > 1 else "")
        copies += 1
    return name


class ThresholdResults(NamedTuple):
    """The fields of `Scores` that follow from the threshold."""

    threshold: float
    choice: ThresholdChoice | None
    outcomes: dict[str, ImageOutcome]
    curve_points: dict[str, Any]


class Scorer(ABC):
    """Keeps each image's statistics separate until the end, so that the result does not depend on which rank scored it.

    `settings` is the task's section of the plan. With `calibrate`, as in validation, a scorer may tune settings such
    as the score threshold, and then scores with those. With `target_recall` it chooses only the threshold.
    """

    def __init__(
        self,
        schema: Schema,
        settings: Any,
        *,
        calibrate: bool,
        target_recall: float | None = None,
        collectors: Mapping[str, Collector] | None = None,
    ) -> None:
        self._schema, self._settings, self._calibrate = schema, settings, calibrate
        self._target_recall = settings.target_recall if calibrate else target_recall
        self._chooses = calibrate or target_recall is not None
        self._collectors = dict(collectors or {})
        self._statistics: dict[str, Any] = {}
        self._per_image: dict[str, float | None] = {}
        self._planes: dict[str, KeptPlane] = {}
        self._kept: KeptPlane | None = None

    @abstractmethod
    def _score_image(self, name: str, record: Record, prediction: Any, labels: Labels) -> tuple[Any, ScoredImage]:
        """Return an image's statistics, and what collectors see of it."""

    @abstractmethod
    def _compute_scores(self, resampling: Resampling) -> Scores: ...

    def result(self, resampling: Resampling | None = None) -> Scores:
        """Compute the metrics over all images that were added. By default, each image is a source."""
        resampling = resampling or Resampling.of_images(len(self._per_image))
        # Tracks depend on the threshold as they are linked, so there are none while it is being chosen.
        threshold = getattr(self._settings, "score_threshold", 0.0)
        tracks = {} if self._chooses else score_tracks(self._planes.values(), threshold)
        return replace(self._compute_scores(resampling), tracks=tracks, resampling=resampling)

    def scores_tracks_of(self, record: Record) -> bool:
        return not self._chooses and is_frame(record.ref)

    def keep_frame(self, record: Record, predicted: Objects, truth: Objects, radius: float = 0.0) -> None:
        """Keep an image's counted objects if it is a frame, to score their tracks. `_score_image` calls this."""
        if self.scores_tracks_of(record):
            self._kept = KeptPlane(record.ref, record.region, predicted, truth, radius=radius)

    def add(self, record: Record, prediction: Any, labels: Labels, name: str | None = None) -> None:
        """Score the record's region of an image, given the prediction from `Method.merge`."""
        name = name or unused_name(record, self._statistics)
        self._kept = None
        statistics, scored = self._score_image(name, record, prediction, labels)
        for collector in self._collectors.values():
            collector.add(scored)
        # This comes last because a collector may read the image again, and an image that fails must not be counted.
        self._statistics[name], self._per_image[name] = statistics, scored.score
        if self._kept is not None:
            self._planes[name] = self._kept

    def choose_for_deferred(
        self, all_gather: Callable[[Any], list[Any]], sources: Mapping[str, tuple[int, int]]
    ) -> dict[str, Callable[[Raster], Any]]:
        """Choose the threshold with the other ranks, if `add` has put off scoring until then. Every rank calls this.

        Returns this rank's images that must be added again, with functions that give their stored predictions.
        """
        return {}

    def partial_scores(self) -> PartialScores:
        """Return what this rank has scored, to be sent to the rank that computes the result."""
        return PartialScores(self._statistics, self._per_image, self._planes, self._collectors)

    def merge(self, parts: Sequence[PartialScores], names: Sequence[str]) -> None:
        """Add the other ranks' statistics, and put the images in the order of `names`."""
        for statistics, per_image, planes, collectors in parts:
            self._planes |= planes
            self._statistics |= statistics
            self._per_image |= per_image
            for key, collector in collectors.items():
                if self._collectors.setdefault(key, collector) is not collector:
                    self._collectors[key].merge(collector)
        self._statistics = {name: self._statistics[name] for name in names}
        self._per_image = {name: self._per_image[name] for name in names}
        self._planes = {name: self._planes[name] for name in names if name in self._planes}

    def _apply_threshold(
        self,
        detections: Mapping[str, ImageDetections | None],
        choose_by_f1: Callable[[np.ndarray], float],
        min_score: float,
        resampling: Resampling,
    ) -> ThresholdResults:
        """Choose the threshold for objects or points. An image without `ImageDetections` is counted as part of another.

        `choose_by_f1` takes (N,) bools for the images to choose on, and gives the stored threshold unless calibrating.
        """
        thresholds = np.union1d(FINE_THRESHOLDS[min_score < FINE_THRESHOLDS], [min_score])
        images = [ImageDetections.empty() if found is None else found for found in detections.values()]
        are_counted = [found is not None for found in detections.values()]
        counts = [ThresholdCounts.of(*image, thresholds) for image in zip(images, are_counted, strict=True)]
        highest = np.array([image.predicted.scores.max(initial=-1) for image in images])

        def choose(keep: np.ndarray) -> float:
            if self._target_recall is not None:
                kept = PooledCounts([counts[index] for index in np.flatnonzero(keep)])
                if (index := kept.choose_by_recall(self._target_recall)) is not None:
                    return float(thresholds[index])
            return choose_by_f1(keep)

        pooled, threshold, choice = PooledCounts(counts), choose(np.ones(len(images), bool)), None
        if self._chooses:
            fitted = cross_fit(lambda keep: highest >= choose(keep), pooled, resampling.units)
            choice = ThresholdChoice(self._target_recall, fitted)
        outcomes = {
            name: image.outcome_at(threshold, len(self._schema.classes))._replace(is_counted=is_counted)
            for name, image, is_counted in zip(detections, images, are_counted, strict=True)
        }
        return ThresholdResults(threshold, choice, outcomes, pooled.compute_curves(thresholds))
