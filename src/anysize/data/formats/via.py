"""The VGG Image Annotator, versions 1 and 2: exported JSON or CSV, and saved projects."""

import json
import math
import re
from pathlib import Path
from typing import Any

import numpy as np

from anysize.data.annotated.attributes import USUAL_KEYS, category_of, class_key
from anysize.data.annotated.documents import UNNAMED, Category, Document, Mark, Sheet, Tally, text_of
from anysize.data.annotated.shapes import Outline, coordinates

NAME = "VIA"
HEADER = re.compile("region[ _]shape[ _]attributes", re.IGNORECASE)

_SHAPE_COLUMN = "region_shape_attributes"
_CLOSING_GAP = 0.25
"""A polyline is an outline if its ends are no further apart than this share of its length."""


def recognise(content: Any) -> bool:
    return any(isinstance(entry, dict) and {"filename", "regions"} <= entry.keys() for entry in _entries(content)[:5])


def read_rows(path: Path, rows: list[list[str]], tally: Tally, key: str | None) -> Document:
    start = next(index for index, row in enumerate(rows) if any(map(HEADER.search, row)))
    header = [cell.lstrip("# ").lower().replace(" ", "_").replace("file_name", "filename") for cell in rows[start]]
    regions: dict[str, list[dict[str, Any]]] = {}
    for row in rows[start + 1 :]:
        cells = dict(zip(header, row, strict=False))
        if not any(row) or row == rows[start]:
            continue
        with tally.entry(path):
            shape, attributes = (
                json.loads(cells[_SHAPE_COLUMN] or "{}"),
                json.loads(cells.get("region_attributes") or "{}"),
            )
            own = regions.setdefault(cells["filename"], [])
            own += [{"shape_attributes": shape, "region_attributes": attributes}] if shape else []
    return read(path, [{"filename": name, "regions": own} for name, own in regions.items()], tally, key)


def read(path: Path, content: Any, tally: Tally, key: str | None) -> Document:
    images = []
    for entry in _entries(content):
        with tally.entry(path):
            images.append((text_of(entry["filename"]), _listed(entry["regions"])))
    attributes = [region.get("region_attributes") or {} for _, regions in images for region in regions]
    names = list(dict.fromkeys(name.strip() for own in attributes for name in own))
    key = class_key(
        attributes, [*USUAL_KEYS, "type", "name", "names", *(names if len(names) == 1 else ())], key, path, tally
    )
    sheets = [Sheet(name) for name, _ in images]
    for sheet, (_, regions) in zip(sheets, images, strict=True):
        for region in regions:
            with tally.entry(path):
                category = category_of((region.get("region_attributes") or {}).get(key))
                if mark := _mark(region["shape_attributes"], category):
                    sheet.marks.append(mark)
                else:
                    tally.add("warning", "Lines enclose no area, and are left out: <n>.", path)
    return Document(path, NAME, sheets)


def _entries(content: Any) -> list[Any]:
    return _listed(content.get("_via_img_metadata", content) if isinstance(content, dict) else content)


def _listed(values: Any) -> list[Any]:
    """Version 1 keeps in a mapping what version 2 keeps in a list."""
    return list(values.values()) if isinstance(values, dict) else values if isinstance(values, list) else []


def _mark(shape: dict[str, Any], category: Category) -> Mark | None:
    kind = text_of(shape["name"]).lower()
    if kind == "point":
        point = np.append(coordinates([shape["cx"], shape["cy"]]), 2)
        return Mark(UNNAMED, names=("point" if category is UNNAMED else category.name,), points=point[None], loose=True)
    if kind == "rect":
        corners = coordinates([shape[field] for field in ("x", "y", "width", "height")]).cumsum(axis=0)
        return Mark(category, Outline.rectangle(*corners.ravel()))
    if kind in ("circle", "ellipse"):
        radii = [shape["r"]] * 2 if kind == "circle" else [shape["rx"], shape["ry"]]
        return Mark(category, Outline.ellipse([shape["cx"], shape["cy"]], radii, shape.get("theta", 0)))
    ring = coordinates(list(zip(shape["all_points_x"], shape["all_points_y"], strict=True)))
    length = np.linalg.norm(np.diff(ring, axis=0), axis=1).sum()
    if kind == "polyline" and math.dist(ring[0], ring[-1]) > _CLOSING_GAP * length:
        return None
    return Mark(category, Outline.of([ring]))
