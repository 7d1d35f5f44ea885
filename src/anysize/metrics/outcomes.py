"""What was found, missed and falsely reported in one image, in one form for objects, connected regions and points.

All three are called objects here. Shapes: N objects, K classes and S size ranges.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from enum import IntEnum
from typing import Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
from torch import Tensor

from anysize.data.dataset import Record
from anysize.geometry import Window
from anysize.structures.boxes import box_areas, find_overlaps, shared_box_areas
from anysize.structures.raster import Raster

SIZE_LIMITS = {"small": 32**2, "medium": 96**2, "large": np.inf}
"""COCO's size ranges. An object is in the first one whose limit, in pixels, is above its area."""
_MAX_MISTAKES = 20


class Count(IntEnum):
    """What is counted, for the labelled objects and for the predicted ones. Only matched objects have a boundary."""

    OBJECTS, MATCHED, AREA, BOUNDARY, MATCHED_BOUNDARY = range(5)


class Mistake(NamedTuple):
    kind: Literal["miss", "false_alarm"]
    box: tuple[float, ...]
    """(left, top, right, bottom) in the pixels of the whole image. A point's box is its match radius around it."""
    class_index: int
    score: float | None
    area: float | None


class MatchedObjects(NamedTuple):
    """The labelled or the predicted objects that are scored, and whether each has a match among the others."""

    boxes: np.ndarray
    """(N, 4), as `Mistake.box`."""
    classes: np.ndarray
    areas: np.ndarray
    """(N,) in pixels, or 0 for points."""
    scores: np.ndarray
    """(N,) a prediction's score, or that of a label's match. It is NaN where there is none."""
    is_matched: np.ndarray
    boundaries: np.ndarray
    """(N, 2) the number of boundary pixels, and of those that are near the boundary of the match."""

    @classmethod
    def empty(cls) -> Self:
        none = np.zeros(0, np.int64)
        return cls(np.zeros((0, 4)), none, none, np.zeros(0), np.zeros(0, bool), none.reshape(0, 2))

    @classmethod
    def concatenate(cls, parts: Iterable[Self]) -> Self:
        return cls(*map(np.concatenate, zip(cls.empty(), *parts, strict=True)))

    def select(self, which: np.ndarray) -> "MatchedObjects":
        return MatchedObjects(*(column[which] for column in self))


class ImageOutcome(NamedTuple):
    """One image's result at the threshold."""

    classes: np.ndarray
    """(C,) the classes that are labelled or predicted in it."""
    counts: np.ndarray
    """(C, S, 2, len(Count)) int64, for the labels and then for the predictions."""
    mistakes: list[Mistake]
    """The largest misses, then the false alarms with the highest scores."""
    score: float | None
    """The highest score of a predicted object."""
    is_counted: bool = True
    """False if the image has no labelled pixel, or is a slice of a stack whose first slice has all the counts."""
    confused: tuple[tuple[int, int], ...] = ()
    """The labelled and the predicted class of each missed object or point that has a false alarm in its place."""

    @classmethod
    def of(cls, labelled: Iterable[MatchedObjects], predicted: Iterable[MatchedObjects], classes: int) -> Self:
        """Count the objects. They come in batches, since a large mask may have more than fit in memory."""
        counts = np.zeros((classes, len(SIZE_LIMITS), 2, len(Count)), np.int64)
        mistakes, highest = [], -np.inf
        for side, batches in enumerate((labelled, predicted)):
            worst = MatchedObjects.empty()
            for batch in batches:
                sizes = np.searchsorted(list(SIZE_LIMITS.values()), batch.areas, side="right")
                boundaries = batch.boundaries * batch.is_matched[:, None]
                values = np.column_stack([np.ones_like(sizes), batch.is_matched, batch.areas, boundaries])
                np.add.at(counts[:, :, side], (batch.classes, sizes), values)
                worst = MatchedObjects.concatenate([worst, batch.select(~batch.is_matched)])
                ranks = (-worst.areas, -worst.scores) if side else (-worst.areas,)
                worst = worst.select(np.lexsort(ranks)[:_MAX_MISTAKES])
                if side:
                    highest = np.fmax.reduce(batch.scores, initial=highest)
            mistakes += _list_mistakes("false_alarm" if side else "miss", worst)
        present = np.flatnonzero(counts.any(axis=(1, 2, 3)))
        return cls(present, counts[present], mistakes, float(highest) if highest >= 0 else None)

    def _total(self, side: int, count: Count) -> int:
        return int(self.counts[:, :, side, count].sum())

    @property
    def labelled(self) -> int:
        return self._total(0, Count.OBJECTS)

    @property
    def predicted(self) -> int:
        return self._total(1, Count.OBJECTS)

    @property
    def missed(self) -> int:
        return self.labelled - self._total(0, Count.MATCHED)

    @property
    def false_alarms(self) -> int:
        return self.predicted - self._total(1, Count.MATCHED)

    @property
    def is_positive(self) -> bool:
        return self.labelled > 0

    @property
    def is_flagged(self) -> bool:
        return self.predicted > 0


def _list_mistakes(kind: Literal["miss", "false_alarm"], objects: MatchedObjects) -> list[Mistake]:
    columns = (column.tolist() for column in (objects.boxes, objects.classes, objects.scores, objects.areas))
    return [
        Mistake(kind, tuple(box), class_index, None if np.isnan(score) else score, area or None)
        for box, class_index, score, area in zip(*columns, strict=True)
    ]


class ImageDetections(NamedTuple):
    """An image's objects of all scores. They were matched from the highest score down, so any threshold can follow."""

    labelled: MatchedObjects
    predicted: MatchedObjects

    @classmethod
    def empty(cls) -> Self:
        return cls(MatchedObjects.empty(), MatchedObjects.empty())

    def outcome_at(self, threshold: float, classes: int) -> ImageOutcome:
        labelled = self.labelled._replace(is_matched=self.labelled.scores >= threshold)
        predicted = self.predicted.select(self.predicted.scores >= threshold)
        outcome = ImageOutcome.of([labelled], [predicted], classes)
        if len(outcome.classes) < 2:
            return outcome
        return outcome._replace(
            confused=_pair_mistakes(*(side.select(~side.is_matched) for side in (labelled, predicted)))
        )


def _pair_mistakes(misses: MatchedObjects, false_alarms: MatchedObjects) -> tuple[tuple[int, int], ...]:
    """Return the classes of the pairs that differ in class and share half of the larger box, the closest first."""
    rows, columns = find_overlaps(misses.boxes, false_alarms.boxes)
    first, second = misses.boxes[rows], false_alarms.boxes[columns]
    shares = shared_box_areas(first, second) / np.maximum(box_areas(first), box_areas(second))
    shares[misses.classes[rows] == false_alarms.classes[columns]] = 0
    partners: dict[int, int] = {}
    for pair in np.argsort(-shares, kind="stable")[: np.count_nonzero(shares >= 0.5)]:
        if rows[pair] not in partners and not false_alarms.is_matched[columns[pair]]:
            partners[rows[pair]], false_alarms.is_matched[columns[pair]] = columns[pair], True
    return tuple((int(misses.classes[row]), int(false_alarms.classes[column])) for row, column in partners.items())


def count_confusions(outcomes: Iterable[ImageOutcome], classes: int) -> np.ndarray:
    """Return (K + 1, K + 1) counts of objects by labelled and by predicted class. The last index stands for nothing."""
    matrix = np.zeros((classes + 1, classes + 1), np.int64)
    for outcome in outcomes:
        objects, matched = (outcome.counts[..., count].sum(axis=1).T for count in (Count.OBJECTS, Count.MATCHED))
        matrix[outcome.classes, outcome.classes] += matched[0]
        matrix[outcome.classes, -1] += objects[0] - matched[0]
        matrix[-1, outcome.classes] += objects[1] - matched[1]
        for labelled, predicted in outcome.confused:
            matrix[[labelled, labelled, -1], [predicted, -1, predicted]] += (1, -1, -1)
    return matrix


class ScoredImage(NamedTuple):
    """An image as it is scored. Its rasters must not be kept."""

    name: str
    record: Record
    image: Raster
    score: float | None
    """The primary metric."""
    outcome: ImageOutcome
    """For objects and points, it is provisional if the threshold is being chosen."""
    truth: Any
    predicted: Any
    """Rasters of class indices in the whole image's frame, which can be read within the record's region. Or `Objects`,
    or `Keypoints` and `Peaks`, which are relative to that region and include those below the threshold."""
    threshold: float | None
    """The threshold of `outcome`."""
    radius: float = 0.0
    """The distance within which points match."""


class Collector(ABC):
    """Sees each image's labels and prediction while they are at hand. It is pickled between ranks."""

    needs_probabilities: ClassVar[bool] = False

    def start(self, name: str) -> None:  # noqa: B027
        """Begin an image's probabilities. This is called again if the image has to be predicted again."""

    def add_probabilities(self, name: str, window: Window, probabilities: Tensor, truth: np.ndarray) -> None:  # noqa: B027
        """See a block of a semantic model's probabilities (K, h, w), with its labelled class indices (h, w)."""

    @abstractmethod
    def add(self, image: ScoredImage) -> None: ...

    @abstractmethod
    def merge(self, other: Self) -> None:
        """Add what another rank has collected."""

    @abstractmethod
    def finish(self, scores: Any) -> Any:
        """Return the entry of `Scores.collected`, given the `Scores`."""
