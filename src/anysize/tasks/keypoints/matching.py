"""Matching one heatmap's detections with its labelled points, and the figures that follow."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from anysize.methods.peaks import Peaks
from anysize.structures.keypoints import OUTSIDE, UNLABELLED, Keypoints

LEAST_THRESHOLD = 0.03
_THRESHOLDS = (np.linspace(math.sqrt(LEAST_THRESHOLD), math.sqrt(0.9), 80) ** 2).round(3)


@dataclass(frozen=True, eq=False)
class Matches:
    """One heatmap of one image, at one radius."""

    truth: np.ndarray
    """(T, 2) labelled points."""
    found: Peaks
    """From the highest score down, without those that may be of a point that has no label."""
    partners: np.ndarray
    """(D,) the labelled point that each detection took, or -1."""
    radius: float

    @classmethod
    def of(cls, labels: Keypoints, found: Peaks, radius: float) -> "Matches":
        """From the highest score down, each detection takes the nearest free labelled point within `radius`."""
        from scipy.spatial import KDTree

        truth = labels.positions[labels.present]
        partners, taken = np.full(len(found), -1), np.zeros(len(truth), bool)
        near = KDTree(found.positions).sparse_distance_matrix(KDTree(truth), radius, output_type="ndarray")
        for detection, point, _ in np.sort(near, order=("i", "v", "j")).tolist():
            if partners[detection] < 0 and not taken[point]:
                partners[detection], taken[point] = point, True
        excused = KDTree(labels.positions[labels.visibility == OUTSIDE]).query(found.positions)[0] <= radius
        for region in labels.regions[labels.visibility == UNLABELLED]:
            excused |= ((found.positions >= region[:2]) & (found.positions <= region[2:])).all(axis=1)
        counted = (partners >= 0) | ~excused
        return cls(truth, found[counted], partners[counted], radius)

    def distances(self) -> np.ndarray:
        """(D,) from each detection to its labelled point; inf with none."""
        distances, hit = np.full(len(self.found), np.inf), self.partners >= 0
        distances[hit] = np.linalg.norm(self.found.positions[hit] - self.truth[self.partners[hit]], axis=1)
        return distances

    def errors(self, threshold: float, worst: float) -> np.ndarray:
        """(T,) the error of each labelled point, given the detections of at least this score.

        A missed point is charged the way to the nearest detection, but no less than the radius; `worst` with none.
        """
        from scipy.spatial import KDTree

        reported = self.found.scores >= threshold
        errors = np.maximum(np.minimum(KDTree(self.found.positions[reported]).query(self.truth)[0], worst), self.radius)
        # Strictly beyond the radius, so that no PCK counts a missed point.
        errors = np.nextafter(errors, np.inf)
        hit = reported & (self.partners >= 0)
        errors[self.partners[hit]] = self.distances()[hit]
        return errors


def average_precision(matches: Sequence[Matches], *, weighted: bool = False) -> float:
    """From 0 to 100, over the pooled images; NaN with no labelled point. Precision is first made non-increasing.

    With `weighted`, a hit earns less the further it is, and nothing at the radius.
    """
    if not (labelled := sum(len(image.truth) for image in matches)):
        return math.nan
    order = np.argsort(-np.concatenate([image.found.scores for image in matches]), kind="stable")
    shares = np.concatenate([image.distances() / image.radius for image in matches])[order]
    hits = np.isfinite(shares)
    precision = np.maximum.accumulate((hits.cumsum() / np.arange(1, len(hits) + 1))[::-1])[::-1]
    return 100 * float(precision[hits] @ (1 - weighted * shares[hits])) / labelled


def best_threshold(matches: Sequence[Matches], *, one_object: bool) -> float | None:
    """The middle of the thresholds with the best F1; None if nothing was found.

    With one object, a labelled point's detection is wanted even if it is misplaced: only its presence is in doubt.
    """
    scores = np.concatenate([image.found.scores for image in matches])
    hits = np.concatenate(
        [np.arange(len(image.found)) < len(image.truth) if one_object else image.partners >= 0 for image in matches]
    )
    true, reported = (len(part) - np.searchsorted(np.sort(part), _THRESHOLDS) for part in (scores[hits], scores))
    if not true.any():
        return None
    f1 = true / (reported + sum(len(image.truth) for image in matches))
    best = _THRESHOLDS[f1 == f1.max()]
    return float(best[len(best) // 2])
