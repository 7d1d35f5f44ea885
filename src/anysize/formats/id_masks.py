"""Objects from masks: one value for each object, connected components of classes, or a binary mask for each."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TypeVar

import numpy as np

from anysize.errors import InputError
from anysize.formats.annotations import (
    IGNORED,
    UNNAMED,
    Annotation,
    AnnotationFile,
    Category,
    FindingLog,
    ImageAnnotations,
)
from anysize.formats.base import Format, Match
from anysize.formats.binary_parts import BinaryParts
from anysize.formats.class_masks import find_masks, find_planes, list_images_without_mask
from anysize.formats.dot_masks import read_dots
from anysize.formats.index import FileIndex
from anysize.formats.layouts.cell_tracking import find_missing_cells, list_marker_files
from anysize.formats.mask_layout import MaskLayout
from anysize.formats.masks.alignment import align_with_image
from anysize.formats.masks.class_files import read_class_file
from anysize.formats.masks.class_table import is_background
from anysize.formats.masks.classes import decide_classes
from anysize.formats.masks.conventions import SPECIAL_KEYS, guess_ignored_ids
from anysize.formats.masks.declared import are_classes_of_objects, read_declared_classes
from anysize.formats.masks.meaning import CLASS_FACTOR, MaskSample, ValueMeaning
from anysize.formats.masks.names import ImageFile, Pair
from anysize.formats.masks.planes import COLOUR, NAN_KEY, ClassIndices
from anysize.formats.masks.screening import describe_false_rims
from anysize.formats.masks.values import describe_keys
from anysize.formats.rle import RLE, connected_components, encode_values, union
from anysize.formats.settings import DataSettings
from anysize.formats.shapes import RunCounts
from anysize.geometry import Size, Window
from anysize.io.scan_cache import Dependency, ScanResult, scan_with_cache
from anysize.io.views import ResizedRaster, load_if_small
from anysize.io.write import TILE
from anysize.structures import IGNORE
from anysize.structures.objects import Objects
from anysize.structures.raster import Raster

T = TypeVar("T")
Regions = Iterable[tuple[int, int, RLE, Size]]
"""For each region of a mask: two numbers that identify it to the caller, its pixels, and the mask's size."""
_Annotations = dict[Pair, list[Annotation]]

_OBJECT_WORDS = ("instanceids", "segmentationobject", "instances", "instance", "_inst")
_MEANINGS = {
    "objects": "each value is one object",
    "classes": "values are classes, and each connected component is one object",
    "coded": f"a value is the class times {CLASS_FACTOR}, plus the object's number",
}
_NO_CLASS = -2
_BLOCK_SIDE = 4 * TILE


class IdMasks(Format):
    title = "masks"
    kind = "masks"
    locates_images = True

    def detect(self, index: FileIndex) -> Iterator[Match]:
        found = index.compute_once(find_masks)
        if not found.are_class_masks:
            yield Match(index, found.layout.root, found)

    def read(self, match: Match) -> list[AnnotationFile]:
        index, (layout, task) = match.index, match.content
        class_layout = None
        if task.object_masks and (object_layout := _find_object_masks(layout, index)):
            class_layout = None if layout.has_parts else layout
            layout = object_layout
        index.log.extend(layout.log)
        if task.keypoints:
            found = read_dots(layout.pairs, index.log)
        elif layout.has_parts:
            parts = BinaryParts(layout.pairs, task, index.settings)
            regions = read_regions(layout.pairs, _list_files, parts.find_regions, parts.cache_key, index.log)
            found = parts.annotate(regions, index.log)
        else:
            found = _read_values(layout, class_layout, index.settings, index.log)
        files = []
        for split, pairs in layout.splits.items():
            for pair in filter(found.__contains__, pairs):
                image = ImageAnnotations(pair.image.name, list(found[pair]), split=split).at(pair.image.ref)
                files.append(AnnotationFile(pair.mask.path, self.title, [image], task=task))
        return files + list_images_without_mask(layout)


def read_regions(
    items: Sequence[T],
    files: Callable[[T], Sequence[Dependency]],
    find: Callable[[T], Regions],
    context: str,
    log: FindingLog,
) -> dict[T, list[tuple[int, int, RunCounts]]]:
    """Return the regions that `find` gives for each readable item, as run counts so that a dataset fits in memory.

    They are cached, so `context` must state all that they depend on apart from the item's `files`.
    """

    def encode(item: T) -> ScanResult:
        rows, counts = [], [np.zeros(0, np.uint8)]
        for first, second, rle, size in find(item):
            counts.append(RunCounts.from_rle(rle, size).counts)
            rows.append((first, second, *size, len(counts[-1])))
        return {"rows": np.array(rows, np.int64).reshape(-1, 5), "counts": np.concatenate(counts)}

    results = {}
    for item, facts in scan_with_cache(items, files, encode, context, "Finding objects"):
        if isinstance(facts, InputError):
            log.failures.append(facts)
            continue
        rows = zip(facts["rows"].tolist(), np.split(facts["counts"], np.cumsum(facts["rows"][:, 4])), strict=False)
        results[item] = [(row[0], row[1], RunCounts(counts, (row[2], row[3]))) for row, counts in rows]
    if not results:
        raise log.failures[0]
    return results


def _list_files(pair: Pair) -> list[Dependency]:
    return [pair.image.ref, pair.mask.ref, *(file.ref for file, _ in pair.parts)]


def _find_object_masks(layout: MaskLayout, index: FileIndex) -> MaskLayout | None:
    """If the images have masks of objects beside the masks of classes in `layout`, return the layout of those."""
    if index.settings.masks or index.settings.splits:
        return None
    unused = [mask.name.casefold() for pair in layout.pairs for _, masks in pair.rejected for mask in masks]
    for word in _OBJECT_WORDS:
        if any(word in name for name in unused):
            try:
                return find_planes(replace(index, settings=index.settings.model_copy(update={"masks": word})))
            except InputError as error:
                index.log.add("note", f"The files named '{word}' are not used: {error.cause}.")
    return None


class _ClassLookup:
    """The classes of the masks of a layout, and each image's class indices."""

    def __init__(self, layout: MaskLayout, settings: DataSettings) -> None:
        # data.classes and data.names list the objects' categories, which leave out the background.
        settings = settings.model_copy(update={"classes": None, "names": None, "ignore_names": ()})
        masks = [pair.mask for pair in layout.pairs]
        schema, self.table, scan, self.findings = decide_classes(masks, settings, layout.root, layout.others, 1)
        self.masks = {pair.image: pair.mask for pair in layout.pairs if pair.mask in scan.masks}
        self.errors = scan.errors
        self.categories = [
            Category(entry.name, entry.value if isinstance(entry.value, int) else None) for entry in schema.classes
        ]
        self.background = _NO_CLASS if schema.background is None else schema.background
        if self.background == 0 and len(self.categories) == 1:
            raise InputError("the masks hold only the background", "Check the masks and data.ignore.", layout.root)

    def open(self, image: ImageFile) -> Raster:
        mask = self.masks[image]
        return align_with_image(ClassIndices(self.table.open_plane(mask.ref).keys, self.table), mask, image, IGNORE)


def _read_values(
    layout: MaskLayout, class_layout: MaskLayout | None, settings: DataSettings, log: FindingLog
) -> _Annotations:
    """Read masks that contain all objects of their image. `class_layout` has masks of classes for the same images."""
    sample = MaskSample(layout.pairs, settings, () if class_layout else layout.others)
    meaning = settings.ids or ("objects" if layout.are_objects else None)
    if meaning is None:
        meaning, reason, _ = sample.infer_for_instances()
        if class_layout is not None and meaning == "classes" and len(sample.values) > 1:
            meaning, reason = "objects", "they are named so, beside masks of classes"
        other = "objects" if meaning == "classes" else "classes"
        log.add(
            "note",
            f"In the masks, {_MEANINGS[meaning]}, because {reason}; --set data.ids={other} reads them otherwise.",
        )
    if meaning == "classes":
        return _read_components(class_layout if class_layout and settings.ids is None else layout, settings, log)
    if sample.has_class_band:
        class_layout = layout
    classes = None
    if class_layout is not None:
        try:
            # data.ignore=0 concerns the pixels of no object, which the ids give.
            ignore = None if settings.ignore is None else tuple(value for value in settings.ignore if value != 0)
            classes = _ClassLookup(class_layout, settings.model_copy(update={"ignore": ignore}))
            example = class_layout.pairs[0].mask.name
            log.add("note", f"Each object takes its class from the mask of classes, such as {example}.")
        except InputError as error:
            log.add("warning", f"The masks of classes are not used: {error.cause}.")
    if sample.scan.reading.rim_radius:
        log.findings.append(describe_false_rims())
    return _read_ids(layout, sample, meaning, classes, settings, log)


def _read_ids(
    layout: MaskLayout,
    sample: MaskSample,
    meaning: ValueMeaning,
    classes: _ClassLookup | None,
    settings: DataSettings,
    log: FindingLog,
) -> _Annotations:
    """Read each value as one object. With `classes`, it takes the commonest class under its pixels."""
    class_masks, scan = {} if classes is None else classes.masks, sample.scan
    given = {*scan.parse_ignore(settings.ignore), *([0] if settings.reduce_zero_label else [])}
    ignores_zero = 0 in given and settings.label_rules > 1
    in_colour = sum(values.keys.max(initial=0) >= COLOUR for values in scan.masks.values())
    are_numbers = 4 * in_colour < len(scan.masks) and settings.label_rules > 1

    def files(pair: Pair) -> list[Dependency]:
        refs = [file.ref for file in (pair.image, pair.mask, class_masks.get(pair.image)) if file]
        return [*refs, *list_marker_files(pair.image.ref)]

    def find(pair: Pair) -> Regions:
        keys, labels = align_with_image(scan.reading.open(pair.mask.ref).keys, pair.mask, pair.image, NAN_KEY), None
        if classes is not None and pair.image in class_masks:
            labels = load_if_small(ResizedRaster(classes.open(pair.image), keys.size))
        # Keys are never below NAN_KEY, so with that as the background 0 is a region too.
        regions = encode_values(keys, NAN_KEY - 1 if ignores_zero else 0)
        if are_numbers and max(regions, default=0) >= COLOUR:
            raise InputError(
                "the mask is in colour, while the other masks hold ids", "Correct or remove it.", pair.mask.path
            )
        for value, rle in regions.items():
            index = _NO_CLASS
            if labels is not None and value != 0:
                under = labels.read(rle.window)[:, :, 0][rle.decode(rle.window)]
                # IGNORE is negative, so the indices are shifted for bincount.
                index = int(np.bincount(under - IGNORE).argmax()) + IGNORE
            yield value, index, rle, keys.size
        if settings.label_rules > 1 and (missing := find_missing_cells(pair.image.ref, [*regions.values()], keys.size)):
            yield NAN_KEY, _NO_CLASS, missing, keys.size

    class_key = None if classes is None else classes.table.cache_key
    context = f"objects {scan.reading} {ignores_zero} {are_numbers} {class_key}"
    results = read_regions(layout.pairs, files, find, context, log)
    values = {value for regions in results.values() for value, _, _ in regions}
    coded_classes = {value // CLASS_FACTOR for value in values if value >= CLASS_FACTOR}
    listed = {} if classes is not None else _read_class_names(layout, meaning, settings)

    def annotate(value: int, index: int, shape: RunCounts, names: dict[int, str]) -> Annotation | None:
        # In coded masks, a class's bare number marks a crowd of it, and other small values are not objects.
        number = value // CLASS_FACTOR or value
        is_crowd = meaning == "coded" and value < CLASS_FACTOR
        if value == NAN_KEY or (meaning == "coded" and number in given):
            return Annotation(IGNORED, shape)
        if meaning == "coded" and number not in coded_classes:
            return None
        if classes is None and meaning == "coded":
            return Annotation(Category(listed.get(number, str(number)), number), shape, is_crowd)
        if classes is None:
            name = names.get(value) or listed.get(1)
            return Annotation(Category(name) if name else UNNAMED, shape)
        if index in (IGNORE, _NO_CLASS, classes.background):
            return Annotation(IGNORED, shape)
        category = classes.categories[index]
        return Annotation(category if meaning == "objects" else replace(category, id=number), shape, is_crowd)

    annotations, guessed = _Annotations(), set[int]()
    read_names = cache(_read_classes_of_objects)
    for pair, regions in results.items():
        ignored, names = given, read_names(pair.mask.path)
        if settings.ignore is None and not layout.are_objects:
            usual = guess_ignored_ids({value for value, _, _ in regions} - {NAN_KEY}, scan.nodata, 1 in values)
            ignored, guessed = given | usual, guessed | usual
        annotations[pair], is_in_stack = [], pair.image.ref.t is not None or pair.image.ref.z is not None
        for value, index, shape in regions:
            if annotation := Annotation(IGNORED, shape) if value in ignored else annotate(value, index, shape, names):
                annotation.track = value if is_in_stack and annotation.category is not IGNORED else None
                annotations[pair].append(annotation)
    if guessed:
        log.add(
            "note",
            f'The mask value {describe_keys(sorted(guessed))} is ignored; --set "data.ignore=[]" makes it an object.',
        )
    if classes is None and (absent := given - values - coded_classes - set(SPECIAL_KEYS)):
        log.add("warning", f"data.ignore lists {describe_keys(sorted(absent))}, which no mask holds.")
    return annotations


def _read_classes_of_objects(mask: Path) -> dict[int, str]:
    """Return the class of each id, if the mask declares them. Names that all differ are those of single objects."""
    entries = read_declared_classes(mask)
    return {entry.number or 0: entry.name for entry in entries} if are_classes_of_objects(entries) else {}


def _read_class_names(layout: MaskLayout, meaning: ValueMeaning, settings: DataSettings) -> dict[int, str]:
    """Return the names in `data.class_file` by their numbers. Plain ids have one class, whose number is 1."""
    if settings.class_file is None or settings.class_file.casefold() == "none" or settings.label_rules == 1:
        return {}
    path = layout.root / Path(settings.class_file).expanduser()
    entries = [entry for entry in read_class_file(path) if not is_background(entry.name)]
    if meaning == "coded":
        return {place if entry.number is None else entry.number: entry.name for place, entry in enumerate(entries, 1)}
    if len(entries) != 1:
        cause = f"it names {len(entries)} classes, but the masks hold ids, which do not say which class an object has"
        raise InputError(
            cause, "Leave out data.class_file, or use --set data.ids=classes if each value is a class.", path
        )
    return {1: entries[0].name}


def _read_components(layout: MaskLayout, settings: DataSettings, log: FindingLog) -> _Annotations:
    """Read each connected component of each class as one object."""
    classes = _ClassLookup(layout, settings)
    log.findings += classes.findings
    log.failures += classes.errors
    pairs = [pair for pair in layout.pairs if pair.image in classes.masks]

    def find(pair: Pair) -> Regions:
        labels = classes.open(pair.image)
        for index, components in connected_components(labels, classes.background, pair.mask.path).items():
            for rle in [union(components)] if index == IGNORE else components:
                yield 0, index, rle, labels.size

    context = f"classes {classes.table.cache_key} {classes.background}"
    categories = dict(enumerate(classes.categories)) | {IGNORE: IGNORED}
    return {
        pair: [Annotation(categories[index], shape) for _, index, shape in regions]
        for pair, regions in read_regions(pairs, _list_files, find, context, log).items()
    }


def choose_id_dtype(count: int) -> np.dtype:
    return np.dtype(np.uint16 if count <= np.iinfo(np.uint16).max else np.uint32)


def find_highest_id(objects: Objects) -> int:
    return len(objects) if objects.track_ids is None else int(objects.track_ids.max(initial=0))


def paint_ids(objects: Objects, window: Window, dtype: np.dtype) -> np.ndarray:
    """Return (h, w) ids for a window: each object's track id or else 1 + its index, or 0. Objects must not overlap."""
    ids, tracks = np.zeros(window.size, dtype), objects.track_ids
    for index in objects.find_overlapping(window).tolist():
        mask = objects.patch(index)
        shared = mask.window.intersect(window)
        ids[shared.relative_to(window).slices][mask.part(shared)] = index + 1 if tracks is None else tracks[index]
    return ids


def paint_id_blocks(objects: Objects, image: Raster, dtype: np.dtype) -> Iterator[tuple[Window, np.ndarray]]:
    """Yield windows that cover the image, with their (h, w) ids. Nodata gets the type's largest value."""
    whole = Window.of(image.size)
    for left in range(0, whole.width, _BLOCK_SIDE):
        for top in range(0, whole.height, _BLOCK_SIDE):
            window = Window(top, left, _BLOCK_SIDE, _BLOCK_SIDE).intersect(whole)
            ids = paint_ids(objects, window, dtype)
            if image.may_have_nodata:
                ids[~image.valid(image.read(window))] = np.iinfo(dtype).max
            yield window, ids
