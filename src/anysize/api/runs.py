"""Training prepared runs, one after another, on all ranks. Rank 0 prepares each run and sends it to the others."""

import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from anysize.data.dataset import Dataset, Fold
from anysize.data.open import open_dataset
from anysize.distributed.world import World
from anysize.errors import InputError
from anysize.findings import Finding
from anysize.models.network import Network
from anysize.plan.files import build_plan_network
from anysize.plan.plan import Plan
from anysize.training.loop import Trainer
from anysize.training.state import RunState
from anysize.training.validation import RunScores


@dataclass(frozen=True)
class PreparedRun:
    """A run that is ready to be trained. `checkpoint` is empty unless the run is resumed.

    With `fold`, the run is one of cross-validation, and the fold's images replace the dataset's splits.
    """

    plan: Plan
    dataset: Dataset
    network: Network
    state: RunState
    checkpoint: dict[str, Tensor] = field(default_factory=dict)
    fold: Fold | None = None


class TrainedRun(NamedTuple):
    plan: Plan
    """The plan, with the thresholds that validation chose."""
    scores: RunScores
    findings: list[Finding]


def select_fold(dataset: Dataset, fold: Fold) -> Dataset:
    return replace(dataset, splits={"train": fold.train, "val": fold.val}, test=fold.test, buffer=fold.buffer)


def train_run(world: World, run: PreparedRun, folder: Path, started: float) -> TrainedRun:
    """Train as rank 0. After its last run, rank 0 must call `end_runs`."""
    if world.size > 1:
        records = _list_records(run.dataset)
        world.broadcast((run.plan, folder, run.state, run.checkpoint, records, run.dataset.test, run.fold))
        world.barrier()
    return _train(world, run, folder, started)


def end_runs(world: World) -> None:
    world.broadcast(None)


def train_on_other_rank(world: World) -> None:
    """Train the runs that rank 0 has prepared. They share one dataset. The initial weights come from rank 0 too."""
    dataset = None
    while (job := world.broadcast()) is not None:
        plan, folder, state, checkpoint, expected_records, test, fold = job
        dataset = dataset or open_dataset(plan.data, task=plan.task, history=plan.history)
        if differing := sorted(expected_records ^ _list_records(dataset)):
            cause = f"is not the same for process {world.rank} as for the first ({differing[0]})"
            raise InputError(cause, "Give every machine the same data, at the same path.", dataset.root)
        world.barrier()
        run = PreparedRun(plan, replace(dataset, test=test), build_plan_network(plan), state, checkpoint, fold)
        _train(world, run, folder, time.monotonic())


def _train(world: World, run: PreparedRun, folder: Path, started: float) -> TrainedRun:
    dataset = run.dataset if run.fold is None else select_fold(run.dataset, run.fold)
    trainer = Trainer(world, run.plan, dataset, run.network, folder, run.state, started, is_fold=run.fold is not None)
    if run.checkpoint:
        trainer.restore(run.checkpoint)
    scores = trainer.train()
    return TrainedRun(trainer.plan, scores, trainer.findings)


def _list_records(dataset: Dataset) -> set[str]:
    return {f"{split}: {record.name}" for split, records in dataset.splits.items() for record in records}
