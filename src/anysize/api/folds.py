"""`anysize train --folds K`: the model is trained as usual, and then once more without each fold, to score that fold.

A fold's model chooses its weights and thresholds on a part of its own training images, so the fold affects neither.
"""

import json
import math
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from anysize.api.runs import PreparedRun, TrainedRun, select_fold, train_run
from anysize.data.dataset import Dataset, Fold, Record
from anysize.data.history import ImageHistory
from anysize.distributed.world import World
from anysize.errors import InputError
from anysize.findings import Finding, count
from anysize.inference.evaluation import pool_scores
from anysize.io.atomic import write_text
from anysize.plan.files import build_plan_network, load_weights, read_tensors, write_tensors
from anysize.plan.keys import BUDGETS, merge_settings, validate_settings
from anysize.plan.plan import Plan
from anysize.plan.rules.base import measure_budget
from anysize.plan.settings import TrainSettings
from anysize.progress import say
from anysize.report.cross_validation import CrossValidation, FoldScores
from anysize.report.text import format_findings
from anysize.structures.pixel_size import find_rescaling
from anysize.training import resuming, run
from anysize.training.state import RunState, list_images

RESULT_FILE = "cross_validation.json"
_STATE_FOLDER = ".folds"
"""It is hidden, so that a run that is killed before its first checkpoint leaves its folder free."""
_STATE_FILE, _START_FILE = "state.json", "start.safetensors"
_MAX_FOLDS = 100
_MIN_SECONDS_PER_RUN = 5
"""Starting, scoring and saving a run take about this long, so with less the command would overrun `--minutes`."""
_POOLING_SECONDS, _POOLING_SECONDS_PER_IMAGE = 1.0, 0.002


class FoldSchedule(BaseModel):
    """How the budget is divided, and what `--resume` needs besides the checkpoints of the runs."""

    folds: int
    unit: Literal["minutes", "steps", "epochs"]
    budget: float
    """The budget of the whole command."""
    finished: int = 0
    """The number of folds that have spent their share of this budget."""
    history: ImageHistory | None = None
    """The images that the starting weights have used."""
    task_settings: dict[str, Any] | None = None
    """The task's section of the plan, before the model's validation changed it."""

    @classmethod
    def divide(cls, folds: int, train: TrainSettings) -> "FoldSchedule":
        unit = next((name for name in BUDGETS if getattr(train, name)), "minutes")
        budget = getattr(train, unit) or measure_budget(train).minutes
        schedule = cls.model_validate({"folds": folds, "unit": unit, "budget": budget})
        needed = {"minutes": (folds + 1) * _MIN_SECONDS_PER_RUN / 60, "steps": folds + 1, "epochs": 0}[unit]
        if schedule.budget < needed:
            cause = f"--{unit} {budget:g} is too little for the model and its {folds} folds, which share it"
            raise InputError(cause, f"Give at least --{unit} {math.ceil(100 * needed) / 100:g}, or fewer --folds.")
        return schedule

    def start_from(self, plan: Plan) -> "FoldSchedule":
        """Return the schedule with what the folds need of a new run's plan, before training changes that."""
        return self.model_copy(
            update={"history": plan.history, "task_settings": plan.model_dump(mode="json")[plan.task]}
        )

    @property
    def is_finished(self) -> bool:
        return self.finished == self.folds

    @property
    def share(self) -> dict[str, float]:
        """The budget of one run, as keys of the plan's `train` section."""
        runs = self.folds + 1
        return {self.unit: int(self.budget) // runs if self.unit == "steps" else self.budget / runs}

    def save(self, folder: Path) -> None:
        write_text(folder / _STATE_FOLDER / _STATE_FILE, self.model_dump_json())


def check_fold_count(folds: int | None) -> None:
    if folds is not None and not (isinstance(folds, int) and 2 <= folds <= _MAX_FOLDS):
        raise InputError(f"--folds {folds} cannot be used", f"Give a whole number from 2 to {_MAX_FOLDS}, such as 5.")


@contextmanager
def keep_folder_free(folder: Path) -> Iterator[None]:
    """Around a new run, remove the schedule of any run that ended before its first checkpoint."""
    shutil.rmtree(folder / _STATE_FOLDER, ignore_errors=True)
    try:
        yield
    finally:
        if not (folder / run.CHECKPOINT_FILE).exists():
            shutil.rmtree(folder / _STATE_FOLDER, ignore_errors=True)


def read_schedule(folder: Path, folds: int | None, overrides: dict[str, Any]) -> FoldSchedule | None:
    """Return the schedule of the run that is resumed, if it has folds, with any new budget in `overrides`."""
    path, schedule = folder / _STATE_FOLDER / _STATE_FILE, None
    if path.is_file():
        try:
            schedule = FoldSchedule.model_validate_json(path.read_bytes())
        except (OSError, ValidationError):
            raise InputError("is damaged", "Delete it to resume the model without its folds.", path) from None
    if folds is not None and (schedule is None or folds != schedule.folds):
        cause = f"the run has {schedule.folds if schedule else 'no'} folds, and cannot resume with --folds {folds}"
        raise InputError(cause, "Leave that option out, or start a new run in another --out.", folder)
    budget = {key: value for key, value in (overrides.get("train") or {}).items() if key in BUDGETS}
    if schedule is None or not any(budget.values()):
        return schedule
    new = FoldSchedule.divide(schedule.folds, validate_settings(TrainSettings, budget, "train"))
    if new.share == schedule.share:
        return schedule
    return schedule.model_copy(update={"unit": new.unit, "budget": new.budget, "finished": 0})


class CrossValidator:
    """Trains the prepared `model` in `folder`, and the models of its folds in subfolders.

    `started` is the `time.monotonic()` when the command began.
    """

    def __init__(self, schedule: FoldSchedule, model: PreparedRun, folder: Path, started: float) -> None:
        self._schedule, self._model, self._folder, self._started = schedule, model, folder, started
        self._folds, self._findings = _make_folds(model.dataset, model.plan, schedule)
        self._start_path = folder / _STATE_FOLDER / _START_FILE
        say("\n".join(format_findings(self._findings)))
        (share,) = schedule.share.values()
        say(f"The model and its folds share the budget, as if each had --{schedule.unit} {round(share, 2):g}.\n")
        if not model.checkpoint:
            write_tensors(self._start_path, model.network.state_dict())
        schedule.save(folder)
        self._spent = [self._keep_or_discard_run(index) for index in range(schedule.folds)]
        self._deadline = started + 60 * schedule.budget - sum(self._spent)
        self._deadline -= model.state.seconds - model.state.budget_from_seconds
        self._deadline -= _POOLING_SECONDS + _POOLING_SECONDS_PER_IMAGE * sum(len(fold.test) for fold in self._folds)

    def _locate(self, index: int) -> Path:
        return self._folder / f"fold-{index + 1}"

    def _keep_or_discard_run(self, index: int) -> float:
        """Return the seconds that a fold's run has spent. If its images have changed, it must start again."""
        folder, seconds = self._locate(index), 0.0
        if (folder / run.CHECKPOINT_FILE).exists():
            state = run.read_checkpoint(folder)[2]
            if set(state.images) == set(list_images(select_fold(self._model.dataset, self._folds[index]))):
                seconds = state.seconds
            else:
                say(f"The images of fold {index + 1} have changed, so it is trained again from the start.")
                (folder / run.CHECKPOINT_FILE).unlink()
        if not seconds:
            self._schedule.finished = min(self._schedule.finished, index)
        return seconds

    def train(self, world: World, prepared: PreparedRun) -> tuple[TrainedRun, CrossValidation]:
        """The model comes first, so that the folder is a usable model however early the command is stopped."""
        schedule, network = self._schedule, prepared.network
        import_module("torch._dynamo")  # The first optimiser would import it, which takes seconds.
        # All runs gain from that and from reading the data, so the model's budget bears only its share of the time.
        now = time.monotonic()
        model = train_run(world, prepared, self._folder, now - (now - self._started) / (schedule.folds + 1))
        weights = {name: tensor.to("cpu", copy=True) for name, tensor in network.state_dict().items()}
        try:
            runs = [self._train_fold(world, index) for index in range(schedule.folds)]
        finally:
            network.load_state_dict(weights)  # A user's module is shared by all runs.
        result = self._pool(runs)
        write_text(self._folder / RESULT_FILE, json.dumps(result.as_json(), indent=1, allow_nan=False))
        return model, result

    def _choose_budget(self, index: int) -> dict[str, float]:
        """A budget in minutes is what is left, divided so that the remaining folds end up with equal times."""
        if self._schedule.unit != "minutes":
            return self._schedule.share
        spent = self._spent[index:]
        return {"minutes": max((self._deadline - time.monotonic() + sum(spent)) / len(spent), 1) / 60}

    def _train_fold(self, world: World, index: int) -> TrainedRun:
        started, schedule, fold, folder = time.monotonic(), self._schedule, self._folds[index], self._locate(index)
        dataset, task = self._model.dataset, self._model.plan.task
        say(f"\nFold {index + 1} of {schedule.folds}: {count(len(fold.test), 'image')} to score.")
        settings = self._model.plan.model_dump() | {task: schedule.task_settings, "history": schedule.history}
        settings = merge_settings(settings, {"train": self._choose_budget(index)})
        if (folder / run.CHECKPOINT_FILE).exists():
            checkpoint, stored, state = run.read_checkpoint(folder)
            plan = Plan.model_validate(settings | {task: getattr(stored, task)})
            if index < schedule.finished:
                budget = {name: getattr(stored.train, name) for name in BUDGETS}
                plan = plan.model_copy(update={"train": plan.train.model_copy(update=budget)})
            resuming.apply_new_budget(state, stored, plan)
            network = build_plan_network(plan)
        else:
            checkpoint, plan, state = {}, Plan.model_validate(settings), RunState()
            network = build_plan_network(plan)
            load_weights(network, read_tensors(self._start_path), self._start_path)
        plan = resuming.record_data(state, plan, select_fold(dataset, fold))
        trained = train_run(world, PreparedRun(plan, dataset, network, state, checkpoint, fold), folder, started)
        schedule.finished = max(schedule.finished, index + 1)
        schedule.save(self._folder)
        if (scores := trained.scores.test) is not None:
            say(f"Fold {index + 1}: {plan.get_task().score_name} {scores.primary_metric:.2f}")
        return trained

    def _pool(self, runs: list[TrainedRun]) -> CrossValidation:
        folds = [
            FoldScores(trained.scores.test, len(fold.train), len(fold.test), trained.scores.test_is_partial)
            for fold, trained in zip(self._folds, runs, strict=True)
        ]
        findings = list(dict.fromkeys([*self._findings, *(found for trained in runs for found in trained.findings)]))
        parts = [fold.scores.partial for fold in folds if fold.scores and fold.scores.partial]
        if not parts:
            raise InputError("no fold could be scored", "Restore the data, and add --resume.", self._model.dataset.root)
        plan = sorted(runs, key=lambda trained: trained.scores.validation.threshold or 0)[len(runs) // 2].plan
        records = [record for fold in self._folds for record in fold.test]
        return CrossValidation(pool_scores(plan, self._model.dataset, records, parts), folds, findings)


def _make_folds(dataset: Dataset, plan: Plan, schedule: FoldSchedule) -> tuple[list[Fold], list[Finding]]:
    records = [*dataset.splits["train"], *dataset.splits["val"], *dataset.buffer]
    uses = (schedule.history or ImageHistory()).look_up(records)
    seen = {record.ref for record, use in zip(records, uses, strict=True) if use.trained or use.regions or use.buffer}
    assert dataset.groups is not None
    try:
        folds, findings = dataset.groups.make_folds(schedule.folds, seen)
    except InputError as error:
        raise InputError(error.cause, error.remedy, dataset.root) from None

    def rescale(part: list[Record]) -> list[Record]:
        return [replace(record, rescaling=find_rescaling(record.pixel_size, plan.input.pixel_size)) for record in part]

    return [Fold(*map(rescale, fold)) for fold in folds], findings
