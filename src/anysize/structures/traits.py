"""Which part of `Labels` each task uses. This is all that the formats and the dataset builder know of a task."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TaskTraits:
    """The labels that a task learns from."""

    name: str
    """The value of --task, for messages and plans."""
    class_masks: bool = False
    """Whether it uses a class for each pixel, in `Labels.semantic`."""
    object_masks: bool = False
    """Whether it uses a mask for each object, in `Labels.objects`."""
    keypoints: bool = False
    """Whether it uses the objects' keypoints."""

    @property
    def wants_masks(self) -> bool:
        return self.class_masks or self.object_masks


SEMANTIC = TaskTraits("semantic", class_masks=True)
INSTANCE = TaskTraits("instance", object_masks=True)
KEYPOINTS = TaskTraits("keypoints", keypoints=True)
TASK_TRAITS = {task.name: task for task in (SEMANTIC, INSTANCE, KEYPOINTS)}
