"""Transparent layers, which a page shows over a picture or hides."""

from collections.abc import Callable

import cv2
import numpy as np

from anysize.geometry import Size


def draw_layer(size: Size, draw: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
    """Return the (*size, 4) uint8 RGBA layer that has the same effect on a picture as `draw`, which blends colours."""
    on_black, on_white = (draw(np.full((*size, 3), value, np.uint8)) for value in (0, 255))
    opacity = 255 - (on_white[:, :, 1] - on_black[:, :, 1])
    # OpenCV's quotient is 0 where the layer is clear.
    return np.dstack([cv2.divide(on_black, cv2.merge([opacity] * 3), scale=255), opacity])
