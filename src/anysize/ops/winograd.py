"""A wide 3x3 convolution on the CPU in a quarter of the multiplications: Winograd's F(4x4, 3x3) (Lavin and Gray, 2016).

Each 6x6 patch and each filter is transformed so that the convolution becomes 36 independent matrix products.
"""

from collections.abc import Callable, Iterator
from itertools import product
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from anysize.ops.buffers import empty
from anysize.ops.tuning import Kernels

FEWEST_CHANNELS, FEWEST_PIXELS = 32, 1024
"""Below these, the transforms cost what they save."""
_LEAST_SIDE = 7
"""Of a map in a batch: on a smaller one, much of each tile may overhang."""
MOST_PAIRS = 512 * 512
"""Of input and output channels. Transformed filters take four times the memory of the weights."""
TILES_AT_ONCE = 256

NEAR, FAR = 2 / 3, 3 / 2
"""Polynomials are evaluated at 0, at plus and minus these, and at infinity. Reciprocals near one round least."""


def _evaluation(terms: int) -> np.ndarray:
    """(6, terms): from a polynomial's coefficients to its values at the points."""
    return np.vstack([np.vander((0, NEAR, -NEAR, FAR, -FAR), terms, increasing=True), np.eye(terms)[-1]])


_INTERPOLATION = np.linalg.inv(_evaluation(6)).T
_LEADING = _INTERPOLATION[range(6), [4, 4, 4, 4, 4, 5]][:, None]
# The filters take the factors, which leaves the patches with the fewest multiplications.
OF_PATCH, OF_FILTER, OF_TILE = _INTERPOLATION / _LEADING, _evaluation(3) * _LEADING, _evaluation(4)


def direct(planes: Tensor, weight: Tensor, bias: Tensor | None, relu: bool) -> Tensor:
    """The reference: a 3x3 convolution that keeps the size, and perhaps a ReLU."""
    result = F.conv2d(planes, weight, bias, padding=1)
    return result.relu_() if relu else result


def _example(generator: torch.Generator) -> tuple:
    planes, weight, bias = (torch.randn(size, generator=generator) for size in ((2, 32, 22, 27), (48, 32, 3, 3), (48,)))
    return planes, weight / 17, bias, True


KERNELS = Kernels("3x3 convolutions", direct, _example, cpu="anysize.ops.cpu.winograd:convolve")


def suits(weight: Tensor) -> bool:
    """Whether the kernel takes a weight (K, C, 3, 3), and gains by it."""
    outputs, inputs = weight.shape[:2]
    wide = min(outputs, inputs) >= FEWEST_CHANNELS and outputs * inputs <= MOST_PAIRS
    return wide and outputs % 16 == inputs % 16 == 0 and weight.dtype == torch.float32


def _is_large_enough(planes: Tensor, weight: Tensor) -> bool:
    pixels = planes.shape[2] * planes.shape[3]
    # In training a batch shares the transform of its filters. A prediction must not depend on its batch.
    shares = (
        torch.is_grad_enabled()
        and min(planes.shape[2:]) >= _LEAST_SIDE
        and 4 * weight[:, :, 0, 0].numel() <= MOST_PAIRS
    )
    return pixels * (len(planes) if shares else 1) >= FEWEST_PIXELS


def conv3x3(planes: Tensor, weight: Tensor, bias: Tensor | None = None, *, relu: bool = False) -> Tensor:
    """`direct`, to within 1e-5 of the result's range."""
    fits = planes.ndim == 4 and planes.shape[1] == weight.shape[1] and planes.dtype == weight.dtype
    worthwhile = fits and suits(weight) and _is_large_enough(planes, weight)
    convolve = KERNELS.choose(planes) if worthwhile and not torch.is_autocast_enabled("cpu") else None
    if convolve is None or not torch.is_grad_enabled():
        return (convolve or direct)(planes, weight, bias, relu)
    result = _Convolve.apply(planes, weight, convolve)
    result = result if bias is None else result + bias[:, None, None]
    return result.relu() if relu else result


def _along_both_axes(transform: np.ndarray, cells: Tensor) -> Tensor:
    """An (m, n) transform of both leading axes of (n, n, ...), as (m * m, the rest flattened)."""
    matrix = torch.from_numpy(transform.astype(np.float32))
    outputs, inputs = matrix.shape
    rows = (matrix @ cells.reshape(inputs, -1)).view(outputs, inputs, -1)
    return torch.bmm(matrix.expand(outputs, -1, -1), rows).view(outputs**2, -1)


def _blocks(maps: Tensor) -> Iterator[tuple[slice, slice, slice]]:
    """Cover (N, H, W, C) with blocks of whole 4x4 tiles: the images, the rows and the columns, which may overhang."""
    count, height, width, _ = maps.shape
    down, across = -(-height // 4), -(-width // 4)
    columns = -(-across // -(-across // (2 * TILES_AT_ONCE)))
    rows, images = max(TILES_AT_ONCE // columns, 1), max(TILES_AT_ONCE // (down * across), 1)
    for first, top, left in product(range(0, count, images), range(0, down, rows), range(0, across, columns)):
        bottom, right = min(top + rows, down), min(left + columns, across)
        yield slice(first, first + images), slice(4 * top, 4 * bottom), slice(4 * left, 4 * right)


def _transformed(cells: Tensor, rows: slice, columns: slice, transform: np.ndarray, margin: int) -> Tensor:
    """A block's tiles of `cells` (N, H, W, C), each with `margin` cells round it, as (36, tiles, C)."""
    top, left, bottom, right = rows.start - margin, columns.start - margin, rows.stop + margin, columns.stop + margin
    beyond = (max(count, 0) for count in (-left, right - cells.shape[2], -top, bottom - cells.shape[1]))
    block = F.pad(cells[:, max(top, 0) : bottom, max(left, 0) : right], (0, 0, *beyond))
    side = 4 + 2 * margin
    patches = block.unfold(1, side, 4).unfold(2, side, 4).permute(4, 5, 0, 1, 2, 3)
    return _along_both_axes(transform, patches).view(36, -1, cells.shape[3])


def _weight_gradient(maps: Tensor, d_out: Tensor) -> Tensor:
    d_filters = empty(36, d_out.shape[3], maps.shape[3]).zero_()
    for images, rows, columns in _blocks(maps):
        d_products = _transformed(d_out[images], rows, columns, OF_TILE, 0)
        d_filters.baddbmm_(d_products.mT, _transformed(maps[images], rows, columns, OF_PATCH, 1))
    return _along_both_axes(OF_FILTER.T, d_filters).view(3, 3, *d_filters.shape[1:]).permute(2, 3, 0, 1)


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, planes: Tensor, weight: Tensor, convolve: Callable[..., Tensor]) -> Tensor:
        ctx.save_for_backward(planes, weight)
        ctx.convolve = convolve
        return convolve(planes, weight, None, False).detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        planes, weight = ctx.saved_tensors
        d_planes = d_weight = None
        with torch.autocast("cpu", enabled=False):
            if ctx.needs_input_grad[0]:
                d_planes = ctx.convolve(d_out, weight.flip(2, 3).transpose(0, 1), None, False)
            if ctx.needs_input_grad[1]:
                d_weight = _weight_gradient(planes.permute(0, 2, 3, 1), d_out.permute(0, 2, 3, 1))
        return d_planes, d_weight, None
