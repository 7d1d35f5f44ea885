"""Attention inside shifted windows, on a map of any size."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from anysize.models.backbones.positions import offsets, pair_biases
from anysize.models.backbones.tokens import CHUNK, head_width, join
from anysize.ops.transformer import SHIFT_MASK_VALUE

_MOST_HEADS = 2**15  # CUDA's fused attention cannot launch more than 65,535 heads or images at once.


class WindowAttention(nn.Module):
    """Pads the map to whole windows and only then shifts it, even where it is smaller than one window."""

    def __init__(self, width: int, heads: int, window: int, shift: int, qkv_bias: bool) -> None:
        super().__init__()
        self.heads, self.head_width, self.window, self.shift = heads, head_width(width, heads), window, shift
        self.relative_position_bias_table = nn.Parameter(0.02 * torch.randn((2 * window - 1) ** 2, heads))
        self.qkv = nn.Linear(width, 3 * width, bias=qkv_bias)
        self.proj = nn.Linear(width, width)

    def forward(self, tokens: Tensor) -> Tensor:
        """(N, H, W, C) to the same."""
        images, height, width, _ = tokens.shape
        side, shift = self.window, self.shift
        if height % side or width % side:
            tokens = F.pad(tokens, (0, 0, 0, -width % side, 0, -height % side))
        rows, columns = tokens.shape[1:3]
        windows = self._partition(tokens.roll((-shift, -shift), (1, 2)) if shift else tokens)
        del tokens

        bias = self._bias()
        step = max(1, min(CHUNK // side**4, _MOST_HEADS) // (images * self.heads))
        chunks = windows.split(step, dim=1)
        if shift:
            pieces = self._pieces(rows, columns, bias.device).split(step)
            parts = [self._attend_shifted(chunk, bias, piece) for chunk, piece in zip(chunks, pieces, strict=True)]
        else:
            parts = [self._attend(chunk, bias) for chunk in chunks]
        del windows, chunks

        merged = join(parts, 1).view(images, rows // side, columns // side, side, side, -1)
        merged = merged.transpose(2, 3).reshape(images, rows, columns, -1)
        return (merged.roll((shift, shift), (1, 2)) if shift else merged)[:, :height, :width]

    def mix(self, projected: Tensor, kernel: Callable[..., Tensor]) -> Tensor:
        """What `forward` does between `qkv` and `proj`, by a kernel for `window_attention`: (N, H, W, 3C) to C."""
        parts = 3, self.heads, self.head_width
        # The padding is zeros, which project to the bias.
        padding = projected.new_zeros(parts) if self.qkv.bias is None else self.qkv.bias.view(parts)
        return kernel(projected.unflatten(3, parts), padding, self._bias(), self.window, self.shift)

    def _bias(self) -> Tensor:
        """(heads, cells, cells)"""
        window = self.window, self.window
        planes = self.relative_position_bias_table.T.reshape(-1, *offsets(window))
        return pair_biases(planes, window).reshape(-1, self.window**2, self.window**2).flip(2)

    def _partition(self, tokens: Tensor) -> Tensor:
        """(N, H, W, C) to (N, windows, cells, C)."""
        grid = tokens.unflatten(2, (-1, self.window)).unflatten(1, (-1, self.window))
        return grid.transpose(2, 3).reshape(len(tokens), -1, self.window**2, tokens.shape[3])

    def _pieces(self, rows: int, columns: int, device: torch.device) -> Tensor:
        """(windows, cells): which edges a cell wrapped round in the shift. Only like cells may attend to each other."""
        down, across = (torch.arange(side, device=device) >= side - self.shift for side in (rows, columns))
        return self._partition((2 * down[:, None] + across)[None, :, :, None])[0, :, :, 0]

    def _project(self, windows: Tensor) -> Tensor:
        """(N, windows, cells, C) to queries, keys and values (3, N, windows, heads, cells, head width)."""
        return self.qkv(windows).unflatten(3, (3, self.heads, self.head_width)).permute(3, 0, 1, 4, 2, 5)

    def _attend(self, windows: Tensor, bias: Tensor) -> Tensor:
        queries, keys, values = self._project(windows).flatten(1, 2)
        mixed = F.scaled_dot_product_attention(queries, keys, values, bias.to(queries.dtype)[None])
        return self.proj(mixed.transpose(1, 2).reshape(windows.shape))

    def _attend_shifted(self, windows: Tensor, bias: Tensor, pieces: Tensor) -> Tensor:
        # Windows count as heads here, so that the images of a batch share one mask.
        queries, keys, values = self._project(windows).flatten(2, 3)
        blocked = (pieces[:, None, :, None] != pieces[:, None, None, :]) * SHIFT_MASK_VALUE
        mask = (bias.to(queries.dtype) + blocked.to(queries.dtype)).flatten(0, 1)
        mixed = F.scaled_dot_product_attention(queries, keys, values, mask[None])
        return self.proj(mixed.unflatten(1, (-1, self.heads)).transpose(2, 3).reshape(windows.shape))
