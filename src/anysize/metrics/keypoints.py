"""Metrics of keypoints: AP by distance and by OKS, errors in pixels, and PCK.

Distances are in the pixels of the original image. Shapes: D detections and G labelled points.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np

from anysize.data.dataset import Record
from anysize.drawing.overlays import draw_keypoints, draw_peaks
from anysize.drawing.pictures import EXAMPLE_SIDE, DrawPictures, Example, render_image, shrink_to_fit
from anysize.geometry import Transform, Window
from anysize.methods.heatmaps import MIN_SCORE, KeypointPrediction
from anysize.methods.peaks import Peaks
from anysize.methods.settings import KeypointSettings
from anysize.metrics.base import Scorer, Scores, mean_score
from anysize.metrics.detection import average_precision, best_threshold, describe_failure
from anysize.metrics.oks import choose_sigmas, compute_oks_ap
from anysize.structures import Labels, Schema
from anysize.structures.keypoints import OUTSIDE, UNLABELLED, Keypoints
from anysize.structures.raster import Raster

_SCORE_THRESHOLDS = (np.linspace(math.sqrt(MIN_SCORE), math.sqrt(0.9), 80) ** 2).round(3)
"""The candidates for calibration, spaced more finely at low scores."""
_MIN_IMAGES_FOR_SHIFT, _SHIFT_STANDARD_ERRORS = 4, 3


class PointMatches(NamedTuple):
    """The outcome of matching the detections of one heatmap in one image with its labelled points."""

    truth: np.ndarray
    """(G, 2) labelled points as (x, y)."""
    detections: Peaks
    """Sorted by descending score, without those that may belong to an unlabelled point."""
    matched_points: np.ndarray
    """(D,) the index in `truth` of each detection's match, or -1."""
    radius: float

    @property
    def is_match(self) -> np.ndarray:
        return self.matched_points >= 0

    def distances(self) -> np.ndarray:
        """Return the distance (D,) from each detection to its match, or inf if it has none."""
        distances = np.full(len(self.detections), np.inf)
        offsets = self.detections.positions[self.is_match] - self.truth[self.matched_points[self.is_match]]
        distances[self.is_match] = np.linalg.norm(offsets, axis=1)
        return distances

    def errors(self, threshold: float, max_error: float) -> np.ndarray:
        """Return the error (G,) of each labelled point, using the detections that reach a score threshold.

        A missed point's error is its distance to the nearest detection, or the match radius if that is larger.
        It is `max_error` if nothing was detected.
        """
        from scipy.spatial import KDTree

        is_reported = self.detections.scores >= threshold
        nearest = KDTree(self.detections.positions[is_reported]).query(self.truth)[0]
        # The error of a missed point is strictly above the radius, so that no PCK counts it as correct.
        errors = np.nextafter(np.maximum(np.minimum(nearest, max_error), self.radius), np.inf)
        is_found = is_reported & self.is_match
        errors[self.matched_points[is_found]] = self.distances()[is_found]
        return errors


def _match_points(labels: Keypoints, detections: Peaks, radius: float) -> PointMatches:
    """From the highest score down, give each detection the nearest unmatched labelled point within `radius`."""
    from scipy.spatial import KDTree

    truth, positions = labels.positions[labels.present], detections.positions
    matched_points, is_taken = np.full(len(detections), -1), np.zeros(len(truth), bool)
    pairs = KDTree(positions).sparse_distance_matrix(KDTree(truth), radius, output_type="ndarray")
    # The fields are the detection's index (i), the point's index (j) and their distance (v).
    for detection, point, _ in np.sort(pairs, order=("i", "v", "j")).tolist():
        if matched_points[detection] < 0 and not is_taken[point]:
            matched_points[detection], is_taken[point] = point, True
    # Ignore an unmatched detection that may belong to an unlabelled point or to one just outside the image.
    may_be_real = KDTree(labels.positions[labels.visibility == OUTSIDE]).query(positions)[0] <= radius
    for region in labels.regions[labels.visibility == UNLABELLED]:
        may_be_real |= ((positions >= region[:2]) & (positions <= region[2:])).all(axis=1)
    is_counted = (matched_points >= 0) | ~may_be_real
    return PointMatches(truth, detections[is_counted], matched_points[is_counted], radius)


def _may_be_scored(detections: Peaks, labels: Keypoints, labelled: Raster, radius: float) -> np.ndarray:
    """Return (D,) bools for the detections in the labelled region, or just outside it beside a point of their own."""
    from scipy.spatial import KDTree

    pixels = detections.positions.astype(np.int64).tolist()
    is_scored = np.array([labelled.read(Window(y, x, 1, 1)).item() for x, y in pixels], bool)
    for channel in np.unique(detections.channels[~is_scored]):
        truth = labels.positions[labels.present & (labels.channels == channel)]
        is_channel = detections.channels == channel
        # Only the nearest detection of a point is kept, since any other would count as false.
        distances, nearest = KDTree(detections.positions[is_channel]).query(truth)
        is_scored[np.flatnonzero(is_channel)[nearest[distances <= radius]]] = True
    return is_scored


def _distance_ap(images: Sequence[PointMatches], *, weighted: bool = False) -> float | None:
    """Return AP over the pooled images. With `weighted`, a match counts for 1 - distance / radius instead of 1."""
    labelled = sum(len(image.truth) for image in images)
    if not labelled:
        return None
    order = np.argsort(-np.concatenate([image.detections.scores for image in images]), kind="stable")
    distances = np.concatenate([image.distances() / image.radius for image in images])[order]
    weights = 1 - distances if weighted else np.ones_like(distances)
    return 100 * average_precision(np.isfinite(distances), labelled, weights)


def _estimate_shift(images: Sequence[Sequence[PointMatches]]) -> np.ndarray:
    """Return the (x, y) by which labels lie beside their detections in all images, or 0 if that may be chance.

    A labelling tool or a person can place every point a little to one side. Flips and rotations in training average
    such a shift away, so the network cannot learn it.
    """
    medians = []
    for channels in images:
        offsets = [
            match.truth[match.matched_points[match.is_match]] - match.detections.positions[match.is_match]
            for match in channels
        ]
        if sum(map(len, offsets)):
            medians.append(np.median(np.concatenate(offsets), axis=0))
    if len(medians) < _MIN_IMAGES_FOR_SHIFT:
        return np.zeros(2)
    shift, variance = np.mean(medians, axis=0), np.var(medians, axis=0, ddof=1).sum() / len(medians)
    return shift.round(2) if shift @ shift > _SHIFT_STANDARD_ERRORS**2 * variance else np.zeros(2)


class ChannelScores(NamedTuple):
    """The metrics of one heatmap over all images. The counts are at the score threshold and the match radius."""

    weighted_ap: float | None
    ap_by_distance: dict[float, float | None]
    errors: np.ndarray
    """(G,) the error of every labelled point."""
    true_positives: int
    false_positives: int


def _summarise_channels(channels: Sequence[ChannelScores]) -> dict[str, Any]:
    """Return metrics by JSON key. APs are averaged over the channels, and the other metrics pool all their points."""
    errors = np.concatenate([channel.errors for channel in channels])
    ap_at, pck_at = {}, {}
    for distance in channels[0].ap_by_distance:
        ap_at[f"{distance:g}"] = mean_score([channel.ap_by_distance[distance] for channel in channels])
        pck_at[f"{distance:g}"] = 100 * float(np.mean(errors <= distance)) if len(errors) else None
    return {
        "keypoint_ap": mean_score(list(ap_at.values())),
        "weighted_ap": mean_score([channel.weighted_ap for channel in channels]),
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

    channels: dict[str, ChannelScores]
    radius: float
    threshold: float
    is_calibrated: bool
    one_object: bool
    oks_ap: float | None
    shift: tuple[float, ...] | None
    """The value for `keypoints.calibrated_shift`, if it was chosen on these images."""

    def foreground_score(self) -> float | None:
        return mean_score([channel.weighted_ap for channel in self.channels.values()])

    def failure(self) -> str | None:
        totals = _summarise_channels(list(self.channels.values()))
        found = totals["points"] - totals["missed"]
        return describe_failure("points", found, found + totals["false"], totals["points"], self.threshold)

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
        return ", ".join(f"{distance:g}" for distance in next(iter(self.channels.values())).ap_by_distance) + " px"

    def _compute_metrics(self) -> dict[str, Any]:
        return _summarise_channels(list(self.channels.values())) | {
            "oks_ap": self.oks_ap,
            "threshold": self.threshold,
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
    to_picture: Transform


class KeypointScorer(Scorer):
    _settings: KeypointSettings
    _statistics: dict[str, _ImagePoints]

    def __init__(self, schema: Schema, settings: KeypointSettings, *, calibrate: bool) -> None:
        super().__init__(schema, settings, calibrate=calibrate and settings.threshold is None)
        assert schema.keypoints is not None
        self._calibrates_shift, self._shift = calibrate and settings.grouped, np.array(settings.calibrated_shift)
        self._sigmas = choose_sigmas(schema.keypoints.names, settings.oks_sigmas)
        self._radius = max(settings.match_radius, *settings.distances)
        self._one_object = settings.has_one_object(schema.keypoints)
        self._has_merged_names = any(len(channel) > 1 for channel in schema.keypoints.channels)

    def _score_image(
        self, record: Record, prediction: KeypointPrediction, labels: Labels
    ) -> tuple[_ImagePoints, float | None, DrawPictures]:
        assert labels.keypoints is not None
        region = record.region
        peaks = prediction.peaks(0 if self._one_object else min(MIN_SCORE, self._settings.effective_threshold), region)
        if labels.labelled is not None:
            peaks = peaks[_may_be_scored(peaks, labels.keypoints, labels.labelled, self._radius)]
        peaks = replace(peaks, positions=peaks.positions - np.array([region.left, region.top]))
        truth = labels.keypoints.crop(region)
        if self.scores_tracks_of(record):
            self._keep_animals(record, prediction, peaks, labels)
        matches = self._match(truth, peaks)
        score = mean_score([_distance_ap([channel], weighted=True) for channel in matches[self._radius]])
        to_picture = Transform.identity(region.size).resize(shrink_to_fit(region.size, EXAMPLE_SIDE))

        def draw() -> dict[str, np.ndarray]:
            # `_draw_example` adds the points at the end, once the score threshold is known.
            return {"Image": render_image(prediction.image, region, to_picture.canvas)}

        return _ImagePoints(truth, peaks, matches, to_picture), score, draw

    def _match(self, truth: Keypoints, peaks: Peaks) -> dict[float, list[PointMatches]]:
        channels = [(truth[truth.channels == k], peaks[peaks.channels == k]) for k in range(len(self._schema.classes))]
        radii = {self._radius, *self._settings.distances}
        return {radius: [_match_points(*channel, radius) for channel in channels] for radius in radii}

    def _calibrate_shift(self) -> tuple[float, ...]:
        """Move all detections by the shift that the labels show, and return the total shift."""
        shift = _estimate_shift([image.matches[self._radius] for image in self._statistics.values()])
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

    def result(self) -> KeypointScores:
        shift = self._calibrate_shift() if self._calibrates_shift else None
        threshold = self._choose_threshold()
        return KeypointScores(
            channels={name: self._score_channel(index, threshold) for index, name in enumerate(self._schema.names)},
            radius=self._radius,
            threshold=threshold,
            is_calibrated=self._calibrate,
            one_object=self._one_object,
            oks_ap=self._compute_oks_ap(threshold),
            shift=shift,
            per_image=self._per_image,
            worst_and_best=[self._draw_example(example, threshold) for example in self._examples],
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

    def _choose_threshold(self) -> float:
        if not self._calibrate:
            return self._settings.effective_threshold
        matches = [channel for image in self._statistics.values() for channel in image.matches[self._radius]]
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
            match.errors(0 if self._one_object else threshold, max_error=math.hypot(*image.to_picture.source))
            for match, image in zip(matches, images, strict=True)
        ]
        is_match = np.concatenate([match.is_match[match.detections.scores >= threshold] for match in matches])
        return ChannelScores(
            weighted_ap=_distance_ap(matches, weighted=True),
            ap_by_distance={distance: _distance_ap(matches_at(distance)) for distance in self._settings.distances},
            errors=np.concatenate(errors),
            true_positives=int(is_match.sum()),
            false_positives=int((~is_match).sum()),
        )

    def _draw_example(self, example: Example, threshold: float) -> Example:
        image, picture = self._statistics[example.name], example.pictures["Image"]
        reported = image.detections.filter_by_score(threshold)
        pictures = {
            "Labels": draw_keypoints(picture.copy(), image.labels.warp(image.to_picture), self._schema),
            "Prediction": draw_peaks(picture.copy(), reported.warp(image.to_picture), self._schema),
        }
        return example._replace(pictures=pictures)
