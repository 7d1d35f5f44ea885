import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.interpolate import RectBivariateSpline
from scipy.optimize import brentq

from anysize.models.backbones.transformer import CLASS_ROWS, count_offsets, pair_biases, resample_relative
from backbone_kit import assert_same, noise

grids = st.tuples(st.integers(1, 9), st.integers(1, 9))


def table_for(grid):
    return noise(np.prod(count_offsets(grid)) + CLASS_ROWS, 2).double()


def planes_of(table, grid):
    return table[:-CLASS_ROWS].T.reshape(2, *count_offsets(grid))


@given(grids)
def test_each_pair_gets_the_bias_of_its_offset(grid):
    planes = planes_of(table_for(grid), grid)
    cells = torch.cartesian_prod(*map(torch.arange, grid))
    down, across = (cells[:, None] - cells[None] + torch.tensor(grid) - 1).unbind(2)
    assert torch.equal(pair_biases(planes, grid).flatten(3).flatten(1, 2).flip(2), planes[:, down, across])


@given(grids, grids)
def test_neighbours_and_the_class_token_keep_their_biases_on_any_grid(old, new):
    table = table_for(old)
    resampled = resample_relative(table, old, new)
    assert torch.equal(resampled[-CLASS_ROWS:], table[-CLASS_ROWS:])
    reach = [min(before - 1, after - 1, 1) for before, after in zip(old, new, strict=True)]

    def middle(values, grid):
        rows, columns = (slice(side - 1 - near, side + near) for side, near in zip(grid, reach, strict=True))
        return planes_of(values, grid)[:, rows, columns]

    assert_same(middle(resampled, new), middle(table, old))


def test_a_smaller_grid_takes_the_middle_of_the_table():
    table = table_for((8, 8))
    smaller = resample_relative(table, (8, 8), (6, 3))
    assert_same(planes_of(smaller, (6, 3)), planes_of(table, (8, 8))[:, 2:-2, 5:-5])


def test_a_larger_grid_follows_a_spline_through_geometrically_spaced_offsets():
    ratio = brentq(lambda ratio: (ratio**13 - 1) / (ratio - 1) - 31, 1.01, 1.5)
    reach = (ratio ** np.arange(1, 14) - 1) / (ratio - 1)
    old, new, table = np.r_[-reach[::-1], 0, reach], np.arange(-31, 32), table_for((14, 14))
    expected = [RectBivariateSpline(old, old, plane)(new, new) for plane in planes_of(table, (14, 14)).numpy()]
    assert_same(planes_of(resample_relative(table, (14, 14), (32, 32)), (32, 32)).numpy(), np.stack(expected))
