"""Masks whose values are classes, and how to distinguish them from masks whose values are instance ids."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from anysize.errors import InputError
from anysize.findings import Finding
from anysize.formats.annotations import AnnotationFile, ImageAnnotations
from anysize.formats.base import Format, ImageResult, Match
from anysize.formats.index import FileIndex
from anysize.formats.mask_layout import MaskLayout, find_mask_layout
from anysize.formats.masks.class_files import find_class_files
from anysize.formats.masks.conventions import list_object_ids
from anysize.formats.masks.empty_planes import leave_out_unlabelled_planes
from anysize.formats.masks.names import ImageFile, Pair
from anysize.formats.masks.planes import NAN_KEY, open_plane
from anysize.formats.masks.stacks import split_stacks
from anysize.formats.masks.values import scan_masks
from anysize.formats.rle import Components, connected_components
from anysize.geometry import Window
from anysize.io.open import is_tiff
from anysize.io.scan_cache import scan_in_threads
from anysize.io.write import Write, fits_png, raster_writer
from anysize.structures import Schema
from anysize.structures.raster import Raster, split_into_blocks
from anysize.structures.traits import INSTANCE, SEMANTIC, TaskTraits

ValueMeaning = Literal["objects", "classes", "coded"]
"""The choices of `data.ids`."""

CLASS_FACTOR = 1000
"""A coded value, as in Cityscapes and KITTI, is the class times this, plus the object's number."""

_SAMPLED_MASKS = 64
_MAX_LIKELY_CLASSES = 32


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
        files = []
        for split, pairs in layout.splits.items():
            for pair in pairs:
                image = ImageAnnotations(pair.image.name, split=split, class_mask=pair).at(pair.image.ref)
                files.append(AnnotationFile(pair.mask.path, self.title, [image], other_files=layout.others))
        return files + list_images_without_mask(layout)

    def write(self, results: Sequence[ImageResult], schema: Schema, folder: Path) -> None:
        """Write a mask for each image below `masks`. Class names are not written."""
        for name, image, labels in results:
            if labels.semantic is not None:
                encoder = MaskEncoder(schema, image)
                path = encoder.choose_path((folder / "masks" / name).with_suffix(""), tiff=is_tiff(Path(name)))
                with encoder.open_file(path) as write:
                    for window in split_into_blocks(Window.of(image.size)):
                        write(window, labels.semantic.read(window)[:, :, 0])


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
    return FoundMasks(layout, index.task or (INSTANCE if _contain_objects(layout, index) else SEMANTIC))


def repeats_a_class(pair: Pair) -> bool:
    """Whether an image has several binary masks of one class."""
    return len({name for _, name in pair.parts}) < len(pair.parts)


def _contain_objects(layout: MaskLayout, index: FileIndex) -> bool:
    """Masks contain classes, unless their values look like instance ids and no class names are given."""
    settings, pairs = index.settings, layout.pairs
    if layout.are_objects or any(correction.output.file.role == "ids" for correction in index.corrections):
        return True
    if layout.has_parts:
        return 2 * sum(map(repeats_a_class, pairs)) >= len(pairs)
    if settings.ids:
        return True
    if settings.classes or settings.names or settings.class_file or find_class_files(layout.others):
        return False
    hint = _look_for_object_ids([pair.mask for pair in pairs])
    if hint is None:
        return False
    is_likely, reason = hint
    if is_likely:
        message = f"The masks' values are read as objects, because {reason}; --task semantic reads them as classes."
    else:
        message = f"The masks' values are read as classes, but {reason}; --task instance reads them as objects."
    layout.log.findings.append(Finding("warning", message))
    return is_likely


def _look_for_object_ids(files: Sequence[ImageFile]) -> tuple[bool, str] | None:
    """If the values may be object ids, return whether that is likelier than classes, and the reason."""
    scan = scan_masks(_sample(files))
    is_antialiased = scan.find_class_values(snap=True).antialiased
    # Antialiasing also produces many values, but few of them fill a solid region.
    if is_antialiased and len(scan.histogram.keys) > 4 * np.count_nonzero(scan.histogram.solid):
        return None
    masks = [list_object_ids(keys.tolist()) for keys in scan.keys_by_mask.values()]
    distinct, lengths = len({value for values in masks for value in values}), set(map(len, masks)) - {0}
    are_many = distinct > _MAX_LIKELY_CLASSES
    # Ids are consecutive and vary in number between masks, or else almost never recur in another mask.
    are_consecutive = _are_consecutive(masks) and distinct > 2 and (len(lengths) > 1 or are_many)
    are_unique = are_many and sum(map(len, masks)) < 1.1 * distinct and (len(masks) >= 8 or distinct > 255)
    if not are_consecutive and not are_unique:
        return None
    meaning, reason = infer_value_meaning(sample_components(files))
    return None if meaning == "classes" else (len(lengths) > 3 or are_many, reason)


def _sample(files: Sequence[ImageFile]) -> Sequence[ImageFile]:
    return files[:: len(files) // _SAMPLED_MASKS + 1]


def sample_components(files: Sequence[ImageFile]) -> list[Components]:
    """Return the connected components of a sample of the masks."""

    def find(file: ImageFile) -> Components:
        return connected_components(open_plane(file.ref, by_colour=False).keys, 0, file.path)

    return [
        found
        for _, found in scan_in_threads(_sample(files), find, "Looking at masks")
        if not isinstance(found, InputError)
    ]


def infer_value_meaning(masks: Sequence[Components]) -> tuple[ValueMeaning, str]:
    """Return what the values mean in masks that are read for instances, and the reason."""
    present = {value for components in masks for value in components} - {NAN_KEY}
    if len(present) <= 1:
        return "classes", "they contain one value"
    coded = [value for value in present if value >= CLASS_FACTOR]
    are_consecutive = all(value % CLASS_FACTOR <= 1 or value - 1 in present for value in coded)
    # Consecutive plain ids that exceed 1000 include 256 to 999, which coded masks never use.
    has_hundreds = any(256 <= value < CLASS_FACTOR for value in present)
    if coded and are_consecutive and max(present) < 256 * CLASS_FACTOR and not has_hundreds:
        return "coded", f"the values are consecutive from multiples of {CLASS_FACTOR}"
    areas = [sorted(rle.area for rle in rles) for components in masks for rles in components.values()]
    # A value is scattered if its second largest component has at least a tenth of the area of its largest.
    scattered = np.mean([len(sizes) > 1 and sizes[-2] >= 0.1 * sizes[-1] for sizes in areas])
    if scattered >= 0.5:
        return "classes", f"{scattered:.0%} of the values of a mask form several separate regions"
    if _are_consecutive([sorted(components.keys() - {NAN_KEY}) for components in masks]):
        return "objects", "the values of each mask are consecutive, and most form one connected region"
    if len(present) > min(_MAX_LIKELY_CLASSES, max(len(areas) / 2, 3)):
        return "objects", f"there are {len(present):,} values, and most form one connected region"
    return "classes", f"the same {len(present)} values recur, and a mask may contain any of them"


def _are_consecutive(masks: Sequence[list[int]]) -> bool:
    """Whether nearly every non-empty mask uses the first n of all the values that occur, for some n."""
    ascending = sorted({value for values in masks for value in values})
    skips_none = [values == ascending[: len(values)] for values in masks if values]
    return bool(skips_none) and bool(np.mean(skips_none) >= 0.9)


class MaskEncoder:
    """Turns class indices into the values of the user's masks. Nodata gets a value that no class uses."""

    def __init__(self, schema: Schema, image: Raster) -> None:
        self._image, values = image, schema.raw_values()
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

    @contextmanager
    def open_file(self, path: Path) -> Iterator[Write]:
        """Open a PNG or a TIFF at the image's size, and yield a function that writes a window's class indices."""
        size, georeference = self._image.size, self._image.georeference
        with raster_writer(
            path,
            size,
            self.channels,
            self.dtype,
            palette=self.palette,
            georeference=georeference,
            nodata=self.nodata,
        ) as write:
            yield lambda window, indices: write(window, self.encode(indices))

    def choose_path(self, stem: Path, *, tiff: bool) -> Path:
        """Return the mask's path: that of a PNG, unless `tiff` is set or it does not fit a PNG."""
        return Path(f"{stem}.png" if not tiff and fits_png(self._image.size, self.dtype) else f"{stem}.tif")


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
