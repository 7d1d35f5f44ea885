"""Keeping the planes of a stack together. Images are given and returned as indices."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from anysize.data.dataset import Record
from anysize.data.groups.names import group_by
from anysize.data.statistics import ImageStatistics, MeasuredImage

_BUFFER_SHARE, _MAX_BUFFER = 0.05, 25
"""Planes that are within this share of their stack's length, or else this many planes, nearly repeat each other."""


@dataclass(frozen=True)
class _Representative:
    record: Record
    statistics: ImageStatistics


def group_planes(images: Sequence[MeasuredImage]) -> list[list[int]]:
    """Return the planes of each file, by position, time and depth. A plain image is a list of one."""

    def order(index: int) -> tuple[int, int, int]:
        ref = images[index].record.ref
        return ref.series, ref.t or 0, ref.z or 0

    return [sorted(planes, key=order) for planes in group_by(image.record.file_name for image in images).values()]


def is_uniform(image: MeasuredImage) -> bool:
    return image.statistics.thumbnail is not None and not image.statistics.thumbnail.any()


def pick_representative(images: Sequence[MeasuredImage], planes: Sequence[int]) -> MeasuredImage:
    """Return the plane that stands for a file, under the file's name: the middle one of those with the most classes."""
    if len(planes) == 1 and images[planes[0]].record.name == images[planes[0]].record.file_name:
        return images[planes[0]]
    most = max(len(images[index].record.class_locations) for index in planes)
    fullest = [images[index] for index in planes if len(images[index].record.class_locations) == most]
    image = fullest[len(fullest) // 2]
    return _Representative(replace(image.record, name=image.record.file_name), image.statistics)


def cut_stack(images: Sequence[MeasuredImage], planes: Sequence[int]) -> tuple[list[list[int]], list[tuple[int, int]]]:
    """Cut one file's planes along its outermost axis, into positions, time points or slices.

    Also return the pairs of planes that are too close along that axis to be in different splits.
    """
    refs = [images[index].record.ref for index in planes]
    if len({ref.series for ref in refs}) > 1:
        return list(group_by((ref.series for ref in refs), planes).values()), []
    has_times = len({ref.t for ref in refs}) > 1
    steps = group_by(((ref.t if has_times else ref.z) or 0 for ref in refs), planes)
    radius = min(max(int(_BUFFER_SHARE * (max(steps) - min(steps) + 1)), 1), _MAX_BUFFER)
    close = [
        (steps[place][0], steps[place + offset][0])
        for place in steps
        for offset in range(1, radius + 1)
        if place + offset in steps
    ]
    return [steps[place] for place in sorted(steps)], close
