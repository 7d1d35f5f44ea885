"""Keypoints that belong to objects: beside each heatmap, the head predicts the offset to the point's object.

For K heatmaps, the channels are their K logits, then K offsets in x, then K in y. An offset leads to the mean of the
object's points. Each name has its own, so a wing that lies over another animal's head still points to its owner.
Peaks are located as without grouping, and are grouped after the whole image is searched, so tiles cut no object.
"""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from anysize.geometry import Size, Transform, Window
from anysize.methods.grouping import Votes, group_votes
from anysize.methods.heatmaps import (
    INITIAL_LOGIT,
    MIN_SCORE,
    Heatmaps,
    HeatmapTargets,
    KeypointPrediction,
    effective_sigma,
    sample_gaussians,
)
from anysize.methods.peaks import Peaks
from anysize.methods.settings import KeypointSettings
from anysize.models.network import Network
from anysize.models.settings import LossSettings
from anysize.ops.fields import DerivedField, Field, ResizedField, StoredField, require_finite
from anysize.structures import Labels, Schema
from anysize.structures.keypoints import UNLABELLED
from anysize.tiling.blend import TiledField
from anysize.tiling.sweep import Sweep

_UNITS_PER_OBJECT = 4
"""The head's unit of length is the typical object's size divided by this, so that offsets are about 1."""
_OFFSET_WEIGHT = 0.25
_QUADRATIC_BELOW = 0.1


def split_outputs(outputs: Tensor, settings: KeypointSettings) -> tuple[Tensor, Tensor]:
    """Split a head's outputs (N, 3K, h, w) into the heatmaps' logits, and offsets (N, 2K, h, w) in input pixels."""
    count = outputs.shape[1] // 3
    # All of a head's channels start at the bias that suits heatmaps.
    offsets = (outputs[:, count:].float() - INITIAL_LOGIT) * (settings.object_size / _UNITS_PER_OBJECT)
    return outputs[:, :count].float(), offsets


class PoseTargets(NamedTuple):
    """One sample's heatmap targets, and those of its P points inside the input, in the pixels of the input."""

    heatmaps: HeatmapTargets
    positions: Tensor
    """(P, 2) float32 as (x, y)."""
    channels: Tensor
    offsets: Tensor
    """(P, 2) float32, from each point to the mean of its object's points."""

    @classmethod
    def of(cls, labels: Labels, settings: KeypointSettings) -> "PoseTargets":
        assert labels.keypoints is not None
        points = labels.keypoints[(labels.keypoints.channels >= 0) & (labels.keypoints.visibility != UNLABELLED)]
        _, rows, counts = np.unique(points.objects, return_inverse=True, return_counts=True)
        centres = np.column_stack([np.bincount(rows, axis) / counts for axis in points.positions.T])
        kept = points.present
        return cls(
            HeatmapTargets.of(labels, settings.sigma),
            torch.from_numpy(points.positions[kept]).float(),
            torch.from_numpy(points.channels[kept]),
            torch.from_numpy((centres[rows] - points.positions)[kept]).float(),
        )

    def sum_errors(self, offsets: Tensor, stride: int, unit: float) -> Tensor:
        """Return the sum over points of the error of `offsets` (2K, h, w), averaged over the cells of each peak."""
        size, sigma = offsets.shape[1:], effective_sigma(self.heatmaps.sigma, stride) / 1.5
        cell_height, cell_width = (full / side for full, side in zip(self.heatmaps.valid.shape, size, strict=True))
        rows, y_weights = sample_gaussians(self.positions[:, 1] / cell_height, sigma / cell_height, size[0])
        columns, x_weights = sample_gaussians(self.positions[:, 0] / cell_width, sigma / cell_width, size[1])
        weights = (y_weights[:, :, None] * x_weights[:, None, :]).flatten(1)
        cells = (self.channels[:, None, None] * size[0] + rows[:, :, None]) * size[1] + columns[:, None, :]
        predicted = offsets.reshape(2, -1).index_select(1, cells.flatten()).view(2, *weights.shape)
        expected = self.offsets.T[:, :, None].expand_as(predicted)
        # Between two points of one name, an absolute error favours the nearer one's offset, and not their mean.
        errors = F.smooth_l1_loss(predicted / unit, expected / unit, reduction="none", beta=_QUADRATIC_BELOW).sum(0)
        # A large object allows a large error.
        scales = (self.offsets.norm(dim=1) / unit).clamp(min=1)
        return ((errors * weights).sum(1) / weights.sum(1) / scales).sum()


class PoseTile(DerivedField):
    """A tile's heatmaps, with its offsets (2K, h, w). They stay at the head's stride, since only peaks need them."""

    def __init__(self, heatmaps: Tensor, offsets: Tensor, size: Size) -> None:
        super().__init__(ResizedField(StoredField(heatmaps), size))
        self._offsets, self._top, self._cells = offsets, 0, np.array(offsets.shape[:0:-1])

    @property
    def memory_bytes(self) -> int:
        return self.inner.memory_bytes + self._offsets.numel() * self._offsets.element_size()

    def read(self, window: Window) -> Tensor:
        return self.inner.read(window)

    def below(self, top: int) -> Field:
        trimmed = copy(self)
        trimmed.inner = self.inner.below(top)
        if (first_row := int(top * self._cells[1] // self.size[0])) > self._top:
            trimmed._offsets, trimmed._top = self._offsets[:, first_row - self._top :].clone(), first_row
        return trimmed

    def read_offsets(self, pixels: np.ndarray, channels: np.ndarray) -> np.ndarray:
        """Return the offsets (N, 2) of `channels` at `pixels` (N, 2), both as (x, y)."""
        columns, rows = ((pixels + 0.5) * self._cells / self.size[::-1]).astype(np.int64).T
        planes = np.column_stack([channels, channels + len(self._offsets) // 2])
        indices = (planes, rows[:, None] - self._top, columns[:, None])
        offsets = self._offsets[tuple(torch.from_numpy(index).to(self._offsets.device) for index in indices)]
        require_finite(offsets, "offsets")
        return offsets.cpu().numpy()


def _blend_offsets(tiled: TiledField, pixels: np.ndarray, channels: np.ndarray) -> np.ndarray:
    """Return the offsets (N, 2) at `pixels` (N, 2) of the grid, with the weights that blend the heatmaps."""
    (left, top), (right, bottom) = pixels.min(axis=0).tolist(), (pixels.max(axis=0) + 1).tolist()
    total, grid = np.zeros(pixels.shape), tiled.grid
    for (row, column), tile in tiled.load_tiles(Window.between(top, left, bottom, right)).items():
        assert isinstance(tile, PoseTile)
        span, window = grid.span(row, column), grid.window(row, column)
        inside = ((pixels >= (span.left, span.top)) & (pixels < (span.right, span.bottom))).all(axis=1)
        in_tile = pixels[inside] - (window.left, window.top)
        weights = grid.rows.weights[row, in_tile[:, 1]] * grid.columns.weights[column, in_tile[:, 0]]
        total[inside] += weights[:, None] * tile.read_offsets(in_tile, channels[inside])
    return total


class Poses(Heatmaps):
    """Suits several objects in an image, such as animals, that each have several points."""

    def channels(self, schema: Schema) -> int:
        return 3 * super().channels(schema)

    def targets(self, labels: Sequence[Labels]) -> list[PoseTargets]:
        return [PoseTargets.of(sample, self.settings) for sample in labels]

    def _compute_losses(
        self, outputs: Tensor, targets: list[PoseTargets], stride: int, settings: LossSettings
    ) -> dict[str, Tensor]:
        logits, offsets = split_outputs(outputs, self.settings)
        unit = self.settings.object_size / _UNITS_PER_OBJECT
        errors = [sample.sum_errors(planes, stride, unit) for sample, planes in zip(targets, offsets, strict=True)]
        losses = super()._compute_losses(logits, [sample.heatmaps for sample in targets], stride, settings)
        return losses | {"offsets": _OFFSET_WEIGHT * torch.stack(errors).mean() / logits.shape[1]}

    def decode(self, network: Network, tiles: Tensor) -> list[Field]:
        logits, offsets = split_outputs(network.head(network.features(tiles), tiles), self.settings)
        pairs = zip(logits.sigmoid().contiguous(), offsets, strict=True)
        return [PoseTile(*pair, (tiles.shape[2], tiles.shape[3])) for pair in pairs]

    @property
    def _prediction_class(self) -> type[KeypointPrediction]:
        return PosePrediction


class PosePrediction(KeypointPrediction):
    """Its peaks have `objects`. A peak that belongs to no object, or to a very weak one, is dropped."""

    def peaks(self, min_score: float, region: Window | None = None) -> Peaks:
        if self.one_object:
            return super().peaks(min_score, region)
        # Weak peaks take part whatever the threshold, so that the threshold does not change the groups.
        peaks = super().peaks(min(min_score, MIN_SCORE), region)
        objects = np.full(len(peaks), -1)
        for channels, point_count in self.names.list_kinds():
            rows = np.flatnonzero(np.isin(peaks.channels, channels))
            found = np.zeros(len(rows), np.int64)
            if len(rows) and not self.is_unique[channels].all():
                found = group_votes(self._list_votes(peaks[rows]))
                strengths = np.bincount(found + 1, peaks.scores[rows])[found + 1]
                found[strengths < self.settings.min_object_score * point_count] = -1
            objects[rows] = np.where(found < 0, -1, found + objects.max(initial=-1) + 1)
        grouped = replace(peaks, objects=objects, offsets=None)[objects >= 0]
        return grouped.filter_by_score(min_score).renumber_objects()

    def _list_votes(self, peaks: Peaks) -> Votes:
        assert peaks.offsets is not None
        positions = Transform.identity(self.image.size).resize(self._search.size).to_canvas(peaks.positions)
        sizes = np.maximum(2 * np.linalg.norm(peaks.offsets, axis=1), self.settings.object_size)
        return Votes(positions + peaks.offsets, sizes, peaks.channels, peaks.scores)

    def _complete_peaks(self, peaks: Peaks, sweep: Sweep, window: Window) -> Peaks:
        """Add the mean of the views' offsets, in the sweep's pixels."""
        # A fitted position may lie just beyond the window, where tiles may have been released.
        positions = np.clip(
            peaks.positions, (window.left + 0.5, window.top + 0.5), np.subtract((window.right, window.bottom), 0.5)
        )
        total = np.zeros((len(peaks), 2))
        for view, tiled in zip(self._views, sweep.tiled, strict=True):
            transform = view.transform_to(sweep.size)
            pixels = transform.to_source(positions).astype(np.int64)
            channels = np.array(self._mirrored_channels)[peaks.channels] if view.mirrored else peaks.channels
            total += _blend_offsets(tiled, pixels, channels) @ transform.matrix[:2, :2].T
        return replace(peaks, offsets=total / len(self._views))
