"""A small copy of a raster of any size, made of every n-th pixel, so that labels keep their values."""

from math import ceil

import numpy as np

from anysize.geometry import Size, Window
from anysize.structures.raster import Raster, split_into_blocks

_SIDE = 1024


def choose_step(size: Size) -> int:
    """Return the distance between the pixels that `subsample` takes."""
    return max(int((size[0] * size[1]) ** 0.5 / _SIDE), 1)


def subsample(raster: Raster) -> np.ndarray:
    """Return (h, w, channels) pixels, about a megapixel or all of a smaller raster. It is read block by block."""
    step = choose_step(raster.size)
    overview = np.empty((ceil(raster.size[0] / step), ceil(raster.size[1] / step), raster.channels), raster.dtype)
    for window in split_into_blocks(Window.of(raster.size)):
        part = raster.read(window)[-window.top % step :: step, -window.left % step :: step]
        # The integer type of a mask's keys may differ between windows.
        overview = overview.astype(np.promote_types(overview.dtype, part.dtype), copy=False)
        overview[Window(ceil(window.top / step), ceil(window.left / step), *part.shape[:2]).slices] = part
    return overview
