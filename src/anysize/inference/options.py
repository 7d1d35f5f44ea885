"""The options of `evaluate` and `predict`, as changes to a model's plan."""

from collections.abc import Sequence
from numbers import Real
from typing import Any, TypedDict

from anysize.errors import InputError, suggest
from anysize.geometry import Resize, Size
from anysize.io.conversion import parse_pixel_size
from anysize.methods.settings import SemanticSettings
from anysize.plan.keys import validate_settings
from anysize.plan.plan import Plan
from anysize.progress import say
from anysize.structures.min_area import MinArea
from anysize.tiling.regions import find_background


class InferenceOptions(TypedDict, total=False):
    """An option that is absent or None is left as the model's plan has it."""

    tile: int | str | Size | None
    stride: int | str | Size | None
    """N, "HxW" or (height, width), in pixels of the image after rescaling."""
    whole: bool | None
    scale: float | None
    """A factor on the size of the input, which replaces the rescaling that the model was trained with."""
    tta: bool | None
    memory: int | float | str | None
    """A limit on peak memory, as bytes or text such as "2GB" or "1.5GiB". On a GPU it limits the GPU's memory."""
    device: str | None
    precision: str | None
    axes: str | None
    """The axes of the inputs, such as `ZYX`, in place of those that they declare."""
    bands: str | Sequence[str | int] | None
    """The bands to use, by name or by number, counting from 1."""
    pixel_size: str | None
    """The size of a pixel, such as `0.65um` or `0.5m`, in place of the one that the inputs declare."""
    threshold: float | None
    """The lowest score of an object or a point that counts, or the lowest probability of a foreground pixel."""
    min_area: float | str | None
    """The size of the smallest object or connected region: pixels, or text such as `20um2`, `5m2` or `100um3`."""


_PRECISIONS = {"32": "fp32", "float32": "fp32", "16": "fp16", "float16": "fp16", "half": "fp16", "bfloat16": "bf16"}


FILE_KEYS = ("axes", "bands", "pixel_size")
"""The `data` keys that describe the files of one command."""


def forget_training_files(plan: Plan) -> Plan:
    """Return a model's plan without the keys that describe its training files, which other inputs do not share."""
    return plan.model_copy(update={"data": plan.data.model_copy(update=dict.fromkeys(FILE_KEYS))})


def apply_options(plan: Plan, options: InferenceOptions) -> Plan:
    """Return the plan with `options` in its `data` and `inference` sections, and in that of its task."""
    known = InferenceOptions.__annotations__
    if unknown := [name for name in options if name not in known]:
        raise InputError(f"'{unknown[0]}' is not an inference option", suggest(unknown[0], known))
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None and name != "device"}
    plan = apply_task_options(plan, given.pop("threshold", None), given.pop("min_area", None))
    if "tile" in given or "stride" in given:
        if given.get("whole"):
            raise InputError("--whole uses no tiles", "Leave out either --whole, or --tile and --stride.")
        given = {"whole": False, "stride": None, "overlap": None} | given
    if "precision" in given:
        precision = str(given["precision"]).lower().removesuffix("-mixed")
        given["precision"] = _PRECISIONS.get(precision, precision)
    changes = {name: given.pop(name) for name in FILE_KEYS if name in given}
    data = validate_settings(type(plan.data), dict(plan.data) | changes, "data")
    if "scale" in given:
        plan = _rescale_min_area(plan, given["scale"])
        data = validate_settings(type(data), dict(data) | {"scale": given.pop("scale"), "resize": Resize()}, "data")
        given["tta_resize"] = None
        plan = plan.model_copy(update={"input": plan.input.model_copy(update={"pixel_size": None})})
    elif data.pixel_size is not None:
        _check_pixel_size(data.pixel_size, plan.input.pixel_size)
    inference = validate_settings(type(plan.inference), dict(plan.inference) | given, "inference")
    # Only an automatic tile may shrink to fit the memory.
    plan = plan.mark_as_user_set([f"inference.{name}" for name in given])
    return plan.model_copy(update={"data": data, "inference": inference})


def apply_task_options(plan: Plan, threshold: Any, min_area: Any = None, *, keep_outlines: bool = False) -> Plan:
    """Set the threshold and the minimum area. Unless `keep_outlines`, a semantic threshold applies to every pixel."""
    settings = plan.get_task().settings
    keys = type(settings).model_fields
    changes: dict[str, Any] = {}
    if threshold is not None:
        if not isinstance(threshold, Real) or not 0 <= float(threshold) <= 1:
            raise InputError(f"--threshold {threshold} is not a number from 0 to 1", "Give one such as 0.5.")
        if isinstance(settings, SemanticSettings) and find_background(plan.labels) is None:
            cause = "--threshold separates the foreground from the background, but this model has no background class"
            raise InputError(cause, "Leave it out. --scores writes each class's probability.")
        changes["score_threshold" if "score_threshold" in keys else "threshold"] = float(threshold)
        if "outline_threshold" in keys and not keep_outlines:
            changes["outline_threshold"] = None
        if "min_score" in keys:
            changes["min_score"] = min(settings.min_score, float(threshold))
    if min_area is not None:
        if "min_area" not in keys:
            raise InputError("--min-area does not apply to keypoints, which have no area", "Leave it out.")
        try:
            MinArea.parse(str(min_area))
        except ValueError as error:
            raise InputError(f"--min-area {min_area} cannot be used: {error}", "Correct it.") from None
        changes["min_area"] = min_area
    if not changes:
        return plan
    settings = validate_settings(type(settings), dict(settings) | changes, plan.task)
    return plan.mark_as_user_set([f"{plan.task}.{key}" for key in changes]).model_copy(update={plan.task: settings})


def _rescale_min_area(plan: Plan, scale: Any) -> Plan:
    """Keep the calibrated minimum area as the network sees it, since --scale is for objects of another size."""
    if plan.semantic is None or plan.semantic.calibrated_min_area is None or not isinstance(scale, Real) or not scale:
        return plan
    area = plan.semantic.calibrated_min_area * (plan.data.scale / float(scale)) ** 2
    return plan.model_copy(update={"semantic": plan.semantic.model_copy(update={"calibrated_min_area": area})})


def _check_pixel_size(given: str, stored: str | None) -> None:
    size = parse_pixel_size(given)
    if stored is None:
        say("Note: --pixel-size sets the measurements' units. Images are not rescaled, as the model has no pixel size.")
    elif not size.is_comparable(parse_pixel_size(stored)):
        cause = f"--pixel-size {given} is too far from the model's pixel size, {stored}, to rescale to"
        raise InputError(cause, "Check its unit. To predict without rescaling, add --scale 1.")
