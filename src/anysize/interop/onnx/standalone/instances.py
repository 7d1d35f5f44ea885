"""Bringing objects to the image's own size, and giving each pixel to one of them."""

import math
from typing import NamedTuple

import numpy as np

from anysize.geometry import Size, Window
from anysize.interop.onnx.standalone.resizing import find_neighbours, interpolate
from anysize.interop.onnx.standalone.settings import MAY_HAVE_NODATA, MIN_AREA, NAMES, RESCALES, VALUES
from anysize.interop.onnx.standalone.tiles import WorkingImage
from anysize.methods.objects import sort_by_score
from anysize.structures.masks import FULL_COVERAGE, CroppedMask, threshold_coverage
from anysize.structures.objects import Objects


class Result(NamedTuple):
    """N objects, by descending score."""

    ids: np.ndarray
    """(H, W) int32 with 1 + each object's index, and 0 where there is none."""
    boxes: np.ndarray
    """(N, 4) as (left, top, right, bottom). The right and bottom are exclusive."""
    scores: np.ndarray
    classes: np.ndarray
    """(N,) the training data's category ids."""
    names: list[str]


def resize_mask(cropped: CroppedMask, size: Size, new_size: Size) -> CroppedMask | None:
    """Return the pixels of the image at `new_size` that a mask covers by at least half."""
    parts, boxes = [], []
    for part, length, new_length in zip(cropped.window.slices, size, new_size, strict=True):
        parts.append(slice(part.start * new_length // length, math.ceil(part.stop * new_length / length - 1e-6)))
        boxes.append(max(round(1 / (new_length / length)), 1))

    def read_blurred(window: Window) -> np.ndarray:
        total = np.zeros(window.size, np.float32)
        padded = np.pad(cropped.mask, 1)
        for down, right in np.ndindex(*boxes):
            rows = (np.arange(window.top, window.bottom) + down - boxes[0] // 2).clip(0, size[0] - 1)
            columns = (np.arange(window.left, window.right) + right - boxes[1] // 2).clip(0, size[1] - 1)
            in_rows = padded.take(rows - cropped.window.top + 1, 0, mode="clip")
            total += in_rows.take(columns - cropped.window.left + 1, 1, mode="clip")
        return np.floor(total * FULL_COVERAGE / math.prod(boxes) + 0.5)

    # A box of even size is centred half a pixel early.
    rows, columns = (find_neighbours(size[i], new_size[i], parts[i], (1 - boxes[i] % 2) / 2) for i in (0, 1))
    coverage = np.rint(interpolate(read_blurred, rows, columns)).astype(np.uint8)
    return threshold_coverage(coverage, parts[0].start, parts[1].start)


def map_to_source(objects: Objects, image: WorkingImage) -> Objects:
    """Return the objects in the image's own pixels, by descending score."""
    if RESCALES:
        objects = objects.cut(lambda cropped: resize_mask(cropped, image.size, image.source.size))
    if MAY_HAVE_NODATA:
        valid = image.source.valid(image.source.read())
        objects = objects.cut(lambda part: CroppedMask.tight(part.mask & valid[part.window.slices], *part.window[:2]))
    return sort_by_score(objects)


def make_result(objects: Objects, size: Size) -> Result:
    """Give each shared pixel to the object with the smaller box, and drop the objects that become too small."""
    is_free, order = np.ones(size, bool), np.argsort(objects.windows[:, 2:].prod(axis=1), kind="stable")
    visible: list[CroppedMask | None] = [None] * len(objects)
    for row in order:
        window, mask = objects.patch(row)
        visible[row] = CroppedMask.tight(mask & is_free[window.slices], window.top, window.left)
        is_free[window.slices] &= ~mask
    objects = Objects.of(visible, objects.classes, scores=objects.scores)
    if MIN_AREA:
        objects = objects[objects.pixel_counts() >= MIN_AREA]
    ids = np.zeros(size, np.int32)
    for number, (window, mask) in enumerate(objects.patches(), 1):
        ids[window.slices][mask] = number
    names = [NAMES[index] for index in objects.classes]
    return Result(ids, objects.boxes, np.asarray(objects.scores), np.array(VALUES)[objects.classes], names)
