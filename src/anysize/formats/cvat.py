"""CVAT's XML, for images and for video."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from xml.etree.ElementTree import Element

import numpy as np

from anysize.errors import InputError
from anysize.formats.annotations import (
    MALFORMED,
    Annotation,
    AnnotationFile,
    Category,
    ImageAnnotations,
    parse_category,
    parse_name,
    parse_size,
)
from anysize.formats.base import Format, Match
from anysize.formats.cvat_export import UNEDITED_ATTRIBUTE, CvatExporter, shapes_digest
from anysize.formats.drawn_objects import Boxes, make_line, make_point, merge_groups, rotate
from anysize.formats.image_finder import find_split
from anysize.formats.index import FileIndex
from anysize.formats.rle import MAX_SIDE, RLE
from anysize.formats.shapes import Bitmap, Polygons, parse_points
from anysize.geometry import Size
from anysize.io.text import read_head, read_xml
from anysize.structures.keypoints import OCCLUDED, UNLABELLED, VISIBLE

_HEAD_BYTES = 4096
_NOT_DRAWN = {"auto", "file"}
_START = re.compile(rb"<annotations[\s>].*<(version|meta|image|track)[\s>]|<!DOCTYPE\s+annotations", re.DOTALL)

_Drawn = tuple[Element, Element]
"""A shape, and the element that has its label and its group: its track, or else the shape itself."""


class Cvat(Format):
    title = "CVAT"
    exporter = CvatExporter
    locates_images = True
    first_label_rules = 2

    def detect(self, index: FileIndex) -> Iterable[Match]:
        # Without its zero bytes, the start of a UTF-16 file reads as ASCII.
        paths = index.files([".xml"])
        return (
            Match(index, path, None)
            for path in paths
            if _START.search(read_head(path, _HEAD_BYTES).replace(b"\0", b""))
        )

    def read(self, match: Match) -> list[AnnotationFile]:
        index, path, root = match.index, match.path, read_xml(match.path)
        reader = _ShapeReader(root, match)
        entries, listed = list(_list_images(root)), []
        has_subsets = len({subset for subset, *_ in entries}) > 1
        for subset, name, size, shapes in entries:
            # A project's export has the images of each subset in a folder of that name.
            image = ImageAnnotations(f"{subset}/{name}" if has_subsets else name, size=size, split=find_split([subset]))
            # CVAT lists every image, whether or not anyone has looked at it.
            image.missing_as = None if shapes else "background"
            listed.append((image, reader.read_all(shapes)))
        reader.boxes.outline_rotated()
        images = [image for image, _ in listed]
        is_predicted = _set_origins(root, images, match)
        index.locate(images, path)
        for image, members in listed:
            image.annotations = merge_groups(members)
        if root.find("track") is not None and images and not any(image.path for image in images):
            source = root.findtext("meta//source") or "a video"
            cause = f"it labels the frames of {source}, and no frame is found, such as {Path(images[0].name).name}.png"
            raise InputError(cause, "Export it from CVAT with 'Save images' switched on.", path)
        return [AnnotationFile(path, self.title, images, reader.declared, is_predicted=is_predicted)]


def _set_origins(root: Element, images: list[ImageAnnotations], match: Match) -> bool:
    """Mark each image of a file from `predict` as unedited or corrected, and return whether the file is such."""
    elements = root.findall("image")
    if not any(UNEDITED_ATTRIBUTE in element.attrib for element in elements):
        # An export from CVAT has lost the digests, but states where each shape came from.
        sources = ({shape.get("source") for shape in element} for element in elements)
        message = (
            "Images whose shapes were all imported into CVAT or made by a model are labels too: <n>. "
            "If nobody has checked them, export only the finished jobs."
        )
        match.index.log.add("note", message, match.path, sum(bool(found) and found <= _NOT_DRAWN for found in sources))
        return False
    for element, image in zip(elements, images, strict=False):
        image.origin = "predicted" if element.get(UNEDITED_ATTRIBUTE) == shapes_digest(element) else "corrected"
        image.missing_as = None
    return True


def _list_images(root: Element) -> Iterator[tuple[str, str, Size | None, list[_Drawn]]]:
    """Yield the subset, the name, the stated size and the shapes of each image, or of each frame that has shapes."""
    for image in root.iterfind("image"):
        size = parse_size(image.get("height"), image.get("width"))
        yield image.get("subset", ""), parse_name(image.attrib["name"]), size, [(shape, shape) for shape in image]
    sizes = {
        task.findtext("id"): parse_size(task.findtext("original_size/height"), task.findtext("original_size/width"))
        for task in root.iterfind("meta//task")
    }
    frames: dict[tuple[str, int], list[_Drawn]] = defaultdict(list)
    for track in root.iterfind("track"):
        # The export contains the interpolated shapes too, so each frame is complete.
        for shape in track.iterfind("*[@frame]"):
            if not _is_outside(shape):
                frames[track.get("subset", ""), int(shape.attrib["frame"])].append((shape, track))
    for (subset, frame), shapes in sorted(frames.items(), key=lambda item: item[0]):
        size = sizes.get(shapes[0][1].get("task_id", next(iter(sizes), None)))
        yield subset, f"frame_{frame:06d}", size, shapes


def _is_outside(shape: Element) -> bool:
    if shape.tag == "skeleton" and all(map(_is_outside, shape.iterfind("points"))):
        return True
    return shape.get("outside") == "1"


class _ShapeReader:
    """Reads the shapes of one file."""

    def __init__(self, root: Element, match: Match) -> None:
        self._match, self._path, self._log = match, match.path, match.index.log
        self._class_key = match.index.settings.class_key
        self.boxes = Boxes()
        labels = root.findall("meta//labels/label")
        categories = [
            _read_category(label, labels)
            for label in labels
            if not label.findtext("parent") and label.findtext("type") != "tag"
        ]
        self._categories = {category.name: category for category in categories}
        self.declared = tuple(self._categories.values())
        if self._class_key and not any(entry.get("name") == self._class_key for entry in root.iter("attribute")):
            cause = f"data.class_key: no shape has the attribute '{self._class_key}'"
            raise InputError(cause, "Leave the option out to use CVAT's labels as the classes.", self._path)

    def read_all(self, shapes: Iterable[_Drawn]) -> list[tuple[object, Annotation]]:
        """Return the annotations of one image, each with its group."""
        members: list[tuple[object, Annotation]] = []
        for number, (shape, owner) in enumerate(shapes):
            if shape.tag != "tag" and not _is_outside(shape):
                with self._log.skip_malformed(self._path):
                    group = int(owner.get("group_id") or 0) or None
                    for annotation in self._read(shape, self._choose_category(shape, owner)):
                        annotation.layer, annotation.shape_number = int(shape.get("z_order") or 0), number
                        members.append((group, annotation))
        return members

    def _choose_category(self, shape: Element, owner: Element) -> Category:
        values = (entry.text for entry in shape.iterfind("attribute") if entry.get("name") == self._class_key)
        category = parse_category(next(values, None) or owner.attrib["label"])
        return self._categories.get(category.name, category)

    def _read(self, shape: Element, category: Category) -> list[Annotation]:
        if shape.tag == "points":
            return [make_point(category, position, _read_visibility(shape)) for position in _read_points(shape)]
        if shape.tag == "skeleton":
            points = {parse_name(point.attrib["label"]): point for point in shape.iterfind("points")}
            names = tuple(dict.fromkeys([*(name for name in category.keypoints if name in points), *points]))
            rows = [(*_read_points(points[name])[0], _read_visibility(points[name])) for name in names]
            absent = tuple(name for name in names if _is_outside(points[name]))
            return [Annotation(category, point_names=names, points=np.array(rows), absent_points=absent)]
        degrees = float(shape.get("rotation") or 0)
        if shape.tag == "box":
            (left, top), (right, bottom) = box = parse_points(
                [shape.attrib[key] for key in ("xtl", "ytl", "xbr", "ybr")]
            )
            corners = np.array([[left, top], [right, top], [right, bottom], [left, bottom]])
            return [self.boxes.add(category, parse_points(rotate(corners, box.mean(axis=0), degrees)), bool(degrees))]
        if shape.tag == "cuboid":
            corners = parse_points(
                [shape.attrib[f"{axis}{key}{side}"] for side in "12" for key in ("tl", "br") for axis in "xy"]
            )
            return [self.boxes.add(category, corners, is_rotated=False)]
        if shape.tag == "mask":
            return [_read_mask(shape, category)]
        if shape.tag == "polygon":
            return [Annotation(category, Polygons.from_rings([_read_points(shape)]))]
        if shape.tag == "polyline":
            return [make_line(category, _read_points(shape), self._match)]
        if shape.tag == "ellipse":
            centre, radii = parse_points([shape.attrib[key] for key in ("cx", "cy", "rx", "ry")]).tolist()
            return [Annotation(category, Polygons.ellipse(centre, radii, np.radians(degrees)))]
        raise ValueError(f"'{shape.tag}' is not a kind of shape")


def _read_category(label: Element, labels: list[Element]) -> Category:
    """A skeleton's points are labels whose parent it is, and its edges are the lines of a drawing."""
    category = parse_category(label.findtext("name"))
    children = (child for child in labels if child.findtext("parent") == label.findtext("name"))
    keypoints = tuple(parse_name(child.findtext("name")) for child in children)
    tags = re.findall(r"<(?:line|circle)\b[^<>]*>", label.findtext("svg") or "")
    parts = [dict(re.findall(r'data-([a-z-]+)="([^"]*)"', tag)) for tag in tags]
    names = {part.get("node-id"): parse_name(part["label-name"]) for part in parts if "label-name" in part}
    edges = ((part.get("node-from"), part.get("node-to")) for part in parts if "node-from" in part)
    skeleton = tuple((names[start], names[end]) for start, end in edges if start in names and end in names)
    return Category(category.name, category.id, keypoints, skeleton) if keypoints else category


def _read_points(shape: Element) -> np.ndarray:
    return parse_points([point.split(",") for point in shape.attrib["points"].split(";")])


def _read_visibility(point: Element) -> int:
    if point.get("outside") == "1":
        return UNLABELLED
    return OCCLUDED if point.get("occluded") == "1" else VISIBLE


def _read_mask(shape: Element, category: Category) -> Annotation:
    """The counts alternate between background and object, and go along the rows of the mask's box."""
    left, top, width, height = (int(float(shape.attrib[key])) for key in ("left", "top", "width", "height"))
    if not 0 < min(width, height) <= max(width, height) <= MAX_SIDE:
        raise ValueError("a mask's box is empty or too large")
    box = parse_points([left, top, left + width, top + height])
    with suppress(*MALFORMED):
        counts = np.array(shape.attrib["rle"].split(","), np.int64)
        if counts.min() >= 0 and counts.sum(dtype=np.float64) <= width * height:
            return Annotation(category, Bitmap(RLE.from_counts(counts, width).transpose().shift(top, left)))
    return Annotation(category, box=box)  # The box of a broken mask is ignored, so that it is not background.
