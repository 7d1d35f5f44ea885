"""The sizes that a module accepts, and what it gives for them."""

from dataclasses import dataclass
from fractions import Fraction
from typing import Literal

from anysize.geometry import Size, round_up

Squash = Literal["sigmoid", "softmax"]


@dataclass(frozen=True)
class Side:
    """The lengths that are accepted along one axis: `minimum`, and from there every `multiple` up to `maximum`."""

    minimum: int
    multiple: int
    maximum: int | None = None
    stride: Fraction | None = None
    """Input pixels for each cell of the output. None where the output does not follow this axis."""
    margin: int = 0
    """The pixels that unpadded convolutions take, half from each end. A length n gives (n - margin) / stride cells."""

    @property
    def is_fixed(self) -> bool:
        return self.minimum == self.maximum

    @property
    def offset(self) -> int:
        """What an accepted length leaves when it is divided by `multiple`."""
        return self.minimum % self.multiple

    def above(self, length: int) -> int:
        """The least accepted length that is no less than `length`, or else the greatest of all."""
        fitting = self.minimum + round_up(max(length - self.minimum, 0), self.multiple)
        return min(fitting, self.maximum or fitting)

    def below(self, length: int) -> int:
        """The greatest accepted length that is no more than `length`, or else the least of all."""
        return self.above(length - self.multiple + 1)


@dataclass(frozen=True)
class Output:
    """The tensor that stands for a module's result."""

    name: str
    """The keys and indices that lead to it, with dots between; empty where it is the result itself."""
    planes: int | None
    """Its channels, if it is a map over the image; else None."""
    channels_last: bool = False
    squash: Squash | None = None
    """The function that has made probabilities of it."""
    logits_in_training: bool = False
    """Whether the module leaves `squash` out in training mode."""

    def axes(self, dimensions: int) -> tuple[int, int]:
        """Where the rows and the columns lie in a map of so many dimensions."""
        return (1, 2) if self.channels_last and dimensions == 4 else (dimensions - 2, dimensions - 1)


@dataclass(frozen=True)
class Contract:
    """Of a module that takes images (N, channels, H, W)."""

    channels: int
    sides: tuple[Side, Side]
    """Height, then width."""
    square: bool
    """Whether the two must also be equal."""
    output: Output
    downsampling: tuple[int, int] = (1, 1)
    """The stride of its coarsest map. It may accept sizes that this does not divide, but it then rounds them."""

    @property
    def fixed(self) -> Size | None:
        rows, columns = self.sides
        return (rows.minimum, columns.minimum) if rows.is_fixed and columns.is_fixed else None

    @property
    def is_bounded(self) -> bool:
        return any(side.maximum for side in self.sides)

    def above(self, size: Size) -> Size:
        height, width = (max(size),) * 2 if self.square else size
        return self.sides[0].above(height), self.sides[1].above(width)

    def below(self, size: Size) -> Size:
        height, width = (min(size),) * 2 if self.square else size
        return self.sides[0].below(height), self.sides[1].below(width)

    def accepts(self, size: Size) -> bool:
        return self.above(size) == size
