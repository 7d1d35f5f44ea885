"""Trials: forward passes of a module at given sizes, which record what happened and leave the module unchanged."""

import dis
import io
import math
import random
import re
import traceback
import warnings
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, redirect_stdout, suppress
from dataclasses import dataclass
from itertools import chain
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from anysize.errors import InputError
from anysize.geometry import Size
from anysize.models.size_contract import Activation, find_tensors
from anysize.probing.tracing import OpTracer, TorchCall, get_activation

_MAX_REAL_PIXELS = 1 << 20
_MAX_REAL_VALUES = 1 << 27
_HUGE_PIXELS = 1 << 22
"""For a larger image, even the masks and position indices that a module creates for itself must be fake."""
_MENTIONS_FAKE_TENSORS = re.compile(r"\bmeta\b", re.IGNORECASE)
_FORWARDING_FUNCTIONS = ("_call_impl", "_wrapped_call_impl", "_assert", "_forward", "_run")
"""Functions of torch and of this file that only pass a call on."""
_USUAL_OUTPUT_NAMES = ("out", "logits", "masks_queries_logits", "output", "pred", "seg", "mask", "masks", "heatmaps")


class NeedsValuesError(Exception):
    """The module behaves differently on fake tensors than on real ones."""


class CodeLocation(NamedTuple):
    file: str
    line: int
    module: str | None
    """The name of the submodule whose method contains this line: empty for the root module, None outside any module."""


@dataclass(frozen=True)
class TrialError:
    """Something that went wrong in a forward pass."""

    message: str = ""
    stack: tuple[CodeLocation, ...] = ()
    """The call stack, innermost last."""
    call: TorchCall | None = None
    """The torch operation at fault, if there is one."""
    is_explicit: bool = False
    """Whether it comes from a `raise` or `assert` statement."""
    constants: tuple[int, ...] = ()
    """The integers in the surrounding code and variables. One of them may be the size that the module expects."""


@dataclass(frozen=True)
class Trial:
    """The outcome of one forward pass on one image of `size`."""

    size: Size
    op_count: int
    """The number of torch operations that succeeded."""
    map_sizes: tuple[Size, ...]
    error: TrialError | None = None
    rounding: TrialError | None = None
    """The first downsampling whose factor does not divide the size."""
    output_name: str = ""
    output_shape: tuple[int, ...] = ()
    activation: Activation | None = None


class TrialRunner:
    """Runs and caches the trials of one module with one count of input channels.

    `output` names the main output; by default it is chosen from the result. With `fake`, the trials use fake tensors,
    and any method raises `NeedsValuesError` if these turn out not to be enough.
    """

    def __init__(self, module: nn.Module, channels: int, output: str | None, *, fake: bool) -> None:
        self.module, self.channels, self.fake = module, channels, fake
        self._output = output
        self._names_by_id = {id(layer): name for name, layer in module.named_modules()}
        weights = (tensor for tensor in chain(module.parameters(), module.buffers()) if tensor.is_floating_point())
        self._weight = next(weights, torch.empty(0))  # Inputs use its dtype and device.
        self._trials: dict[Size, Trial | None] = {}
        self._verified_lines: set[tuple[str, int]] = set()

    def run(self, size: Size) -> Trial | None:
        """Return the trial at `size`, failed or not, or None if the size is too large to try."""
        if size not in self._trials:
            self._trials[size] = self._run_fake(size) if self.fake else self._run_real(size)
        return self._trials[size]

    def find_success(self, size: Size) -> Trial | None:
        """Return the trial at `size` if it succeeds, and otherwise None."""
        trial = self.run(size) if min(size) > 0 else None
        return trial if trial and trial.error is None else None

    def find_furthest_failure(self) -> Trial | None:
        """Return the failed trial, of those run so far, that completed the most operations."""
        failures = (trial for trial in self._trials.values() if trial and trial.error)
        return max(failures, key=lambda trial: trial.op_count, default=None)

    def verify(self, trial: Trial) -> None:
        """Repeat a fake trial on real tensors, and raise `NeedsValuesError` if the outcome differs."""
        real = self._run_real(trial.size) if self.fake else None
        if real and (real.output_shape != trial.output_shape or _find_error_line(real) != _find_error_line(trial)):
            raise NeedsValuesError

    def returns_logits_in_training(self, size: Size) -> bool:
        """Return whether the module runs in training mode, and there applies no final sigmoid or softmax."""
        device = "meta" if self.fake else self._weight.device
        images = torch.rand(2, self.channels, *size, dtype=self._weight.dtype, device=device)
        with suppress(Exception):
            result = self._forward(images, OpTracer(lambda frame: (), fake_resizing=False), training=True)
            return not any(map(get_activation, find_tensors(result).values()))
        return False

    def _run_real(self, size: Size) -> Trial | None:
        pixels = math.prod(size)
        if pixels > _MAX_REAL_PIXELS or pixels * self.channels > _MAX_REAL_VALUES or self._weight.is_meta:
            return None
        return self._run(torch.rand(1, self.channels, *size).to(self._weight))

    def _run_fake(self, size: Size) -> Trial | None:
        is_huge = math.prod(size) > _HUGE_PIXELS
        images = torch.empty(1, self.channels, *size, dtype=self._weight.dtype, device="meta")
        with torch.device("meta") if is_huge else nullcontext():
            trial = self._run(images, fake_resizing=is_huge)
        if trial.error is None:
            return trial
        if _MENTIONS_FAKE_TENSORS.search(trial.error.message):
            if is_huge:
                return None
            raise NeedsValuesError
        # A shape mismatch in a torch operation is the same on real tensors. Fake ones may cause any other error.
        line = _find_error_line(trial)
        if trial.error.call is None and line is not None and line not in self._verified_lines:
            self._verified_lines.add(line)
            self.verify(trial)
        return trial

    def _run(self, images: Tensor, *, fake_resizing: bool = False) -> Trial:
        def capture_stack(frame: FrameType) -> tuple[CodeLocation, ...]:
            return self._locate(reversed(list(traceback.walk_stack(frame))))

        size = images.shape[2], images.shape[3]
        tracer = OpTracer(capture_stack, fake_resizing=fake_resizing)
        try:
            result = self._forward(images, tracer)
        except Exception as error:
            return Trial(size, tracer.op_count, tuple(tracer.map_sizes), self._describe_error(error, tracer))
        tensors = find_tensors(result)
        name = _choose_main_output(tensors, self._output)
        shape, map_sizes = tuple(tensors[name].shape), tuple(tracer.map_sizes)
        if len(shape) in (2, 4) and shape[0] != 1 and shape != size and not isinstance(result, list):
            # A call such as `view(-1, 400)` raises no error on too large a map. It makes the batch larger instead.
            message = f"the output for one image has the shape {shape}"
            call, stack = tracer.last_batch_split or (None, ())
            return Trial(size, tracer.op_count, map_sizes, TrialError(message, stack, call))
        rounding = None
        if tracer.first_rounding:
            call, stack = tracer.first_rounding
            rounding = TrialError("", stack, call)
        return Trial(size, tracer.op_count, map_sizes, None, rounding, name, shape, get_activation(tensors[name]))

    def _forward(self, images: Tensor, tracer: OpTracer, *, training: bool = False) -> Any:
        with (
            redirect_stdout(io.StringIO()),
            warnings.catch_warnings(action="ignore"),
            torch.no_grad(),
            _preserve_module_state(self.module, training=training),
            tracer,
        ):
            return self.module(images)

    def _locate(self, frames: Iterable[tuple[FrameType, int]]) -> tuple[CodeLocation, ...]:
        """Return the locations of `frames`, outermost first, without those outside the call of the root module."""
        stack = [
            CodeLocation(frame.f_code.co_filename, line, self._names_by_id.get(id(frame.f_locals.get("self"))))
            for frame, line in frames
        ]
        root = next((index for index, location in enumerate(stack) if location.module == ""), 0)
        return tuple(stack[root:])

    def _describe_error(self, error: Exception, tracer: OpTracer) -> TrialError:
        call = tracer.failed_call[0] if tracer.failed_call and tracer.failed_call[1] is error else None
        tracer.failed_call = None  # It is part of a reference cycle, which would keep the frames' tensors alive.
        frames = list(traceback.walk_tb(error.__traceback__))
        message = summarise_exception(error).removesuffix(": ")
        if call is not None:
            return TrialError(message, self._locate(frames), call)
        innermost = error.__traceback__
        while innermost and innermost.tb_next:
            innermost = innermost.tb_next
        assert innermost is not None
        is_explicit = dis.opname[innermost.tb_frame.f_code.co_code[innermost.tb_lasti]] == "RAISE_VARARGS"
        nearest = [frame for frame, _ in reversed(frames) if frame.f_code.co_name not in _FORWARDING_FUNCTIONS][:2]
        constants = tuple(number for frame in nearest for number in _find_integers(frame))
        return TrialError(message, self._locate(frames), None, is_explicit, constants)


def summarise_exception(error: BaseException) -> str:
    """Return the type and the start of the message of `error`, on one line."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"


def _find_error_line(trial: Trial) -> tuple[str, int] | None:
    """Return the file and line of the innermost module method in the stack of the trial's error, if it has one."""
    if trial.error is None:
        return None
    in_modules = (location for location in reversed(trial.error.stack) if location.module is not None)
    return next(((location.file, location.line) for location in in_modules), ("", 0))


def _find_integers(frame: FrameType) -> Iterator[int]:
    """Yield the integers among a frame's literals, its globals, the attributes of `self` and its locals."""
    code = frame.f_code
    # Since Python 3.14, small literals are only in the instructions, and not in `co_consts`.
    literals = (step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_CONST", "LOAD_SMALL_INT"))
    used_globals = (frame.f_globals.get(name) for name in code.co_names)
    attributes = getattr(frame.f_locals.get("self"), "__dict__", {}).values()
    for value in chain(literals, used_globals, attributes, frame.f_locals.values()):
        items = value if isinstance(value, list | tuple) and len(value) <= 4 else (value,)
        yield from (item for item in items if type(item) is int)


def _choose_main_output(tensors: Mapping[str, Tensor], requested: str | None) -> str:
    """Return the name of the main output: the requested one, or one with a usual name, or the largest map."""
    if not tensors:
        raise InputError("the module returns no tensor", "Return a tensor, or a tuple, dict or dataclass of tensors.")
    if requested is not None:
        if requested in tensors:
            return requested
        names = ", ".join(name for name in tensors if name)
        remedy = f"Choose from: {names}." if names else "It returns one tensor: leave `output` out."
        raise InputError(f"the module has no output '{requested}'", remedy)
    # Maps come before names, because `logits` beside a map may be the class scores of the whole image.
    candidates = {name: tensor for name, tensor in tensors.items() if tensor.ndim == 4} or tensors
    for name in _USUAL_OUTPUT_NAMES:
        if name in candidates:
            return name
    return max(candidates, key=lambda name: math.prod(candidates[name].shape[2:]))


@contextmanager
def _preserve_module_state(module: nn.Module, *, training: bool) -> Iterator[None]:
    """Put the module in training or evaluation mode, and afterwards restore its modes, buffers and attributes.

    Running a copy would not be enough, because its hooks and lambdas would still refer to the original.
    """
    modes = [(layer, layer.training) for layer in module.modules()]
    containers: list[Any] = [vars(layer) for layer, _ in modes]
    values = [value for attributes in containers for value in attributes.values()]
    containers += [value for value in values if type(value) in (dict, OrderedDict, list)]
    snapshots = [container.copy() for container in containers]
    try:
        for layer, _ in modes:
            layer.training = training  # `eval` is not called, since low-rank adapters override it to change weights.
            if isinstance(layer._buffers, dict):
                copies = {name: buffer.clone() for name, buffer in layer._buffers.items() if buffer is not None}
                layer._buffers.update(copies)
        yield
    finally:
        for container, snapshot in zip(containers, snapshots, strict=True):
            container.clear()
            if isinstance(container, dict):
                container.update(snapshot)
            else:
                container.extend(snapshot)
        for layer, mode in modes:
            layer.training = mode  # A scripted module keeps its mode outside its Python attributes.


@contextmanager
def preserve_random_state() -> Iterator[None]:
    """Restore the random generators of Python, NumPy and torch on leaving the context."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
