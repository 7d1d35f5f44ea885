"""The Swin transformer (Liu et al., 2021), on inputs of any size."""

from collections.abc import Callable, Iterable
from typing import cast

import torch
import torch.nn.functional as F
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn

from anysize.geometry import round_up
from anysize.models.backbones.base import (
    BlockBackbone,
    DropPath,
    Layers,
    check_indices,
    check_lengths,
    init_normal,
    schedule_drop_path,
)
from anysize.models.backbones.transformer import (
    MAX_CHUNK_VALUES,
    Mlp,
    PatchEmbed,
    concatenate,
    count_offsets,
    get_head_width,
    pair_biases,
)
from anysize.models.backbones.weight_layouts import load_swin
from anysize.models.parts import FeatureSpec
from anysize.ops.memory import run_in_chunks
from anysize.ops.transformer import SHIFT_MASK_VALUE, WINDOW_KERNELS, fused_mlp
from anysize.settings import Share

_MAX_HEADS = 2**15  # CUDA's fused attention cannot launch more than 65,535 heads or images at once.
_VALUES_AT_ONCE = 1 << 19  # A block's input is processed in chunks of this size, so that the MLP fits the CPU's cache.
_MIN_CHUNK_ROWS = 512  # Matrix products with fewer rows are slow.


class WindowAttention(nn.Module):
    """Self-attention in shifted windows. The map is padded to whole windows and then shifted, however small it is."""

    def __init__(self, width: int, heads: int, window: int, shift: int, qkv_bias: bool) -> None:
        super().__init__()
        self.heads, self.head_width, self.window, self.shift = heads, get_head_width(width, heads), window, shift
        self.relative_position_bias_table = nn.Parameter(0.02 * torch.randn((2 * window - 1) ** 2, heads))
        self.qkv = nn.Linear(width, 3 * width, bias=qkv_bias)
        self.proj = nn.Linear(width, width)

    def forward(self, tokens: Tensor) -> Tensor:
        """Map tokens (N, H, W, C) to the same shape."""
        batch, height, width, _ = tokens.shape
        side, shift = self.window, self.shift
        is_exporting = torch.compiler.is_exporting()  # A graph cannot branch or loop on the size of its input.
        if is_exporting or height % side or width % side:
            tokens = F.pad(tokens, (0, 0, 0, round_up(width, side) - width, 0, round_up(height, side) - height))
        rows, columns = tokens.shape[1:3]
        windows = self._partition(tokens.roll((-shift, -shift), (1, 2)) if shift else tokens)
        del tokens

        bias = self._make_bias()
        # Limit both the size of the shift mask (side**4 values per window and head) and the number of heads.
        step = max(1, min(MAX_CHUNK_VALUES // side**4, _MAX_HEADS) // (batch * self.heads))
        chunks = (windows,) if is_exporting else windows.split(step, dim=1)
        if shift:
            labels = self._label_regions(rows, columns, bias.device)
            regions = (labels,) if is_exporting else labels.split(step)
            parts = [self._attend_shifted(chunk, bias, ids) for chunk, ids in zip(chunks, regions, strict=True)]
        else:
            parts = [self._attend(chunk, bias) for chunk in chunks]
        del windows, chunks

        merged = concatenate(parts, 1).view(batch, rows // side, columns // side, side, side, -1)
        merged = merged.transpose(2, 3).reshape(batch, rows, columns, -1)
        return (merged.roll((shift, shift), (1, 2)) if shift else merged)[:, :height, :width]

    def attend_with_kernel(self, projected: Tensor, kernel: Callable[..., Tensor]) -> Tensor:
        """Do the part of `forward` between `qkv` and `proj` in one kernel, from (N, H, W, 3C) to (N, H, W, C)."""
        qkv_shape = 3, self.heads, self.head_width
        # The padding is zeros, which project to the bias.
        padding = projected.new_zeros(qkv_shape) if self.qkv.bias is None else self.qkv.bias.view(qkv_shape)
        return kernel(projected.unflatten(3, qkv_shape), padding, self._make_bias(), self.window, self.shift)

    def _make_bias(self) -> Tensor:
        """Return the relative position bias of one window, as (heads, cells, cells)."""
        window = self.window, self.window
        table = self.relative_position_bias_table.T.reshape(-1, *count_offsets(window))
        return pair_biases(table, window).reshape(-1, self.window**2, self.window**2).flip(2)

    def _partition(self, tokens: Tensor) -> Tensor:
        """Split tokens (N, H, W, C) into (N, windows, cells, C)."""
        grid = tokens.unflatten(2, (-1, self.window)).unflatten(1, (-1, self.window))
        return grid.transpose(2, 3).reshape(len(tokens), -1, self.window**2, tokens.shape[3])

    def _label_regions(self, rows: int, columns: int, device: torch.device) -> Tensor:
        """Return region ids (windows, cells) for the cyclic shift. Cells attend only within their region."""
        wrapped_y, wrapped_x = (torch.arange(side, device=device) >= side - self.shift for side in (rows, columns))
        return self._partition((2 * wrapped_y[:, None] + wrapped_x)[None, :, :, None])[0, :, :, 0]

    def _project(self, windows: Tensor) -> Tensor:
        """Map (N, windows, cells, C) to queries, keys and values (3, N, windows, heads, cells, head width)."""
        return self.qkv(windows).unflatten(3, (3, self.heads, self.head_width)).permute(3, 0, 1, 4, 2, 5)

    def _attend(self, windows: Tensor, bias: Tensor) -> Tensor:
        queries, keys, values = self._project(windows).flatten(1, 2)
        attended = F.scaled_dot_product_attention(queries, keys, values, bias.to(queries.dtype)[None])
        return self.proj(attended.transpose(1, 2).reshape(windows.shape))

    def _attend_shifted(self, windows: Tensor, bias: Tensor, regions: Tensor) -> Tensor:
        # Windows count as heads here, so that the images of a batch share one mask.
        queries, keys, values = self._project(windows).flatten(2, 3)
        blocked = (regions[:, None, :, None] != regions[:, None, None, :]) * SHIFT_MASK_VALUE
        mask = (bias.to(queries.dtype) + blocked.to(queries.dtype)).flatten(0, 1)
        attended = F.scaled_dot_product_attention(queries, keys, values, mask[None])
        return self.proj(attended.unflatten(1, (-1, self.heads)).transpose(2, 3).reshape(windows.shape))


class SwinBlock(nn.Module):
    def __init__(self, width: int, attention: WindowAttention, mlp_ratio: float, drop_path: float) -> None:
        super().__init__()
        self.norm1 = nn.LayerNorm(width)
        self.attn = attention
        self.norm2 = nn.LayerNorm(width)
        self.ffn = Mlp(width, mlp_ratio)
        self.drop_path = DropPath(drop_path)

    def forward(self, tokens: Tensor) -> Tensor:
        """Map tokens (N, H, W, C) to the same shape."""
        kernel = WINDOW_KERNELS.choose(tokens)
        if kernel is None:
            return self._add_branches(tokens, self.attn(self.norm1(tokens)))
        size, cells = tokens.shape[1:3], tokens.flatten(1, 2)
        # Training uses one chunk, because stochastic depth must keep or drop a whole image.
        rows = cells.shape[1] if self.training else max(_VALUES_AT_ONCE // cells[:, 0].numel(), _MIN_CHUNK_ROWS)
        projected = run_in_chunks(lambda part: self.attn.qkv(self.norm1(part)), cells, rows=rows)
        attended = self.attn.attend_with_kernel(projected.unflatten(1, size), kernel).flatten(1, 2)
        del projected

        def finish_block(part: Tensor, attended_part: Tensor) -> Tensor:
            return self._add_branches(part, self.attn.proj(attended_part))

        return run_in_chunks(finish_block, cells, attended, rows=rows).unflatten(1, size)

    def _add_branches(self, tokens: Tensor, attended: Tensor) -> Tensor:
        tokens = tokens + self.drop_path(attended)
        normed = self.norm2(tokens)
        fused = fused_mlp(normed, self.ffn.fc1, self.ffn.fc2, gelu=True)
        return tokens + self.drop_path(self.ffn(normed) if fused is None else fused)


class PatchMerging(nn.Module):
    """Maps (N, H, W, C) to (N, H / 2, W / 2, 2C), rounding up. Channel c of cell (dy, dx) goes to 4c + 2dy + dx."""

    def __init__(self, width: int, norm: bool) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(4 * width) if norm else nn.Identity()
        self.reduction = nn.Linear(4 * width, 2 * width, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        pad_bottom, pad_right = (round_up(side, 2) - side for side in tokens.shape[1:3])
        tokens = F.pad(tokens, (0, 0, 0, pad_right, 0, pad_bottom))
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
        for index, rates in enumerate(schedule_drop_path(drop_path, depths)[: out_indices[-1] + 1]):
            channels, blocks = width << index, []
            for block, rate in enumerate(rates):
                shift = window // 2 if block % 2 else 0
                attention = WindowAttention(channels, heads[index], window, shift, qkv_bias)
                blocks.append(SwinBlock(channels, attention, mlp_ratio, rate))
            stages.append(SwinStage(blocks, PatchMerging(channels, patch_norm) if index < out_indices[-1] else None))
        self.stages = nn.ModuleList(stages)
        self._norms = {index: nn.LayerNorm(width << index) for index in out_indices}
        for index, norm in self._norms.items():
            self.add_module(f"norm{index}", norm)
        init_normal(self, nn.Linear)
        self.freeze([self.patch_embed, *stages][: max(frozen_stages + 1, 0)])
        self.freeze(norm for index, norm in self._norms.items() if index < frozen_stages)
        strides = tuple(patch << index for index in out_indices)
        self.spec = FeatureSpec(tuple(width << index for index in out_indices), strides, strides[-1], bands=bands)

    def forward(self, images: Tensor) -> list[Tensor]:
        tokens, features = self.patch_embed(images), []
        for index, stage in enumerate(cast(Iterable[SwinStage], self.stages)):
            for block in stage.blocks:
                tokens = self.run(block, tokens)
            if index in self._norms:
                features.append(self._norms[index](tokens).permute(0, 3, 1, 2))
            if stage.downsample is not None:
                tokens = stage.downsample(tokens)
        return features

    def load_pretrained(self, source: str) -> None:
        load_swin(self, source)

    def list_layers(self) -> Layers:
        return [[self.patch_embed], *([stage] for stage in self.stages)]
