"""Finding the objects that overlap, without comparing every one with every other."""

from itertools import groupby
from operator import itemgetter

import numpy as np

from anysize.structures.objects import Objects

_PAIRS_AT_ONCE = 1 << 16


def corners(windows: np.ndarray) -> np.ndarray:
    """(N, 4) windows as boxes: (left, top, right, bottom)."""
    return np.concatenate([windows[:, 1::-1], windows[:, 1::-1] + windows[:, :1:-1]], axis=1)


def box_areas(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])


def shared_box_areas(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """The area that each box of `first` shares with its partner in `second`; both are (..., 4) and broadcast."""
    sides = np.minimum(first[..., 2:], second[..., 2:]) - np.maximum(first[..., :2], second[..., :2])
    return np.maximum(sides[..., 0], 0) * np.maximum(sides[..., 1], 0)


def overlapping(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Indices into two sets of boxes (N, 4) of the pairs that share area, ordered by the first and then the second."""
    found = [np.empty((2, 0), np.intp)]
    waiting = [(np.arange(len(first)), np.arange(len(second)))] if len(first) else []
    while waiting:
        ours, theirs = waiting.pop()
        boxes = first[ours]
        bounds = np.concatenate([boxes[:, :2].min(axis=0), boxes[:, 2:].max(axis=0)])
        theirs = theirs[shared_box_areas(bounds, second[theirs]) > 0]
        if len(ours) == 1 or len(ours) * len(theirs) <= _PAIRS_AT_ONCE:
            rows, columns = np.nonzero(shared_box_areas(boxes[:, None], second[theirs]))
            found.append(np.stack([ours[rows], theirs[columns]]))
        else:
            middles = boxes[:, :2] + boxes[:, 2:]
            order = np.argsort(middles[:, np.ptp(middles, axis=0).argmax()])
            waiting += [(half, theirs) for half in np.array_split(ours[order], 2)]
    pairs = np.concatenate(found, axis=1)
    order = np.lexsort(pairs[::-1])
    return pairs[0, order], pairs[1, order]


def shared_mask_areas(first: Objects, second: Objects, ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """The pixels that each of the objects `first[ours]` shares with its partner in `second[theirs]`."""
    pairs = zip(ours.tolist(), theirs.tolist(), strict=True)
    return np.array([first.patch(one).shared_area(second.patch(other)) for one, other in pairs], np.int64)


def duplicates(objects: Objects, most_iou: float, *, across_classes: bool) -> np.ndarray:
    """(N,) bool for objects in order of falling score: which overlap an earlier one that is itself no duplicate."""
    boxes, areas = objects.boxes, objects.pixel_counts()
    earlier, later = overlapping(boxes, boxes)
    total = areas[earlier] + areas[later]
    most = np.minimum(shared_box_areas(boxes[earlier], boxes[later]), np.minimum(areas[earlier], areas[later]))
    possible = (earlier < later) & (most > most_iou * (total - most))
    possible &= across_classes | (objects.classes[earlier] == objects.classes[later])
    found = np.zeros(len(objects), bool)
    for one, other, both in zip(earlier[possible], later[possible], total[possible], strict=True):
        if not (found[one] or found[other]):
            shared = objects.patch(one).shared_area(objects.patch(other))
            found[other] = shared > most_iou * (both - shared)
    return found


def covered(objects: Objects, most_share: float) -> np.ndarray:
    """(N,) bool for objects in order of falling score: which lie mostly on earlier ones of their class that are kept.

    That is a second guess at an object, a part of one, or one mask over several.
    """
    boxes = objects.boxes
    later, earlier = overlapping(boxes, boxes)
    rivals = (earlier < later) & (objects.classes[earlier] == objects.classes[later])
    found = np.zeros(len(objects), bool)
    pairs = zip(later[rivals], earlier[rivals], strict=True)
    for index, own in groupby(pairs, key=itemgetter(0)):
        patch = objects.patch(index)
        free = patch.mask.copy()
        for better in (objects.patch(other) for _, other in own if not found[other]):
            shared = patch.window.intersect(better.window)
            free[shared.relative_to(patch.window).slices] &= ~better.part(shared)
        found[index] = patch.area - np.count_nonzero(free) > most_share * patch.area
    return found
