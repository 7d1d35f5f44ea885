"""3x3 convolutions on a CPU with a quarter of the multiplications: Winograd's F(4x4, 3x3) (Lavin and Gray, 2016).

Each 4x4 tile of the output depends on a 6x6 patch of the input. Patches and filters are transformed so that the
convolution becomes 36 independent matrix products, whose results are transformed back into tiles.
"""

from collections.abc import Callable, Iterator
from itertools import product
from math import ceil
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from anysize.ops.memory import allocate
from anysize.ops.tuning import Kernels

_MIN_CHANNELS, _MIN_PIXELS = 32, 1024
"""Below these, the transforms cost as much as they save."""
_MIN_BATCHED_SIDE = 7
"""On smaller maps, tiles are mostly padding, so a large batch does not help."""
_MAX_CHANNEL_PAIRS = 512 * 512
"""The limit on input times output channels. Transformed filters need four times the memory of the weights."""
_TILES_PER_BLOCK = 256

NEAR, FAR = 2 / 3, 3 / 2
"""The interpolation points are 0, +-NEAR, +-FAR and infinity. Reciprocals close to 1 minimise rounding error."""


def _make_evaluation_matrix(terms: int) -> np.ndarray:
    """Return the matrix (6, terms) that maps the coefficients of a polynomial to its values at the six points."""
    return np.vstack([np.vander((0, NEAR, -NEAR, FAR, -FAR), terms, increasing=True), np.eye(terms)[-1]])


_INTERPOLATION = np.linalg.inv(_make_evaluation_matrix(6)).T
# Each row's leading coefficient: the Lagrange polynomials have degree 4, and the one for infinity has degree 5.
_ROW_SCALES = _INTERPOLATION[range(6), [4, 4, 4, 4, 4, 5]][:, None]
# In the paper these are B^T, G and A. Moving the scales to the filters saves multiplications for every patch.
PATCH_TRANSFORM = _INTERPOLATION / _ROW_SCALES
FILTER_TRANSFORM = _make_evaluation_matrix(3) * _ROW_SCALES
TILE_TRANSFORM = _make_evaluation_matrix(4)


def direct_conv3x3(maps: Tensor, weight: Tensor, bias: Tensor | None, relu: bool) -> Tensor:
    """Reference implementation: a 3x3 convolution with padding 1, and optionally a ReLU."""
    result = F.conv2d(maps, weight, bias, padding=1)
    return result.relu_() if relu else result


def _make_example(generator: torch.Generator) -> tuple:
    maps, weight, bias = (torch.randn(size, generator=generator) for size in ((2, 32, 22, 27), (48, 32, 3, 3), (48,)))
    return maps, weight / 17, bias, True  # 17 is about sqrt(32 * 9), which gives the output unit variance.


def _make_workload() -> tuple:
    maps, weight = (
        torch.ones(size).to(memory_format=torch.channels_last) for size in ((1, 64, 64, 64), (64, 64, 3, 3))
    )
    return maps, weight, torch.ones(64), True


# The kernel is usually twice as fast. It is dropped only if it clearly loses, so that a busy moment changes no result.
WINOGRAD_KERNELS = Kernels(
    "3x3 convolutions", direct_conv3x3, _make_example, _make_workload, 0.8, cpu="anysize.ops.cpu.winograd:conv3x3"
)


def conv3x3(maps: Tensor, weight: Tensor, bias: Tensor | None = None, *, relu: bool = False) -> Tensor:
    """Return `direct_conv3x3` of maps (N, C, H, W) to within 1e-5 of its range, using the kernel where it is faster."""
    is_valid = maps.ndim == 4 and maps.shape[1] == weight.shape[1] and maps.dtype == weight.dtype
    is_faster = is_valid and suits_winograd(weight) and _is_large_enough(maps, weight)
    kernel = WINOGRAD_KERNELS.choose(maps) if is_faster and not torch.is_autocast_enabled("cpu") else None
    if kernel is None:
        return direct_conv3x3(maps, weight, bias, relu)
    if not torch.is_grad_enabled():
        return kernel(maps, weight, bias, relu)
    result = _WinogradConvolution.apply(maps, weight, kernel)
    if bias is not None:
        result = result + bias[:, None, None]
    return result.relu() if relu else result


def suits_winograd(weight: Tensor) -> bool:
    """Return whether the kernel supports a weight (K, C, 3, 3), and is faster for it than torch."""
    outputs, inputs = weight.shape[:2]
    is_in_range = min(outputs, inputs) >= _MIN_CHANNELS and outputs * inputs <= _MAX_CHANNEL_PAIRS
    return is_in_range and outputs % 16 == inputs % 16 == 0 and weight.dtype == torch.float32


def _is_large_enough(maps: Tensor, weight: Tensor) -> bool:
    images, _, height, width = maps.shape
    # In training the whole batch counts, as it shares one transform of the filters. In inference it must not count,
    # so that a prediction does not depend on the batch size.
    has_small_filters = 4 * weight.shape[0] * weight.shape[1] <= _MAX_CHANNEL_PAIRS
    if torch.is_grad_enabled() and min(height, width) >= _MIN_BATCHED_SIDE and has_small_filters:
        return images * height * width >= _MIN_PIXELS
    return height * width >= (_MIN_PIXELS // 2 if has_small_filters else _MIN_PIXELS)


class _WinogradConvolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, maps: Tensor, weight: Tensor, kernel: Callable[..., Tensor]) -> Tensor:
        ctx.save_for_backward(maps, weight)
        ctx.kernel = kernel
        return kernel(maps, weight, None, False).detach()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        maps, weight = ctx.saved_tensors
        d_maps = d_weight = None
        with torch.autocast("cpu", enabled=False):
            if ctx.needs_input_grad[0]:
                d_maps = ctx.kernel(d_out, weight.flip(2, 3).transpose(0, 1), None, False)
            if ctx.needs_input_grad[1]:
                d_weight = _compute_weight_gradient(maps.permute(0, 2, 3, 1), d_out.permute(0, 2, 3, 1))
        return d_maps, d_weight, None


def _compute_weight_gradient(maps: Tensor, d_out: Tensor) -> Tensor:
    """Return the gradient (K, C, 3, 3) of the weight, from the input (N, H, W, C) and `d_out` (N, H, W, K)."""
    d_filters = allocate(36, d_out.shape[3], maps.shape[3]).zero_()
    for images, rows, columns in _split_into_blocks(maps):
        d_products = _transform_block(d_out[images], rows, columns, TILE_TRANSFORM, margin=0)
        d_filters.baddbmm_(d_products.mT, _transform_block(maps[images], rows, columns, PATCH_TRANSFORM, margin=1))
    return _transform_2d(FILTER_TRANSFORM.T, d_filters).view(3, 3, *d_filters.shape[1:]).permute(2, 3, 0, 1)


def _split_into_blocks(maps: Tensor) -> Iterator[tuple[slice, slice, slice]]:
    """Cover (N, H, W, C) with blocks of whole 4x4 tiles. Yield their images, rows and columns, which may overhang."""
    count, tile_rows, tile_columns = len(maps), ceil(maps.shape[1] / 4), ceil(maps.shape[2] / 4)
    blocks_per_row = ceil(tile_columns / (2 * _TILES_PER_BLOCK))
    columns = ceil(tile_columns / blocks_per_row)
    rows = max(_TILES_PER_BLOCK // columns, 1)
    images = max(_TILES_PER_BLOCK // (tile_rows * tile_columns), 1)
    for first, top, left in product(
        range(0, count, images), range(0, tile_rows, rows), range(0, tile_columns, columns)
    ):
        bottom, right = min(top + rows, tile_rows), min(left + columns, tile_columns)
        yield slice(first, first + images), slice(4 * top, 4 * bottom), slice(4 * left, 4 * right)


def _transform_block(maps: Tensor, rows: slice, columns: slice, transform: np.ndarray, margin: int) -> Tensor:
    """Transform the tiles in a block of `maps` (N, H, W, C), each with `margin` cells around it, to (36, tiles, C)."""
    top, left, bottom, right = rows.start - margin, columns.start - margin, rows.stop + margin, columns.stop + margin
    padding = (max(count, 0) for count in (-left, right - maps.shape[2], -top, bottom - maps.shape[1]))
    block = F.pad(maps[:, max(top, 0) : bottom, max(left, 0) : right], (0, 0, *padding))
    side = 4 + 2 * margin
    patches = block.unfold(1, side, 4).unfold(2, side, 4).permute(4, 5, 0, 1, 2, 3)
    return _transform_2d(transform, patches).view(36, -1, maps.shape[3])


def _transform_2d(transform: np.ndarray, values: Tensor) -> Tensor:
    """Apply a matrix (m, n) along both leading axes of `values` (n, n, ...), and return (m * m, the rest flattened)."""
    matrix = torch.from_numpy(transform.astype(np.float32))
    outputs, inputs = matrix.shape
    rows = (matrix @ values.reshape(inputs, -1)).view(outputs, inputs, -1)
    return torch.bmm(matrix.expand(outputs, -1, -1), rows).view(outputs**2, -1)
