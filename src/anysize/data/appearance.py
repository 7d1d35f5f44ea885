"""A small pixel classifier that tells what looks like the outlined objects from what does not.

It is fitted to the objects' pixels against all other pixels, though those include unlabelled objects. Its score is then
still highest on whatever resembles the outlined ones (positive-unlabelled learning). Unlike a network, it has too few
weights to learn the outlined objects by heart. Images are shrunk until objects have a radius of a few pixels.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

RADIUS = 6
"""Images are shrunk until the radius of a typical object is this many pixels."""
MARGIN = 24
"""The result at a pixel depends only on pixels that are nearer than this."""
_SIGMAS = (0.7, 1.5, 4.0)
_MAX_BANDS = 6
_RIM_WIDTH = 3
_OBJECT, _RIM = 0, 2
_KIND_WEIGHTS = 1, 0.6, 0.4, 1
"""How much the objects count in all, and the unmarked pixels, the objects' rims, and the marked background."""
_CONTRAST_RANGE = 0.7, 1.5
_PENALTY = 1e-2
_NEWTON_STEPS = 6
_MISSED_SHARE = 0.05
_MAX_THRESHOLD = -1.0
"""A look that is over a third as common among objects as among unmarked pixels never counts as background."""


class MarkedPixels(NamedTuple):
    """A part of an image, with its labels."""

    pixels: np.ndarray
    """(H, W, C) float32, which are about 0 at the image's median and vary by about 1."""
    is_object: np.ndarray
    is_unmarked: np.ndarray
    is_background: np.ndarray
    """Each is (H, W) bool. A pixel that is none of the three is ignored."""


def dilate(mask: np.ndarray, radius: int) -> np.ndarray:
    disc = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * radius + 1, 2 * radius + 1))
    return cv2.dilate(mask.astype(np.uint8), disc).astype(bool)


def erode(mask: np.ndarray, radius: int) -> np.ndarray:
    return ~dilate(~mask, radius)


def _blur(plane: np.ndarray, sigma: float) -> np.ndarray:
    return cv2.GaussianBlur(plane, (0, 0), sigma)


def compute_features(pixels: np.ndarray) -> np.ndarray:
    """Return (H, W, F) colours, edges and texture at several scales. All are proportional to the contrast."""
    groups = np.array_split(pixels, min(pixels.shape[2], _MAX_BANDS), axis=2)
    bands, grey = [group.mean(axis=2) for group in groups], pixels.mean(axis=2)
    # Differences from grey are small beside brightness, and would otherwise be drowned by it.
    planes = [grey, *(band - grey for band in bands[1:])]
    features = [_blur(plane, sigma) for plane in planes for sigma in _SIGMAS]
    fine, medium, coarse = features[:3]
    slopes = [cv2.magnitude(*(cv2.Sobel(plane, -1, x, 1 - x) for x in (0, 1))) for plane in (fine, medium)]
    detail = [_blur(np.abs(grey - fine), 1.5), _blur(slopes[0], 3.0), fine - medium, medium - coarse]
    return np.stack([*features, *slopes, *detail], axis=2)


def _sample_pixels(examples: Sequence[MarkedPixels], count: int, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
    """Return the features (N, F) of about `count` pixels of each kind, their kinds (N,) and their objects' numbers."""
    samples, kinds, numbers, total = [], [], [], 0
    for pixels, is_object, is_unmarked, is_background in examples:
        features = compute_features(pixels).reshape(is_object.size, -1)
        objects, ids = cv2.connectedComponents(is_object.astype(np.uint8))
        rim = dilate(is_object, _RIM_WIDTH) & is_unmarked
        for kind, mask in enumerate((is_object, is_unmarked, rim, is_background)):
            if len(found := np.flatnonzero(mask)):
                drawn = rng.choice(found, count // len(examples) + 1)
                samples.append(features[drawn])
                kinds.append(np.full(len(drawn), kind))
                numbers.append(total + ids.ravel()[drawn])
        total += objects - 1
    return tuple(map(np.concatenate, (samples, kinds, numbers))) if samples else (np.zeros(0),) * 3


def _draw_units(features: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Return `Appearance.hidden` for features (N, F). The first unit is constant."""
    scales = (features.std(axis=0) + 1e-4) * np.sqrt(features.shape[1])
    directions = rng.normal(size=(count, features.shape[1])) / scales
    # Each unit bends at one of the samples, so that none is wasted where there are no data.
    hidden = np.column_stack([directions, -(rng.choice(features, count) * directions).sum(axis=1)])
    hidden[0] = np.eye(hidden.shape[1])[-1]
    return hidden.T.astype(np.float32)


@dataclass(frozen=True, eq=False)
class Appearance:
    """Logistic regression on random ReLU features."""

    hidden: np.ndarray
    """(F + 1, units): the weights and then the bias of each unit."""
    weights: np.ndarray
    threshold: float
    """Hardly any pixel of an unlabelled object has a lower score."""
    rim_threshold: float
    """Beside an outlined object, which is mostly background, a pixel needs this score to be part of a neighbour."""
    boundary: float
    """The score halfway between the objects and their rims."""
    are_thin: bool
    """Whether the objects are only a few pixels wide, as vessels and cracks are."""

    @classmethod
    def fit(
        cls, examples: Sequence[MarkedPixels], *, samples: int = 3000, units: int = 128, folds: int = 3
    ) -> "Appearance | None":
        """Return None if the examples have no object, or no unmarked pixel beside one.

        Each fold leaves some objects out. Their scores show how unlabelled ones will fare, and set the threshold.
        """
        rng = np.random.default_rng(0)
        features, kinds, numbers = _sample_pixels(examples, samples, rng)
        if _RIM not in kinds:
            return None
        is_object, hidden = kinds == _OBJECT, _draw_units(features, units, rng)
        # Unlabelled objects may be brighter or fainter than any of the few that were outlined.
        low, high = np.log(_CONTRAST_RANGE)
        contrast = np.where(is_object, np.exp(rng.uniform(low, high, len(kinds))), 1)
        varied, inputs = _activate(features * contrast[:, None].astype(np.float32), hidden), _activate(features, hidden)
        _, places = np.unique(numbers[is_object], return_inverse=True)
        folds = min(folds, places.max() + 1)
        fold_of = np.full(len(kinds), -1)
        fold_of[is_object] = places % folds
        fitted, left_out = [], []
        for fold in range(folds):
            used = (fold_of != fold) | (folds == 1)
            counts = np.take(_KIND_WEIGHTS, kinds[used]) / np.bincount(kinds[used])[kinds[used]]
            fitted.append(_fit_logistic(varied[used], is_object[used], counts))
            left_out.append(inputs[fold_of == fold] @ fitted[-1])
        weights = np.mean(fitted, axis=0)
        inside, around = (inputs[kinds == kind] @ weights for kind in (_OBJECT, _RIM))
        threshold = min(float(np.quantile(np.concatenate(left_out), _MISSED_SHARE)), _MAX_THRESHOLD)
        # Even where objects look like their surroundings, the half of the rims that differs most is background.
        rim_threshold = float(max(np.quantile(inside, _MISSED_SHARE), np.median(around), threshold))
        boundary = float(np.median(inside) + np.median(around)) / 2
        areas = np.sum([(erode(item.is_object, 1).sum(), item.is_object.sum()) for item in examples], axis=0)
        return cls(hidden, weights, threshold, rim_threshold, boundary, bool(areas[0] < 0.5 * areas[1]))

    def score(self, pixels: np.ndarray) -> np.ndarray:
        """Return (H, W) log odds that a pixel is like those of the objects."""
        strips = np.array_split(compute_features(pixels), len(pixels) // 16 + 1)
        return np.concatenate([_activate(strip, self.hidden) @ self.weights for strip in strips])

    def find_possible_objects(self, example: MarkedPixels) -> np.ndarray:
        """Return (H, W) bools for the unmarked pixels that may belong to an unlabelled object."""
        thresholds = np.where(dilate(example.is_object, _RIM_WIDTH), self.rim_threshold, self.threshold)
        is_similar = (self.score(example.pixels) > thresholds) & ~example.is_object
        # What is too thin to be an object is a speck, or the blurred edge of an outlined object.
        return dilate(is_similar, 1) if self.are_thin else dilate(erode(is_similar, 1), 2)


def _activate(features: np.ndarray, hidden: np.ndarray) -> np.ndarray:
    values = features.reshape(-1, features.shape[-1]) @ hidden[:-1]
    values += hidden[-1]
    return np.maximum(values, 0, out=values).reshape(*features.shape[:-1], -1)


def _fit_logistic(inputs: np.ndarray, targets: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return the weights (F,) for inputs (N, F), by Newton's method. `counts` (N,) weight the samples."""
    weights, penalty = np.zeros(inputs.shape[1], np.float32), _PENALTY * np.eye(inputs.shape[1])
    for _ in range(_NEWTON_STEPS):
        predicted = 0.5 + 0.5 * np.tanh(inputs @ weights / 2)
        gradient = (counts * (predicted - targets)).astype(np.float32) @ inputs + _PENALTY * weights
        scaled = inputs * np.sqrt(counts * predicted * (1 - predicted)).astype(np.float32)[:, None]
        weights -= np.linalg.solve(scaled.T @ scaled + penalty, gradient)
    return weights
