"""COCO's JSON, for instances and keypoints, as COCO, Roboflow, CVAT and others write it."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from anysize.data.annotated.documents import (
    MALFORMED,
    Category,
    Document,
    Mark,
    Sheet,
    Tally,
    stated_size,
    text_of,
    whole_number,
)
from anysize.data.annotated.shapes import MAX_COORDINATE, Outline, Shape, coordinates
from anysize.data.formats.coco_runs import joined_runs, read_runs
from anysize.geometry import Size
from anysize.io.digest import value_digest

NAME = "COCO"


def recognise(content: Any) -> bool:
    if not isinstance(content, dict) or not {"images", "annotations"} <= content.keys():
        return False
    first = content["annotations"][0] if isinstance(content["annotations"], list) and content["annotations"] else {}
    return not (isinstance(first, dict) and first.keys() & {"caption", "segments_info"} and "category_id" not in first)


def read(path: Path, content: dict[str, Any], tally: Tally) -> Document:
    categories = {text_of(entry["id"]): category_of(entry) for entry in content.get("categories") or []}
    sheets = sheets_by_id(path, content, tally)
    info = content["info"] if isinstance(content.get("info"), dict) else {}
    threshold = info.get("score_threshold")
    entries = [entry for entry in content["annotations"] if not _is_candidate(entry, threshold)]
    message = "Predicted candidates that were not counted, such as those below the threshold, are not labels: <n>."
    tally.add("note", message, path, len(content["annotations"]) - len(entries))
    for entry in entries:
        with tally.entry(path):
            key = text_of(entry.get("category_id", next(iter(categories)) if len(categories) == 1 else None))
            if (owner := sheets.get(text_of(entry["image_id"]))) is None:
                tally.add("warning", "Annotations of an image id that is not listed are left out: <n>.", path)
                continue
            if key not in categories:
                tally.add("warning", "Category ids that are used but not listed are named by number: <n>.", path)
                categories[key] = Category(key, whole_number(key))
            owner.marks.append(_mark(entry, categories[key], owner.size))
    marks = [mark for sheet in sheets.values() for mark in sheet.marks]
    if marks and all(mark.crowd for mark in marks):
        tally.add(
            "note", "Every object is flagged as a crowd, as some tools export masks: they are taken as objects.", path
        )
        for mark in marks:
            mark.crowd = False
    scored = bool(marks) and all(isinstance(entry, dict) and "score" in entry for entry in entries)
    is_ours = str(info.get("description")).endswith("predicted by anysize")
    if is_ours:
        _find_corrections(sheets, entries, info.get("unedited_images"))
    return Document(path, NAME, list(sheets.values()), tuple(categories.values()), predicted=scored or is_ours)


def _is_candidate(entry: Any, threshold: float | None) -> bool:
    """Whether an annotation is a prediction that was too doubtful to count."""
    if not isinstance(entry, dict):
        return False
    score = entry.get("score")
    is_below = threshold is not None and isinstance(score, int | float) and score < threshold
    return is_below or entry.get("counted") is False


def annotations_digest(file_name: str, entries: Iterable[Any], threshold: float | None = None) -> str:
    """A digest of one image's counted annotations. Their order, their ids and the image's folder do not matter."""
    total = 0
    for entry in entries:
        if not _is_candidate(entry, threshold):
            shape = entry.get("segmentation")
            points = [float(value) for value in np.ravel(entry.get("keypoints") or [])]
            runs = shape.get("counts") if isinstance(shape, dict) else shape or None
            total += int(value_digest(entry.get("category_id"), bool(entry.get("iscrowd")), runs, points), 16)
    return value_digest(re.split(r"[\\/]", text_of(file_name))[-1], total)


def _find_corrections(sheets: dict[str, Sheet], entries: list[Any], digests: list[str] | None) -> None:
    """Mark each image of a file from `predict` as unedited or corrected. Without digests, all count as unedited."""
    by_image = defaultdict(list)
    for entry in entries:
        with suppress(*MALFORMED):
            by_image[text_of(entry["image_id"])].append(entry)
    unedited = set(digests or ())
    for key, sheet in sheets.items():
        is_corrected = digests is not None and annotations_digest(sheet.name, by_image[key]) not in unedited
        sheet.origin = "corrected" if is_corrected else "predicted"


def sheets_by_id(path: Path, content: dict[str, Any], tally: Tally) -> dict[str, Sheet]:
    listed = []
    for entry in content["images"]:
        with tally.entry(path):
            name = text_of(entry.get("file_name") or entry.get("filename") or entry["coco_url"])
            listed.append(
                (text_of(entry["id"]), Sheet(name, size=stated_size(entry.get("height"), entry.get("width"))))
            )
    if content["images"] and not listed:
        raise ValueError("its images lack 'id' or 'file_name'")
    sheets: dict[str, Sheet] = {}
    for key, sheet in listed:
        if (first := sheets.setdefault(key, sheet)).name != sheet.name:
            raise ValueError(f"the images '{first.name}' and '{sheet.name}' share the id {key}")
    return sheets


def category_of(entry: dict[str, Any]) -> Category:
    key = text_of(entry["id"])
    names = tuple(map(text_of, entry.get("keypoints") or ()))
    return Category(
        text_of(entry.get("name") or key), whole_number(key), names, _skeleton(entry.get("skeleton"), names)
    )


def _skeleton(bones: Any, names: tuple[str, ...]) -> tuple[tuple[str, str], ...]:
    """COCO counts from 1, and some of its imitators from 0. A skeleton is only drawn, so a broken one is dropped."""
    with suppress(*MALFORMED):
        ends = [[names.index(end) + 1 if end in names else int(end) for end in bone] for bone in bones]
        first = 0 if any(0 in bone for bone in ends) else 1
        return tuple((names[start - first], names[end - first]) for start, end in ends)
    return ()


def _mark(entry: dict[str, Any], category: Category, size: Size | None) -> Mark:
    mark = Mark(category, _shape(entry.get("segmentation"), size), entry.get("iscrowd") in (1, "1", "true", "True"))
    with suppress(*MALFORMED):
        mark.area = area if 0 < (area := float(entry["area"])) < math.inf else None
    with suppress(*MALFORMED):
        mark.box = coordinates(entry["bbox"]).reshape(2, 2).cumsum(axis=0)
    if entry.get("keypoints"):
        values = np.array(entry["keypoints"], np.float64).ravel()
        mark.names = category.keypoints or tuple(str(index + 1) for index in range(len(values) // 3))
        if len(values) == 2 * len(mark.names):
            pairs = values.reshape(-1, 2)
            values = np.column_stack([pairs, 2 * pairs.any(axis=1)])
        mark.points = values.reshape(len(mark.names), 3)
        mark.points[~(np.abs(mark.points) <= MAX_COORDINATE).all(axis=1)] = 0
    return mark


def _shape(segmentation: Any, size: Size | None) -> Shape | None:
    if isinstance(segmentation, dict) and segmentation:
        return read_runs(segmentation, size)
    if not segmentation or segmentation == [[]]:
        return None
    if isinstance(segmentation[0], dict):
        return joined_runs([read_runs(part, size) for part in segmentation])
    # One polygon may come without the list round it: flat, or as pairs.
    single = not isinstance(segmentation[0], list) or all(
        len(part) == 2 and not isinstance(part[0], list) for part in segmentation
    )
    return Outline.of([coordinates(part) for part in ([segmentation] if single else segmentation)])
