"""Following a forward pass operation by operation, on fake tensors or on real ones."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from anysize.geometry import Size
from anysize.models.own.contract import Squash
from anysize.models.own.fakes import note_positions, run_fake

_QUESTIONS = {"__get__", "size", "dim", "numel", "__len__", "is_contiguous", "is_floating_point", "_assert"}
_SQUASHES: dict[str, Squash] = {"sigmoid": "sigmoid", "sigmoid_": "sigmoid", "expit": "sigmoid", "softmax": "softmax"}
_KEEP_VALUES = {
    *("interpolate", "upsample", "view", "reshape", "permute", "transpose", "squeeze", "unsqueeze", "__getitem__"),
    *("contiguous", "clone", "detach", "to", "float", "type_as", "clamp", "pad", "cat", "stack"),
}
_SQUASHED_BY = "_anysize_squashed_by"


class Call(NamedTuple):
    """One operation of torch."""

    name: str
    shapes: tuple[tuple[int, ...], ...]
    """Of the tensors that it was given."""
    numbers: tuple[int, ...]
    """The whole numbers that it was given."""
    stored: bool
    """Whether one of the tensors is known not to come from the image."""

    def __str__(self) -> str:
        return f"`{self.name}` was given {' and '.join(map(str, self.shapes[:4]))}."


def squash_of(tensor: Tensor) -> Squash | None:
    """The function that made probabilities of a tensor under a `Watcher`, if it has only been rearranged since."""
    return getattr(tensor, _SQUASHED_BY, None)


class Watcher(TorchFunctionMode):
    """What is computed from a fake (meta) tensor is fake; all else stays real, so the module's weights and its
    caches of masks and positions are never replaced by fakes.

    `locate` is called with the running frame at operations that may spoil the result without an error. For a
    `huge` image, position tables are resized as fakes too.
    """

    def __init__(self, locate: Callable[[FrameType], Any], *, huge: bool) -> None:
        super().__init__()
        self._locate, self._huge = locate, huge
        self.steps = 0
        self.maps: list[Size] = []
        """The sizes of the feature maps, as they change."""
        self.rounded: tuple[Call, Any] | None = None
        """The first downsampling of a size that it does not divide."""
        self.regrouped: tuple[Call, Any] | None = None
        """The last reshaping of one image into several."""
        self.failed: tuple[Call, Exception] | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in _QUESTIONS:
            return func(*args, **kwargs)
        given = (*args, *kwargs.values())
        flat = [item for value in given for item in (value if isinstance(value, list | tuple) else (value,))]
        tensors = [item for item in flat if isinstance(item, Tensor)]
        fake = any(tensor.is_meta for tensor in tensors) or (self._huge and name == "interpolate")

        def call() -> Call:
            numbers = tuple(item for item in flat if type(item) is int)
            stored = any(isinstance(own, nn.Parameter) or (fake and not own.is_meta) for own in tensors)
            return Call(name.strip("_"), tuple(tuple(tensor.shape) for tensor in tensors), numbers, stored)

        try:
            result = run_fake(func, name, args, kwargs) if fake else func(*args, **kwargs)
        except Exception as error:
            self.failed = call(), error
            raise
        self.steps += 1
        made = result[0] if isinstance(result, tuple) and result else result
        if isinstance(made, Tensor) and flat:
            note_positions(name, flat, made)
        if not isinstance(made, Tensor) or not tensors:
            return result
        if squash := _SQUASHES.get(name) or (name in _KEEP_VALUES and squash_of(tensors[0])):
            setattr(made, _SQUASHED_BY, squash)
        if name in ("view", "reshape") and made.ndim in (2, 4) and tensors[0].shape[:1] == (1,) and len(made) > 1:
            self.regrouped = call(), self._locate(sys._getframe())
        if made.ndim == tensors[0].ndim == 4 and any(kind in name for kind in ("conv", "pool", "shuffle")):
            before, after = tensors[0].shape[2:], (made.shape[2], made.shape[3])
            if after not in self.maps[-1:]:
                self.maps.append(after)
            halved = any(old % new and old > 1.5 * new for old, new in zip(before, after, strict=True) if new)
            if halved and self.rounded is None and "adaptive" not in name:
                self.rounded = call(), self._locate(sys._getframe())
        return result
