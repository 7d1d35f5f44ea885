"""RoIAlign over the levels of a pyramid: torchvision's, and a version that is quick on a CPU."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import roi_align


def cell_centres(boxes: Tensor, cells: int) -> tuple[Tensor, Tensor]:
    """The x and the y (R, cells) of the centres of a grid of cells x cells on boxes (R, 4)."""
    along = (torch.arange(cells, device=boxes.device) + 0.5) / cells
    left, top, right, bottom = boxes[:, :, None].unbind(1)
    return left + along * (right - left), top + along * (bottom - top)


class RoiAligner:
    """Pools regions from maps (N, C, h, w), whose cells lie `strides` pixels apart. It works in float32.

    Both methods take boxes (R, 4) as (left, top, right, bottom) in pixels, with the index (R,) of each one's image
    and level, and give (R, C, size, size): the mean of `samples` x `samples` bilinear samples in each cell.
    """

    def __init__(self, maps: Sequence[Tensor], strides: Sequence[int]) -> None:
        self.maps, self.strides = [level.float() for level in maps], strides
        self._table: Tensor | None = None

    def __call__(self, boxes: Tensor, images: Tensor, levels: Tensor, size: int, samples: int) -> Tensor:
        gather = (boxes.device.type == "cpu" or boxes.requires_grad) and not torch.compiler.is_exporting()
        method = self.gathered if gather else self.reference
        return method(boxes, images, levels, size, samples)

    def reference(self, boxes: Tensor, images: Tensor, levels: Tensor, size: int, samples: int) -> Tensor:
        pooled = boxes.new_zeros(boxes.shape[0], self.maps[0].shape[1], size, size)
        regions = torch.cat([images[:, None].float(), boxes], dim=1)
        for index, (level, stride) in enumerate(zip(self.maps, self.strides, strict=True)):
            own = (levels == index).nonzero()[:, 0]
            pooled[own] = roi_align(level, regions[own], size, 1 / stride, samples, aligned=True)
        return pooled

    def gathered(self, boxes: Tensor, images: Tensor, levels: Tensor, size: int, samples: int) -> Tensor:
        """Each cell as a weighted sum of rows of one table of all levels. Gradients also reach the boxes."""
        channels = self.maps[0].shape[1]
        if self._table is None:
            self._table = torch.cat([level.permute(0, 2, 3, 1).reshape(-1, channels) for level in self.maps])
        shapes = torch.tensor([level.shape[2:] for level in self.maps], device=boxes.device)
        counts = shapes.prod(1) * len(self.maps[0])
        height, width = shapes[levels, :, None].unbind(1)
        starts = (counts.cumsum(0) - counts)[levels, None] + images[:, None] * height * width
        x, y = cell_centres(boxes / boxes.new_tensor(self.strides)[levels, None], size * samples)
        (columns, column_shares), (rows, row_shares) = _taps(x, width), _taps(y, height)
        across, down = (len(boxes), 1, size, 1, 2 * samples), (len(boxes), size, 1, 2 * samples, 1)
        indices = (starts + rows * width).view(down) + columns.view(across)
        shares = (row_shares / samples**2).view(down) * column_shares.view(across)
        bag = 4 * samples**2
        pooled = F.embedding_bag(
            indices.view(-1, bag), self._table, per_sample_weights=shares.view(-1, bag), mode="sum"
        )
        return pooled.view(len(boxes), size, size, channels).permute(0, 3, 1, 2)


def _taps(positions: Tensor, length: Tensor) -> tuple[Tensor, Tensor]:
    """For positions (R, P) along an axis of `length` (R, 1) cells: the two cells round each and their shares (R, 2P).

    As in torchvision, the edge cells are repeated for one cell outwards, and all beyond is zero.
    """
    positions = positions - 0.5
    inside = (positions >= -1) & (positions <= length)
    positions = positions.nan_to_num().clamp(min=0).minimum(length - 1)
    low = positions.detach().long()
    share = positions - low
    cells = torch.stack([low, (low + 1).minimum(length - 1)], dim=2)
    return cells.flatten(1), (torch.stack([1 - share, share], dim=2) * inside[:, :, None]).flatten(1)
