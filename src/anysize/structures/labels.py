"""The labels of one image, for any task."""

from dataclasses import dataclass

import numpy as np

from anysize.geometry import Transform, Window
from anysize.structures.keypoints import Keypoints
from anysize.structures.objects import Objects
from anysize.structures.raster import ArrayRaster, Raster

IGNORE = -1
"""The class index of a pixel that takes no part in losses or scores."""


@dataclass(frozen=True, eq=False)
class Labels:
    """Each part is None where the data has no labels of that kind. All parts span the whole image."""

    semantic: Raster | None = None
    """One int16 band of indices into `Schema.classes`, or IGNORE."""
    objects: Objects | None = None

    @classmethod
    def of_indices(cls, indices: np.ndarray) -> "Labels":
        """Semantic labels from (H, W) class indices."""
        return cls(semantic=ArrayRaster(indices.astype(np.int16, copy=False)))

    @property
    def keypoints(self) -> Keypoints | None:
        return None if self.objects is None else self.objects.keypoints

    def class_indices(self) -> np.ndarray:
        """The semantic labels as (H, W) int16."""
        assert self.semantic is not None
        return self.semantic.read()[:, :, 0]

    def crop(self, window: Window) -> "Labels":
        """What lies in `window`, counted from its corner."""
        semantic = None
        if self.semantic is not None:
            semantic = ArrayRaster(self.semantic.read(window) if window.area else np.empty((0, 0, 1), np.int16))
        return Labels(semantic, None if self.objects is None else self.objects.crop(window))

    def warp(self, frame: Transform) -> "Labels":
        """The labels on the transform's canvas."""
        semantic = None if self.semantic is None else ArrayRaster(_warp_indices(self.class_indices(), frame))
        return Labels(semantic, None if self.objects is None else self.objects.warp(frame))

    def within(self, valid: np.ndarray) -> "Labels":
        """The labels without what lies where `valid` (H, W) is false."""
        semantic = None
        if self.semantic is not None:
            semantic = ArrayRaster(np.where(valid, self.class_indices(), IGNORE).astype(np.int16, copy=False))
        return Labels(semantic, None if self.objects is None else self.objects.within(valid))

    def largest_share(self) -> float:
        """The share of what is labelled that the commonest class takes; 1 when nothing is labelled."""
        if self.objects is not None:
            return self.objects.largest_share()
        indices = self.class_indices()
        counts = np.bincount(indices[indices != IGNORE])
        return float(counts.max() / counts.sum()) if len(counts) else 1.0


def _warp_indices(indices: np.ndarray, frame: Transform) -> np.ndarray:
    """Each canvas pixel takes the label under its centre, and padding is IGNORE."""
    if not indices.size:
        return np.full(frame.canvas, IGNORE, np.int16)
    back = np.linalg.inv(frame.matrix)
    y, x = np.arange(frame.canvas[0])[:, None] + 0.5, np.arange(frame.canvas[1])[None, :] + 0.5

    def under_centres(row: np.ndarray, length: int) -> np.ndarray:
        # Leaving out a zero term keeps the index one-dimensional when the frame does not rotate.
        position = sum(weight * axis for weight, axis in zip(row[:2], (x, y), strict=True) if weight) + row[2]
        return np.clip(np.floor(position + 1e-6).astype(np.intp), 0, length - 1)

    height, width = indices.shape
    warped = indices[under_centres(back[1], height), under_centres(back[0], width)]
    return np.where(frame.valid_mask(), warped, IGNORE).astype(np.int16, copy=False)
