"""Opening a dataset, whatever its layout, its format and its task."""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from anysize.data.builder import DatasetBuilder
from anysize.data.corrected_shapes import add_corrected_shapes
from anysize.data.dataset import Dataset
from anysize.data.history import ImageHistory
from anysize.data.unread import explain_unknown_labels, explain_unread_data
from anysize.errors import InputError, suggest
from anysize.findings import Finding
from anysize.formats.annotations import AnnotationFile, BoxesOnlyError, FindingLog
from anysize.formats.bands import attach_band_files
from anysize.formats.class_masks import find_masks
from anysize.formats.index import ANNOTATION_SUFFIXES, USE_PREDICTIONS, FileIndex, FolderListings, relative_name
from anysize.formats.mask_layout import NoMasksError
from anysize.formats.masks.names import use_label_rules
from anysize.formats.settings import DataSettings
from anysize.formats.splits import assign_annotation_splits
from anysize.formats.table import (
    explain_unread_files,
    format_names,
    read_annotation_files,
    read_files,
)
from anysize.formats.vectors import MasksPreferredError
from anysize.io.text import use_encoding
from anysize.structures import InputSpec, Schema
from anysize.structures.traits import KEYPOINTS, SEMANTIC, TASK_TRAITS, TaskTraits

_Found = tuple[FileIndex, list[AnnotationFile]]
"""Label files, and the index whose log contains the findings about them."""


def open_dataset(
    settings: DataSettings,
    *,
    task: str | None = None,
    history: ImageHistory | None = None,
    split_by_name: Mapping[str, str] | None = None,
) -> Dataset:
    """Open data for checking and training. Its `splits` are `train` and `val`.

    No image that `history` has trained on is used for validation. `split_by_name` gives `train` or `val` for
    images whose pixels were edited since.
    """
    traits = None if task is None else TASK_TRAITS[task]
    return _open(
        settings, traits, lambda found: DatasetBuilder(*found, None).build_for_training(history, split_by_name)
    )


def open_for_evaluation(
    settings: DataSettings, schema: Schema, input: InputSpec, split: str | None, *, task: str = SEMANTIC.name
) -> Dataset:
    """Open one split as a model sees it: its labels are read by `schema`, and its images are conformed to `input`."""
    traits = KEYPOINTS if schema.keypoints else TASK_TRAITS[task]
    return _open(settings, traits, lambda found: DatasetBuilder(*found, schema).build_for_evaluation(input, split))


def _open(settings: DataSettings, task: TaskTraits | None, build: Callable[[_Found], Dataset]) -> Dataset:
    """Try annotation files and then masks, or masks first if the task uses class masks.

    Corrected predictions are added to the labels found, or used alone if there are none.
    """
    if settings.format is not None and settings.format not in format_names():
        raise InputError(
            f"data.format: there is no format '{settings.format}'", suggest(settings.format, format_names())
        )
    index = FileIndex(_find_data(settings), settings, task, FolderListings(settings.predictions))
    predicted: list[AnnotationFile] = []
    attempts = [_read_masks, _read_annotations] if task and task.class_masks else [_read_annotations, _read_masks]
    errors: list[InputError] = []
    with use_encoding(settings.encoding) as guessed, use_label_rules(settings.label_rules):
        for attempt in (*attempts, _read_only_predictions):
            try:
                if (found := attempt(index, predicted)) is None:
                    continue
                dataset = build(found)
            except InputError as error:
                errors.append(error)
                continue
            skipped = [error for error in errors if not isinstance(error, NoMasksError)]
            findings = [
                Finding("note" if isinstance(error, MasksPreferredError) else "warning", f"Not used: {error}")
                for error in skipped
            ]
            findings += _report_encodings(guessed) + index.folders.report(index.root)
            return replace(dataset, findings=[_shorten(each, index) for each in findings + dataset.findings])
    raise _explain_failure(index, errors)


def _shorten(finding: Finding, index: FileIndex) -> Finding:
    """Return the finding with its paths relative to the data folder."""
    start = f"{index.root}{os.sep}"
    files = tuple(relative_name(Path(file), index.root) if file.startswith(start) else file for file in finding.files)
    return replace(finding, message=finding.message.replace(start, ""), files=files)


def _read_annotations(index: FileIndex, predicted: list[AnnotationFile]) -> _Found | None:
    """Read the annotation files. Those that come from a model are added to `predicted`, for any attempt to use."""
    requested = index.settings.format
    if requested == "masks" or (index.settings.masks and not requested):
        return None
    files: list[AnnotationFile] = []
    text = (index.settings.masks or "").replace("\\", "/").casefold() if index.settings.label_rules > 1 else ""
    for file in read_annotation_files(index):
        if text not in f"/{relative_name(file.path, index.root)}".casefold():
            continue
        if requested in (None, file.format.lower()) or any(image.origin == "corrected" for image in file.images):
            (predicted if file.is_predicted else files).append(file)
    if not files and index.log.failures:
        raise index.log.failures[0]
    if not files:
        return None
    files += predicted + read_files(index, "corrections")
    attach_band_files(index, files)
    assign_annotation_splits(index, files)
    return index, files


def _read_masks(index: FileIndex, predicted: list[AnnotationFile], *, need_unedited: bool = True) -> _Found | None:
    """Read the masks. With `need_unedited`, they do not count if all of them are corrected predictions."""
    if not index.given.is_dir() or index.settings.format not in (None, "masks"):
        return None
    index = replace(index, log=FindingLog())
    try:
        masks = index.compute_once(find_masks)
    except InputError:
        # Only masks of dots give keypoints, so other masks are no concern of that task.
        if index.may_use_masks:
            raise
        return None
    if need_unedited and all(pair.mask.path in index.folders.edited for pair in masks.layout.pairs):
        return None
    files = read_files(index, "masks")
    if not masks.are_class_masks:
        index.claimed.update(file.path for file in files)
        return index, files + predicted + read_files(index, "corrections")
    files, used = add_corrected_shapes(files, index)
    id_rasters = [found.output.path for found in index.corrections if found.output.file.role == "ids"]
    if unused := id_rasters + [file.path for file in predicted if file.path not in used]:
        message = "Predicted objects are not used beside masks of classes; --task instance uses them."
        index.log.findings.append(
            Finding("warning", message, tuple(relative_name(path, index.root) for path in unused))
        )
    return index, files


def _read_only_predictions(index: FileIndex, predicted: list[AnnotationFile]) -> _Found | None:
    with suppress(NoMasksError):
        if index.folders.edited and (found := _read_masks(index, predicted, need_unedited=False)):
            return found
    files = predicted + read_files(index, "corrections")
    return (index, files) if files else None


def _explain_failure(index: FileIndex, errors: list[InputError]) -> InputError:
    """Return the most useful error for data in which no attempt found usable labels."""
    if specific := [error for error in errors if not isinstance(error, NoMasksError | MasksPreferredError)]:
        # Boxes beside masks are for another task, so the question about the masks comes first.
        return min(specific, key=lambda error: isinstance(error, BoxesOnlyError))
    if index.folders.unedited:
        example = relative_name(next(iter(index.folders.unedited)), index.root)
        cause = f"its only labels are predictions that nobody has edited, such as {example}"
        remedy = f"Correct some of them, or add {USE_PREDICTIONS} to use them as they are."
        return InputError(cause, remedy, index.given)
    if error := explain_unread_files(index) or explain_unread_data(
        index.all_files if index.is_whole_folder else [index.given]
    ):
        return error
    if not index.settings.format and (error := explain_unknown_labels(index)):
        return error
    if errors:
        return InputError(
            errors[0].cause, f"{errors[0].remedy} No annotation file was recognised either.", errors[0].path
        )
    wanted = "keypoints" if index.task and index.task.keypoints else "labels"
    formats = f"{index.settings.format} format" if index.settings.format else "a format that anysize reads"
    cause = f"it holds no {wanted} in {formats}"
    remedy = "Give the folder that holds the images and their labels, or an annotation file."
    return InputError(cause, remedy, index.given)


def _report_encodings(guessed: dict[Path, str]) -> list[Finding]:
    findings = []
    for name in dict.fromkeys(guessed.values()):
        files = tuple(str(path) for path, encoding in guessed.items() if encoding == name)
        remedy = f"If names look wrong, save it as UTF-8. If they look right, add --set data.encoding={name}."
        findings.append(Finding("warning", f"Text that is not Unicode is read as {name}. {remedy}", files))
    return findings


def _find_data(settings: DataSettings) -> Path:
    if settings.path is None and not settings.splits:
        raise InputError("no data is named", "Give a folder, with --data or data.path.")
    given = Path(settings.path or ".").expanduser().absolute()
    if given.suffix.lower() in (".dbf", ".shx", ".prj", ".cpg") and given.is_file():
        if shapes := next(filter(Path.is_file, map(given.with_suffix, (".shp", ".SHP"))), None):
            return shapes
        cause = f"this is a part of a Shapefile, and {given.stem}.shp, which has the shapes, is missing"
        raise InputError(cause, "Copy all files of the Shapefile into one folder.", given)
    if not given.is_dir() and not (given.is_file() and given.suffix.lower() in ANNOTATION_SUFFIXES):
        if given.is_file() and (error := explain_unread_data([given])):
            raise error
        cause = "this is not an annotation file" if given.exists() else "there is no such folder or file"
        raise InputError(cause, "Give the folder that holds the images and their labels.", given)
    return given
