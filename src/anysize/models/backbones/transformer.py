"""The layers and position tables that Swin and the plain vision transformers share. Tokens have channels last."""

from functools import lru_cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from anysize.geometry import Size, round_up
from anysize.models.layers import is_same_size
from anysize.ops.devices import make_constant
from anysize.ops.linear import linear

MAX_CHUNK_VALUES = 2**24
"""Attention biases and hidden layers are computed in chunks of at most this many values, or 64 MB in float32."""
CLASS_ROWS = 3
"""A ViT's relative position table ends in three rows: class-to-patch, patch-to-class and class-to-class."""
_MAX_SPACING_RATIO = 1.5  # The upper bound of the bisection in BEiT's code.


class PatchEmbed(nn.Module):
    """Maps images (N, C, H, W) to tokens (N, h, w, width). An incomplete patch is padded if `pad`, or dropped.

    With a `stride` other than the patch size, the patches are centred on their cells and padded on all sides.
    """

    def __init__(
        self,
        bands: int,
        width: int,
        patch: int,
        stride: int | None = None,
        *,
        norm: bool = False,
        pad: bool = True,
        eps: float = 1e-5,
    ) -> None:
        super().__init__()
        is_centred = stride not in (None, patch)
        self.projection = nn.Conv2d(bands, width, patch, stride or patch, patch // 2 if is_centred else 0)
        self.norm = nn.LayerNorm(width, eps) if norm else nn.Identity()
        self.multiple = patch if pad and not is_centred else 1

    def forward(self, images: Tensor) -> Tensor:
        pad_bottom, pad_right = (round_up(side, self.multiple) - side for side in images.shape[2:])
        if not is_same_size((pad_bottom, pad_right), (0, 0)):
            images = F.pad(images, (0, pad_right, 0, pad_bottom))
        return self.norm(self.projection(images).permute(0, 2, 3, 1))


class Mlp(nn.Module):
    def __init__(self, width: int, ratio: float) -> None:
        super().__init__()
        self.fc1 = nn.Linear(width, int(width * ratio))
        self.fc2 = nn.Linear(int(width * ratio), width)

    def forward(self, tokens: Tensor) -> Tensor:
        if torch.compiler.is_exporting():  # A graph cannot loop over a number of chunks that depends on its input.
            return self._apply_layers(tokens)
        rows = tokens.flatten(0, -2)
        # Training keeps the hidden layer for the backward pass anyway.
        step = len(rows) if torch.is_grad_enabled() else MAX_CHUNK_VALUES // self.fc1.out_features
        return concatenate([self._apply_layers(part) for part in rows.split(step)], 0).view(tokens.shape)

    def _apply_layers(self, rows: Tensor) -> Tensor:
        hidden = F.gelu(linear(rows, self.fc1.weight, self.fc1.bias))
        return linear(hidden, self.fc2.weight, self.fc2.bias)


def concatenate(parts: list[Tensor], dim: int) -> Tensor:
    """Like `torch.cat`, but without a copy if there is only one part."""
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)


def get_head_width(width: int, heads: int) -> int:
    if width % heads:
        raise ValueError(f"a width of {width} cannot be divided between {heads} heads")
    return width // heads


def count_offsets(grid: Size) -> Size:
    """Return how many different offsets there are between two cells of `grid`, along each axis."""
    return 2 * grid[0] - 1, 2 * grid[1] - 1


def resample_rows(table: Tensor, old: Size, new: Size, mode: str = "bicubic") -> Tensor:
    """Resize a table (cells of `old`, C) to (cells of `new`, C)."""
    if is_same_size(old, new):
        return table
    maps = table.float().T.reshape(1, -1, *old)
    return F.interpolate(maps, new, mode=mode, align_corners=False)[0].flatten(1).T.to(table.dtype)


def resample_absolute(table: Tensor, old: Size, new: Size, mode: str = "bicubic") -> Tensor:
    """Resize position embeddings (1, 1 + cells, C) to the grid `new`. The class token's comes first and is kept."""
    return torch.cat([table[:, :1], resample_rows(table[0, 1:], old, new, mode)[None]], dim=1)


def resample_relative(table: Tensor, old: Size, new: Size) -> Tensor:
    """Resize relative position biases (offsets + CLASS_ROWS, C) to the grid `new`. Small offsets keep their values."""
    if old == new:
        return table
    row_weights, column_weights = (
        make_constant(_offset_weights(*sides), table) for sides in zip(old, new, strict=True)
    )
    maps = row_weights @ table[:-CLASS_ROWS].T.reshape(-1, *count_offsets(old)) @ column_weights.T
    return torch.cat([maps.flatten(1).T.to(table.dtype), table[-CLASS_ROWS:]])


def pair_biases(maps: Tensor, keys: Size) -> Tensor:
    """View biases by offset (heads, 2h - 1, 2w - 1) as biases by query and key (heads, h, w, h, w).

    The keys are reversed along both axes. Each query's biases are then a window of the table, so no index tensor is
    needed. Passing only `maps[:, y : y + r + h - 1]` returns the biases of the query rows y to y + r - 1.
    """
    return maps.unfold(1, keys[0], 1).unfold(2, keys[1], 1)


@lru_cache(maxsize=64)
def _offset_weights(old: int, new: int) -> np.ndarray:
    """Return the (2 new - 1, 2 old - 1) matrix that resamples one axis of offsets.

    A smaller grid uses the middle of the table. For a larger one the table's entries are spread out in a geometric
    series, as BEiT's authors do, and joined by a cubic spline.
    """
    if new <= old:
        return np.eye(2 * old - 1)[old - new : old + new - 1]
    if old == 1:
        return np.ones((2 * new - 1, 1))
    from scipy.interpolate import CubicSpline

    # Bisect for the ratio at which the series reaches the new grid's largest offset.
    low, high = 1.0, _MAX_SPACING_RATIO
    for _ in range(40):
        ratio = (low + high) / 2
        distances = np.cumsum(ratio ** np.arange(old - 1))
        low, high = (low, ratio) if distances[-1] > new - 1 else (ratio, high)
    spline = CubicSpline(np.concatenate([-distances[::-1], [0], distances]), np.eye(2 * old - 1))
    return spline(np.arange(1 - new, new).clip(-distances[-1], distances[-1]))
