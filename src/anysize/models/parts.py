"""What backbones, necks and heads promise each other.

A part's constructor takes what is derived (bands, a `FeatureSpec`, the class count) by position, and its options
by keyword only. The options, with their defaults filled in, are the part's section of a plan.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn

from anysize.geometry import Size
from anysize.models.settings import LossSettings
from anysize.ops.fields import Field
from anysize.structures.objects import Objects


@dataclass(frozen=True)
class FeatureSpec:
    """The feature maps that a backbone or neck gives, finest first. Heads size themselves from it."""

    channels: tuple[int, ...]
    strides: tuple[int, ...]
    multiple: int
    """On inputs whose sides are multiples of this, every feature cell covers exactly `stride` pixels."""
    minimum: int = 1
    """Any input with sides of at least this runs, multiple or not."""
    bands: int = 3
    """Of the input image."""


class ObjectLimit(NamedTuple):
    """What bounds the objects that a head finds in one input."""

    most: int
    crowded: int
    """With this many confident objects or more, others may have been lost."""
    can_rise: bool
    """Whether the head has `with_higher_limits`."""


class Backbone(nn.Module, ABC):
    """Built as `cls(bands, **options)`."""

    spec: FeatureSpec

    @abstractmethod
    def forward(self, images: Tensor) -> list[Tensor]:
        """Normalised images (N, C, H, W) to feature maps (N, channels[i], about H / strides[i], ...)."""

    @abstractmethod
    def load_pretrained(self, source: str) -> None:
        """Load weights from a hub repository or a local file, adapting the stem to the band count."""

    @abstractmethod
    def set_checkpointing(self, enabled: bool) -> None:
        """Recompute activations in the backward pass, to train in less memory."""

    @abstractmethod
    def layer_depths(self) -> dict[str, int]:
        """For layer-wise decay: how many layers below the head each parameter lies (the top layer is 1)."""


class Neck(nn.Module, ABC):
    """Built as `cls(backbone.spec, **options)`."""

    spec: FeatureSpec

    @abstractmethod
    def forward(self, features: list[Tensor], images: Tensor | None = None) -> list[Tensor]:
        """The backbone's maps, and the images that they are of, to the maps that `spec` describes."""


class Head(nn.Module, ABC):
    """Built as `cls(spec, classes, **options)`. It sees the network's input, and never an original size.

    A head gives `fields`, `objects` or both. `Task.heads` lists those that give what a task needs.
    """

    align_corners: bool = False
    """How its scores are to be resized."""
    gives_logits: bool = True
    """False where scores are non-negative, and become probabilities by division by their sum."""

    def fields(self, features: list[Tensor], images: Tensor) -> list[Field]:
        """For each of the images (N, C, H, W), its class scores as a field of size (H, W)."""
        raise NotImplementedError(f"{type(self).__name__} gives no scores for each pixel")

    def objects(self, features: list[Tensor], images: Tensor) -> list[Objects]:
        """For each of the images (N, C, H, W), its objects with their scores, in its own pixels."""
        raise NotImplementedError(f"{type(self).__name__} finds no objects")

    def object_limit(self, size: Size) -> ObjectLimit | None:
        """For an input of `size`. None: there is no limit."""
        return None

    def with_higher_limits(self, factor: int) -> "Head":
        """A head on the same weights that gives up to `factor` times as many objects."""
        raise NotImplementedError(f"the limits of {type(self).__name__} are fixed")

    @abstractmethod
    def losses(self, features: list[Tensor], images: Tensor, labels: Any, settings: LossSettings) -> dict[str, Tensor]:
        """Named float32 scalars to be summed; the same names on every batch.

        `labels` is what `Task.targets` gives. For classes it is (N, H, W) int64, IGNORE where nothing is to be
        learnt. For objects it is a list of `InstanceTargets`, one for each image.
        """
