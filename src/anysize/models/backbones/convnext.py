"""ConvNeXt (Liu et al., 2022)."""

import torch
import torch.nn.functional as F
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn

from anysize.models.backbones.base import (
    BlockBackbone,
    DropPath,
    check_indices,
    check_lengths,
    init_normal,
    schedule_drop_path,
)
from anysize.models.backbones.weight_layouts import load_convnext
from anysize.models.layers import ChannelNorm
from anysize.models.parts import FeatureSpec
from anysize.settings import Share

_EPS = 1e-6


class ConvNeXtBlock(nn.Module):
    def __init__(self, width: int, layer_scale: float | None, drop_path: float) -> None:
        super().__init__()
        self.depthwise_conv = nn.Conv2d(width, width, 7, padding=3, groups=width)
        self.norm = nn.LayerNorm(width, _EPS)
        self.pointwise_conv1 = nn.Linear(width, 4 * width)
        self.pointwise_conv2 = nn.Linear(4 * width, width)
        self.gamma = nn.Parameter(layer_scale * torch.ones(width)) if layer_scale else None
        self.drop_path = DropPath(drop_path)

    def forward(self, features: Tensor) -> Tensor:
        branch = self.norm(self.depthwise_conv(features).permute(0, 2, 3, 1))
        branch = self.pointwise_conv2(F.gelu(self.pointwise_conv1(branch)))
        if self.gamma is not None:
            branch = self.gamma * branch
        return features + self.drop_path(branch.permute(0, 3, 1, 2))


class ConvNeXt(BlockBackbone):
    """The defaults are ConvNeXt-T. Each downsampling rounds the size down. The first `frozen_stages` are frozen."""

    def __init__(
        self,
        bands: int,
        *,
        widths: tuple[PositiveInt, ...] = (96, 192, 384, 768),
        depths: tuple[PositiveInt, ...] = (3, 3, 9, 3),
        patch: PositiveInt = 4,
        layer_scale: PositiveFloat | None = 1.0,
        drop_path: Share = 0.1,
        out_indices: tuple[NonNegativeInt, ...] = (0, 1, 2, 3),
        frozen_stages: int = 0,
    ) -> None:
        super().__init__()
        check_lengths(len(widths), depths=depths)
        check_indices(out_indices, len(widths), "stages")
        self.downsample_layers, self.stages = nn.ModuleList(), nn.ModuleList()
        for index, rates in enumerate(schedule_drop_path(drop_path, depths)[: out_indices[-1] + 1]):
            width = widths[index]
            if index == 0:
                downsample = nn.Sequential(nn.Conv2d(bands, width, patch, patch), ChannelNorm(width, _EPS))
            else:
                downsample = nn.Sequential(
                    ChannelNorm(widths[index - 1], _EPS), nn.Conv2d(widths[index - 1], width, 2, 2)
                )
            self.downsample_layers.append(downsample)
            self.stages.append(nn.ModuleList(ConvNeXtBlock(width, layer_scale, rate) for rate in rates))
        self.out_indices = out_indices
        for index in out_indices:
            self.add_module(f"norm{index}", ChannelNorm(widths[index], _EPS))
        init_normal(self, nn.Linear, nn.Conv2d)
        self.freeze(module for layer in self.list_layers()[: max(frozen_stages, 0)] for module in layer)
        strides = tuple(patch << index for index in out_indices)
        self.spec = FeatureSpec(tuple(widths[index] for index in out_indices), strides, strides[-1], strides[-1], bands)

    def list_layers(self) -> list[tuple[nn.Module, nn.Module]]:
        return list(zip(self.downsample_layers, self.stages, strict=True))

    def forward(self, images: Tensor) -> list[Tensor]:
        current, features = images, []
        for index, (downsample, stage) in enumerate(self.list_layers()):
            current = downsample(current)
            for block in stage.children():
                current = self.run(block, current)
            if index in self.out_indices:
                features.append(self.get_submodule(f"norm{index}")(current))
        return features

    def load_pretrained(self, source: str) -> None:
        load_convnext(self, source)
