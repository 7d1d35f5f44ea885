"""Losses of heads that give logits for each pixel."""

import torch
import torch.nn.functional as F
from torch import Tensor

from anysize.models.settings import LossSettings
from anysize.structures import IGNORE


def pixel_losses(logits: Tensor, labels: Tensor, settings: LossSettings) -> dict[str, Tensor]:
    """Cross-entropy and Dice of logits (N, K, H, W) against labels (N, H, W). Both are 0 if all is IGNORE."""
    log_probabilities = F.log_softmax(logits.float(), dim=1)
    labelled = labels != IGNORE
    targets = labels.clamp(min=0)
    log_hits = log_probabilities.gather(1, targets[:, None])[:, 0]
    weights = labelled.float()
    if settings.class_weights is not None:
        weights = weights * log_hits.new_tensor(settings.class_weights)[targets]
    total = weights.sum().clamp(min=1e-6) if settings.average == "labelled" else labels.numel()
    losses = {"cross_entropy": settings.cross_entropy * -(log_hits * weights).sum() / total}
    if settings.dice:
        losses["dice"] = settings.dice * _dice(log_probabilities, log_hits, targets, labelled)
    return losses


def cell_losses(logits: Tensor, labels: Tensor, settings: LossSettings) -> dict[str, Tensor]:
    """`pixel_losses` of logits (N, K, h, w) that are coarser than the labels: each pixel takes its cell's."""
    count, classes, height, width = logits.shape
    rows, columns = (
        torch.arange(full, device=labels.device) * side // full
        for full, side in zip(labels.shape[1:], (height, width), strict=True)
    )
    cells = (torch.arange(count, device=labels.device)[:, None, None] * height + rows[:, None]) * width + columns
    slots = cells * (classes + 1) + labels.masked_fill(labels == IGNORE, classes)
    tally = torch.bincount(slots.flatten(), minlength=count * height * width * (classes + 1))
    pixels = tally.view(-1, classes + 1)[:, :classes].float()
    log_probabilities = logits.float().permute(0, 2, 3, 1).reshape(-1, classes).log_softmax(1)
    weights = pixels if settings.class_weights is None else pixels * pixels.new_tensor(settings.class_weights)
    total = weights.sum().clamp(min=1e-6) if settings.average == "labelled" else labels.numel()
    losses = {"cross_entropy": settings.cross_entropy * -(log_probabilities * weights).sum() / total}
    if settings.dice:
        probabilities = log_probabilities.exp()
        predicted = (probabilities * pixels.sum(1, keepdim=True)).sum(0)
        losses["dice"] = settings.dice * _mean_dice((probabilities * pixels).sum(0), predicted, pixels.sum(0))
    return losses


def _dice(log_probabilities: Tensor, log_hits: Tensor, targets: Tensor, labelled: Tensor) -> Tensor:
    zeros = log_hits.new_zeros(log_probabilities.shape[1])
    overlap = zeros.scatter_add(0, targets.flatten(), (log_hits.exp() * labelled).flatten())
    truth = zeros.scatter_add(0, targets.flatten(), labelled.flatten().float())
    predicted = (log_probabilities.exp() * labelled[:, None]).sum(dim=(0, 2, 3))
    return _mean_dice(overlap, predicted, truth)


def _mean_dice(overlap: Tensor, predicted: Tensor, truth: Tensor) -> Tensor:
    """One minus soft Dice, from each class's sums over the batch, averaged over the classes that it holds."""
    present = truth > 0
    dice = (2 * overlap + 1) / (predicted + truth + 1)
    return torch.sum((1 - dice) * present) / present.sum().clamp(min=1)
