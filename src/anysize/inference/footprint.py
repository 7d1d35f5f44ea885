"""Estimating the memory that a network needs for a tile, from the allocations of two small forward passes.

Each allocation is recorded with its call stack. Comparing the two passes shows whether its size is constant, linear in
the number of pixels, or quadratic, as in attention. The allocations of the larger pass are then scaled to the tile.
"""

import math
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from anysize.geometry import Size
from anysize.models.network import Network
from anysize.ops.fields import Field
from anysize.tiling.sweep import TileCost

_PROBE_SIDES = (128, 256)
_EXTERNAL_BYTES_PER_PIXEL = 1500
"""This is assumed for a network that computes outside PyTorch. It is about twice what a U-Net needs."""
_HEAVY_OPERATIONS = ("conv", "mm", "linear", "attention")
_MIN_HEAVY_OPERATIONS = 3
"""A network that runs fewer of them is assumed to compute outside PyTorch."""


class _TensorAllocation(NamedTuple):
    site: int
    """A hash of the call stack that made the tensor."""
    size: int
    """The size in bytes, which is negative when the tensor is freed."""


class _TensorAllocationRecorder(TorchDispatchMode):
    def __init__(self, network: Network) -> None:
        super().__init__()
        self.allocations: list[_TensorAllocation] = []
        self.heavy_operations = 0
        self._known = {tensor.untyped_storage()._cdata for tensor in chain(network.parameters(), network.buffers())}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing is compiled here, and the default of True would import the whole compiler."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        self.heavy_operations += any(word in func.__name__ for word in _HEAVY_OPERATIONS)
        for index, tensor in enumerate(tree_leaves(result)):
            if isinstance(tensor, Tensor) and tensor.layout == torch.strided:
                self._record(tensor.untyped_storage(), hash((func, index)))
        return result

    def _record(self, storage: torch.UntypedStorage, site: int) -> None:
        if storage._cdata in self._known:
            return
        frame: Any = sys._getframe()
        while frame.f_code is not _record_pass.__code__:
            site, frame = hash((site, id(frame.f_code), frame.f_lineno)), frame.f_back
        self._known.add(storage._cdata)
        self.allocations.append(_TensorAllocation(site, storage.nbytes()))
        weakref.finalize(storage, self._record_free, storage._cdata, _TensorAllocation(site, -storage.nbytes()))

    def _record_free(self, identity: int, allocation: _TensorAllocation) -> None:
        self._known.discard(identity)
        self.allocations.append(allocation)

    def largest_by_site(self) -> dict[int, int]:
        return dict(sorted(self.allocations))  # The last size of each site, which is the largest, is kept.


def _record_pass(network: Network, decode: Callable[[Size], Any], size: Size) -> tuple[_TensorAllocationRecorder, Any]:
    with _TensorAllocationRecorder(network) as recorder:
        return recorder, decode(size)


@dataclass(frozen=True, eq=False)
class Footprint:
    """The allocations of one forward pass, and how each grows with the input."""

    pixels: int
    """The number of input pixels in the recorded pass."""
    sizes: np.ndarray
    """(N,) bytes that were allocated (positive) or freed (negative), in order."""
    powers: np.ndarray
    """(N,) the power of the pixel count with which each size grows: 0, 1 or 2."""
    tile: TileCost | None
    """The memory of a decoded tile, if the method decodes tiles to fields."""

    @classmethod
    def measure(cls, network: Network, decode: Callable[[Size], Any], *, aligned: bool) -> "Footprint":
        """Record two passes. `decode` must run the network on one input of the size that it is given."""
        small, large = (network.input_size((side, side), aligned=aligned) for side in _PROBE_SIDES)
        growth = math.prod(large) / math.prod(small)
        before = _record_pass(network, decode, small)[0].largest_by_site() if growth > 1 else {}
        recorder, decoded = _record_pass(network, decode, large)
        allocations, after = list(recorder.allocations), recorder.largest_by_site()
        # Exponents are rounded with a bias towards 1, because windows and padding make growth uneven.
        exponents = {
            site: math.log(max(after[site], 1) / max(before[site], 1), growth) for site in before.keys() & after
        }
        powers = [int(np.digitize(exponents.get(allocation.site, 1), (0.2, 1.6))) for allocation in allocations]
        sizes = [allocation.size for allocation in allocations]
        if recorder.heavy_operations < _MIN_HEAVY_OPERATIONS:
            sizes, powers = [_EXTERNAL_BYTES_PER_PIXEL * math.prod(large), *sizes], [1, *powers]
        with torch.no_grad():
            tile = TileCost.of(decoded) if isinstance(decoded, Field) else None
        return cls(math.prod(large), np.array(sizes, np.float64), np.array(powers), tile)

    def peak(self, size: Size) -> int:
        """Return the peak bytes for one input of `size`. The largest tensor counts twice, as a kernel may copy it."""
        sizes = self.sizes * (math.prod(size) / self.pixels) ** self.powers
        return math.ceil(np.cumsum(sizes).max() + sizes.max())
