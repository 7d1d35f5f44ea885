"""Slices of a z-stack, and what a network is given of an image: its bands, and those of the neighbouring slices."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial

import numpy as np

from anysize.geometry import Size, Window, nearest_indices
from anysize.io.intensity import Stretch
from anysize.io.views import RasterView
from anysize.structures import InputSpec
from anysize.structures.raster import Raster

_MIN_MEASURED_SLICES, _MAX_MEASURED_SLICES, _MEASURED_PIXELS = 5, 64, 1 << 24


class ZStack:
    """The `count` slices of one time point. `open_slice` gives one with the bands and units of `spec`.

    The last `kept` slices stay open.
    """

    def __init__(self, open_slice: Callable[[int], Raster], count: int, spec: InputSpec, kept: int = 0) -> None:
        self._open, self._count, self._spec = lru_cache(kept)(open_slice), count, spec
        self._stretch: Stretch | None = None

    def open(self, z: int) -> Raster:
        return Slice(self._open(z), self, z) if self._spec.context else self._open(z)

    def open_around(self, z: int, step: int) -> list[Raster]:
        """Return slice `z` and its context in order. The first and the last slice stand in for those beyond them."""
        offsets = range(-self._spec.context, self._spec.context + 1)
        return [self._open(min(max(z + step * offset, 0), self._count - 1)) for offset in offsets]

    def measure_stretch(self, size: Size) -> Stretch:
        """Measure one stretch for all slices, so that those above and below the objects stay dark."""
        if self._stretch is None:
            indices = choose_measured_slices(self._count, size)
            self._stretch = Stretch.measure([self._open(z) for z in indices], self._spec)
        return self._stretch


def choose_measured_slices(depth: int, size: Size) -> list[int]:
    """Return the evenly spread slices on which the levels of a stack are measured."""
    count = min(max(_MEASURED_PIXELS // math.prod(size), _MIN_MEASURED_SLICES), _MAX_MEASURED_SLICES)
    return [int(z) for z in nearest_indices(depth, min(count, depth))]


class Slice(RasterView):
    """A slice that knows its stack. It reads as the slice alone."""

    def __init__(self, source: Raster, stack: ZStack, z: int) -> None:
        super().__init__(source)
        self.stack, self.z, self.original = stack, z, source.original

    def read(self, window: Window | None = None) -> np.ndarray:
        return self.source.read(window)

    def pick_level(self, size: Size) -> Raster:
        return self.source.pick_level(size)


class _SlicesAsBands(RasterView):
    """The bands of each slice in turn. Where a neighbour or the middle slice is nodata, all have the middle's value."""

    def __init__(self, slices: Sequence[Raster]) -> None:
        super().__init__(slices[len(slices) // 2])
        self._slices, self.channels = slices, len(slices) * self.source.channels
        self.band_names = self.value_scale = ()

    def read(self, window: Window | None = None) -> np.ndarray:
        parts = [plane.read(window) for plane in self._slices]
        if self.may_have_nodata:
            middle, valid = parts[len(parts) // 2], self.source.valid
            parts = [np.where((valid(middle) & valid(part))[:, :, None], part, middle) for part in parts]
        return np.concatenate(parts, axis=2)

    @property
    def memory_bytes(self) -> int:
        return sum(plane.memory_bytes for plane in set(self._slices))


def join_slices(openers: Sequence[Callable[[], Raster]], depth: int, spec: InputSpec) -> list[Callable[[], Raster]]:
    """Make stacks of each `depth` consecutive planes, and return a function for each plane that opens it."""

    def open_slice(first: int, z: int) -> Raster:
        return openers[first + z]()

    stacks = (ZStack(partial(open_slice, first), depth, spec) for first in range(0, len(openers), depth))
    return [partial(stack.open, z) for stack in stacks for z in range(depth)]


def get_slice_step(image: Raster) -> float | None:
    """Return the declared distance between slices, in micrometres."""
    return image.spacing.z.convert("um") if image.spacing and image.spacing.z else None


def add_context(image: Raster, spec: InputSpec, *, alone: bool = False) -> Raster:
    """Return the raster with `spec.network_channels` bands that the network reads for an image.

    An image that is no `Slice`, or that is wanted `alone`, takes the place of its neighbours.
    """
    if not spec.context:
        return image
    if alone or not isinstance(image, Slice):
        return _SlicesAsBands([image] * spec.slices)
    declared = get_slice_step(image)
    step = max(round(spec.slice_step / declared), 1) if spec.slice_step and declared else 1
    return _SlicesAsBands(image.stack.open_around(image.z, step))


def measure_stretch(image: Raster, spec: InputSpec) -> Stretch:
    """Return the stretch of an image's bands. That of a `Slice` is measured on its whole stack."""
    return image.stack.measure_stretch(image.size) if isinstance(image, Slice) else Stretch.measure(image, spec)
