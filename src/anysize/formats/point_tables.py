"""Home-made keypoint files: tables with a row for each object or each point, and JSON lists of records."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from anysize.errors import InputError
from anysize.formats.annotations import Annotation, AnnotationFile, Category, parse_category, parse_name
from anysize.formats.base import Match
from anysize.formats.drawn_objects import make_point
from anysize.formats.image_finder import path_parts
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
        records = [(path, list(content)) for path, content in index.claim_json(_RECORD_KEYS, _is_record_list)]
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
        objects = _read_table(rows, names, image_key, path) if is_table else _read_records(rows, names)
        images = list_images(objects)
        if image_key is not None:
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
        has_scores = _find_column(rows[0], ("score", "confidence", "likelihood")) is not None
        return AnnotationFile(path, self.title, images, is_predicted=has_scores and path != index.given)


def _is_from_predict(path: Path) -> bool:
    return path.name in ("objects.csv", "keypoints.csv") and path.with_name("predictions.json").is_file()


def _simplify(title: str) -> str:
    return re.sub(r"[\W_]", "", title.lower())


def _find_column(row: _Row, titles: Sequence[str], taken: str | None = None) -> str | None:
    known = {_simplify(key): key for key in row if key != taken}
    return next((known[title] for title in titles if title in known), None)


def _find_point_columns(titles: Sequence[str]) -> _Columns:
    columns: _Columns = defaultdict(dict)
    for title in titles if "axis-2" not in titles else ():
        matches = (pattern.fullmatch(_NAPARI.get(title, title)) for pattern in _POINT_COLUMNS)
        if (found := next(filter(None, matches), None)) and not _NOT_A_POINT.fullmatch(found["name"] or ""):
            columns[found["name"] or ""][found["axis"][0].lower()] = title
    return {name: axes for name, axes in columns.items() if {"x", "y"} <= axes.keys()}


def _has_point_columns(text: str) -> bool:
    lines = text.lstrip("\n").split("\n", _HEADER_ROWS)[:_HEADER_ROWS]
    rows = ([title.strip(' "') for title in re.split(r"[,;\t|]", line)] for line in lines)
    return bool(_MAKESENSE_ROW.match(lines[0])) or any(map(_find_point_columns, rows))


def _is_record_list(content: Any) -> bool:
    first = content[0] if isinstance(content, list) and content else None
    return isinstance(first, dict) and any(isinstance(first.get(key), list) for key in _RECORD_KEYS)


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


def _read_table(rows: list[_Row], images: list[str], image_key: str | None, path: Path) -> list[tuple[str, Annotation]]:
    columns = _find_point_columns(list(rows[0]))
    if len(columns) > 1:
        columns.pop("", None)
    points = np.array([[[parse_number(row[axes[a]]) for a in "xy"] for axes in columns.values()] for row in rows])
    flags = _convert_flags(
        np.array([[_parse_flag(row.get(axes.get("v", "\0"))) for axes in columns.values()] for row in rows])
    )
    if _are_boxes(rows, columns, points):
        cause = "this is a boxes-only table: its rows have boxes, but no masks or keypoints"
        raise InputError(cause, "Export the labels with polygons, masks or points.", path)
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


def _are_boxes(rows: list[_Row], columns: _Columns, points: np.ndarray) -> bool:
    """Whether the (rows, names, 2) points are two corners, or one with a width and a height that are no image's."""
    if len(columns) == 2 and all(name.isdecimal() for name in columns):
        return bool((points[:, 1] >= points[:, 0]).all())
    keys = _find_column(rows[0], ("w", "width")), _find_column(rows[0], ("h", "height"))
    if len(columns) > 1 or None in keys:
        return False
    sizes = np.array([[parse_number(row[key or ""]) for key in keys] for row in rows])
    return bool((points[:, 0] > sizes).any() or (sizes <= 1).all())


def _read_records(records: list[_Row], images: list[str]) -> list[tuple[str, Annotation]]:
    """A record has its points as (x, y) or (x, y, flag), and perhaps its flags in a list of their own."""
    key = next(key for key in _RECORD_KEYS if key in records[0])
    arrays = []
    for record in records:
        values = np.array(record.get(key) or np.zeros((0, 2)), np.float64)
        if values.ndim != 2 or values.shape[1] not in (2, 3):
            raise ValueError(f"'{key}' must be a list of [x, y] or [x, y, visibility]")
        flags = values[:, 2] if values.shape[1] == 3 else record.get(f"{key}_vis", np.full(len(values), np.nan))
        arrays.append(np.column_stack([values[:, :2], flags]))
    ends = np.cumsum([len(array) for array in arrays])[:-1]
    all_flags = np.split(_convert_flags(np.concatenate(arrays)[:, 2]), ends)
    objects = [make_landmarks(array[:, :2], flags=flags) for array, flags in zip(arrays, all_flags, strict=True)]
    return list(zip(images, objects, strict=True))
