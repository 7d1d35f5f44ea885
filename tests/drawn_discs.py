"""Drawn discs and a tiny network for them. It imports nothing of anysize, so the public tests can use it."""

import numpy as np

TINY = {"model.backbone.widths": [8, 16], "model.head.width": 8, "augment.crop": 32, "train.batch": 4}
"""Overrides that make `unet-plain` quick."""


def discs(size, seed):
    """A grey image with bright and dim discs, and its class indices."""
    rng = np.random.default_rng(seed)
    rows, columns = np.indices(size)
    indices = np.zeros(size, np.uint8)
    for label in (1, 2, 1, 2):
        row, column = rng.uniform(0, size)
        indices[np.hypot(rows - row, columns - column) < rng.uniform(0.12, 0.22) * min(size)] = label
    image = np.array([30, 120, 220])[indices] + rng.normal(0, 8, size)
    return image.clip(0, 255).astype(np.uint8), indices
