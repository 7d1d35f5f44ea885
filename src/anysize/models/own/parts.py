"""A user's module as the backbone of a network, with a head that passes its scores on.

A plan describes the module and never names its code, so the backbone is built empty and `attach` fills it.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Self

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from anysize.errors import InputError
from anysize.models.heads.dense import DenseHead
from anysize.models.network import Network
from anysize.models.own.wrapped import Wrapped
from anysize.models.parts import Backbone, FeatureSpec
from anysize.models.settings import LossSettings

KIND = "own"
_LENT: ContextVar[nn.Module | None] = ContextVar("module", default=None)
_GIVE_IT = "Give it in Python: anysize.load(folder, module=net), or anysize.train(data, model=net, ...)."


class OwnBackbone(Backbone):
    wrapped: Wrapped

    def __init__(
        self,
        bands: int,
        *,
        name: str,
        channels: PositiveInt,
        output: str,
        planes: PositiveInt,
        stride: PositiveInt,
        multiple: PositiveInt,
    ) -> None:
        """The module is of the class `name`, takes `channels`, and gives `planes` scores as its `output`."""
        super().__init__()
        if bands not in (channels, 1):
            cause = f"the images have {bands} bands, and {name} takes {channels}"
            raise InputError(cause, f"Build it for {bands} input channels.")
        self.name, self.channels, self.output = name, channels, output
        self.spec = FeatureSpec((planes,), (stride,), multiple, bands=bands)

    def forward(self, images: Tensor) -> list[Tensor]:
        grey_repeated = images.expand(-1, self.channels, -1, -1)
        return [self.wrapped.scores(grey_repeated.clone(memory_format=torch.contiguous_format))]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # Networks are moved to channels-last memory, in which a `view` in the user's code would fail.
        return super()._apply(lambda tensor: fn(tensor).to(memory_format=torch.contiguous_format), recurse)

    def load_pretrained(self, source: str) -> None:
        raise InputError("model.pretrained does not apply to your own module", "Load the weights into it yourself.")

    def set_checkpointing(self, enabled: bool) -> None:
        if enabled:
            raise InputError("train.checkpointing does not apply to your own module", "Leave it out.")

    def layer_depths(self) -> dict[str, int]:
        return {name: 1 for name, _ in self.named_parameters()}


class OwnHead(DenseHead):
    """Its classifier is constant: the module's scores, or zero and its one logit for two classes, plus `bias`."""

    def __init__(self, spec: FeatureSpec, classes: int, *, bias: float = 0.0) -> None:
        (planes,), (stride,) = spec.channels, spec.strides
        if planes != classes and (planes, classes) != (1, 2):
            cause = f"the module gives {planes} output channels, and the data has {classes} classes"
            raise InputError(cause, f"Build it with {classes}, or choose another of its outputs in anysize.wrap.")
        super().__init__(planes, classes, bias=bias)
        self.stride = stride
        self.classifier.requires_grad_(False).weight.copy_(torch.eye(classes)[:, -planes:, None, None])

    def embed(self, features: list[Tensor], images: Tensor) -> Tensor:
        return features[0]

    def losses(self, features: list[Tensor], images: Tensor, labels: Any, settings: LossSettings) -> dict[str, Tensor]:
        if isinstance(labels, list) and self.classifier.in_channels < self.classifier.out_channels:
            raise InputError("the module gives 1 output channel, and the data has 2 keypoints", "Build it with 2.")
        return super().losses(features, images, labels, settings)


def model_section(wrapped: Wrapped) -> dict[str, Any]:
    """The `model` section of a plan for the module."""
    contract, name = wrapped.contract, type(wrapped.module).__name__
    output = contract.output
    if output.planes is None or "queries" in output.name:
        cause = f"{name} does not give a score for each class at each place in the image"
        raise InputError(cause, "Return (N, classes, h, w), or name such an output: anysize.wrap(net, output=NAME).")
    strides = [side.stride for side in contract.sides if side.stride]
    # Tiles keep to the grid of the module's strides. One that is tiled in its turn needs only whole cells.
    multiples = [side.multiple for side in contract.sides if not side.is_fixed]
    backbone = {
        "kind": KIND,
        "name": name,
        "channels": contract.channels,
        "output": output.name,
        "planes": output.planes,
        "stride": math.ceil(max(strides, default=1)),
        "multiple": math.lcm(*multiples, *contract.downsampling, *(stride.numerator for stride in strides)),
    }
    # With no bias, the module's output is the model's, also when it is used alone.
    return {"name": name, "backbone": backbone, "head": {"kind": KIND, "bias": 0.0}}


@contextmanager
def lent(module: nn.Module | None, wrap: Callable[..., Wrapped] | None = None) -> Iterator[None]:
    """Networks that are made from plans in here hold `module`. None changes nothing."""
    if module is not None and not isinstance(module, nn.Module):
        raise InputError(f"the module is a {type(module).__name__}", "Give a torch.nn.Module, not its class or file.")
    token = _LENT.set(_LENT.get() if module is None else module)
    try:
        yield
    finally:
        _LENT.reset(token)


def attach(network: Network) -> Network:
    """`network`, holding the module that is `lent` if its plan is for a user's own."""
    backbone, module = network.backbone, _LENT.get()
    if not isinstance(backbone, OwnBackbone):
        if module is not None:
            raise InputError("this model was not made from a module of yours", "Leave the module out.")
        return network
    if module is None:
        raise InputError(f"this model holds the weights of your own {backbone.name}, and not its code", _GIVE_IT)
    if not isinstance(module, Wrapped) or module.contract.output.name != backbone.output:
        from anysize.models.own.search import find_contract

        inner = module.module if isinstance(module, Wrapped) else module
        module = Wrapped(inner, find_contract(inner, channels=backbone.channels, output=backbone.output)[0])
    backbone.wrapped = module
    return network
