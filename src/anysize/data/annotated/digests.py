"""Digests of an image's objects or points that do not depend on their file's format, order or ids."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from anysize.data.annotated.images import Seen
from anysize.data.annotated.readings import PointReading, Reading
from anysize.data.digests import cached_digests, short_digest
from anysize.io.scan_cache import content_of
from anysize.structures.keypoints import Keypoints


def annotation_digests(images: Sequence[Seen], reading: Reading) -> list[str]:
    if isinstance(reading, PointReading):
        return [_points_digest(reading.annotations(image)) for image in images]
    return cached_digests(images, _object_sources, _objects_digest, "", "Identifying labels")


def _points_digest(points: Keypoints) -> str:
    objects: dict[int, list[tuple[float, ...]]] = {}
    rows = np.column_stack([points.names, points.visibility, np.nan_to_num(points.positions).round(2) + 0.0])
    for number, row in zip(points.objects.tolist(), rows.tolist(), strict=True):
        objects.setdefault(number, []).append(tuple(row))
    return short_digest(sorted(map(sorted, objects.values())))


def _object_sources(image: Seen) -> list[Path | bytes]:
    objects = [(solid.mark.category.name, solid.mark.crowd, solid.shape) for solid in image.solids]
    return [content_of((objects, image.record.size))]


def _objects_digest(image: Seen) -> str:
    objects = []
    for solid in image.solids:
        runs = np.array(solid.shape.spans(image.record.size), np.int64)
        objects.append((solid.mark.category.name, bool(solid.mark.crowd), hashlib.sha256(runs.tobytes()).hexdigest()))
    return short_digest(sorted(objects))
