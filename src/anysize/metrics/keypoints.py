"""Metrics of keypoints: AP by distance and by OKS, errors in pixels, and PCK. Distances are in original pixels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any, ClassVar, NamedTuple

import numpy as np

from anysize.data.dataset import Record
from anysize.geometry import Window
from anysize.methods.heatmaps import MIN_SCORE, KeypointPrediction
from anysize.methods.peaks import Peaks
from anysize.methods.settings import KeypointSettings
from anysize.metrics.base import Scores, mean_score
from anysize.metrics.detection import best_threshold
from anysize.metrics.intervals import Resampling
from anysize.metrics.oks import choose_sigmas, compute_oks_ap
from anysize.metrics.outcomes import ScoredImage
from anysize.metrics.point_matches import (
    PointMatches,
    RankedDetections,
    estimate_shift,
    list_detections,
    match_points,
    may_be_scored,
)
from anysize.metrics.scorer import Scorer
from anysize.structures import Labels, Schema
from anysize.structures.keypoints import Keypoints

_SCORE_THRESHOLDS = (np.linspace(math.sqrt(MIN_SCORE), math.sqrt(0.9), 80) ** 2).round(3)
"""The candidates for calibration, spaced more finely at low scores."""


class ChannelScores(NamedTuple):
    """The metrics of one heatmap over all images. The counts are at the score threshold and the match radius."""

    within_radius: RankedDetections
    by_distance: dict[float, RankedDetections]
    errors: np.ndarray
    """The error of every labelled point, image by image."""
    true_positives: int
    false_positives: int


def _compute_weighted_ap(channels: Sequence[ChannelScores], keep: np.ndarray | None = None) -> float | None:
    return mean_score([channel.within_radius.compute_ap(keep, weighted=True) for channel in channels])


def _summarise_channels(channels: Sequence[ChannelScores]) -> dict[str, Any]:
    """Return metrics by JSON key. APs are averaged over the channels, and the other metrics pool all their points."""
    errors = np.concatenate([channel.errors for channel in channels])
    ap_at, pck_at = {}, {}
    for distance in channels[0].by_distance:
        ap_at[f"{distance:g}"] = mean_score([channel.by_distance[distance].compute_ap() for channel in channels])
        pck_at[f"{distance:g}"] = 100 * float(np.mean(errors <= distance)) if len(errors) else None
    return {
        "keypoint_ap": mean_score(list(ap_at.values())),
        "weighted_ap": _compute_weighted_ap(channels),
        "mean_error": mean_score(errors),
        "median_error": float(np.median(errors)) if len(errors) else None,
        "pck": mean_score(list(pck_at.values())),
        "ap_at": ap_at,
        "pck_at": pck_at,
        "points": len(errors),
        "missed": len(errors) - sum(channel.true_positives for channel in channels),
        "false": sum(channel.false_positives for channel in channels),
    }


@dataclass(frozen=True, eq=False, repr=False)
class KeypointScores(Scores):
    """The primary metric is the weighted AP, which keeps rising after all errors are within the AP distances."""

    table_headings: ClassVar = {
        "name": "Keypoint",
        "keypoint_ap": "AP",
        "mean_error": "Mean error",
        "median_error": "Median error",
        "pck": "PCK",
        "points": "Keypoints",
        "missed": "Missed",
        "false": "False",
    }
    noun: ClassVar = "point"
    has_areas: ClassVar = False

    channels: dict[str, ChannelScores]
    radius: float
    is_calibrated: bool
    one_object: bool
    oks_ap: float | None
    shift: tuple[float, ...] | None
    """The value for `keypoints.calibrated_shift`, if it was chosen on these images."""

    def foreground_score(self) -> float | None:
        return _compute_weighted_ap(list(self.channels.values()))

    def _compute_headline(self, keep: np.ndarray, classes: Sequence[int] | slice) -> dict[str, float | None]:
        listed = list(self.channels.values())
        channels = [listed[index] for index in np.arange(len(listed))[classes]]
        errors = [channel.errors[np.repeat(keep, channel.within_radius.labelled)] for channel in channels]
        aps = [ranked.compute_ap(keep) for channel in channels for ranked in channel.by_distance.values()]
        return {
            "weighted_ap": _compute_weighted_ap(channels, keep),
            "keypoint_ap": mean_score(aps),
            "mean_error": mean_score(np.concatenate(errors)),
        }

    def failure(self) -> str | None:
        return self._describe_detection_failure()

    def missed_classes(self) -> list[str]:
        return [
            name
            for name, channel in self.channels.items()
            if len(channel.errors) and channel.true_positives + channel.false_positives == 0
        ]

    def calibration(self) -> dict[str, Any]:
        shift = {} if self.shift is None else {"keypoints.calibrated_shift": list(self.shift)}
        return shift | ({"keypoints.calibrated_threshold": self.threshold} if self.is_calibrated else {})

    def definition(self) -> str:
        errors = f"A missed point's error is its distance to the nearest detection, and at least {self.radius:g} px."
        if self.one_object:
            errors = "Errors are measured to each keypoint's highest peak, whatever its score."
        return (
            f"Distances are in the pixels of the original images. AP and PCK are means over {self._list_distances()}. "
            f"In weighted AP, a match counts for less as its error grows, and for nothing at {self.radius:g} px. "
            f"{errors}"
        )

    def _list_distances(self) -> str:
        return ", ".join(f"{distance:g}" for distance in next(iter(self.channels.values())).by_distance) + " px"

    def _compute_metrics(self) -> dict[str, Any]:
        return _summarise_channels(list(self.channels.values())) | {
            "oks_ap": self.oks_ap,
            "match_radius": self.radius,
            "per_class": {name: _summarise_channels([channel]) for name, channel in self.channels.items()},
        }

    def _summary_labels(self) -> dict[str, str]:
        labels = {"weighted_ap": "Weighted AP", "keypoint_ap": f"AP at {self._list_distances()}"}
        labels |= {"mean_error": "Mean error, px", "median_error": "Median error, px"}
        labels["pck"] = f"PCK at {self._list_distances()}"
        if self.oks_ap is not None:
            labels["oks_ap"] = "OKS AP"
        return labels | {"threshold": "Score threshold"}


class _ImagePoints(NamedTuple):
    """An image's statistics, in the coordinates of the record's region."""

    labels: Keypoints
    detections: Peaks
    matches: dict[float, list[PointMatches]]
    """Indexed by radius, then by channel."""
    region: Window


class KeypointScorer(Scorer):
    _settings: KeypointSettings
    _statistics: dict[str, _ImagePoints]

    def __init__(self, schema: Schema, settings: KeypointSettings, *, calibrate: bool, **options: Any) -> None:
        super().__init__(schema, settings, calibrate=calibrate and settings.threshold is None, **options)
        assert schema.keypoints is not None
        self._calibrates_shift, self._shift = calibrate and settings.grouped, np.array(settings.calibrated_shift)
        self._sigmas = choose_sigmas(schema.keypoints.names, settings.oks_sigmas)
        self._radius = max(settings.match_radius, *settings.distances)
        self._one_object = settings.has_one_object(schema.keypoints)
        self._has_merged_names = any(len(channel) > 1 for channel in schema.keypoints.channels)

    def _score_image(
        self, name: str, record: Record, prediction: KeypointPrediction, labels: Labels
    ) -> tuple[_ImagePoints, ScoredImage]:
        assert labels.keypoints is not None
        region, threshold = record.region, self._settings.effective_threshold
        peaks = prediction.peaks(0 if self._one_object else min(MIN_SCORE, threshold), region)
        if labels.labelled is not None:
            peaks = peaks[may_be_scored(peaks, labels.keypoints, labels.labelled, self._radius)]
        peaks = replace(peaks, positions=peaks.positions - np.array([region.left, region.top]))
        truth = labels.keypoints.crop(region)
        if self.scores_tracks_of(record):
            self._keep_animals(record, prediction, peaks, labels)
        matches = self._match(truth, peaks)
        score = mean_score(
            [RankedDetections.of([channel]).compute_ap(weighted=True) for channel in matches[self._radius]]
        )
        outcome = list_detections(matches[self._radius], region).outcome_at(threshold, len(self._schema.classes))
        scored = ScoredImage(name, record, prediction.image, score, outcome, truth, peaks, threshold, self._radius)
        return _ImagePoints(truth, peaks, matches, region), scored

    def _match(self, truth: Keypoints, peaks: Peaks) -> dict[float, list[PointMatches]]:
        channels = [(truth[truth.channels == k], peaks[peaks.channels == k]) for k in range(len(self._schema.classes))]
        radii = {self._radius, *self._settings.distances}
        return {radius: [match_points(*channel, radius) for channel in channels] for radius in radii}

    def _calibrate_shift(self) -> tuple[float, ...]:
        """Move all detections by the shift that the labels show, and return the total shift."""
        shift = estimate_shift([image.matches[self._radius] for image in self._statistics.values()])
        for name, image in self._statistics.items() if shift.any() else ():
            peaks = replace(image.detections, positions=image.detections.positions + shift)
            self._statistics[name] = image._replace(detections=peaks, matches=self._match(image.labels, peaks))
        self._shift += shift
        return tuple(self._shift.round(2).tolist())

    def _keep_animals(self, record: Record, prediction: KeypointPrediction, peaks: Peaks, labels: Labels) -> None:
        """Keep the objects that `predict --track` would link, and the labelled ones, in the region's coordinates."""
        assert labels.objects is not None
        peaks = peaks[~prediction.is_unique[peaks.channels]].filter_by_score(self._settings.effective_threshold)
        peaks = peaks if peaks.objects is None else peaks.renumber_objects()
        truth = labels.objects.crop(record.region)
        assert truth.keypoints is not None
        points = truth.keypoints[truth.keypoints.present & (truth.keypoints.channels >= 0)]
        truth = truth[np.unique(points.objects[~prediction.is_unique[points.channels]])]
        self.keep_frame(record, peaks.to_objects(prediction.names, self._one_object), truth, radius=self._radius)

    def _compute_scores(self, resampling: Resampling) -> KeypointScores:
        shift = self._calibrate_shift() if self._calibrates_shift else None
        detections = {
            name: list_detections(image.matches[self._radius], image.region) for name, image in self._statistics.items()
        }
        min_score = min(MIN_SCORE, self._settings.effective_threshold)
        results = self._apply_threshold(detections, self._choose_by_f1, min_score, resampling)
        threshold = results.threshold
        area = sum(image.region.area for image in self._statistics.values())
        points_per_channel = sum(len(image.labelled.classes) for image in detections.values()) / len(
            self._schema.classes
        )
        return KeypointScores(
            channels={name: self._score_channel(index, threshold) for index, name in enumerate(self._schema.names)},
            radius=self._radius,
            is_calibrated=self._calibrate,
            one_object=self._one_object,
            oks_ap=self._compute_oks_ap(threshold),
            shift=shift,
            error_of_miss=math.sqrt(area / max(points_per_channel, len(detections))),
            per_image=self._per_image,
            **results._asdict(),
        )

    def _compute_oks_ap(self, threshold: float) -> float | None:
        """Return None if the points are not grouped. With one object an image, that must hold for the labels too."""
        assert self._schema.keypoints is not None
        images = [(image.labels, image.detections.filter_by_score(threshold)) for image in self._statistics.values()]
        kinds = [channels for channels, _ in self._schema.keypoints.list_kinds()]
        if self._has_merged_names or not (self._one_object or self._settings.grouped):
            return None
        if self._one_object:
            poses = [(labels, peaks, labels[labels.present & (labels.channels >= 0)]) for labels, peaks in images]
            if any(len(np.unique(labels.objects)) > 1 or not truth.areas.all() for labels, _, truth in poses):
                return None
            images = [
                (truth, replace(peaks, objects=peaks.number_objects(one_object=True)))
                for labels, peaks, truth in poses
                if len(truth) or not len(labels)
            ]
            kinds = [list(range(len(self._schema.classes)))]
        return compute_oks_ap(images, kinds, self._sigmas, default_area=self._radius**2)

    def _choose_by_f1(self, keep: np.ndarray) -> float:
        if not self._calibrate:
            return self._settings.effective_threshold
        matches = [
            channel for image in compress(self._statistics.values(), keep) for channel in image.matches[self._radius]
        ]
        if self._one_object:
            # The threshold only decides whether a keypoint is present, so a misplaced detection counts as correct.
            is_match = np.concatenate([np.arange(len(match.detections)) < len(match.truth) for match in matches])
        else:
            is_match = np.concatenate([match.is_match for match in matches])
        scores = np.concatenate([match.detections.scores for match in matches])
        labelled = sum(len(match.truth) for match in matches)
        return best_threshold(scores, is_match, labelled, _SCORE_THRESHOLDS) or self._settings.effective_threshold

    def _score_channel(self, channel: int, threshold: float) -> ChannelScores:
        images = self._statistics.values()

        def matches_at(radius: float) -> list[PointMatches]:
            return [image.matches[radius][channel] for image in images]

        matches = matches_at(self._radius)
        errors = [
            match.errors(0 if self._one_object else threshold, max_error=math.hypot(*image.region.size))
            for match, image in zip(matches, images, strict=True)
        ]
        is_match = np.concatenate([match.is_match[match.detections.scores >= threshold] for match in matches])
        return ChannelScores(
            within_radius=RankedDetections.of(matches),
            by_distance={distance: RankedDetections.of(matches_at(distance)) for distance in self._settings.distances},
            errors=np.concatenate(errors),
            true_positives=int(is_match.sum()),
            false_positives=int((~is_match).sum()),
        )
