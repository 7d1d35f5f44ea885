"""Peaks as COCO's categories and annotations."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from anysize.methods.peaks import Peaks
from anysize.structures import Schema
from anysize.structures.keypoints import VISIBLE
from anysize.structures.point_names import PointCategory, PointNames

DECIMALS = 3


def categories(schema: Schema) -> list[dict[str, Any]]:
    """The data's own. Merged keypoints cannot be told apart, so each is called by the name of their heatmap."""
    assert schema.keypoints is not None
    merged = zip(schema.keypoints.channels, schema.names, strict=True)
    called = {name: joined for channel, joined in merged for name in channel}
    return [
        {
            "id": category.id,
            "name": category.name,
            "keypoints": [called.get(name, name) for name in category.keypoints],
            "skeleton": [[first + 1, second + 1] for first, second in category.skeleton],
        }
        for category in schema.keypoints.categories
    ]


def annotations(peaks: Peaks, names: PointNames, *, one_object: bool) -> Iterator[dict[str, Any]]:
    """One for all the peaks, of the category that explains most of them; or else one for each peak."""
    channel_of = dict(zip(names.names, names.channel_of().tolist(), strict=True))

    def filled(category: PointCategory, indices: list[int]) -> dict[int, int]:
        """The peak in each slot that gets one."""
        waiting: dict[int, list[int]] = {}
        for index in indices:
            waiting.setdefault(int(peaks.channels[index]), []).append(index)
        queues = (waiting.get(channel_of[name]) for name in category.keypoints)
        return {slot: queue.pop(0) for slot, queue in enumerate(queues) if queue}

    def annotation(indices: list[int]) -> dict[str, Any]:
        options = ((category, filled(category, indices)) for category in names.categories)
        category, slots = max(options, key=lambda option: peaks.scores[list(option[1].values())].sum())
        own = peaks[np.array(list(slots.values()))]
        positions = (own.positions - 0.5).round(DECIMALS)
        triples = [[0.0, 0.0, 0] for _ in category.keypoints]
        for slot, position in zip(slots, positions.tolist(), strict=True):
            triples[slot] = [*position, VISIBLE]
        sides = np.ptp(positions, axis=0).round(DECIMALS)
        return {
            "category_id": category.id,
            "keypoints": [number for triple in triples for number in triple],
            "num_keypoints": len(own),
            "score": round(float(own.scores.mean()), 6),
            "bbox": [*positions.min(axis=0).tolist(), *sides.tolist()],
            "area": round(float(sides.prod()), DECIMALS),
            "iscrowd": 0,
        }

    if not one_object:
        yield from (annotation([index]) for index in range(len(peaks)))
    elif len(peaks):
        yield annotation(list(range(len(peaks))))
