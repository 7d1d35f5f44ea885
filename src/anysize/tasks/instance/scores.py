"""Scores of objects: COCO's average precision, and counts at one score threshold."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from anysize.structures import Schema
from anysize.tasks.base import Example, score_text
from anysize.tasks.detections import describe_failure
from anysize.tasks.instance.matching import IGNORED, RIGHT, SIZES, Matches

_THRESHOLDS = np.arange(1, 20) / 20
_NEARLY_BEST = 0.99
_COLUMNS = {"mask_ap": "Mask AP", "mask_ap50": "AP50", "mask_ap75": "AP75", "box_ap": "Box AP"}


def mean_ap(precisions: np.ndarray) -> float | None:
    """The mean over the classes that have labelled objects."""
    known = precisions[~np.isnan(precisions)]
    return float(known.mean()) if len(known) else None


def _counts(matches: Matches, threshold: float) -> tuple[int, int, int]:
    """At IoU 0.5: how many predictions from `threshold` up are right, how many there are, and how many are labelled."""
    verdicts = matches.verdicts[matches.scores >= threshold, 0, 0]
    return int((verdicts == RIGHT).sum()), int((verdicts != IGNORED).sum()), int(matches.wanted[:, 0].sum())


def best_threshold(matches: Matches) -> float | None:
    """The middle one of the thresholds with about the best F1: the very best of a few images is mostly luck."""
    right, found, wanted = np.array([_counts(matches, threshold) for threshold in _THRESHOLDS]).T
    if not right.any():
        return None
    f1 = 2 * right / (found + wanted)
    good = _THRESHOLDS[f1 >= _NEARLY_BEST * f1.max()]
    return float(good[len(good) // 2])


def _figures(kind: str, precisions: np.ndarray) -> dict[str, float | None]:
    """COCO's six figures, from (K, S, T)."""
    parts = {"": precisions[:, 0], "50": precisions[:, 0, 0], "75": precisions[:, 0, 5]}
    parts |= {f"_{size}": precisions[:, index] for index, size in enumerate(SIZES) if index}
    return {f"{kind}_ap{ending}": mean_ap(part) for ending, part in parts.items()}


@dataclass(frozen=True, eq=False)
class InstanceScores:
    schema: Schema
    masks: Matches = field(repr=False)
    boxes: Matches = field(repr=False)
    counted: Matches = field(repr=False)
    """As `masks`, with each mask under its best class only."""
    threshold: float
    per_image: dict[str, float | None]
    """Each image's mask AP over the classes that are labelled in it."""
    shown: dict[str, list[Example]] = field(repr=False)

    @cached_property
    def _precisions(self) -> dict[str, np.ndarray]:
        count = len(self.schema.classes)
        return {"mask": self.masks.average_precision(count), "box": self.boxes.average_precision(count)}

    def _aps(self, classes: slice) -> dict[str, Any]:
        return _figures("mask", self._precisions["mask"][classes]) | _figures("box", self._precisions["box"][classes])

    @property
    def headline(self) -> float:
        return mean_ap(self._precisions["mask"][:, 0]) or 0.0

    def foreground_score(self) -> float | None:
        return mean_ap(self._precisions["mask"][:, 0])

    def failure(self) -> str | None:
        right, found, wanted = _counts(self.counted, self.threshold)
        return describe_failure("objects", correct=right, reported=found, labelled=wanted, threshold=self.threshold)

    def missed_classes(self) -> list[str]:
        return [name for name, entry in self.as_json()["per_class"].items() if entry["objects"] and not entry["found"]]

    def calibration(self) -> dict[str, Any]:
        return {"instance.score_threshold": self.threshold}

    def definition(self) -> str:
        return (
            "COCO's AP over IoU 0.5 to 0.95, at full resolution, with no limit on the objects of an image. Means skip "
            "what has no labelled object (-). Objects found, precision and recall are at the score threshold, IoU 0.5."
        )

    def as_json(self) -> dict[str, Any]:
        right, found, wanted = _counts(self.counted, self.threshold)
        counts = {"score_threshold": self.threshold, "objects": wanted, "found": found}
        shares = {
            "precision": 100 * right / found if found else None,
            "recall": 100 * right / wanted if wanted else None,
        }
        counted, classes = self.counted, len(self.schema.classes)
        labelled = np.bincount(counted.true_classes[counted.wanted[:, 0]], minlength=classes)
        sure = (counted.scores >= self.threshold) & (counted.verdicts[:, 0, 0] != IGNORED)
        predicted = np.bincount(counted.classes[sure], minlength=classes)
        per_class: dict[str, Any] = {}
        for index, entry in enumerate(self.schema.classes):
            name = f"{entry.name} ({entry.value})" if entry.name in per_class else entry.name
            own = {"objects": int(labelled[index]), "found": int(predicted[index])}
            per_class[name] = {"value": entry.value, **self._aps(slice(index, index + 1)), **own}
        images = {"per_class": per_class, "images": len(self.per_image), "per_image": self.per_image}
        return self._aps(slice(None)) | counts | shares | images

    def summary(self) -> list[tuple[str, str]]:
        labels = _COLUMNS | {f"mask_ap_{size}": f"Mask AP, {size}" for size in list(SIZES)[1:]}
        labels |= {"score_threshold": "Score threshold", "precision": "Precision", "recall": "Recall"}
        counts = {"objects": "Objects labelled", "found": "Objects found", "images": "Images"}
        figures = self.as_json()
        scores = [(label, score_text(figures[key])) for key, label in labels.items()]
        return scores + [(label, f"{figures[key]:,}") for key, label in counts.items()]

    def table(self) -> list[list[str]]:
        rows = [["Class", "Value", *_COLUMNS.values(), "Labelled", "Found"]]
        for name, entry in self.as_json()["per_class"].items():
            counts = f"{entry['objects']:,}", f"{entry['found']:,}"
            rows.append([name, str(entry["value"]), *(score_text(entry[key]) for key in _COLUMNS), *counts])
        return rows

    def confusion(self) -> None:
        return None

    def examples(self) -> dict[str, list[Example]]:
        return self.shown
