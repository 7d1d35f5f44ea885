"""The choice between an operation's tuned kernel and its plain PyTorch reference."""

import os
import pkgutil
import threading
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

_plain = ContextVar("plain", default=False)


@contextmanager
def plain() -> Iterator[None]:
    """Run only plain PyTorch in this thread. ANYSIZE_KERNELS=off does the same for a whole process."""
    token = _plain.set(True)
    try:
        yield
    finally:
        _plain.reset(token)


def may_tune(tensor: Tensor) -> bool:
    """False for tensors that hold no data, and while a graph is recorded: it would miss what a kernel does."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or torch._C._are_functorch_transforms_active():
        return False
    switched_off = _plain.get() or os.environ.get("ANYSIZE_KERNELS") == "off"
    return type(tensor) is Tensor and not tensor.is_meta and not switched_off


class Kernels:
    """An operation's kernels, as "module:function" for each kind of device. They take what `reference` takes.

    On its first use on a device, a kernel is compared with `reference` on the arguments that `example` draws from a
    generator. If it fails or differs, there is one warning, and it is not used.
    """

    def __init__(
        self, name: str, reference: Callable[..., Any], example: Callable[[torch.Generator], tuple], **paths: str
    ) -> None:
        self.name, self.reference, self.example, self.paths = name, reference, example, paths
        self._checked: dict[tuple[torch.device, bool], Callable[..., Any] | None] = {}
        self._lock = threading.Lock()

    def choose(self, tensor: Tensor) -> Callable[..., Any] | None:
        """The kernel for arguments like `tensor`, or None where the reference must run."""
        if not may_tune(tensor) or tensor.device.type not in self.paths or tensor.dtype == torch.float64:
            return None
        key = tensor.device, torch.is_grad_enabled()
        with self._lock:
            if key not in self._checked:
                # A new thread is free of this one's autocast, inference mode and checkpointing hooks.
                with ThreadPoolExecutor(1) as clean:
                    self._checked[key] = clean.submit(self._load, *key).result()
        return self._checked[key]

    def compare(self, kernel: Callable[..., Any], arguments: tuple, device: torch.device, gradients: bool) -> None:
        """Raise AssertionError unless `kernel` on `device` gives what the reference gives on the CPU."""
        expected = _outcome(self.reference, arguments, torch.device("cpu"), gradients)
        torch.testing.assert_close(_outcome(kernel, arguments, device, gradients), expected, atol=1e-4, rtol=1e-4)

    def _load(self, device: torch.device, gradients: bool) -> Callable[..., Any] | None:
        try:
            kernel = pkgutil.resolve_name(self.paths[device.type])
            self.compare(kernel, self.example(torch.Generator().manual_seed(0)), device, gradients)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
            message = f"The kernel for {self.name} does not work on {device} ({cause}). Slower plain PyTorch is used."
            warnings.warn(message, RuntimeWarning, stacklevel=1)
            return None
        return kernel


def _outcome(function: Callable[..., Any], arguments: tuple, device: torch.device, gradients: bool) -> list[Tensor]:
    """The results on the CPU and, with `gradients`, those of the arguments that require one."""
    moved = [
        value.detach().to(device, copy=True).requires_grad_(gradients and value.requires_grad)
        if isinstance(value, Tensor)
        else value
        for value in arguments
    ]
    result = function(*moved)
    results = list(result) if isinstance(result, tuple) else [result]
    if leaves := [value for value in moved if isinstance(value, Tensor) and value.requires_grad]:
        uneven = torch.arange(result.numel(), device=device).cos().view(result.shape)
        results += torch.autograd.grad((result * uneven).sum(), leaves)
    return [value.detach().cpu() for value in results]
