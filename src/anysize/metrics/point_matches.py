"""Matching detected with labelled points by their distance, in the pixels of the original image.

Shapes: D detections and G labelled points.
"""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from anysize.geometry import Window
from anysize.methods.peaks import Peaks
from anysize.metrics.detection import average_precision
from anysize.metrics.outcomes import ImageDetections, MatchedObjects
from anysize.structures.keypoints import OUTSIDE, UNLABELLED, Keypoints
from anysize.structures.raster import Raster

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


def match_points(labels: Keypoints, detections: Peaks, radius: float) -> PointMatches:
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


def may_be_scored(detections: Peaks, labels: Keypoints, labelled: Raster, radius: float) -> np.ndarray:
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


def list_detections(channels: Sequence[PointMatches], region: Window) -> ImageDetections:
    """Join the matches of an image's heatmaps, whose positions are relative to `region`."""

    def describe(positions: np.ndarray, scores: np.ndarray, is_matched: np.ndarray, channel: int) -> MatchedObjects:
        centres, radius = positions + np.array([region.left, region.top]), channels[channel].radius
        boxes, none = np.hstack([centres - radius, centres + radius]), np.zeros((len(centres), 2), np.int64)
        return MatchedObjects(boxes, np.full(len(centres), channel), none[:, 0], scores, is_matched, none)

    labelled, predicted = [], []
    for index, match in enumerate(channels):
        scores = np.full(len(match.truth), np.nan)
        scores[match.matched_points[match.is_match]] = match.detections.scores[match.is_match]
        labelled.append(describe(match.truth, scores, scores >= 0, index))
        predicted.append(describe(match.detections.positions, match.detections.scores, match.is_match, index))
    return ImageDetections(MatchedObjects.concatenate(labelled), MatchedObjects.concatenate(predicted))


class RankedDetections(NamedTuple):
    """The detections of one heatmap in N images, by descending score."""

    distances: np.ndarray
    """(D,) the distance to the match, as a share of the radius, or inf."""
    images: np.ndarray
    """(D,) the index of each one's image."""
    labelled: np.ndarray
    """(N,) the number of labelled points."""

    @classmethod
    def of(cls, images: Sequence[PointMatches]) -> Self:
        order = np.argsort(-np.concatenate([image.detections.scores for image in images]), kind="stable")
        distances = np.concatenate([image.distances() / image.radius for image in images])
        owners = np.repeat(np.arange(len(images)), [len(image.detections) for image in images])
        return cls(distances[order], owners[order], np.array([len(image.truth) for image in images]))

    def compute_ap(self, keep: np.ndarray | None = None, *, weighted: bool = False) -> float | None:
        """Return AP over the images that (N,) bools keep. With `weighted`, a match counts for 1 - its distance."""
        keep = np.ones(len(self.labelled), bool) if keep is None else keep
        if not (labelled := int(self.labelled[keep].sum())):
            return None
        distances = self.distances[keep[self.images]]
        weights = 1 - distances if weighted else np.ones_like(distances)
        return 100 * average_precision(np.isfinite(distances), labelled, weights)


def estimate_shift(images: Sequence[Sequence[PointMatches]]) -> np.ndarray:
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
