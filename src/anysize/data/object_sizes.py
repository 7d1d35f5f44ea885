"""How large a dataset's objects are, for its report."""

from collections.abc import Iterator

import numpy as np

from anysize.data.annotated.pieces import pieces_of
from anysize.data.dataset import Dataset, Record
from anysize.geometry import Window
from anysize.structures import IGNORE
from anysize.structures.raster import ArrayRaster

_MOST_RECORDS = 2000
_MOST_MASKS = 50
_READ_SIDE = 4096


def middle(region: Window, side: int) -> Window:
    """At most `side` pixels each way."""
    down, across = (max(length - side, 0) // 2 for length in region.size)
    return Window(region.top + down, region.left + across, side, side).intersect(region)


def object_sides(dataset: Dataset) -> tuple[np.ndarray, int]:
    """The root of each object's area in a sample of the training images, and how many images those are.

    In masks of classes, an object is a connected part of any class but the background.
    """
    records = dataset.splits["train"]
    records = records[:: -(-len(records) // (_MOST_MASKS if dataset.task == "semantic" else _MOST_RECORDS))]
    areas = np.array([area for record in records for area in _areas(dataset, record)], np.float64)
    return np.sqrt(areas[areas > 0]), len(records)


def _areas(dataset: Dataset, record: Record) -> Iterator[float]:
    if dataset.task == "semantic":
        labels = ArrayRaster(dataset.open(record)[1].crop(middle(record.region, _READ_SIDE)).class_indices())
        for index, parts in pieces_of(labels, IGNORE, record.labels).items():
            yield from (part.area for part in parts if index != dataset.schema.background)
    elif dataset.task == "instance":
        objects = dataset.annotations(record)
        yield from objects.areas[~objects.crowd]
    else:
        points = dataset.annotations(record)
        yield from points.areas[np.unique(points.objects, return_index=True)[1]]
