"""Objects drawn over an image."""

import unicodedata

import cv2
import numpy as np

from anysize.geometry import Size, Transform
from anysize.structures import Schema
from anysize.structures.masks import CroppedMask
from anysize.structures.objects import Objects
from anysize.structures.schema import distinct_colour as distinct_colour

_TINT = 0.35
_CROWD_COLOUR = (160, 160, 160)
_OUTLINE_PER_PIXEL = 1 / 700
_FONT = cv2.FONT_HERSHEY_SIMPLEX


def draw_objects(picture: np.ndarray, objects: Objects, size: Size, schema: Schema) -> np.ndarray:
    """Tint and outline each object in a colour of its own, in place. `picture` (h, w, 3) shows an image of `size`."""
    if picture.shape[:2] != size:
        objects = objects.warp(Transform.identity(size).resize(picture.shape[:2]))
    thickness = max(round(min(picture.shape[:2]) * _OUTLINE_PER_PIXEL), 1)
    for index in np.argsort(-objects.pixel_counts(), kind="stable").tolist():
        window, mask = objects.patch(index)
        colour = _CROWD_COLOUR if objects.crowd[index] else distinct_colour(index)
        pixels = picture[window.slices]
        tinted = (np.arange(256)[:, None] * (1 - _TINT) + np.array(colour) * _TINT).astype(np.uint8)
        np.copyto(pixels, cv2.LUT(pixels, tinted[None]), where=mask[:, :, None])
        depth = min(thickness, max(min(window.size) // 16, 1))
        inner = cv2.erode(mask.astype(np.uint8), np.ones((3, 3), np.uint8), iterations=depth, borderValue=(0,))
        pixels[mask & (inner == 0)] = colour
    if len(schema.classes) > 1:
        names = [_drawable(entry.name) or str(entry.value) for entry in schema.classes]
        for patch, label in zip(objects.patches(), objects.classes, strict=True):
            _caption(picture, patch, names[label], thickness)
    return picture


def _drawable(name: str) -> str:
    """A name in the letters that OpenCV's font has; empty if that would leave out more than accents."""
    plain = "".join(letter for letter in unicodedata.normalize("NFKD", name) if not unicodedata.combining(letter))
    return plain if plain.isascii() and plain.isprintable() else ""


def _caption(picture: np.ndarray, patch: CroppedMask, text: str, thickness: int) -> None:
    """Write on an object that has room for it."""
    scale = 0.2 + 0.2 * thickness
    (width, height), _ = cv2.getTextSize(text, _FONT, scale, 1)
    if width > 1.5 * patch.window.width or 2 * height > patch.window.height:
        return
    x, y = patch.centre()
    left, bottom = round(x - width / 2), round(y + height / 2)
    picture[max(bottom - height - 1, 0) : bottom + height // 3, max(left - 2, 0) : left + width + 2] //= 3
    cv2.putText(picture, text, (left, bottom), _FONT, scale, (255, 255, 255), 1, cv2.LINE_AA)
