"""Finding where an image's objects or points disagree with a prediction in a way that a wrong label would explain.

Shapes: D predicted and G labelled objects or points, and P pairs of them.
"""

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

import numpy as np

from anysize.methods.peaks import Peaks
from anysize.metrics.object_matches import MOSTLY_UNLABELLED
from anysize.structures.boxes import find_overlaps
from anysize.structures.keypoints import OUTSIDE, UNLABELLED, Keypoints
from anysize.structures.objects import Objects, shared_mask_areas

Kind = Literal["missing", "shifted", "wrong_class", "extra"]

_MAX_SUPPORT = 0.25
"""A prediction has no label if labels cover less than this share of it."""
_MIN_SCORE = 0.1
_MATCH_IOU, _CLOSE_IOU = 0.5, 0.75
EXTRA_WEIGHT = 0.1
"""A model misses an object far more often than a person labels one that is not there."""
_USUAL_COUNT = 50
_SHIFT_SAMPLE, _SHIFT_NEIGHBOURS, _MIN_SHIFTED_SHARE = 200, 4, 0.2
_FAR = 1e9
"""A class index times this is a third coordinate, so that the nearest neighbours are of one class."""


class Evidence(NamedTuple):
    """A reason to doubt an image's labels."""

    kind: Kind
    strength: float
    """It is about 1 for one clear case."""
    box: tuple[float, ...]
    """(left, top, right, bottom) of the clearest case."""
    labelled: int | None = None
    predicted: int | None = None
    """The class that the labels have there, and the one that the model has."""
    cases: int = 1
    """It is 0 for a shift of all the labels."""
    offset: tuple[float, ...] | None = None
    """The (x, y) by which the labels lie beside the prediction."""


def _sum_cases(
    kind: Kind, weights: np.ndarray, boxes: np.ndarray, count: int, **columns: np.ndarray
) -> Iterator[Evidence]:
    """Yield the evidence of cases with weights from 0 to 1, if there is any, in an image with `count` labels.

    `columns` has each case's values for further fields.
    """
    if weights.any():
        best = int(weights.argmax())
        values = {name: column[best].tolist() for name, column in columns.items()}
        # A crowded image has more cases by chance.
        strength = float(weights.sum()) / math.sqrt(1 + count / _USUAL_COUNT)
        cases = int(np.count_nonzero(weights >= weights[best] / 2))
        yield Evidence(kind, strength, tuple(boxes[best].tolist()), cases=cases, **values)


def _find_nearest(
    positions: np.ndarray, classes: np.ndarray, others: np.ndarray, other_classes: np.ndarray, count: int = 1
) -> tuple[np.ndarray, np.ndarray]:
    """Return the distances and indices of the `count` nearest others of the same class, or inf and len(others)."""
    from scipy.spatial import KDTree

    tree = KDTree(np.column_stack([others, _FAR * other_classes]))
    return tree.query(np.column_stack([positions, _FAR * classes]), count, distance_upper_bound=_FAR / 2)


def _find_common_shift(
    true_boxes: np.ndarray, true_classes: np.ndarray, centres: np.ndarray, classes: np.ndarray, tolerances: np.ndarray
) -> Evidence | None:
    """Find one offset at which many more labels lie on the `centres` (D, 2) of predictions than without it."""
    rows = np.arange(0, len(true_boxes), len(true_boxes) // _SHIFT_SAMPLE + 1)
    true_centres = _find_centres(true_boxes[rows])
    distances, nearest = _find_nearest(true_centres, true_classes[rows], centres, classes, _SHIFT_NEIGHBOURS)
    if not np.isfinite(distances).any():
        return None
    offsets = true_centres[:, None] - np.vstack([centres, [_FAR, _FAR]])[nearest]
    candidates = np.vstack([[0, 0], offsets[np.isfinite(distances)]])
    candidates = candidates[:: len(candidates) // _SHIFT_SAMPLE + 1, None, None]
    squares = np.square(offsets[..., 0] - candidates[..., 0]) + np.square(offsets[..., 1] - candidates[..., 1])
    agreement = np.exp(-0.5 * squares.min(axis=2) / tolerances[rows] ** 2)
    best = agreement.sum(axis=1).argmax()
    # Some offset always fits one label, so the first does not count.
    gain = float(agreement[best].sum() - agreement[0].sum() - 1)
    if gain < _MIN_SHIFTED_SHARE * len(rows):
        return None
    offset = np.median(offsets[np.arange(len(rows)), squares[best].argmin(axis=1)][agreement[best] > 0.5], axis=0)
    box = true_boxes[rows[(agreement[best] - agreement[0]).argmax()]]
    return Evidence("shifted", 10 * gain / len(rows), tuple(box.tolist()), cases=0, offset=tuple(offset.tolist()))


def _find_centres(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, :2] + boxes[:, 2:]) / 2


def _find_maxima(rows: np.ndarray, values: np.ndarray, length: int) -> np.ndarray:
    maxima = np.zeros(length)
    np.maximum.at(maxima, rows, values)
    return maxima


def check_objects(truth: Objects, predicted: Objects) -> list[Evidence]:
    """Compare labelled masks with predicted ones of all scores, in one frame."""
    is_outside = predicted.columns.get(MOSTLY_UNLABELLED, False)
    predicted = predicted[(np.asarray(predicted.scores) >= _MIN_SCORE) & np.logical_not(is_outside)]
    boxes, scores, areas = predicted.boxes, np.asarray(predicted.scores), predicted.pixel_counts()
    true_boxes, true_areas, count = truth.boxes, truth.pixel_counts(), len(truth)
    tolerances = np.maximum(0.06 * np.sqrt(true_areas), 1.0)
    single = ~truth.crowd
    if shift := _find_common_shift(
        true_boxes[single], truth.classes[single], _find_centres(boxes), predicted.classes, tolerances[single]
    ):
        return [shift]
    rows, columns = find_overlaps(boxes, true_boxes)
    shared = shared_mask_areas(predicted, truth, rows, columns)
    is_missing = np.bincount(rows, shared, len(predicted)) < _MAX_SUPPORT * areas
    is_extra = (np.bincount(columns, shared, count) == 0) & single
    extra_weights = EXTRA_WEIGHT * is_extra / math.sqrt(max(is_extra.sum(), 1))

    ious = shared / (areas[rows] + true_areas[columns] - shared) * single[columns]
    is_same_class, is_match = predicted.classes[rows] == truth.classes[columns], ious >= _MATCH_IOU
    support = _find_maxima(columns, scores[rows] * (is_same_class & is_match), count)
    class_weights = np.maximum(scores[rows] - support[columns], 0) ** 2 * is_match

    # A shifted label has the shape of a prediction, and neither has a close match where it is.
    best_ious = np.maximum(_find_maxima(rows, ious, len(predicted))[rows], _find_maxima(columns, ious, count)[columns])
    offsets = np.rint(_find_centres(true_boxes[columns]) - _find_centres(boxes[rows])).astype(np.int64)
    aligned = np.zeros(len(rows))
    for pair in np.flatnonzero(is_same_class & single[columns] & (best_ious < _CLOSE_IOU)).tolist():
        row, column, moved = rows[pair], columns[pair], predicted.patch(rows[pair])
        overlap = moved._replace(window=moved.window.shift(*offsets[pair, ::-1])).shared_area(truth.patch(column))
        aligned[pair] = overlap / (areas[row] + true_areas[column] - overlap)
    shift_weights = (np.clip(3 * (aligned - best_ious), 0, 1) * aligned) ** 2 * scores[rows] ** 2

    pair_boxes, pair_classes = true_boxes[columns], truth.classes[columns]
    return [
        *_sum_cases("missing", is_missing * scores**4, boxes, count, predicted=predicted.classes),
        *_sum_cases("shifted", shift_weights, pair_boxes, count, labelled=pair_classes, offset=offsets),
        *_sum_cases(
            "wrong_class", class_weights, pair_boxes, count, labelled=pair_classes, predicted=predicted.classes[rows]
        ),
        *_sum_cases("extra", extra_weights, true_boxes, count, labelled=truth.classes),
    ]


def check_points(labels: Keypoints, peaks: Peaks, radius: float) -> list[Evidence]:
    """Compare labelled points with peaks of all scores, in one frame. They match within `radius`."""
    truth, peaks = labels[labels.present & (labels.channels >= 0)], peaks.filter_by_score(_MIN_SCORE)
    outside = labels[labels.visibility == OUTSIDE]
    peaks = peaks[_find_nearest(peaks.positions, peaks.channels, outside.positions, outside.channels)[0] > radius]
    count, margin = len(truth), np.array([-radius, -radius, radius, radius])
    true_boxes, boxes = np.tile(truth.positions, 2) + margin, np.tile(peaks.positions, 2) + margin
    if shift := _find_common_shift(
        true_boxes, truth.channels, peaks.positions, peaks.channels, np.full(count, radius / 3)
    ):
        return [shift]
    confidence = np.minimum(peaks.scores, 1) ** 2
    distances, nearest = _find_nearest(peaks.positions, peaks.channels, truth.positions, truth.channels)
    true_distances, partners = _find_nearest(truth.positions, truth.channels, peaks.positions, peaks.channels)
    is_lone, lone_labels = distances > radius, np.flatnonzero(true_distances > radius)

    # A peak without a label of its name is explained by a lone label of another name at its place, or else by one of
    # its name elsewhere. Otherwise its label is missing.
    gaps, renamed = _find_nearest(peaks.positions, np.zeros(len(peaks)), truth.positions[lone_labels], 0 * lone_labels)
    is_renamed = is_lone & (gaps <= radius)
    renamed = lone_labels[renamed[is_renamed]]
    is_paired = (np.append(partners, -1)[nearest] == np.arange(len(peaks))) & ~is_renamed
    paired, squares = nearest[is_paired], distances[is_paired] ** 2
    missing_weights = confidence * (is_lone & ~is_renamed & ~is_paired)
    # A point that an object lacks may have been left out because it is hidden.
    missing_weights[np.isin(peaks.channels, labels.channels[labels.visibility == UNLABELLED])] /= 2
    shift_weights = confidence[is_paired] * (squares / (squares + radius**2 / 2)) ** 3
    ends = truth.positions[paired], peaks.positions[is_paired]
    pair_boxes = np.hstack([np.minimum(*ends), np.maximum(*ends)]) + margin
    names = {"labelled": truth.channels[renamed], "predicted": peaks.channels[is_renamed]}
    return [
        *_sum_cases("missing", missing_weights, boxes, count, predicted=peaks.channels),
        *_sum_cases(
            "shifted", shift_weights, pair_boxes, count, labelled=truth.channels[paired], offset=ends[0] - ends[1]
        ),
        *_sum_cases("wrong_class", confidence[is_renamed], boxes[is_renamed], count, **names),
    ]
