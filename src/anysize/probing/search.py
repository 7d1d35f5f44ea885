"""Finding a module's size contract: first one input that runs, then the rule for each side, then their joint limits."""

import copy
import math
from dataclasses import replace
from functools import partial

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from anysize.errors import InputError
from anysize.geometry import Size, describe
from anysize.models.size_contract import MainOutput, SizeContract
from anysize.probing.axis_search import LengthRange, SizeFamily, find_first, find_fixed_rule, find_variable_rule
from anysize.probing.failure import find_user_location
from anysize.probing.first_input import LARGE_SIDES, find_declared_sizes, find_first_success, guess_channels
from anysize.probing.trials import NeedsValuesError, Trial, TrialRunner, preserve_random_state

_LARGEST_SIDE_TRIED = 8192
_MAX_VERIFIED_PIXELS = 256 * 256


def find_contract(
    module: nn.Module, *, channels: int | None = None, output: str | None = None, size: Size | None = None
) -> tuple[SizeContract, TrialRunner]:
    """Return the module's contract, and the runner with the cached trials. The module is left unchanged.

    `channels` and the name of the main `output` are found if they are not given. `size` is a size that may run.
    """
    if channels is not None and not 0 < channels <= 65536:
        raise InputError(f"an image cannot have {channels} channels", "Give a number from 1 to 65,536.")
    with preserve_random_state():
        module = _initialise_lazy_layers(module, channels or 3, size or (256, 256))
        try:
            return _search(module, channels, output, size, fake=True)
        except NeedsValuesError:
            return _search(module, channels, output, size, fake=False)


def _initialise_lazy_layers(module: nn.Module, channels: int, size: Size) -> nn.Module:
    """Return the module or, if it has lazy layers, a copy that has run once and so has fixed their shapes."""
    if not any(map(is_lazy, module.state_dict(keep_vars=True).values())):
        return module
    try:
        module = copy.deepcopy(module).eval()
        with torch.no_grad():
            module(torch.zeros(1, channels, *size))
    except Exception as error:
        cause = f"the module has lazy layers, and its first run, at {describe(size)}, failed ({error})"
        raise InputError(cause, "Run it once on a valid batch before probing it.") from error
    return module


def _search(
    module: nn.Module, channels: int | None, output: str | None, size: Size | None, *, fake: bool
) -> tuple[SizeContract, TrialRunner]:
    make_runner = partial(TrialRunner, module, output=output, fake=fake)
    runners = [make_runner(channels)] if channels else guess_channels(module, make_runner)
    for runner in runners:
        if start := find_first_success(runner, size):
            break
    else:
        raise _make_no_size_error(runners[0])
    contract = _derive_contract(runner, _correct_aspect_ratio(runner, start))
    if contract.fixed:
        # If only the area is fixed, several shapes run. Prefer one that the module or the user names.
        named_sizes = find_declared_sizes(module) + ([size] if size else [])
        named = _find_any_success(runner, named_sizes)
        if named and named is not start:
            contract = _derive_contract(runner, _correct_aspect_ratio(runner, named))
    if contract.is_bounded:
        # A small size can be a special case, as when an attention window shrinks to fit its map. Start again higher.
        larger_sizes = [(side, side) for side in (448, 512, *LARGE_SIDES) if side > 1.5 * max(start.size)]
        if larger := _find_any_success(runner, larger_sizes):
            alternative = _derive_contract(runner, larger)
            if not alternative.is_bounded:
                contract = alternative
    smallest = runner.find_success(contract.round_up((1, 1)))
    if smallest and math.prod(smallest.size) <= _MAX_VERIFIED_PIXELS:
        runner.verify(smallest)
    return contract, runner


def _find_any_success(runner: TrialRunner, sizes: list[Size]) -> Trial | None:
    return next(filter(None, map(runner.find_success, sizes)), None)


def _make_no_size_error(runner: TrialRunner) -> InputError:
    failure = runner.find_furthest_failure()
    if failure is None or failure.error is None:
        return InputError("the module needs real values, and cannot be given any", "Check its device, and --channels.")
    runner.verify(failure)
    if any(isinstance(layer, nn.Conv3d) for layer in runner.module.modules()):
        return InputError("the module expects 3D volumes, not images (N, C, H, W)", "Build its two-dimensional form.")
    location = find_user_location(failure.error, {})
    where = f" at {location.file}:{location.line}" if location else ""
    cause = (
        f"the module runs at no size that was tried. It gets furthest with {runner.channels} channels at "
        f"{describe(failure.size)}, and then stops{where} with {failure.error.message}"
    )
    if failure.error.call:
        cause = f"{cause.rstrip('.')}. {failure.error.call}"
    remedy = "It must take one tensor (N, C, H, W). If it does, give its --channels, and a --size that it accepts."
    return InputError(cause, remedy)


def _correct_aspect_ratio(runner: TrialRunner, start: Trial) -> Trial:
    """Return a trial with the aspect ratio of the output, if the module fixes only the area, and otherwise `start`.

    For example, a position table made for 12x20 patches also fits 15x16 of them, but the output is still 12x20.
    """
    shape = start.output_shape
    if len(shape) == 4 and not runner.find_success((2 * start.size[0], 2 * start.size[1])):
        scale = math.sqrt(math.prod(start.size) / max(math.prod(shape[2:]), 1))
        corrected = runner.find_success((round(shape[2] * scale), round(shape[3] * scale)))
        if corrected and corrected.output_shape == shape:
            return corrected
    return start


def _derive_contract(runner: TrialRunner, start: Trial) -> SizeContract:
    """Find the contract by varying the size of the successful trial `start`."""
    height, width = start.size
    heights = SizeFamily(runner, lambda length: (length, width), height)
    widths = SizeFamily(runner, lambda length: (height, length), width)
    squares = SizeFamily(runner, lambda length: (length, length), height)
    ranges = heights.find_working_range(), widths.find_working_range()
    height_axes, width_axes = _find_changing_axes(heights, ranges[0]), _find_changing_axes(widths, ranges[1])

    # Only squares are accepted if neither side can vary alone, or if the output of a rectangle is transposed.
    is_transposed = len(height_axes) == len(width_axes) == 1 and min(height_axes) > min(width_axes)
    square_range = squares.find_working_range() if height == width and (is_transposed or not any(ranges)) else None
    if square_range:
        height_axes = width_axes = _find_changing_axes(squares, square_range)
    output = _describe_output(start, height_axes, width_axes)
    if output.activation:
        output = replace(output, logits_in_training=runner.returns_logits_in_training(start.size))
    output_axes = (None, None) if output.channels is None else output.spatial_axes(len(start.output_shape))
    if square_range:
        rule = find_variable_rule(squares, square_range, output_axes[0])
        stride = squares.find_downsampling(square_range, 0)
        contract = SizeContract(runner.channels, (rule, rule), True, output, (stride, stride))
        return _apply_joint_limits(runner, contract, start)

    is_declared = start.size in find_declared_sizes(runner.module)
    rules, strides = [], []
    for side, (family, working) in enumerate(zip((heights, widths), ranges, strict=True)):
        if working:
            rules.append(find_variable_rule(family, working, output_axes[side]))
            strides.append(family.find_downsampling(working, side))
        else:
            rules.append(find_fixed_rule(family, output_axes[side], is_declared=is_declared))
            strides.append(1)
    contract = SizeContract(runner.channels, (rules[0], rules[1]), False, output, (strides[0], strides[1]))
    if not contract.is_bounded and height == width:
        # If the token count must be divisible, one side can seem unconstrained because the other is a round number.
        both_changed = [(height + steps * rules[0].multiple, width + steps * rules[1].multiple) for steps in (1, 3)]
        all_run = all(runner.find_success(contract.round_up(size)) for size in both_changed)
        if not all_run and (square_range := squares.find_working_range()):
            rule = find_variable_rule(squares, square_range, output_axes[0])
            contract = replace(contract, sides=(rule, rule))
    return _apply_joint_limits(runner, contract, start)


def _find_changing_axes(family: SizeFamily, working: LengthRange | None) -> set[int]:
    """Return the axes of the output whose lengths differ between the two ends of `working`."""
    if working is None:
        return set()
    low, high = map(family.find_output_shape, working)
    return {axis for axis, (first, second) in enumerate(zip(low, high, strict=False)) if first != second}


def _describe_output(start: Trial, height_axes: set[int], width_axes: set[int]) -> MainOutput:
    """Decide whether the main output is a map, given which of its axes change with the height and with the width."""
    shape, (height, width) = start.output_shape, start.size

    def matches_image(axis: int) -> bool:
        """Return whether this axis and the next have the image's size at some whole stride."""
        return height * shape[axis + 1] == width * shape[axis] > 0 and height % shape[axis] == 0

    can_vary = bool(height_axes or width_axes)
    if len(shape) != 4:
        channels_last = False
    elif can_vary:
        channels_last = 1 in height_axes or 2 in width_axes - height_axes
    else:
        channels_last = matches_image(1) and not matches_image(2)
    output = MainOutput(start.output_name, None, channels_last, start.activation)
    rows, columns = output.spatial_axes(len(shape))
    if can_vary:
        vary_separately = height_axes <= {rows} and width_axes <= {columns}
        is_map = len(shape) >= 2 and (vary_separately or height_axes == width_axes == {rows, columns})
    else:
        is_map = len(shape) == 4 or (len(shape) == 3 and matches_image(1))
    channels = math.prod(length for axis, length in enumerate(shape) if axis not in (rows, columns))
    return replace(output, channels=channels) if is_map else output


def _apply_joint_limits(runner: TrialRunner, contract: SizeContract, start: Trial) -> SizeContract:
    """Narrow the minimum and maximum, which were found for each side alone, to what works for both sides at once."""

    def fails_near(side: int) -> bool:
        trial = runner.run(contract.round_down((side, side)))
        return trial is not None and trial.error is not None

    # InstanceNorm, for example, accepts a map of one row or of one column, but not of one cell.
    if fails_near(1):
        smallest = find_first(lambda side: not fails_near(side), range(1, max(start.size)))
        (rows, columns), (height, width) = contract.sides, contract.round_down((smallest, smallest))
        contract = replace(contract, sides=(replace(rows, minimum=height), replace(columns, minimum=width)))
    # A position table that is sliced to the token count limits the area. This is not tested if the number of
    # operations grows with the size, as in a loop over windows, because a huge input would take too long.
    wider = runner.find_success(contract.round_up((start.size[0], 2 * start.size[1])))
    has_loop = wider is not None and wider.op_count >= 1.25 * start.op_count
    if not contract.fixed and not has_loop and fails_near(_LARGEST_SIDE_TRIED):
        largest = find_first(fails_near, range(min(start.size), _LARGEST_SIDE_TRIED)) - 1
        (rows, columns), (height, width) = contract.sides, contract.round_down((largest, largest))
        contract = replace(contract, sides=(replace(rows, maximum=height), replace(columns, maximum=width)))
    return contract
