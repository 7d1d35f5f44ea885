"""Sizes that may run, worked out from the numbers in the errors of sizes that do not."""

import math
import re
from collections.abc import Iterator
from fractions import Fraction
from itertools import pairwise, permutations

from anysize.geometry import Size
from anysize.models.own.trials import Trial, Trials

_MOST_SIDE = 8192
_MOST_EXTRA_TOKENS = 16
_MOST_FACTORINGS = 24


def _numbers(trial: Trial) -> list[int]:
    """In an order that is the same for two sizes that fail in one place."""
    assert trial.error is not None
    if (call := trial.error.call) is None:
        return [*map(int, re.findall(r"\d{1,18}", trial.error.message)), *trial.error.constants]
    shapes = (number for shape in call.shapes for number in (*shape, math.prod(shape)))
    return [*shapes, *call.numbers, abs(math.prod(call.numbers))]


def _factorings(cells: int) -> list[Size]:
    """Grids of so many cells, those of the simplest shape first, and wide before tall."""
    wide = [(rows, cells // rows) for rows in range(1, math.isqrt(cells) + 1) if cells % rows == 0]
    wide.sort(key=lambda grid: (grid[1] > 2 * grid[0], grid[1] > 4 * grid[0], -math.gcd(*grid), grid[1]))
    return [grid for rows, columns in wide for grid in ((rows, columns), (columns, rows))][:_MOST_FACTORINGS]


def _grids(pairs: list[tuple[int, int]], cells: tuple[int, int]) -> Iterator[Size]:
    """What a map would have to measure for a number that follows its `cells` to equal one that is constant.

    `pairs` are the numbers of two errors. Tokens and flattened features are `factor * cells + extra`.
    """
    wanted = [first for first, second in pairs if first == second and first > 0]
    for first, second in dict.fromkeys(pair for pair in pairs if pair[0] < pair[1]):
        factor = Fraction(second - first, cells[1] - cells[0])
        extra = first - factor * cells[0]
        if extra.denominator == 1 and 0 <= extra <= _MOST_EXTRA_TOKENS:
            for count in ((number - extra) / factor for number in sorted(set(wanted), reverse=True)):
                if count.denominator == 1 and 0 < count <= _MOST_SIDE**2:
                    yield from _factorings(int(count))
    yield from pairwise(wanted)


def _input_for(grid: Size, sizes: tuple[Size, Size], maps: tuple[Size, Size]) -> Size:
    """The input size at which a map measures `grid`, from what it measured at two other sizes."""
    height, width = (
        first + (wanted - small) * round((second - first) / (large - small))
        for wanted, first, second, small, large in zip(grid, *sizes, *maps, strict=True)
    )
    return height, width


def guesses(trials: Trials, failed: Trial) -> Iterator[Size]:
    """For position tables, linear layers after flattening, normalisations of one shape, and explicit checks."""
    assert failed.error is not None
    other = trials.at((2 * failed.size[0], 3 * failed.size[1]))
    found: list[Size] = []
    if other and other.error and len(numbers := _numbers(failed)) == len(others := _numbers(other)):
        sizes, pairs = (failed.size, other.size), list(zip(numbers, others, strict=True))
        for small, large in [*zip(failed.maps[:-4:-1], other.maps[:-4:-1], strict=False), sizes]:
            if small[0] < large[0] and small[1] < large[1]:
                grids = _grids(pairs, (math.prod(small), math.prod(large)))
                found += [_input_for(grid, sizes, (small, large)) for grid in grids]
    if failed.error.call is None:
        named = [number for number in dict.fromkeys(_numbers(failed)) if 4 < number <= _MOST_SIDE][:10]
        found += [*((number, number) for number in named), *permutations(named, 2)]
        found += [size for number in named for size in ((number, failed.size[1]), (failed.size[0], number))]
    yield from (size for size in dict.fromkeys(found) if min(size) > 0 and max(size) <= _MOST_SIDE)
