"""A class for every pixel."""

from dataclasses import dataclass

import numpy as np

from anysize.geometry import Transform

IGNORE = -1
"""The class index of a pixel that takes no part in losses or scores."""


@dataclass(frozen=True, eq=False)
class LabelMap:
    indices: np.ndarray
    """(H, W) int16 indices into `Schema.classes`, or IGNORE."""

    def warp(self, frame: Transform) -> "LabelMap":
        """The labels on the frame's canvas: each pixel takes the label under its centre, and padding is IGNORE."""
        if not self.indices.size:
            return LabelMap(np.full(frame.canvas, IGNORE, np.int16))
        back = np.linalg.inv(frame.matrix)
        y, x = np.arange(frame.canvas[0])[:, None] + 0.5, np.arange(frame.canvas[1])[None, :] + 0.5

        def under_centres(row: np.ndarray, length: int) -> np.ndarray:
            # Leaving out a zero term keeps the index one-dimensional when the frame does not rotate.
            position = sum(weight * axis for weight, axis in zip(row[:2], (x, y), strict=True) if weight) + row[2]
            return np.clip(np.floor(position + 1e-6).astype(np.intp), 0, length - 1)

        height, width = self.indices.shape
        warped = self.indices[under_centres(back[1], height), under_centres(back[0], width)]
        return LabelMap(np.where(frame.valid_mask(), warped, IGNORE).astype(np.int16, copy=False))

    def within(self, valid: np.ndarray) -> "LabelMap":
        """The same labels, with IGNORE where `valid` (H, W) is false."""
        return LabelMap(np.where(valid, self.indices, IGNORE).astype(np.int16, copy=False))

    def largest_share(self) -> float:
        counts = np.bincount(self.indices[self.indices != IGNORE])
        return float(counts.max() / counts.sum()) if len(counts) else 1.0
