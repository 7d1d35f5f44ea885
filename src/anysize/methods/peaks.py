"""Finding the peaks of heatmaps, and locating them to a fraction of a pixel."""

import math
from dataclasses import dataclass, replace

import cv2
import numpy as np

from anysize.geometry import Transform
from anysize.structures.keypoints import VISIBLE, Keypoints, PointNames
from anysize.structures.objects import Objects

_FLAT_TOLERANCE = 1e-5
"""Blending tiles adds a relative error of less than this to a flat peak."""
_ITERATIONS = 4
_PATCH_PIXELS = 1 << 15
"""The total area of the patches that are fitted at once. Each pixel takes about 200 bytes."""


@dataclass(frozen=True, eq=False)
class Peaks:
    """Heatmap peaks. They take a quarter of the memory of `Objects`, so scorers and writers read them directly."""

    positions: np.ndarray
    """(N, 2) float64 as (x, y), with pixel centres at +0.5."""
    channels: np.ndarray
    """(N,) int64."""
    scores: np.ndarray
    """(N,) float64: the height of each peak."""
    offsets: np.ndarray | None = None
    """(N, 2) from each peak to its object's centre, in working pixels. They are None after grouping."""
    objects: np.ndarray | None = None
    """(N,) int64: the number of each peak's object, if the peaks are grouped."""

    def __len__(self) -> int:
        return len(self.scores)

    @property
    def nbytes(self) -> int:
        return sum(column.nbytes for column in self._columns.values())

    def __getitem__(self, which: np.ndarray | slice) -> "Peaks":
        return Peaks(**{name: column[which] for name, column in self._columns.items()})

    @property
    def _columns(self) -> dict[str, np.ndarray]:
        return {name: column for name, column in vars(self).items() if column is not None}

    @classmethod
    def concatenate(cls, parts: "list[Peaks]") -> "Peaks":
        """Concatenate the parts, sorted by channel and then by descending score."""
        parts = parts or [cls(np.empty((0, 2)), np.empty(0, np.int64), np.empty(0))]
        peaks = cls(**{name: np.concatenate([getattr(part, name) for part in parts]) for name in parts[0]._columns})
        return peaks[np.lexsort((*peaks.positions.T, -peaks.scores, peaks.channels))]

    def filter_by_score(self, score: float) -> "Peaks":
        return self[self.scores >= score]

    def renumber_objects(self) -> "Peaks":
        """Number the objects from 0, by descending sum of their peaks' scores."""
        assert self.objects is not None
        _, rows = np.unique(self.objects, return_inverse=True)
        return replace(self, objects=np.argsort(np.argsort(-np.bincount(rows, self.scores), kind="stable"))[rows])

    def number_objects(self, one_object: bool) -> np.ndarray:
        """Return each peak's object (N,). Peaks that are not grouped are all one object, or else an object each."""
        if self.objects is not None:
            return self.objects
        return np.zeros(len(self), np.int64) if one_object else np.arange(len(self))

    def warp(self, transform: Transform) -> "Peaks":
        return replace(self, positions=transform.to_canvas(self.positions))

    def ranks(self) -> np.ndarray:
        """Return each peak's rank in its channel, from 0. The peaks must be sorted as by `concatenate`."""
        return np.arange(len(self)) - np.searchsorted(self.channels, self.channels)

    def suppress_neighbours(self, radius: float) -> "Peaks":
        """Drop each peak that is within `radius` of an earlier, kept peak of its channel."""
        from scipy.spatial import KDTree

        # The channel is a third coordinate, scaled so that peaks of different channels are never neighbours.
        tree = KDTree(np.column_stack([self.positions, self.channels * 2 * radius]))
        pairs = tree.query_pairs(radius, output_type="ndarray")
        kept = np.ones(len(self), bool)
        for earlier, later in pairs[np.lexsort(pairs.T[::-1])]:
            kept[later] &= not kept[earlier]
        return self[kept]

    def to_objects(self, names: PointNames, one_object: bool) -> Objects:
        """Return the objects of `number_objects`, whose numbers must have no gaps.

        A point takes the first name of its heatmap. An object's score is the mean of its points' scores, and its
        category is the first whose heatmaps contribute the most to that score.
        """
        count = len(self)
        first_names = np.array([names.names.index(channel[0]) for channel in names.channels])
        has_channel = names.count_per_channel() > 0
        rows = self.number_objects(one_object)
        scores = np.bincount(rows, self.scores) / np.bincount(rows)
        classes = np.argmax([np.bincount(rows, has[self.channels] * self.scores) for has in has_channel], axis=0)
        # Regions and areas describe ground truth only, so they take no memory here.
        unused = np.broadcast_to(0.0, (count, 4)), np.broadcast_to(0.0, count)
        columns = self.positions, first_names[self.channels], rows, np.full(count, VISIBLE), *unused
        keypoints = Keypoints(*columns, names.mirror(), names.channel_of(), self.scores)
        return replace(Objects.of_keypoints(keypoints, classes), scores=scores)


def find_local_maxima(heat: np.ndarray, radius: int, min_score: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the positions (N, 2) and heights (N,) of the maxima within `radius`. A flat maximum gives its centre."""
    floor = max(min_score * (1 - 2 * _FLAT_TOLERANCE), np.finfo(np.float32).tiny)
    # Most of a heatmap is empty, so only the rows and the columns near a high value are searched.
    if not len(kept_rows := _find_near(heat.max(axis=1) >= floor, radius)):
        return np.empty((0, 2)), np.empty(0)
    heat = heat[kept_rows]
    kept_columns = _find_near(heat.max(axis=0) >= floor, radius)
    heat = heat.take(kept_columns, axis=1)
    highest = cv2.dilate(heat, np.ones((2 * radius + 1,) * 2, np.uint8))
    is_maximum = (heat >= highest * (1 - _FLAT_TOLERANCE)) & (highest >= min_score) & (heat > 0)
    count, labels = cv2.connectedComponents(is_maximum.view(np.uint8))
    rows, columns = np.nonzero(is_maximum)
    components = labels[rows, columns].astype(np.intp) - 1
    areas = np.bincount(components, minlength=count - 1)
    x, y = (np.bincount(components, axis, count - 1) / areas + 0.5 for axis in (kept_columns[columns], kept_rows[rows]))
    heights = np.zeros(count - 1)
    np.maximum.at(heights, components, highest[rows, columns])
    return np.column_stack([x, y]), heights


def _find_near(is_high: np.ndarray, radius: int) -> np.ndarray:
    """Return the indices that are within `radius` of a true entry."""
    return np.flatnonzero(np.convolve(is_high, np.ones(2 * radius + 1))[radius:-radius])


def fit_radius(sigma: float) -> int:
    """Return how many pixels around a maximum `refine_peaks` reads."""
    return math.ceil(3 * sigma)


def refine_peaks(heat: np.ndarray, channels: np.ndarray, starts: np.ndarray, sigma: float) -> np.ndarray:
    """Return the centres (N, 2) of Gaussians fitted near `starts`, in the `channels` (N,) of `heat` (K, h, w).

    Pixels that are 0 or outside the plane are ignored.
    A centroid would be biased away from a border, and three-point interpolation towards the pixel's centre.
    A fit to the logarithm is exact for a Gaussian, even a truncated one. Its weights follow the estimate, so it
    also converges to the centre of any other symmetric shape.
    """
    radius = fit_radius(sigma)
    chunk = max(_PATCH_PIXELS // (2 * radius + 1) ** 2, 1)
    parts = (slice(first, first + chunk) for first in range(0, len(starts), chunk))
    fitted = (_fit_gaussians(heat, channels[part], starts[part], sigma, radius) for part in parts)
    return np.concatenate([np.empty((0, 2)), *fitted])


def _fit_gaussians(heat: np.ndarray, channels: np.ndarray, starts: np.ndarray, sigma: float, radius: int) -> np.ndarray:
    """Fit log(value) = a + b x + c y + d (x^2 + y^2) by weighted least squares, and step towards its maximum."""
    steps = np.arange(-radius, radius + 1)
    columns, rows = (starts[:, axis, None].astype(np.intp) + steps for axis in (0, 1))
    in_columns, in_rows = np.clip(columns, 0, heat.shape[2] - 1), np.clip(rows, 0, heat.shape[1] - 1)
    values = heat[channels[:, None, None], in_rows[:, :, None], in_columns[:, None]].astype(np.float64)
    values *= (in_rows == rows)[:, :, None] & (in_columns == columns)[:, None]
    values /= np.maximum(values.max(axis=(1, 2), keepdims=True), 1e-300)
    logarithms = np.log(np.maximum(values, 1e-12)).reshape(len(starts), -1, 1)
    centres, terms = starts.copy(), np.ones((len(starts), 4, len(steps), len(steps)))
    flat_terms = terms.reshape(len(starts), 4, -1)
    for _ in range(_ITERATIONS):
        # These are (N, 1, P) and (N, P, 1), so that exponentials are taken of one row and one column only.
        x = ((columns + 0.5 - centres[:, :1]) / sigma)[:, None]
        y = ((rows + 0.5 - centres[:, 1:]) / sigma)[:, :, None]
        terms[:, 1], terms[:, 2], terms[:, 3] = x, y, x**2 + y**2
        # Values far above this peak's expected slope belong to a neighbouring peak, so their weight is capped.
        capped = np.minimum(values, np.exp(-(x**2) / 2.5) * np.exp(-(y**2) / 2.5))
        weights = capped**2 * np.exp(-(x**2) / 2) * np.exp(-(y**2) / 2)
        weighted = flat_terms * weights.reshape(len(starts), 1, -1)
        # The ridge term matters only if the pixels leave the fit undetermined, as in an image one pixel high.
        normal_matrix = weighted @ flat_terms.transpose(0, 2, 1) + np.diag([1e-12, 1e-6, 1e-6, 1e-6])
        fit = np.linalg.solve(normal_matrix, weighted @ logarithms)
        # The maximum is at (b, c) / -2d. The bounds keep the step small where the fit is flat or convex.
        step = fit[:, 1:3, 0] / np.maximum(-2 * fit[:, 3], 0.1)
        centres += sigma * np.clip(step, -0.5, 0.5)
    return centres
