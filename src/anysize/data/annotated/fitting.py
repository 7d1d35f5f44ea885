"""Bringing a file's coordinates onto its image, whose true size wins over what the file states."""

from dataclasses import replace

import numpy as np

from anysize.data.annotated.documents import Mark, Sheet, Tally
from anysize.data.annotated.gather import Item
from anysize.data.annotated.shapes import Group, Outline, Pixels, Runs, Shape
from anysize.data.annotated.spans import Spans
from anysize.data.masks.reader import same_shape
from anysize.errors import InputError
from anysize.geometry import Size, describe
from anysize.io.views import turned
from anysize.structures.raster import ArrayRaster

_SLACK = 2
"""Pixels by which labels may overshoot an image without showing that they were drawn on a larger one."""
_MOST_SHRUNK = 256
_FRACTION = 1 << 24


def label_size(sheet: Sheet) -> Size | None:
    """The size of the picture that was labelled, as far as the file tells."""
    return next((mark.shape.size for mark in sheet.marks if isinstance(mark.shape, Runs)), sheet.size)


def fitted(item: Item, size: Size, name: str, tally: Tally) -> list[Mark]:
    """The marks in the image's continuous coordinates. A file's point (10, 20) is the centre of that pixel."""
    sheet = item.sheet
    factors = np.array(size[::-1], np.float64) if sheet.relative else np.ones(2)
    if sheet.size is not None and sheet.size != size:
        corners = np.concatenate([np.zeros((1, 2)), *(own for mark in sheet.marks for own in _corners(mark))])
        reach = corners.max(axis=0)[::-1] - _SLACK
        if same_shape(sheet.size, size) and (reach > size).any() and (reach <= sheet.size).all():
            factors = np.divide(size, sheet.size)[::-1]
            tally.add("warning", "Images that were shrunk after labelling, whose labels are scaled to fit: <n>.", name)
        else:
            remedy = "Their true size is used, and coordinates are kept."
            tally.add("warning", f"Images whose width and height are stated wrongly: <n>. {remedy}", name)
    marks = [_scaled(mark, factors) if (factors != 1).any() else mark for mark in sheet.marks]
    for index, mark in enumerate(marks):
        if mark.points is not None:
            points = mark.points + np.array([0.5, 0.5, 0])
            outside = ((points[:, :2] < 0) | (points[:, :2] > size[::-1])).any(axis=1) & (points[:, 2] > 0)
            tally.add("note", "Keypoints outside their image are taken as absent: <n>.", name, int(outside.sum()))
            marks[index] = mark = replace(mark, points=points)
        if isinstance(mark.shape, Runs) and mark.shape.size != size:
            marks[index] = _with_runs_fitted(mark, mark.shape, size, item, tally)
    return marks


def turned_marks(marks: list[Mark], size: Size, orientation: int) -> list[Mark]:
    """Marks on a stored view of `size`, brought onto the view that an EXIF orientation shows."""
    corners = np.array([[[0, 0], [size[1], 0]], [[0, size[0]], [size[1], size[0]]]])
    # Turning a picture of the four corners tells where each of them goes.
    (origin, across), (down, _) = turned(ArrayRaster(corners), orientation).read()
    axes = np.sign([across - origin, down - origin]).T

    def moved(points: np.ndarray) -> np.ndarray:
        return (points - origin) @ axes

    def turn(mark: Mark) -> Mark:
        shape = mark.shape
        if shape is not None:
            spans = shape.spans(size)
            window = spans.window
            left, top = moved(np.array([[window.left, window.top], [window.right, window.bottom]])).min(axis=0).tolist()
            shape = Pixels(
                Spans.of_mask(turned(ArrayRaster(spans.mask(window)), orientation).read()[:, :, 0], top, left)
            )
        box = None if mark.box is None else np.sort(moved(mark.box), axis=0)
        points = None if mark.points is None else np.column_stack([moved(mark.points[:, :2]), mark.points[:, 2]])
        return replace(mark, shape=shape, box=box, points=points)

    return [turn(mark) for mark in marks]


def _corners(mark: Mark) -> list[np.ndarray]:
    shapes = mark.shape.members if isinstance(mark.shape, Group) else [mark.shape]
    rings = [ring for shape in shapes if isinstance(shape, Outline) for part in shape.parts for ring in part]
    return rings if mark.points is None else [*rings, mark.points[mark.points[:, 2] > 0, :2]]


def _scaled_shape(shape: Shape, factors: np.ndarray) -> Shape:
    if isinstance(shape, Group):
        return Group(*([_scaled_shape(own, factors) for own in side] for side in (shape.members, shape.holes)))
    if isinstance(shape, Pixels):
        return Pixels(shape.held.stretched((_FRACTION, _FRACTION), tuple((factors[::-1] * _FRACTION).astype(int))))
    return shape.scaled(factors) if isinstance(shape, Outline) else shape


def _scaled(mark: Mark, factors: np.ndarray) -> Mark:
    return replace(
        mark,
        shape=_scaled_shape(mark.shape, factors) if mark.shape else None,
        area=None,
        box=None if mark.box is None else mark.box * factors,
        points=None if mark.points is None else mark.points * np.append(factors, 1),
    )


def _with_runs_fitted(mark: Mark, runs: Runs, size: Size, item: Item, tally: Tally) -> Mark:
    if same_shape(runs.size, size) and max(runs.size) <= _MOST_SHRUNK * max(size):
        tally.add("warning", "Masks of another size than their image are scaled to fit: <n>.", item.image)
        return replace(mark, area=None, box=None)
    mended = Runs(runs.counts, size)
    # Runs that are wrapped at the wrong height smear into streaks, so the smaller box shows the right one.
    if runs.size == size[::-1] and mended.spans(size).window.area < runs.spans(runs.size).window.area:
        tally.add("warning", "Masks whose size is stated width first are read at their image's size: <n>.", item.image)
        return replace(mark, shape=mended)
    cause = f"a mask is {describe(runs.size)}, but its image {item.image} is {describe(size)}"
    raise InputError(
        cause, "Export the masks at the image's size, or check that they belong together.", item.document.path
    )
