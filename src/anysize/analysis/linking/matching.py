"""Pairing the objects of two planes. Only nearby pairs are compared, so a plane may have very many objects."""

import numpy as np

from anysize.structures.boxes import find_overlaps
from anysize.structures.objects import Objects, shared_mask_areas


def measure_overlaps(first: Objects, second: Objects) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the rows in `first` and in `second` of the masks that overlap, and how many pixels each pair shares."""
    rows, columns = find_overlaps(first.boxes, second.boxes)
    shared = shared_mask_areas(first, second, rows, columns)
    return rows[shared > 0], columns[shared > 0], shared[shared > 0]
