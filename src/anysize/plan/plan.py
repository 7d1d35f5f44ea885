"""The settings of a model, whole."""

from collections.abc import Collection
from typing import Self

from pydantic import Field, model_validator

from anysize.data.augment_settings import AugmentSettings
from anysize.data.history import ImageHistory
from anysize.formats.settings import DataSettings
from anysize.methods.instance_settings import InstanceSettings
from anysize.methods.keypoint_settings import KeypointSettings
from anysize.models.settings import ModelSettings
from anysize.plan.inference_settings import InferenceSettings
from anysize.plan.train_settings import TrainSettings
from anysize.settings import Settings
from anysize.structures import InputSpec, Schema
from anysize.tasks import task_named
from anysize.tasks.base import Task

FORMAT_VERSION = 2


class Plan(Settings):
    """Frozen and fully resolved. A plan and its weights are a model."""

    format_version: int = FORMAT_VERSION
    task: str
    labels: Schema
    input: InputSpec
    data: DataSettings = DataSettings()
    model: ModelSettings
    augment: AugmentSettings = AugmentSettings()
    train: TrainSettings = TrainSettings()
    inference: InferenceSettings = InferenceSettings()
    instance: InstanceSettings | None = None
    keypoints: KeypointSettings | None = None
    """A task's own settings, where it is the plan's task."""
    automatic: tuple[str, ...] = ()
    """The dotted keys whose values the planner chose. Only these may be adjusted later without asking the user."""
    reasons: dict[str, str] = Field(default_factory=dict)
    """A sentence for each automatic key that tells users why it has its value. No behaviour depends on it."""
    notes: tuple[str, ...] = ()
    """What was mended or left out when the plan was made from another project's config."""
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

    def bound_task(self) -> Task:
        """The plan's task, with the section of its own name."""
        return task_named(self.task, getattr(self, self.task, None))

    @model_validator(mode="after")
    def _has_no_section_of_another_task(self) -> Self:
        for name in ("instance", "keypoints"):
            if name != self.task and getattr(self, name) is not None:
                raise ValueError(f"{name}.* does not apply to the task '{self.task}'")
        return self

    @model_validator(mode="after")
    def _has_a_weight_for_each_class(self) -> Self:
        weights, classes = self.model.loss.class_weights, len(self.labels.classes)
        if weights is not None and len(weights) != classes:
            raise ValueError(f"model.loss.class_weights has {len(weights)} entries for {classes} classes")
        return self

    @model_validator(mode="after")
    def _caches_only_what_is_frozen(self) -> Self:
        if self.train.cache is not None and self.train.backbone_lr:
            raise ValueError("only a frozen backbone can be cached; set train.backbone_lr=0, or train.cache=null")
        return self
