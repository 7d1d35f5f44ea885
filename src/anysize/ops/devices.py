"""Using a GPU without waiting for it, and without the layouts that Apple's GPUs get wrong.

A host sync makes the CPU wait until the GPU has done all queued work, and the GPU then idles until more is queued.
Reading a value causes one, as do a blocking upload and any operation whose output shape depends on values.
"""

from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

M = TypeVar("M", bound=nn.Module)

_LAYOUT_SENSITIVE = (nn.BatchNorm2d, nn.MaxPool2d, nn.AvgPool2d, nn.AdaptiveAvgPool2d)


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor to `device` without a host sync. Only CUDA keeps the source safe until such a copy is done."""
    return tensor.to(device, non_blocking=device.type == "cuda")


def make_constant(values: Any, like: Tensor) -> Tensor:
    """Return `like.new_tensor(values)`, without a host sync."""
    return upload(torch.tensor(values, dtype=like.dtype, device="cpu"), like.device)


def find_true_indices(masks: Sequence[Tensor]) -> list[Tensor]:
    """Return the indices of the true entries of each one-dimensional mask, with one host sync for all of them."""
    if masks[0].is_cpu or torch.compiler.is_exporting():
        return [mask.nonzero()[:, 0] for mask in masks]
    counts = torch.stack([mask.sum() for mask in masks]).tolist()
    ranks = torch.arange(1, max(counts) + 1, device=masks[0].device)
    return [torch.searchsorted(mask.cumsum(0), ranks[:count]) for mask, count in zip(masks, counts, strict=True)]


def get_memory_format(device: torch.device) -> torch.memory_format:
    """Return channels-last, in which convolutions are fastest, except on `mps`.

    There BatchNorm and pooling give wrong results or crash in that layout (pytorch issues 174345, 175189 and 175190).
    """
    return torch.contiguous_format if device.type == "mps" else torch.channels_last


def make_contiguous_on_mps(maps: Tensor) -> Tensor:
    return maps.contiguous() if maps.is_mps else maps


def make_input_contiguous(layer: nn.Module, inputs: tuple) -> tuple:
    """A forward pre-hook. Permuting tokens gives channels-last maps whatever the layout of the weights."""
    return make_contiguous_on_mps(inputs[0]), *inputs[1:]


def move_to_device(module: M, device: torch.device) -> M:
    """Move a module to `device`, in the layout that suits it."""
    for layer in module.modules() if device.type == "mps" else ():
        if isinstance(layer, _LAYOUT_SENSITIVE) and make_input_contiguous not in layer._forward_pre_hooks.values():
            layer.register_forward_pre_hook(make_input_contiguous)
    return module.to(device=device, memory_format=get_memory_format(device))  # type: ignore[call-overload]
