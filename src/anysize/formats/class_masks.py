"""Images with masks whose values are classes, and how to tell them from masks whose values number objects."""

from collections.abc import Iterator, Sequence
from typing import Literal

import numpy as np

from anysize.errors import InputError
from anysize.findings import Finding
from anysize.formats.annotations import AnnotationFile, ImageAnnotations
from anysize.formats.base import Format, Match
from anysize.formats.index import FileIndex
from anysize.formats.mask_layout import MaskLayout, find_mask_layout
from anysize.formats.masks.class_files import find_class_files
from anysize.formats.masks.names import ImageFile, Pair
from anysize.formats.masks.planes import NAN_KEY, open_plane
from anysize.formats.masks.values import scan_masks
from anysize.formats.rle import Components, connected_components
from anysize.io.scan_cache import scan_in_threads

ValueMeaning = Literal["objects", "classes", "coded"]
"""The choices of `data.ids`."""

CLASS_FACTOR = 1000
"""A coded value, as in Cityscapes and KITTI, is the class times this, plus the object's number."""

_SAMPLED_MASKS = 64
_MAX_LIKELY_CLASSES = 32


class ClassMasks(Format):
    """The masks are only paired here. The builder decides their classes, and reads them by window."""

    title = "masks"
    kind = "masks"
    locates_images = True

    def detect(self, index: FileIndex) -> Iterator[Match]:
        layout, task = index.compute_once(find_masks)
        if task == "semantic" and not layout.has_parts:
            yield Match(index, layout.root, layout)

    def read(self, match: Match) -> list[AnnotationFile]:
        layout = match.content
        match.index.log.extend(layout.log)
        files = []
        for split, pairs in layout.splits.items():
            for pair in pairs:
                image = ImageAnnotations(pair.image.name, path=pair.image.path, split=split, class_mask=pair)
                files.append(
                    AnnotationFile(pair.mask.path, self.title, [image], task="semantic", other_files=layout.others)
                )
        return files


def find_masks(index: FileIndex) -> tuple[MaskLayout, str]:
    """Return the pairs of images and masks, and the task that they are read for."""
    layout = find_mask_layout(index)
    return layout, index.task or _infer_task(layout, index)


def repeats_a_class(pair: Pair) -> bool:
    """Whether an image has several binary masks of one class."""
    return len({name for _, name in pair.parts}) < len(pair.parts)


def _infer_task(layout: MaskLayout, index: FileIndex) -> str:
    """Masks hold classes, unless their values look like object ids and nothing names any classes."""
    settings, pairs = index.settings, layout.pairs
    if any(correction.output.file.role == "ids" for correction in index.corrections):
        return "instance"
    if layout.has_parts:
        return "instance" if 2 * sum(map(repeats_a_class, pairs)) >= len(pairs) else "semantic"
    if settings.ids:
        return "instance"
    if settings.classes or settings.names or settings.class_file or find_class_files(layout.others):
        return "semantic"
    hint = _look_for_object_ids([pair.mask for pair in pairs])
    if hint is None:
        return "semantic"
    is_likely, reason = hint
    if is_likely:
        message = f"The masks' values are read as objects, because {reason}; --task semantic reads them as classes."
    else:
        message = f"The masks' values are read as classes, but {reason}; --task instance reads them as objects."
    layout.log.findings.append(Finding("warning", message))
    return "instance" if is_likely else "semantic"


def _look_for_object_ids(files: Sequence[ImageFile]) -> tuple[bool, str] | None:
    """If the values may be object ids, return whether that is likelier than classes, and the reason."""
    scan = scan_masks(_sample(files))
    if scan.find_class_values(snap=True).antialiased and len(scan.histogram.keys) > 4 * np.count_nonzero(
        scan.histogram.solid
    ):
        return None
    masks = [sorted(set(keys.tolist()) - {0}) for keys in scan.keys_by_mask.values()]
    masks = [values if 254 in values else [value for value in values if value != 255] for values in masks]
    distinct, lengths = len({value for values in masks for value in values}), set(map(len, masks)) - {0}
    are_many = distinct > _MAX_LIKELY_CLASSES
    # Classes are equally many in every mask or else skip numbers, and they recur from mask to mask.
    count_up = _count_up(masks) and distinct > 2 and (len(lengths) > 1 or are_many)
    are_unique = are_many and sum(map(len, masks)) < 1.1 * distinct and (len(masks) >= 8 or distinct > 255)
    if not count_up and not are_unique:
        return None
    meaning, reason = infer_value_meaning(sample_components(files))
    return None if meaning == "classes" else (len(lengths) > 3 or are_many, reason)


def _sample(files: Sequence[ImageFile]) -> Sequence[ImageFile]:
    return files[:: len(files) // _SAMPLED_MASKS + 1]


def sample_components(files: Sequence[ImageFile]) -> list[Components]:
    """Return the connected components of a sample of the masks."""

    def find(file: ImageFile) -> Components:
        return connected_components(open_plane(file.path, by_colour=False).keys, 0, file.path)

    return [
        found
        for _, found in scan_in_threads(_sample(files), find, "Looking at masks")
        if not isinstance(found, InputError)
    ]


def infer_value_meaning(masks: Sequence[Components]) -> tuple[ValueMeaning, str]:
    """Return what the values mean in masks that are to give objects, and the reason."""
    present = {value for components in masks for value in components} - {NAN_KEY}
    if len(present) <= 1:
        return "classes", "they hold one value"
    coded = [value for value in present if value >= CLASS_FACTOR]
    are_consecutive = all(value % CLASS_FACTOR <= 1 or value - 1 in present for value in coded)
    # Plain ids that count up past a thousand pass through the hundreds.
    has_hundreds = any(256 <= value < CLASS_FACTOR for value in present)
    if coded and are_consecutive and max(present) < 256 * CLASS_FACTOR and not has_hundreds:
        return "coded", f"the values count up from multiples of {CLASS_FACTOR}"
    areas = [[part.area for part in parts] for components in masks for parts in components.values()]
    scattered = np.mean([len(parts) > 1 and sorted(parts)[-2] >= 0.1 * max(parts) for parts in areas])
    if scattered >= 0.5:
        return "classes", f"{scattered:.0%} of the values of a mask lie in several parts"
    if _count_up([sorted(components.keys() - {NAN_KEY}) for components in masks]):
        return "objects", "the values of each mask count up, and each is mostly in one piece"
    if len(present) > min(_MAX_LIKELY_CLASSES, max(len(areas) / 2, 3)):
        return "objects", f"there are {len(present):,} values, each mostly in one piece"
    return "classes", f"the same {len(present)} values recur, and a mask may hold any of them"


def _count_up(masks: Sequence[list[int]]) -> bool:
    """Whether nearly every mask holds the lowest of all values, without skipping any."""
    ascending = sorted({value for values in masks for value in values})
    return bool(np.mean([values == ascending[: len(values)] for values in masks]) >= 0.9)
