"""The planes that are scored together: the slices of a volume, and the frames of a time-lapse or a video."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import groupby, pairwise
from typing import NamedTuple, TypeVar

import numpy as np

from anysize.analysis.linking.matching import measure_overlaps
from anysize.geometry import Window
from anysize.io.source import ImageRef
from anysize.structures.objects import Objects

T = TypeVar("T")
_MIN_KEPT_IDS = 0.9
"""Labels identify objects across planes if this share of the masks that continue in the next plane keep their id."""


class KeptPlane(NamedTuple):
    """The objects of a plane, which a scorer keeps until it has the neighbouring planes too."""

    ref: ImageRef
    region: Window
    predicted: Objects
    """Those that count or, in a slice, all that are to be linked."""
    truth: Objects
    min_voxels: float = 0.0
    radius: float = 0.0
    """Keypoints that are this many pixels from labelled ones match them, however small the object is."""


def list_runs(items: Iterable[tuple[Hashable, int, T]]) -> Iterator[list[T]]:
    """Yield the runs of consecutive numbers, in order, among (sequence, number, item) of the same sequence."""
    sequences: dict[Hashable, dict[int, T]] = defaultdict(dict)
    for sequence, number, item in items:
        sequences[sequence][number] = item
    for numbered in sequences.values():
        for _, run in groupby(enumerate(sorted(numbered)), lambda entry: entry[1] - entry[0]):
            yield [numbered[number] for _, number in run]


def list_volumes(planes: dict[str, KeptPlane]) -> list[list[str]]:
    """Return the names of each run of several consecutive slices whose labels keep their ids from slice to slice."""
    slices = (
        ((plane.ref._replace(z=None), plane.region), plane.ref.z, name)
        for name, plane in planes.items()
        if plane.ref.z is not None
    )
    return [run for run in list_runs(slices) if len(run) > 1 and keeps_ids([planes[name].truth for name in run])]


def keeps_ids(planes: Sequence[Objects]) -> bool:
    """Return whether the masks of consecutive planes have ids that identify them, rather than numbering each plane.

    It is true of planes without any object.
    """
    planes = [objects[~objects.crowd] for objects in planes]
    if any(objects.track_ids is None for objects in planes if len(objects)):
        return False
    are_same = []
    for first, second in pairwise(planes):
        if first.track_ids is not None and second.track_ids is not None:
            rows, columns, shared = measure_overlaps(first, second)
            continues = 3 * shared > first.pixel_counts()[rows] + second.pixel_counts()[columns]  # IoU above 0.5
            are_same += (first.track_ids[rows] == second.track_ids[columns])[continues].tolist()
    return bool(np.mean(are_same) >= _MIN_KEPT_IDS) if are_same else not any(map(len, planes))


def get_ids(truth: Objects) -> np.ndarray:
    """Return (N,) track ids. Regions without one, such as ignored ones, share a negative id for each class."""
    ids = np.full(len(truth), -1) if truth.track_ids is None else truth.track_ids
    return np.where(ids < 0, -1 - truth.classes, ids)


def sum_overlaps(slices: Iterable[tuple[Objects, Objects]]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the predicted and the labelled id of each overlapping pair, sorted, and the voxels that it shares.

    `slices` has the predicted and the labelled masks of each slice.
    """
    parts = [np.empty((3, 0), np.int64)]
    for predicted, truth in slices:
        rows, columns, shared = measure_overlaps(predicted, truth)
        parts.append(np.stack([get_ids(predicted)[rows], get_ids(truth)[columns], shared]))
    table = np.concatenate(parts, axis=1)
    (first, second), inverse = np.unique(table[:2], axis=1, return_inverse=True)
    return first, second, np.bincount(inverse.ravel(), table[2], len(first))


class Extents(NamedTuple):
    """N objects that have masks in several slices, by ascending id."""

    ids: np.ndarray
    classes: np.ndarray
    voxels: np.ndarray
    areas: np.ndarray
    """The area of each one's largest mask."""
    boxes: np.ndarray
    """(N, 6) as (left, top, first slice) and the same beyond the other end."""
    crowd: np.ndarray
    """Whether most of its voxels are marked as crowd."""

    @classmethod
    def of(cls, slices: Sequence[Objects]) -> "Extents":
        parts = (
            np.column_stack(
                [
                    get_ids(each),
                    each.pixel_counts(),
                    each.classes,
                    each.crowd,
                    np.insert(each.boxes, [2, 4], [z, z + 1], axis=1),
                ]
            )
            for z, each in enumerate(slices)
        )
        table = np.concatenate(list(parts))
        table = table[np.lexsort((-table[:, 1], table[:, 0]))]
        ids, starts = np.unique(table[:, 0], return_index=True)
        voxels, crowd = (np.add.reduceat(column, starts) for column in (table[:, 1], table[:, 1] * table[:, 3]))
        boxes = np.hstack([np.minimum.reduceat(table[:, 4:7], starts), np.maximum.reduceat(table[:, 7:], starts)])
        return cls(ids, table[starts, 2], voxels, table[starts, 1], boxes, 2 * crowd > voxels)
