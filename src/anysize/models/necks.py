"""Necks: the feature pyramid network, and those that make a pyramid from the maps of a plain vision transformer."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Literal

import torch
import torch.nn.functional as F
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn

from anysize.models.layers import BatchNorm, ConvNormAct, make_conv, resize_like
from anysize.models.parts import FeatureSpec, Neck
from anysize.settings import Share

_PATCH = 16
_FINEST_STRIDE = 4


def _rescale_spec(spec: FeatureSpec, channels: Sequence[int], scales: Sequence[float]) -> FeatureSpec:
    """Return the spec of the maps after resizing by `scales`. Shrinking rounds down, which raises the minimum size."""
    if len(spec.strides) != len(scales):
        raise ValueError(f"it needs {len(scales)} feature maps, and the backbone returns {len(spec.strides)}")
    strides = tuple(max(1, round(stride / scale)) for stride, scale in zip(spec.strides, scales, strict=True))
    multiple, minimum = math.lcm(spec.multiple, max(strides)), max(spec.minimum, *strides)
    return replace(spec, channels=tuple(channels), strides=strides, multiple=multiple, minimum=minimum)


class FeaturePyramid(Neck):
    """FPN (Lin et al., 2017): a map of `width` channels for each map from `first` on, or else from stride 4 on."""

    def __init__(
        self,
        spec: FeatureSpec,
        *,
        width: PositiveInt = 256,
        norms: bool = False,
        first: NonNegativeInt | None = None,
        upsampling: Literal["bilinear", "nearest"] = "bilinear",
    ) -> None:
        super().__init__()
        first = spec.find_level(_FINEST_STRIDE) if first is None else first
        if first >= len(spec.strides):
            raise ValueError(f"it starts at map {first}, and the backbone returns only {len(spec.strides)}")
        self.strides, self.upsampling = spec.strides[first:], upsampling
        self.laterals = nn.ModuleList(make_conv(channels, width, 1, norms) for channels in spec.channels[first:])
        self.outputs = nn.ModuleList(make_conv(width, width, 3, norms) for _ in self.strides)
        self.spec = replace(spec, channels=(width,) * len(self.strides), strides=self.strides)

    def forward(self, features: list[Tensor], images: Tensor | None = None) -> list[Tensor]:
        features = features[-len(self.strides) :]
        maps = [lateral(feature) for lateral, feature in zip(self.laterals, features, strict=True)]
        for index in reversed(range(len(maps) - 1)):
            maps[index] = maps[index] + F.interpolate(maps[index + 1], maps[index].shape[2:], mode=self.upsampling)
        return [output(level) for output, level in zip(self.outputs, maps, strict=True)]


class PyramidNeck(Neck):
    """Rescales the first map by the factor `finest`, and each later one by half the previous factor."""

    def __init__(self, spec: FeatureSpec, *, finest: Literal[4, 2] = 4) -> None:
        super().__init__()
        if len(spec.channels) < 2:
            raise ValueError("a pyramid needs at least two feature maps")
        self.scales = [finest / 2**level for level in range(len(spec.channels))]
        self.spec = _rescale_spec(spec, spec.channels, self.scales)

        def upsample(scale: int) -> nn.Module:
            width = spec.channels[self.scales.index(scale)]
            return nn.ConvTranspose2d(width, width, 2, 2)

        if finest == 4:
            self.upsample_4x = nn.Sequential(upsample(4), BatchNorm(spec.channels[0]), nn.GELU(), upsample(4))
        self.upsample_2x = nn.Sequential(upsample(2))

    def forward(self, features: list[Tensor], images: Tensor | None = None) -> list[Tensor]:
        return [self._rescale(feature, scale) for feature, scale in zip(features, self.scales, strict=True)]

    def _rescale(self, feature: Tensor, scale: float) -> Tensor:
        if scale > 1:
            return self.upsample_4x(feature) if scale == 4 else self.upsample_2x(feature)
        return feature if scale == 1 else F.max_pool2d(feature, round(1 / scale))


class MultiLevelNeck(Neck):
    """Projects each map to `width`, resizes it by its scale and smooths it. A single map is used at every scale."""

    def __init__(
        self, spec: FeatureSpec, *, width: PositiveInt = 256, scales: tuple[PositiveFloat, ...] = (4.0, 2.0, 1.0, 0.5)
    ) -> None:
        super().__init__()
        self.scales = scales
        self.repeats = len(scales) if len(spec.strides) == 1 else 1
        self.spec = _rescale_spec(replace(spec, strides=spec.strides * self.repeats), [width] * len(scales), scales)
        self.lateral_convs = nn.ModuleList(nn.Conv2d(channels, width, 1) for channels in spec.channels)
        self.convs = nn.ModuleList(nn.Conv2d(width, width, 3, padding=1) for _ in scales)

    def forward(self, features: list[Tensor], images: Tensor | None = None) -> list[Tensor]:
        laterals = [conv(feature) for conv, feature in zip(self.lateral_convs, features, strict=True)] * self.repeats
        return [
            conv(F.interpolate(lateral, scale_factor=scale, mode="bilinear"))
            for conv, lateral, scale in zip(self.convs, laterals, self.scales, strict=True)
        ]


class DetailNeck(Neck):
    """Restores the edges that a transformer's patches lose, with skip connections from a small CNN on the image.

    The maps have strides from `finest` to 16, with `width` channels at stride 4 and `context` at 16. The finest map
    also gets a linear shortcut from the transformer's features, without which small classes are learnt far more slowly.
    """

    def __init__(
        self,
        spec: FeatureSpec,
        *,
        width: PositiveInt = 32,
        context: PositiveInt = 128,
        finest: Literal[4, 2] = 4,
        dropout: Share = 0.1,
    ) -> None:
        super().__init__()
        if set(spec.strides) != {_PATCH}:
            raise ValueError(f"it needs maps of stride {_PATCH}, and the backbone has strides {list(spec.strides)}")
        widths = {2: max(width // 2, 1), 4: width, 8: 2 * width}
        self.dropout = nn.Dropout2d(dropout)
        self.project = ConvNormAct(sum(spec.channels), context, 1)
        self.mix = nn.Sequential(ConvNormAct(context, context, groups=context), ConvNormAct(context, context, 1))
        steps = pairwise([spec.bands, *widths.values()])
        self.down = nn.ModuleList(ConvNormAct(inputs, outputs, stride=2) for inputs, outputs in steps)
        strides = [stride for stride in (8, 4, 2) if stride >= finest]
        # A token encodes the content of each quarter of its patch, so the first upsampling is a pixel shuffle.
        self.unfold = nn.Conv2d(context, 4 * widths[8], 1)
        self.narrow = nn.ModuleList(nn.Conv2d(widths[2 * stride], widths[stride], 1) for stride in strides[1:])
        self.fuse = nn.ModuleList(ConvNormAct(widths[stride], widths[stride]) for stride in strides)
        self.shortcut = nn.Conv2d(context, widths[finest], 1)
        channels = (*(widths[stride] for stride in reversed(strides)), context)
        self.spec = replace(spec, channels=channels, strides=(*reversed(strides), _PATCH))

    def forward(self, features: list[Tensor], images: Tensor | None = None) -> list[Tensor]:
        assert images is not None
        coarse = self.project(self.dropout(torch.cat(features, dim=1)))
        coarse = coarse + self.mix(coarse)
        # The backbone pads or drops an incomplete patch. Do the same here, so that the grids align.
        pad_bottom, pad_right = _PATCH * coarse.shape[2] - images.shape[2], _PATCH * coarse.shape[3] - images.shape[3]
        details = [F.pad(images, (0, pad_right, 0, pad_bottom)) if pad_bottom or pad_right else images]
        for layer in self.down:
            details.append(layer(details[-1]))
        maps = [self.fuse[0](details.pop() + F.pixel_shuffle(self.unfold(coarse), 2)), coarse]
        for narrow, fuse in zip(self.narrow, self.fuse[1:], strict=True):
            detail = details.pop()
            maps.insert(0, fuse(detail + resize_like(narrow(maps[0]), detail)))
        maps[0] = maps[0] + resize_like(self.shortcut(coarse), maps[0])
        return maps
