"""Mask R-CNN's anchors, limits, sizes and optimiser, for the objects and the device."""

import math

import numpy as np

from anysize.geometry import Size
from anysize.plan.rules.base import Choice, Context
from anysize.plan.rules.object_statistics import Census

_LEAST_ANCHOR = 8
_LIMITS_SIDE = 512
SIGHT_OF_THREE_STAGES = 211
"""ResNet-18's receptive field there, in pixels."""
_FEW_OBJECTS = 4
_CHEAP_SIZES = {"width": 64, "box_width": 256, "mask_width": 64}


def _anchors(census: Census, *, turned: bool) -> dict[str, Choice]:
    low, high = np.percentile(np.sqrt(census.sides.prod(axis=1)), [2, 99]).clip(_LEAST_ANCHOR)
    sizes = np.geomspace(low, high, round(math.log2(high / low) / 0.8) + 1) if high > 1.4 * low else [(low + high) / 2]
    tallness = np.concatenate([census.tallness(), -census.tallness()]) if turned else census.tallness()
    widest, tallest = np.percentile(tallness, [5, 95]).round().clip(-3, 3)
    return {
        "anchor_sizes": Choice(
            tuple(float(round(size)) for size in sizes), f"the objects are {low:.0f} to {high:.0f} working pixels large"
        ),
        "anchor_ratios": Choice(
            tuple(2.0**power for power in range(int(widest), int(tallest) + 1)),
            "nine in ten boxes have about these heights for their widths",
        ),
    }


def _limits(census: Census, context: Context) -> dict[str, Choice]:
    # No larger than a typical image, so that one alone and a tile of a mosaic get as many proposals a pixel.
    typical = round(math.sqrt(np.median(census.images.prod(axis=1))))
    side = int(context.asked.get("model.head.limits_side", min(max(typical, _LIMITS_SIDE // 2), _LIMITS_SIDE)))
    # An image smaller than the square cannot be assumed to go on as densely, beyond a few times its area.
    most = math.ceil(np.minimum(census.objects_in(side**2), 4 * census.counts).max())
    reason = f"the densest image has {most} objects in {side}x{side} working pixels"
    return {
        "limits_side": Choice(side, "the two limits grow with the area of a larger tile"),
        "max_objects": Choice(max(100, 2 * most), reason),
        "proposals": Choice(max(1000 if context.on_gpu else 200, 3 * most), reason),
    }


def _cheap_head(census: Census, crop: Size) -> dict[str, Choice]:
    usual = float(np.median(census.objects_in(math.prod(crop))))
    regions = 64 if usual < 12 else 128
    few = f"a crop holds about {usual:.0f} objects, and few regions give a CPU more steps"
    return {name: Choice(size, "a narrow head gives a CPU more steps") for name, size in _CHEAP_SIZES.items()} | {
        "train_proposals": Choice(2 * regions, few),
        "regions": Choice(regions, few),
        "object_share": Choice(0.5, few),
        "mask_regions": Choice(regions // 5, few),
    }


def _for_few_steps(census: Census, crop: Size) -> dict[str, Choice]:
    """What a pretrained ResNet does with scant means."""
    choices = {
        "model.head.mask_weight": Choice(12.0, "objects are soon found, and their outlines take the rest of the run"),
        "train.clip": Choice(10.0, "a batch with one odd region must not undo the rest"),
        "train.betas": Choice((0.9, 0.99), "a short run needs a short memory of its gradients"),
        "train.settle_norms": Choice(0.7, "the statistics of two crops are noisy, and prediction's are not"),
    }
    if (long := census.long_side(95)) <= SIGHT_OF_THREE_STAGES:
        reason = f"three stages see all of most objects, up to {long:.0f} pixels, and a fourth takes a third of a step"
        choices["model.backbone.out_indices"] = Choice((0, 1, 2), reason)
    if 1 <= np.median(census.objects_in(math.prod(crop))) < _FEW_OBJECTS:
        choices["augment.class_centred"] = Choice(0.5, "a crop placed at random holds few objects")
    return choices


def choose_settings(census: Census, context: Context, crop: Size, *, turned: bool) -> dict[str, Choice]:
    """`turned` tells that training turns the images, which swaps heights and widths."""
    head = _anchors(census, turned=turned) | _limits(census, context)
    if own_optimiser := "train.optimizer" not in context.asked:
        head["mask_weight"] = Choice(4.0, "else the box loss takes most of what the shared layers learn")
    if "model.head.anchor_strides" in context.asked:
        del head["anchor_sizes"]
    choices = {"train.clip": Choice(5.0, "a batch with one odd region must not undo the rest")}
    if not context.on_gpu:
        head |= _cheap_head(census, crop)
        choices["train.batch"] = Choice(2, "each crop teaches many regions, so many small steps learn fastest")
    if context.pretrained and context.family == "conv":
        choices["train.lr"] = Choice(2e-3, "the head is new, and normalised throughout")
        choices["train.backbone_lr"] = Choice(0.2, "pretrained weights need smaller steps than the new head")
    if context.pretrained and context.backbone == "resnet":
        choices["model.backbone.norm_eval"] = Choice(True, "a small batch's statistics are noisy")
        # Further bands start with copies of the first three's weights, and only training tells them apart.
        if census.bands <= 3:
            choices["model.backbone.frozen_stages"] = Choice(1, "the first stage is costly to train and changes little")
    choices |= {f"model.head.{name}": choice for name, choice in head.items()}
    if own_optimiser and context.scant and context.pretrained and context.backbone == "resnet":
        choices |= _for_few_steps(census, crop)
    return choices
