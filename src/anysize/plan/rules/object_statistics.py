"""The sizes and numbers of the training objects, from which the defaults follow."""

from dataclasses import dataclass

import numpy as np

from anysize.data.dataset import Dataset
from anysize.formats.settings import DataSettings

_MOST_RECORDS = 150
_STAND_IN_SIDE = 64.0


@dataclass(frozen=True)
class Census:
    """In working pixels, over N objects (at least one; no crowds) in R images spread over the training split."""

    sides: np.ndarray
    """(N, 2) heights and widths of the boxes."""
    classes: np.ndarray
    """(N,)."""
    images: np.ndarray
    """(R, 2) heights and widths."""
    counts: np.ndarray
    """(R,) objects in each image."""
    bands: int

    @classmethod
    def of(cls, dataset: Dataset, data: DataSettings) -> "Census":
        records = dataset.splits["train"]
        sides, classes, images = [], [], []
        for index in np.linspace(0, len(records) - 1, min(len(records), _MOST_RECORDS)).astype(int):
            record = records[index]
            objects, zoom = dataset.annotations(record), np.divide(data.working_size(record.size), record.size)
            own = objects.touching(record.region)
            own = own[~objects.crowd[own]]
            sides.append(objects.windows[own, 2:] * zoom)
            classes.append(objects.classes[own])
            images.append(record.region.size * zoom)
        counts = np.array([len(own) for own in classes])
        if not counts.any():
            sides, classes = [np.full((1, 2), _STAND_IN_SIDE)], [np.zeros(1, np.int64)]
        return cls(
            np.concatenate(sides), np.concatenate(classes), np.array(images), counts, dataset.survey.input.channels
        )

    def short_side(self, percentile: float) -> float:
        return float(np.percentile(self.sides.min(axis=1), percentile))

    def long_side(self, percentile: float) -> float:
        return float(np.percentile(self.sides.max(axis=1), percentile))

    def tallness(self) -> np.ndarray:
        """(N,) the base 2 logarithm of height over width."""
        return np.log2(self.sides[:, 0] / self.sides[:, 1])

    def objects_in(self, area: float) -> np.ndarray:
        """(R,) how many objects `area` pixels hold at each image's density."""
        return self.counts * area / self.images.prod(axis=1)
