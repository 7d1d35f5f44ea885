"""Reading PyTorch and safetensors checkpoints without executing code from them.

`torch.load(weights_only=True)` rejects a file that contains objects other than tensors, as nearly every training
checkpoint does. Here such objects become placeholders, so nothing named in a file is ever imported or called.
"""

import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor

from anysize.errors import InputError

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_MAX_EXPANSION = 100
"""How many times larger than its file a checkpoint's tensors may be. Weights barely compress at all."""
_STORAGES = {
    "Float": torch.float32,
    "Double": torch.float64,
    "Half": torch.float16,
    "BFloat16": torch.bfloat16,
    "Long": torch.int64,
    "Int": torch.int32,
    "Short": torch.int16,
    "Char": torch.int8,
    "Byte": torch.uint8,
    "Bool": torch.bool,
    "ComplexFloat": torch.complex64,
    "Untyped": torch.uint8,
}


class Placeholder(dict[Any, Any]):
    """Replaces a pickled object of a class that is not in `_REBUILDERS`. It keeps only the items of a mapping."""

    __hash__ = object.__hash__  # type: ignore[assignment]

    def __init__(self, *_: Any, **__: Any) -> None:
        super().__init__()

    def __call__(self, *_: Any, **__: Any) -> "Placeholder":
        return Placeholder()

    def _discard(self, _: Any) -> None:
        pass

    __setstate__ = append = extend = add = _discard


class _DType:
    """A pickled NumPy dtype. NumPy's unpickling would trust the flags in the file and allow arrays of objects."""

    def __init__(self, code: str, *_: Any) -> None:
        self.code = code

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.code = state[1] + self.code

    def decode(self, data: Any) -> np.ndarray | None:
        """Return the bytes `data` as a flat array, or None if the dtype is neither numeric nor text."""
        if self.code.lstrip("<>|=")[0] not in "biufSU" or self.code[1:] in ("S0", "U0"):
            return None
        return np.frombuffer(data.encode("latin-1") if isinstance(data, str) else data, np.dtype(self.code))


class _Array(np.ndarray):
    """A pickled NumPy array. An array of Python objects is left empty."""

    def __setstate__(self, state: Any) -> None:
        *_, shape, dtype, fortran, data = state
        if (values := _DType.decode(dtype, data)) is not None:
            checked: Any = 1, values.reshape(shape).shape, values.dtype, bool(fortran), values.tobytes()
            super().__setstate__(checked)


def _rebuild_scalar(dtype: _DType, data: Any) -> Any:
    values = _DType.decode(dtype, data)
    return Placeholder() if values is None else values.item()


def _rebuild_tensor(storage: Tensor, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], *_: Any) -> Tensor:
    return Tensor.as_strided(storage, shape, strides, offset)


_REBUILDERS: dict[str, Any] = {
    "collections.OrderedDict": OrderedDict,
    "builtins.set": set,
    "builtins.bytes": lambda: b"",
    "_codecs.encode": lambda text, _: str.encode(text, "latin-1"),
    "torch.Size": tuple,
    "torch._utils._rebuild_tensor": _rebuild_tensor,
    "torch._utils._rebuild_tensor_v2": _rebuild_tensor,
    "torch._utils._rebuild_parameter": lambda tensor, *_: tensor,
    "torch._utils._rebuild_parameter_with_state": lambda tensor, *_: tensor,
    "torch._tensor._rebuild_from_type_v2": lambda rebuild, _, arguments, __: rebuild(*arguments),
    "numpy.dtype": _DType,
    "numpy.core.multiarray._reconstruct": lambda *_: _Array(0),
    "numpy.core.multiarray.scalar": _rebuild_scalar,
    **{f"torch.{name}Storage": dtype for name, dtype in _STORAGES.items()},
}


class _Unpickler(pickle.Unpickler):
    """Allocates the storages that a pickle refers to, up to `max_bytes` in all. The caller then reads their data."""

    def __init__(self, file: IO[bytes], max_bytes: int = 0) -> None:
        super().__init__(file, encoding="latin-1")
        self.storages: dict[str, Tensor] = {}
        self.bytes_left = max_bytes

    def find_class(self, module: str, name: str) -> Any:
        module = module.replace("__builtin__", "builtins").replace("numpy._core", "numpy.core")
        return _REBUILDERS.get(f"{module.replace('torch.storage', 'torch')}.{name}", Placeholder)

    def persistent_load(self, pid: Any) -> Any:
        if pid[0] != "storage":
            return Placeholder
        dtype, key, _device, count = pid[1:5]
        if key not in self.storages:
            self.bytes_left -= count * dtype.itemsize
            if self.bytes_left < 0:
                raise ValueError("its tensors are larger than the file")
            self.storages[key] = torch.empty(count, dtype=dtype)
        view = pid[5] if len(pid) > 5 else None  # The legacy format can give (key, offset, length) of a slice.
        return self.storages[key] if view is None else self.storages[key][view[1] : view[1] + view[2]]


def _read_storage(storage: Tensor, file: Any) -> None:
    target = memoryview(storage.view(torch.uint8).numpy().data)
    if file.readinto(target) != len(target):
        raise EOFError("a tensor is cut short")


def _read_zip(path: Path) -> Any:
    with zipfile.ZipFile(path) as archive:
        names = [name for name in archive.namelist() if name.endswith("/data.pkl") and name.count("/") == 1]
        if not names:
            raise InputError("is a zip archive, not a checkpoint", "Unpack it and give the .pth file inside.", path)
        folder = names[0].removesuffix("data.pkl")
        if f"{folder}byteorder" in archive.namelist() and archive.read(f"{folder}byteorder") != b"little":
            raise InputError("was saved on a big-endian machine", "Save it again there as safetensors.", path)
        with archive.open(names[0]) as file:
            unpickler = _Unpickler(file, _MAX_EXPANSION * path.stat().st_size)
            content = unpickler.load()
        for key, storage in unpickler.storages.items():
            with archive.open(f"{folder}data/{key}") as file:
                _read_storage(storage, file)
    return content


def _read_legacy(path: Path) -> Any:
    """Read the format used before torch 1.6: three header pickles, the content, the storage keys, then the data."""
    with path.open("rb") as file:
        if _Unpickler(file).load() != _LEGACY_MAGIC:
            raise InputError("is a plain pickle, not a PyTorch checkpoint", "Give a file saved by torch.save.", path)
        for _ in ("protocol", "system"):
            _Unpickler(file).load()
        unpickler = _Unpickler(file, path.stat().st_size)
        content = unpickler.load()
        for key in _Unpickler(file).load():
            file.read(8)  # The number of elements, which is known already.
            _read_storage(unpickler.storages.pop(key), file)
    if unpickler.storages:
        raise EOFError("a tensor is missing")
    return content


def _read_safetensors(path: Path) -> Any:
    from safetensors.torch import load_file

    return load_file(path)


def _choose_reader(path: Path) -> Callable[[Path], Any]:
    try:
        with path.open("rb") as file:
            start = file.read(64)
    except OSError as error:
        raise InputError(f"cannot be read ({error.strerror or error})", "Give a checkpoint file.", path) from error
    # A safetensors file begins with the 8-byte length of its JSON header.
    if start[8:9] == b"{" and int.from_bytes(start[:8], "little") < 2**32:
        return _read_safetensors
    if start.startswith(b"PK"):
        return _read_zip
    if start.startswith(b"\x80"):
        return _read_legacy
    if start.startswith(b"version https://git-lfs"):
        raise InputError("is a Git LFS pointer, not the weights", "Fetch them with `git lfs pull`.", path)
    cause = "is not a PyTorch or safetensors checkpoint" if start else "is empty"
    raise InputError(cause, "Check the path, or download the file again.", path)


def read_checkpoint(path: Path) -> dict[Any, Any]:
    """Read a `torch.save` or safetensors file. Tensors are on the CPU, and unknown objects become `Placeholder`s."""
    read = _choose_reader(path)
    try:
        content = read(path)
    except InputError:
        raise
    except Exception as error:  # Damaged bytes make an unpickler raise any exception at all.
        cause = f"is damaged or cut short ({str(error) or type(error).__name__})"
        raise InputError(cause, "Copy or download the checkpoint again.", path) from error
    if not isinstance(content, dict) or (isinstance(content, Placeholder) and not content):
        remedy = "Save it with torch.save(model.state_dict(), FILE)."
        raise InputError("contains a whole pickled object, not a dictionary of weights", remedy, path)
    return content
