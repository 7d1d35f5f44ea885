"""Mask R-CNN (He et al., 2017) as a head: a feature pyramid, region proposals, and a box and a mask branch."""

from collections.abc import Sequence
from copy import copy
from typing import Annotated, NamedTuple, cast

import torch
import torch.nn.functional as F
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from anysize.geometry import Size
from anysize.models.heads.maskrcnn.boxes import add_margin, box_loss, encode_deltas
from anysize.models.heads.maskrcnn.proposals import ProposalNetwork, proposal_losses, propose
from anysize.models.heads.maskrcnn.roi_heads import (
    DELTA_WEIGHTS,
    BoxBranch,
    Detections,
    MaskBranch,
    Pooling,
    RoiPooler,
    crop_true_masks,
    refine_boxes,
    sample_rois,
    select_detections,
)
from anysize.models.necks import FeaturePyramid
from anysize.models.parts import FeatureSpec, Head, ObjectLimit
from anysize.models.settings import LossSettings
from anysize.models.targets import InstanceTargets
from anysize.ops.devices import make_constant
from anysize.settings import Share
from anysize.structures.objects import Objects

_PositiveNumbers = Annotated[tuple[PositiveFloat, ...], Field(min_length=1)]
_CELLS_AT_ONCE = 1 << 15
"""In prediction, RoIs go through a branch in chunks of this many pooled cells, which bounds the memory."""
_PROPOSALS_PER_OBJECT = 5
"""A high-scoring object uses several proposals. With fewer than this per object, low-scoring ones may get none."""


class RoiOutputs(NamedTuple):
    """The predictions and targets of the M RoIs in the mask loss, for the discriminators. M may be 0."""

    pooler: RoiPooler
    batch_indices: Tensor
    """(M,) indices into the batch."""
    boxes: Tensor
    """(M, 4) refined boxes, with gradients."""
    true_boxes: Tensor
    mask_boxes: Tensor
    """(M, 4) boxes that the masks span: the refined boxes with their margin."""
    logits: Tensor
    """(M, mask_size, mask_size) mask logits, with gradients."""
    true_masks: Tensor
    supervised: Tensor
    """The bool loss mask, true on the mask cells that are labelled."""


class MaskRCNNHead(Head):
    """Predicts a box, a class and a mask for each object. The default sizes are the published ones.

    Unlike the published network, the mask branch has dilated convolutions, sees each cell's position, and is trained on
    the refined boxes with soft targets. Jittered true boxes join the proposals in training, and a region on a crowd or
    on padding is never a negative. An object's score is its class probability times its mask's mean probability.

    Args:
        width: The channels of the pyramid.
        norms: Whether the pyramid and both branches have normalisation layers.
        anchor_sizes: In working pixels. `anchor_ratios` are height over width.
        anchor_strides: The level of each size. None: the stride nearest to an eighth of the size.
        pooling: `max` pools each region from every level and takes the maximum, as GAN Mask R-CNN does.
        samples: The bilinear samples along each side of a pooled cell.
        per_class: Predict a box and a mask for each class, in place of one for all.
        mask_size: The mask's side. The pooler has half as many cells, and targets and discriminators follow it.
        mask_margin: A mask covers its box plus this share of each side, so that a tight box does not cut it.
        regions: The regions of a crop that train the box branch. At most `object_share` of them are on objects.
        mask_regions: How many of those train the mask branch.
        limits_side: `proposals` and `max_objects` apply up to this side, and grow with the area of a larger input.
        duplicate_iou: The box IoU of non-maximum suppression.
    """

    def __init__(
        self,
        spec: FeatureSpec,
        classes: int,
        *,
        width: PositiveInt = 256,
        norms: bool = True,
        anchor_sizes: _PositiveNumbers = (32.0, 64.0, 128.0, 256.0, 512.0),
        anchor_ratios: _PositiveNumbers = (0.5, 1.0, 2.0),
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
        self.box_size, self.mask_size = box_size, mask_size
        self.mask_margin, self.mask_weight = mask_margin, mask_weight
        self.train_proposals, self.regions, self.object_share = train_proposals, regions, object_share
        self.mask_regions, self.proposals, self.max_objects = mask_regions, proposals, max_objects
        self.limits_side, self.min_score, self.duplicate_iou = limits_side, min_score, duplicate_iou
        self.limits_factor = 1
        self.pyramid = FeaturePyramid(spec, width=width, norms=norms)
        self.proposer = ProposalNetwork(width, self.pyramid.strides, anchor_sizes, anchor_ratios, anchor_strides)
        self.box_branch = BoxBranch(width * box_size**2, box_width, classes, per_class, norms)
        self.mask_branch = MaskBranch(width, mask_width, mask_convs, classes, per_class, norms)

    def losses(
        self, features: list[Tensor], images: Tensor, labels: Sequence[InstanceTargets], settings: LossSettings
    ) -> dict[str, Tensor]:
        return self.compute_losses_and_rois(features, images, labels, settings)[0]

    def dry_run(self, features: list[Tensor], images: Tensor, settings: LossSettings) -> list[Tensor]:
        maps = self.pyramid(features)

        def pool(per_image: int, cells: int) -> Tensor:
            return maps[0][:1, :, :1, :1].repeat(len(images) * per_image, 1, cells, cells)

        pooled = pool(min(self.mask_regions, self.regions), self.mask_size // 2)
        masks = self.mask_branch(pooled, pooled.new_zeros(len(pooled), dtype=torch.long))
        return [*maps, *self.proposer(maps), *self.box_branch(pool(self.regions, self.box_size)), masks]

    def compute_losses_and_rois(
        self, features: list[Tensor], images: Tensor, targets: Sequence[InstanceTargets], settings: LossSettings
    ) -> tuple[dict[str, Tensor], RoiOutputs]:
        """Return the five losses, and the RoI outputs of the same pass for adversarial training."""
        size = images.shape[2], images.shape[3]
        maps = self.pyramid(features)
        pooler = RoiPooler(maps, self.pyramid.strides, self.pooling, self.samples)
        scores = self.proposer(maps)
        losses = proposal_losses(scores, targets)

        proposals = propose(scores, size, self.train_proposals)
        rois = sample_rois(proposals, targets, self.classes, self.regions, self.object_share)
        logits, deltas = self.box_branch(pooler(rois.boxes, rois.batch_indices, self.box_size))
        weights = make_constant([*settings.class_weights, 1.0], logits) if settings.class_weights else None
        losses["class"] = F.cross_entropy(logits, rois.labels, weights, reduction="sum") / max(len(logits), 1)
        positives = torch.arange(len(rois.matched_objects), device=images.device)
        deltas = deltas[positives, rois.labels[positives]]
        true_deltas = encode_deltas(rois.boxes[positives], rois.true_boxes) * make_constant(DELTA_WEIGHTS, deltas)
        losses["box"] = box_loss(deltas, true_deltas, len(logits))

        # Masks are trained on the refined boxes, because prediction also uses those.
        per_image = [indices[: self.mask_regions] for indices in positives.split(rois.positive_counts)]
        chosen, counts = torch.cat(per_image), list(map(len, per_image))
        batch_indices = rois.batch_indices[chosen]
        boxes = refine_boxes(rois.boxes[chosen], deltas[chosen], size)
        mask_boxes = add_margin(boxes.detach(), self.mask_margin)
        masks = self.mask_branch(pooler(mask_boxes, batch_indices, self.mask_size // 2), rois.labels[chosen])
        true_masks, supervised = crop_true_masks(
            targets, mask_boxes.split(counts), rois.matched_objects[chosen].split(counts), masks.shape[-1]
        )
        errors = F.binary_cross_entropy_with_logits(masks, true_masks, supervised.float(), reduction="sum")
        losses["mask"] = self.mask_weight * errors / supervised.sum().clamp(min=1)
        true_boxes = rois.true_boxes[chosen]
        return losses, RoiOutputs(pooler, batch_indices, boxes, true_boxes, mask_boxes, masks, true_masks, supervised)

    @torch.no_grad()
    def objects(self, features: list[Tensor], images: Tensor) -> list[Objects]:
        size = images.shape[2], images.shape[3]
        return [
            found.filter_and_rescore(self.min_score).to_objects(size) for found in self.detections(features, images)
        ]

    def detections(self, features: list[Tensor], images: Tensor) -> list[Detections]:
        """Return each image's detections whose class score reaches `min_score`, or its best one if none does.

        ONNX export traces this method, so no Python code here may depend on how many rows a tensor has.
        """
        size = images.shape[2], images.shape[3]
        maps = self.pyramid(features)
        pooler = RoiPooler(maps, self.pyramid.strides, self.pooling, self.samples)
        proposals = propose(self.proposer(maps), size, self._scale_limit(self.proposals, size), self.limits_factor)
        return [self._detect_in_image(pooler, index, boxes, size) for index, boxes in enumerate(proposals)]

    def object_limit(self, size: Size) -> ObjectLimit:
        proposals = self.limits_factor * self._scale_limit(self.proposals, size)
        objects = self.limits_factor * self._scale_limit(self.max_objects, size)
        # Mask rescoring follows the limit and lowers scores, so a tile at the limit may have fewer confident objects.
        crowded = min(proposals // _PROPOSALS_PER_OBJECT, objects * 3 // 4)
        return ObjectLimit(min(proposals, objects), max(crowded, 1), can_rise=True)

    def with_higher_limits(self, factor: int) -> "MaskRCNNHead":
        head = copy(self)
        head.limits_factor = factor * self.limits_factor
        return head

    def _scale_limit(self, count: int, size: Size) -> int:
        """Scale `count` by the input's area relative to `limits_side` squared, rounding. It never decreases."""
        area = self.limits_side**2
        return cast(int, torch.sym_max(count, (count * size[0] * size[1] + area // 2) // area))

    def _detect_in_image(self, pooler: RoiPooler, image: int, proposals: Tensor, size: Size) -> Detections:
        def pool(boxes: Tensor, cells: int) -> Tensor:
            return pooler(boxes, torch.full_like(boxes[:, 0], image, dtype=torch.long), cells)

        outputs = [self.box_branch(pool(chunk, self.box_size)) for chunk in _split_rois(proposals, self.box_size)]
        logits, deltas = (torch.cat(parts) for parts in zip(*outputs, strict=True))
        # The best RoI is always kept, so that checking an export exercises the mask branch on any image.
        threshold = F.pad(logits.softmax(1)[:, :-1].flatten(), (0, 1)).max().clamp(max=self.min_score)
        found = select_detections(proposals, logits, deltas, size, threshold, self.duplicate_iou)
        limit = self.limits_factor * self._scale_limit(self.max_objects, size)
        boxes, classes, scores = (column[:limit] for column in found)
        boxes, cells = add_margin(boxes, self.mask_margin), self.mask_size // 2
        pairs = zip(_split_rois(boxes, cells), _split_rois(classes, cells), strict=True)
        masks = torch.cat([self.mask_branch(pool(chunk, cells), labels) for chunk, labels in pairs])
        return Detections(boxes, classes, scores, masks.nan_to_num())


def _split_rois(rows: Tensor, cells: int) -> Sequence[Tensor]:
    """Split the rows of RoIs that are pooled to `cells` x `cells` into chunks that go through a branch together."""
    return [rows] if torch.compiler.is_exporting() else rows.split(max(_CELLS_AT_ONCE // cells**2, 1))
