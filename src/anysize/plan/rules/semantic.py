"""Rules for semantic masks, which follow from the widths, areas and positions of the classes."""

import math

import numpy as np

from anysize.data.dataset import Dataset
from anysize.formats.masks.names import split_words
from anysize.geometry import Transform, round_up
from anysize.models.registry import HEADS
from anysize.plan.rules.base import Choice, Choices, ComputeBudget, Draft, Level, TaskRules, TrainingSetup
from anysize.plan.rules.general import (
    CLIP_SPIKES,
    SHORT_RUN_BETAS,
    UNMEASURED,
    find_foundation_obstacle,
    get_median_short_side,
)
from anysize.plan.rules.symmetry import disable_confusing_transforms
from anysize.structures import Labels

_MIN_RESOLVABLE_WIDTH = 3
"""A full-resolution decoder can just resolve a shape that is this many pixels wide."""
_THIN_WIDTH = 12
"""A head at stride 4 loses much of the outline of a narrower shape."""
_SAFE_WIDTH = 32
"""Downscaling the narrowest class to this width loses no useful detail."""
_MIN_IMAGE_SIDE = 512
_MIN_PHOTOGRAPHS = 40
_RARE_FOREGROUND_SHARE, _MANY_EMPTY_SHARE = 0.02, 0.25
_MIN_EXPOSURE_RATIO, _MAX_GAIN = 1.5, 2.0
_LITTLE_DATA_PIXELS = 12e6
"""This is about 50,000 transformer patches. The neck has more weights than that, so it would overfit."""


def _get_class_widths(dataset: Dataset) -> np.ndarray:
    widths = dataset.survey.class_widths
    return widths[np.isfinite(widths) & (widths > 0)]


def _are_mostly_thin(widths: np.ndarray) -> bool:
    return len(widths) > 0 and (widths < _THIN_WIDTH).mean() >= 0.5


def choose_scale(dataset: Dataset, budget: ComputeBudget) -> Choice:
    widths, side = _get_class_widths(dataset), get_median_short_side(dataset)
    narrowest = widths.min() if len(widths) else 0
    is_resolvable_at_half = narrowest >= 2 * _MIN_RESOLVABLE_WIDTH
    if budget.is_small and _are_mostly_thin(widths) and is_resolvable_at_half and side >= 4 * _MIN_IMAGE_SIDE:
        return Choice(0.5, f"A short run then covers more area, and {narrowest:.0f}-pixel shapes stay visible.")
    max_reduction = min(narrowest / _SAFE_WIDTH, side / _MIN_IMAGE_SIDE)
    if max_reduction < 2:
        return Choice(1.0, "A smaller size would lose detail.")
    reason = f"The images are large, and the narrowest class is about {narrowest:.0f} pixels wide."
    return Choice(0.5 ** math.floor(math.log2(max_reduction)), reason)


def choose_model(draft: Draft, dataset: Dataset, scale: float, budget: ComputeBudget, allow_large: bool) -> Choice:
    widths = _get_class_widths(dataset) * scale
    if _are_mostly_thin(widths):
        thin = f"{(widths < _THIN_WIDTH).sum()} of {len(widths)} classes are under {_THIN_WIDTH} pixels wide"
        reason = f"{thin}, so the network must keep full resolution."
        if allow_large and budget.is_large:
            return Choice("unet-resnet50", f"{reason} {UNMEASURED}")
        return Choice("unet", reason)
    wide = f"Most classes are over {_THIN_WIDTH} pixels wide"
    if dataset.is_sparse and not len(widths):
        wide = "The classes are marked only by scribbles"
    if (obstacle := find_foundation_obstacle(dataset, scale)) or not allow_large:
        return Choice("fpn", f"{obstacle or wide}, so a convolutional network with a light head is fine-tuned.")
    if budget.is_large:
        return Choice("mask2former-dinov2-b", f"The strongest published kind of model fits this budget. {UNMEASURED}")
    if budget.is_medium_or_large:
        return Choice("linear", f"{wide}, and there is time to fine-tune a foundation model. {UNMEASURED}")
    return Choice("linear", f"{wide}, and a foundation model's features separate them with little training.")


def _find_one_sided_class(dataset: Dataset, axis: int) -> str | None:
    """Return the name of a class that is nearly always on the same side of the image along `axis`, if any does."""
    for index, name in enumerate(dataset.schema.names):
        records = [record for record in dataset.splits["train"] if len(record.class_locations.get(index, ()))]
        if len(records) < 4:
            continue
        locations = [record.class_locations[index] for record in records]
        lengths = np.fromiter(map(len, locations), np.intp)
        sums = np.add.reduceat(np.concatenate(locations)[:, axis], lengths.cumsum() - lengths, dtype=np.float64)
        offsets = sums / lengths / [record.size[axis] for record in records] - 0.5
        is_on_usual_side = offsets * offsets.mean() > 0
        if abs(offsets.mean()) > 0.2 and is_on_usual_side.mean() > 0.9:
            return name
    return None


def choose_horizontal_flip(dataset: Dataset) -> Choice:
    """Flip unless a class is named left or right, or is always on one side of the image."""
    named = (name for name in dataset.schema.names if {"left", "right"}.intersection(split_words(name)))
    if one_sided := next(named, None) or _find_one_sided_class(dataset, axis=1):
        return Choice(0.0, f"Horizontal flips are off, because '{one_sided}' belongs to one side of the image.")
    return Choice(0.5, "Every class appears on both sides of the image, so horizontal flips are safe.")


def _choose_flips(draft: Draft, dataset: Dataset) -> Choices:
    choices = {"augment.flip": choose_horizontal_flip(dataset)}
    images = dataset.survey.input
    are_photos = (images.channels, images.dtype) == (3, "uint8") and len(dataset.splits["train"]) >= _MIN_PHOTOGRAPHS
    can_mirror = choices["augment.flip"].value > 0 and draft.augment.flip > 0
    if can_mirror and not are_photos and _find_one_sided_class(dataset, axis=0) is None:
        probability = Choice(0.5, "Every class appears at both the top and the bottom, so orientation does not matter.")
        choices |= {"augment.vertical_flip": probability, "augment.transpose": probability}
    return choices


def _choose_class_weights(shares: np.ndarray, power: float) -> Choice:
    """Weight each class by `shares ** -power`, where `shares` (K,) are its fractions of the training pixels."""
    weights = np.maximum(shares, 1e-4) ** -power
    rounded = tuple(float(f"{weight:.2g}") for weight in weights / weights.min())
    return Choice(rounded, "Rare classes count somewhat more in the loss.")


def _choose_for_thin_shapes(setup: TrainingSetup, shares: np.ndarray) -> Choices:
    """Return the defaults for a short CPU run of a U-Net with a pretrained ResNet on thin shapes."""
    reason = "Thin shapes need little context, and many small crops vary more than a few large ones."
    choices = {
        "augment.crop": Choice((64, 64), reason),
        "train.batch": Choice(16, reason),
        "train.lr": Choice(3e-3, "A shallow network tolerates a high rate."),
        "train.backbone_lr": Choice(1.0, "Thin shapes differ much from the images that the backbone was trained on."),
        "train.betas": SHORT_RUN_BETAS,
        "train.clip": CLIP_SPIKES,
        "train.settle_norms": Choice(
            0.5,
            "BatchNorm statistics are frozen after half of training, because per-batch ones exaggerate faint contrast.",
        ),
        "model.loss.class_weights": _choose_class_weights(shares, 0.1),
        "model.backbone.out_indices": Choice((0, 1), "The receptive field of two stages covers such a small crop."),
    }
    if not setup.requests_tiling:
        choices["inference.overlap"] = Choice(128, "This covers the receptive field of two backbone stages.")
    return choices


def _choose_for_detail_neck(draft: Draft, setup: TrainingSetup, shares: np.ndarray) -> None:
    width = max(64 if setup.budget.has_large_steps else 32, min(round_up(len(shares), 16), 256))
    reason = f"The neck is narrow for speed, but wide enough for {len(shares)} classes."
    draft.choose(Level.TASK, {"model.neck.width": Choice(width, reason)})
    neck = draft.apply_to_model(setup.model).neck
    assert neck is not None
    context = Choice(max(128, 2 * neck["width"]), "This is twice the neck's width, and at least 128.")
    choices = {"model.neck.context": context}
    if not HEADS[setup.head].uses_queries:
        choices["model.loss.class_weights"] = _choose_class_weights(shares, 0.3)
    draft.choose(Level.TASK, choices)


def _choose_for_little_data(setup: TrainingSetup, *, can_rotate: bool) -> Choices:
    """Regularise a small dataset's training on frozen features. `can_rotate`: the images have no fixed orientation."""
    pixels = sum(
        math.prod(size) * record.region.area / math.prod(record.size)
        for size, record in zip(setup.working_sizes, setup.dataset.splits["train"], strict=True)
    )
    if pixels >= _LITTLE_DATA_PIXELS:
        return {}
    reason = f"With only {pixels / 1e6:.2g} megapixels of training data, the neck would otherwise overfit."
    choices = {"model.neck.dropout": Choice(0.5, reason)}
    if setup.requested.get("train.optimizer", "muon") in ("adamw", "muon"):
        choices["train.weight_decay"] = Choice(0.5, reason)
    if can_rotate and all(setup.requested.get(f"augment.{key}", True) for key in ("vertical_flip", "transpose")):
        reason = "There is little data, so the images are also rotated by the angles between the quarter turns."
        choices |= {"augment.rotate": Choice(0.8, reason), "augment.degrees": Choice((-45.0, 45.0), reason)}
    return choices


def _describe_rare_foreground(dataset: Dataset, shares: np.ndarray) -> str | None:
    """Return a clause that says how rare the foreground is, or None unless false alarms have much room to occur."""
    background, records = dataset.schema.background, dataset.splits["train"]
    if background is None or dataset.is_sparse:
        return None
    empty = sum(record.class_locations.keys() <= {background} for record in records)
    if empty >= _MANY_EMPTY_SHARE * len(records):
        return f"{empty:,} of the {len(records):,} training images show only background"
    if (foreground := 1 - shares[background]) < _RARE_FOREGROUND_SHARE:
        return f"Only {100 * foreground:.2g}% of the pixels are not background"
    return None


def _choose_exposure(dataset: Dataset) -> Choices:
    """Show each region at the other images' exposures. If all are alike, brightness may be what marks a region."""
    images = dataset.survey.input
    if images.dtype != "uint8" or images.normalisation != "fixed":
        return {}
    ratio = min((band.highest / max(band.lowest_high, 1) for band in images.levels), default=1)
    if ratio < _MIN_EXPOSURE_RATIO:
        return {}
    gain = round(min(ratio, _MAX_GAIN), 1)
    reason = f"The images differ in exposure by a factor of {ratio:.1f}, and a region must be found in all of them."
    return {"augment.extra": Choice([{"probability": 0.7, "gain": (round(gain**-0.75, 1), gain)}], reason)}


def _choose_sampling(setup: TrainingSetup, shares: np.ndarray) -> Choices:
    if rarity := _describe_rare_foreground(setup.dataset, shares):
        choices = {"augment.edge_margin": Choice(1.0, "Edges and corners cause false alarms if they are seldom seen.")}
        if "augment.class_centred" not in setup.requested:
            choices["augment.region_centred"] = Choice(0.33, f"{rarity}, so crops show each labelled region in turn.")
        if not HEADS[setup.head].uses_queries:
            choices["augment.hard_negatives"] = Choice(0.25, f"{rarity}, so the model's false alarms are shown again.")
        # Several classes may differ in just their size or their brightness.
        if len(shares) == 2:
            reason = "A few labelled regions show less variety than new images will have."
            choices |= {
                "augment.scale_range": Choice((0.6, 1.4), reason),
                "augment.brightness": Choice(0.5, reason),
                "augment.contrast": Choice((0.7, 1.4), reason),
            } | _choose_exposure(setup.dataset)
        return choices
    rarest = int(np.argmin(np.where(shares > 0, shares, np.inf)))
    if shares[rarest] >= 0.05:
        return {}
    rarity = f"'{setup.dataset.schema.names[rarest]}' has only {100 * shares[rarest]:.2g}% of the pixels"
    return {"augment.class_centred": Choice(0.33, f"{rarity}, so some crops are centred on a class.")}


def _paint_classes(labels: Labels, transform: Transform) -> np.ndarray:
    window = transform.source_window()
    return labels.crop(window).warp(transform.from_window(window)).class_indices()


def choose_settings(draft: Draft, setup: TrainingSetup) -> None:
    dataset = setup.dataset
    choices = _choose_flips(draft, dataset)
    pixels = dataset.survey.class_pixels["train"]
    shares = pixels / max(pixels.sum(), 1)
    choices |= _choose_sampling(setup, shares)
    if not HEADS[setup.head].uses_queries:
        choices["model.loss.dice"] = Choice(1.0, "Adding Dice to cross-entropy keeps small classes from being missed.")
    if setup.head in ("linear", "fpn") and not setup.budget.has_large_steps:
        choices["model.loss.reduced"] = Choice(True, "At full resolution, the loss would take much of each step.")
    if setup.head in ("unet", "fpn"):
        reason = "A narrow classifier needs a higher rate to become confident."
        choices["train.rules"] = Choice([{"match": "head.classifier", "lr": 10}], reason)
    if setup.is_foundation:
        _choose_for_detail_neck(draft, setup, shares)
    if setup.is_frozen:
        choices |= _choose_for_little_data(setup, can_rotate="augment.transpose" in choices)
    draft.choose(Level.TASK, disable_confusing_transforms(choices, setup, _paint_classes))

    is_short_unet_run = setup.is_short_run and setup.head == "unet" and setup.has_resnet and setup.is_pretrained
    is_thin = _are_mostly_thin(_get_class_widths(dataset) * setup.data.scale)
    if is_short_unet_run and is_thin and "augment.crop" not in setup.requested:
        draft.choose(Level.SPECIAL_CASE, _choose_for_thin_shapes(setup, shares))


RULES = TaskRules(choose_scale, choose_model, "unet-plain", choose_settings)
