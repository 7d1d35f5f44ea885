"""The boundary F1 of Csurka et al. (2013) counts the boundary pixels of each mask that lie near those of the other."""

import cv2
import numpy as np

from anysize.geometry import Size, Window
from anysize.structures.masks import CroppedMask

BOUNDARY_TOLERANCE = 2
"""The greatest distance, in pixels, at which two boundary pixels match."""
_CROSS = cv2.getStructuringElement(cv2.MORPH_CROSS, (3, 3))
_OFFSETS = np.arange(-BOUNDARY_TOLERANCE, BOUNDARY_TOLERANCE + 1)
_DISC = (np.hypot(_OFFSETS[:, None], _OFFSETS) <= BOUNDARY_TOLERANCE).astype(np.uint8)


def find_boundary(mask: np.ndarray, is_unknown: np.ndarray | None = None) -> np.ndarray:
    """Return the pixels of a bool mask (h, w) that share an edge with a known pixel outside it."""
    if is_unknown is None:
        return mask & ~cv2.erode(mask.view(np.uint8), _CROSS).view(bool)
    return find_boundary(mask | is_unknown) & ~is_unknown


def find_near(boundary: np.ndarray) -> np.ndarray:
    return cv2.dilate(boundary.view(np.uint8), _DISC).view(bool)


def compare_boundaries(first: CroppedMask, second: CroppedMask, size: Size) -> list[list[int]]:
    """Return for each mask its number of boundary pixels, and of matched ones. The image's edge is no boundary."""
    top, left = min(first.window.top, second.window.top), min(first.window.left, second.window.left)
    bottom, right = max(first.window.bottom, second.window.bottom), max(first.window.right, second.window.right)
    window = Window.between(top, left, bottom, right).grow(1).intersect(Window.of(size))
    boundaries = []
    for cropped in (first, second):
        mask = np.zeros(window.size, bool)
        mask[cropped.window.relative_to(window).slices] = cropped.mask
        boundaries.append(find_boundary(mask))
    pairs = (boundaries, boundaries[::-1])
    return [[int(np.count_nonzero(one)), int(np.count_nonzero(one & find_near(other)))] for one, other in pairs]
