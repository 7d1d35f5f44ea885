"""Objects from masks: one value for each object, connected components of classes, or a binary mask for each."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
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
from anysize.formats.base import Format, ImageResult, Match
from anysize.formats.class_masks import (
    CLASS_FACTOR,
    ValueMeaning,
    find_masks,
    find_planes,
    infer_value_meaning,
    repeats_a_class,
    sample_components,
)
from anysize.formats.index import FileIndex
from anysize.formats.mask_layout import MaskLayout
from anysize.formats.masks.alignment import align_with_image
from anysize.formats.masks.class_table import is_background
from anysize.formats.masks.classes import decide_classes
from anysize.formats.masks.conventions import guess_ignored_ids
from anysize.formats.masks.names import ImageFile, Pair
from anysize.formats.masks.planes import NAN_KEY, ClassIndices, foreground, key_of, open_plane
from anysize.formats.masks.values import JPEG_NOISE, scan_masks
from anysize.formats.rle import RLE, connected_components, encode_values, union
from anysize.formats.settings import DataSettings
from anysize.formats.shapes import RunCounts
from anysize.geometry import Size, Window
from anysize.io.open import is_tiff
from anysize.io.scan_cache import Dependency, ScanResult, scan_with_cache
from anysize.io.views import MappedRaster, ResizedRaster, load_if_small
from anysize.io.write import TILE, fits_png, raster_writer
from anysize.structures import IGNORE, Schema
from anysize.structures.objects import Objects
from anysize.structures.raster import Raster, split_into_blocks
from anysize.structures.traits import TaskTraits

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
        if layout.has_parts:
            found = _read_binary_masks(layout.pairs, task, index.settings, index.log)
        else:
            found = _read_values(layout, class_layout, index.settings, index.log)
        files = []
        for split, pairs in layout.splits.items():
            for pair in filter(found.__contains__, pairs):
                ref = pair.image.ref
                image = ImageAnnotations(pair.image.name, list(found[pair]), path=ref.path, split=split)
                image.series, image.t, image.z = ref.series, ref.t, ref.z
                files.append(AnnotationFile(pair.mask.path, self.title, [image], task=task))
        return files

    def write(self, results: Sequence[ImageResult], schema: Schema, folder: Path) -> None:
        """Write a raster of ids for each image below `masks`. It stores no classes, and objects must not overlap."""
        for name, image, labels in results:
            if labels.objects is not None:
                write_ids(labels.objects, image, (folder / "masks" / name).with_suffix(""), tiff=is_tiff(Path(name)))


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
        self.masks = {pair.image: pair.mask for pair in layout.pairs}
        # data.classes and data.names list the objects' categories, which leave out the background.
        settings = settings.model_copy(update={"classes": None, "names": None})
        scan = scan_masks([pair.mask for pair in layout.pairs])
        schema, self.table, self.findings = decide_classes(scan, settings, layout.root, layout.others)
        self.categories = [
            Category(entry.name, entry.value if isinstance(entry.value, int) else None) for entry in schema.classes
        ]
        self.background = _NO_CLASS if schema.background is None else schema.background

    def open(self, image: ImageFile) -> Raster:
        mask = self.masks[image]
        return align_with_image(ClassIndices(self.table.open_plane(mask.ref).keys, self.table), mask, image, IGNORE)


def _read_values(
    layout: MaskLayout, class_layout: MaskLayout | None, settings: DataSettings, log: FindingLog
) -> _Annotations:
    """Read masks that contain all objects of their image. `class_layout` has masks of classes for the same images."""
    sample = sample_components([pair.mask for pair in layout.pairs])
    values = {value for components in sample for value in components}
    ignored = guess_ignored_ids(values) if settings.ignore is None else set(map(key_of, settings.ignore))
    meaning = settings.ids
    if meaning is None:
        sample = [{value: components[value] for value in components.keys() - ignored} for components in sample]
        meaning, reason = infer_value_meaning(sample)
        if class_layout is not None and meaning == "classes" and len(values - ignored) > 1:
            meaning, reason = "objects", "they are named so, beside masks of classes"
        others = " or ".join(name for name in _MEANINGS if name != meaning)
        message = f"In the masks, {_MEANINGS[meaning]}, because {reason}; --set data.ids={others} reads them otherwise."
        log.add("note", message)
    if meaning == "classes":
        return _read_components(class_layout if class_layout and settings.ids is None else layout, settings, log)
    if ignored and settings.ignore is None:
        log.add("note", "The mask value 255 is ignored; --set data.ignore=[] makes it an object.")
    classes = None
    if class_layout is not None:
        try:
            classes = _ClassLookup(class_layout, settings)
            example = class_layout.pairs[0].mask.name
            log.add("note", f"Each object takes its class from the mask of classes, such as {example}.")
        except InputError as error:
            log.add("warning", f"The masks of classes are not used: {error.cause}.")
    return _read_ids(layout.pairs, meaning, ignored, classes, log)


def _read_ids(
    pairs: Sequence[Pair], meaning: ValueMeaning, ignored: set[int], classes: _ClassLookup | None, log: FindingLog
) -> _Annotations:
    """Read each value as one object. With `classes`, it takes the commonest class under its pixels."""
    class_masks = {} if classes is None else classes.masks

    def files(pair: Pair) -> list[Dependency]:
        return [file.ref for file in (pair.image, pair.mask, class_masks.get(pair.image)) if file]

    def find(pair: Pair) -> Regions:
        keys, labels = open_plane(pair.mask.ref, by_colour=False).keys, None
        keys = align_with_image(keys, pair.mask, pair.image, NAN_KEY)
        if classes is not None and pair.image in class_masks:
            labels = load_if_small(ResizedRaster(classes.open(pair.image), keys.size))
        for value, rle in encode_values(keys, 0).items():
            index = _NO_CLASS
            if labels is not None:
                under = labels.read(rle.window)[:, :, 0][rle.decode(rle.window)]
                # IGNORE is negative, so the indices are shifted for bincount.
                index = int(np.bincount(under - IGNORE).argmax()) + IGNORE
            yield value, index, rle, keys.size

    results = read_regions(pairs, files, find, f"objects {None if classes is None else classes.table.cache_key}", log)
    values = {value for regions in results.values() for value, _, _ in regions}
    coded_classes = {value // CLASS_FACTOR for value in values if value >= CLASS_FACTOR}

    def annotate(value: int, index: int, shape: RunCounts) -> Annotation | None:
        # In coded masks, a class's bare number marks a crowd of it, and other small values are not objects.
        number = value // CLASS_FACTOR or value
        is_crowd = meaning == "coded" and value < CLASS_FACTOR
        if value in ignored or value == NAN_KEY:
            return Annotation(IGNORED, shape)
        if meaning == "coded" and number not in coded_classes:
            return None
        if classes is None:
            return Annotation(UNNAMED if meaning == "objects" else Category(str(number), number), shape, is_crowd)
        if index in (IGNORE, _NO_CLASS, classes.background):
            return Annotation(IGNORED, shape)
        category = classes.categories[index]
        return Annotation(category if meaning == "objects" else replace(category, id=number), shape, is_crowd)

    return {pair: [found for region in regions if (found := annotate(*region))] for pair, regions in results.items()}


def _read_components(layout: MaskLayout, settings: DataSettings, log: FindingLog) -> _Annotations:
    """Read each connected component of each class as one object."""
    classes = _ClassLookup(layout, settings)
    log.findings += classes.findings

    def find(pair: Pair) -> Regions:
        labels = classes.open(pair.image)
        for index, components in connected_components(labels, classes.background, pair.mask.path).items():
            for rle in [union(components)] if index == IGNORE else components:
                yield 0, index, rle, labels.size

    context = f"classes {classes.table.cache_key} {classes.background}"
    categories = dict(enumerate(classes.categories)) | {IGNORE: IGNORED}
    return {
        pair: [Annotation(categories[index], shape) for _, index, shape in regions]
        for pair, regions in read_regions(layout.pairs, _list_files, find, context, log).items()
    }


def _read_binary_masks(
    pairs: Sequence[Pair], task: TaskTraits, settings: DataSettings, log: FindingLog
) -> _Annotations:
    """Read images that have a binary mask for each of their objects, or for each class."""
    are_objects = any(map(repeats_a_class, pairs))
    by_component = task.object_masks and (settings.ids == "classes" if settings.ids else not are_objects)

    def find(pair: Pair) -> Regions:
        for number, (file, name) in enumerate(pair.parts):
            if is_background(name):
                continue
            plane = open_plane(file.ref, by_colour=True)
            highest = max(
                int(plane.keys.read(window).max()) for window in split_into_blocks(Window.of(plane.keys.size))
            )
            if highest <= (JPEG_NOISE if plane.lossy else 0):
                continue
            mask: Raster = MappedRaster(plane.keys, lambda keys, highest=highest: foreground(keys, highest))  # type: ignore[misc]
            mask = align_with_image(mask, file, pair.image, 0)
            rles = (
                connected_components(mask, 0, file.path).get(1, []) if by_component else encode_values(mask, 0).values()
            )
            for rle in rles:
                yield number, highest, rle, mask.size

    context = f"parts {by_component}"
    results = read_regions(pairs, _list_files, find, context, log)
    names = {name for pair in pairs for _, name in pair.parts if not is_background(name)}
    category_id = None
    if len(names) == 1 and task.class_masks:
        # A single class keeps the value that the masks have, so that predictions look like them.
        values = Counter(value for regions in results.values() for _, value, _ in regions)
        category_id = next((value for value, _ in values.most_common(1) if value < 1 << 16), None)
    example = max(pairs, key=lambda pair: len(pair.parts))
    log.add(
        "note",
        f"Each mask file marks one {'object' if are_objects else 'class'}, as the {len(example.parts):,} of "
        f"{example.image.name} do, and they are read for the task {task.name}; --task chooses another, and "
        "--set data.masks=TEXT selects only those whose paths contain the text.",
    )
    return {
        pair: [
            Annotation(Category(pair.parts[number][1] or UNNAMED.name, category_id), shape)
            for number, _, shape in regions
        ]
        for pair, regions in results.items()
    }


def choose_id_dtype(count: int) -> np.dtype:
    return np.dtype(np.uint16 if count <= np.iinfo(np.uint16).max else np.uint32)


def paint_ids(objects: Objects, window: Window, dtype: np.dtype) -> np.ndarray:
    """Return (h, w) ids for a window: 1 + the index of the object at each pixel, or 0. Objects must not overlap."""
    ids = np.zeros(window.size, dtype)
    for index in objects.find_overlapping(window).tolist():
        mask = objects.patch(index)
        shared = mask.window.intersect(window)
        ids[shared.relative_to(window).slices][mask.part(shared)] = index + 1
    return ids


def paint_id_blocks(
    objects: Objects, image: Raster, dtype: np.dtype, offset: int = 0
) -> Iterator[tuple[Window, np.ndarray]]:
    """Yield windows that cover the image, with (h, w) ids from `offset` + 1. Nodata gets the type's largest value."""
    whole = Window.of(image.size)
    for left in range(0, whole.width, _BLOCK_SIDE):
        for top in range(0, whole.height, _BLOCK_SIDE):
            window = Window(top, left, _BLOCK_SIDE, _BLOCK_SIDE).intersect(whole)
            ids = paint_ids(objects, window, dtype)
            ids[ids > 0] += offset
            if image.may_have_nodata:
                ids[~image.valid(image.read(window))] = np.iinfo(dtype).max
            yield window, ids


def write_ids(objects: Objects, image: Raster, stem: Path, *, tiff: bool) -> Path:
    """Write a raster of object ids."""
    dtype = choose_id_dtype(len(objects) + image.may_have_nodata)
    nodata = np.iinfo(dtype).max if image.may_have_nodata else None
    path = Path(f"{stem}.png" if not tiff and fits_png(image.size, dtype) else f"{stem}.tif")
    with raster_writer(path, image.size, 1, dtype, georeference=image.georeference, nodata=nodata) as write:
        for window, ids in paint_id_blocks(objects, image, dtype):
            write(window, ids[:, :, None])
    return path
