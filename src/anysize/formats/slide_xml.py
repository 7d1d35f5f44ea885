"""The XML of two slide viewers, Aperio ImageScope and ASAP. Coordinates are pixels of the full resolution."""

from collections.abc import Iterable
from xml.etree.ElementTree import Element

import numpy as np

from anysize.formats.annotations import Annotation, AnnotationFile, Category, parse_category
from anysize.formats.base import Format, Match
from anysize.formats.drawn_objects import make_point
from anysize.formats.index import FileIndex
from anysize.formats.shapes import Polygons, ShapeGroup, parse_points
from anysize.formats.xml_files import find_xml, label_named_image
from anysize.io.text import read_xml

_ELLIPSE, _ARROW, _RULER = "2", "3", "4"
"""Values of the `Type` of an ImageScope region."""

_Outline = tuple[Category, np.ndarray]


class Aperio(Format):
    title = "Aperio"
    locates_images = is_fallback = True
    first_label_rules = 2

    def detect(self, index: FileIndex) -> Iterable[Match]:
        return find_xml(index, "Annotations")

    def read(self, match: Match) -> list[AnnotationFile]:
        root, annotations = read_xml(match.path), []
        if len(root) and root.find("Annotation/Regions") is None:
            return []
        for layer in root.iterfind("Annotation"):
            outlines, holes = list[_Outline](), list[np.ndarray]()
            for region in layer.iterfind("Regions/Region"):
                if region.get("Type") in (_ARROW, _RULER):
                    continue
                with match.index.log.skip_malformed(match.path):
                    category, ring = _name_region(layer, region), _read_points(region.iterfind("Vertices/*"))
                    if region.get("Type") == _ELLIPSE:
                        low, high = ring.min(axis=0), ring.max(axis=0)
                        ring = Polygons.ellipse((low + high) / 2, (high - low) / 2).parts[0][0]
                    if len(ring) == 1:
                        annotations.append(make_point(category, ring[0]))
                    elif region.get("NegativeROA") == "1":
                        holes.append(ring)
                    else:
                        outlines.append((category, ring))
            annotations += _cut_holes(outlines, holes)
        return [AnnotationFile(match.path, self.title, [label_named_image(match, annotations)])]


class Asap(Format):
    title = "ASAP"
    locates_images = is_fallback = True
    first_label_rules = 2

    def detect(self, index: FileIndex) -> Iterable[Match]:
        return find_xml(index, "ASAP_Annotations")

    def read(self, match: Match) -> list[AnnotationFile]:
        annotations, outlines, holes = list[Annotation](), list[_Outline](), list[np.ndarray]()
        for entry in read_xml(match.path).iterfind("Annotations/Annotation"):
            with match.index.log.skip_malformed(match.path):
                group, kind = entry.get("PartOfGroup", "None"), entry.get("Type")
                category = parse_category(None if group == "None" else group)
                corners = sorted(entry.iterfind("Coordinates/*"), key=lambda corner: int(corner.get("Order", 0)))
                points = _read_points(corners)
                if kind in ("Dot", "PointSet"):
                    annotations += [make_point(category, point) for point in points]
                elif group.lower() == "exclusion":
                    holes.append(points)
                elif kind != "Measurement":
                    outlines.append((category, points))
        annotations += _cut_holes(outlines, holes)
        return [AnnotationFile(match.path, self.title, [label_named_image(match, annotations)])]


def _name_region(layer: Element, region: Element) -> Category:
    """The class is the layer's name, else the region's description or text, else the layer's number."""
    values = [attribute.get("Value", "") for attribute in region.iterfind("Attributes/Attribute")]
    texts = [text for text in (*values, region.get("Text", "")) if text[:1].isalpha()]
    return parse_category(layer.get("Name") or next(iter(texts), f"layer {layer.get('Id', 1)}"))


def _read_points(elements: Iterable[Element]) -> np.ndarray:
    """Return (N, 2) points (x, y), at least one. The programs write decimal commas in some countries."""
    points = parse_points([[point.attrib[axis].replace(",", ".") for axis in "XY"] for point in elements])
    if not len(points):
        raise ValueError("a region has no points")
    return points


def _cut_holes(outlines: list[_Outline], holes: list[np.ndarray]) -> list[Annotation]:
    """Cut each hole out of the outlines, apart from those that are islands within its bounds."""
    bounds = [(hole.min(axis=0), hole.max(axis=0), Polygons.from_rings([hole])) for hole in holes]
    annotations = []
    for category, ring in outlines:
        shape, low, high = Polygons.from_rings([ring]), ring.min(axis=0), ring.max(axis=0)
        cuts = [
            hole
            for start, end, hole in bounds
            if (start < high).all() and (low < end).all() and not ((start <= low).all() and (high <= end).all())
        ]
        annotations.append(Annotation(category, ShapeGroup([shape], [*cuts]) if cuts else shape))
    return annotations
