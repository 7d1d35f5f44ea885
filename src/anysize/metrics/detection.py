"""Metrics of scored detections, whether they were matched to labels by mask IoU, box IoU, distance or OKS."""

import numpy as np

COCO_THRESHOLDS = np.linspace(0.5, 0.95, 10)
"""COCO averages AP over these thresholds of IoU or OKS."""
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
