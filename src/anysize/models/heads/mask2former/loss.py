"""The set-prediction loss: queries are matched to regions, and masks are compared at sampled points."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from anysize.models.heads.mask2former.predictions import Predictions
from anysize.models.heads.mask2former.targets import Regions, sample_at, sample_each

FEWEST_POINTS = 1024
"""More points than mask cells add cost and little else, so small crops get fewer, down to this many."""


class TermWeights(NamedTuple):
    classes: float
    mask: float
    dice: float


@dataclass(frozen=True)
class SetLoss:
    """An image's points are drawn once for all its stages and masks; each mask then picks its most uncertain ones."""

    weights: TermWeights
    match_weights: TermWeights
    no_object_weight: float
    points: int
    oversample: float
    uncertain_share: float

    def __call__(
        self, predictions: Predictions, targets: Sequence[Regions], class_weights: Sequence[float] | None
    ) -> dict[str, Tensor]:
        """Three float32 terms, each summed over the stages. Predictions that overflowed give NaN."""
        with torch.autocast(predictions.class_logits.device.type, enabled=False):
            logits, embeddings, features = (tensor.float() for tensor in predictions)
            no_object = logits.shape[3] - 1
            wanted = torch.full(logits.shape[:3], no_object, device=logits.device)
            terms, matched = logits.new_zeros(2), 0
            # Split with channels last, so that the gradient is put together in that layout.
            images = (cells.permute(2, 0, 1) for cells in features.permute(0, 2, 3, 1))
            for index, (target, planes) in enumerate(zip(targets, images, strict=True)):
                if not target.valid.any():
                    wanted[:, index] = -1
                elif len(target.classes):
                    queries, regions, sums = self._image(logits[:, index], embeddings[:, index], planes, target)
                    wanted[:, index].scatter_(1, queries, target.classes[regions])
                    terms = terms + sums
                    matched += queries.shape[1]
            if not matched:
                # A zero that has a gradient for every parameter, which all processes of a distributed run must give.
                terms = terms + 0 * (embeddings.mean() + features.mean())
            weights = logits.new_tensor([*(class_weights or [1.0] * no_object), self.no_object_weight])
            return {
                "class": self.weights.classes * _class_loss(logits, wanted, weights),
                "mask": self.weights.mask * terms[0] / max(matched, 1),
                "dice": self.weights.dice * terms[1] / max(matched, 1),
            }

    def _image(
        self, logits: Tensor, embeddings: Tensor, features: Tensor, target: Regions
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The matched queries and regions, both (S, M), and the sums of their cross-entropy and Dice losses (2,)."""
        count = min(self.points, max(features[0].numel(), FEWEST_POINTS))
        candidates, uncertain = int(count * self.oversample), int(count * self.uncertain_share)
        points = target.random_points(candidates + count - uncertain)
        truth = target.at(points)
        with torch.no_grad():
            sampled = sample_at(features, points[:count])
            stages = zip(logits.softmax(dim=2)[:, :, target.classes], embeddings, strict=True)
            costs = torch.stack([self._costs(hits, stage @ sampled, truth[:, :count]) for hits, stage in stages])
        queries, regions = _assign(costs)

        chosen = embeddings.take_along_dim(queries[:, :, None], dim=1).flatten(0, 1)
        masks = (chosen @ features.flatten(1)).unflatten(1, features.shape[1:])
        doubts = sample_at(masks.detach(), points[:candidates]).abs_()
        uniform = torch.arange(candidates, len(points), device=points.device).expand(len(masks), -1)
        picked = torch.cat([doubts.topk(uncertain, largest=False, sorted=False).indices, uniform], dim=1)
        # Sampling again at the picked points alone is far cheaper than a gradient through every candidate.
        guesses, truth = sample_each(masks, points[picked]), truth[regions.flatten()].gather(1, picked)

        cross_entropy = F.binary_cross_entropy_with_logits(guesses, truth, reduction="sum") / count
        shares = guesses.sigmoid()
        dice = _dice((shares * truth).sum(dim=1), shares.sum(dim=1) + truth.sum(dim=1)).sum()
        # An overflow in a query that was not matched must spoil the loss too, so that the step is skipped.
        return queries, regions, torch.stack([cross_entropy, dice]) + 0 * costs.mean()

    def _costs(self, hits: Tensor, guesses: Tensor, truth: Tensor) -> Tensor:
        """(Q, M) costs, from class probabilities (Q, M), mask logits (Q, P) and true masks (M, P)."""
        cross_entropy = (F.softplus(guesses).sum(dim=1, keepdim=True) - guesses @ truth.T) / truth.shape[1]
        shares = guesses.sigmoid()
        dice = _dice(shares @ truth.T, shares.sum(dim=1, keepdim=True) + truth.sum(dim=1))
        weights = self.match_weights
        return weights.mask * cross_entropy + weights.dice * dice - weights.classes * hits


def _dice(overlap: Tensor, total: Tensor) -> Tensor:
    return 1 - (2 * overlap + 1) / (total + 1)


def _assign(costs: Tensor) -> tuple[Tensor, Tensor]:
    """The cheapest one-to-one pairing in each of the (S, Q, M) matrices: queries and regions, (S, min(Q, M))."""
    from scipy.optimize import linear_sum_assignment

    stages = costs.nan_to_num(0, 0, 0).cpu().numpy()
    pairs = torch.tensor([[side.tolist() for side in linear_sum_assignment(stage)] for stage in stages])
    pairs = pairs.to(costs.device)
    return pairs[:, 0], pairs[:, 1]


def _class_loss(logits: Tensor, wanted: Tensor, weights: Tensor) -> Tensor:
    """The weighted mean cross-entropy of each stage, summed. Queries whose `wanted` (S, N, Q) is -1 take no part."""
    total = F.cross_entropy(logits.flatten(0, 2), wanted.flatten(), weights, ignore_index=-1, reduction="none")
    counted = (weights[wanted] * (wanted >= 0)).sum(dim=(1, 2))
    return (total.view(len(wanted), -1).sum(dim=1) / counted.clamp(min=1e-6)).sum()
