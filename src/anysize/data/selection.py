"""Choosing the task, and from all annotation files of a dataset one set of labels for each image."""

import filecmp
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from anysize.data.converted import update_from_sources
from anysize.errors import InputError
from anysize.findings import count, some
from anysize.formats.annotations import (
    IGNORED,
    LABELLED_REGION,
    Annotation,
    AnnotationFile,
    BoxesOnlyError,
    FindingLog,
    ImageAnnotations,
)
from anysize.formats.image_finder import rate_folder, sort_splits
from anysize.formats.index import TABLE_SUFFIXES, FileIndex, relative_name
from anysize.formats.masks.ambiguity import find_selecting_option
from anysize.formats.masks.names import ImageFile, parse_folders, split_words
from anysize.io.open import open_raster
from anysize.io.scan_cache import to_key_bytes
from anysize.io.source import ImageRef
from anysize.structures.traits import INSTANCE, KEYPOINTS, TaskTraits

_REGIONS = (IGNORED, LABELLED_REGION)
_FOLD = re.compile(r"(?:split|fold)[ _-]?(\d+)", re.IGNORECASE)


@dataclass(eq=False)
class LabelledImage:
    """An image that exists, with the labels that are used for it."""

    path: Path
    file: AnnotationFile
    labels: ImageAnnotations

    @property
    def split(self) -> str:
        return self.labels.split or "train"

    @property
    def ref(self) -> ImageRef:
        return self.labels.ref


def is_useful(annotation: Annotation, task: TaskTraits) -> bool:
    """Whether a model can learn the task from this annotation."""
    if annotation.category in _REGIONS:
        return False
    if task.keypoints:
        return annotation.points is not None and bool((annotation.points[:, 2] > 0).any())
    return annotation.shape is not None and (task.class_masks or not annotation.is_stuff)


def choose_task(files: Sequence[AnnotationFile], asked: TaskTraits | None, log: FindingLog) -> TaskTraits:
    """Return the task that was asked for, or else the one that the labels suit. Raises if they do not support it."""
    annotations = [annotation for file in files for annotation in file.annotations]
    mask_task = asked if asked and asked.wants_masks else INSTANCE
    with_points = sum(is_useful(annotation, KEYPOINTS) for annotation in annotations)
    with_masks = sum(is_useful(annotation, mask_task) for annotation in annotations)
    # An object with both a mask and keypoints counts as evidence for the keypoint task only.
    masks_only = sum(is_useful(entry, INSTANCE) and entry.points is None and not entry.is_line for entry in annotations)
    task = asked or (KEYPOINTS if with_points > masks_only else INSTANCE)
    if not (with_points if task.keypoints else with_masks):
        path = next((file.path for file in files if file.annotations), files[0].path)
        if with_points:
            raise InputError("the labels hold keypoints and no masks", "Give --task keypoints.", path)
        if with_masks:
            raise InputError("the labels hold masks and no keypoints", "Give --task instance.", path)
        if not log.has_malformed and any(entry.box is not None and entry.points is None for entry in annotations):
            cause = (
                f"this is a boxes-only export: its {len(annotations):,} objects have boxes, but no masks or keypoints"
            )
            raise BoxesOnlyError(cause, "Export the labels as a segmentation, with polygons or masks.", path)
        if not any(file.images for file in files):
            is_table = path.suffix.lower() in TABLE_SUFFIXES
            cause = "the table has a header, but no rows" if is_table else "the file lists no images"
            raise InputError(cause, "Label some images, and save or export the labels again.", path)
        if not annotations and not log.has_malformed:
            images = count(sum(len(file.images) for file in files), "image")
            cause = f"the labels list {images}, but not one object or point"
            raise InputError(cause, "Label some images, and save or export the labels again.", path)
        raise InputError("the labels hold no usable mask or keypoint", "Check that the export is complete.", path)
    if asked is None and with_points and with_masks:
        other = INSTANCE if task.keypoints else KEYPOINTS
        message = (
            f"The labels hold {with_masks:,} masks and {with_points:,} objects with keypoints. They are read for the "
            f"task {task.name}; --task {other.name} or --task semantic chooses another."
        )
        log.add("note", message)
    elif asked is None and with_masks:
        message = "The labels outline objects, so the task is instance; --task semantic learns them as class masks."
        log.add_routine("Task", message)
    return task


def list_masked_images(files: Sequence[AnnotationFile]) -> dict[str, list[LabelledImage]]:
    """Return the images with class masks by split. An image in two splits is the same object in both."""
    splits: dict[str, list[LabelledImage]] = defaultdict(list)
    known: dict[object, LabelledImage] = {}
    for file in files:
        (labels,) = file.images
        assert labels.path is not None
        image = LabelledImage(labels.path, file, labels)
        splits[image.split].append(known.setdefault(labels.class_mask, image))
    return dict(splits)


def select_labels(
    files: Sequence[AnnotationFile], task: TaskTraits, index: FileIndex
) -> dict[str, list[LabelledImage]]:
    """Return the annotated images by split, sorted by path, each once in a split. Raises if none is found."""
    by_ref: dict[ImageRef, list[LabelledImage]] = defaultdict(list)
    log, label_rules, missing = index.log, index.settings.label_rules, []
    for file in _select_files(_keep_first_fold(files, log) if label_rules > 1 else files, task, log, label_rules):
        for labels in file.images:
            if labels.path is None:
                missing.append((file.path, labels.name))
            else:
                by_ref[labels.ref].append(LabelledImage(labels.path, file, labels))
    if not by_ref:
        path, name = missing[0]
        cause = f"none of the images that it names is found, such as '{name}'"
        raise InputError(cause, "Put them in its folder, or name their folder with --set data.images=FOLDER.", path)
    if label_rules > 1:
        by_ref = _drop_originals(by_ref, log)
    by_ref = {ref: _prefer_corrections(candidates, log) for ref, candidates in by_ref.items()}
    for ref, candidates in by_ref.items():
        unlabelled = sum(image.labels.is_unlabelled for image in candidates)
        log.add_left_out(
            "note",
            "Images that are not labelled yet, or whose labels are all broken, are left out: <n>.",
            ref.path,
            unlabelled,
        )
    for _, name in missing:
        log.add_left_out("warning", "Labelled images that are not found are left out: <n>.", name)
    splits: dict[str, list[LabelledImage]] = defaultdict(list)
    for ref in sorted(by_ref, key=_order_planes):
        candidates = [image for image in by_ref[ref] if image.labels.split] or by_ref[ref]
        for split in dict.fromkeys(image.split for image in candidates):
            splits[split].append(_merge([image for image in candidates if image.split == split], task, index))
    return sort_splits(splits)


def _drop_originals(
    by_ref: dict[ImageRef, list[LabelledImage]], log: FindingLog
) -> dict[ImageRef, list[LabelledImage]]:
    """Leave out the images outside the splits that were copied into one. They would put `val` into training."""
    placed = {ref.path.name: ref.path for ref, images in by_ref.items() if any(i.labels.split for i in images)}
    kept = {}
    for ref, images in by_ref.items():
        copy = placed.get(ref.path.name, ref.path)
        if copy != ref.path and not any(i.labels.split for i in images) and filecmp.cmp(copy, ref.path, shallow=False):
            log.add_left_out("note", "Images outside the splits that a split also holds are left out: <n>.", ref.path)
        else:
            kept[ref] = images
    return kept


def order_images(images: Sequence[LabelledImage]) -> list[LabelledImage]:
    return sorted(images, key=lambda image: _order_planes(image.ref))


def _order_planes(ref: ImageRef) -> tuple[Path, int, int, int]:
    return ref.path, ref.series, ref.t or 0, ref.z or 0


def _keep_first_fold(files: Sequence[AnnotationFile], log: FindingLog) -> Sequence[AnnotationFile]:
    """Of lists that split the same images in several ways, as `train-split1` and `train-split2` do, keep the first."""
    names = ((file, f"{file.path.parent.name}/{file.path.stem}") for file in files if len(file.images) > 1)
    folds = {file: int(found[1]) for file, name in names if (found := _FOLD.search(name))}
    placed = {(image.path, image.split) for file in folds for image in file.images if image.path}
    if len(set(folds.values())) < 2 or len(placed) == len({path for path, _ in placed}):
        return files
    first = min(folds.values())
    for file in (file for file, fold in folds.items() if fold != first):
        log.add("note", f"The images are split in several ways. Number {first} is used, and not <n> files.", file.path)
    return [file for file in files if folds.get(file, first) == first]


def _select_files(
    files: Sequence[AnnotationFile], task: TaskTraits, log: FindingLog, label_rules: int
) -> list[AnnotationFile]:
    """Return the files that label the task or an empty image, in the format that labels the most images."""
    useful = {file for file in files if any(is_useful(annotation, task) for annotation in file.annotations)}
    # Predictions come in the format that a model wrote, and add to the labels in any other.
    predicted = dict.fromkeys(file for file in files if file.is_predicted and (file in useful or not file.annotations))
    useful -= predicted.keys()
    if not useful:
        return [file for file in files if file in predicted or not file.annotations]
    _rename_predicted_categories(list(predicted), list(useful))
    # The COCO dataset keeps stuff, people and things in separate files over the same images.
    if task.wants_masks and any(split_words(file.path.stem)[:1] == ["instances"] for file in useful):
        useful = {file for file in useful if not {"stuff", "keypoints"} & set(split_words(file.path.stem))} or useful
    candidates = [file for file in files if file not in predicted and (file in useful or _is_empty(file))]
    if label_rules > 1 and (updated := update_from_sources(candidates, log)):
        return [*updated, *predicted]
    counts = Counter(file.format for file in files if file in useful for image in file.images if image.path)
    chosen = max(counts, key=counts.__getitem__) if counts else next(iter(useful)).format
    kept = []
    for file in files:
        if file in predicted:
            continue
        if file.format == chosen and (_is_empty(file) or file in useful):
            kept.append(file)
        elif file in useful:
            message = f"The {chosen} labels are read, and not those in {file.format} format"
            log.add("note", f"{message}; --set data.format={file.format.lower()} reads those.", file.path)
        else:
            log.add("note", f"Annotation files that are not used for the task {task.name}: <n>.", file.path)
    return [*kept, *predicted]


def _is_empty(file: AnnotationFile) -> bool:
    """Whether the file says of its images that they contain no object."""
    has_only_regions = all(annotation.category in _REGIONS for annotation in file.annotations)
    return has_only_regions and (len(file.images) == 1 or bool(file.annotations))


def _rename_predicted_categories(predicted: Sequence[AnnotationFile], labelled: Sequence[AnnotationFile]) -> None:
    """Give predictions the categories of the other labels, since `data.names` may have renamed the model's classes."""
    if not predicted:
        return
    known = {annotation.category for file in labelled for annotation in file.annotations} - {IGNORED}
    names = {category.name for category in known}
    by_id = {category.id: category for category in known if category.id is not None}
    annotations = [entry for file in predicted for entry in file.annotations if entry.category is not IGNORED]
    has_one_class = len(names) == len({annotation.category.name for annotation in annotations}) == 1
    for annotation in annotations:
        if annotation.category.name not in names:
            fallback = next(iter(known)) if has_one_class else annotation.category
            category = by_id.get(annotation.category.id or 0, fallback)
            annotation.category = replace(annotation.category, name=category.name, id=category.id)


def _prefer_corrections(candidates: list[LabelledImage], log: FindingLog) -> list[LabelledImage]:
    """Of one image's labels, corrected predictions win. Other predictions count only if nothing else labels it."""
    labelled = [image for image in candidates if not image.file.is_predicted]
    chosen = [image for image in candidates if image.labels.origin == "corrected"]
    if chosen:
        log.add("note", "Predictions that a person has corrected are labels: <n> images.", chosen[0].file.path)
        for image in labelled:
            if image.labels.annotations:
                message = "Corrected predictions take the place of these files' labels for <n> images."
                log.add("warning", message, image.file.path)
    else:
        chosen = [image for image in candidates if image.file.is_predicted]
        if not chosen or any(image.labels.annotations for image in labelled):
            return labelled
        if chosen[0].labels.origin == "labelled":
            message = (
                "The only labels of <n> images have scores, as predictions do. They are taken to be corrected; "
                "if they are not, move these files out of the data."
            )
            log.add("warning", message, chosen[0].file.path)
    if labelled:
        for image in chosen:
            image.labels.split = labelled[0].labels.split
    return chosen


def _count_alike(labels: ImageAnnotations, task: TaskTraits) -> Counter[tuple[str, bool, bytes]]:
    """Count an image's annotations by all that the task uses of them, so that copies compare equal in any order."""

    def describe(entry: Annotation) -> bytes:
        if task.keypoints and entry.points is not None:
            return repr(entry.point_names).encode() + entry.points.tobytes()
        return to_key_bytes(entry.shape or entry.box)

    return Counter((entry.category.name, entry.crowd, describe(entry)) for entry in labels.annotations)


def _list_classes(labels: ImageAnnotations) -> list[str]:
    return sorted({entry.category.name for entry in labels.annotations if entry.category not in _REGIONS})


def _ask_for_label_set(first: LabelledImage, second: LabelledImage, index: FileIndex) -> InputError:
    images = first, second
    files = [ImageFile(i.file.path, relative_name(i.file.path, index.root), parse_folders(())) for i in images]
    choices = []
    for image, file, other in zip(images, files, files[::-1], strict=True):
        if option := find_selecting_option("masks", file, [other]):
            option = f"--set data.format={image.file.format.lower()} {option}"
            choices.append(f"For {some(_list_classes(image.labels))}, add {option}.")
    cause = f"{files[0].name} and {files[1].name} label the same images with different classes"
    return InputError(cause, " ".join([*choices, "To read both together, add --set data.parts=true."]), index.given)


def _merge(candidates: list[LabelledImage], task: TaskTraits, index: FileIndex) -> LabelledImage:
    """Merge files that label different classes. For a shared class, prefer the nearest file, then the largest."""
    log = index.log
    candidates = [image for image in candidates if not image.labels.missing_as] or candidates[:1]
    if len(candidates) == 1:
        return candidates[0]

    def folder_score(image: LabelledImage) -> tuple[int, int]:
        return rate_folder(image.labels.name, image.file.path, image.path.parent)

    true_size = None
    if len({image.labels.size for image in candidates} - {None}) > 1:
        with suppress(InputError):
            true_size = open_raster(candidates[0].ref).size

    def rank(image: LabelledImage) -> tuple[tuple[int, int], int, bool]:
        useful = sum(is_useful(annotation, task) for annotation in image.labels.annotations)
        return folder_score(image), useful, true_size is not None and image.labels.size == true_size

    best, *others = sorted(candidates, key=rank, reverse=True)
    first, seen = replace(best, labels=replace(best.labels)), [_count_alike(best.labels, task)]
    for other in others:
        alike = _count_alike(other.labels, task)
        if not other.file.is_partial and alike in seen:
            if other.labels.annotations:
                log.add("note", "These files repeat the labels of <n> images, which are counted once.", other.file.path)
            continue
        seen.append(alike)
        added = []
        if other.file.is_partial:
            added = other.labels.annotations
        elif folder_score(other) == folder_score(best) and other.labels.is_normalised == best.labels.is_normalised:
            taken = {annotation.category.name for annotation in best.labels.annotations}
            added = [annotation for annotation in other.labels.annotations if annotation.category.name not in taken]
            # A file for each class is ordinary. A file with several is more likely a set of labels for another purpose.
            largest = max(len(_list_classes(image.labels)) for image in (other, first))
            if added and taken and largest > 1 and index.settings.label_rules > 1 and not index.settings.parts:
                raise _ask_for_label_set(first, other, index)
        best.labels.annotations = [*best.labels.annotations, *added]
        if len(added) < len(other.labels.annotations):
            message = (
                "Images that are labelled twice, and differently: <n>. The nearest and fullest labels are used, "
                "and not those in the files below. To choose, give one annotation file in place of the folder."
            )
            log.add("warning", message, other.file.path)
    return best
