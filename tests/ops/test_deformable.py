import itertools
import math

import torch

from anysize.ops.transformer import deformable_sample


def bilinear(planes, x, y):
    """(D, h, w) at one location, from the definition: a tent of one cell about each cell's centre."""
    height, width = planes.shape[1:]
    total = torch.zeros(len(planes))
    for row, column in itertools.product(range(height), range(width)):
        distances = math.fabs(y * height - row - 0.5), math.fabs(x * width - column - 0.5)
        total += planes[:, row, column] * math.prod(max(1 - distance, 0) for distance in distances)
    return total


def test_it_is_a_weighted_sum_of_bilinear_samples_with_zeros_outside():
    torch.manual_seed(0)
    maps = [torch.randn(2, 2, 3, *size) for size in [(1, 1), (3, 4)]]
    locations = torch.rand(2, 5, 2, 2, 3, 2) * 1.6 - 0.3
    weights = torch.rand(2, 5, 2, 2, 3)
    expected = torch.zeros(2, 5, 2, 3)
    for at in itertools.product(*map(range, weights.shape)):
        image, query, head, level, _ = at
        expected[image, query, head] += weights[at] * bilinear(maps[level][image, head], *locations[at].tolist())
    torch.testing.assert_close(deformable_sample(maps, locations, weights), expected.flatten(2))
