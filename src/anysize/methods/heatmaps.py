"""From the tiles of an image's views to its points, block by block."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce

import numpy as np
import torch
from torch import Tensor

from anysize.data.warp import warp_image
from anysize.geometry import Transform, Window
from anysize.methods.base import Method
from anysize.methods.heatmap_targets import HeatmapTargets, drawn_sigma, heatmap_loss
from anysize.methods.keypoint_settings import KeypointSettings
from anysize.methods.peaks import Peaks, fit_reach, refined, summits
from anysize.models.heads.dense import DenseHead
from anysize.models.network import Network
from anysize.models.parts import Head
from anysize.ops.fields import Field, ResizedField, StoredField, require_finite
from anysize.structures import Labels, Schema
from anysize.structures.raster import Raster
from anysize.tiling.schedule import TileCost
from anysize.tiling.sweep import Sweep
from anysize.tiling.view import View

_WIDEST_FLAT = 32
"""Blocks overlap by at least this, so that a flat top of this radius is whole in the block that holds its middle."""
_SPARE = 8
"""Peaks refined beyond a channel's limit, since some will prove to be outside the image or the same."""


class KeypointPrediction:
    """An image's blended heatmaps. Nothing is computed until its peaks or its blocks are asked for."""

    def __init__(
        self, image: Raster, views: Sequence[View], stride: int, schema: Schema, settings: KeypointSettings
    ) -> None:
        assert schema.keypoints is not None
        self.image, self.schema, self.names, self.settings = image, schema, schema.keypoints, settings
        self.one_object = settings.has_one_object(self.names)
        self._swap = self.names.mirrored_channels()
        self._views = [view for view in views if self._swap is not None or not view.mirrored]
        self._sigma = drawn_sigma(settings.sigma, stride)
        self._separation = settings.separation or max(round(self._sigma), 1)
        self._halo = max(self._separation + fit_reach(self._sigma), _WIDEST_FLAT)
        self._limits = np.full(len(schema.classes), settings.max_points or np.inf)
        if self.one_object:
            self._limits = np.minimum(self._limits, self._points_in_an_object())

    def _points_in_an_object(self) -> list[int]:
        kinds = [set(category.keypoints) for category in self.names.categories]
        return [max(len(kind.intersection(channel)) for kind in kinds) for channel in self.names.channels]

    def least_room(self, tile: TileCost | None, *, scores: bool) -> int:
        """The bytes that the views' `room` must have, for peaks alone or for heatmaps too."""
        assert tile is not None
        heatmaps = Sweep(self._views, self.image.size).least_room(tile, in_strips=True) if scores else 0
        return max(self._search().least_room(tile, margin=self._halo), heatmaps)

    def _search(self) -> Sweep:
        """Peaks are found at the size that the network saw: there they have the width that it was taught."""
        return Sweep(self._views, sorted(view.size for view in self._views)[len(self._views) // 2])

    def peaks(self, least: float, region: Window | None = None) -> Peaks:
        """The peaks of at least this score in `region`, or in the image, in the image's own coordinates."""
        sweep, halo = self._search(), self._halo
        frame = Transform.identity(self.image.size).resize(sweep.size)
        region = region or Window.of(self.image.size)
        searched = frame.inverse().crop(region).source_window()
        parts: list[Peaks] = []
        held = done = 0
        for block in (block for panel in sweep.panels(searched, margin=halo) for block in panel.blocks):
            window = Window(block.top - halo, block.left - halo, block.height + 2 * halo, block.width + 2 * halo)
            window = window.intersect(Window.of(sweep.size))
            heat = self._read(sweep, window)
            if self.image.may_have_gaps:
                heat = heat * warp_image(self.image, frame.crop(window))[1]
            found = Peaks.joined([self._peaks_in(plane, k, least, window, block) for k, plane in enumerate(heat)])
            if len(found):
                parts.append(found)
            held, done = held + found.nbytes, done + block.area
            self._views[0].count_results(held, done / searched.area)
        found = Peaks.joined(parts)
        del parts
        # A point on the border may be placed just beyond it. A peak further out is of something that is not in view.
        slack, ends = max(self._sigma / 2, 1), np.array(sweep.size[::-1])
        found = found[((found.positions > -slack) & (found.positions < ends + slack)).all(axis=1)]
        found = found.separated(self._separation)
        # Within these limits, coordinates are not negative once 0.5 is taken off, and round to a pixel of the image.
        positions = np.clip(frame.to_source(found.positions), 0.5, np.array(self.image.size[::-1]) - 0.01)
        found = replace(found, positions=positions)[_lie_in(positions, region)]
        return found[found.ranks() < self._limits[found.channels]]

    def heatmaps(self) -> Iterator[tuple[Window, np.ndarray]]:
        """Blocks of the image with their heatmaps (K, h, w), float32 from 0 to 1; NaN where the image has no data."""
        sweep = Sweep(self._views, self.image.size)
        for window in sweep.windows(Window.of(sweep.size)):
            heat = self._read(sweep, window)
            if self.image.may_have_gaps:
                heat = np.where(self.image.valid(self.image.read(window)), heat, np.float32(math.nan))
            yield window, heat

    def _read(self, sweep: Sweep, window: Window) -> np.ndarray:
        """The mean of the views. In a mirror, the left ear is found in the right ear's heatmap."""
        views = zip(self._views, sweep.fields, strict=True)
        with torch.no_grad():
            total = reduce(
                torch.add, (field.read(window)[self._swap if view.mirrored else ...] for view, field in views)
            )
        require_finite(total)
        return (total / len(self._views)).contiguous().cpu().numpy()

    def _peaks_in(self, plane: np.ndarray, channel: int, least: float, window: Window, block: Window) -> Peaks:
        """The peaks of `plane`, which covers `window`, whose tops lie in `block`."""
        starts, scores = summits(plane, self._separation, least)
        own = np.flatnonzero(_lie_in(starts, block.relative_to(window)))
        own = own[np.argsort(-scores[own], kind="stable")][: int(min(self._limits[channel] + _SPARE, len(own)))]
        positions = refined(plane, starts[own], self._sigma) + np.array([window.left, window.top])
        return Peaks(positions, np.full(len(own), channel), scores[own])


def _lie_in(positions: np.ndarray, window: Window) -> np.ndarray:
    x, y = positions.T
    return (window.left <= x) & (x < window.right) & (window.top <= y) & (y < window.bottom)


class Heatmaps(Method):
    """A Gaussian heatmap for each keypoint name, whose peaks are the points."""

    def __init__(self, settings: KeypointSettings) -> None:
        self.settings = settings

    def targets(self, labels: Sequence[Labels]) -> list[HeatmapTargets]:
        keypoints = [sample.keypoints for sample in labels if sample.keypoints is not None]
        return [HeatmapTargets.of(points, self.settings.sigma) for points in keypoints]

    def losses(
        self, network: Network, images: Tensor, targets: list[HeatmapTargets], cached: list[Tensor] | None = None
    ) -> dict[str, Tensor]:
        features = network.features(images, cached)
        heads = {"": network.head} | {f"auxiliary{index}.": head for index, head in enumerate(network.auxiliary)}
        losses = {}
        for prefix, head in heads.items():
            assert isinstance(head, DenseHead)
            loss = heatmap_loss(head(features, images), targets, head.stride, network.loss)
            losses[f"{prefix}heatmaps"] = head.loss_weight * loss
        return losses

    def decode(self, network: Network, tiles: Tensor) -> list[Field]:
        # Interpolated logits would peak on the cells' centres; interpolated heatmaps keep their middles.
        heatmaps = network.head(network.features(tiles), tiles).float().sigmoid().contiguous()
        return [ResizedField(StoredField(planes), (tiles.shape[2], tiles.shape[3])) for planes in heatmaps]

    def merge(self, image: Raster, views: Sequence[View], head: Head, schema: Schema) -> KeypointPrediction:
        assert isinstance(head, DenseHead)
        return KeypointPrediction(image, views, head.stride, schema, self.settings)
