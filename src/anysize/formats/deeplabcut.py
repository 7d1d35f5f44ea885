"""DeepLabCut's CollectedData CSV: one row for each image, under header rows that give animal, body part and axis."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import compress
from pathlib import Path

import numpy as np

from anysize.errors import InputError
from anysize.formats.annotations import MALFORMED, Annotation, AnnotationFile, Category, ImageAnnotations, parse_name
from anysize.formats.base import Format, Match
from anysize.formats.image_finder import path_parts
from anysize.formats.index import FileIndex
from anysize.formats.pose_exports import NO_ANIMAL, DeepLabCutExporter
from anysize.formats.shapes import MAX_COORDINATE
from anysize.io.text import read_yaml
from anysize.structures.keypoints import UNLABELLED, VISIBLE, Pair

_MAX_HEADER_ROWS = 20
_HEADER_TITLES = ("scorer", "individuals", "bodyparts", "coords")
_EMPTY_CELLS = {"", "nan", "na", "n/a", "#n/a", "none", "null", "-"}
_MERGED_FOLDER = "training-datasets"
"""Here DeepLabCut keeps a copy of all tables, as they were when a training set was last made."""


class DeepLabCut(Format):
    title = "DeepLabCut"
    exporter = DeepLabCutExporter

    def detect(self, index: FileIndex) -> Iterator[Match]:
        for path, rows in index.claim_tables(_is_deeplabcut):
            if index.settings.label_rules == 1 or path == index.given or not _is_from_a_model(path, rows):
                yield Match(index, path, rows)
        cause = "DeepLabCut's .h5 tables are not read, since their column names are pickled, and this one has no CSV"
        remedy = "Write one beside it: pandas.read_hdf('FILE.h5').to_csv('FILE.csv')."
        with_csv = {path.with_suffix("") for path in index.files([".csv"])}
        for path in index.files([".h5"]):
            if path.name.lower().startswith("collecteddata") and path.with_suffix("") not in with_csv:
                index.log.failures.append(InputError(cause, remedy, path))

    def read(self, match: Match) -> list[AnnotationFile]:
        index, path, rows = match.index, match.path, match.content
        titles = [next(filter(None, row), "").lower() for row in rows[:_MAX_HEADER_ROWS]]
        header = {title: titles.index(title) for title in _HEADER_TITLES if title in titles}
        if not {"bodyparts", "coords"} <= header.keys():
            raise ValueError("its first column must name the header rows bodyparts and coords")
        individuals, width = _find_columns(rows, header), len(rows[header["coords"]])
        skeleton = _read_skeleton(path)
        categories = {}
        for name, parts in individuals.items():
            category_name, category_id = (NO_ANIMAL, 2) if name == NO_ANIMAL else ("animal", 1)
            categories[name] = Category(category_name, category_id, tuple(parts), skeleton)
        columns = {
            name: [part[axis] for part in parts.values() for axis in "xy"] for name, parts in individuals.items()
        }
        first_column = min(map(min, columns.values()))
        images = []
        for row in rows[max(header.values()) + 1 :]:
            name = "/".join(filter(None, row[:first_column]))
            if not name or row[0].lower() in header:
                continue
            if any(row[width:]):
                raise ValueError(f"the row of '{name}' has more cells than the header")
            cells, annotations = row + [""] * (width - len(row)), []
            for individual, category in categories.items():
                values = [_parse_coordinate(cells[column], name, path) for column in columns[individual]]
                positions = np.reshape(values, (-1, 2))
                is_labelled = np.isfinite(positions).all(axis=1)
                if is_labelled.any():  # An animal without any point is not in the image.
                    points = np.column_stack([positions, np.where(is_labelled, VISIBLE, UNLABELLED)])
                    annotation = Annotation(category, point_names=category.keypoints, points=points)
                    if index.settings.label_rules > 1:  # In DeepLabCut, a hidden part is skipped.
                        annotation.absent_points = tuple(compress(category.keypoints, np.isnan(positions).all(axis=1)))
                    annotations.append(annotation)
            images.append(ImageAnnotations(name, annotations, is_unlabelled=not annotations))
        if index.settings.label_rules > 1 and _MERGED_FOLDER in path.parts[len(index.root.parts) :]:
            videos = index.compute_once(_list_labelled_videos)
            others = [image for image in images if tuple(path_parts(image.name)[-2:-1]) not in videos]
            if images and not others:
                return []
            images = others
        return [AnnotationFile(path, self.title, images, tuple(categories.values()))]


def _list_labelled_videos(index: FileIndex) -> set[tuple[str, ...]]:
    """Return the folders that have a table of their own, which is newer than a merged one."""
    tables = (path for path in index.files([".csv"]) if path.name.lower().startswith("collecteddata"))
    return {path.parts[-2:-1] for path in tables if _MERGED_FOLDER not in path.parts[len(index.root.parts) :]}


def _is_from_a_model(path: Path, rows: list[list[str]]) -> bool:
    """Whether the table's name or its scorer is one that DeepLabCut gives to predictions."""
    scorers = [cell for row in rows[:1] if row[:1] == ["scorer"] for cell in row[1:] if cell]
    has_model_as_scorer = bool(scorers) and bool(re.match(r"(DLC|DeepCut)_\w+shuffle", scorers[0]))
    name = path.name.lower()
    return name.startswith("machinelabels") or (has_model_as_scorer and not name.startswith("collecteddata"))


def _is_deeplabcut(text: str) -> bool:
    """A likelihood column shows that the table contains DeepLabCut's predictions, and not labels."""
    words = set(re.findall(r"\w+", text.lower()))
    return {"bodyparts", "coords"} <= words and "likelihood" not in words


def _find_columns(rows: list[list[str]], header: dict[str, int]) -> dict[str, dict[str, dict[str, int]]]:
    """Return the column indices as `columns[individual][body_part][axis]`."""
    axes = [cell.lower() for cell in rows[header["coords"]]]
    parts = _repeat_merged_cells(rows[header["bodyparts"]], len(axes))
    individuals = _repeat_merged_cells(rows[header["individuals"]] if "individuals" in header else [], len(axes))
    columns: dict[str, dict[str, dict[str, int]]] = defaultdict(lambda: defaultdict(dict))
    for column, axis in enumerate(axes):
        if axis in ("x", "y") and columns[individuals[column]][parts[column]].setdefault(axis, column) != column:
            raise ValueError(f"'{parts[column]}' has two {axis} columns")
    if incomplete := [name for by_part in columns.values() for name, by_axis in by_part.items() if len(by_axis) < 2]:
        raise ValueError(f"'{incomplete[0]}' needs both an x and a y column")
    return columns


def _repeat_merged_cells(row: list[str], length: int) -> list[str]:
    """Fill the empty cells of a header row from the left, since a spreadsheet leaves merged cells empty."""
    cells = [*map(parse_name, row), *[""] * (length - len(row))]
    for column in range(1, length):
        cells[column] = cells[column] or cells[column - 1]
    return cells


def _parse_coordinate(cell: str, image: str, path: Path) -> float:
    if cell.lower() in _EMPTY_CELLS:
        return math.nan
    with suppress(ValueError):
        if abs(value := float(cell.replace(",", ".").replace("\u2212", "-"))) <= MAX_COORDINATE:
            return value
    remedy = "Write it as a plain number such as 1234.5, or leave the cell empty."
    raise InputError(f"'{cell:.40}' in the row of '{image}' is not a coordinate", remedy, path)


def _read_skeleton(path: Path) -> tuple[Pair, ...]:
    """Read the skeleton from the project's config.yaml, two folders up. It is only drawn, so it may be missing."""
    for folder in path.parents[:3]:
        with suppress(InputError, *MALFORMED):
            edges = read_yaml(folder / "config.yaml")["skeleton"]
            return tuple((parse_name(start), parse_name(end)) for start, end in edges)
    return ()
