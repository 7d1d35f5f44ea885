"""Recording the tensors that some work allocates and frees, on any device."""

import sys
import weakref
from collections.abc import Callable
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

_HEAVY_OPERATIONS = ("conv", "mm", "linear", "attention")


class TensorAllocation(NamedTuple):
    site: int
    """A hash of the call stack that made the tensor."""
    size: int
    """The size in bytes, which is negative when the tensor is freed."""


class TensorAllocationRecorder(TorchDispatchMode):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.allocations: list[TensorAllocation] = []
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
        while frame.f_code is not record_allocations.__code__:
            site, frame = hash((site, id(frame.f_code), frame.f_lineno)), frame.f_back
        self._known.add(storage._cdata)
        self.allocations.append(TensorAllocation(site, storage.nbytes()))
        weakref.finalize(storage, self._record_free, storage._cdata, TensorAllocation(site, -storage.nbytes()))

    def _record_free(self, identity: int, allocation: TensorAllocation) -> None:
        self._known.discard(identity)
        self.allocations.append(allocation)

    def largest_by_site(self) -> dict[int, int]:
        return dict(sorted(self.allocations))  # The last size of each site, which is the largest, is kept.


def record_allocations(network: nn.Module, work: Callable[[], Any]) -> tuple[TensorAllocationRecorder, Any]:
    """Call `work`, and return its allocations and its result. The network's weights do not count."""
    with TensorAllocationRecorder(network) as recorder:
        return recorder, work()
