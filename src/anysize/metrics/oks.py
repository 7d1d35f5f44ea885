"""COCO's keypoint AP, in which objects are matched by object keypoint similarity (OKS).

The results equal those of pycocotools, with no limit on the objects in an image. Only nearby objects are compared.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from anysize.errors import InputError
from anysize.methods.peaks import Peaks
from anysize.metrics.detection import COCO_THRESHOLDS, IGNORED, TRUE_POSITIVE, average_precision, match_pairs
from anysize.structures.boxes import find_overlaps
from anysize.structures.keypoints import UNLABELLED, Keypoints

_DEFAULT_SIGMA = 0.1
_PAIRED_PARTS = ("eye", "ear", "shoulder", "elbow", "wrist", "hip", "knee", "ankle")
_COCO_PERSON_SIGMAS = {"nose": 0.026} | {
    f"{side}_{part}": sigma
    for part, sigma in zip(_PAIRED_PARTS, (0.025, 0.035, 0.079, 0.072, 0.062, 0.107, 0.087, 0.089), strict=True)
    for side in ("left", "right")
}


def choose_sigmas(names: Sequence[str], given: Sequence[float] | None) -> np.ndarray:
    """Return each keypoint's tolerance, as a fraction of the object's size."""
    if given is None:
        is_person = set(names) == set(_COCO_PERSON_SIGMAS)
        given = [_COCO_PERSON_SIGMAS[name] for name in names] if is_person else [_DEFAULT_SIGMA]
    if len(given) not in (1, len(names)):
        cause = f"keypoints.oks_sigmas has {len(given)} entries for {len(names)} keypoints"
        raise InputError(cause, "Give one value for all keypoints, or one for each.")
    return np.broadcast_to(given, len(names))


class PoseMatches(NamedTuple):
    """The outcome of matching D predicted objects with the labelled ones of an image."""

    scores: np.ndarray
    match_labels: np.ndarray
    """(D, T) int8: at each threshold of OKS, whether a prediction is a true positive, a false one or ignored."""
    labelled: int


def match_poses(labels: Keypoints, peaks: Peaks, sigmas: np.ndarray, default_area: float) -> PoseMatches:
    """Match grouped peaks with labelled objects. One whose points span no area has `default_area`.

    An object without any labelled point is no target, and a prediction that lies mostly in its region is ignored.
    """
    assert peaks.objects is not None
    rows = np.unique(peaks.objects, return_inverse=True)[1]
    scores = np.bincount(rows, peaks.scores) / np.bincount(rows)
    order = np.argsort(-scores, kind="stable")
    poses = np.full((len(scores), labels.channel_of.max() + 1, 2), np.nan)
    poses[rows, peaks.channels] = peaks.positions
    poses = poses[order]

    labels = labels[labels.channels >= 0]
    count = labels.objects.max(initial=-1) + 1
    is_target = np.bincount(labels.objects, labels.present, count) > 0
    labels = labels[labels.present | (~is_target[labels.objects] & (labels.visibility == UNLABELLED))]

    def compute_variances(points: Keypoints) -> np.ndarray:
        # COCO's OKS is exp(-d^2 / (2 * area * k^2)), with k = 2 * sigma.
        return 8 * sigmas[points.names] ** 2 * np.where(points.areas > 0, points.areas, default_area)

    # OKS reaches the lowest threshold only if some point's own similarity does.
    reach = np.sqrt(-compute_variances(labels) * math.log(COCO_THRESHOLDS[0]))[:, None] + 1
    point_boxes = np.hstack([labels.positions - reach, labels.positions + reach])
    point_boxes = np.where(labels.present[:, None], point_boxes, labels.regions)
    boxes = np.hstack([np.nanmin(poses, axis=1), np.nanmax(poses, axis=1) + 1])
    predictions, near_points = find_overlaps(boxes, point_boxes)
    rows, columns = np.unique(np.column_stack([predictions, labels.objects[near_points]]), axis=0).T

    points = labels.select_objects(columns)  # `points.objects` now numbers the pairs.
    predicted = poses[rows[points.objects], points.channels]
    similarities = np.exp(-np.square(predicted - points.positions).sum(axis=1) / compute_variances(points))
    is_in_region = ((predicted >= points.regions[:, :2]) & (predicted <= points.regions[:, 2:])).all(axis=1)
    totals = np.bincount(points.objects, np.where(points.present, np.nan_to_num(similarities), is_in_region))
    predicted_counts = np.isfinite(poses[rows, :, 0]).sum(axis=1)
    oks = totals / np.where(is_target[columns], np.bincount(points.objects), predicted_counts)
    match_labels, _ = match_pairs(rows, columns, oks, np.ones((len(poses), 1), bool), is_target[:, None], ~is_target)
    return PoseMatches(scores[order], match_labels[:, 0], int(is_target.sum()))


def compute_oks_ap(
    images: Sequence[tuple[Keypoints, Peaks]], kinds: Sequence[Sequence[int]], sigmas: np.ndarray, default_area: float
) -> float | None:
    """Return AP from 0 to 100, as a mean over the `kinds` of objects that have labels. A kind is a list of channels."""
    aps = []
    for channels in kinds:
        matches = [
            match_poses(
                labels[np.isin(labels.channels, channels)],
                peaks[np.isin(peaks.channels, channels)],
                sigmas,
                default_area,
            )
            for labels, peaks in images
        ]
        if labelled := sum(image.labelled for image in matches):
            order = np.argsort(-np.concatenate([image.scores for image in matches]), kind="stable")
            ranked = np.concatenate([image.match_labels for image in matches])[order]
            aps += [average_precision(column[column != IGNORED] == TRUE_POSITIVE, labelled) for column in ranked.T]
    return 100 * float(np.mean(aps)) if aps else None
