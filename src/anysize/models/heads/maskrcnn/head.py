"""Mask R-CNN as a head: a pyramid, region proposals, and a box and a mask branch."""

from collections.abc import Sequence
from copy import copy
from typing import Annotated, NamedTuple, cast

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from anysize.geometry import Size
from anysize.models.heads.maskrcnn import boxes as box
from anysize.models.heads.maskrcnn.masks import Detections, MaskBranch, true_masks
from anysize.models.heads.maskrcnn.proposals import ProposalNetwork, proposal_losses, propose
from anysize.models.heads.maskrcnn.pyramid import Pooler, Pooling, Pyramid
from anysize.models.heads.maskrcnn.regions import DELTA_WEIGHTS, BoxBranch, detect, draw_regions, refined
from anysize.models.parts import FeatureSpec, Head, ObjectLimit
from anysize.models.settings import LossSettings
from anysize.models.targets import InstanceTargets
from anysize.settings import Share
from anysize.structures.objects import Objects

_SomeNumbers = Annotated[tuple[PositiveFloat, ...], Field(min_length=1)]
_CELLS_AT_ONCE = 1 << 15
"""In prediction, regions go through a branch in groups of this many pooled cells, which bounds the memory."""
_PROPOSALS_PER_OBJECT = 5
"""A clear object takes several proposals. With fewer than this for each, fainter objects may get none."""


class Attempts(NamedTuple):
    """What the head made of the M regions whose masks were taught, beside the truth. M may be 0."""

    pooler: Pooler
    images: Tensor
    """(M,) indices into the batch."""
    boxes: Tensor
    """(M, 4) as predicted, with gradients."""
    true_boxes: Tensor
    mask_boxes: Tensor
    """(M, 4): what the masks cover."""
    logits: Tensor
    """(M, mask_size, mask_size), with gradients."""
    true_masks: Tensor
    known: Tensor
    """Bool: the cells of the masks that are labelled."""


class MaskRCNNHead(Head):
    """The default sizes are the published ones; docs/maskrcnn.md explains each option.

    `mask_size` is the only mask resolution: the pooler has half as many cells, and targets take it from the logits.
    `proposals` and `max_objects` are for an input of up to `limits_side` squared, and grow with a larger one's area.
    """

    def __init__(
        self,
        spec: FeatureSpec,
        classes: int,
        *,
        width: PositiveInt = 256,
        norms: bool = True,
        anchor_sizes: _SomeNumbers = (32.0, 64.0, 128.0, 256.0, 512.0),
        anchor_ratios: _SomeNumbers = (0.5, 1.0, 2.0),
        anchor_strides: tuple[PositiveInt, ...] | None = None,
        pooling: Pooling = "level",
        samples: Annotated[int, Field(ge=1, le=8)] = 2,
        per_class: bool = False,
        box_size: Annotated[int, Field(ge=1, le=64)] = 7,
        box_width: PositiveInt = 1024,
        mask_size: Annotated[int, Field(ge=4, le=256, multiple_of=2)] = 28,
        mask_width: PositiveInt = 256,
        mask_convs: PositiveInt = 4,
        mask_margin: Share = 0.1,
        mask_weight: NonNegativeFloat = 1.0,
        train_proposals: PositiveInt = 2000,
        regions: PositiveInt = 512,
        object_share: Annotated[float, Field(gt=0, le=1)] = 0.25,
        mask_regions: PositiveInt = 128,
        proposals: PositiveInt = 1000,
        max_objects: PositiveInt = 100,
        limits_side: PositiveInt = 1024,
        min_score: Share = 0.05,
        duplicate_iou: Share = 0.5,
    ) -> None:
        super().__init__()
        self.classes, self.width, self.pooling, self.samples = classes, width, pooling, samples
        self.box_size, self.mask_size, self.mask_margin, self.mask_weight = (
            box_size,
            mask_size,
            mask_margin,
            mask_weight,
        )
        self.train_proposals, self.regions, self.object_share = train_proposals, regions, object_share
        self.mask_regions, self.proposals, self.max_objects = mask_regions, proposals, max_objects
        self.limits_side, self.min_score, self.duplicate_iou = limits_side, min_score, duplicate_iou
        self.limits_factor = 1
        self.pyramid = Pyramid(spec, width, norms)
        self.proposer = ProposalNetwork(width, self.pyramid.strides, anchor_sizes, anchor_ratios, anchor_strides)
        self.box_branch = BoxBranch(width * box_size**2, box_width, classes, per_class, norms)
        self.mask_branch = MaskBranch(width, mask_width, mask_convs, classes, per_class, norms)

    def losses(
        self, features: list[Tensor], images: Tensor, labels: Sequence[InstanceTargets], settings: LossSettings
    ) -> dict[str, Tensor]:
        return self.attempt(features, images, labels, settings)[0]

    def attempt(
        self, features: list[Tensor], images: Tensor, targets: Sequence[InstanceTargets], settings: LossSettings
    ) -> tuple[dict[str, Tensor], Attempts]:
        """The five losses, and what discriminators need to judge the same pass."""
        size = images.shape[2], images.shape[3]
        maps = self.pyramid(features)
        pooler, scores = Pooler(maps, self.pyramid.strides, self.pooling, self.samples), self.proposer(maps)
        losses = proposal_losses(scores, targets)

        proposals = propose(scores, size, self.train_proposals)
        regions = draw_regions(proposals, targets, self.classes, self.regions, self.object_share)
        logits, deltas = self.box_branch(pooler(regions.boxes, regions.images, self.box_size))
        weights = logits.new_tensor([*settings.class_weights, 1.0]) if settings.class_weights else None
        losses["class"] = F.cross_entropy(logits, regions.labels, weights, reduction="sum") / max(len(logits), 1)
        positives = torch.arange(len(regions.objects), device=images.device)
        deltas = deltas[positives, regions.labels[positives]]
        wanted = box.deltas_between(regions.boxes[positives], regions.true_boxes) * deltas.new_tensor(DELTA_WEIGHTS)
        losses["box"] = box.box_loss(deltas, wanted, len(logits))

        # Masks are learnt on the refined boxes, which are the ones that they are predicted on.
        owners = regions.images[positives]
        chosen = torch.cat([positives[owners == index][: self.mask_regions] for index in range(len(images))])
        boxes, owners = refined(regions.boxes[chosen], deltas[chosen], size), owners[chosen]
        mask_boxes = box.widened(boxes.detach(), self.mask_margin)
        masks = self.mask_branch(pooler(mask_boxes, owners, self.mask_size // 2), regions.labels[chosen])
        true, known = true_masks(targets, mask_boxes, owners, regions.objects[chosen], masks.shape[-1])
        errors = F.binary_cross_entropy_with_logits(masks, true, known.float(), reduction="sum")
        losses["mask"] = self.mask_weight * errors / known.sum().clamp(min=1)
        return losses, Attempts(pooler, owners, boxes, regions.true_boxes[chosen], mask_boxes, masks, true, known)

    @torch.no_grad()
    def objects(self, features: list[Tensor], images: Tensor) -> list[Objects]:
        size = images.shape[2], images.shape[3]
        return [found.reaching(self.min_score).pasted(size) for found in self.detections(features, images)]

    def detections(self, features: list[Tensor], images: Tensor) -> list[Detections]:
        """Each image's distinct regions that reach `min_score`, or else its best one, with their class scores.

        This is what an exported graph holds, so nothing here may ask in Python how many rows a tensor has.
        """
        size = images.shape[2], images.shape[3]
        maps = self.pyramid(features)
        pooler = Pooler(maps, self.pyramid.strides, self.pooling, self.samples)
        proposals = propose(self.proposer(maps), size, self._limit(self.proposals, size), self.limits_factor)
        return [self._detections_of(pooler, index, boxes, size) for index, boxes in enumerate(proposals)]

    def object_limit(self, size: Size) -> ObjectLimit:
        proposals, objects = (self.limits_factor * self._limit(n, size) for n in (self.proposals, self.max_objects))
        # The limit applies by class score. An unsure mask then lowers the score, so a full tile may not look full.
        crowded = min(proposals // _PROPOSALS_PER_OBJECT, objects * 3 // 4)
        return ObjectLimit(min(proposals, objects), max(crowded, 1), can_rise=True)

    def with_higher_limits(self, factor: int) -> "MaskRCNNHead":
        head = copy(self)
        head.limits_factor = factor * self.limits_factor
        return head

    def _limit(self, count: int, size: Size) -> int:
        area = self.limits_side**2
        return cast(int, torch.sym_max(count, (count * size[0] * size[1] + area // 2) // area))

    def _detections_of(self, pooler: Pooler, image: int, proposals: Tensor, size: Size) -> Detections:
        def pooled(boxes: Tensor, cells: int) -> Tensor:
            return pooler(boxes, torch.full_like(boxes[:, 0], image, dtype=torch.long), cells)

        outputs = [self.box_branch(pooled(group, self.box_size)) for group in _groups(proposals, self.box_size)]
        logits, deltas = (torch.cat(parts) for parts in zip(*outputs, strict=True))
        # With the best region always kept, the check of an export sees the mask branch at work on any image.
        least = F.pad(logits.softmax(1)[:, :-1].flatten(), (0, 1)).max().clamp(max=self.min_score)
        found = detect(proposals, logits, deltas, size, least, self.duplicate_iou)
        most = self.limits_factor * self._limit(self.max_objects, size)
        boxes, classes, scores = (column[:most] for column in found)
        boxes, cells = box.widened(boxes, self.mask_margin), self.mask_size // 2
        pairs = zip(_groups(boxes, cells), _groups(classes, cells), strict=True)
        masks = torch.cat([self.mask_branch(pooled(group, cells), own) for group, own in pairs])
        return Detections(boxes, classes, scores, masks.nan_to_num())


def _groups(rows: Tensor, cells: int) -> Sequence[Tensor]:
    """The rows of regions that are pooled to `cells` x `cells`, in groups that go through a branch together."""
    return [rows] if torch.compiler.is_exporting() else rows.split(max(_CELLS_AT_ONCE // cells**2, 1))
