"""Rasters in which each object has its own number."""

from pathlib import Path

import numpy as np

from anysize.geometry import Window
from anysize.io.raster import Raster
from anysize.io.write import TILE, fits_png, raster_writer
from anysize.structures.instances import Instances
from anysize.tasks.instance.overlaps import box_areas

_BLOCK = 4 * TILE, 4 * TILE


def id_type(count: int) -> np.dtype:
    return np.dtype(np.uint16 if count <= np.iinfo(np.uint16).max else np.uint32)


def paint_ids(objects: Instances, window: Window, dtype: np.dtype) -> np.ndarray:
    """(h, w): 1 + the index of the object at each pixel of `window`, or 0. Where two overlap, the smaller shows."""
    ids = np.zeros(window.size, dtype)
    near = objects.touching(window)
    for index in near[np.lexsort((-near, -box_areas(objects[near].boxes)))].tolist():
        patch = objects.patch(index)
        shared = patch.window.intersect(window)
        ids[shared.relative_to(window).slices][patch.part(shared)] = index + 1
    return ids


def write_ids(objects: Instances, image: Raster, stem: Path, *, tiff: bool) -> Path:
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
