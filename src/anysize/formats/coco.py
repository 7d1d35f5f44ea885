"""COCO's JSON for instances and keypoints, as COCO, Roboflow, CVAT and others write it."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from anysize.formats.annotations import (
    MALFORMED,
    Annotation,
    AnnotationFile,
    Category,
    FindingLog,
    ImageAnnotations,
    parse_integer,
    parse_name,
    parse_size,
)
from anysize.formats.base import Format, Match, write_json
from anysize.formats.coco_rle import decode_rle, encode_rles, encode_runs
from anysize.formats.export import EncodedPlane, Exporter, ImageResult
from anysize.formats.index import FileIndex
from anysize.formats.outlines import list_masks
from anysize.formats.rle import RLE, union
from anysize.formats.shapes import MAX_COORDINATE, Polygons, RunCounts, Shape, bound_readable, parse_points
from anysize.geometry import Size
from anysize.io.digest import value_digest
from anysize.structures import Schema
from anysize.structures.keypoints import UNLABELLED, VISIBLE, PointNames
from anysize.structures.objects import Objects

POSITION_DECIMALS, SCORE_DECIMALS = 3, 6
_PREDICTED_BY_ANYSIZE = "predicted by anysize"


class CocoImage(NamedTuple):
    """One image of a COCO file that is to be written."""

    name: str
    size: Size
    annotations: Callable[[], Iterable[dict[str, Any]]]
    """Gives its annotations, without their ids. It may be called twice."""
    plane: Mapping[str, int] = {}
    """For a plane of a stack, its `frame`, `z` and `series`, where the stack has them."""


class CocoPoint(NamedTuple):
    """A keypoint that is to be written, in Python numbers, which are far quicker than NumPy's one at a time."""

    key: int
    """A heatmap channel or the index of a name, which determines the keypoint slots that this point can fill."""
    x: float
    y: float
    """In `x` and `y`, the centre of the top left pixel is (0, 0)."""
    score: float | None
    visibility: int = VISIBLE


class CocoExporter(Exporter):
    name = "coco"
    tables = ("annotations.json",)

    def encode(self, result: ImageResult) -> Iterable[Any]:
        objects = result.labels.objects
        if objects is None:
            return _encode_regions(result, self.schema)
        if self.schema.keypoints is not None:
            return encode_keypoints(objects, self.schema.keypoints)
        return encode_objects(objects, self.schema, result.image.size)

    def write_tables(self, planes: Sequence[EncodedPlane], folder: Path) -> None:
        images = [CocoImage(name, plane.size, entries, plane.columns) for name, plane, entries in planes]
        write_predictions(folder / self.tables[0], "Labels", encode_categories(self.schema), images, 0)


class Coco(Format):
    title = "COCO"
    exporter = CocoExporter

    def detect(self, index: FileIndex) -> Iterable[Match]:
        return (Match(index, *found) for found in index.claim_json("annotations", _is_coco))

    def read(self, match: Match) -> list[AnnotationFile]:
        path, content, log = match.path, match.content, match.index.log
        if isinstance(content["images"], dict) and all(isinstance(name, str) for name in content["images"].values()):
            content = _convert_animal_pose(content)
        categories = {parse_name(entry["id"]): read_category(entry) for entry in content.get("categories") or []}
        images = read_images(path, content, log)
        info = content["info"] if isinstance(content.get("info"), dict) else {}
        entries = [entry for entry in content["annotations"] if not _is_uncounted(entry, info.get("score_threshold"))]
        message = "Predicted candidates that were not counted, such as those below the threshold, are not labels: <n>."
        log.add("note", message, path, len(content["annotations"]) - len(entries))
        if len(images) < len(content["images"]) and match.index.settings.label_rules > 1:
            # A file that was joined with itself lists its images and their objects twice.
            unique = {repr(entry | {"id": 0} if isinstance(entry, dict) else entry): entry for entry in entries}
            message = "Images are listed twice. Their exact copies of objects are counted once: <n>."
            log.add("note", message, path, len(entries) - len(unique))
            entries = list(unique.values())
        for entry in entries:
            with log.skip_malformed(path):
                key = parse_name(entry.get("category_id", next(iter(categories)) if len(categories) == 1 else None))
                if (image := images.get(parse_name(entry["image_id"]))) is None:
                    log.add("warning", "Annotations of an image id that is not listed are left out: <n>.", path)
                    continue
                if key not in categories:
                    log.add("warning", "Category ids that are used but not listed are named by number: <n>.", path)
                    categories[key] = Category(key, parse_integer(key))
                image.annotations.append(_read_annotation(entry, categories[key], image.size, path, log))
        file = AnnotationFile(path, self.title, list(images.values()), tuple(categories.values()))
        annotations = file.annotations
        if annotations and all(annotation.crowd for annotation in annotations):
            message = "Every object is flagged as a crowd, as some tools export masks: they are taken as objects."
            log.add("note", message, path)
            for annotation in annotations:
                annotation.crowd = False
        has_scores = all(isinstance(entry, dict) and "score" in entry for entry in entries)
        file.is_predicted = bool(annotations) and has_scores
        if _is_from_predict(content):
            file.is_predicted = True
            _set_origins(images, entries, info.get("unedited_images"))
        elif not file.is_predicted:
            for image in file.images:
                image.missing_as = None if image.annotations else "background"
        return [file]


def _convert_animal_pose(content: dict[str, Any]) -> dict[str, Any]:
    """Animal-Pose maps ids to file names, gives boxes by their corners, and flags visible points with 1."""
    entries = []
    for entry in content["annotations"]:
        left, top, right, bottom = entry["bbox"]
        points = [[x, y, VISIBLE if flag else UNLABELLED] for x, y, flag in entry["keypoints"]]
        entries.append(entry | {"bbox": [left, top, right - left, bottom - top], "keypoints": points})
    images = [{"id": key, "file_name": name} for key, name in content["images"].items()]
    return content | {"images": images, "annotations": entries}


def _is_coco(content: Any) -> bool:
    if not isinstance(content, dict) or not {"images", "annotations"} <= content.keys():
        return False
    first = content["annotations"][0] if isinstance(content["annotations"], list) and content["annotations"] else {}
    return not (isinstance(first, dict) and first.keys() & {"caption", "segments_info"} and "category_id" not in first)


def _is_from_predict(content: dict[str, Any]) -> bool:
    info = content.get("info")
    return isinstance(info, dict) and str(info.get("description")).endswith(_PREDICTED_BY_ANYSIZE)


def _name_plane(name: str, series: int = 0, frame: int | None = None, z: int | None = None, **_: float) -> str:
    """Return a name that tells the planes of a stack apart."""
    return name if (series, frame, z) == (0, None, None) else f"{name} {frame} {z} {series}"


def _is_uncounted(entry: Any, threshold: float | None) -> bool:
    """Whether an annotation is a prediction whose score was too low for it to count."""
    if not isinstance(entry, dict):
        return False
    score = entry.get("score")
    is_below = threshold is not None and isinstance(score, int | float) and score < threshold
    return is_below or entry.get("counted") is False


def annotations_digest(file_name: str, entries: Iterable[Any], threshold: float | None = None) -> str:
    """Return a digest of one image's counted annotations. Their order, ids and image folder do not matter."""
    total = 0
    for entry in entries:
        if not _is_uncounted(entry, threshold):
            shape = entry.get("segmentation")
            points = [float(value) for value in np.ravel(entry.get("keypoints") or [])]
            runs = shape.get("counts") if isinstance(shape, dict) else shape or None
            total += int(value_digest(entry.get("category_id"), bool(entry.get("iscrowd")), runs, points), 16)
    return value_digest(re.split(r"[\\/]", parse_name(file_name))[-1], total)


def _set_origins(images: dict[str, ImageAnnotations], entries: list[Any], digests: list[str] | None) -> None:
    """Mark each image of a file from `predict` as unedited or corrected. Without digests, all count as unedited."""
    by_image = defaultdict(list)
    for entry in entries:
        with suppress(*MALFORMED):
            by_image[parse_name(entry["image_id"])].append(entry)
    unedited = set(digests or ())
    for key, image in images.items():
        name = _name_plane(image.name, image.series, image.t, image.z)
        is_corrected = digests is not None and annotations_digest(name, by_image[key]) not in unedited
        image.origin = "corrected" if is_corrected else "predicted"


def read_images(path: Path, content: dict[str, Any], log: FindingLog) -> dict[str, ImageAnnotations]:
    """Return the images that a COCO file lists, by id, still without annotations."""
    listed = []
    mentions = Counter(str(entry.get("file_name")) for entry in content["images"] if isinstance(entry, dict))
    for entry in content["images"]:
        with log.skip_malformed(path):
            name = parse_name(entry.get("file_name") or entry.get("filename") or entry["coco_url"])
            size = parse_size(entry.get("height"), entry.get("width"))
            image = ImageAnnotations(name, size=size)
            # Other tools give a `frame` to stills that were taken from a video.
            if _is_from_predict(content) or mentions[str(entry.get("file_name"))] > 1:
                image.series = int(entry.get("series", 0))
                image.t, image.z = (int(entry[key]) if key in entry else None for key in ("frame", "z"))
            listed.append((parse_name(entry["id"]), image))
    if content["images"] and not listed:
        raise ValueError("its images lack 'id' or 'file_name'")
    images: dict[str, ImageAnnotations] = {}
    for key, image in listed:
        if (first := images.setdefault(key, image)).name != image.name:
            raise ValueError(f"the images '{first.name}' and '{image.name}' share the id {key}")
    return images


def read_category(entry: dict[str, Any]) -> Category:
    key = parse_name(entry["id"])
    names = tuple(map(parse_name, entry.get("keypoints") or ()))
    skeleton: tuple[tuple[str, str], ...] = ()
    # A skeleton is only drawn, so a broken one is dropped. COCO counts its points from 1, and some tools from 0.
    with suppress(*MALFORMED):
        edges = [[names.index(end) + 1 if end in names else int(end) for end in edge] for edge in entry["skeleton"]]
        first = 0 if any(0 in edge for edge in edges) else 1
        skeleton = tuple((names[start - first], names[end - first]) for start, end in edges)
    return Category(parse_name(entry.get("name") or key), parse_integer(key), names, skeleton)


def _read_annotation(
    entry: dict[str, Any], category: Category, size: Size | None, path: Path, log: FindingLog
) -> Annotation:
    """A broken mask or broken keypoints leave an object with its box, so that it does not become background."""
    annotation = Annotation(category, crowd=entry.get("iscrowd") in (1, "1", "true", "True"))
    with suppress(*MALFORMED):
        annotation.area = area if 0 < (area := float(entry["area"])) < math.inf else None
    with suppress(*MALFORMED):
        annotation.box = parse_points(entry["bbox"]).reshape(2, 2).cumsum(axis=0)
    try:
        annotation.shape = _read_segmentation(entry.get("segmentation"), size)
    except MALFORMED:
        if annotation.box is None:
            annotation.box = bound_readable(entry.get("segmentation"))
        with nullcontext() if annotation.box is None else log.skip_malformed(path):
            raise
    with nullcontext() if annotation.box is None else log.skip_malformed(path):
        if entry.get("keypoints"):
            annotation.point_names, annotation.points = _read_keypoints(entry["keypoints"], category)
    return annotation


def _read_keypoints(numbers: Any, category: Category) -> tuple[tuple[str, ...], np.ndarray]:
    values = np.array(numbers, np.float64).ravel()
    names = category.keypoints or tuple(str(index + 1) for index in range(len(values) // 3))
    if len(values) == 2 * len(names):
        positions = values.reshape(-1, 2)
        values = np.column_stack([positions, np.where(positions.any(axis=1), VISIBLE, UNLABELLED)])
    points = values.reshape(len(names), 3)
    points[~(np.abs(points) <= MAX_COORDINATE).all(axis=1)] = 0
    return names, points


def _read_segmentation(segmentation: Any, size: Size | None) -> Shape | None:
    if isinstance(segmentation, dict) and segmentation:
        return decode_rle(segmentation, size)
    if not segmentation or segmentation == [[]]:
        return None
    if isinstance(segmentation[0], dict):
        parts = [decode_rle(part, size) for part in segmentation]
        (mask_size,) = {part.size for part in parts}
        # They are joined as one long column, since the stated height may yet turn out to be wrong.
        column = mask_size[0] * mask_size[1], 1
        joined = union([RLE.from_counts(part.counts, column[0]) for part in parts])
        return RunCounts(RunCounts.from_rle(joined, column).counts, mask_size)
    # A single polygon may come without the list around it: flat, or as pairs.
    is_single = not isinstance(segmentation[0], list) or all(
        len(part) == 2 and not isinstance(part[0], list) for part in segmentation
    )
    return Polygons.from_rings([parse_points(part) for part in ([segmentation] if is_single else segmentation)])


def encode_categories(schema: Schema) -> list[dict[str, Any]]:
    """Return the dataset's categories for COCO. Keypoints that share a heatmap are all given that heatmap's name."""
    if schema.keypoints is None:
        listed = enumerate(schema.classes)
        return [{"id": _choose_id(schema, i), "name": entry.name} for i, entry in listed if i != schema.background]
    heatmaps = zip(schema.keypoints.channels, schema.names, strict=True)
    heatmap_names = {name: heatmap_name for channel, heatmap_name in heatmaps for name in channel}
    return [
        {
            "id": category.id,
            "name": category.name,
            "keypoints": [heatmap_names.get(name, name) for name in category.keypoints],
            "skeleton": [[first + 1, second + 1] for first, second in category.skeleton],
        }
        for category in schema.keypoints.categories
    ]


def _choose_id(schema: Schema, index: int) -> int:
    value = schema.classes[index].value
    return value if isinstance(value, int) else index + 1


def _encode_regions(result: ImageResult, schema: Schema) -> Iterator[dict[str, Any]]:
    for class_index, rle in list_masks(result):
        (top, left, height, width), size = rle.window, result.image.size
        entry = {"category_id": _choose_id(schema, class_index), "bbox": [left, top, width, height], "area": rle.area}
        yield entry | {"iscrowd": 0, "segmentation": encode_runs(rle, size)}


def encode_objects(
    objects: Objects, schema: Schema, size: Size, is_counted: np.ndarray | None = None
) -> Iterator[dict[str, Any]]:
    """Yield the annotations of an image of `size`. `is_counted` (N,) marks the predictions that count as detections."""
    for index, (mask, segmentation) in enumerate(encode_rles(objects.patches(), size)):
        entry: dict[str, Any] = {"category_id": schema.classes[objects.classes[index]].value}
        if objects.scores is not None:
            entry["score"] = float(objects.scores[index])
        if is_counted is not None:
            entry["counted"] = bool(is_counted[index])
        yield entry | {
            "bbox": [mask.window.left, mask.window.top, mask.window.width, mask.window.height],
            "area": mask.area,
            "iscrowd": int(objects.crowd[index]),
            "segmentation": segmentation,
        }


def encode_keypoints(objects: Objects, names: PointNames) -> Iterator[dict[str, Any]]:
    """Yield an annotation for each object that has a labelled point."""
    assert objects.keypoints is not None
    points = objects.keypoints[objects.keypoints.visibility != UNLABELLED]
    x, y = (points.positions - 0.5).round(POSITION_DECIMALS).T.tolist()
    scores = [None] * len(points) if points.scores is None else points.scores.tolist()
    plain = map(CocoPoint, points.names.tolist(), x, y, scores, np.minimum(points.visibility, VISIBLE).tolist())
    by_object = defaultdict(list)
    for row, point in zip(points.objects.tolist(), plain, strict=True):
        by_object[row].append(point)
    slots = [(category.id, list(map(names.names.index, category.keypoints))) for category in names.categories]
    for row in sorted(by_object):
        yield encode_points(by_object[row], [slots[objects.classes[row]]])


def encode_points(points: list[CocoPoint], categories: list[tuple[int, list[int]]]) -> dict[str, Any]:
    """Encode one object's points under the category whose keypoint slots take the highest total score.

    `categories` lists each category's id, with the `CocoPoint.key` of each of its keypoints.
    """
    options = [(category_id, _fill_slots(points, keys)) for category_id, keys in categories]
    category_id, slots = max(options, key=lambda option: sum(point.score or 0 for point in option[1] if point))
    _, x, y, scores, _ = zip(*(point for point in slots if point), strict=True)
    width, height = round(max(x) - min(x), POSITION_DECIMALS), round(max(y) - min(y), POSITION_DECIMALS)
    keypoints: list[float] = []
    for point in slots:
        keypoints += (point.x, point.y, point.visibility) if point else (0.0, 0.0, UNLABELLED)
    entry = {"category_id": category_id, "keypoints": keypoints, "num_keypoints": len(scores)}
    if None not in scores:
        entry["score"] = round(sum(scores) / len(scores), SCORE_DECIMALS)
    area = round(width * height, POSITION_DECIMALS)
    return entry | {"bbox": [min(x), min(y), width, height], "area": area, "iscrowd": 0}


def _fill_slots(points: list[CocoPoint], keys: list[int]) -> list[CocoPoint | None]:
    """Give each slot the next point with its key, or None if there is none left."""
    remaining: dict[int, list[CocoPoint]] = {}
    for point in points:
        remaining.setdefault(point.key, []).append(point)
    return [remaining[key].pop(0) if remaining.get(key) else None for key in keys]


def write_predictions(
    path: Path, what: str, categories: list[dict[str, Any]], images: Sequence[CocoImage], threshold: float
) -> Path:
    """Write the COCO file of `predict`. `what` is `Objects`, `Keypoints` or `Labels`."""
    info = {
        "description": f"{what} {_PREDICTED_BY_ANYSIZE}",
        "score_threshold": threshold,
        # Training uses these digests to detect which images a person has corrected.
        "unedited_images": [
            annotations_digest(_name_plane(image.name, **image.plane), image.annotations(), threshold)
            for image in images
        ],
    }
    listed = [
        {"id": number, "file_name": image.name, "height": image.size[0], "width": image.size[1], **image.plane}
        for number, image in enumerate(images, 1)
    ]
    found = ((image_id, entry) for image_id, image in enumerate(images, 1) for entry in image.annotations())
    annotations = ({"id": number, "image_id": image_id, **entry} for number, (image_id, entry) in enumerate(found, 1))
    return write_json(path, {"info": info, "images": listed, "categories": categories}, "annotations", annotations)
