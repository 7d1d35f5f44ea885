"""A wide 3x3 convolution on the CPU in a quarter of the multiplications: Winograd's F(4x4, 3x3) (Lavin and Gray, 2016).

Each 6x6 patch and each filter is transformed so that the convolution becomes 36 independent matrix products.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from anysize.ops.buffers import empty
from anysize.ops.tuning import may_tune

FEWEST_CHANNELS, FEWEST_PIXELS = 64, 1024
"""Below these, the transforms cost what they save."""
MOST_PAIRS = 512 * 512
"""Of input and output channels. Transformed filters take four times the memory of the weights."""
TILES_AT_ONCE = 128

_POINTS = (0, 2 / 3, -2 / 3, 3 / 2, -3 / 2)
"""At which polynomials are evaluated, beside infinity. Reciprocal pairs near one round least."""


def conv3x3(planes: Tensor, weight: Tensor, bias: Tensor | None = None, *, relu: bool = False) -> Tensor:
    """`F.conv2d(planes, weight, bias, padding=1)` and perhaps a ReLU, to about 1e-6 of the result's range."""
    wide = min(weight.shape[:2]) >= FEWEST_CHANNELS and weight.shape[0] * weight.shape[1] <= MOST_PAIRS
    worthwhile = wide and planes.ndim == 4 and planes.shape[2] * planes.shape[3] >= FEWEST_PIXELS
    single = planes.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if not (may_tune(planes) and planes.is_cpu and single and worthwhile):
        result = F.conv2d(planes, weight, bias, padding=1)
    elif torch.is_grad_enabled():
        result = _Convolve.apply(planes.permute(0, 2, 3, 1), weight).permute(0, 3, 1, 2)
        result = result if bias is None else result + bias[:, None, None]
    else:
        return _convolve(planes.permute(0, 2, 3, 1), weight, bias, relu).permute(0, 3, 1, 2)
    return F.relu(result, inplace=not result.requires_grad) if relu else result


def _evaluation(terms: int) -> np.ndarray:
    """(6, terms): from a polynomial's coefficients to its values at the points."""
    return np.vstack([np.vander(_POINTS, terms, increasing=True), np.eye(terms)[-1]])


_OF_PATCH, _OF_FILTER, _OF_TILE = np.linalg.inv(_evaluation(6)).T, _evaluation(3), _evaluation(4)


def _along_both_axes(transform: np.ndarray, cells: Tensor) -> Tensor:
    """An (m, n) transform of both leading axes of (n, n, ...), as (m * m, the rest flattened)."""
    matrix = torch.from_numpy(transform.astype(np.float32))
    outputs, inputs = matrix.shape
    rows = (matrix @ cells.reshape(inputs, -1)).view(outputs, inputs, -1)
    return torch.bmm(matrix.expand(outputs, -1, -1), rows).view(outputs**2, -1)


def _blocks(maps: Tensor) -> Iterator[tuple[int, slice, slice]]:
    """Cover (N, H, W, C) with blocks of whole 4x4 tiles: the image, the rows and the columns, which may overhang."""
    images, height, width, _ = maps.shape
    down, across = -(-height // 4), -(-width // 4)
    columns = -(-across // -(-across // (2 * TILES_AT_ONCE)))
    rows = max(TILES_AT_ONCE // columns, 1)
    for image in range(images):
        for top in range(0, down, rows):
            for left in range(0, across, columns):
                yield image, slice(4 * top, 4 * min(top + rows, down)), slice(4 * left, 4 * min(left + columns, across))


def _transformed(cells: Tensor, rows: slice, columns: slice, transform: np.ndarray, margin: int) -> Tensor:
    """A block's tiles of `cells` (H, W, C), each with `margin` cells round it, as (36, tiles, C)."""
    top, left, bottom, right = rows.start - margin, columns.start - margin, rows.stop + margin, columns.stop + margin
    beyond = (max(count, 0) for count in (-left, right - cells.shape[1], -top, bottom - cells.shape[0]))
    block = F.pad(cells[max(top, 0) : bottom, max(left, 0) : right], (0, 0, *beyond))
    side = 4 + 2 * margin
    patches = block.unfold(0, side, 4).unfold(1, side, 4).permute(3, 4, 0, 1, 2)
    return _along_both_axes(transform, patches).view(36, -1, cells.shape[2])


def _convolve(maps: Tensor, weight: Tensor, bias: Tensor | None = None, relu: bool = False) -> Tensor:
    """(N, H, W, C) to (N, H, W, K)."""
    outputs, inputs = weight.shape[:2]
    filters = empty(36, outputs, inputs)
    of_filter = torch.from_numpy(np.kron(_OF_FILTER, _OF_FILTER).astype(np.float32))
    torch.mm(of_filter, weight.permute(2, 3, 0, 1).reshape(9, -1), out=filters.view(36, -1))
    out = empty(*maps.shape[:3], outputs)
    for image, rows, columns in _blocks(maps):
        products = _transformed(maps[image], rows, columns, _OF_PATCH, 1) @ filters.mT
        tiles = _along_both_axes(_OF_TILE.T, products).view(4, 4, (rows.stop - rows.start) // 4, -1, outputs)
        tiles = tiles if bias is None else tiles.add_(bias)
        tiles = (tiles.relu_() if relu else tiles).permute(2, 0, 3, 1, 4)
        target = out[image, rows, columns]
        if target.numel() == tiles.numel():
            target.view(tiles.shape).copy_(tiles)
        else:
            target.copy_(tiles.flatten(2, 3).flatten(0, 1)[: len(target), : target.shape[1]])
    return out


def _weight_gradient(maps: Tensor, d_out: Tensor) -> Tensor:
    d_filters = empty(36, d_out.shape[3], maps.shape[3]).zero_()
    for image, *block in _blocks(maps):
        d_products = _transformed(d_out[image], block[0], block[1], _OF_TILE, 0)
        d_filters.baddbmm_(d_products.mT, _transformed(maps[image], block[0], block[1], _OF_PATCH, 1))
    return _along_both_axes(_OF_FILTER.T, d_filters).view(3, 3, *d_filters.shape[1:]).permute(2, 3, 0, 1)


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, maps: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(maps, weight)
        return _convolve(maps, weight)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, Tensor | None]:
        maps, weight = ctx.saved_tensors
        with torch.autocast("cpu", enabled=False):
            d_maps = _convolve(d_out, weight.flip(2, 3).transpose(0, 1)) if ctx.needs_input_grad[0] else None
            return d_maps, _weight_gradient(maps, d_out) if ctx.needs_input_grad[1] else None
