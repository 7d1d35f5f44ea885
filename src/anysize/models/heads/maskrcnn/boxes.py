"""Box operations for both stages of Mask R-CNN.

Boxes are float32 (N, 4), as (left, top, right, bottom) in the pixels of the network's input.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from anysize.geometry import Size
from anysize.ops.devices import find_true_indices

_MAX_LOG_SCALE = math.log(1000 / 16)  # detectron2's clamp, which stops `exp` from overflowing.
_MAX_PAIRS = 1 << 24  # The IoU matrix is computed in chunks of this many entries.


def _to_centres_and_sides(boxes: Tensor) -> tuple[Tensor, Tensor]:
    return (boxes[:, :2] + boxes[:, 2:]) / 2, boxes[:, 2:] - boxes[:, :2]


def _to_corners(centres: Tensor, sides: Tensor) -> Tensor:
    return torch.cat([centres - sides / 2, centres + sides / 2], dim=1)


def encode_deltas(boxes: Tensor, targets: Tensor) -> Tensor:
    """Return the regression targets (N, 4): the centre's shift in units of the sides, and each side's log scale."""
    (centres, sides), (new_centres, new_sides) = _to_centres_and_sides(boxes), _to_centres_and_sides(targets)
    return torch.cat([(new_centres - centres) / sides, (new_sides / sides).log()], dim=1)


def apply_deltas(boxes: Tensor, deltas: Tensor) -> Tensor:
    """Move and scale the boxes. This is the inverse of `encode_deltas`."""
    centres, sides = _to_centres_and_sides(boxes)
    return _to_corners(centres + deltas[:, :2] * sides, sides * deltas[:, 2:].clamp(max=_MAX_LOG_SCALE).exp())


def add_margin(boxes: Tensor, margin: float) -> Tensor:
    """Make each side at least one pixel long, and extend it at both ends by the fraction `margin` of its length."""
    centres, sides = _to_centres_and_sides(boxes)
    return _to_corners(centres, sides.clamp(min=1) * (1 + 2 * margin))


def clip_boxes(boxes: Tensor, size: Size) -> Tensor:
    """Clip the boxes to an input of `size`. A box that half precision has turned into NaN becomes empty."""
    boxes = boxes.nan_to_num()
    x, y = boxes[:, 0::2].clamp(0, size[1]), boxes[:, 1::2].clamp(0, size[0])
    return torch.stack([x[:, 0], y[:, 0], x[:, 1], y[:, 1]], dim=1)


def is_nonempty(boxes: Tensor) -> Tensor:
    return (boxes[:, 2:] - boxes[:, :2]).amin(1) >= 0.5


def make_image_indices(groups: Sequence[Tensor]) -> Tensor:
    """Given one tensor per image, return the image index of each row of their concatenation."""
    return torch.cat([group.new_full((len(group),), index, dtype=torch.long) for index, group in enumerate(groups)])


def match_boxes(boxes: Tensor, objects: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return each box's highest IoU with an object, that object's index, and whether it is some object's best box."""
    from torchvision.ops import box_iou

    iou, matched = boxes.new_zeros(len(boxes)), boxes.new_zeros(len(boxes), dtype=torch.long)
    is_best = torch.zeros_like(matched, dtype=torch.bool)
    if not len(boxes):
        return iou, matched, is_best
    step = max(_MAX_PAIRS // len(boxes), 1)
    for first in range(0, len(objects), step):
        iou_matrix = box_iou(objects[first : first + step], boxes)
        highest, index = iou_matrix.max(0)
        matched = torch.where(highest > iou, index + first, matched)
        iou = iou.maximum(highest)
        is_best |= (iou_matrix >= iou_matrix.amax(1, keepdim=True).clamp(min=1e-6)).any(0)
    return iou, matched, is_best


def is_labelled(boxes: Tensor, valid: Tensor) -> Tensor:
    """Return whether at least half of each box, after clipping to the input, is where `valid` (H, W) is true."""
    if valid.is_cpu and valid.all():  # On a GPU this shortcut would cost a host sync.
        return valid.new_ones(len(boxes))
    integral = F.pad(valid.cumsum(0).cumsum(1), (1, 0, 1, 0))
    within = clip_boxes(boxes, (valid.shape[0], valid.shape[1]))
    (left, top), (right, bottom) = within[:, :2].floor().long().T, within[:, 2:].ceil().long().T
    count = integral[bottom, right] - integral[top, right] - integral[bottom, left] + integral[top, left]
    return 2 * count >= ((right - left) * (bottom - top)).clamp(min=1)


def sample_balanced(
    positives: Sequence[Tensor], negatives: Sequence[Tensor], count: int, max_positives: int
) -> list[tuple[Tensor, Tensor]]:
    """Draw up to `count` indices from each image's bool masks of positives and negatives, in random order."""

    def draw(indices: Tensor, limit: int) -> Tensor:
        return indices[torch.randperm(len(indices), device=indices.device)[:limit]]

    found, samples = find_true_indices([*positives, *negatives]), []
    for positive, negative in zip(found[: len(positives)], found[len(positives) :], strict=True):
        drawn = draw(positive, max_positives)
        samples.append((drawn, draw(negative, count - len(drawn))))
    return samples


def box_loss(deltas: Tensor, targets: Tensor, count: int) -> Tensor:
    return F.smooth_l1_loss(deltas, targets, beta=1 / 9, reduction="sum") / max(count, 1)
