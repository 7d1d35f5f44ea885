"""Masks whose values are classes, and the choice of the task for a folder of masks."""

from collections import Counter
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np

from anysize.formats.annotations import AnnotationFile, ImageAnnotations
from anysize.formats.base import Format, Match
from anysize.formats.binary_parts import have_ids, repeats_a_class
from anysize.formats.dot_masks import are_dot_masks
from anysize.formats.empty_planes import leave_out_unlabelled_planes
from anysize.formats.fields_of_view import read_fields_of_view
from anysize.formats.index import FileIndex
from anysize.formats.label_stacks import split_stacks
from anysize.formats.mask_layout import MaskLayout, NoMasksError, find_mask_layout
from anysize.formats.masks.comparing import sample_evenly
from anysize.formats.masks.meaning import contain_objects
from anysize.formats.masks.names import MASK_WORDS, split_words
from anysize.structures import Schema
from anysize.structures.raster import Raster
from anysize.structures.traits import INSTANCE, KEYPOINTS, SEMANTIC, TaskTraits

_QUALITY_WORDS = frozenset({"udm", "scl"})
"""Planet's unusable data mask, and the scene classification of Sentinel-2."""


class ClassMasks(Format):
    """The masks are only paired here. Their classes are decided when the dataset is built."""

    title = "masks"
    kind = "masks"
    locates_images = True

    def detect(self, index: FileIndex) -> Iterator[Match]:
        found = index.compute_once(find_masks)
        if found.are_class_masks:
            yield Match(index, found.layout.root, found.layout)

    def read(self, match: Match) -> list[AnnotationFile]:
        layout = match.content
        match.index.log.extend(layout.log)
        if layout.are_objects and match.index.settings.ids is None and match.index.settings.label_rules > 1:
            match.index.settings = match.index.settings.model_copy(update={"ids": "objects"})
        files, regions = [], read_fields_of_view(layout.pairs, match.index)
        for split, pairs in layout.splits.items():
            for pair in pairs:
                image = ImageAnnotations(pair.image.name, split=split, class_mask=pair).at(pair.image.ref)
                if regions and pair in regions:
                    image.annotations.append(regions[pair])
                files.append(AnnotationFile(pair.mask.path, self.title, [image], other_files=layout.others))
        return files + list_images_without_mask(layout)


class FoundMasks(NamedTuple):
    """The pairs of images and masks, and the task that they are read for."""

    layout: MaskLayout
    task: TaskTraits

    @property
    def are_class_masks(self) -> bool:
        """Whether each image has one mask, whose values are read as classes. Other masks are read as objects."""
        return self.task.class_masks and not (self.layout.has_parts or self.layout.are_objects)


def find_planes(index: FileIndex) -> MaskLayout:
    """Pair the images with their masks. Stacks give one pair for each plane."""
    layout = find_mask_layout(index)
    leave_out_unlabelled_planes(layout, split_stacks(layout, index), index.settings)
    return layout


def list_images_without_mask(layout: MaskLayout) -> list[AnnotationFile]:
    """Return an entry for each image that has no mask. The builder decides whether it is background or left out."""
    files = []
    for file, split in layout.without_mask:
        labels = ImageAnnotations(file.name, split=split, missing_as="skip")
        files.append(AnnotationFile(file.path, ClassMasks.title, [labels.at(file.ref)]))
    return files


def find_masks(index: FileIndex) -> FoundMasks:
    layout = find_planes(index)
    _refuse_quality_masks(layout, index)
    if _hold_dots(layout, index):
        return FoundMasks(layout, KEYPOINTS)
    if index.task and index.task.keypoints:
        raise NoMasksError("the masks hold regions, and no keypoints", "Give --task semantic.", layout.root)
    return FoundMasks(layout, index.task or (INSTANCE if _contain_objects(layout, index) else SEMANTIC))


def _hold_dots(layout: MaskLayout, index: FileIndex) -> bool:
    settings, task = index.settings, index.task
    wants_regions = task.wants_masks if task else bool(settings.ids or settings.classes or settings.names)
    if wants_regions or layout.has_parts or layout.are_objects or settings.label_rules == 1:
        return False
    if not are_dot_masks(layout.pairs, is_expected=True):
        return False
    if task is not None or are_dot_masks(layout.pairs, is_expected=False):
        return True
    message = (
        "The masks hold only specks of a few pixels, which are read as areas. If each marks the position of an "
        "object, add --task keypoints. If they are areas, --task semantic or --task instance confirms it."
    )
    index.log.add("warning", message)
    return False


def _refuse_quality_masks(layout: MaskLayout, index: FileIndex) -> None:
    """Raise if the masks are those that come with satellite images to mark clouds and gaps, and nobody chose them."""
    if index.settings.masks or index.settings.label_rules == 1 or not layout.pairs:
        return
    words: set[str] = set()
    for pair in sample_evenly(layout.pairs, 8):
        added = set(split_words(pair.mask.name)).difference(split_words(pair.image.name))
        words = added & _QUALITY_WORDS
        if not words or added & MASK_WORDS:
            return
    example = layout.pairs[0].mask.name
    cause = f"its only masks, such as {example}, are the quality masks that are delivered with satellite images"
    remedy = f"Add your labels to the folder. To learn the quality masks, add --set data.masks={min(words)}."
    raise NoMasksError(cause, remedy, layout.root)


def _contain_objects(layout: MaskLayout, index: FileIndex) -> bool:
    settings, pairs = index.settings, layout.pairs
    if layout.are_objects or any(correction.output.file.role == "ids" for correction in index.corrections):
        return True
    if layout.has_parts:
        if 2 * sum(map(repeats_a_class, pairs)) < len(pairs):
            return have_ids(pairs)
        repeats = [Counter(name for _, name in pair.parts) for pair in pairs]
        if len(set().union(*repeats)) > 1 and all(len(counts) >= counts.total() - 1 for counts in repeats):
            message = (
                "Each mask file is read as one object, though no image has more than one extra file for a class. "
                "If the files mark classes, and the extra one is another version or part, add --task semantic. "
                "If they are objects, --task instance confirms it."
            )
            index.log.add("warning", message)
        return True
    return contain_objects(pairs, settings, layout.root, layout.others)


class MaskEncoder:
    """Turns class indices into the values of the user's masks. Nodata gets a value that no class uses."""

    def __init__(self, schema: Schema, image: Raster) -> None:
        values = schema.raw_values()
        self.nodata = _choose_nodata(schema, image.nodata) if image.may_have_nodata else None
        fill = self.nodata or 0
        self.dtype = np.promote_types(values.dtype, np.min_scalar_type(fill))
        # IGNORE is -1, so it picks the last row.
        self._table = np.concatenate([values, np.full((1, *values.shape[1:]), fill)]).astype(self.dtype)
        self.channels = 3 if schema.encoding == "colours" else 1
        self.palette = None
        if schema.encoding == "palette" and self.dtype == np.uint8:
            self.palette = np.zeros((256, 3), np.uint8)
            self.palette[values] = schema.colours()

    def encode(self, indices: np.ndarray) -> np.ndarray:
        """Map class indices (h, w) to values (h, w) or to colours (h, w, 3)."""
        return self._table[indices]


def _choose_nodata(schema: Schema, image_nodata: float | None) -> int:
    """Return the first unused value, trying the ignore values, the image's nodata, then 255 downwards."""
    values = schema.raw_values()
    limits = np.iinfo(values.dtype)
    taken = set(values.ravel().tolist())
    preferred = [value for value in schema.ignore if isinstance(value, int)]
    if image_nodata is not None and limits.min <= image_nodata <= limits.max and image_nodata == int(image_nodata):
        preferred.append(int(image_nodata))
    if schema.encoding == "colours" and len(taken) == 256:
        # Every byte occurs in some colour. Nodata is written as a grey, so it is enough to avoid the greys.
        taken = {int(colour[0]) for colour in values if len(set(colour)) == 1}
    return next(value for value in chain(preferred, range(255, -1, -1), range(65535, 255, -1)) if value not in taken)
