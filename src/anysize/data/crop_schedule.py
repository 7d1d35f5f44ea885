"""A fixed order of crops for a rare foreground: each labelled region in turn, and the model's false alarms.

Random draws would show a small region seldom or never. Here the three kinds of crop alternate evenly, and each kind has
its own count, so that its list is gone through without a gap however the samples are divided among the ranks.
"""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from anysize.data.dataset import Record


class Place(NamedTuple):
    """Source points (N, 2) as (x, y). A crop of this place contains one of them."""

    record: Record
    points: np.ndarray


class CropSchedule:
    """`regions` has the connected regions of each class. The shares are of all crops, and regions come first."""

    def __init__(
        self, regions: Mapping[int, Sequence[Place]], region_share: float, hard_share: float, seed: int
    ) -> None:
        self._regions, self._seed = [regions[label] for label in sorted(regions)], seed
        self._region_share = region_share if regions else 0
        self._hard_share_of_rest = min(hard_share / (1 - self._region_share), 1) if self._region_share < 1 else 0
        self.hard_negatives: Sequence[Place] = ()

    def draw(self, counter: int, rng: Generator) -> tuple[Record, np.ndarray] | int:
        """Return a record and a point (x, y) that the crop must contain, or else its number among the other crops."""
        is_region, number = _alternate(counter, self._region_share)
        if is_region:
            turn, index = divmod(number, len(self._regions))
            regions = self._regions[index]
            repeat, position = divmod(turn, len(regions))
            place = regions[_shuffle(self._seed, index, repeat, len(regions))[position]]
        else:
            is_hard, number = _alternate(number, self._hard_share_of_rest)
            if not is_hard or not self.hard_negatives:
                return number
            place = self.hard_negatives[number % len(self.hard_negatives)]
        return place.record, rng.choice(place.points)


def _alternate(number: int, share: float) -> tuple[bool, int]:
    """Pick an evenly spread share of all numbers. Return whether this is one, and how many of its kind precede it."""
    picked_before = int(number * share)
    is_picked = int((number + 1) * share) > picked_before
    return is_picked, picked_before if is_picked else number - picked_before


@lru_cache(maxsize=256)
def _shuffle(seed: int, class_number: int, repeat: int, length: int) -> np.ndarray:
    return np.random.default_rng([seed, 4, class_number, repeat]).permutation(length).astype(np.int32)
