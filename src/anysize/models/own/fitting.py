"""Padding, tiling and cropping around a module, by its contract. Gradients pass through all three."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from anysize.geometry import Size, round_up
from anysize.geometry.tiles import Axis
from anysize.models.own.contract import Contract, Output, Side
from anysize.models.own.outputs import tensors_in, with_tensors


@dataclass(frozen=True)
class _Fit:
    """One axis of one call, in input pixels."""

    side: Side
    before: int
    """The padding in front of the image."""
    shown: int
    """How much the result is to cover."""
    tile: int
    """What the module is given."""

    @property
    def covered(self) -> int:
        """By the output of one tile."""
        return self.tile - self.side.margin

    @property
    def skipped(self) -> int:
        """What the output covers in front of the image, where convolutions pad more than they use."""
        return max(-self.side.margin, 0) // 2 if self.side.stride and self.side.stride <= 1 else 0

    def tiles(self, cells: list[int]) -> Axis:
        """Tiles whose origins fall on whole cells of each output, given how many `cells` each has for one tile."""
        grain = self.covered // math.gcd(self.covered, *cells)
        length = self.covered + round_up(max(self.skipped + self.shown - self.covered, 0), grain)
        step = max(self.covered * 3 // 4 // grain, 1) * grain
        return Axis.cover(length, self.covered, step, (self.covered - step) // 4)


def _needed(side: Side, length: int) -> int:
    """An accepted length of at least `length`, if possible one whose output has whole cells."""
    whole = side.stride.numerator if side.stride else 1
    lengths = [side.above(length + steps * side.multiple) for steps in range(whole)]
    return next((own for own in lengths if (own - side.margin) % whole == 0), lengths[0])


def _fits(contract: Contract, size: Size, least: Size, *, cover: bool) -> list[_Fit]:
    margins = [max(side.margin, 0) * cover for side in contract.sides]
    height, width = (
        length if not cover and side.above(length) == length >= floor else _needed(side, max(length + margin, floor))
        for side, length, margin, floor in zip(contract.sides, size, margins, least, strict=True)
    )
    return [
        _Fit(side, margin // 2, length if cover else max(length - side.margin, 1), tile)
        for side, length, margin, tile in zip(
            contract.sides, size, margins, contract.above((height, width)), strict=True
        )
    ]


def _map_axes(name: str, tensor: Tensor, output: Output, fits: list[_Fit]) -> tuple[int, int] | None:
    """Where a tensor's rows and columns lie, if it is a map over the image."""
    if name == output.name:
        return None if output.planes is None else output.axes(tensor.ndim)
    if tensor.ndim < 3 or not tensor.numel():
        return None
    axes = output.axes(tensor.ndim)
    strides = [Fraction(fit.covered, tensor.shape[axis]) for fit, axis in zip(fits, axes, strict=True)]
    if tensor.ndim == 3:  # more often tokens than a map
        return axes if strides[0] == strides[1] and strides[0].denominator == 1 else None
    is_pooled = all(tensor.shape[axis] == 1 for axis in axes)
    is_attention = any(stride > 1 and abs(stride / round(stride) - 1) > 0.1 for stride in strides) and not any(
        fit.side.margin for fit in fits
    )
    return None if is_pooled or is_attention else axes


def _weights(tiles: Axis, index: int, cells: int, axis: int, like: Tensor) -> Tensor:
    """A tile's blending weights for an output of so many cells, shaped to multiply it along `axis`."""
    centres = (torch.arange(cells) * 2 + 1) * tiles.tile // (2 * cells)
    weights = torch.from_numpy(tiles.weights[index])[centres].to(like.device)
    return weights.view(-1, *[1] * (like.ndim - axis - 1))


def _add(total: Tensor, part: Tensor, axes: tuple[int, int], grid: list[Axis], place: tuple[int, ...]) -> None:
    weights = []
    for axis, tiles, index in zip(axes, grid, place, strict=True):
        cells = part.shape[axis]
        total = total.narrow(axis, tiles.starts[index] * cells // tiles.tile, cells)
        weights.append(_weights(tiles, index, cells, axis, part))
    if part.is_floating_point():
        total.add_(part * (weights[0] * weights[1]).to(part.dtype))
    else:
        total.copy_(torch.where(weights[0] * weights[1] > 0, part, total))


def run_fitted(
    run: Callable[[Tensor], Any], images: Tensor, contract: Contract, *, cover: bool, least: Size = (1, 1)
) -> Any:
    """What `run` gives for images (N, C, H, W) of any size, padded with zeros to at least `least`.

    With `cover`, the maps in the result span the whole image; without, they lack the module's margin, as its own
    do. Where there are several tiles, maps are blended and other tensors averaged.
    """
    fits = _fits(contract, (images.shape[2], images.shape[3]), least, cover=cover)
    rows, columns = fits

    def tile_at(top: int, left: int) -> Tensor:
        top, left = top - rows.before, left - columns.before
        part = images[:, :, max(top, 0) : top + rows.tile, max(left, 0) : left + columns.tile]
        above, beside = max(-top, 0), max(-left, 0)
        padding = beside, columns.tile - beside - part.shape[3], above, rows.tile - above - part.shape[2]
        return F.pad(part, padding).contiguous()

    result = run(tile_at(0, 0))
    first = tensors_in(result)
    maps = {name: axes for name, own in first.items() if (axes := _map_axes(name, own, contract.output, fits))}
    grid = [
        fit.tiles([first[name].shape[axes[index]] for name, axes in maps.items()]) for index, fit in enumerate(fits)
    ]
    places = list(product(*(range(len(tiles.starts)) for tiles in grid)))
    totals = dict(first)
    if len(places) > 1:
        for name, axes in maps.items():
            shape = list(first[name].shape)
            for axis, tiles in zip(axes, grid, strict=True):
                shape[axis] = shape[axis] * tiles.length // tiles.tile
            totals[name] = first[name].new_zeros(shape)
        for count, place in enumerate(places, 1):
            origin = (tiles.starts[index] for tiles, index in zip(grid, place, strict=True))
            for name, part in (first if count == 1 else tensors_in(run(tile_at(*origin)))).items():
                if name in maps:
                    _add(totals[name], part, maps[name], grid, place)
                elif part.is_floating_point():
                    totals[name] = totals[name] + (part - totals[name]) / count
    for name, axes in maps.items():
        for axis, fit in zip(axes, fits, strict=True):
            scale = Fraction(first[name].shape[axis], fit.covered)
            totals[name] = totals[name].narrow(axis, math.floor(fit.skipped * scale), math.ceil(fit.shown * scale))
        totals[name] = totals[name].contiguous()
    return with_tensors(result, totals)
