"""Class scores that are computed only for the window that is asked for.

A whole image's scores can be many gigabytes, while what they derive from (coarse logits, a few feature planes,
query masks) is small. So networks return fields, and blending, resizing and averaging compose them.
"""

from abc import ABC, abstractmethod
from copy import copy

import torch
from torch import Tensor

from anysize.geometry import Size, Window
from anysize.ops.resample import first_source_row, resized_window
from anysize.ops.scores import best_class


class Field(ABC):
    """Planes of size `size`, read by window."""

    size: Size

    @abstractmethod
    def read(self, window: Window) -> Tensor:
        """(K, h, w) float32. Callers must not write to it."""

    @property
    @abstractmethod
    def held_bytes(self) -> int:
        """The memory that this field keeps between reads."""

    def add_to(self, total: Tensor, window: Window, weights: Tensor) -> None:
        """Add the window's scores times `weights` (h, w) to `total` (K, h, w), which may be a slice."""
        total.addcmul_(self.read(window), weights)

    def best(self, window: Window) -> tuple[Tensor, Tensor]:
        """`best_class` of the window's scores."""
        return best_class(self.read(window))

    def below(self, top: int) -> "Field":
        """The same field for reads from row `top` down. It may hold less, and then fails for the rows above."""
        return self


class StoredField(Field):
    """A (K, H, W) tensor of any floating type, as the rows from `top` down."""

    def __init__(self, planes: Tensor, top: int = 0) -> None:
        self._planes, self._top = planes, top
        self.size = top + planes.shape[1], planes.shape[2]

    def read(self, window: Window) -> Tensor:
        assert window.top >= self._top
        return self._planes[:, *window.shift(-self._top, 0).slices].float()

    @property
    def held_bytes(self) -> int:
        return self._planes.numel() * self._planes.element_size()

    def below(self, top: int) -> Field:
        return StoredField(self._planes[:, top - self._top :].clone(), top) if top > self._top else self


class DerivedField(Field):
    """A field that is computed from one other, and holds nothing more."""

    def __init__(self, inner: Field, size: Size | None = None) -> None:
        self.inner = inner
        self.size = size or inner.size

    @property
    def held_bytes(self) -> int:
        return self.inner.held_bytes

    def below(self, top: int) -> Field:
        shortened = copy(self)
        shortened.inner = self.inner.below(self._inner_row(top))
        return shortened

    def _inner_row(self, row: int) -> int:
        """The first row of `inner` that is read for this one. Where that is not known, none is given up."""
        return 0


class ResizedField(DerivedField):
    """`inner`, resized bilinearly."""

    def __init__(self, inner: Field, size: Size, align_corners: bool = False) -> None:
        super().__init__(inner, size)
        self._align_corners = align_corners

    def read(self, window: Window) -> Tensor:
        return resized_window(self.inner.read, self.inner.size, self.size, window, self._align_corners)

    def add_to(self, total: Tensor, window: Window, weights: Tensor) -> None:
        if self.size == self.inner.size:
            self.inner.add_to(total, window, weights)
        else:
            super().add_to(total, window, weights)

    def best(self, window: Window) -> tuple[Tensor, Tensor]:
        return self.inner.best(window) if self.size == self.inner.size else super().best(window)

    def _inner_row(self, row: int) -> int:
        return first_source_row(row, self.inner.size[0], self.size[0], self._align_corners)


class CroppedField(DerivedField):
    """The top left `size` of `inner`: what remains when padding is taken off."""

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
        planes = self.inner.read(window).flatten(1)
        return torch.addmm(self._bias[:, None], self._weight, planes).view(-1, *window.size)

    def _inner_row(self, row: int) -> int:
        return row
