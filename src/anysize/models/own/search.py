"""From a module to its contract."""

import copy
import math
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from anysize.errors import InputError
from anysize.geometry import Size, describe
from anysize.models.own.anchor import LARGE_SIDES, find_anchor, likely_channels, stated_sizes
from anysize.models.own.contract import Contract, Output
from anysize.models.own.failure import user_place
from anysize.models.own.sides import Line, first_where, fixed_side, free_side
from anysize.models.own.state import random_state_kept
from anysize.models.own.trials import NeedsValuesError, Trial, Trials

_FAR = 8192
_MOST_PIXELS_CONFIRMED = 256 * 256


def find_contract(
    module: nn.Module, *, channels: int | None = None, output: str | None = None, size: Size | None = None
) -> tuple[Contract, Trials]:
    """The contract, and the trials that showed it. `size` is one that may run. The module is left as it was."""
    if channels is not None and not 0 < channels <= 65536:
        raise InputError(f"an image cannot have {channels} channels", "Give a number from 1 to 65,536.")
    with random_state_kept():
        module = _materialised(module, channels or 3, size or (256, 256))
        try:
            return _search(module, channels, output, size, fake=True)
        except NeedsValuesError:
            return _search(module, channels, output, size, fake=False)


def _materialised(module: nn.Module, channels: int, size: Size) -> nn.Module:
    """Lazy layers take their shapes from the first input, so a copy gets it."""
    if not any(map(is_lazy, module.state_dict(keep_vars=True).values())):
        return module
    try:
        module = copy.deepcopy(module).eval()
        with torch.no_grad():
            module(torch.zeros(1, channels, *size))
    except Exception as error:
        cause = f"the module has lazy layers, and its first run, at {describe(size)}, failed ({error})"
        raise InputError(cause, "Run it once on a batch that it takes, before it is probed.") from error
    return module


def _search(
    module: nn.Module, channels: int | None, output: str | None, size: Size | None, *, fake: bool
) -> tuple[Contract, Trials]:
    trials_for = partial(Trials, module, output=output, fake=fake)
    candidates = [trials_for(channels)] if channels else likely_channels(module, trials_for)
    for trials in candidates:
        if anchor := find_anchor(trials, size):
            break
    else:
        raise _nothing_runs(candidates[0])
    contract = _contract_from(trials, _upright(trials, anchor))
    if contract.fixed:
        # Where only the area is fixed, the shape that the module or the user names is the one that is meant.
        named = map(trials.running, [*stated_sizes(module), *([size] if size else [])])
        if (meant := next(filter(None, named), None)) and meant is not anchor:
            contract = _contract_from(trials, _upright(trials, meant))
    if contract.is_bounded:
        # Small sizes can be exceptions, as where a window shrinks to fit its map.
        larger = (trials.running((side, side)) for side in (448, 512, *LARGE_SIDES) if side > 1.5 * max(anchor.size))
        if (other := next(filter(None, larger), None)) and not (second := _contract_from(trials, other)).is_bounded:
            contract = second
    least = trials.running(contract.above((1, 1)))
    if least and math.prod(least.size) <= _MOST_PIXELS_CONFIRMED:
        trials.confirm(least)
    return contract, trials


def _nothing_runs(trials: Trials) -> InputError:
    failed = trials.furthest_failure()
    if failed is None or failed.error is None:
        return InputError("the module needs real values, and cannot be given any", "Check its device, and --channels.")
    trials.confirm(failed)
    if any(isinstance(part, nn.Conv3d) for part in trials.module.modules()):
        return InputError("the module takes volumes, and not images (N, C, H, W)", "Build its two-dimensional form.")
    place = user_place(failed.error)
    cause = (
        f"the module runs at no size that was tried. With {trials.channels} channels at {describe(failed.size)}, it "
        f"gets furthest and stops{f' at {place.file}:{place.line}' if place else ''} with {failed.error.message}"
    )
    if failed.error.call:
        cause = f"{cause.rstrip('.')}. {failed.error.call}"
    remedy = "It must take one tensor (N, C, H, W). If it does, give its --channels, and a --size that it takes."
    return InputError(cause, remedy)


def _upright(trials: Trials, anchor: Trial) -> Trial:
    """A table of 240 positions also fits 15x16 patches, but the output then has the shape of the 12x20 it is for."""
    if len(anchor.shape) == 4 and not trials.running((2 * anchor.size[0], 2 * anchor.size[1])):
        scale = math.sqrt(math.prod(anchor.size) / max(math.prod(anchor.shape[2:]), 1))
        other = trials.running((round(anchor.shape[2] * scale), round(anchor.shape[3] * scale)))
        if other and other.shape == anchor.shape:
            return other
    return anchor


def _changing(line: Line, span: tuple[int, int] | None) -> set[int]:
    """The dimensions of the output that follow a line."""
    shapes = zip(line.shape(span[0]), line.shape(span[1]), strict=False) if span else ()
    return {index for index, (low, high) in enumerate(shapes) if low != high}


def _output(anchor: Trial, rows: set[int], columns: set[int]) -> Output:
    """`rows` and `columns` are the dimensions that follow the height and the width."""
    shape, (height, width) = anchor.shape, anchor.size

    def fits(first: int) -> bool:
        """For where nothing can be varied: whether two dimensions are the image at some whole stride."""
        return height * shape[first + 1] == width * shape[first] > 0 and height % shape[first] == 0

    last = len(shape) == 4 and (1 in rows or 2 in columns - rows if rows | columns else fits(1) and not fits(2))
    output = Output(anchor.name, None, last, anchor.squash)
    down, across = output.axes(len(shape))
    if rows | columns:
        is_map = len(shape) >= 2 and ((rows <= {down} and columns <= {across}) or rows == columns == {down, across})
    else:
        is_map = len(shape) == 4 or (len(shape) == 3 and fits(1))
    planes = math.prod(length for axis, length in enumerate(shape) if axis not in (down, across))
    return replace(output, planes=planes) if is_map else output


def _contract_from(trials: Trials, anchor: Trial) -> Contract:
    height, width = anchor.size
    lines = (
        Line(trials, lambda length: (length, width), height),
        Line(trials, lambda length: (height, length), width),
    )
    spans = [line.span() for line in lines]
    rows, columns = map(_changing, lines, spans)
    transposed = len(rows) == len(columns) == 1 and min(rows) > min(columns)
    diagonal = Line(trials, lambda length: (length, length), height)
    span = diagonal.span() if height == width and (transposed or not any(spans)) else None
    if span:
        rows = columns = _changing(diagonal, span)
    output = _output(anchor, rows, columns)
    if output.squash:
        output = replace(output, logits_in_training=trials.trains_on_logits(anchor.size))
    axes = (None, None) if output.planes is None else output.axes(len(anchor.shape))
    if span:
        side = free_side(diagonal, span, axes[0])
        depth = diagonal.downsampling(span, 0)
        return _jointly(trials, Contract(trials.channels, (side, side), True, output, (depth, depth)), anchor)
    stated = anchor.size in stated_sizes(trials.module)
    first, second = (
        free_side(line, own, axis) if own else fixed_side(line, axis, stated=stated)
        for line, own, axis in zip(lines, spans, axes, strict=True)
    )
    down, across = (lines[axis].downsampling(own, axis) if own else 1 for axis, own in enumerate(spans))
    contract = Contract(trials.channels, (first, second), False, output, (down, across))
    # Where the count of tokens must divide, each side has seemed free because the other was a round number.
    odd = (contract.above((height + steps * first.multiple, width + steps * second.multiple)) for steps in (1, 3))
    if not contract.is_bounded and height == width and not all(map(trials.running, odd)) and (span := diagonal.span()):
        side = free_side(diagonal, span, axes[0])
        contract = replace(contract, sides=(side, side))
    return _jointly(trials, contract, anchor)


def _jointly(trials: Trials, contract: Contract, anchor: Trial) -> Contract:
    """Narrow the limits to what holds for both sides at once."""

    def with_limits(name: str, size: Size) -> Contract:
        limits: list[dict[str, Any]] = [{name: length} for length in size]
        rows, columns = (replace(side, **limit) for side, limit in zip(contract.sides, limits, strict=True))
        return replace(contract, sides=(rows, columns))

    def below(length: int) -> Size:
        return contract.below((length, length))

    def fails(size: Size) -> bool:
        trial = trials.at(size)
        return trial is not None and trial.error is not None

    # InstanceNorm takes one row, or one column, but not one cell.
    if fails(below(1)):
        contract = with_limits("minimum", below(first_where(lambda n: not fails(below(n)), range(1, max(anchor.size)))))
    # A table that is cut to the count of tokens limits the area. A loop over windows would take too long to try.
    wider = trials.running(contract.above((anchor.size[0], 2 * anchor.size[1])))
    if not contract.fixed and (not wider or wider.steps < 1.25 * anchor.steps) and fails(below(_FAR)):
        end = first_where(lambda length: fails(below(length)), range(min(anchor.size), _FAR))
        contract = with_limits("maximum", below(end - 1))
    return contract
