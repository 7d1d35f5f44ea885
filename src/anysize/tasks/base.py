"""What the spine asks of a task. Nothing outside `tasks` compares task names."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from torch import Tensor

from anysize.data.dataset import Dataset, Record
from anysize.geometry import Window
from anysize.models.network import Network
from anysize.models.parts import Head
from anysize.structures import Annotations, Schema
from anysize.structures.raster import Raster
from anysize.tasks.writing import Outputs, Writer
from anysize.tiling.view import View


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
    heads: tuple[str, ...]
    """The kinds of head that serve it."""
    result_bytes: int = 0
    """Of what `collect` returns, for each pixel of the image."""

    def __init__(self, settings: Any = None) -> None:
        self.settings = settings

    @abstractmethod
    def choose_scale(self, dataset: Dataset, means: ComputeBudget = MODEST) -> Choice:
        """The default of `data.scale`."""

    @abstractmethod
    def choose_model(
        self, dataset: Dataset, scale: float, *, pretrained: bool, means: ComputeBudget = MODEST
    ) -> Choice:
        """The name of the default model, for images rescaled by `scale`."""

    @abstractmethod
    def choose_settings(self, dataset: Dataset, context: Context) -> dict[str, Choice]:
        """Other defaults, by dotted key of the plan. They win over the planner's general ones."""

    @abstractmethod
    def read_annotations(self, labels: Any, window: Window) -> Annotations:
        """What lies in a window of the labels from `Dataset.open`, in that window's coordinates."""

    @abstractmethod
    def targets(self, annotations: Sequence[Any]) -> Any:
        """A batch's annotations as `Network.losses` takes them: tensors, in lists or named tuples if need be."""

    @abstractmethod
    def draw(self, picture: np.ndarray, annotations: Any, schema: Schema) -> np.ndarray:
        """A picture (H, W, 3) with annotations that are in its coordinates drawn over it."""

    def reading(self, schema: Schema) -> dict[str, Any]:
        """The `data` keys that spell out how the labels were read, for people to edit."""
        return {}

    def decode(self, network: Network, tiles: Tensor) -> list[Any]:
        """What `merge` needs of each of the tiles (N, C, H, W), which may be padded right and below."""
        return network.fields(tiles)

    @abstractmethod
    def merge(self, image: Raster, views: Sequence[View], head: Head, schema: Schema) -> Any:
        """A prediction in the image's own coordinates, computed when it is scored, written or collected."""

    @abstractmethod
    def scorer(self, schema: Schema, *, calibrate: bool) -> Scorer:
        """With `calibrate`, as in validation, it may choose settings such as a threshold, and scores with those."""

    @abstractmethod
    def writer(self, schema: Schema, outputs: Outputs) -> Writer: ...

    @abstractmethod
    def collect(self, prediction: Any, *, scores: bool) -> Any:
        """The prediction in memory, as `Model.predict` returns it."""
