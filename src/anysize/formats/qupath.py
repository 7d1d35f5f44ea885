"""QuPath's GeoJSON: annotations, detections and cells, in the pixels of one image."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from anysize.formats.annotations import (
    IGNORED,
    LABELLED_REGION,
    MALFORMED,
    UNNAMED,
    AnnotationFile,
    Category,
    choose_class_attribute,
    parse_category,
)
from anysize.formats.base import Format, Match, write_json
from anysize.formats.export import Destination, EncodedPlane, Exporter, ImageResult, SeriesShape
from anysize.formats.features import CHECKSUM_NAME, list_rings, make_features, mark_unedited, plane_checksum
from anysize.formats.geojson import GeoJson, is_geojson, list_features, parse_geometry
from anysize.formats.image_matching import ImageMatcher, choose_plane, explain_unmatched, label_plane, split_output_name
from anysize.formats.index import FileIndex
from anysize.formats.vectors import Geometry, make_annotations
from anysize.io.source import ImageRef

_OLD_TYPES = {
    "PathAnnotationObject": "annotation",
    "PathDetectionObject": "detection",
    "PathCellObject": "cell",
    "PathTileObject": "tile",
    "PathRootObject": "root",
    "TMACoreObject": "tmaCore",
    "tma_core": "tmaCore",
}
"""QuPath 0.2 wrote the type of an object as its id."""
_TYPES = frozenset(_OLD_TYPES.values())
_MIN_PARENT_RATIO = 2
"""An annotation is the parent of an object only if its area is at least this many times the object's."""
_MIN_EMPTY_RATIO = 10
_ENDING = ".qupath.geojson"
_MAX_ANNOTATIONS = 10_000
"""More objects are written as detections, which QuPath cannot edit but can handle by the million."""


@dataclass(eq=False)
class _Object:
    geometry: Geometry
    category: Category
    is_detection: bool


class QuPathExporter(Exporter):
    name = "qupath"

    def endings(self, series: SeriesShape) -> list[str]:
        return [_ENDING]

    def encode(self, result: ImageResult) -> Iterable[Any]:
        colours = self.schema.colours().tolist()
        for class_index, geometry, row in make_features(result, self.schema):
            properties = {
                "classification": {"name": row["class"], "color": colours[class_index]},
                "measurements": {name: float(value) for name, value in row.items() if isinstance(value, int | float)},
            }
            yield geometry, properties

    def write_series(self, planes: Sequence[EncodedPlane], destination: Destination) -> None:
        beyond_limit = islice((entry for plane in planes for entry in plane.entries()), _MAX_ANNOTATIONS, None)
        kind = {"objectType": "annotation" if next(beyond_limit, None) is None else "detection"}

        def list_objects() -> Iterator[dict[str, Any]]:
            for _, plane, entries in planes:
                position = {"plane": {"c": -1, "z": plane.z or 0, "t": plane.t or 0}}
                checksum = plane_checksum(
                    (row["classification"]["name"], list_rings(shape)) for shape, row in entries()
                )
                for geometry, properties in entries():
                    properties["measurements"][CHECKSUM_NAME] = float(checksum)
                    geometry |= position if destination.series.is_stack else {}
                    yield {"type": "Feature", "geometry": geometry, "properties": kind | properties}

        write_json(destination.path(_ENDING), {"type": "FeatureCollection"}, "features", list_objects())


class QuPath(Format):
    title = "QuPath"
    exporter = QuPathExporter
    locates_images = True
    first_label_rules = 2

    def detect(self, index: FileIndex) -> Iterator[Match]:
        if index.settings.format == GeoJson.title.lower():
            return
        has_files = False
        for path, content in index.claim_json(("objectType", "object_type", *_OLD_TYPES), _is_qupath):
            has_files = True
            yield Match(index, path, content)
        # The export of an image without objects does not show which program wrote it.
        if has_files or any(path.name.endswith(_ENDING) for path in index.files([".geojson"])):
            yield from (Match(index, *found) for found in index.claim_json("FeatureCollection", _is_empty))

    def read(self, match: Match) -> list[AnnotationFile]:
        index, path = match.index, match.path
        matcher = index.compute_once(ImageMatcher)
        stem, series = split_output_name(path, _ENDING)
        image = matcher.find(path, [stem, stem.partition(" - ")[0]])
        if image is None and matcher.images:
            raise explain_unmatched(path, self.title)
        planes = matcher.list_planes(image, series)
        by_plane: dict[ImageRef | None, list[_Object]] = defaultdict(list)
        for (t, z), found in _read_objects(match):
            by_plane[choose_plane(planes, t, z, path)].append(found)
        images = []
        for plane, objects in (by_plane or {choose_plane(planes, 0, 0, path): []}).items():
            annotations = [
                annotation
                for found in _resolve_hierarchy(objects, match)
                for annotation in make_annotations(found.geometry, found.category, match)
            ]
            images.append(label_plane(plane, annotations, path))
        index.locate(images, path, split_in_name=False)
        mark_unedited(images, checksums := _read_checksums(match.content))
        return [AnnotationFile(path, self.title, images, is_predicted=bool(checksums))]


def _read_checksums(content: Any) -> set[float]:
    checksums = set()
    for feature in _flatten(list_features(content)):
        with suppress(*MALFORMED):
            checksums.add(float(feature["properties"]["measurements"][CHECKSUM_NAME]))
    return checksums


def _read_type(feature: dict[str, Any]) -> str | None:
    properties = feature.get("properties") or {}
    kind = str(properties.get("objectType") or properties.get("object_type") or _OLD_TYPES.get(str(feature.get("id"))))
    return _OLD_TYPES.get(kind, kind if kind in _TYPES else None)


def _is_qupath(content: Any) -> bool:
    try:
        return is_geojson(content) and any(map(_read_type, list_features(content)[:20]))
    except (AttributeError, KeyError, TypeError):
        return False


def _is_empty(content: Any) -> bool:
    return isinstance(content, dict) and content.get("features") == []


def _flatten(features: Iterable[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    for feature in features:
        yield feature
        properties = feature.get("properties") or {}
        yield from _flatten(properties.get("childObjects") or properties.get("children") or ())


def _read_objects(match: Match) -> Iterator[tuple[tuple[int, int], _Object]]:
    """Yield each object with its (t, z)."""
    settings, log, path = match.index.settings, match.index.log, match.path
    features = [
        feature for feature in _flatten(list_features(match.content)) if _read_type(feature) not in ("tile", "root")
    ]
    key = "classification"
    if settings.class_key:
        properties = [feature.get("properties") or {} for feature in features]
        key = choose_class_attribute(properties, (), settings.class_key, path, log) or key
    for feature in features:
        with log.skip_malformed(path):
            kind, geometry = _read_type(feature), feature["geometry"]
            plane = geometry.get("plane") or {}
            if "nucleusGeometry" in feature and settings.cell_outline == "nucleus":
                geometry = feature["nucleusGeometry"]
            elif "nucleusGeometry" in feature:
                message = "The outlines of cells are read; --set data.cell_outline=nucleus reads those of their nuclei."
                log.add("note", message, path)
            category = UNNAMED if kind == "tmaCore" else _read_class((feature.get("properties") or {}).get(key))
            found = _Object(parse_geometry(geometry), category, kind in ("detection", "cell"))
            yield (int(plane.get("t", 0)), int(plane.get("z", 0))), found


def _read_class(value: Any) -> Category:
    """A class whose name ends with a star is not measured in QuPath. `Region*` marks where to look."""
    if isinstance(value, dict):
        value = value.get("name") or value.get("names")
    category = parse_category(": ".join(value) if isinstance(value, list) else value)
    if category.name.endswith("*"):
        return LABELLED_REGION if category.name.casefold() == "region*" else IGNORED
    return category


def _resolve_hierarchy(objects: list[_Object], match: Match) -> list[_Object]:
    """Turn the annotations that were drawn only to hold other objects into the labelled region."""
    log, task, path = match.index.log, match.index.task, match.path
    areas = [found for found in objects if not found.is_detection and found.geometry.area > 0]
    children = _find_children(areas, objects)
    holds_detections = {parent for parent in areas if any(child.is_detection for child in children[parent])}
    if (
        task
        and task.class_masks
        and any(parent.category not in (UNNAMED, LABELLED_REGION) for parent in holds_detections)
    ):
        log.add("note", "Classified annotations are the class masks, and the detections in them are not used.", path)
        return _resolve_hierarchy([found for found in objects if not found.is_detection], match)
    parents = {parent for parent in holds_detections if parent.category is not IGNORED}
    for parent in areas:
        is_holder = len(children[parent]) > 1 or any(child.category is not UNNAMED for child in children[parent])
        if parent.category is UNNAMED and is_holder:
            parents.add(parent)
    inside = {child for parent in parents for child in children[parent]}
    # Beside such parents, a much larger unclassified outline than any child is a region in which nothing was found.
    largest = max((child.geometry.area for child in inside - parents), default=0) or np.inf
    parents |= {
        found for found in areas if found.category is UNNAMED and found.geometry.area > _MIN_EMPTY_RATIO * largest
    }
    others = [found for found in objects if found not in parents and found.category is not LABELLED_REGION]
    outside = [found for found in others if found not in inside and found.geometry.area > 0]
    # An outline around a few of many objects is not where the labelling stopped.
    if parents and (holds_detections or len(inside) >= len(outside)):
        log.add(
            "note",
            "Annotations that hold other objects are the labelled region, and no class: <n>.",
            path,
            len(parents),
        )
        for parent in parents:
            parent.category = LABELLED_REGION
        objects = [
            *objects,
            *(_Object(found.geometry, LABELLED_REGION, False) for found in outside if found.category is not IGNORED),
        ]
    return objects


def _find_children(parents: list[_Object], objects: list[_Object]) -> dict[_Object, list[_Object]]:
    """As in QuPath, a parent has the centroid of a detection, or all of an annotation."""
    import shapely

    objects = [found for found in objects if found.category not in (IGNORED, LABELLED_REGION)]
    geometries = np.array([found.geometry for found in objects], object)
    outlines = np.array([parent.geometry for parent in parents], object)
    is_detection = np.array([found.is_detection for found in objects], bool)
    shapes = np.where(is_detection, shapely.centroid(geometries), geometries)
    outer, inner = shapely.STRtree(shapes).query(outlines)
    is_smaller = shapely.area(geometries)[inner] * _MIN_PARENT_RATIO <= shapely.area(outlines)[outer]
    outer, inner = outer[is_smaller], inner[is_smaller]
    # Hand-drawn children often cross the parent's outline a little.
    used = np.unique(outer)
    outlines[used] = shapely.buffer(shapely.make_valid(outlines[used]), 1)
    shapely.prepare(outlines[used])
    is_child = shapely.covers(outlines[outer], shapely.make_valid(shapes[inner]))
    children: dict[_Object, list[_Object]] = {parent: [] for parent in parents}
    for parent, child in zip(outer[is_child].tolist(), inner[is_child].tolist(), strict=True):
        children[parents[parent]].append(objects[child])
    return children
