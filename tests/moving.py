"""Drawn volumes and time-lapses, as arrays of ids."""

from dataclasses import replace

import numpy as np

from anysize.structures.masks import CroppedMask
from anysize.structures.objects import Objects


def draw_balls(shape, balls):
    """Ids from 1 of balls (centre..., radius) in the order of the axes. A shared voxel goes to the nearer centre."""
    grid = np.indices(shape)
    reaches = [
        np.sqrt(sum((axis - at) ** 2 for axis, at in zip(grid, ball, strict=False))) / ball[-1] for ball in balls
    ]
    return np.argmin([np.ones(shape), *reaches], axis=0).astype(np.uint16)


def to_objects(ids, score=0.9):
    """A plane's objects, with their values as track ids."""
    values = np.unique(ids[ids > 0]).astype(np.int64)
    masks = (CroppedMask.tight(ids == value) for value in values)
    return replace(Objects.of(masks, np.zeros(len(values)), scores=np.full(len(values), score)), track_ids=values)


def is_same_partition(first, second):
    """Whether two arrays of ids differ only in their numbering."""
    pairs = np.unique([first.ravel(), second.ravel()], axis=1)
    return np.array_equal(first > 0, second > 0) and pairs.shape[1] == len(np.unique(first)) == len(np.unique(second))


def draw_division(frames=8):
    """(T, 48, 64) ids: cell 1 divides into 3 and 4 at frame 4, while cell 2 drifts."""
    movie = []
    for t in range(frames):
        cells = [(14, 30, 9)] if t < 4 else [(14, 27 - t, 6), (14, 33 + t, 6)]
        ids = draw_balls((48, 64), [(36, 12 + 2 * t, 7), *cells])
        movie.append(np.array([0, 2, 1] if t < 4 else [0, 2, 3, 4], np.uint16)[ids])
    return np.array(movie)
