"""The table of formats, and reading a dataset's files with them. A new format needs one file and one entry here."""

from dataclasses import replace
from pathlib import Path

from anysize.errors import InputError
from anysize.formats.annotations import AnnotationFile, parsing
from anysize.formats.base import Format, FormatKind
from anysize.formats.class_masks import ClassMasks
from anysize.formats.coco import Coco
from anysize.formats.corrections import Corrections
from anysize.formats.deeplabcut import DeepLabCut
from anysize.formats.geojson import GeoJson
from anysize.formats.id_masks import IdMasks
from anysize.formats.image_finder import split_of_setting
from anysize.formats.index import USE_PREDICTIONS, FileIndex
from anysize.formats.labelme import LabelMe
from anysize.formats.panoptic import Panoptic
from anysize.formats.via import Via
from anysize.formats.yolo import Yolo

FORMATS: tuple[Format, ...] = (
    Panoptic(),
    Coco(),
    LabelMe(),
    GeoJson(),
    Via(),
    DeepLabCut(),
    Yolo(),
    ClassMasks(),
    IdMasks(),
    Corrections(),
)
"""A file that fits several formats is read by the first."""


def format_names() -> set[str]:
    """Return the values that `data.format` may have."""
    return {format.title.lower() for format in FORMATS}


def describe_annotation_formats() -> str:
    *others, last = sorted(format.title for format in FORMATS if format.kind == "annotations")
    return f"{', '.join(others)} or {last}"


def read_annotation_files(index: FileIndex) -> list[AnnotationFile]:
    """Read the annotation files of each entry of `data.splits`, or else those of the whole folder."""
    if not index.settings.splits:
        return read_files(index, "annotations")
    files = []
    for name, paths in index.settings.splits.items():
        split_index = index.for_split(paths.masks, paths.images)
        for file in read_files(split_index, "annotations") if split_index else ():
            for image in file.images:
                image.split = split_of_setting(name)
            files.append(file)
    return files


def read_files(index: FileIndex, kind: FormatKind) -> list[AnnotationFile]:
    """Read all that the formats of one kind detect. A single damaged file is logged as a failure, and left out."""
    from_files, from_folders = [], []
    for format in FORMATS:
        for match in format.detect(index) if format.kind == kind else ():
            if match.path.is_dir():
                from_folders += format.read(match)
                continue
            try:
                with parsing(match.path, format.title):
                    files = format.read(match)
            except InputError as error:
                index.log.failures.append(error)
                continue
            for file in files:
                if _drop_unedited_predictions(file, index):
                    if not format.locates_images:
                        index.locate(file.images, file.path)
                    from_files.append(file)
    index.log.failures.sort(key=lambda error: Path(error.path or "").parts)
    return sorted(from_files, key=lambda file: file.path.parts) + from_folders


def _drop_unedited_predictions(file: AnnotationFile, index: FileIndex) -> bool:
    """Drop the images of a file from `predict` that nobody has corrected. Returns whether the file is still needed."""
    if file.path in index.folders.edited:
        file.is_predicted = True
        file.images = [replace(image, origin="corrected") for image in file.images]
    unedited = sum(image.origin == "predicted" for image in file.images)
    # A wholly unedited file that was given as the data is what the user asked for.
    if not unedited or index.settings.predictions or (file.path == index.given and unedited == len(file.images)):
        return True
    message = f"Images whose predictions nobody has edited are left out: <n>. {USE_PREDICTIONS} uses them."
    index.log.add("note", message, file.path, unedited)
    file.images = [image for image in file.images if image.origin != "predicted"]
    if not file.images:
        index.folders.unedited[file.path] = None
    return bool(file.images)
