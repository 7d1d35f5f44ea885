"""Pairing images and masks whose numbers differ by a constant, such as images from 0 with masks from 1."""

import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from anysize.errors import InputError
from anysize.findings import Finding
from anysize.formats.annotations import FindingLog
from anysize.formats.masks.comparing import describe_details, measure_fit, read_thumbnail, sample_evenly, shrink
from anysize.formats.masks.names import ImageFile, Pair
from anysize.formats.masks.pairing import PairingResult
from anysize.formats.masks.planes import open_plane
from anysize.io.open import open_raster

_SAMPLED_MASKS = 16
_SIDE = 64
_MIN_FIT = 0.03
"""A mask explains less than this of an image that it has nothing to do with."""
_Pattern = tuple[Path, str, str]
"""A folder, and the parts of a stem before and after a number."""
_Series = tuple[dict[int, ImageFile], dict[int, ImageFile]]
"""Images and their masks, each by the number in its name."""


def correct_numbering(result: PairingResult, offset: int | None, log: FindingLog) -> PairingResult:
    """Pair image n with mask n + `offset`, which is `data.mask_offset`.

    If that is None and the numbers of all masks are those of the images plus a constant, their pixels decide.
    """
    pairs, lone_images, lone_masks = result
    if offset == 0 or (offset is None and not (lone_images and lone_masks)) or any(pair.parts for pair in pairs):
        return result
    series = _find_series(result)
    if offset is None:
        shifts = [min(masks) - min(images) for images, masks in series]
        shifted = [
            ((images, masks), shift)
            for (images, masks), shift in zip(series, shifts, strict=True)
            if shift and len(images) > 2 and {number + shift for number in images} == masks.keys()
        ]
        if not shifted:
            return result
        offset = shifted[0][1]
        series = [found for found, shift in shifted if shift == offset]
        if not _is_shifted(series, offset, log):
            return result
    files = dict.fromkeys(file for sides in series for side in sides for file in side.values())
    kept = [pair for pair in pairs if pair.image not in files]
    for images, masks in series:
        kept += [Pair(image, masks[number + offset]) for number, image in images.items() if number + offset in masks]
    paired = {file for pair in kept for file in (pair.image, pair.mask)}
    return (
        sorted(kept, key=lambda pair: pair.image.name),
        [image for image in (*lone_images, *(pair.image for pair in pairs)) if image not in paired],
        [mask for mask in (*lone_masks, *(pair.mask for pair in pairs)) if mask not in paired],
    )


def _list_numbers(file: ImageFile) -> list[tuple[_Pattern, int]]:
    """Return each number in a file's stem with the pattern around it, the last one first."""
    matches = reversed(list(re.finditer(r"\d{1,18}", file.stem)))
    return [((file.path.parent, file.stem[: m.start()], file.stem[m.end() :]), int(m[0])) for m in matches]


def _find_series(result: PairingResult) -> list[_Series]:
    """Group the pairs by the last number that image and mask share, and add the unpaired files that continue them."""
    pairs, lone_images, lone_masks = result
    images: dict[_Pattern, dict[int, ImageFile]] = defaultdict(dict)
    masks: dict[_Pattern, dict[int, ImageFile]] = defaultdict(dict)
    linked: dict[_Pattern, _Pattern] = {}
    for pair in pairs:
        in_mask = {number: pattern for pattern, number in reversed(_list_numbers(pair.mask))}
        for pattern, number in _list_numbers(pair.image):
            if number in in_mask:
                images[pattern][number], masks[in_mask[number]][number] = pair.image, pair.mask
                linked[pattern] = in_mask[number]
                break
    for side, files in ((images, lone_images), (masks, lone_masks)):
        for file in files:
            for pattern, number in _list_numbers(file):
                if pattern in side:
                    side[pattern].setdefault(number, file)
    return [(images[first], masks[second]) for first, second in linked.items()]


def _is_shifted(series: Sequence[_Series], offset: int, log: FindingLog) -> bool:
    """Return whether the masks fit the images `offset` before them better than their namesakes. Raises if unclear."""
    cases = [
        (mask, images[number], images[number - offset])
        for images, masks in series
        for number, mask in sorted(masks.items())
        if number in images
    ]
    fits = np.zeros((0, 2))
    for mask, *candidates in sample_evenly(cases, _SAMPLED_MASKS):
        with suppress(InputError):
            labels = read_thumbnail(open_plane(mask.ref, by_colour=False).keys)[:, :, 0]
            planes = [shrink(read_thumbnail(open_raster(image.ref)).mean(axis=2), _SIDE) for image in candidates]
            fits = np.vstack([fits, measure_fit(labels, describe_details(np.stack(planes)))])
    fits = fits[fits.max(axis=1) > _MIN_FIT]
    named_wins, shifted_wins = (int((fits[:, side] > fits[:, 1 - side]).sum()) for side in (0, 1))
    is_clear = abs(named_wins - shifted_wins) >= max(0.6 * len(fits), min(len(cases), 4))
    images, masks = series[0]
    image, mask = images[min(images)], masks[min(masks)]
    numbers = f"images are numbered from {min(images)} and the masks from {min(masks)}"
    if is_clear and shifted_wins > named_wins:
        message = (
            f"The {numbers}. The masks fit best in that order, so {image.name} is paired with {mask.name}, and so on. "
            "--set data.mask_offset=0 pairs equal numbers."
        )
        log.findings.append(Finding("warning", message, (image.name, mask.name)))
        return True
    if not is_clear and {min(images), min(masks)} == {0, 1}:
        raise InputError(
            f"the {numbers}, and their pixels do not show which mask belongs to which image",
            f"If {mask.name} is the mask of this image, add --set data.mask_offset={offset}. "
            "If equal numbers belong together, add --set data.mask_offset=0.",
            image.ref.path,
        )
    return False
