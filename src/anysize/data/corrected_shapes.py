"""A semantic model's predictions that were corrected as shapes, in a dataset whose other labels are masks."""

from dataclasses import replace
from pathlib import Path

from anysize.data import annotation_geometry as geometry
from anysize.errors import InputError
from anysize.formats.annotations import (
    IGNORED,
    LABELLED_REGION,
    Annotation,
    AnnotationFile,
    FindingLog,
    ImageAnnotations,
    parse_name,
)
from anysize.formats.class_masks import ClassMasks, MaskEncoder
from anysize.formats.index import FileIndex, relative_name
from anysize.formats.masks.names import ImageFile, Pair, parse_folders
from anysize.formats.shapes import Polygons, Shape, ShapeGroup
from anysize.formats.table import read_annotation_files
from anysize.geometry import Window
from anysize.io.cache_folder import make_temporary_folder
from anysize.io.open import open_raster
from anysize.io.output_record import open_record
from anysize.io.source import ImageRef
from anysize.io.write import raster_writer
from anysize.structures import Schema
from anysize.structures.raster import split_into_blocks


def add_corrected_shapes(masks: list[AnnotationFile], index: FileIndex) -> tuple[list[AnnotationFile], set[Path]]:
    """Return `masks` with a mask for each plane that was corrected as shapes, and the files that those came from."""
    if not (index.folders.unedited or index.folders.edited):
        return masks, set()
    others = {file.images[0].ref[:4]: file for file in masks}
    corrected: dict[tuple, AnnotationFile] = {}
    for file in read_annotation_files(replace(index, log=FindingLog())):
        images = [image for image in file.images if image.origin == "corrected" and image.path]
        if not images or (schema := _find_semantic_schema(file.path, index)) is None:
            continue
        for image in images:
            key, other = image.ref[:4], others.get(image.ref[:4])
            if twin := corrected.get(key) or (other if other and other.path in index.folders.edited else None):
                cause = f"has several corrected predictions: {twin.path.name} and {file.path.name}"
                raise InputError(cause, "Keep only the right one.", image.path)
            if other is not None and other.images[0].class_mask:
                index.log.add("warning", "Corrected predictions take the place of other masks: <n>.", other.path)
            index.log.add("note", "Predictions that a person has corrected are labels: <n> images.", file.path)
            labels = _paint(image, file.path, schema, index)
            labels.split = (other.images[0].split if other else image.split) or "train"
            corrected[key] = AnnotationFile(file.path, ClassMasks.title, [labels], other_files=masks[0].other_files)
    files = [file for file in masks if file.images[0].ref[:4] not in corrected] + list(corrected.values())
    return sorted(files, key=lambda file: not file.images[0].class_mask), {file.path for file in corrected.values()}


def _find_semantic_schema(path: Path, index: FileIndex) -> Schema | None:
    """Return the classes of the model that wrote a file, if its output folder says that it predicts masks."""
    edited = index.folders.edited.get(path)
    with open_record(edited.folder if edited else path.parent) as record:
        entries = [edited.entry] if edited else record.listed_entries()[:1]
        if entries and any(file.role == "mask" for file in entries[0].files):
            return Schema.model_validate(record.get(f"labels of {entries[0].model}"))
    return None


def _paint(image: ImageAnnotations, file: Path, schema: Schema, index: FileIndex) -> ImageAnnotations:
    """Write the shapes as a temporary mask in the model's values. Shapes of no class of the model are unlabelled."""
    assert image.path is not None
    raster, name = open_raster(image.ref), relative_name(image.path, index.root)
    size, class_of = raster.size, {parse_name(name): number for number, name in enumerate(schema.names)}
    annotations = geometry.fit_to_image(image, file, size, name, index.log)
    measures = geometry.measure_shapes(geometry.list_shapes(annotations), size)
    objects = geometry.keep_visible(annotations, measures, size, name, index.log)
    known = [entry for entry in objects if entry.annotation.category.name in class_of and not entry.annotation.crowd]
    unknown = [entry for entry in objects if entry.annotation.category.name not in class_of or entry.annotation.crowd]
    message = "Corrected shapes that have no class of the model are left out of training and scores: <n>."
    index.log.add("warning", message, file, sum(entry.annotation.category is not IGNORED for entry in unknown))

    painted, encoder = (
        geometry.PaintedObjects(known, size, class_of, schema.background or 0),
        MaskEncoder(schema, raster),
    )
    path = make_temporary_folder() / "mask.tif"
    with raster_writer(path, size, encoder.channels, encoder.dtype, palette=encoder.palette) as write:
        for window in split_into_blocks(Window.of(size)):
            write(window, encoder.encode(painted.read(window)[:, :, 0]))
    folders = parse_folders(())
    mask = ImageFile(file, f"{relative_name(file, index.root)} for {name}", folders, ImageRef(path))
    labels = ImageAnnotations(name, class_mask=Pair(ImageFile(image.path, name, folders, image.ref), mask)).at(
        image.ref
    )
    # Without a background class, what no shape covers has no label.
    if unknown or schema.background is None:
        covered: list[Shape] = [Polygons.rectangle(0, 0, *size[::-1])]
        if schema.background is None:
            covered = [entry.shape for entry in known]
        labels.annotations.append(Annotation(LABELLED_REGION, ShapeGroup(covered, [entry.shape for entry in unknown])))
    return labels
