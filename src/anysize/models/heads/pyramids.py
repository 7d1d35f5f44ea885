"""Per-pixel heads that merge several feature maps with few layers: SegFormer, Semantic FPN and SegNeXt."""

from collections import OrderedDict

import torch
import torch.nn.functional as F
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor, nn

from anysize.models.heads.dense import DenseHead
from anysize.models.heads.levels import choose_levels, fuse, get_channels
from anysize.models.layers import ConvNormAct, ScaleUp, resize_like, without_autocast
from anysize.models.parts import FeatureSpec
from anysize.settings import Share


class SegFormerHead(DenseHead):
    """SegFormer (Xie et al., 2021): projects each of `levels` to `width`, and fuses them at the first one's size."""

    def __init__(
        self,
        spec: FeatureSpec,
        classes: int,
        *,
        width: PositiveInt = 256,
        levels: tuple[int, ...] | None = None,
        dropout: Share = 0.1,
        align_corners: bool = False,
        loss_weight: NonNegativeFloat = 1.0,
    ) -> None:
        super().__init__(width, classes, dropout=dropout, align_corners=align_corners, loss_weight=loss_weight)
        self.levels = choose_levels(spec, levels)
        self.convs = nn.ModuleList(ConvNormAct(channels, width, 1) for channels in get_channels(spec, self.levels))
        self.fusion_conv = ConvNormAct(len(self.levels) * width, width, 1)

    def embed(self, features: list[Tensor], images: Tensor) -> Tensor:
        maps = (conv(features[level]) for conv, level in zip(self.convs, self.levels, strict=True))
        return fuse(self.fusion_conv, maps, features[self.levels[0]], self.align_corners)


class SemanticFPNHead(DenseHead):
    """Semantic FPN (Kirillov et al., 2019): brings each of `levels` to the first one's size in steps, and sums them.

    Each step is a convolution and a doubling of the size. `strides` replaces the maps' own in counting the steps.
    """

    def __init__(
        self,
        spec: FeatureSpec,
        classes: int,
        *,
        width: PositiveInt = 128,
        levels: tuple[int, ...] | None = None,
        strides: tuple[PositiveInt, ...] | None = None,
        dropout: Share = 0.1,
        align_corners: bool = False,
        loss_weight: NonNegativeFloat = 1.0,
    ) -> None:
        super().__init__(width, classes, dropout=dropout, align_corners=align_corners, loss_weight=loss_weight)
        self.levels = choose_levels(spec, levels)
        channels = get_channels(spec, self.levels)
        strides = strides or tuple(spec.strides[level] for level in self.levels)
        self.scale_heads = nn.ModuleList()
        for inputs, stride in zip(channels, strides, strict=True):
            layers = nn.Sequential()
            for step in range(max((stride // strides[0]).bit_length() - 1, 1)):
                layers.append(ConvNormAct(width if step else inputs, width))
                if stride != strides[0]:
                    layers.append(ScaleUp(2, align_corners))
            self.scale_heads.append(layers)

    def embed(self, features: list[Tensor], images: Tensor) -> Tensor:
        maps = (layers(features[level]) for layers, level in zip(self.scale_heads, self.levels, strict=True))
        first = next(maps)
        return sum((resize_like(later, first, self.align_corners) for later in maps), first)


def _factorise(matrix: Tensor, bases: Tensor, steps: int) -> Tensor:
    """Return a low-rank approximation of the non-negative `matrix` (N, C, pixels), starting from `bases` (N, C, rank).

    It uses the multiplicative updates of non-negative matrix factorisation (Lee and Seung, 2001).
    """

    def update(factor: Tensor, target: Tensor, other: Tensor) -> Tensor:
        return factor * (target @ other) / (factor @ (other.mT @ other) + 1e-6)

    codes = (matrix.mT @ bases).softmax(2)
    for _ in range(steps):
        codes = update(codes, matrix.mT, bases)
        bases = update(bases, matrix, codes)
    return bases @ update(codes, matrix.mT, bases).mT


class SegNeXtHead(DenseHead):
    """SegNeXt's light Hamburger (Geng et al., 2021): adds a low-rank approximation of the fused `levels` as context.

    The approximation starts from random bases in training. Prediction starts from stored ones, so that it repeats.
    """

    bases: Tensor

    def __init__(
        self,
        spec: FeatureSpec,
        classes: int,
        *,
        width: PositiveInt = 256,
        context_width: PositiveInt | None = None,
        levels: tuple[int, ...] | None = None,
        groups: PositiveInt = 32,
        rank: PositiveInt = 16,
        train_steps: NonNegativeInt = 6,
        steps: NonNegativeInt = 7,
        dropout: Share = 0.1,
        align_corners: bool = False,
        loss_weight: NonNegativeFloat = 1.0,
    ) -> None:
        super().__init__(width, classes, dropout=dropout, align_corners=align_corners, loss_weight=loss_weight)

        def project(inputs: int, outputs: int, act: nn.Module) -> nn.Sequential:
            conv = nn.Conv2d(inputs, outputs, 1, bias=False)
            return nn.Sequential(OrderedDict(conv=conv, gn=nn.GroupNorm(groups, outputs), act=act))

        context = context_width or width
        self.levels, self.train_steps, self.steps = choose_levels(spec, levels, 3), train_steps, steps
        self.squeeze = project(sum(get_channels(spec, self.levels)), context, nn.ReLU())
        self.ham_in = nn.Conv2d(context, context, 1)
        self.ham_out = project(context, context, nn.Identity())
        self.align = project(context, width, nn.ReLU())
        self.register_buffer("bases", torch.rand(context, rank))

    def embed(self, features: list[Tensor], images: Tensor) -> Tensor:
        maps = [features[level] for level in self.levels]
        fused = fuse(self.squeeze, maps, maps[0], self.align_corners)
        matrix = self.ham_in(fused).relu().flatten(2)
        bases = torch.rand(len(matrix), *self.bases.shape, device=matrix.device) if self.training else self.bases[None]
        with without_autocast(matrix):
            steps = self.train_steps if self.training else self.steps
            context = _factorise(matrix.float(), F.normalize(bases.float(), dim=1), steps)
        return self.align((fused + self.ham_out(context.to(matrix.dtype).view(fused.shape))).relu())
