"""The training loop."""

import time
from contextlib import closing, suppress
from pathlib import Path

import numpy as np

from anysize.cluster.group import Stopped
from anysize.data.dataset import Dataset
from anysize.data.lost_files import LostSplitError
from anysize.errors import InputError
from anysize.findings import ERRORS_IN_FULL, Finding, count, left_out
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
from anysize.training.state import RunState, Validation
from anysize.training.stepper import Stepper
from anysize.training.team import Team
from anysize.training.validation import RunScores, Validator, validation_predictor

_CHECKPOINT_SECONDS = 120
_MOST_BAD_STEPS = 20
_REPORT_SECONDS = 0.5
_TEST_MARGIN = 1.25
"""Test images take longer than validation images, which are in memory after their first pass."""


class _Diverged(InputError):
    """The weights give no finite loss, so they must not replace the last checkpoint."""


class Trainer:
    """Trains `network` as `plan` says into `folder`, from `state` on. `started` is when the command began."""

    def __init__(
        self, plan: Plan, dataset: Dataset, network: Network, team: Team, folder: Path, state: RunState, started: float
    ) -> None:
        self.plan, self._folder, self._state, self._team = plan, folder, state, team
        self._dataset = dataset
        self._origin = started - state.seconds
        self._task = plan.bound_task()
        self._stepper = Stepper(plan, dataset, network, team, folder)
        self.update = self._stepper.update
        team.group.order("compare", outline(dataset))
        self._lost, self._lost_said = self._stepper.lost, 0
        self._validator = self._make_validator("val")
        self._test_work = self._make_validator("test").work() if dataset.test else 0
        self._test_findings: list[Finding] = []
        self._budget = Budget(plan, self._stepper.epoch_length, state, lambda: self._validator.expected_seconds)
        self._best_scores: Scores | None = None
        self._bad_steps = 0
        self._saved_at = time.monotonic()

    @property
    def findings(self) -> list[Finding]:
        """What has gone wrong with the data since the run began."""
        return left_out(list(self._lost.errors.values())) + self._test_findings

    def _make_validator(self, split: str) -> Validator:
        predictor = validation_predictor(self.plan, self.update.network, self._team)
        return Validator(predictor, self._dataset, self._team.group, self._lost, split)

    def train(self) -> RunScores:
        """Run to the end of the budget. The network is left with the best weights, whose scores are returned."""
        state, has_rehearsed = self._state, False
        with self._stepper, deferred_signals() as signals:
            try:
                self._rehearse(signals)
                has_rehearsed = True
                with closing(Curves(self._folder / run.LOG_FOLDER, state.step + 1)) as curves:
                    self._spend_budget(signals, curves)
            except Stopped:
                self._save()
                raise
            except Exception as error:
                if has_rehearsed and not self._stepper.is_half_updated and not isinstance(error, _Diverged):
                    self._save_after_error()
                raise
        self._stepper.clear()
        if state.best is not None and state.best.step != state.step:
            self._load_best_weights()
        if self._best_scores is None or self._dataset.test:
            self._share_weights()
            self._set_to_predict()
        scores = self._add_test_scores(self._best_scores or self._validator.score())
        self._say_lost_files()
        return scores

    def _save_after_error(self) -> None:
        # The error may have been a full disk or a failed GPU. It is that error which the user must see.
        with suppress(Exception):
            self._save()
            say(f"The run is saved at step {self._state.step}, and --resume continues it.")

    def _load_best_weights(self) -> None:
        load_weights(self.update.network, read_tensors(self._folder / WEIGHTS_FILE), self._folder / WEIGHTS_FILE)

    def _add_test_scores(self, validation: Scores) -> RunScores:
        """Score the test split once, with the weights and the thresholds that validation chose."""
        if not self._dataset.test:
            return RunScores(validation)
        tester, part = self._make_validator("test"), None
        if self._budget.seconds:
            tester.seconds_per_pixel = _TEST_MARGIN * self._validator.seconds_per_pixel
            left = self._budget.seconds - (time.monotonic() - self._origin) - _REPORT_SECONDS
            if (part := tester.part_that_fits(max(left, self._budget.test_seconds))) is not None:
                tester.limit(part)
        try:
            scores = tester.score()
        except InputError as error:
            if self._team.size > 1 and not isinstance(error, LostSplitError):
                raise  # The other processes are still in the middle of scoring.
            reason = error.cause
        else:
            if scores.foreground_score() is not None:
                return RunScores(validation, scores, test_is_partial=part is not None)
            reason = "its labels hold no foreground"
        self._test_findings.append(Finding("warning", f"The test split has no score: {reason}."))
        say(f"Warning: {self._test_findings[-1].message}")
        return RunScores(validation)

    def _reserve_test_time(self) -> None:
        if seconds := self._budget.seconds:
            expected = _TEST_MARGIN * self._validator.seconds_per_pixel * self._test_work
            self._budget.test_seconds = min(expected, LONGEST_VALIDATION_SHARE * seconds)

    def _say_lost_files(self) -> None:
        """Say each file once. After many, only the report names them."""
        if len(self._lost.errors) == self._lost_said:
            return
        errors = list(self._lost.errors.values())
        for error in errors[self._lost_said : ERRORS_IN_FULL]:
            say(f"Left out from now on: {error.path}: {error.cause}.")
        if self._lost_said <= ERRORS_IN_FULL < len(errors):
            say(f"More than {count(ERRORS_IN_FULL, 'file')} can no longer be read. The report will list them all.")
        self._lost_said = len(errors)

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
                self._say_lost_files()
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
        self._reserve_test_time()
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
            raise _Diverged(cause, "Lower train.lr, or use --set train.precision=fp32 or bf16.")
        return {}

    def _validate(self, signals: Signals) -> float:
        state = self._state
        self._set_to_predict()
        records = self._validator.records
        with signals.interrupting():
            scores = self._validator.score()
        self._reserve_test_time()
        if self._validator.records is not records and state.best is not None:
            self._score_best_again(state.best, signals)
        state.seconds = time.monotonic() - self._origin
        is_best = self._record_validation(scores, state.step, state.seconds)
        state.validated_at, state.finished = state.done, state.done >= 1
        if state.finished:
            # A report marks a finished run as complete, so that of an earlier, shorter budget must go.
            (self._folder / run.REPORT_FILE).unlink(missing_ok=True)
        self._save()
        self._say_lost_files()
        remark = ""
        if scores.failure() is not None:
            remark = " (the model does not work yet)"
        elif is_best and scores.foreground_score() is not None:
            remark = " (best)"
        say(f"Step {state.step}, {clock(state.seconds)}: val {self._task.score_name} {scores.headline:.2f}{remark}")
        if self._budget.stall and not state.finished:
            say("Validation has stalled, so the run ends early, after a short fall of the learning rate.")
        return scores.headline

    def _record_validation(self, scores: Scores, step: int, seconds: float) -> bool:
        """Add the scores of the weights of `step` to the state. Return whether those weights are now the best."""
        foreground = scores.foreground_score()
        is_working = foreground is not None and scores.failure() is None
        failed_score = None if is_working else foreground or 0.0
        point = Validation(step=step, seconds=seconds, value=scores.headline, failed_score=failed_score)
        self._state.validations.append(point)
        if self._state.best is not point:
            return False
        self._best_scores = scores
        self.plan = Plan.model_validate(merged(self.plan.model_dump(), nested(scores.calibration())))
        return True

    def _score_best_again(self, best: Validation, signals: Signals) -> None:
        """After validation images are lost, the earlier scores cannot be compared with new ones."""
        state, network = self._state, self.update.network
        current = {name: tensor.to("cpu", copy=True) for name, tensor in network.state_dict().items()}
        try:
            self._load_best_weights()
            self._share_weights()
            with signals.interrupting():
                scores = self._validator.score()
        finally:
            network.load_state_dict(current)
        self._share_weights()
        state.earlier_validations += [point for point in state.validations if point is not best]
        state.validations = []
        self._record_validation(scores, best.step, best.seconds)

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
        if state.best is not None and state.best.failed_score is None:
            parts.append(f"best {self._task.score_name} {state.best.value:.1f}")
        parts.append(f"{state.skipped_steps} steps skipped" if state.skipped_steps else "")
        return "  ".join(filter(None, parts))
