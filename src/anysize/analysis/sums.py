"""Sums over objects' pixels. Those of an object's parts, in several blocks or slices, merge into those of the whole."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from anysize.analysis.hulls import find_vertices, list_run_ends
from anysize.geometry import Window
from anysize.io.calibration import Calibration
from anysize.structures import IGNORE
from anysize.structures.raster import Raster
from anysize.tiling.regions import find_row_runs

HALO = 2
"""The perimeter at a pixel depends on the pixels up to this far away."""

_STRAIGHT, _DIAGONAL = np.zeros((2, 5, 5))
"""The straight and the diagonal steps that a pixel of an outline adds to the perimeter (Benkrid and Crookes, 2000).
They are indexed by how many of its neighbours on the outline share a side with it, and how many only a corner."""
_STRAIGHT[2:4, :3] = 1
_STRAIGHT[1, 1:3] = _DIAGONAL[1, 1:3] = 0.5
_DIAGONAL[0, 2] = _DIAGONAL[1, 3] = 1

_ADDED = ("areas", "calibrated_areas", "steps", "border_pixels", "moments")
_LEAST = ("classes", "starts", "minima")
_GREATEST = ("ends", "maxima")


class LabelledBlock(NamedTuple):
    """The N objects, or parts of objects, in a window."""

    window: Window
    labels: np.ndarray
    """(h, w): 1 + the index of the object at each pixel, or 0."""
    surroundings: np.ndarray
    """Covers the window and its `HALO`. Neighbours are equal if they are in one object. It is IGNORE without data."""
    keys: np.ndarray
    classes: np.ndarray
    is_last: np.ndarray
    """(N,) bool, true if no later block has a part of the object."""


@dataclass(frozen=True, eq=False)
class Sums:
    """A row for each of N objects, or parts of objects, in an image of B bands. Positions are indices (x, y, z)."""

    keys: np.ndarray
    """(N,) int64. Rows with the same key are parts of one object."""
    classes: np.ndarray
    areas: np.ndarray
    calibrated_areas: np.ndarray
    steps: np.ndarray
    """(N, 3): the horizontal, vertical and diagonal steps around the outline."""
    border_pixels: np.ndarray
    """(N,) the number of pixels beside the edge of the image or beside nodata."""
    starts: np.ndarray
    ends: np.ndarray
    """(N, 3) each: the bounding box, without its end."""
    centres: np.ndarray
    scatter: np.ndarray
    """(N, 3, 3) sums of the products of offsets from the centre. Raw moments would lose precision on a slide."""
    moments: np.ndarray
    """(N, B, 3): the count, the sum and the sum of squares of each band's values."""
    minima: np.ndarray
    maxima: np.ndarray
    outline: np.ndarray
    """Points that include the corners of the convex hulls, as `hulls` describes. They refer to rows, not to keys."""

    def __len__(self) -> int:
        return len(self.keys)

    def select(self, chosen: np.ndarray) -> Self:
        """Return the rows where `chosen` (N,) is true."""
        outline = _renumber(self.outline[chosen[self.outline[:, 0] // 2]], np.cumsum(chosen) - 1)
        names = ("keys", "centres", "scatter", *_ADDED, *_LEAST, *_GREATEST)
        return replace(self, outline=outline, **{name: getattr(self, name)[chosen] for name in names})

    @classmethod
    def merge(cls, parts: Sequence[Self]) -> Self:
        """Return one row for each key in `parts`, by ascending key."""
        keys, rows = np.unique(np.concatenate([part.keys for part in parts]), return_inverse=True)
        order = np.argsort(rows, kind="stable")
        firsts = np.searchsorted(rows[order], np.arange(len(keys)))

        def gather(name: str) -> np.ndarray:
            return np.concatenate([getattr(part, name) for part in parts])[order]

        rules = ((np.add, _ADDED), (np.fmin, _LEAST), (np.fmax, _GREATEST))
        merged = {name: rule.reduceat(gather(name), firsts) for rule, names in rules for name in names}
        areas, part_centres = gather("areas")[:, None], gather("centres")
        centres = np.add.reduceat(areas * part_centres, firsts) / merged["areas"][:, None]
        offsets = part_centres - centres[rows[order]]
        scatter = np.add.reduceat(gather("scatter") + (areas * offsets)[:, :, None] * offsets[:, None], firsts)
        rows_by_part = np.split(rows, np.cumsum([len(part) for part in parts]))
        outlines = [_renumber(part.outline, new) for part, new in zip(parts, rows_by_part, strict=False)]
        return cls(keys, centres=centres, scatter=scatter, outline=find_vertices(np.concatenate(outlines)), **merged)


def _renumber(outline: np.ndarray, new_rows: np.ndarray) -> np.ndarray:
    outline = outline.copy()
    outline[:, 0] = 2 * new_rows[outline[:, 0] >> 1] + (outline[:, 0] & 1)
    return outline


def sum_block(
    block: LabelledBlock,
    image: Raster,
    calibration: Calibration,
    z: int = 0,
) -> Sums:
    """Return the sums of the objects in a block of `image`, which has at least one."""
    window, labels, surroundings, keys, classes, _ = block
    run_starts, run_lengths, run_labels = find_row_runs(labels)
    order = np.argsort(run_labels, kind="stable")[np.count_nonzero(run_labels == 0) :]
    present, firsts, owners = np.unique(run_labels[order], return_index=True, return_inverse=True)
    (y, left), length = np.divmod(run_starts[order], window.width), run_lengths[order]
    x, corner = left + (length - 1) / 2, np.array([window.left, window.top, z])

    def reduce(rule: np.ufunc, by_pixel: np.ndarray) -> np.ndarray:
        return rule.reduceat(rule.reduceat(by_pixel, run_starts)[order], firsts)

    terms = length * np.stack([np.ones_like(x), x, y, x * x + (length**2 - 1) / 12, x * y, y * y])
    areas, sum_x, sum_y, xx, xy, yy = np.add.reduceat(terms, firsts, axis=1)
    scatter, flat = np.zeros((len(areas), 3, 3)), np.zeros(len(areas), np.int64)
    scatter[:, 0, 0], scatter[:, 1, 1] = xx - sum_x**2 / areas, yy - sum_y**2 / areas
    scatter[:, 0, 1] = scatter[:, 1, 0] = xy - sum_x * sum_y / areas
    pixel_areas = calibration.measure_areas(np.stack([x, y], axis=1) + corner[:2] + 0.5)
    steps, border_pixels = _trace_outlines(labels, surroundings, len(keys))

    pixels, bands = image.read(window), []
    for band in range(image.channels):
        values, counts = pixels[:, :, band].astype(np.float64).ravel(), areas
        known = values
        if (is_missing := _find_missing(pixels[:, :, band], image)) is not None:
            values[is_missing], known = np.nan, np.where(is_missing, 0, values)
            counts = reduce(np.add, ~is_missing * 1.0)
        sums = reduce(np.add, known), reduce(np.add, known * known)
        bands.append(np.stack([counts, *sums, reduce(np.fmin, values), reduce(np.fmax, values)], axis=1))
    by_band = np.stack(bands, axis=1)
    return Sums(
        keys=keys[present - 1],
        classes=classes[present - 1],
        areas=areas,
        calibrated_areas=np.add.reduceat(length * pixel_areas, firsts),
        steps=steps[present],
        border_pixels=border_pixels[present],
        starts=corner + np.stack([np.minimum.reduceat(left, firsts), y[firsts], flat], axis=1),
        ends=corner + np.maximum.reduceat(np.stack([left + length, y + 1, np.ones_like(y)], axis=1), firsts),
        centres=corner + np.stack([sum_x / areas, sum_y / areas, flat], axis=1),
        scatter=scatter,
        moments=by_band[:, :, :3],
        minima=by_band[:, :, 3],
        maxima=by_band[:, :, 4],
        outline=list_run_ends(owners, y + window.top, left + window.left, left + length - 1 + window.left),
    )


def _find_missing(values: np.ndarray, image: Raster) -> np.ndarray | None:
    """Return a flat mask of where one band has no data although others may, or None if it has data everywhere."""
    is_missing = ~np.isfinite(values) if values.dtype.kind == "f" else np.False_
    # In a single band, any 8-bit value is ordinary, such as the 0 for the blue of a yellow pixel.
    if image.nodata is not None and values.dtype.itemsize > 1:
        is_missing = is_missing | (values == image.nodata)
    return is_missing.ravel() if is_missing.any() else None


def _trace_outlines(labels: np.ndarray, surroundings: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return `Sums.steps` and `Sums.border_pixels` for the labels from 0 to `count`."""
    inner, is_outline = surroundings[1:-1, 1:-1], np.zeros(surroundings.shape, bool)
    for shifted in (surroundings[:-2, 1:-1], surroundings[2:, 1:-1], surroundings[1:-1, :-2], surroundings[1:-1, 2:]):
        is_outline[1:-1, 1:-1] |= inner != shifted
    chosen = np.flatnonzero(is_outline[HALO:-HALO, HALO:-HALO] & (labels > 0))
    owners, (rows, columns), width = labels.ravel()[chosen], np.divmod(chosen, labels.shape[1]), surroundings.shape[1]
    places, values, outline = (rows + HALO) * width + columns + HALO, surroundings.ravel(), is_outline.ravel()
    neighbours = places + np.array([-1, 1, -width, width, -width - 1, -width + 1, width - 1, width + 1])[:, None]
    beside = values[neighbours]
    joined = (outline[neighbours] & (beside == values[places])).view(np.uint8)
    horizontal, vertical, corners = joined[0] + joined[1], joined[2] + joined[3], joined[4:].sum(axis=0)
    sides = horizontal + vertical
    straight = _STRAIGHT[sides, corners] / sides.clip(1)
    weights = straight * horizontal, straight * vertical, _DIAGONAL[sides, corners]
    steps = np.stack([np.bincount(owners, weight, count + 1) for weight in weights], axis=1)
    return steps, np.bincount(owners[(beside[:4] == IGNORE).any(axis=0)], minlength=count + 1)
