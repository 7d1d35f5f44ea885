"""The prediction for a stack, in memory."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from anysize.analysis.linking import Doubt, Tracker
from anysize.errors import InputError
from anysize.formats.id_masks import choose_id_dtype
from anysize.geometry import nearest_indices
from anysize.structures.raster import Spacing
from anysize.structures.traits import INSTANCE, KEYPOINTS
from anysize.tasks import Task
from anysize.tasks.instance_links import PendingPlane, link_planes
from anysize.tasks.instance_result import InstanceResult
from anysize.tasks.object_table import ObjectTable, VolumeTable
from anysize.tasks.result import MeasuredResult, Result
from anysize.tasks.track_table import DOUBT_COLUMNS, join_doubts, list_track_columns

if TYPE_CHECKING:
    from pandas import DataFrame

_COLUMN_OF_AXIS = {"T": "frame", "Z": "z"}
_PLANES_IN_PICTURE = 4


def collect_planes(
    task: Task, planes: Iterable[PendingPlane], slices: int, tracker: Tracker | None, *, scores: bool
) -> Iterator[Any]:
    """Yield the result of each plane, with objects linked through each time point's `slices`, and by a tracker."""
    if task.name == INSTANCE.name and (slices > 1 or tracker is not None):
        yield from link_planes(planes, slices, tracker)
        return
    if tracker is not None and (task.name != KEYPOINTS.name or slices > 1):
        cause = (
            "a semantic model has no objects" if task.name != KEYPOINTS.name else "keypoints are not joined across Z"
        )
        raise InputError(f"nothing can be tracked, because {cause}", "Leave out track=True.")
    for plane in planes:
        result = plane.collect(partial(task.collect, scores=scores))
        yield result if tracker is None else result.with_tracks(tracker.link(result.objects, plane.frame))


@dataclass(frozen=True, eq=False, repr=False)
class StackResult(Result):
    """A result for each plane of a stack. `result[t]` or `result[t, z]` is what a single image gives.

    Its arrays start with the stack's axes, time before depth, and continue with those of one plane's array.
    """

    planes: np.ndarray
    """The planes' results, as an array of objects with one axis for each letter of `axes`."""
    axes: str
    """`T`, `Z` or `TZ`."""
    spacing: Spacing | None
    """The pixel size `x` and `y`, the slice step `z` and the frame interval `t`, each with a `value` and a `unit`."""
    _doubts: Sequence[Sequence[Doubt]] = ()
    """Those of each time point, if it was tracked."""

    def __repr__(self) -> str:
        lengths = ", ".join(f"{axis}={length}" for axis, length in zip(self.axes, self.planes.shape, strict=True))
        return f"StackResult({lengths})"

    def __len__(self) -> int:
        return len(self.planes)

    def __iter__(self) -> Iterator[Any]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int | slice | tuple[int | slice, ...]) -> Any:
        planes = self.planes[index]
        if not isinstance(planes, np.ndarray):
            return planes
        indices = index if isinstance(index, tuple) else (index,)
        dropped = [axis for axis, part in zip(self.axes, indices, strict=False) if not isinstance(part, slice)]
        return StackResult(planes, "".join(axis for axis in self.axes if axis not in dropped), self.spacing)

    @cached_property
    def labels(self) -> np.ndarray:
        """(..., H, W): a semantic model's labels, or an instance model's `ids`."""
        if isinstance(self.planes.flat[0], InstanceResult):
            return self.ids
        return self._stack(lambda plane: plane.labels)

    @cached_property
    def ids(self) -> np.ndarray:
        """(..., H, W) object ids, or 0 for none. An object keeps its id through Z, and a track through T."""
        if not isinstance(first := self.planes.flat[0], InstanceResult):
            raise AttributeError(first._explain_missing("ids"))
        if first.objects.track_ids is not None:
            return self._stack(lambda plane: plane.ids)
        counts = [len(plane.objects) for plane in self.planes.flat]
        ids = self._stack(lambda plane: plane.ids).astype(choose_id_dtype(sum(counts)), copy=False)
        offset = 0
        for index, count in zip(np.ndindex(self.planes.shape), counts, strict=True):
            ids[index][ids[index] > 0] += offset
            offset += count
        return ids

    def table(self) -> "DataFrame":
        """Return the rows of `objects.csv` as a pandas DataFrame. The objects of a z-stack are measured in 3D."""
        from pandas import concat

        parts, offset = [], 0
        for position, plane, table in self._measure():
            rows = table.to_frame().assign(**position)
            if not (isinstance(plane, InstanceResult) and plane.objects.track_ids is not None):
                rows["id"], offset = rows["id"] + offset, offset + len(rows)
            parts.append(rows)
        return concat(parts, ignore_index=True)

    def summary(self) -> "DataFrame":
        """Return the rows of `summary.csv` as a pandas DataFrame: one for each plane, or each volume of objects."""
        from pandas import DataFrame

        return DataFrame([position | table.summarise() for position, _, table in self._measure()])

    def _measure(self) -> Iterator[tuple[dict[str, int], Any, ObjectTable]]:
        """Yield the position, the first result and the table of each plane, or of each volume of objects."""
        first = self.planes.flat[0]
        if not isinstance(first, MeasuredResult):
            raise AttributeError(first._explain_missing("table"))
        is_volume = isinstance(first, InstanceResult) and "Z" in self.axes
        for index in np.ndindex(self.planes.shape[:-1] if is_volume else self.planes.shape):
            position = {_COLUMN_OF_AXIS[axis]: place for axis, place in zip(self.axes, index, strict=False)}
            if is_volume:
                volume = VolumeTable(self.planes.flat[0].schema)
                for z, plane in enumerate(self.planes[index]):
                    volume.add(
                        plane.objects, plane.objects.track_ids, plane._image, z, list_track_columns(plane.objects)
                    )
                yield position, plane, volume.finish()
            else:
                plane = self.planes.item(index)
                table = plane._measure()
                if isinstance(plane, InstanceResult):
                    table.given |= list_track_columns(plane.objects)
                yield position, plane, table

    def doubts(self) -> "DataFrame":
        """Return the rows of `track_doubts.csv` as a pandas DataFrame."""
        from pandas import DataFrame

        rows = join_doubts(("", frame, doubts) for frame, doubts in enumerate(self._doubts))
        return DataFrame([row[1:] for row in rows], columns=DOUBT_COLUMNS).sort_values("frame", ignore_index=True)

    def overlay(self) -> np.ndarray:
        """Return the predictions drawn over the planes, as (..., H, W, 3) uint8 RGB."""
        return self._stack(lambda plane: plane.overlay())

    def _draw(self, longest: int) -> np.ndarray:
        """Return a few evenly spaced planes side by side."""
        count = min(self.planes.size, _PLANES_IN_PICTURE)
        pictures = [
            self.planes.flat[index]._draw(longest // count) for index in nearest_indices(self.planes.size, count)
        ]
        height = max(map(len, pictures))
        return np.hstack([np.pad(picture, ((0, height - len(picture)), (0, 0), (0, 0))) for picture in pictures])

    def _explain_missing(self, name: str) -> str | None:
        if name == "planes":
            return None  # It is missing only while the result is being copied.
        first = self.planes.flat[0]
        if name in dir(first):
            return f"'{name}' belongs to the result of one plane. Use result[{', '.join(self.axes.lower())}].{name}."
        return first._explain_missing(name)

    def _stack(self, get_array: Callable[[Any], np.ndarray]) -> np.ndarray:
        stacked = np.stack([get_array(plane) for plane in self.planes.flat])
        return stacked.reshape(*self.planes.shape, *stacked.shape[1:])
