"""Running a module at one size after another, and keeping what happened."""

import dis
import io
import re
import traceback
import warnings
from collections.abc import Iterable, Iterator
from contextlib import nullcontext, redirect_stdout, suppress
from dataclasses import dataclass
from itertools import chain
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import nn

from anysize.geometry import Size
from anysize.models.own.contract import Squash
from anysize.models.own.outputs import main_name, tensors_in
from anysize.models.own.state import borrowed
from anysize.models.own.watching import Call, Watcher, squash_of

_MOST_REAL_PIXELS = 1 << 20
_MOST_REAL_VALUES = 1 << 27
_MOST_PIXELS_WITH_REAL_HELPERS = 1 << 22
"""Above this, the masks and position indices that a module makes for itself must be fake too."""
_ABOUT_FAKES = re.compile(r"\bmeta\b", re.IGNORECASE)
_PASSING_ON = ("_call_impl", "_wrapped_call_impl", "_assert", "_forward", "_run")


class NeedsValuesError(Exception):
    """The module behaves otherwise on fake tensors than on real ones."""


class Place(NamedTuple):
    file: str
    line: int
    module: str | None
    """The name of the submodule whose method this line is in; empty for the module itself."""


@dataclass(frozen=True)
class Event:
    """Something that went wrong in a forward pass."""

    message: str
    places: tuple[Place, ...]
    """The call stack, innermost last."""
    call: Call | None
    raised: bool = False
    """Whether a `raise` or an `assert` did it."""
    constants: tuple[int, ...] = ()
    """Whole numbers in the code and the attributes around it."""


@dataclass(frozen=True)
class Trial:
    size: Size
    steps: int
    """How many operations succeeded."""
    maps: tuple[Size, ...]
    error: Event | None = None
    rounding: Event | None = None
    """The first downsampling of a size that it does not divide."""
    name: str = ""
    shape: tuple[int, ...] = ()
    squash: Squash | None = None
    """These three are of the main output."""


def _whole_numbers(values: Iterable[Any]) -> Iterator[int]:
    for value in values:
        items = value if isinstance(value, list | tuple) and len(value) <= 4 else (value,)
        yield from (item for item in items if type(item) is int)


def _constants(frame: FrameType) -> Iterator[int]:
    code, owner = frame.f_code, frame.f_locals.get("self")
    named = (frame.f_globals.get(name) for name in code.co_names)
    # Since Python 3.14, small numbers are in the instructions alone.
    written = (step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_CONST", "LOAD_SMALL_INT"))
    return _whole_numbers(chain(written, named, getattr(owner, "__dict__", {}).values(), frame.f_locals.values()))


class Trials:
    """Each size is run once. With `fake`, nothing is computed, and `NeedsValuesError` tells if that will not do."""

    def __init__(self, module: nn.Module, channels: int, output: str | None, *, fake: bool) -> None:
        self.module, self.channels, self.fake = module, channels, fake
        self._output = output
        self._names = {id(part): name for name, part in module.named_modules()}
        weights = (tensor for tensor in chain(module.parameters(), module.buffers()) if tensor.is_floating_point())
        self._like = next(weights, torch.empty(0))
        self._done: dict[Size, Trial | None] = {}
        self._confirmed: set[tuple[str, int]] = set()

    def at(self, size: Size) -> Trial | None:
        """None where the size is too large to try."""
        if size not in self._done:
            self._done[size] = self._fake_trial(size) if self.fake else self._real_trial(size)
        return self._done[size]

    def running(self, size: Size) -> Trial | None:
        """The trial, if the size runs."""
        trial = self.at(size) if min(size) > 0 else None
        return trial if trial and trial.error is None else None

    def furthest_failure(self) -> Trial | None:
        failed = (trial for trial in self._done.values() if trial and trial.error)
        return max(failed, key=lambda trial: trial.steps, default=None)

    def confirm(self, trial: Trial) -> None:
        """Check a fake trial against a real one."""
        real = self._real_trial(trial.size) if self.fake else None
        if real and (real.shape, _last_line(real)) != (trial.shape, _last_line(trial)):
            raise NeedsValuesError

    def _real_trial(self, size: Size) -> Trial | None:
        pixels = size[0] * size[1]
        if pixels > _MOST_REAL_PIXELS or pixels * self.channels > _MOST_REAL_VALUES or self._like.is_meta:
            return None
        return self._run(torch.rand(1, self.channels, *size).to(self._like))

    def _fake_trial(self, size: Size) -> Trial | None:
        huge = size[0] * size[1] > _MOST_PIXELS_WITH_REAL_HELPERS
        with torch.device("meta") if huge else nullcontext():
            trial = self._run(torch.empty(1, self.channels, *size, dtype=self._like.dtype, device="meta"), huge=huge)
        if trial.error and _ABOUT_FAKES.search(trial.error.message):
            if huge:
                return None
            raise NeedsValuesError
        # A clash of shapes is the same on any tensors. Other errors may be the fakes' doing.
        if trial.error and not trial.error.call and (line := _last_line(trial)) and line not in self._confirmed:
            self._confirmed.add(line)
            self.confirm(trial)
        return trial

    def trains_on_logits(self, size: Size) -> bool:
        """Whether no output is a probability in training mode, as far as can be told."""
        images = torch.rand(
            2, self.channels, *size, dtype=self._like.dtype, device="meta" if self.fake else self._like.device
        )
        with suppress(Exception):
            result = self._forward(images, Watcher(lambda frame: (), huge=False), training=True)
            return not any(map(squash_of, tensors_in(result).values()))
        return False

    def _forward(self, images: torch.Tensor, watcher: Watcher, *, training: bool = False) -> Any:
        with (
            redirect_stdout(io.StringIO()),
            warnings.catch_warnings(action="ignore"),
            torch.no_grad(),
            borrowed(self.module, training=training),
            watcher,
        ):
            return self.module(images)

    def _run(self, images: torch.Tensor, *, huge: bool = False) -> Trial:
        size = images.shape[2], images.shape[3]
        watcher = Watcher(lambda frame: self._places(reversed(list(traceback.walk_stack(frame)))), huge=huge)
        try:
            result = self._forward(images, watcher)
        except Exception as error:
            return Trial(size, watcher.steps, tuple(watcher.maps), self._event(error, watcher))
        tensors = tensors_in(result)
        name = main_name({name: tuple(tensor.shape) for name, tensor in tensors.items()}, self._output)
        shape = tuple(tensors[name].shape)
        rounding = watcher.rounded and Event("", watcher.rounded[1], watcher.rounded[0])
        if len(shape) in (2, 4) and shape[0] != 1 and shape != size and not isinstance(result, list):
            # As after `view(-1, 400)`, which takes what is too much for further images.
            message = f"the output for one image has the shape {shape}"
            call, places = watcher.regrouped or (None, ())
            return Trial(size, watcher.steps, tuple(watcher.maps), Event(message, places, call))
        return Trial(size, watcher.steps, tuple(watcher.maps), None, rounding, name, shape, squash_of(tensors[name]))

    def _places(self, frames: Iterable[tuple[FrameType, int]]) -> tuple[Place, ...]:
        """From the module's own call inwards."""
        places = [
            Place(frame.f_code.co_filename, line, self._names.get(id(frame.f_locals.get("self"))))
            for frame, line in frames
        ]
        first = next((index for index, place in enumerate(places) if place.module == ""), 0)
        return tuple(places[first:])

    def _event(self, error: Exception, watcher: Watcher) -> Event:
        call = watcher.failed[0] if watcher.failed and watcher.failed[1] is error else None
        watcher.failed = None  # it refers to frames that refer to the watcher, and would keep their tensors
        frames = list(traceback.walk_tb(error.__traceback__))
        last = error.__traceback__
        while last and last.tb_next:
            last = last.tb_next
        assert last is not None
        raised = call is None and dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
        nearest = [frame for frame, _ in reversed(frames) if frame.f_code.co_name not in _PASSING_ON][:2]
        constants = tuple(number for frame in nearest for number in _constants(frame)) if call is None else ()
        message = f"{type(error).__name__}: {' '.join(str(error).split())[:400]}".removesuffix(": ")
        return Event(message, self._places(frames), call, raised, constants)


def _last_line(trial: Trial) -> tuple[str, int] | None:
    """The innermost line of a method of the module on the way to the error."""
    if trial.error is None:
        return None
    return next((place[:2] for place in reversed(trial.error.places) if place.module is not None), ("", 0))
