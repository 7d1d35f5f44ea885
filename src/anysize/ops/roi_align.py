"""RoIAlign over the levels of a feature pyramid: torchvision's, and a version that is faster on a CPU."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from anysize.ops.devices import find_true_indices, make_constant


def compute_bin_centres(boxes: Tensor, bins: int) -> tuple[Tensor, Tensor]:
    """Divide each box (R, 4) into `bins` x `bins`, and return the x (R, bins) and the y (R, bins) of their centres."""
    fractions = (torch.arange(bins, device=boxes.device) + 0.5) / bins
    left, top, right, bottom = boxes[:, :, None].unbind(1)
    return left + fractions * (right - left), top + fractions * (bottom - top)


class RoiAligner:
    """Pools RoIs in float32 from feature maps (N, C, h, w), which have the given `strides` in pixels."""

    def __init__(self, maps: Sequence[Tensor], strides: Sequence[int]) -> None:
        self.maps, self.strides = [level.float() for level in maps], strides
        self._table: Tensor | None = None

    def __call__(self, boxes: Tensor, batch_indices: Tensor, levels: Tensor, size: int, sampling_ratio: int) -> Tensor:
        """Return (R, C, size, size), in which each bin is the mean of `sampling_ratio` ** 2 bilinear samples.

        `boxes` (R, 4) are (x1, y1, x2, y2) in pixels. `batch_indices` and `levels` (R,) select each box's map.
        """
        if (boxes.device.type == "cpu" or boxes.requires_grad) and not torch.compiler.is_exporting():
            return self._pool_embedding_bag(boxes, batch_indices, levels, size, sampling_ratio)
        return self._pool_torchvision(boxes, batch_indices, levels, size, sampling_ratio)

    def _pool_torchvision(
        self, boxes: Tensor, batch_indices: Tensor, levels: Tensor, size: int, sampling_ratio: int
    ) -> Tensor:
        """Reference implementation, which pools one level at a time."""
        from torchvision.ops import roi_align

        pooled = boxes.new_zeros(boxes.shape[0], self.maps[0].shape[1], size, size)
        rois = torch.cat([batch_indices[:, None].float(), boxes], dim=1)
        rows = find_true_indices([levels == index for index in range(len(self.maps))])
        for level, stride, on_level in zip(self.maps, self.strides, rows, strict=True):
            pooled[on_level] = roi_align(level, rois[on_level], size, 1 / stride, sampling_ratio, aligned=True)
        return pooled

    def _pool_embedding_bag(
        self, boxes: Tensor, batch_indices: Tensor, levels: Tensor, size: int, sampling_ratio: int
    ) -> Tensor:
        """Flatten all levels to (cells, C); each bin is a weighted sum of rows. It is differentiable in the boxes."""
        channels = self.maps[0].shape[1]
        if self._table is None:
            self._table = torch.cat([level.permute(0, 2, 3, 1).reshape(-1, channels) for level in self.maps])
        shapes = make_constant([level.shape[2:] for level in self.maps], levels)
        cells_per_level = shapes.prod(1) * len(self.maps[0])
        height, width = shapes[levels, :, None].unbind(1)
        level_starts = cells_per_level.cumsum(0) - cells_per_level
        map_starts = level_starts[levels, None] + batch_indices[:, None] * height * width

        x, y = compute_bin_centres(boxes / make_constant(self.strides, boxes)[levels, None], size * sampling_ratio)
        columns, column_weights = _find_neighbours(x, width)
        rows, row_weights = _find_neighbours(y, height)
        row_shape = len(boxes), size, 1, 2 * sampling_ratio, 1
        column_shape = len(boxes), 1, size, 1, 2 * sampling_ratio
        indices = (map_starts + rows * width).view(row_shape) + columns.view(column_shape)
        weights = (row_weights / sampling_ratio**2).view(row_shape) * column_weights.view(column_shape)
        per_bin = 4 * sampling_ratio**2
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
