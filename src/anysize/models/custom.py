"""A user's module as a model: a wrapper that accepts any size, a backbone around it, and a head for its logits.

A plan describes the module but never names its code. So the backbone is built empty, and `attach_module` fills it.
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
from anysize.models.parts import Backbone, FeatureSpec
from anysize.models.settings import LossSettings
from anysize.models.size_contract import SizeContract, find_tensors, run_at_any_size
from anysize.structures import InputSpec

KIND = "own"
"""The `kind` of the backbone and of the head in a plan."""


class Wrapped(nn.Module):
    """Makes `module` accept any height and width, by padding, tiling and cropping. `anysize.wrap` builds one.

    `input` says how images from files are normalised for the module. `forward` itself does not normalise.
    """

    def __init__(self, module: nn.Module, contract: SizeContract, input: InputSpec | None = None) -> None:
        super().__init__()
        self.module = module
        self.contract = contract
        self.input: InputSpec | None = input
        self.training = module.training
        self._has_batch_norm = any(isinstance(layer, nn.modules.batchnorm._BatchNorm) for layer in module.modules())

    def forward(self, images: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Return the module's result for images (N, C, H, W) of any size. Other arguments are passed on unchanged.

        A per-pixel output is H x W. A strided output has its usual size if the module accepts H x W, and otherwise
        enough cells to cover the image.
        """
        if images.ndim != 4 or 0 in images.shape[2:]:
            raise InputError(f"the input has the shape {tuple(images.shape)}", "Give images (N, C, H, W).")
        # Unpadded convolutions lose a margin of pixels. It is padded back, so that a per-pixel output is H x W.
        needs_margin = any(side.margin and side.is_per_pixel for side in self.contract.sides)
        if self.contract.accepts((images.shape[2], images.shape[3])) and not needs_margin:
            return self.module(images, *args, **kwargs)
        return self._run(lambda tile: self.module(tile, *args, **kwargs), images, pad_margin=needs_margin)

    def scores(self, images: Tensor) -> Tensor:
        """Return the main output as logits (N, K, h, w) that cover the full images (N, C, H, W)."""
        output = self.contract.output
        tensors = find_tensors(self._run(self.module, images, pad_margin=True))
        if output.name in tensors:
            scores = tensors[output.name]
        else:
            # In training, a module with auxiliary heads may return several maps in place of one. Use the finest.
            maps = [tensor for tensor in tensors.values() if tensor.ndim >= 4 and output.channels in tensor.shape[1:]]
            if not maps:
                mode = "training" if self.module.training else "evaluation"
                cause = f"in {mode} mode, {type(self.module).__name__} returns no map with {output.channels} channels"
                raise InputError(cause, f"Return scores (N, {output.channels}, h, w) in both training and evaluation.")
            scores = max(maps, key=lambda tensor: tensor.shape[-2] * tensor.shape[-1])
        if scores.ndim == 5:  # Deep supervision stacks its outputs, the finest first.
            scores = scores[:, 0]
        if output.channels_last:
            scores = scores.permute(0, 3, 1, 2)
        scores = scores.reshape(len(images), -1, *scores.shape[-2:])
        if output.activation is None or (self.module.training and output.logits_in_training):
            return scores
        if output.activation == "sigmoid" or output.channels == 1:
            return torch.logit(scores.float(), 1e-7)
        return scores.float().clamp(min=1e-30).log()

    def _run(self, run: Callable[[Tensor], Any], images: Tensor, *, pad_margin: bool) -> Any:
        min_width = self.contract.sides[1].minimum
        if self.training and self._has_batch_norm and len(images) == 1:
            min_width += 1  # At the minimum size a feature map may be 1x1, and BatchNorm cannot train on one value.
        return run_at_any_size(run, images, self.contract, pad_margin=pad_margin, min_size=(1, min_width))


class CustomBackbone(Backbone):
    """A backbone whose only feature map is the logits of a user's module.

    `name` is the module's class name, and `output` is the name of its main output. `channels` and `planes` are its
    numbers of input and output channels. `bands` is the images' number of channels.
    """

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
        super().__init__()
        if bands not in (channels, 1):
            cause = f"the images have {bands} bands, and {name} has {channels} input channels"
            raise InputError(cause, f"Give the module {bands} input channels.")
        self.name, self.channels, self.output = name, channels, output
        self.spec = FeatureSpec((planes,), (stride,), multiple, bands=bands)

    def forward(self, images: Tensor) -> list[Tensor]:
        images = images.expand(-1, self.channels, -1, -1)  # A grey image is repeated in every channel.
        return [self.wrapped.scores(images.clone(memory_format=torch.contiguous_format))]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # Networks are moved to channels-last memory, in which a `view` in the user's code would fail.
        return super()._apply(lambda tensor: fn(tensor).to(memory_format=torch.contiguous_format), recurse)

    def load_pretrained(self, source: str) -> None:
        raise InputError("model.pretrained does not apply to your own module", "Load the weights into it yourself.")

    def set_checkpointing(self, enabled: bool) -> None:
        if enabled:
            raise InputError("train.checkpointing does not apply to your own module", "Remove that setting.")

    def layer_depths(self) -> dict[str, int]:
        return {name: 1 for name, _ in self.named_parameters()}


class CustomHead(DenseHead):
    """A frozen identity classifier on the module's logits. A single logit x becomes two-class logits (0, x)."""

    def __init__(self, spec: FeatureSpec, classes: int, *, bias: float = 0.0) -> None:
        (channels,), (stride,) = spec.channels, spec.strides
        if channels != classes and (channels, classes) != (1, 2):
            cause = f"the module has {channels} output channels, and the data has {classes} classes"
            remedy = f"Give the module {classes} output channels, or use anysize.wrap(net, output=NAME)."
            raise InputError(cause, remedy)
        super().__init__(channels, classes, bias=bias)
        self.stride = stride
        self.classifier.requires_grad_(False).weight.copy_(torch.eye(classes)[:, -channels:, None, None])

    def embed(self, features: list[Tensor], images: Tensor) -> Tensor:
        return features[0]

    def losses(self, features: list[Tensor], images: Tensor, labels: Any, settings: LossSettings) -> dict[str, Tensor]:
        # Keypoint labels come as a list. Unlike two classes, two keypoints cannot share one logit.
        if isinstance(labels, list) and self.classifier.in_channels < self.classifier.out_channels:
            cause = "the module has 1 output channel, and the data has 2 keypoints"
            raise InputError(cause, "Give the module 2 output channels.")
        return super().losses(features, images, labels, settings)


def make_model_section(wrapped: Wrapped) -> dict[str, Any]:
    """Return the `model` section of a plan that describes the module."""
    contract, name = wrapped.contract, type(wrapped.module).__name__
    output = contract.output
    # The `masks_queries_logits` of transformers' Mask2Former is a map, but its channels are queries, not classes.
    if output.channels is None or "queries" in output.name:
        cause = f"{name} does not give a score for each class at each pixel"
        raise InputError(cause, "Return (N, classes, h, w), or name such an output: anysize.wrap(net, output=NAME).")
    strides = [side.stride for side in contract.sides if side.stride]
    # Tiles must align with the module's strides. A fixed side adds no constraint, because the wrapper tiles it again.
    multiples = [side.multiple for side in contract.sides if not side.is_fixed]
    backbone = {
        "kind": KIND,
        "name": name,
        "channels": contract.channels,
        "output": output.name,
        "planes": output.channels,
        "stride": math.ceil(max(strides, default=1)),
        "multiple": math.lcm(*multiples, *contract.downsampling, *(stride.numerator for stride in strides)),
    }
    # The head has no bias, so that the trained module predicts the same when it is used without anysize.
    return {"name": name, "backbone": backbone, "head": {"kind": KIND, "bias": 0.0}}


_WrapFunction = Callable[..., Wrapped]
_current: ContextVar[tuple[nn.Module, _WrapFunction | None] | None] = ContextVar("module", default=None)


@contextmanager
def use_module(module: nn.Module | None, wrap: _WrapFunction | None = None) -> Iterator[None]:
    """Make `attach_module` put `module` into the networks that are built in this context. None changes nothing.

    `wrap` is `anysize.wrap`. It is needed unless `module` is already wrapped with the output that the plan names.
    """
    if module is not None and not isinstance(module, nn.Module):
        raise InputError(f"the module is a {type(module).__name__}", "Give a torch.nn.Module, not its class or file.")
    token = _current.set(_current.get() if module is None else (module, wrap))
    try:
        yield
    finally:
        _current.reset(token)


def attach_module(network: Network) -> Network:
    """Put the module given to `use_module` into `network`, if that has a `CustomBackbone`, and return the network."""
    backbone, current = network.backbone, _current.get()
    if not isinstance(backbone, CustomBackbone):
        if current is not None:
            raise InputError("this model is a built-in one", "Remove `module=`.")
        return network
    if current is None:
        remedy = "Give it in Python: anysize.load(folder, module=net), or anysize.train(data, model=net, ...)."
        raise InputError(f"this model contains the weights of your own {backbone.name}, but not its code", remedy)
    module, wrap = current
    if isinstance(module, Wrapped) and module.contract.output.name == backbone.output:
        backbone.wrapped = module
    else:
        assert wrap is not None
        backbone.wrapped = wrap(module, channels=backbone.channels, output=backbone.output)
    return network
