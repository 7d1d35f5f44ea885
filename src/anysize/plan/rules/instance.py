"""Default settings that follow from the sizes and numbers of the objects."""

import math
import re
from functools import partial

import numpy as np

from anysize.data.dataset import Dataset
from anysize.formats.settings import DataSettings
from anysize.geometry import Size, Transform, round_up
from anysize.plan.rules import mask2former, maskrcnn
from anysize.plan.rules.base import MODEST, Choice, ComputeBudget, Context
from anysize.plan.rules.choosing import UNMEASURED, unusual_input
from anysize.plan.rules.object_statistics import Census
from anysize.plan.rules.semantic import choose_flips
from anysize.plan.rules.symmetry import without_confusing_transforms
from anysize.structures.labels import IGNORE, Labels

_ENOUGH_SIDE, _AMPLE_SIDE = 56, 80
"""At the first width, an object fills a mask's 14 pooled cells on the finest feature map. At the second, so do the
smaller objects: more pixels add little but time."""
_CHEAP_LENGTH = 205
"""Longer objects need more than a CPU's smallest crop."""
_SMALL_SIDE = 16
"""Narrower objects have too few feature cells for a good outline."""
_LEAST_IMAGE_SIDE = 192
_MOST_ENLARGEMENT = 4
_MULTIPLE = 32
_UPRIGHT = 0.25
"""A class whose boxes are on average taller or wider than this, as a base 2 logarithm, has an up and a down."""
_DIRECTED_NAME = re.compile(r"(?<![a-z])(up|down|upper|lower|top|bottom|horizontal|vertical)(?![a-z])|^[69]$", re.I)


def choose_scale(dataset: Dataset) -> Choice:
    census = Census.of(dataset, DataSettings())
    typical, small = census.short_side(50), census.short_side(10)
    if typical < 0.75 * _SMALL_SIDE:
        scale = min(math.ceil(2 * _SMALL_SIDE / typical) / 2, _MOST_ENLARGEMENT)
        return Choice(float(scale), f"a typical object is only {typical:.0f} pixels wide")
    side = min(max(_CHEAP_LENGTH * typical / census.long_side(90), _ENOUGH_SIDE), _AMPLE_SIDE)
    scale = max(side / typical, _SMALL_SIDE / small, _LEAST_IMAGE_SIDE / np.median(census.images.min(axis=1)))
    if scale > 0.8:
        return Choice(1.0, f"a typical object is {typical:.0f} pixels wide, and a smaller size would lose detail")
    scale = float(f"{2 ** (round(4 * math.log2(scale)) / 4):.2g}")
    return Choice(scale, f"a typical object is {typical:.0f} pixels wide, and {typical * scale:.0f} show its outline")


def choose_model(dataset: Dataset, scale: float, *, pretrained: bool, means: ComputeBudget = MODEST) -> Choice:
    if not pretrained:
        return Choice("maskrcnn-plain", "from scratch, a small network learns most in a given time")
    if means.foundation and means.lavish:
        return Choice("maskrcnn-convnext-t", f"this budget trains a stronger backbone than a ResNet; {UNMEASURED}")
    if means.foundation and means.ample:
        return Choice("maskrcnn-resnet50", f"there is time for Mask R-CNN's published backbone; {UNMEASURED}")
    if means.foundation and dataset.survey.input.channels == 3 and not unusual_input(dataset, scale):
        long = Census.of(dataset, DataSettings()).long_side(95) * scale
        if long > maskrcnn.SIGHT_OF_THREE_STAGES:
            reason = f"objects reach {long:.0f} working pixels, and large crops are cheap only on frozen features"
            return Choice("maskrcnn-dinov2-s-detail", reason)
    return Choice("maskrcnn-resnet18", "Mask R-CNN learns from few images in few steps, at any number of objects")


def _choose_flips(dataset: Dataset, census: Census) -> dict[str, Choice]:
    flip = choose_flips(dataset)["augment.flip"]
    by_class = [census.tallness()[census.classes == label] for label in np.unique(census.classes)]
    means = [abs(own.mean()) for own in by_class if len(own) >= 10]
    named = any(_DIRECTED_NAME.search(name) for name in dataset.schema.names)
    if not flip.value or named or not means or max(means) > _UPRIGHT:
        return {"augment.flip": flip}
    reason = "no class is mostly tall or mostly wide, so the objects seem to lie any way round"
    return {
        "augment.flip": flip,
        "augment.vertical_flip": Choice(0.5, reason),
        "augment.transpose": Choice(0.5, reason),
        "augment.rotate": Choice(0.5, reason),
        "augment.degrees": Choice((-45.0, 45.0), "with the flips, every angle"),
    }


def _paint_classes(background: int, labels: Labels, frame: Transform) -> np.ndarray:
    objects = labels.objects
    assert objects is not None
    window = frame.source_window()
    classes = np.full(window.size, background, np.int16)
    for index in objects.touching(window).tolist():
        patch = objects.patch(index)
        shared = patch.window.intersect(window)
        label = IGNORE if objects.crowd[index] else objects.classes[index]
        classes[shared.relative_to(window).slices][patch.part(shared)] = label
    return Labels.of_indices(classes).warp(frame.from_window(window)).class_indices()


def _choose_crop(census: Census, context: Context) -> Choice:
    least, most = (640, 1024) if context.on_gpu else (256, 448)
    large = census.long_side(90)
    side = min(max(1.25 * large, least), most)
    reason = f"nine in ten objects are under {large:.0f} working pixels long"
    if (rule := context.data.resize).long_side and context.asked.get("inference.whole"):
        side, reason = rule.long_side * context.data.scale, "the images are resized to be seen whole"
    crop = tuple(round_up(math.ceil(min(side, largest)), _MULTIPLE) for largest in census.images.max(axis=0))
    return Choice(crop, reason)


def _choose_tiles(census: Census, context: Context, crop: Size) -> dict[str, Choice]:
    if context.head != "maskrcnn" or "inference.tile" in context.asked or "inference.stride" in context.asked:
        return {}
    long = census.long_side(95)
    overlap = round_up(math.ceil(min(max(1.1 * long, 96), 448)), _MULTIPLE)
    tile, reason = max(3 * overlap, 1024 if context.on_gpu else 768, *crop), "large tiles cut fewer objects"
    if context.detailed:
        tile, reason = max(2 * overlap, 512, *crop), "attention costs too much on a larger tile"
    return {
        "inference.tile": Choice((tile, tile), reason),
        "inference.stride": Choice(
            (tile - overlap, tile - overlap), f"most objects, up to {long:.0f} pixels, lie whole in some tile"
        ),
    }


def choose_settings(dataset: Dataset, context: Context) -> dict[str, Choice]:
    census = Census.of(dataset, context.data)
    paint = partial(_paint_classes, len(dataset.schema.classes))
    choices = without_confusing_transforms(_choose_flips(dataset, census), dataset, context, paint)
    choices["augment.crop"] = _choose_crop(census, context)
    crop = choices["augment.crop"].value
    if np.median(census.objects_in(math.prod(crop))) < 1:
        choices["augment.class_centred"] = Choice(0.6, "a crop placed at random would often hold no object")
    choices |= _choose_tiles(census, context, crop)
    if context.head == "maskrcnn":
        turned = "augment.transpose" in choices and choices["augment.transpose"].value > 0
        choices |= maskrcnn.choose_settings(census, context, crop, turned=turned)
    elif context.head == "mask2former":
        choices |= mask2former.choose_settings(census, context, crop)
    return choices
