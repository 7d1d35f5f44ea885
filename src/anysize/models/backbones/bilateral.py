"""Real-time networks with a detail branch at stride 8 beside a context branch down to stride 64: DDRNet and PIDNet."""

from itertools import accumulate

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from anysize.models.backbones.base import BlockBackbone, Layers, init_kaiming
from anysize.models.backbones.resnet import ResidualBlock, make_block_convs
from anysize.models.backbones.weight_layouts import load_encoder
from anysize.models.layers import ConvNormAct, NormActConv, resize_like
from anysize.models.parts import FeatureSpec

_COARSEST_STRIDE = 64


def _make_block(inputs: int, width: int, stride: int = 1, *, expansion: int = 1, relu: bool = False) -> nn.Module:
    return ResidualBlock(make_block_convs(inputs, width, stride, expansion=expansion), final_relu=relu)


def _make_stage(inputs: int, width: int, count: int, stride: int = 1) -> nn.Sequential:
    """Return basic blocks. The last of several has no final ReLU, because the branches are added before it."""
    later = (_make_block(width, width, relu=index < count - 1) for index in range(1, count))
    return nn.Sequential(_make_block(inputs, width, stride, relu=True), *later)


def _make_bottlenecks(inputs: int, width: int, count: int = 1, stride: int = 1) -> nn.Sequential:
    later = (_make_block(2 * width, width, expansion=2) for _ in range(1, count))
    return nn.Sequential(_make_block(inputs, width, stride, expansion=2), *later)


class AggregationPooling(nn.Module):
    """Fuses a map with its averages over four ever larger windows: one after another (DAPPM), or in `parallel`."""

    def __init__(self, inputs: int, width: int, outputs: int, *, parallel: bool) -> None:
        super().__init__()
        pools = [*(nn.AvgPool2d(2 * stride + 1, stride, stride) for stride in (2, 4, 8)), nn.AdaptiveAvgPool2d(1)]
        self.scales = nn.ModuleList([NormActConv(inputs, width, 1)])
        self.scales.extend(nn.Sequential(pool, NormActConv(inputs, width, 1)) for pool in pools)
        self.processes: nn.Module = (
            NormActConv(4 * width, 4 * width, groups=4)
            if parallel
            else nn.ModuleList(NormActConv(width, width) for _ in pools)
        )
        self.compression = NormActConv(5 * width, outputs, 1)
        self.shortcut = NormActConv(inputs, outputs, 1)

    def forward(self, feature: Tensor) -> Tensor:
        first, *pooled = (resize_like(scale(feature), feature) for scale in self.scales)
        if isinstance(self.processes, nn.ModuleList):
            steps = zip(self.processes, pooled, strict=True)
            maps = list(accumulate(steps, lambda finer, step: step[0](finer + step[1]), initial=first))
        else:
            maps = [first, self.processes(torch.cat([first + average for average in pooled], dim=1))]
        return self.compression(torch.cat(maps, dim=1)) + self.shortcut(feature)


class _BilateralNetwork(BlockBackbone):
    """The parts that both networks have. Their `context` and `detail` branches have three stages each."""

    spp: AggregationPooling

    def __init__(self, bands: int, width: int, blocks: int, context_blocks: int, bottlenecks: int) -> None:
        super().__init__()
        self.stem = nn.Sequential(
            *(ConvNormAct(bands, width, stride=2), ConvNormAct(width, width, stride=2)),
            *(_make_stage(width, width, blocks), nn.ReLU(), _make_stage(width, 2 * width, blocks, 2), nn.ReLU()),
        )
        self.context = nn.ModuleList(_make_stage(size, 2 * size, context_blocks, 2) for size in (2 * width, 4 * width))
        self.context.append(_make_bottlenecks(8 * width, 8 * width, bottlenecks, 2))
        self.detail = nn.ModuleList(_make_stage(2 * width, 2 * width, blocks) for _ in range(2))
        self.detail.append(_make_bottlenecks(2 * width, 2 * width))
        self.compressions = nn.ModuleList(ConvNormAct(size, 2 * width, 1, act=None) for size in (4 * width, 8 * width))

    def load_pretrained(self, source: str) -> None:
        layout = type(self).__name__.lower()
        load_encoder(self, source, layout, required=r"(stem|context\.[01])\.", stem="stem.0.conv.weight")

    def list_layers(self) -> Layers:
        return [[self.stem], *zip(self.context, self.detail, strict=True)]


class DDRNet(_BilateralNetwork):
    """DDRNet (Hong et al., 2021); the defaults are DDRNet-23-slim. It returns an early detail map and the fused map."""

    def __init__(
        self, bands: int, *, width: PositiveInt = 32, pool_width: PositiveInt = 128, align_corners: bool = False
    ) -> None:
        super().__init__(bands, width, blocks=2, context_blocks=2, bottlenecks=1)
        self.align_corners = align_corners
        twice = ConvNormAct(2 * width, 4 * width, stride=2), ConvNormAct(4 * width, 8 * width, stride=2, act=None)
        self.downs = nn.ModuleList([ConvNormAct(2 * width, 4 * width, stride=2, act=None), nn.Sequential(*twice)])
        self.spp = AggregationPooling(16 * width, pool_width, 4 * width, parallel=False)
        init_kaiming(self)
        self.spec = FeatureSpec((2 * width, 4 * width), (8, 8), _COARSEST_STRIDE, bands=bands)

    def forward(self, images: Tensor) -> list[Tensor]:
        context = detail = self.run(self.stem, images)
        details = []
        for stage in range(2):
            context, detail = self.run(self.context[stage], context), self.run(self.detail[stage], detail)
            details.append(detail + resize_like(self.compressions[stage](context.relu()), detail, self.align_corners))
            context, detail = (context + self.downs[stage](detail.relu())).relu(), details[-1].relu()
        context, detail = self.spp(self.run(self.context[2], context)), self.run(self.detail[2], detail)
        return [details[0], detail + resize_like(context, detail, self.align_corners)]


class PixelAttention(nn.Module):
    """PIDNet's Pag: takes each pixel from the context map as far as the two maps agree there."""

    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.f_i = ConvNormAct(inputs, width, 1, act=None)
        self.f_p = ConvNormAct(inputs, width, 1, act=None)

    def forward(self, detail: Tensor, context: Tensor) -> Tensor:
        trust = (self.f_p(detail) * resize_like(self.f_i(context), detail)).sum(1, keepdim=True).sigmoid()
        return detail + trust * (resize_like(context, detail) - detail)


class BoundaryFusion(nn.Module):
    """PIDNet's Bag, or its `light` form: prefers the detail map on boundaries, and the context map elsewhere."""

    def __init__(self, width: int, *, light: bool) -> None:
        super().__init__()
        self.conv = None if light else NormActConv(width, width)
        if light:
            self.f_p = ConvNormAct(width, width, 1, act=None)
            self.f_i = ConvNormAct(width, width, 1, act=None)

    def forward(self, detail: Tensor, context: Tensor, boundary: Tensor) -> Tensor:
        gate = boundary.sigmoid()
        gated_detail, gated_context = gate * detail, (1 - gate) * context
        if self.conv is not None:
            return self.conv(gated_detail + gated_context)
        return self.f_p(detail + gated_context) + self.f_i(context + gated_detail)


class PIDNet(_BilateralNetwork):
    """PIDNet (Xu et al., 2023), which adds a boundary branch. It returns a detail, a boundary and a fused map.

    The defaults are PIDNet-S. A `detail_depth` other than 2 also selects the heavier layers of PIDNet-L.
    """

    def __init__(
        self,
        bands: int,
        *,
        width: PositiveInt = 32,
        pool_width: PositiveInt = 96,
        detail_depth: PositiveInt = 2,
        context_depth: PositiveInt = 3,
        align_corners: bool = False,
    ) -> None:
        super().__init__(bands, width, detail_depth, context_depth, bottlenecks=2)
        self.align_corners, light = align_corners, detail_depth == 2
        first = width if light else 2 * width
        second = _make_bottlenecks(first, width) if light else _make_block(first, first)
        self.boundary = nn.ModuleList([_make_block(2 * width, first), second, _make_bottlenecks(2 * width, 2 * width)])
        self.diffs = nn.ModuleList(
            [ConvNormAct(4 * width, first, act=None), ConvNormAct(8 * width, 2 * width, act=None)]
        )
        self.pags = nn.ModuleList(PixelAttention(2 * width, width) for _ in range(2))
        self.spp = AggregationPooling(16 * width, pool_width, 4 * width, parallel=light)
        self.dfm = BoundaryFusion(4 * width, light=light)
        init_kaiming(self)
        self.spec = FeatureSpec((2 * width, 2 * width, 4 * width), (8, 8, 8), _COARSEST_STRIDE, bands=bands)

    def forward(self, images: Tensor) -> list[Tensor]:
        context = self.run(self.stem, images)
        details, boundary = [context], context
        for stage in range(2):
            context = self.run(self.context[stage], context).relu()
            detail = self.run(self.detail[stage], details[-1].relu())
            details.append(self.pags[stage](detail, self.compressions[stage](context)))
            difference = resize_like(self.diffs[stage](context), detail, self.align_corners)
            boundary = self.run(self.boundary[stage], boundary.relu()) + difference
        context = resize_like(self.spp(self.run(self.context[2], context)), boundary, self.align_corners)
        detail = self.run(self.detail[2], details[-1].relu())
        return [details[1], boundary, self.dfm(detail, context, self.run(self.boundary[2], boundary.relu()))]
