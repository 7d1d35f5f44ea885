"""Masks, objects and keypoints drawn over a picture.

A picture is (H, W, 3) uint8 RGB. Each function draws on it in place and returns it. What is drawn must be in the
picture's coordinates, unless the function says otherwise.
"""

import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any

import cv2
import numpy as np

from anysize.geometry import Size, Transform, Window
from anysize.methods.peaks import Peaks
from anysize.structures import IGNORE, Labels, Schema
from anysize.structures.keypoints import Keypoints
from anysize.structures.masks import CroppedMask
from anysize.structures.objects import Objects
from anysize.structures.raster import split_into_blocks
from anysize.structures.schema import distinct_colour

_BLOCK_SIDE = 512
_CLASS_OPACITY, _CLASS_EDGE_OPACITY = 115, 210
"""These are out of 256."""
_OBJECT_OPACITY = 0.35
_WHITE = (255, 255, 255)
_CROWD_COLOUR = (160, 160, 160)
_OUTLINE_WIDTH_PER_PIXEL = 1 / 700
_FONT = cv2.FONT_HERSHEY_SIMPLEX
_FRACTION_BITS = 4
"""OpenCV takes subpixel coordinates as fixed-point numbers."""


def draw_labels(picture: np.ndarray, labels: Labels, schema: Schema) -> np.ndarray:
    """Draw labels of any kind."""
    if labels.keypoints is not None:
        return draw_keypoints(picture, labels.keypoints, schema)
    if labels.objects is not None:
        return draw_objects(picture, labels.objects, (picture.shape[0], picture.shape[1]), schema)
    return draw_classes(picture, labels.class_indices(), schema)


def draw_classes(picture: np.ndarray, indices: np.ndarray, schema: Schema) -> np.ndarray:
    """Tint and outline the classes, given as indices (H, W). Background and ignored pixels are left clear."""
    colours = schema.colours().astype(np.uint16)
    whole = Window(0, 0, *indices.shape)
    # Working block by block keeps the temporary arrays small.
    for block in split_into_blocks(whole, _BLOCK_SIDE):
        padded = Window.between(block.top - 1, block.left - 1, block.bottom + 1, block.right + 1).intersect(whole)
        is_edge = find_edges(indices[padded.slices])[block.relative_to(padded).slices]
        classes = indices[block.slices]
        opacity = np.where(is_edge, _CLASS_EDGE_OPACITY, _CLASS_OPACITY).astype(np.uint16)[:, :, None]
        opacity[(classes == IGNORE) | (classes == schema.background)] = 0
        picture[block.slices] = (picture[block.slices] * (256 - opacity) + colours[classes] * opacity) >> 8
    return picture


def find_edges(indices: np.ndarray) -> np.ndarray:
    """Return (H, W) bools for the pixels that differ from one of their four neighbours."""
    is_edge = np.zeros(indices.shape, bool)
    vertical_change, horizontal_change = indices[1:] != indices[:-1], indices[:, 1:] != indices[:, :-1]
    is_edge[1:] |= vertical_change
    is_edge[:-1] |= vertical_change
    is_edge[:, 1:] |= horizontal_change
    is_edge[:, :-1] |= horizontal_change
    return is_edge


def draw_objects(picture: np.ndarray, objects: Objects, size: Size, schema: Schema) -> np.ndarray:
    """Tint and outline each object in a different colour. The objects are in the coordinates of an image of `size`."""
    if picture.shape[:2] != size:
        objects = objects.warp(Transform.identity(size).resize(picture.shape[:2]))
    thickness = max(round(min(picture.shape[:2]) * _OUTLINE_WIDTH_PER_PIXEL), 1)
    for index in np.argsort(-objects.pixel_counts(), kind="stable").tolist():
        identity = index if objects.track_ids is None else int(objects.track_ids[index])
        colour = _CROWD_COLOUR if objects.crowd[index] else distinct_colour(identity)
        draw_mask(picture, objects.patch(index), colour, thickness, _OBJECT_OPACITY)
    if len(schema.classes) > 1:
        names = [_to_ascii(entry.name) or str(entry.value) for entry in schema.classes]
        for cropped, class_index in zip(objects.patches(), objects.classes, strict=True):
            _draw_caption(picture, cropped, names[class_index], thickness)
    return picture


def draw_mask(picture: np.ndarray, cropped: CroppedMask, colour: Sequence[int], thickness: int, opacity: float) -> None:
    """Tint and outline one mask."""
    window, mask = cropped
    pixels = picture[window.slices]
    # A (256, 3) lookup table blends each 8-bit value with the colour.
    tint = np.arange(256)[:, None] * (1 - opacity) + np.array(colour) * opacity
    np.copyto(pixels, cv2.LUT(pixels, tint.astype(np.uint8)[None]), where=mask[:, :, None])
    outline = min(thickness, max(min(window.size) // 16, 1))
    inner = cv2.erode(mask.astype(np.uint8), np.ones((3, 3), np.uint8), iterations=outline, borderValue=(0,))
    pixels[mask & (inner == 0)] = colour


def _to_ascii(name: str) -> str:
    """Strip the accents from a name. Return "" if it still has letters that OpenCV's font lacks."""
    plain = "".join(letter for letter in unicodedata.normalize("NFKD", name) if not unicodedata.combining(letter))
    return plain if plain.isascii() and plain.isprintable() else ""


def _draw_caption(picture: np.ndarray, mask: CroppedMask, text: str, thickness: int) -> None:
    """Write text on a dark box at the centre of a mask, unless the mask is too small for it."""
    scale = 0.2 + 0.2 * thickness
    (width, height), _ = cv2.getTextSize(text, _FONT, scale, 1)
    if width > 1.5 * mask.window.width or 2 * height > mask.window.height:
        return
    x, y = mask.centre()
    left, bottom = round(x - width / 2), round(y + height / 2)
    picture[max(bottom - height - 1, 0) : bottom + height // 3, max(left - 2, 0) : left + width + 2] //= 3
    cv2.putText(picture, text, (left, bottom), _FONT, scale, (255, 255, 255), 1, cv2.LINE_AA)


def draw_keypoints(picture: np.ndarray, points: Keypoints, schema: Schema, min_radius: float = 1) -> np.ndarray:
    """Draw labelled keypoints, with the skeleton of each object."""
    points = points[points.present & (points.channels >= 0)]
    poses: dict[int, dict[int, np.ndarray]] = {}
    for object_id, name, position in zip(points.objects.tolist(), points.names.tolist(), points.positions, strict=True):
        poses.setdefault(object_id, {})[name] = position
    bones = [(*bone, _WHITE) for pose in poses.values() for bone in _find_bones(pose, schema)]
    return _draw_points(picture, points.positions, schema.colours()[points.channels], bones, min_radius)


def draw_peaks(picture: np.ndarray, peaks: Peaks, schema: Schema, tracks: np.ndarray | None = None) -> np.ndarray:
    """Draw predicted keypoints. If they are not grouped, the skeleton joins only names that occur once.

    Each object's skeleton has a colour of its own, which follows the `tracks` (N,) of the peaks if they are given.
    """
    assert schema.keypoints is not None
    channels, names = schema.keypoints.channels, schema.keypoints.names
    owners = peaks.objects if tracks is None else tracks
    if peaks.objects is None or owners is None:
        owners, is_joined = np.full(len(peaks), -1), np.bincount(peaks.channels)[peaks.channels] == 1
    else:
        is_joined = np.ones(len(peaks), bool)
    poses: dict[int, dict[int, np.ndarray]] = {}
    for owner, channel, position in zip(
        owners[is_joined].tolist(), peaks.channels[is_joined], peaks.positions[is_joined], strict=True
    ):
        if len(channels[channel]) == 1:
            poses.setdefault(owner, {})[names.index(channels[channel][0])] = position
    bones = [
        (*bone, _WHITE if owner < 0 else distinct_colour(owner))
        for owner, pose in poses.items()
        for bone in _find_bones(pose, schema)
    ]
    colours = schema.colours()[peaks.channels]
    if tracks is not None and not bones:
        colours = np.array([distinct_colour(track) for track in tracks.tolist()])
    return _draw_points(picture, peaks.positions, colours, bones)


def _find_bones(pose: dict[int, np.ndarray], schema: Schema) -> Iterator[list[np.ndarray]]:
    """Yield the two ends of each line of an object's skeleton. `pose` maps the index of a name to its (x, y)."""
    assert schema.keypoints is not None
    names = schema.keypoints.names
    for category in schema.keypoints.categories:
        for bone in category.skeleton:
            ends = [names.index(category.keypoints[end]) for end in bone]
            if all(end in pose for end in ends):
                yield [pose[end] for end in ends]


def _draw_points(
    picture: np.ndarray,
    positions: np.ndarray,
    colours: np.ndarray,
    bones: Sequence[tuple[Any, ...]],
    min_radius: float = 1,
) -> np.ndarray:
    """Each of `bones` is its two ends and its colour."""
    unit = 1 << _FRACTION_BITS

    def to_opencv(position: np.ndarray) -> list[int]:
        # OpenCV puts pixel centres at integers, and anysize at half-integers.
        return np.round((position - 0.5) * unit).astype(int).tolist()

    radius = min(max(max(picture.shape) / 250, min_radius), 8)
    line_width = max(round(radius / 3), 1)
    for start, end, colour in bones:
        cv2.line(picture, to_opencv(start), to_opencv(end), colour, line_width, cv2.LINE_AA, _FRACTION_BITS)
    for centre, colour in zip(map(to_opencv, positions), colours.tolist(), strict=True):
        cv2.circle(picture, centre, round(1.3 * radius * unit), (0, 0, 0), -1, cv2.LINE_AA, _FRACTION_BITS)
        cv2.circle(picture, centre, round(radius * unit), colour, -1, cv2.LINE_AA, _FRACTION_BITS)
    return picture
