"""Supervisely's projects of images: `meta.json`, and in each dataset `img/NAME` with `ann/NAME.json`."""

import base64
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from anysize.errors import InputError
from anysize.formats.annotations import (
    Annotation,
    AnnotationFile,
    Category,
    ImageAnnotations,
    parse_category,
    parse_name,
    parse_size,
    parsing,
)
from anysize.formats.base import Format, Match
from anysize.formats.drawn_objects import Boxes, make_line, make_point
from anysize.formats.index import FileIndex
from anysize.formats.masks.names import canonical_split
from anysize.formats.shapes import Bitmap, Polygons, Shape, ShapeGroup, parse_points
from anysize.io.text import parse_json, read_text
from anysize.structures.keypoints import OCCLUDED, VISIBLE

_MAX_BITMAP_BYTES = 1 << 27


class _Class(NamedTuple):
    category: Category
    shape: str | None = None
    node_names: dict[str, str] = {}  # noqa: RUF012
    """The name of each keypoint of a graph, by its id."""


class _Projects:
    """The classes of each project. A `meta.json` is read once. Get it with `index.compute_once`."""

    def __init__(self, index: FileIndex) -> None:
        self._classes: dict[Path, dict[str, _Class]] = {}

    def read_classes(self, folder: Path) -> dict[str, _Class]:
        """Return the classes of the project that has this `ann` folder, by name. Datasets may be nested."""
        if folder not in self._classes:
            path = next(filter(Path.is_file, (parent / "meta.json" for parent in folder.parents[:6])), None)
            self._classes[folder] = {} if path is None else _read_classes(path)
        return self._classes[folder]


class Supervisely(Format):
    title = "Supervisely"
    locates_images = True
    first_label_rules = 2

    def detect(self, index: FileIndex) -> Iterable[Match]:
        return (Match(index, *found) for found in index.claim_json("size", _is_supervisely))

    def read(self, match: Match) -> list[AnnotationFile]:
        index, path, content = match.index, match.path, match.content
        if "frames" in content or "figures" in content:
            cause = "this is a Supervisely project of videos, and only projects of images are read"
            raise InputError(cause, "Convert it with Supervisely's app 'Videos project to images project'.", path)
        classes = index.compute_once(_Projects).read_classes(path.parent)
        size = parse_size(content["size"].get("height"), content["size"].get("width"))
        image = ImageAnnotations(path.stem, size=size)
        # Datasets often have images of the same name, so the one beside this file comes first.
        if (beside := path.parent.parent / "img" / path.stem).is_file() and not index.settings.images:
            image.path = beside
        for entry in content["objects"]:
            with index.log.skip_malformed(path):
                category = parse_category(entry["classTitle"])
                image.annotations.append(_read_object(entry, classes.get(category.name, _Class(category)), match))
        tags = (tag.get("name") if isinstance(tag, dict) else tag for tag in content.get("tags") or ())
        splits = {canonical_split(str(tag)) for tag in tags} & {"train", "val", "test"}
        if len(splits) == 1:
            image.split = splits.pop()
        # A project has a file for every image, whether or not anyone has looked at it.
        if not content["objects"] and not content.get("tags"):
            image.missing_as = "background"
        index.locate([image], path, split_in_name=False)
        return [AnnotationFile(path, self.title, [image])]


def _is_supervisely(content: Any) -> bool:
    if not (isinstance(content, dict) and isinstance(content.get("size"), dict)):
        return False
    objects = content.get("objects")
    if not isinstance(objects, list):
        return False
    return any(isinstance(entry, dict) and "classTitle" in entry for entry in objects) or (
        not objects and "tags" in content
    )


def _read_classes(path: Path) -> dict[str, _Class]:
    content, classes = parse_json(read_text(path), path), {}
    with parsing(path, Supervisely.title):
        for entry in content.get("classes", ()):
            category, graph = parse_category(entry["title"]), entry.get("geometry_config") or {}
            names = {key: parse_name(node.get("label") or key) for key, node in graph.get("nodes", {}).items()}
            if names:
                edges = tuple((names[edge["src"]], names[edge["dst"]]) for edge in graph.get("edges", ()))
                category = Category(category.name, category.id, tuple(names.values()), edges)
            classes[category.name] = _Class(category, entry.get("shape"), names)
    return classes


def _read_object(entry: dict[str, Any], declared: _Class, match: Match) -> Annotation:
    """Coordinates are the indices of pixels, and a shape includes the pixels on its outline."""
    category, kind = declared.category, entry.get("geometryType") or declared.shape
    if entry.get("bitmap"):
        left, top = parse_points(entry["bitmap"]["origin"])[0].astype(int).tolist()
        return Annotation(
            category, Bitmap.from_png(_unpack(entry["bitmap"]["data"], match.path), top, left, match.path)
        )
    if "nodes" in entry:
        nodes = entry["nodes"]
        keys = [key for key in dict.fromkeys([*declared.node_names, *nodes]) if key in nodes]
        flags = [OCCLUDED if nodes[key].get("disabled") else VISIBLE for key in keys]
        points = np.column_stack([parse_points([nodes[key]["loc"] for key in keys]), flags])
        names = tuple(declared.node_names.get(key) or parse_name(key) for key in keys)
        return Annotation(category, point_names=names, points=points)
    if "parts" in entry:
        return Annotation(category, ShapeGroup([_read_polygon(part) for part in entry["parts"]]))
    corners = parse_points(entry["points"]["exterior"])
    kind = kind or {1: "point", 2: "rectangle"}.get(len(corners), "polygon")
    if kind == "point":
        return make_point(category, corners[0])
    if kind == "rectangle":
        return Boxes().add(category, np.array([corners.min(axis=0), corners.max(axis=0) + 1]), is_rotated=False)
    if kind == "line":
        return make_line(category, corners + 0.5, match)
    if kind != "polygon":
        raise ValueError(f"'{kind}' is not a kind of shape")
    return Annotation(category, _read_polygon(entry["points"]))


def _read_polygon(points: dict[str, Any]) -> Shape:
    def fill(corners: Any) -> Polygons:
        ring = parse_points(corners) + 0.5
        return Polygons([[ring], *Polygons.stroke(np.concatenate([ring, ring[:1]]), 1).parts], by_centre=True)

    return ShapeGroup([fill(points["exterior"])], [fill(hole) for hole in points.get("interior") or () if hole])


def _unpack(text: str, path: Path) -> bytes:
    """Return the PNG of a bitmap. It is usually compressed once more."""
    data = base64.b64decode(text)
    if data.startswith(b"\x89PNG"):
        return data
    unpacker = zlib.decompressobj()
    try:
        data = unpacker.decompress(data, _MAX_BITMAP_BYTES)
    except zlib.error as error:
        raise ValueError("a bitmap is damaged") from error
    if unpacker.unconsumed_tail:
        cause = f"one of its bitmaps unpacks to more than the limit of {_MAX_BITMAP_BYTES >> 20} MB"
        raise InputError(cause, "Export it again.", path)
    return data
