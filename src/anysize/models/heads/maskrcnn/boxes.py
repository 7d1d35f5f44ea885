"""Boxes (N, 4) as (left, top, right, bottom) in the input's pixels, float32, and what both stages learn of them."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import box_iou

from anysize.geometry import Size

_MOST_GROWTH = math.log(1000 / 16)
_MOST_PAIRS = 1 << 24


def _centres_and_sides(boxes: Tensor) -> tuple[Tensor, Tensor]:
    return (boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]


def _around(centres: Tensor, sides: Tensor) -> Tensor:
    return torch.cat([centres - sides / 2, centres + sides / 2], dim=1)


def deltas_between(boxes: Tensor, wanted: Tensor) -> Tensor:
    """(N, 4): the shift of the centre in units of the sides, and the logarithm of each side's growth."""
    (centres, sides), (new_centres, new_sides) = _centres_and_sides(boxes), _centres_and_sides(wanted)
    return torch.cat([(new_centres - centres) / sides, (new_sides / sides).log()], dim=1)


def moved(boxes: Tensor, deltas: Tensor) -> Tensor:
    """The inverse of `deltas_between`."""
    centres, sides = _centres_and_sides(boxes)
    return _around(centres + deltas[:, :2] * sides, sides * deltas[:, 2:].clamp(max=_MOST_GROWTH).exp())


def widened(boxes: Tensor, margin: float) -> Tensor:
    """With the share `margin` of each side, at least a pixel long, added at both of its ends."""
    centres, sides = _centres_and_sides(boxes)
    return _around(centres, sides.clamp(min=1) * (1 + 2 * margin))


def clipped(boxes: Tensor, size: Size) -> Tensor:
    """Within an input of `size`. What half precision has turned into NaN becomes an empty box."""
    boxes = boxes.nan_to_num()
    x, y = boxes[:, 0::2].clamp(0, size[1]), boxes[:, 1::2].clamp(0, size[0])
    return torch.stack([x[:, 0], y[:, 0], x[:, 1], y[:, 1]], dim=1)


def has_extent(boxes: Tensor) -> Tensor:
    return (boxes[:, 2:] - boxes[:, :2]).amin(1) >= 0.5


def image_indices(groups: Sequence[Tensor]) -> Tensor:
    """For each row of the concatenation of one tensor an image, the index of its image."""
    return torch.cat([group.new_full((len(group),), index, dtype=torch.long) for index, group in enumerate(groups)])


def match(boxes: Tensor, objects: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For each box: its highest IoU with an object, that object's index, and whether it is some object's best box."""
    overlap, nearest = boxes.new_zeros(len(boxes)), boxes.new_zeros(len(boxes), dtype=torch.long)
    is_best = torch.zeros_like(nearest, dtype=torch.bool)
    step = max(_MOST_PAIRS // max(len(boxes), 1), 1)
    for first in range(0, len(objects) if len(boxes) else 0, step):
        pairs = box_iou(objects[first : first + step], boxes)
        highest, index = pairs.max(0)
        nearest = torch.where(highest > overlap, index + first, nearest)
        overlap = overlap.maximum(highest)
        is_best |= (pairs >= pairs.amax(1, keepdim=True).clamp(min=1e-6)).any(0)
    return overlap, nearest, is_best


def is_labelled(boxes: Tensor, valid: Tensor) -> Tensor:
    """Whether at least half of each box, as far as it is within the input, lies where `valid` (H, W) is true."""
    if valid.all():
        return valid.new_ones(len(boxes))
    sums = F.pad(valid.cumsum(0).cumsum(1), (1, 0, 1, 0))
    within = clipped(boxes, (valid.shape[0], valid.shape[1]))
    (left, top), (right, bottom) = within[:, :2].floor().long().T, within[:, 2:].ceil().long().T
    count = sums[bottom, right] - sums[top, right] - sums[bottom, left] + sums[top, left]
    return 2 * count >= ((right - left) * (bottom - top)).clamp(min=1)


def draw(candidates: Tensor, most: int) -> Tensor:
    """The indices of up to `most` true entries of `candidates`, in random order."""
    indices = candidates.nonzero()[:, 0]
    return indices[torch.randperm(len(indices), device=indices.device)[:most]]


def box_loss(deltas: Tensor, wanted: Tensor, count: int) -> Tensor:
    return F.smooth_l1_loss(deltas, wanted, beta=1 / 9, reduction="sum") / max(count, 1)
