"""Predicted masks and id rasters that a person has corrected. They add to the labels of any other format."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import numpy as np

from anysize.formats.annotations import IGNORED, Annotation, AnnotationFile, Category, FindingLog, ImageAnnotations
from anysize.formats.base import Format, Match
from anysize.formats.coco import decode_rle
from anysize.formats.id_masks import Regions, read_regions
from anysize.formats.index import FileIndex
from anysize.formats.masks.planes import key_of, open_plane
from anysize.formats.rle import encode_values
from anysize.formats.shapes import RunCounts
from anysize.io.band_groups import group_band_files
from anysize.io.earlier_outputs import EditedOutput
from anysize.io.open import open_stored
from anysize.io.output_record import PredictedPlane, open_record
from anysize.io.source import ImageRef
from anysize.structures import Schema


@dataclass(frozen=True, eq=False)
class _CorrectedPlane:
    output: EditedOutput
    mask: ImageRef
    plane: PredictedPlane
    image: ImageRef


class Corrections(Format):
    """The record in the output folder gives the model's classes, and what it had predicted."""

    title = "masks"
    kind = "corrections"
    locates_images = True

    def detect(self, index: FileIndex) -> Iterator[Match]:
        if corrections := [found for found in index.corrections if found.output.path not in index.claimed]:
            yield Match(index, index.root, corrections)

    def read(self, match: Match) -> list[AnnotationFile]:
        index = match.index
        groups = {group.files[0]: group for group in group_band_files(index.folders.data_files(index.given))}
        planes = []
        for output, path in match.content:
            # The input was a group of band files if its name has no band's mark.
            is_group = path in groups and path.name != PurePosixPath(output.entry.name).name
            band_files = groups[path].files if is_group else ()
            for mask, plane in output.find_edited_planes():
                t = None if output.entry.is_in_sequence else plane.t
                ref = ImageRef(path, plane.series or 0, t, plane.z, output.entry.axes, band_files)
                planes.append(_CorrectedPlane(output, mask, plane, ref))
        results = read_regions(planes, lambda found: [found.mask], _find_regions, "", index.log)
        files = []
        for corrected, regions in results.items():
            output, plane, ref = corrected.output, corrected.plane, corrected.image
            with open_record(output.folder) as record:
                schema = Schema.model_validate(record.get(f"labels of {output.entry.model}"))
                predicted = list(map(json.loads, record.lines(output.entry.name, plane.name_lines("annotations"))))
            shapes = {value: shape for value, _, shape in regions}
            if output.file.role == "mask":
                annotations = _read_classes(shapes, schema, output.path, index.log)
            else:
                annotations = _read_objects(list(shapes.values()), schema, predicted, output.path, index.log)
            image = ImageAnnotations(ref.path.name, annotations, split=index.split_of(ref.path), origin="corrected")
            files.append(AnnotationFile(output.path, self.title, [image.at(ref)], is_predicted=True))
        return files


def _find_regions(corrected: _CorrectedPlane) -> Regions:
    keys, nodata = open_plane(corrected.mask, by_colour=False).keys, open_stored(corrected.mask).raster.nodata
    return [(value, 0, rle, keys.size) for value, rle in encode_values(keys, 0).items() if value != nodata]


def _read_classes(shapes: dict[int, RunCounts], schema: Schema, path: Path, log: FindingLog) -> list[Annotation]:
    names = {key_of(entry.value): entry.name for entry in schema.classes}
    ignored = {key_of(value) for value in schema.ignore}
    message = "Values in corrected masks that are no class of the model are ignored in training and scores: <n>."
    log.add("warning", message, path, len(shapes.keys() - names.keys() - ignored))
    return [
        Annotation(Category(names[value], value) if value in names else IGNORED, shape, is_stuff=True)
        for value, shape in shapes.items()
    ]


def _read_objects(
    shapes: list[RunCounts], schema: Schema, predicted: list[dict], path: Path, log: FindingLog
) -> list[Annotation]:
    """An id raster has no classes, and editors renumber it. So each object takes the class of its best prediction."""
    categories = {entry.value: Category(entry.name, key_of(entry.value)) for entry in schema.classes}
    if len(categories) == 1:
        (only,) = categories.values()
        return [Annotation(only, shape) for shape in shapes]
    predicted = [entry for entry in predicted if entry["counted"]]
    boxes = np.array([entry["bbox"] for entry in predicted]).reshape(-1, 2, 2).cumsum(axis=1)
    annotations = []
    for shape in shapes:
        rle = shape.to_rle(shape.size)
        window = rle.window
        mask = rle.decode(window)
        overlaps = (boxes[:, 0] < (window.right, window.bottom)) & (boxes[:, 1] > (window.left, window.top))
        best_iou, category = 0.0, IGNORED
        for entry in (predicted[index] for index in np.flatnonzero(overlaps.all(axis=1))):
            shared = np.count_nonzero(mask & decode_rle(entry["segmentation"], None).to_rle(shape.size).decode(window))
            iou = shared / (rle.area + entry["area"] - shared)
            if 2 * shared >= min(rle.area, entry["area"]) and iou > best_iou:
                best_iou, category = iou, categories[entry["category_id"]]
        annotations.append(Annotation(category, shape))
    message = (
        "Objects that were added to corrected id rasters have no class, so they are ignored in training and scores: "
        "<n>. To give them one, correct predictions.json instead."
    )
    log.add("warning", message, path, sum(annotation.category is IGNORED for annotation in annotations))
    return annotations
