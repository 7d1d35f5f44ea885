"""The other processes of a run: setting them to work, and what they do."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torch import Tensor

from anysize.cluster.group import Group, JoinedGroup
from anysize.cluster.joining import joined
from anysize.cluster.seats import Seat
from anysize.data.dataset import Dataset
from anysize.data.open import open_dataset
from anysize.data.validation_split import keeping_sides
from anysize.errors import InputError
from anysize.inference.assistant import Assistant
from anysize.plan.files import network_for
from anysize.plan.plan import Plan
from anysize.progress import say
from anysize.training.run import read_checkpoint
from anysize.training.stepper import Stepper
from anysize.training.team import Team
from anysize.training.validation import validation_predictor


@contextmanager
def leading(plan: Plan, resumed: Path | None, group: Group | None = None, folder: Path | None = None) -> Iterator[Team]:
    """Lead `group`, or else processes that are started here, into `folder`. `resumed` has the state to start from."""
    train = plan.train
    if group is None or group.size < train.processes:
        Seat(devices=train.devices).device(train.device)  # too few GPUs are refused before anything is started
        with joined(train.devices, train.nodes) as started:
            with leading(plan, resumed, started, folder) as team:
                yield team
            started.finish(None)
        return
    if group.size > 1:
        say(f"Training in {group.size} processes" + (f" on {train.nodes} machines." if train.nodes > 1 else "."))
    group.hire(Trainee, plan, folder)
    team = Team.of(group, train.device)
    if resumed is not None and group.size > 1:
        group.order("restore", read_checkpoint(resumed)[0])
    yield team


def outline(dataset: Dataset) -> list[str]:
    """What must be the same on every machine for a sample's number to mean one sample."""
    return [f"{split}: {record.name}" for split, records in dataset.splits.items() for record in records]


class Trainee(Assistant):
    """Takes the leader's steps on batches of its own, and its share of each validation."""

    def __init__(self, group: JoinedGroup, plan: Plan, folder: Path | None) -> None:
        self._team = Team.of(group, plan.train.device)
        with keeping_sides(plan.history):
            dataset = open_dataset(plan.data, task=plan.task)
        network = network_for(plan)
        self._stepper = group.cleanup.enter_context(Stepper(plan, dataset, network, self._team, folder))
        super().__init__(group, validation_predictor(plan, network, self._team), dataset)

    def compare(self, expected: list[str]) -> None:
        if differing := sorted({*expected} ^ {*outline(self.dataset)}):
            cause = f"is not the same for process {self.group.rank} as for the first ({differing[0]})"
            raise InputError(cause, "Give every machine the same data, at the same path.", self.dataset.root)

    def restore(self, tensors: dict[str, Tensor]) -> None:
        self._stepper.update.restore(tensors)

    def take_weights(self) -> None:
        self._team.share_weights(self._stepper.update.modules())

    def prepare(self, seconds: float | None) -> None:
        self._stepper.prepare(seconds)

    def step(self, number: int, rate_factor: float, done: float) -> None:
        self._stepper.step(number, rate_factor, done)

    def set_to_predict(self) -> None:
        self._stepper.update.network.eval()
