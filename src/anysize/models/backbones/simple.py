"""Small convolutional backbones. They have a bounded receptive field, so tiles with enough overlap are exact."""

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn

from anysize.models.backbones.base import BlockBackbone, Layers, check_lengths, init_kaiming
from anysize.models.backbones.weight_layouts import load_unet
from anysize.models.layers import ConvNormAct, resize_like
from anysize.models.parts import FeatureSpec


class PlainEncoder(BlockBackbone):
    """An encoder to train from scratch, with two convolutions for each of `widths`, at strides 2, 4, 8 and so on."""

    def __init__(self, bands: int, *, widths: tuple[PositiveInt, ...] = (16, 32, 64, 128)) -> None:
        super().__init__()
        if not widths:
            raise ValueError("widths needs at least one entry")
        self.stages = nn.ModuleList(
            nn.Sequential(ConvNormAct(inputs, width, stride=2), ConvNormAct(width, width))
            for inputs, width in zip((bands, *widths), widths, strict=False)
        )
        strides = tuple(2 << level for level in range(len(widths)))
        self.spec = FeatureSpec(widths, strides, multiple=strides[-1], bands=bands)

    def forward(self, images: Tensor) -> list[Tensor]:
        features = [images]
        for stage in self.stages:
            features.append(self.run(stage, features[-1]))
        return features[1:]

    def list_layers(self) -> Layers:
        return [[stage] for stage in self.stages]


class DilatedNetwork(BlockBackbone):
    """A stem and a residual 3x3 convolution per dilation. It returns the first and the last map, both at stride 1."""

    def __init__(
        self, bands: int, *, width: PositiveInt = 32, dilations: tuple[PositiveInt, ...] = (1, 2, 4, 8, 16, 4, 1)
    ) -> None:
        super().__init__()
        self.stem = ConvNormAct(bands, width)
        self.blocks = nn.ModuleList(ConvNormAct(width, width, dilation=dilation) for dilation in dilations)
        self.spec = FeatureSpec((width, width), (1, 1), multiple=1, bands=bands)

    def forward(self, images: Tensor) -> list[Tensor]:
        detail = context = self.stem(images)
        for block in self.blocks:
            context = context + self.run(block, context)
        return [detail, context]

    def list_layers(self) -> Layers:
        return [[layer] for layer in (self.stem, *self.blocks)]


def _stack_convs(inputs: int, width: int, count: int, stride: int, dilation: int) -> nn.Sequential:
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
        self.convs = _stack_convs(2 * width, width, count, 1, dilation)

    def forward(self, skip: Tensor, coarse: Tensor) -> Tensor:
        return self.convs(torch.cat([skip, self.upsample(resize_like(coarse, skip))], dim=1))


class UNet(BlockBackbone):
    """A complete U-Net as mmsegmentation builds it. Its outputs are the decoder's maps.

    There is a stage for each of `strides`. A stage of stride 1 starts by pooling if its `downsamples` entry is true.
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
        total_strides = [1]
        for index, (inputs, stride) in enumerate(zip((bands, *widths), strides, strict=False)):
            pool = index > 0 and stride == 1 and downsamples[index - 1]
            convs = _stack_convs(inputs, widths[index], encoder_convs[index], stride, encoder_dilations[index])
            self.encoder.append(EncoderStage(convs, pool))
            total_strides.append(total_strides[-1] * (2 if pool else stride))
        self.decoder = nn.ModuleList(map(DecoderStage, widths, decoder_convs, decoder_dilations))
        init_kaiming(self)
        self.freeze_norms(statistics=norm_eval)
        self.spec = FeatureSpec(widths, tuple(total_strides[1:]), total_strides[-1], total_strides[-1], bands)

    def forward(self, images: Tensor) -> list[Tensor]:
        features = [images]
        for stage in self.encoder:
            features.append(self.run(stage, features[-1]))
        features = features[1:]
        for index in reversed(range(len(self.decoder))):
            features[index] = self.run(self.decoder[index], features[index], features[index + 1])
        return features

    def load_pretrained(self, source: str) -> None:
        load_unet(self, source)

    def list_layers(self) -> Layers:
        return [[stage] for stage in (*self.encoder, *self.decoder[::-1])]
