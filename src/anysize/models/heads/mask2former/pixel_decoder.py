"""From a backbone's pyramid to the maps that queries attend to, and the features that masks are made of."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from anysize.models.heads.mask2former.deformable import DeformableLayer
from anysize.models.heads.mask2former.layers import Conv1x1, Conv3x3, ConvNorm, sine_positions, tokens_of, xavier
from anysize.models.parts import FeatureSpec
from anysize.ops.memory import add_resized_
from anysize.ops.transformer import make_reference_points


class PixelDecoder(nn.Module):
    """Deformable attention over the `levels` coarsest maps, then top-down steps to about `mask_stride`.

    Finer maps are left out. A shallow pyramid is continued by pooling, since attention over the finest map would
    cost several times more than all the rest.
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
        self.first = min(sum(2 * stride <= mask_stride for stride in spec.strides), len(spec.strides) - 1)
        channels = list(spec.channels[self.first :])
        depth = max(levels, 4) if spec.strides[self.first] < 8 else levels
        self.pooled = max(depth - len(channels), 0)
        channels += channels[-1:] * self.pooled
        fine, coarse = channels[:-levels], channels[-levels:]

        self.input_convs = nn.ModuleList(ConvNorm(xavier(Conv1x1(count, width)), groups) for count in coarse[::-1])
        self.level_encoding = nn.Embedding(levels, width)
        self.layers = nn.ModuleList(layers)
        self.lateral_convs = nn.ModuleList(
            ConvNorm(_kaiming(Conv1x1(count, width, bias=False)), groups) for count in fine
        )
        self.output_convs = nn.ModuleList(ConvNorm(_kaiming(Conv3x3(width, width)), groups) for _ in fine)
        self.mask_feature = _kaiming(Conv1x1(width, mask_width))

    def forward(self, features: list[Tensor]) -> tuple[list[Tensor], Tensor]:
        """Features, finest first, to the attended maps (N, width, h, w), coarsest first, and the mask features."""
        features = features[self.first :]
        for _ in range(self.pooled):
            features = [*features, F.avg_pool2d(features[-1], 2, ceil_mode=True)]
        maps = self._attend([conv(planes) for conv, planes in zip(self.input_convs, features[::-1], strict=False)])
        merged = maps[-1]
        for index in reversed(range(len(self.lateral_convs))):
            merged = add_resized_(self.lateral_convs[index](features[index]), merged)
            merged = F.relu(self.output_convs[index](merged), inplace=True)
        return maps, self.mask_feature(merged)

    def _attend(self, maps: list[Tensor]) -> list[Tensor]:
        sizes = [(planes.shape[2], planes.shape[3]) for planes in maps]
        tokens = torch.cat([tokens_of(planes) for planes in maps], dim=1)
        codes = self.level_encoding.weight
        positions = torch.cat([sine_positions(planes) + code for planes, code in zip(maps, codes, strict=True)])
        centres = make_reference_points(sizes, tokens.device)
        for layer in self.layers:
            tokens = layer(tokens, positions, centres, sizes)
        levels = tokens.split([height * width for height, width in sizes], dim=1)
        return [level.transpose(1, 2).unflatten(2, size) for level, size in zip(levels, sizes, strict=True)]


def _kaiming(conv: nn.Conv2d) -> nn.Conv2d:
    nn.init.kaiming_uniform_(conv.weight, a=1)
    if conv.bias is not None:
        nn.init.zeros_(conv.bias)
    return conv
