"""Plain vision transformers. ViT, MAE, BEiT and DINOv2 differ only in their options."""

from typing import Literal

import torch
import torch.nn.functional as F
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from anysize.geometry import Size
from anysize.models.backbones.base import (
    BlockBackbone,
    DropPath,
    Layers,
    check_indices,
    init_normal,
    schedule_drop_path,
)
from anysize.models.backbones.transformer import (
    CLASS_ROWS,
    MAX_CHUNK_VALUES,
    Mlp,
    PatchEmbed,
    count_offsets,
    get_head_width,
    pair_biases,
    resample_absolute,
    resample_relative,
)
from anysize.models.backbones.weight_layouts import load_vit
from anysize.models.parts import FeatureSpec
from anysize.ops.linear import linear
from anysize.ops.transformer import fast_self_attention
from anysize.settings import Share

QkvBias = Literal["qkv", "qv", "none"]


class GridAttention(nn.Module):
    """Self-attention over the class token and all patches. With a `table_grid`, it adds relative position biases."""

    def __init__(self, width: int, heads: int, bias: QkvBias, table_grid: Size | None) -> None:
        super().__init__()
        self.heads, self.head_width, self.table_grid = heads, get_head_width(width, heads), table_grid
        self.qkv = nn.Linear(width, 3 * width, bias=bias == "qkv")
        self.q_bias, self.v_bias = (nn.Parameter(torch.zeros(width)) if bias == "qv" else None for _ in range(2))
        self.proj = nn.Linear(width, width)
        if table_grid is not None:
            row_offsets, column_offsets = count_offsets(table_grid)
            self.relative_position_bias_table = nn.Parameter(
                torch.zeros(row_offsets * column_offsets + CLASS_ROWS, heads)
            )

    def forward(self, tokens: Tensor, grid: Size) -> Tensor:
        """Map tokens (N, 1 + cells of `grid`, C) to the same shape."""
        bias: Tensor | None = self.qkv.bias
        if self.q_bias is not None and self.v_bias is not None:
            bias = torch.cat([self.q_bias, torch.zeros_like(self.q_bias), self.v_bias])
        projected = linear(tokens, self.qkv.weight, bias).unflatten(2, (3, self.heads, self.head_width))
        if self.table_grid is None:
            attended = fast_self_attention(projected)
        else:
            queries, keys, values = projected.permute(2, 0, 3, 1, 4)
            table = resample_relative(self.relative_position_bias_table, self.table_grid, grid).T.to(queries.dtype)
            attended = _attend_with_biases(queries, keys, values, table, grid).transpose(1, 2).flatten(2)
        return linear(attended, self.proj.weight, self.proj.bias)


def _attend_with_biases(queries: Tensor, keys: Tensor, values: Tensor, table: Tensor, grid: Size) -> Tensor:
    """Attend on (N, heads, 1 + cells, D), adding the biases in `table` (heads, offsets + CLASS_ROWS).

    The bias of every pair would take 0.5 GB a layer at 56 x 56, so it is built for a few rows of queries at a time.
    """
    height, width = grid
    heads, count = queries.shape[1:3]
    keys, values = keys.flip(2), values.flip(2)  # The order of `pair_biases`; the class token is now last.
    offset_biases = table[:, :-CLASS_ROWS].contiguous().view(heads, *count_offsets(grid))
    from_class, to_class, within_class = table[:, -CLASS_ROWS:, None, None].unbind(1)

    def attend_rows(row_queries: Tensor, row_biases: Tensor) -> Tensor:
        bias = table.new_empty(heads, row_queries.shape[2], count)
        bias[:, :, -1:] = to_class
        bias[:, :, :-1].view(heads, -1, width, height, width).copy_(pair_biases(row_biases, grid))
        return F.scaled_dot_product_attention(row_queries, keys, values, bias[None])

    class_bias = torch.cat([from_class.expand(-1, -1, count - 1), within_class], dim=2)
    parts = [F.scaled_dot_product_attention(queries[:, :, :1], keys, values, class_bias[None])]
    step = max(1, MAX_CHUNK_VALUES // (heads * width * count))
    # Each chunk of the bias is recomputed in the backward pass. Otherwise training would keep them all.
    recompute = step < height and torch.is_grad_enabled()
    for top, row_queries in zip(range(0, height, step), queries[:, :, 1:].split(step * width, dim=2), strict=True):
        inputs = row_queries, offset_biases[:, top : top + step + height - 1]
        parts.append(checkpoint(attend_rows, *inputs, use_reentrant=False) if recompute else attend_rows(*inputs))
    return torch.cat(parts, dim=2)


class ViTLayer(nn.Module):
    def __init__(
        self, width: int, attention: GridAttention, mlp_ratio: float, scale: float | None, eps: float, drop_path: float
    ) -> None:
        super().__init__()
        self.ln1 = nn.LayerNorm(width, eps)
        self.attn = attention
        self.ln2 = nn.LayerNorm(width, eps)
        self.ffn = Mlp(width, mlp_ratio)
        self.gamma_1, self.gamma_2 = (nn.Parameter(torch.full((width,), scale)) if scale else None for _ in range(2))
        self.drop_path = DropPath(drop_path)

    def forward(self, tokens: Tensor, grid: Size) -> Tensor:
        tokens = self._add(tokens, self.attn(self.ln1(tokens), grid), self.gamma_1)
        return self._add(tokens, self.ffn(self.ln2(tokens)), self.gamma_2)

    def _add(self, tokens: Tensor, branch: Tensor, scale: Tensor | None) -> Tensor:
        return tokens + self.drop_path(branch if scale is None else scale * branch)


class ViT(BlockBackbone):
    """The defaults are ViT-B/16. Every output has the stride `patch`, so most heads need a neck.

    The `absolute` and `relative` position tables are stored for `grid` (in patches, height first) and are resampled for
    each input. `final_norm` says which outputs pass through the final LayerNorm: "last" means only the last layer's.
    Without `pad`, pixels beyond the last whole patch are dropped. `interpolation` resamples the absolute table.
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
        class_token: bool = True,
        interpolation: Literal["bicubic", "bilinear"] = "bicubic",
        drop_path: Share = 0.1,
        out_indices: tuple[NonNegativeInt, ...] = (3, 5, 7, 11),
    ) -> None:
        super().__init__()
        check_indices(out_indices, depth, "layers")
        if relative and not class_token:
            raise ValueError("relative positions need the class token")
        self.grid, self.out_indices, self.interpolation = grid, out_indices, interpolation
        self.patch_embed = PatchEmbed(bands, width, patch, pad=pad)
        self.cls_token = nn.Parameter(torch.empty(1, 1, width).normal_(std=0.02)) if class_token else None
        self.pos_embed = (
            nn.Parameter(torch.empty(1, 1 + grid[0] * grid[1], width).normal_(std=0.02)) if absolute else None
        )
        self.layers = nn.ModuleList()
        for rate in schedule_drop_path(drop_path, [depth])[0][: out_indices[-1] + 1]:
            attention = GridAttention(width, heads, qkv_bias, grid if relative else None)
            self.layers.append(ViTLayer(width, attention, mlp_ratio, layer_scale, eps, rate))
        normed_layers = {"none": set(), "last": {depth - 1}, "all": set(out_indices)}[final_norm]
        self._normed = normed_layers & set(out_indices)
        self.ln1 = nn.LayerNorm(width, eps) if self._normed else nn.Identity()
        self.depth = depth
        init_normal(self, nn.Linear)
        count = len(out_indices)
        self.spec = FeatureSpec((width,) * count, (patch,) * count, patch, 1 if pad else patch, bands)

    def forward(self, images: Tensor) -> list[Tensor]:
        patches = self.patch_embed(images)
        grid = patches.shape[1], patches.shape[2]
        tokens, first = patches.flatten(1, 2), int(self.cls_token is not None)
        if self.cls_token is not None:
            tokens = torch.cat([self.cls_token.expand(len(images), -1, -1), tokens], dim=1)
        if self.pos_embed is not None:
            tokens = tokens + resample_absolute(self.pos_embed, self.grid, grid, self.interpolation)[:, 1 - first :]
        features = []
        for index, layer in enumerate(self.layers):
            tokens = self.run(layer, tokens, grid)
            if index in self.out_indices:
                cells = self.ln1(tokens[:, first:]) if index in self._normed else tokens[:, first:].contiguous()
                features.append(cells.unflatten(1, grid).permute(0, 3, 1, 2))
        return features

    def load_pretrained(self, source: str) -> None:
        load_vit(self, source, self.grid, self.depth)

    def list_layers(self) -> Layers:
        return [[self.patch_embed, self.cls_token, self.pos_embed], *([layer] for layer in self.layers)]
