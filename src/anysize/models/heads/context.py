"""The per-pixel heads with a large receptive field, as in mmsegmentation: FCN, PSPNet, UPerNet and DeepLab."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from itertools import chain
from typing import cast

import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor, nn

from anysize.models.heads.dense import DenseHead
from anysize.models.heads.levels import Level, choose_levels, fuse, get_channels, select_level
from anysize.models.layers import ConvNormAct, resize_like
from anysize.models.parts import FeatureSpec
from anysize.settings import Share

_DETAIL_STRIDE = 4


class _AdaptiveAveragePool(nn.AdaptiveAvgPool2d):
    """Pools by two matrix products, because `mps` refuses sizes that are no multiple of the number of cells."""

    def forward(self, input: Tensor) -> Tensor:
        if self.output_size == 1:
            return input.mean((2, 3), keepdim=True)
        rows, columns = (self._make_weights(side, input) for side in input.shape[2:])
        return rows @ input @ columns.T

    def _make_weights(self, side: int, like: Tensor) -> Tensor:
        """Return (cells, side), in which each row averages the positions that its cell touches."""
        cells = cast(int, self.output_size)
        cell, position = torch.arange(cells, device=like.device)[:, None], torch.arange(side, device=like.device)
        touches = (position * cells < (cell + 1) * side) & ((position + 1) * cells > cell * side)
        return (touches / touches.sum(1, keepdim=True)).to(like.dtype)


def _make_pooling_branch(inputs: int, width: int, cells: int) -> nn.Sequential:
    return nn.Sequential(_AdaptiveAveragePool(cells), ConvNormAct(inputs, width, 1))


def _make_pyramid_pooling(inputs: int, width: int, scales: Sequence[int]) -> tuple[nn.ModuleList, ConvNormAct]:
    """Return the branches and the bottleneck for `_pool_pyramid`."""
    branches = nn.ModuleList(_make_pooling_branch(inputs, width, cells) for cells in scales)
    return branches, ConvNormAct(inputs + len(scales) * width, width)


def _pool_pyramid(feature: Tensor, branches: nn.ModuleList, bottleneck: ConvNormAct, align_corners: bool) -> Tensor:
    return fuse(bottleneck, [feature, *(branch(feature) for branch in branches)], feature, align_corners)


class FCNHead(DenseHead):
    """Runs `num_convs` convolutions on one map. `concat_input` adds one more, over their input and their output."""

    def __init__(
        self,
        spec: FeatureSpec,
        classes: int,
        *,
        width: PositiveInt = 256,
        level: Level = -1,
        num_convs: NonNegativeInt = 2,
        kernel: PositiveInt = 3,
        dilation: PositiveInt = 1,
        concat_input: bool = True,
        dropout: Share = 0.1,
        align_corners: bool = False,
        loss_weight: NonNegativeFloat = 1.0,
    ) -> None:
        if kernel % 2 == 0:
            raise ValueError(f"kernel must be odd, not {kernel}")
        widths = [sum(get_channels(spec, level)), *[width] * num_convs]
        last = width if concat_input else widths[-1]
        super().__init__(last, classes, dropout=dropout, align_corners=align_corners, loss_weight=loss_weight)
        self.level = level
        self.convs = nn.Sequential(*(ConvNormAct(inputs, width, kernel, dilation=dilation) for inputs in widths[:-1]))
        self.conv_cat = ConvNormAct(widths[0] + widths[-1], width, kernel) if concat_input else None

    def embed(self, features: list[Tensor], images: Tensor) -> Tensor:
        feature = select_level(features, self.level, self.align_corners)
        result = self.convs(feature)
        return result if self.conv_cat is None else self.conv_cat(torch.cat([feature, result], dim=1))


class PSPHead(DenseHead):
    """PSPNet (Zhao et al., 2017): fuses one map with its averages over an n x n grid for each n in `pool_scales`."""

    def __init__(
        self,
        spec: FeatureSpec,
        classes: int,
        *,
        width: PositiveInt = 256,
        level: Level = -1,
        pool_scales: tuple[PositiveInt, ...] = (1, 2, 3, 6),
        dropout: Share = 0.1,
        align_corners: bool = False,
        loss_weight: NonNegativeFloat = 1.0,
    ) -> None:
        super().__init__(width, classes, dropout=dropout, align_corners=align_corners, loss_weight=loss_weight)
        self.level = level
        self.psp_modules, self.bottleneck = _make_pyramid_pooling(sum(get_channels(spec, level)), width, pool_scales)

    def embed(self, features: list[Tensor], images: Tensor) -> Tensor:
        feature = select_level(features, self.level, self.align_corners)
        return _pool_pyramid(feature, self.psp_modules, self.bottleneck, self.align_corners)


class UPerNetHead(DenseHead):
    """UPerNet (Xiao et al., 2018): a feature pyramid with pyramid pooling on top, whose levels are all fused.

    `levels` are the feature maps to use, finest first. The default is the coarsest four.
    """

    def __init__(
        self,
        spec: FeatureSpec,
        classes: int,
        *,
        width: PositiveInt = 256,
        levels: tuple[int, ...] | None = None,
        pool_scales: tuple[PositiveInt, ...] = (1, 2, 3, 6),
        dropout: Share = 0.1,
        align_corners: bool = False,
        loss_weight: NonNegativeFloat = 1.0,
    ) -> None:
        super().__init__(width, classes, dropout=dropout, align_corners=align_corners, loss_weight=loss_weight)
        self.levels = choose_levels(spec, levels)
        *finer, coarsest = get_channels(spec, self.levels)
        self.psp_modules, self.bottleneck = _make_pyramid_pooling(coarsest, width, pool_scales)
        self.lateral_convs = nn.ModuleList(ConvNormAct(channels, width, 1) for channels in finer)
        self.fpn_convs = nn.ModuleList(ConvNormAct(width, width) for _ in finer)
        self.fpn_bottleneck = ConvNormAct(len(self.levels) * width, width)

    def embed(self, features: list[Tensor], images: Tensor) -> Tensor:
        *finer, coarsest = (features[level] for level in self.levels)
        merged = _pool_pyramid(coarsest, self.psp_modules, self.bottleneck, self.align_corners)
        pyramid = [merged]
        for index, feature in reversed(list(enumerate(finer))):
            merged = self.lateral_convs[index](feature) + resize_like(merged, feature, self.align_corners)
            pyramid.insert(0, self.fpn_convs[index](merged))
        del merged
        return fuse(self.fpn_bottleneck, pyramid, pyramid[0], self.align_corners)


def _make_separable_conv(inputs: int, outputs: int, *, dilation: int = 1) -> nn.Module:
    depthwise = ConvNormAct(inputs, inputs, dilation=dilation, groups=inputs)
    return nn.Sequential(OrderedDict(depthwise_conv=depthwise, pointwise_conv=ConvNormAct(inputs, outputs, 1)))


class _ASPPHead(DenseHead):
    """Atrous spatial pyramid pooling: fuses the global average with one branch per dilation. Dilation 1 means 1x1."""

    def _add_branches(
        self, spec: FeatureSpec, level: Level, dilations: Sequence[int], dilated: Callable[..., nn.Module]
    ) -> None:
        inputs, width = sum(get_channels(spec, level)), self.classifier.in_channels
        self.level = level
        self.image_pool = _make_pooling_branch(inputs, width, 1)
        self.aspp_modules = nn.ModuleList(
            ConvNormAct(inputs, width, 1) if rate == 1 else dilated(inputs, width, dilation=rate) for rate in dilations
        )
        self.bottleneck = ConvNormAct((len(dilations) + 1) * width, width)

    def embed(self, features: list[Tensor], images: Tensor) -> Tensor:
        feature = select_level(features, self.level, self.align_corners)
        branches = (branch(feature) for branch in chain([self.image_pool], self.aspp_modules))
        return fuse(self.bottleneck, branches, feature, self.align_corners)


class DeepLabV3Head(_ASPPHead):
    """DeepLabV3 (Chen et al., 2017)."""

    def __init__(
        self,
        spec: FeatureSpec,
        classes: int,
        *,
        width: PositiveInt = 256,
        level: Level = -1,
        dilations: tuple[PositiveInt, ...] = (1, 6, 12, 18),
        dropout: Share = 0.1,
        align_corners: bool = False,
        loss_weight: NonNegativeFloat = 1.0,
    ) -> None:
        super().__init__(width, classes, dropout=dropout, align_corners=align_corners, loss_weight=loss_weight)
        self._add_branches(spec, level, dilations, ConvNormAct)


class DeepLabV3PlusHead(_ASPPHead):
    """DeepLabV3+ (Chen et al., 2018): ASPP with separable convolutions, and a skip connection from `detail_level`.

    By default that is the map nearest to stride 4. A `detail_width` of 0 leaves the skip connection out.
    """

    def __init__(
        self,
        spec: FeatureSpec,
        classes: int,
        *,
        width: PositiveInt = 256,
        level: Level = -1,
        dilations: tuple[PositiveInt, ...] = (1, 6, 12, 18),
        detail_level: int | None = None,
        detail_width: NonNegativeInt = 48,
        dropout: Share = 0.1,
        align_corners: bool = False,
        loss_weight: NonNegativeFloat = 1.0,
    ) -> None:
        super().__init__(width, classes, dropout=dropout, align_corners=align_corners, loss_weight=loss_weight)
        self._add_branches(spec, level, dilations, _make_separable_conv)
        if detail_level is None:
            detail_level = spec.strides.index(min(spec.strides, key=lambda stride: abs(stride - _DETAIL_STRIDE)))
        self.detail_level = detail_level
        [inputs] = get_channels(spec, detail_level)
        self.c1_bottleneck = ConvNormAct(inputs, detail_width, 1) if detail_width else None
        self.sep_bottleneck = nn.Sequential(
            _make_separable_conv(width + detail_width, width), _make_separable_conv(width, width)
        )

    def embed(self, features: list[Tensor], images: Tensor) -> Tensor:
        context = super().embed(features, images)
        if self.c1_bottleneck is not None:
            detail = self.c1_bottleneck(features[self.detail_level])
            context = torch.cat([resize_like(context, detail, self.align_corners), detail], dim=1)
        return self.sep_bottleneck(context)
