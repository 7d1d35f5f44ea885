"""Small layers that several parts share."""

from collections import OrderedDict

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
    """A convolution, BatchNorm and ReLU. The output's size is the input's divided by `stride`, rounded up."""

    def __init__(
        self, inputs: int, outputs: int, kernel: int = 3, *, stride: int = 1, dilation: int = 1, groups: int = 1
    ) -> None:
        conv = nn.Conv2d(inputs, outputs, kernel, stride, dilation * (kernel // 2), dilation, groups, bias=False)
        super().__init__(OrderedDict(conv=conv, bn=BatchNorm(outputs), act=nn.ReLU(inplace=True)))


def resize_like(features: Tensor, reference: Tensor, align_corners: bool = False) -> Tensor:
    """Resize `features` (N, C, h, w) bilinearly to the height and width of `reference`."""
    if features.shape[-2:] == reference.shape[-2:]:
        return features
    return F.interpolate(features, reference.shape[-2:], mode="bilinear", align_corners=align_corners)


def init_fan_in(conv: nn.Conv2d) -> nn.Conv2d:
    """Initialise a convolution so that it keeps its input's variance, as detectron2's `c2_xavier_fill` does."""
    nn.init.kaiming_uniform_(conv.weight, a=1)
    if conv.bias is not None:
        nn.init.zeros_(conv.bias)
    return conv
