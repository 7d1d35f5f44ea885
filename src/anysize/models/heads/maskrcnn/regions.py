"""The box branch: each region's class and its better box."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torchvision.ops import batched_nms, nms

from anysize.geometry import Size
from anysize.models.heads.maskrcnn import boxes as box
from anysize.models.targets import InstanceTargets

DELTA_WEIGHTS = (10.0, 10.0, 5.0, 5.0)
_OBJECT_IOU = 0.5
_JITTERS = (0.1, 0.3)
"""Deviations of the deltas that true boxes are shaken by: the first mostly stays on the object, the second not."""
_FIRST_SCORE = 0.03


class BoxBranch(nn.Module):
    """Pooled regions (R, C, S, S) to float32 logits (R, K + 1), background last, and weighted deltas (R, K, 4)."""

    def __init__(self, inputs: int, width: int, classes: int, per_class: bool, norms: bool) -> None:
        super().__init__()
        self.hidden = nn.Sequential()
        for count in (inputs, width):
            self.hidden.extend([nn.Linear(count, width), *[nn.LayerNorm(width)] * norms, nn.ReLU()])
        self.classifier = nn.Linear(width, classes + 1)
        self.regressor = nn.Linear(width, 4 * (classes if per_class else 1))
        for layer, deviation in ((self.classifier, 0.01), (self.regressor, 0.001)):
            nn.init.normal_(layer.weight, std=deviation)
            nn.init.zeros_(layer.bias)
        # An untrained network then finds nothing, where it would draw a mask for every region.
        nn.init.constant_(self.classifier.bias[classes:], math.log(max(1 / _FIRST_SCORE - classes, 1)))

    def forward(self, pooled: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self.hidden(pooled.permute(0, 2, 3, 1).flatten(1))
        logits, deltas = self.classifier(hidden).float(), self.regressor(hidden).float()
        return logits, deltas.unflatten(1, (-1, 4)).expand(-1, logits.shape[1] - 1, -1)


def refined(boxes: Tensor, deltas: Tensor, size: Size) -> Tensor:
    """Boxes (R, 4) moved by the branch's deltas (R, 4), within an input of `size`."""
    return box.clipped(box.moved(boxes, deltas / deltas.new_tensor(DELTA_WEIGHTS)), size)


class Regions(NamedTuple):
    """The regions of a batch that are taught: first the P on objects, image by image, then those on background."""

    boxes: Tensor
    images: Tensor
    labels: Tensor
    """(R,): a class, or the class count for background."""
    objects: Tensor
    """(P,): each one's object among those of its image."""
    true_boxes: Tensor
    """(P, 4)."""


def draw_regions(
    proposals: Sequence[Tensor], targets: Sequence[InstanceTargets], classes: int, count: int, object_share: float
) -> Regions:
    """Up to `count` regions of each image, at most `object_share` of them on objects."""
    positives, negatives, objects, labels, true_boxes = [], [], [], [], []
    for found, target in zip(proposals, targets, strict=True):
        # True boxes, shaken, teach the branches from the first step, before anything is proposed well.
        shaken = [box.moved(target.boxes, jitter * torch.randn_like(target.boxes)) for jitter in _JITTERS]
        boxes = torch.cat([found, target.boxes, *shaken])
        overlap, nearest, _ = box.match(boxes, target.boxes)
        on_object = box.draw(overlap >= _OBJECT_IOU, math.ceil(count * object_share))
        on_background = (overlap < _OBJECT_IOU) & box.is_labelled(boxes, target.valid)
        positives.append(boxes[on_object])
        negatives.append(boxes[box.draw(on_background, count - len(on_object))])
        objects.append(nearest[on_object])
        labels.append(target.classes[objects[-1]])
        true_boxes.append(target.boxes[objects[-1]])
    background = box.image_indices(negatives)
    return Regions(
        torch.cat(positives + negatives),
        torch.cat([box.image_indices(positives), background]),
        torch.cat([*labels, torch.full_like(background, classes)]),
        torch.cat(objects),
        torch.cat(true_boxes),
    )


def detect(
    boxes: Tensor, logits: Tensor, deltas: Tensor, size: Size, min_score: float | Tensor, duplicate_iou: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The boxes, classes and scores of the distinct objects among one image's regions, the best first."""
    scores = logits.softmax(1)[:, :-1]
    regions, classes = (scores >= min_score).nonzero().unbind(1)
    boxes = refined(boxes[regions], deltas[regions, classes], size)
    kept = box.has_extent(boxes)
    boxes, classes, scores = boxes[kept], classes[kept], scores[regions, classes][kept]
    if torch.compiler.is_exporting():
        # batched_nms branches on the count of boxes. Moved apart by class, boxes suppress only their own kind.
        kept = nms(boxes + classes[:, None] * (size[0] + size[1]), scores, duplicate_iou)
    else:
        kept = batched_nms(boxes, scores, classes, duplicate_iou)
    return boxes[kept], classes[kept], scores[kept]
