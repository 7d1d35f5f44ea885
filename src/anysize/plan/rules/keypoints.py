"""Default settings that follow from how the labelled points lie."""

import math
from functools import partial

import cv2
import numpy as np

from anysize.data.dataset import Dataset
from anysize.errors import InputError
from anysize.formats.settings import DataSettings
from anysize.geometry import Transform
from anysize.plan.rules.base import MODEST, Choice, ComputeBudget, Context
from anysize.plan.rules.choosing import UNMEASURED, unusual_input
from anysize.plan.rules.point_statistics import PointLayout
from anysize.plan.rules.symmetry import without_confusing_transforms
from anysize.structures import Labels
from anysize.structures.point_names import PointNames

_LONGEST_SPAN = 320
"""A part is named by its place in the object, so a crop must show most of that."""
_SPAN_IN_SIGMAS = 30
"""As in the usual human pose models, whose people are about 240 pixels tall at sigma 8."""
_SPACING_IN_SIGMAS = 4
_LEAST_SIGMA, _USUAL_SIGMA, _MOST_SIGMA = 1.0, 2.0, 8.0
_COARSE_SIGMA = 3.5
"""From here up, a heatmap at stride 4 loses nothing."""
_EVERY_WAY = 75
_SMALL_CROP = 128
_PAINTED_RADIUS = 3


def choose_scale(dataset: Dataset) -> Choice:
    layout = PointLayout.measure(dataset, DataSettings())
    halvings = math.ceil(math.log2(max(layout.span / _LONGEST_SPAN, 1)))
    while halvings and layout.spacing / 2**halvings < _SPACING_IN_SIGMAS * _USUAL_SIGMA:
        halvings -= 1
    if not halvings:
        return Choice(1.0, "a smaller size would lose precision")
    return Choice(0.5**halvings, f"objects span about {layout.span:.0f} pixels, and a crop should show most of one")


def choose_model(dataset: Dataset, scale: float, *, pretrained: bool, means: ComputeBudget = MODEST) -> Choice:
    layout = PointLayout.measure(dataset, DataSettings(scale=scale))
    if not pretrained:
        return Choice("unet-plain", "from scratch, a small network learns most in a given time")
    coarse = _choose_sigma(layout).value >= _COARSE_SIGMA
    if coarse and means.foundation and means.ample and not unusual_input(dataset, scale):
        name = "linear-dinov2-b-detail" if means.lavish else "linear"
        return Choice(name, f"a tuned plain transformer under a light decoder names parts best; {UNMEASURED}")
    if coarse:
        return Choice("fpn", "the peaks are wide enough for a light head at stride 4, which takes more steps")
    return Choice("unet", "narrow peaks need heatmaps at full resolution")


def _choose_sigma(layout: PointLayout) -> Choice:
    sigma = min(max(layout.span / _SPAN_IN_SIGMAS, _USUAL_SIGMA), _MOST_SIGMA)
    if layout.spacing < _SPACING_IN_SIGMAS * sigma:
        reason = f"points of one heatmap come within {layout.spacing:.0f} working pixels, and must stay apart"
        return Choice(round(max(layout.spacing / _SPACING_IN_SIGMAS, _LEAST_SIGMA), 1), reason)
    if not layout.span:
        return Choice(sigma, "single points are placed best by narrow peaks")
    return Choice(round(sigma, 1), f"objects span about {layout.span:.0f} working pixels")


def _choose_flip(names: PointNames, layout: PointLayout) -> Choice:
    remedy = "to flip, give data.flip_pairs"
    if unpaired := names.unpaired_sides():
        return Choice(0.0, f"'{unpaired[0]}' names a side and has no twin; {remedy}")
    if names.flip_pairs:
        pairs = ", ".join("=".join(pair) for pair in names.flip_pairs[:3]) + ", ..." * (len(names.flip_pairs) > 3)
        return Choice(0.5, f"a flip swaps {pairs}")
    if layout.span and names.channels != (tuple(names.names),):
        return Choice(0.0, f"no names pair up as left and right, and a mirror might change which is which; {remedy}")
    return Choice(0.5, "a mirror cannot change which point is which")


def _paint_classes(background: int, labels: Labels, frame: Transform) -> np.ndarray:
    points = labels.keypoints
    assert points is not None
    classes = np.full(frame.canvas, background, np.int16)
    points = points.warp(frame)
    points = points[points.present & (points.channels >= 0)]
    for centre, channel in zip(points.positions.astype(int).tolist(), points.channels.tolist(), strict=True):
        cv2.circle(classes, centre, _PAINTED_RADIUS, channel, cv2.FILLED)
    return classes


def _choose_crop(dataset: Dataset, context: Context, layout: PointLayout) -> dict[str, Choice]:
    shortest = np.median([min(context.data.working_size(record.size)) for record in dataset.splits["train"]])
    small = layout.large_span <= _SMALL_CROP * math.sqrt(2) and shortest >= _SMALL_CROP
    if context.on_gpu or context.family != "conv" or not small or "augment.crop" in context.asked:
        return {}
    choices = {
        "augment.crop": Choice((_SMALL_CROP,) * 2, "most objects fit across it, and little else teaches anything"),
        "train.batch": Choice(8, "small steps give a CPU more of them"),
    }
    if context.backbone == "resnet":
        choices["model.backbone.out_indices"] = Choice((0, 1, 2), "three stages already see all of such a crop")
    return choices


def _choose_optimiser(context: Context) -> dict[str, Choice]:
    rules = ({"match": "head.classifier", "lr": 10.0},)
    choices = {
        "train.rules": Choice(rules, "the last layer must grow large weights to lift a peak"),
        "train.betas": Choice((0.9, 0.99), "gradients shrink fast, and a long memory of them would shorten the steps"),
    }
    if context.family == "conv":
        choices["train.lr"] = Choice(2e-3, "placing points is far from what the backbone knows, and bears a high rate")
    return choices


def choose_settings(dataset: Dataset, context: Context) -> dict[str, Choice]:
    assert dataset.schema.keypoints is not None
    if context.asked.get("model.loss.dice"):
        raise InputError("model.loss.dice does not apply to keypoints", "Leave it out.")
    layout = PointLayout.measure(dataset, context.data)
    sigma, flip = _choose_sigma(layout), _choose_flip(dataset.schema.keypoints, layout)
    size = dataset.splits["train"][0].size
    radius = round(4 * sigma.value * max(size) / max(context.data.working_size(size)), 1)
    choices = {
        "keypoints.sigma": sigma,
        "keypoints.match_radius": Choice(radius, "about the width of a peak, in the image's own pixels"),
        "model.head.bias": Choice(-5.0, "heatmaps start empty, as nearly all of their pixels are"),
        "augment.flip": flip,
        "augment.class_centred": Choice(0.75, "points are sparse, so most crops are placed on one"),
        "augment.rotate": Choice(0.5, "a turn changes no name"),
        "augment.degrees": Choice((-180.0, 180.0), "the objects face every way")
        if layout.turn > _EVERY_WAY
        else Choice((-25.0, 25.0), "small, since the data does not show objects facing every way"),
    }
    paint, partners = partial(_paint_classes, len(dataset.schema.classes)), dataset.schema.keypoints.mirrored_channels()
    choices = without_confusing_transforms(choices, dataset, context, paint, partners)
    return choices | _choose_crop(dataset, context, layout) | _choose_optimiser(context)
