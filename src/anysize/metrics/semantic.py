"""Metrics of semantic masks. Those of pixels are all derived from one confusion matrix."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np

from anysize.metrics.base import Scores, key_by_class_name, mean_score
from anysize.structures import IGNORE, Schema

_MIN_USEFUL_FOREGROUND_IOU = 1.0


def confusion_matrix(truth: np.ndarray, predicted: np.ndarray, classes: int) -> np.ndarray:
    """Return (K, K) int64 pixel counts, with a row for each true class. Pixels that either side ignores are skipped."""
    counted = (truth != IGNORE) & (predicted != IGNORE)
    pairs = truth[counted].astype(np.intp) * classes + predicted[counted]
    return np.bincount(pairs, minlength=classes * classes).astype(np.int64, copy=False).reshape(classes, classes)


def class_scores(matrix: np.ndarray) -> dict[str, np.ndarray]:
    """Return each class's scores (K,) from a confusion matrix. They run from 0 to 100, and are NaN for 0/0."""
    correct, labelled, predicted = np.diag(matrix), matrix.sum(axis=1), matrix.sum(axis=0)
    with np.errstate(invalid="ignore"):
        return {
            "iou": 100 * (correct / (labelled + predicted - correct)),
            "dice": 100 * (2 * correct / (labelled + predicted)),
            "precision": 100 * (correct / predicted),
            "recall": 100 * (correct / labelled),
        }


@dataclass(frozen=True, eq=False, repr=False)
class SemanticScores(Scores):
    """The primary metric is the mean IoU over the classes that are labelled or predicted."""

    table_headings: ClassVar = {
        "name": "Class",
        "value": "Value",
        "iou": "IoU",
        "dice": "Dice",
        "precision": "Precision",
        "recall": "Recall",
        "pixels": "Pixels",
    }
    noun: ClassVar = "region"

    schema: Schema
    matrix: np.ndarray
    """The confusion matrix of all images, at full resolution."""
    cells: np.ndarray = field(default_factory=lambda: np.zeros((3, 0), np.int64))
    """(3, M) the cells of each image's confusion matrix that are not 0: image, flat index and count."""
    min_area: float | str | None = None
    """In pixels, or as text with its unit."""
    calibrated: dict[str, Any] = field(default_factory=dict)
    outline_threshold: float | None = None
    """The probability at the regions' outlines, if it is below the threshold."""

    def calibration(self) -> dict[str, Any]:
        return self.calibrated

    def _compute_headline(self, keep: np.ndarray, classes: Sequence[int] | slice) -> dict[str, float | None]:
        _, cells, counts = self.cells[:, keep[self.cells[0]]]
        rows, columns = np.divmod(cells, len(self.matrix))
        labelled, predicted = (np.bincount(side, counts, len(self.matrix)) for side in (rows, columns))
        correct = np.bincount(rows, counts * (rows == columns), len(self.matrix))
        with np.errstate(invalid="ignore"):
            return {"miou": mean_score((100 * (correct / (labelled + predicted - correct)))[classes])}

    @property
    def primary_metric(self) -> float:
        return mean_score(class_scores(self.matrix)["iou"]) or 0.0

    def _labelled_ious(self) -> np.ndarray:
        return class_scores(self.matrix)["iou"][self.matrix.sum(axis=1) > 0]

    def foreground_score(self) -> float | None:
        """Sum the IoUs of the labelled classes, except the highest, which a constant prediction would also get."""
        ious = np.sort(self._labelled_ious())
        return float(ious[:-1].sum()) if len(ious) > 1 else None

    def failure(self) -> str | None:
        names, labelled, predicted = self.schema.names, self.matrix.sum(axis=1), self.matrix.sum(axis=0)
        most_predicted = names[int(predicted.argmax())]
        if len(names) == 1:
            return f"has only the class '{most_predicted}', and so predicts it for every pixel"
        if (foreground := self.foreground_score()) is None:
            return None
        if np.count_nonzero(predicted) == 1:
            return f"finds no foreground: it predicts '{most_predicted}' for every pixel"
        if foreground < _MIN_USEFUL_FOREGROUND_IOU:
            return "finds almost no foreground: only one class has an IoU of 1 or more"
        # Predicting the largest class everywhere gives that class its share of the pixels as IoU, and the others 0.
        if self._labelled_ious().sum() <= 100 * labelled.max() / labelled.sum():
            return f"scores no better than predicting '{names[int(labelled.argmax())]}' for every pixel"
        return None

    def missed_classes(self) -> list[str]:
        is_missed = (self.matrix.sum(axis=1) > 0) & (self.matrix.sum(axis=0) == 0)
        return [self.schema.names[index] for index in np.flatnonzero(is_missed)]

    def confusion(self) -> np.ndarray:
        return self.matrix

    def definition(self) -> str:
        return (
            "The pixels of all images are pooled at full resolution, except the ignored ones. "
            "A score of 0/0 is shown as - and is left out of the means. A labelled region is found if the prediction "
            "covers at least 10% of it. A predicted region is false if the labels cover less than 10% of it."
        )

    def _compute_metrics(self) -> dict[str, Any]:
        scores, total = class_scores(self.matrix), self.matrix.sum()
        metrics = {f"m{key}": mean_score(values) for key, values in scores.items()}
        if self.schema.background is not None:
            metrics["miou_without_background"] = mean_score(np.delete(scores["iou"], self.schema.background))
        metrics["pixel_accuracy"] = float(100 * (np.trace(self.matrix) / total)) if total else None
        per_class = [
            {key: None if np.isnan(values[index]) else float(values[index]) for key, values in scores.items()}
            | {"pixels": int(row.sum())}
            for index, row in enumerate(self.matrix)
        ]
        metrics["outline_threshold"] = self.outline_threshold
        return {**metrics, "min_area": self.min_area, "per_class": key_by_class_name(self.schema, per_class)}

    def _summary_labels(self) -> dict[str, str]:
        labels = {"miou": "mIoU"}
        if self.schema.background is not None:
            labels["miou_without_background"] = f"mIoU without '{self.schema.names[self.schema.background]}'"
        labels |= {"mdice": "Mean Dice", "mprecision": "Mean precision", "mrecall": "Mean recall"}
        labels["pixel_accuracy"] = "Pixel accuracy"
        if self.threshold is not None:
            labels["threshold"] = "Threshold"
        if self.outline_threshold is not None:
            labels["outline_threshold"] = "Threshold of the outlines"
        if self.min_area is not None:
            labels["min_area"] = "Minimum area" if isinstance(self.min_area, str) else "Minimum area, px"
        return labels
