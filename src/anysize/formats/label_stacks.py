"""Pairing each plane of a stack with the same plane of its label stack.

A label stack also shows what undeclared pages are: they are planes if it has as many, and bands if it has one.
"""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from anysize.errors import InputError
from anysize.formats.index import FileIndex
from anysize.formats.mask_layout import MaskLayout
from anysize.formats.masks.names import ImageFile, Pair
from anysize.io.axes import Axes, UndeclaredAxesError
from anysize.io.open import list_refs, open_source, open_stored
from anysize.io.overview import subsample
from anysize.io.scan_cache import Dependency, ScanResult, scan_with_cache
from anysize.io.source import ImageRef

_STILL_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp")
_SAMPLED_STILLS = 8
_MAX_COLOUR_BANDS = 4
_MAX_CLASS_PAGES = 16

_Evidence = Literal["declared", "matching", "doubtful", "bands", "colours", "unequal"]
"""Why a pair would be read as planes.

`declared`: the image file or the user says so. `matching`: its undeclared pages match those of the mask. `doubtful`:
they match, but the mask's pages could be classes. `bands`: its declared bands match the mask's pages. `colours`: they
do, but those pages look like the bands of a colour mask. `unequal`: the undeclared pages of the two do not match.
"""


class StackWithOneLabelError(InputError):
    """An image is a stack, and its labels are those of a single plane."""

    def __init__(self, image: ImageRef, axes: Axes, problem: str, remedy: str) -> None:
        self.format1_image = image._replace(series=0, t=None, z=None)
        """What a run of format 1 read: the planes as bands, or else the first position."""
        letters = axes.squeeze().letters
        if len(letters) == 3 and "P" not in letters and axes.count("TZ") > 1:
            self.format1_image = self.format1_image._replace(axes=letters.replace("T", "C").replace("Z", "C"))
            remedy += f" If the planes are the bands of one image, pass --axes {self.format1_image.axes}."
        super().__init__(f"the image is a stack ({describe_axes(axes)}), but {problem}", remedy, image.path)


def describe_axes(axes: Axes) -> str:
    """Return text such as `4 time points of 51 slices`."""
    nouns = {"P": "positions", "T": "time points", "Z": "slices"}
    counts = [f"{axes.count(letter):,} {noun}" for letter, noun in nouns.items() if axes.count(letter) > 1]
    return " of ".join(counts) or "several positions"


def read_axes(image: ImageRef) -> list[Axes]:
    """Return the axes by which each array of an image's file is read."""
    return open_source(image.path, image.axes, image.band_files).arrays


def find_possible_stacks(images: Sequence[ImageRef]) -> list[ImageRef]:
    """Return the images whose headers are worth reading. Ordinary pictures are not, unless a sample are animations."""
    stills = [image for image in images if image.path.suffix.lower() in _STILL_SUFFIXES]
    for image in stills[:: len(stills) // _SAMPLED_STILLS + 1]:
        with suppress(InputError):
            if read_axes(image)[0].count("T") > 1:
                return list(images)
    return [image for image in images if image.path.suffix.lower() not in _STILL_SUFFIXES]


def raise_or_leave_out(errors: Sequence[InputError], total: int, index: FileIndex) -> None:
    """Raise the first error if at least half of `total` files have one. Otherwise only those files are left out."""
    if errors and 2 * len(errors) >= total:
        raise errors[0]
    index.log.failures += errors


class _Planes(NamedTuple):
    """The planes of an image and, in the same order, those of each of its masks."""

    evidence: _Evidence
    image: Sequence[ImageRef]
    masks: Sequence[Sequence[ImageRef]]


def split_stacks(layout: MaskLayout, index: FileIndex) -> list[list[Pair]]:
    """Replace each pair of stacks in `layout` by a pair for each plane. Return the planes of each such pair."""
    axes, rules = index.settings.axes, index.settings.label_rules
    whole = [pair for pair in layout.pairs if (pair.image.ref.t, pair.image.ref.z) == (None, None)]
    possible = set(find_possible_stacks([pair.image.ref for pair in whole]))
    candidates = [pair for pair in whole if pair.image.ref in possible]
    if not candidates:
        return []

    def list_sources(pair: Pair) -> list[Dependency]:
        return [pair.image.ref, *(mask.ref for mask in _list_masks(pair))]

    def scan(pair: Pair) -> ScanResult:
        try:
            planes = _match_planes(pair, axes)
        except StackWithOneLabelError as error:
            if rules > 1:
                raise
            planes = _Planes("declared", [error.format1_image], [[mask.ref] for mask in _list_masks(pair)])
        return {} if planes is None else _to_cache(planes)

    found, errors = {}, {}
    for pair, result in scan_with_cache(candidates, list_sources, scan, f"{axes} {rules}", "Reading axes"):
        if isinstance(result, InputError):
            errors[pair] = result
        elif result and (rules > 1 or result["evidence"] in ("declared", "matching")):
            found[pair] = _from_cache(result, pair)
    _settle_doubts(found, errors)
    raise_or_leave_out(list(errors.values()), len(layout.pairs), index)
    by_pair = {pair: _pair_planes(pair, planes) for pair, planes in found.items()}
    by_pair.update((pair, []) for pair in errors)
    splits = {
        name: [plane for pair in pairs for plane in by_pair.get(pair, [pair])] for name, pairs in layout.splits.items()
    }
    layout.splits = {name: pairs for name, pairs in splits.items() if pairs}
    axes = axes or next((planes.image[0].axes for planes in found.values()), None)
    layout.without_mask = [
        entry._replace(file=replace(entry.file, ref=plane))
        for entry in layout.without_mask
        for plane in (_list_unmasked_planes(entry.file.ref, axes) if found else [entry.file.ref])
    ]
    return [planes for planes in by_pair.values() if len(planes) > 1]


def _list_unmasked_planes(image: ImageRef, axes: str | None) -> Sequence[ImageRef]:
    if (image.t, image.z) == (None, None):
        with suppress(InputError):
            return list_refs(image.path, axes or image.axes, image.band_files)
    return [image]


def _list_masks(pair: Pair) -> list[ImageFile]:
    return [file for file, _ in pair.parts] or [pair.mask]


def _to_cache(planes: _Planes) -> ScanResult:
    rows = [[(ref.series, ref.t, ref.z, ref.axes) for ref in refs] for refs in (planes.image, *planes.masks)]
    return {"evidence": planes.evidence, "planes": rows}


def _from_cache(result: ScanResult, pair: Pair) -> _Planes:
    files = zip((pair.image, *_list_masks(pair)), result["planes"], strict=False)
    image, *masks = (
        [file.ref._replace(series=series, t=t, z=z, axes=axes) for series, t, z, axes in rows] for file, rows in files
    )
    return _Planes(result["evidence"], image, masks)


def _pair_planes(pair: Pair, planes: _Planes) -> list[Pair]:
    pairs = []
    for image, *refs in zip(planes.image, *planes.masks, strict=True):
        masks = {file: replace(file, ref=ref) for file, ref in zip(_list_masks(pair), refs, strict=True)}
        parts = tuple((masks[file], name) for file, name in pair.parts)
        mask = masks.get(pair.mask, pair.mask)
        pairs.append(replace(pair, image=replace(pair.image, ref=image), mask=mask, parts=parts))
    return pairs


def _settle_doubts(found: dict[Pair, _Planes], errors: dict[Pair, InputError]) -> None:
    """Decide for the whole dataset what undeclared pages are. Pairs that are not stacks are removed from `found`."""
    # Bands and classes would be equally many in all files.
    lengths = {len(planes.image) for planes in found.values() if planes.evidence in ("matching", "doubtful")}
    are_planes = len(lengths) > 1 or any(planes.evidence == "matching" for planes in found.values())
    counts = Counter(planes.evidence for planes in found.values())
    for pair, planes in list(found.items()):
        if planes.evidence == "declared" or (are_planes and planes.evidence != "unequal"):
            continue
        del found[pair]
        if planes.evidence in ("doubtful", "unequal"):
            errors[pair] = _explain_undeclared(pair, are_planes)
        elif counts["bands"] > counts["colours"]:
            cause = f"the image has {len(planes.image)} bands and its mask has as many, so they may be stacks of planes"
            slices, times, bands = (str(planes.image[0].axes).replace("Z", letter) for letter in "ZTC")
            remedy = f"Pass --axes {slices} for slices, --axes {times} for time points, or --axes {bands} for bands."
            errors[pair] = InputError(cause, remedy, pair.image.path)


def _explain_undeclared(pair: Pair, are_planes: bool) -> InputError:
    image, mask = (read_axes(file.ref)[0].squeeze() for file in (pair.image, pair.mask))
    if are_planes:
        shape, mask_shape = (" x ".join(map(str, axes.shape)) for axes in (image, mask))
        cause = f"the label stack is an array of {mask_shape}, but its image {pair.image.path} is one of {shape}"
        return InputError(cause, "Export the labels with one plane for each plane of the image.", pair.mask.path)
    try:
        image.check_declared(pair.image.path)
    except InputError as error:
        return error
    raise AssertionError("only undeclared pages are in doubt")


def _match_planes(pair: Pair, given: str | None) -> _Planes | None:
    """Return None for a pair that is opened as it is. A damaged plain image is reported when it is decoded."""
    image, masks = pair.image.ref, [file.ref for file in _list_masks(pair)]
    try:
        stored = read_axes(image)
    except InputError:
        if len(_read_shape(masks[0])) > 2:
            raise  # Otherwise the label stack would be blamed for having several planes.
        return None
    try:
        planes = list_refs(image.path, given or image.axes, image.band_files)
    except UndeclaredAxesError as error:
        return _match_undeclared(image, masks, error)
    if len(planes) > 1:
        return _match_declared(planes, masks, given is not None)
    if planes[0] != image:
        return _Planes("declared", planes, [[mask] for mask in masks])
    axes = stored[0].squeeze()
    has_pages = axes.letters in ("CYX", "SYX") or (axes.letters == "YXC" and axes.bands > _MAX_COLOUR_BANDS)
    if given or image.band_files or not has_pages or _read_shape(masks[0]) != axes.shape:
        return None
    if open_stored(image).raster.georeference is not None:
        return None
    # Unless it is given the axes, tifffile declares three or four pages as colours, or for ImageJ as channels.
    matched = _match_declared(list_refs(image.path, axes.letters.replace("S", "Z").replace("C", "Z")), masks, True)
    return matched._replace(evidence="colours" if _may_be_colours(matched.masks[0]) else "bands")


def _may_be_colours(pages: Sequence[ImageRef]) -> bool:
    """Return false if there are too many pages, or if they differ but share labelled pixels, as planes would."""
    if len(pages) > _MAX_COLOUR_BANDS:
        return False
    values = np.stack([subsample(open_stored(page).raster) for page in pages])
    is_grey = (values == values[0]).all(axis=0)
    return bool(is_grey.all() or not values[0][is_grey].any() or len(np.unique(values[0])) != len(np.unique(values)))


def _read_shape(mask: ImageRef) -> tuple[int, ...]:
    """Return a mask's shape without its interleaved colours, or () if it cannot be read."""
    try:
        axes = read_axes(mask)[0].squeeze()
    except InputError:
        return ()
    return axes.shape[:-1] if axes.letters.endswith("S") else axes.shape


def _match_undeclared(image: ImageRef, masks: Sequence[ImageRef], error: UndeclaredAxesError) -> _Planes | None:
    mask_shape = _read_shape(masks[0])
    if len(mask_shape) <= 2:
        return None
    readings: dict[str, Axes] = {}
    for letters in error.choices:
        if tuple(length for letter, length in zip(letters, error.shape, strict=True) if letter != "C") == mask_shape:
            # Time points and slices are trained on in the same way.
            readings.setdefault(letters.replace("T", "Z"), Axes(letters, error.shape))
    square = [axes for axes in readings.values() if axes.count("Y") == axes.count("X")]
    if len(fitting := square or list(readings.values())) != 1:
        return _Planes("unequal", [], [])
    planes = _match_declared(list_refs(image.path, fitting[0].letters, image.band_files), masks, True)
    return planes._replace(evidence="doubtful" if _may_be_class_pages(planes.masks[0]) else "matching")


def _may_be_class_pages(pages: Sequence[ImageRef]) -> bool:
    """Return whether a mask's pages could be its colours, or a binary mask for each class, and not planes."""
    if len(pages) > _MAX_CLASS_PAGES:
        return False
    values = np.stack([subsample(open_stored(page).raster) for page in pages])
    is_binary = len(np.unique(values)) <= 2
    if len(pages) <= _MAX_COLOUR_BANDS:
        return is_binary or bool((values == values[0]).all())
    # Neighbouring planes show the same objects, while classes hardly overlap.
    is_marked = values > 0
    return bool(is_binary and 10 * np.count_nonzero(is_marked[1:] & is_marked[:-1]) < np.count_nonzero(is_marked))


def _match_declared(planes: Sequence[ImageRef], masks: Sequence[ImageRef], overrides: bool) -> _Planes:
    """Find the masks' planes for those of an image. With `overrides`, the image's axes beat those of the masks."""
    arrays = read_axes(planes[0])
    letters = "".join(letter for letter in arrays[0].squeeze().letters if letter in "TZYX")
    mask_arrays = read_axes(masks[0])
    if _is_single_plane(mask_arrays, len(planes)):
        size = mask_arrays[0].count("Y"), mask_arrays[0].count("X")
        fitting = [number for number, axes in enumerate(arrays) if (axes.count("Y"), axes.count("X")) == size]
        if len(arrays) == len(planes) and len(fitting) == 1:
            return _Planes("declared", [planes[fitting[0]]], [[mask] for mask in masks])
        remedy = "Give a label stack with one plane for each, or save the labelled plane as a file of its own."
        raise StackWithOneLabelError(planes[0], arrays[0], f"its mask {masks[0].path} is a single plane", remedy)
    readings = [letters, planes[0].axes, None] if overrides else [None, letters]
    return _Planes("declared", planes, [_list_mask_planes(mask, [*readings, "ZYX"], planes) for mask in masks])


def _is_single_plane(mask: Sequence[Axes], planes: int) -> bool:
    axes = mask[0].squeeze()
    return len(mask) == 1 and (axes.letters in ("YX", "YXS") or (axes.letters == "SYX" and axes.bands != planes))


def _list_mask_planes(mask: ImageRef, readings: Sequence[str | None], planes: Sequence[ImageRef]) -> Sequence[ImageRef]:
    """Return the planes of the first reading of a mask's axes that fits the image's. None is what the file declares."""
    for axes in dict.fromkeys(readings):
        with suppress(InputError):
            found = list_refs(mask.path, axes)
            # Two time points of three slices are not three of two.
            have_both_axes = None not in (found[0].t, found[0].z, planes[0].t, planes[0].z)
            if len(found) == len(planes) and (not have_both_axes or found[-1].z == planes[-1].z):
                return found
    raise _explain_unequal(mask.path, planes)


def _explain_unequal(mask: Path, planes: Sequence[ImageRef]) -> InputError:
    shape = " x ".join(map(str, open_source(mask).arrays[0].squeeze().shape))
    image = describe_axes(read_axes(planes[0])[0])
    cause = f"the label stack is an array of {shape}, but its image {planes[0].path} has {image}"
    return InputError(cause, "Export the labels with one plane for each plane of the image.", mask)
