"""SegFormer's Mix Transformer (Xie et al., 2021) and Twins-PCPVT (Chu et al., 2021). Tokens are (N, h, w, C)."""

import math

import torch.nn.functional as F
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn

from anysize.models.backbones.base import (
    BlockBackbone,
    DropPath,
    Layers,
    check_indices,
    check_lengths,
    init_normal,
    schedule_drop_path,
)
from anysize.models.backbones.transformer import PatchEmbed, get_head_width
from anysize.models.backbones.weight_layouts import load_mit
from anysize.models.layers import make_depthwise
from anysize.models.parts import FeatureSpec
from anysize.settings import Share


def _convolve(conv: nn.Module, tokens: Tensor) -> Tensor:
    return conv(tokens.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)


class ReducedAttention(nn.Module):
    """Self-attention with one key and value for each square of `reduction` x `reduction` tokens."""

    def __init__(self, width: int, heads: int, reduction: int, eps: float) -> None:
        super().__init__()
        self.head_shape = heads, get_head_width(width, heads)
        self.qkv = nn.Linear(width, 3 * width)
        self.proj = nn.Linear(width, width)
        self.sr = nn.Conv2d(width, width, reduction, reduction) if reduction > 1 else None
        self.norm = nn.LayerNorm(width, eps) if reduction > 1 else nn.Identity()

    def forward(self, tokens: Tensor) -> Tensor:
        reduced = tokens if self.sr is None else self.norm(_convolve(self.sr, tokens))
        weights, biases = self.qkv.weight.chunk(3), self.qkv.bias.chunk(3)
        queries, keys, values = (
            F.linear(source.flatten(1, 2), weight, bias).unflatten(2, self.head_shape).transpose(1, 2)
            for source, weight, bias in zip((tokens, reduced, reduced), weights, biases, strict=True)
        )
        attended = F.scaled_dot_product_attention(queries, keys, values)
        return self.proj(attended.transpose(1, 2).flatten(2)).view(tokens.shape)


class ReducedAttentionBlock(nn.Module):
    """Attention and a feed-forward network. If `mixes`, that has a depthwise convolution, which encodes position."""

    def __init__(
        self, attention: ReducedAttention, mlp_ratio: float, mixes: bool, eps: float, drop_path: float
    ) -> None:
        super().__init__()
        width = attention.proj.out_features
        hidden = int(mlp_ratio * width)
        self.norm1 = nn.LayerNorm(width, eps)
        self.attn = attention
        self.norm2 = nn.LayerNorm(width, eps)
        self.fc1 = nn.Linear(width, hidden)
        self.dwconv = make_depthwise(hidden) if mixes else None
        self.fc2 = nn.Linear(hidden, width)
        self.drop_path = DropPath(drop_path)

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = tokens + self.drop_path(self.attn(self.norm1(tokens)))
        hidden = self.fc1(self.norm2(tokens))
        if self.dwconv is not None:
            hidden = _convolve(self.dwconv, hidden)
        return tokens + self.drop_path(self.fc2(F.gelu(hidden)))


class ReducedAttentionStage(nn.Module):
    def __init__(self, embed: nn.Module, blocks: list[nn.Module], position: nn.Module | None, norm: nn.Module) -> None:
        super().__init__()
        self.embed, self.blocks, self.position, self.norm = embed, nn.ModuleList(blocks), position, norm


class MiT(BlockBackbone):
    """The defaults are MiT-B0. A stage's keys and values are coarser than its queries by its entry in `reductions`.

    `twins` makes it Twins-PCPVT, in which one convolution after each stage's first block encodes position, in place of
    one in every block. `stage_norms` ends each stage with a LayerNorm.
    """

    def __init__(
        self,
        bands: int,
        *,
        widths: tuple[PositiveInt, ...] = (32, 64, 160, 256),
        depths: tuple[PositiveInt, ...] = (2, 2, 2, 2),
        heads: tuple[PositiveInt, ...] = (1, 2, 5, 8),
        patches: tuple[PositiveInt, ...] = (7, 3, 3, 3),
        strides: tuple[PositiveInt, ...] = (4, 2, 2, 2),
        reductions: tuple[PositiveInt, ...] = (8, 4, 2, 1),
        mlp_ratios: tuple[PositiveFloat, ...] = (4.0, 4.0, 4.0, 4.0),
        twins: bool = False,
        stage_norms: bool = True,
        eps: PositiveFloat = 1e-6,
        drop_path: Share = 0.1,
        out_indices: tuple[NonNegativeInt, ...] = (0, 1, 2, 3),
    ) -> None:
        super().__init__()
        check_lengths(len(depths), widths=widths, heads=heads, patches=patches, strides=strides)
        check_lengths(len(depths), reductions=reductions, mlp_ratios=mlp_ratios)
        check_indices(out_indices, len(depths), "stages")
        self.out_indices, self.twins = out_indices, twins
        self.stages = nn.ModuleList()
        for index, rates in enumerate(schedule_drop_path(drop_path, depths)[: out_indices[-1] + 1]):
            width, blocks = widths[index], list[nn.Module]()
            embed = PatchEmbed((bands, *widths)[index], width, patches[index], strides[index], norm=True, eps=eps)
            for rate in rates:
                attention = ReducedAttention(width, heads[index], reductions[index], eps)
                blocks.append(ReducedAttentionBlock(attention, mlp_ratios[index], not twins, eps, rate))
            norm = nn.LayerNorm(width, eps) if stage_norms else nn.Identity()
            self.stages.append(ReducedAttentionStage(embed, blocks, make_depthwise(width) if twins else None, norm))
        init_normal(self, nn.Linear)
        total_strides = [math.prod(strides[: index + 1]) for index in range(len(self.stages))]
        key_strides = [stride * reduction for stride, reduction in zip(total_strides, reductions, strict=False)]
        level_widths, level_strides = zip(*((widths[i], total_strides[i]) for i in out_indices), strict=True)
        self.spec = FeatureSpec(level_widths, level_strides, math.lcm(*key_strides), max(key_strides), bands)

    def forward(self, images: Tensor) -> list[Tensor]:
        maps = [images]
        for stage in self.stages:
            assert isinstance(stage, ReducedAttentionStage)
            tokens = stage.embed(maps[-1])
            for index, block in enumerate(stage.blocks):
                tokens = self.run(block, tokens)
                if index == 0 and stage.position is not None:
                    tokens = tokens + _convolve(stage.position, tokens)
            maps.append(stage.norm(tokens).permute(0, 3, 1, 2))
        return [maps[index + 1] for index in self.out_indices]

    def load_pretrained(self, source: str) -> None:
        load_mit(self, source, self.twins)

    def list_layers(self) -> Layers:
        return [[stage] for stage in self.stages]
