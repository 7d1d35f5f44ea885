"""Running a network in a lower precision: half-precision floats, or 16-bit integers in a CPU's linear layers."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16, "int16": torch.float32}
"""The type of the activations in each precision."""

_uses_int16 = ContextVar("uses_int16", default=False)


@contextmanager
def use_precision(device: torch.device, precision: str) -> Iterator[None]:
    """Compute in a key of `DTYPES` in this thread."""
    dtype, token = DTYPES[precision], _uses_int16.set(precision == "int16")
    try:
        with emulate_half_precision(device, dtype), torch.autocast(device.type, dtype, dtype != torch.float32):
            yield
    finally:
        _uses_int16.reset(token)


def uses_int16() -> bool:
    return _uses_int16.get()


def has_native_half(dtype: torch.dtype) -> bool:
    """Return whether torch has fast CPU kernels for bfloat16 or float16 here. They may still be slower than float32."""
    check = "_is_mkldnn_bf16_supported" if dtype == torch.bfloat16 else "_is_mkldnn_fp16_supported"
    return bool(torch.backends.mkldnn.is_available() and getattr(torch.ops.mkldnn, check)())


def emulate_half_precision(device: torch.device, dtype: torch.dtype) -> AbstractContextManager[Any]:
    """Return a context that makes passes in bfloat16 or float16 usable on a CPU that has no instructions for them.

    Without it, torch falls back to loops that are tens of times slower than float32. Elsewhere it does nothing.
    """
    is_needed = device.type == "cpu" and dtype != torch.float32 and not has_native_half(dtype)
    return _Float32Matmuls(dtype) if is_needed else nullcontext()


_aten = torch.ops.aten
_ATTENTION = _aten._scaled_dot_product_flash_attention_for_cpu
_MATMUL_OPS = {
    *(_aten.convolution, _aten.convolution_backward, _aten.mm, _aten.addmm, _aten.bmm, _aten.baddbmm),
    *(_ATTENTION, _aten._scaled_dot_product_flash_attention_for_cpu_backward),
}


class _Float32Matmuls(TorchDispatchMode):
    """Multiplies half-precision tensors in float32 and rounds the result, as half-precision hardware does."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._half = dtype

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        half, kwargs = self._half, kwargs or {}
        if func.overloadpacket not in _MATMUL_OPS or args[0].dtype != half or "out" in kwargs:
            return func(*args, **kwargs)
        kwargs = {name: _cast(value, half, torch.float32) for name, value in kwargs.items()}
        result = func(*(_cast(value, half, torch.float32) for value in args), **kwargs)
        if isinstance(result, Tensor):
            return result.to(half)
        if func.overloadpacket is _ATTENTION:
            return result[0].to(half), result[1]  # The log-sum-exp is float32 in every precision.
        return tuple(_cast(value, torch.float32, half) for value in result)


def _cast(value: Any, old: torch.dtype, new: torch.dtype) -> Any:
    return value.to(new) if isinstance(value, Tensor) and value.dtype == old else value
