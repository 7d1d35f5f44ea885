"""Necks that make a pyramid of the maps of a plain vision transformer, which all have one stride."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import torch.nn.functional as F
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn

from anysize.models.layers import BatchNorm
from anysize.models.parts import FeatureSpec, Neck


def _rescaled(spec: FeatureSpec, channels: Sequence[int], scales: Sequence[float]) -> FeatureSpec:
    """The spec of maps enlarged by `scales`. Shrinking rounds down, so it needs more than one cell to start from."""
    if len(spec.strides) != len(scales):
        raise ValueError(f"it takes {len(scales)} feature maps, and the backbone gives {len(spec.strides)}")
    strides = tuple(max(1, round(stride / scale)) for stride, scale in zip(spec.strides, scales, strict=True))
    multiple, minimum = math.lcm(spec.multiple, max(strides)), max(spec.minimum, *strides)
    return replace(spec, channels=tuple(channels), strides=strides, multiple=multiple, minimum=minimum)


class PyramidNeck(Neck):
    """Enlarges the first map `finest` times, and each of the others half as much as the one before."""

    def __init__(self, spec: FeatureSpec, *, finest: Literal[4, 2] = 4) -> None:
        super().__init__()
        if len(spec.channels) < 2:
            raise ValueError("a pyramid needs at least two feature maps")
        self.scales = [finest / 2**level for level in range(len(spec.channels))]
        self.spec = _rescaled(spec, spec.channels, self.scales)

        def doubling(scale: int) -> nn.Module:
            width = spec.channels[self.scales.index(scale)]
            return nn.ConvTranspose2d(width, width, 2, 2)

        if finest == 4:
            self.upsample_4x = nn.Sequential(doubling(4), BatchNorm(spec.channels[0]), nn.GELU(), doubling(4))
        self.upsample_2x = nn.Sequential(doubling(2))

    def forward(self, features: list[Tensor], images: Tensor | None = None) -> list[Tensor]:
        return [self._rescale(feature, scale) for feature, scale in zip(features, self.scales, strict=True)]

    def _rescale(self, feature: Tensor, scale: float) -> Tensor:
        if scale > 1:
            return self.upsample_4x(feature) if scale == 4 else self.upsample_2x(feature)
        return feature if scale == 1 else F.max_pool2d(feature, round(1 / scale))


class MultiLevelNeck(Neck):
    """Projects each map to `width`, resizes it by its scale and smooths it. A single map serves every scale."""

    def __init__(
        self, spec: FeatureSpec, *, width: PositiveInt = 256, scales: tuple[PositiveFloat, ...] = (4.0, 2.0, 1.0, 0.5)
    ) -> None:
        super().__init__()
        self.scales = scales
        self.repeats = len(scales) if len(spec.strides) == 1 else 1
        self.spec = _rescaled(replace(spec, strides=spec.strides * self.repeats), [width] * len(scales), scales)
        self.lateral_convs = nn.ModuleList(nn.Conv2d(channels, width, 1) for channels in spec.channels)
        self.convs = nn.ModuleList(nn.Conv2d(width, width, 3, padding=1) for _ in scales)

    def forward(self, features: list[Tensor], images: Tensor | None = None) -> list[Tensor]:
        laterals = [conv(feature) for conv, feature in zip(self.lateral_convs, features, strict=True)] * self.repeats
        return [
            conv(F.interpolate(lateral, scale_factor=scale, mode="bilinear"))
            for conv, lateral, scale in zip(self.convs, laterals, self.scales, strict=True)
        ]
