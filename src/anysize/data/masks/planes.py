"""A mask file as one plane of keys. A key is a number, or a colour packed into one; a grey colour is its level."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from anysize.errors import InputError
from anysize.geometry import Window
from anysize.io.open import open_stored
from anysize.io.views import Mapped, held, turned
from anysize.structures import RawValue
from anysize.structures.raster import Raster, glimpse

COLOUR = 1 << 40
"""Keys from here on are colours."""
BLANK = -COLOUR
"""The key of NaN."""


def key_of(value: RawValue) -> int:
    return value if isinstance(value, int) else int(pack(np.array([[value]], np.uint8))[0, 0, 0])


def value_of(key: int, as_colour: bool = False) -> RawValue:
    if key >= COLOUR:
        return key >> 16 & 255, key >> 8 & 255, key & 255
    return (key, key, key) if as_colour else key


def pack(colours: np.ndarray) -> np.ndarray:
    """(h, w, 3) colours as (h, w, 1) keys."""
    red, green, blue = (colours[:, :, band : band + 1] for band in range(3))
    grey = (red == green) & (red == blue)
    if grey.all():
        return np.ascontiguousarray(red)
    if colours.dtype != np.uint8:
        red, green, blue = (band.astype(np.int64) >> 8 * (colours.max() > 255) & 255 for band in (red, green, blue))
    packed = red.astype(np.int32) << 16 | green.astype(np.int32) << 8 | blue
    return np.where(grey, colours[:, :, :1], packed + np.int64(COLOUR))


def levels(keys: np.ndarray) -> np.ndarray:
    """(3, ...) int64 red, green and blue of keys; a number stands for all three."""
    keys = keys.astype(np.int64)
    return np.stack([np.where(keys >= COLOUR, keys >> shift & 255, keys) for shift in (16, 8, 0)])


def distance(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """How far apart keys are, as the root mean square over red, green and blue."""
    first, second = first.astype(np.int64), second.astype(np.int64)
    if max(first.max(initial=0), second.max(initial=0)) < COLOUR:
        return np.abs(first - second).astype(np.float32)
    parts = (np.square((a - b).astype(np.float32)) for a, b in zip(levels(first), levels(second), strict=True))
    return np.sqrt(sum(parts) / 3)


def runs(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The start, length and value of each run of equal pixels, row after row. Masks have few, so this is quick."""
    flat = keys.ravel()
    starts = np.concatenate([np.zeros(min(flat.size, 1), np.intp), np.flatnonzero(flat[1:] != flat[:-1]) + 1])
    return starts, np.diff(starts, append=flat.size), flat[starts]


@dataclass(frozen=True, eq=False)
class Plane:
    keys: Raster
    """One integer band, upright by the mask's own orientation. Its integer type may differ between windows."""
    palette: np.ndarray | None
    """Set where the keys are indices into it."""
    lossy: bool
    nodata: float | None
    is_turned: bool


def open_plane(path: Path, by_colour: bool) -> Plane:
    """Open a mask. With `by_colour`, a palette's colours are read in place of its indices."""
    stored = open_stored(path)
    palette = None if by_colour else stored.palette
    raster = held(stored.raster)
    if by_colour and stored.palette is not None:
        table = np.zeros(1 << 16, np.int64)
        table[: len(stored.palette)] = pack(stored.palette[None]).ravel()
        keys: Raster = Mapped(raster, table.take)
    elif raster.channels == 1 and raster.dtype.kind in "ui":
        keys = raster
    else:
        keys = _one_plane(raster, path)
    nodata = None if by_colour and stored.palette is not None else raster.nodata
    return Plane(turned(keys, stored.orientation), palette, stored.lossy, nodata, stored.orientation > 1)


def _one_plane(raster: Raster, path: Path) -> Raster:
    bands = raster.channels - raster.has_alpha
    opaque, drawn_in_alpha = 0, False
    if raster.has_alpha:
        sample = raster.read() if raster.held_bytes else glimpse(raster, 1 << 22)
        alpha, colour = sample[:, :, -1], sample[:, :, :-1]
        drawn_in_alpha = alpha.min() < alpha.max() and not colour.any()
        # Transparent pixels hide any colour, unless alpha was merely left at zero everywhere.
        if alpha.min() < alpha.max() or (not alpha.any() and (colour == colour[0, 0]).all()):
            opaque = max(int(alpha.max()) // 2, 1)

    def keys(pixels: np.ndarray) -> np.ndarray:
        if drawn_in_alpha:
            return _whole_numbers(pixels[:, :, -1:], path)
        values = _whole_numbers(pixels[:, :, :bands], path)
        if bands not in (1, 3) and (values != values[:, :, :1]).any():
            cause = f"the mask has {bands} bands that differ"
            raise InputError(cause, "Save one band of class numbers, or RGB colours.", path)
        plane = pack(values) if bands == 3 else values[:, :, :1]
        return plane * (pixels[:, :, -1:] >= opaque) if opaque else plane

    return Mapped(raster, keys)


def _whole_numbers(values: np.ndarray, path: Path) -> np.ndarray:
    if values.dtype.kind != "f":
        return values
    known = np.abs(values.astype(np.float64)) < COLOUR
    numbers = np.where(known, values, 0)
    if (numbers != np.rint(numbers)).any():
        cause = f"the mask holds fractions, such as {numbers[numbers != np.rint(numbers)][0]:.4g}"
        raise InputError(cause, "Threshold or round it to one whole number for each class.", path)
    return np.where(known, numbers.astype(np.int64), BLANK)


def foreground(keys: np.ndarray, top: int) -> np.ndarray:
    """Bool: what a binary mask marks. `top` is its highest key; blended edges are cut halfway."""
    return keys > (top // 2 if top < COLOUR else 0)


def is_flat(keys: Raster, roughly: bool) -> bool:
    """Whether a plane is made of flat areas of few values; `roughly` allows for JPEG and blended edges."""
    _, lengths, values = runs(keys.read(Window(0, 0, 2048, 2048).intersect(Window.of(keys.size))))
    if len(values) > lengths.sum() / (2 if roughly else 3):
        return False
    areas = np.sort(np.bincount(np.unique(values, return_inverse=True)[1], lengths))
    return len(areas) <= 256 or (roughly and areas[-32:].sum() >= 0.75 * areas.sum())


def looks_like_mask(path: Path, roughly: bool = False) -> bool:
    try:
        plane = open_plane(path, by_colour=False)
        return (roughly or not plane.lossy) and is_flat(plane.keys, roughly)
    except InputError:
        return False
