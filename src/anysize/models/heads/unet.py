"""The U-Net decoder."""

from functools import partial

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn

from anysize.models.heads.dense import DenseHead
from anysize.models.layers import ConvNormAct, resize_like
from anysize.models.parts import FeatureSpec
from anysize.ops.memory import run_in_strips


class UNetHead(DenseHead):
    """Climbs from the coarsest features to full resolution, always resizing to the skip's own size.

    At strides finer than the backbone's finest, the skip is the image itself.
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
        super().__init__(min(width, max_width), classes, bias=bias, mixed_signs=not bias)
        self.stride = 1
        self._image_strides = [1 << level for level in range(8) if 1.5 * (1 << level) < spec.strides[0]]
        skips = [(spec.bands, stride) for stride in self._image_strides]
        skips += zip(spec.channels, spec.strides, strict=True)
        below = skips.pop()[0]
        self.stages = nn.ModuleList()
        for channels, stride in reversed(skips):
            outputs = min(width * stride, max_width)
            # Channels are cut before enlarging, where that costs a quarter as much.
            merge = [ConvNormAct(outputs + channels, outputs)]
            if stride > 1:
                merge.append(ConvNormAct(outputs, outputs))
            self.stages.append(
                nn.ModuleDict({"reduce": ConvNormAct(below, outputs, 1), "merge": nn.Sequential(*merge)})
            )
            below = outputs

    def embed(self, features: list[Tensor], images: Tensor) -> Tensor:
        pooled = [
            F.avg_pool2d(images, stride, ceil_mode=True) if stride > 1 else images for stride in self._image_strides
        ]
        *skips, decoded = *pooled, *features
        for stage, skip in zip(self.stages, reversed(skips), strict=True):
            merge, decoded = partial(_merged, stage.get_submodule("merge")), stage.get_submodule("reduce")(decoded)
            decoded = merge(decoded, skip) if self.training else run_in_strips(merge, decoded, skip)
        return decoded


def _merged(layers: nn.Module, coarse: Tensor, skip: Tensor) -> Tensor:
    enlarged = resize_like(coarse, skip)
    return layers(torch.cat([enlarged, skip.to(enlarged.dtype)], dim=1))
