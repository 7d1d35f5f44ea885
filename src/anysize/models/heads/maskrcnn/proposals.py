"""The region proposal network (Ren et al., 2015)."""

import math
from collections.abc import Sequence
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import nms

from anysize.geometry import Size
from anysize.models.heads.maskrcnn import boxes as box
from anysize.models.targets import InstanceTargets

_CELLS_PER_ANCHOR = 8
_OBJECT_IOU, _BACKGROUND_IOU, _DUPLICATE_IOU = 0.7, 0.3, 0.7
_TAUGHT_ANCHORS = 256
_CANDIDATES_PER_PROPOSAL = 3
_COARSER_LEVELS = 4


class AnchorScores(NamedTuple):
    anchors: Tensor
    """(A, 4)."""
    logits: Tensor
    """(N, A) float32: whether an object is there."""
    deltas: Tensor
    """(N, A, 4) float32."""


class ProposalNetwork(nn.Module):
    """Anchors of each size and ratio (height over width) lie on every cell of one level.

    That is the level with the stride nearest to the size's entry in `anchor_strides`, or else to an eighth of the
    size. Levels beyond the pyramid's are pooled from its coarsest.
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
        self.strides = [*strides, *(strides[-1] << step for step in range(1, _COARSER_LEVELS + 1))]
        self.shapes: dict[int, list[tuple[float, float]]] = {}
        """For each level with anchors, their (width, height)."""
        for size, wanted in zip(sizes, anchor_strides or [size / _CELLS_PER_ANCHOR for size in sizes], strict=True):
            distances = [abs(math.log(stride / wanted)) for stride in self.strides]
            shapes = self.shapes.setdefault(distances.index(min(distances)), [])
            shapes += [(size / math.sqrt(ratio), size * math.sqrt(ratio)) for ratio in ratios]
        self.conv = nn.Conv2d(width, width, 3, padding=1)
        # Levels with equally many anchors share a predictor, as all do in the published network.
        counts = sorted({len(shapes) for shapes in self.shapes.values()})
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
            halves = centres.new_tensor(shapes) / 2
            anchors.append(torch.cat([centres - halves, centres + halves], dim=3).view(-1, 4))
        joined = torch.cat(outputs, dim=1).float()
        return AnchorScores(torch.cat(anchors), joined[:, :, 0], joined[:, :, 1:])


@torch.no_grad()
def propose(scores: AnchorScores, size: Size, most: int, factor: int = 1) -> list[Tensor]:
    """For each image, up to `factor` times `most` distinct boxes (P, 4), the likeliest first."""
    proposals = []
    for logits, deltas in zip(scores.logits, scores.deltas, strict=True):
        # The many anchors on a few clear objects must not crowd out all others, however few proposals are wanted.
        best = _highest(logits, factor * cast(int, torch.sym_max(_CANDIDATES_PER_PROPOSAL * most, 1000)))
        boxes = box.clipped(box.moved(scores.anchors[best], deltas[best]), size)
        kept = box.has_extent(boxes)
        proposals.append(boxes[kept][nms(boxes[kept], logits[best][kept], _DUPLICATE_IOU)[: factor * most]])
    return proposals


def _highest(logits: Tensor, count: int) -> Tensor:
    """The indices of up to `count` highest. Of equals, as on flat ground, the first: that is ONNX's rule."""
    if torch.compiler.is_exporting():
        return logits.topk(torch.sym_min(count, logits.shape[0])).indices
    return logits.argsort(descending=True, stable=True)[:count]


def proposal_losses(scores: AnchorScores, targets: Sequence[InstanceTargets]) -> dict[str, Tensor]:
    logits, labels, deltas, wanted = [], [], [], []
    for index, target in enumerate(targets):
        overlap, nearest, is_best = box.match(scores.anchors, target.boxes)
        on_object = is_best | (overlap >= _OBJECT_IOU)
        on_background = ~on_object & (overlap < _BACKGROUND_IOU) & box.is_labelled(scores.anchors, target.valid)
        positives = box.draw(on_object, _TAUGHT_ANCHORS // 2)
        taught = torch.cat([positives, box.draw(on_background, _TAUGHT_ANCHORS - len(positives))])
        logits.append(scores.logits[index, taught])
        labels.append(on_object[taught].float())
        deltas.append(scores.deltas[index, positives])
        wanted.append(box.deltas_between(scores.anchors[positives], target.boxes[nearest[positives]]))
    count = sum(map(len, logits))
    objectness = F.binary_cross_entropy_with_logits(torch.cat(logits), torch.cat(labels), reduction="sum")
    return {
        "objectness": objectness / max(count, 1),
        "proposal_box": box.box_loss(torch.cat(deltas), torch.cat(wanted), count),
    }
