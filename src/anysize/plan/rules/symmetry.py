"""Finding the flips and turns that make one class look like another, so that training does not use them.

Patches of each class are described by their shading and gradients, at several sizes. A transform confuses a class if
patches that clearly match their own class elsewhere in the data clearly match another once they are transformed.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import combinations, zip_longest
from typing import Any, NamedTuple

import cv2
import numpy as np

from anysize.data.dataset import Dataset, Record
from anysize.data.warp import warp_image
from anysize.errors import InputError
from anysize.geometry import Transform, Window
from anysize.plan.rules.base import Choice, Context
from anysize.structures.labels import IGNORE

PaintClasses = Callable[[Any, Transform], np.ndarray]
"""From a record's labels and a frame to (H, W) int16 on its canvas: a class index, IGNORE, or the class count for
the background between objects or points."""

_CROP_SIDE = 256
_MOST_CROPS, _MOST_WORKING_PIXELS, _MOST_SOURCE_PIXELS = 128, 600_000, 15e6
_LEVELS = 4
"""Of the image pyramid. A patch is about 16 pixels wide on each."""
_CELLS = 5 * np.array([(x, y) for y in (-1, 0, 1) for x in (-1, 0, 1)])
_CELL_SIGMA, _PATCH_SIDE, _MARGIN = 2.0, 16, 8
_ANGLES = np.arange(8) * np.pi / 4
_DIRECTIONS = np.column_stack([np.cos(_ANGLES), np.sin(_ANGLES)]).astype(np.float32)
_GRADIENT_WEIGHT, _COLOUR_WEIGHT, _LEAST_CONTRAST = 3.0, 0.15, 0.3
_REFERENCES, _QUERIES, _MOST_QUERIES_OF_A_CLASS, _FEWEST_QUERIES = 8000, 400, 48, 10
_CLEAR_RATIO = 1.3
"""A patch clearly matches a class if the nearest patch without that class is this much further away."""
_CLOSE_SHARE = 0.3
"""A transformed patch must come this close to another class: 0 is the distance of the untransformed patch from its own
class, and 1 is its distance from the others."""
_CONFUSED_SHARE = 0.3
"""Of a class's patches. Mirror images reach 0.6 to 1, and photographs and micrographs stay near 0."""

_MIRRORS = {
    "augment.flip": np.diag([-1, 1]),
    "augment.vertical_flip": np.diag([1, -1]),
    "augment.transpose": np.array([[0, 1], [1, 0]]),
}


class _Transform(NamedTuple):
    name: str
    matrix: tuple[float, ...]
    """2x2 by rows, acting on (x, y)."""


_FLIPS_AND_QUARTER_TURNS = (
    _Transform("a horizontal flip", (-1, 0, 0, 1)),
    _Transform("a vertical flip", (1, 0, 0, -1)),
    _Transform("a quarter turn", (0, -1, 1, 0)),
    _Transform("a quarter turn", (0, 1, -1, 0)),
    _Transform("a half turn", (-1, 0, 0, -1)),
    _Transform("a diagonal flip", (0, 1, 1, 0)),
    _Transform("a diagonal flip", (0, -1, -1, 0)),
)


def without_confusing_transforms(
    choices: dict[str, Choice],
    dataset: Dataset,
    context: Context,
    paint: PaintClasses,
    flip_partners: Sequence[int] | None = None,
) -> dict[str, Choice]:
    """`choices`, with 0 for each flip or rotation that would make one class look like another.

    `flip_partners` gives the class that each class is meant to become in a mirror, if that is not itself.
    """
    used = [key for key in (*_MIRRORS, "augment.rotate") if key in choices and choices[key].value]
    used = [key for key in used if context.asked.get(key, True)]
    mirrors, turns = [key for key in used if key in _MIRRORS], []
    if "augment.rotate" in used and not context.asked.keys() & {"augment.rotate", "augment.degrees"}:
        turns = _turns(choices["augment.degrees"].value[1])
    if not turns and all(key in context.asked for key in mirrors):
        return choices
    crops = list(_read_crops(dataset, context, paint))
    confusions = _find_confusions(crops, _combined(mirrors) + turns, dataset.schema.names, flip_partners)

    subsets = (subset for count in range(len(mirrors), -1, -1) for subset in combinations(mirrors, count))
    kept = next(subset for subset in subsets if not confusions.keys() & _combined(subset))
    causes = {key: _combined([key]) + _combined([*kept, key]) for key in mirrors if key not in kept}
    if turns:
        # With quarter turns, rotation is there to give every angle. Classes that have a direction get neither.
        causes["augment.rotate"] = turns + (_combined(mirrors) if "augment.transpose" in mirrors else [])
    result = dict(choices)
    for key, transforms in causes.items():
        if reasons := [confusions[transform] for transform in transforms if transform in confusions]:
            result[key] = Choice(0.0, reasons[0])
    if turns and not result["augment.rotate"].value:
        del result["augment.degrees"]
    return result


def _combined(mirrors: Sequence[str]) -> list[_Transform]:
    """All that any sequence of these mirrors gives."""
    matrices = [np.eye(2, dtype=int)]
    for key in (*mirrors, *mirrors):
        matrices += [_MIRRORS[key] @ matrix for matrix in matrices]
    reached = {tuple(matrix.ravel().tolist()) for matrix in matrices}
    return [transform for transform in _FLIPS_AND_QUARTER_TURNS if transform.matrix in reached]


def _turns(most_degrees: float) -> list[_Transform]:
    turns = []
    for degrees in np.linspace(0, most_degrees, 5 if most_degrees > 90 else 3)[1:].tolist():
        cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
        turns += [_Transform(f"a turn by {degrees:.0f} degrees", (cos, -way, way, cos)) for way in (sin, -sin)]
    return turns


def _choose_crops(dataset: Dataset, context: Context) -> Iterator[tuple[Record, Transform]]:
    """Crops at the working size that do not overlap, on each class in turn."""
    rng, records = np.random.default_rng(0), dataset.splits["train"]
    shuffled = [records[index] for index in rng.permutation(len(records))]
    places = []
    for label in rng.permutation(len(dataset.schema.classes)).tolist():
        holders = [record for record in shuffled if len(record.class_locations.get(label, ()))][:_MOST_CROPS]
        count = _MOST_CROPS // max(len(holders), 1)
        drawn = [rng.choice(record.class_locations[label], count) for record in holders]
        places.append(
            [(record, rows[turn]) for turn in range(count) for record, rows in zip(holders, drawn, strict=True)]
        )
    taken: dict[Record, list[Window]] = {}
    for record, anchor in (place for turn in zip_longest(*places) for place in turn if place):
        zoom = np.divide(context.data.working_size(record.size), record.size)
        sides = np.minimum(np.ceil(_CROP_SIDE / zoom), record.region.size).astype(int)
        first = np.array(record.region[:2])
        corner = np.clip(anchor - sides // 2, first, first + record.region.size - sides)
        window = Window(*corner.tolist(), *sides.tolist())
        if not any(window.intersect(other).area for other in taken.setdefault(record, [])):
            taken[record].append(window)
            height, width = np.maximum(np.round(sides * zoom), 1).astype(int).tolist()
            yield record, Transform.identity(record.size).crop(window).resize((height, width))


def _read_crops(dataset: Dataset, context: Context, paint: PaintClasses) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """A bounded sample of normalised crops (H, W, C) with up to three bands, each with its classes (H, W)."""
    working_pixels, opened = 0, dict[Record, int]()
    for count, (record, frame) in enumerate(_choose_crops(dataset, context)):
        if count == _MOST_CROPS or working_pixels >= _MOST_WORKING_PIXELS:
            return
        if record not in opened and len(opened) >= 2 and sum(opened.values()) > _MOST_SOURCE_PIXELS:
            continue
        try:
            image, labels = dataset.open(record)
            pixels, valid = warp_image(image, frame)
            classes = np.where(valid, paint(labels, frame), IGNORE).astype(np.int16)
        except InputError:
            continue  # Training reports a file that has become unreadable.
        opened[record] = math.prod(record.size)
        working_pixels += valid.size
        planes = dataset.survey.input.normalise(pixels, valid)
        yield np.dstack([bands.mean(axis=0) for bands in np.array_split(planes, min(len(planes), 3))]), classes


def _find_confusions(
    crops: list[tuple[np.ndarray, np.ndarray]],
    transforms: list[_Transform],
    names: Sequence[str],
    flip_partners: Sequence[int] | None,
) -> dict[_Transform, str]:
    """The transforms that confuse a class, each with a sentence that says so."""
    titles, confusions = [*(f"'{name}'" for name in names), "the background"], dict[_Transform, str]()
    for level in range(_LEVELS if crops else 0):
        if level:
            crops = [(np.atleast_3d(cv2.pyrDown(pixels)), classes[::2, ::2]) for pixels, classes in crops]
        patches = _Patches(crops)
        for label in sorted(set(patches.labels) - {len(names)}):
            partner = flip_partners[label] if flip_partners else label
            for transform, other, share in patches.confusions(label, partner, transforms):
                if share >= _CONFUSED_SHARE:
                    reason = f"{transform.name} makes {titles[label]} look like {titles[other]}"
                    confusions.setdefault(transform, reason)
    return confusions


def _feature_maps(pixels: np.ndarray) -> np.ndarray:
    """(H, W, 8 + C), smoothed over a cell: how steeply the pixels rise in eight directions, and the pixels."""
    across, down = (cv2.Sobel(pixels, -1, *order, scale=_GRADIENT_WEIGHT / 8) for order in ((1, 0), (0, 1)))
    bands = pixels.shape[2]
    energy = np.zeros((*pixels.shape[:2], len(_DIRECTIONS)), np.float32)
    for band in range(bands):
        slopes = np.dstack([np.atleast_3d(across)[:, :, band], np.atleast_3d(down)[:, :, band]])
        energy += np.maximum(slopes @ _DIRECTIONS.T, 0) ** 2
    maps = cv2.GaussianBlur(np.dstack([energy / bands, pixels]), (9, 9), _CELL_SIGMA)
    maps[:, :, : len(_DIRECTIONS)] = np.sqrt(maps[:, :, : len(_DIRECTIONS)])
    return maps


class _Patches:
    """Reference patches of every class on one level of the pyramid. The crops lie below each other in one plane."""

    def __init__(self, crops: list[tuple[np.ndarray, np.ndarray]]) -> None:
        width = max(classes.shape[1] for _, classes in crops)
        maps, planes = [], []
        for pixels, classes in crops:
            padding = (_MARGIN, _MARGIN), (_MARGIN, _MARGIN + width - classes.shape[1])
            maps.append(np.pad(_feature_maps(pixels), (*padding, (0, 0)), mode="edge"))
            planes.append(np.pad(classes, padding, constant_values=IGNORE))
        self._maps, self._classes = np.concatenate(maps), np.concatenate(planes)
        self.labels: list[int] = np.flatnonzero(np.bincount(self._classes[self._classes != IGNORE])).tolist()
        rng, drawn = np.random.default_rng(0), [np.empty(0, np.intp)]
        # Flat ground is alike in every direction, so pixels are drawn by the strength of their gradients.
        weights = self._maps[:, :, : len(_DIRECTIONS)].sum(axis=2).ravel() ** 2 + 1e-9
        for label in self.labels:
            pixels = np.flatnonzero(self._classes == label)
            keys = rng.exponential(size=len(pixels)) / weights[pixels]
            first = np.flatnonzero(keys <= np.quantile(keys, min(_REFERENCES / len(self.labels) / len(keys), 1)))
            drawn.append(pixels[first[np.argsort(keys[first])]])
        self._points = np.column_stack(np.unravel_index(np.concatenate(drawn), self._classes.shape)[::-1])
        self._references = self._describe(self._points, np.eye(2))
        self._centres = self._classes[self._points[:, 1], self._points[:, 0]]
        offsets = np.array([(x, y) for y in (-2, 0, 2) for x in (-2, 0, 2)])
        around = self._points[:, None] + offsets
        self._around = self._classes[around[..., 1], around[..., 0]]

    def confusions(
        self, label: int, partner: int, transforms: list[_Transform]
    ) -> Iterator[tuple[_Transform, int, float]]:
        """For each transform, the class that it most often makes of `label`, and the share of patches that change."""
        count = min(max(_QUERIES // len(self.labels), _FEWEST_QUERIES), _MOST_QUERIES_OF_A_CLASS)
        points = self._points[self._centres == label][:count]
        if len(points) < _FEWEST_QUERIES:
            return
        # A patch must be recognised from other places, and not from its own pixels.
        overlapping = (np.abs(points[:, None] - self._points) < _PATCH_SIDE).all(axis=2)
        same, other, _ = self._nearest(points, np.eye(2), label, overlapping)
        clear = np.isfinite(other) & (other > _CLEAR_RATIO * same)
        if clear.mean() < _CONFUSED_SHARE:
            return
        close = (same + _CLOSE_SHARE * (other - same))[clear]
        for transform in transforms:
            matrix = np.reshape(transform.matrix, (2, 2))
            expected = partner if np.linalg.det(matrix) < 0 else label
            same, other, found = self._nearest(points[clear], matrix, expected, overlapping[clear])
            # A transformed patch that is like nothing in the data does no harm, so it must also come close.
            changed = (same > _CLEAR_RATIO * other) & (other < close)
            if changed.any():
                yield transform, int(np.bincount(found[changed]).argmax()), changed.sum() / len(points)

    def _nearest(
        self, points: np.ndarray, matrix: np.ndarray, label: int, excluded: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The distances (N,) to the nearest reference with `label` and without it, and the class of the latter."""
        queries, references = self._describe(points, matrix), self._references
        squares = np.einsum("ij,ij->i", references, references) - 2 * queries @ references.T
        squares += np.einsum("ij,ij->i", queries, queries)[:, None]
        squares[excluded] = np.inf
        holds = (self._around == label).any(axis=1)
        same, others = np.where(holds, squares, np.inf).min(axis=1), np.where(holds, np.inf, squares)
        # Without a floor, rounding would decide between patches that are equal.
        distances = np.sqrt(np.maximum([same, others.min(axis=1)], 1e-4))
        return distances[0], distances[1], self._centres[others.argmin(axis=1)]

    def _describe(self, points: np.ndarray, matrix: np.ndarray) -> np.ndarray:
        """(N, D) descriptors of the patches at `points` (N, 2) as (x, y), as they would be after the transform."""
        cells = points[:, None] + np.round(_CELLS @ matrix).astype(int)
        values = self._maps[cells[..., 1], cells[..., 0]]
        # Each direction comes from the one or two that the transform turns into it.
        between = np.arccos(np.clip(_DIRECTIONS @ (_DIRECTIONS @ matrix).T, -1, 1))
        gradients = values[:, :, : len(_DIRECTIONS)] @ np.maximum(1 - between / _ANGLES[1], 0).astype(np.float32)
        shades = values[:, :, len(_DIRECTIONS) :]
        colour = shades.mean(axis=1, keepdims=True)
        pattern = np.dstack([gradients, shades - colour]).reshape(len(points), len(_CELLS) * values.shape[2])
        pattern /= np.linalg.norm(pattern, axis=1, keepdims=True) + _LEAST_CONTRAST
        return np.hstack([pattern, _COLOUR_WEIGHT * colour[:, 0]])
