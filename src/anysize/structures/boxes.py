"""Arrays of boxes as (left, top, right, bottom), and a search for the pairs that overlap."""

import numpy as np

_MAX_PAIRS_AT_ONCE = 1 << 16


def windows_to_boxes(windows: np.ndarray) -> np.ndarray:
    """Convert (N, 4) rows of (top, left, height, width) to boxes."""
    corners = windows[:, [1, 0]]
    return np.concatenate([corners, corners + windows[:, [3, 2]]], axis=1)


def boxes_to_windows(boxes: np.ndarray) -> np.ndarray:
    corners = boxes[:, [1, 0]]
    return np.concatenate([corners, boxes[:, [3, 2]] - corners], axis=1)


def box_corners(boxes: np.ndarray) -> np.ndarray:
    """Return the four corners of each box, (N, 4, 2) as (x, y)."""
    return boxes[:, [[0, 1], [2, 1], [2, 3], [0, 3]]]


def box_areas(boxes: np.ndarray) -> np.ndarray:
    return (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])


def shared_box_areas(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the elementwise intersection areas of two arrays of boxes (..., 4), which broadcast."""
    sides = np.minimum(first[..., 2:], second[..., 2:]) - np.maximum(first[..., :2], second[..., :2])
    return np.maximum(sides[..., 0], 0) * np.maximum(sides[..., 1], 0)


def find_overlaps(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices into `first` and into `second` of the pairs of boxes that overlap, sorted in that order.

    To avoid comparing all pairs, `first` is split in half along its longer axis until few candidates are left.
    """
    found = [np.empty((2, 0), np.intp)]
    stack = [(np.arange(len(first)), np.arange(len(second)))] if len(first) else []
    while stack:
        indices, candidates = stack.pop()
        boxes = first[indices]
        bounds = np.concatenate([boxes[:, :2].min(axis=0), boxes[:, 2:].max(axis=0)])
        candidates = candidates[shared_box_areas(bounds, second[candidates]) > 0]
        if len(indices) == 1 or len(indices) * len(candidates) <= _MAX_PAIRS_AT_ONCE:
            rows, columns = np.nonzero(shared_box_areas(boxes[:, None], second[candidates]))
            found.append(np.stack([indices[rows], candidates[columns]]))
        else:
            centres = boxes[:, :2] + boxes[:, 2:]
            order = np.argsort(centres[:, np.ptp(centres, axis=0).argmax()])
            stack += [(half, candidates) for half in np.array_split(indices[order], 2)]
    pairs = np.concatenate(found, axis=1)
    order = np.lexsort(pairs[::-1])
    return pairs[0, order], pairs[1, order]
