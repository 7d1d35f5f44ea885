"""A prediction as GeoJSON's features, from which the formats for maps, for QuPath and for ImageJ are written."""

import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from anysize.formats.annotations import Annotation, ImageAnnotations, parse_name
from anysize.formats.coco import POSITION_DECIMALS, SCORE_DECIMALS
from anysize.formats.export import ImageResult
from anysize.formats.outlines import Parts, trace_outlines
from anysize.formats.shapes import Polygons
from anysize.structures import Schema
from anysize.structures.objects import Objects
from anysize.structures.raster import Georeference

CHECKSUM_NAME = "anysize checksum"
_CHECKSUMS = 1 << 24
"""QuPath may store a measurement as float32, which holds whole numbers up to this one."""


class Feature(NamedTuple):
    """An object, a region or a keypoint."""

    class_index: int
    geometry: dict[str, Any]
    """Outer rings run anticlockwise, and holes clockwise. In pixels, the image's top left corner is (0, 0)."""
    properties: dict[str, Any]


def make_features(
    result: ImageResult, schema: Schema, georeference: Georeference | None = None, clearance: float | None = None
) -> Iterator[Feature]:
    """Yield the features in the coordinates of `georeference`, or else in pixels. `clearance` simplifies them."""
    if schema.keypoints is not None:
        assert result.labels.objects is not None
        yield from _list_points(result.labels.objects, schema, georeference)
        return
    for outline in trace_outlines(result, clearance, rows=True):
        properties = {"id": outline.id, "class": schema.classes[outline.class_index].name} | outline.row
        polygons = _convert_parts(outline.parts, georeference)
        kind, coordinates = ("Polygon", polygons[0]) if len(polygons) == 1 else ("MultiPolygon", polygons)
        yield Feature(outline.class_index, {"type": kind, "coordinates": coordinates}, properties)


def list_rings(geometry: dict[str, Any]) -> list[Any]:
    """Return the rings of all parts of a feature's geometry. A point is a ring of one corner."""
    kind, coordinates = geometry["type"], geometry["coordinates"]
    if kind == "Point":
        return [[coordinates]]
    return coordinates if kind == "Polygon" else [ring for rings in coordinates for ring in rings]


def plane_checksum(shapes: Iterable[tuple[str, Sequence[Any]]]) -> int:
    """Return a checksum of a plane's shapes, each a class name and rings in pixels.

    Every predicted shape carries it. It survives a tool that saves the shapes again, in any order and direction.
    """
    total = 0
    for name, rings in shapes:
        pixels = np.rint(np.concatenate(rings) * 100).astype(np.int64) // 100
        total += zlib.crc32(
            np.unique(pixels[:, 0] << 32 | pixels[:, 1]).tobytes(), zlib.crc32(parse_name(name).encode())
        )
    return total % _CHECKSUMS


def mark_unedited(images: Iterable[ImageAnnotations], checksums: set[float]) -> None:
    """Mark each plane of a file whose shapes carry these checksums as predicted or as corrected."""

    def describe(entry: Annotation) -> tuple[str, Sequence[Any]]:
        if entry.points is not None:
            return entry.point_names[0], [entry.points[:, :2] + 0.5]
        parts = entry.shape.parts if isinstance(entry.shape, Polygons) else []
        return entry.category.name, [ring for rings in parts for ring in rings] or [np.zeros((1, 2))]

    for image in images if checksums else ():
        image.origin = "predicted" if plane_checksum(map(describe, image.annotations)) in checksums else "corrected"


def _convert_parts(parts: Parts, georeference: Georeference | None) -> list[Any]:
    if georeference is None:
        return [[ring.tolist() for ring in rings] for rings in parts]
    a, b, _, d, e, _ = georeference.transform
    step = 1 if a * e - b * d > 0 else -1  # Most maps mirror the image, which reverses the direction of a ring.
    return [[georeference.to_map(ring[::step]).tolist() for ring in rings] for rings in parts]


def _list_points(objects: Objects, schema: Schema, georeference: Georeference | None) -> Iterator[Feature]:
    assert objects.keypoints is not None
    points, names = objects.keypoints[objects.keypoints.present], schema.names
    places = points.positions if georeference is None else georeference.to_map(points.positions)
    x, y = (points.positions - 0.5).round(POSITION_DECIMALS).T.tolist()
    for index, channel in enumerate(points.channel_of[points.names].tolist()):
        row = int(points.objects[index])
        properties: dict[str, Any] = {"name": names[channel], "x": x[index], "y": y[index]}
        if points.scores is not None:
            properties["score"] = round(float(points.scores[index]), SCORE_DECIMALS)
        properties |= {"id": row + 1, "class": names[channel]}
        if objects.track_ids is not None and objects.track_ids[row] > 0:
            properties["track"] = int(objects.track_ids[row])
        yield Feature(channel, {"type": "Point", "coordinates": places[index].tolist()}, properties)
