"""Finding the rule for one side of the input, from a few trials that vary only that side."""

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction

from anysize.geometry import Size, round_up
from anysize.models.size_contract import SideRule
from anysize.probing.trials import Trial, TrialRunner

_PERIODS = (1344, 2304, 1920, 1792, 2240)
"""The multiple that a module needs nearly always divides one of these."""
_TEST_STEPS = (1, 2, 3, 4, 5, 6, 7, 11, 18, 29, 47)
"""A candidate multiple is tested at `base + k * multiple` for each k here, where `base` is an accepted length."""
_TEST_DISTANCE = 512
"""Those tests end this many pixels beyond the accepted length."""
_MAX_ROUNDING_PERIOD = 256

LengthRange = tuple[int, int]


@dataclass(frozen=True)
class SizeFamily:
    """The input sizes that differ in one length: the height, the width, or the side of a square.

    `to_size` turns a length into a size. The module is known to run at the length `start`.
    """

    runner: TrialRunner
    to_size: Callable[[int], Size]
    start: int

    def find_success(self, length: int) -> Trial | None:
        return self.runner.find_success(self.to_size(length))

    def find_output_shape(self, length: int) -> tuple[int, ...]:
        """Return the shape of the main output, or () if the module fails."""
        trial = self.find_success(length)
        return trial.output_shape if trial else ()

    def find_working_range(self) -> LengthRange | None:
        """Return two distant lengths that run, with a third between them, or None if the length seems fixed."""
        start = self.start
        wide = [(start, start + period) for period in (*_PERIODS, round_up(max(1024, 2 * start), start))]
        for low, high in (*wide, (start, 2 * start), (start // 2, start), (start // 3, start)):
            between = (low + (high - low) // parts for parts in (2, 3, 5, 7) if (high - low) % parts == 0)
            if self.find_success(low) and self.find_success(high) and any(map(self.find_success, between)):
                return low, high
        return None

    def find_downsampling(self, working: LengthRange, side: int) -> int:
        """Return the stride of the coarsest feature map, along the height (`side` 0) or the width (1)."""
        low, high = map(self.find_success, working)
        assert low is not None and high is not None
        distance = working[1] - working[0]
        growths = [large[side] - small[side] for small, large in zip(low.map_sizes, high.map_sizes, strict=False)]
        # A map that is padded to whole windows need not grow by a divisor of the distance, and shows no stride.
        return max((distance // growth for growth in growths if growth > 0 and distance % growth == 0), default=1)


def find_first(condition: Callable[[int], object], lengths: range) -> int:
    """Bisect for the first of `lengths` that meets `condition`. If none does, return one step past the last."""
    return lengths.start + lengths.step * bisect_left(lengths, True, key=lambda length: bool(condition(length)))


def find_fixed_rule(family: SizeFamily, output_axis: int | None, *, is_declared: bool) -> SideRule:
    """Return the rule for a side that has no working range.

    `output_axis` is the axis of the output that corresponds to this side, if the output is a map. `is_declared` is true
    if the module declares `family.start` as its input size.
    """
    length = family.start
    if not is_declared and (family.find_success(length - 1) or family.find_success(length + 1)):
        # With a total stride of s, rounding lets s consecutive lengths run. The intended one is the multiple of s.
        first = find_first(family.find_success, range(length // 2, length))
        end = find_first(lambda longer: not family.find_success(longer), range(length, 2 * length))
        intended = round_up(first, end - first)
        if family.find_success(intended):
            length = intended
    if output_axis is None:
        return SideRule(length, length, length)
    cells = family.find_output_shape(length)[output_axis]
    if cells < length < 2 * cells:  # Unpadded convolutions explain this better than a stride below 2.
        return SideRule(length, length, length, Fraction(1), margin=length - cells)
    return SideRule(length, length, length, Fraction(length, cells))


def find_variable_rule(family: SizeFamily, working: LengthRange, output_axis: int | None) -> SideRule:
    """Return the rule for a side that runs at both ends of `working`. `output_axis` is as in `find_fixed_rule`."""
    return _RuleSearch(family, working, output_axis).find_rule()


class _RuleSearch:
    """Finds the stride, then a base length that the module does not round, and from that the multiple and limits."""

    def __init__(self, family: SizeFamily, working: LengthRange, output_axis: int | None) -> None:
        self._family, self._output_axis = family, output_axis
        self._low, self._high = working
        self._has_maximum = self._high - self._low < 1024  # No wide range ran.
        self._stride = self._find_stride()
        self._base = self._find_base()

    def find_rule(self) -> SideRule:
        base, margin = self._base, math.ceil(self._count_lost_pixels(self._base) or 0)
        periods = (self._high - self._low, 2 * base, *_PERIODS)
        divisors = (divisor for period in periods for divisor in range(1, period) if period % divisor == 0)
        multiple = next((divisor for divisor in divisors if self._accepts_steps(base, divisor)), None)
        if multiple is None:
            return SideRule(base, base, base, self._stride, margin)
        if base % multiple and self._accepts_steps(base - base % multiple, multiple):
            base = round_up(base, multiple)  # Exact multiples work too, and make the simpler rule.
        maximum = None
        if self._has_maximum:
            longer = range(base, self._family.start + _PERIODS[0] + multiple, multiple)
            maximum = find_first(lambda length: not self._accepts(length), longer) - multiple
        return SideRule(self._find_minimum(base, multiple), multiple, maximum, self._stride, margin)

    def _count_cells(self, length: int) -> int | None:
        """Return the length of the output, or None if the module fails or its output is not a map."""
        shape, axis = self._family.find_output_shape(length), self._output_axis
        return shape[axis] if axis is not None and len(shape) > axis else None

    def _count_lost_pixels(self, length: int) -> Fraction | None:
        """Return how many input pixels the output does not cover."""
        cells = self._count_cells(length)
        return None if cells is None or self._stride is None else length - self._stride * cells

    def _find_stride(self) -> Fraction | None:
        low_cells, high_cells = self._count_cells(self._low), self._count_cells(self._high)
        if low_cells is None or high_cells is None or high_cells <= low_cells:
            return None
        # Rounding distorts the ratio unless the module's stride divides the distance, so look for a simple ratio.
        for length in (self._high, *(self._low + period for period in _PERIODS)):
            cells = self._count_cells(length)
            if cells is not None and cells > low_cells:
                ratio = Fraction(length - self._low, cells - low_cells)
                if ratio.denominator <= 4 or ratio.numerator == 1:
                    return ratio
        ratio = Fraction(self._high - self._low, high_cells - low_cells)
        return Fraction(round(ratio)) if ratio > 0.75 else Fraction(1, round(1 / ratio))

    def _find_base(self) -> int:
        """Return the length that loses the fewest pixels. The count is periodic, so one period is searched."""
        if self._stride is None:
            return self._low
        lost_by_length: dict[int, Fraction] = {}
        for length in range(self._low, min(self._low + _MAX_ROUNDING_PERIOD, self._high)):
            lost = self._count_lost_pixels(length)
            if lost is None:
                continue
            if lost == lost_by_length.get(self._low):
                break
            lost_by_length[length] = lost
            if lost == 0:
                break
        return min(lost_by_length, key=lambda length: abs(lost_by_length[length]), default=self._low)

    def _accepts(self, length: int) -> bool:
        """Return whether the module runs, and its output is less than one cell from the expected length."""
        if self._stride is None:
            return self._family.find_success(length) is not None
        lost, expected = self._count_lost_pixels(length), self._count_lost_pixels(self._base)
        return lost is not None and expected is not None and abs(lost - expected) < self._stride

    def _accepts_steps(self, base: int, multiple: int) -> bool:
        """Return whether a sample of the lengths `base + k * multiple` is accepted."""
        end = self._high if self._has_maximum else base + max(_TEST_DISTANCE, 2 * multiple)
        lengths = [base + steps * multiple for steps in _TEST_STEPS if base + steps * multiple <= end]
        return bool(lengths) and all(map(self._accepts, lengths))

    def _find_minimum(self, base: int, multiple: int) -> int:
        minimum = (base - 1) % multiple + 1
        while True:
            if not self._accepts(minimum):
                minimum = find_first(self._accepts, range(minimum, base, multiple))
            # A tiny size can run by accident, as when a 1x1 map is broadcast. So larger ones must run too.
            larger = (minimum + steps * multiple for steps in _TEST_STEPS[:3] + _TEST_STEPS[-5:])
            rejected = next((length for length in larger if length < base and not self._accepts(length)), None)
            if rejected is None:
                return minimum
            minimum = rejected
