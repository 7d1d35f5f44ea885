"""Estimating the memory that a network needs for a tile, from the allocations of two small forward passes.

Each allocation is recorded with its call stack. Comparing the two passes shows whether its size is constant, linear in
the number of pixels, or quadratic, as in attention. The allocations of the larger pass are then scaled to the tile.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from anysize.geometry import Size
from anysize.models.network import Network
from anysize.ops.allocations import record_allocations
from anysize.ops.fields import Field
from anysize.tiling.sweep import TileCost

_PROBE_SIDES = (128, 256)
_EXTERNAL_BYTES_PER_PIXEL = 1500
"""This is assumed for a network that computes outside PyTorch. It is about twice what a U-Net needs."""
_MIN_HEAVY_OPERATIONS = 3
"""A network that runs fewer convolutions and matrix products is assumed to compute outside PyTorch."""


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
        before = record_allocations(network, partial(decode, small))[0].largest_by_site() if growth > 1 else {}
        recorder, decoded = record_allocations(network, partial(decode, large))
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
