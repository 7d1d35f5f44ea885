"""The mask branch. A mask is a square grid of cells that tile a box, in pooling, targets and pasting alike."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from anysize.geometry import Size
from anysize.models.heads.maskrcnn.pyramid import conv
from anysize.models.targets import InstanceTargets
from anysize.ops.roi_align import compute_bin_centres
from anysize.structures.masks import CroppedMask
from anysize.structures.objects import Objects


class MaskBranch(nn.Module):
    """Pooled regions (R, C, S, S) and their classes (R,) to float32 logits (R, 2S, 2S).

    To tell the object in the middle from a neighbour that reaches into its box, each cell is given its place,
    and the inner convolutions are dilated so that they see across the region.
    """

    def __init__(self, inputs: int, width: int, convs: int, classes: int, per_class: bool, norms: bool) -> None:
        super().__init__()
        self.places = nn.Linear(4, inputs, bias=False)
        self.hidden = nn.Sequential()
        for index in range(convs):
            dilation = 2 if 0 < index < convs - 1 else 1
            self.hidden.extend([*conv(width if index else inputs, width, 3, norms, dilation), nn.ReLU(inplace=True)])
        self.hidden.extend([nn.ConvTranspose2d(width, width, 2, 2), nn.ReLU(inplace=True)])
        self.predictor = nn.Conv2d(width, classes if per_class else 1, 1)

    def forward(self, pooled: Tensor, classes: Tensor) -> Tensor:
        along = torch.linspace(-1, 1, pooled.shape[-1], device=pooled.device)
        grid = torch.stack(torch.meshgrid(along, along, indexing="ij"), dim=2)[None]
        places = self.places(torch.cat([grid, 2 * grid**2 - 1], dim=3)).permute(0, 3, 1, 2)
        logits = self.predictor(self.hidden(pooled + places)).float()
        return logits[:, 0] if logits.shape[1] == 1 else logits[torch.arange(logits.shape[0]), classes]


class Detections(NamedTuple):
    """R objects of one image, each mask still a grid of cells."""

    boxes: Tensor
    """(R, 4): what the masks cover, as (left, top, right, bottom) in the input's pixels."""
    classes: Tensor
    scores: Tensor
    masks: Tensor
    """(R, h, w) logits."""

    def reaching(self, least: float) -> "Detections":
        """Those whose class score is at least `least`. A mask that is unsure of itself then lowers its score."""
        kept = (self.scores >= least).nonzero()[:, 0]
        inside = (self.masks > 0).float()
        sureness = (self.masks.sigmoid() * inside).sum((1, 2)) / inside.sum((1, 2)).clamp(min=1)
        return Detections(*(column[kept] for column in self._replace(scores=self.scores * sureness)))

    def pasted(self, size: Size) -> Objects:
        pairs = zip(self.masks.cpu().numpy(), self.boxes.tolist(), strict=True)
        patches = [paste(mask, box, size) for mask, box in pairs]
        return Objects.of(patches, self.classes.cpu().numpy(), scores=self.scores.cpu().numpy())


def true_masks(
    targets: Sequence[InstanceTargets], boxes: Tensor, images: Tensor, objects: Tensor, cells: int
) -> tuple[Tensor, Tensor]:
    """For each box: its object's mask from 0 to 1, and where that is known. Both are (R, cells, cells)."""
    masks = boxes.new_zeros(len(boxes), cells, cells)
    known = torch.zeros_like(masks, dtype=torch.bool)
    for index, target in enumerate(targets):
        own = images == index
        # Four samples a cell place an edge within it, where one would only tell its side.
        x, y = compute_bin_centres(boxes[own], 2 * cells)
        fine = target.sample(objects[own], x[:, None], y[:, :, None])
        masks[own] = fine.view(-1, cells, 2, cells, 2).mean((2, 4))
        (height, width), (x, y) = target.valid.shape, compute_bin_centres(boxes[own], cells)
        x, y = x[:, None], y[:, :, None]
        inside = (x >= 0) & (x < width) & (y >= 0) & (y < height)
        known[own] = inside & target.valid[y.long().clamp(0, height - 1), x.long().clamp(0, width - 1)]
    return masks, known


def paste(logits: np.ndarray, box: Sequence[float], size: Size) -> CroppedMask | None:
    """The pixels of an input of `size` at whose centres the logits (M, M) on `box` are positive."""
    top, down = _interpolation(box[1], box[3], size[0], len(logits))
    left, across = _interpolation(box[0], box[2], size[1], len(logits))
    return CroppedMask.tight(down @ logits @ across.T > 0, top, left)


def _interpolation(start: float, end: float, length: int, cells: int) -> tuple[int, np.ndarray]:
    """The first pixel whose centre lies between `start` and `end`, and the shares (pixels, cells) for all such."""
    first, last = max(math.ceil(start - 0.5), 0), min(math.ceil(end - 0.5), length)
    positions = ((np.arange(first, last) + 0.5 - start) / (end - start) * cells - 0.5).clip(0, cells - 1)
    return first, (1 - np.abs(positions[:, None] - np.arange(cells))).clip(0).astype(np.float32)
