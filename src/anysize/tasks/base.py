"""What the spine asks of a task. Nothing outside `tasks` compares task names."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from torch import Tensor

from anysize.data.dataset import Dataset, Record
from anysize.data.settings import DataSettings
from anysize.geometry import Window
from anysize.io.raster import Raster
from anysize.models.network import Network
from anysize.models.parts import Head
from anysize.structures import Annotations, Schema
from anysize.tasks.view import View as View
from anysize.tasks.writing import Outputs, Writer


@dataclass(frozen=True)
class Choice:
    """An automatic setting."""

    value: Any
    reason: str


@dataclass(frozen=True)
class Means:
    """What a run can spend."""

    on_gpu: bool = False
    gigabytes: float = 0.0
    """Of the device's memory."""
    speed: float | None = None
    """GFLOP/s of a CPU, where the budget is in minutes."""
    minutes: float | None = None
    steps: int | None = None
    foundation: bool = False
    """Whether the large pretrained backbones may be chosen."""

    @property
    def scant(self) -> bool:
        """A CPU, for no more than two cores do in half an hour, or for up to 5,000 steps."""
        work = (self.speed or 0) * (self.minutes or 0)
        return not self.on_gpu and (0 < work <= 120 * 30 or 0 < (self.steps or 0) <= 5000)

    @property
    def ample(self) -> bool:
        """Enough to tune a small transformer: a GPU, or what two CPU cores do in three hours."""
        return self.on_gpu or (self.speed or 0) * (self.minutes or 0) >= 120 * 180

    @property
    def lavish(self) -> bool:
        """Enough for a published recipe: an hour, or 10,000 steps, on a GPU of 16 GB."""
        return self.on_gpu and self.gigabytes >= 15 and ((self.minutes or 0) >= 60 or (self.steps or 0) >= 10_000)


MODEST = Means()


@dataclass(frozen=True)
class Context:
    """What the planner has settled when it asks a task for its defaults."""

    head: str
    backbone: str
    """The kinds of the two parts."""
    family: str
    """The backbone's, as `models.catalogue` names them."""
    pretrained: bool
    on_gpu: bool
    data: DataSettings
    asked: dict[str, Any]
    """What the user or a config has set, by dotted key; not yet validated."""
    detailed: bool = False
    """Whether the backbone is a foundation model under the detail neck."""
    frozen: bool = False
    """Whether it is, moreover, not trained."""
    scant: bool = False
    """Whether the means are scant, and the planner chose the model, which it may therefore cut down."""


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
    def choose_scale(self, dataset: Dataset, means: Means = MODEST) -> Choice:
        """The default of `data.scale`."""

    @abstractmethod
    def choose_model(self, dataset: Dataset, scale: float, *, pretrained: bool, means: Means = MODEST) -> Choice:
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
