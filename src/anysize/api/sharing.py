"""The other processes of `evaluate` and `predict`."""

from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from anysize.api.loading import is_onnx, open_model
from anysize.cluster.group import Group
from anysize.data.dataset import Dataset
from anysize.data.open import open_for_evaluation
from anysize.errors import InputError
from anysize.formats.settings import DataSettings
from anysize.inference.assistant import Assistant
from anysize.inference.predictor import Predictor, place
from anysize.models.custom import CustomBackbone, use_module
from anysize.models.network import Network
from anysize.plan.files import network_for
from anysize.plan.plan import Plan


class Reading(NamedTuple):
    """Which labelled data is scored."""

    data: DataSettings
    split: str | None
    trained_on: str | None

    def open(self, plan: Plan) -> Dataset:
        return open_for_evaluation(
            self.data, plan.labels, plan.input, self.split, trained_on=self.trained_on, task=plan.task
        )


def follow(group: Group, network: Network) -> Any:
    """Work for the leader, and return its result. `network` is the one that this process's caller has."""
    with use_module(network.backbone.wrapped if isinstance(network.backbone, CustomBackbone) else None):
        return group.follow()


def hire_assistants(group: Group, predictor: Predictor, source: Path, reading: Reading | None = None) -> None:
    """Give the followers the leader's model, which came from `source`, as it is now."""
    if group.size == 1:
        return
    if isinstance(backbone := predictor.network.backbone, CustomBackbone) and group.seat.has_children:
        cause = f"the processes that `devices` starts do not have the code of your {backbone.name}"
        raise InputError(cause, "Start your script with torchrun or srun, so that each process builds the module.")
    weights = source if is_onnx(source) else predictor.network.state_dict()
    group.hire(ModelAssistant, predictor.plan, weights, str(predictor.device), reading)


class ModelAssistant(Assistant):
    def __init__(
        self, group: Group, plan: Plan, weights: dict[str, Tensor] | Path, device_name: str, reading: Reading | None
    ) -> None:
        if isinstance(weights, Path):
            network = open_model(weights)[1]
        else:
            network = network_for(plan)
            network.load_state_dict(weights)
        device = group.device(device_name)
        predictor = Predictor(plan, place(network.eval(), device), device, processes=group.seat.devices)
        super().__init__(group, predictor, reading and reading.open(plan))
