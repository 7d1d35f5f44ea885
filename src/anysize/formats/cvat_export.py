"""Writing "CVAT for images 1.1", with a mask for each object, or a skeleton for its keypoints."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import Element, SubElement, indent, tostring
from xml.sax.saxutils import quoteattr

import numpy as np

from anysize.formats.annotations import parse_name
from anysize.formats.coco import encode_keypoints
from anysize.formats.export import EncodedPlane, ImageResult, StillImageExporter
from anysize.formats.outlines import list_masks
from anysize.io.atomic import atomic_file
from anysize.io.digest import value_digest
from anysize.structures.keypoints import PointNames
from anysize.structures.schema import distinct_colour

UNEDITED_ATTRIBUTE = "unedited"
"""An image's attribute with the digest of its predicted shapes, by which training sees whether they were edited."""
_PREDICTED = {"source": "auto", "occluded": 0}

_Shape = tuple[str, dict[str, Any], list[Any]]
"""A tag, its attributes and the shapes inside it."""


class CvatExporter(StillImageExporter):
    name = "cvat"
    tables = ("annotations.xml",)

    def encode(self, result: ImageResult) -> Iterable[Any]:
        names = self.schema.keypoints
        return self._encode_masks(result) if names is None else _encode_skeletons(result, names)

    def _encode_masks(self, result: ImageResult) -> Iterator[_Shape]:
        for class_index, rle in list_masks(result):
            window = rle.window
            counts = rle.shift(-window.top, -window.left).transpose().to_counts(window.width).tolist()
            if rest := window.area - sum(counts):
                counts.append(rest)
            label = self.schema.classes[class_index].name
            yield "mask", {"label": label, **_PREDICTED, "rle": ", ".join(map(str, counts)), **window._asdict()}, []

    def write_tables(self, planes: Sequence[EncodedPlane], folder: Path) -> None:
        with atomic_file(folder / self.tables[0]) as file:
            file.write(b'<?xml version="1.0" encoding="utf-8"?>\n<annotations>\n  <version>1.1</version>\n')
            file.write(_to_line(self._describe_labels(len(planes)), 1))
            # CVAT numbers the images of a task in the order of their names.
            for number, (name, plane, entries) in enumerate(sorted(planes, key=lambda plane: plane.name)):
                stated = {"id": number, "name": parse_name(name), "width": plane.size[1], "height": plane.size[0]}
                stated[UNEDITED_ATTRIBUTE] = shapes_digest(map(_to_element, entries()))
                attributes = " ".join(f"{key}={quoteattr(str(value))}" for key, value in stated.items())
                file.write(f"  <image {attributes}>\n".encode())
                file.writelines(_to_line(_to_element(shape), 2) for shape in entries())
                file.write(b"  </image>\n")
            file.write(b"</annotations>\n")

    def _describe_labels(self, images: int) -> Element:
        schema, meta = self.schema, Element("meta")
        task = SubElement(meta, "task")
        SubElement(task, "size").text, SubElement(task, "mode").text = str(images), "annotation"
        labels = SubElement(task, "labels")

        def add(name: str, colour: Iterable[int], kind: str, **more: str) -> None:
            label = SubElement(labels, "label")
            for tag, text in {"name": name, "color": f"#{bytes(colour).hex()}", "type": kind, **more}.items():
                SubElement(label, tag).text = text
            SubElement(label, "attributes")

        if schema.keypoints is None:
            for index, (name, colour) in enumerate(zip(schema.names, schema.colours().tolist(), strict=True)):
                if index != schema.background:
                    add(name, colour, "any")
            return meta
        for index, category in enumerate(schema.keypoints.categories):
            if len(category.keypoints) == 1:
                add(category.keypoints[0], distinct_colour(index), "points")
                continue
            add(category.name, distinct_colour(index), "skeleton")
            for name in category.keypoints:
                add(name, distinct_colour(index), "points", parent=category.name)
        return meta


def shapes_digest(shapes: Iterable[Element]) -> str:
    """Return a digest of one image's shapes, in any order."""
    described = ([(part.tag, sorted(part.attrib.items())) for part in shape.iter()] for shape in shapes)
    return value_digest(sum(int(value_digest(shape), 16) for shape in described))


def _encode_skeletons(result: ImageResult, names: PointNames) -> Iterator[_Shape]:
    """A skeleton lists all its points. One that was not found is `outside`, and lies amid the others."""
    assert result.labels.objects is not None
    categories = {category.id: category for category in names.categories}
    for entry in encode_keypoints(result.labels.objects, names):
        category, rows = categories[entry["category_id"]], np.reshape(entry["keypoints"], (-1, 3))
        rows[rows[:, 2] == 0, :2] = rows[rows[:, 2] > 0, :2].mean(axis=0).round()
        points: list[_Shape] = [
            ("points", {"label": name, **_PREDICTED, "outside": int(not flag), "points": f"{x},{y}"}, [])
            for name, (x, y, flag) in zip(category.keypoints, rows.tolist(), strict=True)
        ]
        yield points[0] if len(points) == 1 else ("skeleton", {"label": category.name, **_PREDICTED}, points)


def _to_element(shape: _Shape) -> Element:
    tag, attributes, members = shape
    element = Element(tag, {key: str(value) for key, value in attributes.items()})
    element.extend([_to_element(member) for member in members])
    return element


def _to_line(element: Element, level: int) -> bytes:
    indent(element, level=level)
    return f"{'  ' * level}{tostring(element, 'unicode')}\n".encode(errors="replace")
