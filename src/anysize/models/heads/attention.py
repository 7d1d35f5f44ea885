"""Per-pixel heads that gather context by attention: non-local networks, GCNet, DANet and OCRNet."""

from typing import Annotated

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn

from anysize.models.heads.dense import DenseHead
from anysize.models.heads.levels import Level, get_channels, select_level
from anysize.models.heads.stages import build_base
from anysize.models.layers import ChannelNorm, ConvNormAct, resize_like, to_maps, without_autocast
from anysize.models.parts import FeatureSpec
from anysize.models.registry import OCR_BASE
from anysize.models.settings import LossSettings, PartSettings
from anysize.settings import Share


def _attend(queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
    """Attend from each cell of `queries` (N, D, h, w) to all cells of `keys` and `values`. Return (N, C, h, w)."""
    # The fused kernel, which never stores the weights of all pairs, needs equally wide inputs. Zeros change no product.
    width = max(queries.shape[1], values.shape[1])
    rows = (F.pad(maps.flatten(2).mT, (0, width - maps.shape[1])).contiguous() for maps in (queries, keys, values))
    query_rows, key_rows, value_rows = (tokens[:, None] for tokens in rows)
    attended = F.scaled_dot_product_attention(query_rows, key_rows, value_rows, scale=scale)
    return to_maps(attended[:, 0, :, : values.shape[1]], queries)


def _pool(feature: Tensor, logits: Tensor) -> Tensor:
    """Return (N, C, K, 1): the averages of `feature` (N, C, h, w), weighted by a softmax of each of K planes."""
    with without_autocast(feature):  # In half precision, the weights of a large map would underflow.
        averages = feature.flatten(2).float() @ logits.flatten(2).float().softmax(2).mT
    return averages[..., None].to(feature.dtype)


class NonLocalBlock(nn.Module):
    def __init__(self, width: int, inner: int, scale: float, disentangled: bool) -> None:
        super().__init__()
        self.scale = scale
        self.theta, self.phi, self.g = (nn.Conv2d(width, inner, 1) for _ in range(3))
        self.conv_mask = nn.Conv2d(width, 1, 1) if disentangled else None
        self.conv_out = ConvNormAct(inner, width, 1, act=None)
        nn.init.zeros_(self.conv_out.get_parameter("bn.weight"))

    def forward(self, feature: Tensor) -> Tensor:
        queries, keys, values = self.theta(feature), self.phi(feature), self.g(feature)
        if self.conv_mask is None:
            return feature + self.conv_out(_attend(queries, keys, values, self.scale))
        queries, keys = (maps - maps.mean((2, 3), keepdim=True) for maps in (queries, keys))
        context = _attend(queries, keys, values, self.scale) + _pool(values, self.conv_mask(feature))
        return feature + self.conv_out(context)


class GlobalContextBlock(nn.Module):
    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        self.conv_mask = nn.Conv2d(width, 1, 1)
        expand = nn.Conv2d(inner, width, 1)
        for parameter in expand.parameters():
            nn.init.zeros_(parameter)
        self.channel_add_conv = nn.Sequential(nn.Conv2d(width, inner, 1), ChannelNorm(inner), nn.ReLU(), expand)

    def forward(self, feature: Tensor) -> Tensor:
        return feature + self.channel_add_conv(_pool(feature, self.conv_mask(feature)))


class _ContextBlockHead(DenseHead):
    """Two convolutions with a block between them. `concat_input` adds one more, over their input and their output."""

    def _add_layers(self, spec: FeatureSpec, level: Level, block: nn.Module, concat_input: bool) -> None:
        inputs, width = sum(get_channels(spec, level)), self.classifier.in_channels
        self.level = level
        self.convs = nn.ModuleList([ConvNormAct(inputs, width), ConvNormAct(width, width)])
        self.block = block
        self.conv_cat = ConvNormAct(inputs + width, width) if concat_input else None

    def embed(self, features: list[Tensor], images: Tensor) -> Tensor:
        feature = select_level(features, self.level, self.align_corners)
        result = self.convs[1](self.block(self.convs[0](feature)))
        return result if self.conv_cat is None else self.conv_cat(torch.cat([feature, result], dim=1))


class NonLocalHead(_ContextBlockHead):
    """Self-attention between all cells of one map (Wang et al., 2018), on `width // reduction` channels.

    `disentangled` centres the queries and keys, and adds a term that all cells share (DNLNet; Yin et al., 2020).
    """

    def __init__(
        self,
        spec: FeatureSpec,
        classes: int,
        *,
        width: PositiveInt = 256,
        level: Level = -1,
        reduction: PositiveInt = 2,
        temperature: PositiveFloat = 1.0,
        disentangled: bool = False,
        concat_input: bool = True,
        dropout: Share = 0.1,
        align_corners: bool = False,
        loss_weight: NonNegativeFloat = 1.0,
    ) -> None:
        super().__init__(width, classes, dropout=dropout, align_corners=align_corners, loss_weight=loss_weight)
        inner = max(width // reduction, 1)
        self._add_layers(
            spec, level, NonLocalBlock(width, inner, inner**-0.5 / temperature, disentangled), concat_input
        )


class GCNetHead(_ContextBlockHead):
    """GCNet (Cao et al., 2019): adds one attention-weighted average of the map, through `ratio * width` channels."""

    def __init__(
        self,
        spec: FeatureSpec,
        classes: int,
        *,
        width: PositiveInt = 256,
        level: Level = -1,
        ratio: Annotated[float, Field(gt=0, le=16)] = 0.25,
        concat_input: bool = True,
        dropout: Share = 0.1,
        align_corners: bool = False,
        loss_weight: NonNegativeFloat = 1.0,
    ) -> None:
        super().__init__(width, classes, dropout=dropout, align_corners=align_corners, loss_weight=loss_weight)
        self._add_layers(spec, level, GlobalContextBlock(width, max(int(ratio * width), 1)), concat_input)


class PositionAttention(nn.Module):
    def __init__(self, width: int, key_width: int) -> None:
        super().__init__()
        self.query_project, self.key_project = nn.Conv2d(width, key_width, 1), nn.Conv2d(width, key_width, 1)
        self.value_project = nn.Conv2d(width, width, 1)
        self.gamma = nn.Parameter(torch.zeros(1))

    def forward(self, feature: Tensor) -> Tensor:
        queries, keys, values = self.query_project(feature), self.key_project(feature), self.value_project(feature)
        return feature + self.gamma * _attend(queries, keys, values, 1.0)


class ChannelAttention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gamma = nn.Parameter(torch.zeros(1))

    def forward(self, feature: Tensor) -> Tensor:
        with without_autocast(feature):  # A sum over all cells overflows half precision.
            rows = feature.flatten(2).float()
            # The published models negate the similarities, unlike the paper's formula.
            attended = (-rows @ rows.mT).softmax(2) @ rows
        return feature + self.gamma * attended.view(feature.shape)


class DANetHead(DenseHead):
    """DANet (Fu et al., 2019): sums attention between positions and between channels. Each also has its own loss."""

    def __init__(
        self,
        spec: FeatureSpec,
        classes: int,
        *,
        width: PositiveInt = 256,
        level: Level = -1,
        key_width: PositiveInt = 64,
        dropout: Share = 0.1,
        align_corners: bool = False,
        loss_weight: NonNegativeFloat = 1.0,
    ) -> None:
        super().__init__(width, classes, dropout=dropout, align_corners=align_corners, loss_weight=loss_weight)
        self.level, inputs = level, sum(get_channels(spec, level))
        self.position, self.channel = (
            nn.Sequential(ConvNormAct(inputs, width), attention, ConvNormAct(width, width))
            for attention in (PositionAttention(width, key_width), ChannelAttention())
        )
        self.position_classifier, self.channel_classifier = nn.Conv2d(width, classes, 1), nn.Conv2d(width, classes, 1)

    def embed(self, features: list[Tensor], images: Tensor) -> Tensor:
        feature = select_level(features, self.level, self.align_corners)
        return self.position(feature) + self.channel(feature)

    def losses(
        self, features: list[Tensor], images: Tensor, labels: Tensor, settings: LossSettings
    ) -> dict[str, Tensor]:
        feature = select_level(features, self.level, self.align_corners)
        position, channel = self.position(feature), self.channel(feature)
        return (
            self.compare(self.classifier(self.dropout(position + channel)), labels, settings)
            | self.compare(self.position_classifier(self.dropout(position)), labels, settings, "position.")
            | self.compare(self.channel_classifier(self.dropout(channel)), labels, settings, "channel.")
        )


class OCRHead(DenseHead):
    """OCRNet (Yuan et al., 2020): each cell attends to the average features of each class's region.

    The regions come from `base`, which is another per-pixel head with a loss of its own.
    """

    def __init__(
        self,
        spec: FeatureSpec,
        classes: int,
        *,
        width: PositiveInt = 512,
        level: Level = -1,
        key_width: PositiveInt | None = None,
        base: PartSettings = OCR_BASE,
        dropout: Share = 0.1,
        align_corners: bool = False,
        loss_weight: NonNegativeFloat = 1.0,
    ) -> None:
        super().__init__(width, classes, dropout=dropout, align_corners=align_corners, loss_weight=loss_weight)
        self.level, self.key_width = level, key_width or max(width // 2, 1)
        self.base = build_base(base, spec, classes)
        self.bottleneck = ConvNormAct(sum(get_channels(spec, level)), width)
        self.query_project, self.key_project = (
            nn.Sequential(ConvNormAct(width, self.key_width, 1), ConvNormAct(self.key_width, self.key_width, 1))
            for _ in range(2)
        )
        self.value_project = ConvNormAct(width, self.key_width, 1)
        self.out_project = ConvNormAct(self.key_width, width, 1)
        self.merge = ConvNormAct(2 * width, width, 1)

    def embed(self, features: list[Tensor], images: Tensor) -> Tensor:
        return self._refine(features, self.base(features, images))

    def _refine(self, features: list[Tensor], coarse_logits: Tensor) -> Tensor:
        cells = self.bottleneck(select_level(features, self.level, self.align_corners))
        regions = _pool(cells, resize_like(coarse_logits, cells, self.align_corners))
        queries, keys, values = self.query_project(cells), self.key_project(regions), self.value_project(regions)
        context = self.out_project(_attend(queries, keys, values, self.key_width**-0.5))
        return self.merge(torch.cat([context, cells], dim=1))

    def losses(
        self, features: list[Tensor], images: Tensor, labels: Tensor, settings: LossSettings
    ) -> dict[str, Tensor]:
        coarse_logits = self.base(features, images)
        logits = self.classifier(self.dropout(self._refine(features, coarse_logits)))
        return self.compare(logits, labels, settings) | self.base.compare(coarse_logits, labels, settings, "base.")
