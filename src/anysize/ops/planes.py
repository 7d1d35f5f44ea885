"""Steps on large channels-last maps that, when predicting on a CPU, make no more full-size copies than they must."""

import torch
import torch.nn.functional as F
from torch import Tensor

from anysize.ops.buffers import empty
from anysize.ops.tuning import may_tune

CELLS_AT_ONCE = 2048


def _is_lean(planes: Tensor) -> bool:
    if not (may_tune(planes) and planes.is_cpu) or torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"):
        return False
    return planes.dtype == torch.float32 and planes.ndim == 4 and planes.stride(1) == 1


def _empty_like(planes: Tensor, channels: int) -> Tensor:
    return empty(len(planes), *planes.shape[2:], channels).permute(0, 3, 1, 2)


def _cells(planes: Tensor) -> Tensor:
    return planes.permute(0, 2, 3, 1).flatten(0, 2)


def conv1x1(planes: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.conv2d` with a `weight` of (K, C, 1, 1)."""
    if not _is_lean(planes):
        return F.conv2d(planes, weight, bias)
    out = _empty_like(planes, len(weight))
    if bias is None:
        torch.mm(_cells(planes), weight.flatten(1).T, out=_cells(out))
    else:
        torch.addmm(bias, _cells(planes), weight.flatten(1).T, out=_cells(out))
    return out


def group_norm_(planes: Tensor, groups: int, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    """`torch.group_norm`, which may overwrite `planes`."""
    if not (_is_lean(planes) and planes.is_contiguous(memory_format=torch.channels_last)):
        return torch.group_norm(planes, groups, weight, bias, eps)

    def by_group(values: Tensor) -> Tensor:
        return values.view(groups, -1).mean(dim=1).repeat_interleave(len(values) // groups)

    for cells in _cells(planes).chunk(len(planes)):
        mean, chunks = by_group(cells.mean(dim=0)), cells.split(CELLS_AT_ONCE)
        squares = torch.stack([chunk.sub_(mean).square().sum(dim=0) for chunk in chunks]).sum(dim=0)
        torch.addcmul(bias, cells, weight * (by_group(squares) / len(cells) + eps).rsqrt(), out=cells)
    return planes


def add_resized_(planes: Tensor, coarse: Tensor) -> Tensor:
    """`planes` plus `coarse`, resized to it bilinearly. It may overwrite `planes`."""
    if not (_is_lean(planes) and _is_lean(coarse)):
        return F.interpolate(coarse, planes.shape[2:], mode="bilinear") + planes
    resized = _empty_like(planes, planes.shape[1])
    return planes.add_(torch.ops.aten.upsample_bilinear2d.out(coarse, planes.shape[2:], False, out=resized))
