"""The API for a user's module: `anysize.probe`, `anysize.wrap`, and using the module in place of a model."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from fractions import Fraction
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from pydantic import TypeAdapter, ValidationError
from torch import nn

from anysize.api.json_view import JsonView
from anysize.distributed.ranks import is_launched
from anysize.errors import InputError
from anysize.findings import count
from anysize.geometry import Size, describe
from anysize.models.custom import CustomBackbone, Wrapped, make_model_section, use_module
from anysize.models.network import Network
from anysize.models.size_contract import SideRule, SizeContract
from anysize.plan.files import build_plan_network
from anysize.plan.keys import merge_settings, validate_settings
from anysize.plan.plan import Plan
from anysize.plan.request import Request
from anysize.probing.failure import SizeFailure, explain_failure
from anysize.probing.search import find_contract
from anysize.probing.source import allow_local_imports, build_module, redirect_prints_to_stderr, split_source
from anysize.probing.trials import CodeLocation, NeedsValuesError, TrialRunner, preserve_random_state
from anysize.progress import say
from anysize.settings import SizeSetting
from anysize.structures import InputSpec

_MAX_SIDE = 1_000_000
_DEFAULT_TILE = 512
_IGNORE_VALUE = 255

_trained_modules: WeakKeyDictionary[nn.Module, tuple[Plan, Path]] = WeakKeyDictionary()
"""The plan and folder of the run that trained each module, which needs that run's normalisation, scale and classes."""


@dataclass(frozen=True, eq=False, repr=False)
class Probe(JsonView):
    """The sizes that a module accepts, and why the requested size fails, if it does. Print it for a summary.

    Its JSON has these keys, of which pairs are [height, width]:

    - `minimum`, `multiple`, `maximum`: the accepted lengths run from the minimum in steps of the multiple.
    - `offset`: what they leave when divided by the multiple, such as 1 for a network that wants 8n + 1.
    - `fixed`: the one accepted size, or null. `square`: whether height and width must be equal.
    - `output_stride`, `margin`: a length n gives (n - margin) / stride output cells.
    - `downsampling`: the stride of the coarsest feature map.
    - `channels`, `output_channels`: those of the input and of the output.
    - `tensors`: `fake`, or `real` if the module needs values.
    - `failure`: null, or the `module`, `file`, `line`, `message`, `cause`, `shapes` and `nearest` sizes that work.
    """

    name: str
    contract: SizeContract
    fake: bool
    """Whether fake tensors were enough to find the contract."""
    size: Size | None
    failed: SizeFailure | None

    def as_json(self) -> dict[str, Any]:
        contract, failure = self.contract, None
        if self.failed:
            failure = asdict(self.failed)
            for key in ("shapes", "nearest"):
                failure[key] = [list(shape) for shape in failure[key]]
        strides = [_to_number(side.stride) for side in contract.sides]
        per_side = ("multiple", "minimum", "maximum", "offset", "margin")
        return {
            **{key: [getattr(side, key) for side in contract.sides] for key in per_side},
            "fixed": list(contract.fixed) if contract.fixed else None,
            "square": contract.square,
            "output_stride": strides[0] if strides[0] == strides[1] else strides,
            "downsampling": list(contract.downsampling),
            "channels": contract.channels,
            "output_channels": contract.output.channels,
            "tensors": "fake" if self.fake else "real",
            "failure": failure,
        }

    def __repr__(self) -> str:
        contract = self.contract
        rows, columns = contract.sides
        lines = [f"{self.name} takes {count(contract.channels, 'channel')} (found on {self['tensors']} tensors)."]
        if contract.fixed:
            lines.append(f"Size:   only {describe(contract.fixed)}")
        else:
            lines.append(f"Height: {_format_rule(rows)}")
            lines.append(f"Width:  {'the same as the height' if contract.square else _format_rule(columns)}")
        lines.append(f"Output: {_format_output(contract)}")
        # A side that accepts sizes which its downsampling factor does not divide must round them internally.
        factors = zip(contract.sides, contract.downsampling, strict=True)
        if any(side.multiple % factor and side.stride and factor > side.stride for side, factor in factors):
            down, across = contract.downsampling
            lines.append(f"Within: it downsamples by {down}x{across}, and rounds the sizes that this does not divide")
        if self.failed:
            lines += ["", self.failed.message, "anysize.wrap(module) makes it take any size."]
        elif self.size:
            lines += ["", f"{describe(self.size)} runs."]
        return "\n".join(lines)


def _to_number(stride: Fraction | None) -> float | None:
    if stride is None:
        return None
    return stride.numerator if stride.denominator == 1 else float(stride)


def _format_rule(side: SideRule) -> str:
    if side.is_fixed:
        return f"only {side.minimum}"
    rule = "any" if side.multiple == 1 else f"a multiple of {side.multiple}"
    offset = f" plus {side.offset}" if side.offset else ""
    maximum = f" to {side.maximum}" if side.maximum else ""
    return f"{rule}{offset}, from {side.minimum}{maximum}"


def _format_output(contract: SizeContract) -> str:
    (rows, columns), output = contract.sides, contract.output
    text = f"'{output.name}', " if output.name else ""
    if output.channels is None:
        return f"{text}not a map over the image"
    text += count(output.channels, "channel")
    if rows.stride is None or columns.stride is None:
        text += " of a constant size"
    elif rows.stride == columns.stride:
        text += f" at stride {float(rows.stride):g}"
    else:
        text += f" at stride {float(rows.stride):g} down and {float(columns.stride):g} across"
    if rows.margin or columns.margin:
        text += f", covering {rows.margin} rows and {columns.margin} columns less than the input"
    return f"{text}, after a {output.activation}" if output.activation else text


def probe(
    source: str | os.PathLike[str] | nn.Module, *, size: int | str | Size | None = None, channels: int | None = None
) -> Probe:
    """Find which sizes a module accepts, and its output stride. The module is left unchanged.

    Args:
        source: A module, or `FILE.py:FACTORY`, which names a class, a function or a module. The file is executed.
        size: N, "HxW" or (height, width). If the module fails at it, the result's `failure` says where and why.
        channels: The number of input channels. By default it is found.
    """
    requested = _parse_size(size)
    with preserve_random_state():
        if isinstance(source, nn.Module):
            return _probe_module(source, requested, channels, {})
        if not isinstance(source, str | os.PathLike):
            remedy = "Give a torch.nn.Module or FILE.py:FACTORY."
            raise InputError(f"a {type(source).__name__} cannot be probed", remedy)
        path, factory = split_source(os.fspath(source))
        with redirect_prints_to_stderr(), allow_local_imports(path):
            module, built_at = build_module(path, factory)
            try:
                return _probe_module(module, requested, channels, built_at)
            except InputError as error:
                raise InputError(error.cause, error.remedy, path) from None


def _probe_module(
    module: nn.Module, size: Size | None, channels: int | None, built_at: Mapping[str, CodeLocation]
) -> Probe:
    contract, runner = find_contract(module, channels=channels, size=size)
    failure = None
    if size is not None:
        try:
            failure = explain_failure(size, contract, runner, built_at)
        except NeedsValuesError:
            real_runner = TrialRunner(runner.module, contract.channels, None, fake=False)
            failure = explain_failure(size, contract, real_runner, built_at)
    return Probe(type(module).__name__, contract, runner.fake, size, failure)


def _parse_size(given: int | str | Size | None) -> Size | None:
    if given is None:
        return None
    try:
        size = TypeAdapter(SizeSetting).validate_python(given)
    except ValidationError:
        raise InputError(f"--size cannot be {given!r}", "Give N or HxW, height first, such as 512x768.") from None
    if max(size) > _MAX_SIDE:
        raise InputError(f"--size {describe(size)} is too large", f"Give sides of up to {_MAX_SIDE:,}.")
    return size


def wrap(
    module: nn.Module,
    *,
    channels: int | None = None,
    size: int | str | Size | None = None,
    output: str | int | None = None,
    input: Mapping[str, str | Sequence[float]] | None = None,
) -> Wrapped:
    """Return a module that takes any height and width, and shares the weights of `module`.

    Args:
        channels: The number of input channels. By default it is found.
        size: A size that the module is known to accept. Give it if none can be found.
        output: The key or index of the class scores, if the module returns several tensors.
        input: How `predict`, `evaluate` and `train` normalise images for it, like the `input` section of a plan:
            `mean` and `std` for each channel in raw pixel values, and `dtype` unless that is uint8.
    """
    if not isinstance(module, nn.Module):
        raise InputError(f"a {type(module).__name__} cannot be wrapped", "Give a torch.nn.Module, not its class.")
    input_spec = None if input is None else validate_settings(InputSpec, dict(input), "input")
    if isinstance(module, Wrapped):
        if all(option is None for option in (channels, size, output, input)):
            return module
        input_spec = input_spec or module.input
        module = module.module
    output_name = None if output is None else str(output)
    contract, _ = find_contract(module, channels=channels, output=output_name, size=_parse_size(size))
    return Wrapped(module, contract, input_spec)


def remember_trained_module(plan: Plan, network: Network, folder: Path) -> None:
    """If a trained network contains a user's module, record that the module now belongs to the run in `folder`."""
    if isinstance(network.backbone, CustomBackbone) and plan.data.path is not None:
        _trained_modules[network.backbone.wrapped.module] = plan, folder


def add_module_to_request(request: Request, wrapped: Wrapped | None) -> Request:
    """Return the planner's request with `wrapped` as its model. None leaves the request unchanged."""
    if wrapped is None:
        return request
    train = request.get_train_settings()
    if train.start_from is not None:
        remedy = "Leave it out. To fine-tune, first put the weights into it: anysize.load(folder, module=net)."
        raise InputError("start_from does not apply to your own module", remedy)
    if train.devices > 1 and not is_launched():
        raise InputError("new processes cannot be given your module", "Start your script with torchrun or srun.")
    model = make_model_section(wrapped)
    if loss := (request.recipe.settings.get("model") or {}).get("loss"):
        model["loss"] = loss
    settings = request.recipe.settings | {"model": model}
    if wrapped.input is not None:
        settings["input"] = wrapped.input.model_dump()
    elif wrapped.module in _trained_modules:
        earlier_plan, _ = _trained_modules[wrapped.module]
        settings["input"] = earlier_plan.input.model_dump()
    overrides = request.overrides
    if any(side.is_fixed for side in wrapped.contract.sides):
        overrides = merge_settings({"augment": {"crop": _choose_tile(wrapped.contract)}}, overrides)
    return replace(request, recipe=replace(request.recipe, settings=settings), overrides=overrides)


def open_module(module: nn.Module) -> tuple[Plan, Network, Path]:
    """Return the arguments of `Model` for a module that is given without a model folder."""
    wrapped = wrap(module)
    if wrapped.module in _trained_modules:
        plan, folder = _trained_modules[wrapped.module]
        say(f"The module has the weights of {folder}, so that model's classes and settings are used.")
    else:
        plan, folder = _make_default_plan(wrapped), Path(type(wrapped.module).__name__)
    with use_module(wrapped, wrap):
        return plan.model_copy(update={"input": wrapped.input or plan.input}), build_plan_network(plan), folder


def _make_default_plan(wrapped: Wrapped) -> Plan:
    """Return a semantic plan, with numbered classes, for a module that anysize did not train."""
    model, channels = make_model_section(wrapped), wrapped.contract.channels
    classes = max(model["backbone"]["planes"], 2)
    if wrapped.input is None:
        say("8-bit images are scaled to 0..1 for the module. For another normalisation, give anysize.wrap an `input`.")
    elif wrapped.input.channels != channels:
        cause = f"input.mean has {wrapped.input.channels} entries, and the module takes {channels} channels"
        raise InputError(cause, "Give one for each channel.")
    settings = {
        "task": "semantic",
        "labels": {
            "classes": [{"name": f"class {index}", "value": index} for index in range(classes)],
            "ignore": [_IGNORE_VALUE] if classes <= _IGNORE_VALUE else [],
        },
        "input": wrapped.input or {"mean": [0] * channels, "std": [255] * channels},
        "model": model,
        "inference": {"tile": _choose_tile(wrapped.contract)},
    }
    return validate_settings(Plan, settings)


def _choose_tile(contract: SizeContract) -> Size:
    """Return the tile size: the largest output that one pass gives if a side has a maximum, or else the default."""
    height, width = (
        side.maximum - max(side.margin, 0) if side.maximum else side.round_up(_DEFAULT_TILE) for side in contract.sides
    )
    return height, width
