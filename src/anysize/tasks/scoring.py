"""What the tasks' scorers share: a tally for each image, which other processes can add to."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np

from anysize.data.dataset import Record
from anysize.tasks.base import Example
from anysize.tasks.examples import Extremes

T = TypeVar("T")

Drawing = Callable[[], dict[str, np.ndarray]]


def unused_name(record: Record, taken: Container[str]) -> str:
    """The image's name; with its region if another part of the image has that."""
    name, copies = record.name, 1
    while name in taken:
        name = f"{record.name} at {tuple(record.region)}" + (f" ({copies})" if copies > 1 else "")
        copies += 1
    return name


class ScoredPart(NamedTuple):
    """The images that one process scored, by name."""

    tallies: dict[str, Any]
    per_image: dict[str, float | None]
    examples: list[Example]


class TallyScorer(ABC, Generic[T]):
    """Scores are computed from the tallies in the images' order, so it cannot matter which process took which."""

    def __init__(self) -> None:
        self._tallies: dict[str, T] = {}
        self._per_image: dict[str, float | None] = {}
        self._extremes = Extremes()

    @abstractmethod
    def _measure(self, record: Record, prediction: Any, labels: Any) -> tuple[T, float | None, Drawing]:
        """An image's tally, its own score if it has one, and how to draw it should it be among the best or worst."""

    def add(self, record: Record, prediction: Any, labels: Any, name: str | None = None) -> None:
        name = name or unused_name(record, self._tallies)
        tally, score, draw = self._measure(record, prediction, labels)
        if score is not None:
            self._extremes.offer(name, score, draw)
        # Last, because drawing reads the image again, and an image that fails must leave no tally.
        self._tallies[name], self._per_image[name] = tally, score

    def part(self) -> ScoredPart:
        examples = [example for kept in self._extremes.by_heading().values() for example in kept]
        return ScoredPart(self._tallies, self._per_image, examples)

    def join(self, parts: Sequence[Any], names: Sequence[str]) -> None:
        for tallies, per_image, examples in parts:
            self._tallies |= tallies
            self._per_image |= per_image
            for example in examples:
                self._extremes.offer(example.name, example.score, example.pictures.copy)
        self._tallies = {name: self._tallies[name] for name in names}
        self._per_image = {name: self._per_image[name] for name in names}
