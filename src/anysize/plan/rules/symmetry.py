"""Finding the flips and rotations that make one class look like another, so that training does not use them.

Patches of each class are described by their shading and gradients, at several sizes. A transform confuses a class if
patches that clearly match their own class elsewhere in the data clearly match another once they are transformed.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import combinations, zip_longest
from typing import Any, NamedTuple

import cv2
import numpy as np

from anysize.data.dataset import Record
from anysize.data.warp import warp_image
from anysize.errors import InputError
from anysize.geometry import Transform, Window
from anysize.io.intensity import Stretch
from anysize.plan.rules.base import Choice, Choices, TrainingSetup
from anysize.structures.labels import IGNORE

PaintClasses = Callable[[Any, Transform], np.ndarray]
"""Draws an image's labels as (H, W) int16 on the canvas of a transform. A pixel is a class index, IGNORE, or the
number of classes for the background between objects or points."""

_CROP_SIDE = 256
_MAX_CROPS, _MAX_WORKING_PIXELS, _MAX_SOURCE_PIXELS = 128, 600_000, 15e6
_PYRAMID_LEVELS = 4
_CELLS = 5 * np.array([(x, y) for y in (-1, 0, 1) for x in (-1, 0, 1)])
"""The (x, y) offsets of the 3x3 cells of a patch, which is about 16 pixels wide on each pyramid level."""
_CELL_SIGMA, _PATCH_SIDE, _MARGIN = 2.0, 16, 8
_ANGLES = np.arange(8) * np.pi / 4
_DIRECTIONS = np.column_stack([np.cos(_ANGLES), np.sin(_ANGLES)]).astype(np.float32)
_GRADIENT_WEIGHT, _COLOUR_WEIGHT, _MIN_CONTRAST = 3.0, 0.15, 0.3
_REFERENCES, _QUERIES, _MAX_QUERIES_PER_CLASS, _MIN_QUERIES = 8000, 400, 48, 10
_CLEAR_RATIO = 1.3
"""A patch clearly matches a class if the nearest patch without that class is this much further away."""
_CLOSE_SHARE = 0.3
"""A transformed patch must come this close to another class: 0 is the distance of the untransformed patch from its own
class, and 1 is its distance from the others."""
_CONFUSED_SHARE = 0.3
"""A class is confused if this share of its patches are. Mirror images reach 0.6 to 1, and photographs stay near 0."""

_MIRRORS = {
    "augment.flip": np.diag([-1, 1]),
    "augment.vertical_flip": np.diag([1, -1]),
    "augment.transpose": np.array([[0, 1], [1, 0]]),
}


class _Symmetry(NamedTuple):
    """A flip or a rotation about the centre of a patch."""

    name: str
    matrix: tuple[float, ...]
    """The 2x2 matrix that acts on (x, y), row by row."""


_FLIPS_AND_QUARTER_TURNS = (
    _Symmetry("a horizontal flip", (-1, 0, 0, 1)),
    _Symmetry("a vertical flip", (1, 0, 0, -1)),
    _Symmetry("a quarter turn", (0, -1, 1, 0)),
    _Symmetry("a quarter turn", (0, 1, -1, 0)),
    _Symmetry("a half turn", (-1, 0, 0, -1)),
    _Symmetry("a diagonal flip", (0, 1, 1, 0)),
    _Symmetry("a diagonal flip", (0, -1, -1, 0)),
)


def disable_confusing_transforms(
    choices: Choices, setup: TrainingSetup, paint: PaintClasses, flip_partners: Sequence[int] | None = None
) -> Choices:
    """Return `choices` with a probability of 0 for each flip or rotation that would make one class look like another.

    `flip_partners` gives the class that each class is meant to become in a mirror, if that is not itself.
    """
    used = [key for key in (*_MIRRORS, "augment.rotate") if key in choices and choices[key].value]
    used = [key for key in used if setup.requested.get(key, True)]
    mirrors = [key for key in used if key in _MIRRORS]
    rotations: list[_Symmetry] = []
    if "augment.rotate" in used and not setup.requested.keys() & {"augment.rotate", "augment.degrees"}:
        rotations = _list_rotations(choices["augment.degrees"].value[1])
    if not rotations and all(key in setup.requested for key in mirrors):
        return choices
    crops = list(_read_crops(setup, paint))
    candidates = _combine_mirrors(mirrors) + rotations
    confusions = _find_confusions(crops, candidates, setup.dataset.schema.names, flip_partners)

    # Keep the largest set of mirrors whose combinations confuse no class.
    subsets = (subset for count in range(len(mirrors), -1, -1) for subset in combinations(mirrors, count))
    kept = next(subset for subset in subsets if not confusions.keys() & _combine_mirrors(subset))
    causes = {key: _combine_mirrors([key]) + _combine_mirrors([*kept, key]) for key in mirrors if key not in kept}
    if rotations:
        # With transposition on, rotation only adds the angles between quarter turns, so it is disabled with them.
        causes["augment.rotate"] = rotations + (_combine_mirrors(mirrors) if "augment.transpose" in mirrors else [])
    result = dict(choices)
    for key, transforms in causes.items():
        if reasons := [confusions[transform] for transform in transforms if transform in confusions]:
            result[key] = Choice(0.0, f"This is off, because {reasons[0]}.")
    if rotations and not result["augment.rotate"].value:
        del result["augment.degrees"]
    return result


def _combine_mirrors(mirrors: Sequence[str]) -> list[_Symmetry]:
    """Return every flip and quarter turn that some sequence of these mirrors produces."""
    matrices = [np.eye(2, dtype=int)]
    for key in (*mirrors, *mirrors):
        matrices += [_MIRRORS[key] @ matrix for matrix in matrices]
    reached = {tuple(matrix.ravel().tolist()) for matrix in matrices}
    return [transform for transform in _FLIPS_AND_QUARTER_TURNS if transform.matrix in reached]


def _list_rotations(max_degrees: float) -> list[_Symmetry]:
    rotations = []
    for degrees in np.linspace(0, max_degrees, 5 if max_degrees > 90 else 3)[1:].tolist():
        cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
        rotations += [_Symmetry(f"a turn by {degrees:.0f} degrees", (cos, -sine, sine, cos)) for sine in (sin, -sin)]
    return rotations


def _choose_crops(setup: TrainingSetup) -> Iterator[tuple[Record, Transform]]:
    """Yield crops at the working size that do not overlap, centred on each class in turn."""
    rng, records = np.random.default_rng(0), setup.dataset.splits["train"]
    shuffled = [records[index] for index in rng.permutation(len(records))]
    locations = []
    for label in rng.permutation(len(setup.dataset.schema.classes)).tolist():
        with_class = [record for record in shuffled if len(record.class_locations.get(label, ()))][:_MAX_CROPS]
        count = _MAX_CROPS // max(len(with_class), 1)
        drawn = [(record, rng.choice(record.class_locations[label], count)) for record in with_class]
        locations.append([(record, centres[index]) for index in range(count) for record, centres in drawn])
    taken: dict[Record, list[Window]] = {}
    round_robin = (location for row in zip_longest(*locations) for location in row if location)
    for record, centre in round_robin:
        scale = np.divide(setup.data.working_size(record.rescaled_size), record.size)
        sides = np.minimum(np.ceil(_CROP_SIDE / scale), record.region.size).astype(int)
        origin = np.array(record.region[:2])
        corner = np.clip(centre - sides // 2, origin, origin + record.region.size - sides)
        window = Window(*corner.tolist(), *sides.tolist())
        if not any(window.intersect(other).area for other in taken.setdefault(record, [])):
            taken[record].append(window)
            height, width = np.maximum(np.round(sides * scale), 1).astype(int).tolist()
            yield record, Transform.identity(record.size).crop(window).resize((height, width))


def _read_crops(setup: TrainingSetup, paint: PaintClasses) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield a bounded sample of normalised crops (H, W, C) with up to three channels, each with its classes (H, W)."""
    working_pixels, opened, stretches = 0, dict[Record, int](), dict[Record, Stretch]()
    for count, (record, transform) in enumerate(_choose_crops(setup)):
        if count == _MAX_CROPS or working_pixels >= _MAX_WORKING_PIXELS:
            return
        if record not in opened and len(opened) >= 2 and sum(opened.values()) > _MAX_SOURCE_PIXELS:
            continue
        try:
            image, labels = setup.dataset.open(record)
            pixels, valid = warp_image(image, transform)
            if record not in stretches:
                stretches[record] = Stretch.measure(image, setup.dataset.survey.input)
            classes = np.where(valid, paint(labels, transform), IGNORE).astype(np.int16)
        except InputError:
            continue  # Training reports a file that has become unreadable.
        opened[record] = math.prod(record.size)
        working_pixels += valid.size
        channels = setup.dataset.survey.input.normalise(stretches[record].apply(pixels), valid)
        groups = np.array_split(channels, min(len(channels), 3))
        yield np.dstack([group.mean(axis=0) for group in groups]), classes


def _find_confusions(
    crops: list[tuple[np.ndarray, np.ndarray]],
    transforms: list[_Symmetry],
    names: Sequence[str],
    flip_partners: Sequence[int] | None,
) -> dict[_Symmetry, str]:
    """Return the transforms that confuse a class, each with a clause that says which class."""
    if not crops:
        return {}
    titles = [*(f"'{name}'" for name in names), "the background"]
    confusions: dict[_Symmetry, str] = {}
    for level in range(_PYRAMID_LEVELS):
        if level:
            crops = [(np.atleast_3d(cv2.pyrDown(pixels)), classes[::2, ::2]) for pixels, classes in crops]
        patches = _Patches(crops)
        for label in sorted(set(patches.labels) - {len(names)}):
            partner = flip_partners[label] if flip_partners else label
            for transform, other, share in patches.find_confusions(label, partner, transforms):
                if share >= _CONFUSED_SHARE:
                    reason = f"{transform.name} makes {titles[label]} look like {titles[other]}"
                    confusions.setdefault(transform, reason)
    return confusions


def _compute_feature_maps(pixels: np.ndarray) -> np.ndarray:
    """Return (H, W, 8 + C) maps, smoothed over one cell: the gradient strength in eight directions, and the pixels."""
    dx, dy = (cv2.Sobel(pixels, -1, *order, scale=_GRADIENT_WEIGHT / 8) for order in ((1, 0), (0, 1)))
    channels = pixels.shape[2]
    energy = np.zeros((*pixels.shape[:2], len(_DIRECTIONS)), np.float32)
    for channel in range(channels):
        gradients = cv2.merge([np.atleast_3d(dx)[:, :, channel], np.atleast_3d(dy)[:, :, channel]])
        along = gradients.reshape(-1, 2) @ _DIRECTIONS.T
        energy += np.square(np.maximum(along, 0, out=along), out=along).reshape(energy.shape)
    maps = cv2.GaussianBlur(np.dstack([energy / channels, pixels]), (9, 9), _CELL_SIGMA)
    maps[:, :, : len(_DIRECTIONS)] = np.sqrt(maps[:, :, : len(_DIRECTIONS)])
    return maps


class _Patches:
    """Reference patches of every class on one level of the pyramid. The crops are stacked into one tall image."""

    def __init__(self, crops: list[tuple[np.ndarray, np.ndarray]]) -> None:
        width = max(classes.shape[1] for _, classes in crops)
        maps, class_maps = [], []
        for pixels, classes in crops:
            padding = (_MARGIN, _MARGIN), (_MARGIN, _MARGIN + width - classes.shape[1])
            maps.append(np.pad(_compute_feature_maps(pixels), (*padding, (0, 0)), mode="edge"))
            class_maps.append(np.pad(classes, padding, constant_values=IGNORE))
        self._maps, self._classes = np.concatenate(maps), np.concatenate(class_maps)
        self.labels: list[int] = np.flatnonzero(np.bincount(self._classes[self._classes != IGNORE])).tolist()
        rng, drawn = np.random.default_rng(0), [np.empty(0, np.intp)]
        # Flat areas look the same in every direction, so pixels are drawn by the strength of their gradients.
        weights = self._maps[:, :, : len(_DIRECTIONS)].sum(axis=2).ravel() ** 2 + 1e-9
        for label in self.labels:
            pixels = np.flatnonzero(self._classes == label)
            keys = rng.exponential(size=len(pixels)) / weights[pixels]
            # Taking the smallest keys is weighted sampling without replacement.
            fraction = min(_REFERENCES / len(self.labels) / len(keys), 1)
            smallest = np.flatnonzero(keys <= np.quantile(keys, fraction))
            drawn.append(pixels[smallest[np.argsort(keys[smallest])]])
        self._points = np.column_stack(np.unravel_index(np.concatenate(drawn), self._classes.shape)[::-1])
        self._references = self._describe(self._points, np.eye(2))
        self._squared_norms = np.einsum("ij,ij->i", self._references, self._references)
        self._centre_classes = self._classes[self._points[:, 1], self._points[:, 0]]
        offsets = np.array([(x, y) for y in (-2, 0, 2) for x in (-2, 0, 2)])
        around = self._points[:, None] + offsets
        self._nearby_classes = self._classes[around[..., 1], around[..., 0]]

    def find_confusions(
        self, label: int, partner: int, transforms: list[_Symmetry]
    ) -> Iterator[tuple[_Symmetry, int, float]]:
        """Yield each transform with the class that `label` then most often matches, and the share of such patches."""
        count = min(max(_QUERIES // len(self.labels), _MIN_QUERIES), _MAX_QUERIES_PER_CLASS)
        points = self._points[self._centre_classes == label][:count]
        if len(points) < _MIN_QUERIES:
            return
        # A patch must not match references that share its pixels.
        in_x, in_y = (np.abs(points[:, None, axis] - self._points[:, axis]) < _PATCH_SIDE for axis in (0, 1))
        norms = np.where(in_x & in_y, np.inf, self._squared_norms)
        (same,), (other,), _ = self._match(points, [np.eye(2)], label, norms)
        clear = np.isfinite(other) & (other > _CLEAR_RATIO * same)
        if clear.mean() < _CONFUSED_SHARE:
            return
        close = same[clear] + _CLOSE_SHARE * (other[clear] - same[clear])
        matrices = [np.reshape(transform.matrix, (2, 2)) for transform in transforms]
        expected = [partner if np.linalg.det(matrix) < 0 else label for matrix in matrices]
        for target in set(expected):
            chosen = [index for index, value in enumerate(expected) if value == target]
            same, other, found = self._match(points[clear], [matrices[index] for index in chosen], target, norms[clear])
            # A transformed patch that is like nothing in the data does no harm, so it must also come close.
            for index, classes, changed in zip(
                chosen, found, (same > _CLEAR_RATIO * other) & (other < close), strict=True
            ):
                if changed.any():
                    yield transforms[index], int(np.bincount(classes[changed]).argmax()), changed.sum() / len(points)

    def _match(
        self, points: np.ndarray, matrices: list[np.ndarray], label: int, norms: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the distances (M, N) to the nearest reference with `label` and without it, and the latter's class.

        `norms` (N, R) are the squared norms of the references, and infinite for one that a patch may not match.
        """
        queries = np.stack([self._describe(points, matrix) for matrix in matrices])
        has_label = (self._nearby_classes == label).any(axis=1)
        distances, classes = [], np.zeros(queries.shape[:2], np.int16)
        for rows in (np.flatnonzero(has_label), np.flatnonzero(~has_label)):
            squares = np.tensordot(-2 * queries, self._references.take(rows, axis=0), (2, 1))
            squares += norms.take(rows, axis=1)
            # Without a floor, rounding would decide between patches that are equal.
            distances.append(np.sqrt(np.maximum(squares.min(axis=2, initial=np.inf) + (queries**2).sum(axis=2), 1e-4)))
        if len(rows):
            classes = self._centre_classes[rows[squares.argmin(axis=2)]]
        return distances[0], distances[1], classes

    def _describe(self, points: np.ndarray, matrix: np.ndarray) -> np.ndarray:
        """Return (N, D) descriptors of the patches at `points` (N, 2) as (x, y), as `matrix` would transform them."""
        cells = points[:, None] + np.round(_CELLS @ matrix).astype(int)
        values = self._maps[cells[..., 1], cells[..., 0]]
        # Each orientation bin is interpolated from the one or two bins that the transform maps onto it.
        angles = np.arccos(np.clip(_DIRECTIONS @ (_DIRECTIONS @ matrix).T, -1, 1))
        gradients = values[:, :, : len(_DIRECTIONS)] @ np.maximum(1 - angles / _ANGLES[1], 0).astype(np.float32)
        intensities = values[:, :, len(_DIRECTIONS) :]
        colour = intensities.mean(axis=1, keepdims=True)
        pattern = np.dstack([gradients, intensities - colour]).reshape(len(points), len(_CELLS) * values.shape[2])
        pattern /= np.linalg.norm(pattern, axis=1, keepdims=True) + _MIN_CONTRAST
        return np.hstack([pattern, _COLOUR_WEIGHT * colour[:, 0]])
