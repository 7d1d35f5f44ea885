"""Why a size does not run, told in terms of the user's own code."""

import sysconfig
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

from anysize.geometry import Size, describe
from anysize.models.own.contract import Contract
from anysize.models.own.trials import Event, Place, Trial, Trials

_NOT_THEIRS = (Path(torch.__file__).parent, Path(__file__).parents[2])
_INSTALLED = ("site-packages", "dist-packages")
_ELEMENTWISE = {f"{prefix}{name}" for name in ("add", "sub", "mul", "div", "truediv") for prefix in ("", "i", "r")}
_STAND_IN = 512

CAUSES = {
    "skip connection": "Downsampling rounded a size, so the two maps of a skip connection no longer match.",
    "position table": "A position table is made for another number of positions than this size gives.",
    "kernel larger than its input": "The map has shrunk so far that a kernel is larger than its input.",
    "linear layer after flattening": "A linear layer after flattening takes one number of features, and so one size.",
    "explicit check": "An explicit check in the code refuses the size.",
    "normalisation": "A normalisation is made for another shape, or has one value to take statistics from.",
    "reshape": "A reshape assumes a size, or that patches or windows divide it.",
    "output size": "It runs, but downsampling rounds the size, so the output does not line up with the input.",
    "other": "",
}


@dataclass(frozen=True)
class Failure:
    module: str
    """The innermost submodule, as `named_modules` names it; the class, where it is the module itself."""
    file: str | None
    line: int | None
    message: str
    """All the rest, for people."""
    cause: str
    """A key of `CAUSES`."""
    shapes: tuple[tuple[int, ...], ...]
    nearest: tuple[Size, ...]
    """Accepted sizes, below and above."""


def _is_installed(file: str) -> bool:
    return any(part in _INSTALLED for part in Path(file).parts)


def _is_machinery(file: str) -> bool:
    """Whether a file is torch's, Python's own or ours."""
    in_python = Path(file).is_relative_to(sysconfig.get_path("stdlib")) and not _is_installed(file)
    return (
        in_python or file.startswith(("<frozen", "<eval_with_key")) or any(map(Path(file).is_relative_to, _NOT_THEIRS))
    )


def is_users(file: str) -> bool:
    return not (_is_machinery(file) or _is_installed(file))


def _written_by_people(event: Event) -> list[Place]:
    """The places in the user's code and in libraries of networks, innermost first."""
    return [place for place in reversed(event.places) if not _is_machinery(place.file)]


def user_place(event: Event, built: Mapping[str, Place] | None = None) -> Place | None:
    """The user's line nearest to the event: one that was running, else the one that built the layer, else a library's.

    `built` tells where submodules were made, by name.
    """
    written = _written_by_people(event)
    layers = (place.module for place in reversed(event.places) if place.module is not None)
    made = (built[name] for name in (*layers, "") if built and name in built)
    return next(iter([*(place for place in written if is_users(place.file)), *made, *written]), None)


def _cause(event: Event, contract: Contract) -> str:
    name = event.call.name if event.call else ""
    if event.call is None:
        if "einops" in event.message.lower():
            return "reshape"
        return "explicit check" if event.raised else "other"
    if any(kind in name for kind in ("conv", "pool", "unfold", "pad", "interpolate")) and "unpool" not in name:
        return "kernel larger than its input"
    if name in ("view", "reshape") and len(event.call.numbers) == 2 and contract.is_bounded:
        return "linear layer after flattening"
    if name in ("linear", "addmm", "mm", "matmul"):
        return "linear layer after flattening"
    if name in ("view", "reshape", "unflatten", "pixel_unshuffle", "view_as", "fold"):
        return "reshape"
    if "norm" in name:
        return "normalisation"
    if name in ("embedding", "getitem") and contract.is_bounded:
        return "position table"
    if not (name in _ELEMENTWISE or any(kind in name for kind in ("cat", "stack", "unpool"))):
        return "other"
    # A table that was moved to the image's device looks like a map, but it also limits the size.
    limits = name in _ELEMENTWISE and contract.is_bounded and not _differ_by_rounding(event.call.shapes)
    return "position table" if event.call.stored or limits else "skip connection"


def _differ_by_rounding(shapes: tuple[tuple[int, ...], ...]) -> bool:
    first, last = shapes[0], shapes[-1]
    return len(first) == len(last) == 4 and all(abs(one - other) <= 3 for one, other in zip(first, last, strict=True))


def _misfit(trial: Trial, contract: Contract) -> str | None:
    """What is wrong with the output of a size that runs, if anything."""
    if contract.output.planes is None:
        return None
    cells = [trial.shape[axis] for axis in contract.output.axes(len(trial.shape))]
    sides = list(zip(contract.sides, trial.size, cells, strict=True))
    due = [float((length - side.margin) / side.stride) if side.stride else count for side, length, count in sides]
    if all(abs(count - wanted) < 1 for count, wanted in zip(cells, due, strict=True)):
        return None
    return f"the output is {cells[0]}x{cells[1]}, where {due[0]:g}x{due[1]:g} would cover the input"


def _trial_like(size: Size, contract: Contract, trials: Trials) -> Trial | None:
    """At the size or, if it is too large to try, at a smaller one that is as far from an accepted size."""
    height, width = (
        length
        if length <= _STAND_IN
        else side.below(_STAND_IN) + ((length - side.minimum) % side.multiple or bool(side.maximum) * side.multiple)
        for side, length in zip(contract.sides, size, strict=True)
    )
    return trials.at(size) or trials.at((height, width))


def explain(size: Size, contract: Contract, trials: Trials, built: Mapping[str, Place]) -> Failure | None:
    """None if the size runs, and gives an output that fits it. `built` is as for `user_place`."""
    trial = trials.at(size) if contract.accepts(size) else _trial_like(size, contract, trials)
    if trial and trial.error:
        event, cause, detail = trial.error, _cause(trial.error, contract), trial.error.message
        shapes = event.call.shapes if event.call else ()
    elif trial and (misfit := _misfit(trial, contract)):
        event, cause, detail = trial.rounding or Event("", (), None), "output size", misfit
        shapes = ((1, contract.channels, *trial.size), trial.shape)
    elif contract.accepts(size) or (trial and trial.size == size):
        return None
    else:
        event, cause, detail, shapes = Event("", (), None), "other", "it is too large to try on real tensors", ()
    name = next((place.module for place in reversed(event.places) if place.module is not None), "")
    kind = type(dict(trials.module.named_modules())[name]).__name__
    place, innermost = user_place(event, built), next(iter(_written_by_people(event)), None)
    nearest = tuple(dict.fromkeys(own for own in (contract.below(size), contract.above(size)) if own != size))
    lines = [f"{describe(size)} fails in {f'{name} ({kind})' if name else kind}"]
    lines[0] += f", at {place.file}:{place.line}." if place else "."
    if innermost and innermost != place:
        lines.append(f"Within that, at {innermost.file}:{innermost.line}.")
    if trial and trial.size != size:
        lines.append(f"It is too large to try, so what follows is from {describe(trial.size)}.")
    if event.call and event.call.shapes:
        lines.append(str(event.call))
    lines += [f"{detail[0].upper()}{detail[1:].rstrip('.')}.", CAUSES[cause]]
    if nearest:
        lines.append(f"Nearest sizes that work: {', '.join(f'{height}x{width}' for height, width in nearest)}.")
    file, line = place[:2] if place else (None, None)
    return Failure(name or kind, file, line, "\n".join(filter(None, lines)), cause, shapes, nearest)
