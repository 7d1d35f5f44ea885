"""Joining single points into objects, where their file does not say which of them belong together."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from anysize.data.annotation_geometry import list_corners
from anysize.data.selection import LabelledImage
from anysize.findings import format_option
from anysize.formats.annotations import UNNAMED, Annotation, Category, FindingLog

_NEARLY_ALL = 0.9
_MAX_SLIPS = 0.05
"""Up to this share of the images may have a name twice, and that is still taken as a mistake in labelling."""
_BOX_MARGIN = 0.1
_MIN_SHAPES, _MIN_IMAGES, _MIN_LANDMARKS = 3, 5, 4
_SAME_ARRANGEMENT = 0.9

_Images = Mapping[LabelledImage, list[Annotation]]
"""The annotations of each image. The lists are changed in place."""


def group_points(images: _Images, label_rules: int, log: FindingLog) -> None:
    """Group by the first evidence that holds for the whole set: order, enclosing shapes, or names."""
    if label_rules == 1:
        _group_by_image(images, 0, log)
        return
    _number_ordered_points(images, log)
    names = {entry.point_names for annotations in images.values() for entry in _list_single(annotations)}
    if len(names) < 2 or _group_by_region(images, log) or _group_by_image(images, _MAX_SLIPS, log):
        return
    if not _group_by_cycle(images, names, log):
        log.add("note", "Nothing says which points belong together, so each point counts as an object.")


def _list_single(annotations: Sequence[Annotation]) -> list[Annotation]:
    return [entry for entry in annotations if entry.is_ungrouped]


def _stack(points: Sequence[Annotation]) -> np.ndarray:
    return np.concatenate([point.points for point in points if point.points is not None])


def _substitute(annotations: list[Annotation], old: Sequence[Annotation], new: Sequence[Annotation]) -> None:
    removed = set(old)
    annotations[:] = [*(entry for entry in annotations if entry not in removed), *new]


def _join(points: Sequence[Annotation], owner: Annotation, image: LabelledImage, log: FindingLog) -> Annotation:
    """Return `owner` with these points. A name that occurs twice is unlabelled, since either point may be wrong."""
    names = [point.point_names[0] for point in points]
    counts = Counter(names)
    rows = _stack(points)[[names.index(name) for name in counts]]
    is_repeated = np.array([number > 1 for number in counts.values()])
    rows[is_repeated] = 0
    message = "Keypoints that one object has twice are taken as unlabelled: <n>."
    log.add("warning", message, image.path, int(is_repeated.sum()))
    return replace(owner, point_names=tuple(counts), points=rows)


def _number_ordered_points(images: _Images, log: FindingLog) -> None:
    """Points of one name that always come in the same number are the keypoints 1, 2, ... of an object."""
    runs: dict[str, dict[tuple[LabelledImage, int | None], list[Annotation]]] = defaultdict(lambda: defaultdict(list))
    for image, annotations in images.items():
        for point in _list_single(annotations):
            runs[point.point_names[0]][image, point.shape_number].append(point)
    for name, by_shape in runs.items():
        ((length, frequency),) = Counter(map(len, by_shape.values())).most_common(1)
        if length < 2 or frequency < max(_NEARLY_ALL * len(by_shape), _MIN_SHAPES):
            continue
        were_drawn_together = all(number is not None for _, number in by_shape)
        complete = [_stack(points) for points in by_shape.values() if len(points) == length]
        if not were_drawn_together and (len(runs) > 1 or not _are_landmarks(np.array(complete))):
            continue
        names = tuple(f"{name}_{number}" if len(runs) > 1 else str(number) for number in range(1, length + 1))
        category = UNNAMED if name == "point" else Category(name)
        for (image, _), points in by_shape.items():
            rows = _stack(points)
            if len(rows) != length:
                message = f"Objects that do not have {length} '{name}' points are taken as unlabelled: <n>."
                log.add("warning", message, image.path)
                rows = np.zeros((length, 3))
            _substitute(images[image], points, [Annotation(category, point_names=names, points=rows)])
        option = format_option("data.keypoints", "=".join(names))
        message = f"The points '{name}' come {length} at a time, so they are the keypoints of one object, in order."
        log.add("note", f"{message} If their order means nothing, add {option}.")


def _are_landmarks(points: np.ndarray) -> bool:
    """Whether (images, K, 3) points have one arrangement, apart from position, size, rotation and mirroring."""
    steps = np.diff(points, axis=1)
    is_in_raster_order = (np.where(steps[:, :, 1] == 0, steps[:, :, 0], steps[:, :, 1]) >= 0).all()
    if len(points) < _MIN_IMAGES or points.shape[1] < _MIN_LANDMARKS or is_in_raster_order:
        return False
    shapes = points[:, :, 0] + 1j * points[:, :, 1]
    shapes -= shapes.mean(axis=1, keepdims=True)
    shapes /= np.linalg.norm(shapes, axis=1, keepdims=True).clip(1e-9)
    others = np.roll(shapes, 1, axis=0)
    similarity = np.maximum(np.abs((shapes * others.conj()).sum(axis=1)), np.abs((shapes * others).sum(axis=1)))
    return bool(np.median(similarity) > _SAME_ARRANGEMENT)


def _assign_to_regions(annotations: Sequence[Annotation]) -> tuple[dict[Annotation, list[Annotation]], int]:
    """Return the points in each box or outline, and how many of them could belong to another one too."""
    regions, boxes = [], []
    for entry in annotations:
        if entry.points is None and not entry.is_line and not entry.crowd:
            rings = list_corners(entry) if entry.box is None else [entry.box]
            if rings and len(corners := np.concatenate(rings)):
                regions.append(entry)
                boxes.append([corners.min(axis=0), corners.max(axis=0)])
    members: dict[Annotation, list[Annotation]] = defaultdict(list)
    if not regions:
        return members, 0
    centres, radii = np.mean(boxes, axis=1), (np.ptp(boxes, axis=1) / 2).clip(1)
    candidates = {}
    for point in _list_single(annotations):
        distances = (np.abs(_stack([point])[0, :2] - centres) / radii).max(axis=1)
        near = np.flatnonzero(distances <= (1 if distances.min() <= 1 else 1 + 2 * _BOX_MARGIN))
        candidates[point] = [regions[number] for number in near[np.argsort(distances[near])]]
    doubtful, chosen, taken = 0, {}, set()
    # Points in a single region come first, so that their names are taken when the others choose.
    for point in sorted(filter(candidates.__getitem__, candidates), key=lambda point: len(candidates[point])):
        free = [region for region in candidates[point] if (region, point.point_names) not in taken]
        doubtful += len(free) > 1
        chosen[point] = (free or candidates[point])[0]
        taken.add((chosen[point], point.point_names))
    for point in filter(chosen.__contains__, candidates):
        members[chosen[point]].append(point)
    return members, doubtful


def _group_by_region(images: _Images, log: FindingLog) -> bool:
    assigned = {image: _assign_to_regions(annotations) for image, annotations in images.items()}
    groups = [points for members, _ in assigned.values() for points in members.values()]
    total = sum(len(_list_single(annotations)) for annotations in images.values())
    if sum(map(len, groups)) < _NEARLY_ALL * total or not _are_objects(groups, _MAX_SLIPS):
        return False
    log.add("note", "Points without a group are the keypoints of the box or outline that they lie in.")
    categories = {region.category for members, _ in assigned.values() for region in members}
    for image, (members, doubtful) in assigned.items():
        joined = [_join(points, region, image, log) for region, points in members.items()]
        _substitute(images[image], [*members, *(point for points in members.values() for point in points)], joined)
        log.add("note", "Points that lie in several objects are given to the nearest: <n>.", image.path, doubtful)
        for point in _list_single(images[image]):
            log.add("note", "Points that lie in no box or outline count as objects: <n>.", image.path)
            if len(categories) == 1:
                (point.category,) = categories
    return True


def _count_repeated_names(points: Sequence[Annotation]) -> int:
    return sum(number > 1 for number in Counter(point.point_names for point in points).values())


def _are_objects(groups: Sequence[Sequence[Annotation]], max_slips: float) -> bool:
    """Whether some groups have several points, and hardly any of those has a name twice."""
    several = [points for points in groups if len(points) > 1]
    return bool(several) and sum(map(bool, map(_count_repeated_names, several))) <= max_slips * len(several)


def _group_by_image(images: _Images, max_slips: float, log: FindingLog) -> bool:
    single = {image: _list_single(annotations) for image, annotations in images.items()}
    if not _are_objects(list(single.values()), max_slips):
        return False
    log.add("note", "Each name of a point occurs once in an image, so the points of an image are taken as one object.")
    for image, points in single.items():
        if 2 * _count_repeated_names(points) > len({point.point_names for point in points}):
            log.add("note", "Images with most names twice, where each point counts as an object: <n>.", image.path)
        elif points:
            _substitute(images[image], points, [_join(points, Annotation(UNNAMED), image, log)])
    return True


def _group_by_cycle(images: _Images, names: set[tuple[str, ...]], log: FindingLog) -> bool:
    """Group points that were placed object by object, as in nose, tail, nose, tail."""
    runs: dict[LabelledImage, list[list[Annotation]]] = defaultdict(list)
    for image, annotations in images.items():
        for point in _list_single(annotations):
            if not runs[image] or any(point.point_names == other.point_names for other in runs[image][-1]):
                runs[image].append([])
            runs[image][-1].append(point)
    are_complete = [len(run) == len(names) for found in runs.values() if len(found) > 1 for run in found]
    if len(are_complete) < _MIN_IMAGES or np.mean(are_complete) < _NEARLY_ALL:
        return False
    log.add("note", "The names of the points repeat in turn, so each round of them is taken as one object.")
    for image, found in runs.items():
        joined = [_join(run, Annotation(UNNAMED), image, log) for run in found]
        _substitute(images[image], _list_single(images[image]), joined)
    return True
