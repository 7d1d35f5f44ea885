"""Gaussian heatmaps as targets, drawn at the size of the logits, and their loss."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from anysize.geometry import Size
from anysize.models.settings import LossSettings
from anysize.structures.keypoints import UNLABELLED, Keypoints

_REACH = 4
"""In sigmas."""
_NEAR = 0.02
"""Where a target is above this, a labelled point is near, and is taught whatever else is unknown."""
_PEAK_WEIGHT = 10
"""Peaks are a thousandth of the pixels: unweighted, a short run learns little but the background."""


def drawn_sigma(sigma: float, stride: int) -> float:
    """A Gaussian narrower than this falls between the cells of a heatmap, and its place cannot be read back."""
    return max(sigma, 0.75 * stride)


class HeatmapTargets(NamedTuple):
    """One image's points, in the pixels of the network's input, with centres at +0.5."""

    positions: Tensor
    """(N, 2) float32 as (x, y). Some may lie outside the image."""
    channels: Tensor
    """(N,) int64."""
    unknown: list[tuple[int, list[float]]]
    """For each unlabelled point, its channel and the (left, top, right, bottom) in which it may be."""
    valid: Tensor
    """(H, W) bool."""
    sigma: float

    @classmethod
    def of(cls, points: Keypoints, sigma: float) -> "HeatmapTargets":
        """From points that have been through `within`."""
        points = points[points.channels >= 0]
        known, unknown = points[points.visibility != UNLABELLED], points[points.visibility == UNLABELLED]
        return cls(
            torch.from_numpy(known.positions).float(),
            torch.from_numpy(known.channels),
            list(zip(unknown.channels.tolist(), unknown.regions.tolist(), strict=True)),
            torch.as_tensor(points.valid),
            sigma,
        )

    def draw(self, channels: int, size: Size, stride: int) -> tuple[Tensor, Tensor]:
        """Heatmaps (channels, *size) that span the input, and as many bools for the cells that are taught."""
        steps = [full / side for full, side in zip(self.valid.shape, size, strict=True)]
        sigma = drawn_sigma(self.sigma, stride)
        rows, down = _profiles(self.positions[:, 1] / steps[0], sigma / steps[0], size[0])
        columns, across = _profiles(self.positions[:, 0] / steps[1], sigma / steps[1], size[1])
        cells = (self.channels[:, None, None] * size[0] + rows[:, :, None]) * size[1] + columns[:, None, :]
        heat = self.positions.new_zeros(channels * size[0] * size[1])
        heat.scatter_reduce_(0, cells.flatten(), (down[:, :, None] * across[:, None, :]).flatten(), "amax")
        heat = heat.view(channels, *size)
        taught = torch.ones_like(heat, dtype=torch.bool)
        for channel, (left, top, right, bottom) in self.unknown:
            taught[channel, _cells(top, bottom, steps[0]), _cells(left, right, steps[1])] = False
        shown = F.adaptive_max_pool2d(self.valid[None].float(), size) > 0
        return heat, (taught | (heat > _NEAR)) & shown


def _profiles(centres: Tensor, sigma: float, length: int) -> tuple[Tensor, Tensor]:
    """Along one axis, in cells: (N, P) cells near each centre, and the Gaussian there."""
    reach = math.ceil(min(_REACH * sigma, length))
    cells = (centres.floor().long()[:, None] + torch.arange(-reach, reach + 1).to(centres.device)).clamp(0, length - 1)
    return cells, torch.exp(-0.5 * ((cells + 0.5 - centres[:, None]) / sigma) ** 2)


def _cells(start: float, end: float, step: float) -> slice:
    return slice(max(math.floor(start / step), 0), max(math.ceil(end / step), 0))


def heatmap_loss(logits: Tensor, targets: Sequence[HeatmapTargets], stride: int, settings: LossSettings) -> Tensor:
    """Binary cross-entropy of logits (N, K, h, w), less the targets' own entropy, so that a perfect fit gives 0."""
    drawn = [image.draw(logits.shape[1], (logits.shape[2], logits.shape[3]), stride) for image in targets]
    heat, taught = (torch.stack(parts) for parts in zip(*drawn, strict=True))
    weights = (1 + _PEAK_WEIGHT * heat) * taught * settings.cross_entropy
    if settings.class_weights is not None:
        weights *= heat.new_tensor(settings.class_weights)[:, None, None]
    entropy = torch.special.entr(heat) + torch.special.entr(1 - heat)
    excess = F.binary_cross_entropy_with_logits(logits.float(), heat, reduction="none") - entropy
    # Dividing by the size of a peak, not by the count of pixels, keeps gradients well above fp16's smallest number.
    peak = 2 * math.pi * (drawn_sigma(targets[0].sigma, stride) / stride) ** 2
    return (excess * weights).sum() / (_PEAK_WEIGHT * peak * len(targets) * logits.shape[1])
