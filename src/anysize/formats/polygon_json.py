"""JSON with one file for each image: Cityscapes' polygons, ISAT, and V7's Darwin JSON 1 and 2."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from anysize.formats.annotations import (
    Annotation,
    AnnotationFile,
    Category,
    ImageAnnotations,
    parse_category,
    parse_name,
    parse_size,
)
from anysize.formats.base import Format, Match
from anysize.formats.drawn_objects import make_line, make_point
from anysize.formats.index import FileIndex
from anysize.formats.shapes import Polygons, ShapeGroup, parse_points
from anysize.formats.xml_files import label_named_image
from anysize.structures.keypoints import OCCLUDED, VISIBLE


class Cityscapes(Format):
    title = "Cityscapes"
    locates_images = is_fallback = True
    first_label_rules = 2

    def detect(self, index: FileIndex) -> Iterable[Match]:
        found = index.claim_json("imgHeight", lambda content: isinstance(content, dict) and "objects" in content)
        return (Match(index, path, content) for path, content in found)

    def read(self, match: Match) -> list[AnnotationFile]:
        index, path, content, annotations = match.index, match.path, match.content, []
        for order, entry in enumerate(content["objects"]):
            with index.log.skip_malformed(path):
                if not entry.get("deleted"):
                    # A `cargroup` is a crowd of cars. Later polygons are drawn over earlier ones.
                    label = parse_name(entry["label"])
                    name = re.sub(r"(?<=[a-z])group$", "", label)
                    shape = Polygons.from_rings([parse_points(entry["polygon"])])
                    is_crowd = name != label and not (index.task and index.task.class_masks)
                    annotations.append(Annotation(parse_category(name), shape, crowd=is_crowd, layer=order))
        stem = re.sub(r"(_gt[A-Za-z]+)?_polygons$", "", path.stem)
        image = label_named_image(match, annotations, stem if index.finder.find(stem) else f"{stem}_leftImg8bit")
        image.size = parse_size(content["imgHeight"], content.get("imgWidth"))
        return [AnnotationFile(path, self.title, [image])]


class Isat(Format):
    title = "ISAT"
    locates_images = is_fallback = True
    first_label_rules = 2

    def detect(self, index: FileIndex) -> Iterable[Match]:
        found = index.claim_json(
            "ISAT", lambda content: isinstance(content, dict) and {"info", "objects"} <= {*content}
        )
        return (Match(index, path, content) for path, content in found)

    def read(self, match: Match) -> list[AnnotationFile]:
        info, objects = match.content["info"], dict[object, tuple[Annotation, ShapeGroup]]()
        for number, entry in enumerate(sorted(match.content["objects"], key=lambda entry: entry.get("layer", 0))):
            with match.index.log.skip_malformed(match.path):
                shape = Polygons.from_rings([parse_points(entry["segmentation"])])
                category = parse_category(entry["category"])
                if category.name == "__background__":
                    for _, earlier in objects.values():
                        earlier.holes.append(shape)
                    continue
                key, parts = (category, entry["group"]) if entry.get("group") else number, ShapeGroup([])
                annotation = Annotation(category, parts, crowd=bool(entry.get("iscrowd")), layer=number)
                objects.setdefault(key, (annotation, parts))[1].members.append(shape)
        image = label_named_image(match, [annotation for annotation, _ in objects.values()])
        image.size = parse_size(info.get("height"), info.get("width"))
        return [AnnotationFile(match.path, self.title, [image])]


class Darwin(Format):
    title = "Darwin"
    locates_images = is_fallback = True
    first_label_rules = 2

    def detect(self, index: FileIndex) -> Iterable[Match]:
        return (Match(index, *found) for found in index.claim_json("annotations", _is_darwin))

    def read(self, match: Match) -> list[AnnotationFile]:
        index, path, content, annotations = match.index, match.path, match.content, []
        item = content.get("item") or content["image"]
        slot, *other_slots = item.get("slots") or [item]
        if other_slots or any("frames" in entry or "raster_layer" in entry for entry in content["annotations"]):
            raise ValueError("it labels a video or several images, or has a raster layer, and those are not read")
        for entry in content["annotations"]:
            with index.log.skip_malformed(path):
                if "tag" not in entry:
                    annotations.append(_read_darwin_shape(entry, parse_category(entry["name"]), match))
        name = parse_name(item.get("name") or item["filename"])
        if not index.finder.find(name):
            name = parse_name(item.get("original_filename") or name)
        size = parse_size(slot.get("height"), slot.get("width"))
        image = ImageAnnotations(f"{item.get('path') or ''}/{name}".lstrip("/"), annotations, size)
        image.missing_as = None if content["annotations"] else "background"
        index.locate([image], path, split_in_name=False)
        return [AnnotationFile(path, self.title, [image])]


def _is_darwin(content: Any) -> bool:
    if not isinstance(content, dict) or not isinstance(entries := content.get("annotations"), list):
        return False
    item = content.get("item") or content.get("image")
    has_names = all(isinstance(entry, dict) and "name" in entry for entry in entries[:1])
    return has_names and isinstance(item, dict) and bool(item.keys() & {"slots", "filename"})


def _read_darwin_shape(entry: dict[str, Any], category: Category, match: Match) -> Annotation:
    def read(points: list[dict[str, Any]]) -> np.ndarray:
        return parse_points([[point["x"], point["y"]] for point in points])

    if polygon := entry.get("polygon") or entry.get("complex_polygon"):
        paths = polygon.get("paths") or polygon["path"]
        # As one part, the rings are filled by the even-odd rule, which gives both holes and separate pieces.
        return Annotation(category, Polygons([list(map(read, paths if isinstance(paths[0], list) else [paths]))]))
    if ellipse := entry.get("ellipse"):
        centre, radii = read([ellipse["center"], ellipse["radius"]]).tolist()
        return Annotation(category, Polygons.ellipse(centre, radii, ellipse.get("angle", 0)))
    if "line" in entry:
        return make_line(category, read(entry["line"]["path"]), match)
    if "keypoint" in entry:
        return make_point(category, read([entry["keypoint"]])[0])
    if "skeleton" in entry:
        nodes = entry["skeleton"]["nodes"]
        points = np.column_stack([read(nodes), [OCCLUDED if node.get("occluded") else VISIBLE for node in nodes]])
        return Annotation(category, point_names=tuple(parse_name(node["name"]) for node in nodes), points=points)
    return Annotation(category, box=parse_points([entry["bounding_box"][key] for key in "xywh"]).cumsum(axis=0))
