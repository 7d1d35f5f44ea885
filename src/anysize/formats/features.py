"""A prediction as GeoJSON's features, from which the formats for maps, for QuPath and for ImageJ are written."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from anysize.formats.coco import POSITION_DECIMALS, SCORE_DECIMALS
from anysize.formats.export import ImageResult
from anysize.formats.outlines import Parts, trace_outlines
from anysize.structures import Schema
from anysize.structures.objects import Objects
from anysize.structures.raster import Georeference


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
