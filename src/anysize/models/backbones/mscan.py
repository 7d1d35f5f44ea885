"""SegNeXt's backbone, MSCAN (Guo et al., 2022), whose attention is a product with large depthwise convolutions."""

from collections import OrderedDict

import torch
import torch.nn.functional as F
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn

from anysize.models.backbones.base import BlockBackbone, DropPath, Layers, check_lengths, schedule_drop_path
from anysize.models.backbones.weight_layouts import load_mscan
from anysize.models.layers import BatchNorm, ChannelNorm, make_depthwise
from anysize.models.parts import FeatureSpec
from anysize.settings import Share

_STRIP_LENGTHS = (7, 11, 21)
_LAYER_SCALE = 0.01


class ConvolutionalAttention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.proj_1 = nn.Conv2d(width, width, 1)
        self.local = make_depthwise(width, (5, 5))
        self.strips = nn.ModuleList(
            nn.Sequential(make_depthwise(width, (1, length)), make_depthwise(width, (length, 1)))
            for length in _STRIP_LENGTHS
        )
        self.mix = nn.Conv2d(width, width, 1)
        self.proj_2 = nn.Conv2d(width, width, 1)

    def forward(self, feature: Tensor) -> Tensor:
        values = F.gelu(self.proj_1(feature))
        local = self.local(values)
        return feature + self.proj_2(values * self.mix(sum((strip(local) for strip in self.strips), local)))


class MSCANBlock(nn.Module):
    def __init__(self, width: int, hidden: int, drop_path: float) -> None:
        super().__init__()
        self.layer_scale_1, self.layer_scale_2 = (
            nn.Parameter(torch.full((width, 1, 1), _LAYER_SCALE)) for _ in range(2)
        )
        self.norm1, self.norm2 = BatchNorm(width), BatchNorm(width)
        self.attn = ConvolutionalAttention(width)
        layers = {"fc1": nn.Conv2d(width, hidden, 1), "dwconv": make_depthwise(hidden), "act": nn.GELU()}
        self.mlp = nn.Sequential(OrderedDict(layers, fc2=nn.Conv2d(hidden, width, 1)))
        self.drop_path = DropPath(drop_path)

    def forward(self, feature: Tensor) -> Tensor:
        feature = feature + self.drop_path(self.layer_scale_1 * self.attn(self.norm1(feature)))
        return feature + self.drop_path(self.layer_scale_2 * self.mlp(self.norm2(feature)))


def _make_halving(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(inputs, outputs, 3, 2, 1), BatchNorm(outputs))


class MSCAN(BlockBackbone):
    """The defaults are MSCAN-T. There is a stage for each of `depths`, at strides 4, 8 and so on."""

    def __init__(
        self,
        bands: int,
        *,
        widths: tuple[PositiveInt, ...] = (32, 64, 160, 256),
        depths: tuple[PositiveInt, ...] = (3, 3, 5, 2),
        mlp_ratios: tuple[PositiveFloat, ...] = (8.0, 8.0, 4.0, 4.0),
        drop_path: Share = 0.1,
    ) -> None:
        super().__init__()
        check_lengths(len(depths) or 1, widths=widths, depths=depths, mlp_ratios=mlp_ratios)
        half = max(widths[0] // 2, 1)
        stem = nn.Sequential(*_make_halving(bands, half), nn.GELU(), *_make_halving(half, widths[0]))
        self.embeds = nn.ModuleList([stem, *map(_make_halving, widths, widths[1:])])
        self.blocks = nn.ModuleList(
            nn.ModuleList(MSCANBlock(width, int(ratio * width), rate) for rate in rates)
            for width, ratio, rates in zip(widths, mlp_ratios, schedule_drop_path(drop_path, depths), strict=True)
        )
        self.norms = nn.ModuleList(map(ChannelNorm, widths))
        strides = tuple(4 << stage for stage in range(len(depths)))
        self.spec = FeatureSpec(widths, strides, strides[-1], bands=bands)

    def forward(self, images: Tensor) -> list[Tensor]:
        maps = [images]
        for embed, blocks, norm in zip(self.embeds, self.blocks, self.norms, strict=True):
            current = embed(maps[-1])
            for block in blocks.children():
                current = self.run(block, current)
            maps.append(norm(current))
        return maps[1:]

    def load_pretrained(self, source: str) -> None:
        load_mscan(self, source)

    def list_layers(self) -> Layers:
        return list(zip(self.embeds, self.blocks, self.norms, strict=True))
