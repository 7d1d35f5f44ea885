"""The labels of one image, for any task, and a training sample that carries them."""

from dataclasses import dataclass

import numpy as np

from anysize.geometry import Transform, Window
from anysize.structures.keypoints import Keypoints
from anysize.structures.objects import Objects
from anysize.structures.raster import ArrayRaster, Raster

IGNORE = -1
"""The class index of a pixel that is excluded from losses and scores."""


@dataclass(frozen=True, eq=False)
class Labels:
    """The ground truth or the prediction for one image. A part is None where there are no labels of that kind."""

    semantic: Raster | None = None
    """One int16 band of indices into `Schema.classes`, or IGNORE, at the size of the image."""
    objects: Objects | None = None
    labelled: Raster | None = None
    """One bool band at the size of the image. No loss applies where it is false. None means the whole image."""
    has_whole_objects: bool = False
    """Whether `labelled` follows the objects' outlines and cuts none, so that a prediction beyond one is too large."""

    @classmethod
    def of_indices(cls, indices: np.ndarray) -> "Labels":
        """Build semantic labels from (H, W) class indices."""
        return cls(semantic=ArrayRaster(indices.astype(np.int16, copy=False)))

    @property
    def keypoints(self) -> Keypoints | None:
        return None if self.objects is None else self.objects.keypoints

    def class_indices(self) -> np.ndarray:
        """Return the semantic labels as (H, W) int16."""
        assert self.semantic is not None
        return self.semantic.read()[:, :, 0]

    def labelled_mask(self) -> np.ndarray:
        """Return `labelled` as (H, W) bool. The labels of a `Sample` always have it."""
        assert self.labelled is not None
        return self.labelled.read()[:, :, 0]

    def crop(self, window: Window) -> "Labels":
        """Return the labels inside `window`, in coordinates relative to its top left corner."""
        objects = None if self.objects is None else self.objects.crop(window)
        return Labels(_crop_band(self.semantic, window), objects, _crop_band(self.labelled, window))

    def warp(self, transform: Transform) -> "Labels":
        """Return the labels on the transform's canvas."""
        objects = None if self.objects is None else self.objects.warp(transform)
        return Labels(_warp_band(self.semantic, transform, IGNORE), objects, _warp_band(self.labelled, transform, 0))

    def restrict_to(self, valid: np.ndarray) -> "Labels":
        """Narrow `labelled` to where `valid` (H, W) is true, and remove all labels outside it."""
        if self.labelled is not None:
            valid = valid & self.labelled_mask()
        semantic = None if self.semantic is None else ArrayRaster(np.where(valid, self.class_indices(), IGNORE))
        return Labels(semantic, None if self.objects is None else self.objects.restrict_to(valid), ArrayRaster(valid))

    def largest_share(self) -> float:
        """Return the commonest class's share of the labelled points or pixels, or 1 if there are none."""
        if self.keypoints is not None:
            counts = np.bincount(self.keypoints.names[self.keypoints.present])
        elif self.objects is not None:
            counts = np.bincount(self.objects.classes, self.objects.pixel_counts())
        else:
            indices = self.class_indices()
            counts = np.bincount(indices[indices != IGNORE])
        return float(counts.max() / counts.sum()) if len(counts) else 1.0


@dataclass(frozen=True, eq=False)
class Sample:
    """A crop as the network sees it in training, with its labels in the crop's coordinates."""

    image: np.ndarray
    """(C, H, W) float32, normalised."""
    valid: np.ndarray
    """(H, W) bool, false on padding and nodata."""
    transform: Transform
    """Maps the source image to the crop."""
    labels: Labels


def _crop_band(band: Raster | None, window: Window) -> Raster | None:
    if band is None:
        return None
    return ArrayRaster(band.read(window) if window.area else np.empty((0, 0), band.dtype))


def _warp_band(band: Raster | None, transform: Transform, padding: int) -> Raster | None:
    """Warp by nearest neighbour: each canvas pixel takes the value under its centre."""
    if band is None:
        return None
    fill = band.dtype.type(padding)
    if not band.nbytes:
        return ArrayRaster(np.full(transform.canvas, fill))
    to_source = np.linalg.inv(transform.matrix)
    y, x = np.arange(transform.canvas[0])[:, None] + 0.5, np.arange(transform.canvas[1])[None, :] + 0.5

    def source_indices(row: np.ndarray, length: int) -> np.ndarray:
        # Leaving out a zero term keeps the indices one-dimensional when the transform does not rotate.
        position = sum(weight * axis for weight, axis in zip(row[:2], (x, y), strict=True) if weight) + row[2]
        return np.clip(np.floor(position + 1e-6).astype(np.intp), 0, length - 1)

    rows, columns = source_indices(to_source[1], band.size[0]), source_indices(to_source[0], band.size[1])
    return ArrayRaster(np.where(transform.valid_mask(), band.read()[:, :, 0][rows, columns], fill))
