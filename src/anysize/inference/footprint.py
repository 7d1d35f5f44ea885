"""How much memory a network needs for a tile, learnt by watching two small passes.

Every tensor that the larger pass makes is noted with the calls that led to it. How the tensors of those calls grew
from the smaller pass tells whether they are constant, grow with the pixels, or with their square, as attention does.
The larger pass is then replayed, on paper, at the size of the tile.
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
from anysize.tiling.schedule import TileCost

_PROBES = (128, 256)
_UNSEEN_BYTES = 1500
"""For each pixel, where the work is done outside PyTorch and cannot be watched: about twice a U-Net's."""
_PRODUCTS = ("conv", "mm", "linear", "attention")


class _Change(NamedTuple):
    site: int
    """Stands for the chain of calls that made the tensor."""
    size: int
    """In bytes; negative when it is freed."""


class _Watch(TorchDispatchMode):
    def __init__(self, network: Network) -> None:
        super().__init__()
        self.changes: list[_Change] = []
        self.products = 0
        self._known = {tensor.untyped_storage()._cdata for tensor in chain(network.parameters(), network.buffers())}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing is compiled here, and guarding against it would import the whole compiler."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        self.products += any(word in func.__name__ for word in _PRODUCTS)
        for index, tensor in enumerate(tree_leaves(result)):
            if isinstance(tensor, Tensor) and tensor.layout == torch.strided:
                self._note(tensor.untyped_storage(), hash((func, index)))
        return result

    def _note(self, storage: torch.UntypedStorage, site: int) -> None:
        if storage._cdata in self._known:
            return
        frame: Any = sys._getframe()
        while frame.f_code is not _watched.__code__:
            site, frame = hash((site, id(frame.f_code), frame.f_lineno)), frame.f_back
        self._known.add(storage._cdata)
        self.changes.append(_Change(site, storage.nbytes()))
        weakref.finalize(storage, self._freed, storage._cdata, _Change(site, -storage.nbytes()))

    def _freed(self, identity: int, change: _Change) -> None:
        self._known.discard(identity)
        self.changes.append(change)

    def largest(self) -> dict[int, int]:
        return dict(sorted(self.changes))


def _watched(network: Network, decode: Callable[[Size], Any], size: Size) -> tuple[_Watch, Any]:
    with _Watch(network) as watch:
        return watch, decode(size)


@dataclass(frozen=True, eq=False)
class Footprint:
    pixels: int
    """Of the pass that `sizes` are from."""
    sizes: np.ndarray
    """(N,) bytes that were taken or freed, in turn."""
    powers: np.ndarray
    """(N,) the power of the pixel count with which each grows."""
    tile: TileCost | None
    """What a decoded tile holds, where it is a field."""

    @classmethod
    def measure(cls, network: Network, decode: Callable[[Size], Any], *, aligned: bool) -> "Footprint":
        """`decode` runs the network on one input of the size that it is given."""
        small, large = (network.input_size((side, side), aligned=aligned) for side in _PROBES)
        growth = math.prod(large) / math.prod(small)
        before = _watched(network, decode, small)[0].largest() if growth > 1 else {}
        watch, decoded = _watched(network, decode, large)
        changes, after = list(watch.changes), watch.largest()
        # Between the powers, rounding leans to 1: windows and padding make growth uneven.
        grown = {site: math.log(max(after[site], 1) / max(before[site], 1), growth) for site in before.keys() & after}
        powers = [int(np.digitize(grown.get(change.site, 1), (0.2, 1.6))) for change in changes]
        sizes = [change.size for change in changes]
        if watch.products < 3:
            sizes, powers = [_UNSEEN_BYTES * math.prod(large), *sizes], [1, *powers]
        with torch.no_grad():
            tile = TileCost.of(decoded) if isinstance(decoded, Field) else None
        return cls(math.prod(large), np.array(sizes, np.float64), np.array(powers), tile)

    def peak(self, size: Size) -> int:
        """The bytes of a pass over one input of `size`: its tensors, and the largest again for a kernel's own copy."""
        sizes = self.sizes * (math.prod(size) / self.pixels) ** self.powers
        return math.ceil(np.cumsum(sizes).max() + sizes.max())
