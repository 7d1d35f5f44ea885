"""Reading a config's training pipeline as the `augment` section of a plan."""

import math
from statistics import fmean
from typing import Any

from pydantic import NonNegativeFloat, PositiveFloat

from anysize.geometry import Resize, Size
from anysize.interop.mmseg.pipeline import (
    FILTER_STEPS,
    FORMATTING_STEPS,
    format_size,
    get_preprocessor,
    is_label_step,
    read_filter,
    read_resize,
    read_scales,
)
from anysize.interop.mmseg.random_steps import FLIP_KEYS, Change, read_changes, read_degrees
from anysize.interop.section import ConfigSection
from anysize.settings import Share, SizeSetting
from anysize.structures import InputSpec

_NO_AUGMENTATION = {
    **{"resize": Resize(), "scale_range": (1.0, 1.0), "short_sides": (), "class_centred": 0.0, "max_class_share": 1.0},
    **dict.fromkeys((*FLIP_KEYS, "rotate", "brightness", "hue"), 0.0),
    **dict.fromkeys(("contrast", "saturation"), (1.0, 1.0)),
    **dict.fromkeys(("extra", "filters"), ()),
}
_RESIZE_STEPS = ("Resize", "RandomResize", "RandomChoiceResize", "ResizeShortestEdge")
_FLIPS = {"horizontal": ["flip"], "vertical": ["vertical_flip"], "diagonal": ["flip", "vertical_flip"]}
_PHOTO_STD = 58.0
"""The typical standard deviation of 8-bit photographs, for a config that gives none."""
_Range = tuple[NonNegativeFloat, NonNegativeFloat]


def read_augment(config: ConfigSection, steps: list[ConfigSection], spec: InputSpec | None) -> dict[str, Any]:
    """Read the training pipeline `steps` as keys of `augment`. `crop` is left out if the config gives no size."""
    augment: dict[str, Any] = dict(_NO_AUGMENTATION) if steps else {}
    pad_size = get_preprocessor(config).get("size", SizeSetting)
    std = fmean(spec.std) if spec else _PHOTO_STD
    is_0x = "data" in config and "train_dataloader" not in config
    for step in steps:
        match step.kind:
            case kind if kind in _RESIZE_STEPS:
                _add_resize(augment, step, is_0x=is_0x)
            case "RandomCrop":
                crop = step.get_required("crop_size", SizeSetting)
                augment["crop"] = tuple(map(min, crop, augment.get("crop", crop)))
                augment["max_class_share"] = step.get("cat_max_ratio", Share, 1.0)
                step.note_unread("ignore_index")
            case "RandomFlip":
                _add_changes(augment, _read_flips(step))
            case "RandomRotate" if not augment["rotate"]:
                [change] = read_changes(step, std)
                augment |= {"rotate": change["probability"], "degrees": change["rotate"]}
            case "RandomRotFlip":
                augment |= {"rotate": step.get("rotate_prob", Share, 0.5), "degrees": read_degrees(step)}
                probability = step.get("flip_prob", Share, 0.5) / 2
                _add_changes(augment, [{"probability": probability, key: True} for key in FLIP_KEYS])
            case "PhotoMetricDistortion":
                augment |= _read_colour_jitter(step, std)
            case "CLAHE" if "crop" in augment:  # Its tiles then divide the crop.
                _add_changes(augment, read_changes(step, std))
            case kind if kind in FILTER_STEPS:
                augment["filters"] += (read_filter(step),)
            case kind if is_label_step(step):
                step.note_ignored(f"{kind}. The masks are read as they are stored, so check the table of classes")
            case "Pad":
                pad_size = pad_size or step.get("size", SizeSetting)
            case kind if kind not in (*FORMATTING_STEPS, "GenerateEdge"):  # A head finds edges in the labels itself.
                _add_changes(augment, read_changes(step, std))
    crop = augment.get("crop") or augment.get("resize", Resize()).size or pad_size
    if crop:
        augment["crop"] = crop
    if pad_size and crop != pad_size:
        config.note(f"The padded size, {format_size(pad_size)}, is replaced by the crop size, {format_size(crop)}.")
    get_preprocessor(config).note_unless(batch_augments=None)
    return augment


def _add_changes(augment: dict[str, Any], changes: list[Change]) -> None:
    for change in changes:
        probability = change["probability"]
        if key := next((key for key in FLIP_KEYS if key in change), None):
            # Two flips undo each other.
            augment[key] = round(augment[key] + probability - 2 * augment[key] * probability, 12)
        elif probability:
            augment["extra"] += (change,)


def _add_resize(augment: dict[str, Any], step: ConfigSection, *, is_0x: bool) -> None:
    scales = sorted(read_scales(step, "scale", "scales", "img_scale"), key=min)
    resize = read_resize(step, scales[-1] if scales else None, is_0x=is_0x or "img_scale" in step)
    low, high = step.get("ratio_range", tuple[PositiveFloat, PositiveFloat], (1.0, 1.0))
    step.note_unless(interpolation="bilinear")
    sides = tuple(min(scale) for scale in scales)
    is_choice = step.kind == "RandomChoiceResize" or step.get("multiscale_mode", str) == "value"
    uses_sides = len(scales) > 1 and resize.short_side and is_choice and "crop" not in augment
    if len(scales) > 1 and not uses_sides:
        low, high = sides[0] / sides[-1], 1.0

    if "crop" in augment:
        factor = _resize_crop(augment, step, resize.apply(augment["crop"]))
    elif not scales and (augment["resize"], augment["scale_range"]) != (Resize(), (1.0, 1.0)):
        factor = resize.factor or 1.0  # It multiplies the size that an earlier step gave.
    else:
        augment |= {"resize": resize, "scale_range": (low, high), "short_sides": sides if uses_sides else ()}
        return
    augment["scale_range"] = (augment["scale_range"][0] * factor * low, augment["scale_range"][1] * factor * high)


def _resize_crop(augment: dict[str, Any], step: ConfigSection, size: Size) -> float:
    """Make `size` the crop's, and return the factor on the image with which the crop shows as much as before."""
    crop, augment["crop"] = augment["crop"], size
    if not math.isclose(size[0] * crop[1], size[1] * crop[0], rel_tol=0.01):
        step.note(f"{step.key} would stretch the crop. It is resized to the same area, without distortion.")
    return math.sqrt(math.prod(size) / math.prod(crop))


def _read_flips(step: ConfigSection) -> list[Change]:
    directions = step.get("direction", list[str] | str, "horizontal")
    if isinstance(directions, str):
        directions = [directions]
    probabilities = step.get("prob", list[Share] | Share) or step.get("flip_ratio", Share, 0.0)
    if not isinstance(probabilities, list):
        probabilities = [probabilities / len(directions) for _ in directions]
    flips: dict[str, float] = {}
    for direction, probability in zip(directions, probabilities, strict=False):
        for key in _FLIPS.get(direction, _FLIPS["diagonal"]):
            flips[key] = min(flips.get(key, 0.0) + probability, 1.0)
    step.note_unread("flip_ratio")
    return [{"probability": probability, key: True} for key, probability in flips.items()]


def _read_colour_jitter(step: ConfigSection, std: float) -> dict[str, Any]:
    return {
        "brightness": round(step.get("brightness_delta", NonNegativeFloat, 32) / std, 4),
        "contrast": step.get("contrast_range", _Range, (0.5, 1.5)),
        "saturation": step.get("saturation_range", _Range, (0.5, 1.5)),
        "hue": min(2 * step.get("hue_delta", NonNegativeFloat, 18), 180),  # OpenCV's unit of hue is two degrees.
    }
