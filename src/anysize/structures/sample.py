"""An image as the network sees it, with its annotations."""

from dataclasses import dataclass
from typing import Generic, Protocol, Self, TypeVar

import numpy as np

from anysize.geometry import Transform


class Annotations(Protocol):
    """Labels of any task. They warp themselves, so that sampling knows nothing of tasks."""

    def warp(self, frame: Transform) -> Self:
        """The annotations in the frame's canvas coordinates."""

    def within(self, valid: np.ndarray) -> Self:
        """The annotations without what lies where `valid` (H, W) is false."""

    def largest_share(self) -> float:
        """The share of what is labelled that the commonest class takes; 1 when nothing is labelled."""


A = TypeVar("A", bound=Annotations)


@dataclass(frozen=True, eq=False)
class Sample(Generic[A]):
    image: np.ndarray
    """(C, H, W) float32, normalised."""
    valid: np.ndarray
    """(H, W) bool; false on padding and nodata."""
    frame: Transform
    """From the source image to this one."""
    annotations: A
    """In this image's coordinates."""
