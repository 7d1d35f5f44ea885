"""A layer of deformable self-attention over a feature pyramid."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from anysize.geometry import Size
from anysize.models.heads.mask2former.layers import FeedForward, xavier
from anysize.ops.memory import run_in_chunks
from anysize.ops.transformer import DeformableSampler, make_deformable_sampler
from anysize.ops.transformer import make_reference_points as make_reference_points

TOKENS_AT_ONCE = 4096
"""Without gradients, a layer's transients are those of this many tokens, whatever the image's size."""


class DeformableAttention(nn.Module):
    """Each token reads a few points on every level, at offsets and with weights that it predicts."""

    def __init__(self, width: int, heads: int, levels: int, points: int) -> None:
        super().__init__()
        self.heads, self.levels, self.points = heads, levels, points
        self.sampling_offsets = nn.Linear(width, heads * levels * points * 2)
        self.attention_weights = nn.Linear(width, heads * levels * points)
        self.value_proj = xavier(nn.Linear(width, width))
        self.output_proj = xavier(nn.Linear(width, width))
        for parameter in (self.sampling_offsets.weight, *self.attention_weights.parameters()):
            nn.init.zeros_(parameter)
        # At first each head looks along its own direction, 1 to `points` cells away, with equal weights.
        angles = torch.arange(heads) * (2 * math.pi / heads)
        directions = torch.stack([angles.cos(), angles.sin()], dim=1)
        directions = directions / directions.abs().amax(dim=1, keepdim=True)
        offsets = directions[:, None, None] * torch.arange(1, points + 1)[:, None]
        self.sampling_offsets.bias = nn.Parameter(offsets.repeat(1, levels, 1, 1).flatten())

    def value_maps(self, tokens: Tensor, sizes: Sequence[Size]) -> DeformableSampler:
        """What is read: the values of tokens (N, T, C), which are the cells of levels of `sizes`."""
        values = run_in_chunks(self.value_proj, tokens, rows=2 * TOKENS_AT_ONCE)
        return make_deformable_sampler(values.float().unflatten(2, (self.heads, -1)), sizes)

    def forward(self, queries: Tensor, centres: Tensor, maps: DeformableSampler) -> Tensor:
        """Queries (N, Q, C) that lie at `centres` (Q, 2) read from `maps`."""
        # Half precision cannot tell neighbouring cells of a large map apart.
        offsets = self.sampling_offsets(queries).float().unflatten(2, (self.heads, self.levels, self.points, 2))
        logits = self.attention_weights(queries).float().unflatten(2, (self.heads, -1))
        return self.output_proj(maps(centres, offsets, logits).to(queries.dtype))


class DeformableLayer(nn.Module):
    def __init__(self, attention: DeformableAttention, width: int, hidden: int, dropout: float) -> None:
        super().__init__()
        self.self_attn = attention
        self.ffn = FeedForward(width, hidden, dropout)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))
        self.dropout = nn.Dropout(dropout)

    def forward(self, tokens: Tensor, positions: Tensor, centres: Tensor, sizes: Sequence[Size]) -> Tensor:
        """`tokens` (N, T, C) are the cells of levels of `sizes`, with `positions` (T, C) and `centres` (T, 2)."""
        maps = self.self_attn.value_maps(tokens, sizes)

        def attend(chunk: Tensor, position: Tensor, centre: Tensor) -> Tensor:
            chunk = self.norms[0](chunk + self.dropout(self.self_attn(chunk + position, centre, maps)))
            return self.norms[1](chunk + self.dropout(self.ffn(chunk)))

        return run_in_chunks(attend, tokens, positions, centres, rows=TOKENS_AT_ONCE)
