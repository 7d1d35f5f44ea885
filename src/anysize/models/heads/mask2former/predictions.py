"""What the queries predict, and the class scores that follow from it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anysize.geometry import Size, Window
from anysize.ops.fields import Field
from anysize.ops.transformer import ADD_SCORES_KERNELS, BEST_SCORES_KERNELS, add_scores
from anysize.ops.tuning import Kernels

VALUES_AT_ONCE = 1 << 21
"""Of enlarged masks. Readers size their windows by the class count, and there may be far more queries than classes."""


class Predictions(NamedTuple):
    """For S stages of the decoder, the final one last. Masks stay factored: few of them are ever needed in full."""

    class_logits: Tensor
    """(S, N, Q, K + 1); the last class is "no object"."""
    mask_embeddings: Tensor
    """(S, N, Q, C)"""
    mask_features: Tensor
    """(N, C, h, w), spanning the whole input."""

    def mask_logits(self) -> Tensor:
        """The final stage's masks as (N, Q, h, w) float32."""
        with torch.autocast(self.mask_features.device.type, enabled=False):
            flat = self.mask_embeddings[-1].float() @ self.mask_features.float().flatten(2)
        return flat.unflatten(2, self.mask_features.shape[2:])

    def by_image(self) -> list[tuple[Tensor, Tensor]]:
        """The final stage's class probabilities (Q, K), without "no object", and its mask logits (Q, h, w)."""
        probabilities = self.class_logits[-1].float().softmax(dim=2)[:, :, :-1]
        return list(zip(probabilities, self.mask_logits(), strict=True))


class QueryField(Field):
    """Class scores of `size`: the sum over queries of class probability times mask probability.

    `probabilities` is (Q, K) and `mask_logits` (Q, h, w). Masks are enlarged before the sigmoid, as published.
    """

    def __init__(self, probabilities: Tensor, mask_logits: Tensor, size: Size) -> None:
        self.size = size
        # Laid out as each device's kernel reads them.
        self.probabilities = probabilities.T.contiguous().T if probabilities.is_cpu else probabilities.contiguous()
        self.mask_logits = mask_logits

    def read(self, window: Window) -> Tensor:
        scores = self.probabilities.new_zeros(self.probabilities.shape[1], *window.size)
        self.add_to(scores, window, scores.new_ones(window.size))
        return scores

    def add_to(self, total: Tensor, window: Window, weights: Tensor) -> None:
        inputs = self.probabilities, self.mask_logits, self.size
        # Kernels check no bounds.
        fits = total.shape == (self.probabilities.shape[1], *weights.shape) and weights.shape == window.size
        if (
            fits
            and total.dtype == torch.float32
            and total.stride(2) == 1
            and (kernel := self._kernel(ADD_SCORES_KERNELS))
        ):
            kernel(*inputs, window, weights, total)
            return
        rows = max(VALUES_AT_ONCE // (len(self.probabilities) * window.width), 1)
        for top in range(0, window.height, rows):
            strip = window._replace(top=window.top + top, height=min(rows, window.height - top))
            add_scores(*inputs, strip, weights[top : top + rows], total[:, top : top + rows])

    def best(self, window: Window) -> tuple[Tensor, Tensor]:
        kernel = self._kernel(BEST_SCORES_KERNELS)
        return kernel(self.probabilities, self.mask_logits, self.size, window) if kernel else super().best(window)

    @property
    def held_bytes(self) -> int:
        return self.mask_logits.nbytes + self.probabilities.nbytes

    def _kernel(self, kernels: Kernels) -> Callable[..., Any] | None:
        learning = torch.is_grad_enabled() and (self.probabilities.requires_grad or self.mask_logits.requires_grad)
        return None if learning else kernels.choose(self.mask_logits)
