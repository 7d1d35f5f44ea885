"""Faster inference with the same weights: BatchNorm folding, Winograd convolutions and CUDA graphs.

`tune` returns a shallow copy of a network, which folds the shared weights again on every pass. So the copy uses no
extra memory, leaves the network unchanged, and stays up to date while training continues.
"""

import copy
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from anysize.models.custom import CustomBackbone
from anysize.models.layers import BatchNorm
from anysize.ops.devices import make_input_contiguous
from anysize.ops.linear import linear
from anysize.ops.tuning import can_use_kernels
from anysize.ops.winograd import WINOGRAD_KERNELS, conv3x3, suits_winograd

M = TypeVar("M", bound=nn.Module)
Layer = Callable[[Tensor], Tensor]
FeatureFunction = Callable[[Tensor], list[Tensor]]

_BATCH_NORM_FORWARDS = (nn.BatchNorm2d.forward, nn.SyncBatchNorm.forward, BatchNorm.forward)
_RESNET_MODULES = ("anysize.models.backbones.resnet", "timm.models.resnet", "torchvision.models.resnet")
"""In the classes of these Python modules, the output of `convN` goes only to `bnN`, so the two can be folded."""
_CALLS_BEFORE_RECORDING = 4
"""Recording a CUDA graph costs about three passes, which pays off only in a longer job."""
_REPLAY_TOLERANCE = 0.02


def tune(network: M) -> M:
    """Return a faster copy of a network that is in evaluation mode, or the network itself if it cannot be tuned."""
    return _tune_module(network) if is_tunable(network) else network


def is_tunable(network: nn.Module) -> bool:
    """Return whether layers may be replaced. Hooks and users' modules may rely on each layer running as it is."""
    return can_use_kernels(torch.empty(0)) and not any(
        module._forward_hooks
        or set(module._forward_pre_hooks.values()) - {make_input_contiguous}
        or isinstance(module, CustomBackbone)
        for module in network.modules()
    )


def load_kernels(network: nn.Module) -> None:
    """Load the kernel that the tuned network would load on its first tile, so that its memory can be measured."""
    weights = (conv.get_parameter("weight") for conv in network.modules() if is_3x3(conv))
    if is_tunable(network) and (weight := next(filter(suits_winograd, weights), None)) is not None:
        with torch.no_grad():
            WINOGRAD_KERNELS.choose(weight.new_empty(0))


def shallow_copy(module: M, **attributes: Any) -> M:
    """Return a copy of `module` that shares its weights and submodules, with the given `attributes` replaced."""
    clone = copy.copy(module)
    for name, value in attributes.items():
        setattr(clone, name, value)
    return clone


def is_3x3(conv: nn.Module) -> bool:
    """Return whether a layer is an ordinary 3x3 convolution that keeps the size, which `conv3x3` can compute."""
    if type(conv) is not nn.Conv2d or conv.groups != 1 or conv.padding_mode != "zeros":
        return False
    return conv.kernel_size == (3, 3) and conv.stride == conv.dilation == conv.padding == (1, 1)


def _tune_module(module: M) -> M:
    if "forward" in vars(module) or isinstance(module, torch.jit.ScriptModule):
        return module
    if is_3x3(module):
        return shallow_copy(module, _conv_forward=conv3x3)
    if type(module) is nn.Linear:
        return shallow_copy(module, forward=partial(_run_linear, module))
    children = {name: None if child is None else _tune_module(child) for name, child in module._modules.items()}
    if type(module).__module__ in _RESNET_MODULES:
        for number in (1, 2, 3):
            conv, norm = children.get(f"conv{number}"), children.get(f"bn{number}")
            if conv is not None and norm is not None and _can_fold(conv, norm):
                children[f"conv{number}"] = shallow_copy(conv, forward=partial(_run_folded, conv, norm, relu=False))
                children[f"bn{number}"] = shallow_copy(norm, forward=lambda maps: maps)
    if type(module).forward is nn.Sequential.forward:
        layers = _fold_sequence(list(children.values()))
        if len(layers) < len(children):
            # Only `forward` uses the folded layers. The children keep their indices, for code that picks them out.
            return shallow_copy(module, _modules=children, forward=partial(_run_sequence, layers))
    changed = any(child is not module._modules[name] for name, child in children.items())
    return shallow_copy(module, _modules=children) if changed else module


def _can_fold(conv: nn.Module, norm: nn.Module) -> bool:
    if type(conv) is not nn.Conv2d or type(norm).forward not in _BATCH_NORM_FORWARDS:
        return False
    is_patched = "forward" in vars(conv) or "forward" in vars(norm)
    return norm.running_mean is not None and not norm.training and not is_patched


def _fold_sequence(remaining: list[Any]) -> list[Layer]:
    """Return the layers, with each convolution, its BatchNorm and any ReLU after that replaced by one function."""
    layers = []
    while remaining:
        layer = remaining.pop(0)
        if remaining and _can_fold(layer, remaining[0]):
            norm = remaining.pop(0)
            relu = bool(remaining) and type(remaining[0]) is nn.ReLU
            if relu:
                remaining.pop(0)
            layer = partial(_run_folded, layer, norm, relu=relu)
        layers.append(layer)
    return layers


def _run_linear(layer: Any, tokens: Tensor) -> Tensor:
    return linear(tokens, layer.weight, layer.bias)


def _run_sequence(layers: Sequence[Layer], maps: Tensor) -> Tensor:
    for layer in layers:
        maps = layer(maps)
    return maps


def _run_folded(conv: Any, norm: Any, maps: Tensor, *, relu: bool) -> Tensor:
    """Compute `norm(conv(maps))` as one convolution with scaled weights, and then optionally a ReLU."""
    if maps.numel() < conv.weight.numel():
        # On a small map, running the norm costs less than scaling the weights.
        maps = norm(conv(maps))
        return maps.relu_() if relu else maps
    scale = (norm.running_var + norm.eps).rsqrt()
    if norm.weight is not None:
        scale = scale * norm.weight
    bias = ((0 if conv.bias is None else conv.bias) - norm.running_mean) * scale
    if norm.bias is not None:
        bias = bias + norm.bias
    weight = conv.weight * scale[:, None, None, None]
    if is_3x3(conv):
        return conv3x3(maps, weight, bias, relu=relu)
    maps = conv._conv_forward(maps, weight, bias)
    return maps.relu_() if relu else maps


def record_cuda_graph(features: FeatureFunction, example: Tensor) -> FeatureFunction:
    """Record `features` as a CUDA graph, and return a function that replays it on inputs shaped like `example`."""
    inputs, graph, device_type = example.clone(), torch.cuda.CUDAGraph(), example.device.type
    # Autocast must not cache its casts of weights: they would be freed while the graph still points at them.
    dtype, enabled = torch.get_autocast_dtype(device_type), torch.is_autocast_enabled(device_type)
    autocast = torch.autocast(device_type, dtype, enabled, cache_enabled=False)
    with torch.cuda.device(example.device), autocast:
        torch.clear_autocast_cache()
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            features(inputs)  # Recording needs a warm-up pass.
        torch.cuda.current_stream().wait_stream(stream)
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            outputs = features(inputs)

    def replay(images: Tensor) -> list[Tensor]:
        with torch.cuda.device(inputs.device):
            inputs.copy_(images)
            graph.replay()
            return [output.clone() for output in outputs]

    return replay


class GraphReplay:
    """Calls `features`, and replays it as a CUDA graph once several batches (N, C, H, W) have had the same shape.

    An image of another size turns this off, since the network may then free cached tables that the graph points at.
    """

    def __init__(
        self,
        features: FeatureFunction,
        record: Callable[[FeatureFunction, Tensor], FeatureFunction] = record_cuda_graph,
    ) -> None:
        self._features, self._record = features, record
        self._replay: FeatureFunction | None = None
        self._shape = torch.Size()
        self._calls = 0
        self._is_off = False

    def stop(self) -> None:
        """Free the graph, and record no other."""
        self._replay, self._is_off = None, True

    def __call__(self, images: Tensor) -> list[Tensor]:
        if self._shape and images.shape[1:] != self._shape[1:]:
            self.stop()
        if self._is_off or (self._shape and len(images) < self._shape[0]):
            return self._features(images)
        if images.shape != self._shape:
            self._shape, self._calls, self._replay = images.shape, 0, None
        self._calls += 1
        if self._calls > _CALLS_BEFORE_RECORDING and self._replay is None:
            return self._record_and_check(images)
        return (self._replay or self._features)(images)

    def _record_and_check(self, images: Tensor) -> list[Tensor]:
        """Record on noise, keep the graph if it then gives the right result for `images`, and return that result."""
        expected = self._features(images)
        try:
            replay = self._record(self._features, torch.randn_like(images))
            for replayed, correct in zip(replay(images), expected, strict=True):
                if not (replayed - correct).abs().max() <= _REPLAY_TOLERANCE * correct.abs().max():
                    raise RuntimeError("the graph gave different results")
            self._replay = replay
        except RuntimeError as error:
            warnings.warn(f"The network runs without a CUDA graph: {str(error)[:200]}", stacklevel=2)
            self.stop()
        return expected
