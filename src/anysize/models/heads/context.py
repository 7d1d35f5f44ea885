"""What the heads that gather context share: choosing feature maps, pooling them, and fusing the results."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from anysize.models.layers import ConvNormAct, resize_like
from anysize.models.parts import FeatureSpec

Level = int | tuple[int, ...]
"""A feature map, counted from the finest (0) or the coarsest (-1); or several, joined at the size of the first."""


def channels_at(spec: FeatureSpec, level: Level) -> list[int]:
    levels, count = (level,) if isinstance(level, int) else level, len(spec.channels)
    if not levels or any(not -count <= index < count for index in levels):
        raise ValueError(f"it asks for the feature maps {list(levels)}, and there are those from 0 to {count - 1}")
    return [spec.channels[index] for index in levels]


def select(features: list[Tensor], level: Level, align_corners: bool) -> Tensor:
    if isinstance(level, int):
        return features[level]
    return torch.cat([resize_like(features[index], features[level[0]], align_corners) for index in level], dim=1)


def pooled_branch(inputs: int, width: int, cells: int) -> nn.Sequential:
    """Averages a map down to `cells` x `cells`, and projects that."""
    return nn.Sequential(nn.AdaptiveAvgPool2d(cells), ConvNormAct(inputs, width, 1))


def fuse(block: ConvNormAct, maps: Iterable[Tensor], like: Tensor, align_corners: bool) -> Tensor:
    """`block` on the concatenation of `maps`, each resized to `like`, without ever holding that concatenation."""
    conv, norm, activation = block
    total, start = None, 0
    for feature in maps:
        weight = conv.get_parameter("weight")[:, start : start + feature.shape[1]]
        # Through the layer, which the predictor may have swapped for a quicker one.
        term = conv._conv_forward(resize_like(feature, like, align_corners), weight, None)  # type: ignore[operator]
        total = term if total is None else total.add_(term)
        start += feature.shape[1]
    return activation(norm(total))


def pyramid_pooling(inputs: int, width: int, scales: Sequence[int]) -> tuple[nn.ModuleList, ConvNormAct]:
    """The branches and the bottleneck for `pool_pyramid`."""
    branches = nn.ModuleList(pooled_branch(inputs, width, cells) for cells in scales)
    return branches, ConvNormAct(inputs + len(scales) * width, width)


def pool_pyramid(feature: Tensor, branches: nn.ModuleList, bottleneck: ConvNormAct, align_corners: bool) -> Tensor:
    return fuse(bottleneck, [feature, *(branch(feature) for branch in branches)], feature, align_corners)
