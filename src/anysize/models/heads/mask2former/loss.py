"""Mask2Former's loss. Queries are matched one-to-one to true masks, which are compared at sampled points."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from anysize.models.heads.mask2former.predictions import QueryOutputs
from anysize.models.targets import InstanceTargets
from anysize.ops.devices import find_true_indices, make_constant, upload
from anysize.structures import IGNORE

_MIN_POINTS = 1024
"""Sampling more points than a mask has cells gains little, so small crops get fewer points, down to this many."""


def _sample_points(maps: Tensor, points: Tensor) -> Tensor:
    """Sample maps (C, h, w) at points (P, 2), giving (C, P). Points are (x, y), normalised to [0, 1]."""
    return F.grid_sample(maps[None], 2 * points[None, None] - 1, align_corners=False)[0, :, 0]


def _sample_points_per_map(maps: Tensor, points: Tensor) -> Tensor:
    """Like `_sample_points`, but with separate points (C, P, 2) for each map."""
    return F.grid_sample(maps[:, None], 2 * points[:, None] - 1, align_corners=False)[:, 0, 0]


class MaskTargets(ABC):
    """The M true masks of one image, which may overlap."""

    classes: Tensor
    """(M,) int64"""
    valid: Tensor
    """(H, W) bool, false on pixels that are not supervised."""

    def draw_points(self, count: int, pixels: Tensor) -> Tensor:
        """Return (count, 2) points that are uniform over `pixels`, the flat indices of the valid pixels."""
        drawn, width = pixels[torch.randint(len(pixels), (count,), device=pixels.device)], self.valid.shape[1]
        inside = torch.stack([drawn // width, drawn % width], dim=1) + torch.rand(count, 2, device=pixels.device)
        return (inside / make_constant(self.valid.shape, inside)).flip(1)

    def sample(self, points: Tensor) -> Tensor:
        """Return the masks at valid points (P, 2) as (M, P) from 0 to 1, interpolating between valid pixels only."""
        return self._sample_with_zeros(points) / (1 - _sample_points((~self.valid)[None].float(), points))

    @abstractmethod
    def _sample_with_zeros(self, points: Tensor) -> Tensor:
        """Like `sample`, but invalid pixels count as 0."""


@dataclass(frozen=True, eq=False)
class ClassMaskTargets(MaskTargets):
    """True masks that are stored at the image's size."""

    classes: Tensor
    masks: Tensor
    """(M, H, W) bool"""
    valid: Tensor

    @classmethod
    def from_labels(cls, labels: Tensor, class_count: int) -> list["ClassMaskTargets"]:
        """Make one mask for each class in each image of `labels` (N, H, W)."""
        is_present = labels.new_zeros(len(labels), class_count + 1, dtype=torch.bool)
        is_present.scatter_(1, labels.flatten(1).long() - IGNORE, True)
        pairs = zip(labels, find_true_indices(is_present[:, 1:].unbind()), strict=True)
        return [cls(classes, image == classes[:, None, None], image != IGNORE) for image, classes in pairs]

    def _sample_with_zeros(self, points: Tensor) -> Tensor:
        return _sample_points((self.masks & self.valid).float(), points)


class ObjectMaskTargets(MaskTargets):
    """One true mask for each object, which is stored only within its box."""

    def __init__(self, objects: InstanceTargets) -> None:
        self.classes, self.valid, self._objects = objects.classes, objects.valid, objects

    def _sample_with_zeros(self, points: Tensor) -> Tensor:
        x, y = (points * make_constant(self.valid.shape[::-1], points)).T
        return self._objects.sample(torch.arange(len(self.classes), device=points.device), x[None], y[None])


class TermWeights(NamedTuple):
    classes: float
    mask: float
    dice: float


class _Matching(NamedTuple):
    """One image's sampled points (P, 2), its true masks at them (M, P), and the costs (S, Q, M) of each match."""

    points: Tensor
    truth: Tensor
    costs: Tensor


@dataclass(frozen=True)
class SetLoss:
    """The set-prediction loss. An image's points are drawn once, and each mask then picks its most uncertain ones."""

    weights: TermWeights
    match_weights: TermWeights
    no_object_weight: float
    points: int
    oversample: float
    uncertain_share: float

    def __call__(
        self, predictions: QueryOutputs, targets: Sequence[MaskTargets], class_weights: Sequence[float] | None
    ) -> dict[str, Tensor]:
        """Return three float32 losses, each summed over the stages. They are NaN if an output overflowed."""
        with torch.autocast(predictions.class_logits.device.type, enabled=False):
            logits, embeddings, features = (tensor.float() for tensor in predictions)
            no_object = logits.shape[3] - 1
            labels = torch.full(logits.shape[:3], no_object, device=logits.device)
            mask_losses = logits.new_zeros(2)  # Cross-entropy and Dice.
            matched = 0
            # Split with channels last, so that the gradient is assembled in that memory layout.
            images = [cells.permute(2, 0, 1) for cells in features.permute(0, 2, 3, 1)]
            count = min(self.points, max(images[0][0].numel(), _MIN_POINTS))
            valid_pixels = find_true_indices([target.valid.flatten() for target in targets])
            matchings = {}
            for index, (target, pixels) in enumerate(zip(targets, valid_pixels, strict=True)):
                if not len(pixels):
                    labels[:, index].fill_(-1)
                elif len(target.classes):
                    outputs = logits[:, index], embeddings[:, index], images[index]
                    matchings[index] = self._prepare_matching(*outputs, target, pixels, count)
            assignments = _assign([matching.costs for matching in matchings.values()])
            for (index, matching), (queries, matches) in zip(matchings.items(), assignments, strict=True):
                labels[:, index].scatter_(1, queries, targets[index].classes[matches])
                chosen = embeddings[:, index].take_along_dim(queries[:, :, None], dim=1).flatten(0, 1)
                mask_losses = mask_losses + self._compare_masks(chosen, images[index], matching, matches, count)
                matched += queries.shape[1]
            if not matched:
                # In distributed training, every rank must produce a gradient for every parameter, even if it is zero.
                mask_losses = mask_losses + 0 * (embeddings.mean() + features.mean())
            weights = make_constant([*(class_weights or [1.0] * no_object), self.no_object_weight], logits)
            return {
                "class": self.weights.classes * _class_loss(logits, labels, weights),
                "mask": self.weights.mask * mask_losses[0] / max(matched, 1),
                "dice": self.weights.dice * mask_losses[1] / max(matched, 1),
            }

    def _prepare_matching(
        self, logits: Tensor, embeddings: Tensor, features: Tensor, target: MaskTargets, pixels: Tensor, count: int
    ) -> _Matching:
        # Importance sampling as in PointRend: of `count` points, some are the most uncertain candidates and the rest
        # are uniform. `points` has the candidates first. Matching uses its first `count`.
        candidate_count, uncertain_count = int(count * self.oversample), int(count * self.uncertain_share)
        points = target.draw_points(candidate_count + count - uncertain_count, pixels)
        truth = target.sample(points)
        with torch.no_grad():
            sampled = _sample_points(features, points[:count])
            stages = zip(logits.softmax(dim=2)[:, :, target.classes], embeddings, strict=True)
            costs = torch.stack(
                [self._compute_costs(scores, stage @ sampled, truth[:, :count]) for scores, stage in stages]
            )
        return _Matching(points, truth, costs)

    def _compare_masks(
        self, chosen: Tensor, features: Tensor, matching: _Matching, matches: Tensor, count: int
    ) -> Tensor:
        """Return the summed cross-entropy and Dice of the `chosen` queries (S * M, C), which have `matches` (S, M)."""
        points, truth, costs = matching
        candidate_count, uncertain_count = int(count * self.oversample), int(count * self.uncertain_share)
        masks = (chosen @ features.flatten(1)).unflatten(1, features.shape[1:])
        certainty = _sample_points(masks.detach(), points[:candidate_count]).abs_()
        uniform = torch.arange(candidate_count, len(points), device=points.device).expand(len(masks), -1)
        picked = torch.cat([certainty.topk(uncertain_count, largest=False, sorted=False).indices, uniform], dim=1)
        # Sampling again at the picked points alone is far cheaper than a gradient through every candidate.
        point_logits = _sample_points_per_map(masks, points[picked])
        truth = truth[matches.flatten()].gather(1, picked)

        cross_entropy = F.binary_cross_entropy_with_logits(point_logits, truth, reduction="sum") / count
        probabilities = point_logits.sigmoid()
        dice = _dice_loss((probabilities * truth).sum(dim=1), probabilities.sum(dim=1) + truth.sum(dim=1)).sum()
        # An overflow in a query that was not matched must also make the loss NaN, so that the step is skipped.
        return torch.stack([cross_entropy, dice]) + 0 * costs.mean()

    def _compute_costs(self, scores: Tensor, logits: Tensor, truth: Tensor) -> Tensor:
        """Return matching costs (Q, M), from class probabilities (Q, M), mask logits (Q, P) and true masks (M, P)."""
        cross_entropy = (F.softplus(logits).sum(dim=1, keepdim=True) - logits @ truth.T) / truth.shape[1]
        probabilities = logits.sigmoid()
        dice = _dice_loss(probabilities @ truth.T, probabilities.sum(dim=1, keepdim=True) + truth.sum(dim=1))
        weights = self.match_weights
        return weights.mask * cross_entropy + weights.dice * dice - weights.classes * scores


def _dice_loss(overlap: Tensor, total: Tensor) -> Tensor:
    return 1 - (2 * overlap + 1) / (total + 1)


def _assign(costs: Sequence[Tensor]) -> list[tuple[Tensor, ...]]:
    """Solve the Hungarian matching of each image's costs (S, Q, M). Return queries and true masks, (S, min(Q, M))."""
    from scipy.optimize import linear_sum_assignment

    if not costs:
        return []
    assignments = []
    for stages in torch.cat(list(costs), dim=2).nan_to_num(0, 0, 0).cpu().split([c.shape[2] for c in costs], dim=2):
        pairs = torch.tensor([[side.tolist() for side in linear_sum_assignment(stage)] for stage in stages.numpy()])
        assignments.append(upload(pairs, costs[0].device).unbind(1))
    return assignments


def _class_loss(logits: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    """Sum the weighted mean cross-entropy of each stage. Queries whose `labels` (S, N, Q) are -1 are ignored."""
    total = F.cross_entropy(logits.flatten(0, 2), labels.flatten(), weights, ignore_index=-1, reduction="none")
    weight_sums = (weights[labels] * (labels >= 0)).sum(dim=(1, 2))
    return (total.view(len(labels), -1).sum(dim=1) / weight_sums.clamp(min=1e-6)).sum()
