"""One image's objects as tensors, for the losses of instance heads."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from anysize.geometry import Size
from anysize.structures.objects import Objects


class InstanceTargets(NamedTuple):
    """Objects in the pixels of the network's input, with pixel centres at +0.5. Crowds only affect `valid`."""

    boxes: Tensor
    """(N, 4) float32 tight boxes as (left, top, right, bottom), at integer coordinates."""
    classes: Tensor
    """(N,) int64."""
    pixels: Tensor
    """Each object's bool mask within its box, flattened row by row, and concatenated."""
    starts: Tensor
    """(N,) int64: where each object begins in `pixels`."""
    valid: Tensor
    """(H, W) bool, false on padding, nodata and crowds. These must not be supervised as background."""

    @classmethod
    def of(cls, instances: Objects, labelled: np.ndarray | Size) -> "InstanceTargets":
        """`labelled` is the (H, W) bool mask of labelled pixels, or the input's size if all are labelled."""
        valid = labelled.copy() if isinstance(labelled, np.ndarray) else np.ones(labelled, bool)
        objects = instances[~instances.crowd]
        if len(objects) < len(instances):
            # Crowds are not supervised, except where an individual object overlaps them.
            for crop in instances[instances.crowd].patches():
                valid[crop.window.slices] &= ~crop.mask
            for crop in objects.patches():
                valid[crop.window.slices] |= crop.mask
        areas = objects.windows[:, 2] * objects.windows[:, 3]
        pixels = np.concatenate([np.zeros(0, bool), *(crop.mask.ravel() for crop in objects.patches())])
        columns = objects.boxes.astype(np.float32), objects.classes, pixels, areas.cumsum() - areas, valid
        return cls(*map(torch.from_numpy, columns))

    def sample(self, objects: Tensor, x: Tensor, y: Tensor) -> Tensor:
        """Interpolate the masks of `objects` (M,) bilinearly at points, as float32 from 0 to 1.

        `x` and `y` have the same number of axes and broadcast together. Their first axis has length M or 1.
        """
        shape = (-1,) + (1,) * (x.ndim - 1)
        left, top, right, bottom = (side.view(shape) for side in self.boxes[objects].unbind(1))
        width, starts = (right - left).long(), self.starts[objects].view(shape)
        columns, rows = _find_neighbours(x - left, right - left), _find_neighbours(y - top, bottom - top)
        terms = [
            self.pixels[starts + row * width + column] * (row_weight * column_weight)
            for row, row_weight in rows
            for column, column_weight in columns
        ]
        return terms[0] + terms[1] + terms[2] + terms[3]


def _find_neighbours(position: Tensor, length: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Return (index, weight) for the two pixels around each position. A pixel outside the mask has weight 0."""
    low = (position - 0.5).floor()
    fraction = position - 0.5 - low
    return [
        (index.clamp(min=0).minimum(length - 1).long(), weight * ((index >= 0) & (index < length)))
        for index, weight in ((low, 1 - fraction), (low + 1, fraction))
    ]
