"""Small networks of the kinds that people write. A comment marks each line at which a wrong size fails."""

import math

import torch
import torch.nn.functional as F
from torch import nn


class Up(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.mix = nn.Sequential(nn.Conv2d(2 * width, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU())

    def forward(self, coarse, skip):
        return self.mix(torch.cat([F.interpolate(coarse, scale_factor=2), skip], 1))  # skip


class UNet(nn.Module):
    """Pooling rounds down, and upsampling doubles."""

    def __init__(self, channels=3, classes=3, depth=2, width=4):
        super().__init__()
        self.ups = nn.ModuleList(Up(width) for _ in range(depth))
        self.last = nn.Conv2d(width, classes, 1)
        self.first = nn.Conv2d(channels, width, 3, padding=1)

    def forward(self, x):
        maps = [self.first(x).relu()]
        for _ in self.ups:
            maps.append(F.max_pool2d(maps[-1], 2))
        x = maps.pop()
        for up in self.ups:
            x = up(x, maps.pop())
        return self.last(x)


class Transformer(nn.Module):
    """A class token, and a table of positions for one grid of patches."""

    def __init__(self, rows=24, columns=24, patch=16, classes=3):
        super().__init__()
        self.grid, self.patch = (rows, columns), patch
        self.embed = nn.Conv2d(3, 8, patch, patch)
        self.table = nn.Parameter(torch.randn(1, rows * columns + 1, 8))
        self.last = nn.Linear(8, classes * patch**2)

    def forward(self, x):
        tokens = F.pad(self.embed(x).flatten(2).transpose(1, 2), (0, 0, 1, 0))
        tokens = tokens + self.table  # table
        return F.pixel_shuffle(self.last(tokens[:, 1:]).transpose(1, 2).unflatten(2, self.grid), self.patch)


def discriminator():
    """Four halvings, then an unpadded kernel."""
    layers = []
    for inputs in (3, 4, 4, 4):
        layers += [nn.Conv2d(inputs, 4, 4, 2, 1), nn.LeakyReLU(0.2)]
    last = nn.Conv2d(4, 1, 3)  # kernel
    return nn.Sequential(*layers, last)


class Flattening(nn.Module):
    def __init__(self, cells=25):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(1, 2, 5), nn.MaxPool2d(2), nn.Conv2d(2, 3, 5), nn.MaxPool2d(2))
        self.linear = nn.Linear(3 * cells, 10)

    def forward(self, x):
        return self.linear(self.features(x).view(-1, self.linear.in_features))  # flatten


class Checking(nn.Conv2d):
    def __init__(self, allowed):
        super().__init__(3, 2, 1)
        self.allowed = allowed

    def forward(self, x):
        if not self.allowed(*x.shape[2:]):
            raise ValueError("this size will not do")
        return super().forward(x)


class Insisting(nn.Conv2d):
    def __init__(self):
        super().__init__(3, 2, 1)

    def forward(self, x):
        assert x.shape[2] == 90 and x.shape[3] == 170  # check
        return super().forward(x)


def hourglass(factor=8):
    """With no skip connection, nothing fails: the output is just too small."""
    return nn.Sequential(nn.Conv2d(3, 2, factor, factor), nn.Upsample(scale_factor=factor))  # rounds


class Unpadded(nn.Module):
    """The first U-Net: no padding, and skips that are cropped to fit."""

    def __init__(self):
        super().__init__()
        self.down, self.middle, self.up = nn.Conv2d(1, 2, 5), nn.Conv2d(2, 2, 5), nn.Conv2d(4, 2, 5)

    def forward(self, x):
        skip = self.down(x)
        x = F.interpolate(self.middle(F.max_pool2d(skip, 4)), scale_factor=4)
        top, left = (skip.shape[2] - x.shape[2]) // 2, (skip.shape[3] - x.shape[3]) // 2
        return self.up(torch.cat([x, skip[:, :, top : top + x.shape[2], left : left + x.shape[3]]], 1))


class Function(nn.Module):
    """A 1x1 convolution, and then anything."""

    def __init__(self, then, channels=3, classes=2):
        super().__init__()
        self.conv, self.then = nn.Conv2d(channels, classes, 1), then

    def forward(self, x):
        return self.then(self.conv(x))


def pooled_and_added(factor):
    return Function(lambda x: x + F.interpolate(F.avg_pool2d(x, factor), scale_factor=factor))


def square():
    def by_square_root(x):
        tokens = F.avg_pool2d(x, 8).flatten(2)
        side = math.isqrt(tokens.shape[2])
        return F.interpolate(tokens.reshape(len(x), 2, side, side), scale_factor=8)

    return Function(by_square_root)


def cut_table(rows=320, columns=400):
    table = torch.randn(1, 2, rows, columns)
    return Function(lambda x: x + table[:, :, : x.shape[2], : x.shape[3]])


def looked_up(positions):
    table = nn.Embedding(positions, 1)
    return Function(lambda x: x + table(torch.arange(x.shape[3], device=x.device)[None])[..., 0])


def whole_table(rows=56, columns=88):
    table = torch.randn(1, 2, rows, columns)
    return Function(lambda x: x + table)


def with_values():
    """It branches on its input's values, which fake tensors lack."""
    return nn.Sequential(Function(lambda x: x / 2 if x.max() > 1 else x, classes=3), pooled_and_added(4))
