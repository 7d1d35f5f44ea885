"""Finding the peaks of heatmaps, each once, to a fraction of a pixel."""

import math
from dataclasses import dataclass, replace

import cv2
import numpy as np

from anysize.geometry import Transform

_FLAT = 1e-5
"""Blending tiles puts a ripple below this on a flat top."""
_ITERATIONS = 4
_PATCH_PIXELS = 1 << 15
"""Of the patches that are fitted at once. Each pixel takes about 200 bytes."""


@dataclass(frozen=True, eq=False)
class Peaks:
    positions: np.ndarray
    """(N, 2) float64 as (x, y), with pixel centres at +0.5."""
    channels: np.ndarray
    """(N,) int64."""
    scores: np.ndarray
    """(N,) float64: the heatmap's value at each."""

    def __len__(self) -> int:
        return len(self.scores)

    @property
    def nbytes(self) -> int:
        return self.positions.nbytes + self.channels.nbytes + self.scores.nbytes

    def __getitem__(self, which: np.ndarray | slice) -> "Peaks":
        return Peaks(self.positions[which], self.channels[which], self.scores[which])

    @classmethod
    def joined(cls, parts: "list[Peaks]") -> "Peaks":
        """By channel, then from the highest score down."""
        positions = np.concatenate([np.empty((0, 2)), *(part.positions for part in parts)])
        channels = np.concatenate([np.empty(0, np.int64), *(part.channels for part in parts)])
        scores = np.concatenate([np.empty(0), *(part.scores for part in parts)])
        return cls(positions, channels, scores)[np.lexsort((*positions.T, -scores, channels))]

    def reaching(self, score: float) -> "Peaks":
        return self[self.scores >= score]

    def moved(self, frame: Transform) -> "Peaks":
        return replace(self, positions=frame.to_canvas(self.positions))

    def ranks(self) -> np.ndarray:
        """(N,) each one's place in its channel, from 0. The peaks must be in the order of `joined`."""
        return np.arange(len(self)) - np.searchsorted(self.channels, self.channels)

    def separated(self, radius: float) -> "Peaks":
        """Without those within `radius` of an earlier one of their channel."""
        from scipy.spatial import KDTree

        tree = KDTree(np.column_stack([self.positions, self.channels * 2 * radius]))
        pairs = tree.query_pairs(radius, output_type="ndarray")
        kept = np.ones(len(self), bool)
        for earlier, later in pairs[np.lexsort(pairs.T[::-1])]:
            kept[later] &= not kept[earlier]
        return self[kept]


def summits(heat: np.ndarray, radius: int, least: float) -> tuple[np.ndarray, np.ndarray]:
    """The middles (N, 2) and heights (N,) of what is highest within `radius` in a float32 plane; a flat top is one."""
    if heat.max() < max(least, np.finfo(np.float32).tiny):
        return np.empty((0, 2)), np.empty(0)
    highest = cv2.dilate(heat, np.ones((2 * radius + 1,) * 2, np.uint8))
    tops = (heat >= highest * (1 - _FLAT)) & (highest >= least) & (heat > 0)
    count, labels = cv2.connectedComponents(tops.view(np.uint8))
    rows, columns = np.nonzero(tops)
    owners = labels[rows, columns].astype(np.intp) - 1
    areas = np.bincount(owners, minlength=count - 1)
    x, y = (np.bincount(owners, axis, count - 1) / areas + 0.5 for axis in (columns, rows))
    heights = np.zeros(count - 1)
    np.maximum.at(heights, owners, highest[rows, columns])
    return np.column_stack([x, y]), heights


def fit_reach(sigma: float) -> int:
    """How far from its start `refined` reads."""
    return math.ceil(3 * sigma)


def refined(heat: np.ndarray, starts: np.ndarray, sigma: float) -> np.ndarray:
    """The centres (N, 2) of Gaussians fitted near `starts`. Pixels that are 0, or beyond the plane, play no part.

    A centroid would be drawn away from a border, and three-point interpolation towards the pixel's centre.
    A fit to the logarithm is exact for a Gaussian, cut off or not; and as its window follows the estimate,
    it settles in the middle of any other symmetric shape.
    """
    reach = fit_reach(sigma)
    chunk = max(_PATCH_PIXELS // (2 * reach + 1) ** 2, 1)
    parts = (_fit(heat, starts[first : first + chunk], sigma, reach) for first in range(0, len(starts), chunk))
    return np.concatenate([np.empty((0, 2)), *parts])


def _fit(heat: np.ndarray, starts: np.ndarray, sigma: float, reach: int) -> np.ndarray:
    offsets = np.stack(np.meshgrid(*[np.arange(-reach, reach + 1)] * 2), axis=-1).reshape(-1, 2)
    pixels = starts.astype(np.intp)[:, None] + offsets
    clipped = np.clip(pixels, 0, np.array(heat.shape[::-1]) - 1)
    values = heat[clipped[..., 1], clipped[..., 0]].astype(np.float64) * (clipped == pixels).all(axis=2)
    values /= np.maximum(values.max(axis=1, keepdims=True), 1e-300)
    logarithms = np.log(np.maximum(values, 1e-12))
    centres = starts.copy()
    for _ in range(_ITERATIONS):
        away = (pixels + 0.5 - centres[:, None]) / sigma
        squares = (away**2).sum(axis=2, keepdims=True)
        terms = np.concatenate([np.ones_like(squares), away, squares], axis=2)
        # What stands far above this peak's own slope belongs to a neighbour, and must not pull.
        own = np.minimum(values[..., None], np.exp(-squares / 2.5))
        weighted = (terms * own**2 * np.exp(-squares / 2)).transpose(0, 2, 1)
        # The ridge only settles what the pixels leave open, as across an image that is one pixel high.
        fit = np.linalg.solve(weighted @ terms + np.diag([1e-12, 1e-6, 1e-6, 1e-6]), weighted @ logarithms[..., None])
        step = fit[:, 1:3, 0] / np.maximum(-2 * fit[:, 3], 0.1)
        centres += sigma * np.clip(step, -0.5, 0.5)
    return centres
