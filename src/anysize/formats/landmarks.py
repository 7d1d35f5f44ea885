"""The landmark files of morphometrics and of face alignment, and the markers of ImageJ's Cell Counter."""

import re
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from anysize.errors import InputError
from anysize.formats.annotations import (
    IGNORED,
    UNNAMED,
    Annotation,
    AnnotationFile,
    ImageAnnotations,
    parse_category,
    parse_name,
    parsing,
)
from anysize.formats.base import Format, Match
from anysize.formats.drawn_objects import make_point
from anysize.formats.image_matching import ImageMatcher, choose_plane, label_plane
from anysize.formats.index import FileIndex
from anysize.formats.point_axes import settle_axes
from anysize.formats.shapes import MAX_COORDINATE, parse_points
from anysize.formats.xml_files import find_xml, label_named_image
from anysize.io.text import read_head, read_text, read_xml
from anysize.structures.keypoints import UNLABELLED, VISIBLE

_EMPTY_CELLS = {"", "nan", "na", "n/a", "#n/a", "none", "null", "-", "?"}


def parse_number(cell: Any) -> float:
    """Return NaN for an empty cell. Raises ValueError for one that is no coordinate."""
    text = str(cell).strip().lower()
    if text in _EMPTY_CELLS:
        return np.nan
    with suppress(ValueError):
        if abs(value := float(text.replace(",", ".").replace("\u2212", "-"))) <= MAX_COORDINATE:
            return value
    raise ValueError(f"'{cell!s:.40}' is not a number")


def make_landmarks(positions: Any, names: Sequence[str] = (), flags: Any = VISIBLE) -> Annotation:
    """Return an object with (N, 2) points (x, y). Those that are NaN, (0, 0) or negative twice are unlabelled."""
    points = np.array(positions, np.float64).reshape(-1, 2)
    is_missing = np.isnan(points).any(axis=1) | (points <= 0).all(axis=1)
    rows = np.column_stack([np.nan_to_num(points), np.where(is_missing, UNLABELLED, flags)])
    return Annotation(UNNAMED, point_names=tuple(names or map(str, range(1, len(rows) + 1))), points=rows)


def list_images(objects: Iterable[tuple[str, Annotation]]) -> list[ImageAnnotations]:
    """Group objects by the name of their image. An image without any labelled point is not labelled yet."""
    by_name: dict[str, list[Annotation]] = defaultdict(list)
    for name, entry in objects:
        annotations = by_name[name]
        if entry.points is None or entry.points[:, 2].any():
            annotations.append(entry)
    return [ImageAnnotations(name, entries, is_unlabelled=not entries) for name, entries in by_name.items()]


class UncheckedPoints(Format):
    """A format whose writers disagree on the axes. All its files are one match, so that they are checked together."""

    locates_images = is_fallback = True
    first_label_rules = 2
    usual_axes: ClassVar[str] = "xy"

    @abstractmethod
    def find_files(self, index: FileIndex) -> list[Match]: ...

    @abstractmethod
    def read_file(self, match: Match) -> AnnotationFile: ...

    def detect(self, index: FileIndex) -> Iterable[Match]:
        matches = self.find_files(index)
        return [Match(index, index.root, matches)] if matches else []

    def read(self, match: Match) -> list[AnnotationFile]:
        files = []
        for file_match in match.content:
            try:
                with parsing(file_match.path, self.title):
                    files.append(self.read_file(file_match))
            except InputError as error:
                match.index.log.failures.append(error)
        settle_axes(files, match.index, self.usual_axes)
        return files


class Tps(UncheckedPoints):
    """As tpsDig writes it: pixels from the bottom left corner, to which `SCALE` has not been applied."""

    title = "TPS"
    usual_axes = "y-up"

    def find_files(self, index: FileIndex) -> list[Match]:
        return [Match(index, path, None) for path in index.files([".tps"])]

    def read_file(self, match: Match) -> AnnotationFile:
        text, objects = read_text(match.path), []
        if re.search(r"(?im)^\s*LM3\s*=", text):
            raise InputError("its landmarks have three dimensions", "Give landmarks on images.", match.path)
        for record in re.split(r"(?im)^[ \t]*LM[ \t]*=", text)[1:]:
            number, *lines = filter(None, map(str.strip, record.splitlines()))
            fields = {key.strip().upper(): value.strip() for key, _, value in (line.partition("=") for line in lines)}
            rows = [[parse_number(cell) for cell in line.split()] for line in lines[: int(number)]]
            if len(rows) < int(number) or any(len(row) != 2 for row in rows):
                raise ValueError(f"a specimen does not have the {number} landmarks that it states")
            if "CURVES" in fields or "OUTLINES" in fields:
                match.index.log.add("note", "Specimens whose curves and outlines are not read: <n>.", match.path)
            objects.append((parse_name(fields.get("IMAGE") or fields["ID"]), make_landmarks(rows)))
        images = list_images(objects)
        match.index.locate(images, match.path)
        return AnnotationFile(match.path, self.title, images)


class Pts(Format):
    """iBUG's file of one face, which is named as its image is. Pixels count from 1."""

    title = "PTS"
    locates_images = is_fallback = True
    first_label_rules = 2

    def detect(self, index: FileIndex) -> Iterable[Match]:
        return (Match(index, path, None) for path in index.files([".pts"]) if _has_text(path, b"n_points"))

    def read(self, match: Match) -> list[AnnotationFile]:
        header, _, body = read_text(match.path).partition("{")
        values = [parse_number(cell) for cell in body.partition("}")[0].split()]
        if len(values) != 2 * int(header.rpartition(":")[2]):
            raise ValueError("it does not have the number of points that it states")
        image = label_named_image(match, [make_landmarks(np.subtract(values, 1))])
        return [AnnotationFile(match.path, self.title, [image])]


class Dlib(Format):
    """The XML of dlib's imglab: boxes with named parts."""

    title = "dlib"
    is_fallback = True
    first_label_rules = 2

    def detect(self, index: FileIndex) -> Iterable[Match]:
        return (match for match in find_xml(index, "dataset") if _has_text(match.path, b"<images"))

    def read(self, match: Match) -> list[AnnotationFile]:
        images = []
        for element in read_xml(match.path).iterfind("images/image"):
            images.append(image := ImageAnnotations(parse_name(element.attrib["file"])))
            image.missing_as = None if len(element) else "background"
            for box in element.iterfind("box"):
                with match.index.log.skip_malformed(match.path):
                    entry = Annotation(UNNAMED)
                    if parts := box.findall("part"):
                        positions = parse_points([[part.attrib["x"], part.attrib["y"]] for part in parts])
                        entry = make_landmarks(positions, [parse_name(part.attrib["name"]) for part in parts])
                    entry.category = IGNORED if box.get("ignore") == "1" else parse_category(box.findtext("label"))
                    entry.box = parse_points([box.attrib[key] for key in ("left", "top", "width", "height")]).cumsum(0)
                    image.annotations.append(entry)
        return [AnnotationFile(match.path, self.title, images)]


class CellCounter(Format):
    title = "CellCounter"
    locates_images = is_fallback = True
    first_label_rules = 2

    def detect(self, index: FileIndex) -> Iterable[Match]:
        return find_xml(index, "CellCounter_Marker_File")

    def read(self, match: Match) -> list[AnnotationFile]:
        root, by_slice = read_xml(match.path), defaultdict(list)
        for kind in root.iterfind(".//Marker_Type"):
            category = parse_category(kind.findtext("Name") or f"Type {kind.findtext('Type')}")
            for marker in kind.iterfind("Marker"):
                (position,) = parse_points([marker.findtext("MarkerX"), marker.findtext("MarkerY")])
                by_slice[int(marker.findtext("MarkerZ") or 1) - 1].append(make_point(category, position))
        points = [point for points in by_slice.values() for point in points]
        images = [label_named_image(match, points, root.findtext(".//Image_Filename"))]
        # In an image of one plane, the slice is the channel that was shown.
        if len(planes := match.index.compute_once(ImageMatcher).list_planes(images[0].path)) > 1:
            images = [label_plane(choose_plane(planes, 0, z, match.path), by_slice[z], match.path) for z in by_slice]
            match.index.locate(images, match.path, split_in_name=False)
        return [AnnotationFile(match.path, self.title, images)]


def _has_text(path: Path, text: bytes) -> bool:
    return text in read_head(path, 4096).replace(b"\0", b"")
