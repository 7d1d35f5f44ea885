"""Which rules apply to each task."""

from collections.abc import Callable
from typing import NamedTuple

from anysize.data.dataset import Dataset
from anysize.plan.rules import instance, keypoints, nesting, semantic
from anysize.plan.rules.base import Choice, ComputeBudget, Context


class TaskRules(NamedTuple):
    heads: tuple[str, ...]
    choose_scale: Callable[[Dataset, ComputeBudget], Choice]
    choose_model: Callable[..., Choice]
    choose_settings: Callable[[Dataset, Context], dict[str, Choice]]


def _choose_semantic_model(dataset: Dataset, scale: float, *, pretrained: bool, means: ComputeBudget) -> Choice:
    if not pretrained:
        return Choice("unet-plain", "from scratch, a small network learns most in a given time")
    return semantic.choose_head(dataset, scale, means)


TASK_RULES = {
    "semantic": TaskRules(
        ("unet", "fpn", "linear", "upernet", "fcn", "psp", "deeplabv3", "deeplabv3plus", "mask2former", "own"),
        semantic.choose_scale,
        _choose_semantic_model,
        semantic.choose_settings,
    ),
    "instance": TaskRules(
        ("maskrcnn", "mask2former"),
        lambda dataset, _: instance.choose_scale(dataset),
        instance.choose_model,
        lambda dataset, context: instance.choose_settings(dataset, context) | nesting.choose_settings(dataset),
    ),
    "keypoints": TaskRules(
        ("unet", "fpn", "linear", "own"),
        lambda dataset, _: keypoints.choose_scale(dataset),
        keypoints.choose_model,
        keypoints.choose_settings,
    ),
}
