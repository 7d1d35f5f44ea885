"""Listing the connected regions of the training masks, so that crops can be placed on each of them in turn."""

from collections import defaultdict

import numpy as np
from numpy.random import Generator

from anysize.data.crop_schedule import Place
from anysize.data.dataset import Dataset, Record
from anysize.data.lost_files import LostFiles
from anysize.io.views import load_if_small
from anysize.structures.raster import Raster
from anysize.structures.traits import TASK_TRAITS
from anysize.tiling.regions import Regions

MAX_MASKS, MAX_PIXELS, MAX_REGIONS = 5000, 2e9, 100_000
"""The search ends at any of these, which bounds its time and memory."""
_POINTS_PER_BLOCK = 16


def list_regions(dataset: Dataset, lost: LostFiles, seed: int) -> dict[int, list[Place]]:
    """Return the regions of each class but the background.

    Each object or keypoint is a region. In a mask that is beyond the limits, a class counts as one region.
    """
    records, background = dataset.splits["train"], dataset.schema.background
    rng = np.random.default_rng([seed, 5])
    regions: dict[int, list[Place]] = defaultdict(list)
    masks = pixels = 0
    for record in (records[index] for index in rng.permutation(len(records))):
        known = {label: points for label, points in record.class_locations.items() if label != background}
        if not any(map(len, known.values())):
            continue
        found: list[tuple[int, np.ndarray]] | None = None
        room = MAX_REGIONS - sum(map(len, regions.values()))
        if not TASK_TRAITS[dataset.task].class_masks:
            found = [(label, point[None, ::-1] + 0.5) for label, points in known.items() for point in points]
        elif masks < MAX_MASKS and pixels < MAX_PIXELS and room > 0:
            masks, pixels = masks + 1, pixels + record.region.area
            with lost.skip_if_unreadable(record):
                found = _find_regions(load_if_small(dataset.annotations(record)), record, background, rng, room)
        if found is None:
            found = [(label, points[:, ::-1] + 0.5) for label, points in known.items() if len(points)]
        for label, points in found:
            regions[label].append(Place(record, points))
    return dict(regions)


def _find_regions(
    mask: Raster, record: Record, background: int | None, rng: Generator, limit: int
) -> list[tuple[int, np.ndarray]] | None:
    """Return the class and some points (x, y) of each region, or None if there are more than `limit` regions."""
    regions = Regions(mask, background, record.region)
    if regions.count > limit:
        return None
    parts: dict[tuple[int, int], list[np.ndarray]] = defaultdict(list)
    for block in regions.blocks():
        pixels = np.flatnonzero(block.labels)
        owners = block.labels.ravel()[pixels] - 1
        areas = np.bincount(owners, minlength=len(block.ids))[:, None]
        ranks = areas.cumsum()[:, None] - areas + rng.integers(areas, size=(len(areas), _POINTS_PER_BLOCK))
        rows, columns = np.divmod(pixels[np.argsort(owners, kind="stable")][ranks], block.window.width)
        points = np.stack([columns + block.window.left, rows + block.window.top], axis=2) + 0.5
        for number, label, some in zip(block.ids.tolist(), block.classes.tolist(), points, strict=True):
            parts[number, label].append(some)
    return [(label, np.concatenate(points)) for (_, label), points in parts.items()]
