"""How far a run has come."""

from pydantic import BaseModel, Field

from anysize.geometry import Window

_MOST_LOSS_POINTS = 2000


class Point(BaseModel):
    step: int
    seconds: float
    value: float


class RunState(BaseModel):
    step: int = 0
    done: float = 0.0
    """The share of the budget that is spent. The schedule is a function of it."""
    seconds: float = 0.0
    """Wall time of the run, over all the commands that worked on it."""
    skipped_steps: int = 0
    losses: list[Point] = Field(default_factory=list)
    """Means over `loss_span` steps each."""
    loss_span: int = 1
    validations: list[Point] = Field(default_factory=list)
    validated_at: float = 0.0
    """`done` at the last validation."""
    validation_part: dict[str, Window] | None = None
    """The regions, by image name, that validation is limited to when all of it would not fit the budget."""
    files: dict[str, int] = Field(default_factory=dict)
    """The bytes of each image and its labels together."""
    fingerprints: dict[str, tuple[int, int, int]] = Field(default_factory=dict)
    """Each data file's size, time of change and checksum, so that a change is noticed on resuming."""
    finished: bool = False

    @property
    def best(self) -> Point | None:
        """Of equal scores, the latest."""
        return max(reversed(self.validations), key=lambda point: point.value, default=None)

    def add_loss(self, loss: float) -> None:
        """Record the current step's loss. The curve is thinned as it grows, so a long run takes no more memory."""
        point = Point(step=self.step, seconds=self.seconds, value=loss)
        if self.losses and (self.losses[-1].step - 1) // self.loss_span == (self.step - 1) // self.loss_span:
            earlier = self.losses.pop().value
            point.value = earlier + (loss - earlier) / ((self.step - 1) % self.loss_span + 1)
        self.losses.append(point)
        if len(self.losses) >= _MOST_LOSS_POINTS and self.step % (2 * self.loss_span) == 0:
            pairs = zip(self.losses[::2], self.losses[1::2], strict=False)
            self.losses = [late.model_copy(update={"value": (early.value + late.value) / 2}) for early, late in pairs]
            self.loss_span *= 2
