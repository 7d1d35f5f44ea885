"""Mask2Former's pixel decoder: deformable attention over a feature pyramid, and the mask features."""

import math
from collections import OrderedDict
from collections.abc import Sequence
from functools import lru_cache
from typing import Literal, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from anysize.geometry import Size
from anysize.models.layers import init_fan_in
from anysize.models.parts import FeatureSpec
from anysize.ops.memory import add_resized_, conv1x1, group_norm_, run_in_chunks
from anysize.ops.transformer import DeformableSampler, fused_mlp, make_deformable_sampler, make_reference_points
from anysize.ops.tuning import can_use_kernels
from anysize.ops.winograd import conv3x3

TOKENS_AT_ONCE = 4096
"""Without gradients, a layer processes this many tokens at a time, which bounds its temporary memory."""
_MAX_CACHED_VALUES = 1 << 22

ActivationName = Literal["relu", "gelu"]
Layer = TypeVar("Layer", nn.Linear, nn.Conv2d)


def flatten_map(feature: Tensor) -> Tensor:
    """View a feature map (N, C, h, w) as tokens (N, h * w, C)."""
    return feature.flatten(2).transpose(1, 2)


def encode_positions(feature: Tensor) -> Tensor:
    """Return the float32 sine position encoding (h * w, C) of a map (N, C, h, w). The first C / 2 encode the row."""
    # Only a CPU caches them. A GPU computes them quickly, and a CUDA graph must not point into a cache.
    use_cache = can_use_kernels(feature) and feature.is_cpu and feature[0].numel() <= _MAX_CACHED_VALUES
    _, channels, height, width = feature.shape
    return (_cached_positions if use_cache else _compute_positions)(channels, height, width, feature.device)


def _compute_positions(channels: int, height: int, width: int, device: torch.device) -> Tensor:
    index = torch.arange(channels // 2, device=device)
    wavelengths = 10000 ** (4 * (index // 2) / channels)

    def encode_axis(length: int) -> Tensor:
        fractions = torch.arange(1, length + 1, device=device) / (length + 1e-6)
        angles = 2 * math.pi * fractions[:, None] / wavelengths
        return torch.where(index % 2 == 0, angles.sin(), angles.cos())

    rows, columns = torch.broadcast_tensors(encode_axis(height)[:, None], encode_axis(width)[None])
    return torch.cat([rows, columns], dim=2).flatten(0, 1)


_cached_positions = lru_cache(maxsize=4)(_compute_positions)


def init_xavier(layer: Layer) -> Layer:
    nn.init.xavier_uniform_(layer.weight)
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer


class GroupNorm(nn.GroupNorm):
    """GroupNorm that may overwrite its input. Unlike `nn.GroupNorm`, it accepts a group with a single value."""

    def forward(self, input: Tensor) -> Tensor:
        return group_norm_(input, self.num_groups, self.weight, self.bias, self.eps)


class Conv1x1(nn.Conv2d):
    def __init__(self, inputs: int, outputs: int, *, bias: bool = True) -> None:
        super().__init__(inputs, outputs, 1, bias=bias)

    def forward(self, input: Tensor) -> Tensor:
        return conv1x1(input, self.weight, self.bias)


class Conv3x3(nn.Conv2d):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, 3, padding=1, bias=False)

    def forward(self, input: Tensor) -> Tensor:
        return conv3x3(input, self.weight)


class ConvNorm(nn.Sequential):
    def __init__(self, conv: nn.Conv2d, groups: int) -> None:
        super().__init__(OrderedDict(conv=conv, gn=GroupNorm(groups, conv.out_channels)))


class FeedForward(nn.Module):
    def __init__(self, width: int, hidden: int, dropout: float, activation: ActivationName = "relu") -> None:
        super().__init__()
        self.fc1, self.fc2 = init_xavier(nn.Linear(width, hidden)), init_xavier(nn.Linear(hidden, width))
        self.activation = nn.ReLU(inplace=True) if activation == "relu" else nn.GELU()
        self.dropout = nn.Dropout(dropout)

    def forward(self, tokens: Tensor) -> Tensor:
        if not self.training:
            fused = fused_mlp(tokens, self.fc1, self.fc2, gelu=isinstance(self.activation, nn.GELU))
            if fused is not None:
                return fused
        return self.fc2(self.dropout(self.activation(self.fc1(tokens))))


class DeformableAttention(nn.Module):
    """Each token samples a few points on every level, at offsets and with weights that it predicts."""

    def __init__(self, width: int, heads: int, levels: int, points: int) -> None:
        super().__init__()
        self.heads, self.levels, self.points = heads, levels, points
        self.sampling_offsets = nn.Linear(width, heads * levels * points * 2)
        self.attention_weights = nn.Linear(width, heads * levels * points)
        self.value_proj = init_xavier(nn.Linear(width, width))
        self.output_proj = init_xavier(nn.Linear(width, width))
        for parameter in (self.sampling_offsets.weight, *self.attention_weights.parameters()):
            nn.init.zeros_(parameter)
        # Initially each head samples along a different direction, 1 to `points` cells away, with equal weights.
        angles = torch.arange(heads) * (2 * math.pi / heads)
        directions = torch.stack([angles.cos(), angles.sin()], dim=1)
        directions = directions / directions.abs().amax(dim=1, keepdim=True)
        offsets = directions[:, None, None] * torch.arange(1, points + 1)[:, None]
        self.sampling_offsets.bias = nn.Parameter(offsets.repeat(1, levels, 1, 1).flatten())

    def make_sampler(self, tokens: Tensor, sizes: Sequence[Size]) -> DeformableSampler:
        """Return a sampler of the values of tokens (N, T, C), which are the cells of levels with these `sizes`."""
        values = run_in_chunks(self.value_proj, tokens, rows=2 * TOKENS_AT_ONCE)
        return make_deformable_sampler(values.unflatten(2, (self.heads, -1)), sizes)

    def forward(self, queries: Tensor, centres: Tensor, sampler: DeformableSampler) -> Tensor:
        """Return the values (N, Q, C) that queries (N, Q, C) sample around their reference points `centres` (Q, 2)."""
        offsets = self.sampling_offsets(queries).unflatten(2, (self.heads, self.levels, self.points, 2))
        logits = self.attention_weights(queries).unflatten(2, (self.heads, -1))
        return self.output_proj(sampler(centres, offsets, logits).to(offsets.dtype))


class DeformableLayer(nn.Module):
    def __init__(self, attention: DeformableAttention, width: int, hidden: int, dropout: float) -> None:
        super().__init__()
        self.self_attn = attention
        self.ffn = FeedForward(width, hidden, dropout)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))
        self.dropout = nn.Dropout(dropout)

    def forward(self, tokens: Tensor, positions: Tensor, centres: Tensor, sizes: Sequence[Size]) -> Tensor:
        """Update `tokens` (N, T, C), given their position encodings (T, C), `centres` (T, 2) and levels' `sizes`."""
        sampler = self.self_attn.make_sampler(tokens, sizes)

        def attend(chunk: Tensor, position: Tensor, centre: Tensor) -> Tensor:
            chunk = self.norms[0](chunk + self.dropout(self.self_attn(chunk + position, centre, sampler)))
            return self.norms[1](chunk + self.dropout(self.ffn(chunk)))

        return run_in_chunks(attend, tokens, positions, centres, rows=TOKENS_AT_ONCE)


class PixelDecoder(nn.Module):
    """Runs deformable attention over the `levels` coarsest maps, and then FPN steps down to about `mask_stride`.

    Finer maps are not used. A pyramid with too few levels is extended by pooling, since attention over the finest map
    would cost several times more than all the rest.
    """

    def __init__(
        self,
        spec: FeatureSpec,
        layers: Sequence[DeformableLayer],
        *,
        levels: int,
        width: int,
        mask_width: int,
        mask_stride: int,
        groups: int,
    ) -> None:
        super().__init__()
        self.first_level = spec.find_level(mask_stride // 2 + 1)  # The finest stride above half of `mask_stride`.
        channels = list(spec.channels[self.first_level :])
        # If the finest stride is below 8, use at least four maps, so that the default three levels exclude that map.
        depth = max(levels, 4) if spec.strides[self.first_level] < 8 else levels
        self.extra_levels = max(depth - len(channels), 0)
        channels += channels[-1:] * self.extra_levels
        fine, coarse = channels[:-levels], channels[-levels:]

        self.input_convs = nn.ModuleList(ConvNorm(init_xavier(Conv1x1(count, width)), groups) for count in coarse[::-1])
        self.level_encoding = nn.Embedding(levels, width)
        self.layers = nn.ModuleList(layers)
        self.lateral_convs = nn.ModuleList(
            ConvNorm(init_fan_in(Conv1x1(count, width, bias=False)), groups) for count in fine
        )
        self.output_convs = nn.ModuleList(ConvNorm(init_fan_in(Conv3x3(width, width)), groups) for _ in fine)
        self.mask_feature = init_fan_in(Conv1x1(width, mask_width))

    def forward(self, features: list[Tensor]) -> tuple[list[Tensor], Tensor]:
        """Return the attended maps (N, width, h, w), coarsest first, and the mask features (N, mask_width, h, w)."""
        features = features[self.first_level :]
        for _ in range(self.extra_levels):
            features = [*features, F.avg_pool2d(features[-1], 2, ceil_mode=True)]
        maps = self._attend([conv(feature) for conv, feature in zip(self.input_convs, features[::-1], strict=False)])
        merged = maps[-1]
        for index in reversed(range(len(self.lateral_convs))):
            merged = add_resized_(self.lateral_convs[index](features[index]), merged)
            merged = F.relu(self.output_convs[index](merged), inplace=True)
        return maps, self.mask_feature(merged)

    def _attend(self, maps: list[Tensor]) -> list[Tensor]:
        sizes = [(feature.shape[2], feature.shape[3]) for feature in maps]
        tokens = torch.cat([flatten_map(feature) for feature in maps], dim=1)
        pairs = zip(maps, self.level_encoding.weight, strict=True)
        positions = torch.cat([encode_positions(feature) + embedding for feature, embedding in pairs])
        centres = make_reference_points(sizes, tokens.device)
        for layer in self.layers:
            tokens = layer(tokens, positions, centres, sizes)
        levels = tokens.split([height * width for height, width in sizes], dim=1)
        return [level.transpose(1, 2).unflatten(2, size) for level, size in zip(levels, sizes, strict=True)]
