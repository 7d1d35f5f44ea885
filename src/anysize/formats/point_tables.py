"""Home-made keypoint files: tables with a row for each object or each point, and JSON lists of records."""

import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from anysize.errors import InputError
from anysize.formats.annotations import (
    MALFORMED,
    Annotation,
    AnnotationFile,
    BoxesOnlyError,
    Category,
    ImageAnnotations,
    parse_category,
    parse_name,
    parse_size,
)
from anysize.formats.base import Match
from anysize.formats.drawn_objects import make_point
from anysize.formats.image_finder import find_split, path_parts
from anysize.formats.index import FileIndex
from anysize.formats.landmarks import UncheckedPoints, list_images, make_landmarks, parse_number
from anysize.formats.xml_files import label_named_image
from anysize.io.open import open_source
from anysize.structures.keypoints import UNLABELLED, VISIBLE

_AXIS = r"(?P<axis>x|y|v|vis|visible|visibility)"
_POINT_COLUMNS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        rf"{_AXIS}(?:[ _.-]?(?P<name>\d+))?",
        rf"(?P<name>.+?)(?:[ _.-]|(?<=\d)|(?-i:(?<=[a-z])(?=[XY]))){_AXIS}",
        rf"{_AXIS}[ _.-](?P<name>.+)",
    )
]
_NOT_A_POINT = re.compile(
    r"(.*[ _.-])?(b?box|rect|roi|min|max|size|scale|offset|origin|shift|tile|crop|res|resolution|spacing|stage)\d?",
    re.IGNORECASE,
)
_NAPARI = {"axis-0": "y", "axis-1": "x"}
_MAKESENSE = ["label", "x", "y", "image", "image_width", "image_height"]
_MAKESENSE_ROW = re.compile(r"[^,\n]*(,-?[\d.]+){2},[^,\n]+\.[A-Za-z]{3,4}(,\d+){2}$")
_IMAGE_COLUMN = re.compile(r"(image|img|file|frame|photo|picture|specimen)?(name|path|paths|file|filename|id)?|label")
_NAME_COLUMNS = ("name", "keypoint", "landmark", "bodypart", "part", "joint", "node", "point", "label", "labelname")
_CLASS_COLUMNS = ("class", "classname", "category", "type", "counter")
_OBJECT_COLUMNS = ("object", "objectid", "instance", "instanceid", "individual", "animal", "track", "trackid")
_PLANE_COLUMNS = ("z", "slice", "frame", "t")
_RECORD_KEYS = ("joints", "keypoints", "landmarks", "joint_self")
_MEASUREMENT = re.compile(r"(areashape)?(area|perim(eter)?|eccentricity|solidity|feret|m(aj|in)or(axis(length)?)?)")
_CORNER = re.compile(r"\d+|tl|br|(top|upper)left|(bottom|lower)right")
_SIDES = (("w", "width"), ("h", "height"))
_SCORE = re.compile(r".*(score|conf|confidence|likelihood|probability)\d*")
_PREDICTED = re.compile(r"(?i)(?<![a-z])(preds?|predict(ed|ions?)|submission)(?![a-z])")
_HEADER_ROWS = 10
_ROWS_TO_TRY = 50

_Columns = dict[str, dict[str, str]]
"""The title of the column for each point name and each of `x`, `y` and `v`."""
_Row = dict[str, Any]


class PointTable(UncheckedPoints):
    title = "Points"

    def find_files(self, index: FileIndex) -> list[Match]:
        # The index empties what it has parsed when the next file is asked for, so the rows are copied.
        tables = [(path, list(filter(any, rows))) for path, rows in index.claim_tables(_has_point_columns)]
        found = index.claim_json(_RECORD_KEYS, lambda content: bool(_list_records(content)))
        records = [(path, _list_records(content)) for path, content in found]
        # `predict` writes its tables beside predictions.json, and corrections are read from that.
        tables = [entry for entry in tables if entry[0] == index.given or not _is_from_predict(entry[0])]
        return [Match(index, path, content) for path, content in tables + records if content]

    def read_file(self, match: Match) -> AnnotationFile:
        index, path, content = match.index, match.path, match.content
        is_table = isinstance(content[0], list)
        rows = _name_cells(content) if is_table else content
        if not rows:
            raise InputError("the table has a header, but no rows", "Label some images, and save it again.", path)
        image_key = _find_image_column(rows, index)
        names = [parse_name(row[image_key]) if image_key is not None else "" for row in rows]
        # ImageJ adds the name of the ROI, as in `a.tif:0012-0034`.
        names = [re.sub(r"(\.[A-Za-z]{3,4}):.*", r"\1", name) for name in names]
        objects = _read_table(rows, names, image_key, match) if is_table else _read_records(rows, names, match)
        images = list_images(objects)
        if image_key is not None:
            _read_image_columns(rows, names, images)
            index.locate(images, path)
        else:
            images = [label_named_image(match, images[0].annotations)]
            if images[0].path is None:
                cause = "it has x and y coordinates, but neither its name nor any column names an image that is found"
                raise InputError(cause, "Add a column `image` with the names of the image files.", path)
        # ImageJ leaves the title of its row numbers empty, and measures in the image's unit.
        is_from_imagej = is_table and not content[0][0] and {"X", "Y"} <= set(content[0])
        first = next((image.path for image in images if image.path), None)
        if is_from_imagej and first and not index.settings.point_axes and open_source(first).spacing:
            cause = f"ImageJ measures in the unit of the image, and {first.name} is calibrated"
            remedy = "Save the points as a ROI set. If they are in pixels, add --set data.point_axes=xy."
            raise InputError(cause, remedy, path)
        has_scores = any(_SCORE.fullmatch(_simplify(key)) for key in rows[0]) or bool(_PREDICTED.search(path.stem))
        return AnnotationFile(path, self.title, images, is_predicted=has_scores and path != index.given)


def _is_from_predict(path: Path) -> bool:
    companions = (path.with_name(name) for name in ("predictions.json", "summary.csv"))
    return path.name in ("objects.csv", "keypoints.csv") and any(map(Path.is_file, companions))


def _simplify(title: str) -> str:
    return re.sub(r"[\W_]", "", title.lower())


def _find_column(row: _Row, titles: Sequence[str], taken: str | None = None) -> str | None:
    known = {_simplify(key): key for key in row if key != taken}
    return next((known[title] for title in titles if title in known), None)


def _find_point_columns(titles: Sequence[str]) -> _Columns:
    return {name: axes for name, axes in _group_columns(titles).items() if {"x", "y"} <= axes.keys()}


def _group_columns(titles: Sequence[str]) -> _Columns:
    columns: _Columns = defaultdict(dict)
    for title in titles if "axis-2" not in titles else ():
        matches = (pattern.fullmatch(_NAPARI.get(title, title)) for pattern in _POINT_COLUMNS)
        if (found := next(filter(None, matches), None)) and not _NOT_A_POINT.fullmatch(found["name"] or ""):
            columns[found["name"] or ""][found["axis"][0].lower()] = title
    return columns


def _has_point_columns(text: str) -> bool:
    lines = text.lstrip("\n").split("\n", _HEADER_ROWS)[:_HEADER_ROWS]
    if {"bodyparts", "coords"} <= set(re.findall(r"\w+", text.lower())):
        return False  # The table is DeepLabCut's.
    rows = ([title.strip(' "') for title in re.split(r"[,;\t|]", line)] for line in lines)
    return bool(_MAKESENSE_ROW.match(lines[0])) or any(map(_find_point_columns, rows))


def _list_records(content: Any) -> list[Any]:
    """Return the records of a list, of a list under a key such as `root`, or of a mapping from images to records."""
    if isinstance(content, dict):
        # The file of one image has the points of one object, or a list of such objects.
        for key in content.keys() & _RECORD_KEYS:
            with suppress(*MALFORMED):
                points = np.array(content[key], np.float64)
                if points.ndim in (2, 3) and points.shape[-1] in (2, 3):
                    return [content | {key: entry} for entry in points.reshape(-1, *points.shape[-2:]).tolist()]
        lists = [content[key] for key in ("root", "data", "annotations") if isinstance(content.get(key), list)]
        by_image = ({"image": name, **record} for name, record in content.items() if isinstance(record, dict))
        content = lists[0] if lists else [record for record in by_image if "." in str(record["image"])]
    first = content[0] if isinstance(content, list) and content else None
    has_points = isinstance(first, dict) and any(isinstance(first.get(key), list | dict) for key in _RECORD_KEYS)
    return list(content) if has_points else []


def _read_image_columns(rows: list[_Row], names: list[str], images: list[ImageAnnotations]) -> None:
    """Give the images the split and the size that their rows state."""
    split_key = _find_column(rows[0], ("split", "set", "subset", "partition"))
    starts = ("image", "img", "")
    size_keys = [_find_column(rows[0], [start + side for start in starts]) for side in ("height", "width")]
    stated: dict[str, list[_Row]] = defaultdict(list)
    for name, row in zip(names, rows, strict=True):
        stated[name].append(row)
    for image in images:
        image.split = find_split([str(stated[image.name][0].get(split_key or "\0", ""))])
        if "isValidation" in rows[0]:  # MPII
            image.split = "val" if _parse_flag(stated[image.name][0]["isValidation"]) > 0 else "train"
        sizes = {parse_size(*(row.get(key or "\0") for key in size_keys)) for row in stated[image.name]}
        # A width and a height that do not enclose the points are those of a box.
        points = (entry.points[:, 1::-1] for entry in image.annotations if entry.points is not None)
        if len(sizes) == 1 and (size := sizes.pop()) and all((entry <= size).all() for entry in points):
            image.size = size


def _name_cells(table: list[list[str]]) -> list[_Row]:
    """Return each row by the titles of the columns. makesense.ai writes no titles."""
    if _MAKESENSE_ROW.match(",".join(table[0])):
        table = [_MAKESENSE, *table]
    header, *rows = table[next(number for number, row in enumerate(table) if _find_point_columns(row)) :]
    if any(any(row[len(header) :]) for row in rows):
        raise ValueError("a row has more cells than the header")
    return [dict(zip(header, row + [""] * len(header), strict=False)) for row in rows if row != header]


def _find_image_column(rows: list[_Row], index: FileIndex) -> str | None:
    """Return the column that names the most images. Numbers count only under a title such as `image_id`."""
    ratings = {}
    for key in rows[0]:
        has_title = bool(_simplify(key)) and bool(_IMAGE_COLUMN.fullmatch(_simplify(key)))
        if isinstance(rows[0][key], list | dict):
            continue
        cells = [str(row.get(key)) for row in rows[:: max(len(rows) // _ROWS_TO_TRY, 1)]]
        names = [path_parts(cell)[-1] for cell in cells if has_title or re.search(r"[A-Za-z]", cell)]
        with_suffix = sum(bool(re.search(r"(?i)\.(jpe?g|png|tiff?|bmp)$", name)) for name in names)
        found = sum(bool(index.finder.find(name) or index.finder.parent_finder.find(name)) for name in names)
        # An `id` may number the points of one image, and so match a few images by chance.
        if with_suffix or (found and (_simplify(key) != "id" or len(_find_point_columns(list(rows[0]))) > 1)):
            ratings[key] = found, with_suffix, _simplify(key) != "id"
    return max(ratings, key=ratings.__getitem__, default=None)


def _convert_flags(flags: np.ndarray) -> np.ndarray:
    """Return COCO's flags. Where no flag is 2, a 1 means visible. A missing flag means visible too."""
    visible = VISIBLE if (flags == VISIBLE).any() else 1
    return np.where(np.isnan(flags) | (flags >= visible), VISIBLE, np.where(flags > 0, flags, UNLABELLED))


def _parse_flag(cell: Any) -> float:
    return parse_number({"true": 1, "yes": 1, "false": 0, "no": 0}.get(str(cell).lower(), cell))


def _read_table(
    rows: list[_Row], images: list[str], image_key: str | None, match: Match
) -> list[tuple[str, Annotation]]:
    path, columns = match.path, _find_point_columns(list(rows[0]))
    for name, axes in _group_columns(list(rows[0])).items():
        # R calls its column of row numbers X.
        if name and name not in columns and (title := axes.get("x") or axes.get("y")):
            message = f"The column '{title}' is not read, because a point needs both an x and a y column."
            match.index.log.add("warning", message, path)
    if len(columns) > 1:
        columns.pop("", None)
    points = np.array([[[parse_number(row[axes[a]]) for a in "xy"] for axes in columns.values()] for row in rows])
    flags = _convert_flags(
        np.array([[_parse_flag(row.get(axes.get("v", "\0"))) for axes in columns.values()] for row in rows])
    )
    if _are_boxes(rows, columns, points):
        cause = "this is a boxes-only table: its rows have boxes, but no masks or keypoints"
        raise BoxesOnlyError(cause, "Export the labels with polygons, masks or points.", path)
    if (title := _find_measurement(rows)) and not match.index.settings.format:
        cause = f"its column '{title}' suggests that it has measurements of objects, and not labelled points"
        raise InputError(cause, "To train on its positions as keypoints, add --set data.format=points.", path)
    for key in filter(None, (_find_column(rows[0], [title], image_key) for title in _PLANE_COLUMNS)):
        if len({(image, row[key]) for image, row in zip(images, rows, strict=True)}) > len(set(images)):
            cause = f"its column '{key}' puts points on several planes, and tables are read only for single images"
            raise InputError(cause, "Save the points as an ImageJ ROI set, or save each plane as an image.", path)
    if len(columns) > 1:
        objects = [make_landmarks(row, list(columns), row_flags) for row, row_flags in zip(points, flags, strict=True)]
        return list(zip(images, objects, strict=True))
    name_key = _find_column(rows[0], _NAME_COLUMNS + _CLASS_COLUMNS, image_key)
    names = [parse_category(next(iter(columns)) if name_key is None else row[name_key]) for row in rows]
    spellings: dict[str, Category] = {}
    names = [spellings.setdefault(name.name.casefold(), name) if len(name.name) > 2 else name for name in names]
    object_key = _find_column(rows[0], _OBJECT_COLUMNS, image_key) if name_key is not None else None
    groups = defaultdict(list)
    for number, row in enumerate(rows):
        groups[images[number], row[object_key] if object_key and row[object_key] else number].append(number)
    found = []
    for (image, group), members in groups.items():
        entry = make_landmarks(points[members], [names[number].name for number in members], flags[members, 0])
        if isinstance(group, int) and entry.points is not None:
            entry = make_point(names[group], entry.points[0, :2], int(entry.points[0, 2]))
        found.append((image, entry))
    return found


def _find_measurement(rows: list[_Row]) -> str | None:
    """Return a column that describes the extent of objects. ImageJ gives points an area of 0."""
    for key in filter(lambda key: _MEASUREMENT.fullmatch(_simplify(key)), rows[0]):
        with suppress(ValueError):
            if all(parse_number(row[key]) > 0 for row in rows[:_ROWS_TO_TRY]):
                return key
    return None


def _are_boxes(rows: list[_Row], columns: _Columns, points: np.ndarray) -> bool:
    """Whether the (rows, names, 2) points are two corners, or one with a width and a height that are no image's."""
    if len(columns) == 2 and all(_CORNER.fullmatch(_simplify(name)) for name in columns):
        return bool((points[:, 1] < points[:, 0]).any(axis=1).mean() <= 0.02)
    keys = [
        _find_column(rows[0], [start + side for start in ("bbox", "box", "") for side in sides]) for sides in _SIDES
    ]
    if len(columns) > 1 or None in keys:
        return False
    sizes = np.array([[parse_number(row[key or ""]) for key in keys] for row in rows])
    return bool((points[:, 0] > sizes).any(axis=1).mean() > 0.1 or (sizes <= 1).all())


def _list_record_points(points: Any, width: int) -> dict[str, list[Any]]:
    """Return [x, y] or [x, y, flag] by name. A flat list has `width` numbers for each point."""
    if _is_flat(points):
        points = np.reshape(points, (-1, width)).tolist()
    named = {}
    for key, point in points.items() if isinstance(points, dict) else enumerate(points, 1):
        name, values = key, point or [None, None]
        if isinstance(point, dict) and point:
            name = key if isinstance(points, dict) else point.get(_find_column(point, _NAME_COLUMNS), key)
            values = [point["x"], point["y"], point.get(_find_column(point, ("v", "vis", "visible", "visibility")))]
        if not isinstance(values, list) or len(values) not in (2, 3) or parse_name(name) in named:
            raise ValueError("each point must be [x, y] or [x, y, visibility], and no name may repeat in a record")
        named[parse_name(name)] = values
    return named


def _is_flat(points: Any) -> bool:
    return isinstance(points, list) and bool(points) and isinstance(points[0], int | float)


def _read_records(records: list[_Row], images: list[str], match: Match) -> list[tuple[str, Annotation]]:
    """A record has its points in a list or by name, and perhaps its flags in a second list."""
    key = next(key for key in _RECORD_KEYS if key in records[0])
    flat = [record[key] for record in records if _is_flat(record.get(key))]
    has_flags = all(len(values) % 3 == 0 and all(-1 <= flag <= 2 for flag in values[2::3]) for values in flat)
    named = [_list_record_points(record.get(key) or [], 3 if has_flags else 2) for record in records]
    arrays = []
    for record, points in zip(records, named, strict=True):
        rows = [[parse_number(x), parse_number(y), _parse_flag([*rest, None][0])] for x, y, *rest in points.values()]
        arrays.append(np.reshape(rows, (-1, 3)))
        if rows and f"{key}_vis" in record:
            arrays[-1][:, 2] = np.reshape(record[f"{key}_vis"], (len(rows), -1))[:, 0]
    flags = np.concatenate(arrays)[:, 2]
    if not np.isin(flags[~np.isnan(flags)], (-1, 0, 1, 2)).all():
        message = "The third number of each point is no visibility flag, and is not used. If it is a model's score"
        match.index.log.add("warning", f"{message}, these points are predictions and not labels.", match.path)
        flags[:] = np.nan
    lists = (record[key] for record in records if isinstance(record.get(key), list) and record[key])
    if len(lengths := {len(points) for points in lists if not isinstance(points[0], dict)}) > 1:
        message = (
            f"The lists of points have {min(lengths)} to {max(lengths)} entries, and each place in them is read as"
        )
        match.index.log.add("warning", f"{message} one keypoint. Write [-1, -1] for a missing point.", match.path)
    all_flags = np.split(_convert_flags(flags), np.cumsum([len(array) for array in arrays])[:-1])
    objects = []
    for image, points, array, object_flags in zip(images, named, arrays, all_flags, strict=True):
        names = list(points)
        order = np.argsort(list(map(int, names))) if all(map(str.isdecimal, names)) else np.arange(len(names))
        order = order.astype(int)
        objects.append((image, make_landmarks(array[order, :2], [names[at] for at in order], object_flags[order])))
    return objects
