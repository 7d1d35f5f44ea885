"""The training loop. Every rank runs it and keeps the same state. Only rank 0 reads the clock and writes files."""

import gc
import math
import time
from contextlib import ExitStack, closing, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from anysize.data.dataset import Dataset
from anysize.data.inputs import adopt_input
from anysize.data.lost_files import LostSplitError
from anysize.distributed.world import World
from anysize.errors import InputError
from anysize.findings import ERRORS_IN_FULL, Finding, count, left_out
from anysize.geometry import describe
from anysize.metrics.base import Scores
from anysize.models.network import Network
from anysize.ops.timing import speedups
from anysize.plan.files import WEIGHTS_FILE, load_weights, read_tensors, write_model, write_plan
from anysize.plan.hardware import is_out_of_memory, keep_within_gpu_memory
from anysize.plan.keys import merge_settings, nest_keys
from anysize.plan.plan import Plan
from anysize.progress import bar, clock, say
from anysize.training import run
from anysize.training.label_shift import adopt_label_shift
from anysize.training.loader import BatchLoader
from anysize.training.optimiser import rate_factor
from anysize.training.precision_check import CHECK_SHARE, check_precision, needs_precision_check
from anysize.training.signals import SignalGuard, Stopped
from anysize.training.state import MAX_SCORING_SHARE, RunState, TrainingBudget, ValidationPoint
from anysize.training.update import build_update
from anysize.training.validation import RunScores, Validator

_CHECKPOINT_SECONDS = 120
_MAX_SKIPPED_IN_A_ROW = 20
_REPORT_SECONDS, _SECONDS_PER_PICTURED_IMAGE, _USUAL_PICTURED_IMAGES = 0.5, 0.1, 25
"""The time that is reserved for writing the report, and for drawing each image in it."""
_SAVING_SAFETY_FACTOR = 1.5
_MAX_RETIMING_SHARE = 0.03
"""The sanity check is timed a second time if it took less than this share of `--minutes`."""
_MAX_FOLD_SCORING_SHARE = 0.5
_TEST_SLOWDOWN = 1.25
"""Test images take longer than validation images, which are in memory after their first pass."""


class _DivergedError(InputError):
    """The weights give no finite loss, so they must not replace the last checkpoint."""


def _apply_calibration(plan: Plan, calibration: dict[str, Any]) -> Plan:
    return Plan.model_validate(merge_settings(plan.model_dump(), nest_keys(calibration)))


class Trainer:
    """Trains `network` as `plan` says, from `state` on, and saves the run in `folder`.

    `started` is rank 0's `time.monotonic()` when the command began. With `is_fold`, the test split is a fold of a
    cross-validation, whose scores are what the run is for.
    """

    def __init__(
        self,
        world: World,
        plan: Plan,
        dataset: Dataset,
        network: Network,
        folder: Path,
        state: RunState,
        started: float,
        *,
        is_fold: bool = False,
    ) -> None:
        self._is_fold = is_fold
        speedups.update(state.speedups)
        dataset = adopt_input(dataset, plan.input)
        self.plan = plan
        """The plan, with the thresholds that the best validation chose."""
        self._world, self._dataset, self._network, self._folder, self._state = world, dataset, network, folder, state
        self._run_started = started - state.seconds
        self._score_name = plan.get_task().score_name
        self._device = world.select_device(plan.train.device)
        self._loader = BatchLoader(plan, dataset, network, folder, state, self._device, world)
        self._update = build_update(network, plan, self._device, world)
        self._validator = self._make_validator("val")
        self._test_pixels = self._make_validator("test").pixels if dataset.test else 0
        self._budget = TrainingBudget(plan, self._loader.epoch_length, state, lambda: self._validator.expected_seconds)
        self._signals = SignalGuard(is_main=world.is_main)
        self._best_scores: Scores | None = None
        self._test_findings: list[Finding] = []
        self._skipped_in_a_row = self._lost_reported = 0
        self._saved_at = time.monotonic()

    @property
    def findings(self) -> list[Finding]:
        """The problems with the data that were found during training."""
        return left_out(list(self._loader.lost.errors.values())) + self._test_findings

    def restore(self, checkpoint: dict[str, Tensor]) -> None:
        """Load the weights and the optimiser's state, and empty `checkpoint` to free its memory."""
        self._update.load_state_dict(checkpoint)
        checkpoint.clear()

    def train(self) -> RunScores:
        """Train to the end of the budget. The network is left with the best weights, whose scores are returned."""
        state, has_passed_check = self._state, False
        with closing(self._loader), self._signals, keep_within_gpu_memory(self._device):
            try:
                self._run_sanity_check()
                has_passed_check = True
                self._run_loop()
            except Stopped:
                self._save()
                raise
            except Exception as error:
                is_between_steps = not self._update.optimiser.has_stepped
                if has_passed_check and is_between_steps and not isinstance(error, _DivergedError):
                    # The cause may be a full disk or a failed GPU, and it is that error which the user must see.
                    with suppress(Exception):
                        self._save()
                        say(f"The run is saved at step {state.step}, and --resume continues it.")
                raise
        if self._loader.cache is not None and self._world.is_main:
            self._loader.cache.delete()
        if state.best is not None and state.best.step != state.step:
            self._load_best_weights()
        if needs_precision_check(self.plan):
            self.plan = check_precision(self.plan, self._validator, partial(self._make_validator, "val"))
            if self._world.is_main:
                write_plan(self._folder, self.plan)
        scores = self._add_test_scores(self._best_scores or self._validator.score())
        self._report_lost_files()
        return scores

    def _run_sanity_check(self) -> None:
        """Take a real step and score a tile before anything is written, and use the timings to plan the validations."""
        state, budget, validator = self._state, self._budget, self._validator
        if budget.steps:
            state.done = min(max(state.done, state.step / budget.steps), 1)
        if state.step == 0:
            self._take_step()
        with self._signals.interruptible():
            validator.run_sanity_check()
            if budget.seconds and validator.last_seconds < _MAX_RETIMING_SHARE * budget.seconds:
                validator.run_sanity_check()  # The first pass had one-off costs, which would count for every image.
        if budget.seconds and not state.validations:
            state.validation_part = validator.part_that_fits(MAX_SCORING_SHARE * budget.seconds)
        if state.validation_part is not None:
            validator.limit(state.validation_part)
            say("Scoring the whole validation split would take too much of --minutes, so a part of it is used.")
        started = time.monotonic()
        self._save()
        budget.saving_seconds = _SAVING_SAFETY_FACTOR * self._world.seconds_since(started) + _REPORT_SECONDS
        self._reserve_test_time()
        budget.drawing_seconds = _SECONDS_PER_PICTURED_IMAGE * min(len(validator.records), _USUAL_PICTURED_IMAGES)
        budget.precision_seconds = CHECK_SHARE * budget.seconds if needs_precision_check(self.plan) else 0
        budget.choose_validation_count(validator.pixels)

    def _run_loop(self) -> None:
        """Each action depends only on the state, so a run that was stopped before a validation runs it on resuming."""
        state, budget = self._state, self._budget
        if state.done < 1 and self._loader.cache is not None:
            with self._signals.interruptible():
                left = budget.seconds - self._world.seconds_since(self._run_started)
                self._loader.cache.fill(left / 2 if budget.seconds else None, self._world)
        with ExitStack() as stack:
            log = None
            if self._world.is_main:
                log = stack.enter_context(closing(run.TensorBoardLog(self._folder / run.LOG_FOLDER, state.step + 1)))
            show = stack.enter_context(bar("Training"))
            while not state.finished:
                self._stop_if_signalled()
                self._report_lost_files()
                if budget.validation_is_due():
                    values = {f"val/{self._score_name}": self._validate()}
                else:
                    values = {f"loss/{name}": loss for name, loss in self._take_step().items()}
                    if self._checkpoint_is_due() and not budget.validation_is_due():
                        self._save()
                    show(state.done, self._describe_progress(), budget.seconds_left())
                if log is not None:
                    log.add(state.step, values)

    def _stop_if_signalled(self) -> None:
        """A signal to any rank stops rank 0, which saves the run and then ends the others."""
        if any(self._world.all_gather(self._signals.received, in_step=True)) and self._world.is_main:
            raise Stopped(self._signals.received)

    def _take_step(self) -> dict[str, float]:
        """Take one step and return its losses. If they are not finite, the step is skipped and the result is empty."""
        state, train, optimiser = self._state, self.plan.train, self._update.optimiser
        started = time.monotonic()
        optimiser.freezes_norm_statistics = train.settle_norms is not None and state.done >= train.settle_norms
        self._update.warm_up_norms(state.step)
        losses = self._update_within_memory()
        now = time.monotonic()
        state.seconds, step_seconds = self._world.broadcast((now - self._run_started, now - started))
        state.step += 1
        self._budget.advance(step_seconds)
        optimiser.has_stepped = False
        if losses is not None:
            self._skipped_in_a_row = 0
            state.add_loss(sum(losses.values()))
            return losses
        state.skipped_steps += 1
        self._skipped_in_a_row += 1
        if self._skipped_in_a_row >= _MAX_SKIPPED_IN_A_ROW:
            cause = f"the loss was not finite for {self._skipped_in_a_row} steps in a row, up to step {state.step}"
            raise _DivergedError(cause, "Lower train.lr, or add --set train.precision=fp32.")
        return {}

    def _update_within_memory(self) -> dict[str, float] | None:
        """Update the weights. If memory runs out, take the same samples again in smaller batches."""
        state, train, miner = self._state, self.plan.train, self._loader.miner
        while True:
            batch = min(state.reduced_batch or train.batch, train.batch)
            # Seeding each step leaves no random state to be saved. The 2 separates this stream from the samplers'.
            rng = np.random.default_rng([train.seed, 2, state.step, self._world.rank])
            torch.manual_seed(int(rng.integers(1 << 62)))
            try:
                data = self._loader.load(state.step, batch)
                with nullcontext() if miner is None else miner.watch_logits():
                    losses = self._update(data.batches, rate_factor(train, state.done))
                if miner is not None:
                    miner.record_step(state.step, data)
                return losses
            except (RuntimeError, MemoryError) as error:
                if not is_out_of_memory(error):
                    raise
                # Other ranks are waiting inside this step, and an optimiser step cannot be taken back.
                if batch == 1 or self._world.size > 1 or self._update.optimiser.has_stepped:
                    cause = (
                        f"there is not enough memory for {count(batch, 'crop')} of {describe(self.plan.augment.crop)}"
                    )
                    lower = "Lower train.batch (and raise train.accumulate)" if batch > 1 else "Lower augment.crop"
                    raise InputError(cause, f"{lower}, or add --set train.checkpointing=true.") from error
            state.reduced_batch = math.ceil(batch / 2)
            gc.collect()  # The tensors of the failed pass may be in reference cycles.
            say(f"Memory ran out, so each step now accumulates batches of {state.reduced_batch} in place of {batch}.")

    def _make_validator(self, split: str, plan: Plan | None = None) -> Validator:
        plan = plan or self.plan
        return Validator(split, plan, self._network, self._dataset, self._loader.lost, self._device, self._world)

    def _validate(self) -> float:
        """Score the current weights, save the run, and return the primary metric."""
        state, records = self._state, self._validator.records
        with self._signals.interruptible():
            scores = self._validator.score()
        self._reserve_test_time()
        if self._validator.records is not records and state.best is not None:
            self._score_best_again(state.best)
        state.seconds = self._world.seconds_since(self._run_started)
        is_best = self._record_validation(scores, state.step, state.seconds)
        state.last_calibration = scores.calibration()
        adopt_label_shift(state)
        state.validated_at, state.finished = state.done, state.done >= 1
        if state.finished and self._world.is_main:
            # A report marks a finished run as complete, so the report of an earlier, shorter budget is deleted.
            (self._folder / run.REPORT_FILE).unlink(missing_ok=True)
        self._save()
        self._report_lost_files()
        remark = ""
        if scores.failure() is not None:
            remark = " (the model does not work yet)"
        elif is_best and scores.foreground_score() is not None:
            remark = " (best)"
        say(f"Step {state.step}, {clock(state.seconds)}: val {self._score_name} {scores.primary_metric:.2f}{remark}")
        if self._budget.plateau and not state.finished:
            say("Validation has stopped improving, so the run ends early, after a short learning-rate decay.")
        return scores.primary_metric

    def _record_validation(self, scores: Scores, step: int, seconds: float) -> bool:
        """Add the scores of the weights of `step` to the state. Return whether those weights are now the best."""
        foreground = scores.foreground_score()
        is_working = foreground is not None and scores.failure() is None
        failed_score = None if is_working else (foreground or 0.0)
        point = ValidationPoint(step=step, seconds=seconds, value=scores.primary_metric, failed_score=failed_score)
        self._state.validations.append(point)
        if self._state.best is not point:
            return False
        self._best_scores = scores
        self.plan = _apply_calibration(self.plan, scores.calibration())
        return True

    def _score_best_again(self, best: ValidationPoint) -> None:
        """Score the best weights on the remaining validation images, after some were lost, and drop the old scores."""
        state = self._state
        current = {name: tensor.to("cpu", copy=True) for name, tensor in self._network.state_dict().items()}
        try:
            self._load_best_weights()
            with self._signals.interruptible():
                scores = self._validator.score()
        finally:
            self._network.load_state_dict(current)
        state.earlier_validations += [point for point in state.validations if point is not best]
        state.validations = []
        self._record_validation(scores, best.step, best.seconds)

    def _load_best_weights(self) -> None:
        path = self._folder / WEIGHTS_FILE
        load_weights(self._network, self._world.broadcast(read_tensors(path) if self._world.is_main else None), path)

    def _reserve_test_time(self) -> None:
        expected = _TEST_SLOWDOWN * self._validator.seconds_per_pixel * self._test_pixels
        share = _MAX_FOLD_SCORING_SHARE if self._is_fold else MAX_SCORING_SHARE
        self._budget.test_seconds = min(expected, share * self._budget.seconds)

    def _add_test_scores(self, validation: Scores) -> RunScores:
        """Score the test split once, with the weights and the thresholds that validation chose."""
        if not self._dataset.test:
            return RunScores(validation)
        tester, part = self._make_validator("test"), None
        if self._budget.seconds:
            tester.seconds_per_pixel = _TEST_SLOWDOWN * self._validator.seconds_per_pixel
            left = self._budget.seconds - self._world.seconds_since(self._run_started) - _REPORT_SECONDS
            left -= self._budget.drawing_seconds
            if (part := tester.part_that_fits(max(left, self._budget.test_seconds))) is not None:
                tester.limit(part)
        try:
            scores = tester.score()
        except InputError as error:
            if self._world.size > 1 and not isinstance(error, LostSplitError):
                raise  # The other ranks did not get this error, and are still scoring.
            reason = error.cause
        else:
            if self._is_fold or scores.foreground_score() is not None:
                return RunScores(validation, scores, test_is_partial=part is not None)
            reason = "its labels contain no foreground"
        self._test_findings.append(Finding("warning", f"The test split has no score: {reason}."))
        say(f"Warning: {self._test_findings[-1].message}")
        return RunScores(validation)

    def _checkpoint_is_due(self) -> bool:
        if every := self.plan.train.checkpoint_every:
            return self._state.step % every == 0
        return time.monotonic() - self._saved_at > _CHECKPOINT_SECONDS

    def _save(self) -> None:
        """Save the run, on rank 0 only. This uses no collective, so it also works after another rank has died."""
        if not self._world.is_main:
            return
        state, weights = self._state, self._network.state_dict()
        # The checkpoint comes first. If the process is then killed, resuming rewrites the other files from it.
        saved_state = state.model_copy(update={"seconds": time.monotonic() - self._run_started, "speedups": speedups})
        run.write_checkpoint(self._folder, self._update.state_dict(), self.plan, saved_state)
        # Until there are best weights, the current ones are written, so that the run always opens as a model.
        if state.best is None or state.best.step == state.step:
            write_model(self._folder, self.plan, weights)
        else:
            write_plan(self._folder, self.plan)
        write_model(self._folder / run.LAST_FOLDER, _apply_calibration(self.plan, state.last_calibration), weights)
        self._saved_at = time.monotonic()

    def _report_lost_files(self) -> None:
        """Name each file that can no longer be read, once. If there are many, only the report lists the rest."""
        if len(self._loader.lost.errors) == self._lost_reported:
            return
        errors = list(self._loader.lost.errors.values())
        for error in errors[self._lost_reported : ERRORS_IN_FULL]:
            say(f"Left out from now on: {error.path}: {error.cause}.")
        if self._lost_reported <= ERRORS_IN_FULL < len(errors):
            say(f"More than {count(ERRORS_IN_FULL, 'file')} can no longer be read. The report will list them all.")
        self._lost_reported = len(errors)

    def _describe_progress(self) -> str:
        state = self._state
        parts = [f"step {state.step}"]
        if state.losses:
            parts.append(f"loss {np.mean([point.value for point in state.losses[-10:]]):.3f}")
        if state.best is not None and state.best.failed_score is None:
            parts.append(f"best {self._score_name} {state.best.value:.1f}")
        if state.skipped_steps:
            parts.append(f"{state.skipped_steps} steps skipped")
        return "  ".join(parts)
