"""The tensors in whatever a module returns: tuples, dicts, dataclasses, and the outputs of transformers."""

import copy
import dataclasses
import math
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from anysize.errors import InputError

_USUAL_NAMES = ("out", "logits", "masks_queries_logits", "output", "pred", "seg", "mask", "masks", "heatmaps")


def _members(result: Any) -> Mapping[Any, Any]:
    if isinstance(result, Mapping):
        return result
    if isinstance(result, list | tuple):
        return dict(enumerate(result))
    if dataclasses.is_dataclass(result):
        return {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}
    return vars(result) if isinstance(result, SimpleNamespace) else {}


def _joined(name: str, key: Any) -> str:
    return f"{name}.{key}" if name else str(key)


def tensors_in(result: Any, name: str = "") -> dict[str, Tensor]:
    """By the keys and indices that lead to each, with dots between."""
    if isinstance(result, Tensor):
        return {name: result}
    found: dict[str, Tensor] = {}
    for key, member in _members(result).items():
        found |= tensors_in(member, _joined(name, key))
    return found


def with_tensors(result: Any, tensors: Mapping[str, Tensor], name: str = "") -> Any:
    """A copy of `result`, of the same types, that holds `tensors` in place of its own."""
    if isinstance(result, Tensor):
        return tensors[name]
    members = {key: with_tensors(member, tensors, _joined(name, key)) for key, member in _members(result).items()}
    if not members:
        return result
    if isinstance(result, list | tuple):
        return getattr(result, "_make", type(result))(members.values())
    changed = copy.copy(result)
    for key, member in members.items():
        if isinstance(result, Mapping):
            changed[key] = member
        else:
            object.__setattr__(changed, key, member)
    return changed


def main_name(shapes: Mapping[str, tuple[int, ...]], asked: str | None) -> str:
    """Which tensor is the result: the one asked for, one of a usual name, or else the first of the finest maps."""
    if not shapes:
        raise InputError("the module returns no tensor", "Return a tensor, or a tuple, dict or dataclass of tensors.")
    if asked is not None and asked not in shapes:
        names = ", ".join(name for name in shapes if name)
        remedy = f"Choose from: {names}." if names else "It returns one tensor: leave `output` out."
        raise InputError(f"the module has no output '{asked}'", remedy)
    # Beside a map, what is called `logits` may be the scores of the whole image.
    maps = {name: shape for name, shape in shapes.items() if len(shape) == 4} or shapes
    for name in (asked, *(name for name in _USUAL_NAMES if name in maps)):
        if name is not None:
            return name
    return max(maps, key=lambda name: math.prod(maps[name][2:]))
