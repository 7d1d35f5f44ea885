"""A network's quicker twin for inference: BatchNorm folded into convolutions, and wide ones run as Winograd's.

The twin shares every weight with the network and folds them anew on each pass. So it takes no memory, leaves the
network as it is, and is never out of date when training goes on.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from anysize.models.layers import BatchNorm
from anysize.models.own.parts import OwnBackbone
from anysize.ops.tuning import may_tune
from anysize.ops.winograd import KERNELS, conv3x3, suits

M = TypeVar("M", bound=nn.Module)

_PLAIN_NORMS = (nn.BatchNorm2d.forward, nn.SyncBatchNorm.forward, BatchNorm.forward)
_RESNETS = ("anysize.models.backbones.resnet", "timm.models.resnet", "torchvision.models.resnet")
"""In these modules' classes, what `convN` gives goes to `bnN` and nowhere else."""


def tuned(network: M) -> M:
    """The twin of a network in evaluation mode, or the network itself if it is not `tunable`."""
    return _tuned(network) if tunable(network) else network


def tunable(network: nn.Module) -> bool:
    """Hooks may watch any layer, and a user's own code may rely on its layers' layout or on being run each time."""
    return may_tune(torch.empty(0)) and not any(
        module._forward_hooks or module._forward_pre_hooks or isinstance(module, OwnBackbone)
        for module in network.modules()
    )


def load_kernels(network: nn.Module) -> None:
    """Load now what the twin would load on its first tile, so that the memory it takes can be counted."""
    weights = (conv.get_parameter("weight") for conv in network.modules() if is_3x3(conv))
    if tunable(network) and (weight := next(filter(suits, weights), None)) is not None:
        with torch.no_grad():
            KERNELS.choose(weight.new_empty(0))


def _tuned(module: M) -> M:
    if "forward" in vars(module) or isinstance(module, torch.jit.ScriptModule):
        return module
    if is_3x3(module):
        return twin(module, _conv_forward=conv3x3)
    children = {name: child if child is None else _tuned(child) for name, child in module._modules.items()}
    if type(module).__module__ in _RESNETS:
        for number in "123":
            conv, norm = children.get(f"conv{number}"), children.get(f"bn{number}")
            if conv is not None and norm is not None and _can_fold(conv, norm):
                children[f"conv{number}"] = twin(conv, forward=partial(_folded, conv, norm, False))
                children[f"bn{number}"] = twin(norm, forward=lambda planes: planes)
    if type(module).forward is nn.Sequential.forward and len(steps := list(_steps(*children.values()))) < len(children):
        # The layers stay in place, for code that takes the sequence apart.
        return twin(module, _modules=children, forward=partial(_in_turn, steps))
    changed = any(child is not module._modules[name] for name, child in children.items())
    return twin(module, _modules=children) if changed else module


def twin(module: M, **attributes: object) -> M:
    """A module that shares all that `module` has, but for `attributes`."""
    copy = object.__new__(type(module))
    vars(copy).update(vars(module), **attributes)
    return copy


def is_3x3(conv: nn.Module) -> bool:
    if type(conv) is not nn.Conv2d or conv.groups != 1 or conv.padding_mode != "zeros":
        return False
    return conv.kernel_size == (3, 3) and conv.stride == conv.dilation == conv.padding == (1, 1)


def _can_fold(conv: nn.Module | None, norm: nn.Module | None) -> bool:
    if type(conv) is not nn.Conv2d or norm is None or type(norm).forward not in _PLAIN_NORMS:
        return False
    return norm.running_mean is not None and not norm.training and "forward" not in vars(conv) | vars(norm)


def _steps(*layers: nn.Module | None) -> Iterator[Callable[[Tensor], Tensor]]:
    """A sequence of layers, with each convolution, its norm and a ReLU after them as one."""
    waiting = list(layers)
    while waiting:
        step = waiting.pop(0)
        assert step is not None
        if waiting and _can_fold(step, waiting[0]):
            norm = waiting.pop(0)
            relu = bool(waiting) and type(waiting[0]) is nn.ReLU
            del waiting[:relu]
            yield partial(_folded, step, norm, relu)
        else:
            yield step


def _in_turn(steps: list[Callable[[Tensor], Tensor]], planes: Tensor) -> Tensor:
    for step in steps:
        planes = step(planes)
    return planes


def _folded(conv: Any, norm: Any, relu: bool, planes: Tensor) -> Tensor:
    if planes.numel() < conv.weight.numel():
        # On a small map, the norm costs less than scaling the weights.
        planes = norm(conv(planes))
        return planes.relu_() if relu else planes
    scale = (norm.running_var + norm.eps).rsqrt() * (1 if norm.weight is None else norm.weight)
    bias = ((0 if conv.bias is None else conv.bias) - norm.running_mean) * scale + (
        0 if norm.bias is None else norm.bias
    )
    weight = conv.weight * scale[:, None, None, None]
    if is_3x3(conv):
        return conv3x3(planes, weight, bias, relu=relu)
    planes = conv._conv_forward(planes, weight, bias)
    return planes.relu_() if relu else planes
