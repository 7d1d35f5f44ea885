"""Keeping large intermediate results off fresh memory, whose first touch costs more than most arithmetic on it."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from anysize.ops.heap import release_freed_memory
from anysize.ops.tuning import may_tune

_ALIGNMENT = 64
_HUGE_BYTES = 256 << 20
"""A larger block is mapped beside the heap, so whatever lies idle in the heap would add to the peak."""


def empty(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """As `torch.empty` on the CPU. NumPy asks Linux for huge pages, which are several times cheaper to touch."""
    size = math.prod(shape) * dtype.itemsize
    if size > _HUGE_BYTES:
        release_freed_memory()
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return torch.from_numpy(memory[start : start + size]).view(dtype).view(shape).detach()


def in_chunks(function: Callable[..., Tensor], *inputs: Tensor, rows: int) -> Tensor:
    """`function(*inputs)`, which treats each row of its inputs (..., R, C) alone, on at most `rows` at a time.

    Its transients then stay in the cache, and the allocator reuses them. With gradients they would all be kept
    anyway, so there is one call.
    """
    count = inputs[0].shape[-2]
    if torch.is_grad_enabled() or count <= rows:
        return function(*inputs)
    step = math.ceil(count / math.ceil(count / rows))
    parts = (function(*chunks) for chunks in zip(*(value.split(step, dim=-2) for value in inputs), strict=True))
    if not (inputs[0].is_cpu and may_tune(inputs[0])):
        return torch.cat(list(parts), dim=-2)
    for index, part in enumerate(parts):
        if index == 0:
            whole = empty(*part.shape[:-2], count, part.shape[-1], dtype=part.dtype)
        whole[..., index * step : (index + 1) * step, :] = part
    return whole
