"""From query masks to class scores: the sum over queries of class probability times mask probability.

Everywhere, `probabilities` is (Q, K), and `masks` (Q, h, w) are logits that span `size`. They are enlarged bilinearly
before the sigmoid, as published.
"""

import torch
from torch import Tensor

from anysize.geometry import Size, Window
from anysize.ops.fields import ResizedField, StoredField
from anysize.ops.scores import best_class
from anysize.ops.tuning import Kernels


def class_scores(probabilities: Tensor, masks: Tensor, size: Size, window: Window) -> Tensor:
    """The scores in `window`, as (K, h, w) float32."""
    with torch.autocast(masks.device.type, enabled=False):
        inside = ResizedField(StoredField(masks), size).read(window).sigmoid()
        return (probabilities.T @ inside.flatten(1)).unflatten(1, window.size)


def add_scores(
    probabilities: Tensor, masks: Tensor, size: Size, window: Window, weights: Tensor, total: Tensor
) -> Tensor:
    """Add the scores in `window`, times `weights` (h, w), to `total` (K, h, w), and return that."""
    return total.addcmul_(class_scores(probabilities, masks, size, window), weights)


def best_scores(probabilities: Tensor, masks: Tensor, size: Size, window: Window) -> tuple[Tensor, Tensor]:
    """The highest score of each pixel in `window`, NaN if any is, and the first class that has it. Both are (h, w)."""
    return best_class(class_scores(probabilities, masks, size, window))


def _example(generator: torch.Generator) -> tuple:
    probabilities, masks = torch.rand(20, 7, generator=generator), 4 * torch.randn(20, 6, 21, generator=generator)
    return probabilities, masks, (23, 84), Window(2, 3, 21, 81)


def _example_with_total(generator: torch.Generator) -> tuple:
    return *_example(generator), torch.rand(21, 81, generator=generator), torch.rand(7, 21, 81, generator=generator)


ADD_KERNELS = Kernels(
    "class scores",
    add_scores,
    _example_with_total,
    cpu="anysize.ops.cpu.queries:add_scores",
    cuda="anysize.ops.gpu.queries:add_scores",
)
BEST_KERNELS = Kernels(
    "the best class",
    best_scores,
    _example,
    cpu="anysize.ops.cpu.queries:best_scores",
    cuda="anysize.ops.gpu.queries:best_scores",
)
