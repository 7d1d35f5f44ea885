"""The Root System Markup Language: one file for each image, with the centre line of each root."""

from collections.abc import Iterable

from anysize.formats.annotations import AnnotationFile, Category
from anysize.formats.base import Format, Match
from anysize.formats.drawn_objects import make_line
from anysize.formats.index import FileIndex
from anysize.formats.shapes import parse_points
from anysize.formats.xml_files import find_xml, label_named_image
from anysize.io.text import read_xml
from anysize.structures.traits import SEMANTIC

_PRIMARY, _LATERAL = Category("primary", 1), Category("lateral", 2)


class Rsml(Format):
    title = "RSML"
    locates_images = is_fallback = True
    first_label_rules = 2

    def detect(self, index: FileIndex) -> Iterable[Match]:
        return find_xml(index, "rsml")

    def read(self, match: Match) -> list[AnnotationFile]:
        index, path, document = match.index, match.path, read_xml(match.path)
        primary, annotations = set(document.iterfind(".//{*}plant/{*}root")), []
        for root in document.iterfind(".//{*}root"):
            with index.log.skip_malformed(path):
                line = root.findall("{*}geometry/{*}polyline/*") or root.findall("{*}geometry/*/{*}point")
                points = parse_points([[point.attrib["x"], point.attrib["y"]] for point in line])
                annotations.append(make_line(_PRIMARY if root in primary else _LATERAL, points + 0.5, match))
        image = label_named_image(match, annotations, document.findtext("{*}metadata/{*}image/{*}name"))
        # Roots are thin and cross each other, so they are learned as class masks unless a task is given.
        return [AnnotationFile(path, self.title, [image], task=index.task or SEMANTIC)]
