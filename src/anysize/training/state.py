"""A run's progress: the state that its checkpoint stores, and how its budget of steps or minutes is spent."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from pydantic import BaseModel, Field

from anysize.data.dataset import Dataset
from anysize.data.history import image_digests
from anysize.geometry import Window
from anysize.plan.plan import Plan

VALIDATION_SHARE = 0.1
"""The share of a run that all its validations together may take, unless a single one takes more."""
MAX_SCORING_SHARE = 0.15
"""The share of `--minutes` that one validation, or the test split, may take. Beyond it, only a part is scored."""
_MAX_VALIDATIONS = 20
_TRAINING_COST = 3
"""The cost of training on a pixel, relative to predicting it."""
_CACHED_TRAINING_COST = 0.3
"""The same cost where the backbone's features are cached."""
_MIN_GAIN = 0.1
"""A smaller gain, in points of the validation score, counts as a plateau."""
_COOLDOWN = 1.1
"""After a plateau, a run goes on to this multiple of its length while its learning rate falls, which often helps."""
_MAX_LOSS_POINTS = 2000


class CurvePoint(BaseModel):
    step: int
    seconds: float
    value: float


class ValidationPoint(CurvePoint):
    failed_score: float | None = None
    """The score on the foreground alone, if the model failed or cannot be shown to work. Otherwise None."""

    @property
    def sort_key(self) -> tuple[bool, float]:
        """Working models come before failed ones, since predicting only background can give a higher `value`."""
        return (True, self.value) if self.failed_score is None else (False, self.failed_score)


class FalseAlarm(NamedTuple):
    """A source point of a training image's background, and the probability of foreground that the model gave it."""

    score: float
    image: str
    x: float
    y: float


class DataImage(NamedTuple):
    """An image of a run's data, with digests of its pixels and of its labels."""

    name: str
    split: str
    pixels: str
    labels: str
    region: Window | None
    """The part of the image that is in the split, or None for all of it."""

    @property
    def use(self) -> tuple[str, str, Window | None]:
        """The (split, pixel digest, region) entry for `ImageHistory.add`."""
        return self.split, self.pixels, self.region


def list_images(dataset: Dataset) -> list[DataImage]:
    """Describe the images that a run trains on, validates on, or leaves as a buffer between the two."""
    groups = {"train": dataset.splits["train"], "val": dataset.splits["val"], "buffer": dataset.buffer}
    splits = [split for split, records in groups.items() for _ in records]
    records = [record for records in groups.values() for record in records]
    rows = zip(records, splits, image_digests(records), dataset.label_digests(records), strict=True)
    return [
        DataImage(record.name, split, pixels, labels, None if record.region.size == record.size else record.region)
        for record, split, pixels, labels in rows
    ]


class RunState(BaseModel):
    """All that a checkpoint stores besides the plan and the tensors."""

    step: int = 0
    done: float = 0.0
    """The share of the budget that is spent. The learning-rate schedule is a function of it."""
    seconds: float = 0.0
    """The wall time of the run, over all the commands that worked on it."""
    skipped_steps: int = 0
    reduced_batch: int | None = None
    """The batch that a step's samples are divided into, since `train.batch` ran out of memory."""
    losses: list[CurvePoint] = Field(default_factory=list)
    """The loss curve. Each point is the mean over `loss_span` steps."""
    loss_span: int = 1
    validations: list[ValidationPoint] = Field(default_factory=list)
    """The validations on the current data."""
    earlier_validations: list[ValidationPoint] = Field(default_factory=list)
    """The validations from before the data changed. They count neither for the best weights nor for the patience."""
    last_calibration: dict[str, Any] = Field(default_factory=dict)
    """The thresholds that the last validation chose, by plan key. The plan has those of the best weights."""
    validated_at: float = 0.0
    """The value of `done` at the last validation."""
    validation_part: dict[str, Window] | None = None
    """The regions, by image name, that validation is limited to when all of it would not fit the budget."""
    images: list[DataImage] = Field(default_factory=list)
    """The data as it was last read, so that a change is noticed on resuming."""
    format1_checksums: dict[str, tuple[int, int]] = Field(default_factory=dict)
    """A checkpoint of format 1 has these file sizes and checksums in place of `images`."""
    budget_from_step: int = 0
    budget_from_seconds: float = 0.0
    """Where the budget begins to count. A run that had spent it gets it again when its data changes."""
    hard_negatives: list[FalseAlarm] = Field(default_factory=list)
    false_alarms: list[FalseAlarm] = Field(default_factory=list)
    """The places that this round of mining shows again, and those that it has found so far."""
    label_shift: tuple[float, float] = (0.0, 0.0)
    """The (x, y) that is taken off the keypoints' targets, in the pixels of the source images."""
    speedups: dict[str, float] = Field(default_factory=dict)
    """The timings that chose between kernels. A resumed run keeps them, so that it computes as it did before."""
    finished: bool = False

    @property
    def best(self) -> ValidationPoint | None:
        """The validation with the best score. Where scores are equal, the latest one wins."""
        return max(reversed(self.validations), key=lambda point: point.sort_key, default=None)

    def add_loss(self, loss: float) -> None:
        """Record the current step's loss. The curve is thinned as it grows, so a long run takes no more memory."""
        point = CurvePoint(step=self.step, seconds=self.seconds, value=loss)
        if self.losses and (self.losses[-1].step - 1) // self.loss_span == (self.step - 1) // self.loss_span:
            earlier = self.losses.pop().value
            point.value = earlier + (loss - earlier) / ((self.step - 1) % self.loss_span + 1)
        self.losses.append(point)
        if len(self.losses) >= _MAX_LOSS_POINTS and self.step % (2 * self.loss_span) == 0:
            pairs = zip(self.losses[::2], self.losses[1::2], strict=False)
            self.losses = [late.model_copy(update={"value": (early.value + late.value) / 2}) for early, late in pairs]
            self.loss_span *= 2


class TrainingBudget:
    """Raises `state.done` from 0 to 1, and decides when to validate.

    With a budget in minutes, `done` reaches 1 when there is just time left for the remaining validations.
    `epoch_length` is in samples, and `validation_seconds` returns the expected duration of one validation.
    """

    def __init__(self, plan: Plan, epoch_length: int, state: RunState, validation_seconds: Callable[[], float]) -> None:
        train = plan.train
        self._train, self._state, self._validation_seconds = train, state, validation_seconds
        self._pixels_per_step = train.batch * train.accumulate * math.prod(plan.augment.crop)
        self.seconds = state.budget_from_seconds + 60 * train.minutes if train.minutes else 0
        """The run's limit in seconds, or 0 if its budget is in steps."""
        steps = budget_steps(plan, epoch_length)
        self.steps = state.budget_from_step + steps if steps else 0
        """The run's last step, or 0 if its budget is in minutes."""
        self.validations = 1
        """The number of validations that are planned for the whole run."""
        self.saving_seconds = 0.0
        """The time that saving the run and writing its report will take."""
        self.drawing_seconds = 0.0
        """The time that is reserved for the report's pictures."""
        self.test_seconds = 0.0
        """The time that is set aside for scoring the test split."""
        self.precision_seconds = 0.0
        """The time that is set aside for comparing bf16 with fp32."""
        self._mean_step_seconds = 0.0

    def choose_validation_count(self, pixels: int) -> None:
        """One validation predicts `pixels`. A budget in steps ignores timing, so that runs are reproducible."""
        if self.steps:
            cost = _CACHED_TRAINING_COST if self._train.cache else _TRAINING_COST
            affordable = VALIDATION_SHARE * self.steps * self._pixels_per_step * cost / pixels
        else:
            affordable = VALIDATION_SHARE * self.seconds / (self._validation_seconds() + self.saving_seconds)
        self.validations = min(max(int(affordable), 1), _MAX_VALIDATIONS)

    @property
    def plateau(self) -> CurvePoint | None:
        """The latest validation, if the score has stopped improving. Single scores are noisy, so means are compared."""
        patience, points = self._train.patience, self._state.validations
        if patience is None or len(points) < 2 * patience:
            return None
        scores = [point.value for point in points[-2 * patience :]]
        gain = (sum(scores[patience:]) - sum(scores[:patience])) / patience
        return points[-1] if gain < _MIN_GAIN and any(scores) else None

    def advance(self, step_seconds: float) -> None:
        """Update `state.done` for the step that was just taken."""
        state, plateau = self._state, self.plateau
        smoothing = 0.1 if self._mean_step_seconds else 1
        self._mean_step_seconds += (step_seconds - self._mean_step_seconds) * smoothing
        if self.steps and plateau:
            steps_left = min(math.ceil(_COOLDOWN * plateau.step), self.steps) - state.step
            state.done = 1 if steps_left <= 0 else state.done + (1 - state.done) / (steps_left + 1)
        elif self.steps:
            state.done = min(state.step / self.steps, 1)
        else:
            reserved = self._validations_left() * (self._validation_seconds() + self.saving_seconds) + self.test_seconds
            reserved += self.drawing_seconds + self.precision_seconds
            left = self.seconds - state.seconds - reserved
            if plateau:
                left = min(left, _COOLDOWN * plateau.seconds - state.seconds)
            if left < step_seconds / 2:
                state.done = 1
            else:  # The step gets the same share of the remaining progress as it took of the remaining time.
                state.done += (1 - state.done) * step_seconds / (left + step_seconds)

    def validation_is_due(self) -> bool:
        state = self._state
        if state.done >= 1:
            return True
        if self.plateau or (state.validations and state.validations[-1].step == state.step):
            return False
        if self._train.validate_every:
            return state.step % self._train.validate_every == 0
        return int(state.done * self.validations) > int(state.validated_at * self.validations)

    def seconds_left(self) -> float:
        if not self.steps:
            return self.seconds - self._state.seconds
        training = (self.steps - self._state.step) * self._mean_step_seconds
        return training + self._validations_left() * self._validation_seconds()

    def _validations_left(self) -> int:
        every = self._train.validate_every
        if self.plateau or (every and not self.steps):
            return 1
        if every:
            return math.ceil((self.steps - self._state.step) / every)
        return max(self.validations - int(self._state.validated_at * self.validations), 1)


def budget_steps(plan: Plan, epoch_length: int) -> int | None:
    """Return the number of steps in a budget of steps or epochs, or None for a budget in minutes."""
    train = plan.train
    if train.epochs:
        return math.ceil(train.epochs * epoch_length / (train.batch * train.accumulate * train.processes))
    return train.steps
