"""The objects that the queries of one image stand for."""

import math

import numpy as np
from torch import Tensor

from anysize.geometry import Size, Window
from anysize.ops.fields import ResizedField, StoredField, require_finite
from anysize.structures.masks import CroppedMask
from anysize.structures.objects import Objects

LEAST_PROBABILITY = 0.01
"""The masks of less likely pairs are not worth enlarging."""


def query_objects(probabilities: Tensor, mask_logits: Tensor, size: Size) -> Objects:
    """The Q likeliest pairs of query and class, from probabilities (Q, K) and logits (Q, h, w) that span `size`.

    A pair's score is its probability times the mean probability inside its mask.
    """
    require_finite(probabilities)
    require_finite(mask_logits)
    likeliest, pairs = probabilities.flatten().topk(len(probabilities))
    likely = likeliest >= LEAST_PROBABILITY
    queries, classes = np.divmod(pairs[likely].cpu().numpy(), probabilities.shape[1])
    distinct, places = np.unique(queries, return_inverse=True)
    masks = [_enlarged(logits, size) for logits in mask_logits[distinct.tolist()].cpu()]
    scores = likeliest[likely].cpu().numpy() * np.array([masks[place][1] for place in places])
    return Objects.of((masks[place][0] for place in places), classes, scores=scores)


def _enlarged(logits: Tensor, size: Size) -> tuple[CroppedMask | None, float]:
    """A mask at `size`, and its mean probability. Only pixels within a cell of a positive one can be positive."""
    coarse = CroppedMask.tight((logits > 0).numpy())
    if coarse is None:
        return None, 0.0
    down, across = size[0] / logits.shape[0], size[1] / logits.shape[1]
    cells = coarse.window
    top, bottom = math.floor((cells.top - 0.5) * down), math.ceil((cells.bottom + 0.5) * down)
    left, right = math.floor((cells.left - 0.5) * across), math.ceil((cells.right + 0.5) * across)
    window = Window.between(top, left, bottom, right).intersect(Window.of(size))
    fine = ResizedField(StoredField(logits[None]), size).read(window)[0]
    inside = fine > 0
    return CroppedMask.tight(inside.numpy(), window.top, window.left), float(fine[inside].sigmoid().mean())
