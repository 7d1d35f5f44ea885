"""What every rule is given, and what it returns."""

from dataclasses import dataclass
from typing import Any

from anysize.formats.settings import DataSettings


@dataclass(frozen=True)
class Choice:
    """An automatic setting."""

    value: Any
    reason: str


@dataclass(frozen=True)
class ComputeBudget:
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


MODEST = ComputeBudget()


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
