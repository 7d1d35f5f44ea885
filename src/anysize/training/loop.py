"""The training loop."""

import time
from contextlib import closing
from pathlib import Path

import numpy as np

from anysize.cluster.group import Stopped
from anysize.data.dataset import Dataset
from anysize.errors import InputError
from anysize.models.network import Network
from anysize.plan.files import WEIGHTS_FILE, load_weights, read_tensors, write_model, write_plan
from anysize.plan.keys import merged, nested
from anysize.plan.plan import Plan
from anysize.progress import bar, clock, say
from anysize.tasks.base import Scores
from anysize.training import run
from anysize.training.budget import LONGEST_VALIDATION_SHARE, Budget
from anysize.training.curves import Curves
from anysize.training.launch import outline
from anysize.training.optimiser import rate_factor
from anysize.training.signals import Signals, deferred_signals
from anysize.training.state import Point, RunState
from anysize.training.stepper import Stepper
from anysize.training.team import Team
from anysize.training.validation import Validator, validation_predictor

_CHECKPOINT_SECONDS = 120
_MOST_BAD_STEPS = 20
_REPORT_SECONDS = 0.5


class Trainer:
    """Trains `network` as `plan` says into `folder`, from `state` on. `started` is when the command began."""

    def __init__(
        self, plan: Plan, dataset: Dataset, network: Network, team: Team, folder: Path, state: RunState, started: float
    ) -> None:
        self.plan, self._folder, self._state, self._team = plan, folder, state, team
        self._origin = started - state.seconds
        self._task = plan.bound_task()
        self._stepper = Stepper(plan, dataset, network, team, folder)
        self.update = self._stepper.update
        team.group.order("compare", outline(dataset))
        self._validator = Validator(validation_predictor(plan, network, team), dataset, team.group)
        self._budget = Budget(plan, self._stepper.epoch_length, state, lambda: self._validator.expected_seconds)
        self._best_scores: Scores | None = None
        self._bad_steps = 0
        self._saved_at = time.monotonic()

    def train(self) -> Scores:
        """Run to the end of the budget. The network is left with the best weights, whose scores are returned."""
        state, network = self._state, self.update.network
        with self._stepper, deferred_signals() as signals:
            try:
                self._rehearse(signals)
                with closing(Curves(self._folder / run.LOG_FOLDER, state.step + 1)) as curves:
                    self._spend_budget(signals, curves)
            except Stopped:
                self._save()
                raise
        self._stepper.clear()
        if state.best is not None and state.best.step != state.step:
            load_weights(network, read_tensors(self._folder / WEIGHTS_FILE), self._folder / WEIGHTS_FILE)
        if self._best_scores is None:
            self._share_weights()
            self._set_to_predict()
        return self._best_scores or self._validator.score()

    def _spend_budget(self, signals: Signals, curves: Curves) -> None:
        """What comes next follows from the state alone, so a run that was stopped before a validation makes it up."""
        state, budget = self._state, self._budget
        if state.done < 1:
            seconds = budget.seconds and budget.seconds_left() / 2
            with signals.interrupting():
                self._team.group.order("prepare", seconds)
                self._stepper.prepare(seconds)
        with bar("Training") as show:
            while not state.finished:
                signals.check()
                if self._validation_is_due():
                    curves.add(state.step, {f"val/{self._task.score_name}": self._validate(signals)})
                    continue
                losses = self._step()
                curves.add(state.step, {f"loss/{name}": loss for name, loss in losses.items()})
                if self._checkpoint_is_due() and not self._validation_is_due():
                    self._save()
                show(state.done, self._status(), budget.seconds_left())

    def _validation_is_due(self) -> bool:
        state = self._state
        is_scored = bool(state.validations) and state.validations[-1].step == state.step
        return state.done >= 1 or (not is_scored and self._budget.validation_is_due())

    def _share_weights(self) -> None:
        self._team.group.order("take_weights")
        self._team.share_weights(self.update.modules())

    def _set_to_predict(self) -> None:
        self._team.group.order("set_to_predict")
        self.update.network.eval()

    def _rehearse(self, signals: Signals) -> None:
        """One real step and the real validation path, before anything is written."""
        state, budget = self._state, self._budget
        if budget.steps:
            state.done = min(max(state.done, state.step / budget.steps), 1)
        self._share_weights()
        if state.step == 0:
            self._step()
        self._set_to_predict()
        with signals.interrupting():
            self._validator.rehearse()
            if budget.seconds and self._validator.last_seconds < 0.03 * budget.seconds:
                self._validator.rehearse()  # the first pass had one-off costs, which would count for every image
        if budget.seconds and not state.validations:
            state.validation_part = self._validator.part_that_fits(LONGEST_VALIDATION_SHARE * budget.seconds)
        if state.validation_part is not None:
            self._validator.limit(state.validation_part)
            say("Scoring the whole validation split would take too much of --minutes, so a part of it is used.")
        before = time.monotonic()
        self._save()
        budget.closing_seconds = 1.5 * (time.monotonic() - before) + _REPORT_SECONDS
        budget.spread_validations(self._validator.work())

    def _step(self) -> dict[str, float]:
        state, train = self._state, self.plan.train
        before = time.monotonic()
        order = state.step, rate_factor(train, state.done), state.done
        self._team.group.order("step", *order)
        losses = self._stepper.step(*order)
        state.step += 1
        state.seconds = time.monotonic() - self._origin
        self._budget.advance(time.monotonic() - before)
        if losses is not None:
            self._bad_steps = 0
            state.add_loss(sum(losses.values()))
            return losses
        state.skipped_steps += 1
        self._bad_steps += 1
        if self._bad_steps >= _MOST_BAD_STEPS:
            cause = f"the loss was not finite for {self._bad_steps} steps in a row, up to step {state.step}"
            raise InputError(cause, "Lower train.lr, or use --set train.precision=fp32 or bf16.")
        return {}

    def _validate(self, signals: Signals) -> float:
        state = self._state
        self._set_to_predict()
        with signals.interrupting():
            scores = self._validator.score()
        state.seconds = time.monotonic() - self._origin
        state.validations.append(Point(step=state.step, seconds=state.seconds, value=scores.headline))
        state.validated_at, state.finished = state.done, state.done >= 1
        if is_best := state.best is state.validations[-1]:
            self._best_scores = scores
            self.plan = Plan.model_validate(merged(self.plan.model_dump(), nested(scores.calibration())))
        if state.finished:
            # A report marks a finished run as complete, so that of an earlier, shorter budget must go.
            (self._folder / run.REPORT_FILE).unlink(missing_ok=True)
        self._save()
        best = " (best)" if is_best else ""
        say(f"Step {state.step}, {clock(state.seconds)}: val {self._task.score_name} {scores.headline:.2f}{best}")
        if self._budget.stall and not state.finished:
            say("Validation has stalled, so the run ends early, after a short fall of the learning rate.")
        return scores.headline

    def _checkpoint_is_due(self) -> bool:
        if every := self.plan.train.checkpoint_every:
            return self._state.step % every == 0
        return time.monotonic() - self._saved_at > _CHECKPOINT_SECONDS

    def _save(self) -> None:
        """The checkpoint comes first. If a kill follows, the resumed run's first save writes the rest from it."""
        state = self._state
        state.seconds = time.monotonic() - self._origin
        run.write_checkpoint(self._folder, self.update.state(), self.plan, state)
        weights = self.update.network.state_dict()
        if state.best is None or state.best.step == state.step:  # until there is a best, a run still opens as a model
            write_model(self._folder, self.plan, weights)
        else:
            write_plan(self._folder, self.plan)
        write_model(self._folder / run.LAST_FOLDER, self.plan, weights)
        self._saved_at = time.monotonic()

    def _status(self) -> str:
        state = self._state
        recent = [point.value for point in state.losses[-10:]]
        parts = [f"step {state.step}", f"loss {np.mean(recent):.3f}" if recent else ""]
        parts.append(f"best {self._task.score_name} {state.best.value:.1f}" if state.best else "")
        parts.append(f"{state.skipped_steps} steps skipped" if state.skipped_steps else "")
        return "  ".join(filter(None, parts))
