"""Scoring semantic masks, and choosing their threshold and minimum area.

While those are being chosen, each prediction is stored, and is scored once they are known. So the network runs once,
and the scores are exactly those of the masks that the stored model predicts.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from anysize.data.dataset import Record
from anysize.geometry import Window
from anysize.io.calibration import Calibration
from anysize.methods.pixels import ScoreBlock, SemanticPrediction
from anysize.methods.settings import SemanticSettings
from anysize.metrics.base import mean_score
from anysize.metrics.intervals import Resampling
from anysize.metrics.outcomes import ImageOutcome, ScoredImage
from anysize.metrics.regions import Confidence, compare_regions, count_at_thresholds
from anysize.metrics.scorer import Scorer, unused_name
from anysize.metrics.semantic import SemanticScores, class_scores, confusion_matrix
from anysize.metrics.stored_scores import ScoreSpool, StoredScores
from anysize.metrics.thresholds import (
    COARSE_THRESHOLDS,
    DEFAULT_THRESHOLD,
    FINE_THRESHOLDS,
    MIN_AREAS,
    OperatingPoint,
    PooledCounts,
    ThresholdChoice,
    ThresholdCounts,
    cross_fit,
)
from anysize.structures import IGNORE, Labels, Schema
from anysize.structures.raster import Raster
from anysize.tiling.regions import find_background, list_blocks, make_class_raster, remove_small_regions


class _ImageStatistics(NamedTuple):
    cells: np.ndarray
    """(2, M) the flat indices and the counts of the cells of the confusion matrix that are not 0."""
    outcome: ImageOutcome
    curve: ThresholdCounts | None
    """The counts at the coarse thresholds, if there is a background class."""


class SemanticScorer(Scorer):
    _settings: SemanticSettings
    _statistics: dict[str, _ImageStatistics]

    def __init__(self, schema: Schema, settings: SemanticSettings, *, calibrate: bool, **options: Any) -> None:
        if calibrate:
            settings = settings.model_copy(update={"calibrated_threshold": None, "calibrated_min_area": None})
        super().__init__(schema, settings, calibrate=calibrate, **options)
        self._background = find_background(schema) if len(schema.classes) > 1 else None
        self._is_threshold_given = calibrate and settings.threshold is not None
        self._chooses_area = calibrate and settings.min_area is None
        self._defers = self._background is not None and self._chooses
        self._defers &= self._chooses_area or not self._is_threshold_given
        given = [] if settings.effective_threshold is None else [settings.effective_threshold]
        self._levels = np.union1d(FINE_THRESHOLDS, [*given, settings.outline_threshold or DEFAULT_THRESHOLD])
        self._thresholds = COARSE_THRESHOLDS
        """The thresholds at which each image is counted."""
        if self._defers:
            self._thresholds = np.union1d(COARSE_THRESHOLDS if self._target_recall is None else FINE_THRESHOLDS, given)
        self._spool = ScoreSpool(schema)
        self._deferred: dict[str, Callable[[Raster], StoredScores]] = {}
        self._counts: dict[str, ThresholdCounts] = {}
        self._choice: ThresholdChoice | None = None
        self._calibrated: dict[str, Any] = {}

    def add(self, record: Record, prediction: Any, labels: Labels, name: str | None = None) -> None:
        name = name or unused_name(record, self._statistics.keys() | self._deferred.keys())
        if not self._defers:
            super().add(record, prediction, labels, name)
            return
        stored, truth = self._predict(name, record.region, prediction, labels)
        counts = self._count(stored, truth, record.region)
        self._deferred[name], self._counts[name] = self._spool.put(stored, record.region), counts

    def _predict(
        self, name: str, region: Window, prediction: SemanticPrediction | StoredScores, labels: Labels
    ) -> tuple[StoredScores, Raster]:
        """Return the prediction's scores, and a copy of the labels that ignores the image's nodata."""
        source = labels.semantic
        assert source is not None
        if isinstance(prediction, StoredScores):
            stored = prediction
        else:
            if (limit := self._settings.effective_min_area()) is not None:
                Calibration.of(prediction.image).check(limit)
            watchers = [collector for collector in self._collectors.values() if collector.needs_probabilities]

            def show(block: ScoreBlock) -> None:
                indices = np.where(block.labels == IGNORE, block.labels, source.read(block.window)[:, :, 0])
                probabilities = prediction.probabilities(block.scores)
                for collector in watchers:
                    collector.add_probabilities(name, block.window, probabilities, indices)

            for collector in watchers:
                collector.start(name)
            stored = StoredScores.predict(prediction, region, self._levels, show if watchers else None)
        truth = make_class_raster(stored.image.size, self._schema)
        for window in list_blocks(region):
            indices = source.read(window)[:, :, 0]
            if stored.image.may_have_nodata:
                indices = np.where(stored.likeliest.read(window)[:, :, 0] == IGNORE, IGNORE, indices)
            truth.write(window, indices)
        return stored, truth

    def _to_steps(self, thresholds: Any) -> Any:
        """Return the levels of `StoredScores` that pixels must have to reach the thresholds."""
        return np.searchsorted(self._levels, thresholds) + 1

    def _count(self, stored: StoredScores, truth: Raster, region: Window) -> ThresholdCounts:
        assert self._background is not None
        areas = MIN_AREAS / stored.area_scale if self._chooses_area else np.zeros(1)
        if (limit := self._settings.effective_min_area(stored.area_scale)) is not None:
            centre = np.array([region.left + region.right, region.top + region.bottom]) / 2
            areas = Calibration.of(stored.image).count_pixels(limit, centre).reshape(1)
        steps = self._to_steps(self._thresholds)
        return count_at_thresholds(truth, stored.foreground, stored.levels, region, self._background, steps, areas)

    def _choose(self, images: Sequence[ThresholdCounts]) -> OperatingPoint:
        usual = np.flatnonzero(np.isin(self._thresholds, COARSE_THRESHOLDS))
        if self._is_threshold_given:
            usual = np.flatnonzero(self._thresholds == self._settings.threshold)
        best, area, uses_hysteresis = PooledCounts([image.at(usual) for image in images]).choose_best(
            self._thresholds[usual]
        )
        by_recall = None
        if self._target_recall is not None and not self._is_threshold_given:
            by_recall = PooledCounts(images).choose_by_recall(self._target_recall, area)
        return OperatingPoint(int(usual[best]) if by_recall is None else by_recall, area, uses_hysteresis)

    def choose_for_deferred(
        self, all_gather: Callable[[Any], list[Any]], sources: Mapping[str, tuple[int, int]]
    ) -> dict[str, Callable[[Raster], Any]]:
        if not self._defers:
            return {}
        counts = {name: image for part in all_gather(self._counts) for name, image in part.items()}
        if not (names := [name for name in sources if name in counts]):
            return {}
        images = [counts[name] for name in names]
        pooled, (index, area, uses_hysteresis) = PooledCounts(images), self._choose(images)

        def flag(keep: np.ndarray) -> np.ndarray:
            point = self._choose([images[index] for index in np.flatnonzero(keep)])
            return pooled.is_flagged[:, point.threshold, point.area]

        units = Resampling([sources[name] for name in names]).units
        self._choice = ThresholdChoice(
            None if self._is_threshold_given else self._target_recall, cross_fit(flag, pooled, units)
        )
        threshold: float | None = float(self._thresholds[index])
        if self._is_threshold_given or (threshold == DEFAULT_THRESHOLD and self._target_recall is None):
            threshold = None
        if self._calibrate:
            changes = {"calibrated_threshold": threshold, "calibrated_min_area": float(MIN_AREAS[area]) or None}
            if not self._is_threshold_given:
                changes["outline_threshold"] = DEFAULT_THRESHOLD if uses_hysteresis else None
            self._calibrated = {f"semantic.{key}": value for key, value in changes.items()}
        else:
            changes = {"threshold": threshold}
        self._settings, self._defers = self._settings.model_copy(update=changes), False
        coarse = np.flatnonzero(np.isin(self._thresholds, COARSE_THRESHOLDS))
        self._counts = {name: image.at(coarse, [area]) for name, image in self._counts.items()}
        return self._deferred

    def _score_image(
        self, name: str, record: Record, prediction: SemanticPrediction | StoredScores, labels: Labels
    ) -> tuple[_ImageStatistics, ScoredImage]:
        region, schema, threshold = record.region, self._schema, self._settings.effective_threshold
        stored, truth = self._predict(name, region, prediction, labels)
        image, classes = stored.image, len(schema.classes)
        outline, limit = self._settings.pixel_threshold, self._settings.effective_min_area(stored.area_scale)
        blocks = stored.class_blocks(region, None if outline is None else self._to_steps(outline), schema)
        counted = stored.reaching(self._to_steps(threshold)) if self._settings.uses_hysteresis else None
        blocks = remove_small_regions(blocks, image, region, schema, limit, counted)
        predicted, matrix = make_class_raster(image.size, schema), np.zeros((classes, classes), np.int64)
        for window, indices in blocks:
            predicted.write(window, indices)
            matrix += confusion_matrix(truth.read(window)[:, :, 0], indices, classes)
        curve = confidence = None
        if self._background is not None:
            curve = self._counts[name] if name in self._counts else self._count(stored, truth, region)
            confidence = Confidence(stored.levels, self._levels)
        outcome = compare_regions(truth, predicted, region, classes, find_background(schema), confidence)
        outcome = outcome._replace(is_counted=bool(matrix.any()))
        cells, score = np.flatnonzero(matrix), mean_score(class_scores(matrix)["iou"])
        scored = ScoredImage(name, record, image, score, outcome, truth, predicted, threshold)
        return _ImageStatistics(np.stack([cells, matrix.flat[cells]]), outcome, curve), scored

    def _compute_scores(self, resampling: Resampling) -> SemanticScores:
        images, classes = self._statistics.values(), len(self._schema.classes)
        cells = np.hstack([np.insert(image.cells, 0, index, axis=0) for index, image in enumerate(images)])
        matrix = np.zeros((classes, classes), np.int64)
        np.add.at(matrix.reshape(-1), cells[1], cells[2])
        curves = [image.curve for image in images if image.curve is not None]
        threshold, limit = self._settings.effective_threshold, self._settings.effective_min_area()
        if threshold is None and curves and classes == 2:
            threshold = DEFAULT_THRESHOLD  # Of two classes, the likelier has at least this probability.
        return SemanticScores(
            self._schema,
            matrix,
            cells,
            limit and (limit.text if limit.dimensions else limit.value),
            self._calibrated,
            self._settings.outline_threshold if self._settings.uses_hysteresis else None,
            threshold=threshold,
            choice=self._choice,
            outcomes={name: image.outcome for name, image in self._statistics.items()},
            curve_points=PooledCounts(curves).compute_curves(COARSE_THRESHOLDS) if curves else {},
            per_image=self._per_image,
        )
