"""Explaining why a module fails at a size, and pointing to the line of the user's code that is responsible."""

import sysconfig
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

from anysize.geometry import Size, describe
from anysize.models.size_contract import SizeContract
from anysize.probing.trials import CodeLocation, Trial, TrialError, TrialRunner

_FRAMEWORK_FOLDERS = (Path(torch.__file__).parent, Path(__file__).parents[1])
_ELEMENTWISE_OPS = {f"{prefix}{name}" for name in ("add", "sub", "mul", "div", "truediv") for prefix in ("", "i", "r")}
_SUBSTITUTE_SIDE = 512
"""A side that is too large to try is replaced by one near this."""

CAUSES = {
    "skip connection": "Downsampling rounded a size, so the two maps of a skip connection no longer match.",
    "position table": "A position table has a different number of positions than this size produces.",
    "kernel larger than its input": "The map has shrunk so far that a kernel is larger than its input.",
    "linear layer after flattening": "A linear layer after flattening accepts only one feature count, and so one size.",
    "explicit check": "An explicit check in the code rejects the size.",
    "normalisation": "A normalisation layer expects another shape, or has only one value per channel.",
    "reshape": "A reshape assumes a size, or that patches or windows divide it.",
    "output size": "It runs, but downsampling rounds the size, so the output does not line up with the input.",
    "other": "",
}


@dataclass(frozen=True)
class SizeFailure:
    """Where and why a module fails at a size. The fields are the keys of `failure` in the JSON output."""

    module: str
    """The innermost submodule's name in `named_modules`, or the class name if it is the root module."""
    file: str | None
    line: int | None
    message: str
    """The whole explanation, as it is printed."""
    cause: str
    """A key of `CAUSES`."""
    shapes: tuple[tuple[int, ...], ...]
    nearest: tuple[Size, ...]
    """The nearest accepted sizes, below and above."""


def explain_failure(
    size: Size, contract: SizeContract, runner: TrialRunner, built_at: Mapping[str, CodeLocation]
) -> SizeFailure | None:
    """Explain why the module fails at `size`, or return None if it runs and its output has the expected size.

    `built_at` gives the line that constructed each submodule, by name, as far as that is known.
    """
    trial = runner.run(size)
    if trial is None and not contract.accepts(size):
        trial = runner.run(_choose_substitute_size(size, contract))
    if trial and trial.error:
        error, cause, detail = trial.error, _classify_error(trial.error, contract), trial.error.message
        shapes = error.call.shapes if error.call else ()
    elif trial and (mismatch := _describe_output_mismatch(trial, contract)):
        error, cause, detail = trial.rounding or TrialError(), "output size", mismatch
        shapes = ((1, contract.channels, *trial.size), trial.output_shape)
    elif contract.accepts(size) or (trial and trial.size == size):
        return None
    else:
        error, cause, detail, shapes = TrialError(), "other", "it is too large to try on real tensors", ()

    name = next((location.module for location in reversed(error.stack) if location.module is not None), "")
    class_name = type(dict(runner.module.named_modules())[name]).__name__
    layer = f"{name} ({class_name})" if name else class_name
    location, model_code = find_user_location(error, built_at), _list_model_code(error)
    where = f", at {location.file}:{location.line}" if location else ""
    rounded_sizes = dict.fromkeys((contract.round_down(size), contract.round_up(size)))
    nearest = tuple(rounded for rounded in rounded_sizes if rounded != size)

    lines = [f"{describe(size)} fails in {layer}{where}."]
    if model_code and model_code[0] != location:
        lines.append(f"Within that, at {model_code[0].file}:{model_code[0].line}.")
    if trial and trial.size != size:
        lines.append(f"It is too large to try, so these details are for {describe(trial.size)}.")
    if error.call and error.call.shapes:
        lines.append(str(error.call))
    lines.append(f"{detail[0].upper()}{detail[1:].rstrip('.')}.")
    if CAUSES[cause]:
        lines.append(CAUSES[cause])
    if nearest:
        lines.append(f"Nearest sizes that work: {', '.join(f'{height}x{width}' for height, width in nearest)}.")
    file, line = (location.file, location.line) if location else (None, None)
    return SizeFailure(name or class_name, file, line, "\n".join(lines), cause, shapes, nearest)


def _choose_substitute_size(size: Size, contract: SizeContract) -> Size:
    """Return a size that is small enough to try, and that breaks the contract in the same way as `size`."""
    sides = []
    for rule, length in zip(contract.sides, size, strict=True):
        excess = (length - rule.minimum) % rule.multiple
        if excess == 0 and rule.maximum:
            excess = rule.multiple
        sides.append(length if length <= _SUBSTITUTE_SIDE else rule.round_down(_SUBSTITUTE_SIDE) + excess)
    return sides[0], sides[1]


def _classify_error(error: TrialError, contract: SizeContract) -> str:
    """Return the key of `CAUSES` that fits the error."""
    call = error.call
    if call is None:
        if "einops" in error.message.lower():
            return "reshape"
        return "explicit check" if error.is_explicit else "other"
    name = call.name
    if any(kind in name for kind in ("conv", "pool", "unfold", "pad", "interpolate")) and "unpool" not in name:
        return "kernel larger than its input"
    if name in ("view", "reshape") and len(call.integers) == 2 and contract.is_bounded:
        return "linear layer after flattening"
    if name in ("linear", "addmm", "mm", "matmul"):
        return "linear layer after flattening"
    if name in ("view", "reshape", "unflatten", "pixel_unshuffle", "view_as", "fold"):
        return "reshape"
    if "norm" in name:
        return "normalisation"
    if name in ("embedding", "getitem") and contract.is_bounded:
        return "position table"
    if not (name in _ELEMENTWISE_OPS or any(kind in name for kind in ("cat", "stack", "unpool"))):
        return "other"
    # A position table that was moved to the image's device looks like a feature map, but it also limits the size.
    limits_size = name in _ELEMENTWISE_OPS and contract.is_bounded and not _differ_by_rounding(call.shapes)
    return "position table" if call.uses_stored_tensor or limits_size else "skip connection"


def _differ_by_rounding(shapes: tuple[tuple[int, ...], ...]) -> bool:
    first, last = shapes[0], shapes[-1]
    return len(first) == len(last) == 4 and all(abs(one - other) <= 3 for one, other in zip(first, last, strict=True))


def _describe_output_mismatch(trial: Trial, contract: SizeContract) -> str | None:
    """Describe the output of a successful trial if it is a cell or more from the expected size, or return None."""
    if contract.output.channels is None:
        return None
    actual = [trial.output_shape[axis] for axis in contract.output.spatial_axes(len(trial.output_shape))]
    expected = [
        float((length - rule.margin) / rule.stride) if rule.stride else cells
        for rule, length, cells in zip(contract.sides, trial.size, actual, strict=True)
    ]
    if all(abs(cells - wanted) < 1 for cells, wanted in zip(actual, expected, strict=True)):
        return None
    return f"the output is {actual[0]}x{actual[1]}, where {expected[0]:g}x{expected[1]:g} would cover the input"


def find_user_location(error: TrialError, built_at: Mapping[str, CodeLocation]) -> CodeLocation | None:
    """Return the line to report for an error.

    In order of preference: the innermost stack frame in the user's code, the line that constructed the layer, and
    the innermost stack frame in a model library.
    """
    model_code = _list_model_code(error)
    user_code = [location for location in model_code if is_user_file(location.file)]
    layers = [location.module for location in reversed(error.stack) if location.module is not None]
    constructors = [built_at[name] for name in (*layers, "") if name in built_at]
    return next(iter(user_code + constructors + model_code), None)


def is_user_file(file: str) -> bool:
    """Return whether a source file is the user's, and not part of Python, anysize or an installed package."""
    return not (_is_framework_file(file) or _is_installed(file))


def _list_model_code(error: TrialError) -> list[CodeLocation]:
    """List the stack frames in the user's code and in model libraries such as timm, innermost first."""
    return [location for location in reversed(error.stack) if not _is_framework_file(location.file)]


def _is_framework_file(file: str) -> bool:
    """Return whether a source file is part of Python, torch or anysize."""
    if file.startswith(("<frozen", "<eval_with_key")) or any(map(Path(file).is_relative_to, _FRAMEWORK_FOLDERS)):
        return True
    return Path(file).is_relative_to(sysconfig.get_path("stdlib")) and not _is_installed(file)


def _is_installed(file: str) -> bool:
    return any(part in ("site-packages", "dist-packages") for part in Path(file).parts)
