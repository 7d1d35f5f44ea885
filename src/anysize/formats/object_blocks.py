"""Painting objects block by block, for the passes that finish each object once its last block is done."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from anysize.formats.id_masks import paint_ids
from anysize.geometry import Window
from anysize.structures.boxes import find_overlaps, windows_to_boxes
from anysize.structures.objects import Objects


class ObjectBlock(NamedTuple):
    """The N objects whose boxes reach into a window or its margin."""

    window: Window
    labels: np.ndarray
    """(h, w) int32: 1 + the index among the N of the object at each pixel, or 0."""
    with_margin: np.ndarray
    """The same for the window and its margin. `labels` is a view of it."""
    ids: np.ndarray
    """(N,) 1 + the index of each among all objects."""
    classes: np.ndarray
    is_last: np.ndarray
    """(N,) bool, true if no later block lists the object."""


def paint_object_blocks(objects: Objects, windows: Sequence[Window], margin: int = 0) -> Iterator[ObjectBlock]:
    """Yield a block for each window. The objects must not overlap."""
    grown = [window.grow(margin) for window in windows]
    blocks, rows = find_overlaps(windows_to_boxes(np.array(grown)), objects.boxes)
    by_block, blocks_left = np.split(rows, np.searchsorted(blocks, range(1, len(windows)))), np.bincount(rows)
    untracked = replace(objects, track_ids=None)
    for window, outer, near in zip(windows, grown, by_block, strict=True):
        painted = paint_ids(untracked[near], outer, np.dtype(np.int32))
        blocks_left[near] -= 1
        labels = painted[window.relative_to(outer).slices]
        yield ObjectBlock(window, labels, painted, near + 1, objects.classes[near], blocks_left[near] == 0)
