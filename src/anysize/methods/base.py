"""The contract of a method: how labels become a loss, and network outputs a prediction."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from anysize.models.network import Network
from anysize.models.parts import Head
from anysize.structures import Labels, Schema
from anysize.structures.raster import Raster
from anysize.tiling.view import View


class Method(ABC):
    """One way to solve a task, such as a class for each pixel or a heatmap for each keypoint."""

    def channels(self, schema: Schema) -> int:
        """How many outputs the head must have."""
        return len(schema.classes)

    @abstractmethod
    def targets(self, labels: Sequence[Labels]) -> Any:
        """The labels of a batch of samples as `losses` takes them: tensors, in lists or named tuples if need be."""

    def losses(
        self, network: Network, images: Tensor, targets: Any, cached: list[Tensor] | None = None
    ) -> dict[str, Tensor]:
        """Named scalars to be summed, for images (N, C, H, W). `cached` stands in for a frozen backbone's maps."""
        return network.losses(images, targets, cached)

    @abstractmethod
    def decode(self, network: Network, tiles: Tensor) -> list[Any]:
        """What `merge` needs of each of the tiles (N, C, H, W), which may be padded right and below."""

    @abstractmethod
    def merge(self, image: Raster, views: Sequence[View], head: Head, schema: Schema) -> Any:
        """A prediction in the image's own coordinates, computed when it is scored, written or collected."""
