"""Deciding whether run lengths go down the columns or along the rows, which their table does not say."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from anysize.errors import InputError
from anysize.formats.annotations import FindingLog
from anysize.formats.rle import RLE, difference
from anysize.geometry import Size, Window
from anysize.io.open import open_raster

_SAMPLED_MASKS = 60
_CLEAR_RATIO = 1.5
"""One order is right if the outlines of the masks are this many times longer in the other."""
_MAX_STREAK_SHARE = 0.9
"""If more of their pixels than this have no neighbour in the next line, masks are wrapped at the wrong length."""
_RIM = 3
"""The pixels up to this far inside an outline are compared with those up to this far outside."""
_MAX_WINDOW_SIDE = 512
_MIN_T_VALUE = 3
_ASK = "Add --set data.rle_order=columns, which is usual, or --set data.rle_order=rows. Check the result with --report."


class Ranges(NamedTuple):
    """A mask as sorted, disjoint ranges of pixel numbers that start at 0."""

    starts: np.ndarray
    stops: np.ndarray
    size: Size
    image: Path


def decode_ranges(mask: Ranges, by_rows: bool) -> RLE:
    if by_rows:
        return RLE.from_ranges(mask.starts, mask.stops, mask.size[1]).transpose()
    return RLE.from_ranges(mask.starts, mask.stops, mask.size[0])


def choose_order(masks: Sequence[Ranges], path: Path, log: FindingLog) -> bool:
    """Return whether the runs go along the rows. Raises InputError if neither the masks nor the images show it."""
    masks = [masks[number] for number in np.random.default_rng(0).permutation(len(masks))[:_SAMPLED_MASKS]]
    if not masks:
        return False
    # Wrapped at the wrong length, a shape falls apart into streaks.
    by_columns, by_rows = ([_count_edge_pixels(mask, mask.size[axis]) for mask in masks] for axis in (0, 1))
    shares = np.minimum(by_columns, by_rows) / [(mask.stops - mask.starts).sum() for mask in masks]
    if np.median(shares) > _MAX_STREAK_SHARE and np.median([len(mask.starts) for mask in masks]) > 3:
        cause = "its runs form no shapes on images of this size, down the columns or along the rows"
        remedy = "If the images were resized, add the columns height and width with the size that was labelled."
        raise InputError(cause, remedy, path)
    if max(sum(by_columns), sum(by_rows)) >= _CLEAR_RATIO * min(sum(by_columns), sum(by_rows)):
        return sum(by_rows) < sum(by_columns)
    # On a square image the two orders mirror each other, and only the image can tell them apart.
    readings = [(mask, decode_ranges(mask, False), decode_ranges(mask, True)) for mask in masks]
    readings = [(mask, first, second) for mask, first, second in readings if difference(first, second).area]
    if not readings:
        return False
    contrasts = np.array([_measure_contrasts(mask, both) for mask, *both in readings])
    gains = np.log((contrasts[:, 1] + 1e-3) / (contrasts[:, 0] + 1e-3))
    is_clear = len(gains) > 2 and abs(gains.mean()) * len(gains) ** 0.5 > _MIN_T_VALUE * gains.std(ddof=1)
    if not (
        (is_clear and abs(gains.mean()) > np.log(_CLEAR_RATIO)) or (np.abs(gains.sum()) >= len(gains) * np.log(10))
    ):
        raise InputError(
            "neither its masks nor the images show whether its runs go down the columns or along the rows", _ASK, path
        )
    order, other = ("rows", "columns") if gains.mean() > 0 else ("columns", "rows")
    message = (
        f"Runs are read by {order}, which fits the edges in the images; --set data.rle_order={other} changes that."
    )
    log.add("note", message, path)
    return order == "rows"


def _count_edge_pixels(mask: Ranges, line_length: int) -> int:
    """Count the pixels that have no neighbour in the line before theirs."""
    rle = RLE.from_ranges(mask.starts, mask.stops, line_length)
    return difference(rle, rle.shift(0, 1)).area


def _measure_contrasts(mask: Ranges, readings: Sequence[RLE]) -> list[float]:
    """Return for each reading how much the image differs between the two sides of its outline."""
    from scipy.ndimage import binary_dilation

    try:
        image = open_raster(mask.image)
    except InputError:
        return [0.0] * len(readings)
    contrasts = []
    for reading in readings:
        rle = reading.resize(mask.size, image.size)
        if not rle.area:
            return [0.0] * len(readings)
        half = _MAX_WINDOW_SIDE // 2
        box = rle.window
        around_first_run = Window(int(rle.tops[0]) - half, int(rle.columns[0]) - half, 2 * half, 2 * half)
        window = Window.between(box.top - _RIM, box.left - _RIM, box.bottom + _RIM, box.right + _RIM)
        window = window.intersect(around_first_run).intersect(Window.of(image.size))
        pixels, inside = np.nan_to_num(image.read(window).astype(np.float64)), rle.decode(window)
        inner = inside & binary_dilation(~inside, iterations=_RIM)
        outer = ~inside & binary_dilation(inside, iterations=_RIM)
        if not (inner.any() and outer.any()):
            return [0.0] * len(readings)
        contrasts.append(float(np.linalg.norm(pixels[inner].mean(axis=0) - pixels[outer].mean(axis=0))))
    # Each pair is scaled alike, so that the images' range does not matter.
    return [contrast / (max(contrasts) or 1) for contrast in contrasts]
