"""Mask values that are unlikely to be separate classes: those that nobody could tell apart, and shades of a colour."""

from collections.abc import Sequence

import numpy as np

from anysize.errors import InputError
from anysize.findings import format_option
from anysize.formats.masks.noise import MAX_DRIFT
from anysize.formats.masks.planes import COLOUR, unpack_colours
from anysize.formats.masks.values import MaskScan, describe_keys

_MAX_COLOUR_STEP, _MAX_GREY_STEP = 8, 2
_MIN_LEVEL = 32
"""Lower values are class numbers, which differ by one as a rule."""
_MAX_KEYS, _MAX_GREYS = 64, 12
"""More greys than this are class numbers, of which some lie close together by chance."""
_SAME_HUE = 0.995
"""The cosine between two colours of which one is the other in less light."""


def are_numbered_in_one_band(keys: Sequence[int]) -> bool:
    """Return whether keys are one colour with 0, 1, 2 and so on in one band, as simulators number objects."""
    if len(keys) < 3 or max(keys) < COLOUR:
        return False
    colours = unpack_colours(np.array(keys))
    varies = np.ptp(colours, axis=1) > 0
    # With zeros in the other bands, the numbers may as well be classes.
    return bool(varies.sum() == 1 and colours[~varies].any() and colours[varies].max() <= 2 * len(keys))


def check_distinct(keys: Sequence[int], scan: MaskScan, may_be_shaded: bool) -> None:
    """Raise an error if some of the keys, which nothing names, may be one class. The options settle it."""
    if not 2 < len(keys) <= (_MAX_KEYS if max(keys) >= COLOUR else _MAX_GREYS):
        return
    if sum(0 < key < _MIN_LEVEL for key in keys) > 1:  # Class numbers such as 7, 26, 32 and 33.
        return
    from scipy.sparse.csgraph import connected_components

    colours = unpack_colours(np.array(keys)).T
    are_shades = _find_shades(colours) & may_be_shaded
    groups = connected_components(_find_similar(colours, max(keys) >= COLOUR) | are_shades)[1]
    sizes = np.bincount(groups)[groups]
    # A run of three or more grey levels is a numbering.
    is_doubtful = sizes > 1 if max(keys) >= COLOUR else sizes == 2
    if not is_doubtful.any():
        return
    firsts = [int(np.argmax(groups == groups[index])) if is_doubtful[index] else index for index in range(len(keys))]
    names = ",".join("background" if keys[first] == 0 else f"class{first}" for first in firsts)
    doubtful = [key for key, flag in zip(keys, is_doubtful, strict=True) if flag]
    likeness = "are shades of one colour, as in a rendering" if are_shades.any() else "can hardly be told apart"
    remedy = (
        f"If they are one class, add --task semantic {format_option('data.names', f'[{names}]')}; the names are those "
        f"of {describe_keys(keys)} in turn, and any values with one name are merged. "
        "If each value is a class, add --task semantic --set data.ids=classes."
    )
    if not may_be_shaded:
        remedy += " If each value is one object, add --task instance --set data.ids=objects."
    raise InputError(
        f"the mask values {describe_keys(doubtful)} {likeness}", remedy, scan.find_masks_with(doubtful)[0].path
    )


def _find_similar(colours: np.ndarray, in_colour: bool) -> np.ndarray:
    """Return (N, N): which of the (N, 3) colours are nearly equal. Black is like no other."""
    steps, highest = np.abs(colours[:, None] - colours), colours.max(axis=1)
    is_level = (highest >= _MIN_LEVEL) & (highest <= 255)
    if not in_colour:
        return (steps.max(axis=2) <= _MAX_GREY_STEP) & is_level & is_level[:, None]
    if colours.any(axis=0).sum() < 2:  # Class numbers are saved in one band.
        return np.zeros(steps.shape[:2], bool)
    # In nearly black colours, the band with the most values may number objects, while another holds their class.
    numbers = np.argmax([len(np.unique(band)) for band in colours[highest > 0].T])
    has_same_class = ~np.delete(steps, numbers, axis=2).any(axis=2)
    is_close = (steps.max(axis=2) <= _MAX_COLOUR_STEP) & (highest > 0) & (highest[:, None] > 0)
    return is_close & (has_same_class | (is_level & is_level[:, None]))


def _find_shades(colours: np.ndarray) -> np.ndarray:
    """Return (N, N): which of the (N, 3) colours have one hue. Palettes such as Pascal VOC's have steps of 64."""
    is_round = (np.abs(colours - 64 * np.rint(colours / 64)) <= MAX_DRIFT).all(axis=1)
    is_lit = (np.ptp(colours, axis=1) >= _MIN_LEVEL) & ~is_round
    directions = colours / np.maximum(np.linalg.norm(colours, axis=1, keepdims=True), 1)
    return (directions @ directions.T >= _SAME_HUE) & is_lit & is_lit[:, None] & ~np.eye(len(colours), dtype=bool)
