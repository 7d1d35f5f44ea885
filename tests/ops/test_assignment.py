import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment

from anysize.ops import assignment


@pytest.mark.parametrize("pairs_at_once", [8, 10_000])
@pytest.mark.parametrize("seed", range(4))
def test_the_total_gain_is_that_of_a_dense_solver(monkeypatch, seed, pairs_at_once):
    monkeypatch.setattr(assignment, "_PAIRS_AT_ONCE", pairs_at_once)
    rng = np.random.default_rng(seed)
    gains = rng.random((90, 70)) * (rng.random((90, 70)) < 0.015)
    rows, columns = np.nonzero(gains)
    chosen = assignment.assign(rows, columns, gains[rows, columns])
    assert len(set(rows[chosen])) == len(set(columns[chosen])) == len(chosen)
    assert gains[rows, columns][chosen].sum() == pytest.approx(gains[linear_sum_assignment(gains, maximize=True)].sum())
