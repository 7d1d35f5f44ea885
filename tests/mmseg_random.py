"""Random weights that depend only on their names, so that a recorded case need not store them.

`benchmarks/mmseg_cases.py` imports this in mmsegmentation's environment, so it needs only NumPy.
"""

import zlib

import numpy as np

SCORE_STEP = 4
"""A compact case stores the scores of every fourth row and column."""


def draw_weight(name, shape):
    """Return values with which every tensor matters, and activations stay near 1."""
    random = np.random.RandomState(zlib.crc32(name.encode()))  # Unlike a Generator's, this stream never changes.
    if name.endswith(("running_var", "gamma.scale", "bases")) or (name.endswith("weight") and np.prod(shape[1:]) == 1):
        values = random.uniform(0.6, 1.4, shape)
    elif name.endswith("weight") and not any(word in name for word in ("query_embed", "query_feat", "level_")):
        values = random.normal(0, 1.2 * np.prod(shape[1:]) ** -0.5, shape)
    else:
        values = random.normal(0, 1.0 if len(shape) > 1 else 0.2, shape)
    return values.astype(np.float32)


def draw_image(size):
    """Return an RGB image (H, W, 3) of coloured waves and noise."""
    random = np.random.RandomState(0)
    rows, columns = np.mgrid[: size[0], : size[1]][..., None] / max(size)
    waves = sum(
        np.sin(rows * down + columns * across + phase) for down, across, phase in random.normal(0, 9, (4, 3, 3))
    )
    return (128 + 45 * waves + random.normal(0, 12, waves.shape)).clip(0, 255).astype(np.uint8)
