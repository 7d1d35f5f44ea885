"""The invertible affine transform between a source image and the canvas that the network sees."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from anysize.geometry.sizes import Size, Window

_EPSILON = 1e-6
_Polygon = list[list[float]]
"""The (x, y) corners. Each training crop clips several, and for so few numbers lists are faster than arrays."""


def _corners(size: Size) -> np.ndarray:
    height, width = size
    return np.array([[0, 0], [width, 0], [width, height], [0, height]], dtype=np.float64)


def _edges(polygon: _Polygon) -> Iterator[tuple[list[float], list[float]]]:
    return zip(polygon, polygon[1:] + polygon[:1], strict=True)


def _signed_area(polygon: _Polygon) -> float:
    return sum(x * next_y - y * next_x for (x, y), (next_x, next_y) in _edges(polygon)) / 2


def _half_planes(polygon: _Polygon) -> Iterator[tuple[float, float, float]]:
    """Yield (a, b, c) for each edge of a convex polygon: (a, b) is a unit normal, and a x + b y + c >= 0 inside."""
    winding = math.copysign(1, _signed_area(polygon))
    for start, end in _edges(polygon):
        if (length := math.dist(start, end)) > _EPSILON:
            a, b = (start[1] - end[1]) * winding / length, (end[0] - start[0]) * winding / length
            yield a, b, -(a * start[0] + b * start[1])


def _intersect_polygons(polygon: _Polygon, other: _Polygon) -> np.ndarray:
    """Return the (N, 2) intersection of two convex polygons (Sutherland-Hodgman). N is 0 if it has no area."""
    for a, b, c in _half_planes(other):
        kept = []
        for (x, y), (next_x, next_y) in _edges(polygon):
            distance, next_distance = a * x + b * y + c, a * next_x + b * next_y + c
            if distance >= 0:
                kept.append([x, y])
            if distance * next_distance < 0:
                fraction = distance / (distance - next_distance)
                kept.append([x + fraction * (next_x - x), y + fraction * (next_y - y)])
        polygon = kept
    return np.array(polygon) if other and abs(_signed_area(polygon)) > _EPSILON else np.empty((0, 2))


@dataclass(frozen=True, eq=False)
class Transform:
    """An affine map from source to canvas coordinates, with the part of the canvas that shows the source.

    Coordinates are continuous (x, y): pixel (row r, column c) has its centre at (c + 0.5, r + 0.5).
    Build one by chaining, as in `Transform.identity(size).resize(working).crop(window).flip()`.
    """

    matrix: np.ndarray
    """The (3, 3) matrix that multiplies column vectors (x, y, 1)."""
    source: Size
    canvas: Size
    valid: np.ndarray
    """The (N, 2) corners of the convex canvas region that shows the source. The rest is padding."""

    @classmethod
    def identity(cls, size: Size) -> "Transform":
        return cls(np.eye(3), size, size, _corners(size))

    def then(self, after: "Transform") -> "Transform":
        """Compose this transform with `after`, whose source must be this transform's canvas."""
        if after.source != self.canvas:
            raise ValueError(f"a transform onto {self.canvas} cannot be followed by one from {after.source}")
        valid = _intersect_polygons(after.to_canvas(self.valid).tolist(), after.valid.tolist())
        return Transform(after.matrix @ self.matrix, self.source, after.canvas, valid)

    def inverse(self) -> "Transform":
        return Transform(np.linalg.inv(self.matrix), self.canvas, self.source, self.to_source(self.valid))

    def _then_affine(self, rows: list[list[float]], canvas: Size) -> "Transform":
        matrix = np.array([*rows, [0, 0, 1]], dtype=np.float64)
        return self.then(Transform(matrix, self.canvas, canvas, _corners(canvas)))

    def resize(self, size: Size) -> "Transform":
        return self._then_affine([[size[1] / self.canvas[1], 0, 0], [0, size[0] / self.canvas[0], 0]], size)

    def crop(self, window: Window) -> "Transform":
        """Crop the canvas to `window`. Any part of the window outside the canvas becomes padding."""
        return self._then_affine([[1, 0, -window.left], [0, 1, -window.top]], window.size)

    def flip(self, *, vertical: bool = False) -> "Transform":
        height, width = self.canvas
        return self._then_affine([[1, 0, 0], [0, -1, height]] if vertical else [[-1, 0, width], [0, 1, 0]], self.canvas)

    def transpose(self) -> "Transform":
        return self._then_affine([[0, 1, 0], [1, 0, 0]], (self.canvas[1], self.canvas[0]))

    def rotate(self, degrees: float, centre: tuple[float, float]) -> "Transform":
        """Rotate anticlockwise about the canvas point `centre`, keeping the canvas size."""
        cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
        x, y = centre
        return self._then_affine([[cos, sin, x - cos * x - sin * y], [-sin, cos, y + sin * x - cos * y]], self.canvas)

    def warp(self, linear: np.ndarray, offset: np.ndarray) -> "Transform":
        """Move each canvas point p to `linear` (2, 2) @ p + `offset` (2,), keeping the canvas size."""
        return self._then_affine(np.column_stack([linear, offset]).tolist(), self.canvas)

    def to_canvas(self, points: np.ndarray) -> np.ndarray:
        """Map (..., 2) points from source to canvas coordinates."""
        return points @ self.matrix[:2, :2].T + self.matrix[:2, 2]

    def to_source(self, points: np.ndarray) -> np.ndarray:
        """Map (..., 2) points from canvas to source coordinates."""
        return (points - self.matrix[:2, 2]) @ np.linalg.inv(self.matrix[:2, :2]).T

    def valid_mask(self) -> np.ndarray:
        """Return an (H, W) bool mask of the canvas, true where the centre of a pixel shows the source."""
        mask = np.full(self.canvas, len(self.valid) > 0)
        rows, columns = np.arange(self.canvas[0]) + 0.5, np.arange(self.canvas[1]) + 0.5
        for a, b, c in _half_planes(self.valid.tolist()):
            if (_corners(self.canvas) @ (a, b) + c).min() < -_EPSILON:
                mask &= a * columns > (_EPSILON - c - b * rows)[:, None]
        return mask

    def source_window(self, margin: int = 0) -> Window:
        """Return the source window that the canvas shows, grown by `margin` and clipped to the source."""
        if not len(self.valid):
            return Window(0, 0, 0, 0)
        points = self.to_source(self.valid)
        left, top = (math.floor(low + _EPSILON) - margin for low in points.min(axis=0))
        right, bottom = (math.ceil(high - _EPSILON) + margin for high in points.max(axis=0))
        return Window.between(top, left, bottom, right).intersect(Window.of(self.source))

    def from_window(self, window: Window) -> "Transform":
        """Return the transform onto the same canvas from a crop `window` of the source."""
        return Transform.identity(self.source).crop(window).inverse().then(self)
