"""Gathering each image's matches, and choosing the score threshold."""

import math
from dataclasses import dataclass, replace

import numpy as np

from anysize.data.dataset import Record
from anysize.geometry import Transform
from anysize.methods.heatmaps import KeypointPrediction
from anysize.methods.keypoint_settings import KeypointSettings
from anysize.methods.peaks import Peaks
from anysize.structures import Schema
from anysize.structures.keypoints import Keypoints
from anysize.tasks.base import Example
from anysize.tasks.examples import EXAMPLE_SIDE
from anysize.tasks.keypoints.drawing import draw_labels, draw_peaks
from anysize.tasks.keypoints.matching import LEAST_THRESHOLD, Matches, average_precision, best_threshold
from anysize.tasks.keypoints.oks import oks_ap, oks_sigmas
from anysize.tasks.keypoints.scores import ChannelScores, KeypointScores, mean_of_known
from anysize.tasks.picture import fitted, picture
from anysize.tasks.scoring import Drawing, TallyScorer


@dataclass(frozen=True, eq=False)
class _Image:
    """In the coordinates of the record's region."""

    labels: Keypoints
    found: Peaks
    matches: dict[float, list[Matches]]
    """By radius, then by channel."""
    shown: Transform
    """Onto its picture."""


class KeypointScorer(TallyScorer[_Image]):
    def __init__(self, schema: Schema, settings: KeypointSettings, *, calibrate: bool) -> None:
        super().__init__()
        assert schema.keypoints is not None
        self._schema, self._names, self._settings, self._calibrate = schema, schema.keypoints, settings, calibrate
        self._sigmas = oks_sigmas(self._names, settings.oks_sigmas)
        self._radius = max(settings.match_radius, *settings.distances)
        self._one_object = settings.has_one_object(self._names)

    def _measure(
        self, record: Record, prediction: KeypointPrediction, labels: Keypoints
    ) -> tuple[_Image, float | None, Drawing]:
        region = record.region
        found = prediction.peaks(0 if self._one_object else min(LEAST_THRESHOLD, self._settings.least_score), region)
        found = replace(found, positions=found.positions - np.array([region.left, region.top]))
        labels = labels.crop(region)
        parts = [(labels[labels.channels == k], found[found.channels == k]) for k in range(len(self._schema.classes))]
        radii = {self._radius, *self._settings.distances}
        matches = {radius: [Matches.of(*part, radius) for part in parts] for radius in radii}
        score = mean_of_known([average_precision([own], weighted=True) for own in matches[self._radius]])
        shown = Transform.identity(region.size).resize(fitted(region.size, EXAMPLE_SIDE))
        tally = _Image(labels, found, matches, shown)
        return tally, score, lambda: {"": picture(prediction.image, region, shown.canvas)}

    def result(self) -> KeypointScores:
        images, calibration = self._tallies.values(), {}
        threshold = self._settings.least_score
        if self._calibrate and self._settings.threshold is None:
            matches = [own for image in images for own in image.matches[self._radius]]
            threshold = best_threshold(matches, one_object=self._one_object) or threshold
            calibration["keypoints.calibrated_threshold"] = threshold
        oks = None
        if self._one_object and all(len(channel) == 1 for channel in self._names.channels):
            oks = oks_ap([(image.labels, image.found.reaching(threshold)) for image in images], self._sigmas)
        examples = self._extremes.by_heading().items()
        return KeypointScores(
            {name: self._channel(index, threshold) for index, name in enumerate(self._schema.names)},
            self._per_image,
            self._radius,
            threshold,
            self._one_object,
            oks,
            calibration,
            {heading: [self._drawn(example, threshold) for example in kept] for heading, kept in examples},
        )

    def _channel(self, channel: int, threshold: float) -> ChannelScores:
        def at(radius: float) -> list[Matches]:
            return [image.matches[radius][channel] for image in self._tallies.values()]

        matches = at(self._radius)
        diagonals = (math.hypot(*image.shown.source) for image in self._tallies.values())
        least = 0 if self._one_object else threshold
        partners = np.concatenate([own.partners[own.found.scores >= threshold] for own in matches])
        return ChannelScores(
            weighted_ap=average_precision(matches, weighted=True),
            ap_at={distance: average_precision(at(distance)) for distance in self._settings.distances},
            errors=np.concatenate([own.errors(least, worst) for own, worst in zip(matches, diagonals, strict=True)]),
            found=int((partners >= 0).sum()),
            false=int((partners < 0).sum()),
        )

    def _drawn(self, example: Example, threshold: float) -> Example:
        """An example is kept as a bare picture, since what is drawn on it depends on the threshold."""
        image, (bare,) = self._tallies[example.name], example.pictures.values()
        pictures = {
            "Labels": draw_labels(bare, image.labels.warp(image.shown), self._schema),
            "Prediction": draw_peaks(bare, image.found.reaching(threshold).moved(image.shown), self._schema),
        }
        return replace(example, pictures=pictures)
