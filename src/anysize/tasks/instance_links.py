"""Linking predicted objects before they are written: through the slices of each time point, and then through time."""

import io
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from itertools import groupby, islice
from pathlib import Path
from tempfile import SpooledTemporaryFile, gettempdir
from typing import Any, NamedTuple, TypeVar

import numpy as np

from anysize.analysis.linking import FRAMES_AHEAD, PARENT_TRACK, WEAK_SHARE, Tracker, Volume
from anysize.analysis.linking.candidates import ROW, list_linkable, list_trackable, take_min_voxels
from anysize.analysis.linking.detections import unpack_mask
from anysize.geometry import Window
from anysize.io.atomic import report_write_errors
from anysize.methods.objects import InstancePrediction
from anysize.structures import Schema
from anysize.structures.objects import Objects
from anysize.structures.raster import Raster
from anysize.tasks.instance_result import InstanceResult

T = TypeVar("T")
_MAX_BYTES_IN_MEMORY = 1 << 22


class PendingPlane(NamedTuple):
    """A plane that is yet to be predicted."""

    frame: int
    predict: Callable[[], Any]
    retry: Callable[[Callable[[], Any]], Any]
    """Calls a function, and calls it again if memory runs out."""
    reopen: Callable[[], Raster]
    """Opens the image again. A slice's image is not kept while the other slices are predicted."""

    def collect(self, read: Callable[[Any], T]) -> T:
        """Predict the plane, and return what `read` makes of the prediction."""
        return self.retry(lambda: read(self.predict()))


def link_planes(
    planes: Iterable[PendingPlane], slices: int, tracker: Tracker | None, last_id: int = 0, folder: Path | None = None
) -> Iterator[InstanceResult]:
    """Yield each plane's result, with the id of each object's volume or track in `track_ids`.

    A time point has `slices` planes. Without a tracker, its ids follow `last_id` or those of the time point before.
    The tracker never gets ahead of the results. The masks of large volumes wait in unnamed files in `folder`.
    """
    remaining, waiting = groupby(planes, lambda plane: plane.frame), deque[_FlatTimePoint | _DeepTimePoint]()
    try:
        while True:
            for frame, group in islice(remaining, 1 + (FRAMES_AHEAD if tracker else 0) - len(waiting)):
                if slices == 1:
                    waiting.append(_FlatTimePoint(next(group)))
                else:
                    waiting.append(stack := _DeepTimePoint(frame, folder))
                    stack.predict(group, is_tracked=tracker is not None)
            if not waiting:
                return
            point, objects = waiting[0], waiting[0].objects
            if tracker is None:
                objects = replace(objects, track_ids=last_id + 1 + np.arange(len(objects)))
                last_id += len(objects)
            else:
                ahead = [later.objects for later in islice(waiting, 1, None)]
                objects = tracker.link(objects, point.frame, ahead, point.threshold)
            yield from point.list_results(objects)
            waiting.popleft().close()
    finally:
        for point in waiting:
            point.close()


def _mark_counted(candidates: Objects, linked: Objects) -> Objects:
    """Give the candidates the columns of `linked`, whose column `ROW` indexes them. The others get the id 0."""

    def spread(values: Any) -> np.ndarray:
        column = np.zeros(len(candidates), np.int64)
        column[linked.columns[ROW]] = values
        return column

    columns = {**candidates.columns, "counted": spread(1) > 0}
    if PARENT_TRACK in linked.columns:
        columns[PARENT_TRACK] = spread(linked.columns[PARENT_TRACK])
    return replace(candidates, track_ids=spread(linked.track_ids), columns=columns)


class _FlatTimePoint(ExitStack):
    """A time point with a single plane."""

    def __init__(self, plane: PendingPlane) -> None:
        super().__init__()
        self.frame = plane.frame
        plane.collect(self._collect)

    def _collect(self, prediction: InstancePrediction) -> None:
        self._image, self._schema = prediction.image, prediction.schema
        self._candidates, self.threshold = prediction.objects(), prediction.settings.score_threshold
        self.objects = list_trackable(prediction, self._candidates)

    def list_results(self, linked: Objects) -> Iterator[InstanceResult]:
        yield InstanceResult(linked, _mark_counted(self._candidates, linked), self._schema, self._image)


class _DeepTimePoint(ExitStack):
    """A time point with several slices."""

    def __init__(self, frame: int, folder: Path | None) -> None:
        super().__init__()
        self.frame = frame
        self._folder, self._openers = folder or Path(gettempdir()), list[Callable[[], Raster]]()
        file = SpooledTemporaryFile(_MAX_BYTES_IN_MEMORY, dir=str(self._folder))  # noqa: SIM115
        self._slices = _SpooledObjects(self.enter_context(file))

    def predict(self, planes: Iterable[PendingPlane], *, is_tracked: bool) -> None:
        def collect(prediction: InstancePrediction) -> tuple[Objects, float, float, Schema]:
            min_voxels = take_min_voxels(prediction)
            return (
                list_linkable(prediction, prediction.objects()),
                min_voxels,
                prediction.settings.score_threshold,
                prediction.schema,
            )

        for plane in planes:
            objects, min_voxels, self.threshold, self._schema = plane.collect(collect)
            with report_write_errors(self._folder):
                self._slices.append(objects)
            self._openers.append(plane.reopen)
        self._volume = Volume(self._slices)
        counted = self._volume.find_counted(self.threshold * (WEAK_SHARE if is_tracked else 1), min_voxels)
        objects = self._volume.project(counted) if is_tracked else self._volume.list_objects(counted)
        self.objects = replace(objects, columns={**objects.columns, ROW: counted})

    def list_results(self, linked: Objects) -> Iterator[InstanceResult]:
        everything = _mark_counted(self._volume.list_objects(np.arange(len(self._volume))), linked)
        for z, reopen in enumerate(self._openers):
            candidates = self._volume.read_slice(z, everything)
            yield InstanceResult(candidates[candidates.columns["counted"]], candidates, self._schema, reopen())


class _SpooledObjects(Sequence[Objects]):
    """Tables of masks with classes and scores, in a file."""

    def __init__(self, file: Any) -> None:
        self._file, self._offsets, self._counts = file, list[int](), list[int]()

    def append(self, objects: Objects) -> None:
        assert objects.scores is not None
        self._offsets.append(self._file.seek(0, io.SEEK_END))
        self._file.write(np.column_stack([objects.windows, objects.classes, objects.scores]).tobytes())
        self._counts.append(len(objects))
        self._file.writelines([np.packbits(cropped.mask).tobytes() for cropped in objects.patches()])

    def __len__(self) -> int:
        return len(self._offsets)

    def __getitem__(self, index: Any) -> Any:
        self._file.seek(self._offsets[index])
        table = np.frombuffer(self._file.read(self._counts[index] * 6 * 8), np.float64).reshape(-1, 6)
        windows = map(Window._make, table[:, :4].astype(np.int64).tolist())
        masks = (unpack_mask(window, self._file.read((window.area + 7) // 8)) for window in windows)
        return Objects.of(masks, table[:, 4], scores=table[:, 5])
