"""Default settings that follow from what the survey measured on the masks."""

import math
import re

import numpy as np

from anysize.data.dataset import Dataset
from anysize.geometry import Transform, round_up
from anysize.plan.rules.base import MODEST, Choice, ComputeBudget, Context
from anysize.plan.rules.choosing import UNMEASURED, unusual_input
from anysize.plan.rules.symmetry import without_confusing_transforms
from anysize.structures import Labels

_THIN = 12
"""Shapes narrower than this many pixels lose much of their outline at stride 4."""
_THINNEST = 3
"""What a decoder at full resolution can still trace."""
_AMPLE = 32
"""Shapes of this width lose nothing that matters."""
_LEAST_SIDE = 512
_OFF_CENTRE = 0.2
_FEW_IMAGES = 40
_NEAR_TILES = {"inference.overlap": Choice(128, "two stages look no further")}
_RAREST_SHARE = 1e-4
_FEW_PIXELS = 12e6
"""About 50,000 of a transformer's patches. The neck has more weights than that, and learns them by heart."""


def _widths(dataset: Dataset) -> np.ndarray:
    widths = dataset.survey.class_widths
    return widths[np.isfinite(widths) & (widths > 0)]


def _are_thin(widths: np.ndarray) -> bool:
    return bool(len(widths)) and (widths < _THIN).mean() >= 0.5


def choose_scale(dataset: Dataset, means: ComputeBudget = MODEST) -> Choice:
    widths = _widths(dataset)
    side = np.median([min(record.size) for record in dataset.splits["train"]])
    if means.scant and _are_thin(widths) and widths.min() >= 2 * _THINNEST and side >= 4 * _LEAST_SIDE:
        return Choice(0.5, f"the budget sees four times as much, and shapes of {widths.min():.0f} pixels survive it")
    room = min(widths.min() / _AMPLE, side / _LEAST_SIDE) if len(widths) else 1
    if room < 2:
        return Choice(1.0, "a smaller size would lose detail")
    reason = f"the images are large and the narrowest class is about {widths.min():.0f} pixels wide"
    return Choice(0.5 ** math.floor(math.log2(room)), reason)


def choose_head(dataset: Dataset, scale: float, means: ComputeBudget = MODEST) -> Choice:
    thin = _widths(dataset) * scale < _THIN
    if _are_thin(_widths(dataset) * scale):
        reason = f"{thin.sum()} of {len(thin)} classes are under {_THIN} pixels wide, which needs full resolution"
        return (
            Choice("unet-resnet50", f"{reason}; {UNMEASURED}")
            if means.lavish and means.foundation
            else Choice("unet", reason)
        )
    wide = f"most classes are over {_THIN} pixels wide"
    if (unusual := unusual_input(dataset, scale)) or not means.foundation:
        return Choice("fpn", f"{unusual or wide}, so a light head on a tuned convolutional network")
    if means.lavish:
        return Choice("mask2former-dinov2-b", f"the strongest published kind of model fits this budget; {UNMEASURED}")
    if means.ample:
        return Choice("linear", f"{wide}, and there is time to tune a foundation model; {UNMEASURED}")
    return Choice("linear", f"{wide}, and a foundation model's features tell them apart with little training")


def _off_centre_class(dataset: Dataset, axis: int) -> str | None:
    """A class that keeps to one side of the images along `axis`: a flip would teach it in the wrong place."""
    for index, name in enumerate(dataset.schema.names):
        holders = [record for record in dataset.splits["train"] if len(record.class_locations.get(index, ()))]
        places = np.array(
            [record.class_locations[index][:, axis].mean() / record.size[axis] - 0.5 for record in holders]
        )
        if len(places) >= 4 and abs(places.mean()) > _OFF_CENTRE and (places * places.mean() > 0).mean() > 0.9:
            return name
    return None


def choose_flips(dataset: Dataset) -> dict[str, Choice]:
    named = (name for name in dataset.schema.names if re.search(r"(?<![a-z])(left|right)(?![a-z])", name.lower()))
    if sided := next(named, None) or _off_centre_class(dataset, 1):
        return {"augment.flip": Choice(0.0, f"'{sided}' belongs to one side of the image")}
    choices = {"augment.flip": Choice(0.5, "no class keeps to the left or the right")}
    spec = dataset.survey.input
    photographs = spec.channels == 3 and spec.dtype == "uint8" and len(dataset.splits["train"]) >= _FEW_IMAGES
    if not photographs and _off_centre_class(dataset, 0) is None:
        turns = Choice(0.5, "no class keeps to the top or the bottom either")
        choices |= {"augment.vertical_flip": turns, "augment.transpose": turns}
    return choices


def _class_weights(shares: np.ndarray, power: float) -> Choice:
    weights = np.maximum(shares, _RAREST_SHARE) ** -power
    return Choice(
        tuple(float(f"{weight:.2g}") for weight in weights / weights.min()), "rare classes count somewhat more"
    )


def _choose_for_thin_shapes(dataset: Dataset, shares: np.ndarray, context: Context) -> dict[str, Choice]:
    if (
        not _are_thin(_widths(dataset) * context.data.scale)
        or not context.pretrained
        or "augment.crop" in context.asked
    ):
        return {}
    near = "thin shapes are told by what is near, and many small crops vary more than a few large ones"
    return {
        "augment.crop": Choice((64, 64), near),
        "train.batch": Choice(16, near),
        "train.lr": Choice(3e-3, "a shallow network bears a high rate"),
        "train.backbone_lr": Choice(1.0, "thin shapes are far from what the backbone knows"),
        "train.betas": Choice((0.9, 0.99), "a short run needs a short memory of its gradients"),
        "train.clip": Choice(1.0, "it guards against spikes once the norms have settled"),
        "train.settle_norms": Choice(0.5, "a batch's own statistics raise faint contrast, and prediction's do not"),
        "model.loss.class_weights": _class_weights(shares, 0.1),
        "model.backbone.out_indices": Choice((0, 1), "two stages already see all of such a crop"),
    } | ({} if any(key in context.asked for key in ("inference.tile", "inference.stride")) else _NEAR_TILES)


def _choose_detail(shares: np.ndarray, context: Context) -> dict[str, Choice]:
    """`shares` (K,) are the classes' of the training pixels."""
    width = max(64 if context.on_gpu else 32, min(round_up(len(shares), 16), 256))
    choices = {
        "model.neck.width": Choice(width, f"narrow for speed, but enough for {len(shares)} classes"),
        "model.neck.context": Choice(max(128, 2 * width), "it follows the width"),
    }
    if context.head != "mask2former":
        choices["model.loss.class_weights"] = _class_weights(shares, 0.3)
    return choices


def _choose_for_little_data(dataset: Dataset, context: Context, *, turns: bool) -> dict[str, Choice]:
    """`turns` says that the images have no up and down."""
    pixels = sum(
        math.prod(context.data.working_size(record.size)) * (record.region.area / math.prod(record.size))
        for record in dataset.splits["train"]
    )
    if pixels >= _FEW_PIXELS:
        return {}
    little = f"the features of only {pixels / 1e6:.2g} megapixels would soon be learnt by heart"
    choices = {"model.neck.dropout": Choice(0.5, little)}
    if context.asked.get("train.optimizer", "adamw") == "adamw":
        choices["train.weight_decay"] = Choice(0.5, little)
    if turns and all(context.asked.get(f"augment.{key}", True) for key in ("flip", "vertical_flip", "transpose")):
        between = "the angles between the quarter turns make more of little data"
        choices |= {"augment.rotate": Choice(0.8, between), "augment.degrees": Choice((-45.0, 45.0), between)}
    return choices


def _paint_classes(labels: Labels, frame: Transform) -> np.ndarray:
    window = frame.source_window()
    return labels.crop(window).warp(frame.from_window(window)).class_indices()


def choose_settings(dataset: Dataset, context: Context) -> dict[str, Choice]:
    choices = choose_flips(dataset)
    pixels = dataset.survey.class_pixels["train"]
    shares = pixels / max(pixels.sum(), 1)
    rarest = int(np.argmin(np.where(pixels > 0, shares, np.inf)))
    if shares[rarest] < 0.05:
        reason = f"'{dataset.schema.names[rarest]}' has only {100 * shares[rarest]:.2g}% of the pixels"
        choices["augment.class_centred"] = Choice(0.33, reason)
    if context.head != "mask2former":
        choices["model.loss.dice"] = Choice(1.0, "Dice beside cross-entropy keeps small classes from being dropped")
    if context.head in ("linear", "fpn") and not context.on_gpu:
        choices["model.loss.reduced"] = Choice(True, "at full resolution, the loss would take much of each step")
    if context.detailed:
        choices |= _choose_detail(shares, context)
    if context.frozen:
        choices |= _choose_for_little_data(dataset, context, turns="augment.transpose" in choices)
    if context.head == "unet" and context.backbone == "resnet" and context.scant:
        choices |= _choose_for_thin_shapes(dataset, shares, context)
    if context.head in ("unet", "fpn"):
        reason = "a narrow classifier needs larger steps to become confident"
        choices["train.rules"] = Choice([{"match": "head.classifier", "lr": 10}], reason)
    return without_confusing_transforms(choices, dataset, context, _paint_classes)
