"""RoIAlign over the levels of a feature pyramid: torchvision's, and a version that is faster on a CPU."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import roi_align


def compute_bin_centres(boxes: Tensor, bins: int) -> tuple[Tensor, Tensor]:
    """Divide each box (R, 4) into `bins` x `bins`, and return the x (R, bins) and the y (R, bins) of their centres."""
    fractions = (torch.arange(bins, device=boxes.device) + 0.5) / bins
    left, top, right, bottom = boxes[:, :, None].unbind(1)
    return left + fractions * (right - left), top + fractions * (bottom - top)


class RoiAligner:
    """Pools regions in float32 from feature maps (N, C, h, w), which have the given `strides` in pixels."""

    def __init__(self, maps: Sequence[Tensor], strides: Sequence[int]) -> None:
        self.maps, self.strides = [level.float() for level in maps], strides
        self._table: Tensor | None = None

    def __call__(self, boxes: Tensor, images: Tensor, levels: Tensor, size: int, samples: int) -> Tensor:
        """Return (R, C, size, size), in which each bin is the mean of `samples` x `samples` bilinear samples.

        `boxes` (R, 4) are (left, top, right, bottom) in pixels. `images` and `levels` (R,) index each box's map.
        """
        if (boxes.device.type == "cpu" or boxes.requires_grad) and not torch.compiler.is_exporting():
            return self.gather(boxes, images, levels, size, samples)
        return self.reference(boxes, images, levels, size, samples)

    def reference(self, boxes: Tensor, images: Tensor, levels: Tensor, size: int, samples: int) -> Tensor:
        """Pool with torchvision, one level at a time."""
        pooled = boxes.new_zeros(boxes.shape[0], self.maps[0].shape[1], size, size)
        regions = torch.cat([images[:, None].float(), boxes], dim=1)
        for index, (level, stride) in enumerate(zip(self.maps, self.strides, strict=True)):
            on_level = (levels == index).nonzero()[:, 0]
            pooled[on_level] = roi_align(level, regions[on_level], size, 1 / stride, samples, aligned=True)
        return pooled

    def gather(self, boxes: Tensor, images: Tensor, levels: Tensor, size: int, samples: int) -> Tensor:
        """Pool each bin as a weighted sum of rows of one table of all cells. Gradients also reach the boxes."""
        channels = self.maps[0].shape[1]
        if self._table is None:
            self._table = torch.cat([level.permute(0, 2, 3, 1).reshape(-1, channels) for level in self.maps])
        shapes = torch.tensor([level.shape[2:] for level in self.maps], device=boxes.device)
        counts = shapes.prod(1) * len(self.maps[0])
        height, width = shapes[levels, :, None].unbind(1)
        map_starts = (counts.cumsum(0) - counts)[levels, None] + images[:, None] * height * width

        x, y = compute_bin_centres(boxes / boxes.new_tensor(self.strides)[levels, None], size * samples)
        columns, column_weights = _find_neighbours(x, width)
        rows, row_weights = _find_neighbours(y, height)
        row_shape, column_shape = (len(boxes), size, 1, 2 * samples, 1), (len(boxes), 1, size, 1, 2 * samples)
        indices = (map_starts + rows * width).view(row_shape) + columns.view(column_shape)
        weights = (row_weights / samples**2).view(row_shape) * column_weights.view(column_shape)
        per_bin = 4 * samples**2
        pooled = F.embedding_bag(
            indices.view(-1, per_bin), self._table, per_sample_weights=weights.view(-1, per_bin), mode="sum"
        )
        return pooled.view(len(boxes), size, size, channels).permute(0, 3, 1, 2)


def _find_neighbours(positions: Tensor, length: Tensor) -> tuple[Tensor, Tensor]:
    """Return the two cells around each position (R, P) on an axis of `length` (R, 1), and their weights, as (R, 2P).

    As in torchvision, the edge cells are repeated for one cell outwards, and everything beyond that is zero.
    """
    positions = positions - 0.5
    inside = (positions >= -1) & (positions <= length)
    positions = positions.nan_to_num().clamp(min=0).minimum(length - 1)
    before = positions.detach().long()
    fraction = positions - before
    cells = torch.stack([before, (before + 1).minimum(length - 1)], dim=2)
    return cells.flatten(1), (torch.stack([1 - fraction, fraction], dim=2) * inside[:, :, None]).flatten(1)
