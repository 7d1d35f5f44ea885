"""Semantic segmentation by a score for each class at each pixel, blended across tiles and read block by block."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from anysize.geometry import Size, Window
from anysize.methods.base import Method, Prediction
from anysize.models.network import Network
from anysize.models.parts import Head
from anysize.ops.fields import Field, best_class, require_finite
from anysize.structures import IGNORE, Labels, Schema
from anysize.structures.raster import Raster, split_into_blocks
from anysize.tiling.blend import MeanSoftmaxField
from anysize.tiling.sweep import Sweep, SweepSchedule, TileCost
from anysize.tiling.view import View, ViewGrid

_MAX_LABEL_BLOCK_PIXELS = 1 << 19
"""Blocks of labels are small because scorers and writers make several copies of them in wider types."""
_NODATA_BLOCK_SIDE = 512


class PixelClasses(Method):
    """The head gives a score for each class at each pixel, and the highest score wins."""

    result_bytes = 6

    def channels(self, schema: Schema) -> int:
        return len(schema.classes)

    def targets(self, labels: Sequence[Labels]) -> Tensor:
        return torch.from_numpy(np.stack([sample.class_indices() for sample in labels]))

    def decode(self, network: Network, tiles: Tensor) -> list[Field]:
        return network.fields(tiles)

    def merge(self, image: Raster, views: Sequence[View], head: Head, schema: Schema) -> "SemanticPrediction":
        return SemanticPrediction(image, views, head, schema)

    def merge_bytes(
        self, size: Size, views: Sequence[ViewGrid], head: Head, schema: Schema, tile: TileCost | None, scores: bool
    ) -> int:
        assert tile is not None
        return SweepSchedule(views, size, tile, full_width=scores).min_bytes()


class ScoreBlock(NamedTuple):
    """The scores (K, h, w) in a window, and its (h, w) int16 class indices, which are IGNORE on nodata."""

    window: Window
    scores: Tensor
    labels: np.ndarray


class SemanticPrediction(Prediction):
    """An image's blended class scores, which are computed as the blocks are iterated."""

    def __init__(self, image: Raster, views: Sequence[View], head: Head, schema: Schema) -> None:
        super().__init__(image, views, schema)
        self._sweep = Sweep(views, image.size, head.align_corners)
        fields = self._sweep.fields
        self._field = fields[0] if len(fields) == 1 else MeanSoftmaxField(fields)
        self.are_logits = head.gives_logits and len(fields) == 1

    def to_labels(self) -> Labels:
        indices = np.empty(self.image.size, np.int16)
        for window, labels in self.label_blocks():
            indices[window.slices] = labels
        return Labels.of_indices(indices)

    def blocks(self, region: Window | None = None) -> Iterator[ScoreBlock]:
        """Cover `region`, or the image, with blocks from top to bottom, in stripes from left to right."""
        for window in self._sweep.windows(region or Window.of(self.image.size)):
            with torch.no_grad():
                scores = self._field.read(window)
            labels = _to_indices(*best_class(scores))
            self._ignore_nodata(labels, window)
            yield ScoreBlock(window, scores, labels)

    def label_blocks(self, region: Window | None = None) -> Iterator[tuple[Window, np.ndarray]]:
        """Yield windows with their class indices. This is faster than `blocks`, and needs less memory."""
        for window, section, parts in self._sweep.panels(region or Window.of(self.image.size)):
            if window.left == section.left:
                labels = np.empty(section.size, np.int16)
            with torch.no_grad():
                for part in parts:
                    labels[part.relative_to(section).slices] = _to_indices(*self._field.best(part))
            self._ignore_nodata(labels[window.relative_to(section).slices], window)
            if window.right == section.right:
                rows = max(_MAX_LABEL_BLOCK_PIXELS // section.width, 1)
                for top in range(0, section.height, rows):
                    block = section._replace(top=section.top + top, height=rows).intersect(section)
                    yield block, labels[top : top + rows]

    def probabilities(self, scores: Tensor) -> Tensor:
        return to_probabilities(scores, self.are_logits)

    def _ignore_nodata(self, labels: np.ndarray, window: Window) -> None:
        if self.image.may_have_nodata:
            for part in split_into_blocks(window, _NODATA_BLOCK_SIDE):
                valid = self.image.valid(self.image.read(part))
                labels[part.relative_to(window).slices][~valid] = IGNORE


def to_probabilities(scores: Tensor, are_logits: bool) -> Tensor:
    """Normalise scores (K, h, w) so that they sum to one at each pixel."""
    return scores.softmax(0) if are_logits else scores / scores.sum(0).clamp(min=1e-12)


def _to_indices(best_scores: Tensor, classes: Tensor) -> np.ndarray:
    require_finite(best_scores)
    return classes.to(torch.int16).cpu().numpy()
