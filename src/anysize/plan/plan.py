"""The plan, which contains every setting of a model, and its summary for users."""

from collections.abc import Collection
from typing import Any, Self

from pydantic import Field, model_validator

from anysize.data.augment import AugmentSettings
from anysize.data.history import ImageHistory
from anysize.formats.settings import DataSettings
from anysize.methods.settings import InstanceSettings, KeypointSettings, SemanticSettings
from anysize.models.settings import ModelSettings, find_misfit_lists
from anysize.plan.keys import flatten_keys
from anysize.plan.settings import InferenceSettings, TrainSettings
from anysize.settings import Settings
from anysize.structures import InputSpec, Schema
from anysize.tasks import Task, get_task
from anysize.tiling.regions import find_background

FORMAT_VERSION = 2
SUMMARY_KEYS = (
    "model.name",
    "model.pretrained",
    "train.start_from",
    "data.resize.short_side",
    "data.scale",
    "augment.crop",
    "train.batch",
    "train.minutes",
    "train.steps",
    "train.epochs",
)
"""The settings that a terminal shows. Reports show all of `list_main_settings`."""
_MAIN_KEYS = (*SUMMARY_KEYS, "train.lr", "inference.tile")
_SIZE_KEYS = ("augment.crop", "inference.tile", "train.cache.size")


class Plan(Settings):
    """All settings, immutable and with nothing left to choose. A plan and its weights make a model."""

    format_version: int = FORMAT_VERSION
    task: str
    labels: Schema
    input: InputSpec
    data: DataSettings = DataSettings()
    model: ModelSettings
    augment: AugmentSettings = AugmentSettings()
    train: TrainSettings = TrainSettings()
    inference: InferenceSettings = InferenceSettings()
    semantic: SemanticSettings | None = None
    instance: InstanceSettings | None = None
    keypoints: KeypointSettings | None = None
    """Only the section of the plan's task may be present."""
    automatic: tuple[str, ...] = ()
    """The dotted keys whose values the planner chose. Only these may be adjusted later without asking the user."""
    reasons: dict[str, str] = Field(default_factory=dict)
    """A sentence for each automatic key that tells users why it has its value. No behaviour depends on it."""
    notes: tuple[str, ...] = ()
    """Remarks for the user, such as what was changed or left out of another project's config."""
    history: ImageHistory | None = None
    """The images that the weights have seen. It is stored with the weights, and not in plan.yaml. None: unknown."""

    def is_automatic(self, key: str) -> bool:
        """Whether the planner, and not the user or a config, chose the value of the dotted `key`."""
        return key in self.automatic

    def mark_as_user_set(self, keys: Collection[str]) -> Self:
        """Return a copy in which the dotted `keys` are no longer automatic and have no reasons."""
        automatic = tuple(key for key in self.automatic if key not in keys)
        reasons = {key: reason for key, reason in self.reasons.items() if key not in keys}
        return self.model_copy(update={"automatic": automatic, "reasons": reasons})

    def get_task(self) -> Task:
        """Return the plan's task, configured by the section that has the task's name."""
        return get_task(self.task, getattr(self, self.task, None), self.model.head.get("kind"))

    @model_validator(mode="after")
    def _check_task_sections(self) -> Self:
        for name in ("semantic", "instance", "keypoints"):
            if name != self.task and getattr(self, name) is not None:
                raise ValueError(f"{name}.* does not apply to the task '{self.task}'")
        return self

    @model_validator(mode="after")
    def _check_threshold_has_background(self) -> Self:
        if self.semantic is not None and self.semantic.threshold is not None and find_background(self.labels) is None:
            raise ValueError("semantic.threshold separates the background from the rest, but no class is background")
        return self

    @model_validator(mode="after")
    def _check_loss(self) -> Self:
        loss, classes = self.model.loss, len(self.labels.classes)
        if misfits := find_misfit_lists(dict(loss), classes):
            key, length = misfits.popitem()
            raise ValueError(f"model.loss.{key} has {length} entries for {classes} classes")
        if not loss.is_plain and (self.task != "semantic" or self.model.head.get("kind") == "mask2former"):
            keys = "focal, tversky, lovasz, sigmoid and hard_pixels"
            raise ValueError(f"model.loss.{keys} apply only to semantic heads that classify each pixel")
        return self

    @model_validator(mode="after")
    def _check_filters_get_bytes(self) -> Self:
        has_bytes = self.input.dtype == "uint8" and self.input.normalisation == "fixed"
        if (self.input.filters or self.augment.needs_bytes) and not has_bytes:
            raise ValueError("gamma and CLAHE need 8-bit images and input.normalisation=fixed")
        return self

    @model_validator(mode="after")
    def _check_cache_is_frozen(self) -> Self:
        if self.train.cache is not None and self.train.backbone_lr:
            raise ValueError("only a frozen backbone can be cached; set train.backbone_lr=0, or train.cache=null")
        return self


def list_main_settings(plan: Plan) -> list[list[str]]:
    """Return rows of (key, value, reason) for the most important settings and for all automatic ones."""
    values = flatten_keys(plan.model_dump(mode="json"))
    keys = [key for key in dict.fromkeys([*_MAIN_KEYS, *plan.automatic]) if values.get(key) is not None]
    return [[key, _format_value(values[key], key), plan.reasons.get(key, "")] for key in keys]


def _format_value(value: Any, key: str = "") -> str:
    if key in _SIZE_KEYS:
        return f"{value[0]}x{value[1]} (HxW)"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{name}: {_format_value(item)}" for name, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(_format_value, value)) + "]"
    return f"{value:g}" if isinstance(value, float) else str(value)
