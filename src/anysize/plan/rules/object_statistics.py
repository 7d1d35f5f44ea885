"""The sizes and the numbers of the labelled objects, which the rules for instance masks read."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from anysize.data.dataset import Dataset
from anysize.formats.settings import DataSettings
from anysize.geometry import Size, round_up

NETWORK_STRIDE = 32


def round_scale(scale: float) -> float:
    """Round to the nearest quarter of an octave, with two significant digits."""
    return float(f"{2 ** (round(4 * math.log2(scale)) / 4):.2g}")


@dataclass(frozen=True)
class ObjectStatistics:
    """Box sizes of the N non-crowd objects in R sampled training images, after rescaling."""

    box_sizes: np.ndarray
    """(N, 2) heights and widths. If no object was found, there is one placeholder."""
    classes: np.ndarray
    """(N,) class indices."""
    image_sizes: np.ndarray
    """(R, 2) heights and widths."""
    counts: np.ndarray
    """(R,) numbers of objects."""

    @classmethod
    def measure(cls, dataset: Dataset, data: DataSettings) -> Self:
        records = dataset.splits["train"]
        box_sizes, classes, image_sizes = [], [], []
        for index in np.linspace(0, len(records) - 1, min(len(records), 150)).astype(int):
            record = records[index]
            objects, scale = (
                dataset.annotations(record),
                np.divide(data.working_size(record.rescaled_size), record.size),
            )
            rows = objects.find_overlapping(record.region)
            rows = rows[~objects.crowd[rows]]
            box_sizes.append(objects.windows[rows, 2:] * scale)
            classes.append(objects.classes[rows])
            image_sizes.append(record.region.size * scale)
        counts = np.array(list(map(len, classes)))
        if not counts.any():
            box_sizes, classes = [np.full((1, 2), 64.0)], [np.zeros(1, np.int64)]
        return cls(np.concatenate(box_sizes), np.concatenate(classes), np.array(image_sizes), counts)

    def short_side(self, percentile: float) -> float:
        return float(np.percentile(self.box_sizes.min(axis=1), percentile))

    def long_side(self, percentile: float) -> float:
        return float(np.percentile(self.box_sizes.max(axis=1), percentile))

    @property
    def log_aspects(self) -> np.ndarray:
        """(N,) base 2 logarithms of height over width."""
        return np.log2(self.box_sizes[:, 0] / self.box_sizes[:, 1])

    def count_in_area(self, area: float) -> np.ndarray:
        """Return (R,) the number of objects in `area` pixels, at the density of each image."""
        return self.counts * area / self.image_sizes.prod(axis=1)

    def limit_to_images(self, size: tuple[float, float]) -> Size:
        """Clip a (height, width) to the largest image, and round it up to the network's stride."""
        height, width = np.minimum(size, self.image_sizes.max(axis=0))
        return round_up(math.ceil(height), NETWORK_STRIDE), round_up(math.ceil(width), NETWORK_STRIDE)
