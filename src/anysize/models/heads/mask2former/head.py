"""Mask2Former (Cheng et al., 2022): the head, and the layers of its masked-attention decoder."""

from collections.abc import Callable, Sequence
from typing import Annotated, NamedTuple

import torch
import torch.nn.functional as F
from pydantic import Field as Bounds
from pydantic import NonNegativeFloat, PositiveInt
from torch import Tensor, nn

from anysize.geometry import Size
from anysize.models.heads.mask2former.loss import ClassMaskTargets, MaskTargets, ObjectMaskTargets, SetLoss, TermWeights
from anysize.models.heads.mask2former.pixel_decoder import (
    ActivationName,
    DeformableAttention,
    DeformableLayer,
    FeedForward,
    PixelDecoder,
    encode_positions,
    flatten_map,
    init_xavier,
)
from anysize.models.heads.mask2former.predictions import QueryField, QueryOutputs, decode_objects
from anysize.models.layers import resize_like, without_autocast
from anysize.models.parts import FeatureSpec, Head, ObjectLimit
from anysize.models.settings import LossSettings
from anysize.models.targets import InstanceTargets
from anysize.ops.fields import Field
from anysize.ops.linear import linear
from anysize.settings import Share
from anysize.structures.objects import Objects

_CROWDED_MASKS = 30
"""The number of true masks in a crop that the memory of training is planned for."""


class Mask2FormerHead(Head):
    """Predicts a class and a mask for each of `queries` learnt queries. The defaults are the published model's.

    `encoder_*` options configure the deformable pixel decoder, and `decoder_*` the masked-attention decoder. Widths
    that are None default to `width`. `match_weights` (class, mask, Dice) default to the loss weights.
    `align_corners` applies where scores are resized to the source image, and never to the masks.
    """

    gives_logits = False

    def __init__(
        self,
        spec: FeatureSpec,
        classes: int,
        *,
        queries: PositiveInt = 100,
        width: PositiveInt = 256,
        mask_width: PositiveInt | None = None,
        mask_stride: PositiveInt = 4,
        groups: PositiveInt = 32,
        levels: PositiveInt = 3,
        encoder_layers: PositiveInt = 6,
        encoder_heads: PositiveInt = 8,
        encoder_points: PositiveInt = 4,
        encoder_ffn: PositiveInt = 1024,
        decoder_width: PositiveInt | None = None,
        decoder_layers: PositiveInt = 9,
        decoder_heads: PositiveInt = 8,
        decoder_ffn: PositiveInt = 2048,
        decoder_activation: ActivationName = "relu",
        pre_norm: bool = False,
        project_inputs: bool = False,
        dropout: Share = 0.0,
        align_corners: bool = False,
        deep_supervision: bool = True,
        class_weight: NonNegativeFloat = 2.0,
        mask_weight: NonNegativeFloat = 5.0,
        dice_weight: NonNegativeFloat = 5.0,
        no_object_weight: NonNegativeFloat = 0.1,
        match_weights: tuple[NonNegativeFloat, NonNegativeFloat, NonNegativeFloat] | None = None,
        loss_points: PositiveInt = 12544,
        oversample: Annotated[float, Bounds(ge=1)] = 3.0,
        uncertain_share: Share = 0.75,
    ) -> None:
        super().__init__()
        mask_width = mask_width or width
        inner = decoder_width or width
        _check_divisible("width", width, {"groups": groups, "encoder_heads": encoder_heads})
        _check_divisible("decoder_width" if decoder_width else "width", inner, {"decoder_heads": decoder_heads})

        attentions = (DeformableAttention(width, encoder_heads, levels, encoder_points) for _ in range(encoder_layers))
        encoder = [DeformableLayer(attention, width, encoder_ffn, dropout) for attention in attentions]
        self.pixel_decoder = PixelDecoder(
            spec, encoder, levels=levels, width=width, mask_width=mask_width, mask_stride=mask_stride, groups=groups
        )
        self.decoder_input_projs = nn.ModuleList(
            init_xavier(nn.Conv2d(width, inner, 1)) if project_inputs or inner != width else nn.Identity()
            for _ in range(levels)
        )
        self.level_embed = nn.Embedding(levels, inner)
        self.query_feat = nn.Embedding(queries, inner)
        self.query_embed = nn.Embedding(queries, inner)
        self.layers = nn.ModuleList(
            DecoderLayer(inner, decoder_heads, decoder_ffn, dropout, decoder_activation, pre_norm)
            for _ in range(decoder_layers)
        )
        self.post_norm = nn.LayerNorm(inner)
        self.cls_embed = nn.Linear(inner, classes + 1)
        self.mask_embed = nn.Sequential(
            nn.Linear(inner, inner), nn.ReLU(), nn.Linear(inner, inner), nn.ReLU(), nn.Linear(inner, mask_width)
        )

        self.align_corners = align_corners
        self.deep_supervision = deep_supervision
        weights = TermWeights(class_weight, mask_weight, dice_weight)
        matching = TermWeights(*(match_weights or weights))
        self.set_loss = SetLoss(weights, matching, no_object_weight, loss_points, oversample, uncertain_share)

    def forward(self, features: list[Tensor], all_stages: bool = False) -> QueryOutputs:
        """Return the final predictions and, with `all_stages`, also those made before each layer of the decoder."""
        maps, mask_features = self.pixel_decoder(features)
        if self.training or not mask_features.is_cpu:
            return self._decode_queries(maps, mask_features, all_stages)
        # The thresholds of masked attention amplify rounding errors, and a CPU gains almost no time from them.
        with without_autocast(mask_features):
            dtype = self.query_feat.weight.dtype
            return self._decode_queries([level.to(dtype) for level in maps], mask_features.to(dtype), all_stages)

    def _decode_queries(self, maps: list[Tensor], mask_features: Tensor, all_stages: bool) -> QueryOutputs:
        memories = []
        for feature, project, level in zip(maps, self.decoder_input_projs, self.level_embed.weight, strict=True):
            feature = project(feature)
            values = flatten_map(feature) + level
            resized = resize_like(mask_features.detach(), feature)
            memories.append(LevelMemory(values + encode_positions(feature), values, flatten_map(resized)))

        queries = self.query_feat.weight.expand(len(mask_features), -1, -1)
        states = [self.post_norm(queries)]
        embeddings = [self.mask_embed(states[-1])]
        for index, layer in enumerate(self.layers):
            memory = memories[index % len(memories)]
            allowed = memory.make_attention_mask(embeddings[-1])
            queries = layer(queries, self.query_embed.weight, memory, allowed)
            states.append(self.post_norm(queries))
            embeddings.append(self.mask_embed(states[-1]))
        first = 0 if all_stages else -1
        return QueryOutputs(self.cls_embed(torch.stack(states[first:])), torch.stack(embeddings[first:]), mask_features)

    def fields(self, features: list[Tensor], images: Tensor) -> list[Field]:
        size = images.shape[2], images.shape[3]
        return [QueryField(probabilities, masks, size) for probabilities, masks in self(features).split_by_image()]

    def objects(self, features: list[Tensor], images: Tensor) -> list[Objects]:
        size = images.shape[2], images.shape[3]
        return [decode_objects(probabilities, masks, size) for probabilities, masks in self(features).split_by_image()]

    def object_limit(self, size: Size) -> ObjectLimit:
        # Queries specialise by position and size, so a crowded area can exhaust its queries while half are unused.
        queries = self.query_feat.num_embeddings
        return ObjectLimit(queries, (queries + 1) // 2, can_rise=False)

    def dry_run(self, features: list[Tensor], images: Tensor, settings: LossSettings) -> list[Tensor]:
        logits, embeddings, maps = self(features, self.deep_supervision)
        masks = torch.einsum("snmc,nchw->snmhw", embeddings[:, :, :_CROWDED_MASKS], maps)
        # The loss keeps each mask, and a few values for each of its points, which are about as many as its cells.
        return [logits, masks.sigmoid().square().square()]

    def losses(
        self, features: list[Tensor], images: Tensor, labels: Tensor | list[InstanceTargets], settings: LossSettings
    ) -> dict[str, Tensor]:
        targets: Sequence[MaskTargets]
        if isinstance(labels, Tensor):
            targets = ClassMaskTargets.from_labels(labels, self.cls_embed.out_features - 1)
        else:
            targets = [ObjectMaskTargets(image) for image in labels]
        return self.set_loss(self(features, self.deep_supervision), targets, settings.class_weights)


def _check_divisible(name: str, width: int, parts: dict[str, int]) -> None:
    if width % 2:
        raise ValueError(f"{name} ({width}) must be even")
    for part, count in parts.items():
        if width % count:
            raise ValueError(f"{name} ({width}) must be a multiple of {part} ({count})")


class MaskedAttention(nn.Module):
    """Has the weights of `nn.MultiheadAttention`, but shares one mask between the heads instead of copying it."""

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads, self.dropout = heads, dropout
        self.in_proj_weight = nn.Parameter(nn.init.xavier_uniform_(torch.empty(3 * width, width)))
        self.in_proj_bias = nn.Parameter(torch.zeros(3 * width))
        self.out_proj = init_xavier(nn.Linear(width, width))

    def forward(self, queries: Tensor, keys: Tensor, values: Tensor, allowed: Tensor | None = None) -> Tensor:
        """Queries (N, Q, C) attend to keys and values (N, T, C) where `allowed` (N, 1, Q, T) is true."""
        parts = zip((queries, keys, values), self.in_proj_weight.chunk(3), self.in_proj_bias.chunk(3), strict=True)
        q, k, v = (linear(*part).unflatten(2, (self.heads, -1)).transpose(1, 2) for part in parts)
        attended = F.scaled_dot_product_attention(q, k, v, allowed, self.dropout if self.training else 0.0)
        return self.out_proj(attended.transpose(1, 2).flatten(2))


class LevelMemory(NamedTuple):
    """One level of the pyramid that the queries attend to. Each tensor is (N, cells, channels)."""

    keys: Tensor
    values: Tensor
    mask_features: Tensor
    """These are resized to this level. Resizing is linear, so their product with a query is its resized mask."""

    def make_attention_mask(self, mask_embeddings: Tensor) -> Tensor:
        """Return (N, 1, Q, cells), true inside the mask of each query (N, Q, C), or everywhere if that is empty."""
        inside = mask_embeddings.detach() @ self.mask_features.transpose(1, 2) >= 0
        return (inside | ~inside.any(dim=2, keepdim=True))[:, None]


class DecoderLayer(nn.Module):
    """Runs masked cross-attention to the image, self-attention among the queries, and a feed-forward network."""

    def __init__(
        self, width: int, heads: int, hidden: int, dropout: float, activation: ActivationName, pre_norm: bool
    ) -> None:
        super().__init__()
        self.cross_attn = MaskedAttention(width, heads, dropout)
        self.self_attn = MaskedAttention(width, heads, dropout)
        self.ffn = FeedForward(width, hidden, dropout, activation)
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(3))
        self.dropout = nn.Dropout(dropout)
        self.pre_norm = pre_norm

    def forward(self, queries: Tensor, positions: Tensor, memory: LevelMemory, allowed: Tensor) -> Tensor:
        """Update the queries (N, Q, C), whose learnt position embeddings are `positions` (Q, C)."""
        steps: tuple[Callable[[Tensor], Tensor], ...] = (
            lambda state: self.cross_attn(state + positions, memory.keys, memory.values, allowed),
            lambda state: self.self_attn(state + positions, state + positions, state),
            self.ffn,
        )
        for step, norm in zip(steps, self.norms, strict=True):
            if self.pre_norm:
                queries = queries + self.dropout(step(norm(queries)))
            else:
                queries = norm(queries + self.dropout(step(queries)))
        return queries
