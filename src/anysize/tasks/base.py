"""What the spine asks of a task. Nothing outside `tasks` compares task names."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from anysize.data.dataset import Record
from anysize.methods.base import Method
from anysize.structures import Labels, Schema
from anysize.tasks.writing import Outputs, Writer


class Scores(Protocol):
    """A task's scores over a set of images."""

    @property
    def headline(self) -> float:
        """The score from 0 to 100 that picks the best weights."""

    def foreground_score(self) -> float | None:
        """A score that is 0 for any constant answer. None if the labels hold no foreground to find."""

    def failure(self) -> str | None:
        """If the model is of no use on these images, what it does: the words that follow "the model"."""

    def missed_classes(self) -> list[str]:
        """The names of the classes that are labelled, and predicted nowhere."""

    def calibration(self) -> dict[str, Any]:
        """Settings that the scorer chose, by dotted key. They are stored with the weights that were scored."""

    def as_json(self) -> dict[str, Any]: ...

    def definition(self) -> str:
        """A sentence or two on how the scores are counted."""

    def summary(self) -> list[tuple[str, str]]:
        """Labelled figures for people, the headline first."""

    def table(self) -> list[list[str]]:
        """A header, then a row for each class."""

    def confusion(self) -> np.ndarray | None:
        """(K, K) counts, truth by row, where the task has them."""

    def examples(self) -> dict[str, list["Example"]]:
        """Images worth a look, under a heading each."""


def score_text(score: float | None) -> str:
    return "-" if score is None or np.isnan(score) else f"{score:.2f}"


@dataclass(frozen=True)
class Example:
    name: str
    score: float
    pictures: dict[str, np.ndarray]
    """(h, w, 3) uint8, by caption."""


class Scorer(Protocol):
    def add(self, record: Record, prediction: Any, labels: Any, name: str | None = None) -> None:
        """Score the record's region of a prediction from `Task.merge`."""

    def part(self) -> Any:
        """What was scored here, as data for another process."""

    def join(self, parts: Sequence[Any], names: Sequence[str]) -> None:
        """Take in other processes' parts, and put the images in the order of `names`."""

    def result(self) -> Scores: ...


class Task(ABC):
    """`settings` is the plan's section of the task's own name, where it has one and a plan exists."""

    name: str
    score_name: str
    """What `Scores.headline` is called."""
    unit: str
    """What `Survey.class_pixels` counts."""
    result_bytes: int = 0
    """Of what `collect` returns, for each pixel of the image."""

    def __init__(self, settings: Any = None) -> None:
        self.settings = settings

    @property
    @abstractmethod
    def method(self) -> Method:
        """How the task's labels are learnt and predicted."""

    @abstractmethod
    def select(self, labels: Labels) -> Any:
        """The part of an image's labels that the task scores and draws."""

    @abstractmethod
    def draw(self, picture: np.ndarray, annotations: Any, schema: Schema) -> np.ndarray:
        """A picture (H, W, 3) with annotations that are in its coordinates drawn over it."""

    def reading(self, schema: Schema) -> dict[str, Any]:
        """The `data` keys that spell out how the labels were read, for people to edit."""
        return {}

    @abstractmethod
    def scorer(self, schema: Schema, *, calibrate: bool) -> Scorer:
        """With `calibrate`, as in validation, it may choose settings such as a threshold, and scores with those."""

    @abstractmethod
    def writer(self, schema: Schema, outputs: Outputs) -> Writer: ...

    @abstractmethod
    def collect(self, prediction: Any, *, scores: bool) -> Any:
        """The prediction in memory, as `Model.predict` returns it."""
