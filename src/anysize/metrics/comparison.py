"""The differences between the scores of models on the same images: in all, by class and by image."""

from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np

from anysize.data.class_matching import find_name, is_generic_name
from anysize.metrics.base import Scores
from anysize.metrics.intervals import Difference, Interval
from anysize.structures import Schema

_MAX_TESTED_CLASSES = 12
"""A test scores each model some thirty times, so only the classes that differ most are tested."""


class ComparedModel(NamedTuple):
    name: str
    schema: Schema
    scores: Scores
    labelled: list[int]
    """For each class, the number of pixels, objects or points that were read as its labels."""


class ModelPair(NamedTuple):
    """The first model's scores minus the second's. The models are given as indices."""

    first: int
    second: int
    differences: dict[str, Difference]
    """By JSON key, the primary metric first. Undefined scores have no entry."""
    by_class: dict[str, Difference]
    """Of the primary metric."""


class ImageDifference(NamedTuple):
    """How the models did on one image. The lists have an entry for each model."""

    name: str
    scores: list[float | None]
    missed: list[int]
    false_alarms: list[int]
    is_flagged: list[bool]

    @property
    def spread(self) -> float:
        scores = [score for score in self.scores if score is not None]
        return max(scores) - min(scores) if scores else 0.0

    @property
    def errors(self) -> list[int]:
        return [missed + false for missed, false in zip(self.missed, self.false_alarms, strict=True)]

    def rank_models(self) -> list[int]:
        """Return the models' indices, the best first."""
        return sorted(range(len(self.scores)), key=lambda index: (-(self.scores[index] or 0), self.errors[index]))

    @property
    def differs(self) -> bool:
        return self.spread > 0 or len(set(self.errors)) > 1


def match_model_classes(models: Sequence[ComparedModel]) -> dict[str, list[int]]:
    """Return the classes that all models have, by name, with their index in each model.

    Where names do not match, as when an imported model only numbers its classes, two classes are the same if they were
    given the same labels.
    """
    first = models[0]
    rows = [[index] for index in range(len(first.schema.classes))]
    for model in models[1:]:
        found: dict[int, int] = {}
        for is_by_name in (True, False):
            for index, entry in enumerate(first.schema.classes):
                free = [other for other in range(len(model.schema.classes)) if other not in found.values()]
                if index in found:
                    continue
                if is_by_name:
                    position = find_name(entry.name, [model.schema.names[other] for other in free])
                    if position is not None and not is_generic_name(entry.name):
                        found[index] = free[position]
                elif (other := _find_by_labels(first, index, model, free)) is not None:
                    found[index] = other
        rows = [[*row, found[row[0]]] for row in rows if row[0] in found]
    matched: dict[str, list[int]] = {}
    for row in rows:
        names = [model.schema.names[index] for model, index in zip(models, row, strict=True)]
        name = next((name for name in names if not is_generic_name(name)), names[0])
        matched[f"{name} ({first.schema.classes[row[0]].value})" if name in matched else name] = row
    return matched


def _find_by_labels(model: ComparedModel, index: int, other: ComparedModel, free: Sequence[int]) -> int | None:
    entry, labelled = model.schema.classes[index], model.labelled[index]

    def rate(candidate: int) -> tuple[bool, bool]:
        rival = other.schema.classes[candidate]
        is_generic, has_value = is_generic_name(entry.name) or is_generic_name(rival.name), entry.value == rival.value
        has_labels = labelled == other.labelled[candidate] > 0
        return has_labels and (is_generic or has_value), entry.name == rival.name or (is_generic and has_value)

    best = max(free, key=rate, default=None)
    return best if best is not None and any(rate(best)) else None


class ScoreComparison:
    """Compares models that were scored on the same images in the same order, on the `classes` that all of them have."""

    def __init__(self, models: Sequence[ComparedModel], classes: dict[str, list[int]]) -> None:
        resampling = models[0].scores.resampling
        assert resampling is not None
        self.models, self.classes, self.resampling = list(models), classes, resampling
        self._headlines: dict[tuple[int, tuple[str, ...], int], dict[str, np.ndarray]] = {}
        indices, names, everything = range(len(models)), tuple(classes), np.ones((1, resampling.images))

        def score(model: int, names: tuple[str, ...]) -> dict[str, float | None]:
            headline = self._compute_headline(model, names, everything)
            return {key: None if np.isnan(value) else float(value) for key, (value,) in headline.items()}

        self.scores = [score(model, names) for model in indices]
        """Each model's main metrics by JSON key."""
        self.metric = next(iter(self.scores[0]))
        """The key of the primary metric."""
        self.intervals = [self._compute_intervals(model) for model in indices]
        self.class_scores = {name: [score(model, (name,))[self.metric] for model in indices] for name in classes}
        pairs = list(combinations(indices, 2))
        self.pairs = [self._compare(first, second, len(pairs)) for first, second in pairs]
        self.images = self._compare_images()
        """Those on which the models differ most come first."""

    def _list_classes(self, model: int, names: Sequence[str]) -> list[int]:
        return [self.classes[name][model] for name in names]

    def _compute_headline(self, model: int, names: tuple[str, ...], weights: np.ndarray) -> dict[str, np.ndarray]:
        # The weights are either one row of ones or the jackknife's, which are always the same.
        if (key := (model, names, len(weights))) not in self._headlines:
            self._headlines[key] = self.models[model].scores.headline(weights, self._list_classes(model, names))
        return self._headlines[key]

    def _compute_intervals(self, model: int) -> dict[str, Interval | None]:
        names = tuple(self.classes)
        return self.resampling.compute_intervals(
            lambda weights: self._compute_headline(model, names, weights),
            self.models[model].scores.proportions(self._list_classes(model, names)),
            unbounded=("mean_error",),
            error_of_miss=self.models[model].scores.error_of_miss,
        )

    def _compare(self, first: int, second: int, pairs: int) -> ModelPair:
        """The primary metric decides, so its test allows only for the other pairs. The rest allow for one another."""

        def test(names: tuple[str, ...], comparisons: int) -> dict[str, Difference]:
            def subtract(weights: np.ndarray) -> dict[str, np.ndarray]:
                minuend, subtrahend = (self._compute_headline(model, names, weights) for model in (first, second))
                return {key: values - subtrahend[key] for key, values in minuend.items()}

            return self.resampling.test_differences(subtract, pairs * comparisons)

        names = tuple(self.classes)
        primary = {key: difference for key, difference in test(names, 1).items() if key == self.metric}
        differences = test(names, max(len(self.scores[0]) - 1, 1)) | primary
        by_class = {}
        for name, scores in self.class_scores.items():
            if (minuend := scores[first]) is not None and (subtrahend := scores[second]) is not None:
                by_class[name] = Difference(minuend - subtrahend)
        for name in sorted(by_class, key=lambda name: -abs(by_class[name].value))[:_MAX_TESTED_CLASSES]:
            by_class[name] = test((name,), len(by_class))[self.metric]
        return ModelPair(first, second, differences, by_class)

    def _compare_images(self) -> list[ImageDifference]:
        images = []
        for name in self.models[0].scores.per_image:
            outcomes = [model.scores.outcomes[name] for model in self.models]
            images.append(
                ImageDifference(
                    name,
                    [model.scores.per_image[name] for model in self.models],
                    [outcome.missed for outcome in outcomes],
                    [outcome.false_alarms for outcome in outcomes],
                    [outcome.is_flagged for outcome in outcomes],
                )
            )
        # An image without labelled objects has no AP, but that only one model flags it matters more than any score.
        return sorted(
            images, key=lambda image: (len(set(image.is_flagged)) == 1, -image.spread, -int(np.ptp(image.errors)))
        )
