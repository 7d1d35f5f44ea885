"""The losses of heads that classify each pixel."""

import torch
import torch.nn.functional as F
from torch import Tensor

from anysize.models.settings import LossSettings
from anysize.ops.devices import find_true_indices, make_constant
from anysize.structures import IGNORE


def pixel_losses(logits: Tensor, labels: Tensor, settings: LossSettings) -> dict[str, Tensor]:
    """Return the loss terms of logits (N, K, H, W) against labels (N, H, W), or zeros if all are IGNORE."""
    log_probabilities = F.log_softmax(logits.float(), dim=1)
    labelled = labels != IGNORE
    targets = labels.clamp(min=0)
    log_likelihood = log_probabilities.gather(1, targets[:, None])[:, 0]
    kept = _find_hard_pixels(log_likelihood.detach(), labelled, settings) if settings.hard_pixels else labelled
    total: Tensor | int = labels.numel()
    if settings.average != "all":
        total = (kept if settings.average == "hard" else labelled).sum().clamp(min=1)

    losses = {}
    if settings.sigmoid:
        errors = _sum_binary_losses(logits, targets, kept, settings, is_focal=False)
        losses["cross_entropy"] = settings.cross_entropy * errors / total
    else:
        weights, divisor = kept.float(), total
        if settings.class_weights is not None:
            by_class = make_constant(settings.class_weights, log_likelihood)[targets]
            weights = weights * by_class
            if settings.average == "labelled":
                divisor = (by_class * labelled).sum().clamp(min=1e-6)
        losses["cross_entropy"] = settings.cross_entropy * -(log_likelihood * weights).sum() / divisor
    if settings.focal:
        losses["focal"] = settings.focal * _sum_binary_losses(logits, targets, kept, settings, is_focal=True) / total
    if settings.dice:
        overlap = _sum_by_class(log_likelihood.exp() * labelled, targets, logits.shape[1]).sum(0)
        truth = _sum_by_class(labelled.float(), targets, logits.shape[1]).sum(0)
        predicted = (log_probabilities.exp() * labelled[:, None]).sum(dim=(0, 2, 3))
        losses["dice"] = settings.dice * _dice_loss(overlap, predicted, truth, settings)
    if settings.tversky:
        losses["tversky"] = settings.tversky * _tversky_loss(log_probabilities.exp(), targets, labelled, settings)
    if settings.lovasz:
        losses["lovasz"] = settings.lovasz * _lovasz_loss(log_probabilities.exp(), labels, settings)
    return losses


def low_resolution_losses(logits: Tensor, labels: Tensor, settings: LossSettings) -> dict[str, Tensor]:
    """Return `pixel_losses` for coarse logits (N, K, h, w), as if they had nearest-neighbour upsampling.

    The settings must be plain.
    """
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
        losses["dice"] = settings.dice * _dice_loss((probabilities * counts).sum(0), predicted, counts.sum(0), settings)
    return losses


def _sum_by_class(values: Tensor, targets: Tensor, classes: int) -> Tensor:
    """Sum values (N, H, W) to (N, classes) by their targets (N, H, W).

    Each row is summed first. On a GPU, all pixels would otherwise wait for their turn to add to the same few sums.
    """
    return values.new_zeros(*values.shape[:2], classes).scatter_add(2, targets, values).sum(1)


def _find_hard_pixels(log_likelihood: Tensor, labelled: Tensor, settings: LossSettings) -> Tensor:
    """Return a mask (N, H, W) of the labelled pixels whose true class has the lowest `log_likelihood` (N, H, W)."""
    count = min(settings.hard_pixels * (len(labelled) if settings.hard_per_image else 1), labelled.numel())
    lowest = log_likelihood.masked_fill(~labelled, 1).flatten().topk(count, largest=False, sorted=False).values
    return labelled & ((log_likelihood <= lowest.max()) | (log_likelihood.exp() < settings.hard_below))


def _sum_binary_losses(
    logits: Tensor, targets: Tensor, kept: Tensor, settings: LossSettings, *, is_focal: bool
) -> Tensor:
    """Return each class's binary loss against the rest, averaged over the classes and summed over the `kept` pixels."""
    logits = logits.float()
    is_class = targets[:, None] == torch.arange(logits.shape[1], device=logits.device)[:, None, None]
    margins = torch.where(is_class, logits, -logits)
    losses = -F.logsigmoid(margins)
    if is_focal:
        alpha = make_constant(settings.focal_alpha, logits).view(-1, 1, 1)
        # A power of the error would have an infinite gradient at 0 for a gamma below 1.
        focus = (settings.focal_gamma * F.logsigmoid(-margins)).exp()
        losses = losses * torch.where(is_class, alpha, 1 - alpha) * focus
    return _weigh((losses * kept[:, None]).sum(dim=(0, 2, 3)), settings.class_weights).mean()


def _weigh(losses: Tensor, weights: tuple[float, ...] | None) -> Tensor:
    return losses if weights is None else losses * make_constant(weights, losses)


def _dice_loss(overlap: Tensor, predicted: Tensor, truth: Tensor, settings: LossSettings) -> Tensor:
    """Return one minus soft Dice, from each class's sums (K,) over the batch, averaged over the classes present."""
    present = truth > 0
    dice = (2 * overlap + 1) / (predicted + truth + 1)
    return torch.sum(_weigh(1 - dice, settings.overlap_weights) * present) / present.sum().clamp(min=1)


def _tversky_loss(probabilities: Tensor, targets: Tensor, labelled: Tensor, settings: LossSettings) -> Tensor:
    """Return one minus the Tversky index (Salehi et al., 2017), averaged over the images and all classes."""
    probabilities, classes = probabilities * labelled[:, None], probabilities.shape[1]
    hits = _sum_by_class(probabilities.gather(1, targets[:, None])[:, 0], targets, classes)
    misses = _sum_by_class(labelled.float(), targets, classes) - hits
    false_alarms, alpha = probabilities.sum(dim=(2, 3)) - hits, settings.tversky_alpha
    index = (hits + 1) / (hits + alpha * false_alarms + (1 - alpha) * misses + 1)
    return _weigh(1 - index, settings.overlap_weights).mean()


def _lovasz_loss(probabilities: Tensor, labels: Tensor, settings: LossSettings) -> Tensor:
    """Return the Lovász-softmax loss (Berman et al., 2018) of the whole batch, averaged over the classes present."""
    classes, labels = probabilities.shape[1], labels.flatten()
    labelled = labels != IGNORE
    counts = probabilities.new_zeros(classes).scatter_add(0, labels.clamp(min=0), labelled.float())
    [present] = find_true_indices([counts > 0])
    truth = labels == present[:, None]
    # Ignored pixels have no error, so they come last and add nothing.
    errors = (truth.float() - probabilities.transpose(0, 1)[present].flatten(1)).abs() * labelled
    # A pixel's weight is the IoU that is lost by it, after all pixels with larger errors are wrong.
    weights = torch.empty_like(errors)
    for row, (class_errors, is_class) in enumerate(zip(errors.detach(), truth, strict=True)):
        order = class_errors.argsort(descending=True)
        missed, added = is_class[order].cumsum(0), (~is_class[order]).cumsum(0)
        lost = (missed + added) / (missed[-1] + added)
        weights[row, order] = lost.diff(prepend=lost.new_zeros(1))
    by_class = torch.zeros_like(counts).index_add(0, present, (errors * weights).sum(1))
    return _weigh(by_class, settings.overlap_weights).sum() / max(len(present), 1)
