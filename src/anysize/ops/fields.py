"""Fields: maps of class scores that are computed lazily, only for the window that is read.

The scores of a whole image can need many gigabytes, while their source (coarse logits, a few feature maps, or query
masks) is small. So heads return fields, and resizing, cropping and blending wrap one field in another.
"""

from abc import ABC, abstractmethod
from copy import copy

import torch
import torch.nn.functional as F
from torch import Tensor

from anysize.errors import InputError
from anysize.geometry import Size, Window
from anysize.ops.tuning import can_use_kernels


def require_finite(values: Tensor, what: str = "scores") -> None:
    """Raise if a value is NaN or infinite. NaN passes no threshold, so it would look like an image without objects."""
    # The minimum and maximum are NaN if any value is, and they need no mask of the full size.
    if values.numel() and not (values.amax().isfinite() & values.amin().isfinite()):
        remedy = "Try --precision fp32; if that fails too, the weights are damaged or the training diverged."
        raise InputError(f"the network returned {what} that are not finite", remedy)


def best_class(scores: Tensor) -> tuple[Tensor, Tensor]:
    """Return the maximum and argmax (h, w) of scores (K, h, w). Ties go to the first class; NaN propagates."""
    if not (scores.is_cpu and can_use_kernels(scores)):
        highest, classes = scores.max(dim=0)
        return highest, classes
    # On a CPU, `max` is a scalar loop, but pooling is vectorised over channels. So the columns are passed as channels.
    count, height, _ = scores.shape
    highest, indices = F.max_pool2d(scores.contiguous()[None].permute(0, 3, 1, 2), (count, 1), return_indices=True)
    # An index is class * height + row. Adding 0.5 makes a float division exact, which is faster than an integer one.
    return highest[0, :, 0].T, indices[0, :, 0].T.double().add_(0.5).div_(height).int()


class Field(ABC):
    """A map with K channels and the (height, width) `size`, which is read one window at a time."""

    size: Size

    @abstractmethod
    def read(self, window: Window) -> Tensor:
        """Return the values in `window` as (K, h, w) float32. Callers must not write to the result."""

    @property
    @abstractmethod
    def memory_bytes(self) -> int:
        """The memory that this field keeps between reads."""

    def add_to(self, total: Tensor, window: Window, weights: Tensor) -> None:
        """Add the values in `window`, times `weights` (h, w), to `total` (K, h, w), which may be a slice."""
        total.addcmul_(self.read(window), weights)

    def best(self, window: Window) -> tuple[Tensor, Tensor]:
        """Return `best_class` of the values in `window`."""
        return best_class(self.read(window))

    def below(self, top: int) -> "Field":
        """Return a field with the same values from row `top` down. To save memory, it may drop the rows above."""
        return self


class StoredField(Field):
    """A field whose rows from `top` down are stored in the tensor `planes` (K, h, W), of any floating type."""

    def __init__(self, planes: Tensor, top: int = 0) -> None:
        self._planes, self._top = planes, top
        self.size = top + planes.shape[1], planes.shape[2]

    def read(self, window: Window) -> Tensor:
        assert window.top >= self._top
        return self._planes[:, *window.shift(-self._top, 0).slices].float()

    @property
    def memory_bytes(self) -> int:
        return self._planes.numel() * self._planes.element_size()

    def below(self, top: int) -> Field:
        return StoredField(self._planes[:, top - self._top :].clone(), top) if top > self._top else self


class DerivedField(Field):
    """A field that is computed from the field `inner`, and stores no values itself."""

    def __init__(self, inner: Field, size: Size | None = None) -> None:
        self.inner = inner
        self.size = size or inner.size

    @property
    def memory_bytes(self) -> int:
        return self.inner.memory_bytes

    def below(self, top: int) -> Field:
        trimmed = copy(self)
        trimmed.inner = self.inner.below(self._find_first_inner_row(top))
        return trimmed

    def _find_first_inner_row(self, row: int) -> int:
        """Return the first row of `inner` that is needed to compute `row`. The safe default keeps all rows."""
        return 0


class ResizedField(DerivedField):
    """`inner`, resized to `size`. Up to rounding, it equals `F.interpolate(..., mode="bilinear")`."""

    def __init__(self, inner: Field, size: Size, align_corners: bool = False) -> None:
        super().__init__(inner, size)
        self._align_corners = align_corners

    def read(self, window: Window) -> Tensor:
        if self.size == self.inner.size:
            return self.inner.read(window)
        above, below, row_weights = self._find_neighbours(0, window.top, window.height)
        left, right, column_weights = self._find_neighbours(1, window.left, window.width)
        needed = Window.between(int(above[0]), int(left[0]), int(below[-1]) + 1, int(right[-1]) + 1)
        source = self.inner.read(needed)

        def take_columns(columns: Tensor) -> Tensor:
            # On the innermost axis, `gather` is several times faster than `index_select`.
            return source.gather(2, (columns - needed.left).to(source.device).expand(*source.shape[:2], -1))

        widened = take_columns(left).lerp_(take_columns(right), column_weights.to(source))
        upper, lower = (widened.index_select(1, (rows - needed.top).to(source.device)) for rows in (above, below))
        return upper.lerp_(lower, row_weights.to(source)[:, None])

    def add_to(self, total: Tensor, window: Window, weights: Tensor) -> None:
        if self.size == self.inner.size:
            self.inner.add_to(total, window, weights)
        else:
            super().add_to(total, window, weights)

    def best(self, window: Window) -> tuple[Tensor, Tensor]:
        return self.inner.best(window) if self.size == self.inner.size else super().best(window)

    def _find_first_inner_row(self, row: int) -> int:
        return row if self.size[0] == self.inner.size[0] else int(self._find_neighbours(0, row, 1)[0])

    def _find_neighbours(self, axis: int, start: int, count: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return the source pixels before and after each of `count` pixels from `start`, and the second's weight."""
        source, target = self.inner.size[axis], self.size[axis]
        index = torch.arange(start, start + count, dtype=torch.float64)
        if self._align_corners:
            position = index * (source - 1) / max(target - 1, 1)
        else:
            position = ((index + 0.5) * source / target - 0.5).clamp(0, source - 1)
        before = position.long()
        return before, (before + 1).clamp(max=source - 1), position - before


class CroppedField(DerivedField):
    """The top left `size` of `inner`. It removes padding at the right and the bottom."""

    def read(self, window: Window) -> Tensor:
        return self.inner.read(window)

    def best(self, window: Window) -> tuple[Tensor, Tensor]:
        return self.inner.best(window)


class MirroredField(DerivedField):
    """`inner`, flipped left to right."""

    def read(self, window: Window) -> Tensor:
        return self.inner.read(window._replace(left=self.size[1] - window.right)).flip(2)


class ProjectedField(DerivedField):
    """A 1x1 convolution of `inner`, with `weight` (K, C) and `bias` (K,)."""

    def __init__(self, inner: Field, weight: Tensor, bias: Tensor) -> None:
        super().__init__(inner)
        self._weight, self._bias = weight.float(), bias.float()

    def read(self, window: Window) -> Tensor:
        features = self.inner.read(window).flatten(1)
        return torch.addmm(self._bias[:, None], self._weight, features).view(-1, *window.size)

    def _find_first_inner_row(self, row: int) -> int:
        return row
