"""Simulated models, scored by the real scorers on a population of sources, whose scores are therefore known.

The images of a source share their difficulty and how many objects they tend to have. Each model also finds each source
easier or harder in its own way, so differences between models are correlated within a source too.
"""

from typing import NamedTuple

import numpy as np

from anysize.geometry import Window
from anysize.methods.peaks import Peaks
from anysize.methods.settings import InstanceSettings, KeypointSettings, SemanticSettings
from anysize.metrics.intervals import Resampling
from anysize.metrics.stored_scores import StoredScores
from anysize.metrics.thresholds import FINE_THRESHOLDS
from anysize.structures import Labels, Schema
from anysize.structures.keypoints import Keypoints, LabelledObject
from anysize.structures.objects import Objects
from anysize.structures.raster import ArrayRaster
from anysize.tasks import get_task
from dots import schema_of
from objects import disc, from_masks, prediction, record, view

SIZE = (64, 96)
IMAGE = ArrayRaster(np.zeros(SIZE, np.uint8))
CELLS = np.array([(x, y) for x in (16, 48, 80) for y in (16, 48)], float)
OBJECTS = Schema(classes=[{"name": "nut", "value": 1}, {"name": "bolt", "value": 2}])
PIXELS = Schema(classes=[{"name": "background", "value": 0}, *OBJECTS.classes], background=0)
POINTS = schema_of("tip")


class Discs(NamedTuple):
    shapes: np.ndarray
    """(N, 3) x, y and radius."""
    classes: np.ndarray
    scores: np.ndarray

    def masks(self):
        return [disc(SIZE, *shape) for shape in self.shapes]

    def paint(self, threshold=0.0):
        indices = np.zeros(SIZE, np.int16)
        for mask, label, score in zip(self.masks(), self.classes, self.scores, strict=True):
            indices[mask & (score >= threshold)] = label + 1
        return indices


def _draw_labels(rng, density):
    cells = CELLS[rng.random(len(CELLS)) < density * (rng.random() < 0.7)]
    shapes = np.column_stack([cells + rng.uniform(-2, 2, cells.shape), rng.uniform(5, 12, len(cells))])
    return Discs(shapes, (rng.random(len(cells)) < 0.35).astype(int), np.ones(len(cells)))


def _draw_prediction(rng, labels, skill):
    """`skill` is the log odds of finding an object. A better model is also more precise, and raises fewer alarms."""
    failure = 1 / (1 + np.exp(skill))
    found = rng.random(len(labels.classes)) > failure
    shapes = labels.shapes[found] + rng.normal(0, 0.25 + 1.5 * failure**0.5, (found.sum(), 3)) * [1, 1, 0.5]
    false = rng.poisson(1.5 * failure)
    shapes = np.vstack([shapes, rng.uniform([6, 6, 3], [90, 58, 7], (false, 3))])
    shapes[:, 2] = shapes[:, 2].clip(2)
    scores = np.concatenate([rng.beta(8, 2, found.sum()), rng.beta(4, 4, false)]).clip(0.06)
    return Discs(shapes, np.concatenate([labels.classes[found], rng.integers(0, 2, false)]), scores)


def _as_semantic(labels, found):
    stored, indices = StoredScores.allocate(IMAGE, PIXELS, 1.0), found.paint(0.5)
    stored.likeliest.write(Window.of(SIZE), indices)
    stored.foreground.write(Window.of(SIZE), np.maximum(indices, 1))
    stored.levels.write(Window.of(SIZE), np.where(indices > 0, len(FINE_THRESHOLDS), 0).astype(np.uint8))
    return stored, Labels(semantic=ArrayRaster(labels.paint()))


def _as_instances(labels, found):
    objects = from_masks(found.masks(), found.classes, scores=found.scores)
    predicted = prediction(SIZE, view(SIZE, objects.crop), schema=OBJECTS)
    return predicted, Labels(objects=from_masks(labels.masks(), labels.classes))


class _FoundPoints(NamedTuple):
    found: Peaks
    image: ArrayRaster = IMAGE

    def peaks(self, least, region):
        return self.found.filter_by_score(least)


def _as_keypoints(labels, found):
    objects = [LabelledObject([0], np.array([[x, y]]), [2]) for x, y, _ in labels.shapes]
    peaks = Peaks.concatenate([Peaks(found.shapes[:, :2], np.zeros(len(found.scores), int), found.scores)])
    return _FoundPoints(peaks), Labels(objects=Objects.of_keypoints(Keypoints.of(objects, POINTS.keypoints, SIZE)))


TASKS = {
    "semantic": (PIXELS, SemanticSettings(), _as_semantic),
    "instance": (OBJECTS, InstanceSettings(), _as_instances),
    "keypoints": (POINTS, KeypointSettings(), _as_keypoints),
}


class Population:
    """Sources of 1 to about 15 images, `mean_images` on average, as seen by a model of each of the `skills`."""

    def __init__(self, task, sources, mean_images, skills, seed=0):
        rng = np.random.default_rng(seed)
        self._schema, settings, convert = TASKS[task]
        self._task = get_task(task, settings)
        scorers, self._sources = [self._make_scorer() for _ in skills], []
        for source in range(sources):
            difficulty, density, knacks = rng.normal(0, 0.8), rng.beta(4, 3), rng.normal(0, 0.4, len(skills))
            names = [f"{source}/{index}" for index in range(1 + rng.poisson(rng.gamma(3, (mean_images - 1) / 3)))]
            self._sources.append(names)
            for name in names:
                labels, hardness = _draw_labels(rng, density), difficulty + rng.normal(0, 0.3)
                for scorer, skill in zip(scorers, np.add(skills, knacks), strict=True):
                    scorer.add(record(name, SIZE), *convert(labels, _draw_prediction(rng, labels, skill - hardness)))
        self._parts = [scorer.partial_scores() for scorer in scorers]
        everything = np.ones((1, sum(map(len, self._sources))))
        self.truths = [
            {key: float(value) for key, (value,) in scorer.result().headline(everything).items()} for scorer in scorers
        ]

    def _make_scorer(self):
        return self._task.scorer(self._schema, calibrate=False)

    def sample(self, rng, sources, *, by_source=True):
        """Return each model's `Scores` on the same sources, which are drawn with replacement."""
        drawn = [self._sources[index] for index in rng.integers(len(self._sources), size=sources)]
        images = {f"{name}#{source}": (name, source) for source, names in enumerate(drawn) for name in names}
        resampling = Resampling([(source, 0) for _, source in images.values()])
        scores = []
        for part in self._parts:
            statistics, per_image = ({new: column[old] for new, (old, _) in images.items()} for column in part[:2])
            scorer = self._make_scorer()
            scorer.merge([scorer.partial_scores()._replace(statistics=statistics, per_image=per_image)], list(images))
            scores.append(scorer.result(resampling if by_source else None))
        return scores


def count_coverage(population, sources, trials, *, by_source=True, seed=0):
    """Return whether each interval of the first model covered the truth, and its width, by metric.

    With two models, "difference" is the same for the interval of the difference in the primary metric.
    """
    rng, results = np.random.default_rng([seed, sources]), {}
    truth = dict(population.truths[0])
    primary = next(iter(truth))
    truth["difference"] = truth[primary] - population.truths[-1][primary]
    for _ in range(trials):
        first, *others = population.sample(rng, sources, by_source=by_source)
        intervals = dict(first.intervals)
        for second in others:

            def subtract(weights, first=first, second=second):
                return {"difference": first.headline(weights)[primary] - second.headline(weights)[primary]}

            intervals |= {key: found.interval for key, found in first.resampling.test_differences(subtract).items()}
        for key, interval in intervals.items():
            if interval is not None:
                results.setdefault(key, []).append((interval.low <= truth[key] <= interval.high, np.ptp(interval)))
    return {key: np.array(rows) for key, rows in results.items()}
