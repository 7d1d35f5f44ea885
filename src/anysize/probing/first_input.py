"""The search for a first input that a module runs on: a channel count and one size. The contract is found from it."""

import math
import re
from collections.abc import Callable, Iterator
from fractions import Fraction
from itertools import chain, islice, pairwise, permutations

from torch import nn

from anysize.geometry import Size
from anysize.probing.trials import Trial, TrialError, TrialRunner

LARGE_SIDES = (1344, 1536, 1792, 1920)
"""Nearly every downsampling factor that networks use divides one of these."""
_USUAL_SIDES = (224, 384, 512, 448, 320, 480, 672, 960, 1024)
_RECTANGLE_SIDES = (32, 48, 64, 96, 128, 160, 192, 224, 240, 256, 320, 360, 384, 480, 512, 640, 720, 768, 1024, 1280)
_SIZE_NAMES = re.compile(r"(img|image|input|in|sample|spatial|crop)_?(size|shape|res|resolution|hw)$", re.IGNORECASE)
_CHANNEL_NAMES = re.compile(r"(in|input|n|num|img|image)_?(ch|chans|channels?|bands)$", re.IGNORECASE)
_MAX_GUESSED_CHANNELS = 16
_MAX_GUESSES_PER_ERROR = 160
_MAX_SIDE = 8192
_MAX_EXTRA_TOKENS = 16
"""The most class and register tokens that a transformer is assumed to add to its patch tokens."""
_MAX_GRID_SHAPES = 24


def find_declared_sizes(module: nn.Module) -> list[Size]:
    """Return the input sizes that the module declares in attributes such as `img_size`."""
    sizes = []
    for value in _find_attributes(module, _SIZE_NAMES):
        sides = tuple(value[-2:]) if isinstance(value, list | tuple) else (value, value)
        if len(sides) == 2 and all(type(side) is int and 0 < side <= _MAX_SIDE for side in sides):
            sizes.append(sides)
    return list(dict.fromkeys(sizes))[:4]


def _find_attributes(module: nn.Module, pattern: re.Pattern[str]) -> Iterator[object]:
    """Yield the attributes of any submodule, or of its `config`, whose names match `pattern`."""
    for layer in module.modules():
        for owner in (layer, vars(layer).get("config")):
            yield from (value for name, value in getattr(owner, "__dict__", {}).items() if pattern.match(name))


def guess_channels(module: nn.Module, make_runner: Callable[[int], TrialRunner]) -> list[TrialRunner]:
    """Return a runner for each of the channel counts that get furthest through the module, the likeliest first."""
    conv_channels = [layer.in_channels for layer in module.modules() if isinstance(layer, nn.Conv2d)]
    declared = (value for value in _find_attributes(module, _CHANNEL_NAMES) if type(value) is int)
    counts = chain(conv_channels[:1], (3, 1), declared, range(2, _MAX_GUESSED_CHANNELS + 1), conv_channels)
    distinct_counts = [count for count in dict.fromkeys(counts) if count]
    runners = [make_runner(count) for count in distinct_counts[: 3 * _MAX_GUESSED_CHANNELS]]
    # Several sizes are tried, because a wrong size can fail before the channel count matters.
    for size in (_choose_default_size(runners[0]), *find_declared_sizes(module), (672, 672), (960, 960)):
        progress = {}
        for runner in runners:
            if runner.find_success(size):
                return [runner]
            trial = runner.run(size)
            progress[runner] = trial.op_count if trial else 0
        runners = [runner for runner in runners if progress[runner] == max(progress.values())]
        if len(runners) == 1:
            break
    return runners[:3]


def find_first_success(runner: TrialRunner, hint: Size | None) -> Trial | None:
    """Return a successful trial, or None if no size is found. `hint` is a size that the user named."""
    for size in _propose_sizes(runner, hint):
        if trial := runner.find_success(size):
            return trial
    return None


def _choose_default_size(runner: TrialRunner) -> Size:
    return (256, 256) if runner.fake else (128, 128)


def _propose_sizes(runner: TrialRunner, hint: Size | None) -> Iterator[Size]:
    """Yield sizes to try, the likeliest first. Later ones depend on how the earlier ones failed."""
    yield from (_choose_default_size(runner), (224, 224), *find_declared_sizes(runner.module))
    if hint:
        yield hint
    yield from ((side, side) for side in (_USUAL_SIDES if runner.fake else _USUAL_SIDES[:4]))
    analysed: list[Trial] = []
    while (failure := runner.find_furthest_failure()) and failure not in analysed:
        analysed.append(failure)
        yield from islice(_guess_sizes_from_error(runner, failure), _MAX_GUESSES_PER_ERROR)
    yield from ((side, side) for side in (*_USUAL_SIDES, *LARGE_SIDES, 128, 64, 32))
    errors = [trial.error for side in (224, 384, 512) if (trial := runner.run((side, side))) and trial.error]
    if any(error.is_explicit for error in errors):
        yield from permutations(_RECTANGLE_SIDES, 2)  # An explicit check may not state the expected size.
    elif len({error.message for error in errors}) == 1:
        return  # The error is the same at every size, so the size is not its cause.
    # 64 consecutive sides cover every remainder that unpadded convolutions or odd multiples may need. The other
    # ranges contain likely fixed sizes, such as the original U-Net's 572.
    sides = chain(range(257, 321), range(572, 540, -1), range(8, 257), range(328, 1024, 8))
    yield from ((side, side) for side in sides)


def _guess_sizes_from_error(runner: TrialRunner, failure: Trial) -> Iterator[Size]:
    """Yield sizes that may avoid the error of `failure`, deduced from the numbers that the error involves.

    The error is reproduced at a second size. A number that stays the same is what the module expects, such as the
    length of a position table or the input width of a linear layer. A number that grows depends on the image.
    """
    assert failure.error is not None
    numbers = _list_numbers(failure.error)
    guesses: list[Size] = []
    larger = runner.run((2 * failure.size[0], 3 * failure.size[1]))
    if larger and larger.error and len(larger_numbers := _list_numbers(larger.error)) == len(numbers):
        input_sizes, pairs = (failure.size, larger.size), list(zip(numbers, larger_numbers, strict=True))
        # The growing number may count the cells of one of the last three feature maps, or the input's pixels.
        last_maps = zip(reversed(failure.map_sizes[-3:]), reversed(larger.map_sizes[-3:]), strict=False)
        for small, large in [*last_maps, input_sizes]:
            if small[0] < large[0] and small[1] < large[1]:
                for wanted in _guess_map_sizes(pairs, math.prod(small), math.prod(large)):
                    guesses.append(_extrapolate_input_size(wanted, input_sizes, (small, large)))
    if failure.error.call is None:
        # An explicit check often has the expected sides in its message or its code.
        sides = [number for number in dict.fromkeys(numbers) if 4 < number <= _MAX_SIDE][:10]
        guesses += [(side, side) for side in sides]
        guesses += permutations(sides, 2)
        guesses += [size for side in sides for size in ((side, failure.size[1]), (failure.size[0], side))]
    yield from (size for size in dict.fromkeys(guesses) if min(size) > 0 and max(size) <= _MAX_SIDE)


def _list_numbers(error: TrialError) -> list[int]:
    """List the integers that an error involves. Two errors at one place give lists that correspond item by item."""
    if error.call is None:
        return [*map(int, re.findall(r"\d{1,18}", error.message)), *error.constants]
    shape_numbers = (number for shape in error.call.shapes for number in (*shape, math.prod(shape)))
    return [*shape_numbers, *error.call.integers, abs(math.prod(error.call.integers))]


def _guess_map_sizes(pairs: list[tuple[int, int]], small_cells: int, large_cells: int) -> Iterator[Size]:
    """Yield the sizes of a feature map at which a growing number of `pairs` would equal a constant one.

    `pairs` contains the numbers of two errors, in which the map had `small_cells` and `large_cells` cells. A count of
    tokens or of flattened features has the form `factor * cells + extra`.
    """
    constants = [first for first, second in pairs if first == second and first > 0]
    for first, second in dict.fromkeys(pair for pair in pairs if pair[0] < pair[1]):
        factor = Fraction(second - first, large_cells - small_cells)
        extra = first - factor * small_cells
        if extra.denominator != 1 or not 0 <= extra <= _MAX_EXTRA_TOKENS:
            continue
        for constant in sorted(set(constants), reverse=True):
            cells = (constant - extra) / factor
            if cells.denominator == 1 and 0 < cells <= _MAX_SIDE**2:
                yield from _list_grid_shapes(int(cells))
    yield from pairwise(constants)  # Two neighbouring constants may be the height and width themselves.


def _list_grid_shapes(cells: int) -> list[Size]:
    """List the grids that have `cells` cells: moderate and simple aspect ratios first, and wide before tall."""
    wide = [(rows, cells // rows) for rows in range(1, math.isqrt(cells) + 1) if cells % rows == 0]
    wide.sort(key=lambda grid: (grid[1] > 2 * grid[0], grid[1] > 4 * grid[0], -math.gcd(*grid), grid[1]))
    return [grid for rows, columns in wide for grid in ((rows, columns), (columns, rows))][:_MAX_GRID_SHAPES]


def _extrapolate_input_size(wanted: Size, input_sizes: tuple[Size, Size], map_sizes: tuple[Size, Size]) -> Size:
    """Return the input size at which a feature map has the size `wanted`, given its sizes for two other inputs."""
    sides = []
    for wanted_cells, small, large, small_cells, large_cells in zip(wanted, *input_sizes, *map_sizes, strict=True):
        stride = round((large - small) / (large_cells - small_cells))
        sides.append(small + (wanted_cells - small_cells) * stride)
    return sides[0], sides[1]
