"""ResNet (He et al., 2016), with the deep stem, the pooled shortcuts and the dilations used in segmentation."""

import math
from typing import Literal

from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor, nn

from anysize.models.backbones.base import (
    BlockBackbone,
    DropPath,
    Layers,
    check_indices,
    check_lengths,
    init_kaiming,
    schedule_drop_path,
)
from anysize.models.backbones.weight_layouts import load_resnet
from anysize.models.layers import BatchNorm, ConvNormAct
from anysize.models.parts import FeatureSpec
from anysize.settings import Share

_BLOCKS = {18: (2, 2, 2, 2), 34: (3, 4, 6, 3), 50: (3, 4, 6, 3), 101: (3, 4, 23, 3), 152: (3, 8, 36, 3)}


def _conv(inputs: int, outputs: int, kernel: int, stride: int = 1, dilation: int = 1, groups: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, kernel, stride, dilation * (kernel // 2), dilation, groups, bias=False)


class ResidualBlock(nn.Module):
    """A basic or bottleneck block, whose layers are named `conv1`, `bn1`, `conv2` and so on, as in torchvision."""

    def __init__(
        self, convs: list[nn.Conv2d], avg_down: bool = False, drop_path: float = 0.0, *, final_relu: bool = True
    ) -> None:
        super().__init__()
        self.count, self.final_relu = len(convs), final_relu
        stride = math.prod(conv.stride[0] for conv in convs)
        for number, conv in enumerate(convs, 1):
            self.add_module(f"conv{number}", conv)
            self.add_module(f"bn{number}", BatchNorm(conv.out_channels))
        # Zero-initialising the residual branch makes training from random weights more stable.
        nn.init.zeros_(self.get_parameter(f"bn{self.count}.weight"))
        self.drop_path = DropPath(drop_path)
        inputs, outputs = convs[0].in_channels, convs[-1].out_channels
        self.downsample = nn.Sequential()
        if stride != 1 or inputs != outputs:
            if avg_down:
                self.downsample.append(nn.AvgPool2d(stride, stride, ceil_mode=True, count_include_pad=False))
            self.downsample.extend([_conv(inputs, outputs, 1, 1 if avg_down else stride), BatchNorm(outputs)])

    def forward(self, features: Tensor) -> Tensor:
        branch = features
        for number in range(1, self.count + 1):
            branch = getattr(self, f"bn{number}")(getattr(self, f"conv{number}")(branch))
            if number < self.count:
                branch = branch.relu_()
        total = self.drop_path(branch).add_(self.downsample(features))
        return total.relu_() if self.final_relu else total


def make_block_convs(
    inputs: int,
    width: int,
    stride: int = 1,
    dilation: int = 1,
    *,
    expansion: int = 1,
    style: str = "pytorch",
    groups: int = 1,
    inner: int | None = None,
) -> list[nn.Conv2d]:
    """Return the convolutions of a basic block, or of a bottleneck with `expansion * width` outputs.

    A bottleneck narrows to `inner` channels, by default `width`, and divides them into `groups`.
    """
    if expansion == 1:
        return [_conv(inputs, width, 3, stride, dilation), _conv(width, width, 3)]
    # Caffe puts the stride on the first 1x1 convolution, and PyTorch on the 3x3.
    first, second = (stride, 1) if style == "caffe" else (1, stride)
    inner = inner or width
    return [
        _conv(inputs, inner, 1, first),
        _conv(inner, inner, 3, second, dilation, groups),
        _conv(inner, expansion * width, 1),
    ]


class ResNet(BlockBackbone):
    """A ResNet with a stage for each of `strides`. `deep_stem` makes it ResNetV1c, and adding `avg_down` ResNetV1d.

    `blocks` replaces the block counts of `depth`, which then only chooses the block: a bottleneck from 50 up.
    Several `groups`, of `group_width` channels in the first stage, make it ResNeXt.
    `contract_dilation` halves the dilation of each stage's first block; `multi_grid` gives the last stage's
    dilations, block by block. `stem_output` puts the stem's map, at stride 2, before those of `out_indices`.
    `frozen_stages` is -1 for none, 0 for the stem, n for n stages as well. `norm_eval` freezes BatchNorm's
    statistics, and `train_norms=False` freezes its scales and shifts.
    """

    def __init__(
        self,
        bands: int,
        *,
        depth: Literal[18, 34, 50, 101, 152] = 50,
        blocks: tuple[PositiveInt, ...] | None = None,
        width: PositiveInt = 64,
        stem_width: PositiveInt = 64,
        groups: PositiveInt = 1,
        group_width: PositiveInt = 4,
        deep_stem: bool = False,
        avg_down: bool = False,
        style: Literal["pytorch", "caffe"] = "pytorch",
        strides: tuple[PositiveInt, ...] = (1, 2, 2, 2),
        dilations: tuple[PositiveInt, ...] = (1, 1, 1, 1),
        contract_dilation: bool = False,
        multi_grid: tuple[PositiveInt, ...] | None = None,
        drop_path: Share = 0.0,
        out_indices: tuple[NonNegativeInt, ...] = (0, 1, 2, 3),
        stem_output: bool = False,
        frozen_stages: int = -1,
        norm_eval: bool = False,
        train_norms: bool = True,
    ) -> None:
        super().__init__()
        blocks = blocks or _BLOCKS[depth][: len(strides)]
        check_lengths(len(blocks), strides=strides, dilations=dilations)
        check_indices(out_indices, len(blocks), "stages")
        if groups > 1 and depth < 50:
            raise ValueError("groups need a depth of at least 50")
        if multi_grid is not None and len(multi_grid) < blocks[-1]:
            raise ValueError(f"multi_grid needs {blocks[-1]} entries, not {len(multi_grid)}")
        self.out_indices, self.stem_output = out_indices, stem_output
        if deep_stem:
            half = stem_width // 2
            steps = ConvNormAct(bands, half, stride=2), ConvNormAct(half, half), ConvNormAct(half, stem_width)
            self.stem = nn.Sequential(*(layer for step in steps for layer in step))
        else:
            self.stem = nn.Sequential(*ConvNormAct(bands, stem_width, 7, stride=2))
        self.maxpool = nn.MaxPool2d(3, 2, 1)

        channels, expansion = stem_width, 4 if depth >= 50 else 1
        levels = [(stem_width, 2)] if stem_output else []  # The channels and the stride of each output.
        for index, rates in enumerate(schedule_drop_path(drop_path, blocks)[: out_indices[-1] + 1]):
            block_dilations = [dilations[index]] * len(rates)
            if multi_grid is not None and index == len(blocks) - 1:
                block_dilations = list(multi_grid)
            elif contract_dilation:
                block_dilations[0] = max(dilations[index] // 2, 1)
            stage, inner = nn.ModuleList(), groups * group_width << index if groups > 1 else None
            for block, rate in enumerate(rates):
                stride = strides[index] if block == 0 else 1
                convs = make_block_convs(
                    channels,
                    width << index,
                    stride,
                    block_dilations[block],
                    expansion=expansion,
                    style=style,
                    groups=groups,
                    inner=inner,
                )
                stage.append(ResidualBlock(convs, avg_down, rate))
                channels = convs[-1].out_channels
            self.add_module(f"layer{index + 1}", stage)
            if index in out_indices:
                levels.append((channels, 4 * math.prod(strides[: index + 1])))

        init_kaiming(self)
        self.freeze([self.stem, *self._stages()][: max(frozen_stages + 1, 0)])
        self.freeze_norms(statistics=norm_eval, weights=not train_norms)
        level_channels, level_strides = zip(*levels, strict=True)
        self.spec = FeatureSpec(level_channels, level_strides, level_strides[-1], bands=bands)

    def _stages(self) -> list[nn.Module]:
        return [self.get_submodule(f"layer{index + 1}") for index in range(self.out_indices[-1] + 1)]

    def forward(self, images: Tensor) -> list[Tensor]:
        current = self.run(self.stem, images)
        features = [current] if self.stem_output else []
        current = self.maxpool(current)
        for index, stage in enumerate(self._stages()):
            for block in stage.children():
                current = self.run(block, current)
            if index in self.out_indices:
                features.append(current)
        return features

    def load_pretrained(self, source: str) -> None:
        load_resnet(self, source)

    def list_layers(self) -> Layers:
        return [[layer] for layer in (self.stem, *self._stages())]
