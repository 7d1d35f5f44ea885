"""Pairing the objects of two planes. Only nearby pairs are compared, so a plane may have very many objects."""

import numpy as np

from anysize.structures.boxes import find_overlaps
from anysize.structures.objects import Objects, shared_mask_areas


def measure_overlaps(first: Objects, second: Objects) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the rows in `first` and in `second` of the masks that overlap, and how many pixels each pair shares."""
    rows, columns = find_overlaps(first.boxes, second.boxes)
    shared = shared_mask_areas(first, second, rows, columns)
    return rows[shared > 0], columns[shared > 0], shared[shared > 0]


def assign(rows: np.ndarray, columns: np.ndarray, gains: np.ndarray) -> np.ndarray:
    """Return the indices of the pairs with the highest total gain in which no row and no column occurs twice.

    The three arrays list the possible pairs, each once. Gains are positive.
    """
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import min_weight_full_bipartite_matching

    if not len(rows):
        return np.empty(0, np.intp)
    rows, columns = (np.unique(side, return_inverse=True)[1] for side in (rows, columns))
    height, width = rows.max() + 1, columns.max() + 1
    # Each row has a spare column, which leaves it unpaired. The solver reads a cost of 0 as no pair.
    spare, ceiling = np.arange(height), gains.max() + 1
    costs = np.concatenate([ceiling - gains, np.full(height, ceiling)])
    cells = np.concatenate([rows, spare]).astype(np.int32), np.concatenate([columns, width + spare]).astype(np.int32)
    partners = min_weight_full_bipartite_matching(csr_array((costs, cells), shape=(height, width + height)))[1]
    return np.flatnonzero(partners[rows] == columns)
