"""Choosing how this machine computes an operation: by a custom kernel, or by its PyTorch reference."""

import os
import pkgutil
import threading
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor

from anysize.ops.timing import measure_speedup

_kernels_off = ContextVar("kernels_off", default=False)


@contextmanager
def plain() -> Iterator[None]:
    """Use only plain PyTorch in this thread. ANYSIZE_KERNELS=off does the same for the whole process."""
    token = _kernels_off.set(True)
    try:
        yield
    finally:
        _kernels_off.reset(token)


def can_use_kernels(tensor: Tensor) -> bool:
    """Return False if kernels are switched off, if `tensor` is a meta tensor or a subclass, or while tracing."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or torch._C._are_functorch_transforms_active():
        return False
    switched_off = _kernels_off.get() or os.environ.get("ANYSIZE_KERNELS") == "off"
    return type(tensor) is Tensor and not tensor.is_meta and not switched_off


class Kernels:
    """The custom kernels of one operation. Each takes the same arguments as the PyTorch function `reference`.

    `paths` maps a device type to "module:function", so that Numba and Triton are imported only when needed. On its
    first use on a device, a kernel is compared with `reference` on the arguments that `example` draws from a random
    generator. If it fails or differs, there is one warning and the kernel is not used.

    Where torch's own operation may be faster, `workload` returns arguments of a typical size on which both are timed.
    The kernel is then used on a CPU only if it is `min_speedup` times as fast.
    """

    def __init__(
        self,
        name: str,
        reference: Callable[..., Any],
        example: Callable[[torch.Generator], tuple],
        workload: Callable[[], tuple] | None = None,
        min_speedup: float = 1.0,
        **paths: str,
    ) -> None:
        self.name, self.reference, self.example, self.paths = name, reference, example, paths
        self._workload, self._min_speedup = workload, min_speedup
        self._checked: dict[tuple[torch.device, bool], Callable[..., Any] | None] = {}
        self._lock = threading.Lock()

    def choose(self, tensor: Tensor) -> Callable[..., Any] | None:
        """Return the kernel for arguments like `tensor`, or None if the caller must use the reference."""
        if not can_use_kernels(tensor) or tensor.device.type not in self.paths or tensor.dtype == torch.float64:
            return None
        key = tensor.device, torch.is_grad_enabled()
        with self._lock:
            if key not in self._checked:
                # A new thread does not inherit the caller's autocast, inference mode or checkpointing hooks.
                with ThreadPoolExecutor(1) as thread:
                    self._checked[key] = thread.submit(self._load, *key).result()
            kernel = self._checked[key]
            return kernel if kernel is not None and (not tensor.is_cpu or self._is_faster(kernel)) else None

    def _is_faster(self, kernel: Callable[..., Any]) -> bool:
        if (workload := self._workload) is None:
            return True

        def prepare() -> tuple[Callable[[], object], Callable[[], object]]:
            arguments = workload()
            return partial(self.reference, *arguments), partial(kernel, *arguments)

        return measure_speedup(self.name, prepare) >= self._min_speedup

    def compare(self, kernel: Callable[..., Any], arguments: tuple, device: torch.device, gradients: bool) -> None:
        """Raise AssertionError unless `kernel` on `device` matches the reference on the CPU."""
        expected = _evaluate(self.reference, arguments, torch.device("cpu"), gradients)
        # torch.testing would import torch.distributed, which adds half a second to every command.
        for found, wanted in zip(_evaluate(kernel, arguments, device, gradients), expected, strict=True):
            is_alike = (found.shape, found.dtype) == (wanted.shape, wanted.dtype)
            if not (is_alike and torch.allclose(found, wanted, atol=1e-4, rtol=1e-4)):
                raise AssertionError("Its results are not close to those of plain PyTorch.")

    def load(self, device: torch.device, *, gradients: bool) -> Callable[..., Any]:
        """Import the kernel for `device` and return it. Raise an exception if it differs from the reference."""
        kernel: Callable[..., Any] = pkgutil.resolve_name(self.paths[device.type])
        self.compare(kernel, self.example(torch.Generator().manual_seed(0)), device, gradients)
        return kernel

    def _load(self, device: torch.device, gradients: bool) -> Callable[..., Any] | None:
        try:
            return self.load(device, gradients=gradients)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            cause = describe_error(error)
            message = f"The kernel for {self.name} does not work on {device} ({cause}). Slower plain PyTorch is used."
            warnings.warn(message, RuntimeWarning, stacklevel=1)
            return None


def describe_error(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line.rstrip('.')}"


def _evaluate(function: Callable[..., Any], arguments: tuple, device: torch.device, gradients: bool) -> list[Tensor]:
    """Run `function` on `device`. Return its results and, with `gradients`, its arguments' gradients, on the CPU."""
    copies = [
        value.detach().to(device, copy=True).requires_grad_(gradients and value.requires_grad)
        if isinstance(value, Tensor)
        else value
        for value in arguments
    ]
    result = function(*copies)
    results = list(result) if isinstance(result, tuple) else [result]
    if leaves := [value for value in copies if isinstance(value, Tensor) and value.requires_grad]:
        # With equal weights, a gradient that went to the wrong element would not be noticed.
        weights = torch.arange(result.numel(), device=device).cos().view(result.shape)
        results += torch.autograd.grad((result * weights).sum(), leaves)
    return [value.detach().cpu() for value in results]
