"""Tracing a forward pass operation by operation, on fake tensors or on real ones."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from anysize.geometry import Size
from anysize.models.size_contract import Activation

_METADATA_OPS = {"__get__", "size", "dim", "numel", "__len__", "is_contiguous", "is_floating_point", "_assert"}
_ACTIVATIONS: dict[str, Activation] = {
    "sigmoid": "sigmoid",
    "sigmoid_": "sigmoid",
    "expit": "sigmoid",
    "softmax": "softmax",
}
_ACTIVATION_PRESERVING_OPS = {
    *("interpolate", "upsample", "view", "reshape", "permute", "transpose", "squeeze", "unsqueeze", "__getitem__"),
    *("contiguous", "clone", "detach", "to", "float", "type_as", "clamp", "pad", "cat", "stack"),
}
_SHAPE_PRESERVING_OPS = {
    "relu",
    "relu6",
    "leaky_relu",
    "gelu",
    "silu",
    "hardswish",
    "hardtanh",
    "sigmoid",
    "softmax",
    "dropout",
}
_INDEX_PRESERVING_OPS = {"to", "long", "unsqueeze", "view", "reshape", "expand", "expand_as", "repeat", "__getitem__"}

# The names of the attributes with which the tracer tags tensors.
_ACTIVATION_TAG = "_anysize_activation"
_MAX_INDEX_TAG = "_anysize_max_index"


class TorchCall(NamedTuple):
    """One call of a torch function, with the shapes of its tensor arguments and the values of its integer ones."""

    name: str
    shapes: tuple[tuple[int, ...], ...]
    integers: tuple[int, ...]
    uses_stored_tensor: bool
    """Whether an argument is a weight, or another tensor that is known not to derive from the image."""

    def __str__(self) -> str:
        return f"`{self.name}` was given {' and '.join(map(str, self.shapes[:4]))}."


def get_activation(tensor: Tensor) -> Activation | None:
    """Return the sigmoid or softmax that produced a traced tensor, if it has only been reshaped or resized since."""
    return getattr(tensor, _ACTIVATION_TAG, None)


class OpTracer(TorchFunctionMode):
    """Counts the torch operations of a forward pass, and records those that can explain a failure.

    An operation with a fake argument gives a fake result. All others stay real, so that the masks and position tables
    that a module caches never become fake. With `fake_resizing`, `interpolate` always gives a fake result, since a
    position table resized for a huge image would not fit in memory.

    `capture_stack` takes the running frame. It is called at operations that can make the result wrong without raising
    an error, and what it returns is stored with them.
    """

    def __init__(self, capture_stack: Callable[[FrameType], Any], *, fake_resizing: bool) -> None:
        super().__init__()
        self._capture_stack, self._fake_resizing = capture_stack, fake_resizing
        self.op_count = 0
        self.map_sizes: list[Size] = []
        """The successive sizes of the feature maps."""
        self.first_rounding: tuple[TorchCall, Any] | None = None
        """The first downsampling whose factor does not divide the size."""
        self.last_batch_split: tuple[TorchCall, Any] | None = None
        """The last reshape that turned a batch of one into a larger batch."""
        self.failed_call: tuple[TorchCall, Exception] | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in _METADATA_OPS:
            return func(*args, **kwargs)
        arguments: list[Any] = []
        for value in (*args, *kwargs.values()):
            arguments += value if isinstance(value, list | tuple) else [value]
        tensors = [value for value in arguments if isinstance(value, Tensor)]
        fake = any(tensor.is_meta for tensor in tensors) or (self._fake_resizing and name == "interpolate")

        def describe_call() -> TorchCall:
            integers = tuple(value for value in arguments if type(value) is int)
            stored = any(isinstance(tensor, nn.Parameter) or (fake and not tensor.is_meta) for tensor in tensors)
            return TorchCall(name.strip("_"), tuple(tuple(tensor.shape) for tensor in tensors), integers, stored)

        try:
            result = _run_fake(func, name, args, kwargs) if fake else func(*args, **kwargs)
        except Exception as error:
            self.failed_call = describe_call(), error
            raise
        self.op_count += 1
        output = result[0] if isinstance(result, tuple) and result else result
        if isinstance(output, Tensor) and arguments:
            _tag_max_index(name, arguments, output)
            if tensors:
                self._record(name, tensors[0], output, describe_call)
        return result

    def _record(self, name: str, source: Tensor, output: Tensor, describe_call: Callable[[], TorchCall]) -> None:
        """Record what a successful operation did to its first tensor argument, `source`."""
        activation = get_activation(source) if name in _ACTIVATION_PRESERVING_OPS else _ACTIVATIONS.get(name)
        if activation:
            setattr(output, _ACTIVATION_TAG, activation)
        if name in ("view", "reshape") and output.ndim in (2, 4) and source.shape[:1] == (1,) and len(output) > 1:
            self.last_batch_split = describe_call(), self._capture_stack(sys._getframe())
        if output.ndim == source.ndim == 4 and any(kind in name for kind in ("conv", "pool", "shuffle")):
            before, after = source.shape[2:], (output.shape[2], output.shape[3])
            if after not in self.map_sizes[-1:]:
                self.map_sizes.append(after)
            # A factor below 1.5 comes from an unpadded convolution, and is not downsampling.
            rounds = any(old % new and old > 1.5 * new for old, new in zip(before, after, strict=True) if new)
            if rounds and self.first_rounding is None and "adaptive" not in name:
                self.first_rounding = describe_call(), self._capture_stack(sys._getframe())


def _run_fake(func: Callable[..., Any], name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """Call `func`, whose name is `name`, with all of its tensor arguments made fake."""
    if name in ("embedding", "__getitem__") and len(args) > 1:
        indices, table = (args[0], args[1]) if name == "embedding" else (args[1], args[0])
        if isinstance(indices, Tensor) and (max_index := getattr(indices, _MAX_INDEX_TAG, -1)) >= table.shape[0]:
            raise IndexError(f"position {max_index} is beyond a table of {len(table)}")
    # These two shortcuts save time: torch infers such shapes in Python, at about a millisecond each.
    if _keeps_shape(name, args, kwargs):
        return torch.empty(args[0].shape, dtype=args[0].dtype, device="meta")
    if name == "interpolate" and kwargs.get("mode") in ("bilinear", "bicubic"):
        kwargs = kwargs | {"mode": "nearest", "align_corners": None, "antialias": False}
    return func(*map(_make_fake, args), **{key: _make_fake(value) for key, value in kwargs.items()})


def _make_fake(value: Any) -> Any:
    if isinstance(value, list | tuple) and any(isinstance(item, Tensor) for item in value):
        items = [_make_fake(item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return value.to("meta") if isinstance(value, Tensor) else value


def _keeps_shape(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    """Return whether the call is certain to succeed, and to return the shape of its first argument."""
    if name == "batch_norm" and len(args) > 1:
        return args[1] is not None and args[0].shape[1:2] == args[1].shape
    if name == "layer_norm" and len(args) > 1:
        return not isinstance(args[1], int) and args[0].shape[-len(args[1]) :] == tuple(args[1])
    if name in ("instance_norm", "group_norm") and args:
        weight = kwargs.get("weight")
        return args[0].shape[2:].numel() > 1 and (weight is None or args[0].shape[1:2] == weight.shape)
    return name in _SHAPE_PRESERVING_OPS and len(args) > 0


def _tag_max_index(name: str, arguments: list[Any], output: Tensor) -> None:
    """Tag a fake tensor of indices with its largest value, so that `_run_fake` can detect an index error."""
    if not output.is_meta or output.is_floating_point() or not output.numel():
        return
    source = arguments[0]
    if name == "arange":
        bounds = [value for value in arguments if type(value) is int]
        if len(bounds) in (1, 2):
            setattr(output, _MAX_INDEX_TAG, bounds[-1] - 1)
    elif name in _INDEX_PRESERVING_OPS and isinstance(source, Tensor) and output.numel() >= source.numel():
        setattr(output, _MAX_INDEX_TAG, getattr(source, _MAX_INDEX_TAG, -1) if source.is_meta else int(source.max()))
