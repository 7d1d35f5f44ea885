"""Drawn objects, and a task that finds them without a network."""

from pathlib import Path

import cv2
import numpy as np

from anysize.data.dataset import Record
from anysize.geometry import Window
from anysize.geometry.tiles import Axis, TileGrid
from anysize.io.open import is_tiff
from anysize.io.output_record import PredictedPlane
from anysize.io.source import ImageRef
from anysize.methods.objects import InstancePrediction
from anysize.methods.settings import InstanceSettings
from anysize.structures import Schema
from anysize.structures.masks import CroppedMask
from anysize.structures.objects import Objects
from anysize.structures.raster import ArrayRaster
from anysize.tasks.output_files import OutputFiles, Series
from anysize.tasks.writer import SpooledLines
from anysize.tiling.view import View

SCHEMA = Schema(classes=[{"name": "nut", "value": 0}, {"name": "bolt", "value": 7}, {"name": "washer", "value": 3}])


def from_masks(masks, classes=None, **columns):
    masks = list(masks)
    return Objects.of(map(CroppedMask.tight, masks), [0] * len(masks) if classes is None else classes, **columns)


def full_masks(objects, size):
    masks = np.zeros((len(objects), *size), bool)
    for plane, (window, mask) in zip(masks, objects.patches(), strict=True):
        plane[window.slices] = mask
    return masks


def box(size, top, left, height, width):
    mask = np.zeros(size, bool)
    mask[top : top + height, left : left + width] = True
    return mask


def disc(size, x, y, radius):
    rows, columns = np.indices(size) + 0.5
    return np.hypot(columns - x, rows - y) < radius


def scene(size, seed, count=12):
    """Connected objects that touch but do not overlap: discs, rings, boxes and long bent lines, of three classes."""
    rng = np.random.default_rng(seed)
    plane = np.zeros(size, np.uint8)
    for number in range(1, count + 1):
        points = rng.integers(0, size[::-1], (4, 2))
        first, second = points[:2].tolist()
        kind, radius = rng.integers(4), int(rng.integers(1, max(size) // 3 + 2))
        if kind < 2:
            cv2.circle(plane, first, radius, number, (-1, 3)[kind])
        elif kind == 2:
            cv2.rectangle(plane, first, second, number, -1)
        else:
            cv2.polylines(plane, [points.astype(np.int32)], False, number, 2)
    masks = []
    for number in range(1, count + 1):
        parts, labels = cv2.connectedComponents((plane == number).astype(np.uint8), connectivity=4)
        masks += [labels == part for part in range(1, parts)]
    return from_masks(masks, rng.integers(0, 3, len(masks)), scores=rng.uniform(0.6, 1, len(masks)))


def view(size, detect, tile=None, stride=None, mirrored=False):
    """`detect(window)` gives the objects of a tile, counted from its corner."""
    tile = tile or size
    grid = TileGrid(*(Axis.cover(*axis, None) for axis in zip(size, tile, stride or tile, strict=True)))
    return View(size, mirrored, grid, lambda windows: [detect(window) for window in windows])


def prediction(image, *views, schema=SCHEMA, **settings):
    """`image` is a raster, or the size of a black one."""
    raster = ArrayRaster(np.broadcast_to(np.uint8(0), image)) if isinstance(image, tuple) else image
    return InstancePrediction(raster, views, schema, InstanceSettings(**settings))


def write_prediction(writer, prediction, name, stem):
    """Write one still image, and return its files and its part of the tables."""
    plane, series = (
        PredictedPlane(prediction.image.size),
        Series(1, 1, not is_tiff(name), prediction.image.georeference),
    )
    with OutputFiles(stem, series) as files:
        lines = {kind: list(lines) for kind, lines in writer.write(prediction, plane, files).items()}
        writer.finish(files)
        written = list(files.finish())
    assert {path.name.removeprefix(stem.name) for path in written} <= set(writer.endings(series))
    return written, SpooledLines(name, plane, lambda kind: lines.get(kind, ()))


def record(name, size, region=None):
    return Record(name, ImageRef(Path(name)), name, size, region or Window.of(size))
