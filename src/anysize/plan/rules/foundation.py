"""Rules for a foundation model (a pretrained vision transformer such as DINOv2) under the detail neck.

Unless there is time to fine-tune it, the backbone is frozen. It then runs once on each of a fixed number of views,
which are augmented regions of the images, and training reads their features from a cache.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from anysize.data.dataset import Dataset
from anysize.geometry import Size, round_up
from anysize.io import hub
from anysize.models.network import fill_defaults
from anysize.models.registry import parse_model_name
from anysize.models.settings import ModelSettings
from anysize.plan.cpu_precision import count_layer_flops, measure_transformer_efficiency
from anysize.plan.hardware import pick_precision
from anysize.plan.rules.base import Choice, ComputeBudget, Draft, Level, TrainingSetup
from anysize.plan.rules.general import SHORT_RUN_BETAS
from anysize.plan.settings import InferenceSettings, TrainSettings

_PATCH = 16
_USUAL_VIEW_SIDE, _MAX_VIEW_SIDE = 512, 672
_CACHING_TIME_SHARE = 0.3
_GPU_EFFICIENCY = 0.8
"""On a GPU, a transformer is assumed to reach this share of the speed of plain matrix products."""
_BASE_MIN_COVERAGE, _BASE_MIN_PIXELS = 1 / 3, 25e6
"""DINOv2-B needs the time to see this share of the training pixels, and this many. DINOv2-S sees three times more."""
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


def choose_backbone_size(draft: Draft, setup: TrainingSetup) -> TrainingSetup:
    """Return the setup with DINOv2-B in place of a frozen default DINOv2-S, if it has time for enough of the data."""
    is_default = "model.name" in draft.choices and setup.model.pretrained is not None
    has_cache_options = draft.get_level("train.cache") is not Level.UNSET
    if not (setup.is_frozen and is_default and setup.budget.minutes) or has_cache_options:
        return setup
    base = fill_defaults(parse_model_name(f"{setup.head}-dinov2-b-detail"))
    gflops = _measure_gflops(setup.budget, draft.validate_section("train", TrainSettings))
    pixels = _USUAL_VIEW_SIDE**2 * _count_views_in_time(base, _USUAL_VIEW_SIDE**2, gflops, setup.budget.minutes)
    needed = max(_BASE_MIN_COVERAGE * sum(map(math.prod, setup.working_sizes)), _BASE_MIN_PIXELS)
    if pixels < needed or not hub.is_reachable(str(base.pretrained)):
        return setup
    reason = f"There is time for the base size. --model {setup.model.name} predicts about three times as fast."
    draft.choose(Level.DEVICE, {"model.name": Choice(base.name, f"{draft.choices['model.name'].reason} {reason}")})
    changes = {"name": base.name, "backbone": base.backbone, "pretrained": base.pretrained}
    return replace(setup, model=setup.model.model_copy(update=changes))


def _measure_gflops(budget: ComputeBudget, train: TrainSettings) -> float:
    """Return the speed of a frozen transformer, for a budget in minutes."""
    assert budget.gflops is not None
    if budget.on_gpu:
        return budget.gflops * _GPU_EFFICIENCY
    return budget.gflops * measure_transformer_efficiency(pick_precision(train.precision, torch.device("cpu")))


def _count_views_in_time(model: ModelSettings, view_pixels: int, gflops: float, minutes: float) -> float:
    layer_flops = count_layer_flops(view_pixels / _PATCH**2, model.backbone["width"])
    layers: int = model.backbone["out_indices"][-1] + 1
    return _CACHING_TIME_SHARE * 60 * minutes * gflops * 1e9 / (layers * layer_flops)


def choose_optimiser(draft: Draft, setup: TrainingSetup) -> None:
    if setup.is_frozen:
        choices = {
            "train.lr": Choice(4e-3, "Only a small neck and head are trained, and they tolerate a high rate."),
            "train.betas": SHORT_RUN_BETAS,
            "train.backbone_lr": Choice(0.0, "Freezing the backbone makes a step about twenty times faster."),
        }
        draft.choose(Level.MODEL, choices)
    elif setup.is_foundation:
        choices = {
            "train.lr": Choice(2e-3, "The neck and the head start from random weights, so they need a high rate."),
            "train.backbone_lr": Choice(0.02, "There is time to fine-tune the backbone, at a low rate."),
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
        gflops = _measure_gflops(budget, train)
        count = _count_views_in_time(model, view_pixels, gflops, budget.minutes)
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
