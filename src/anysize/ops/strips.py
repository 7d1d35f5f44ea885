"""Running a decoder's finest layers strip by strip, so that what lies between them is small and stays in the cache."""

from collections.abc import Callable

import torch
from torch import Tensor

from anysize.ops.buffers import empty
from anysize.ops.tuning import may_tune

VALUES_AT_ONCE = 1 << 21
_FEWEST_ROWS = 64
_HALO = 4
"""Fine rows: one for enlarging, and one for each of up to three 3x3 convolutions."""


def in_strips(merge: Callable[[Tensor, Tensor], Tensor], coarse: Tensor, fine: Tensor) -> Tensor:
    """`merge(coarse, fine)`, which enlarges `coarse` (N, C, h, w) to `fine` and looks at most `_HALO` rows away.

    Its norms must use fixed statistics whenever gradients are off.
    """
    height, width = fine.shape[2:]
    if torch.is_grad_enabled() or not (may_tune(coarse) and coarse.is_cpu) or height != 2 * coarse.shape[2]:
        return merge(coarse, fine)
    rows = max(VALUES_AT_ONCE // (width * (coarse.shape[1] + fine.shape[1])) // 8 * 8, _FEWEST_ROWS)
    if height <= 3 * rows:
        return merge(coarse, fine)
    for top in range(0, height, rows):
        first, last = max(top - _HALO, 0), min(top + rows + _HALO, height)
        parts = (coarse[:, :, first // 2 : last // 2], fine[:, :, first:last])
        strip = merge(*(part.clone(memory_format=torch.channels_last) for part in parts))
        if not top:
            whole = empty(len(strip), height, width, strip.shape[1], dtype=strip.dtype).permute(0, 3, 1, 2)
        whole[:, :, top : top + rows] = strip[:, :, top - first : top - first + rows]
    return whole
