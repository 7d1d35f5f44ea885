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
from anysize.formats.masks.comparing import (
    describe_details,
    measure_edge_contrast,
    measure_fit,
    read_thumbnail,
    sample_evenly,
    shrink,
)
from anysize.formats.masks.names import ImageFile, Pair
from anysize.formats.masks.pairing import PairingResult
from anysize.formats.masks.planes import open_plane
from anysize.io.open import open_raster

_SAMPLED_MASKS = 16
_SIDE = 64
_MIN_FITS = np.array([0.03, 0.1])
"""The fit of regions and the contrast of edges stay below these for a mask and an unrelated image."""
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
    measured = []
    for mask, *candidates in sample_evenly(cases, _SAMPLED_MASKS):
        with suppress(InputError):
            measured.append(_measure_fits(mask, candidates))
    fits = np.reshape(measured, (-1, 2, 2))
    # Each mask has a vote by each measure by which it fits either image.
    can_vote = fits.max(axis=2) > _MIN_FITS
    votes = (np.sign(fits[:, :, 1] - fits[:, :, 0]) * can_vote).sum(axis=0)
    clear_votes = votes[np.abs(votes) >= np.maximum(0.6 * can_vote.sum(axis=0), min(len(cases), 4))]
    is_clear = len(set(np.sign(clear_votes))) == 1
    images, masks = series[0]
    image, mask = images[min(images)], masks[min(masks)]
    numbers = f"images are numbered from {min(images)} and the masks from {min(masks)}"
    if is_clear and clear_votes[0] > 0:
        message = (
            f"The {numbers}. The masks fit best in that order, so {image.name} is paired with {mask.name}, and so on. "
            "--set data.mask_offset=0 pairs equal numbers."
        )
        log.findings.append(Finding("warning", message, (image.name, mask.name)))
        return True
    if is_clear or {min(images), min(masks)} != {0, 1}:
        return False
    cause = f"the {numbers}, and their pixels do not show which mask belongs to which image"
    remedy = (
        f"If {mask.name} is the mask of {image.name}, add --set data.mask_offset={offset}. "
        "If equal numbers belong together, add --set data.mask_offset=0."
    )
    if 2 * (fits.min(axis=2) > _MIN_FITS).any(axis=1).sum() <= len(fits):
        raise InputError(cause, remedy, image.ref.path)
    # The frames of a slow video are so alike that either choice gives nearly the same labels.
    message = f"The {numbers}. The masks fit either way, and equal numbers are paired. {remedy}"
    log.findings.append(Finding("warning", message, (image.name, mask.name)))
    return False


def _measure_fits(mask: ImageFile, images: Sequence[ImageFile]) -> np.ndarray:
    """Return (2, N): the fit of the mask's regions to each image, and the contrast of its edges in each."""
    keys = open_plane(mask.ref, by_colour=False).keys
    # Enlarging would put gradients on all borders of pixels, and so on all edges of the mask.
    side = max(min(keys.size), 2)
    labels = read_thumbnail(keys, side)[:, :, 0]
    planes = [read_thumbnail(open_raster(image.ref), side).mean(axis=2) for image in images]
    details = describe_details(np.stack([shrink(plane, _SIDE) for plane in planes]))
    return np.array([measure_fit(labels, details), [measure_edge_contrast(labels, plane) for plane in planes]])
