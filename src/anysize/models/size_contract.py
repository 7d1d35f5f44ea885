"""The input sizes that a user's module accepts, and how to run it at any other size by padding, tiling and cropping."""

import copy
import dataclasses
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from itertools import product
from types import SimpleNamespace
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from anysize.geometry import Size, nearest_indices, round_up
from anysize.geometry.tiles import Axis

Activation = Literal["sigmoid", "softmax"]


@dataclass(frozen=True)
class SideRule:
    """The accepted heights, or widths, of an input: from `minimum` to `maximum` in steps of `multiple`."""

    minimum: int
    multiple: int
    maximum: int | None = None
    stride: Fraction | None = None
    """Input pixels per output cell, or None if the output's size does not depend on this side."""
    margin: int = 0
    """The pixels lost to unpadded convolutions, half at each end. A length n gives (n - margin) / stride cells."""

    @property
    def is_fixed(self) -> bool:
        return self.minimum == self.maximum

    @property
    def offset(self) -> int:
        """The remainder of any accepted length when it is divided by `multiple`."""
        return self.minimum % self.multiple

    @property
    def is_per_pixel(self) -> bool:
        """Whether the output has at least one cell for each input pixel."""
        return self.stride is not None and self.stride <= 1

    def round_up(self, length: int) -> int:
        """Return the smallest accepted length of at least `length`, or the maximum if there is none."""
        rounded = self.minimum + round_up(max(length - self.minimum, 0), self.multiple)
        return min(rounded, self.maximum or rounded)

    def round_down(self, length: int) -> int:
        """Return the largest accepted length of at most `length`, or the minimum if there is none."""
        return self.round_up(length - self.multiple + 1)


@dataclass(frozen=True)
class MainOutput:
    """Describes the tensor that contains the prediction, among those that a module returns."""

    name: str
    """Its name in `find_tensors`."""
    channels: int | None
    """Its channel count, or None if it is not a map over the image."""
    channels_last: bool = False
    activation: Activation | None = None
    """The function that the module has applied to turn logits into probabilities."""
    logits_in_training: bool = False
    """Whether the module skips `activation` in training mode."""

    def spatial_axes(self, ndim: int) -> tuple[int, int]:
        """Return the height axis and the width axis of a map with `ndim` dimensions."""
        return (1, 2) if self.channels_last and ndim == 4 else (ndim - 2, ndim - 1)


@dataclass(frozen=True)
class SizeContract:
    """The inputs (N, channels, H, W) that a module accepts, and its output for them. Pairs are (height, width)."""

    channels: int
    sides: tuple[SideRule, SideRule]
    square: bool
    """Whether height and width must be equal."""
    output: MainOutput
    downsampling: tuple[int, int] = (1, 1)
    """The stride of the coarsest feature map. The module rounds accepted sizes that are not multiples of it."""

    @property
    def fixed(self) -> Size | None:
        """The accepted size, if there is only one."""
        rows, columns = self.sides
        return (rows.minimum, columns.minimum) if rows.is_fixed and columns.is_fixed else None

    @property
    def is_bounded(self) -> bool:
        return any(side.maximum for side in self.sides)

    def round_up(self, size: Size) -> Size:
        height, width = (max(size), max(size)) if self.square else size
        return self.sides[0].round_up(height), self.sides[1].round_up(width)

    def round_down(self, size: Size) -> Size:
        height, width = (min(size), min(size)) if self.square else size
        return self.sides[0].round_down(height), self.sides[1].round_down(width)

    def accepts(self, size: Size) -> bool:
        return self.round_up(size) == size


def find_tensors(result: Any, name: str = "") -> dict[str, Tensor]:
    """Return the tensors in nested tuples, lists, dicts and dataclasses, by dotted names such as "aux.0".

    If `result` is itself a tensor, its name is empty.
    """
    if isinstance(result, Tensor):
        return {name: result}
    found: dict[str, Tensor] = {}
    for key, member in _get_members(result).items():
        found |= find_tensors(member, _join(name, key))
    return found


def _replace_tensors(result: Any, tensors: Mapping[str, Tensor], name: str = "") -> Any:
    """Copy `result`, keeping its container types, with each tensor replaced by the one of its name in `tensors`."""
    if isinstance(result, Tensor):
        return tensors[name]
    members = {key: _replace_tensors(member, tensors, _join(name, key)) for key, member in _get_members(result).items()}
    if not members:
        return result
    if isinstance(result, list | tuple):
        return getattr(result, "_make", type(result))(members.values())  # A named tuple is built by `_make`.
    changed = copy.copy(result)
    for key, member in members.items():
        if isinstance(result, Mapping):
            changed[key] = member
        else:
            object.__setattr__(changed, key, member)  # The dataclass may be frozen.
    return changed


def _get_members(result: Any) -> Mapping[Any, Any]:
    if isinstance(result, Mapping):
        return result
    if isinstance(result, list | tuple):
        return dict(enumerate(result))
    if dataclasses.is_dataclass(result):
        return {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}
    return vars(result) if isinstance(result, SimpleNamespace) else {}


def _join(name: str, key: Any) -> str:
    return f"{name}.{key}" if name else str(key)


@dataclass(frozen=True)
class _SideLayout:
    """How one side of an image is padded, tiled and cropped. All lengths are in input pixels."""

    rule: SideRule
    padding_before: int
    crop_length: int
    """The length that the result must cover."""
    tile: int
    """The length of the module's input."""

    @property
    def covered(self) -> int:
        """The length that the output of one tile covers."""
        return self.tile - self.rule.margin

    @property
    def crop_start(self) -> int:
        """Where the image starts in the output. This is 0 unless the output is larger than the input."""
        return max(-self.rule.margin, 0) // 2 if self.rule.is_per_pixel else 0

    def place_tiles(self, cells: list[int]) -> Axis:
        """Place tiles that overlap by a quarter and start on a cell boundary of every output map.

        `cells` contains the length of each output map for one tile.
        """
        alignment = self.covered // math.gcd(self.covered, *cells)
        beyond_first_tile = max(self.crop_start + self.crop_length - self.covered, 0)
        length = self.covered + round_up(beyond_first_tile, alignment)
        step = max(self.covered * 3 // 4 // alignment, 1) * alignment
        return Axis.cover(length, self.covered, step, (self.covered - step) // 4)


def run_at_any_size(
    run: Callable[[Tensor], Any], images: Tensor, contract: SizeContract, *, pad_margin: bool, min_size: Size = (1, 1)
) -> Any:
    """Return the result of `run` for images (N, C, H, W) of any size, calling it only at sizes that `contract` accepts.

    Small images are padded with zeros, to at least `min_size`. Large ones are tiled; the tiles' maps are blended and
    their other tensors averaged. With `pad_margin`, the pixels lost to unpadded convolutions are added as padding, so
    that the maps span the whole image. Gradients pass through all steps.
    """
    layouts = _plan_layouts(contract, (images.shape[2], images.shape[3]), min_size, pad_margin=pad_margin)
    result = run(_cut_tile(images, layouts, 0, 0))
    first_tile = find_tensors(result)
    map_axes = {}
    for name, tensor in first_tile.items():
        if axes := _find_map_axes(name, tensor, contract.output, layouts):
            map_axes[name] = axes
    grid = [
        layout.place_tiles([first_tile[name].shape[axes[side]] for name, axes in map_axes.items()])
        for side, layout in enumerate(layouts)
    ]
    positions = list(product(*(range(len(tiles.starts)) for tiles in grid)))

    merged = dict(first_tile)
    if len(positions) > 1:
        for name, axes in map_axes.items():
            shape = list(first_tile[name].shape)
            for axis, tiles in zip(axes, grid, strict=True):
                shape[axis] = shape[axis] * tiles.length // tiles.tile
            merged[name] = first_tile[name].new_zeros(shape)
        for count, (row, column) in enumerate(positions, 1):
            top, left = grid[0].starts[row], grid[1].starts[column]
            outputs = first_tile if count == 1 else find_tensors(run(_cut_tile(images, layouts, top, left)))
            for name, output in outputs.items():
                if name in map_axes:
                    _blend_tile(merged[name], output, map_axes[name], grid, (row, column))
                elif output.is_floating_point():
                    merged[name] = merged[name] + (output - merged[name]) / count  # A running mean.

    for name, axes in map_axes.items():
        for axis, layout in zip(axes, layouts, strict=True):
            scale = Fraction(first_tile[name].shape[axis], layout.covered)
            start, length = math.floor(layout.crop_start * scale), math.ceil(layout.crop_length * scale)
            merged[name] = merged[name].narrow(axis, start, length)
        merged[name] = merged[name].contiguous()
    return _replace_tensors(result, merged)


def _plan_layouts(contract: SizeContract, size: Size, min_size: Size, *, pad_margin: bool) -> list[_SideLayout]:
    margins = [max(rule.margin, 0) if pad_margin else 0 for rule in contract.sides]
    padded = []
    for rule, length, margin, min_length in zip(contract.sides, size, margins, min_size, strict=True):
        if not pad_margin and length >= min_length and rule.round_up(length) == length:
            padded.append(length)
        else:
            padded.append(_round_up_to_whole_cells(rule, max(length + margin, min_length)))
    tile_size = contract.round_up((padded[0], padded[1]))
    return [
        _SideLayout(rule, margin // 2, length if pad_margin else max(length - rule.margin, 1), tile)
        for rule, length, margin, tile in zip(contract.sides, size, margins, tile_size, strict=True)
    ]


def _round_up_to_whole_cells(rule: SideRule, length: int) -> int:
    """Return an accepted length of at least `length`, if possible one that gives a whole number of output cells."""
    period = rule.stride.numerator if rule.stride else 1
    candidates = [rule.round_up(length + steps * rule.multiple) for steps in range(period)]
    return next((candidate for candidate in candidates if (candidate - rule.margin) % period == 0), candidates[0])


def _cut_tile(images: Tensor, layouts: list[_SideLayout], top: int, left: int) -> Tensor:
    """Return the tile whose corner is at (top, left) of the zero-padded images."""
    rows, columns = layouts
    top, left = top - rows.padding_before, left - columns.padding_before
    pixels = images[:, :, max(top, 0) : top + rows.tile, max(left, 0) : left + columns.tile]
    pad_top, pad_left = max(-top, 0), max(-left, 0)
    pad_bottom, pad_right = rows.tile - pad_top - pixels.shape[2], columns.tile - pad_left - pixels.shape[3]
    return F.pad(pixels, (pad_left, pad_right, pad_top, pad_bottom)).contiguous()


def _find_map_axes(name: str, tensor: Tensor, main: MainOutput, layouts: list[_SideLayout]) -> tuple[int, int] | None:
    """Return the height and width axes of one output tensor, or None if it does not look like a map over the image."""
    axes = main.spatial_axes(tensor.ndim)
    if name == main.name:
        return None if main.channels is None else axes
    if tensor.ndim < 3 or not tensor.numel():
        return None
    strides = [Fraction(layout.covered, tensor.shape[axis]) for layout, axis in zip(layouts, axes, strict=True)]
    if tensor.ndim == 3:  # Three dimensions are more often (N, tokens, C) than a map.
        return axes if strides[0] == strides[1] and strides[0].denominator == 1 else None
    is_pooled = all(tensor.shape[axis] == 1 for axis in axes)
    # Attention weights have four dimensions too, but their sizes do not imply an integer stride.
    has_fractional_stride = any(stride > 1 and abs(stride / round(stride) - 1) > 0.1 for stride in strides)
    is_attention = has_fractional_stride and not any(layout.rule.margin for layout in layouts)
    return None if is_pooled or is_attention else axes


def _blend_tile(
    total: Tensor, output: Tensor, axes: tuple[int, int], grid: list[Axis], position: tuple[int, int]
) -> None:
    """Add one tile's output map to `total` with its blending weights. Integer maps are copied instead."""
    profiles = []
    for axis, tiles, index in zip(axes, grid, position, strict=True):
        cells = output.shape[axis]
        total = total.narrow(axis, tiles.starts[index] * cells // tiles.tile, cells)
        profile = torch.from_numpy(tiles.weights[index][nearest_indices(tiles.tile, cells)]).to(output.device)
        profiles.append(profile.view(-1, *[1] * (output.ndim - axis - 1)))
    weights = profiles[0] * profiles[1]
    if output.is_floating_point():
        total.add_(output * weights.to(output.dtype))
    else:
        total.copy_(torch.where(weights > 0, output, total))
