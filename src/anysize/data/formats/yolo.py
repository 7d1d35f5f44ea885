"""YOLO's labels for segmentation and pose: a text file an image, a row an object, coordinates from 0 to 1."""

import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from anysize.data.annotated.documents import Category, Document, Mark, Sheet, Tally
from anysize.data.annotated.finder import Finder
from anysize.data.annotated.naming import split_in
from anysize.data.annotated.shapes import Outline
from anysize.data.formats.yolo_description import NAME_LISTS, Description
from anysize.data.unusable import in_split
from anysize.errors import InputError
from anysize.io.text import read_text

NAME = "YOLO"

_BOX = 5
_FURTHEST = 2
"""Coordinates may lie a little outside the image. Beyond this they are pixels, or not coordinates."""
_SAMPLED_FILES = 50


def read(root: Path, texts: Sequence[Path], description: Description, finder: Finder, tally: Tally) -> list[Document]:
    """A document for each of the text files that is named as an image is; none if they are not YOLO's."""
    texts = [path for path in texts if finder.holders(f"{path.stem}.*") or "labels" in map(str.lower, path.parts[-3:])]
    texts = [path for path in texts if path not in description.files and path.name.lower() not in NAME_LISTS]
    if not description.names and not any(map(_holds_rows, texts[:: len(texts) // _SAMPLED_FILES + 1])):
        return []
    tables = {}
    for path in texts:
        try:
            tables[path] = _rows(path)
        except InputError as error:
            splits = {description.split_of(image) for image in finder.holders(f"{path.stem}.*")}
            tally.fail(in_split(error, split) if len(splits) == 1 and (split := splits.pop()) else error)
    pose = description.pose or _pose_of([row for rows in tables.values() for row in rows])
    if pose and not description.pose:
        tally.add("note", f"The rows are read as a box and {pose[0]} keypoints; kpt_shape in a data.yaml settles that.")
    categories = {index: description.category(index, pose) for index in description.names}
    declared = tuple(categories.values())
    documents = []
    for path, rows in tables.items():
        inner = path.parts[len(root.parts) : -1]
        name = "/".join([*("images" if part.lower() == "labels" else part for part in inner), f"{path.stem}.*"])
        sheet = Sheet(name, relative=True, split=split_in(inner))
        for row in rows:
            with tally.entry(path):
                if (index := int(row[0])) not in categories:
                    categories[index] = description.category(index, pose)
                    tally.add("warning", "Class numbers without a name: <n>.", path, bool(declared))
                sheet.marks.append(_mark(row, categories[index], pose))
        documents.append(Document(path, NAME, [sheet], declared))
        finder.locate(documents[-1])
    documents = _in_splits([*documents, *_backgrounds(documents, finder, tally)], description, tally)
    present = {document.sheets[0].split or "train" for document in documents}
    for name, path in description.missing.items():
        if name not in present:
            cause, remedy = "the YAML file names it, and it does not exist", "Restore it, or correct the YAML file."
            tally.fail(in_split(InputError(cause, remedy, path), name))
    return documents


def _holds_rows(path: Path) -> bool:
    with suppress(InputError):
        return any(len(row) >= _BOX for row in _rows(path))
    return False


def _rows(path: Path) -> list[np.ndarray]:
    rows = []
    for number, line in enumerate(read_text(path).splitlines(), 1):
        line = line.partition("#")[0].replace('"', "").strip(" \t;,\x1a")
        decimal_commas = "." not in line and re.search(r"[\s;]", line) and not re.search(r",\s", line)
        cells = re.split(r"[\s;,]+", line.replace(",", ".") if decimal_commas else line)
        try:
            rows += [np.array(cells, np.float64)] if line else []
            if line and not (rows[-1][0] >= 0 and rows[-1][0].is_integer() and rows[-1][0] < 1 << 31):
                raise ValueError("no class")
        except ValueError as error:
            cause = f"line {number} is not a class number followed by coordinates"
            raise InputError(cause, "Mend the line, or export the labels again.", path) from error
    return rows


def _pose_of(rows: Sequence[np.ndarray]) -> tuple[int, int] | None:
    """Without kpt_shape, points are told from polygons by the flag that follows each, or by lying in their box."""
    if len({len(row) for row in rows}) != 1 or len(rows[0]) <= _BOX:
        return None
    table, numbers = np.array(rows), len(rows[0]) - _BOX
    if numbers % 3 == 0 and np.isin(table[:, _BOX + 2 :: 3], (0, 1, 2)).all():
        return numbers // 3, 3
    # Four corners are a rectangle or an oriented box.
    if numbers % 2 or numbers <= 4:
        return None
    points, centres, sides = table[:, _BOX:].reshape(len(rows), -1, 2), table[:, None, 1:3], table[:, None, 3:_BOX]
    inside = (np.abs(points - centres) <= 0.55 * sides).all(axis=2) | ~points.any(axis=2)
    # A polygon's second corner lies by its first, and read as a size it gives a box far too large for the rest.
    snug = np.ptp(points, axis=1).max(axis=1) >= 0.5 * sides[:, 0].max(axis=1)
    apart = np.abs(centres - sides).max(axis=(1, 2)) > 0.1
    return (numbers // 2, 2) if len(rows) > 3 and inside.mean() >= 0.95 and (snug & apart).mean() >= 0.5 else None


def _mark(row: np.ndarray, category: Category, pose: tuple[int, int] | None) -> Mark:
    if not (np.abs(row[1:]) <= _FURTHEST).all():
        raise ValueError("coordinates must run from 0 to 1")
    if pose is None and len(row) > _BOX + 1:
        return Mark(category, Outline.of([row[1:].reshape(-1, 2)]))
    centre, sides = row[1:_BOX].reshape(2, 2)
    mark = Mark(category, box=np.array([centre - sides / 2, centre + sides / 2]))
    if pose is None or len(row) == _BOX:
        return mark
    points = row[_BOX:].reshape(pose)
    if pose[1] == 2:
        points = np.column_stack([points, 2 * ((points >= 0).all(axis=1) & points.any(axis=1))])
    return replace(mark, names=category.keypoints, points=points)


def _backgrounds(documents: Sequence[Document], finder: Finder, tally: Tally) -> list[Document]:
    """YOLO needs no file for an image without objects. One whose file is damaged is not such an image."""
    labelled = {document.sheets[0].image for document in documents}
    folders = {image.parent for image in labelled if image}
    damaged = {Path(error.path).stem for error in tally.failures if error.path}
    bare = [
        path for path in finder.images if path.parent in folders and path not in labelled and path.stem not in damaged
    ]
    for path in bare:
        tally.add("note", "Images without a label file are taken to hold no objects, as in YOLO: <n>.", path)
    return [Document(path, NAME, [Sheet(path.name, image=path)]) for path in bare]


def _in_splits(documents: list[Document], description: Description, tally: Tally) -> list[Document]:
    images = [document.sheets[0].image for document in documents]
    splits = [description.split_of(image) if image else None for image in images]
    if not any(splits):
        return documents
    kept = []
    for document, split in zip(documents, splits, strict=True):
        (sheet,) = document.sheets
        if split or not sheet.image or (sheet.split and sheet.split not in description.splits):
            sheet.split = split or sheet.split
            kept.append(document)
        else:
            tally.add("note", "Images that the YAML file puts in no split are left out: <n>.", sheet.image)
    return kept
