"""Rules for grouping keypoints into objects: when it is done, and the scale that keeps a video fast."""

import math
from collections import Counter

import numpy as np

from anysize.data.dataset import Dataset
from anysize.plan.rules.base import Choice, ComputeBudget
from anysize.structures.keypoints import Keypoints

_FAST_FRAME_SIDE = 384
"""Two cores predict frames of about this size at a video's speed."""
_MIN_FAST_SPAN = 36
_SCALE_STEP = 1 / 16


def find_unique_categories(dataset: Dataset) -> tuple[str, ...] | None:
    """Return the categories that no image has twice, or None if the points should not be grouped.

    They are grouped if some images have several objects of one kind, and those objects mostly have several points.
    An object has at most one point in each heatmap, so merged or repeated names are not grouped.
    """
    names = dataset.schema.keypoints
    assert names is not None
    if names.one_object or any(len(channel) > 1 for channel in names.channels):
        return None
    kinds = names.list_kinds()
    kind_of = {channel: kind for kind, (channels, _) in enumerate(kinds) for channel in channels}
    repeated, objects_with_several, objects = set[int](), Counter[int](), Counter[int]()
    for record in (record for records in dataset.splits.values() for record in records):
        points = dataset.annotations(record)
        assert isinstance(points, Keypoints)
        points = points[points.present & (points.channels >= 0)]
        if len(np.unique(points.objects * len(names.channels) + points.channels)) < len(points):
            return None
        _, firsts, counts = np.unique(points.objects, return_index=True, return_counts=True)
        found = [kind_of[channel] for channel in points.channels[firsts].tolist()]
        repeated.update(kind for kind, number in Counter(found).items() if number > 1)
        objects.update(found)
        objects_with_several.update(kind for kind, number in zip(found, counts, strict=True) if number > 1)
    if not any(2 * objects_with_several[kind] > objects[kind] for kind in repeated):
        return None
    in_use = zip(names.categories, names.count_per_channel(), strict=True)
    return tuple(entry.name for entry, counts in in_use if counts.any() and kind_of[counts.argmax()] not in repeated)


def choose_video_scale(dataset: Dataset, budget: ComputeBudget, span: float) -> Choice | None:
    """Shrink the large frames of a video for a CPU, since a model that was trained on some will be run on all."""
    records = dataset.splits["train"]
    if budget.on_gpu or any(record.ref.t is None for record in records):
        return None
    side = float(np.median([math.sqrt(math.prod(record.rescaled_size)) for record in records]))
    scale = _SCALE_STEP * math.ceil(max(_FAST_FRAME_SIDE / side, _MIN_FAST_SPAN / max(span, 1)) / _SCALE_STEP)
    if scale > 0.75:
        return None
    reason = f"A CPU then predicts the video {scale**-2:.0f} times as fast, and objects still span {span * scale:.0f}"
    return Choice(scale, f"{reason} pixels. --set data.scale=1 is more precise.")
