"""The operations of transformers that have custom kernels, each defined by a reference in plain PyTorch.

They are three kinds of attention, the feed-forward block, and the step from Mask2Former's masks to class scores.
"""

from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from anysize.geometry import Size, Window
from anysize.ops.devices import make_constant
from anysize.ops.fields import ResizedField, StoredField, best_class
from anysize.ops.precision import uses_int16
from anysize.ops.tuning import Kernels, can_use_kernels

SHIFT_MASK_VALUE = -100.0
"""Swin adds this to the attention logit of two cells that share a window only because the shift wrapped round."""
_MAX_KERNEL_TOKENS = 1 << 24
"""The CPU kernel for deformable attention stores token indices in float32, which is exact up to here."""
_MAX_INT16_TOKENS = 2048
"""Among more tokens, too much of the attention would be in weights that round to zero."""
MIN_MLP_ROWS_PER_THREAD = 128
"""The feed-forward kernel splits only rows between threads. With fewer rows, torch's matmul is faster."""

DeformableSampler = Callable[[Tensor, Tensor, Tensor], Tensor]
"""A function of the centres, offsets and logits of `deformable_attention`."""


def self_attention(qkv: Tensor) -> Tensor:
    """Return attention (N, T, heads * D) among all tokens, given their queries, keys and values (N, T, 3, heads, D)."""
    return F.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4)).transpose(1, 2).flatten(2)


def fast_self_attention(qkv: Tensor) -> Tensor:
    """Return `self_attention`. In the precisions `int16` and `bf16`, a CPU uses its kernel where that is faster."""
    if not (can_use_kernels(qkv) and qkv.is_cpu) or torch.is_grad_enabled():
        return self_attention(qkv)
    is_suitable = (uses_int16() or qkv.dtype == torch.bfloat16) and qkv.shape[1] <= _MAX_INT16_TOKENS
    kernel = ATTENTION_KERNELS[qkv.dtype].choose(qkv) if is_suitable and qkv.shape[4] % 32 == 0 else None
    return (kernel or self_attention)(qkv)


def _make_attention_example(generator: torch.Generator) -> tuple:
    return (torch.randn(2, 37, 3, 2, 32, generator=generator) / 8,)


def _make_attention_workload(dtype: torch.dtype) -> tuple:
    return (torch.ones(1, 576, 3, 6, 64, dtype=dtype),)


ATTENTION_KERNELS = {
    dtype: Kernels(
        f"attention in {name}",
        self_attention,
        _make_attention_example,
        partial(_make_attention_workload, dtype),
        cpu="anysize.ops.cpu.attention:self_attention",
    )
    for name, dtype in {"int16": torch.float32, "bf16": torch.bfloat16}.items()
}


def window_attention(qkv: Tensor, padding: Tensor, bias: Tensor, side: int, shift: int) -> Tensor:
    """Return shifted-window attention (N, H, W, heads * D) for queries, keys and values (N, H, W, 3, heads, D).

    The map is padded to whole windows of `side` x `side` cells with the vector `padding` (3, heads, D), and then
    rolled up and left by `shift`. `bias` (heads, cells, cells) is the position bias, indexed by query and then key.
    """
    images, height, width = qkv.shape[:3]
    rows, columns = (torch.arange(length + -length % side, device=bias.device) for length in (height, width))
    row, column = (index.view(-1, side) + shift for index in (rows, columns))
    row, column = torch.broadcast_tensors(row[:, None, :, None], column[None, :, None, :])
    row, column = row.reshape(-1, side**2), column.reshape(-1, side**2)
    # `row` and `column` are (windows, cells). `regions` encodes the edges across which each cell wrapped round.
    regions = 2 * (row >= len(rows)) + (column >= len(columns))
    row, column = row % len(rows), column % len(columns)

    padded = padding.repeat(images, len(rows), len(columns), 1, 1, 1)
    padded[:, :height, :width] = qkv
    queries, keys, values = padded[:, row, column].permute(3, 0, 1, 4, 2, 5)
    logits = queries @ keys.mT / keys.shape[4] ** 0.5 + bias
    logits = logits + SHIFT_MASK_VALUE * (regions[:, None, :, None] != regions[:, None, None, :])
    output = torch.zeros_like(padded[:, :, :, 0])
    output[:, row, column] = (logits.softmax(dim=4) @ values).transpose(2, 3)
    return output[:, :height, :width].flatten(3)


def _make_window_example(generator: torch.Generator) -> tuple:
    shapes = (2, 9, 6, 3, 2, 32), (3, 2, 32), (2, 25, 25)
    return *(torch.randn(shape, generator=generator, requires_grad=True) for shape in shapes), 5, 2


WINDOW_KERNELS = Kernels(
    "window attention", window_attention, _make_window_example, cpu="anysize.ops.cpu.windows:window_attention"
)


def deformable_attention(
    values: Tensor, sizes: Sequence[Size], centres: Tensor, offsets: Tensor, logits: Tensor
) -> Tensor:
    """Return what queries at `centres` (Q, 2) sample from `values` (N, T, heads, D), as (N, Q, heads * D).

    The T tokens are the cells of the pyramid levels of `sizes`, row by row. `centres` are (x, y) from 0 to 1, and
    `offsets` (N, Q, heads, levels, points, 2) are (x, y) in cells of their level. The samples are weighted by the
    softmax of `logits` (N, Q, heads, levels * points). The arithmetic is float32 for inputs in half precision too.
    """
    return _sample_at_offsets(_split_levels(values, sizes), centres, offsets, logits)


def make_deformable_sampler(values: Tensor, sizes: Sequence[Size]) -> DeformableSampler:
    """Bind the first two arguments of `deformable_attention`, or of its kernel, once for all chunks of queries."""
    # The GPU kernel sums gradients in no fixed order. If determinism is requested, torch's operation must report that.
    needs_determinism = values.requires_grad and not values.is_cpu and torch.are_deterministic_algorithms_enabled()
    is_unsuitable = needs_determinism or torch.compiler.is_exporting() or values.shape[1] > _MAX_KERNEL_TOKENS
    if is_unsuitable or (kernel := DEFORMABLE_KERNELS.choose(values)) is None:
        return partial(_sample_at_offsets, _split_levels(values, sizes))
    if not (values.is_cpu and values.dtype == torch.bfloat16):
        values = values.float()
    if values.is_cpu:
        values = values.transpose(1, 2).contiguous().transpose(1, 2)  # The CPU kernel reads one head at a time.
    return partial(kernel, values, sizes)


def make_reference_points(sizes: Sequence[Size], device: torch.device) -> Tensor:
    """Return the centre of every cell of every pyramid level as (T, 2): x and then y, from 0 to 1 across the map."""
    centres = []
    for size in sizes:
        rows, columns = ((torch.arange(side, device=device) + 0.5) / side for side in size)
        centres.append(torch.stack(torch.broadcast_tensors(columns[None], rows[:, None]), dim=2).flatten(0, 1))
    return torch.cat(centres)


def deformable_sample(maps: Sequence[Tensor], locations: Tensor, weights: Tensor) -> Tensor:
    """Return a weighted sum of bilinear samples from all levels, for each query and head, as (N, Q, heads * D).

    `maps` has a tensor (N, heads, D, h, w) for each level. `locations` (N, Q, heads, levels, points, 2) are (x, y),
    with 0 and 1 at the outer edges of a map, which is zero beyond them. `weights` is (N, Q, heads, levels, points).
    """
    batch, queries = weights.shape[:2]
    # With the points' axis before the queries' axis, the sum over points adds whole rows, which vectorises.
    grids = (2 * locations - 1).permute(3, 0, 2, 4, 1, 5).flatten(1, 2)
    weights = weights.permute(3, 0, 2, 4, 1).flatten(1, 2).contiguous()
    total = torch.zeros((), dtype=weights.dtype, device=weights.device)
    for level, grid, weight in zip(maps, grids, weights, strict=True):
        samples = F.grid_sample(level.flatten(0, 1), grid, align_corners=False)
        total = total + (samples * weight[:, None]).sum(dim=2)
    return total.reshape(batch, -1, queries).transpose(1, 2)


def _split_levels(values: Tensor, sizes: Sequence[Size]) -> list[Tensor]:
    """Split tokens (N, T, heads, D) into one map (N, heads, D, h, w) for each level."""
    levels = _widen(values).split([height * width for height, width in sizes], dim=1)
    return [
        level.permute(0, 2, 3, 1).unflatten(3, size).contiguous() for level, size in zip(levels, sizes, strict=True)
    ]


def _sample_at_offsets(maps: Sequence[Tensor], centres: Tensor, offsets: Tensor, logits: Tensor) -> Tensor:
    extents = make_constant([(level.shape[4], level.shape[3]) for level in maps], centres)
    locations = centres[:, None, None, None] + _widen(offsets) / extents[:, None]
    return deformable_sample(maps, locations, _widen(logits).softmax(dim=3).view(offsets.shape[:5]))


def _widen(values: Tensor) -> Tensor:
    """Half precision cannot distinguish neighbouring cells of a large map."""
    return values.to(torch.promote_types(values.dtype, torch.float32))


def _make_deformable_example(generator: torch.Generator) -> tuple:
    sizes = [(1, 3), (2, 6), (4, 12)]
    centres = make_reference_points(sizes, torch.device("cpu"))
    shapes = (2, len(centres), 2, 32), (2, len(centres), 2, 3, 4, 2), (2, len(centres), 2, 12)
    values, offsets, logits = (torch.randn(shape, generator=generator, requires_grad=True) for shape in shapes)
    # The gradient jumps at a cell's centre, where rounding would decide the comparison. Odd sixteenths avoid those.
    return values, sizes, centres, (8 * offsets).round() / 8 + 1 / 16, logits


DEFORMABLE_KERNELS = Kernels(
    "deformable attention",
    deformable_attention,
    _make_deformable_example,
    cpu="anysize.ops.cpu.deformable:deformable_attention",
    cuda="anysize.ops.gpu:deformable_attention",
)


def mlp(tokens: Tensor, weight1: Tensor, bias1: Tensor, weight2: Tensor, bias2: Tensor, gelu: bool) -> Tensor:
    """Apply two linear layers to `tokens` (R, C), with a GELU or else a ReLU between them."""
    hidden = F.linear(tokens, weight1, bias1)
    return F.linear(F.gelu(hidden) if gelu else hidden.relu(), weight2, bias2)


def fused_mlp(tokens: Tensor, first: nn.Linear, second: nn.Linear, *, gelu: bool) -> Tensor | None:
    """Compute `mlp` on tokens (..., C) with its kernel, or return None where the kernel would not be faster."""
    if not can_use_kernels(tokens) or torch.is_grad_enabled() or torch.is_autocast_enabled("cpu"):
        return None
    if not tokens.is_cpu or tokens.dtype != torch.float32 or uses_int16():
        return None
    rows = tokens.flatten(0, -2)
    if len(rows) < MIN_MLP_ROWS_PER_THREAD * torch.get_num_threads() or not (kernel := MLP_KERNELS.choose(tokens)):
        return None
    return kernel(rows, first.weight, first.bias, second.weight, second.bias, gelu).unflatten(0, tokens.shape[:-1])


def _make_mlp_example(generator: torch.Generator) -> tuple:
    shapes = (70, 9), (29, 9), (29,), (9, 29), (9,)
    return *(torch.randn(shape, generator=generator) for shape in shapes), True


def _make_mlp_workload() -> tuple:
    rows = 8 * MIN_MLP_ROWS_PER_THREAD * torch.get_num_threads()
    return *map(torch.ones, ((rows, 192), (768, 192), (768,), (192, 768), (192,))), True


MLP_KERNELS = Kernels(
    "feed-forward layers", mlp, _make_mlp_example, _make_mlp_workload, 0.9, cpu="anysize.ops.cpu.mlp:mlp"
)


def class_scores(probabilities: Tensor, masks: Tensor, size: Size, window: Window) -> Tensor:
    """Return Mask2Former's class scores (K, h, w) in `window` of an image of `size`, as float32.

    A score is the sum over queries of the class probability, from `probabilities` (Q, K), times the mask probability.
    As in the published model, the logits `masks` (Q, h, w) are resized bilinearly to `size` before the sigmoid.
    """
    with torch.autocast(masks.device.type, enabled=False):
        mask_probabilities = ResizedField(StoredField(masks), size).read(window).sigmoid()
        return (probabilities.T @ mask_probabilities.flatten(1)).unflatten(1, window.size)


def add_scores(
    probabilities: Tensor, masks: Tensor, size: Size, window: Window, weights: Tensor, total: Tensor
) -> Tensor:
    """Add `class_scores` times `weights` (h, w) to `total` (K, h, w) in place, and return `total`."""
    return total.addcmul_(class_scores(probabilities, masks, size, window), weights)


def best_scores(probabilities: Tensor, masks: Tensor, size: Size, window: Window) -> tuple[Tensor, Tensor]:
    """Return `best_class` of `class_scores`: the highest score (h, w) and its class (h, w)."""
    return best_class(class_scores(probabilities, masks, size, window))


def _make_best_example(generator: torch.Generator) -> tuple:
    probabilities, masks = torch.rand(20, 7, generator=generator), 4 * torch.randn(20, 6, 21, generator=generator)
    return probabilities, masks, (23, 84), Window(2, 3, 21, 81)


def _make_add_example(generator: torch.Generator) -> tuple:
    arguments = _make_best_example(generator)
    return *arguments, torch.rand(21, 81, generator=generator), torch.rand(7, 21, 81, generator=generator)


ADD_SCORES_KERNELS = Kernels(
    "class scores",
    add_scores,
    _make_add_example,
    cpu="anysize.ops.cpu.queries:add_scores",
    cuda="anysize.ops.gpu:add_scores",
)
BEST_SCORES_KERNELS = Kernels(
    "the best class",
    best_scores,
    _make_best_example,
    cpu="anysize.ops.cpu.queries:best_scores",
    cuda="anysize.ops.gpu:best_scores",
)
