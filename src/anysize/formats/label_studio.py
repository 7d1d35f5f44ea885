"""Label Studio's JSON and JSON-MIN exports. Coordinates are percentages of the image's width and height."""

import base64
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np

from anysize.formats.annotations import (
    Annotation,
    AnnotationFile,
    FindingLog,
    ImageAnnotations,
    parse_category,
    parse_name,
    parse_size,
)
from anysize.formats.base import Format, Match
from anysize.formats.drawn_objects import Boxes, make_point, merge_groups, rotate
from anysize.formats.image_finder import normalise_name, path_parts
from anysize.formats.index import FileIndex
from anysize.formats.rle import MAX_SIDE, RLE
from anysize.formats.shapes import Bitmap, Polygons, RunCounts, parse_points
from anysize.geometry import Size
from anysize.io.open import is_image

_UPLOAD_HASH = re.compile(r"^[0-9a-f]{8}(-|__)")
_GEOMETRY_KEYS = ("points", "rle", "imageDataURL", "vertices", "x", "y", "width", "height", "radiusX", "radiusY")

_Json = dict[str, Any]


class LabelStudio(Format):
    title = "LabelStudio"
    locates_images = True
    first_label_rules = 2

    def detect(self, index: FileIndex) -> Iterable[Match]:
        return (Match(index, *found) for found in index.claim_json(("original_width", "from_name"), _is_label_studio))

    def read(self, match: Match) -> list[AnnotationFile]:
        index, path = match.index, match.path
        boxes, listed = Boxes(), []
        for task in _list_tasks(match.content):
            with index.log.skip_malformed(path):
                results = _choose_results(task, path, index.log)
                for item, name in enumerate(_list_image_names(task, results or [])):
                    regions = [result for result in results or () if result.get("item_index", 0) == item]
                    sizes = (parse_size(entry.get("original_height"), entry.get("original_width")) for entry in regions)
                    size = next(filter(None, sizes), None)
                    image = ImageAnnotations(name, size=size, is_normalised=True, is_unlabelled=results is None)
                    listed.append((image, list(_read_regions(regions, size, boxes, match))))
        boxes.outline_rotated()
        for image, members in listed:
            image.annotations = merge_groups(members)
        images = [image for image, _ in listed]
        _restore_names(images, index)
        index.locate(images, path)
        return [AnnotationFile(path, self.title, images)]


def _is_label_studio(content: Any) -> bool:
    entries = content if isinstance(content, list) else [content]
    return any(_is_task(entry) or _is_synced(entry) or _list_short_results(entry) for entry in entries)


def _is_task(entry: Any) -> bool:
    keys = entry.keys() if isinstance(entry, dict) else set()
    return "data" in keys and bool(keys & {"annotations", "completions", "predictions"})


def _is_synced(entry: Any) -> bool:
    """Whether this is one annotation with its task, as Label Studio writes it to cloud storage."""
    return isinstance(entry, dict) and "result" in entry and isinstance(entry.get("task"), dict)


def _list_short_results(entry: Any) -> list[_Json]:
    """Return the regions of a record of JSON-MIN, in the form that the full export has."""
    lists = [value for value in entry.values() if isinstance(value, list)] if isinstance(entry, dict) else []
    values = [value for found in lists for value in found if isinstance(value, dict) and "original_width" in value]
    return [value | {"value": value} for value in values if value.keys() & _GEOMETRY_KEYS]


def _list_tasks(content: Any) -> list[_Json]:
    """Return the tasks as the full export has them. JSON-MIN has a record for each annotation of a task."""
    tasks: dict[object, _Json] = {}
    for number, entry in enumerate(content if isinstance(content, list) else [content]):
        if _is_task(entry):
            tasks[number] = entry
        elif _is_synced(entry):
            tasks[number] = entry["task"] | {"annotations": [entry]}
        else:
            names = tuple(value for value in entry.values() if isinstance(value, str) and is_image(_parse_url(value)))
            task = tasks.setdefault((entry.get("id", number), names), {"data": entry, "annotations": []})
            results = _list_short_results(entry)
            if results or entry.get("annotation_id"):
                task["annotations"].append(entry | {"result": results})
    return list(tasks.values())


def _choose_results(task: _Json, path: Path, log: FindingLog) -> list[_Json] | None:
    """Return the regions of the task's ground truth, or else of its newest annotation. None if nobody labelled it."""
    submitted = task.get("annotations") or task.get("completions") or []
    annotations = [entry for entry in submitted if not (entry.get("was_cancelled") or entry.get("skipped"))]
    if not annotations:
        if task.get("predictions"):
            log.add("note", "Predictions that nobody has submitted as an annotation are not labels: <n>.", path)
        return None
    if len(annotations) > 1:
        log.add("note", "Images with several annotations: <n>. The ground truth is used, or else the newest.", path)

    def rank(entry: _Json) -> tuple[bool, str]:
        return bool(entry.get("ground_truth")), str(entry.get("updated_at") or entry.get("created_at") or "")

    return sorted(annotations, key=rank)[-1].get("result") or []


def _parse_url(url: str) -> str:
    """Return the path in a URL, such as `a/b.png` in `/data/local-files/?d=a/b.png` or `s3://bucket/a/b.png`."""
    if "?d=" in url:
        return unquote(url.partition("?d=")[2].partition("&")[0])
    if match := re.match(r"\w+://[^/]*/([^?#]*)", url):
        return unquote(match[1])
    return re.sub(r"^/data/upload/(\d+/)?", "", url)


def _list_image_names(task: _Json, results: list[_Json]) -> list[str]:
    """Return the task's image, or its images if it shows a list. The project's author names the key of the data."""
    data = task["data"]
    targets = [result["to_name"] for result in results if result.get("to_name") in data]
    for key in (*targets, "image", *data):
        urls = data.get(key) if isinstance(data.get(key), list) else [data.get(key)]
        if urls and all(isinstance(url, str) and is_image(_parse_url(url)) for url in urls):
            return [parse_name(_parse_url(url)) for url in urls]
    return [parse_name(_parse_url(task.get("file_upload") or data["image"]))]


def _simplify_name(name: str) -> str:
    """Return a file's name without what an upload adds or changes: a hash, spaces and brackets."""
    return re.sub(r"[^\w.-]", "", _UPLOAD_HASH.sub("", normalise_name(name)).replace(" ", "_"))


def _group_images(index: FileIndex) -> dict[str, set[str]]:
    names = defaultdict(set)
    finder = index.finder if index.finder.images else index.finder.parent_finder
    for path in [*finder.images, *finder.band_groups]:
        names[_simplify_name(path.name)].add(path.name)
    return names


def _restore_names(images: list[ImageAnnotations], index: FileIndex) -> None:
    """Give images that were renamed by their upload the name that they have here, where only one fits."""
    uploads = Counter(map(_simplify_name, (path_parts(name)[-1] for name in {image.name for image in images})))
    for image in images:
        *folders, name = path_parts(image.name)
        if not index.finder.find(name):
            key = _simplify_name(name)
            found = index.compute_once(_group_images).get(key, set())
            # Two uploads of one name are different images, and nothing tells which of them is here.
            if len(found) == 1 and (uploads[key] == 1 or folders):
                image.name = "/".join([*folders, *found])


def _read_regions(
    results: list[_Json], size: Size | None, boxes: Boxes, match: Match
) -> Iterator[tuple[object, Annotation]]:
    """Yield each annotation with its group. A keypoint is in the group of its parent, or of a related region."""
    regions: dict[str, _Json] = {}
    parents = {}
    for result in results:
        value = result.get("value") or {}
        # If a shape and its class come from separate controls, both results have the shape.
        if value.keys() & _GEOMETRY_KEYS:
            key = result.get("id") or repr([value.get(name) for name in _GEOMETRY_KEYS])
            regions[key] = regions.get(key, {}) | value
            parents[key] = result.get("parentID")
    points = {key for key, value in regions.items() if "x" in value and not value.keys() & {"height", "radiusX"}}
    for result in results:
        ends = result.get("from_id"), result.get("to_id")
        for point, other in (ends, ends[::-1]):
            if point in points and other in regions and other not in points:
                parents[point] = parents[point] or other
    for key, value in regions.items():
        with match.index.log.skip_malformed(match.path):
            yield (parents[key] or key) if key in points else key, _read_region(value, size, boxes, match.path)


def _read_region(value: _Json, size: Size | None, boxes: Boxes, path: Path) -> Annotation:
    """Return a region in coordinates from 0 to 1."""
    labels: list[str] = next((found for key, found in value.items() if key.endswith("labels") and found), [])
    category = parse_category("+".join(map(parse_name, labels)))
    if "points" in value:
        return Annotation(category, Polygons.from_rings([parse_points(value["points"]) / 100]))
    if "x" in value and not value.keys() & {"height", "radiusX"}:
        return make_point(category, parse_points([value["x"], value["y"]])[0] / 100)
    if size is None or max(size) > MAX_SIDE:
        raise ValueError("a region lacks the size of its image")
    if "rle" in value:
        return Annotation(
            category,
            RunCounts.from_rle(_decode_brush(bytes(int(float(number)) for number in value["rle"]), size), size),
        )
    if "imageDataURL" in value:
        bitmap = Bitmap.from_png(base64.b64decode(value["imageDataURL"].partition(",")[2]), 0, 0, path)
        return Annotation(category, RunCounts.from_rle(bitmap.to_rle(size), size))
    # Shapes are rotated in pixels. An ellipse turns around its centre (x, y), and a rectangle around its corner.
    scale, degrees = np.array(size[::-1]), float(value.get("rotation") or 0)
    anchor = parse_points([value["x"], value["y"]])[0] * scale / 100
    if "radiusX" in value:
        radii = parse_points([value["radiusX"], value["radiusY"]])[0] * scale / 100
        ellipse = Polygons.ellipse(anchor, radii, np.radians(degrees))
        return Annotation(category, replace(ellipse, parts=[[ellipse.parts[0][0] / scale]]))
    extent = parse_points([value["width"], value["height"]])[0] * scale / 100
    corners = rotate(anchor + extent * np.array([[0, 0], [1, 0], [1, 1], [0, 1]]), anchor, degrees)
    return boxes.add(category, parse_points(corners / scale), bool(degrees))


def _decode_brush(data: bytes, size: Size) -> RLE:
    """Decode a brush's mask: the bytes of an RGBA image, row by row, packed as runs in a stream of bits.

    The header has the number of values, their width in bits, and four widths that the length of a run may have. A run
    has a flag for whether it repeats one value, the choice of a width, its length less one, and its values.
    """
    bits, position = f"{int.from_bytes(data):0{8 * len(data)}b}", 0

    def take(count: int) -> int:
        nonlocal position
        position += count
        if position > len(bits):
            raise ValueError("a brush's mask is cut short")
        return int(bits[position - count : position], 2)

    total, value_bits, length_bits = take(32), take(5) + 1, [take(4) + 1 for _ in range(4)]
    if total != 4 * size[0] * size[1]:
        raise ValueError("a brush's mask does not have the size of its image")
    values, ends = [], [0]
    while ends[-1] < total:
        is_repeat, length = take(1), take(length_bits[take(2)]) + 1
        for step in [length] if is_repeat else [1] * length:
            values.append(take(value_bits))
            ends.append(min(ends[-1] + step, total))
    # Every fourth value is an opacity, so dividing by four counts the pixels that a run decides.
    edges = np.array(ends) // 4
    opacities = np.where(np.diff(edges) > 0, values, 0)
    is_painted = opacities > opacities.max() // 2
    return RLE.from_ranges(edges[:-1][is_painted], edges[1:][is_painted], size[1]).transpose()
