"""The connected parts of each value of a mask, found on its runs, so that a huge mask is never held whole."""

from pathlib import Path

import numpy as np

from anysize.data.annotated.spans import Spans, ranges
from anysize.data.masks.planes import runs
from anysize.errors import InputError
from anysize.geometry import Window
from anysize.structures.raster import Raster

MAX_PIECES = 1 << 22
_STRIP_WIDTH = 256

Pieces = dict[int, list[Spans]]


def pieces_of(plane: Raster, background: int, path: Path) -> Pieces:
    """By value, ascending. Pixels that touch at a corner are connected."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    height, width = plane.size
    values, columns, tops, bottoms = table = _table(plane, background)
    # One ascending number for value, column and row finds each run's neighbours in the next column by bisection.
    origins = (np.unique(values, return_inverse=True)[1] * (width + 1) + columns) * (height + 1)
    firsts = np.searchsorted(origins + bottoms, origins + height + 1 + tops)
    links = ranges(firsts, np.searchsorted(origins + tops, origins + height + 1 + bottoms, side="right"))
    count, owners = connected_components(coo_array((np.ones(len(links[0]), bool), links), (len(values),) * 2))
    if count > MAX_PIECES:
        raise InputError(f"the mask has {count:,} parts, and the limit is {MAX_PIECES:,}", "Cut it into tiles.", path)
    pieces: Pieces = {}
    for part in np.split(table[:, np.argsort(owners, kind="stable")], np.cumsum(np.bincount(owners)), axis=1)[:-1]:
        pieces.setdefault(int(part[0, 0]), []).append(Spans(*part[1:]))
    return pieces


def spans_by_value(plane: Raster, background: int) -> dict[int, Spans]:
    """All the pixels of each value, ascending."""
    table = _table(plane, background)
    values, firsts = np.unique(table[0], return_index=True)
    return dict(zip(values.tolist(), (Spans(*part) for part in np.split(table[1:], firsts[1:], axis=1)), strict=False))


def _table(plane: Raster, background: int) -> np.ndarray:
    """(4, N) int64: the value, column, top and bottom of each vertical run, in that order."""
    height, width = plane.size
    strips = (Window(0, left, height, min(_STRIP_WIDTH, width - left)) for left in range(0, width, _STRIP_WIDTH))
    table = np.concatenate([_runs(plane.read(strip)[:, :, 0], strip.left, background) for strip in strips], axis=1)
    return table[:, np.argsort(table[0], kind="stable")]


def _runs(strip: np.ndarray, left: int, background: int) -> np.ndarray:
    height = len(strip)
    starts, lengths, values = runs(strip.T)
    starts, lengths, values = (own[values != background] for own in (starts, lengths, values))
    run, columns = ranges(starts // height, -(-(starts + lengths) // height))
    tops = starts[run] - columns * height
    return np.array(
        [values[run], columns + left, np.maximum(tops, 0), np.minimum(tops + lengths[run], height)], np.int64
    )
