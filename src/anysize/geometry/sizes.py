"""Image sizes, rectangular windows, and the rules for resizing."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from pydantic import PositiveFloat, PositiveInt

from anysize.settings import Settings, SizeSetting

Size = tuple[int, int]
"""(height, width) in pixels."""


def describe(size: Size) -> str:
    """Format a size for a message."""
    return f"{size[0]}x{size[1]} (height x width)"


def round_up(length: int, multiple: int) -> int:
    return (length + multiple - 1) // multiple * multiple


def scale_size(size: Size, factor: float) -> Size:
    """Multiply both sides by `factor`. They are rounded half up, and are at least one pixel."""
    return max(int(size[0] * factor + 0.5), 1), max(int(size[1] * factor + 0.5), 1)


def nearest_indices(length: int, new_length: int, part: slice = slice(None)) -> np.ndarray:
    """Return the source index of each pixel of an axis that is resized by nearest neighbour, or of a `part` of it.

    Each new pixel takes the source pixel under its centre, as in PyTorch's `nearest-exact` mode.
    """
    return (2 * np.arange(*part.indices(new_length)) + 1) * length // (2 * new_length)


class Window(NamedTuple):
    """A rectangle of whole pixels. The row `bottom` and the column `right` are just outside it."""

    top: int
    left: int
    height: int
    width: int

    @classmethod
    def of(cls, size: Size) -> "Window":
        return cls(0, 0, *size)

    @classmethod
    def between(cls, top: int, left: int, bottom: int, right: int) -> "Window":
        return cls(top, left, max(bottom - top, 0), max(right - left, 0))

    @property
    def bottom(self) -> int:
        return self.top + self.height

    @property
    def right(self) -> int:
        return self.left + self.width

    @property
    def size(self) -> Size:
        return self.height, self.width

    @property
    def area(self) -> int:
        return self.height * self.width

    @property
    def slices(self) -> tuple[slice, slice]:
        return slice(self.top, self.bottom), slice(self.left, self.right)

    def intersect(self, other: "Window") -> "Window":
        """Return the intersection, whose area is 0 if the windows do not overlap."""
        top, left = max(self.top, other.top), max(self.left, other.left)
        return Window.between(top, left, min(self.bottom, other.bottom), min(self.right, other.right))

    def find_cells(self, cell: Size) -> Iterator[tuple[int, int, "Window"]]:
        """Yield the row, the column and the window of each cell of a regular grid that this window overlaps."""
        for row in range(self.top // cell[0], math.ceil(self.bottom / cell[0])):
            for column in range(self.left // cell[1], math.ceil(self.right / cell[1])):
                yield row, column, Window(row * cell[0], column * cell[1], *cell)

    def grow(self, margin: int) -> "Window":
        """Return the window with `margin` more pixels on every side."""
        return Window(self.top - margin, self.left - margin, self.height + 2 * margin, self.width + 2 * margin)

    def shift(self, down: int, right: int) -> "Window":
        return Window(self.top + down, self.left + right, self.height, self.width)

    def relative_to(self, outer: "Window") -> "Window":
        """Return this window in coordinates whose origin is the top left corner of `outer`."""
        return self.shift(-outer.top, -outer.left)


class Resize(Settings):
    """A rule that gives the size at which the network sees an image. With no key set, the size is kept."""

    size: SizeSetting | None = None
    """Stretch the image to exactly this size."""
    long_side: PositiveInt | None = None
    """Keep the aspect ratio, and shrink or enlarge the image until its long side meets this limit."""
    short_side: PositiveInt | None = None
    """The same for the short side. With both limits, the first that is met decides."""
    factor: PositiveFloat | None = None
    """Use the image's sides times this factor as the two limits."""
    min_short_side: PositiveInt | None = None
    """Enlarge the image further if its short side would be less than this."""
    multiple: PositiveInt | None = None
    """Finally, stretch each side up to a multiple of this."""

    def apply(self, source: Size, ratio: float = 1.0) -> Size:
        """Return the new size of an image of size `source`. `ratio` multiplies the rule's size or limits."""
        result = self._fit(source, ratio) if self.size is None else scale_size(self.size, ratio)
        if self.min_short_side and min(result) < self.min_short_side:
            result = scale_size(source, self.min_short_side / min(source))
        return round_up(result[0], self.multiple or 1), round_up(result[1], self.multiple or 1)

    def _fit(self, source: Size, ratio: float) -> Size:
        sides = max(source), min(source)
        if self.factor is not None:
            limits: tuple[int | None, ...] = scale_size(sides, self.factor * ratio)
        else:
            limits = tuple(max(int(side * ratio), 1) if side else None for side in (self.long_side, self.short_side))
        factors = [limit / side for limit, side in zip(limits, sides, strict=True) if limit]
        return scale_size(source, min(factors, default=ratio))
