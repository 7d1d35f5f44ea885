"""DeepLabCut's CollectedData CSV: a row an image, under header rows that name each column's animal, part and axis."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from anysize.data.annotated.documents import MALFORMED, Category, Document, Mark, Sheet, text_of
from anysize.data.annotated.shapes import MAX_COORDINATE
from anysize.errors import InputError
from anysize.io.text import read_yaml
from anysize.structures.point_names import Pair

NAME = "DeepLabCut"

_HEADER_ROWS = 20
_EMPTY = {"", "nan", "na", "n/a", "#n/a", "none", "null", "-"}
_UNIQUE = "single"
"""The individual that owns the points which belong to no animal."""


def recognise(start: str) -> bool:
    """From the start of a file's text. A likelihood column marks the tool's own predictions."""
    words = set(re.findall(r"\w+", start.lower()))
    return {"bodyparts", "coords"} <= words and "likelihood" not in words


def unread_tables(files: Sequence[Path]) -> list[InputError]:
    """An error for each .h5 table that has no CSV beside it."""
    cause = "DeepLabCut's .h5 tables are not read, since their column names are pickled, and this one has no CSV"
    remedy = "Write one beside it: pandas.read_hdf('FILE.h5').to_csv('FILE.csv')."
    tables = [path for path in files if path.name.lower().startswith("collecteddata")]
    written = {path.with_suffix("") for path in tables if path.suffix.lower() == ".csv"}
    unread = (path for path in tables if path.suffix.lower() == ".h5" and path.with_suffix("") not in written)
    return [InputError(cause, remedy, path) for path in unread]


def read(path: Path, rows: list[list[str]]) -> Document:
    header = _header(rows)
    if not {"bodyparts", "coords"} <= header.keys():
        raise ValueError("its first column must name the header rows bodyparts and coords")
    axes = [cell.lower() for cell in rows[header["coords"]]]
    parts = _filled(rows[header["bodyparts"]], len(axes))
    owners = _filled(rows[header["individuals"]], len(axes)) if "individuals" in header else [""] * len(axes)
    columns: dict[str, dict[str, dict[str, int]]] = defaultdict(lambda: defaultdict(dict))
    for index, axis in enumerate(axes):
        if axis in ("x", "y") and columns[owners[index]][parts[index]].setdefault(axis, index) != index:
            raise ValueError(f"'{parts[index]}' has two {axis} columns")
    for name in (name for own in columns.values() for name, part in own.items() if len(part) < 2):
        raise ValueError(f"'{name}' needs both an x and a y column")
    bones = _skeleton(path)
    categories = {
        owner: Category(*((_UNIQUE, 2) if owner == _UNIQUE else ("animal", 1)), tuple(own), bones)
        for owner, own in columns.items()
    }
    places = {owner: [part[axis] for part in own.values() for axis in "xy"] for owner, own in columns.items()}
    first = min(min(own) for own in places.values())
    sheets = []
    for row in rows[max(header.values()) + 1 :]:
        name = "/".join(filter(None, row[:first]))
        if not name or row[0].lower() in header:
            continue
        if any(row[len(axes) :]):
            raise ValueError(f"the row of '{name}' has more cells than the header")
        cells = row + [""] * (len(axes) - len(row))
        marks = [
            _mark(categories[owner], [_number(cells[index], name, path) for index in own])
            for owner, own in places.items()
        ]
        # An animal without any point is not in the picture.
        seen = [mark for mark in marks if mark.points is not None and mark.points[:, 2].any()]
        sheets.append(Sheet(name, seen, pending=not seen))
    return Document(path, NAME, sheets, tuple(categories.values()))


def _header(rows: list[list[str]]) -> dict[str, int]:
    titles = [(next(filter(None, row), "").lower(), index) for index, row in enumerate(rows[:_HEADER_ROWS])]
    return {title: index for title, index in titles[::-1] if title in ("scorer", "individuals", "bodyparts", "coords")}


def _filled(row: list[str], length: int) -> list[str]:
    """A header row with its merged cells, which a spreadsheet leaves empty, repeated."""
    cells = [*map(text_of, row), *[""] * (length - len(row))]
    for index in range(1, length):
        cells[index] = cells[index] or cells[index - 1]
    return cells


def _number(cell: str, image: str, path: Path) -> float:
    if cell.lower() in _EMPTY:
        return math.nan
    with suppress(ValueError):
        if abs(value := float(cell.replace(",", ".").replace("\u2212", "-"))) <= MAX_COORDINATE:
            return value
    remedy = "Write it as a plain number such as 1234.5, or leave the cell empty."
    raise InputError(f"'{cell:.40}' in the row of '{image}' is not a coordinate", remedy, path)


def _mark(category: Category, values: list[float]) -> Mark:
    positions = np.reshape(values, (-1, 2))
    points = np.column_stack([positions, 2 * np.isfinite(positions).all(axis=1)])
    return Mark(category, names=category.keypoints, points=points)


def _skeleton(path: Path) -> tuple[Pair, ...]:
    """From the project's config.yaml, which lies above labeled-data/VIDEO/. It is only drawn, so it may be missing."""
    for folder in path.parents[:3]:
        with suppress(InputError, *MALFORMED):
            return tuple((text_of(start), text_of(end)) for start, end in read_yaml(folder / "config.yaml")["skeleton"])
    return ()
