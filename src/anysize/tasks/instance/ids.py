"""Rasters in which each object has its own number."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from anysize.geometry import Window
from anysize.io.write import TILE, fits_png, raster_writer
from anysize.structures.masks import CroppedMask
from anysize.structures.objects import Objects
from anysize.structures.overlaps import box_areas, overlapping
from anysize.structures.raster import Raster

_BLOCK = 4 * TILE, 4 * TILE


def id_type(count: int) -> np.dtype:
    return np.dtype(np.uint16 if count <= np.iinfo(np.uint16).max else np.uint32)


def remove_overlaps(objects: Objects) -> tuple[Objects, np.ndarray]:
    """Give each shared pixel to the object with the smaller box, or to the earlier of two with equal boxes.

    Returns the objects that keep a pixel, and (N,) bool for which of `objects` those are.
    """
    boxes = objects.boxes
    areas = box_areas(boxes)
    lower, upper = overlapping(boxes, boxes)
    is_above = (areas[upper] < areas[lower]) | ((areas[upper] == areas[lower]) & (upper < lower))
    lower, upper = lower[is_above], upper[is_above]
    starts = np.searchsorted(lower, np.arange(len(objects) + 1))
    is_visible = np.ones(len(objects), bool)
    if not len(lower):
        return objects, is_visible

    def visible_parts() -> Iterator[CroppedMask | None]:
        for index, patch in enumerate(objects.patches()):
            mask = patch.mask.copy()
            for other in map(objects.patch, upper[starts[index] : starts[index + 1]].tolist()):
                shared = patch.window.intersect(other.window)
                mask[shared.relative_to(patch.window).slices] &= ~other.part(shared)
            is_visible[index] = mask.any()
            yield CroppedMask.tight(mask, patch.window.top, patch.window.left)

    return Objects.of(visible_parts(), objects.classes, scores=objects.scores), is_visible


def paint_ids(objects: Objects, window: Window, dtype: np.dtype) -> np.ndarray:
    """(h, w): 1 + the index of the object at each pixel of `window`, or 0. The objects must not overlap."""
    ids = np.zeros(window.size, dtype)
    for index in objects.touching(window).tolist():
        patch = objects.patch(index)
        shared = patch.window.intersect(window)
        ids[shared.relative_to(window).slices][patch.part(shared)] = index + 1
    return ids


def write_ids(objects: Objects, image: Raster, stem: Path, *, tiff: bool) -> Path:
    """Gaps in the image get the type's largest value, which a TIFF declares as its nodata."""
    dtype = id_type(len(objects) + image.may_have_gaps)
    nodata = np.iinfo(dtype).max if image.may_have_gaps else None
    plain = not tiff and fits_png(image.size, dtype)
    path, whole = Path(f"{stem}.png" if plain else f"{stem}.tif"), Window.of(image.size)
    with raster_writer(path, image.size, 1, dtype, georeference=image.georeference, nodata=nodata) as write:
        for left in range(0, whole.width, _BLOCK[1]):
            for top in range(0, whole.height, _BLOCK[0]):
                window = Window(top, left, *_BLOCK).intersect(whole)
                ids = paint_ids(objects, window, dtype)
                if nodata is not None:
                    ids[~image.valid(image.read(window))] = nodata
                write(window, ids[:, :, None])
    return path
