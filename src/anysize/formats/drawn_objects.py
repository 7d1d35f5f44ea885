"""Turning the shapes that were drawn in a labelling tool into objects."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from anysize.formats.annotations import IGNORED, MALFORMED, UNNAMED, Annotation, Category
from anysize.formats.base import Match
from anysize.formats.lines import DEFAULT_LINE_WIDTH, log_line
from anysize.formats.shapes import Polygons, ShapeGroup, bound_readable
from anysize.structures.keypoints import VISIBLE


@contextmanager
def ignore_if_malformed(corners: object, annotations: list[Annotation]) -> Iterator[None]:
    """If the block cannot read a shape, add the box of its readable corners as a region to ignore, and raise."""
    try:
        yield
    except MALFORMED:
        if (box := bound_readable(corners)) is not None:
            annotations.append(Annotation(IGNORED, box=box))
        raise


def make_point(category: Category, position: np.ndarray, visibility: int = VISIBLE) -> Annotation:
    """Return a keypoint that belongs to no object. `position` is (x, y), with pixel centres at whole numbers."""
    name = "point" if category is UNNAMED else category.name
    return Annotation(UNNAMED, point_names=(name,), points=np.append(position, visibility)[None], is_ungrouped=True)


def make_line(category: Category, points: np.ndarray, match: Match, stated_width: float = 0) -> Annotation:
    """Return the stroke through (N, 2) points (x, y), with pixel centres at +0.5."""
    settings = match.index.settings
    if not stated_width:
        log_line(settings, match.index.log, match.path)
    width = settings.line_width or stated_width or DEFAULT_LINE_WIDTH
    return Annotation(category, Polygons.stroke(points, width), is_line=True)


def rotate(points: np.ndarray, centre: np.ndarray, degrees: float) -> np.ndarray:
    """Turn (N, 2) image points (x, y) clockwise around a centre."""
    cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
    return (points - centre) @ np.array([[cos, sin], [-sin, cos]]) + centre


class Boxes:
    """The boxes of a file. A box is no mask, unless most boxes of its class were rotated to follow their objects."""

    def __init__(self) -> None:
        self._corners: list[tuple[Annotation, np.ndarray]] = []
        self._votes = Counter[Category]()

    def add(self, category: Category, corners: np.ndarray, is_rotated: bool) -> Annotation:
        """Return the annotation of a box with these (4, 2) corners."""
        annotation = Annotation(category, box=np.array([corners.min(axis=0), corners.max(axis=0)]))
        self._corners.append((annotation, corners))
        self._votes[category] += 1 if is_rotated else -1
        return annotation

    def outline_rotated(self) -> None:
        """Give the boxes that count as masks their shape. Call it once all boxes are added."""
        for annotation, corners in self._corners:
            if self._votes[annotation.category] > 0:
                annotation.shape = Polygons.from_rings([corners])


def merge_groups(members: Iterable[tuple[object, Annotation]]) -> list[Annotation]:
    """Join the annotations that have the same group, and keep those whose group is None as they are."""
    groups = defaultdict(list)
    for group, annotation in members:
        groups[annotation if group is None else group].append(annotation)
    return [merged for group in groups.values() for merged in (group if len(group) == 1 else _merge(group))]


def _merge(group: Sequence[Annotation]) -> list[Annotation]:
    """The shapes of one class are one object. Single points with different names are its keypoints."""
    points = [annotation for annotation in group if annotation.is_ungrouped]
    objects = [annotation for annotation in group if annotation.points is not None and not annotation.is_ungrouped]
    by_category = defaultdict(list)
    for annotation in group:
        if annotation.points is None:
            by_category[annotation.category].append(annotation)
    regions = [_join_shapes(parts) for parts in by_category.values()]
    names = tuple(point.point_names[0] for point in points)
    if points and len(set(names)) == len(names):
        rows = np.concatenate([point.points for point in points if point.points is not None])
        category = regions[0].category if len(regions) == 1 else UNNAMED
        objects, points = [*objects, Annotation(category, point_names=names, points=rows)], []
    if len(objects) == len(regions) == 1:
        (keypoints,), (region,) = objects, regions
        if region.shape is None or region.category.name == keypoints.category.name:
            return [replace(keypoints, shape=region.shape, box=region.box), *points]
    return [*regions, *objects, *points]


def _join_shapes(parts: Sequence[Annotation]) -> Annotation:
    shapes = [part.shape for part in parts if part.shape is not None]
    if shapes:
        return replace(parts[0], shape=shapes[0] if len(shapes) == 1 else ShapeGroup(shapes), box=None)
    corners = np.concatenate([part.box for part in parts if part.box is not None])
    return replace(parts[0], box=np.array([corners.min(axis=0), corners.max(axis=0)]))
