"""Values as bytes for another process. Reading them builds only arrays, paths and anysize's own data types."""

import io
import pickle
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import is_dataclass
from functools import partial
from importlib import import_module
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor

from anysize.errors import InputError
from anysize.ops.fields import Field

_DATA_TYPES = (Sequence, BaseModel, Field, InputError)


def _array(data: bytearray, dtype: str, shape: tuple[int, ...], is_scalar: bool) -> Any:
    array = np.frombuffer(data, dtype).reshape(shape)
    return array[()] if is_scalar else array


def _tensor(data: np.ndarray, dtype: str, shape: list[int], order: list[int], on_cpu: bool, device: Any) -> Tensor:
    packed = torch.empty(shape, dtype=getattr(torch, dtype.removeprefix("torch.")))
    _bytes_of(packed)[:] = data
    return packed.permute(np.argsort(order).tolist()).to("cpu" if on_cpu else device)


def _path(text: str) -> Path:
    return Path(text)


def _mapping(items: list[tuple[Any, Any]]) -> dict[Any, Any]:
    return dict(items)


def _bytes_of(contiguous: Tensor) -> np.ndarray:
    return contiguous.as_strided([contiguous.numel()], [1]).view(torch.uint8).numpy()


class _Writer(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, np.ndarray | np.generic):
            return _array, (bytearray(value.tobytes()), value.dtype.str, value.shape, isinstance(value, np.generic))
        if isinstance(value, Tensor):
            # The layout is kept, since it picks the kernel and so the rounding of whatever is computed next.
            order = sorted(range(value.ndim), key=value.stride().__getitem__, reverse=True)
            packed = value.detach().permute(order).contiguous().cpu()
            return _tensor, (_bytes_of(packed), str(value.dtype), list(packed.shape), order, value.is_cpu)
        if isinstance(value, OrderedDict):
            return _mapping, (list(value.items()),)
        if isinstance(value, PurePath):
            return _path, (str(value),)
        return NotImplemented


class _Reader(pickle.Unpickler):
    def __init__(self, data: bytes, device: torch.device | None) -> None:
        super().__init__(io.BytesIO(data))
        self._makers: dict[str, Any] = {maker.__name__: maker for maker in (_array, _path, _mapping)}
        self._makers["_tensor"] = partial(_tensor, device=device or "cpu")

    def find_class(self, module: str, name: str) -> Any:
        if module == __name__ and name in self._makers:
            return self._makers[name]
        if not (is_dataclass(kind := own_class(module, name)) or issubclass(kind, _DATA_TYPES)):
            raise pickle.UnpicklingError(f"{module}.{name} is not data")
        return kind


def own_class(module: str, name: str) -> type:
    """The class `name`, if anysize defines it in `module`."""
    if module.startswith("anysize.") and "__" not in module:
        kind = getattr(import_module(module), name, None)
        if isinstance(kind, type) and kind.__module__ == module:
            return kind
    raise pickle.UnpicklingError(f"{module}.{name} is not a class of anysize")


def encode(value: Any) -> bytearray:
    stream = io.BytesIO()
    _Writer(stream, protocol=5).dump(value)
    return bytearray(stream.getbuffer())


def decode(data: Any, device: torch.device | None = None) -> Any:
    """Tensors that were on an accelerator go to `device`."""
    return _Reader(data, device).load()


def as_message(value: Any) -> Tensor:
    return torch.frombuffer(encode(value), dtype=torch.uint8)
