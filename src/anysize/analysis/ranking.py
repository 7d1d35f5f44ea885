"""Ranking predicted images by how much correcting them would help: uncertain ones first, and no two alike."""

import cv2
import numpy as np

from anysize.geometry import Window
from anysize.structures.raster import Raster

_THUMBNAIL_SIDE = 8
_MAX_PIXELS = 1 << 24
"""A larger image is not read again to describe it, and so counts as unlike all others."""
_SAMPLED_SIDE = 128
_VARIED_RANKS = 200
_DISTINCT = 0.5
"""Images whose descriptions are this far apart are no copies at all. Unrelated images are about 1.4 apart."""


def estimate_object_errors(scores: np.ndarray) -> float:
    """Return the share of an image's objects that the scores (N,) of all its candidates expect to be wrong."""
    return float(np.minimum(scores, 1 - scores).sum() / (scores.sum() + 1))


def describe_image(image: Raster) -> bytes | None:
    """Return a small grey int8 thumbnail with a mean of 0 and a length of 100, so that exposure does not count."""
    if Window.of(image.size).area > _MAX_PIXELS:
        return None
    height, width = image.size
    row_step, column_step = max(height // _SAMPLED_SIDE, 1), max(width // _SAMPLED_SIDE, 1)
    band = row_step * max((1 << 18) // (row_step * width), 1)
    windows = (Window(top, 0, min(band, height - top), width) for top in range(0, height, band))
    pixels = np.concatenate([image.read(window)[::row_step, ::column_step].copy() for window in windows])
    grey = np.where(image.valid(pixels)[:, :, None], pixels, 0).mean(axis=2, dtype=np.float64)
    thumbnail = cv2.resize(grey, (_THUMBNAIL_SIDE, _THUMBNAIL_SIDE), interpolation=cv2.INTER_AREA).ravel()
    thumbnail -= thumbnail.mean()
    return np.round(100 * thumbnail / max(np.linalg.norm(thumbnail), 1e-9)).astype(np.int8).tobytes()


def rank_images(uncertainties: np.ndarray, descriptions: list[bytes | None]) -> np.ndarray:
    """Return (N,) ranks from 1. The descriptions are those of `describe_image`.

    Each rank goes to the most uncertain image, after discounting those that resemble an image with a better rank.
    """
    missing = bytes(_THUMBNAIL_SIDE**2)
    is_described = np.array([item is not None for item in descriptions], bool)
    stored = np.frombuffer(b"".join(item or missing for item in descriptions), np.int8).reshape(-1, len(missing))
    points = stored.astype(np.float32) / 100
    lengths = np.einsum("ij,ij->i", points, points)
    values, order = uncertainties.astype(np.float64), []
    for _ in range(min(len(values), _VARIED_RANKS)):
        order.append(best := int(values.argmax()))
        if is_described[best]:
            distances = np.sqrt((lengths + lengths[best] - 2 * points @ points[best]).clip(0))
            values = np.minimum(values, uncertainties * np.where(is_described, distances / _DISTINCT, 1))
        values[best] = -1
    rest = np.argsort(-values, kind="stable")[: len(values) - len(order)]
    return np.argsort(np.concatenate([order, rest])) + 1
