"""Predicting one input plane by plane, into its part of the staging folder."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, pairwise
from pathlib import Path

from anysize.errors import InputError
from anysize.inference.batching import Predict
from anysize.inference.checkpoints import PLANES_BETWEEN_CHECKPOINTS, Checkpoint, encode_checkpoint, save_checkpoint
from anysize.inference.feed import PlaneFeed
from anysize.inference.inputs import group_by_series
from anysize.inference.jobs import FileJob, FileResult
from anysize.inference.memory import MemoryLimitTooLowError
from anysize.inference.predictor import Predictor
from anysize.io.atomic import report_write_errors
from anysize.io.output_record import (
    FRAMES_ENDING,
    MAX_COMPARED_PIXELS,
    OutputFile,
    PredictedPlane,
    Role,
    output_digest,
    pixel_digest,
)
from anysize.io.signature import sign
from anysize.io.source import ImageRef
from anysize.io.spools import SPOOL_ENDING
from anysize.io.video import DamagedFrameError, VideoSource
from anysize.io.video_index import VideoIndex
from anysize.progress import bar, portion, say
from anysize.tasks.output_files import OutputFiles
from anysize.tasks.writer import Lines, Writer, write_csv

_LINES, _PLANES = "lines", "planes"
_MAX_STRETCHES_NAMED = 10


def predict_one(predictor: Predictor, writer: Writer, job: FileJob, feed: PlaneFeed) -> FileResult:
    """Write one input's files, and its lines of the tables, to the staging folder. `feed` gives its planes."""
    source = job.source
    try:
        if source.error is not None:
            raise source.error
        with report_write_errors(job.stem):
            job.stem.parent.mkdir(exist_ok=True)
        staged, all_series = [], group_by_series(source.refs)
        for index, refs in enumerate(all_series):
            with portion(index, len(all_series)):
                staged += _predict_series(predictor, writer, job, feed, index, refs)
        return FileResult(job, staged, source.digest)
    except InputError as error:
        feed.abandon(job)
        path = Path(error.path or source.path)
        is_unwritable = isinstance(error.__cause__, OSError) and path not in (source.path, *source.files)
        if path.is_relative_to(job.stem.parents[1]):
            path = job.out  # The user does not know the staged name.
        is_fatal = is_unwritable or isinstance(error, MemoryLimitTooLowError)
        return FileResult(job, error=InputError(error.cause, error.remedy, path), is_fatal=is_fatal)


def _predict_series(
    predictor: Predictor, writer: Writer, job: FileJob, feed: PlaneFeed, index: int, refs: Sequence[ImageRef]
) -> list[OutputFile]:
    source, series, first = job.source, job.source.series[index], job.first_plane
    state, video = feed.get_state(job, refs[first]), VideoSource(series.video).index if series.video else None
    last: PredictedPlane | None = None
    unsaved: str | None = None

    def write(predict: Predict, plane: PredictedPlane) -> Lines:
        return writer.write(predict(), plane, files)

    with (
        bar("Predicting") as show,
        OutputFiles(_get_stem(job, index), series, state, job.name, job.input_path) as files,
    ):
        files.next_plane(first)
        for number in range(first, len(refs)):
            position = number if series.position is None else series.position
            if job.checkpoints is not None and _is_checkpoint_due(job, number, last):
                checkpoint = Checkpoint(position, state.state_dict())
                files.sync()
                unsaved = encode_checkpoint(job.checkpoints, job.key, checkpoint)
            with portion(number - first, len(refs) - first):
                (_, ref, size, error), predict = feed.take(job, writer, files)
                if error is not None and not isinstance(error, DamagedFrameError):
                    raise error
                if predict is not None:
                    t = position if series.is_in_sequence or video else ref.t
                    time = video.get_time(number) if video else None
                    last = PredictedPlane(size, t, ref.z, ref.series if len(source.series) > 1 else None, time)
                    _spool_lines(files, last, predictor.call_with_retries(partial(write, predict, last)))
                    with report_write_errors(job.stem):
                        files.spool(_PLANES).write(f"{json.dumps(last)}\n".encode())
                    # A resumed job must write a plane to learn its outputs, so a checkpoint waits until one follows it.
                    if unsaved is not None and job.checkpoints is not None:
                        save_checkpoint(job.checkpoints, unsaved)
                        unsaved = None
                del predict
            files.next_plane()
            show((number - first + 1) / (len(refs) - first))
        if last is None:
            raise InputError("all frames are damaged", "Copy or export the video again.", source.path)
        _spool_lines(files, last, writer.finish(files))
        if video is not None:
            files.sync()
            _write_frame_list(files.add_file(FRAMES_ENDING, "sidecar"), video, read_planes(job))
        outputs = files.finish()
    # A pixel digest shows later whether a mask was edited, or only saved again. Those of a video would take too long.
    is_compared = video is None and last.size[0] * last.size[1] <= MAX_COMPARED_PIXELS
    signed = [(path, _sign(path, role, source.digest, is_compared)) for path, role in outputs.items()]
    start = len(job.stem.as_posix())
    return [replace(file, path=path.as_posix()[start:], series=last.series or 0) for path, file in signed]


def _is_checkpoint_due(job: FileJob, number: int, last: PredictedPlane | None) -> bool:
    """Checkpoints fall before the same time points in every run, since they end the segments of an overlay."""
    series = job.source.series[0]
    frame, z = divmod(number, series.slices)
    interval = max(PLANES_BETWEEN_CHECKPOINTS // series.slices, 1)
    if series.position is not None:
        return number == 0 and series.position > 0 and series.position % interval == 0
    # After a damaged frame, the linker has already taken the next intact one.
    return z == 0 and frame % interval == 0 and last is not None and last.t == frame - 1


def _get_stem(job: FileJob, series: int) -> Path:
    return Path(f"{job.stem}{job.source.name_series(series)}")


def _spool_lines(files: OutputFiles, plane: PredictedPlane, lines_by_kind: Lines) -> None:
    with report_write_errors(files.stem):
        for kind, lines in lines_by_kind.items():
            name = plane.name_lines(kind)
            files.spool(_LINES).writelines(f"{name} {line}\n".encode("ascii") for line in lines)


def _read_spool(job: FileJob, name: str) -> Iterator[str]:
    for series in range(len(job.source.series)):
        if (path := Path(f"{_get_stem(job, series)}.{name}{SPOOL_ENDING}")).exists():
            with path.open(encoding="ascii") as file:
                yield from file


def read_lines(job: FileJob) -> Iterator[tuple[str, str]]:
    """Yield the kind and the text of each line that a finished job has for the tables."""
    for text in _read_spool(job, _LINES):
        kind, _, line = text.rstrip("\n").partition(" ")
        yield kind, line


def read_planes(job: FileJob) -> Iterator[PredictedPlane]:
    """Yield the planes that a finished job has predicted."""
    return (PredictedPlane(tuple(size), *rest) for size, *rest in map(json.loads, _read_spool(job, _PLANES)))


def _sign(path: Path, role: Role, input_digest: str, is_compared: bool) -> OutputFile:
    with report_write_errors(path):
        sign(path, input_digest)
    pixels = pixel_digest(path) if is_compared and role in ("mask", "ids") else None
    return OutputFile(path.name, role, output_digest(path, role) or "", pixels)


def _find_gaps(planes: Iterable[PredictedPlane], count: int) -> list[range]:
    frames = chain([-1], (plane.t or 0 for plane in planes), [count])
    return [range(before + 1, after) for before, after in pairwise(frames) if after > before + 1]


def _write_frame_list(path: Path, video: VideoIndex, planes: Iterable[PredictedPlane]) -> None:
    lost = set[int]().union(*_find_gaps(planes, len(video)))
    rows = ((frame, video.get_time(frame), int(frame in lost)) for frame in range(len(video)))
    write_csv(path, ("frame", "time", "damaged"), rows)


def report_lost_frames(job: FileJob, planes: Iterable[PredictedPlane]) -> None:
    """Warn of the frames of a video that could not be predicted."""
    if (path := job.source.series[0].video) is None:
        return
    video = VideoSource(path).index
    if gaps := _find_gaps(planes, len(video)):
        named = [f"{gap[0]} to {gap[-1]}" if len(gap) > 1 else str(gap[0]) for gap in gaps[:_MAX_STRETCHES_NAMED]]
        more = ", ..." if len(gaps) > _MAX_STRETCHES_NAMED else ""
        say(
            f"Warning: {path} is damaged, so {sum(map(len, gaps)):,} of its {len(video):,} frames have no prediction: "
            f"{', '.join(named)}{more}. The {FRAMES_ENDING} file lists them all."
        )
    if video.missing_seconds:
        say(
            f"Warning: {path} has {video.missing_seconds:.1f} s less than it declares. Its end is missing, or else "
            "frames were lost earlier and the later ones are numbered too low."
        )
