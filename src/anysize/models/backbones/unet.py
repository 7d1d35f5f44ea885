"""A whole U-Net as a backbone, as mmsegmentation builds it: the outputs are its decoder's maps."""

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn

from anysize.models.backbones.base import BlockBackbone, check_lengths, initialise_for_relu
from anysize.models.backbones.weight_layouts import load_unet
from anysize.models.layers import BatchNorm, ConvNormAct, resize_like
from anysize.models.parts import FeatureSpec


def _convs(inputs: int, width: int, count: int, stride: int, dilation: int) -> nn.Sequential:
    rest = (ConvNormAct(width, width, dilation=dilation) for _ in range(count - 1))
    return nn.Sequential(ConvNormAct(inputs, width, stride=stride), *rest)


class EncoderStage(nn.Module):
    def __init__(self, convs: nn.Sequential, pool: bool) -> None:
        super().__init__()
        self.convs, self.pool = convs, pool

    def forward(self, features: Tensor) -> Tensor:
        return self.convs(F.max_pool2d(features, 2) if self.pool else features)


class DecoderStage(nn.Module):
    def __init__(self, width: int, count: int, dilation: int) -> None:
        super().__init__()
        self.upsample = ConvNormAct(2 * width, width, 1)
        self.convs = _convs(2 * width, width, count, 1, dilation)

    def forward(self, skip: Tensor, below: Tensor) -> Tensor:
        return self.convs(torch.cat([skip, self.upsample(resize_like(below, skip))], dim=1))


class UNet(BlockBackbone):
    """There is a stage for each of `strides`. One of stride 1 starts by pooling if its `downsamples` entry is true.

    `downsamples` and the decoder's options have one entry fewer than there are stages, finest first.
    """

    def __init__(
        self,
        bands: int,
        *,
        width: PositiveInt = 64,
        strides: tuple[PositiveInt, ...] = (1, 1, 1, 1, 1),
        downsamples: tuple[bool, ...] = (True, True, True, True),
        encoder_convs: tuple[PositiveInt, ...] = (2, 2, 2, 2, 2),
        decoder_convs: tuple[PositiveInt, ...] = (2, 2, 2, 2),
        encoder_dilations: tuple[PositiveInt, ...] = (1, 1, 1, 1, 1),
        decoder_dilations: tuple[PositiveInt, ...] = (1, 1, 1, 1),
        norm_eval: bool = False,
    ) -> None:
        super().__init__()
        count = len(strides)
        check_lengths(count, encoder_convs=encoder_convs, encoder_dilations=encoder_dilations)
        check_lengths(
            count - 1, downsamples=downsamples, decoder_convs=decoder_convs, decoder_dilations=decoder_dilations
        )
        widths = tuple(width << index for index in range(count))
        self.encoder = nn.ModuleList()
        reached = [1]
        for index, (inputs, stride) in enumerate(zip((bands, *widths), strides, strict=False)):
            pool = index > 0 and stride == 1 and downsamples[index - 1]
            convs = _convs(inputs, widths[index], encoder_convs[index], stride, encoder_dilations[index])
            self.encoder.append(EncoderStage(convs, pool))
            reached.append(reached[-1] * (2 if pool else stride))
        self.decoder = nn.ModuleList(map(DecoderStage, widths, decoder_convs, decoder_dilations))
        initialise_for_relu(self)
        self.freeze([norm for norm in self.modules() if norm_eval and isinstance(norm, BatchNorm)], weights=False)
        self.spec = FeatureSpec(widths, tuple(reached[1:]), reached[-1], reached[-1], bands)

    def forward(self, images: Tensor) -> list[Tensor]:
        features: list[Tensor] = []
        for stage in self.encoder:
            features.append(self.run(stage, features[-1] if features else images))
        for index in reversed(range(len(self.decoder))):
            features[index] = self.run(self.decoder[index], features[index], features[index + 1])
        return features

    def load_pretrained(self, source: str) -> None:
        load_unet(self, source)

    def layer_depths(self) -> dict[str, int]:
        return self.depths_of([[stage] for stage in (*self.encoder, *self.decoder[::-1])])
