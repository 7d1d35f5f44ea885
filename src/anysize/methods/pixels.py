"""From the tiles of an image's views to its labels, block by block."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from anysize.geometry import Window
from anysize.methods.base import Method
from anysize.models.network import Network
from anysize.models.parts import Head
from anysize.ops.fields import Field, best_class, require_finite
from anysize.structures import IGNORE, Labels, Schema
from anysize.structures.raster import Raster, blocks
from anysize.tiling.blend import MeanSoftmaxField
from anysize.tiling.schedule import TileCost
from anysize.tiling.sweep import Sweep
from anysize.tiling.view import View

_LABELS_AT_ONCE = 1 << 19
"""Scorers and writers make several wider copies of what they are given."""
_GAPS_SIDE = 512


@dataclass(frozen=True)
class Block:
    window: Window
    scores: Tensor
    """(K, h, w)."""
    labels: np.ndarray
    """(h, w) int16 class indices; IGNORE where the image has no data."""


class SemanticPrediction:
    """An image's blended class scores in its own coordinates. They are computed as `blocks` is iterated."""

    def __init__(self, image: Raster, views: Sequence[View], head: Head, schema: Schema) -> None:
        self.image, self.schema = image, schema
        self._sweep = Sweep(views, image.size, head.align_corners)
        fields = self._sweep.fields
        self._field = fields[0] if len(fields) == 1 else MeanSoftmaxField(fields)
        self.are_logits = head.gives_logits and len(fields) == 1

    def least_room(self, tile: TileCost | None, *, scores: bool) -> int:
        """The bytes that the views' `room` must have, for labels alone or for `scores` too."""
        assert tile is not None
        return self._sweep.least_room(tile, in_strips=scores)

    def blocks(self, region: Window | None = None) -> Iterator[Block]:
        """Cover `region`, or the image, with strips from top to bottom, in stripes from left to right."""
        for window in self._sweep.windows(region or Window.of(self.image.size)):
            scores = self._read(window)
            yield Block(window, scores, self._without_gaps(_checked(*best_class(scores)), window))

    def label_blocks(self, region: Window | None = None) -> Iterator[tuple[Window, np.ndarray]]:
        """The windows and labels of `blocks`, though cut elsewhere. Without scores, it is quicker and holds less."""
        for window, band, parts in self._sweep.panels(region or Window.of(self.image.size)):
            if window.left == band.left:
                labels = np.empty(band.size, np.int16)
            with torch.no_grad():
                for part in parts:
                    labels[part.relative_to(band).slices] = _checked(*self._field.best(part))
            self._without_gaps(labels[window.relative_to(band).slices], window)
            if window.right == band.right:
                rows = max(_LABELS_AT_ONCE // band.width, 1)
                for top in range(0, band.height, rows):
                    yield band._replace(top=band.top + top, height=rows).intersect(band), labels[top : top + rows]

    def _read(self, window: Window) -> Tensor:
        with torch.no_grad():
            return self._field.read(window)

    def _without_gaps(self, labels: np.ndarray, window: Window) -> np.ndarray:
        if self.image.may_have_gaps:
            for part in blocks(window, _GAPS_SIDE):
                labels[part.relative_to(window).slices][~self.image.valid(self.image.read(part))] = IGNORE
        return labels

    def probabilities(self, scores: Tensor) -> Tensor:
        """`shares` of a block's scores."""
        return shares(scores, self.are_logits)


def shares(scores: Tensor, are_logits: bool) -> Tensor:
    """Scores (K, h, w) as shares that sum to one at each pixel."""
    return scores.softmax(0) if are_logits else scores / scores.sum(0).clamp(min=1e-12)


def _checked(highest: Tensor, classes: Tensor) -> np.ndarray:
    require_finite(highest)
    return classes.to(torch.int16).cpu().numpy()


class PixelClasses(Method):
    """A score for each class at each pixel."""

    def targets(self, labels: Sequence[Labels]) -> Tensor:
        return torch.from_numpy(np.stack([sample.class_indices() for sample in labels])).long()

    def decode(self, network: Network, tiles: Tensor) -> list[Field]:
        return network.fields(tiles)

    def merge(self, image: Raster, views: Sequence[View], head: Head, schema: Schema) -> SemanticPrediction:
        return SemanticPrediction(image, views, head, schema)
