"""The base class of heads that classify each pixel, and their cross-entropy and Dice losses."""

from abc import abstractmethod

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from anysize.models.layers import resize_like
from anysize.models.parts import Head
from anysize.models.settings import LossSettings
from anysize.ops.devices import make_constant
from anysize.ops.fields import Field, ProjectedField, ResizedField, StoredField
from anysize.structures import IGNORE


class DenseHead(Head):
    """A head that ends in a 1x1 classifier. A subclass implements `embed`, and inherits the losses and the scores.

    `bias` is the classifier's initial bias. `large_init` uses larger initial weights, so that early training does not
    collapse to the majority class.
    """

    stride: int
    """The stride of `embed`'s output. Only the heads that support keypoints need to set it."""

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
        """Return each image's logits as a field that is upsampled to (H, W) one window at a time."""
        coarse: list[Field]
        if self.classifier.out_channels > self.classifier.in_channels:
            # With more classes than channels, the embedding uses less memory than the logits.
            weight, bias = self.classifier.weight.flatten(1), self.classifier.get_parameter("bias")
            embeddings = self.embed(features, images)
            coarse = [ProjectedField(StoredField(embedding), weight, bias) for embedding in embeddings]
        else:
            coarse = [StoredField(logits) for logits in self(features, images).contiguous()]
        return [ResizedField(field, (images.shape[2], images.shape[3]), self.align_corners) for field in coarse]

    def dry_run(self, features: list[Tensor], images: Tensor, settings: LossSettings) -> list[Tensor]:
        return list(self.losses(features, images, images[:, 0].new_zeros(images[:, 0].shape), settings).values())

    def losses(
        self, features: list[Tensor], images: Tensor, labels: Tensor, settings: LossSettings
    ) -> dict[str, Tensor]:
        logits, labels = self(features, images).float(), labels.long()
        if settings.reduced and logits.shape[2:] != labels.shape[1:]:
            losses = low_resolution_losses(logits, labels, settings)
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
        weights = weights * make_constant(settings.class_weights, log_likelihood)[targets]
    total = weights.sum().clamp(min=1e-6) if settings.average == "labelled" else labels.numel()
    losses = {"cross_entropy": settings.cross_entropy * -(log_likelihood * weights).sum() / total}
    if settings.dice:
        zeros = log_likelihood.new_zeros(logits.shape[1])
        overlap = zeros.scatter_add(0, targets.flatten(), (log_likelihood.exp() * labelled).flatten())
        truth = zeros.scatter_add(0, targets.flatten(), labelled.flatten().float())
        predicted = (log_probabilities.exp() * labelled[:, None]).sum(dim=(0, 2, 3))
        losses["dice"] = settings.dice * _dice_loss(overlap, predicted, truth)
    return losses


def low_resolution_losses(logits: Tensor, labels: Tensor, settings: LossSettings) -> dict[str, Tensor]:
    """Return `pixel_losses` for coarse logits (N, K, h, w), as if they had nearest-neighbour upsampling."""
    batch, classes, height, width = logits.shape
    label_height, label_width = labels.shape[1:]
    # Find the flat index (N, H, W) of the logit cell that covers each label pixel.
    image_indices = torch.arange(batch, device=labels.device)
    rows = torch.arange(label_height, device=labels.device) * height // label_height
    columns = torch.arange(label_width, device=labels.device) * width // label_width
    cells = (image_indices[:, None, None] * height + rows[:, None]) * width + columns
    # Count the pixels of each class in each cell. IGNORE goes to an extra bin, which is then dropped.
    bins = cells * (classes + 1) + labels.masked_fill(labels == IGNORE, classes)
    # `bincount` would cause a host sync.
    histogram = logits.new_zeros(batch * height * width * (classes + 1), dtype=torch.float32)
    histogram.scatter_add_(0, bins.flatten(), histogram.new_ones(()).expand(bins.numel()))
    counts = histogram.view(-1, classes + 1)[:, :classes]
    log_probabilities = logits.float().permute(0, 2, 3, 1).reshape(-1, classes).log_softmax(1)
    weights = counts if settings.class_weights is None else counts * make_constant(settings.class_weights, counts)
    total = weights.sum().clamp(min=1e-6) if settings.average == "labelled" else labels.numel()
    losses = {"cross_entropy": settings.cross_entropy * -(log_probabilities * weights).sum() / total}
    if settings.dice:
        probabilities = log_probabilities.exp()
        predicted = (probabilities * counts.sum(1, keepdim=True)).sum(0)
        losses["dice"] = settings.dice * _dice_loss((probabilities * counts).sum(0), predicted, counts.sum(0))
    return losses


def _dice_loss(overlap: Tensor, predicted: Tensor, truth: Tensor) -> Tensor:
    """Return one minus soft Dice, from each class's sums (K,) over the batch, averaged over the classes present."""
    present = truth > 0
    dice = (2 * overlap + 1) / (predicted + truth + 1)
    return torch.sum((1 - dice) * present) / present.sum().clamp(min=1)
