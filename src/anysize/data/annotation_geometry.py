"""Aligning annotations with their image, measuring them, and turning them into pixels on demand."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from anysize.errors import InputError
from anysize.formats.annotations import IGNORED, Annotation, FindingLog, ImageAnnotations, list_track_ids
from anysize.formats.masks.planes import have_same_aspect_ratio
from anysize.formats.rle import RLE
from anysize.formats.shapes import Bitmap, Polygons, RunCounts, Shape, ShapeGroup
from anysize.geometry import Size, Window, describe
from anysize.io.memory import ByteCache, is_memory_tight
from anysize.io.views import apply_orientation
from anysize.structures import IGNORE
from anysize.structures.objects import Objects
from anysize.structures.raster import ArrayRaster, Raster

_BORDER_TOLERANCE = 2
"""Labels may reach this many pixels beyond an image without showing that they were drawn on a larger one."""
_MAX_RLE_DOWNSCALE = 256
_SCALE_DENOMINATOR = 1 << 24
"""`RLE.resize` takes integer sizes, so a scale factor is expressed as a fraction with this denominator."""
_MIN_BOX_IOU = 0.5
"""Below this IoU with its mask's box, a file's box is taken to be in other units or in another order."""
_DECODED_MASKS = ByteCache[np.ndarray](1 << 27, lambda bits: bits.nbytes + 400)
"""The masks in recent use, at one bit a pixel."""


def fit_to_image(image: ImageAnnotations, file: Path, size: Size, name: str, log: FindingLog) -> list[Annotation]:
    """Return the annotations in the continuous coordinates of an image whose true size is `size`.

    A file's keypoint (10, 20) is the centre of that pixel, and so becomes (10.5, 20.5).
    """
    stated, annotations = image.size, image.annotations
    factors = np.array(size[::-1], np.float64) if image.is_normalised else np.ones(2)
    if stated is not None and stated != size:
        corners = np.concatenate([np.zeros((1, 2)), *(ring for entry in annotations for ring in list_corners(entry))])
        extent = corners.max(axis=0)[::-1] - _BORDER_TOLERANCE
        if have_same_aspect_ratio(stated, size) and (extent > size).any() and (extent <= stated).all():
            factors = np.divide(size, stated)[::-1]
            log.add("warning", "Images that were shrunk after labelling, whose labels are scaled to fit: <n>.", name)
        else:
            remedy = "Their true size is used, and coordinates are kept."
            log.add("warning", f"Images whose width and height are stated wrongly: <n>. {remedy}", name)
    if (factors != 1).any():
        annotations = [scale_annotation(annotation, factors) for annotation in annotations]
    fitted = []
    for annotation in annotations:
        if annotation.points is not None:
            points = annotation.points + np.array([0.5, 0.5, 0])
            if image.is_y_up:
                points[:, 1] = size[0] - points[:, 1]
            is_outside = ((points[:, :2] < 0) | (points[:, :2] > size[::-1])).any(axis=1) & (points[:, 2] > 0)
            log.add("note", "Keypoints outside their image are taken as absent: <n>.", name, int(is_outside.sum()))
            annotation = replace(annotation, points=points)
        if isinstance(annotation.shape, RunCounts) and annotation.shape.size != size:
            annotation = _fit_rle(annotation, annotation.shape, size, image, file, log)
        fitted.append(annotation)
    return fitted


def list_corners(annotation: Annotation) -> list[np.ndarray]:
    """Return the (N, 2) rings of its polygons, and its labelled keypoints."""
    shapes = annotation.shape.members if isinstance(annotation.shape, ShapeGroup) else [annotation.shape]
    rings = [ring for shape in shapes if isinstance(shape, Polygons) for part in shape.parts for ring in part]
    points = annotation.points
    return rings if points is None else [*rings, points[points[:, 2] > 0, :2]]


def scale_annotation(annotation: Annotation, factors: np.ndarray) -> Annotation:
    """Multiply the coordinates by `factors`, which are (x, y)."""

    def scale_shape(shape: Shape) -> Shape:
        if isinstance(shape, ShapeGroup):
            return ShapeGroup(list(map(scale_shape, shape.members)), list(map(scale_shape, shape.holes)))
        if isinstance(shape, Bitmap):
            new = tuple((factors[::-1] * _SCALE_DENOMINATOR).astype(int))
            return Bitmap(shape.rle.resize((_SCALE_DENOMINATOR, _SCALE_DENOMINATOR), new))
        if isinstance(shape, Polygons):
            return replace(shape, parts=[[ring * factors for ring in part] for part in shape.parts])
        return shape

    shape = None if annotation.shape is None else scale_shape(annotation.shape)
    box = None if annotation.box is None else annotation.box * factors
    points = None if annotation.points is None else annotation.points * np.append(factors, 1)
    return replace(annotation, shape=shape, area=None, box=box, points=points)


def _fit_rle(
    annotation: Annotation, runs: RunCounts, size: Size, image: ImageAnnotations, file: Path, log: FindingLog
) -> Annotation:
    """Handle an RLE whose stated size is not its image's."""
    if have_same_aspect_ratio(runs.size, size) and max(runs.size) <= _MAX_RLE_DOWNSCALE * max(size):
        log.add("warning", "Masks of another size than their image are scaled to fit: <n>.", image.path)
        return replace(annotation, area=None, box=None)
    swapped = RunCounts(runs.counts, size)
    # Runs that are wrapped at the wrong height spread into streaks, so the smaller box shows the right height.
    if runs.size == size[::-1] and swapped.to_rle(size).window.area < runs.to_rle(runs.size).window.area:
        log.add("warning", "Masks whose size is stated width first are read at their image's size: <n>.", image.path)
        return replace(annotation, shape=swapped)
    cause = f"a mask is {describe(runs.size)}, but its image {image.path} is {describe(size)}"
    raise InputError(cause, "Export the masks at the image's size, or check that they belong together.", file)


def rotate_upright(annotations: list[Annotation], size: Size, orientation: int) -> list[Annotation]:
    """Bring annotations from the stored view of an image, of `size`, to the view that its EXIF orientation shows."""
    corners = np.array([[[0, 0], [size[1], 0]], [[0, size[0]], [size[1], size[0]]]])
    # Rotating a 2x2 image of the corner coordinates shows where each corner moves.
    (origin, across), (down, _) = apply_orientation(ArrayRaster(corners), orientation).read()
    axes = np.sign([across - origin, down - origin]).T

    def move(points: np.ndarray) -> np.ndarray:
        return (points - origin) @ axes

    rotated = []
    for annotation in annotations:
        shape, box, points = annotation.shape, annotation.box, annotation.points
        if shape is not None:
            rle = shape.to_rle(size)
            window = rle.window
            left, top = move(np.array([[window.left, window.top], [window.right, window.bottom]])).min(axis=0).tolist()
            mask = apply_orientation(ArrayRaster(rle.decode(window)), orientation).read()[:, :, 0]
            shape = Bitmap(RLE.from_mask(mask, top, left))
        box = None if box is None else np.sort(move(box), axis=0)
        points = None if points is None else np.column_stack([move(points[:, :2]), points[:, 2]])
        rotated.append(replace(annotation, shape=shape, box=box, points=points))
    return rotated


class MeasuredObject(NamedTuple):
    """An annotation whose shape covers at least one pixel of its image."""

    annotation: Annotation
    shape: Shape
    window: Window
    pixels: int
    location: tuple[int, int]
    """(row, column) of one of its pixels, near its middle."""


def list_shapes(annotations: Sequence[Annotation]) -> list[Shape | None]:
    """Return each annotation's mask, or else its box."""
    return [
        entry.shape or (None if entry.box is None else Polygons.rectangle(*entry.box.ravel())) for entry in annotations
    ]


def measure_shapes(shapes: Sequence[Shape | None], size: Size) -> np.ndarray:
    """Return (N, 7) int64: each shape's window, pixel count and location, or zeros if it covers no pixel."""
    measures = np.zeros((len(shapes), 7), np.int64)
    for row, shape in zip(measures, shapes, strict=True):
        if shape is not None and (rle := shape.to_rle(size)).area:
            column, top, bottom = (values[len(values) // 2] for values in rle)
            row[:] = *rle.window, rle.area, (top + bottom) // 2, column
    return measures


def keep_visible(
    annotations: Sequence[Annotation], measures: np.ndarray, size: Size, name: str, log: FindingLog
) -> list[MeasuredObject]:
    """Return the objects that cover a pixel. One with only a usable box becomes a crowd, and not background."""
    objects = []
    rows = zip(annotations, list_shapes(annotations), measures.tolist(), strict=True)
    for annotation, shape, (*window, pixels, row, column) in rows:
        if not pixels and annotation.shape is not None and annotation.box is not None:
            shape = Polygons.rectangle(*annotation.box.ravel())
            *window, pixels, row, column = measure_shapes([shape], size)[0].tolist()
            if pixels:
                annotation = replace(annotation, shape=None)
        if annotation.shape is None:
            if not annotation.is_ungrouped and annotation.category is not IGNORED:
                message = (
                    "Objects with no mask, only a box or points, or with a broken one: <n>. "
                    "If their category is a class, their boxes are left out of training and scores."
                )
                log.add("warning", message, name)
            annotation = replace(annotation, crowd=True)
        elif not pixels:
            cause = "of two points, of no width, or outside the image"
            log.add("warning", f"Objects that cover no pixel ({cause}) are left out: <n>.", name)
        if shape is not None and pixels:
            objects.append(MeasuredObject(annotation, shape, Window(*window), pixels, (row, column)))
    return objects


def make_objects(objects: Sequence[MeasuredObject], size: Size, class_of: Mapping[str, int], classes: int) -> Objects:
    """`class_of` gives each category's class index. A region whose index is IGNORE becomes a crowd of every class."""
    kept, indices, crowd = [], [], []
    for entry in objects:
        index = class_of.get(entry.annotation.category.name)
        if index is None:
            continue
        for label in range(classes) if index == IGNORE else [index]:
            kept.append(entry)
            indices.append(label)
            crowd.append(entry.annotation.crowd or index == IGNORE)
    return Objects(
        np.array([entry.window for entry in kept], np.int64).reshape(-1, 4),
        _LazyMasks(kept, size),
        np.array(indices, np.int64),
        np.array(crowd, bool),
        areas=np.array([entry.annotation.area or entry.pixels for entry in kept], np.float64),
        given_boxes=np.array([_choose_box(entry) for entry in kept], np.float64).reshape(-1, 4),
        track_ids=list_track_ids([entry.annotation for entry in kept]),
    )


def _choose_box(entry: MeasuredObject) -> list[float]:
    """Return (left, top, right, bottom) as the file gives it, if that agrees with the mask, or else the mask's."""
    window = entry.window
    tight: list[float] = [window.left, window.top, window.right, window.bottom]
    if entry.annotation.box is None:
        return tight
    given = left, top, right, bottom = entry.annotation.box.ravel().tolist()
    overlap_width = max(min(right, window.right) - max(left, window.left), 0)
    overlap = overlap_width * max(min(bottom, window.bottom) - max(top, window.top), 0)
    is_near = max(abs(first - second) for first, second in zip(tight, given, strict=True)) <= 2
    agrees = is_near or overlap >= _MIN_BOX_IOU * (window.area + (right - left) * (bottom - top) - overlap)
    return given if agrees and right > left and bottom > top else tight


class _LazyMasks(Sequence[np.ndarray]):
    def __init__(self, objects: Sequence[MeasuredObject], size: Size) -> None:
        self._objects, self._size = objects, size

    def __len__(self) -> int:
        return len(self._objects)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return _LazyMasks(self._objects[index], self._size)
        shape, window = self._objects[index].shape, self._objects[index].window
        if is_memory_tight():
            return shape.to_rle(self._size).decode(window)
        bits = _DECODED_MASKS.get((shape, self._size), lambda: np.packbits(shape.to_rle(self._size).decode(window)))
        return np.unpackbits(bits, count=window.area).view(bool).reshape(window.size)


class PaintedObjects(Raster):
    """Objects as one int16 band of class indices, painted into each window that is read.

    Crowds are painted first, as IGNORE. Then come the objects by layer and from large to small, and last the
    regions to ignore. Pixels outside `labelled` are IGNORE too.
    """

    def __init__(
        self,
        objects: Sequence[MeasuredObject],
        size: Size,
        class_of: Mapping[str, int],
        background: int,
        labelled: Raster | None = None,
    ) -> None:
        def order(entry: MeasuredObject) -> tuple[bool, bool, int, int]:
            annotation = entry.annotation
            is_on_top = annotation.category is IGNORED and not annotation.crowd
            return is_on_top, not annotation.crowd, annotation.layer, -entry.pixels

        self.size, self.channels, self.dtype = size, 1, np.dtype(np.int16)
        self._objects = sorted((entry for entry in objects if entry.annotation.category.name in class_of), key=order)
        self._corners = np.array([entry.window for entry in self._objects], np.int64).reshape(-1, 2, 2).cumsum(axis=1)
        self._class_of, self._background, self._labelled = class_of, background, labelled

    def read(self, window: Window | None = None) -> np.ndarray:
        window = window or Window.of(self.size)
        indices = np.full(window.size, self._background, np.int16)
        overlaps = (self._corners[:, 0] < (window.bottom, window.right)) & (self._corners[:, 1] > window[:2])
        for number in np.flatnonzero(overlaps.all(axis=1)):
            entry = self._objects[number]
            part = entry.window.intersect(window)
            index = IGNORE if entry.annotation.crowd else self._class_of[entry.annotation.category.name]
            indices[part.relative_to(window).slices][entry.shape.to_rle(self.size).decode(part)] = index
        if self._labelled is not None:
            indices[~self._labelled.read(window)[:, :, 0]] = IGNORE
        return indices[:, :, None]
