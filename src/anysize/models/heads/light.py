"""The light per-pixel heads, which support both semantic masks and keypoint heatmaps: linear, FPN and U-Net."""

from functools import partial

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn

from anysize.models.heads.dense import DenseHead
from anysize.models.layers import ConvNormAct, resize_like
from anysize.models.parts import FeatureSpec
from anysize.ops.memory import run_in_strips


class LinearHead(DenseHead):
    """Classifies the finest map directly. It suits a neck that has already merged the levels."""

    def __init__(self, spec: FeatureSpec, classes: int, *, bias: float = 0.0) -> None:
        super().__init__(spec.channels[0], classes, bias=bias, large_init=not bias)
        self.stride = spec.strides[0]

    def embed(self, features: list[Tensor], images: Tensor) -> Tensor:
        return features[0]


class FPNHead(DenseHead):
    """Adds the levels from coarse to fine, smoothing after each, and classifies at `stride` or the nearest coarser."""

    def __init__(
        self, spec: FeatureSpec, classes: int, *, width: PositiveInt = 64, stride: PositiveInt = 4, bias: float = 0.0
    ) -> None:
        super().__init__(width, classes, bias=bias, large_init=not bias and classes == 2)
        # A pyramid on patches of 14 pixels has a level at stride 3.5, which counts as 4.
        self._first = spec.find_level(0.7 * stride)
        self.stride = spec.strides[self._first]
        self.laterals = nn.ModuleList(ConvNormAct(channels, width, 1) for channels in spec.channels[self._first :])
        self.smooth = nn.ModuleList(ConvNormAct(width, width) for _ in self.laterals)

    def embed(self, features: list[Tensor], images: Tensor) -> Tensor:
        levels = [lateral(maps) for lateral, maps in zip(self.laterals, features[self._first :], strict=True)]
        merged = self.smooth[-1](levels[-1])
        for index in reversed(range(len(levels) - 1)):
            merged = self.smooth[index](levels[index] + resize_like(merged, levels[index]))
        return merged


class UNetHead(DenseHead):
    """A U-Net decoder from the coarsest map to full resolution. Each step resizes to the size of its skip connection.

    At strides finer than the backbone's finest, the skip connection is the image itself.
    """

    def __init__(
        self,
        spec: FeatureSpec,
        classes: int,
        *,
        width: PositiveInt = 16,
        max_width: PositiveInt = 128,
        bias: float = 0.0,
    ) -> None:
        super().__init__(min(width, max_width), classes, bias=bias, large_init=not bias)
        self.stride = 1
        # The powers of two below the finest feature stride. The factor 1.5 skips one that nearly equals that stride.
        self._image_strides = [1 << level for level in range(8) if 1.5 * (1 << level) < spec.strides[0]]
        skips = [(spec.bands, stride) for stride in self._image_strides]
        skips += zip(spec.channels, spec.strides, strict=True)
        inputs, _ = skips.pop()
        self.stages = nn.ModuleList()
        for channels, stride in reversed(skips):
            outputs = min(width * stride, max_width)
            merge = [ConvNormAct(outputs + channels, outputs)]
            if stride > 1:
                merge.append(ConvNormAct(outputs, outputs))
            # The channels are reduced before upsampling, where that costs a quarter as much.
            reduce = ConvNormAct(inputs, outputs, 1)
            self.stages.append(nn.ModuleDict({"reduce": reduce, "merge": nn.Sequential(*merge)}))
            inputs = outputs

    def embed(self, features: list[Tensor], images: Tensor) -> Tensor:
        pooled = [
            F.avg_pool2d(images, stride, ceil_mode=True) if stride > 1 else images for stride in self._image_strides
        ]
        *skips, decoded = *pooled, *features
        for stage, skip in zip(self.stages, reversed(skips), strict=True):
            decoded = stage.get_submodule("reduce")(decoded)
            merge = partial(_merge_skip, stage.get_submodule("merge"))
            decoded = merge(decoded, skip) if self.training else run_in_strips(merge, decoded, skip)
        return decoded


def _merge_skip(layers: nn.Module, coarse: Tensor, skip: Tensor) -> Tensor:
    upsampled = resize_like(coarse, skip)
    return layers(torch.cat([upsampled, skip.to(upsampled.dtype)], dim=1))
