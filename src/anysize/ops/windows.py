"""Swin's attention inside shifted windows, between its two projections."""

import torch
from torch import Tensor

from anysize.ops.tuning import Kernels

BLOCKED = -100.0
"""Added to the scores of cells that only the shift brought together. The published weights were trained with this."""


def window_attention(projected: Tensor, padding: Tensor, bias: Tensor, side: int, shift: int) -> Tensor:
    """The definition: queries, keys and values (N, H, W, 3, heads, D) to the mixed values (N, H, W, heads * D).

    The map is filled to whole windows with `padding` (3, heads, D), and then rolled up and left by `shift`. `bias` is
    (heads, cells, cells), by query and then key.
    """
    images, height, width = projected.shape[:3]
    rows, columns = (torch.arange(length + -length % side, device=bias.device) for length in (height, width))
    row, column = (index.view(-1, side) + shift for index in (rows, columns))
    row, column = torch.broadcast_tensors(row[:, None, :, None], column[None, :, None, :])
    row, column = row.reshape(-1, side**2), column.reshape(-1, side**2)
    wraps = 2 * (row >= len(rows)) + (column >= len(columns))
    row, column = row % len(rows), column % len(columns)

    padded = padding.repeat(images, len(rows), len(columns), 1, 1, 1)
    padded[:, :height, :width] = projected
    queries, keys, values = padded[:, row, column].permute(3, 0, 1, 4, 2, 5)
    scores = queries @ keys.mT / keys.shape[4] ** 0.5 + bias
    scores = scores + BLOCKED * (wraps[:, None, :, None] != wraps[:, None, None, :])
    mixed = torch.zeros_like(padded[:, :, :, 0])
    mixed[:, row, column] = (scores.softmax(dim=4) @ values).transpose(2, 3)
    return mixed[:, :height, :width].flatten(3)


def _example(generator: torch.Generator) -> tuple:
    shapes = (2, 9, 6, 3, 2, 32), (3, 2, 32), (2, 25, 25)
    return *(torch.randn(shape, generator=generator, requires_grad=True) for shape in shapes), 5, 2


KERNELS = Kernels("window attention", window_attention, _example, cpu="anysize.ops.cpu.windows:attend")
