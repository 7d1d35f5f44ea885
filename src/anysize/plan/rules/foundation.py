"""Rules for a foundation model (a pretrained vision transformer such as DINOv2) under the detail neck.

Unless there is time to fine-tune it, the backbone is frozen. It then runs once on each of a fixed number of views,
which are augmented regions of the images, and training reads their features from a cache.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from anysize.data.dataset import Dataset
from anysize.geometry import Size, round_up
from anysize.models.settings import ModelSettings
from anysize.plan.cpu_precision import measure_precision_speedup
from anysize.plan.rules.base import Choice, ComputeBudget, Draft, Level, TrainingSetup
from anysize.plan.rules.general import SHORT_RUN_BETAS
from anysize.plan.settings import InferenceSettings, TrainSettings

_PATCH = 16
_USUAL_VIEW_SIDE, _MAX_VIEW_SIDE = 512, 672
_CACHING_TIME_SHARE = 0.3
_TRANSFORMER_EFFICIENCY = 0.8
"""A transformer reaches this share of the speed of plain matrix products."""
_USES_PER_VIEW = 6
"""If each view is trained on this often, caching takes about the same share of a budget in steps."""
_MAX_CACHE_BYTES = 4e9
_MIN_VIEWS = 4


def is_foundation(model: ModelSettings) -> bool:
    return model.neck is not None and model.neck["kind"] == "detail" and model.backbone["kind"] == "vit"


def should_freeze(budget: ComputeBudget, requested: dict[str, Any]) -> bool:
    if "train.backbone_lr" in requested:
        return bool(requested["train.backbone_lr"] == 0)
    return not budget.is_medium_or_large or "train.cache.views" in requested


def choose_enlargement(draft: Draft, dataset: Dataset) -> None:
    """Enlarge images whose narrowest class is under one patch wide, provided that they still fit in one view."""
    widths = dataset.survey.class_widths
    narrowest = widths[widths > 0].min(initial=math.inf)
    if narrowest >= _PATCH or "data.scale" not in draft.choices or draft.choices["data.scale"].value != 1:
        return
    largest = np.max([record.rescaled_size for record in dataset.splits["train"]], axis=0)
    for scale in (2.0, 1.5, 1.333):
        if narrowest * scale <= 2 * _PATCH and _fits_one_view(largest * scale):
            reason = f"The narrowest class is {narrowest:.0f} pixels wide, less than the backbone's patch of {_PATCH}."
            draft.choices["data.scale"] = Choice(scale, reason)
            return


def _fits_one_view(size: Sequence[float]) -> bool:
    return max(size) <= _MAX_VIEW_SIDE and math.prod(size) <= _USUAL_VIEW_SIDE * _MAX_VIEW_SIDE


def choose_optimiser(draft: Draft, setup: TrainingSetup) -> None:
    if setup.is_frozen:
        choices = {
            "train.lr": Choice(4e-3, "Only a small neck and head are trained, and they tolerate a high rate."),
            "train.betas": SHORT_RUN_BETAS,
            "train.backbone_lr": Choice(0.0, "Freezing the backbone makes a step about twenty times faster."),
            "model.backbone.drop_path": Choice(0.0, "The backbone is frozen, so it needs no regularisation."),
        }
        draft.choose(Level.MODEL, choices)
    elif setup.is_foundation:
        choices = {
            "train.lr": Choice(2e-3, "The neck and the head start from random weights, so they need a high rate."),
            "train.backbone_lr": Choice(0.02, "There is time to fine-tune the backbone. This rate was never measured."),
        }
        draft.choose(Level.MODEL, choices)


def choose_cache(draft: Draft, setup: TrainingSetup) -> None:
    """Choose the size and the number of the cached views of a frozen backbone, and tiles of the same size."""
    section = draft.settings["train"]
    is_cache_disabled = "cache" in section and section["cache"] is None
    if not setup.is_frozen or section.get("backbone_lr") != 0 or is_cache_disabled:
        return
    sizes, crop = setup.working_sizes, draft.augment.crop
    largest = np.max(sizes, axis=0).tolist()
    if draft.get_level("inference.tile") > Level.MODEL:
        limit = draft.validate_section("inference", InferenceSettings).tile
        reason = "The backbone sees as much in training as it does in prediction."
    elif _fits_one_view(largest):
        limit, reason = (_MAX_VIEW_SIDE, _MAX_VIEW_SIDE), "A view covers a whole image."
    else:
        limit, reason = (_USUAL_VIEW_SIDE, _USUAL_VIEW_SIDE), "Attention would be too slow at a larger size."
    sides = np.maximum(np.minimum(largest, limit), crop).tolist()
    view = Choice(tuple(round_up(side, _PATCH) for side in sides), reason)
    draft.choose(Level.MODEL, {"train.cache.size": view}, required=True)
    train = draft.validate_section("train", TrainSettings)
    assert train.cache is not None
    tile = Choice(train.cache.size, "The backbone then sees as much in prediction as it does in training.")
    draft.choose(Level.MODEL, {"inference.tile": tile})

    count = choose_view_count(setup.model, train, crop, sizes, setup.budget)
    draft.choose(Level.MODEL, {"train.cache.views": count}, required=True)
    if (views := int(draft.settings["train"]["cache"]["views"])) < len(sizes):
        remedy = "For more, raise the budget or train.cache.views."
        draft.notes.append(f"Training sees at most {views} of the {len(sizes)} images. {remedy}")


def choose_view_count(
    model: ModelSettings, train: TrainSettings, crop: Size, sizes: list[Size], budget: ComputeBudget
) -> Choice:
    """Choose as many views as the budget allows. `sizes` are the working sizes of the training images."""
    assert train.cache is not None
    view_pixels = math.prod(train.cache.size)
    width, layers = model.backbone["width"], model.backbone["out_indices"]
    tokens = view_pixels / _PATCH**2
    if budget.gflops and budget.minutes:
        # The FLOPs of one view: each block has linear layers (24 * width) and attention (4 * tokens).
        operations = (layers[-1] + 1) * tokens * width * (24 * width + 4 * tokens)
        gflops = budget.gflops * (1 if budget.on_gpu else measure_precision_speedup(model, train.precision))
        count = _CACHING_TIME_SHARE * 60 * budget.minutes * _TRANSFORMER_EFFICIENCY * gflops * 1e9 / operations
        reason = f"At the measured {gflops:.0f} GFLOP/s, caching them takes {_CACHING_TIME_SHARE:.0%} of the time."
    elif train.steps:
        trained_pixels = train.steps * train.batch * train.accumulate * train.processes * math.prod(crop)
        count = trained_pixels / _USES_PER_VIEW / view_pixels
        reason = f"Each view is then trained on about {_USES_PER_VIEW} times."
    else:
        per_epoch = sum(math.ceil(math.prod(size) / view_pixels) for size in sizes)
        count = per_epoch * max(min(train.epochs, 1), train.epochs / _USES_PER_VIEW) if train.epochs else math.inf
        reason = f"It takes {per_epoch} views to cover the images once."
    max_count = _MAX_CACHE_BYTES / (2 * tokens * width * len(layers))  # two bytes per value
    if count > max_count:
        count, reason = max_count, f"Their features fill the limit of {_MAX_CACHE_BYTES / 1e9:g} GB on disk."
    return Choice(max(int(count), _MIN_VIEWS), reason)
