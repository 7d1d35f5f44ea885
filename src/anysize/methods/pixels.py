"""Semantic segmentation by a score for each class at each pixel, blended across tiles and read block by block."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from anysize.geometry import Size, Window
from anysize.io.disk_copy import ScratchRaster
from anysize.methods.base import Method, Prediction
from anysize.methods.settings import SemanticSettings
from anysize.models.network import Network
from anysize.models.parts import Head
from anysize.ops.fields import Field, best_class, require_finite
from anysize.structures import IGNORE, Labels, Schema
from anysize.structures.raster import Raster, split_into_blocks
from anysize.tiling.blend import MeanSoftmaxField
from anysize.tiling.regions import find_background, remove_small_regions
from anysize.tiling.sweep import Sweep, SweepSchedule, TileCost
from anysize.tiling.view import View, ViewGrid

_MAX_LABEL_BLOCK_PIXELS = 1 << 19
"""Blocks of labels are small because scorers and writers make several copies of them in wider types."""
_NODATA_BLOCK_SIDE = 512
_SAMPLED_ROWS, _MAX_SAMPLED_VALUES = 32, 1 << 19


class PixelClasses(Method):
    """The head gives a score for each class at each pixel, and the highest score wins."""

    result_bytes = 6

    def __init__(self, settings: SemanticSettings = SemanticSettings()) -> None:  # noqa: B008
        self.settings = settings

    def channels(self, schema: Schema) -> int:
        return len(schema.classes)

    def targets(self, labels: Sequence[Labels]) -> Tensor:
        return torch.from_numpy(np.stack([sample.class_indices() for sample in labels]))

    def decode(self, network: Network, tiles: Tensor) -> list[Field]:
        return network.fields(tiles)

    def merge(self, image: Raster, views: Sequence[View], head: Head, schema: Schema) -> "SemanticPrediction":
        return SemanticPrediction(image, views, head, schema, self.settings)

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

    def __init__(
        self, image: Raster, views: Sequence[View], head: Head, schema: Schema, settings: SemanticSettings
    ) -> None:
        super().__init__(image, views, schema)
        self.settings, self.area_scale = settings, views[0].area_scale
        self._sweep = Sweep(views, image.size, head.align_corners)
        fields = self._sweep.fields
        self._field = fields[0] if len(fields) == 1 else MeanSoftmaxField(fields)
        self.are_logits = head.gives_logits and len(fields) == 1
        self._doubts: list[int] | None = None

    def start_measuring_uncertainty(self) -> None:
        """Make `label_blocks` sample the probabilities on some rows of the image, which `uncertainty` then averages."""
        self._doubts = [0, 0]

    @property
    def uncertainty(self) -> float:
        """The share of the pixels that the probabilities expect to be wrong."""
        assert self._doubts is not None
        return self._doubts[0] / 1000 / max(self._doubts[1], 1)

    def _sample_doubts(self, block: Window) -> None:
        step = -(-self.image.size[0] // _SAMPLED_ROWS)
        rows = range(block.top + (step // 2 - block.top) % step, block.bottom, step)
        if self._doubts is None or not rows:
            return
        # One read is quicker than many, unless there are many classes.
        is_small = len(self.schema.classes) * block.area <= _MAX_SAMPLED_VALUES
        for top, bottom in [(rows[0], rows[-1])] if is_small else zip(rows, rows, strict=True):
            window = block._replace(top=top, height=bottom + 1 - top)
            with torch.no_grad():
                doubts = (1 - self.probabilities(self._field.read(window)[:, ::step]).amax(0)).cpu().numpy()
            if self.image.may_have_nodata:
                doubts = doubts[self.image.valid(self.image.read(window)[::step])]
            # Whole thousandths have the same sum however the image is divided into blocks.
            self._doubts[0] += int(np.rint(1000 * np.nan_to_num(doubts)).sum(dtype=np.float64))
            self._doubts[1] += doubts.size

    def to_labels(self) -> Labels:
        indices = np.empty(self.image.size, np.int16)
        for window, labels in self.label_blocks():
            indices[window.slices] = labels
        return Labels.of_indices(indices)

    def label_blocks(
        self, region: Window | None = None, on_scores: Callable[[ScoreBlock], None] | None = None
    ) -> Iterator[tuple[Window, np.ndarray]]:
        """Cover `region`, or the image, with blocks of class indices from top to bottom, in stripes from the left.

        `on_scores` is called with each block's scores. Without it, prediction is faster and needs less memory.
        """
        region = region or Window.of(self.image.size)
        counted = ScratchRaster(self.image.size, np.uint8) if self.settings.uses_hysteresis else None
        if on_scores is None:
            blocks = self.class_blocks(region, counted)
        else:
            blocks = self._label_by_scores(region, counted, on_scores)
        limit = self.settings.effective_min_area(self.area_scale)
        return remove_small_regions(blocks, self.image, region, self.schema, limit, counted)

    def score_blocks(self, region: Window) -> Iterator[ScoreBlock]:
        """Cover `region`, in any order, with blocks of scores whose labels are the likeliest classes."""
        for _, _, parts in self._sweep.panels(region):
            for window in parts:
                with torch.no_grad():
                    scores = self._field.read(window)
                labels = _to_indices(*best_class(scores))
                self._ignore_nodata(labels, window)
                yield ScoreBlock(window, scores, labels)

    def split_foreground(self, scores: Tensor) -> tuple[Tensor, np.ndarray]:
        """Return the probability (h, w) of all classes but the background, and the index of the likeliest of them."""
        background = find_background(self.schema)
        assert background is not None
        require_finite(scores)
        probability = 1 - self.probabilities(scores)[background]
        if len(scores) == 2:
            return probability, np.full(probability.shape, 1 - background, np.int16)
        ranked = scores.clone()
        ranked[background] = scores.min() - 1
        return probability, _to_indices(*best_class(ranked))

    def _classify(self, scores: Tensor, window: Window, counted: ScratchRaster | None) -> np.ndarray:
        """Return the class indices in a window, and mark in `counted` the pixels that reach the higher threshold."""
        if (threshold := self.settings.pixel_threshold) is None:
            return _to_indices(*best_class(scores))
        probability, labels = self.split_foreground(scores)
        if counted is not None:
            counted.write(window, probability.ge(self.settings.effective_threshold or 0).byte().cpu().numpy())
        labels[(probability < threshold).cpu().numpy()] = find_background(self.schema)
        return labels

    def _label_by_scores(
        self, region: Window, counted: ScratchRaster | None, on_scores: Callable[[ScoreBlock], None]
    ) -> Iterator[tuple[Window, np.ndarray]]:
        for window in self._sweep.windows(region):
            with torch.no_grad():
                scores = self._field.read(window)
            self._sample_doubts(window)
            labels = self._classify(scores, window, counted)
            self._ignore_nodata(labels, window)
            on_scores(ScoreBlock(window, scores, labels))
            yield window, labels

    def _read_classes(self, window: Window, counted: ScratchRaster | None) -> np.ndarray:
        if self.settings.effective_threshold is None:
            return _to_indices(*self._field.best(window))
        return self._classify(self._field.read(window), window, counted)

    def class_blocks(self, region: Window, counted: ScratchRaster | None = None) -> Iterator[tuple[Window, np.ndarray]]:
        """Yield what `label_blocks` does, but before any region is removed."""
        for window, section, parts in self._sweep.panels(region):
            if window.left == section.left:
                labels = np.empty(section.size, np.int16)
            with torch.no_grad():
                for part in parts:
                    labels[part.relative_to(section).slices] = self._read_classes(part, counted)
                    self._sample_doubts(part)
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
