"""The outputs of Mask2Former's queries, and decoding them into class scores or into objects."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from anysize.geometry import Size, Window
from anysize.ops.fields import Field, ResizedField, StoredField, require_finite
from anysize.ops.transformer import ADD_SCORES_KERNELS, BEST_SCORES_KERNELS, add_scores
from anysize.ops.tuning import Kernels
from anysize.structures.masks import CroppedMask
from anysize.structures.objects import Objects

VALUES_AT_ONCE = 1 << 21
"""The chunk size for upsampling masks. Callers size windows by the class count, and there may be far more queries."""
MIN_PROBABILITY = 0.01
"""A pair of query and class that is less likely than this is not an object, so its mask is never upsampled."""


class QueryOutputs(NamedTuple):
    """The outputs of S decoder stages, the final one last. A mask is an embedding times the mask features."""

    class_logits: Tensor
    """(S, N, Q, K + 1); the last class is "no object"."""
    mask_embeddings: Tensor
    """(S, N, Q, C)"""
    mask_features: Tensor
    """(N, C, h, w), spanning the whole input."""

    def mask_logits(self) -> Tensor:
        """Return the final stage's masks as (N, Q, h, w) float32."""
        with torch.autocast(self.mask_features.device.type, enabled=False):
            flat = self.mask_embeddings[-1].float() @ self.mask_features.float().flatten(2)
        return flat.unflatten(2, self.mask_features.shape[2:])

    def split_by_image(self) -> list[tuple[Tensor, Tensor]]:
        """Return each image's final class probabilities (Q, K), without "no object", and mask logits (Q, h, w)."""
        probabilities = self.class_logits[-1].float().softmax(dim=2)[:, :, :-1]
        return list(zip(probabilities, self.mask_logits(), strict=True))


class QueryField(Field):
    """Class scores of `size`, each the sum over the queries of class probability times mask probability.

    `probabilities` is (Q, K) and `mask_logits` (Q, h, w). Masks are upsampled before the sigmoid, as in the paper.
    """

    def __init__(self, probabilities: Tensor, mask_logits: Tensor, size: Size) -> None:
        self.size = size
        # The CPU kernel reads them column by column, and the GPU kernel row by row.
        self.probabilities = probabilities.T.contiguous().T if probabilities.is_cpu else probabilities.contiguous()
        self.mask_logits = mask_logits

    def read(self, window: Window) -> Tensor:
        scores = self.probabilities.new_zeros(self.probabilities.shape[1], *window.size)
        self.add_to(scores, window, scores.new_ones(window.size))
        return scores

    def add_to(self, total: Tensor, window: Window, weights: Tensor) -> None:
        inputs = self.probabilities, self.mask_logits, self.size
        # The kernels do not check bounds, so they are used only if the shapes are right.
        shapes_match = total.shape == (self.probabilities.shape[1], *weights.shape) and weights.shape == window.size
        layout_matches = total.dtype == torch.float32 and total.stride(2) == 1
        if shapes_match and layout_matches and (kernel := self._choose_kernel(ADD_SCORES_KERNELS)):
            kernel(*inputs, window, weights, total)
            return
        rows = max(VALUES_AT_ONCE // (len(self.probabilities) * window.width), 1)
        for top in range(0, window.height, rows):
            strip = window._replace(top=window.top + top, height=min(rows, window.height - top))
            add_scores(*inputs, strip, weights[top : top + rows], total[:, top : top + rows])

    def best(self, window: Window) -> tuple[Tensor, Tensor]:
        kernel = self._choose_kernel(BEST_SCORES_KERNELS)
        return kernel(self.probabilities, self.mask_logits, self.size, window) if kernel else super().best(window)

    @property
    def memory_bytes(self) -> int:
        return self.mask_logits.nbytes + self.probabilities.nbytes

    def _choose_kernel(self, kernels: Kernels) -> Callable[..., Any] | None:
        needs_grad = torch.is_grad_enabled() and (self.probabilities.requires_grad or self.mask_logits.requires_grad)
        return None if needs_grad else kernels.choose(self.mask_logits)


def decode_objects(probabilities: Tensor, mask_logits: Tensor, size: Size) -> Objects:
    """Return an object for each of the Q most probable pairs of query and class, in an input of `size`.

    `probabilities` is (Q, K), and `mask_logits` (Q, h, w) spans the input. An object's score is its class probability
    times the mean probability inside its mask.
    """
    require_finite(probabilities)
    require_finite(mask_logits)
    top_probabilities, pairs = probabilities.flatten().topk(len(probabilities))
    kept = top_probabilities >= MIN_PROBABILITY
    queries, classes = np.divmod(pairs[kept].cpu().numpy(), probabilities.shape[1])
    # A query can be paired with several classes, but its mask is upsampled only once.
    distinct, inverse = np.unique(queries, return_inverse=True)
    upsampled = [_upsample_mask(logits, size) for logits in mask_logits[distinct.tolist()].cpu()]
    masks = [upsampled[index] for index in inverse]
    scores = top_probabilities[kept].cpu().numpy() * np.array([mask_score for _, mask_score in masks])
    return Objects.of((mask for mask, _ in masks), classes, scores=scores)


def _upsample_mask(logits: Tensor, size: Size) -> tuple[CroppedMask | None, float]:
    """Return the mask at `size` and its mean probability. Only the window around the positive cells is resized."""
    coarse = CroppedMask.tight((logits > 0).numpy())
    if coarse is None:
        return None, 0.0
    scale_y, scale_x = size[0] / logits.shape[0], size[1] / logits.shape[1]
    cells = coarse.window
    # Bilinear interpolation spreads a cell's value half a cell beyond its edges.
    top, bottom = math.floor((cells.top - 0.5) * scale_y), math.ceil((cells.bottom + 0.5) * scale_y)
    left, right = math.floor((cells.left - 0.5) * scale_x), math.ceil((cells.right + 0.5) * scale_x)
    window = Window.between(top, left, bottom, right).intersect(Window.of(size))
    fine = ResizedField(StoredField(logits[None]), size).read(window)[0]
    inside = fine > 0
    return CroppedMask.tight(inside.numpy(), window.top, window.left), float(fine[inside].sigmoid().mean())
