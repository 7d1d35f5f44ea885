"""Keypoint detection by Gaussian heatmaps: their targets and loss, and the search for peaks across tiles."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from anysize.data.warp import warp_image
from anysize.errors import InputError
from anysize.geometry import Size, Transform, Window
from anysize.methods.base import Method, Prediction
from anysize.methods.peaks import Peaks, find_local_maxima, fit_radius, refine_peaks
from anysize.methods.settings import KeypointSettings
from anysize.models.heads.dense import DenseHead
from anysize.models.network import Network
from anysize.models.parts import Head
from anysize.models.settings import LossSettings
from anysize.ops.devices import make_constant
from anysize.ops.fields import Field, ResizedField, StoredField, require_finite
from anysize.structures import Labels, Schema
from anysize.structures.keypoints import UNLABELLED
from anysize.structures.raster import Raster
from anysize.tiling.sweep import Sweep, SweepSchedule, TileCost
from anysize.tiling.view import View, ViewGrid

V = TypeVar("V", bound=ViewGrid)

INITIAL_LOGIT = -5.0
"""The heatmaps start near zero, as nearly all target pixels are."""
MIN_SCORE = 0.03
"""Lower peaks are not scored or grouped, unless the threshold is lower still."""
_GAUSSIAN_RADIUS_SIGMAS = 4
_ALWAYS_SUPERVISED_ABOVE = 0.02
"""A cell with a higher target is near a labelled point, so it is supervised even if an unlabelled one may be there."""
_PEAK_WEIGHT = 10
"""Peaks are a thousandth of the pixels. Without extra weight, a short run learns only the background."""
_MAX_PLATEAU_RADIUS = 32
"""Blocks overlap by at least this, so that a flat peak of this radius fits in the block that contains its centre."""
_EXTRA_PEAKS = 8
"""This many peaks beyond a channel's limit are refined, since some prove to be duplicates or outside the image."""


class HeatmapTargets(NamedTuple):
    """One sample's points, in the pixels of the network's input, with centres at +0.5."""

    positions: Tensor
    """(N, 2) float32 as (x, y). Some may lie outside the input."""
    channels: Tensor
    """(N,) int64."""
    unlabelled: list[tuple[int, list[float]]]
    """For each unlabelled point, its channel and the (left, top, right, bottom) in which it may be."""
    valid: Tensor
    """(H, W) bool, false on padding and nodata."""
    sigma: float

    @classmethod
    def of(cls, labels: Labels, sigma: float) -> "HeatmapTargets":
        assert labels.keypoints is not None
        points = labels.keypoints[labels.keypoints.channels >= 0]
        labelled, unlabelled = points[points.visibility != UNLABELLED], points[points.visibility == UNLABELLED]
        return cls(
            torch.from_numpy(labelled.positions).float(),
            torch.from_numpy(labelled.channels),
            list(zip(unlabelled.channels.tolist(), unlabelled.regions.tolist(), strict=True)),
            torch.from_numpy(labels.labelled_mask()),
            sigma,
        )

    def draw(self, channels: int, size: Size, stride: int) -> tuple[Tensor, Tensor]:
        """Return target heatmaps (channels, *size) that span the input, and a bool loss mask of the same shape."""
        cell_height, cell_width = (full / side for full, side in zip(self.valid.shape, size, strict=True))
        sigma = effective_sigma(self.sigma, stride)
        rows, y_values = sample_gaussians(self.positions[:, 1] / cell_height, sigma / cell_height, size[0])
        columns, x_values = sample_gaussians(self.positions[:, 0] / cell_width, sigma / cell_width, size[1])
        # Flat indices (N, P, P) of the cells around each point. Where Gaussians overlap, the higher value is kept.
        cells = (self.channels[:, None, None] * size[0] + rows[:, :, None]) * size[1] + columns[:, None, :]
        heat = self.positions.new_zeros(channels * size[0] * size[1])
        gaussians = y_values[:, :, None] * x_values[:, None, :]
        heat.scatter_reduce_(0, cells.flatten(), gaussians.flatten(), "amax")
        heat = heat.view(channels, *size)
        supervised = torch.ones_like(heat, dtype=torch.bool)
        for channel, (left, top, right, bottom) in self.unlabelled:
            in_rows, in_columns = _slice_cells(top, bottom, cell_height), _slice_cells(left, right, cell_width)
            supervised[channel, in_rows, in_columns].fill_(False)
        valid = F.adaptive_max_pool2d(self.valid[None].float(), size) > 0
        return heat, (supervised | (heat > _ALWAYS_SUPERVISED_ABOVE)) & valid


def heatmap_loss(logits: Tensor, targets: Sequence[HeatmapTargets], stride: int, settings: LossSettings) -> Tensor:
    """Return the binary cross-entropy of logits (N, K, h, w) minus the targets' entropy, so a perfect fit gives 0."""
    drawn = [sample.draw(logits.shape[1], (logits.shape[2], logits.shape[3]), stride) for sample in targets]
    heat, loss_mask = (torch.stack(parts) for parts in zip(*drawn, strict=True))
    weights = (1 + _PEAK_WEIGHT * heat) * loss_mask * settings.cross_entropy
    if settings.class_weights is not None:
        weights *= make_constant(settings.class_weights, heat)[:, None, None]
    entropy = torch.special.entr(heat) + torch.special.entr(1 - heat)
    excess = F.binary_cross_entropy_with_logits(logits.float(), heat, reduction="none") - entropy
    # Dividing by the area of a peak, not by the count of pixels, keeps gradients well above fp16's smallest number.
    peak_area = 2 * math.pi * (effective_sigma(targets[0].sigma, stride) / stride) ** 2
    return (excess * weights).sum() / (_PEAK_WEIGHT * peak_area * len(targets) * logits.shape[1])


class Heatmaps(Method):
    """The head gives a heatmap for each keypoint name or group of names, and its peaks are the points."""

    def __init__(self, settings: KeypointSettings) -> None:
        self.settings = settings

    def channels(self, schema: Schema) -> int:
        assert schema.keypoints is not None
        return len(schema.keypoints.channels)

    def targets(self, labels: Sequence[Labels]) -> list[Any]:
        return [HeatmapTargets.of(sample, self.settings.sigma) for sample in labels]

    def losses(
        self, network: Network, images: Tensor, targets: list[Any], cached: list[Tensor] | None = None
    ) -> dict[str, Tensor]:
        features = network.features(images, cached)
        heads = {"": network.head} | {f"auxiliary{index}.": head for index, head in enumerate(network.auxiliary)}
        losses: dict[str, Tensor] = {}
        for prefix, head in heads.items():
            assert isinstance(head, DenseHead)
            terms = self._compute_losses(head(features, images), targets, head.stride, network.loss)
            losses |= {prefix + name: head.loss_weight * loss for name, loss in terms.items()}
        return losses

    def _compute_losses(
        self, outputs: Tensor, targets: list[Any], stride: int, settings: LossSettings
    ) -> dict[str, Tensor]:
        return {"heatmaps": heatmap_loss(outputs, targets, stride, settings)}

    def decode(self, network: Network, tiles: Tensor) -> list[Field]:
        # The sigmoid comes before upsampling, because upsampled logits would always peak at the centre of a cell.
        heatmaps = network.head(network.features(tiles), tiles).float().sigmoid().contiguous()
        return [ResizedField(StoredField(tile), (tiles.shape[2], tiles.shape[3])) for tile in heatmaps]

    def merge(self, image: Raster, views: Sequence[View], head: Head, schema: Schema) -> "KeypointPrediction":
        assert isinstance(head, DenseHead)
        if head.classifier.out_channels != self.channels(schema):
            raise InputError("keypoints.grouped cannot be changed after training", "Leave that setting out.")
        return self._prediction_class(image, _select_usable(views, schema), head, schema, self.settings)

    @property
    def _prediction_class(self) -> type["KeypointPrediction"]:
        return KeypointPrediction

    def merge_bytes(
        self, size: Size, views: Sequence[ViewGrid], head: Head, schema: Schema, tile: TileCost | None, scores: bool
    ) -> int:
        assert tile is not None
        views = _select_usable(views, schema)
        search = _PeakSearch.of(views, head, self.settings)
        for_peaks = SweepSchedule(views, search.size, tile, search.margin).min_bytes()
        return max(for_peaks, SweepSchedule(views, size, tile, full_width=True).min_bytes() if scores else 0)


class _PeakSearch(NamedTuple):
    """The image size at which peaks are searched, and the distances that apply at that size."""

    size: Size
    sigma: float
    separation: int
    margin: int
    """How far beyond each block the search reads."""

    @classmethod
    def of(cls, views: Sequence[ViewGrid], head: Head, settings: KeypointSettings) -> "_PeakSearch":
        assert isinstance(head, DenseHead)
        # At the size of the median view, peaks have the width that the network was trained on.
        size = sorted(view.size for view in views)[len(views) // 2]
        sigma = effective_sigma(settings.sigma, head.stride)
        separation = settings.separation or max(round(sigma), 1)
        return cls(size, sigma, separation, max(separation + fit_radius(sigma), _MAX_PLATEAU_RADIUS))


class KeypointPrediction(Prediction):
    """An image's blended heatmaps, which are computed when `peaks` or `heatmaps` is called."""

    def __init__(
        self, image: Raster, views: Sequence[View], head: Head, schema: Schema, settings: KeypointSettings
    ) -> None:
        super().__init__(image, views, schema)
        assert schema.keypoints is not None
        self.names, self.settings = schema.keypoints, settings
        self.one_object = settings.has_one_object(self.names)
        self._search = _PeakSearch.of(views, head, settings)
        self._mirrored_channels = self.names.mirrored_channels()
        self._max_peaks = np.full(len(self.names.channels), settings.max_points or np.inf)
        if self.one_object:
            self._max_peaks = np.minimum(self._max_peaks, self.names.count_per_channel().max(axis=0))
        self.is_unique = settings.find_unique_channels(self.names)
        self._max_peaks[self.is_unique] = 1

    def to_labels(self) -> Labels:
        """Return the points that reach the score threshold, in the order of `peaks`."""
        return Labels(objects=self.peaks(self.settings.effective_threshold).to_objects(self.names, self.one_object))

    def peaks(self, min_score: float, region: Window | None = None) -> Peaks:
        """Return the peaks in `region`, or in the image, in image coordinates, sorted as by `Peaks.concatenate`."""
        search, region = self._search, region or Window.of(self.image.size)
        transform = Transform.identity(self.image.size).resize(search.size)
        found = Peaks.concatenate(list(self._search_blocks(transform, region, min_score)))
        # A point on the border may be placed just beyond it. A peak further out belongs to something out of view.
        tolerance, ends = max(search.sigma / 2, 1), np.array(search.size[::-1])
        found = found[((found.positions > -tolerance) & (found.positions < ends + tolerance)).all(axis=1)]
        found = found.suppress_neighbours(search.separation)
        positions = transform.to_source(found.positions) + self.settings.calibrated_shift
        # Within these limits, coordinates are not negative once 0.5 is subtracted, and round to a pixel of the image.
        positions = np.clip(positions, 0.5, np.array(self.image.size[::-1]) - 0.01)
        found = replace(found, positions=positions)[_is_inside(positions, region)]
        return found[found.ranks() < self._max_peaks[found.channels]]

    def heatmaps(self) -> Iterator[tuple[Window, np.ndarray]]:
        """Yield blocks of the image with their heatmaps, (K, h, w) float32 from 0 to 1, or NaN on nodata."""
        sweep = Sweep(self._views, self.image.size)
        for window in sweep.windows(Window.of(sweep.size)):
            heat = self._average_views(sweep, window)
            if self.image.may_have_nodata:
                heat = np.where(self.image.valid(self.image.read(window)), heat, np.float32(math.nan))
            yield window, heat

    def _search_blocks(self, transform: Transform, region: Window, min_score: float) -> Iterator[Peaks]:
        """Yield the peaks of each block that has any, on the canvas of `transform`."""
        sweep, margin = Sweep(self._views, self._search.size), self._search.margin
        searched = transform.inverse().crop(region).source_window()
        result_bytes = done = 0
        for block in (block for panel in sweep.panels(searched, margin=margin) for block in panel.blocks):
            window = block.grow(margin).intersect(Window.of(sweep.size))
            heat = self._average_views(sweep, window)
            if self.image.may_have_nodata:
                heat = heat * warp_image(self.image, transform.crop(window))[1]
            found = Peaks.concatenate(
                [self._find_maxima(plane, k, min_score, window, block) for k, plane in enumerate(heat)]
            )
            positions = refine_peaks(heat, found.channels, found.positions, self._search.sigma)
            found = replace(found, positions=positions + np.array([window.left, window.top]))
            result_bytes, done = result_bytes + found.nbytes, done + block.area
            self._views[0].check_results(result_bytes, done / searched.area)
            if len(found):
                yield self._complete_peaks(found, sweep, window)

    def _complete_peaks(self, peaks: Peaks, sweep: Sweep, window: Window) -> Peaks:
        """Add what else a method reads at the peaks of `window`, while its tiles are in memory."""
        return peaks

    def _average_views(self, sweep: Sweep, window: Window) -> np.ndarray:
        # In a mirrored view, the left ear is found in the right ear's heatmap.
        orders = (self._mirrored_channels if view.mirrored else slice(None) for view in self._views)
        heatmaps = (field.read(window)[order] for field, order in zip(sweep.fields, orders, strict=True))
        with torch.no_grad():
            total = reduce(torch.add, heatmaps)
        require_finite(total)
        return (total if len(self._views) == 1 else total / len(self._views)).contiguous().cpu().numpy()

    def _find_maxima(self, plane: np.ndarray, channel: int, min_score: float, window: Window, block: Window) -> Peaks:
        """Return the maxima of `plane` that are in `block`, relative to `window`, which the plane covers."""
        maxima, scores = find_local_maxima(plane, self._search.separation, min_score)
        kept = np.flatnonzero(_is_inside(maxima, block.relative_to(window)))
        count = int(min(self._max_peaks[channel] + _EXTRA_PEAKS, len(kept)))
        kept = kept[np.argsort(-scores[kept], kind="stable")][:count]
        return Peaks(maxima[kept], np.full(count, channel), scores[kept])


def _select_usable(views: Sequence[V], schema: Schema) -> list[V]:
    """Leave out the mirrored views if their heatmaps cannot be mapped back."""
    assert schema.keypoints is not None
    can_mirror = schema.keypoints.mirrored_channels() is not None
    return [view for view in views if can_mirror or not view.mirrored]


def effective_sigma(sigma: float, stride: int) -> float:
    """A narrower Gaussian would fall between the cells of the heatmap, and its centre could not be recovered."""
    return max(sigma, 0.75 * stride)


def sample_gaussians(centres: Tensor, sigma: float, length: int) -> tuple[Tensor, Tensor]:
    """Return the (N, P) cells near each centre on one axis, and the Gaussian's values there. All units are cells."""
    radius = math.ceil(min(_GAUSSIAN_RADIUS_SIGMAS * sigma, length))
    offsets = torch.arange(-radius, radius + 1, device=centres.device)
    cells = (centres.floor().long()[:, None] + offsets).clamp(0, length - 1)
    return cells, torch.exp(-0.5 * ((cells + 0.5 - centres[:, None]) / sigma) ** 2)


def _slice_cells(start: float, end: float, cell_size: float) -> slice:
    return slice(max(math.floor(start / cell_size), 0), max(math.ceil(end / cell_size), 0))


def _is_inside(positions: np.ndarray, window: Window) -> np.ndarray:
    x, y = positions.T
    return (window.left <= x) & (x < window.right) & (window.top <= y) & (y < window.bottom)
