"""Whether bfloat16 is faster than float32 on this machine's CPU."""

import platform
import time
from contextlib import suppress
from functools import cache

import torch
import torch.nn.functional as F

from anysize.errors import InputError
from anysize.io.atomic import write_text
from anysize.io.cache_folder import cache_folder
from anysize.io.digest import value_digest

_MIN_SPEEDUP = 1.4
"""Casts and the layers that stay in float32 use up a smaller gain."""


@cache
def is_bf16_faster() -> bool:
    """Time a convolution. The answer is cached on disk, so that a busy moment cannot change later predictions."""
    if not (torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()):
        return False
    folder = cache_folder()
    machine = value_digest(platform.node(), torch.backends.cpu.get_cpu_capability(), str(torch.__version__))
    path = None if folder is None else folder / f"precision-{machine[:16]}"
    with suppress(OSError):
        if path is not None:
            return path.read_bytes() == b"bf16"
    is_faster = _time_convolution(torch.float32) > _MIN_SPEEDUP * _time_convolution(torch.bfloat16)
    with suppress(OSError, InputError):
        if path is not None:
            write_text(path, "bf16" if is_faster else "fp32")
    return is_faster


def _time_convolution(dtype: torch.dtype) -> float:
    maps = torch.ones(4, 64, 64, 64, dtype=dtype).contiguous(memory_format=torch.channels_last)
    weight, seconds = torch.ones(64, 64, 3, 3, dtype=dtype), []
    for _ in range(8):
        started = time.perf_counter()
        F.conv2d(maps, weight, padding=1)
        seconds.append(time.perf_counter() - started)
    return min(seconds)
