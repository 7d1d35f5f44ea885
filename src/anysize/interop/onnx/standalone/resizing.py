"""Resizing. Sizes are (height, width), and pixel centres are at +0.5."""

import math
from collections.abc import Callable

import numpy as np

from anysize.geometry import Size, Window, scale_size
from anysize.interop.onnx.standalone.settings import RESIZE


def find_neighbours(length: int, new_length: int, part: slice, shift: float = 0, box: int = 1) -> list[np.ndarray]:
    """Return the pixels before and after each new pixel in `part` of a resized axis, and the weight of the second.

    `shift` is added to their positions. With a `box`, the neighbours are boxes of that many pixels.
    """
    position = (np.arange(part.start, part.stop) + 0.5) * length / new_length / box - 0.5 + shift
    return split_positions(position, math.ceil(length / box))


def split_positions(position: np.ndarray, length: int) -> list[np.ndarray]:
    position = position.clip(0, length - 1)
    before = position.astype(np.intp)
    return [before, np.minimum(before + 1, length - 1), (position - before).astype(np.float32)]


def align_corners(length: int, new_length: int, part: slice) -> list[np.ndarray]:
    """Like `find_neighbours`, but the first and the last pixel of both axes coincide."""
    return split_positions(np.arange(part.start, part.stop) * (length - 1) / max(new_length - 1, 1), length)


def interpolate(read: Callable[[Window], np.ndarray], rows: list[np.ndarray], columns: list[np.ndarray]) -> np.ndarray:
    """Interpolate bilinearly between the neighbours `rows` and `columns`. `read` gives (..., h, w) for a window."""
    (above, below, down), (left, right, across) = rows, columns
    window = Window.between(int(above[0]), int(left[0]), int(below[-1]) + 1, int(right[-1]) + 1)
    planes = read(window)
    first, second = planes.take(left - window.left, -1), planes.take(right - window.left, -1)
    planes = first + (second - first) * across
    first, second = planes.take(above - window.top, -2), planes.take(below - window.top, -2)
    return first + (second - first) * down[:, None]


def read_resized(
    read: Callable[[Window], np.ndarray], size: Size, new_size: Size, window: Window, antialias: bool
) -> np.ndarray:
    """Return a window (C, h, w) of an image at `new_size`. With `antialias`, shrinking first averages boxes."""
    boxes = [
        max(math.floor(1 / (new / old) + 0.25), 1) if antialias else 1 for old, new in zip(size, new_size, strict=True)
    ]
    rows, columns = (
        find_neighbours(size[axis], new_size[axis], window.slices[axis], 0, boxes[axis]) for axis in (0, 1)
    )

    def read_boxes(cells: Window) -> np.ndarray:
        needed = Window(*np.multiply(cells, boxes * 2).tolist())
        planes = read(needed.intersect(Window.of(size)))
        padding = (0, 0), (0, needed.height - planes.shape[1]), (0, needed.width - planes.shape[2])
        return np.pad(planes, padding, "edge").reshape(-1, cells.height, boxes[0], cells.width, boxes[1]).mean((2, 4))

    return interpolate(read_boxes, rows, columns)


def apply_resize_rule(size: Size, multiple: int | None) -> Size:
    """Return the size that RESIZE gives, with each side stretched up to a `multiple`."""
    sides = max(size), min(size)
    limits = scale_size(sides, RESIZE["factor"]) if RESIZE["factor"] else (RESIZE["long_side"], RESIZE["short_side"])
    factors = [limit / side for limit, side in zip(limits, sides, strict=True) if limit]
    height, width = RESIZE["size"] or scale_size(size, min(factors, default=1))
    if min(height, width) < (RESIZE["min_short_side"] or 0):
        height, width = scale_size(size, RESIZE["min_short_side"] / min(size))
    return height + -height % (multiple or 1), width + -width % (multiple or 1)


def resize_as_opencv(pixels: np.ndarray, size: Size) -> np.ndarray:
    """Resize (H, W, C) integers bilinearly. For 8 bits, OpenCV's weights and sums are integers too."""
    planes = pixels.transpose(2, 0, 1)
    if pixels.dtype != np.uint8:
        rows, columns = (find_neighbours(pixels.shape[axis], size[axis], slice(0, size[axis])) for axis in (0, 1))
        resized = np.rint(interpolate(lambda window: planes[:, *window.slices].astype(np.float32), rows, columns))
        return resized.astype(pixels.dtype).transpose(1, 2, 0)

    def list_terms(length: int, new_length: int) -> list[tuple[np.ndarray, np.ndarray]]:
        position = ((np.arange(new_length) + 0.5) * (1 / (new_length / length)) - 0.5).astype(np.float32)
        before, weight = np.floor(position).astype(np.intp), np.rint(position % 1 * 2048).astype(np.int32)
        return [(before.clip(0, length - 1), 2048 - weight), ((before + 1).clip(0, length - 1), weight)]

    (above, upper), (below, lower) = list_terms(len(pixels), size[0])
    (left, first), (right, second) = list_terms(pixels.shape[1], size[1])
    wide = (planes[:, :, left] * first + planes[:, :, right] * second) >> 4
    resized = ((wide[:, above] * upper[:, None] >> 16) + (wide[:, below] * lower[:, None] >> 16) + 2) >> 2
    return resized.astype(np.uint8).transpose(1, 2, 0)


def resize_as_pillow(pixels: np.ndarray, size: Size) -> np.ndarray:
    """Resize (H, W, C) pixels with a triangular filter that widens when shrinking, first across and then down."""
    for axis in (1, 0):
        lines, shrink = np.moveaxis(pixels, axis, -1), pixels.shape[axis] / size[axis]
        centres, radius = (np.arange(size[axis]) + 0.5) * shrink, max(shrink, 1)
        taps = np.floor(centres - radius).astype(np.intp) + np.arange(math.ceil(2 * radius) + 1)[:, None]
        weights = (1 - np.abs(taps + 0.5 - centres) / radius).clip(0) * (taps >= 0) * (taps < lines.shape[-1])
        weights = np.rint(weights / weights.sum(0) * 2**22) / 2**22
        total = np.zeros((*lines.shape[:-1], size[axis]))
        for tap, weight in zip(taps, weights, strict=True):
            total += lines.take(tap, -1, mode="clip") * weight
        total = np.floor(total + 0.5).astype(np.uint8) if pixels.dtype == np.uint8 else total.astype(np.float32)
        pixels = np.moveaxis(total, -1, axis)
    return pixels
