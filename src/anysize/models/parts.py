"""The base classes of backbones, necks and heads.

A part's constructor takes derived values (the band count, a `FeatureSpec`, the class count) by position, and its
options by keyword only. The options, with their defaults filled in, are the part's section of a plan.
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
    """Describes the feature maps of a backbone or neck, finest first, like detectron2's `ShapeSpec`."""

    channels: tuple[int, ...]
    strides: tuple[int, ...]
    multiple: int
    """If the input's sides are multiples of this, every feature cell covers exactly `stride` pixels."""
    minimum: int = 1
    """The shortest side that an input may have. It need not be a multiple."""
    bands: int = 3
    """The number of channels of the input image."""

    def find_level(self, min_stride: float) -> int:
        """Return the index of the finest map whose stride is at least `min_stride`, or else of the coarsest."""
        return min(sum(stride < min_stride for stride in self.strides), len(self.strides) - 1)


class ObjectLimit(NamedTuple):
    """The limit on how many objects a head finds in one input."""

    max_objects: int
    crowded_count: int
    """If at least this many confident objects are found, the limit may have cut off others."""
    can_rise: bool
    """Whether the head implements `with_higher_limits`."""


class Backbone(nn.Module, ABC):
    """Computes feature maps from images. It is built as `cls(bands, **options)`."""

    spec: FeatureSpec

    @abstractmethod
    def forward(self, images: Tensor) -> list[Tensor]:
        """Map normalised images (N, C, H, W) to maps of about (N, channels[i], H / strides[i], W / strides[i])."""

    @abstractmethod
    def load_pretrained(self, source: str) -> None:
        """Load weights from a hub repository or a local file, adapting the stem to the band count."""

    @abstractmethod
    def set_checkpointing(self, enabled: bool) -> None:
        """Recompute activations in the backward pass, to train in less memory."""

    @abstractmethod
    def layer_depths(self) -> dict[str, int]:
        """Return each parameter's depth below the head, for layer-wise learning rate decay. The top layer is 1."""


class Neck(nn.Module, ABC):
    """Transforms a backbone's feature maps for the head. It is built as `cls(backbone.spec, **options)`."""

    spec: FeatureSpec

    @abstractmethod
    def forward(self, features: list[Tensor], images: Tensor | None = None) -> list[Tensor]:
        """Map the backbone's output on `images` to the feature maps that `spec` describes."""


class Head(nn.Module, ABC):
    """Predicts from feature maps. It is built as `cls(spec, classes, **options)`.

    A head implements `fields`, `objects` or both. It sees the network's input, and never an image's original size.
    """

    align_corners: bool = False
    """The `align_corners` with which its scores are resized."""
    gives_logits: bool = True
    """If false, the scores are non-negative, and dividing them by their sum gives probabilities."""

    def fields(self, features: list[Tensor], images: Tensor) -> list[Field]:
        """Return the class scores of each of the images (N, C, H, W), as a lazily computed field of size (H, W)."""
        raise NotImplementedError(f"{type(self).__name__} does not predict per-pixel scores")

    def objects(self, features: list[Tensor], images: Tensor) -> list[Objects]:
        """Return the scored objects in each of the images (N, C, H, W), in that input's pixels."""
        raise NotImplementedError(f"{type(self).__name__} does not predict objects")

    def object_limit(self, size: Size) -> ObjectLimit | None:
        """Return the limit for an input of `size`, or None if there is none."""
        return None

    def with_higher_limits(self, factor: int) -> "Head":
        """Return a head that shares these weights and finds up to `factor` times as many objects."""
        raise NotImplementedError(f"the limits of {type(self).__name__} are fixed")

    def dry_run(self, features: list[Tensor], images: Tensor, settings: LossSettings) -> list[Tensor]:
        """Compute what `losses` does for crowded labels, but with no shape that depends on values.

        The planner runs this on the meta device, to count the memory and the operations of a training step.
        """
        return features

    @abstractmethod
    def losses(self, features: list[Tensor], images: Tensor, labels: Any, settings: LossSettings) -> dict[str, Tensor]:
        """Return float32 scalars to be summed, with the same names on every batch.

        `labels` comes from `Method.targets`. For semantic masks it is (N, H, W) int16, with IGNORE on unlabelled
        pixels. For objects it is a list with the `InstanceTargets` of each image.
        """
