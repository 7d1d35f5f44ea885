"""Layers and position codes that the two decoders share."""

import math
from collections import OrderedDict
from functools import lru_cache
from typing import Literal, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from anysize.ops.memory import conv1x1, group_norm_
from anysize.ops.transformer import fused_mlp
from anysize.ops.tuning import can_use_kernels
from anysize.ops.winograd import conv3x3

_MOST_VALUES_KEPT = 1 << 22

Activation = Literal["relu", "gelu"]
Layer = TypeVar("Layer", nn.Linear, nn.Conv2d)


def tokens_of(planes: Tensor) -> Tensor:
    """(N, C, h, w) as (N, h * w, C)."""
    return planes.flatten(2).transpose(1, 2)


def sine_positions(planes: Tensor) -> Tensor:
    """The float32 position code of each cell of (N, C, h, w), as (h * w, C): half for its row, half for its column."""
    # A GPU makes them in no time, and a CUDA graph must not point into a cache.
    keep = can_use_kernels(planes) and planes.is_cpu and planes[0].numel() <= _MOST_VALUES_KEPT
    _, channels, height, width = planes.shape
    return (_kept_positions if keep else _positions)(channels, height, width, planes.device)


def _positions(channels: int, height: int, width: int, device: torch.device) -> Tensor:
    index = torch.arange(channels // 2, device=device)
    wavelengths = 10000 ** (4 * (index // 2) / channels)

    def along(length: int) -> Tensor:
        turns = torch.arange(1, length + 1, device=device) / (length + 1e-6)
        angles = 2 * math.pi * turns[:, None] / wavelengths
        return torch.where(index % 2 == 0, angles.sin(), angles.cos())

    rows, columns = torch.broadcast_tensors(along(height)[:, None], along(width)[None])
    return torch.cat([rows, columns], dim=2).flatten(0, 1)


_kept_positions = lru_cache(maxsize=4)(_positions)


def xavier(layer: Layer) -> Layer:
    nn.init.xavier_uniform_(layer.weight)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer


class GroupNorm(nn.GroupNorm):
    """May overwrite its input. It also takes one 1x1 map with one channel a group, which `nn.GroupNorm` refuses."""

    def forward(self, input: Tensor) -> Tensor:
        return group_norm_(input, self.num_groups, self.weight, self.bias, self.eps)


class Conv1x1(nn.Conv2d):
    def __init__(self, inputs: int, outputs: int, *, bias: bool = True) -> None:
        super().__init__(inputs, outputs, 1, bias=bias)

    def forward(self, input: Tensor) -> Tensor:
        return conv1x1(input, self.weight, self.bias)


class Conv3x3(nn.Conv2d):
    """Keeps the size, and has no bias."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, 3, padding=1, bias=False)

    def forward(self, input: Tensor) -> Tensor:
        return conv3x3(input, self.weight)


class ConvNorm(nn.Sequential):
    """`conv` and `gn`."""

    def __init__(self, conv: nn.Conv2d, groups: int) -> None:
        super().__init__(OrderedDict(conv=conv, gn=GroupNorm(groups, conv.out_channels)))


class FeedForward(nn.Module):
    def __init__(self, width: int, hidden: int, dropout: float, activation: Activation = "relu") -> None:
        super().__init__()
        self.fc1, self.fc2 = xavier(nn.Linear(width, hidden)), xavier(nn.Linear(hidden, width))
        self.activation = nn.ReLU(inplace=True) if activation == "relu" else nn.GELU()
        self.dropout = nn.Dropout(dropout)

    def forward(self, tokens: Tensor) -> Tensor:
        gelu = isinstance(self.activation, nn.GELU)
        fused = None if self.training else fused_mlp(tokens, self.fc1, self.fc2, gelu=gelu)
        return self.fc2(self.dropout(self.activation(self.fc1(tokens)))) if fused is None else fused


class Attention(nn.Module):
    """`nn.MultiheadAttention`'s weights, with one mask for all heads instead of a copy for each."""

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads, self.dropout = heads, dropout
        self.in_proj_weight = nn.Parameter(nn.init.xavier_uniform_(torch.empty(3 * width, width)))
        self.in_proj_bias = nn.Parameter(torch.zeros(3 * width))
        self.out_proj = xavier(nn.Linear(width, width))

    def forward(self, queries: Tensor, keys: Tensor, values: Tensor, allowed: Tensor | None = None) -> Tensor:
        """Queries (N, Q, C) attend to keys and values (N, T, C) where `allowed` (N, 1, Q, T) is true."""
        parts = zip((queries, keys, values), self.in_proj_weight.chunk(3), self.in_proj_bias.chunk(3), strict=True)
        q, k, v = (F.linear(*part).unflatten(2, (self.heads, -1)).transpose(1, 2) for part in parts)
        mixed = F.scaled_dot_product_attention(q, k, v, allowed, self.dropout if self.training else 0.0)
        return self.out_proj(mixed.transpose(1, 2).flatten(2))
