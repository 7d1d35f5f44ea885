"""Comparing files by their pixels: whether two show the same picture, and how well a mask fits an image."""

import math
from collections.abc import Sequence
from typing import TypeVar

import numpy as np

from anysize.errors import InputError
from anysize.formats.masks.planes import find_edges
from anysize.geometry import Size, Window
from anysize.io.open import open_raster
from anysize.io.source import ImageRef
from anysize.io.views import ResizedRaster
from anysize.structures.raster import Raster

T = TypeVar("T")

MAX_READ_SIDE = 4096
_THUMBNAIL_SIDE = 256
_MAX_REGIONS = 8


def sample_evenly(items: Sequence[T], limit: int) -> Sequence[T]:
    return items[:: max(math.ceil(len(items) / limit), 1)]


def read_size(file: ImageRef) -> Size:
    """Return the size of an image, or (0, 0) if it cannot be opened."""
    try:
        return open_raster(file).size
    except InputError:
        return 0, 0


def read_thumbnail(raster: Raster, max_side: int = _THUMBNAIL_SIDE) -> np.ndarray:
    """Return (S, S, bands) pixels of the whole raster, or of only its middle if it is huge. S is at most 256."""
    side = min(max_side, _THUMBNAIL_SIDE)
    zoom = math.ceil(max(raster.size) / MAX_READ_SIDE)
    corner = (zoom - 1) * side // 2
    return ResizedRaster(raster, (zoom * side, zoom * side)).read(Window(corner, corner, side, side))


def show_same_picture(files: Sequence[ImageRef], tolerance: float = 0.1) -> bool:
    """Return whether the images differ no more than JPEG compression or resizing would make them.

    `tolerance` is the largest mean difference of the blurred images, in standard deviations.
    """
    import cv2

    try:
        thumbnails = [np.atleast_3d(read_thumbnail(open_raster(file))).astype(np.float32) for file in files]
    except InputError:
        return False
    first, *others = (cv2.blur(pixels[:, :, :3], (16, 16)) for pixels in thumbnails)
    return all(
        other.shape == first.shape and np.abs(other - first).mean() <= tolerance * first.std() for other in others
    )


def is_tile_of(tile: ImageRef, image: ImageRef) -> bool:
    """Return whether the top left corner of `tile` occurs in `image`. A huge image is not searched, and passes."""
    import cv2

    try:
        part, whole = open_raster(tile), open_raster(image)
        if part.channels != whole.channels:
            return False
        if max(whole.size) > MAX_READ_SIDE:
            return True
        corner = part.read(Window(0, 0, *map(min, part.size, whole.size, (64, 64))))
        pixels, pattern = (np.nan_to_num(array[:, :, 0].astype(np.float32)) for array in (whole.read(), corner))
    except InputError:
        return False
    return bool(pattern.std() > 0 and cv2.matchTemplate(pixels, pattern, cv2.TM_CCOEFF_NORMED).max() > 0.95)


def describe_details(planes: np.ndarray) -> np.ndarray:
    """Turn (N, S, S) grey planes into (N, S * S) unit vectors without their smooth part, such as uneven lighting."""
    side = planes.shape[-1]
    offsets = np.arange(side, dtype=np.float32)
    blur = np.exp(-0.5 * np.square((offsets[:, None] - offsets) / (side / 6)))
    blur /= blur.sum(axis=1, keepdims=True)
    centred = np.nan_to_num(planes).astype(np.float32)
    centred -= centred.mean(axis=(1, 2), keepdims=True)
    details = (centred - blur @ centred @ blur.T).reshape(len(planes), side * side)
    return details / np.maximum(np.linalg.norm(details, axis=1, keepdims=True), 1e-6)


def shrink(plane: np.ndarray, side: int) -> np.ndarray:
    """Average an (h, w) plane down to (side, side) float32."""
    import cv2

    return cv2.resize(plane.astype(np.float32), (side, side), interpolation=cv2.INTER_AREA)


def measure_fit(labels: np.ndarray, details: np.ndarray) -> np.ndarray:
    """Return (N,): the share of the variance of each image that the regions of an (h, w) mask explain, from 0 to 1.

    `details` are N images from `describe_details`. The mask may hold classes or object ids.
    """
    values, counts = np.unique(labels, return_counts=True)
    background, *others = values[np.argsort(-counts, kind="stable")]
    regions = [labels == value for value in others[:_MAX_REGIONS]]
    if len(others) > _MAX_REGIONS:
        regions.append(labels != background)
    if not regions:
        return np.zeros(len(details))
    side = math.isqrt(details.shape[1])
    basis, _ = np.linalg.qr(describe_details(np.stack([shrink(region, side) for region in regions])).T)
    return np.square(details @ basis.astype(np.float32)).sum(axis=1)


def measure_edge_contrast(labels: np.ndarray, grey: np.ndarray) -> float:
    """Return how much stronger the gradient of an (h, w) image is on the edges of an (h, w) mask than around them.

    It is about 0 for unrelated files. Unlike `measure_fit`, it tells the neighbouring frames of a video apart.
    """
    import cv2

    edges = find_edges(labels)
    around = cv2.dilate(edges.astype(np.uint8), np.ones((15, 15), np.uint8)) > 0
    gradient = np.hypot(*np.gradient(cv2.GaussianBlur(np.nan_to_num(grey.astype(np.float32)), (0, 0), 1)))
    if not edges.any() or not gradient[around].any():
        return 0
    return float(gradient[edges].mean() / gradient[around].mean() - 1)
