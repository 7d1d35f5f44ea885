"""A user's module in place of a model's name or folder."""

from dataclasses import replace
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn

from anysize.api.probing import wrap
from anysize.cluster.seats import is_launched
from anysize.errors import InputError
from anysize.models.network import Network
from anysize.models.own.parts import OwnBackbone, lent, model_section
from anysize.models.own.wrapped import Wrapped
from anysize.plan.files import network_for
from anysize.plan.keys import merged, validated
from anysize.plan.plan import Plan
from anysize.plan.planner import Request
from anysize.progress import say

_TRAINED: WeakKeyDictionary[nn.Module, tuple[Plan, Path]] = WeakKeyDictionary()
"""Training changes a module in place. From then on it needs that run's normalisation, scale and classes."""
_TILE = 512
_UNLABELLED = 255


def remember(plan: Plan, network: Network, folder: Path) -> None:
    if isinstance(network.backbone, OwnBackbone) and plan.data.path is not None:
        _TRAINED[network.backbone.wrapped.module] = plan, folder


def _largest_tile(wrapped: Wrapped) -> tuple[int, int] | None:
    """What one pass covers, for a module with a limit."""
    rows, columns = (
        min(side.maximum - side.margin, side.maximum) if side.maximum else side.above(_TILE)
        for side in wrapped.contract.sides
    )
    return (rows, columns) if wrapped.contract.is_bounded else None


def training_request(request: Request, wrapped: Wrapped | None) -> Request:
    """The request, with `wrapped` as its model if there is one."""
    if wrapped is None:
        return request
    train = request.train_settings()
    if train.start_from is not None:
        remedy = "Leave it out. To fine-tune, first put the weights into it: anysize.load(folder, module=net)."
        raise InputError("start_from does not apply to your own module", remedy)
    if train.devices > 1 and not is_launched():
        raise InputError("new processes cannot be given your module", "Start your script with torchrun or srun.")
    loss = (request.recipe.settings.get("model") or {}).get("loss")
    settings = request.recipe.settings | {"model": model_section(wrapped) | ({"loss": loss} if loss else {})}
    trained = _TRAINED.get(wrapped.module)
    if input := wrapped.input or (trained and trained[0].input):
        settings["input"] = input.model_dump()
    sizes: dict[str, Any] = {}
    if any(side.is_fixed for side in wrapped.contract.sides):
        sizes = {"augment": {"crop": _largest_tile(wrapped)}}
    return replace(
        request, recipe=replace(request.recipe, settings=settings), overrides=merged(sizes, request.overrides)
    )


def _untrained_plan(wrapped: Wrapped) -> Plan:
    """For a module of which only its shapes are known: its classes are numbered, as an imported model's are."""
    model, channels = model_section(wrapped), wrapped.contract.channels
    classes = max(model["backbone"]["planes"], 2)
    if wrapped.input is None:
        say("8-bit images are scaled to 0..1 for the module. For another normalisation, give anysize.wrap an `input`.")
    elif wrapped.input.channels != channels:
        cause = f"input.mean has {wrapped.input.channels} entries, and the module takes {channels} channels"
        raise InputError(cause, "Give one for each channel.")
    labels = {
        "classes": [{"name": f"class {index}", "value": index} for index in range(classes)],
        "ignore": [_UNLABELLED] * (classes <= _UNLABELLED),
    }
    tile = _largest_tile(wrapped) or wrapped.contract.above((_TILE, _TILE))
    input = wrapped.input or {"mean": [0] * channels, "std": [255] * channels}
    settings = {"task": "semantic", "labels": labels, "input": input, "model": model, "inference": {"tile": tile}}
    return validated(Plan, settings)


def open_module(module: nn.Module) -> tuple[Plan, Network, Path]:
    """What `Model` needs, for a module that comes with no folder."""
    wrapped = wrap(module)
    if wrapped.module in _TRAINED:
        plan, folder = _TRAINED[wrapped.module]
        say(f"The module has the weights of {folder}, so that model's classes and settings are used.")
    else:
        plan, folder = _untrained_plan(wrapped), Path(type(wrapped.module).__name__)
    with lent(wrapped):
        return plan.model_copy(update={"input": wrapped.input or plan.input}), network_for(plan), folder
