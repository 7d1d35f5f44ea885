"""An image as the network sees it, with its labels."""

from dataclasses import dataclass

import numpy as np

from anysize.geometry import Transform
from anysize.structures.labels import Labels


@dataclass(frozen=True, eq=False)
class Sample:
    image: np.ndarray
    """(C, H, W) float32, normalised."""
    valid: np.ndarray
    """(H, W) bool; false on padding and nodata."""
    frame: Transform
    """From the source image to this one."""
    labels: Labels
    """In this image's coordinates."""
