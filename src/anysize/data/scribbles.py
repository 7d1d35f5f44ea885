"""Growing a stroke that was drawn along an object to the object's outline."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import cv2
import numpy as np

from anysize.data.warp import warp_image
from anysize.errors import InputError
from anysize.formats.annotations import IGNORED, Annotation
from anysize.formats.masks.class_table import is_background
from anysize.formats.rle import RLE, union
from anysize.formats.shapes import Bitmap
from anysize.geometry import Transform, Window, scale_size
from anysize.io.bands import find_requested_bands
from anysize.io.conversion import select_bands
from anysize.structures.raster import Raster

_LENGTH = 24
"""A longer stroke is shrunk to this many pixels, so that the object's edge is stronger than its texture."""
_REACH = 0.7
"""An object reaches at most this far from its stroke, in lengths of the stroke."""
_COMPACTNESS = 0.003
_MAX_LENGTH = 2048
"""A longer stroke is kept as it is, since its object would be decoded whole."""


def grow_strokes(annotations: Sequence[Annotation], image: Raster, bands: Sequence[str] | None) -> list[Annotation]:
    """Replace each object's stroke by the region around it that the image's edges enclose (a seeded watershed)."""
    if bands:
        with suppress(InputError):  # An image that lacks one is left out later, with the reason.
            image = select_bands(image, find_requested_bands(image, bands, ""))
    strokes = {entry: rle for entry in annotations if entry.shape and (rle := entry.shape.to_rle(image.size)).area}
    grown = {}
    if strokes:
        all_strokes = union(list(strokes.values()))
        # Beside lines, a polygon is an outline. Where there are none, it is a stroke of a brush.
        has_lines = any(entry.is_line and not is_background(entry.category.name) for entry in strokes)
        for entry, rle in strokes.items():
            is_object = not (entry.crowd or entry.category is IGNORED or is_background(entry.category.name))
            if is_object and (entry.is_line or not has_lines) and max(rle.window.size) <= _MAX_LENGTH:
                grown[entry] = replace(entry, shape=Bitmap(_grow(rle, all_strokes, image)), area=None, box=None)
    return [grown.get(entry, entry) for entry in annotations]


def _grow(stroke: RLE, all_strokes: RLE, image: Raster) -> RLE:
    from scipy import ndimage
    from skimage.segmentation import watershed

    window = stroke.window.grow(max(stroke.window.size) + 4).intersect(Window.of(image.size))
    drawn = stroke.decode(window)
    # The pen may be wider than the object, so only the middle of the stroke is trusted.
    depth = cv2.distanceTransform(drawn.astype(np.uint8), cv2.DIST_L2, 3)
    middle = depth > max(depth.max() - 1.5, 0)
    length = max(math.hypot(*np.ptp(np.argwhere(middle), axis=0)) + 1, 2 * float(depth.max()))
    scale = min(_LENGTH / length, 1)
    size = scale_size(window.size, scale)

    def shrink(mask: np.ndarray) -> np.ndarray:
        return cv2.resize(mask.astype(np.float32), size[::-1], interpolation=cv2.INTER_AREA) > 0

    pixels, _ = warp_image(image, Transform.identity(image.size).crop(window).resize(size))
    edges = np.linalg.norm([ndimage.gaussian_gradient_magnitude(band, 1) for band in pixels.transpose(2, 0, 1)], axis=0)
    inside = shrink(middle)
    outside = shrink(all_strokes.decode(window) & ~drawn)
    outside |= ndimage.distance_transform_edt(~inside) > _REACH * length * scale + 1
    markers = np.where(inside, 1, 2 * outside)
    region = watershed(edges / max(edges.max(), 1e-30), markers, compactness=_COMPACTNESS) == 1
    mask = cv2.resize(region.astype(np.float32), window.size[::-1]) >= 0.5
    return RLE.from_mask(mask | middle, window.top, window.left)
