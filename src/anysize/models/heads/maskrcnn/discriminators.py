"""The mask and box discriminators of GAN Mask R-CNN (Le et al., 2020), at any mask size."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from anysize.models.heads.maskrcnn.head import RoiOutputs

# The weights of the input, of each trunk stage and of the top stage in the mask discriminator's feature loss.
_INPUT_WEIGHT, _TRUNK_WEIGHTS, _TOP_WEIGHT = 1, (1, 2, 2, 2), 4
_MIN_SIDE = 3  # The smallest map that a trunk stage may output.


class DiscriminatorInputs(NamedTuple):
    """The real and predicted inputs for M RoIs, each (M, C, mask_size, mask_size).

    The features are detached, so the network can reduce their difference only by predicting better masks and boxes.
    """

    true_masks: Tensor
    masks: Tensor
    """An RoI's features, multiplied by its true or its predicted mask."""
    true_boxes: Tensor
    boxes: Tensor
    """The finest feature map, pooled on the true or the predicted box. Gradients pass through the coordinates."""

    @classmethod
    def of(cls, rois: RoiOutputs, max_rois: int) -> "DiscriminatorInputs":
        """Make the inputs for at most `max_rois` RoIs, spread evenly over the batch."""
        count, size = rois.logits.shape[:2]
        kept = min(count, max_rois)
        chosen = torch.arange(kept, device=rois.logits.device) * count // max(kept, 1)
        batch_indices, finest = rois.batch_indices[chosen], rois.pooler.detach(1)
        features = rois.pooler.detach()(rois.mask_boxes[chosen], batch_indices, size) * rois.supervised[chosen, None]
        return cls(
            features * rois.true_masks[chosen, None],
            features * rois.logits[chosen, None].sigmoid(),
            finest(rois.true_boxes[chosen], batch_indices, size),
            finest(rois.boxes[chosen], batch_indices, size),
        )

    def detach(self) -> "DiscriminatorInputs":
        return DiscriminatorInputs(*(tensor.detach() for tensor in self))


def _make_stage(conv: nn.Conv2d, *, norm: bool) -> nn.Sequential:
    nn.init.normal_(conv.weight, std=math.sqrt(2 / conv.weight[:, 0].numel()))
    if not norm:
        return nn.Sequential(conv, nn.LeakyReLU(0.2))
    # Discriminators run only in training, so they keep no running statistics.
    return nn.Sequential(conv, nn.BatchNorm2d(conv.out_channels, track_running_stats=False), nn.LeakyReLU(0.2))


def _make_trunk(channels: int, side: int, width: int) -> tuple[list[nn.Sequential], int, int]:
    """Return up to four stride-2 stages that leave at least 3x3 cells, and their output's channels and side."""
    stages: list[nn.Sequential] = []
    while len(stages) < len(_TRUNK_WEIGHTS) and side // 2 >= _MIN_SIDE:
        outputs = width << len(stages)
        stages.append(_make_stage(nn.Conv2d(channels, outputs, 4, 2, 1, bias=False), norm=bool(stages)))
        channels, side = outputs, side // 2
    return stages, channels, side


class MaskDiscriminator(nn.Module):
    """Returns the multi-scale feature loss: the mean distance between its activations on real and predicted masks."""

    def __init__(self, channels: int, side: int, width: int) -> None:
        super().__init__()
        trunk, channels, _ = _make_trunk(channels, side, width)
        top = _make_stage(nn.Conv2d(channels, 2 * channels, 2, bias=False), norm=True)
        self.stages = nn.ModuleList([*trunk, top])
        self.weights = (*_TRUNK_WEIGHTS[: len(trunk)], _TOP_WEIGHT)

    def forward(self, real: Tensor, fake: Tensor) -> Tensor:
        total, count = _INPUT_WEIGHT * (real - fake).abs().sum(), real.numel()
        for stage, weight in zip(self.stages, self.weights, strict=True):
            real, fake = stage(real), stage(fake)
            total, count = total + weight * (real.float() - fake.float()).abs().sum(), count + real.numel()
        return total / count


class BoxDiscriminator(nn.Module):
    """Classifies pooled boxes as real or predicted, and returns the cross-entropy against the label `real`."""

    def __init__(self, channels: int, side: int, width: int) -> None:
        super().__init__()
        trunk, channels, side = _make_trunk(channels, side, width)
        self.stages = nn.Sequential(*trunk, nn.Conv2d(channels, 1, side))

    def forward(self, pooled: Tensor, *, real: bool) -> Tensor:
        logits = self.stages(pooled).float()
        return F.binary_cross_entropy_with_logits(logits, torch.full_like(logits, real))


class Discriminators(nn.Module):
    """Both discriminators, for inputs (M, channels, side, side). If M is 0, every loss is a constant zero."""

    def __init__(self, channels: int, side: int, width: int, mask_weight: float, box_weight: float) -> None:
        super().__init__()
        self.mask, self.box = MaskDiscriminator(channels, side, width), BoxDiscriminator(channels, side, width)
        self.mask_weight, self.box_weight = mask_weight, box_weight

    def generator_losses(self, inputs: DiscriminatorInputs) -> dict[str, Tensor]:
        """Return the adversarial losses that Mask R-CNN minimises in addition to its usual ones."""
        mask = box = inputs.masks.new_zeros(())
        if len(inputs.masks):
            mask, box = self.mask(inputs.true_masks, inputs.masks), self.box(inputs.boxes, real=True)
        return {"adversarial_mask": self.mask_weight * mask, "adversarial_box": self.box_weight * box}

    def discriminator_losses(self, inputs: DiscriminatorInputs) -> dict[str, Tensor]:
        """Return the losses that the discriminators minimise, given detached inputs."""
        mask = box = inputs.masks.new_zeros(())
        if len(inputs.masks):
            mask = -self.mask(inputs.true_masks, inputs.masks)
            box = self.box(inputs.true_boxes, real=True) + self.box(inputs.boxes, real=False)
        return {"mask": self.mask_weight * mask, "box": self.box_weight * box}
