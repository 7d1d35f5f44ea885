"""The Swin transformer (Liu et al., 2021)."""

import torch.nn.functional as F
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn

from anysize.models.backbones.base import (
    BlockBackbone,
    DropPath,
    check_indices,
    check_lengths,
    drop_rates,
    initialise,
)
from anysize.models.backbones.swin_attention import WindowAttention
from anysize.models.backbones.tokens import FeedForward, PatchEmbed
from anysize.models.backbones.weight_layouts import load_swin
from anysize.models.parts import FeatureSpec
from anysize.ops.memory import run_in_chunks
from anysize.ops.transformer import WINDOW_KERNELS, fused_mlp
from anysize.settings import Share

_VALUES_AT_ONCE, _FEWEST_ROWS = 1 << 19, 512
"""Of a block's input. Its hidden layer then fits the cache, and its products still have rows enough to be quick."""


class SwinBlock(nn.Module):
    def __init__(self, width: int, attention: WindowAttention, mlp_ratio: float, drop_path: float) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(width)
        self.attn = attention
        self.norm2 = nn.LayerNorm(width)
        self.ffn = FeedForward(width, mlp_ratio)
        self.drop_path = DropPath(drop_path)

    def forward(self, tokens: Tensor) -> Tensor:
        """(N, H, W, C) to the same."""
        kernel = WINDOW_KERNELS.choose(tokens)
        if kernel is None:
            return self._finish(tokens, self.attn(self.norm1(tokens)))
        size, cells = tokens.shape[1:3], tokens.flatten(1, 2)
        # Stochastic depth draws once for a whole image.
        rows = cells.shape[1] if self.training else max(_VALUES_AT_ONCE // cells[:, 0].numel(), _FEWEST_ROWS)
        projected = run_in_chunks(lambda part: self.attn.qkv(self.norm1(part)), cells, rows=rows)
        mixed = self.attn.mix(projected.unflatten(1, size), kernel).flatten(1, 2)
        del projected
        done = run_in_chunks(lambda part, mix: self._finish(part, self.attn.proj(mix)), cells, mixed, rows=rows)
        return done.unflatten(1, size)

    def _finish(self, tokens: Tensor, attended: Tensor) -> Tensor:
        tokens = tokens + self.drop_path(attended)
        normed = self.norm2(tokens)
        fused = fused_mlp(normed, self.ffn.fc1, self.ffn.fc2, gelu=True)
        return tokens + self.drop_path(self.ffn(normed) if fused is None else fused)


class PatchMerging(nn.Module):
    """(N, H, W, C) to (N, H / 2, W / 2, 2C), rounding up. Channel c of the cell (dy, dx) goes to 4c + 2dy + dx."""

    def __init__(self, width: int, norm: bool) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(4 * width) if norm else nn.Identity()
        self.reduction = nn.Linear(4 * width, 2 * width, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = F.pad(tokens, (0, 0, 0, tokens.shape[2] % 2, 0, tokens.shape[1] % 2))
        cells = tokens.unflatten(2, (-1, 2)).unflatten(1, (-1, 2))
        return self.reduction(self.norm(cells.permute(0, 1, 3, 5, 2, 4).flatten(3)))


class SwinStage(nn.Module):
    def __init__(self, blocks: list[SwinBlock], downsample: PatchMerging | None) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(blocks)
        self.downsample = downsample


class Swin(BlockBackbone):
    """The defaults are Swin-T. `frozen_stages` is -1 for none, 0 for the patch embedding, n for n stages as well."""

    def __init__(
        self,
        bands: int,
        *,
        width: PositiveInt = 96,
        depths: tuple[PositiveInt, ...] = (2, 2, 6, 2),
        heads: tuple[PositiveInt, ...] = (3, 6, 12, 24),
        window: PositiveInt = 7,
        patch: PositiveInt = 4,
        mlp_ratio: PositiveFloat = 4.0,
        qkv_bias: bool = True,
        patch_norm: bool = True,
        drop_path: Share = 0.1,
        out_indices: tuple[NonNegativeInt, ...] = (0, 1, 2, 3),
        frozen_stages: int = -1,
    ) -> None:
        super().__init__()
        check_lengths(len(depths), heads=heads)
        check_indices(out_indices, len(depths), "stages")
        self.patch_embed = PatchEmbed(bands, width, patch, norm=patch_norm)
        stages = []
        for index, rates in enumerate(drop_rates(drop_path, depths)[: out_indices[-1] + 1]):
            channels, blocks = width << index, []
            for block, rate in enumerate(rates):
                attention = WindowAttention(channels, heads[index], window, block % 2 * (window // 2), qkv_bias)
                blocks.append(SwinBlock(channels, attention, mlp_ratio, rate))
            stages.append(SwinStage(blocks, PatchMerging(channels, patch_norm) if index < out_indices[-1] else None))
        self.stages = nn.ModuleList(stages)
        self._stages = stages
        self._norms = {index: nn.LayerNorm(width << index) for index in out_indices}
        for index, norm in self._norms.items():
            self.add_module(f"norm{index}", norm)
        initialise(self, nn.Linear)
        self.freeze([self.patch_embed, *stages][: max(frozen_stages + 1, 0)])
        self.freeze(norm for index, norm in self._norms.items() if index < frozen_stages)
        strides = tuple(patch << index for index in out_indices)
        self.spec = FeatureSpec(tuple(width << index for index in out_indices), strides, strides[-1], bands=bands)

    def forward(self, images: Tensor) -> list[Tensor]:
        tokens, features = self.patch_embed(images), []
        for index, stage in enumerate(self._stages):
            for block in stage.blocks:
                tokens = self.run(block, tokens)
            if index in self._norms:
                features.append(self._norms[index](tokens).permute(0, 3, 1, 2))
            if stage.downsample is not None:
                tokens = stage.downsample(tokens)
        return features

    def load_pretrained(self, source: str) -> None:
        load_swin(self, source)

    def layer_depths(self) -> dict[str, int]:
        return self.depths_of([[self.patch_embed], *([stage] for stage in self.stages)])
