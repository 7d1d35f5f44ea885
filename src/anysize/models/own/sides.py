"""Which lengths a module accepts along one line of sizes, from as few trials as will tell."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from fractions import Fraction
from itertools import chain

from anysize.geometry import Size, round_up
from anysize.models.own.contract import Side
from anysize.models.own.trials import Trial, Trials

_PERIODS = (1344, 2304, 1920, 1792, 2240)
"""A module's multiple nearly always divides one of these."""
_STEPS = (1, 2, 3, 4, 5, 6, 7, 11, 18, 29, 47)
"""How many multiples on from a good length are tried, to believe in a multiple."""
_REACH = 512
_LONGEST_SAWTOOTH = 256


@dataclass(frozen=True)
class Line:
    """The sizes with one side, or both, of any length. The length `start` runs."""

    trials: Trials
    size_at: Callable[[int], Size]
    start: int

    def running(self, length: int) -> Trial | None:
        return self.trials.running(self.size_at(length))

    def shape(self, length: int) -> tuple[int, ...]:
        trial = self.running(length)
        return trial.shape if trial else ()

    def span(self) -> tuple[int, int] | None:
        """Two lengths that run, as far apart as can be, with more between. None if the length is fixed."""
        start = self.start
        ends = [(start, start + period) for period in (*_PERIODS, round_up(max(1024, 2 * start), start))]
        for low, high in (*ends, (start, 2 * start), (start // 2, start), (start // 3, start)):
            between = (low + (high - low) // parts for parts in (2, 3, 5, 7) if (high - low) % parts == 0)
            if self.running(low) and self.running(high) and any(map(self.running, between)):
                return low, high
        return None

    def downsampling(self, span: tuple[int, int], axis: int) -> int:
        """The stride of the coarsest feature map along an axis of the image."""
        low, high = ([size[axis] for size in trial.maps] if trial else [] for trial in map(self.running, span))
        growth = [large - small for small, large in zip(low, high, strict=False) if large > small]
        # A window that does not divide the distance would bend the ratio.
        return max(((span[1] - span[0]) // own for own in growth if (span[1] - span[0]) % own == 0), default=1)


def first_where(holds: Callable[[int], object], lengths: range) -> int:
    """By bisection; one step past the last length if it holds for none."""
    return lengths.start + lengths.step * bisect_left(lengths, True, key=lambda length: bool(holds(length)))


def fixed_side(line: Line, axis: int | None, *, stated: bool) -> Side:
    """`axis` is where the output's shape follows this side. `stated`: the module names `line.start` as its size."""
    length = line.start
    if not stated and (line.running(length - 1) or line.running(length + 1)):
        # Strides that round let as many lengths run as they amount to. The one that they divide is meant.
        low = first_where(line.running, range(length // 2, length))
        high = first_where(lambda length: not line.running(length), range(length, 2 * length))
        meant = round_up(low, high - low)
        length = meant if line.running(meant) else length
    if axis is None:
        return Side(length, length, length)
    cells = line.shape(length)[axis]
    unpadded = cells < length < 2 * cells
    return Side(
        length, length, length, Fraction(1) if unpadded else Fraction(length, cells), (length - cells) * unpadded
    )


def _divisors(number: int) -> Iterator[int]:
    return (divisor for divisor in range(1, number) if number % divisor == 0)


class _Search:
    def __init__(self, line: Line, span: tuple[int, int], axis: int | None) -> None:
        self._line, (self._low, self._high), self._axis = line, span, axis
        self._is_bounded = self._high - self._low < 1024
        self._stride = self._find_stride()
        self._base = self._least_loss()

    def _cells(self, length: int) -> int | None:
        shape = self._line.shape(length)
        return shape[self._axis] if self._axis is not None and len(shape) > self._axis else None

    def _find_stride(self) -> Fraction | None:
        first, last = self._cells(self._low), self._cells(self._high)
        if first is None or last is None or last <= first:
            return None
        # Rounding bends the ratio, unless the distance happens to be a period of the module.
        for length in (self._high, *(self._low + period for period in _PERIODS)):
            if (cells := self._cells(length)) and cells > first:
                ratio = Fraction(length - self._low, cells - first)
                if ratio.denominator <= 4 or ratio.numerator == 1:
                    return ratio
        ratio = Fraction(self._high - self._low, last - first)
        return Fraction(round(ratio)) if ratio > 0.75 else Fraction(1, round(1 / ratio))

    def _loss(self, length: int) -> Fraction | None:
        """The pixels that the output does not cover."""
        cells = self._cells(length)
        return None if cells is None or self._stride is None else length - self._stride * cells

    def _least_loss(self) -> int:
        """The length whose output fits it best. The loss is a sawtooth, so one tooth is searched."""
        losses: dict[int, Fraction] = {}
        for length in range(self._low, min(self._low + _LONGEST_SAWTOOTH, self._high)) if self._stride else ():
            if (loss := self._loss(length)) is not None:
                if loss == losses.get(self._low):
                    break
                losses[length] = loss
                if loss == 0:
                    break
        return min(losses, key=lambda length: abs(losses[length]), default=self._low)

    def accepts(self, length: int) -> bool:
        """Whether it runs, and its output is less than a cell from what it should be."""
        if self._stride is None:
            return self._line.running(length) is not None
        loss, least = self._loss(length), self._loss(self._base)
        return loss is not None and least is not None and abs(loss - least) < self._stride

    def _repeats(self, base: int, multiple: int) -> bool:
        end = self._high if self._is_bounded else base + max(_REACH, 2 * multiple)
        lengths = [base + steps * multiple for steps in _STEPS if base + steps * multiple <= end]
        return bool(lengths) and all(map(self.accepts, lengths))

    def _minimum(self, base: int, multiple: int) -> int:
        least = (base - 1) % multiple + 1
        while True:
            if not self.accepts(least):
                least = first_where(self.accepts, range(least, base, multiple))
            # A tiny size may run by luck, as when a map of one cell is broadcast.
            following = (least + steps * multiple for steps in _STEPS[:3] + _STEPS[-5:])
            gap = next((length for length in following if length < base and not self.accepts(length)), None)
            if gap is None:
                return least
            least = gap

    def side(self) -> Side:
        base, margin = self._base, math.ceil(self._loss(self._base) or 0)
        periods = (self._high - self._low, 2 * base, *_PERIODS)
        multiple = next((own for own in chain(*map(_divisors, periods)) if self._repeats(base, own)), None)
        if multiple is None:
            return Side(base, base, base, self._stride, margin)
        if base % multiple and self._repeats(base - base % multiple, multiple):
            base = round_up(base, multiple)
        maximum = None
        if self._is_bounded:
            beyond = range(base, self._line.start + _PERIODS[0] + multiple, multiple)
            maximum = first_where(lambda length: not self.accepts(length), beyond) - multiple
        return Side(self._minimum(base, multiple), multiple, maximum, self._stride, margin)


def free_side(line: Line, span: tuple[int, int], axis: int | None) -> Side:
    """`span` is from `Line.span`, and `axis` is where the output's shape follows this side."""
    return _Search(line, span, axis).side()
