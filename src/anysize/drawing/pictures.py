"""Images as 8-bit RGB arrays of a bounded size."""

import math

import cv2
import numpy as np

from anysize.data.warp import warp_image
from anysize.geometry import Size, Transform, Window, nearest_indices, scale_size
from anysize.io.memory import overlay_bytes
from anysize.structures import IGNORE
from anysize.structures.raster import Raster, split_into_blocks

EXAMPLE_SIDE = 640
"""The longest side of a picture in a report."""
_MAX_OVERLAY_SIDE = 8192
_OVERLAY_BYTES_PER_PIXEL = 6
"""An overlay needs memory for the picture, the labels and the JPEG."""
_BLOCK_SIDE = 512
_CONTRAST_SAMPLE_SIDE = 512


def shrink_to_fit(size: Size, max_side: int) -> Size:
    return scale_size(size, min(max_side / max(size), 1))


def overlay_size(size: Size) -> Size:
    """Return the size of the overlay for an image of `size`, which is shrunk to fit the memory limit."""
    area_ratio = overlay_bytes() / (_OVERLAY_BYTES_PER_PIXEL * size[0] * size[1])
    return shrink_to_fit(size, min(_MAX_OVERLAY_SIDE, max(int(max(size) * area_ratio**0.5), 1)))


def render_image(image: Raster, region: Window, size: Size) -> np.ndarray:
    """Return the first three bands of a region as a (*size, 3) uint8 picture, in which nodata is black.

    An image that is not 8-bit is stretched between its 1st and 99th percentiles.
    """
    height, width = image.size
    if (
        image.dtype == np.uint8
        and size == region.size == image.size
        and not image.may_have_nodata
        and image.memory_bytes
    ):
        pixels = image.read(region)
        return pixels[:, :, :3].copy() if image.channels >= 3 else cv2.cvtColor(pixels[:, :, 0], cv2.COLOR_GRAY2RGB)
    image = image.pick_level((math.ceil(height * size[0] / region.height), math.ceil(width * size[1] / region.width)))
    to_region = Transform.identity(image.size).resize((height, width)).crop(region)
    bands = [0, 1, 2] if image.channels >= 3 else [0, 0, 0]
    low, high = np.zeros(3), np.full(3, 255)
    if image.dtype != np.uint8:
        pixels, valid = warp_image(image, to_region.resize(shrink_to_fit(size, _CONTRAST_SAMPLE_SIDE)))
        if valid.any():
            low, high = np.percentile(pixels[valid][:, bands], (1, 99), axis=0)
    gain = (255 / np.where(high > low, high - low, 1)).astype(np.float32)
    picture = np.empty((*size, 3), np.uint8)
    for block in split_into_blocks(Window.of(size), _BLOCK_SIDE):
        pixels, valid = warp_image(image, to_region.resize(size).crop(block))
        stretched = (pixels[:, :, bands] - low.astype(np.float32)) * gain + 0.5
        picture[block.slices] = np.clip(stretched, 0, 255) * valid[:, :, None]
    return picture


class LabelPreview:
    """A region's class indices, resized to `size` by nearest neighbour as they arrive block by block."""

    def __init__(self, region: Window, size: Size) -> None:
        self.indices = np.full(size, IGNORE, np.int16)
        self._rows = region.top + nearest_indices(region.height, size[0])
        self._columns = region.left + nearest_indices(region.width, size[1])

    def add(self, window: Window, indices: np.ndarray) -> None:
        """Store the class indices (h, w) of a window, which is in the image's coordinates."""
        rows = slice(*np.searchsorted(self._rows, (window.top, window.bottom)))
        columns = slice(*np.searchsorted(self._columns, (window.left, window.right)))
        self.indices[rows, columns] = indices[self._rows[rows] - window.top][:, self._columns[columns] - window.left]
