"""The base class of heads that classify each pixel, and their cross-entropy and Dice losses."""

from abc import abstractmethod

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from anysize.models.layers import resize_like
from anysize.models.parts import Head
from anysize.models.settings import LossSettings
from anysize.ops.fields import Field, ProjectedField, ResizedField, StoredField
from anysize.structures import IGNORE


class DenseHead(Head):
    """A head that ends in a 1x1 classifier. A subclass implements `embed`, and inherits the losses and the scores.

    `bias` is the logit that every pixel starts with. `large_init` starts the classifier's weights far from zero. From
    near zero, the first steps can make every channel vote for the commonest class, and since the channels are
    non-negative after a ReLU, another class then stays below one half until its bias has caught up.
    """

    stride: int
    """The stride of `embed`'s output. Only the heads that serve keypoints need to set it."""

    def __init__(
        self,
        width: int,
        classes: int,
        *,
        dropout: float = 0.0,
        align_corners: bool = False,
        loss_weight: float = 1.0,
        bias: float = 0.0,
        large_init: bool = False,
    ) -> None:
        super().__init__()
        self.dropout = nn.Dropout2d(dropout)
        self.classifier = nn.Conv2d(width, classes, 1)
        nn.init.normal_(self.classifier.weight, std=1.2 / width**0.5 if large_init else 0.01)
        nn.init.constant_(self.classifier.get_parameter("bias"), bias)
        self.align_corners = align_corners
        self.loss_weight = loss_weight

    @abstractmethod
    def embed(self, features: list[Tensor], images: Tensor) -> Tensor:
        """Return the classifier's input (N, width, h, w), which may have any stride."""

    def forward(self, features: list[Tensor], images: Tensor) -> Tensor:
        """Return logits (N, K, h, w) at the stride of `embed`."""
        return self.classifier(self.dropout(self.embed(features, images)))

    def fields(self, features: list[Tensor], images: Tensor) -> list[Field]:
        coarse: list[Field]
        if self.classifier.out_channels > self.classifier.in_channels:
            # With more classes than channels, the embedding takes less memory than the logits.
            weight, bias = self.classifier.weight.flatten(1), self.classifier.get_parameter("bias")
            coarse = [ProjectedField(StoredField(planes), weight, bias) for planes in self.embed(features, images)]
        else:
            coarse = [StoredField(logits) for logits in self(features, images).contiguous()]
        return [ResizedField(field, (images.shape[2], images.shape[3]), self.align_corners) for field in coarse]

    def losses(
        self, features: list[Tensor], images: Tensor, labels: Tensor, settings: LossSettings
    ) -> dict[str, Tensor]:
        logits = self(features, images).float()
        if settings.reduced and logits.shape[2:] != labels.shape[1:]:
            losses = cell_losses(logits, labels, settings)
        else:
            losses = pixel_losses(resize_like(logits, labels, self.align_corners), labels, settings)
        return {name: self.loss_weight * loss for name, loss in losses.items()}


def pixel_losses(logits: Tensor, labels: Tensor, settings: LossSettings) -> dict[str, Tensor]:
    """Return cross-entropy and Dice of logits (N, K, H, W) against labels (N, H, W), or zeros if all are IGNORE."""
    log_probabilities = F.log_softmax(logits.float(), dim=1)
    labelled = labels != IGNORE
    targets = labels.clamp(min=0)
    log_likelihood = log_probabilities.gather(1, targets[:, None])[:, 0]
    weights = labelled.float()
    if settings.class_weights is not None:
        weights = weights * log_likelihood.new_tensor(settings.class_weights)[targets]
    total = weights.sum().clamp(min=1e-6) if settings.average == "labelled" else labels.numel()
    losses = {"cross_entropy": settings.cross_entropy * -(log_likelihood * weights).sum() / total}
    if settings.dice:
        zeros = log_likelihood.new_zeros(logits.shape[1])
        overlap = zeros.scatter_add(0, targets.flatten(), (log_likelihood.exp() * labelled).flatten())
        truth = zeros.scatter_add(0, targets.flatten(), labelled.flatten().float())
        predicted = (log_probabilities.exp() * labelled[:, None]).sum(dim=(0, 2, 3))
        losses["dice"] = settings.dice * _mean_dice(overlap, predicted, truth)
    return losses


def cell_losses(logits: Tensor, labels: Tensor, settings: LossSettings) -> dict[str, Tensor]:
    """Return `pixel_losses` for coarse logits (N, K, h, w), as if they were enlarged by nearest neighbour."""
    count, classes, height, width = logits.shape
    rows, columns = (
        torch.arange(full, device=labels.device) * side // full
        for full, side in zip(labels.shape[1:], (height, width), strict=True)
    )
    cells = (torch.arange(count, device=labels.device)[:, None, None] * height + rows[:, None]) * width + columns
    # Count the pixels of each class in each cell. IGNORE goes to an extra bin, which is then dropped.
    bins = cells * (classes + 1) + labels.masked_fill(labels == IGNORE, classes)
    histogram = torch.bincount(bins.flatten(), minlength=count * height * width * (classes + 1))
    pixels = histogram.view(-1, classes + 1)[:, :classes].float()
    log_probabilities = logits.float().permute(0, 2, 3, 1).reshape(-1, classes).log_softmax(1)
    weights = pixels if settings.class_weights is None else pixels * pixels.new_tensor(settings.class_weights)
    total = weights.sum().clamp(min=1e-6) if settings.average == "labelled" else labels.numel()
    losses = {"cross_entropy": settings.cross_entropy * -(log_probabilities * weights).sum() / total}
    if settings.dice:
        probabilities = log_probabilities.exp()
        predicted = (probabilities * pixels.sum(1, keepdim=True)).sum(0)
        losses["dice"] = settings.dice * _mean_dice((probabilities * pixels).sum(0), predicted, pixels.sum(0))
    return losses


def _mean_dice(overlap: Tensor, predicted: Tensor, truth: Tensor) -> Tensor:
    """Return one minus soft Dice, from each class's sums (K,) over the batch, averaged over the classes present."""
    present = truth > 0
    dice = (2 * overlap + 1) / (predicted + truth + 1)
    return torch.sum((1 - dice) * present) / present.sum().clamp(min=1)
