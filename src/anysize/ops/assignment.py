"""The best one-to-one assignment among a sparse list of pairs."""

import numpy as np

_PAIRS_AT_ONCE = 2048
"""The solver's time grows with the square of its rows, so pairs that do not affect each other are solved apart."""
_COST_STEPS = 1 << 32


def assign(rows: np.ndarray, columns: np.ndarray, gains: np.ndarray) -> np.ndarray:
    """Return the indices of the pairs with the highest total gain in which no row and no column occurs twice.

    The three arrays list the possible pairs, each once. Gains are positive.
    """
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import connected_components

    if len(rows) <= _PAIRS_AT_ONCE:
        return _solve(rows, columns, gains)
    rows, columns = (np.unique(side, return_inverse=True)[1] for side in (rows, columns))
    nodes = rows.max() + columns.max() + 2
    graph = csr_array((np.ones(len(rows), bool), (rows, columns + rows.max() + 1)), shape=(nodes, nodes))
    components = connected_components(graph, directed=False)[1][rows]
    batches = (np.cumsum(np.bincount(components)) // _PAIRS_AT_ONCE)[components]
    order = np.argsort(batches, kind="stable")
    parts = np.split(order, np.flatnonzero(np.diff(batches[order])) + 1)
    return np.sort(np.concatenate([part[_solve(rows[part], columns[part], gains[part])] for part in parts]))


def _solve(rows: np.ndarray, columns: np.ndarray, gains: np.ndarray) -> np.ndarray:
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import min_weight_full_bipartite_matching

    if not len(rows):
        return np.empty(0, np.intp)
    rows, columns = (np.unique(side, return_inverse=True)[1] for side in (rows, columns))
    height, width = rows.max() + 1, columns.max() + 1
    # Each row has a spare column, which leaves it unpaired. The solver reads a cost of 0 as no pair.
    spare, ceiling = np.arange(height), _COST_STEPS + 1
    # Whole numbers leave the solver no rounding errors.
    costs = np.concatenate([ceiling - np.ceil(gains / gains.max() * _COST_STEPS), np.full(height, ceiling)])
    cells = np.concatenate([rows, spare]).astype(np.int32), np.concatenate([columns, width + spare]).astype(np.int32)
    partners = min_weight_full_bipartite_matching(csr_array((costs, cells), shape=(height, width + height)))[1]
    return np.flatnonzero(partners[rows] == columns)
