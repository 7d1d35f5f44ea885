"""Small layers that several parts share."""

from collections import OrderedDict
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class BatchNorm(nn.BatchNorm2d):
    """BatchNorm that uses its running statistics when a batch has fewer than four values per channel.

    That happens after global pooling. One value has no variance, and any two values are normalised to -1 and 1.
    """

    def forward(self, input: Tensor) -> Tensor:
        if self.training and input.numel() < 4 * input.shape[1]:
            return F.batch_norm(input, self.running_mean, self.running_var, self.weight, self.bias, eps=self.eps)
        return super().forward(input)


class ConvNormAct(nn.Sequential):
    """A convolution, BatchNorm and `act`. The output's size is the input's divided by `stride`, rounded up."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        kernel: int = 3,
        *,
        stride: int = 1,
        dilation: int = 1,
        groups: int = 1,
        act: type[nn.ReLU | nn.ReLU6] | None = nn.ReLU,
    ) -> None:
        conv = nn.Conv2d(inputs, outputs, kernel, stride, dilation * (kernel // 2), dilation, groups, bias=False)
        super().__init__(OrderedDict(conv=conv, bn=BatchNorm(outputs)))
        if act is not None:
            self.act = act(inplace=True)


class NormActConv(nn.Sequential):
    """BatchNorm, ReLU and then a convolution that keeps the size."""

    def __init__(self, inputs: int, outputs: int, kernel: int = 3, *, groups: int = 1) -> None:
        conv = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, groups=groups, bias=False)
        super().__init__(OrderedDict(bn=BatchNorm(inputs), act=nn.ReLU(inplace=True), conv=conv))


class ChannelNorm(nn.LayerNorm):
    """Normalises each cell of (N, C, H, W) over its channels."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


class ScaleUp(nn.Module):
    """Enlarges maps (N, C, h, w) bilinearly by a whole factor."""

    def __init__(self, factor: int, align_corners: bool = False) -> None:
        super().__init__()
        self.factor, self.align_corners = factor, align_corners

    def forward(self, maps: Tensor) -> Tensor:
        size = [side * self.factor for side in maps.shape[2:]]
        return F.interpolate(maps, size, mode="bilinear", align_corners=self.align_corners)


def make_depthwise(width: int, kernel: tuple[int, int] = (3, 3)) -> nn.Conv2d:
    return nn.Conv2d(width, width, kernel, padding=(kernel[0] // 2, kernel[1] // 2), groups=width)


def make_conv(inputs: int, outputs: int, kernel: int, norm: bool, dilation: int = 1) -> nn.Sequential:
    layer = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2 * dilation, dilation=dilation, bias=not norm)
    # Without a norm, PyTorch's default initialisation shrinks the signal at every layer.
    return nn.Sequential(layer, BatchNorm(outputs)) if norm else nn.Sequential(init_fan_in(layer))


def is_same_size(first: Sequence[int], second: Sequence[int]) -> bool:
    """Return whether two sizes are equal. While a graph is traced, they must be equal for every input."""
    if not torch.compiler.is_exporting():
        return tuple(first) == tuple(second)
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return all(statically_known_true(a == b) for a, b in zip(first, second, strict=True))


def to_maps(tokens: Tensor, like: Tensor) -> Tensor:
    """Turn tokens (N, h w, C) into maps (N, C, h, w) with the size of `like`."""
    # Without the copy, an exported convolution would choose its memory layout by the size, which ties the graph to it.
    return tokens.mT.clone(memory_format=torch.contiguous_format).unflatten(2, like.shape[2:])


def resize_like(features: Tensor, reference: Tensor, align_corners: bool = False) -> Tensor:
    """Resize `features` (N, C, h, w) bilinearly to the height and width of `reference`."""
    if is_same_size(features.shape[-2:], reference.shape[-2:]):
        return features
    return F.interpolate(features, reference.shape[-2:], mode="bilinear", align_corners=align_corners)


def without_autocast(like: Tensor) -> AbstractContextManager[Any]:
    """Return a context in which operations on the device of `like` keep the precision of their inputs."""
    is_on = not like.is_meta and torch.is_autocast_enabled(like.device.type)
    return torch.autocast(like.device.type, enabled=False) if is_on else nullcontext()


def init_fan_in(conv: nn.Conv2d) -> nn.Conv2d:
    """Initialise a convolution so that it keeps its input's variance, as detectron2's `c2_xavier_fill` does."""
    nn.init.kaiming_uniform_(conv.weight, a=1)
    if conv.bias is not None:
        nn.init.zeros_(conv.bias)
    return conv
