"""Winograd's F(4x4, 3x3) convolution in one pass. Each thread processes a few tiles at a time, in its cache."""

from math import ceil
from typing import Any

import numpy as np
import torch
from torch import Tensor

from anysize.geometry import round_up
from anysize.ops.cpu.runtime import kernel
from anysize.ops.cpu.vectors import LANES, PRODUCT_ROWS, helper, if_greater, load, matmul, splat, store
from anysize.ops.memory import allocate
from anysize.ops.winograd import FAR, FILTER_TRANSFORM, NEAR

_TILES_PER_ITEM, _TILES_PER_WIDE_ITEM = 4 * PRODUCT_ROWS, 8 * PRODUCT_ROWS
"""The first fits the cache. Above 128 input channels the filters do not fit, and more tiles share each read of them."""
_FILTER_MATRIX = FILTER_TRANSFORM.astype(np.float32)


@helper
def _transform_input(d0: Any, d1: Any, d2: Any, d3: Any, d4: Any, d5: Any) -> tuple:
    """Multiply six values by `PATCH_TRANSFORM`."""
    near_even, near_odd = d4 - FAR**2 * d2, NEAR * d3 - FAR * d1
    far_even, far_odd = d4 - NEAR**2 * d2, FAR * d3 - NEAR * d1
    first, last = d0 - (NEAR**2 + FAR**2) * d2 + d4, d1 - (NEAR**2 + FAR**2) * d3 + d5
    return first, near_even + near_odd, near_even - near_odd, far_even + far_odd, far_even - far_odd, last


@helper
def _transform_output(m0: Any, m1: Any, m2: Any, m3: Any, m4: Any, m5: Any) -> tuple:
    """Multiply six values by the transpose of `TILE_TRANSFORM`, which gives four."""
    near_even, near_odd, far_even, far_odd = m1 + m2, m1 - m2, m3 + m4, m3 - m4
    second, third = NEAR * near_odd + FAR * far_odd, NEAR**2 * near_even + FAR**2 * far_even
    return m0 + near_even + far_even, second, third, NEAR**3 * near_odd + FAR**3 * far_odd + m5


@helper
def _load_six(cells: Any, first: int, step: int, tile: int, channel: int) -> tuple:
    """Load a row (`step` 1) or a column (`step` 6) of a 6x6 grid of vectors that is stored flat."""
    a, b = load(cells, (first, tile, channel)), load(cells, (first + step, tile, channel))
    c, d = load(cells, (first + 2 * step, tile, channel)), load(cells, (first + 3 * step, tile, channel))
    return a, b, c, d, load(cells, (first + 4 * step, tile, channel)), load(cells, (first + 5 * step, tile, channel))


@helper
def _transform_patch(maps: Any, top: int, left: int, cells: Any, patches: Any, tile: int) -> None:
    """Transform the 6x6 patch around the tile at (top, left) into `patches[:, tile]`. `cells` is scratch space."""
    for channel in range(0, maps.shape[2], LANES):
        for row in range(6):
            for column in range(6):
                y, x = top + row - 1, left + column - 1
                inside = 0 <= y < maps.shape[0] and 0 <= x < maps.shape[1]
                store(cells, (6 * row + column, 0, 0), load(maps, (y, x, channel)) if inside else splat(0))
        for column in range(6):
            values = _transform_input(*_load_six(cells, column, 6, 0, 0))
            for row in range(6):
                store(cells, (6 * row + column, 0, 0), values[row])
        for row in range(6):
            values = _transform_input(*_load_six(cells, 6 * row, 1, 0, 0))
            for column in range(6):
                store(patches, (6 * row + column, tile, channel), values[column])


@helper
def _write_tile(products: Any, tile: int, bias: Any, floor: Any, out: Any, top: int, left: int, channel: int) -> None:
    """Transform 6x6 products back into a 4x4 tile of `out`, add `bias`, and clamp the result to at least `floor`."""
    for column in range(6):
        values = _transform_output(*_load_six(products, column, 6, tile, 0))
        for row in range(4):
            store(products, (6 * row + column, tile, 0), values[row])
    for row in range(min(4, out.shape[0] - top)):
        values = _transform_output(*_load_six(products, 6 * row, 1, tile, 0))
        for column in range(min(4, out.shape[1] - left)):
            value = values[column] + bias
            store(out, (top + row, left + column, channel), if_greater(floor, value, floor, value))


@helper
def _combine_three(matrix: Any, row: int, cells: Any, first: int, step: int, channel: int) -> Any:
    """Return a row of `matrix` times three vectors of `cells`, which are `step` apart."""
    a, b = load(cells, (first, channel, 0)), load(cells, (first + step, channel, 0))
    return a * matrix[row, 0] + b * matrix[row, 1] + load(cells, (first + 2 * step, channel, 0)) * matrix[row, 2]


@kernel("f4[:, :, :, :], f4[:, ::1], f4[:, :, :, ::1]")
def _transform_filters(first: int, last: int, weight: Any, matrix: Any, filters: Any) -> None:
    """Apply `matrix` (6, 3) along both sides of `weight` (K, C, 3, 3), and fill `filters` (K / LANES, 36, C, LANES)."""
    inputs = weight.shape[1]
    cells, halves = np.empty((9, inputs, LANES), np.float32), np.empty((3, inputs, LANES), np.float32)
    for item in range(first, last):
        for cell in range(9):
            for channel in range(inputs):
                for lane in range(LANES):
                    cells[cell, channel, lane] = weight[item * LANES + lane, channel, cell // 3, cell % 3]
        for row in range(6):
            for column in range(3):
                for channel in range(inputs):
                    store(halves, (column, channel, 0), _combine_three(matrix, row, cells, column, 3, channel))
            for column in range(6):
                for channel in range(inputs):
                    value = _combine_three(matrix, column, halves, 0, 1, channel)
                    store(filters, (item, 6 * row + column, channel, 0), value)


@kernel("f4[:, :, :, ::1], f4[:, :, :, ::1], f4[::1], f4, i8, f4[:, :, :, ::1]")
def _convolve(first: int, last: int, maps: Any, filters: Any, bias: Any, floor: float, count: int, out: Any) -> None:
    """Convolve `maps` (N, H, W, C) with transformed `filters` (K / LANES, 36, C, LANES). An item is `count` tiles."""
    tiles_per_row = (maps.shape[2] + 3) // 4
    tiles_per_image = (maps.shape[1] + 3) // 4 * tiles_per_row
    tiles = len(maps) * tiles_per_image
    cells, origins = np.empty((36, 1, LANES), np.float32), np.empty((count, 3), np.int64)
    # With an even number of rows, the 36 vectors of a tile would fall into the same few sets of the cache.
    patches = np.empty((36, count | 1, maps.shape[3]), np.float32)
    products = np.empty((36, count | 1, LANES), np.float32)
    for start in range(first * count, min(last * count, tiles), count):
        used = min(count, tiles - start)
        for tile in range(used):
            image, index = divmod(start + tile, tiles_per_image)
            top, left = index // tiles_per_row * 4, index % tiles_per_row * 4
            origins[tile] = image, top, left
            _transform_patch(maps[image], top, left, cells, patches, tile)
        for channel in range(0, out.shape[3], LANES):
            for cell in range(36):
                matmul(patches[cell, :used], filters[channel // LANES, cell], products[cell, :used])
            for tile in range(used):
                image, top, left = origins[tile, 0], origins[tile, 1], origins[tile, 2]
                _write_tile(products, tile, load(bias, (channel,)), floor, out[image], top, left, channel)


def _count_tiles_per_item(tiles: int, most: int) -> int:
    """Return a size of work items that gives every thread as many. The result does not depend on it."""
    threads = torch.get_num_threads()
    return round_up(ceil(tiles / round_up(ceil(tiles / most), threads)), PRODUCT_ROWS)


def conv3x3(features: Tensor, weight: Tensor, bias: Tensor | None, relu: bool) -> Tensor:
    """Compute `direct_conv3x3` for channel counts that are multiples of LANES. The result is channels-last."""
    maps, (outputs, inputs) = features.permute(0, 2, 3, 1).contiguous(), weight.shape[:2]
    filters = allocate(outputs // LANES, 36, inputs, LANES)
    _transform_filters(len(filters), weight, _FILTER_MATRIX, filters)
    bias = weight.new_zeros(outputs) if bias is None else bias.contiguous()
    out = allocate(*maps.shape[:3], outputs)
    tiles = len(maps) * ceil(maps.shape[1] / 4) * ceil(maps.shape[2] / 4)
    count = _count_tiles_per_item(tiles, _TILES_PER_WIDE_ITEM if inputs > 128 else _TILES_PER_ITEM)
    _convolve(ceil(tiles / count), maps, filters, bias, 0.0 if relu else -np.inf, count, out)
    return out.permute(0, 3, 1, 2)
