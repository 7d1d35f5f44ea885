"""One image's objects as tensors, for the losses of heads that find objects."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from anysize.geometry import Size
from anysize.structures.objects import Objects


class InstanceTargets(NamedTuple):
    """In the pixels of the network's input, with centres at +0.5. Crowds are no objects: they are only in `valid`."""

    boxes: Tensor
    """(N, 4) float32 tight boxes as (left, top, right, bottom), on whole pixels."""
    classes: Tensor
    """(N,) int64."""
    pixels: Tensor
    """Bool, flat: the rows of each object's mask within its own box, one object after another."""
    starts: Tensor
    """(N,) int64: where each object begins in `pixels`."""
    valid: Tensor
    """(H, W) bool: false on padding, nodata and crowds, which must not be taught as background."""

    @classmethod
    def of(cls, instances: Objects, size: np.ndarray | Size | None = None) -> "InstanceTargets":
        """`size` is the input's. It is needed only where `Objects.within` has not set `instances.valid`."""
        if isinstance(size, np.ndarray):
            valid = size.copy()
        elif instances.valid is not None:
            valid = instances.valid.copy()
        elif size is not None:
            valid = np.ones(size, bool)
        else:
            raise ValueError("the input's size is not known")
        objects = instances[~instances.crowd]
        if len(objects) < len(instances):
            for patch in instances[instances.crowd].patches():
                valid[patch.window.slices] &= ~patch.mask
            for patch in objects.patches():
                valid[patch.window.slices] |= patch.mask
        areas = objects.windows[:, 2] * objects.windows[:, 3]
        pixels = np.concatenate([np.zeros(0, bool), *(mask.ravel() for mask in objects.masks)])
        columns = objects.boxes.astype(np.float32), objects.classes, pixels, areas.cumsum() - areas, valid
        return cls(*map(torch.from_numpy, columns))

    def sample(self, objects: Tensor, x: Tensor, y: Tensor) -> Tensor:
        """The masks of `objects` (M,), interpolated bilinearly at points, as float32 from 0 to 1.

        `x` and `y` have as many axes as each other and broadcast together; the first axis is M or 1.
        """
        shape = (-1,) + (1,) * (x.ndim - 1)
        left, top, right, bottom = (side.view(shape) for side in self.boxes[objects].unbind(1))
        width, starts = (right - left).long(), self.starts[objects].view(shape)
        columns, rows = _neighbours(x - left, right - left), _neighbours(y - top, bottom - top)
        terms = [
            self.pixels[starts + row * width + column] * (row_share * column_share)
            for row, row_share in rows
            for column, column_share in columns
        ]
        return terms[0] + terms[1] + terms[2] + terms[3]


def _neighbours(position: Tensor, length: Tensor) -> list[tuple[Tensor, Tensor]]:
    """The two pixels round each position, each as its index and its share. One outside the mask has no share."""
    low = (position - 0.5).floor()
    share = position - 0.5 - low
    pairs = (low, 1 - share), (low + 1, share)
    return [(at.clamp(min=0).minimum(length - 1).long(), part * ((at >= 0) & (at < length))) for at, part in pairs]
