"""How far a run has come."""

from typing import NamedTuple

from pydantic import BaseModel, Field

from anysize.data.dataset import Dataset
from anysize.data.digests import image_digests
from anysize.geometry import Window

_MOST_LOSS_POINTS = 2000


class Point(BaseModel):
    step: int
    seconds: float
    value: float


class Validation(Point):
    failed_score: float | None = None
    """For weights that failed, or cannot be shown to work: their score on the foreground alone."""

    @property
    def rank(self) -> tuple[bool, float]:
        """An answer of background everywhere can have a higher `value` than weights that find something."""
        return (True, self.value) if self.failed_score is None else (False, self.failed_score)


class DataImage(NamedTuple):
    """An image of a run, with digests of its pixels and of its labels."""

    name: str
    split: str
    pixels: str
    labels: str
    region: Window | None
    """None if the whole image is in the split."""

    @property
    def use(self) -> tuple[str, str, Window | None]:
        """What `ImageHistory.add` takes."""
        return self.split, self.pixels, self.region

    @classmethod
    def list_of(cls, dataset: Dataset) -> list["DataImage"]:
        groups = {"train": dataset.splits["train"], "val": dataset.splits["val"], "buffer": dataset.buffer}
        splits = [split for split, records in groups.items() for _ in records]
        records = [record for records in groups.values() for record in records]
        rows = zip(records, splits, image_digests(records), dataset.label_digests(records), strict=True)
        return [
            cls(record.name, split, pixels, labels, None if record.region.size == record.size else record.region)
            for record, split, pixels, labels in rows
        ]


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
    validations: list[Validation] = Field(default_factory=list)
    """Those on the data as it is now."""
    earlier_validations: list[Validation] = Field(default_factory=list)
    """Those from before the data changed. They no longer count for the best weights or for the patience."""
    validated_at: float = 0.0
    """`done` at the last validation."""
    validation_part: dict[str, Window] | None = None
    """The regions, by image name, that validation is limited to when all of it would not fit the budget."""
    images: list[DataImage] = Field(default_factory=list)
    """The data as it was last read, so that a change is noticed on resuming."""
    format1_checksums: dict[str, tuple[int, int]] = Field(default_factory=dict)
    """What a checkpoint of format 1 has in place of `images`."""
    budget_from_step: int = 0
    budget_from_seconds: float = 0.0
    """Where the budget begins to count. A run that had spent it gets it again when its data changes."""
    finished: bool = False

    @property
    def best(self) -> Validation | None:
        """Of equal scores, the latest."""
        return max(reversed(self.validations), key=lambda point: point.rank, default=None)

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
