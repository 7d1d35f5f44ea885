"""A wide 3x3 convolution on the CPU in a quarter of the multiplications: Winograd's F(4x4, 3x3) (Lavin and Gray, 2016).

Each 6x6 patch and each filter is transformed so that the convolution becomes 36 independent matrix products.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from anysize.ops.buffers import empty
from anysize.ops.tuning import may_tune

FEWEST_CHANNELS, FEWEST_PIXELS = 128, 1024
"""Below these, the transforms cost what they save."""
TILES_AT_ONCE = 128

# For the points 0, 1, -1, 2, -2 and infinity.
_OF_PATCH = [
    [4, 0, -5, 0, 1, 0],
    [0, -4, -4, 1, 1, 0],
    [0, 4, -4, -1, 1, 0],
    [0, -2, -1, 2, 1, 0],
    [0, 2, -1, -2, 1, 0],
    [0, 4, 0, -5, 0, 1],
]
_OF_FILTER = [
    [value / 24 for value in row] for row in ([6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24])
]
_OF_TILE = [[1, 0, 0, 0], [1, 1, 1, 1], [1, -1, 1, -1], [1, 2, 4, 8], [1, -2, 4, -8], [0, 0, 0, 1]]


def conv3x3(planes: Tensor, weight: Tensor) -> Tensor:
    """`F.conv2d(planes, weight, padding=1)`, to about 1e-5 of the result's range."""
    worthwhile = min(weight.shape[:2]) >= FEWEST_CHANNELS and planes.shape[2] * planes.shape[3] >= FEWEST_PIXELS
    single = planes.dtype == weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    if may_tune(planes) and planes.is_cpu and single and worthwhile:
        return _Convolve.apply(planes.permute(0, 2, 3, 1), weight).permute(0, 3, 1, 2)
    return F.conv2d(planes, weight, padding=1)


def _along_both_axes(transform: list[list[Any]]) -> Tensor:
    matrix = torch.tensor(transform, dtype=torch.float64, device="cpu")
    return torch.kron(matrix, matrix).float()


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


def _transformed(cells: Tensor, rows: slice, columns: slice, transform: Tensor, margin: int) -> Tensor:
    """A block's tiles of `cells` (H, W, C), each with `margin` cells round it, as (36, tiles, C)."""
    top, left, bottom, right = rows.start - margin, columns.start - margin, rows.stop + margin, columns.stop + margin
    beyond = (max(count, 0) for count in (-left, right - cells.shape[1], -top, bottom - cells.shape[0]))
    block = F.pad(cells[max(top, 0) : bottom, max(left, 0) : right], (0, 0, *beyond))
    side = 4 + 2 * margin
    patches = block.unfold(0, side, 4).unfold(1, side, 4).permute(3, 4, 0, 1, 2)
    return (transform @ patches.reshape(side**2, -1)).view(36, -1, cells.shape[2])


def _convolve(maps: Tensor, weight: Tensor) -> Tensor:
    """(N, H, W, C) to (N, H, W, K)."""
    outputs, inputs = weight.shape[:2]
    of_patch, to_tile = _along_both_axes(_OF_PATCH), _along_both_axes(_OF_TILE).T
    filters = empty(36, outputs, inputs)
    torch.mm(_along_both_axes(_OF_FILTER), weight.permute(2, 3, 0, 1).reshape(9, -1), out=filters.view(36, -1))
    out = empty(*maps.shape[:3], outputs)
    for image, rows, columns in _blocks(maps):
        products = _transformed(maps[image], rows, columns, of_patch, 1) @ filters.mT
        tiles = (to_tile @ products.flatten(1)).view(4, 4, (rows.stop - rows.start) // 4, -1, outputs)
        target = out[image, rows, columns]
        target.copy_(tiles.permute(2, 0, 3, 1, 4).flatten(2, 3).flatten(0, 1)[: len(target), : target.shape[1]])
    return out


def _weight_gradient(maps: Tensor, d_out: Tensor) -> Tensor:
    of_patch, of_tile = _along_both_axes(_OF_PATCH), _along_both_axes(_OF_TILE)
    d_filters = empty(36, d_out.shape[3], maps.shape[3]).zero_()
    for image, *block in _blocks(maps):
        d_products = _transformed(d_out[image], block[0], block[1], of_tile, 0)
        d_filters.baddbmm_(d_products.mT, _transformed(maps[image], block[0], block[1], of_patch, 1))
    return (_along_both_axes(_OF_FILTER).T @ d_filters.flatten(1)).view(3, 3, *d_filters.shape[1:]).permute(2, 3, 0, 1)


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
