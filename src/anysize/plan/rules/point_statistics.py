"""How the labelled points lie: the few measurements that the defaults follow from."""

from dataclasses import dataclass

import numpy as np

from anysize.data.dataset import Dataset
from anysize.formats.settings import DataSettings
from anysize.structures.keypoints import Keypoints

_MOST_IMAGES = 200
_MOST_OBJECTS = 20
"""Of each image."""


@dataclass(frozen=True)
class PointLayout:
    """Lengths are in working pixels."""

    span: float
    """The typical distance between an object's two furthest points; 0 where objects are single points."""
    large_span: float
    """Nine in ten objects span no more."""
    spacing: float
    """Nine in ten points are at least this far from the next of their heatmap; inf where each is alone."""
    turn: float
    """Nine in ten objects face within this many degrees of the usual way."""

    @classmethod
    def measure(cls, dataset: Dataset, data: DataSettings) -> "PointLayout":
        from scipy.spatial import KDTree

        records = dataset.splits["train"]
        objects: list[Keypoints] = []
        factors: list[float] = []
        gaps = [np.empty(0)]
        for record in records[:: -(-len(records) // _MOST_IMAGES)]:
            points = dataset.annotations(record)
            assert isinstance(points, Keypoints)
            points = points[points.present & (points.channels >= 0)]
            factor = float(np.sqrt(np.prod(data.working_size(record.size)) / np.prod(record.size)))
            for owner in np.unique(points.objects)[:_MOST_OBJECTS]:
                objects.append(points[points.objects == owner])
                factors.append(factor)
            for channel in np.unique(points.channels):
                own = points.positions[points.channels == channel]
                gaps.append(KDTree(own).query(own, k=[2])[0][:, 0] * factor)
        spans = np.array([_longest(points)[0] for points in objects]) * factors
        nearest = np.concatenate(gaps)
        span, large_span = np.quantile(spans[spans > 0] if spans.any() else [0.0], (0.5, 0.9)).tolist()
        return cls(
            span=span,
            large_span=large_span,
            spacing=float(np.quantile(nearest, 0.1, method="lower")) if len(nearest) else np.inf,
            turn=_turn([objects[index] for index in np.flatnonzero(spans)]),
        )


def _longest(points: Keypoints) -> tuple[float, int, int]:
    """The distance between an object's two furthest points, and their names in ascending order."""
    distances = np.linalg.norm(points.positions[:, None] - points.positions, axis=2)
    first, second = sorted(points.names[list(np.unravel_index(distances.argmax(), distances.shape))].tolist())
    return float(distances.max()), first, second


def _turn(objects: list[Keypoints]) -> float:
    """Objects face along the line between the two names that are most often the furthest apart."""
    if not objects:
        return 0.0
    pairs, counts = np.unique([_longest(points)[1:] for points in objects], axis=0, return_counts=True)
    first, second = pairs[counts.argmax()].tolist()
    places = (dict(zip(points.names.tolist(), points.positions @ [1, 1j], strict=True)) for points in objects)
    ways = np.exp(1j * np.angle([at[second] - at[first] for at in places if first in at and second in at]))
    return float(np.quantile(abs(np.angle(ways * ways.sum().conjugate(), deg=True)), 0.9))
