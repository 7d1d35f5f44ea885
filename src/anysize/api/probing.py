"""`anysize probe`, and `anysize.wrap`."""

import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from dataclasses import asdict, dataclass
from fractions import Fraction
from typing import Any

from pydantic import TypeAdapter, ValidationError
from torch import nn

from anysize.api.json_view import JsonView
from anysize.errors import InputError
from anysize.geometry import Size, describe
from anysize.models.own.contract import Contract, Side
from anysize.models.own.failure import Failure, explain
from anysize.models.own.search import find_contract
from anysize.models.own.source import build, importable, split_source
from anysize.models.own.state import random_state_kept
from anysize.models.own.trials import NeedsValuesError, Place, Trials
from anysize.models.own.wrapped import Wrapped
from anysize.plan.keys import validated
from anysize.settings import SizeSetting
from anysize.structures import InputSpec

_MOST_SIDE = 1_000_000


def _number(stride: Fraction | None) -> float | None:
    return None if stride is None else stride.numerator if stride.denominator == 1 else float(stride)


def _channels(count: int) -> str:
    return f"{count} channel{'s' * (count != 1)}"


def _lengths(side: Side) -> str:
    if side.is_fixed:
        return f"only {side.minimum}"
    rule = (
        "any" if side.multiple == 1 else f"a multiple of {side.multiple}" + f" plus {side.offset}" * bool(side.offset)
    )
    return f"{rule}, from {side.minimum}" + f" to {side.maximum}" * bool(side.maximum)


@dataclass(frozen=True, eq=False, repr=False)
class Probe(JsonView):
    """The sizes that a module accepts, and why the one that was asked about fails. Print it for the summary."""

    name: str
    contract: Contract
    fake: bool
    """Whether fake tensors sufficed."""
    size: Size | None
    failed: Failure | None

    def as_json(self) -> dict[str, Any]:
        contract, failed = self.contract, self.failed
        strides = [_number(side.stride) for side in contract.sides]
        lists = failed and {"shapes": list(map(list, failed.shapes)), "nearest": list(map(list, failed.nearest))}
        limits = ("multiple", "minimum", "maximum", "offset", "margin")
        return {
            **{key: [getattr(side, key) for side in contract.sides] for key in limits},
            "fixed": list(contract.fixed) if contract.fixed else None,
            "square": contract.square,
            "output_stride": strides[0] if strides[0] == strides[1] else strides,
            "downsampling": list(contract.downsampling),
            "channels": contract.channels,
            "output_channels": contract.output.planes,
            "tensors": "fake" if self.fake else "real",
            "failure": asdict(failed) | lists if failed and lists else None,
        }

    def _output_text(self) -> str:
        (rows, columns), output = self.contract.sides, self.contract.output
        named = f"'{output.name}', " if output.name else ""
        if output.planes is None:
            return f"{named}not a map over the image"
        down, across = (f"{_number(side.stride) or 0:g}" for side in (rows, columns))
        stride = f"at stride {down}" if down == across else f"at stride {down} down and {across} across"
        text = f"{named}{_channels(output.planes)} {stride if rows.stride and columns.stride else 'of a constant size'}"
        if rows.margin or columns.margin:
            text += f", covering {rows.margin} rows and {columns.margin} columns less than the input"
        return text + f", after a {output.squash}" * bool(output.squash)

    def __repr__(self) -> str:
        contract = self.contract
        lines = [f"{self.name} takes {_channels(contract.channels)} (found on {self.tensors} tensors)."]
        if contract.fixed:
            lines.append(f"Size:   only {describe(contract.fixed)}")
        else:
            lines.append(f"Height: {_lengths(contract.sides[0])}")
            lines.append(f"Width:  {'the same as the height' if contract.square else _lengths(contract.sides[1])}")
        lines.append(f"Output: {self._output_text()}")
        depths = zip(contract.sides, contract.downsampling, strict=True)
        if any(side.multiple % depth and depth > (side.stride or depth) for side, depth in depths):
            down, across = contract.downsampling
            lines.append(f"Within: it downsamples by {down}x{across}, and rounds the sizes that this does not divide")
        if self.failed:
            lines += ["", self.failed.message, "anysize.wrap(module) makes it take any size."]
        elif self.size:
            lines += ["", f"{describe(self.size)} runs."]
        return "\n".join(lines)


@contextmanager
def _prints_on_stderr() -> Iterator[None]:
    """Also those of compiled libraries and of other programs, which write to the descriptor."""
    sys.stdout.flush()
    with ExitStack() as stack:
        with suppress(OSError):
            kept = os.dup(1)
            stack.callback(os.close, kept)
            stack.callback(os.dup2, kept, 1)
            stack.callback(sys.stdout.flush)
            os.dup2(2, 1)
        with redirect_stdout(sys.stderr):
            yield


def _size(given: int | str | Size) -> Size:
    try:
        size = TypeAdapter(SizeSetting).validate_python(given)
    except ValidationError:
        raise InputError(f"--size cannot be {given!r}", "Give N or HxW, height first, such as 512x768.") from None
    if max(size) > _MOST_SIDE:
        raise InputError(f"--size {describe(size)} is too large", f"Give sides of up to {_MOST_SIDE:,}.")
    return size


def _probed(module: nn.Module, size: Size | None, channels: int | None, built: Mapping[str, Place]) -> Probe:
    contract, trials = find_contract(module, channels=channels, size=size)
    try:
        failure = size and explain(size, contract, trials, built)
    except NeedsValuesError:
        failure = size and explain(size, contract, Trials(trials.module, contract.channels, None, fake=False), built)
    return Probe(type(module).__name__, contract, trials.fake, size, failure)


def probe(
    source: str | os.PathLike[str] | nn.Module, *, size: int | str | Size | None = None, channels: int | None = None
) -> Probe:
    """Find which sizes a module accepts, and its output stride. The module is left as it was.

    Args:
        source: A module, or `FILE.py:FACTORY`: a class, a function or a module in that file, which is run.
        size: N, "HxW" or (height, width). If it does not run, the result's `failure` says where and why.
        channels: Of the input. By default they are found.
    """
    wanted = None if size is None else _size(size)
    with random_state_kept():
        if isinstance(source, nn.Module):
            return _probed(source, wanted, channels, {})
        if not isinstance(source, str | os.PathLike):
            raise InputError(
                f"a {type(source).__name__} cannot be probed", "Give a torch.nn.Module or FILE.py:FACTORY."
            )
        path, factory = split_source(os.fspath(source))
        with _prints_on_stderr(), importable(path):
            module, built = build(path, factory)
            try:
                return _probed(module, wanted, channels, built)
            except InputError as error:
                raise InputError(error.cause, error.remedy, path) from None


def wrap(
    module: nn.Module,
    *,
    channels: int | None = None,
    size: int | str | Size | None = None,
    output: str | int | None = None,
    input: Mapping[str, str | Sequence[float]] | None = None,
) -> Wrapped:
    """A module that takes any height and width, and shares the weights of `module`.

    Args:
        channels: Of the input. By default they are found.
        size: One that it is known to take, where that cannot be found.
        output: The key or index of the class scores, where it returns several tensors.
        input: How `predict`, `evaluate` and `train` normalise images for it, as a plan's section of that name:
            `mean` and `std` for each band in the images' own units, and `dtype` unless that is uint8.
    """
    if not isinstance(module, nn.Module):
        raise InputError(f"a {type(module).__name__} cannot be wrapped", "Give a torch.nn.Module, not its class.")
    spec = None if input is None else validated(InputSpec, dict(input), "input")
    if isinstance(module, Wrapped):
        if (channels, size, output, input) == (None,) * 4:
            return module
        spec = spec or module.input
        module = module.module
    wanted, name = None if size is None else _size(size), None if output is None else str(output)
    return Wrapped(module, find_contract(module, channels=channels, output=name, size=wanted)[0], spec)
