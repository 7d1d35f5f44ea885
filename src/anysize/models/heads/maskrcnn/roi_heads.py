"""Mask R-CNN's second stage: pooling regions of interest (RoIs), and the box and mask branches.

A mask is a square grid of cells that tile its box. Pooling, targets and pasting all use that convention.
"""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from anysize.geometry import Size
from anysize.models.heads.maskrcnn.boxes import (
    apply_deltas,
    clip_boxes,
    is_labelled,
    is_nonempty,
    make_image_indices,
    match_boxes,
    sample_balanced,
)
from anysize.models.layers import make_conv
from anysize.models.targets import InstanceTargets
from anysize.ops.devices import make_constant
from anysize.ops.nms import nms_by_class
from anysize.ops.roi_align import RoiAligner, compute_bin_centres
from anysize.structures.masks import CroppedMask
from anysize.structures.objects import Objects

Pooling = Literal["level", "max"]

DELTA_WEIGHTS = (10.0, 10.0, 5.0, 5.0)  # detectron2's BBOX_REG_WEIGHTS.
_POSITIVE_IOU = 0.5
_INITIAL_SCORE = 0.03  # Each class's probability before training.
_MIN_ROI_CELLS = 14
"""An RoI is pooled from the coarsest level on which the square root of its area is at least this many cells."""
_JITTERS = (0.1, 0.3)
"""Standard deviations of the random deltas for copies of the true boxes. The larger one also yields negatives."""


class RoiPooler:
    """Runs RoIAlign on one batch's pyramid: on the level that suits each RoI's size, or as the maximum over all."""

    def __init__(self, maps: Sequence[Tensor], strides: Sequence[int], pooling: Pooling, sampling_ratio: int) -> None:
        self.maps, self.strides, self._pooling, self._sampling_ratio = maps, strides, pooling, sampling_ratio
        self._aligner = RoiAligner(maps, strides)

    def __call__(self, boxes: Tensor, batch_indices: Tensor, size: int) -> Tensor:
        """Return features (R, C, size, size) for boxes (R, 4), whose images are given by `batch_indices` (R,)."""
        if self._pooling == "level":
            sides = (boxes[:, 2:] - boxes[:, :2]).detach().prod(1, keepdim=True).sqrt()
            levels = (sides >= _MIN_ROI_CELLS * make_constant(self.strides[1:], boxes)).sum(1)
            return self._aligner(boxes, batch_indices, levels, size, self._sampling_ratio)
        every_level = [torch.full_like(batch_indices, level) for level in range(len(self.strides))]
        pooled = [self._aligner(boxes, batch_indices, levels, size, self._sampling_ratio) for levels in every_level]
        return torch.stack(pooled).amax(0)

    def detach(self, levels: int | None = None) -> "RoiPooler":
        """Return a pooler on the finest `levels` maps, or on all, whose gradients do not reach those maps."""
        maps = [level.detach() for level in self.maps[:levels]]
        return RoiPooler(maps, self.strides[:levels], self._pooling, self._sampling_ratio)


class BoxBranch(nn.Module):
    """Maps RoI features (R, C, S, S) to float32 logits (R, K + 1), background last, and weighted deltas (R, K, 4)."""

    def __init__(self, inputs: int, width: int, classes: int, per_class: bool, norms: bool) -> None:
        super().__init__()
        self.hidden = nn.Sequential()
        for count in (inputs, width):
            self.hidden.append(nn.Linear(count, width))
            if norms:
                self.hidden.append(nn.LayerNorm(width))
            self.hidden.append(nn.ReLU())
        self.classifier = nn.Linear(width, classes + 1)
        self.regressor = nn.Linear(width, 4 * (classes if per_class else 1))
        for layer, deviation in ((self.classifier, 0.01), (self.regressor, 0.001)):
            nn.init.normal_(layer.weight, std=deviation)
            nn.init.zeros_(layer.bias)
        # Start with a high background score. Otherwise an untrained network would compute a mask for every RoI.
        nn.init.constant_(self.classifier.bias[classes:], math.log(max(1 / _INITIAL_SCORE - classes, 1)))

    def forward(self, pooled: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self.hidden(pooled.permute(0, 2, 3, 1).flatten(1))
        logits, deltas = self.classifier(hidden).float(), self.regressor(hidden).float()
        return logits, deltas.unflatten(1, (-1, 4)).expand(-1, logits.shape[1] - 1, -1)


def refine_boxes(boxes: Tensor, deltas: Tensor, size: Size) -> Tensor:
    """Apply the box branch's deltas (R, 4) to boxes (R, 4), and clip them to an input of `size`."""
    return clip_boxes(apply_deltas(boxes, deltas / make_constant(DELTA_WEIGHTS, deltas)), size)


class SampledRois(NamedTuple):
    """The R RoIs of a batch that are supervised: first the P positives, image by image, and then the negatives."""

    boxes: Tensor
    batch_indices: Tensor
    """(R,)."""
    labels: Tensor
    """(R,) classes. The background is K."""
    matched_objects: Tensor
    """(P,) indices of the matched objects, each within its image."""
    true_boxes: Tensor
    """(P, 4)."""
    positive_counts: list[int]
    """How many of the positives each image has."""


def sample_rois(
    proposals: Sequence[Tensor], targets: Sequence[InstanceTargets], classes: int, count: int, object_share: float
) -> SampledRois:
    """Sample up to `count` RoIs of each image, of which at most the fraction `object_share` are positives."""
    candidates, is_positive, is_negative = [], [], []
    for proposed, target in zip(proposals, targets, strict=True):
        # The true boxes and jittered copies of them train the branches from the first step, before proposals are good.
        jittered = [apply_deltas(target.boxes, jitter * torch.randn_like(target.boxes)) for jitter in _JITTERS]
        boxes = torch.cat([proposed, target.boxes, *jittered])
        iou, matched, _ = match_boxes(boxes, target.boxes)
        candidates.append((boxes, matched))
        is_positive.append(iou >= _POSITIVE_IOU)
        is_negative.append((iou < _POSITIVE_IOU) & is_labelled(boxes, target.valid))
    samples = sample_balanced(is_positive, is_negative, count, math.ceil(count * object_share))
    positives, negatives, objects, labels, true_boxes = [], [], [], [], []
    for target, (boxes, matched), (positive_indices, negative_indices) in zip(
        targets, candidates, samples, strict=True
    ):
        positives.append(boxes[positive_indices])
        negatives.append(boxes[negative_indices])
        objects.append(matched[positive_indices])
        labels.append(target.classes[objects[-1]])
        true_boxes.append(target.boxes[objects[-1]])
    background = make_image_indices(negatives)
    return SampledRois(
        torch.cat(positives + negatives),
        torch.cat([make_image_indices(positives), background]),
        torch.cat([*labels, torch.full_like(background, classes)]),
        torch.cat(objects),
        torch.cat(true_boxes),
        list(map(len, positives)),
    )


def select_detections(
    boxes: Tensor, logits: Tensor, deltas: Tensor, size: Size, min_score: float | Tensor, duplicate_iou: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the boxes, classes and scores of one image's RoIs after thresholding and per-class NMS, the best first."""
    scores = logits.softmax(1)[:, :-1]
    rois, classes = (scores >= min_score).nonzero().unbind(1)
    boxes = refine_boxes(boxes[rois], deltas[rois, classes], size)
    kept = is_nonempty(boxes)
    boxes, classes, scores = boxes[kept], classes[kept], scores[rois, classes][kept]
    kept = nms_by_class(boxes, scores, classes, duplicate_iou, size[0] + size[1])
    return boxes[kept], classes[kept], scores[kept]


class MaskBranch(nn.Module):
    """Maps RoI features (R, C, S, S) and their classes (R,) to float32 mask logits (R, 2S, 2S).

    To distinguish the central object from a neighbour that overlaps its box, each cell gets a position embedding,
    `places`, and the inner convolutions are dilated so that their receptive field spans the RoI.
    """

    def __init__(self, inputs: int, width: int, convs: int, classes: int, per_class: bool, norms: bool) -> None:
        super().__init__()
        self.places = nn.Linear(4, inputs, bias=False)
        self.hidden = nn.Sequential()
        for index in range(convs):
            dilation = 2 if 0 < index < convs - 1 else 1
            self.hidden.extend(make_conv(width if index else inputs, width, 3, norms, dilation))
            self.hidden.append(nn.ReLU(inplace=True))
        self.hidden.extend([nn.ConvTranspose2d(width, width, 2, 2), nn.ReLU(inplace=True)])
        self.predictor = nn.Conv2d(width, classes if per_class else 1, 1)

    def forward(self, pooled: Tensor, classes: Tensor) -> Tensor:
        axis = torch.linspace(-1, 1, pooled.shape[-1], device=pooled.device)
        grid = torch.stack(torch.meshgrid(axis, axis, indexing="ij"), dim=2)[None]
        # The embedding is linear in (y, x) and their squares, all scaled to [-1, 1].
        positions = self.places(torch.cat([grid, 2 * grid**2 - 1], dim=3)).permute(0, 3, 1, 2)
        logits = self.predictor(self.hidden(pooled + positions)).float()
        return logits[:, 0] if logits.shape[1] == 1 else logits[torch.arange(logits.shape[0]), classes]


class Detections(NamedTuple):
    """The R detections of one image, before their masks are pasted."""

    boxes: Tensor
    """(R, 4) boxes that the masks span, as (left, top, right, bottom) in the input's pixels."""
    classes: Tensor
    scores: Tensor
    masks: Tensor
    """(R, h, w) logits."""

    def filter_and_rescore(self, min_score: float) -> "Detections":
        """Keep those that score at least `min_score`, and multiply each score by the mean probability in its mask."""
        kept = (self.scores >= min_score).nonzero()[:, 0]
        inside = (self.masks > 0).float()
        mask_scores = (self.masks.sigmoid() * inside).sum((1, 2)) / inside.sum((1, 2)).clamp(min=1)
        return Detections(*(column[kept] for column in self._replace(scores=self.scores * mask_scores)))

    def to_objects(self, size: Size) -> Objects:
        """Paste the masks into an input of `size`."""
        pairs = zip(self.masks.cpu().numpy(), self.boxes.tolist(), strict=True)
        masks = [paste_mask(logits, box, size) for logits, box in pairs]
        return Objects.of(masks, self.classes.cpu().numpy(), scores=self.scores.cpu().numpy())


def crop_true_masks(
    targets: Sequence[InstanceTargets], boxes: Sequence[Tensor], objects: Sequence[Tensor], cells: int
) -> tuple[Tensor, Tensor]:
    """Return the soft mask targets and the bool loss masks of all images' boxes, both (R, cells, cells).

    For each image, `boxes` has its (r, 4) boxes, and `objects` the (r,) indices of their objects.
    """
    masks, supervised = [], []
    for target, image_boxes, image_objects in zip(targets, boxes, objects, strict=True):
        # Averaging four samples per cell locates an edge within the cell, which one sample could not.
        x, y = compute_bin_centres(image_boxes, 2 * cells)
        fine = target.sample(image_objects, x[:, None], y[:, :, None])
        masks.append(fine.view(-1, cells, 2, cells, 2).mean((2, 4)))
        height, width = target.valid.shape
        x, y = compute_bin_centres(image_boxes, cells)
        x, y = x[:, None], y[:, :, None]
        inside = (x >= 0) & (x < width) & (y >= 0) & (y < height)
        supervised.append(inside & target.valid[y.long().clamp(0, height - 1), x.long().clamp(0, width - 1)])
    return torch.cat(masks), torch.cat(supervised)


def paste_mask(logits: np.ndarray, box: Sequence[float], size: Size) -> CroppedMask | None:
    """Resize logits (h, w) to `box`, and return the positive pixels in an input of `size`, or None if it has none."""
    top, row_weights = _make_resize_matrix(box[1], box[3], size[0], len(logits))
    left, column_weights = _make_resize_matrix(box[0], box[2], size[1], logits.shape[1])
    return CroppedMask.tight(row_weights @ logits @ column_weights.T > 0, top, left)


def _make_resize_matrix(start: float, end: float, length: int, cells: int) -> tuple[int, np.ndarray]:
    """Return the first pixel with its centre in [start, end), and all such pixels' linear weights (pixels, cells)."""
    first, last = max(math.ceil(start - 0.5), 0), min(math.ceil(end - 0.5), length)
    positions = ((np.arange(first, last) + 0.5 - start) / (end - start) * cells - 0.5).clip(0, cells - 1)
    return first, (1 - np.abs(positions[:, None] - np.arange(cells))).clip(0).astype(np.float32)
