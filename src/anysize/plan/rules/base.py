"""The draft that the rules write to, its order of precedence, and the rules' inputs."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

from anysize.data.augment import AugmentSettings
from anysize.data.dataset import Dataset
from anysize.formats.settings import DataSettings
from anysize.geometry import Size
from anysize.models.registry import get_family
from anysize.models.settings import ModelSettings
from anysize.ops.precision import DTYPES
from anysize.plan.hardware import measure_speed, measure_usable_bytes, pick_device, pick_precision
from anysize.plan.keys import BUDGETS, Section, flatten_keys, merge_settings, nest_keys, validate_settings
from anysize.plan.settings import TrainSettings

_DEFAULT_MINUTES = 10.0
_TWO_CORE_MINUTE = 60 * 120e9
_SMALL_FLOPS, _MEDIUM_FLOPS = 30 * _TWO_CORE_MINUTE, 180 * _TWO_CORE_MINUTE
_LARGE_STEP_FLOPS, _LARGE_FLOPS = 4e15, 30e15
_LARGE_GIGABYTES = 5.0
_GPU_EFFICIENCY, _MAX_GPU_GFLOPS = 0.4, 30_000
"""Training is assumed to reach this share of a GPU's matrix speed, up to where launching kernels limits it."""


class Level(IntEnum):
    """Where the value of a setting comes from. The higher level wins, whichever is given first."""

    UNSET = 0
    GENERAL = 1  # a default for any model and task
    MODEL = 2  # a default for one kind of model
    TASK = 3  # a default that follows from the task's labels
    SPECIAL_CASE = 4  # an exception for particular data or budgets, such as thin shapes in a short run
    DEVICE = 5  # what the memory and the speed of a GPU allow
    CONFIG = 6  # a plan file, or another project's config
    COMMAND_LINE = 7  # a flag or --set, or the same argument in Python


class Choice(NamedTuple):
    """An automatic value, with a full sentence that tells the user why it was chosen."""

    value: Any
    reason: str


Choices = dict[str, Choice]
"""Choices by dotted key, such as `train.lr`."""


class Draft:
    """The settings of a plan while it is being made. Each key has the value of the highest level that sets it."""

    def __init__(self, config: dict[str, Any], command_line: dict[str, Any]) -> None:
        self.requested = merge_settings(config, command_line)
        # A budget of None asks for the default budget, so it must not outrank that default.
        train = self.requested.get("train") or {}
        self.requested["train"] = {key: train[key] for key in train if key not in BUDGETS or train[key] is not None}
        self._levels = dict.fromkeys(flatten_keys(self.requested), Level.CONFIG)
        self._levels |= dict.fromkeys(flatten_keys(command_line).keys() & self._levels, Level.COMMAND_LINE)
        # If a config defines one of these sections, the keys that it omits keep their defaults and are not chosen.
        is_complete = {
            "augment.": "augment" in config,
            "model.loss.": "loss" in config.get("model", {}),
            "train.": "optimizer" in config.get("train", {}),
        }
        self.complete_sections = tuple(section for section in is_complete if is_complete[section])
        self.choices: Choices = {}
        self.notes: list[str] = []

    def get_level(self, key: str) -> Level:
        """Return the highest level that sets the dotted `key`, or any key below it."""
        levels = (level for other, level in self._levels.items() if other == key or other.startswith(f"{key}."))
        return max(levels, default=Level.UNSET)

    def choose(self, level: Level, choices: Choices, *, required: bool = False) -> None:
        """Apply each choice unless a higher level sets its key. Two rules of one level must not set the same key.

        In a section that a config describes completely, only the crop and `required` choices are applied.
        """
        for key, choice in choices.items():
            if key.startswith(self.complete_sections) and not required and key != "augment.crop":
                continue
            assert level != self.get_level(key), f"two rules set {key} at the level {level.name}"
            if level > self.get_level(key):
                self.choices[key], self._levels[key] = choice, level

    @property
    def chosen(self) -> dict[str, Any]:
        """The automatic values alone, nested as in plan.yaml."""
        return nest_keys({key: choice.value for key, choice in self.choices.items()})

    @property
    def settings(self) -> dict[str, Any]:
        """All values so far, nested as in plan.yaml and not yet validated."""
        return merge_settings(self.chosen, self.requested)

    def validate_section(self, name: str, section_type: type[Section]) -> Section:
        return validate_settings(section_type, self.settings.get(name, {}), name)

    @property
    def augment(self) -> AugmentSettings:
        """The augmentation so far. Rules read this and not their own choices, which the user may have overridden."""
        return self.validate_section("augment", AugmentSettings)

    def apply_to_model(self, model: ModelSettings) -> ModelSettings:
        """Return `model` with the options that the rules have chosen for its parts and its loss."""
        options = merge_settings(model.model_dump(), self.chosen.get("model", {}))
        return validate_settings(ModelSettings, options, "model")


@dataclass(frozen=True)
class ComputeBudget:
    """The hardware and the time that a run has."""

    device_type: str
    gigabytes: float
    """The memory that training may use on the device."""
    gflops: float | None
    """The measured speed of matrix products, on all devices together. It is None for a budget in steps or epochs."""
    minutes: float | None
    steps: int | None = None

    @property
    def on_gpu(self) -> bool:
        return self.device_type != "cpu"

    @property
    def flops(self) -> float | None:
        """The operations that the run has time for, if its budget is in minutes."""
        if self.gflops is None or self.minutes is None:
            return None
        gflops = min(_GPU_EFFICIENCY * self.gflops, _MAX_GPU_GFLOPS) if self.on_gpu else self.gflops
        return 1e9 * gflops * 60 * self.minutes

    @property
    def is_small(self) -> bool:
        """Whether it is as much work as two cores do in half an hour, or at most 5,000 steps on a CPU."""
        if self.flops is None:
            return not self.on_gpu and 0 < (self.steps or 0) <= 5000
        return self.flops <= _SMALL_FLOPS

    @property
    def is_medium_or_large(self) -> bool:
        """Whether it is enough to fine-tune a small transformer, as three hours on two cores are."""
        return self.on_gpu if self.flops is None else self.flops >= _MEDIUM_FLOPS

    @property
    def has_large_steps(self) -> bool:
        """Whether a GPU has time for the published sizes of crops and heads. Otherwise it gets a CPU's small ones."""
        return self.on_gpu and (self.flops is None or self.flops >= _LARGE_STEP_FLOPS)

    @property
    def is_large(self) -> bool:
        """Whether a GPU has the memory for the largest default models, and time for about 25,000 of their crops."""
        is_long = (self.steps or 0) >= 10_000 if self.flops is None else self.flops >= _LARGE_FLOPS
        return self.on_gpu and is_long and self.gigabytes >= _LARGE_GIGABYTES


def measure_budget(train: TrainSettings) -> ComputeBudget:
    """Measure the hardware. For a budget in steps or epochs nothing is timed, so that such a run is repeatable."""
    device = pick_device(train.device)
    minutes = None if train.steps or train.epochs else train.minutes or _DEFAULT_MINUTES
    gflops = None
    if minutes is not None and device.type == "cpu":
        gflops = measure_speed(device) * train.nodes
    elif minutes is not None:
        gflops = measure_speed(device, DTYPES[pick_precision(train.precision, device)]) * train.processes
    return ComputeBudget(device.type, measure_usable_bytes(device) / 1e9, gflops, minutes, train.steps)


@dataclass(frozen=True)
class TrainingSetup:
    """The inputs of the rules that run after the model and the working size have been chosen."""

    dataset: Dataset
    data: DataSettings
    model: ModelSettings
    """The model with the user's options, and without those that the rules choose."""
    budget: ComputeBudget
    requested: dict[str, Any]
    """What the user or a config has set, by dotted key. The values are not yet validated."""
    is_pretrained: bool
    is_foundation: bool
    """Whether the backbone is a pretrained foundation model under the detail neck."""
    is_frozen: bool
    """Whether the backbone is such a model, and is not trained."""
    is_short_run: bool
    """Whether the budget is small and the planner chose the model, so that the rules may remove stages from it."""

    @property
    def head(self) -> str:
        return str(self.model.head["kind"])

    @property
    def has_resnet(self) -> bool:
        return bool(self.model.backbone["kind"] == "resnet")

    @property
    def family(self) -> str:
        return get_family(self.model.backbone)

    @property
    def requests_tiling(self) -> bool:
        return "inference.tile" in self.requested or "inference.stride" in self.requested

    @property
    def working_sizes(self) -> list[Size]:
        """The (height, width) of each training image after rescaling."""
        return [self.data.working_size(record.rescaled_size) for record in self.dataset.splits["train"]]


class TaskRules(NamedTuple):
    """The rules of one task."""

    choose_scale: Callable[[Dataset, ComputeBudget], Choice]
    choose_model: Callable[[Draft, Dataset, float, ComputeBudget, bool], Choice]
    """Chooses a pretrained model. The float is the images' scale, and the bool allows a large backbone."""
    model_from_scratch: str
    choose_settings: Callable[[Draft, TrainingSetup], None]
    choose_size_for_model: Callable[[Dataset, ModelSettings], Choices] = lambda dataset, model: {}
    """Replaces the first choice of the scale, which was made before the model was known."""
