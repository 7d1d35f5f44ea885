"""95% confidence intervals of scores, and paired tests, by a jackknife over the sources of the images.

Images of one video, scene or patient are alike, so they are left out together. A jackknife needs a few dozen
evaluations where a bootstrap needs a thousand, and with Student's t it keeps its coverage for few sources.
Shapes: N images, and G units that are left out in turn.
"""

import math
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from anysize.data.groups.holdout import MAX_SHARE_OF_SOURCE
from anysize.findings import count

ComputeScores = Callable[[np.ndarray], Mapping[str, np.ndarray]]
"""Computes scores (R,) by JSON key, NaN where undefined, from R rows of image weights (R, N), each 0 or 1."""

ERROR_RATE = 0.05
_Z = 1.959964
_MIN_UNITS = 3
_FEW_UNITS = 10
_MAX_UNITS = 30
"""More sources are dealt into this many units. That bounds the work, and widens an interval by about 4%."""
_BLOCKS, _MIN_STEPS_PER_BLOCK = 8, 2
_RECALL = "object_level.recall"
"""The proportion whose trials are the labelled objects."""
_NO_SPREAD = 1e-9
_SKEW_ALLOWANCE = 0.75


class Interval(NamedTuple):
    low: float
    high: float


class Difference(NamedTuple):
    """A difference between the scores of two models on the same images. It has no test if there are too few images."""

    value: float
    interval: Interval | None = None
    p_value: float | None = None

    @property
    def is_significant(self) -> bool:
        return self.p_value is not None and self.p_value < ERROR_RATE


def _count_effective_units(sizes: np.ndarray) -> float:
    """Return Kish's number of equal units that say as much as units of these sizes."""
    return float(sizes.sum() ** 2 / np.square(sizes).sum())


class _Spread(NamedTuple):
    standard_error: float
    degrees_of_freedom: float

    @classmethod
    def of(cls, replicates: np.ndarray, sizes: np.ndarray) -> "_Spread":
        """`replicates` (G,) are a score without each unit in turn, and `sizes` are the units' numbers of images."""
        units, squares = len(replicates), np.square(replicates - replicates.mean())
        if squares.sum() < _NO_SPREAD**2:
            return cls(0.0, units - 1)
        # Satterthwaite's rule: a variance that comes from a few units, as with rare defects, is itself uncertain.
        kurtosis = units * np.square(squares).sum() / squares.sum() ** 2
        freedom = min(units - 1, 2 * units / max(kurtosis - 1, 1), max(_count_effective_units(sizes) - 1, 1.5))
        return cls(math.sqrt(squares.sum() * (units - 1) / units), float(freedom))

    def half_width(self, error_rate: float = ERROR_RATE) -> float:
        from scipy.special import stdtrit

        return self.standard_error * float(stdtrit(self.degrees_of_freedom, 1 - error_rate / 2))

    def count_effective_trials(self, score: float) -> float:
        """Return the number of independent trials whose rate would be as uncertain as a score from 0 to 100."""
        return score * (100 - score) * (_Z / self.half_width()) ** 2


def _wilson_interval(score: float, trials: float, *, is_count: bool = False) -> Interval:
    """Wilson's interval stays within 0 to 100, and reaches further on the side away from the nearer bound.

    For a count of one or two it is too short on the other side, so there a count gets Agresti and Coull's limit.
    """
    rate, weight = score / 100, _Z**2 / trials
    centre = (rate + weight / 2) / (1 + weight)
    half_width = math.sqrt(weight * rate * (1 - rate) + weight**2 / 4) / (1 + weight)
    near = math.sqrt(weight * centre * (1 - centre) / (1 + weight)) if is_count else half_width
    below, above = (half_width, near) if rate > 0.5 else (near, half_width)
    low, high = max(100 * (centre - below), 0.0), min(100 * (centre + above), 100.0)
    return Interval(min(low, score), max(high, score))


def _allow_for_skew(relative_half_width: float) -> float:
    """Return the factor that lengthens an interval on the side away from a bound, such as 100 or an error of 0.

    Near a bound, most sources lie close to it and a few far away. A sample without those few has a better score and
    also a smaller spread. The form is that of Johnson's correction for skewness, and its size comes from simulation.
    """
    return 1 + min(relative_half_width, 1) * _SKEW_ALLOWANCE


def _score_interval(score: float, spread: _Spread, units: int, objects: int) -> Interval:
    """`objects` is the number of labelled objects, or 0 if that is not known."""
    if not (spread.standard_error and 0 < score < 100):
        return _wilson_interval(score, units)  # That no unit differs does not show that none will.
    trials = spread.count_effective_trials(score)
    factor = _allow_for_skew(spread.half_width() * abs(1 / score - 1 / (100 - score)))
    narrow, wide = _wilson_interval(score, trials), _wilson_interval(score, trials / factor**2)
    low, high = (wide.low, narrow.high) if score > 50 else (narrow.low, wide.high)
    # A few objects may happen to be found alike, which shows no spread, so the interval allows for one more miss.
    return Interval(low * objects / (objects + 1) if objects else low, high)


def _error_interval(error: float, spread: _Spread, objects: int, error_of_miss: float) -> Interval | None:
    """An error cannot be negative, so its interval is that of its logarithm. It too allows for one more miss."""
    if not (error and spread.standard_error):
        return None
    half_width = spread.half_width() / error
    high = error * math.exp(half_width * _allow_for_skew(half_width))
    return Interval(error / math.exp(half_width), high + error_of_miss / (objects + 1))


class Resampling:
    """The units in which images are resampled. `sources` has each image's source and its step, or place, in that.

    A unit is a source. If nearly all images come from one or two long sequences, it is a block of consecutive images.
    """

    def __init__(self, sources: Sequence[tuple[int, int]]) -> None:
        sizes, steps = Counter(source for source, _ in sources), sorted(set(sources))
        has_enough = len(sizes) >= _MIN_UNITS and max(sizes.values()) <= MAX_SHARE_OF_SOURCE * len(sources)
        blocks = min(_BLOCKS, len(steps) // _MIN_STEPS_PER_BLOCK)
        self.images, self.sources = len(sources), len(sizes)
        self.is_by_source = has_enough or blocks < _MIN_UNITS
        if self.is_by_source:
            units = [source for source, _ in sources]
        else:
            block_of = {step: index * blocks // len(steps) for index, step in enumerate(steps)}
            units = [block_of[step] for step in sources]
        self.units = np.unique(np.array(units, np.int64), return_inverse=True)[1]
        """(N,) the unit of each image."""
        self._sizes = np.bincount(self.units)
        self.count = len(self._sizes)

    @classmethod
    def of_images(cls, images: int) -> "Resampling":
        """Treat every image as a source."""
        return cls([(index, 0) for index in range(images)])

    def _replicate(self, compute: ComputeScores) -> dict[str, tuple[float, np.ndarray | None]]:
        """Return each defined score with its replicates (G,), or with None if too few units contribute to it."""
        # The fixed shuffle keeps a regular order of the files, such as good and bad parts in turn, out of the units.
        units = np.random.default_rng(0).permutation(self.count)[self.units] % _MAX_UNITS
        left_out = np.arange(-1, min(self.count, _MAX_UNITS) if self.count >= _MIN_UNITS else 0)
        return {
            key: (float(values[0]), values[1:] if len(values) > 1 and not np.isnan(values).any() else None)
            for key, values in compute((units != left_out[:, None]).astype(np.float64)).items()
            if not np.isnan(values[0])
        }

    def compute_intervals(
        self,
        compute: ComputeScores,
        proportions: Mapping[str, tuple[np.ndarray, np.ndarray]] | None = None,
        unbounded: Collection[str] = (),
        error_of_miss: float = 0.0,
    ) -> dict[str, Interval | None]:
        """Return the interval of each score that is defined, or None if there are too few images to tell.

        Scores run from 0 to 100, except the `unbounded` ones, such as an error in pixels, which are only not negative.
        A missed object adds about `error_of_miss` to their sum.
        `proportions` has each image's hits and trials (N,) for the scores that are plain rates.
        """
        intervals: dict[str, Interval | None] = {}
        objects = int(proportions[_RECALL][1].sum()) if proportions and _RECALL in proportions else 0
        for key, (score, replicates) in self._replicate(compute).items():
            if proportions and key in proportions:
                intervals[key] = self.rate_interval(*proportions[key])
            elif replicates is None:
                intervals[key] = None
            elif key in unbounded:
                intervals[key] = _error_interval(score, _Spread.of(replicates, self._sizes), objects, error_of_miss)
            else:
                intervals[key] = _score_interval(score, _Spread.of(replicates, self._sizes), self.count, objects)
        return intervals

    def rate_interval(self, hits: np.ndarray, trials: np.ndarray) -> Interval | None:
        """Return the interval of 100 * hits / trials, from each image's counts (N,), or None if there are too few."""
        hits, trials = (np.bincount(self.units, np.asarray(counts, np.float64)) for counts in (hits, trials))
        hits, trials = hits[trials > 0], trials[trials > 0]
        if len(trials) < _MIN_UNITS:
            return None
        rate = float(100 * (hits.sum() / trials.sum()))
        # At worst all trials of a unit agree, and at best they are independent.
        effective = _count_effective_units(trials)
        spread = _Spread.of(100 * (hits.sum() - hits) / (trials.sum() - trials), trials)
        if spread.standard_error:
            effective = min(max(spread.count_effective_trials(rate), effective), float(trials.sum()))
        return _wilson_interval(rate, effective, is_count=True)

    def test_differences(self, compute: ComputeScores, comparisons: int = 1) -> dict[str, Difference]:
        """Test each of the differences that `compute` returns against 0, by a two-sided paired t-test.

        The p-values and the intervals allow for as many `comparisons`, by Bonferroni's rule, and so always agree.
        """
        from scipy.special import stdtr

        differences = {}
        for key, (value, replicates) in self._replicate(compute).items():
            if replicates is None:
                differences[key] = Difference(value)
                continue
            spread = _Spread.of(replicates, self._sizes)
            if spread.standard_error:
                p_value = 2 * float(stdtr(spread.degrees_of_freedom, -abs(value) / spread.standard_error))
                half_width = spread.half_width(ERROR_RATE / comparisons)
                interval = Interval(value - half_width, value + half_width)
            else:  # Every unit shows the same difference, which leaves only the sign test.
                p_value, interval = 2.0 ** (1 - self.count) if abs(value) > _NO_SPREAD else 1.0, None
            differences[key] = Difference(value, interval, min(p_value * comparisons, 1.0))
        return differences

    def describe(self, intervals: Mapping[str, Interval | None] | None = None) -> str:
        """Say how the intervals were found, and whether there are too few images to tell."""
        images, sources = count(self.images, "image"), count(self.sources, "source")
        origin = images if self.sources == self.images else f"{images} from {sources} (groups of related images)"
        if self.count < _MIN_UNITS:
            return f"There are too few images to tell how precise the scores are: {origin}."
        text = f"The 95% confidence intervals come from resampling {origin}"
        if not self.is_by_source:
            text += (
                f", in {self.count} blocks of consecutive images. They hold for more images of the same sources: "
                "there are too few sources to tell how the model does on a new one."
            )
        else:
            text += "." if self.sources == self.images else ", a source at a time."
            if self.count < _FEW_UNITS:
                noun = "images" if self.sources == self.images else "sources"
                text += f" That is too few {noun} for precise scores, or to show a rare failure."
        if self.sources < min(self.images, _FEW_UNITS):
            text += " `anysize check` shows the groups. If the images are unrelated, add --set data.group=none."
        if intervals and None in intervals.values():
            text += " A score without an interval rests on too few images to tell."
        return text
