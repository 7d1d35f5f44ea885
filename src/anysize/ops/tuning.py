"""The choice between an operation's tuned kernel and its plain PyTorch reference."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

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
    if torch.compiler.is_compiling() or torch.jit.is_tracing() or _plain.get():
        return False
    return type(tensor) is Tensor and not tensor.is_meta and os.environ.get("ANYSIZE_KERNELS") != "off"
