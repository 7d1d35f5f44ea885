"""Mask R-CNN's first stage: the proposal network (Ren et al., 2015)."""

import math
from collections.abc import Sequence
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from anysize.geometry import Size
from anysize.models.heads.maskrcnn.boxes import (
    apply_deltas,
    box_loss,
    clip_boxes,
    encode_deltas,
    is_labelled,
    is_nonempty,
    match_boxes,
    sample_balanced,
)
from anysize.models.targets import InstanceTargets
from anysize.ops.devices import find_true_indices, make_constant
from anysize.ops.nms import nms

_EXTRA_LEVELS = 4  # Anchors can use this many pooled levels above the pyramid's coarsest.
_CELLS_PER_ANCHOR = 8  # The default anchor size, in cells of its level.
_POSITIVE_IOU, _NEGATIVE_IOU, _NMS_IOU = 0.7, 0.3, 0.7
_ANCHORS_PER_IMAGE = 256  # The loss samples this many, of which at most half are positive.
_CANDIDATES_PER_PROPOSAL = 3  # Non-maximum suppression starts from this many boxes for each that it may keep.
_MIN_CANDIDATES = 1000  # So that the many anchors on a few high-scoring objects do not exclude all other objects.


class AnchorScores(NamedTuple):
    anchors: Tensor
    """(A, 4)."""
    logits: Tensor
    """(N, A) float32 objectness."""
    deltas: Tensor
    """(N, A, 4) float32."""


class ProposalNetwork(nn.Module):
    """Scores and refines anchors. All aspect ratios (height / width) of one size use the same pyramid level.

    That is the level whose stride is matched to the size's entry in `anchor_strides`, or by default to an eighth of
    the size. Levels beyond the pyramid's are pooled from its coarsest.
    """

    def __init__(
        self,
        width: int,
        strides: Sequence[int],
        sizes: Sequence[float],
        ratios: Sequence[float],
        anchor_strides: Sequence[float] | None,
    ) -> None:
        super().__init__()
        if anchor_strides is not None and len(anchor_strides) != len(sizes):
            raise ValueError(f"anchor_strides has {len(anchor_strides)} entries for {len(sizes)} anchor_sizes")
        self.strides = [*strides, *(strides[-1] << step for step in range(1, _EXTRA_LEVELS + 1))]
        self.shapes: dict[int, list[tuple[float, float]]] = {}
        """The (width, height) of the anchors on each level that has any."""
        anchor_strides = anchor_strides or [size / _CELLS_PER_ANCHOR for size in sizes]
        for size, anchor_stride in zip(sizes, anchor_strides, strict=True):
            distances = [abs(math.log(stride / anchor_stride)) for stride in self.strides]
            shapes = self.shapes.setdefault(distances.index(min(distances)), [])
            shapes += [(size / math.sqrt(ratio), size * math.sqrt(ratio)) for ratio in ratios]
        self.conv = nn.Conv2d(width, width, 3, padding=1)
        # Levels with equally many anchors share a predictor, as all do in the published network.
        counts = sorted({len(shapes) for shapes in self.shapes.values()})
        # Each anchor has five outputs: an objectness logit and four deltas.
        self.predictors = nn.ModuleDict({str(count): nn.Conv2d(width, 5 * count, 1) for count in counts})
        for name, parameter in self.named_parameters():
            nn.init.normal_(parameter, std=0.01 if name.endswith("weight") else 0)

    def forward(self, maps: list[Tensor]) -> AnchorScores:
        maps = list(maps)
        while len(maps) <= max(self.shapes):
            maps.append(F.max_pool2d(maps[-1], 2, ceil_mode=True))
        anchors, outputs = [], []
        for level, shapes in self.shapes.items():
            output = self.predictors[str(len(shapes))](self.conv(maps[level]).relu_())
            outputs.append(output.permute(0, 2, 3, 1).reshape(len(output), -1, 5))
            rows, columns = (torch.arange(side, device=output.device) + 0.5 for side in output.shape[2:])
            centres = torch.stack(torch.meshgrid(columns, rows, indexing="xy"), dim=2)[:, :, None] * self.strides[level]
            halves = make_constant(shapes, centres) / 2
            anchors.append(torch.cat([centres - halves, centres + halves], dim=3).view(-1, 4))
        joined = torch.cat(outputs, dim=1).float()
        return AnchorScores(torch.cat(anchors), joined[:, :, 0], joined[:, :, 1:])


@torch.no_grad()
def propose(scores: AnchorScores, size: Size, count: int, factor: int = 1) -> list[Tensor]:
    """Return up to `factor * count` proposals (P, 4) for each image of `size`, after NMS, by descending score."""
    candidate_count = cast(int, torch.sym_max(_CANDIDATES_PER_PROPOSAL * count, _MIN_CANDIDATES))
    candidates = []
    for logits, deltas in zip(scores.logits, scores.deltas, strict=True):
        best = _top_indices(logits, factor * candidate_count)
        candidates.append((clip_boxes(apply_deltas(scores.anchors[best], deltas[best]), size), logits[best]))
    nonempty = find_true_indices([is_nonempty(boxes) for boxes, _ in candidates])
    return [
        boxes[kept][nms(boxes[kept], logits[kept], _NMS_IOU)[: factor * count]]
        for (boxes, logits), kept in zip(candidates, nonempty, strict=True)
    ]


def _top_indices(logits: Tensor, count: int) -> Tensor:
    """Return the indices of the `count` highest logits. Ties, common in flat areas, go to the first, as in ONNX."""
    if torch.compiler.is_exporting():
        return logits.topk(torch.sym_min(count, logits.shape[0])).indices
    return logits.argsort(descending=True, stable=True)[:count]


def proposal_losses(scores: AnchorScores, targets: Sequence[InstanceTargets]) -> dict[str, Tensor]:
    """Return the objectness and box losses. Anchors that mostly cover unlabelled pixels are never negatives."""
    is_positive, is_negative, matches = [], [], []
    for target in targets:
        iou, matched, is_best = match_boxes(scores.anchors, target.boxes)
        is_positive.append(is_best | (iou >= _POSITIVE_IOU))
        is_negative.append(~is_positive[-1] & (iou < _NEGATIVE_IOU) & is_labelled(scores.anchors, target.valid))
        matches.append(matched)
    logits, labels, deltas, true_deltas = [], [], [], []
    samples = sample_balanced(is_positive, is_negative, _ANCHORS_PER_IMAGE, _ANCHORS_PER_IMAGE // 2)
    for index, (positives, negatives) in enumerate(samples):
        sampled = torch.cat([positives, negatives])
        logits.append(scores.logits[index, sampled])
        labels.append(is_positive[index][sampled].float())
        deltas.append(scores.deltas[index, positives])
        true_deltas.append(encode_deltas(scores.anchors[positives], targets[index].boxes[matches[index][positives]]))
    count = sum(map(len, logits))
    objectness = F.binary_cross_entropy_with_logits(torch.cat(logits), torch.cat(labels), reduction="sum")
    return {
        "objectness": objectness / max(count, 1),
        "proposal_box": box_loss(torch.cat(deltas), torch.cat(true_deltas), count),
    }
