"""Predictions that a person has corrected, as labels beside those of any other format."""

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from anysize.data.annotated.documents import IGNORED, Category, Document, Mark, Sheet, Tally
from anysize.data.annotated.mask_runs import Regions, read_regions
from anysize.data.annotated.naming import split_in
from anysize.data.annotated.pieces import spans_by_value
from anysize.data.annotated.shapes import Runs
from anysize.data.folders import Correction
from anysize.data.formats.coco_runs import read_runs
from anysize.data.masks.planes import key_of, open_plane
from anysize.io.open import open_stored
from anysize.io.output_record import open_record
from anysize.structures import Schema

NAME = "masks"


def read_corrections(corrections: Sequence[Correction], root: Path, tally: Tally) -> list[Document]:
    """Edited masks and id rasters as annotations. The output folder's record gives the model's classes."""

    def find(correction: Correction) -> Regions:
        path = correction.output.path
        keys, nodata = open_plane(path, by_colour=False).keys, open_stored(path).raster.nodata
        for value, spans in spans_by_value(keys, 0).items():
            if value != nodata:
                yield (value, 0), spans, keys.size

    if not corrections:
        return []
    documents = []
    for correction, regions in read_regions(corrections, lambda found: [found.output.path], find, "", tally).items():
        output, image = correction
        with open_record(output.folder) as record:
            schema = Schema.model_validate(record.get(f"labels of {output.entry.model}"))
            predicted = [json.loads(line) for line in record.lines(output.entry.name, "annotations")]
        shapes = {value: shape for (value, _), shape in regions}
        if output.file.role == "mask":
            marks = _class_marks(shapes, schema, output.path, tally)
        else:
            marks = _object_marks(list(shapes.values()), schema, predicted, output.path, tally)
        split = split_in(image.relative_to(root).parts[:-1])
        sheet = Sheet(image.name, marks, image=image, split=split, origin="corrected")
        documents.append(Document(output.path, NAME, [sheet], predicted=True))
    return documents


def _class_marks(shapes: dict[int, Runs], schema: Schema, path: Path, tally: Tally) -> list[Mark]:
    names = {key_of(entry.value): entry.name for entry in schema.classes}
    ignored = {key_of(value) for value in schema.ignore}
    message = "Values in corrected masks that are no class of the model are ignored in training and scores: <n>."
    tally.add("warning", message, path, len(shapes.keys() - names.keys() - ignored))
    return [
        Mark(Category(names[value], value) if value in names else IGNORED, shape, is_stuff=True)
        for value, shape in shapes.items()
    ]


def _object_marks(shapes: list[Runs], schema: Schema, predicted: list[dict], path: Path, tally: Tally) -> list[Mark]:
    """An id raster has no classes, and editors renumber it. So each object takes the class predicted at its place."""
    categories = {entry.value: Category(entry.name, key_of(entry.value)) for entry in schema.classes}
    if len(categories) == 1:
        (only,) = categories.values()
        return [Mark(only, shape) for shape in shapes]
    predicted = [entry for entry in predicted if entry["counted"]]
    boxes = np.array([entry["bbox"] for entry in predicted]).reshape(-1, 2, 2).cumsum(axis=1)
    marks = []
    for shape in shapes:
        spans = shape.spans(shape.size)
        window = spans.window
        mask = spans.mask(window)
        is_near = (boxes[:, 0] < (window.right, window.bottom)) & (boxes[:, 1] > (window.left, window.top))
        best_iou, category = 0.0, IGNORED
        for entry in (predicted[index] for index in np.flatnonzero(is_near.all(axis=1))):
            other = read_runs(entry["segmentation"], None).spans(shape.size).clip(window).mask(window)
            shared = np.count_nonzero(mask & other)
            iou = shared / (spans.area + entry["area"] - shared)
            if 2 * shared >= min(spans.area, entry["area"]) and iou > best_iou:
                best_iou, category = iou, categories[entry["category_id"]]
        marks.append(Mark(category, shape))
    message = (
        "Objects that were added to corrected id rasters have no class, so they are ignored in training and scores: "
        "<n>. To give them one, correct predictions.json instead."
    )
    tally.add("warning", message, path, sum(mark.category is IGNORED for mark in marks))
    return marks


def match_categories(corrected: Sequence[Document], labelled: Sequence[Document]) -> None:
    """Give corrections the categories of the other labels. `data.names` may have renamed the model's classes."""
    known = {mark.category for document in labelled for sheet in document.sheets for mark in sheet.marks} - {IGNORED}
    names = {category.name for category in known}
    by_id = {category.id: category for category in known if category.id is not None}
    marks = [mark for document in corrected for sheet in document.sheets for mark in sheet.marks]
    marks = [mark for mark in marks if mark.category is not IGNORED]
    is_single = len(names) == len({mark.category.name for mark in marks}) == 1
    for mark in marks:
        if mark.category.name not in names:
            category = by_id.get(mark.category.id or 0, next(iter(known)) if is_single else mark.category)
            mark.category = replace(mark.category, name=category.name, id=category.id)
