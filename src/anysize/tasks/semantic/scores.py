"""Scores of semantic masks, all derived from one confusion matrix."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from anysize.structures import Schema
from anysize.tasks.base import Example, score_text

_COLUMNS = {"iou": "IoU", "dice": "Dice", "precision": "Precision", "recall": "Recall"}
_LEAST_FOREGROUND_IOU = 1.0


def class_scores(matrix: np.ndarray) -> dict[str, np.ndarray]:
    """Each score for each class, from 0 to 100; NaN where it is 0/0. `matrix` is (K, K), truth by row."""
    hits, truth, predicted = np.diag(matrix), matrix.sum(axis=1), matrix.sum(axis=0)
    with np.errstate(invalid="ignore"):
        return {
            "iou": 100 * (hits / (truth + predicted - hits)),
            "dice": 100 * (2 * hits / (truth + predicted)),
            "precision": 100 * (hits / predicted),
            "recall": 100 * (hits / truth),
        }


def mean_score(scores: np.ndarray) -> float | None:
    """The mean over the classes that have a score."""
    known = scores[~np.isnan(scores)]
    return float(known.mean()) if len(known) else None


@dataclass(frozen=True, eq=False)
class SemanticScores:
    schema: Schema
    matrix: np.ndarray
    """(K, K) int64 pixel counts over all images at full resolution: truth by row, prediction by column."""
    per_image: dict[str, float | None]
    """Each image's mean IoU over the classes in its truth or its prediction."""
    pictured: dict[str, list[Example]] = field(default_factory=dict, repr=False)

    @property
    def headline(self) -> float:
        return mean_score(class_scores(self.matrix)["iou"]) or 0.0

    def _labelled_ious(self) -> np.ndarray:
        return class_scores(self.matrix)["iou"][self.matrix.sum(axis=1) > 0]

    def foreground_score(self) -> float | None:
        """The sum of the labelled classes' IoUs without the highest, which a constant answer earns too."""
        ious = np.sort(self._labelled_ious())
        return float(ious[:-1].sum()) if len(ious) > 1 else None

    def failure(self) -> str | None:
        names, labelled, predicted = self.schema.names, self.matrix.sum(axis=1), self.matrix.sum(axis=0)
        commonest = names[int(predicted.argmax())]
        if len(names) == 1:
            return f"has only the class '{commonest}', and so predicts it for every pixel"
        if (foreground := self.foreground_score()) is None:
            return None
        if np.count_nonzero(predicted) == 1:
            return f"finds no foreground: it predicts '{commonest}' for every pixel"
        if foreground < _LEAST_FOREGROUND_IOU:
            return "finds almost no foreground: only one class has an IoU of 1 or more"
        # Predicting the largest class everywhere gives that class its share as IoU, and the others 0.
        if self._labelled_ious().sum() <= 100 * labelled.max() / labelled.sum():
            return f"scores no better than predicting '{names[int(labelled.argmax())]}' for every pixel"
        return None

    def missed_classes(self) -> list[str]:
        missed = (self.matrix.sum(axis=1) > 0) & (self.matrix.sum(axis=0) == 0)
        return [self.schema.names[index] for index in np.flatnonzero(missed)]

    def calibration(self) -> dict[str, Any]:
        return {}

    def definition(self) -> str:
        return "Pixels of all images are pooled, at full resolution, without the ignored ones. Means skip a 0/0 (-)."

    def as_json(self) -> dict[str, Any]:
        scores = class_scores(self.matrix)
        result: dict[str, Any] = {f"m{key}": mean_score(values) for key, values in scores.items()}
        if self.schema.background is not None:
            result["miou_without_background"] = mean_score(np.delete(scores["iou"], self.schema.background))
        total = self.matrix.sum()
        result["pixel_accuracy"] = float(100 * (np.trace(self.matrix) / total)) if total else None
        per_class: dict[str, Any] = {}
        for index, entry in enumerate(self.schema.classes):
            own = {key: None if np.isnan(values[index]) else float(values[index]) for key, values in scores.items()}
            name = f"{entry.name} ({entry.value})" if entry.name in per_class else entry.name
            per_class[name] = {"value": entry.value, **own, "pixels": int(self.matrix[index].sum())}
        return result | {"per_class": per_class, "images": len(self.per_image), "per_image": self.per_image}

    def summary(self) -> list[tuple[str, str]]:
        labels = {"miou": "mIoU"}
        if self.schema.background is not None:
            labels["miou_without_background"] = f"mIoU without '{self.schema.names[self.schema.background]}'"
        labels |= {f"m{key}": f"Mean {key if key != 'dice' else 'Dice'}" for key in list(_COLUMNS)[1:]}
        labels["pixel_accuracy"] = "Pixel accuracy"
        figures = self.as_json()
        return [
            *((label, score_text(figures[key])) for key, label in labels.items()),
            ("Images", str(figures["images"])),
        ]

    def table(self) -> list[list[str]]:
        rows = [["Class", "Value", *_COLUMNS.values(), "Pixels"]]
        for name, entry in self.as_json()["per_class"].items():
            rows.append(
                [name, str(entry["value"]), *(score_text(entry[key]) for key in _COLUMNS), f"{entry['pixels']:,}"]
            )
        return rows

    def confusion(self) -> np.ndarray:
        return self.matrix

    def examples(self) -> dict[str, list[Example]]:
        return self.pictured
