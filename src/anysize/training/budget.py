"""Spending a budget of steps or of minutes: how far along a run is, and when to validate."""

import math
from collections.abc import Callable

from anysize.plan.plan import Plan
from anysize.training.state import Point, RunState

VALIDATION_SHARE = 0.1
"""Of a run, for all its validations together, unless one alone takes more."""
LONGEST_VALIDATION_SHARE = 0.15
"""Of `--minutes`, for one validation or for the test split. Past it, only a part of the split is scored."""
_MOST_VALIDATIONS = 20
_TRAINING_COST = 3
"""Of a pixel in training, against one in prediction."""
_CACHED_COST = 0.3
"""The same, where training skips the backbone."""
_LEAST_GAIN = 0.1
"""In points of the score."""
_COOLING = 1.1
"""A stalled run goes on to this multiple of its length, with the rate falling: that often gains what it could not."""


class Budget:
    """`state.done` rises from 0 to 1. With minutes, it reaches 1 when just the validations to come still fit."""

    def __init__(self, plan: Plan, epoch_length: int, state: RunState, validation_seconds: Callable[[], float]) -> None:
        self._train, self._state, self._validation_seconds = plan.train, state, validation_seconds
        own_samples = plan.train.batch * plan.train.accumulate
        samples = own_samples * plan.train.processes
        self._step_pixels = own_samples * math.prod(plan.augment.crop)
        self.seconds = plan.train.minutes and 60 * plan.train.minutes
        self.steps = plan.train.steps or (plan.train.epochs and math.ceil(plan.train.epochs * epoch_length / samples))
        if self.seconds:
            self.seconds += state.budget_from_seconds
        if self.steps:
            self.steps += state.budget_from_step
        self.validations = 1
        self.closing_seconds = 0.0
        """What saving and the report will take at the end."""
        self.test_seconds = 0.0
        """What is set aside for scoring the test split."""
        self._step_seconds = 0.0

    def spread_validations(self, pixels: int) -> None:
        """Choose their number, given the network's work for one. With steps, timing plays no part: runs repeat."""
        if self.steps:
            cost = _CACHED_COST if self._train.cache else _TRAINING_COST
            affordable = VALIDATION_SHARE * self.steps * self._step_pixels * cost / pixels
        else:
            affordable = VALIDATION_SHARE * (self.seconds or 0) / (self._validation_seconds() + self.closing_seconds)
        self.validations = min(max(int(affordable), 1), _MOST_VALIDATIONS)

    @property
    def stall(self) -> Point | None:
        """The validation that showed no more progress. Means are compared, since single scores are noisy."""
        patience, points = self._train.patience, self._state.validations
        if patience is None or len(points) < 2 * patience:
            return None
        scores = [point.value for point in points[-2 * patience :]]
        gain = (sum(scores[patience:]) - sum(scores[:patience])) / patience
        return points[-1] if gain < _LEAST_GAIN and any(scores) else None

    def _validations_left(self) -> int:
        if self.stall:
            return 1
        if self._train.validate_every and self.steps:
            return math.ceil((self.steps - self._state.step) / self._train.validate_every)
        if self._train.validate_every:
            return 1
        return max(self.validations - int(self._state.validated_at * self.validations), 1)

    def advance(self, step_seconds: float) -> None:
        """Account for the step that was just taken."""
        state = self._state
        self._step_seconds += (step_seconds - self._step_seconds) * (0.1 if self._step_seconds else 1)
        stall = self.stall
        if self.steps and stall:
            last_step = min(math.ceil(_COOLING * stall.step), self.steps)
            state.done = 1 if state.step >= last_step else state.done + (1 - state.done) / (last_step - state.step + 1)
            return
        if self.steps:
            state.done = min(state.step / self.steps, 1)
            return
        reserved = self._validations_left() * (self._validation_seconds() + self.closing_seconds) + self.test_seconds
        left = (self.seconds or 0) - state.seconds - reserved
        if stall:
            left = min(left, _COOLING * stall.seconds - state.seconds)
        last = left < step_seconds / 2
        state.done = 1 if last else state.done + (1 - state.done) * step_seconds / (left + step_seconds)

    def validation_is_due(self) -> bool:
        state = self._state
        if state.done >= 1:
            return True
        if self.stall:
            return False
        if self._train.validate_every:
            return state.step % self._train.validate_every == 0
        return int(state.done * self.validations) > int(state.validated_at * self.validations)

    def seconds_left(self) -> float:
        if self.steps:
            training = (self.steps - self._state.step) * self._step_seconds
            return training + self._validations_left() * self._validation_seconds()
        return (self.seconds or 0) - self._state.seconds
