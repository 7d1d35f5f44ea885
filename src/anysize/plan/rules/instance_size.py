"""Rules for the size at which an instance model sees the images."""

import math
from typing import NamedTuple

import numpy as np

from anysize.data.dataset import Dataset
from anysize.formats.settings import DataSettings
from anysize.geometry import Resize
from anysize.models.registry import HEADS
from anysize.models.settings import ModelSettings
from anysize.plan.rules import flows, foundation
from anysize.plan.rules.base import Choice, Choices, ComputeBudget
from anysize.plan.rules.object_statistics import ObjectStatistics, round_scale

CROP_MARGIN = 1.25
"""A crop is this many times as long as a large object."""
_MIN_SHORT_SIDE = 16
"""Smaller boxes cover too few feature cells for a good mask."""
_MIN_TARGET_SHORT_SIDE = 56
"""That is 14 cells at stride 4, the size of the mask's RoIAlign."""
_MIN_IMAGE_SIDE = 192
_MIN_IMAGES, _MIN_SIDE_SPREAD = 10, 0.2
_MAX_SPREAD_LEFT = 0.8
"""Images are resized to one size only if that leaves at most this share of the spread of the objects' sizes."""


class _Target(NamedTuple):
    """The median box's short side is scaled to at most `max_short_side`, and so that most objects fit in `crop`."""

    max_short_side: int
    crop: int


_FOR_PYRAMID = _Target(80, 256)
"""At 80, the smaller objects fill the mask's RoIAlign too."""
_FOR_PATCHES = _Target(144, 384)
"""A transformer tells an object from its surroundings only in whole patches of 16 pixels."""


def choose_scale(dataset: Dataset, budget: ComputeBudget) -> Choice:
    return _fit_scale(ObjectStatistics.measure(dataset, DataSettings()), _FOR_PYRAMID)


def choose_size_for_model(dataset: Dataset, model: ModelSettings) -> Choices:
    objects = ObjectStatistics.measure(dataset, DataSettings())
    if not HEADS[model.head["kind"]].detects_objects:
        return {"data.scale": flows.choose_scale(objects)}
    target = _FOR_PATCHES if foundation.is_foundation(model) else _FOR_PYRAMID
    if dataset.survey.input.pixel_size is not None or not _grow_with_images(objects):
        return {"data.scale": _fit_scale(objects, target)}
    side = round(np.median([min(record.size) for record in dataset.splits["train"]]))
    scale = _fit_scale(ObjectStatistics.measure(dataset, DataSettings(resize=Resize(short_side=side))), target)
    reason = "Objects are larger in the larger images, as in photographs from several cameras"
    return {
        "data.resize.short_side": Choice(round(side * scale.value), f"{reason}, so every image gets this size."),
        "data.scale": Choice(1.0, "Give one to use the same scale for every image instead."),
    }


def _grow_with_images(objects: ObjectStatistics) -> bool:
    """Return whether the objects' sizes are more alike as shares of their images' sides than in pixels."""
    has_objects = objects.counts > 0
    if has_objects.sum() < _MIN_IMAGES:
        return False
    by_image = np.split(np.log(objects.box_sizes).mean(axis=1), objects.counts[has_objects].cumsum()[:-1])
    sizes, sides = np.array(list(map(np.median, by_image))), np.log(objects.image_sizes[has_objects].min(axis=1))
    return bool(sides.std() >= _MIN_SIDE_SPREAD and (sizes - sides).std() <= _MAX_SPREAD_LEFT * sizes.std())


def _fit_scale(objects: ObjectStatistics, target: _Target) -> Choice:
    short_side = objects.short_side(50)
    typical = f"The short side of a typical object is {short_side:.0f} pixels"
    if short_side < 0.75 * _MIN_SHORT_SIDE:
        scale = math.ceil(2 * _MIN_SHORT_SIDE / short_side) / 2  # rounded up to a multiple of 0.5
        return Choice(min(scale, 4.0), f"{typical}, which is too small for a good mask.")
    wanted = round(target.crop / CROP_MARGIN) * short_side / objects.long_side(90)
    wanted = min(max(wanted, _MIN_TARGET_SHORT_SIDE), target.max_short_side)
    image_side = np.median(objects.image_sizes.min(axis=1))
    scale = max(wanted / short_side, _MIN_SHORT_SIDE / objects.short_side(10), _MIN_IMAGE_SIDE / image_side)
    if scale > 0.8:
        return Choice(1.0, f"{typical}, and a smaller size would lose detail.")
    scale = round_scale(scale)
    return Choice(scale, f"{typical}, and {short_side * scale:.0f} pixels are enough to show its outline.")
