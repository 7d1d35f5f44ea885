"""Reading the random steps of OpenMMLab's packages and of Albumentations as entries of `augment.extra`."""

import math
from itertools import product
from typing import Any

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from anysize.data.augment import ChangeSettings
from anysize.errors import InputError
from anysize.interop.mmseg.pipeline import read_filter
from anysize.interop.section import ConfigSection
from anysize.plan.keys import validate_settings
from anysize.settings import Share

Change = dict[str, Any]
"""The keys of `ChangeSettings`, or a `probability` and one of `FLIP_KEYS`."""
FLIP_KEYS = ("flip", "vertical_flip", "transpose")

_Range = tuple[float, float]
_MAGNITUDE_STEPS = {
    "ShearX": ("shear_x", 30.0),
    "ShearY": ("shear_y", 30.0),
    "TranslateX": ("shift_x", 0.1),
    "TranslateY": ("shift_y", 0.1),
    "Rotate": ("rotate", 30.0),
}
"""mmdetection's steps, each with its key here and its default `max_mag`."""
_ALBU_FLIPS = {
    "HorizontalFlip": {"flip": 1.0},
    "VerticalFlip": {"vertical_flip": 1.0},
    "Transpose": {"transpose": 1.0},
    "Flip": {"flip": 2 / 3, "vertical_flip": 2 / 3},
    "D4": dict.fromkeys(FLIP_KEYS, 0.5),
}
_FILL_OPTIONS = (
    *("pad_val", "img_border_value", "border_mode", "value", "cval", "mode", "fill"),
    *("interpolation", "mask_interpolation"),
)
"""These have no counterpart: what moves into view from outside the image is padding, and all is resampled once."""
_TYPICAL_SATURATION = 128


def read_changes(step: ConfigSection, std: float) -> list[Change]:
    """Read one step, and note what is left out. `std` is the images' standard deviation."""
    match step.kind:
        case "Albu":
            step.note_unread("transforms", "keymap", "update_pad_shape", "bgr_to_rgb")
            return [change for inner in step.sections("transforms") for change in _read_albu(inner, std)]
        case "RandomApply":
            changes = [change for inner in step.sections("transforms") for change in read_changes(inner, std)]
            return _scale(changes, step.get("prob", Share, 0.5))
        case "RandomRotate":
            changes = [{"probability": step.get_required("prob", Share), "rotate": read_degrees(step)}]
            step.note_unless(seg_pad_val=255, auto_bound=False)
        case kind if kind in _MAGNITUDE_STEPS and not {"angle", "max_rotate_angle"} & step.values.keys():
            changes = _read_magnitudes(step, *_MAGNITUDE_STEPS[kind])
        case "CLAHE":
            clahe = read_filter(step)
            changes = [{"probability": 1.0, "clahe": (clahe.clahe, clahe.clahe), "clahe_grid": clahe.grid}]
        case "RandomCutOut":
            changes = [{"probability": step.get_required("prob", Share), "cutout": _read_cutout(step)}]
        case "RandomGrayscale" if step.get("keep_channels", bool):
            changes = [{"probability": step.get("prob", Share, 0.1), "saturation": (0, 0)}]
        case "ColorJitter":
            changes = [{"probability": 1.0, **_read_colour_jitter(step, 0.0)}]
            step.skip("backend")
        case "GaussianBlur" if "radius" in step or "magnitude_range" in step:
            sigma = step.get("magnitude_range", _Range) or (step.get("radius", float),) * 2
            changes = [{"probability": step.get("prob", Share, 0.5), "blur": sigma}]
            step.note_unless(magnitude_std="inf")
        case _:
            step.note_ignored(f"the pipeline step {step.kind}")
            return []
    return _finish(step, changes)


def read_degrees(step: ConfigSection) -> _Range:
    """Read the range of a rotation, whose angles are clockwise in mmcv and anticlockwise here."""
    low, high = _read_range(step, "degree", 20.0)
    return -high, -low


def _finish(step: ConfigSection, changes: list[Change]) -> list[Change]:
    """Check the values, so that an error can name the step, and note the options that were not read."""
    step.note_unread(*_FILL_OPTIONS)
    try:
        return [validate_settings(ChangeSettings, change).model_dump() for change in changes]
    except InputError as error:
        raise InputError(f"{step.key} cannot be used ({error.cause})", "Correct that step.", step.path) from None


def _scale(changes: list[Change], probability: float) -> list[Change]:
    return [change | {"probability": round(change["probability"] * probability, 12)} for change in changes]


def _read_range(step: ConfigSection, name: str, default: Any, centre: float = 0.0) -> _Range:
    """Read a pair, or a number that extends to both sides, and add `centre`."""
    value = step.get(name, _Range | float, default)
    low, high = sorted(value if isinstance(value, tuple) else (-value, value))
    return round(centre + low, 12), round(centre + high, 12)


def _read_up_to(step: ConfigSection, name: str, default: Any, lowest: float) -> _Range:
    """Read a pair, or the upper end of a range that starts at `lowest`."""
    value = step.get(name, tuple[NonNegativeFloat, NonNegativeFloat] | NonNegativeFloat, default)
    return value if isinstance(value, tuple) else (min(lowest, value), value)


def _read_factors(step: ConfigSection, name: str, default: float) -> _Range:
    low, high = _read_range(step, name, default, centre=1.0)
    return max(low, 0.0), max(high, 0.0)


def _read_magnitudes(step: ConfigSection, key: str, default: float) -> list[Change]:
    low, high = step.get("min_mag", float, 0.0), step.get("max_mag", float, default)
    if (level := step.get("level", NonNegativeFloat)) is not None:
        low = high = round(low + level / 10 * (high - low), 1)
    if key == "rotate":  # Its angles are clockwise.
        low, high = -high, -low
    probability, positive = step.get("prob", Share, 1.0), step.get("reversal_prob", Share, 0.5)
    step.note_unless(seg_ignore_label=255)
    if 0 in (low, high) and positive == 0.5:
        return [{"probability": probability, key: (-(high - low), high - low)}]
    signs = ((positive, (low, high)), (1 - positive, (-high, -low)))
    return [{"probability": probability * share, key: bounds} for share, bounds in signs]


def _read_cutout(step: ConfigSection) -> dict[str, Any]:
    count = step.get_required("n_holes", NonNegativeInt | tuple[NonNegativeInt, NonNegativeInt])
    is_relative = "cutout_ratio" in step
    sizes = step.get_required("cutout_ratio" if is_relative else "cutout_shape", _Range | list[_Range])
    fill = step.get("fill_in", tuple[float, ...] | float, 0.0)
    step.note_unless(seg_fill_in=255)
    return {
        "count": count if isinstance(count, tuple) else (count, count),
        "sizes": [(height, width) for width, height in (sizes if isinstance(sizes, list) else [sizes])],
        "relative": is_relative,
        "fill": fill[::-1] if isinstance(fill, tuple) else (fill,),  # The pipeline's images are BGR.
        "unlabelled": "seg_fill_in" in step,
    }


def _read_colour_jitter(step: ConfigSection, default: float) -> Change:
    """Read ColorJitter, in which a pair is a range of factors, and a number their largest distance from 1."""
    names = {"gain": "brightness", "contrast": "contrast", "saturation": "saturation"}
    change: Change = {"hue": tuple(360 * turns for turns in _read_range(step, "hue", default))}
    for key, name in names.items():
        is_pair = isinstance(step.values.get(name), list | tuple)
        change[key] = step.get(name, _Range) if is_pair else _read_factors(step, name, default)
    return change


def _read_albu(step: ConfigSection, std: float) -> list[Change]:
    """Read a step of Albumentations, with the defaults of its version 1. Those of a group apply independently."""
    default = 1.0 if step.kind in ("Compose", "D4") else 0.5
    probability = step.get("p", Share, default)
    if step.get("always_apply", bool):
        probability = 1.0
    if step.kind in ("Compose", "Sequential"):
        changes = [change for inner in step.sections("transforms") for change in _read_albu(inner, std)]
    elif step.kind == "OneOf":
        members = step.sections("transforms")
        weights = [inner.get("p", NonNegativeFloat, 0.5) for inner in members]
        changes = []
        for inner, weight in zip(members, weights, strict=True):
            inner.values = inner.values | {"p": weight / (sum(weights) or 1), "always_apply": False}
            changes += _read_albu(inner, std)
    elif step.kind in _ALBU_FLIPS:
        changes = [{"probability": share, key: True} for key, share in _ALBU_FLIPS[step.kind].items()]
    elif step.kind == "RandomRotate90":
        changes = [{"probability": 0.5, "rotate": (angle, angle)} for angle in (90.0, 180.0)]
    elif change := _read_albu_geometry(step) or _read_albu_colours(step, std) or _read_albu_damage(step, std):
        changes = _finish(step, [{"probability": 1.0, **change}])
    else:
        step.note_ignored(f"the step {step.kind} of Albu")
        return []
    return _scale(changes, probability)


def _read_albu_geometry(step: ConfigSection) -> Change | None:
    match step.kind:
        case "Rotate":
            return {"rotate": _read_range(step, "limit", 90)}
        case "RandomScale":
            return {"zoom": _read_factors(step, "scale_limit", 0.1)}
        case "ShiftScaleRotate":
            shift = _read_range(step, "shift_limit", 0.0625)
            return {
                "rotate": _read_range(step, "rotate_limit", 45),
                "zoom": _read_factors(step, "scale_limit", 0.1),
                "shift_x": _read_range(step, "shift_limit_x", shift),
                "shift_y": _read_range(step, "shift_limit_y", shift),
            }
        case "Affine":
            zoom, shear_y = _read_affine(step, "scale", "x"), _read_affine(step, "shear", "y")
            is_even = zoom is None or (zoom[0] == zoom[1] and zoom == _read_affine(step, "scale", "y"))
            if not step.get("keep_ratio", bool) and not is_even:
                step.note(f"{step.key} scales both axes alike here, by its factor for x.")
            return {
                "zoom": zoom,
                "rotate": _read_affine(step, "rotate", "x"),
                "shift_x": _read_affine(step, "translate_percent", "x"),
                "shift_y": _read_affine(step, "translate_percent", "y"),
                "shear_x": _read_affine(step, "shear", "x"),
                "shear_y": shear_y and (-shear_y[1], -shear_y[0]),
            }
    return None


def _read_affine(step: ConfigSection, name: str, axis: str) -> _Range | None:
    """Read an option of Affine: a fixed value or a range, for both axes or for each."""
    value = step.get(name, _Range | float | dict[str, _Range | float])
    value = value.get(axis) if isinstance(value, dict) else value
    return (value, value) if isinstance(value, float) else value


def _read_albu_colours(step: ConfigSection, std: float) -> Change | None:
    def read_shift(name: str, default: float, unit: float) -> _Range:
        low, high = _read_range(step, name, default)
        return round(low * unit, 4), round(high * unit, 4)

    match step.kind:
        case "RandomBrightnessContrast":
            step.note_unless(brightness_by_max=True)
            brightness = read_shift("brightness_limit", 0.2, 255 / std)
            return {"gain": _read_factors(step, "contrast_limit", 0.2), "brightness": brightness}
        case "RandomBrightness":
            return {"brightness": read_shift("limit", 0.2, 255 / std)}
        case "RandomContrast":
            return {"gain": _read_factors(step, "limit", 0.2)}
        case "RandomGamma":
            return {"gamma": tuple(percent / 100 for percent in step.get("gamma_limit", _Range, (80, 120)))}
        case "HueSaturationValue":
            shifts = read_shift("sat_shift_limit", 30, 1 / _TYPICAL_SATURATION)
            return {
                "hue": read_shift("hue_shift_limit", 20, 2),  # OpenCV's unit of hue is two degrees.
                "saturation": tuple(max(1 + shift, 0) for shift in shifts),
                "brightness": read_shift("val_shift_limit", 20, 1 / std),
            }
        case "ColorJitter":
            return _read_colour_jitter(step, 0.2)
        case "ToGray":
            return {"saturation": (0, 0)}
        case "CLAHE":
            step.note(f"{step.key} equalises each band, rather than the lightness.")
            columns, rows = step.get("tile_grid_size", tuple[PositiveInt, PositiveInt], (8, 8))
            return {"clahe": _read_up_to(step, "clip_limit", 4.0, lowest=1), "clahe_grid": (rows, columns)}
    return None


def _read_albu_damage(step: ConfigSection, std: float) -> Change | None:
    match step.kind:
        case "Blur":
            return {"box_blur": _read_up_to(step, "blur_limit", 7, lowest=3)}
        case "GaussianBlur":
            sigmas, sides = _read_up_to(step, "sigma_limit", 0, lowest=0), _read_up_to(step, "blur_limit", 7, lowest=3)
            # Without a sigma, OpenCV derives one from the kernel's side.
            sigmas = sigmas if max(sigmas) else (0.15 * sides[0] + 0.35, 0.15 * sides[1] + 0.35)
            return {"blur": tuple(max(round(sigma, 4), 0.01) for sigma in sigmas)}
        case "GaussNoise":
            step.note_unless(mean=0, per_channel=True)
            variances = _read_up_to(step, "var_limit", (10, 50), lowest=0)
            shares = step.get("std_range", _Range) or [math.sqrt(variance) / 255 for variance in variances]
            return {"noise": tuple(round(share * 255 / std, 4) for share in shares)}
        case "IAAAdditiveGaussianNoise":
            sigmas = _read_up_to(step, "scale", (2.55, 12.75), lowest=0)
            return {"noise": tuple(round(sigma / std, 4) for sigma in sigmas)}
        case "CoarseDropout":
            return {"cutout": _read_dropout(step)}
    return None


def _read_dropout(step: ConfigSection) -> dict[str, Any]:
    count = step.get("max_holes", NonNegativeInt, 8)
    largest = {side: step.get(f"max_{side}", PositiveFloat, 8.0) for side in ("height", "width")}
    lengths = [{step.get(f"min_{side}", PositiveFloat, length), length} for side, length in largest.items()]
    fill = step.get("fill_value", tuple[float, ...] | float, 0.0)
    step.note_unless(mask_fill_value=255)
    return {
        "count": (step.get("min_holes", NonNegativeInt, count), count),
        "sizes": sorted(product(*lengths)),
        "relative": max(largest.values()) < 1,
        "fill": fill if isinstance(fill, tuple) else (fill,),
        "unlabelled": "mask_fill_value" in step,
    }
