"""Measuring a plain mask by its keys while the census has it open, so that it need not be decoded a second time."""

from dataclasses import dataclass

import numpy as np

from anysize.data.masks.coding import ClassIndices, Coding
from anysize.data.masks.measure import Measure, measure
from anysize.data.masks.planes import Plane
from anysize.geometry import Size, Window
from anysize.io.scan_cache import Facts
from anysize.structures import IGNORE

_MOST_KEYS = 48
"""A mask with more is likely to have strays, which only its pixels can settle."""


def foresee(plane: Plane, keys: np.ndarray, name: str) -> Facts:
    """What `Foreseen.of` needs; nothing for a mask that is not plain. `keys` are all that it holds."""
    if plane.lossy or not plane.keys.held_bytes or not 0 < len(keys) <= _MOST_KEYS:
        return {}
    slots = ClassIndices(plane.keys, Coding({key: slot for slot, key in enumerate(keys.tolist())}, False, False))
    return {"size": slots.size} | measure(None, slots, Window.of(slots.size), len(keys), name).facts()


@dataclass(frozen=True, eq=False, slots=True)
class Foreseen:
    size: Size
    keys: np.ndarray
    by_key: Measure

    @classmethod
    def of(cls, facts: Facts, keys: np.ndarray) -> "Foreseen":
        height, width = facts["size"]
        return cls((height, width), keys, Measure.of(facts))

    def by_class(self, coding: Coding, classes: int) -> Measure | None:
        """None where the classes are more than a renaming of the keys."""
        slots = np.minimum(np.searchsorted(coding.keys, self.keys), len(coding.keys) - 1)
        indices = coding.indices[slots].tolist()
        kept = {index: slot for slot, index in enumerate(indices) if index != IGNORE}
        if coding.smeared or (coding.keys[slots] != self.keys).any() or len(kept) + indices.count(IGNORE) < len(slots):
            return None
        counts = np.zeros((2, classes), np.int64)
        counts[:, list(kept)] = np.stack([self.by_key.pixels, self.by_key.outline])[:, list(kept.values())]
        return Measure(
            counts[0], counts[1], {index: self.by_key.class_locations[kept[index]] for index in sorted(kept)}, 0
        )
