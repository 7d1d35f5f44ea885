"""Bilinear resizing of one window at a time, so that the full-size result never has to exist."""

from collections.abc import Callable

import torch
from torch import Tensor

from anysize.geometry import Size, Window


def _taps(start: int, count: int, source: int, target: int, align_corners: bool) -> tuple[Tensor, Tensor, Tensor]:
    """For `count` target pixels from `start`: the source pixel before each, the one after, and the latter's weight."""
    index = torch.arange(start, start + count, dtype=torch.float64)
    if align_corners:
        position = index * (source - 1) / max(target - 1, 1)
    else:
        position = ((index + 0.5) * source / target - 0.5).clamp(0, source - 1)
    before = position.long()
    return before, (before + 1).clamp(max=source - 1), position - before


def first_source_row(row: int, source: int, target: int, align_corners: bool) -> int:
    """The first of `source` rows that `resized_window` reads for `row` of `target`."""
    return row if source == target else int(_taps(row, 1, source, target, align_corners)[0])


def resized_window(
    read: Callable[[Window], Tensor], source: Size, target: Size, window: Window, align_corners: bool = False
) -> Tensor:
    """`window` of a (C, *source) tensor resized to `target`, as (C, h, w); `read` gives a window of that tensor.

    Equal, to rounding, to the same slice of `torch.nn.functional.interpolate(..., mode="bilinear")`.
    """
    if source == target:
        return read(window)
    above, below, down = _taps(window.top, window.height, source[0], target[0], align_corners)
    left, right, across = _taps(window.left, window.width, source[1], target[1], align_corners)
    needed = Window.between(int(above[0]), int(left[0]), int(below[-1]) + 1, int(right[-1]) + 1)
    part = read(needed)

    def pick(planes: Tensor, axis: int, index: Tensor) -> Tensor:
        index = index.to(planes.device)
        # On the innermost axis, gather is several times faster than index_select.
        return planes.gather(2, index.expand(*planes.shape[:2], -1)) if axis == 2 else planes.index_select(1, index)

    wide = pick(part, 2, left - needed.left).lerp_(pick(part, 2, right - needed.left), across.to(part))
    return pick(wide, 1, above - needed.top).lerp_(pick(wide, 1, below - needed.top), down.to(part)[:, None])
