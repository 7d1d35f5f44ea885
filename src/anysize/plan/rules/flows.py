"""Rules for instance masks by flows: which data they suit, and the sizes and the schedule of their training."""

import math
from dataclasses import replace

import cv2
import numpy as np

from anysize.data.dataset import Dataset
from anysize.geometry import round_up
from anysize.plan.rules.base import Choice, Choices, ComputeBudget, Draft, Level, TrainingSetup
from anysize.plan.rules.general import CLIP_SPIKES, SHORT_RUN_BETAS, UNMEASURED
from anysize.plan.rules.object_statistics import ObjectStatistics, round_scale
from anysize.structures.objects import find_covered

_MANY_OBJECTS = 15
_MAX_UNFIT_SHARE = 0.05
_MIN_SHORT_SIDE, _TARGET_SHORT_SIDE = 8, 32
"""Typical objects are enlarged to the first width, or shrunk to about the second."""


def _measure_unfit_share(dataset: Dataset) -> float:
    """Return the share of a sample of objects that flows cannot describe, since they overlap or are in pieces."""
    records, is_unfit = dataset.splits["train"], []
    for record in records[:: max(len(records) // 30, 1)]:
        objects = dataset.annotations(record)
        rows = np.flatnonzero(~objects.crowd)
        topmost = objects[rows[np.argsort(objects.windows[rows, 0])][:100]]
        topmost = topmost[np.argsort(-topmost.pixel_counts())]
        covered = find_covered(replace(topmost, classes=np.zeros_like(topmost.classes)), 0.2)
        for is_covered, (_, mask) in zip(covered, topmost.patches(), strict=True):
            areas = cv2.connectedComponentsWithStats(mask.astype(np.uint8))[2][1:, cv2.CC_STAT_AREA]
            is_unfit.append(is_covered or areas.max() < 0.9 * areas.sum())
    return float(np.mean(is_unfit)) if is_unfit else 0.0


def choose_model(dataset: Dataset, objects: ObjectStatistics, budget: ComputeBudget) -> Choice | None:
    """Choose flows for objects that do not overlap and are in one piece. In colour images, there must be many."""
    count, images = np.median(objects.counts[objects.counts > 0]) if objects.counts.any() else 0, dataset.survey.input
    is_colour = (images.channels, images.dtype) == (3, "uint8")
    # A slice shows only a few of a stack's objects.
    are_many = dataset.is_sparse or images.context or count >= (_MANY_OBJECTS if is_colour else 3)
    if not are_many or _measure_unfit_share(dataset) > _MAX_UNFIT_SHARE:
        return None
    reason = f"An image has about {count:.0f} objects that do not overlap, and flows separate those that touch."
    if dataset.is_sparse:
        reason = "Flows learn from just the labelled pixels, and separate objects that touch."
    return Choice("unet-resnet34", f"{reason} {UNMEASURED}") if budget.has_large_steps else Choice("unet", reason)


def choose_scale(objects: ObjectStatistics) -> Choice:
    """`objects` are measured in source pixels."""
    short_side = objects.short_side(50)
    typical = f"The short side of a typical object is {short_side:.0f} pixels"
    if short_side < _MIN_SHORT_SIDE:
        return Choice(
            min(math.ceil(2 * _MIN_SHORT_SIDE / short_side) / 2, 4.0), f"{typical}, which is too few for flows."
        )
    scale = max(_TARGET_SHORT_SIDE / short_side, _MIN_SHORT_SIDE / objects.short_side(10))
    if scale > 0.75:
        return Choice(1.0, f"{typical}, and a smaller size would lose detail.")
    scale = round_scale(scale)
    return Choice(scale, f"{typical}, and {short_side * scale:.0f} pixels are enough to show its outline.")


def choose_settings(draft: Draft, setup: TrainingSetup, objects: ObjectStatistics) -> None:
    length = objects.long_side(95)
    reason = f"Nineteen in twenty objects are under {length:.0f} working pixels long."
    side = min(max(1.5 * length, 256 if setup.budget.has_large_steps else 64), 512)
    crop = objects.limit_to_images((side, side))
    choices = {
        "augment.crop": Choice(crop, reason),
        "instance.margin": Choice(min(max(round_up(math.ceil(length), 16), 32), 256), reason),
        "augment.class_centred": Choice(0.75, "Most crops are centred on an object, so that few are empty."),
        "augment.scale_range": Choice((0.7, 1.4), "Objects of one kind vary in size."),
        "train.rules": Choice([{"match": "head.classifier", "lr": 10}], "The last layer needs large weights."),
        "train.clip": CLIP_SPIKES,
    }
    if len(setup.dataset.schema.classes) == 1:
        reason = "There is one kind of object, which must be found however bright it is."
        choices |= {"augment.brightness": Choice(0.4, reason), "augment.contrast": Choice((0.6, 1.4), reason)}
    if not setup.budget.has_large_steps:
        batch = min(max(round(10 * 96**2 / math.prod(crop)), 2), 20)
        choices["train.batch"] = Choice(batch, "In this budget, many small steps learn the fastest.")
    draft.choose(Level.TASK, choices)
    if setup.is_short_run and setup.is_pretrained and setup.has_resnet and "train.optimizer" not in setup.requested:
        draft.choose(Level.SPECIAL_CASE, _choose_for_short_run(setup))


def _choose_for_short_run(setup: TrainingSetup) -> Choices:
    choices = {
        "train.lr": Choice(3e-3, "A shallow network tolerates a high rate."),
        "train.backbone_lr": Choice(0.5, "Flows differ much from what the backbone was trained on."),
        "train.betas": SHORT_RUN_BETAS,
        "train.settle_norms": Choice(0.7, "BatchNorm statistics are frozen late, since small batches make them noisy."),
        "model.backbone.out_indices": Choice((0, 1, 2), "Three stages already cover such small crops."),
    }
    if not setup.requests_tiling:
        choices["inference.overlap"] = Choice(128, "This covers most of the receptive field of three stages.")
    return choices
