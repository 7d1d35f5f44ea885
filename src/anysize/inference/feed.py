"""The planes of a job's inputs in order, each with its prediction, linked where the writer asks for that."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple

from anysize.errors import InputError
from anysize.geometry import Size
from anysize.inference.batching import Predict, predict_in_turn, read_ahead
from anysize.inference.inputs import PlaneReader
from anysize.inference.jobs import FileJob
from anysize.inference.predictor import Predictor
from anysize.io.source import ImageRef
from anysize.io.video import DamagedFrameError
from anysize.structures.raster import Raster
from anysize.tasks.instance import InstanceWriter
from anysize.tasks.instance_links import PendingPlane
from anysize.tasks.output_files import OutputFiles, SeriesState
from anysize.tasks.writer import Writer


class OpenedPlane(NamedTuple):
    """A plane of an input, or the error that opening it caused."""

    job: FileJob
    ref: ImageRef
    size: Size = (0, 0)
    error: InputError | None = None


class PlaneFeed:
    """Gives the planes of `jobs`, which must be asked for in order. `predict` replaces the predictor's method."""

    def __init__(
        self, predictor: Predictor, jobs: Sequence[FileJob], predict: Callable[[Raster, ImageRef], Any] | None = None
    ) -> None:
        self._predictor = predictor
        self._abandoned: set[str] = set()
        self._opened = read_ahead(self._open_planes(jobs))
        if predict is None:
            items = predict_in_turn(predictor, self._opened, batched=any(job.is_batched for job in jobs))
        else:
            items = (
                (plane, None if image is None else partial(predict, image, plane.ref)) for plane, image in self._opened
            )
        self._groups = groupby(items, lambda item: _get_series_key(item[0].job, item[0].ref))
        self._key: object = None
        self._state = SeriesState()
        self._linked: Iterator[tuple[OpenedPlane, Predict | None]] | None = None

    def close(self) -> None:
        self._opened.close()

    def abandon(self, job: FileJob) -> None:
        """Open no more planes of a job that has failed."""
        self._abandoned.add(job.name)

    def get_state(self, job: FileJob, first: ImageRef) -> SeriesState:
        """Return the state of the series or the sequence to which a job's next plane belongs."""
        if (key := _get_series_key(job, first)) != self._key:
            self._key, self._linked = key, None
            self._state = SeriesState(job.checkpoint.state if job.checkpoint else None)
        return self._state

    def take(self, job: FileJob, writer: Writer, files: OutputFiles) -> tuple[OpenedPlane, Predict | None]:
        """Return the job's next plane, and its prediction unless it has an error."""
        if self._linked is None:
            self._linked = self._link(next(group for key, group in self._groups if key == self._key), writer, files)
        for plane, predict in self._linked:
            if plane.job is job:
                return plane, predict
        cause = "an earlier frame of its sequence failed while it was being tracked"
        raise InputError(cause, "Mend or remove that frame, and add --resume.", job.source.path)

    def _link(
        self, items: Iterator[tuple[OpenedPlane, Predict | None]], writer: Writer, files: OutputFiles
    ) -> Iterator[tuple[OpenedPlane, Predict | None]]:
        """Link the objects of a series, which may predict several planes before it returns the first."""
        if not (isinstance(writer, InstanceWriter) and writer.is_linking(files.series)):
            yield from items
            return
        waiting: deque[OpenedPlane] = deque()
        reader: dict[str, PlaneReader] = {}

        def reopen(plane: OpenedPlane) -> Raster:
            if plane.job.name not in reader:
                reader.clear()
                reader[plane.job.name] = PlaneReader(plane.job.source.refs, self._predictor)
            return reader[plane.job.name].open(plane.ref)

        def list_pending() -> Iterator[PendingPlane]:
            for plane, predict in items:
                waiting.append(plane)
                if predict is not None:
                    position = plane.job.source.series[0].position
                    frame = plane.ref.t or 0 if position is None else position
                    yield PendingPlane(frame, predict, self._predictor.call_with_retries, partial(reopen, plane))

        for result in writer.link(list_pending(), files):
            while (plane := waiting.popleft()).error is not None:
                yield plane, None
            yield plane, partial(_keep, result)
        yield from ((plane, None) for plane in waiting)

    def _open_planes(self, jobs: Sequence[FileJob]) -> Iterator[tuple[OpenedPlane, Raster | None]]:
        for job in jobs:
            source, reader = job.source, None
            for ref in source.refs[job.first_plane :]:
                if job.name in self._abandoned:
                    break
                try:
                    if reader is None:
                        # The digest is taken first, so that an input which changes meanwhile does not count as done.
                        _, reader = source.digest, PlaneReader(source.refs, self._predictor)
                    image = reader.open(ref)
                except InputError as error:
                    # The traceback would keep the locals of its frames alive for as long as the error waits.
                    yield OpenedPlane(job, ref, error=error.with_traceback(None)), None
                    if not isinstance(error, DamagedFrameError):
                        break
                else:
                    yield OpenedPlane(job, ref, image.size), image
                    del image


def _keep(result: Any) -> Any:
    return result


def _get_series_key(job: FileJob, ref: ImageRef) -> tuple[str, int]:
    return job.source.sequence or job.name, ref.series
