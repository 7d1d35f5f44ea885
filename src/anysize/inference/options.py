"""The options of `evaluate` and `predict`, as changes to a model's plan."""

from typing import Any, TypedDict

from anysize.errors import InputError, suggest
from anysize.geometry import Resize, Size
from anysize.plan.keys import validated
from anysize.plan.plan import Plan


class InferenceOptions(TypedDict, total=False):
    """An option that is absent or None is left as the model's plan has it."""

    tile: int | str | Size | None
    stride: int | str | Size | None
    """N, "HxW" or (height, width), in pixels of the image after rescaling."""
    whole: bool | None
    scale: float | None
    """A factor on the input's own size, in place of the rescaling that the model was trained with."""
    tta: bool | None
    memory: int | float | str | None
    """A ceiling on the peak, as bytes or text such as "2GB", "800MB" or "1.5GiB". On a GPU it is the device's."""
    device: str | None
    precision: str | None


_PRECISIONS = {"32": "fp32", "float32": "fp32", "16": "fp16", "float16": "fp16", "half": "fp16", "bfloat16": "bf16"}


def with_options(plan: Plan, options: InferenceOptions) -> Plan:
    for name in options.keys() - InferenceOptions.__annotations__.keys():
        raise InputError(f"'{name}' is not an inference option", suggest(name, InferenceOptions.__annotations__))
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None and name != "device"}
    if "tile" in given or "stride" in given:
        if given.get("whole"):
            raise InputError("--whole uses no tiles", "Leave out either --whole, or --tile and --stride.")
        given = {"whole": False, "stride": None, "overlap": None} | given
    if "precision" in given:
        precision = str(given["precision"]).lower().removesuffix("-mixed")
        given["precision"] = _PRECISIONS.get(precision, precision)
    data = plan.data
    if "scale" in given:
        data = validated(type(data), dict(data) | {"scale": given.pop("scale"), "resize": Resize()}, "data")
        given["tta_resize"] = None
    inference = validated(type(plan.inference), dict(plan.inference) | given, "inference")
    # Only an automatic tile may shrink to fit the memory.
    plan = plan.mark_as_user_set([f"inference.{name}" for name in given])
    return plan.model_copy(update={"data": data, "inference": inference})
