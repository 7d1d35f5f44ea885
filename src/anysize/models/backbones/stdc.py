"""STDC (Fan et al., 2021), a real-time network of short-term dense concatenation blocks with BiSeNet's context path."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn

from anysize.models.backbones.base import BlockBackbone, Layers, check_lengths, init_kaiming
from anysize.models.backbones.weight_layouts import load_encoder
from anysize.models.layers import ConvNormAct
from anysize.models.parts import FeatureSpec


def _average(feature: Tensor) -> Tensor:
    return feature.mean((2, 3), keepdim=True)


class ConcatenationBlock(nn.Module):
    """Chains four convolutions of a half, a quarter and twice an eighth of `width`, and joins all their outputs."""

    def __init__(self, inputs: int, width: int, *, halves: bool) -> None:
        super().__init__()
        steps = pairwise([width // 2, width // 4, width // 8, width // 8])
        self.layers = nn.ModuleList([ConvNormAct(inputs, width // 2, 1), *(ConvNormAct(*step) for step in steps)])
        self.downsample = ConvNormAct(width // 2, width // 2, stride=2, groups=width // 2, act=None) if halves else None

    def forward(self, feature: Tensor) -> Tensor:
        first, *later = self.layers
        current = first(feature)
        outputs = [current]
        if self.downsample is not None:
            outputs, current = [F.avg_pool2d(current, 3, 2, 1)], self.downsample(current)
        for layer in later:
            current = layer(current)
            outputs.append(current)
        return torch.cat(outputs, dim=1)


class STDC(BlockBackbone):
    """The defaults are STDC1. It has two convolutions of `stem_widths`, and then three stages of `stage_widths`.

    It returns the first stage's map, the context and their fusion, all at stride 8, and the context at stride 16.
    """

    def __init__(
        self,
        bands: int,
        *,
        stem_widths: tuple[PositiveInt, PositiveInt] = (32, 64),
        stage_widths: tuple[PositiveInt, ...] = (256, 512, 1024),
        stage_depths: tuple[PositiveInt, ...] = (2, 2, 2),
        context_width: PositiveInt = 128,
        width: PositiveInt = 256,
        gate_reduction: PositiveInt = 4,
    ) -> None:
        super().__init__()
        check_lengths(3, stage_widths=stage_widths, stage_depths=stage_depths)
        if any(size % 8 for size in stage_widths):
            raise ValueError(f"stage_widths must be multiples of 8, not {list(stage_widths)}")
        self.stages = nn.ModuleList(ConvNormAct(*step, stride=2) for step in pairwise((bands, *stem_widths)))
        for (inputs, size), depth in zip(pairwise((stem_widths[1], *stage_widths)), stage_depths, strict=True):
            later = (ConcatenationBlock(size, size, halves=False) for _ in range(depth - 1))
            self.stages.append(nn.Sequential(ConcatenationBlock(inputs, size, halves=True), *later))
        self.conv_avg = ConvNormAct(stage_widths[2], context_width, 1)
        self.refinements = nn.ModuleList(ConvNormAct(size, context_width) for size in stage_widths[:0:-1])
        self.gates = nn.ModuleList(ConvNormAct(context_width, context_width, 1, act=None) for _ in range(2))
        self.convs = nn.ModuleList(ConvNormAct(context_width, context_width) for _ in range(2))
        self.fusion = ConvNormAct(stage_widths[0] + context_width, width, 1)
        hidden = max(width // gate_reduction, 1)
        squeeze, excite = nn.Conv2d(width, hidden, 1, bias=False), nn.Conv2d(hidden, width, 1, bias=False)
        self.fusion_gate = nn.Sequential(squeeze, nn.ReLU(), excite, nn.Sigmoid())
        init_kaiming(self.stages)
        self.spec = FeatureSpec((stage_widths[0], context_width, width, context_width), (8, 8, 8, 16), 32, bands=bands)

    def forward(self, images: Tensor) -> list[Tensor]:
        maps = [images]
        for stage in self.stages:
            maps.append(self.run(stage, maps[-1]))
        contexts = [self.conv_avg(_average(maps[-1]))]
        for refinement, gate, conv in zip(self.refinements, self.gates, self.convs, strict=True):
            refined = refinement(maps.pop())
            merged = refined * gate(_average(refined)).sigmoid() + contexts[-1]
            contexts.append(conv(F.interpolate(merged, maps[-1].shape[2:], mode="nearest")))
        fused = self.fusion(torch.cat([maps[-1], contexts[-1]], dim=1))
        return [maps[-1], contexts[-1], fused * (1 + self.fusion_gate(_average(fused))), contexts[-2]]

    def load_pretrained(self, source: str) -> None:
        load_encoder(self, source, "stdc", required=r"stages\.", stem="stages.0.conv.weight")

    def list_layers(self) -> Layers:
        return [[stage] for stage in self.stages]
