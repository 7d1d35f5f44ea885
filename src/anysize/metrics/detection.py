"""Metrics of scored detections, whether they were matched to labels by mask IoU, box IoU, distance or OKS."""

import numpy as np

COCO_THRESHOLDS = np.linspace(0.5, 0.95, 10)
"""COCO averages AP over these thresholds of IoU or OKS."""
TRUE_POSITIVE, FALSE_POSITIVE, IGNORED = 1, 0, -1
_COCO_RECALLS = np.linspace(0, 1, 101)
_MIN_USEFUL_F1 = 0.05
"""An untrained network matches a few labels by chance."""


def average_precision(is_match: np.ndarray, labelled: int, weights: np.ndarray | None = None) -> float:
    """Return AP from 0 to 1. `is_match` (D,) marks the true positives among detections sorted by descending score.

    Without `weights`, this is COCO's mean of the interpolated precision at 101 recalls. With them, it is the exact
    area under the interpolated curve, to which each true positive contributes in proportion to its weight.
    """
    true_positives = np.cumsum(is_match)
    precision = true_positives / np.arange(1, len(is_match) + 1)
    interpolated = np.maximum.accumulate(precision[::-1])[::-1]
    if weights is not None:
        return float(interpolated[is_match] @ weights[is_match]) / labelled
    # The appended 0 is the precision at a recall that is never reached.
    return float(np.append(interpolated, 0)[np.searchsorted(true_positives / labelled, _COCO_RECALLS)].mean())


def best_threshold(
    scores: np.ndarray, is_match: np.ndarray, labelled: int, candidates: np.ndarray, tolerance: float = 0
) -> float | None:
    """Return the median of the candidate score thresholds whose F1 is within a relative `tolerance` of the best.

    `scores` and `is_match` are (D,). The result is None if no candidate keeps a true positive.
    """

    def count_kept(values: np.ndarray) -> np.ndarray:
        return len(values) - np.searchsorted(np.sort(values), candidates)

    true_positives = count_kept(scores[is_match])
    if not true_positives.any():
        return None
    f1 = 2 * true_positives / (count_kept(scores) + labelled)
    best = candidates[f1 >= (1 - tolerance) * f1.max()]
    return float(best[len(best) // 2])


def describe_failure(noun: str, true_positives: int, predicted: int, labelled: int, threshold: float) -> str | None:
    """Implement `Scores.failure` from the counts at the score threshold. `noun` is a plural, such as "objects"."""
    if not labelled or 2 * true_positives >= _MIN_USEFUL_F1 * (predicted + labelled):
        return None
    if not predicted:
        return f"finds no {noun} at the score threshold {threshold:g}, where {labelled:,} are labelled"
    found = f"only {true_positives:,}" if true_positives else "none"
    return (
        f"finds {found} of the {labelled:,} labelled {noun} at the score threshold {threshold:g}, "
        f"and reports {predicted - true_positives:,} that match no label"
    )


def match_pairs(
    rows: np.ndarray,
    columns: np.ndarray,
    similarities: np.ndarray,
    is_counted: np.ndarray,
    is_target: np.ndarray,
    is_crowd: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Match D predictions, sorted by descending score, with G labelled objects, as COCO does for S size ranges.

    The first three arguments are the cells of a sparse (D, G) matrix of IoU or OKS, in row order. Each prediction in
    turn takes the most similar object that is unmatched. It takes one that is no target, by `is_target` (G, S), only
    if there is no other, and is then ignored. An unmatched prediction is false if `is_counted` (D, S).

    Returns (D, S, T) int8 labels for the T thresholds: TRUE_POSITIVE, FALSE_POSITIVE or IGNORED. Also returns the
    object (D,) that each prediction takes in the first size range at the lowest threshold, or -1.
    """
    if_unmatched = np.where(is_counted, FALSE_POSITIVE, IGNORED).astype(np.int8)
    match_labels = np.repeat(if_unmatched[:, :, None], len(COCO_THRESHOLDS), axis=2)
    is_available = np.ones((*is_target.shape, len(COCO_THRESHOLDS)), bool)
    partners = np.full(len(is_counted), -1)
    close = np.flatnonzero(similarities >= COCO_THRESHOLDS[0])
    pairs_by_prediction = np.split(close, np.flatnonzero(np.diff(rows[close])) + 1) if len(close) else []
    for pairs in pairs_by_prediction:
        pairs = pairs[::-1]  # Among equal similarities, COCO takes the last.
        candidates, similarity = columns[pairs], similarities[pairs, None, None]
        can_match = is_available[candidates] & (similarity >= COCO_THRESHOLDS)
        # Adding 1 for a target ranks it above any crowd or out-of-range object.
        priority = np.where(can_match, similarity + is_target[candidates, :, None], 0)
        sizes, thresholds = np.nonzero(can_match.any(axis=0))
        taken = candidates[priority.argmax(axis=0)[sizes, thresholds]]
        # A crowd can be matched any number of times.
        is_available[taken, sizes, thresholds] = is_crowd[taken]
        match_labels[rows[pairs[0]], sizes, thresholds] = np.where(is_target[taken, sizes], TRUE_POSITIVE, IGNORED)
        if len(taken) and sizes[0] == thresholds[0] == 0:
            partners[rows[pairs[0]]] = taken[0]
    return match_labels, partners
