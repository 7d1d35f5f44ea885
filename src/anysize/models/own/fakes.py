"""Operations on fake tensors: PyTorch's meta tensors, which have shapes and no values."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# torch works out these fake results in Python, at a millisecond each. They are most of a network.
_KEEP_SHAPE = {"relu", "relu6", "leaky_relu", "gelu", "silu", "hardswish", "hardtanh", "sigmoid", "softmax", "dropout"}
_KEEP_POSITIONS = {"to", "long", "unsqueeze", "view", "reshape", "expand", "expand_as", "repeat", "__getitem__"}
_LAST_POSITION = "_anysize_last_position"


def _faked(value: Any) -> Any:
    if isinstance(value, list | tuple) and any(isinstance(item, Tensor) for item in value):
        items = [_faked(item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return value.to("meta") if isinstance(value, Tensor) else value


def _keeps_shape(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    if name == "batch_norm" and len(args) > 1:
        return args[1] is not None and args[0].shape[1:2] == args[1].shape
    if name == "layer_norm" and len(args) > 1:
        return not isinstance(args[1], int) and args[0].shape[-len(args[1]) :] == tuple(args[1])
    if name in ("instance_norm", "group_norm") and args:
        weight = kwargs.get("weight")
        return args[0].shape[2:].numel() > 1 and (weight is None or args[0].shape[1:2] == weight.shape)
    return name in _KEEP_SHAPE and len(args) > 0


def note_positions(name: str, given: list[Any], made: Tensor) -> None:
    """Keep the greatest of some fake indices, since only that tells whether a table of positions is long enough."""
    if not made.is_meta or made.is_floating_point() or not made.numel():
        return
    source = given[0]
    if name == "arange":
        numbers = [number for number in given if type(number) is int]
        if len(numbers) in (1, 2):
            setattr(made, _LAST_POSITION, numbers[-1] - 1)
    elif name in _KEEP_POSITIONS and isinstance(source, Tensor) and made.numel() >= source.numel():
        setattr(made, _LAST_POSITION, getattr(source, _LAST_POSITION, -1) if source.is_meta else int(source.max()))


def run_fake(func: Callable[..., Any], name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """`func`, called `name`, with all of its tensors made fake."""
    if name in ("embedding", "__getitem__") and len(args) > 1:
        indices, table = args[:2] if name == "embedding" else args[1::-1]
        if isinstance(indices, Tensor) and (last := getattr(indices, _LAST_POSITION, -1)) >= table.shape[0]:
            raise IndexError(f"position {last} is beyond a table of {len(table)}")
    if _keeps_shape(name, args, kwargs):
        return torch.empty(args[0].shape, dtype=args[0].dtype, device="meta")
    if name == "interpolate" and kwargs.get("mode") in ("bilinear", "bicubic"):
        kwargs = kwargs | {"mode": "nearest", "align_corners": None, "antialias": False}
    return func(*map(_faked, args), **{key: _faked(value) for key, value in kwargs.items()})
