"""An image's objects: measured once, kept as their files describe them, and made into pixels on demand."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from anysize.data.annotated.documents import IGNORED, Mark, Tally
from anysize.data.annotated.shapes import Outline, Shape
from anysize.geometry import Size, Window
from anysize.io.allowance import is_memory_tight
from anysize.io.cache import ByteCache
from anysize.structures import IGNORE
from anysize.structures.objects import Objects
from anysize.structures.raster import Raster

_DECODED = ByteCache[np.ndarray](1 << 27, lambda bits: bits.nbytes + 400)
"""Masks in recent use, at one bit a pixel."""
_BOX_AGREEMENT = 0.5
"""The least IoU at which a file's box is taken to be its mask's, and not in other units or another order."""


class Solid(NamedTuple):
    """A mark whose shape covers some of the image."""

    mark: Mark
    shape: Shape
    window: Window
    pixels: int
    inner: tuple[int, int]
    """(row, column) of one of its pixels, near its middle."""


def shapes_of(marks: Sequence[Mark]) -> list[Shape | None]:
    """Each mark's mask, or else its box."""
    return [mark.shape or (None if mark.box is None else Outline.rectangle(*mark.box.ravel())) for mark in marks]


def extents_of(shapes: Sequence[Shape | None], size: Size) -> np.ndarray:
    """(N, 7) int64: each shape's window, count of pixels and inner pixel; zeros where it covers none."""
    extents = np.zeros((len(shapes), 7), np.int64)
    for row, shape in zip(extents, shapes, strict=True):
        if shape is not None and (spans := shape.spans(size)).area:
            column, top, bottom = (values[len(values) // 2] for values in spans)
            row[:] = *spans.window, spans.area, (top + bottom) // 2, column
    return extents


def solids_of(
    marks: Sequence[Mark], size: Size, name: str, tally: Tally, extents: np.ndarray | None = None
) -> list[Solid]:
    """An object with only a box becomes a crowd of its class, so that it is not taught as background."""
    shapes, solids = shapes_of(marks), []
    rows = (extents_of(shapes, size) if extents is None else extents).tolist()
    for mark, shape, (*window, pixels, row, column) in zip(marks, shapes, rows, strict=True):
        if mark.shape is None:
            message = "Objects with no mask, only a box or points, are left out: <n>. Their boxes are not taught."
            tally.add("warning", message, name, not mark.loose)
        elif not pixels:
            cause = "of two points, of no width, or outside the image"
            tally.add("warning", f"Objects that cover no pixel ({cause}) are left out: <n>.", name)
        if shape is not None and pixels:
            own = mark if mark.shape else replace(mark, crowd=True)
            solids.append(Solid(own, shape, Window(*window), pixels, (row, column)))
    return solids


def instances_of(solids: Sequence[Solid], size: Size, index: Mapping[str, int], class_count: int) -> Objects:
    """`index` gives each category's class, or IGNORE: such a region becomes a crowd of every class."""
    pairs = [
        (solid, label, solid.mark.crowd or own == IGNORE)
        for solid in solids
        if (own := index.get(solid.mark.category.name)) is not None
        for label in (range(class_count) if own == IGNORE else [own])
    ]
    kept = [solid for solid, _, _ in pairs]
    return Objects(
        np.array([solid.window for solid in kept], np.int64).reshape(-1, 4),
        _LazyMasks(kept, size),
        np.array([label for _, label, _ in pairs], np.int64),
        np.array([crowd for _, _, crowd in pairs], bool),
        areas=np.array([solid.mark.area or solid.pixels for solid in kept], np.float64),
        given_boxes=np.array([_box(solid) for solid in kept], np.float64).reshape(-1, 4),
    )


def _box(solid: Solid) -> list[float]:
    window = solid.window
    own: list[float] = [window.left, window.top, window.right, window.bottom]
    if solid.mark.box is None:
        return own
    given = left, top, right, bottom = solid.mark.box.ravel().tolist()
    shared = max(min(right, window.right) - max(left, window.left), 0) * max(
        min(bottom, window.bottom) - max(top, window.top), 0
    )
    near = max(abs(first - second) for first, second in zip(own, given, strict=True)) <= 2
    agrees = near or shared >= _BOX_AGREEMENT * (window.area + (right - left) * (bottom - top) - shared)
    return given if agrees and right > left and bottom > top else own


class _LazyMasks(Sequence[np.ndarray]):
    def __init__(self, solids: Sequence[Solid], size: Size) -> None:
        self._solids, self._size = solids, size

    def __len__(self) -> int:
        return len(self._solids)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return _LazyMasks(self._solids[index], self._size)
        shape, window = self._solids[index].shape, self._solids[index].window
        if is_memory_tight():
            return shape.spans(self._size).mask(window)
        bits = _DECODED.get((shape, self._size), lambda: np.packbits(shape.spans(self._size).mask(window)))
        return np.unpackbits(bits, count=window.area).view(bool).reshape(window.size)


class Painted(Raster):
    """Objects as class indices, painted into each window that is read.

    Small objects lie over large ones, all of them over crowds, which are IGNORE, and regions to ignore over all.
    """

    def __init__(self, solids: Sequence[Solid], size: Size, index: Mapping[str, int], background: int) -> None:
        self.size, self.channels, self.dtype = size, 1, np.dtype(np.int16)
        known = (solid for solid in solids if solid.mark.category.name in index)
        self._solids = sorted(known, key=lambda own: (own.mark.category is IGNORED, not own.mark.crowd, -own.pixels))
        self._labels = [IGNORE if own.mark.crowd else index[own.mark.category.name] for own in self._solids]
        self._corners = np.array([own.window for own in self._solids], np.int64).reshape(-1, 2, 2).cumsum(axis=1)
        self._background = background

    def read(self, window: Window | None = None) -> np.ndarray:
        window = window or Window.of(self.size)
        labels = np.full(window.size, self._background, np.int16)
        near = (self._corners[:, 0] < (window.bottom, window.right)) & (self._corners[:, 1] > window[:2])
        for place in np.flatnonzero(near.all(axis=1)):
            solid = self._solids[place]
            part = solid.window.intersect(window)
            labels[part.relative_to(window).slices][solid.shape.spans(self.size).mask(part)] = self._labels[place]
        return labels[:, :, None]
