"""LabelMe's JSON: one file for each image, with shapes that are grouped into objects by a group id."""

import base64
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from anysize.formats.annotations import (
    IGNORED,
    MALFORMED,
    UNNAMED,
    Annotation,
    AnnotationFile,
    Category,
    ImageAnnotations,
    parse_name,
    parse_size,
)
from anysize.formats.base import Format, Match, write_json
from anysize.formats.coco import encode_keypoints
from anysize.formats.drawn_objects import ignore_if_malformed
from anysize.formats.export import Destination, EncodedPlane, ImageResult, SeriesShape, StillImageExporter
from anysize.formats.image_finder import path_parts
from anysize.formats.index import FileIndex
from anysize.formats.lines import DEFAULT_LINE_WIDTH, is_closed, log_line
from anysize.formats.outlines import COCO_CLEARANCE, join_rings, trace_outlines
from anysize.formats.shapes import Bitmap, Polygons, Shape, ShapeGroup, parse_points
from anysize.io.cache_folder import make_temporary_folder
from anysize.structures.keypoints import VISIBLE

_BACKGROUND = "_background_"
"""A shape with this label cuts a hole into the shapes before it."""
_LINES = ("line", "linestrip", "polyline")
_CLOSING_GAP = 0.125
_MIN_BOX_IOU = 0.6
_VERSION = "5.0.1"


class LabelMeExporter(StillImageExporter):
    name = "labelme"

    def endings(self, series: SeriesShape) -> list[str]:
        return [".json"]

    def encode(self, result: ImageResult) -> Iterable[Any]:
        for group, shapes in enumerate(self._list_objects(result), 1):
            for label, kind, points in shapes:
                group_id = group if len(shapes) > 1 else None
                yield {"label": label, "points": points, "group_id": group_id, "shape_type": kind, "flags": {}}

    def _list_objects(self, result: ImageResult) -> Iterator[list[tuple[str, str, Any]]]:
        """Yield the label, the kind and the points of each of an object's shapes."""
        if (names := self.schema.keypoints) is None:
            for outline in trace_outlines(result, COCO_CLEARANCE):
                label = self.schema.classes[outline.class_index].name
                yield [(label, "polygon", join_rings(rings).astype(float).tolist()) for rings in outline.parts]
            return
        assert result.labels.objects is not None
        slots = {category.id: category.keypoints for category in names.categories}
        for entry in encode_keypoints(result.labels.objects, names):
            points = zip(slots[entry["category_id"]], np.reshape(entry["keypoints"], (-1, 3)).tolist(), strict=True)
            yield [(name, "point", [[x, y]]) for name, (x, y, flag) in points if flag]

    def write_series(self, planes: Sequence[EncodedPlane], destination: Destination) -> None:
        ((_, plane, entries),) = planes
        members: dict[str, Any] = {"version": _VERSION, "flags": {}, "imagePath": destination.input_path}
        members |= {"imageData": None, "imageHeight": plane.size[0], "imageWidth": plane.size[1]}
        write_json(destination.path(".json"), members, "shapes", entries())


class LabelMe(Format):
    title = "LabelMe"
    exporter = LabelMeExporter
    locates_images = True

    def detect(self, index: FileIndex) -> Iterable[Match]:
        return (Match(index, *found) for found in index.claim_json("shapes", _is_labelme))

    def read(self, match: Match) -> list[AnnotationFile]:
        index, path, content = match.index, match.path, match.content
        name = parse_name(content.get("imagePath") or path.stem)
        # Files are often renamed together with their images, which leaves imagePath out of date.
        if index.finder.has_image_beside(path):
            stated = path_parts(name)[-1]
            name = stated if Path(stated).stem == path.stem else f"{path.stem}.*"
        size = parse_size(content.get("imageHeight"), content.get("imageWidth"))
        image = ImageAnnotations(name, _read_annotations(content["shapes"], path, index), size)
        # A file whose shapes are all broken does not say that its image is empty.
        has_shapes = any(
            not isinstance(entry, dict) or entry.get("label") != _BACKGROUND for entry in content["shapes"]
        )
        is_all_broken = all(entry.category is IGNORED and entry.shape is None for entry in image.annotations)
        image.is_unlabelled = has_shapes and is_all_broken and index.settings.label_rules > 1
        index.locate([image], path, split_in_name=False)
        if image.path is None and (data := base64.b64decode(content.get("imageData") or "")):
            image.name, image.is_embedded = path.relative_to(index.root).as_posix(), True
            image.path = make_temporary_folder() / f"{path.stem}.png"
            image.path.write_bytes(data)
        return [AnnotationFile(path, self.title, [image])]


def _is_labelme(content: Any) -> bool:
    return isinstance(content, dict) and "shapes" in content and bool(content.keys() & {"imagePath", "imageData"})


def _read_annotations(entries: list[dict[str, Any]], path: Path, index: FileIndex) -> list[Annotation]:
    log, width = index.log, index.settings.line_width or DEFAULT_LINE_WIDTH
    # A group is the text of a group id, or the index of a shape that has none.
    objects: dict[tuple[str, str | int], ShapeGroup] = {}
    points: dict[str | int, list[tuple[str, np.ndarray]]] = defaultdict(list)
    areas, annotations = set(), list[Annotation]()
    boxes = _find_bounding_boxes(entries) if index.settings.label_rules > 1 else set()
    log.add("note", "Rectangles that only bound a polygon are not objects: <n>.", path, len(boxes))
    for number, entry in enumerate(entries):
        if number in boxes:
            continue
        outline = entry.get("points") if isinstance(entry, dict) and index.settings.label_rules > 1 else None
        with log.skip_malformed(path), ignore_if_malformed(outline, annotations):
            label, corners = "" if entry["label"] is None else parse_name(entry["label"]), parse_points(entry["points"])
            group = number if entry.get("group_id") is None else parse_name(entry["group_id"])
            kind = parse_name(entry.get("shape_type") or "polygon").lower()
            if kind in ("point", "points"):
                points[group].extend((label or UNNAMED.name, corner) for corner in corners)
                continue
            if kind in _LINES and index.settings.label_rules == 1:
                continue
            if kind in _LINES and not is_closed(corners, _CLOSING_GAP):
                shape: Shape = Polygons.stroke(corners, width)
                log_line(index.settings, log, path)
            else:
                shape = _read_shape("polygon" if kind in _LINES else kind, corners, entry, path)
                areas.add((label, group))
            if label == _BACKGROUND:
                for earlier in objects.values():
                    earlier.holes.append(shape)
            else:
                objects.setdefault((label, group), ShapeGroup([])).members.append(shape)
    by_group = {}
    for (label, group), shapes in objects.items():
        category = {IGNORED.name: IGNORED, "": UNNAMED}.get(label) or Category(label)
        annotations.append(Annotation(category, shapes, is_line=(label, group) not in areas))
        if label != IGNORED.name and (label, group) in areas:
            by_group[group] = annotations[-1]
    all_names = [name for members in points.values() for name, _ in members]
    # Some people store a point's visibility as its group id. The points of a single object then have several ids.
    is_one_object = len(by_group) == 1 and len(set(all_names)) == len(all_names) and index.settings.label_rules > 1
    ids_are_flags = is_one_object and all(isinstance(group, int) for group in by_group)
    for group, members in points.items():
        names = tuple(name for name, _ in members)
        rows = np.array([(*corner, VISIBLE) for _, corner in members])
        if isinstance(group, int) or ids_are_flags or len(set(names)) < len(names):
            for name, row in zip(names, rows, strict=True):
                annotations.append(Annotation(UNNAMED, point_names=(name,), points=row[None], is_ungrouped=True))
                if len(names) > len(set(names)) == 1:
                    annotations[-1].shape_number = list(points).index(group)
        elif group in by_group:
            by_group[group].point_names, by_group[group].points = names, rows
        else:
            annotations.append(Annotation(UNNAMED, point_names=names, points=rows))
    return annotations


def _find_bounding_boxes(entries: list[dict[str, Any]]) -> set[int]:
    """Return the indices of the rectangles that closely surround a polygon of the same label and group."""
    if not any(isinstance(entry, dict) and entry.get("shape_type") == "rectangle" for entry in entries):
        return set()
    rectangles, outlines = {}, defaultdict(list)
    for number, entry in enumerate(entries):
        with suppress(*MALFORMED):
            corners, key = parse_points(entry["points"]), (parse_name(entry["label"]), str(entry.get("group_id")))
            box = np.array([corners.min(axis=0), corners.max(axis=0)])
            if entry["shape_type"] == "rectangle":
                rectangles[number] = key, box
            elif entry["shape_type"] == "polygon":
                outlines[key].append(box)
    found = set()
    for number, (key, box) in rectangles.items():
        others = np.reshape(outlines[key], (-1, 2, 2))
        shared = (np.minimum(others[:, 1], box[1]) - np.maximum(others[:, 0], box[0])).clip(0).prod(axis=1)
        union = np.ptp(others, axis=1).prod(axis=1) + np.ptp(box, axis=0).prod() - shared
        if (shared > _MIN_BOX_IOU * union).any():
            found.add(number)
    return found


def _read_shape(kind: str, corners: np.ndarray, entry: dict[str, Any], path: Path) -> Shape:
    if kind == "circle":
        centre, rim = corners.tolist()
        return Polygons.ellipse(centre, [math.dist(centre, rim)] * 2)
    if kind == "rectangle" and len(corners) == 2:
        return Polygons.rectangle(*corners.ravel())
    if kind == "mask":
        left, top = corners.min(axis=0).astype(int).tolist()
        return Bitmap.from_png(base64.b64decode(entry["mask"]), top, left, path)
    if kind not in ("polygon", "rectangle", "oriented_rectangle", "rotation"):
        raise ValueError(f"'{kind}' is not a kind of shape")
    return Polygons.from_rings([corners])
