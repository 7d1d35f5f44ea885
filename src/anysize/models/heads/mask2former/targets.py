"""What one image should give, and the points at which masks are compared with it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from anysize.models.targets import InstanceTargets
from anysize.structures import IGNORE


def sample_at(planes: Tensor, points: Tensor) -> Tensor:
    """Planes (C, h, w) at points (P, 2), as (C, P). Points are (x, y), with 0 and 1 at the planes' outer edges."""
    return F.grid_sample(planes[None], 2 * points[None, None] - 1, align_corners=False)[0, :, 0]


def sample_each(planes: Tensor, points: Tensor) -> Tensor:
    """As `sample_at`, with points (C, P, 2) of its own for each plane."""
    return F.grid_sample(planes[:, None], 2 * points[:, None] - 1, align_corners=False)[:, 0, 0]


class Regions(ABC):
    """M regions of one image, which may overlap."""

    classes: Tensor
    """(M,) int64"""
    valid: Tensor
    """(H, W) bool, false where nothing is known."""

    def random_points(self, count: int) -> Tensor:
        """(count, 2) points, uniform over the valid pixels: however few those are, they get all the points."""
        pixels = self.valid.nonzero()
        corners = pixels[torch.randint(len(pixels), (count,), device=pixels.device)]
        inside = corners + torch.rand(count, 2, device=pixels.device)
        return (inside / inside.new_tensor(self.valid.shape)).flip(1)

    def at(self, points: Tensor) -> Tensor:
        """The masks at valid points (P, 2), as (M, P) from 0 to 1, interpolated between valid pixels only."""
        return self._sample(points) / (1 - sample_at((~self.valid)[None].float(), points))

    @abstractmethod
    def _sample(self, points: Tensor) -> Tensor:
        """As `at`, with 0 for the pixels that are not valid."""


@dataclass(frozen=True, eq=False)
class MaskTargets(Regions):
    """Regions with masks of the image's size."""

    classes: Tensor
    masks: Tensor
    """(M, H, W) bool"""
    valid: Tensor

    @classmethod
    def from_labels(cls, labels: Tensor) -> "MaskTargets":
        """One region for each class in `labels` (H, W)."""
        classes = labels.unique()
        classes = classes[classes != IGNORE]
        return cls(classes, labels == classes[:, None, None], labels != IGNORE)

    def _sample(self, points: Tensor) -> Tensor:
        return sample_at((self.masks & self.valid).float(), points)


class ObjectTargets(Regions):
    """One region for each object. Masks stay within their boxes."""

    def __init__(self, objects: InstanceTargets) -> None:
        self.classes, self.valid, self._objects = objects.classes, objects.valid, objects

    def _sample(self, points: Tensor) -> Tensor:
        x, y = (points * points.new_tensor(self.valid.shape[::-1])).T
        return self._objects.sample(torch.arange(len(self.classes), device=points.device), x[None], y[None])
