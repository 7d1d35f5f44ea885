"""Winograd's F(4x4, 3x3) in one pass: each thread takes a few tiles from pixels to results within its own cache."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from anysize.ops.buffers import empty
from anysize.ops.cpu.launch import kernel
from anysize.ops.cpu.vectors import LANES, helper, if_above, load, multiply, splat, store
from anysize.ops.winograd import FAR, NEAR, OF_FILTER

_TILES_AT_ONCE = 25, 45
"""For few channels, what fits the cache; for many, what makes up for fetching their filters from memory."""


@helper
def _spread(d0: Any, d1: Any, d2: Any, d3: Any, d4: Any, d5: Any) -> tuple:
    """`OF_PATCH` times six values."""
    near_even, near_odd = d4 - FAR**2 * d2, NEAR * d3 - FAR * d1
    far_even, far_odd = d4 - NEAR**2 * d2, FAR * d3 - NEAR * d1
    first, last = d0 - (NEAR**2 + FAR**2) * d2 + d4, d1 - (NEAR**2 + FAR**2) * d3 + d5
    return first, near_even + near_odd, near_even - near_odd, far_even + far_odd, far_even - far_odd, last


@helper
def _gathered(m0: Any, m1: Any, m2: Any, m3: Any, m4: Any, m5: Any) -> tuple:
    """The transpose of `OF_TILE` times six values."""
    near_even, near_odd, far_even, far_odd = m1 + m2, m1 - m2, m3 + m4, m3 - m4
    second, third = NEAR * near_odd + FAR * far_odd, NEAR**2 * near_even + FAR**2 * far_even
    return m0 + near_even + far_even, second, third, NEAR**3 * near_odd + FAR**3 * far_odd + m5


@helper
def _six(cells: Any, first: int, step: int, tile: int, channel: int) -> tuple:
    a, b = load(cells, (first, tile, channel)), load(cells, (first + step, tile, channel))
    c, d = load(cells, (first + 2 * step, tile, channel)), load(cells, (first + 3 * step, tile, channel))
    return a, b, c, d, load(cells, (first + 4 * step, tile, channel)), load(cells, (first + 5 * step, tile, channel))


@helper
def _transform_patch(maps: Any, top: int, left: int, cells: Any, patches: Any, tile: int) -> None:
    """The 6x6 patch round the tile at (top, left) of `maps`, into `patches[:, tile]`. `cells` is scratch."""
    for channel in range(0, maps.shape[2], LANES):
        for row in range(6):
            for column in range(6):
                y, x = top + row - 1, left + column - 1
                inside = 0 <= y < maps.shape[0] and 0 <= x < maps.shape[1]
                store(cells, (6 * row + column, 0, 0), load(maps, (y, x, channel)) if inside else splat(0))
        for column in range(6):
            values = _spread(*_six(cells, column, 6, 0, 0))
            for row in range(6):
                store(cells, (6 * row + column, 0, 0), values[row])
        for row in range(6):
            values = _spread(*_six(cells, 6 * row, 1, 0, 0))
            for column in range(6):
                store(patches, (6 * row + column, tile, channel), values[column])


@helper
def _finish_tile(products: Any, tile: int, bias: Any, floor: Any, out: Any, top: int, left: int, channel: int) -> None:
    for column in range(6):
        values = _gathered(*_six(products, column, 6, tile, 0))
        for row in range(4):
            store(products, (6 * row + column, tile, 0), values[row])
    for row in range(min(4, out.shape[0] - top)):
        values = _gathered(*_six(products, 6 * row, 1, tile, 0))
        for column in range(min(4, out.shape[1] - left)):
            value = values[column] + bias
            store(out, (top + row, left + column, channel), if_above(floor, value, floor, value))


@kernel("f4[:, :, :, ::1], f4[:, :, :, ::1], f4[::1], f4, i8, f4[:, :, :, ::1]")
def _convolve(first: int, last: int, maps: Any, filters: Any, bias: Any, floor: float, count: int, out: Any) -> None:
    """A piece is `count` tiles, in reading order and image by image. `filters` is (36, K / LANES, C, LANES)."""
    across = (maps.shape[2] + 3) // 4
    in_image = (maps.shape[1] + 3) // 4 * across
    tiles = len(maps) * in_image
    cells, places = np.empty((36, 1, LANES), np.float32), np.empty((count, 3), np.int64)
    patches, products = np.empty((36, count, maps.shape[3]), np.float32), np.empty((36, count, LANES), np.float32)
    for start in range(first * count, min(last * count, tiles), count):
        own = min(count, tiles - start)
        for tile in range(own):
            image, place = divmod(start + tile, in_image)
            top, left = place // across * 4, place % across * 4
            places[tile] = image, top, left
            _transform_patch(maps[image], top, left, cells, patches, tile)
        for channel in range(0, out.shape[3], LANES):
            for cell in range(36):
                multiply(patches[cell, :own], filters[cell, channel // LANES], products[cell, :own])
            for tile in range(own):
                image, top, left = places[tile, 0], places[tile, 1], places[tile, 2]
                _finish_tile(products, tile, load(bias, (channel,)), floor, out[image], top, left, channel)


def convolve(planes: Tensor, weight: Tensor, bias: Tensor | None, relu: bool) -> Tensor:
    """As `winograd.direct`, where both channel counts are multiples of LANES. The result is channels-last."""
    maps, (outputs, inputs) = planes.permute(0, 2, 3, 1).contiguous(), weight.shape[:2]
    filters = empty(36, outputs // LANES, inputs, LANES)
    cells = weight.unflatten(0, (-1, LANES)).permute(3, 4, 0, 2, 1).reshape(9, -1)
    torch.mm(torch.from_numpy(np.kron(OF_FILTER, OF_FILTER).astype(np.float32)), cells, out=filters.view(36, -1))
    offsets = weight.new_zeros(outputs) if bias is None else bias.contiguous()
    out, count = empty(*maps.shape[:3], outputs), _TILES_AT_ONCE[inputs > 128]
    tiles = len(maps) * -(-maps.shape[1] // 4) * -(-maps.shape[2] // 4)
    _convolve(-(-tiles // count), maps, filters, offsets, 0.0 if relu else -np.inf, count, out)
    return out.permute(0, 3, 1, 2)
