"""The sampling step of multi-scale deformable attention."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from anysize.geometry import Size
from anysize.ops.tuning import Kernels

Reader = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Takes the centres, offsets and logits of `deformable_attention`."""
_MOST_TOKENS = 1 << 24


def deformable_sample(maps: Sequence[Tensor], locations: Tensor, weights: Tensor) -> Tensor:
    """For each query and head, a weighted sum of bilinear samples from every level, as (N, Q, heads * D).

    `maps` holds one (N, heads, D, h, w) tensor a level. `locations` (N, Q, heads, levels, points, 2) are (x, y), with
    0 and 1 at the outer edges of a map and zeros beyond them. `weights` is (N, Q, heads, levels, points).
    """
    batch, queries = weights.shape[:2]
    # Points before queries: the sum over points then adds whole rows, which vectorises.
    grids = (2 * locations - 1).permute(3, 0, 2, 4, 1, 5).flatten(1, 2)
    factors = weights.permute(3, 0, 2, 4, 1).flatten(1, 2).contiguous()
    total = torch.zeros((), dtype=weights.dtype, device=weights.device)
    for planes, grid, factor in zip(maps, grids, factors, strict=True):
        samples = F.grid_sample(planes.flatten(0, 1), grid, align_corners=False)
        total = total + (samples * factor[:, None]).sum(dim=2)
    return total.reshape(batch, -1, queries).transpose(1, 2)


def cell_centres(sizes: Sequence[Size], device: torch.device) -> Tensor:
    """The centre of every cell of every level as (T, 2): x then y, from 0 to 1 across the map."""
    centres = []
    for size in sizes:
        rows, columns = ((torch.arange(side, device=device) + 0.5) / side for side in size)
        centres.append(torch.cartesian_prod(rows, columns).flip(1))
    return torch.cat(centres)


def deformable_attention(
    values: Tensor, sizes: Sequence[Size], centres: Tensor, offsets: Tensor, logits: Tensor
) -> Tensor:
    """What queries at `centres` (Q, 2) read from `values` (N, T, heads, D), as (N, Q, heads * D). All are float32.

    The T tokens are the cells of levels of `sizes`, row by row. `offsets` (N, Q, heads, levels, points, 2) are (x, y)
    in cells of their level. The samples' weights are the softmax of `logits` (N, Q, heads, levels * points).
    """
    return _sample_maps(_as_maps(values, sizes), centres, offsets, logits)


def reader(values: Tensor, sizes: Sequence[Size]) -> Reader:
    """`deformable_attention` with its first two arguments bound, by a kernel where there is one."""
    # A GPU adds up gradients in no fixed order. Asked for one, torch's own operation says so.
    unordered = values.requires_grad and not values.is_cpu and torch.are_deterministic_algorithms_enabled()
    kernel = None if unordered or values.shape[1] > _MOST_TOKENS else KERNELS.choose(values)
    if kernel is None:
        return partial(_sample_maps, _as_maps(values, sizes))
    # The CPU's kernel wants each head's values together. Arranged here, they serve every chunk of queries.
    return partial(kernel, values.transpose(1, 2).contiguous().transpose(1, 2) if values.is_cpu else values, sizes)


def _as_maps(values: Tensor, sizes: Sequence[Size]) -> list[Tensor]:
    levels = values.split([height * width for height, width in sizes], dim=1)
    return [
        level.permute(0, 2, 3, 1).unflatten(3, size).contiguous() for level, size in zip(levels, sizes, strict=True)
    ]


def _sample_maps(maps: Sequence[Tensor], centres: Tensor, offsets: Tensor, logits: Tensor) -> Tensor:
    extents = centres.new_tensor([(planes.shape[4], planes.shape[3]) for planes in maps])
    locations = centres[:, None, None, None] + offsets / extents[:, None]
    return deformable_sample(maps, locations, logits.softmax(dim=3).view(offsets.shape[:5]))


def _example(generator: torch.Generator) -> tuple:
    sizes = [(1, 3), (2, 6), (4, 12)]
    centres = cell_centres(sizes, torch.device("cpu"))
    shapes = (2, len(centres), 2, 32), (2, len(centres), 2, 3, 4, 2), (2, len(centres), 2, 12)
    values, offsets, logits = (torch.randn(shape, generator=generator, requires_grad=True) for shape in shapes)
    # On a cell's centre the gradient jumps, and rounding would decide the comparison. These stay between eighths.
    return values, sizes, centres, (8 * offsets).round() / 8 + 1 / 16, logits


KERNELS = Kernels(
    "deformable attention",
    deformable_attention,
    _example,
    cpu="anysize.ops.cpu.deformable:attend",
    cuda="anysize.ops.gpu.deformable:attend",
)
