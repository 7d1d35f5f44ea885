"""The interface of a method: how labels become a loss, and how network outputs become a prediction."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from anysize.geometry import Size
from anysize.models.network import Network
from anysize.models.parts import Head
from anysize.structures import Labels, Schema
from anysize.structures.raster import Raster
from anysize.tiling.sweep import TileCost
from anysize.tiling.view import View, ViewGrid


class Prediction(ABC):
    """A lazy prediction in the coordinates of `image`. The network runs each time that a result is requested.

    Writers and scorers read it piece by piece, through the methods of its subclass.
    """

    def __init__(self, image: Raster, views: Sequence[View], schema: Schema) -> None:
        self.image, self.schema, self._views = image, schema, views

    @abstractmethod
    def to_labels(self) -> Labels:
        """Predict the whole image, and return the result in memory."""


class Method(ABC):
    """One way to solve a task, such as a class for each pixel or a heatmap for each keypoint."""

    result_bytes = 0
    """The memory for each pixel of the image when a result is returned whole, not counting scores."""

    @abstractmethod
    def channels(self, schema: Schema) -> int:
        """Return how many outputs the head must have."""

    @abstractmethod
    def targets(self, labels: Sequence[Labels]) -> Any:
        """Convert the labels of a batch of samples to tensors for `losses`, in lists or named tuples if need be."""

    def losses(
        self, network: Network, images: Tensor, targets: Any, cached: list[Tensor] | None = None
    ) -> dict[str, Tensor]:
        """Return the named losses to sum for images (N, C, H, W). `cached` replaces a frozen backbone's features."""
        return network.losses(images, targets, cached)

    @abstractmethod
    def decode(self, network: Network, tiles: Tensor) -> list[Any]:
        """Run tiles (N, C, H, W), which may be padded right and below, and return what `merge` needs of each."""

    @abstractmethod
    def merge(self, image: Raster, views: Sequence[View], head: Head, schema: Schema) -> Prediction:
        """Return the prediction that joins the tiles of all views. No tile is run yet."""

    @abstractmethod
    def merge_bytes(
        self, size: Size, views: Sequence[ViewGrid], head: Head, schema: Schema, tile: TileCost | None, scores: bool
    ) -> int:
        """Return the minimum `View.max_bytes` for an image of `size`, with or without reading its dense `scores`.

        `tile` is given if `decode` returns fields. The points or objects that are found are counted separately.
        """
