"""ImageJ's regions of interest: `.roi` files, and the zip files in which the ROI Manager saves them."""

import re
import zipfile
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from anysize.errors import InputError, suggest
from anysize.formats.annotations import UNNAMED, Annotation, AnnotationFile, Category, parse_category
from anysize.formats.base import Format, Match
from anysize.formats.drawn_objects import make_line, make_point
from anysize.formats.features import mark_unedited
from anysize.formats.image_matching import (
    ImageMatcher,
    choose_plane,
    explain_unmatched,
    label_plane,
    list_name_words,
    split_output_name,
)
from anysize.formats.imagej_export import ROIS_ENDING, ImageJExporter, read_checksums, read_group_names
from anysize.formats.index import FileIndex
from anysize.formats.shapes import Polygons, Shape, parse_points
from anysize.io.source import ImageRef, report_read_errors
from anysize.io.text import read_head

_MAX_BYTES = 1 << 28
_MAX_ROIS = 1 << 20
_CURVE_STEPS = 8
_CLASS_KEYS = ("group", "name")
_NUMBERING = re.compile(r"^[\d\s_:-]+|[\d\s_:-]+$")
"""Matches the numbers that ImageJ and its users put before and after the name of a ROI."""


class _Pairing(NamedTuple):
    image: Path | None
    series: int
    category: Category
    """The class of the ROIs that are in no group."""
    seen: set[bytes]
    """The ROIs of this image that were read, since a set is often unpacked beside its zip file."""


class ImageJ(Format):
    title = "ImageJ"
    exporter = ImageJExporter
    locates_images = True
    first_label_rules = 2

    def detect(self, index: FileIndex) -> Iterator[Match]:
        paths = [path for path in index.files([".zip"]) if _is_roi_set(path)]
        paths += [path for path in index.files([".roi"]) if b"Iout".startswith(read_head(path, 4))]
        if paths:
            yield from (Match(index, path, pairing) for path, pairing in _pair_with_images(paths, index).items())

    def read(self, match: Match) -> list[AnnotationFile]:
        from roifile import ImagejRoi

        index, path, (image, series, default, seen) = match.index, match.path, match.content
        if (key := (index.settings.class_key or "group").lower()) not in _CLASS_KEYS:
            raise InputError(f"data.class_key: a ROI has no attribute '{key}'", suggest(key, _CLASS_KEYS), path)
        if image is None and index.compute_once(ImageMatcher).images:
            raise explain_unmatched(path, self.title)
        with report_read_errors(path):
            encoded = [data for data in _read_members(path) if data not in seen]
            rois = [ImagejRoi.frombytes(data) for data in encoded]
        seen.update(encoded)
        names = Counter(_NUMBERING.sub("", roi.name or "") for roi in rois)
        if key == "group" and 1 < len(names) <= len(rois) / 2 and not any(roi.group for roi in rois):
            index.log.add("note", "The names of ROIs are not classes; --set data.class_key=name makes them so.", path)
        planes = index.compute_once(ImageMatcher).list_planes(image, series)
        groups = {group: Category(name, group) for group, name in read_group_names(rois).items()}
        if len(groups) == 1 and default is UNNAMED:
            (default,) = groups.values()  # A ROI that was added to the predictions of one class is in no group.
        by_plane: dict[ImageRef | None, list[Annotation]] = defaultdict(list)
        for roi in rois:
            category = groups.get(roi.group, Category(f"group {roi.group}", roi.group)) if roi.group else default
            if key == "name":
                category = parse_category(_NUMBERING.sub("", roi.name or ""))
            with index.log.skip_malformed(path):
                for annotation, position in _read_roi(roi, category, match):
                    by_plane[_find_plane(roi, position, planes, path)].append(annotation)
        if not rois and not path.name.endswith(ROIS_ENDING):
            return []
        if not rois:
            by_plane = {plane: [] for plane in planes}
        images = [label_plane(plane, annotations, path) for plane, annotations in by_plane.items()]
        if image is not None:
            index.locate(images, path, split_in_name=False)
        is_single = path.suffix.lower() == ".roi"
        mark_unedited(images, checksums := set() if is_single else read_checksums(rois))
        return [AnnotationFile(path, self.title, images, is_partial=is_single, is_predicted=bool(checksums))]


def _list_members(archive: zipfile.ZipFile) -> list[zipfile.ZipInfo]:
    return [entry for entry in archive.infolist() if not (entry.is_dir() or Path(entry.filename).name.startswith("."))]


def _is_roi_set(path: Path) -> bool:
    # The name of the first member is near the start, so the index of a large archive need not be read.
    head = read_head(path, 1024)
    if path.name.endswith(ROIS_ENDING):
        return True  # `predict` writes an empty set for an image without objects.
    if not (head.startswith(b"PK") and b".roi" in head.lower()):
        return False
    try:
        with zipfile.ZipFile(path) as archive:
            return all(entry.filename.lower().endswith(".roi") for entry in _list_members(archive))
    except (OSError, ValueError, NotImplementedError, zipfile.BadZipFile):
        return True  # It is damaged, and reading it reports that.


def _read_members(path: Path) -> list[bytes]:
    too_large = InputError(
        f"it exceeds the limit of {_MAX_ROIS:,} ROIs and {_MAX_BYTES >> 20} MB when unpacked",
        "Split it into several sets.",
        path,
    )
    if path.stat().st_size > _MAX_BYTES:
        raise too_large
    if path.suffix.lower() == ".roi":
        return [path.read_bytes()]
    with zipfile.ZipFile(path) as archive:
        members = _list_members(archive)
        if len(members) > _MAX_ROIS or sum(entry.file_size for entry in members) > _MAX_BYTES:
            raise too_large
        # Only for these two methods does zipfile stop unpacking at the size that is asked for.
        if any(entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for entry in members):
            raise InputError("it is not compressed as ImageJ does it", "Save it again with the ROI Manager.", path)
        contents = []
        for entry in members:
            with archive.open(entry) as member:
                contents.append(member.read(entry.file_size))
        return contents


def _pair_with_images(paths: Sequence[Path], index: FileIndex) -> dict[Path, _Pairing]:
    """Find each file's image. If an image has several sets, what differs in their names gives their classes."""
    matcher = index.compute_once(ImageMatcher)
    images, kinds = {}, {}
    for path in paths:
        folder = path.parent.name if path.parent != index.root else ""
        # A single ROI is named after its position, such as 0141-0091, and so says nothing about its image.
        is_numbered = path.suffix.lower() == ".roi" and re.fullmatch(r"\d{4,5}(-\d{4,5}){1,2}(-\d+)?", path.stem)
        stem, _ = split_output_name(path, ROIS_ENDING)
        images[path] = image = matcher.find(path, [folder] if is_numbered else [stem, folder])
        if image is not None and path.suffix.lower() == ".zip":
            of_image = list_name_words(image.stem)
            words = [word for word in list_name_words(stem) if word not in of_image] or list_name_words(folder)
            kinds[path] = " ".join(word for word in words if word not in of_image and not word.isdigit())
    kinds_by_image = defaultdict(set)
    for path, kind in kinds.items():
        kinds_by_image[images[path]].add(kind)
    if not any(len(found - {""}) > 1 for found in kinds_by_image.values()):
        kinds = {}
    seen: dict[tuple[Path, int], set[bytes]] = defaultdict(set)
    pairings = {}
    for path, image in images.items():
        _, series = split_output_name(path, ROIS_ENDING)
        pairings[path] = _Pairing(image, series, parse_category(kinds.get(path)), seen[image or path, series])
    return pairings


def _find_plane(roi: Any, position: int, planes: Sequence[ImageRef], path: Path) -> ImageRef | None:
    """Positions count from 1, and 0 stands for none. `position` is the page of a plain stack."""
    if len(planes) <= 1:
        return planes[0] if planes else None
    if roi.t_position or roi.z_position:
        return choose_plane(planes, max(roi.t_position - 1, 0), max(roi.z_position - 1, 0), path)
    # Older versions record the page only in the name, before the row and the column.
    if not position and (numbered := re.match(r"(\d{4,})-\d{4,}-\d{4,}", roi.name or "")):
        position = int(numbered[1])
    if not position:
        cause = f"the ROI '{roi.name}' has no position, and {planes[0].path.name} has {len(planes):,} planes"
        raise InputError(cause, "Set the positions in the ROI Manager, under Properties, and save it again.", path)
    return choose_plane(planes, *divmod(position - 1, (planes[-1].z or 0) + 1), path)


def _read_roi(roi: Any, category: Category, match: Match) -> Iterable[tuple[Annotation, int]]:
    """Return the annotations of a ROI, each with its page. Text, pictures and arrows mark nothing."""
    if roi.subtype.name in ("TEXT", "IMAGE", "ARROW"):
        return []
    if roi.roitype.name in ("LINE", "POLYLINE", "FREELINE", "ANGLE"):
        # Lines run through the centres of pixels, and areas along their edges.
        line = make_line(
            category, parse_points(roi.coordinates()) + 0.5, match, roi.float_stroke_width or roi.stroke_width
        )
        return [(line, roi.position)]
    if roi.roitype.name != "POINT":
        return [(Annotation(category, _read_area(roi)), roi.position)]
    points = parse_points(roi.coordinates())
    counters = [0] * len(points) if roi.counters is None else roi.counters.tolist()
    pages = [0] * len(points) if roi.counter_positions is None else roi.counter_positions.tolist()
    return [
        (
            make_point(Category(f"counter {counter}") if counter and category is UNNAMED else category, point),
            page or roi.position,
        )
        for point, counter, page in zip(points, counters, pages, strict=True)
    ]


def _read_area(roi: Any) -> Shape:
    kind = roi.roitype.name
    if roi.composite:
        return Polygons([_read_path(roi.multi_coordinates.tolist())], by_centre=True)
    if kind in ("POLYGON", "FREEHAND", "TRACED"):
        return Polygons([[parse_points(roi.coordinates())]], by_centre=True)
    box = [roi.xd, roi.yd, roi.xd + roi.widthd, roi.yd + roi.heightd]
    start, end = parse_points(box if roi.subpixelrect else [roi.left, roi.top, roi.right, roi.bottom])
    if kind == "OVAL":
        return Polygons(Polygons.ellipse((start + end) / 2, (end - start) / 2).parts, by_centre=True)
    if kind != "RECT":
        raise ValueError(f"'{kind}' is not a kind of ROI")
    if radius := min(roi.rounded_rect_arc_size, *(end - start)) / 2:
        angles = np.linspace(0, np.pi / 2, _CURVE_STEPS)
        (left, top), (right, bottom) = start + radius, end - radius
        centres = [right + 1j * bottom, left + 1j * bottom, left + 1j * top, right + 1j * top]
        ring = np.concatenate([centre + radius * 1j**turn * np.exp(1j * angles) for turn, centre in enumerate(centres)])
        return Polygons([[np.column_stack([ring.real, ring.imag])]], by_centre=True)
    return Polygons(Polygons.rectangle(*start, *end).parts, by_centre=True)


def _read_path(numbers: list[float]) -> list[np.ndarray]:
    """Return the rings of a Java path. Each command is a code and its points: move, line, two curves, or close."""
    rings: list[list[np.ndarray]] = []
    position = 0
    while position < len(numbers):
        code = int(numbers[position])
        length = {0: 2, 1: 2, 2: 4, 3: 6, 4: 0}[code]
        points = parse_points(numbers[position + 1 : position + 1 + length])
        position += 1 + length
        if code == 0:
            rings.append([points])
        elif code == 1:
            rings[-1].append(points)
        elif code != 4:
            # This is de Casteljau's algorithm for a Bezier curve.
            steps = np.linspace(0, 1, 4 * _CURVE_STEPS)[:, None, None]
            curve = np.concatenate([rings[-1][-1][-1:], points])[None]
            while curve.shape[1] > 1:
                curve = (1 - steps) * curve[:, :-1] + steps * curve[:, 1:]
            rings[-1].append(curve[:, 0])
    return [ring for ring in map(np.concatenate, rings) if len(ring) >= 3]
