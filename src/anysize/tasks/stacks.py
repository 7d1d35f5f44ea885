"""The prediction for a stack, in memory."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from anysize.formats.id_masks import choose_id_dtype
from anysize.structures.raster import Spacing
from anysize.tasks.instance_result import InstanceResult


@dataclass(frozen=True, eq=False, repr=False)
class StackResult:
    """A result for each plane of a stack. `result[t]` or `result[t, z]` is what a single image gives.

    Its arrays start with the stack's axes, time before depth, and continue with those of one plane's array.
    """

    planes: np.ndarray
    """The planes' results, as an array of objects with one axis for each letter of `axes`."""
    axes: str
    """`T`, `Z` or `TZ`."""
    spacing: Spacing | None
    """The pixel size `x` and `y`, the slice step `z` and the frame interval `t`, each with a `value` and a `unit`."""

    def __repr__(self) -> str:
        lengths = ", ".join(f"{axis}={length}" for axis, length in zip(self.axes, self.planes.shape, strict=True))
        return f"StackResult({lengths})"

    def __len__(self) -> int:
        return len(self.planes)

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int | slice | tuple[int | slice, ...]) -> Any:
        planes = self.planes[index]
        if not isinstance(planes, np.ndarray):
            return planes
        indices = index if isinstance(index, tuple) else (index,)
        dropped = [axis for axis, part in zip(self.axes, indices, strict=False) if not isinstance(part, slice)]
        return StackResult(planes, "".join(axis for axis in self.axes if axis not in dropped), self.spacing)

    @cached_property
    def labels(self) -> np.ndarray:
        """(..., H, W): a semantic model's labels, or an instance model's `ids`."""
        if isinstance(self.planes.flat[0], InstanceResult):
            return self.ids
        return self._stack(lambda plane: plane.labels)

    @cached_property
    def ids(self) -> np.ndarray:
        """(..., H, W) object ids, or 0 where there is none. They continue from plane to plane, so each is unique."""
        counts = [len(plane.objects) for plane in self.planes.flat]
        ids = self._stack(lambda plane: plane.ids).astype(choose_id_dtype(sum(counts)), copy=False)
        offset = 0
        for index, count in zip(np.ndindex(self.planes.shape), counts, strict=True):
            ids[index][ids[index] > 0] += offset
            offset += count
        return ids

    def overlay(self) -> np.ndarray:
        """Return the predictions drawn over the planes, as (..., H, W, 3) uint8 RGB."""
        return self._stack(lambda plane: plane.overlay())

    def _stack(self, get_array: Callable[[Any], np.ndarray]) -> np.ndarray:
        stacked = np.stack([get_array(plane) for plane in self.planes.flat])
        return stacked.reshape(*self.planes.shape, *stacked.shape[1:])
