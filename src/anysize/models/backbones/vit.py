"""Plain vision transformers: ViT, MAE, BEiT and DINOv2 differ only in their options."""

from typing import Literal

import torch
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn

from anysize.geometry import Size
from anysize.models.backbones.base import BlockBackbone, DropPath, check_indices, drop_rates, initialise
from anysize.models.backbones.positions import resample_absolute
from anysize.models.backbones.tokens import FeedForward, PatchEmbed
from anysize.models.backbones.vit_attention import GridAttention, QkvBias
from anysize.models.backbones.weight_layouts import load_vit
from anysize.models.parts import FeatureSpec
from anysize.settings import Share


class ViTLayer(nn.Module):
    def __init__(
        self, width: int, attention: GridAttention, mlp_ratio: float, scale: float | None, eps: float, drop_path: float
    ) -> None:
        super().__init__()
        self.ln1 = nn.LayerNorm(width, eps)
        self.attn = attention
        self.ln2 = nn.LayerNorm(width, eps)
        self.ffn = FeedForward(width, mlp_ratio)
        self.gamma_1, self.gamma_2 = (nn.Parameter(scale * torch.ones(width)) if scale else None for _ in range(2))
        self.drop_path = DropPath(drop_path)

    def forward(self, tokens: Tensor, grid: Size) -> Tensor:
        tokens = self._add(tokens, self.attn(self.ln1(tokens), grid), self.gamma_1)
        return self._add(tokens, self.ffn(self.ln2(tokens)), self.gamma_2)

    def _add(self, tokens: Tensor, branch: Tensor, scale: Tensor | None) -> Tensor:
        return tokens + self.drop_path(branch if scale is None else scale * branch)


class ViT(BlockBackbone):
    """The defaults are ViT-B/16. Every output has the stride `patch`, so most heads want a neck.

    The `absolute` and `relative` position tables are kept for `grid` (in patches, height first) and are resampled for
    each input. `final_norm` says which outputs pass through the closing norm: "last" is the last layer's only.
    Without `pad`, pixels beyond the last whole patch are dropped.
    """

    def __init__(
        self,
        bands: int,
        *,
        width: PositiveInt = 768,
        depth: PositiveInt = 12,
        heads: PositiveInt = 12,
        patch: PositiveInt = 16,
        grid: tuple[PositiveInt, PositiveInt] = (14, 14),
        absolute: bool = True,
        relative: bool = False,
        qkv_bias: QkvBias = "qkv",
        layer_scale: PositiveFloat | None = None,
        mlp_ratio: PositiveFloat = 4.0,
        eps: PositiveFloat = 1e-6,
        final_norm: Literal["none", "last", "all"] = "none",
        pad: bool = True,
        drop_path: Share = 0.1,
        out_indices: tuple[NonNegativeInt, ...] = (3, 5, 7, 11),
    ) -> None:
        super().__init__()
        check_indices(out_indices, depth, "layers")
        self.grid, self.out_indices = grid, out_indices
        self.patch_embed = PatchEmbed(bands, width, patch, pad=pad)
        self.cls_token = nn.Parameter(0.02 * torch.randn(1, 1, width))
        self.pos_embed = nn.Parameter(0.02 * torch.randn(1, 1 + grid[0] * grid[1], width)) if absolute else None
        self.layers = nn.ModuleList()
        for rate in drop_rates(drop_path, [depth])[0][: out_indices[-1] + 1]:
            attention = GridAttention(width, heads, qkv_bias, grid if relative else None)
            self.layers.append(ViTLayer(width, attention, mlp_ratio, layer_scale, eps, rate))
        self._normed = {"none": set(), "last": {depth - 1}, "all": set(out_indices)}[final_norm] & set(out_indices)
        self.ln1 = nn.LayerNorm(width, eps) if self._normed else nn.Identity()
        self.depth = depth
        initialise(self, nn.Linear)
        count = len(out_indices)
        self.spec = FeatureSpec((width,) * count, (patch,) * count, patch, 1 if pad else patch, bands)

    def forward(self, images: Tensor) -> list[Tensor]:
        patches = self.patch_embed(images)
        grid = patches.shape[1], patches.shape[2]
        tokens = torch.cat([self.cls_token.expand(len(images), -1, -1), patches.flatten(1, 2)], dim=1)
        if self.pos_embed is not None:
            tokens = tokens + resample_absolute(self.pos_embed, self.grid, grid)
        features = []
        for index, layer in enumerate(self.layers):
            tokens = self.run(layer, tokens, grid)
            if index in self.out_indices:
                cells = self.ln1(tokens[:, 1:]) if index in self._normed else tokens[:, 1:].contiguous()
                features.append(cells.unflatten(1, grid).permute(0, 3, 1, 2))
        return features

    def load_pretrained(self, source: str) -> None:
        load_vit(self, source, self.grid, self.depth)

    def layer_depths(self) -> dict[str, int]:
        return self.depths_of([[self.patch_embed, self.cls_token, self.pos_embed], *([layer] for layer in self.layers)])
