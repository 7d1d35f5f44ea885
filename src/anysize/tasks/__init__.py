"""The table of tasks. Other packages look up task differences here instead of comparing task names."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from anysize.errors import InputError, suggest
from anysize.methods.base import Method
from anysize.methods.flows import Flows
from anysize.methods.heatmaps import Heatmaps
from anysize.methods.objects import ObjectDetection
from anysize.methods.pixels import PixelClasses
from anysize.methods.poses import Poses
from anysize.methods.settings import InstanceSettings, KeypointSettings, SemanticSettings
from anysize.metrics.instance import InstanceScorer
from anysize.metrics.keypoints import KeypointScorer
from anysize.metrics.scorer import Scorer
from anysize.metrics.semantic_scorer import SemanticScorer
from anysize.models.registry import HEADS
from anysize.structures import Schema
from anysize.structures.traits import INSTANCE, KEYPOINTS, SEMANTIC
from anysize.tasks import instance, keypoints, semantic
from anysize.tasks.instance_result import InstanceResult
from anysize.tasks.writer import Outputs, Writer


@dataclass(frozen=True, kw_only=True)
class Task:
    """How one kind of label is learnt, scored and written."""

    name: str
    score_name: str
    """The name of the primary metric."""
    unit: str
    """The things that are labelled, in the plural. The dataset's statistics count these for each class."""
    settings: Any = None
    """The task's section of the plan, if it has one."""
    method_class: Callable[..., Method]
    dense_method_class: Callable[..., Method] | None = None
    """The method for a head that gives values at each pixel, if `method_class` needs one that detects objects."""
    scorer_class: type[Scorer]
    writer_class: type[Writer]
    collect: Callable[..., Any]
    """`collect(prediction, scores=...)` builds the result that `Model.predict` returns."""
    get_data_settings: Callable[[Schema], dict[str, Any]]
    """Returns the `data` settings that describe how the labels were read, which `check --save` writes."""

    @property
    def method(self) -> Method:
        return self.method_class() if self.settings is None else self.method_class(self.settings)

    def scorer(self, schema: Schema, *, calibrate: bool, **options: Any) -> Scorer:
        return self.scorer_class(schema, self.settings, calibrate=calibrate, **options)

    def writer(self, schema: Schema, outputs: Outputs) -> Writer:
        return self.writer_class(schema, self.settings, outputs)


TASKS = {
    SEMANTIC.name: Task(
        name=SEMANTIC.name,
        score_name="mIoU",
        unit="pixels",
        settings=SemanticSettings(),
        method_class=PixelClasses,
        scorer_class=SemanticScorer,
        writer_class=semantic.SemanticWriter,
        collect=semantic.SemanticResult.from_prediction,
        get_data_settings=semantic.get_data_settings,
    ),
    INSTANCE.name: Task(
        name=INSTANCE.name,
        score_name="mask AP",
        unit="objects",
        settings=InstanceSettings(),
        method_class=ObjectDetection,
        dense_method_class=Flows,
        scorer_class=InstanceScorer,
        writer_class=instance.InstanceWriter,
        collect=InstanceResult.from_prediction,
        get_data_settings=instance.get_data_settings,
    ),
    KEYPOINTS.name: Task(
        name=KEYPOINTS.name,
        score_name="weighted AP",
        unit="points",
        settings=KeypointSettings(),
        method_class=lambda settings: Poses(settings) if settings.grouped else Heatmaps(settings),
        scorer_class=KeypointScorer,
        writer_class=keypoints.KeypointWriter,
        collect=keypoints.KeypointResult.from_prediction,
        get_data_settings=keypoints.get_data_settings,
    ),
}


def get_task(name: str, settings: Any = None, head: str | None = None) -> Task:
    """Return the task of this name, with the given section of a plan, and the method for the given kind of head."""
    if name not in TASKS:
        raise InputError(f"there is no task '{name}'", suggest(name, TASKS))
    task = TASKS[name] if settings is None else replace(TASKS[name], settings=settings)
    if task.dense_method_class is not None and head in HEADS and not HEADS[head].detects_objects:
        return replace(task, method_class=task.dense_method_class)
    return task
