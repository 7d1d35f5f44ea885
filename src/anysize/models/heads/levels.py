"""Selecting and joining the feature maps that a per-pixel head reads."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from anysize.models.layers import resize_like
from anysize.models.parts import FeatureSpec

Level = int | tuple[int, ...]
"""A feature map's index, from the finest (0) or the coarsest (-1). Several are concatenated at the first's size."""


def get_channels(spec: FeatureSpec, level: Level) -> list[int]:
    levels = (level,) if isinstance(level, int) else level
    count = len(spec.channels)
    if not levels or any(not -count <= index < count for index in levels):
        raise ValueError(f"it selects the feature maps {list(levels)}, but they are numbered from 0 to {count - 1}")
    return [spec.channels[index] for index in levels]


def choose_levels(spec: FeatureSpec, levels: tuple[int, ...] | None, count: int = 4) -> tuple[int, ...]:
    """Return `levels`, or by default the coarsest `count`."""
    return tuple(range(len(spec.channels)))[-count:] if levels is None else levels


def select_level(features: list[Tensor], level: Level, align_corners: bool) -> Tensor:
    if isinstance(level, int):
        return features[level]
    return torch.cat([resize_like(features[index], features[level[0]], align_corners) for index in level], dim=1)


def fuse(block: nn.Sequential, maps: Iterable[Tensor], like: Tensor, align_corners: bool) -> Tensor:
    """Apply `block` to the concatenation of `maps`, each resized to `like`, one map at a time to save memory."""
    conv, norm, activation = block
    total, start = None, 0
    for feature in maps:
        weight = conv.get_parameter("weight")[:, start : start + feature.shape[1]]
        # The predictor may have replaced this layer's `_conv_forward` by a faster convolution.
        term = conv._conv_forward(resize_like(feature, like, align_corners), weight, None)  # type: ignore[operator]
        total = term if total is None else total.add_(term)
        start += feature.shape[1]
    return activation(norm(total))
