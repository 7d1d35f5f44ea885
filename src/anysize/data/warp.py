"""Resampling an image onto a transform's canvas. Only the part of the image that the canvas shows is read."""

import math
from collections.abc import Callable
from itertools import product

import cv2
import numpy as np
from PIL import Image

from anysize.geometry import Size, Transform, Window, round_up
from anysize.io.memory import buffer_bytes
from anysize.structures.raster import ArrayRaster, Raster

_OPENCV_SIDE_LIMIT = 30_000


def apply_to_bands(operation: Callable[[np.ndarray], np.ndarray], pixels: np.ndarray) -> np.ndarray:
    """Apply an OpenCV operation, which may take at most four bands, to (H, W, C) pixels."""
    bands = pixels.shape[2]
    bounds = list(range(4, bands, 4))
    if bands % 4 == 2:  # OpenCV warps a pair of bands less exactly: it rounds positions to 1/32 pixel.
        bounds.append(bands - 1)
    results = [np.atleast_3d(operation(np.ascontiguousarray(group))) for group in np.split(pixels, bounds, axis=2)]
    return results[0] if len(results) == 1 else np.concatenate(results, axis=2)


def _read_weighted(raster: Raster, window: Window) -> np.ndarray:
    """Read (h, w, C) float32 pixels.

    If the raster may have nodata, those pixels are 0, and an extra band is 1 for valid pixels and 0 for the others.
    Dividing by that band after interpolation keeps nodata from bleeding into its neighbours.
    """
    pixels = raster.read(window)
    if not raster.may_have_nodata:
        return pixels.astype(np.float32)
    valid = raster.valid(pixels)[:, :, None]
    return np.concatenate([np.where(valid, pixels, 0), valid], axis=2, dtype=np.float32)


def _read_reduced(raster: Raster, window: Window, box: Size) -> np.ndarray:
    """Read as `_read_weighted` does, averaged over boxes of `box` pixels. A large window is read block by block."""
    if box == (1, 1):
        return _read_weighted(raster, window)

    def reduce(part: np.ndarray) -> np.ndarray:
        if len(part) % box[0] or part.shape[1] % box[1]:
            part = cv2.copyMakeBorder(part, 0, -len(part) % box[0], 0, -part.shape[1] % box[1], cv2.BORDER_REPLICATE)
        return cv2.resize(part, (part.shape[1] // box[1], len(part) // box[0]), interpolation=cv2.INTER_AREA)

    max_pixels = buffer_bytes() // (4 * (raster.channels + 1))
    block_height = round_up(max(math.isqrt(max_pixels), max_pixels // window.width), box[0])
    block_width = round_up(max(max_pixels // min(block_height, window.height), 1), box[1])
    size = math.ceil(window.height / box[0]), math.ceil(window.width / box[1])
    result = np.empty((*size, raster.channels + raster.may_have_nodata), np.float32)
    for top, left in product(range(0, window.height, block_height), range(0, window.width, block_width)):
        block = Window(window.top + top, window.left + left, block_height, block_width).intersect(window)
        reduced = apply_to_bands(reduce, _read_weighted(raster, block))
        result[Window(top // box[0], left // box[1], *reduced.shape[:2]).slices] = reduced
    return result


def _interpolate(raster: Raster, transform: Transform, antialias: bool) -> np.ndarray:
    """Resample the bands that `_read_weighted` gives onto the transform's canvas."""
    shrink_x, shrink_y = 1 / np.linalg.norm(transform.matrix[:2, :2], axis=0)
    box_y, box_x = (max(math.floor(shrink + 0.25), 1) if antialias else 1 for shrink in (shrink_y, shrink_x))
    # The boxes are aligned to the source's pixel grid, so a pixel gets the same value in every tile that contains it.
    needed = transform.source_window(margin=2 * max(box_y, box_x))
    window = Window.between(needed.top // box_y * box_y, needed.left // box_x * box_x, needed.bottom, needed.right)
    if max(window.height // box_y, window.width // box_x, *transform.canvas) > _OPENCV_SIDE_LIMIT:
        return _interpolate_in_halves(raster, transform, antialias)
    reduced = _read_reduced(raster, window, (box_y, box_x))
    # OpenCV puts pixel centres on whole numbers, and transforms put them on halves.
    to_source = np.array([[box_x, 0, window.left + box_x / 2], [0, box_y, window.top + box_y / 2], [0, 0, 1]])
    matrix = (transform.matrix @ to_source)[:2] - [[0, 0, 0.5], [0, 0, 0.5]]
    size = transform.canvas[::-1]
    return apply_to_bands(lambda bands: cv2.warpAffine(bands, matrix, size, borderMode=cv2.BORDER_REPLICATE), reduced)


def _interpolate_in_halves(raster: Raster, transform: Transform, antialias: bool) -> np.ndarray:
    height, width = transform.canvas
    first = Window(0, 0, height // 2, width) if height > width else Window(0, 0, height, width // 2)
    second = Window.between(first.bottom % height, first.right % width, height, width)
    result = np.zeros((height, width, raster.channels + raster.may_have_nodata), np.float32)
    for half in (first, second):
        if (part := transform.crop(half)).source_window().area:
            result[half.slices] = _interpolate(raster, part, antialias)
    return result


def warp_image(raster: Raster, transform: Transform, *, antialias: bool = True) -> tuple[np.ndarray, np.ndarray]:
    """Return the raster on the transform's canvas as (H, W, C) float32 in its units, and an (H, W) validity mask.

    Interpolation is bilinear; with `antialias`, shrinking first averages boxes of whole pixels.
    The values of invalid pixels are unspecified, but finite.
    """
    valid = transform.valid_mask()
    window = transform.source_window()
    shift = transform.matrix[:2, 2]
    is_whole_pixel_shift = np.array_equal(transform.matrix[:2, :2], np.eye(2)) and np.array_equal(shift, shift.round())
    if not window.area or is_whole_pixel_shift:
        pixels = np.zeros((*transform.canvas, raster.channels + raster.may_have_nodata), np.float32)
        if window.area:
            pixels[window.shift(int(shift[1]), int(shift[0])).slices] = _read_weighted(raster, window)
    else:
        pixels = _interpolate(raster, transform, antialias)
    if raster.may_have_nodata:
        coverage = pixels[:, :, -1:]
        return pixels[:, :, :-1] / np.maximum(coverage, 1e-3), valid & (coverage[:, :, 0] >= 0.5)
    return pixels, valid


def resize_whole(raster: Raster, size: Size, resampling: str) -> Raster:
    """Resize a whole image exactly as OpenCV or Pillow does. Their rounding cannot be reproduced window by window."""
    pixels = raster.read()
    if resampling == "bilinear":
        pixels = pixels if pixels.dtype in (np.uint8, np.uint16, np.int16) else pixels.astype(np.float32)
        return ArrayRaster(apply_to_bands(lambda bands: cv2.resize(bands, size[::-1]), pixels))
    pixels = pixels if pixels.dtype == np.uint8 else pixels.astype(np.float32)
    bands = (Image.fromarray(band) for band in pixels.transpose(2, 0, 1))
    return ArrayRaster(np.dstack([np.asarray(band.resize(size[::-1], Image.Resampling.BILINEAR)) for band in bands]))
