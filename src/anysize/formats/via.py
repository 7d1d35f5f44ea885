"""The VGG Image Annotator, versions 1 and 2: exported JSON or CSV, and saved projects."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

from anysize.formats.annotations import (
    CLASS_ATTRIBUTES,
    MALFORMED,
    Annotation,
    AnnotationFile,
    Category,
    FindingLog,
    ImageAnnotations,
    choose_class_attribute,
    parse_category,
    parse_name,
)
from anysize.formats.base import Format, Match
from anysize.formats.class_attributes import NO_ATTRIBUTE, classify_by_attributes
from anysize.formats.drawn_objects import ignore_if_malformed, make_point, merge_groups
from anysize.formats.index import TABLE_SUFFIXES, FileIndex
from anysize.formats.lines import DEFAULT_LINE_WIDTH, is_closed, log_line
from anysize.formats.shapes import Polygons, parse_points

_HEADER = re.compile("region[ _]shape[ _]attributes", re.IGNORECASE)
_POINT_ATTRIBUTES = ("keypoint", "keypoints", "landmark", "landmarks", "bodypart", "part", "joint")
_GROUP = re.compile(r"(object|instance|group|individual|animal|person)[ _]?id|id|instance|group", re.IGNORECASE)
_UNDEFINED = re.compile(r'(?<=":)undefined(?=[,}])')
"""VIA writes this word, which is not JSON, into a CSV file for an attribute that was never set."""
_CLOSING_GAP = 0.25
"""A polyline is read as a polygon if its ends are no further apart than this fraction of its length."""


class Via(Format):
    title = "VIA"

    def detect(self, index: FileIndex) -> Iterable[Match]:
        found = chain(index.claim_json("regions", _is_via), index.claim_tables(_HEADER.search))
        return (Match(index, path, content) for path, content in found)

    def read(self, match: Match) -> list[AnnotationFile]:
        index, path, content = match.index, match.path, match.content
        is_table = path.suffix.lower() in TABLE_SUFFIXES
        listed = []
        label_rules = index.settings.label_rules
        for entry in _entries_of_table(content, path, index.log, label_rules) if is_table else _entries(content):
            with index.log.skip_malformed(path):
                listed.append((ImageAnnotations(parse_name(entry["filename"])), _as_list(entry["regions"])))
        attributes = [region.get("region_attributes") or {} for _, regions in listed for region in regions]
        names = {name.strip() for region in attributes for name in region}
        usual = [*CLASS_ATTRIBUTES, "type", "name", "names", *(names if len(names) == 1 else ())]
        groups_points = index.settings.label_rules > 1 and all(_is_point(entry) for _, some in listed for entry in some)
        if groups_points:
            usual = [*_POINT_ATTRIBUTES, *usual]
        asked = index.settings.class_key
        is_open = index.settings.label_rules > 1 and not asked and not groups_points
        is_open = is_open and choose_class_attribute(attributes, usual, None, path, FindingLog()) is None
        key, shapes = None, []
        if asked != NO_ATTRIBUTE and not is_open:
            key = choose_class_attribute(attributes, usual, asked, path, index.log)
        group_key = next((name for name in sorted(names) if name != key and _GROUP.fullmatch(name)), None)
        for image, regions in listed:
            for region in regions:
                outline = _list_corners(region) if index.settings.label_rules > 1 else None
                with index.log.skip_malformed(path), ignore_if_malformed(outline, image.annotations):
                    category = parse_category((region.get("region_attributes") or {}).get(key))
                    annotation = _read_region(region["shape_attributes"], category, index.settings.line_width)
                    if annotation.is_line:
                        if index.settings.label_rules == 1:
                            continue
                        log_line(index.settings, index.log, path)
                    image.annotations.append(annotation)
                    shapes.append((annotation, region.get("region_attributes") or {}))
            if groups_points and group_key and len(regions) == len(image.annotations):
                groups = (str((region.get("region_attributes") or {}).get(group_key, "")) or None for region in regions)
                image.annotations = merge_groups(zip(groups, image.annotations, strict=True))
            image.missing_as = None if regions else "background"
        if is_open:
            classify_by_attributes(shapes, path, index.log)
        return [AnnotationFile(path, self.title, [image for image, _ in listed])]


def _is_point(region: dict[str, Any]) -> bool:
    return isinstance(shape := region.get("shape_attributes"), dict) and shape.get("name") == "point"


def _is_via(content: Any) -> bool:
    return any(isinstance(entry, dict) and {"filename", "regions"} <= entry.keys() for entry in _entries(content)[:5])


def _entries(content: Any) -> list[Any]:
    return _as_list(content.get("_via_img_metadata", content) if isinstance(content, dict) else content)


def _as_list(values: Any) -> list[Any]:
    """Version 1 uses a mapping where version 2 uses a list."""
    if isinstance(values, dict):
        return list(values.values())
    return values if isinstance(values, list) else []


def _entries_of_table(rows: list[list[str]], path: Path, log: FindingLog, label_rules: int) -> list[dict[str, Any]]:
    """Turn a CSV export, which has a row for each region, into the entries of a JSON export."""
    start = next(number for number, row in enumerate(rows) if any(map(_HEADER.search, row)))
    header = [cell.lstrip("# ").lower().replace(" ", "_").replace("file_name", "filename") for cell in rows[start]]
    by_image: dict[str, list[dict[str, Any]]] = {}
    for row in rows[start + 1 :]:
        if not any(row) or row == rows[start]:
            continue
        cells = dict(zip(header, row, strict=False))
        with log.skip_malformed(path):
            shape = json.loads(cells["region_shape_attributes"] or "{}")
            text = cells.get("region_attributes") or "{}"
            attributes = json.loads(_UNDEFINED.sub("null", text) if label_rules > 1 else text)
            attributes = {name: value for name, value in attributes.items() if value is not None}
            regions = by_image.setdefault(cells["filename"], [])
            if shape:
                regions.append({"shape_attributes": shape, "region_attributes": attributes})
    return [{"filename": name, "regions": regions} for name, regions in by_image.items()]


def _list_corners(region: dict[str, Any]) -> list[list[Any]] | None:
    with suppress(*MALFORMED):
        shape = region["shape_attributes"]
        return list(map(list, zip(shape["all_points_x"], shape["all_points_y"], strict=False)))
    return None


def _read_region(shape: dict[str, Any], category: Category, line_width: float | None) -> Annotation:
    kind = parse_name(shape["name"]).lower()
    if kind == "point":
        return make_point(category, parse_points([shape["cx"], shape["cy"]]))
    if kind == "rect":
        corners = parse_points([shape[field] for field in ("x", "y", "width", "height")]).cumsum(axis=0)
        return Annotation(category, Polygons.rectangle(*corners.ravel()))
    if kind in ("circle", "ellipse"):
        radii = [shape["r"]] * 2 if kind == "circle" else [shape["rx"], shape["ry"]]
        return Annotation(category, Polygons.ellipse([shape["cx"], shape["cy"]], radii, shape.get("theta", 0)))
    ring = parse_points(list(zip(shape["all_points_x"], shape["all_points_y"], strict=True)))
    if kind == "polyline" and not is_closed(ring, _CLOSING_GAP):
        return Annotation(category, Polygons.stroke(ring, line_width or DEFAULT_LINE_WIDTH), is_line=True)
    return Annotation(category, Polygons.from_rings([ring]))
