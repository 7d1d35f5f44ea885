"""Avoiding new allocations on a CPU, where a page fault costs more than most arithmetic on the page.

Freed blocks are reused, layers run on one part of a large tensor at a time, and feature maps are updated in place.
"""

import ctypes
import math
import platform
from collections.abc import Callable
from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from anysize.ops.tuning import can_use_kernels

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
"""Parameters of glibc's `mallopt`."""
_MAX_REUSED_BYTES = 256 << 20
"""Larger blocks are mapped outside the heap, since fragmentation would waste more than reuse saves."""
_ALIGNMENT = 64

VALUES_PER_STRIP = 1 << 21
_MIN_STRIP_ROWS = 64
_STRIP_HALO = 4
"""The rows of context on each side of a strip: one for upsampling, and one for each of three 3x3 convolutions."""
CELLS_PER_CHUNK = 2048


@cache
def _load_glibc() -> ctypes.CDLL | None:
    if platform.system() != "Linux":
        return None
    libc = ctypes.CDLL(None)
    return libc if hasattr(libc, "gnu_get_libc_version") else None


def keep_freed_memory(largest: int = _MAX_REUSED_BYTES) -> None:
    """Make this process keep freed blocks of up to `largest` bytes for reuse. It affects only glibc."""
    if libc := _load_glibc():
        libc.mallopt(_M_MMAP_THRESHOLD, largest)
        libc.mallopt(_M_TRIM_THRESHOLD, 4 * largest)


def release_freed_memory() -> None:
    """Return the freed blocks that were kept to the operating system."""
    if libc := _load_glibc():
        libc.malloc_trim(0)


def allocate(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Return `torch.empty` on the CPU, but allocated by NumPy, whose huge pages cause far fewer page faults."""
    size = math.prod(shape) * dtype.itemsize
    if size > _MAX_REUSED_BYTES:
        release_freed_memory()  # This block is outside the heap, so idle heap memory would add to the peak.
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return torch.from_numpy(memory[start : start + size]).view(dtype).view(shape).detach()


def run_in_chunks(function: Callable[..., Tensor], *inputs: Tensor, rows: int) -> Tensor:
    """Return `function(*inputs)`, computed on at most `rows` rows of the inputs (..., R, C) at a time.

    The function must treat each row independently. Its intermediate tensors are then small, and their memory is
    reused. With gradients they would all be kept anyway, so there is a single call.
    """
    count = inputs[0].shape[-2]
    if torch.is_grad_enabled() or torch.compiler.is_exporting() or count <= rows:
        return function(*inputs)
    chunk_count = math.ceil(count / rows)
    step = math.ceil(count / chunk_count)
    results = (function(*chunks) for chunks in zip(*(value.split(step, dim=-2) for value in inputs), strict=True))
    if not (inputs[0].is_cpu and can_use_kernels(inputs[0])):
        return torch.cat(list(results), dim=-2)
    for index, result in enumerate(results):
        if index == 0:
            output = allocate(*result.shape[:-2], count, result.shape[-1], dtype=result.dtype)
        output[..., index * step : (index + 1) * step, :] = result
    return output


def run_in_strips(merge: Callable[[Tensor, Tensor], Tensor], coarse: Tensor, fine: Tensor) -> Tensor:
    """Return `merge(coarse, fine)`, computed in horizontal strips if the maps are large and on a CPU.

    `merge` is a decoder stage that upsamples `coarse` (N, C, h, w) to the size of `fine`. Its receptive field may
    extend at most `_STRIP_HALO` rows, and its normalisation layers must use fixed statistics when gradients are off.
    """
    height, width = fine.shape[2:]
    if torch.is_grad_enabled() or not (can_use_kernels(coarse) and coarse.is_cpu) or height != 2 * coarse.shape[2]:
        return merge(coarse, fine)
    values_per_row = width * (coarse.shape[1] + fine.shape[1])
    rows = max(VALUES_PER_STRIP // values_per_row // 8 * 8, _MIN_STRIP_ROWS)
    if height <= 3 * rows:
        return merge(coarse, fine)
    for top in range(0, height, rows):
        start, end = max(top - _STRIP_HALO, 0), min(top + rows + _STRIP_HALO, height)
        parts = (coarse[:, :, start // 2 : end // 2], fine[:, :, start:end])
        strip = merge(*(part.clone(memory_format=torch.channels_last) for part in parts))
        if top == 0:
            output = allocate(len(strip), height, width, strip.shape[1], dtype=strip.dtype).permute(0, 3, 1, 2)
        output[:, :, top : top + rows] = strip[:, :, top - start : top - start + rows]
    return output


def conv1x1(maps: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return `F.conv2d` of maps (N, C, H, W) with a weight (K, C, 1, 1), written straight into huge pages."""
    if not _is_channels_last_inference(maps):
        return F.conv2d(maps, weight, bias)
    output = _allocate_maps(maps, len(weight))
    if bias is None:
        torch.mm(_flatten_cells(maps), weight.flatten(1).T, out=_flatten_cells(output))
    else:
        torch.addmm(bias, _flatten_cells(maps), weight.flatten(1).T, out=_flatten_cells(output))
    return output


def group_norm_(maps: Tensor, groups: int, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    """Return `torch.group_norm` of maps (N, C, H, W), which may be overwritten."""
    if not (_is_channels_last_inference(maps) and maps.is_contiguous(memory_format=torch.channels_last)):
        return torch.group_norm(maps, groups, weight, bias, eps)

    def average_groups(per_channel: Tensor) -> Tensor:
        return per_channel.view(groups, -1).mean(dim=1).repeat_interleave(len(per_channel) // groups)

    for image in _flatten_cells(maps).chunk(len(maps)):
        mean = average_groups(image.mean(dim=0))
        squares = [chunk.sub_(mean).square().sum(dim=0) for chunk in image.split(CELLS_PER_CHUNK)]
        variance = average_groups(torch.stack(squares).sum(dim=0)) / len(image)
        torch.addcmul(bias, image, weight * (variance + eps).rsqrt(), out=image)
    return maps


def add_resized_(maps: Tensor, coarse: Tensor) -> Tensor:
    """Return maps (N, C, H, W), which may be overwritten, plus `coarse` resized bilinearly to H x W."""
    if not (_is_channels_last_inference(maps) and _is_channels_last_inference(coarse)):
        return F.interpolate(coarse, maps.shape[2:], mode="bilinear") + maps
    resized = _allocate_maps(maps, maps.shape[1])
    return maps.add_(torch.ops.aten.upsample_bilinear2d.out(coarse, maps.shape[2:], False, out=resized))


def _is_channels_last_inference(maps: Tensor) -> bool:
    """Return whether `maps` is a channels-last float32 batch on a CPU, with gradients and autocast off."""
    if not (can_use_kernels(maps) and maps.is_cpu) or torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"):
        return False
    return maps.dtype == torch.float32 and maps.ndim == 4 and maps.stride(1) == 1


def _allocate_maps(like: Tensor, channels: int) -> Tensor:
    return allocate(len(like), *like.shape[2:], channels).permute(0, 3, 1, 2)


def _flatten_cells(maps: Tensor) -> Tensor:
    """Reshape (N, C, H, W) to (N * H * W, C). For contiguous channels-last maps, this is a view."""
    return maps.permute(0, 2, 3, 1).flatten(0, 2)
