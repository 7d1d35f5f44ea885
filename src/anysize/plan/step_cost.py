"""Counting the memory and the operations of a training step on the meta device, which computes nothing."""

from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from anysize.geometry import Size
from anysize.models.network import Network
from anysize.ops.allocations import record_allocations

_CROPS = 2
_TRAINED_COPIES = 4
"""A trained weight also has a gradient and Adam's two moments."""
_BACKWARD_COPIES = 2
"""The backward pass adds the gradients of an operation's input and output to what the forward pass keeps."""


class StepCost(NamedTuple):
    """The cost of training in float32. Half precision needs less memory, so it fits too."""

    weight_bytes: int
    crop_bytes: int
    crop_flops: float

    def count_fitting_crops(self, limit: float) -> int:
        return int((limit - self.weight_bytes) // self.crop_bytes)


class _FusedAttention(TorchFunctionMode):
    """CUDA's attention kernels keep no matrix of weights, while those of `mps` and of the meta device do."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.scaled_dot_product_attention and args[0].ndim == 4:
            return torch.ops.aten._scaled_dot_product_efficient_attention(*args[:3], None, True)[0]
        return func(*args, **kwargs or {})


def count_step_cost(network: Network, bands: int, crop: Size, device_type: str) -> StepCost:
    """Count a step of a network that is on the meta device, as a device of `device_type` would run it."""
    from torch.utils.flop_counter import FlopCounterMode  # It imports Triton.

    images = torch.empty(_CROPS, bands, *network.input_size(crop), device="meta")
    with _FusedAttention() if device_type == "cuda" else nullcontext(), FlopCounterMode(display=False) as counter:
        recorder, _ = record_allocations(network, lambda: network.train().dry_run(images))
    sizes = np.array([allocation.size for allocation in recorder.allocations])
    activations = images.nbytes + np.cumsum(sizes).max() + _BACKWARD_COPIES * sizes.max()
    weights = sum(weight.nbytes * (_TRAINED_COPIES if weight.requires_grad else 1) for weight in network.parameters())
    # The backward pass takes twice the operations of the forward pass.
    return StepCost(weights, int(activations) // _CROPS, 3 * counter.get_total_flops() / _CROPS)
