"""Predicting image files into an output folder. Every rank stages its outputs, and rank 0 moves them into place."""

import hashlib
import time
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import cache, partial
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import torch

from anysize.distributed.world import World
from anysize.errors import InputError
from anysize.inference.inputs import Input, PlaneReader, group_by_series
from anysize.inference.memory import MemoryLimitTooLowError
from anysize.inference.output_folder import REMEDY, OutputFolder, Policy
from anysize.inference.predictor import Predictor
from anysize.inference.sharing import share_tiles, split_by_cost
from anysize.inference.staging import staging_folder
from anysize.io.atomic import report_write_errors
from anysize.io.digest import value_digest
from anysize.io.memory import whole_image_bytes
from anysize.io.output_record import (
    MAX_COMPARED_PIXELS,
    Entry,
    OutputFile,
    PredictedPlane,
    Role,
    location_of,
    output_digest,
    pixel_digest,
)
from anysize.io.signature import sign
from anysize.io.source import ImageRef
from anysize.progress import bar, following, portion, say
from anysize.structures.raster import Raster
from anysize.tasks.output_files import OutputFiles
from anysize.tasks.writer import Lines, Outputs, Writer

OpenedInput = tuple[str, PlaneReader]
"""An input's digest and its planes."""

_MAX_FAILURES_NAMED = 10
_FIXED_COST = 1 << 14
"""The cost that every plane has whatever its size, counted in bytes of input."""
_MIN_SHARED_PLANE_COST = 1 << 22
"""The planes of a stack have too few tiles to share among ranks if they cost less than this."""
_FOLDER_TIMEOUT_SECONDS = 60
"""A network file system may take this long to show a new folder."""


@dataclass(frozen=True)
class FileJob:
    """One input that is to be predicted."""

    source: Input
    name: str
    """The name that identifies the input in the output folder."""
    stem: Path
    """The path of its outputs in the staging folder, without their endings."""

    @property
    def lines_file(self) -> Path:
        return self.stem.with_suffix(".lines")

    def estimate_cost(self) -> int:
        """Estimate the work from the files' size, for the progress bar and for sharing inputs among ranks."""
        cost = _FIXED_COST * max(len(self.source.refs), 1)
        with suppress(OSError):
            cost += sum(file.stat().st_size for file in self.source.files)
        return cost


@dataclass(frozen=True)
class FileResult:
    """The staged files of one input, or the error that it caused. It can be sent between processes."""

    job: FileJob
    files: list[OutputFile] = field(default_factory=list)
    """Their paths contain only the endings that follow `job.stem`."""
    planes: list[PredictedPlane] = field(default_factory=list)
    digest: str = ""
    error: InputError | None = None
    is_fatal: bool = False
    """Whether the error would recur for all other inputs, as when the disk is full."""


def _open(predictor: Predictor, source: Input) -> OpenedInput:
    if source.error is not None:
        raise source.error
    # The digest is taken first, so that an input which changes meanwhile does not count as done.
    return source.digest, PlaneReader(source.refs, predictor)


def predict_one(
    predictor: Predictor,
    writer: Writer,
    job: FileJob,
    predict: Callable[[Raster, ImageRef], Any] | None = None,
    open_input: Callable[[], OpenedInput] | None = None,
) -> FileResult:
    """Write one input's files, and its lines of the tables, to the staging folder. Its planes are done in order.

    `predict` replaces the predictor's method of that name. `open_input` returns an input that was opened in advance.
    """
    source, planes, staged = job.source, list[PredictedPlane](), []

    def write_plane(ref: ImageRef, files: OutputFiles) -> None:
        image = reader.open(ref)
        plane = PredictedPlane(image.size, ref.t, ref.z, ref.series if len(source.series) > 1 else None)

        def write() -> Lines:
            return writer.write(predict(image, ref) if predict else predictor.predict(image), plane, files)

        for kind, lines in predictor.call_with_retries(write).items():
            with report_write_errors(job.stem), job.lines_file.open("a", encoding="ascii") as file:
                file.writelines(f"{plane.name_lines(kind)} {line}\n" for line in lines)
        files.next_plane()
        planes.append(plane)

    try:
        with predictor.limit_memory(), bar("Predicting") as show:
            digest, reader = open_input() if open_input else _open(predictor, source)
            for index, refs in enumerate(group_by_series(source.refs)):
                with OutputFiles(Path(f"{job.stem}{source.name_series(index)}"), source.series[index]) as files:
                    for ref in refs:
                        with portion(len(planes), len(source.refs)):
                            write_plane(ref, files)
                        show(len(planes) / len(source.refs))
                    for path, role in files.finish().items():
                        file = _sign_output(path, role, digest, planes[-1])
                        staged.append(replace(file, path=path.name.removeprefix(job.stem.name)))
            return FileResult(job, staged, planes, digest)
    except InputError as error:
        path = Path(error.path or source.path)
        is_unwritable = isinstance(error.__cause__, OSError) and path not in (source.path, *source.files)
        if path.is_relative_to(job.stem.parent):
            path = job.stem.parents[2]  # The output folder, since the user does not know the staged name.
        is_fatal = is_unwritable or isinstance(error, MemoryLimitTooLowError)
        return FileResult(job, error=InputError(error.cause, error.remedy, path), is_fatal=is_fatal)


def _sign_output(path: Path, role: Role, input_digest: str, plane: PredictedPlane) -> OutputFile:
    """Sign a staged file, and describe it for the record. `plane` is one of its planes."""
    with report_write_errors(path):
        sign(path, input_digest)
    # A pixel digest shows later whether a mask was edited, or only saved again.
    is_compared = role in ("mask", "ids") and plane.size[0] * plane.size[1] <= MAX_COMPARED_PIXELS
    pixels = pixel_digest(path) if is_compared else None
    return OutputFile(path.name, role, output_digest(path, role) or "", pixels, plane.series or 0)


def predict_files(
    world: World, predictor: Predictor, inputs: Mapping[str, Input], out: Path, outputs: Outputs, policy: Policy
) -> list[Path]:
    """Write each input's outputs, and return their paths. Rank 0 calls this, and the others call `stage_files`.

    An input that cannot be used is skipped, and its error is raised after the other inputs are done.
    """
    writer = predictor.plan.get_task().writer(predictor.plan.labels, outputs)
    for note in writer.notes():
        say(note)
    folder = OutputFolder(out, writer, _model_digest(predictor), _settings_digest(predictor, outputs), policy)
    pending = folder.plan(inputs)
    failures: dict[str, InputError] = {}
    with staging_folder(out) as staging, predictor.limit_memory():
        jobs = [FileJob(inputs[name], name, staging / str(index)) for index, name in enumerate(pending)]
        world.broadcast((jobs, outputs))
        with closing(_show_progress(jobs, _run_jobs(world, predictor, writer, jobs))) as results:
            for result in results:
                error = result.error or _commit(folder, result, has_rows=bool(writer.tables))
                if error is None:
                    continue
                if len(inputs) == 1 or result.is_fatal:
                    raise error
                failures[result.job.name] = error
                say(f"Skipped {error}")
        written = folder.finish(staging, failures)
    if failures:
        raise _summarise_failures([failures[name] for name in inputs if name in failures], len(inputs))
    return world.broadcast(written)


def stage_files(world: World, predictor: Predictor) -> list[Path]:
    """Run the part of `predict_files` for a rank other than 0, and return the same paths."""
    jobs, outputs = world.broadcast()
    if jobs:
        _require_shared_folder(jobs[0].stem.parent, world.rank)
    writer = predictor.plan.get_task().writer(predictor.plan.labels, outputs)
    list(_run_jobs(world, predictor, writer, jobs))
    return world.broadcast()


def _require_shared_folder(staging: Path, rank: int) -> None:
    for _ in range(_FOLDER_TIMEOUT_SECONDS):
        if staging.exists():
            return
        time.sleep(1)
    cause = f"is not the same folder for process {rank} as for process 0"
    raise InputError(cause, "Give an --out on a file system that all the machines share.", staging.parents[1])


def _run_jobs(world: World, predictor: Predictor, writer: Writer, jobs: list[FileJob]) -> Generator[FileResult]:
    """Predict the jobs on all ranks, and yield their results on rank 0, in any order."""
    if world.size == 1:
        yield from _run_with_read_ahead(predictor, writer, jobs)
        return

    costs = world.broadcast([job.estimate_cost() for job in jobs] if world.is_main else None)
    whole, tiled = split_by_cost(jobs, costs, world.size)
    plane_costs = {job.name: cost / max(len(job.source.refs), 1) for job, cost in zip(jobs, costs, strict=True)}
    stacks = {
        job.name: job for job in tiled if len(job.source.refs) > 1 and plane_costs[job.name] < _MIN_SHARED_PLANE_COST
    }
    world.barrier()  # Nothing is predicted until every rank has found the staging folder.
    yield from world.map_unordered(partial(predict_one, predictor, writer), [*stacks.values(), *whole])
    for job in tiled:
        if job.name not in stacks and (result := _share_planes(world, predictor, writer, job)):
            yield result


def _share_planes(world: World, predictor: Predictor, writer: Writer, job: FileJob) -> FileResult | None:
    """Predict an input whose tiles are shared among all ranks, and return its result on rank 0."""
    open_reader = cache(partial(PlaneReader, job.source.refs, predictor))
    return share_tiles(
        world, predictor, lambda ref: open_reader().open(ref), partial(predict_one, predictor, writer, job)
    )


def _commit(folder: OutputFolder, result: FileResult, *, has_rows: bool) -> InputError | None:
    """Move an input's staged files into the output folder. If there is a conflict, return its error."""
    job, stem = result.job, folder.stems[result.job.name]
    entry = Entry(
        name=job.name,
        stem=stem,
        location=location_of(job.source.path, folder.path),
        digest=result.digest,
        planes=tuple(result.planes),
        axes=job.source.refs[0].axes,
        model=folder.model,
        settings=folder.settings,
        files=tuple(replace(file, path=f"{stem}{file.path}") for file in result.files),
        has_rows=has_rows,
    )
    staged = [Path(f"{job.stem}{file.path}") for file in result.files]
    conflict = folder.add(entry, staged, _read_lines(job.lines_file) if has_rows else ())
    job.lines_file.unlink(missing_ok=True)
    return None if conflict is None else InputError(conflict.describe(), REMEDY, conflict.path)


def _read_lines(path: Path) -> Iterator[tuple[str, str]]:
    with path.open(encoding="ascii") as file:
        for text in file:
            kind, _, line = text.rstrip("\n").partition(" ")
            yield kind, line


def _run_with_read_ahead(predictor: Predictor, writer: Writer, jobs: Sequence[FileJob]) -> Generator[FileResult]:
    """Predict the jobs in order. While a small image is predicted, the next one is decoded on another thread."""
    with ThreadPoolExecutor(1, "anysize-opener") as opener:
        prefetched: dict[int, Future[OpenedInput]] = {}

        def open_input(index: int) -> OpenedInput:
            digest, reader = (
                prefetched.pop(index).result() if index in prefetched else _open(predictor, jobs[index].source)
            )
            if index + 1 < len(jobs) and 0 < reader.memory_bytes <= whole_image_bytes() // 2:
                prefetched[index + 1] = opener.submit(_open, predictor, jobs[index + 1].source)
            return digest, reader

        for index, job in enumerate(jobs):
            yield predict_one(predictor, writer, job, None, partial(open_input, index))


def _show_progress(jobs: list[FileJob], results: Generator[FileResult]) -> Generator[FileResult]:
    """Yield the results while showing one progress bar, which also advances within an image."""
    waiting = {job.name: job.estimate_cost() for job in jobs}
    total, done = max(sum(waiting.values()), 1), 0

    def report(share: float) -> None:
        count = f"{len(jobs) - len(waiting)}/{len(jobs)}" if len(jobs) > 1 else ""
        show((done + share * next(iter(waiting.values()), 0)) / total, count)

    if jobs:
        planes = sum(max(len(job.source.refs), 1) for job in jobs)
        if planes > len(jobs):
            say(f"Predicting {planes:,} planes of {f'{len(jobs):,} inputs' if len(jobs) > 1 else jobs[0].name}.")
        else:
            say(f"Predicting {len(jobs)} images." if len(jobs) > 1 else f"Predicting {jobs[0].name}.")
    with bar("Predicting", prompt=True) as show, following(report), closing(results):
        for result in results:
            done += waiting.pop(result.job.name)
            report(0)
            yield result


def _model_digest(predictor: Predictor) -> str:
    """Digest what must be the same for all predictions in a folder: the weights, classes and thresholds."""
    weights = hashlib.sha256()
    for tensor in predictor.network.state_dict().values():
        if isinstance(tensor, torch.Tensor):
            weights.update(tensor.cpu().float().numpy().tobytes())
    plan = predictor.plan
    return value_digest(weights.hexdigest(), plan.model_dump(mode="json", include={"task", "labels", plan.task}))


def _settings_digest(predictor: Predictor, outputs: Outputs) -> str:
    """Digest the other settings that affect outputs. The memory limit is left out, as a resumed job may change it."""
    version = [package.version for package in distributions(name="anysize")][:1]
    plan = predictor.plan
    resizing = plan.data.model_dump(include={"scale", "resize", "resampling", "axes", "bands", "pixel_size"})
    tiling = plan.inference.model_dump(exclude={"memory"})
    return value_digest(version, plan.input, plan.model, resizing, tiling, outputs)


def _summarise_failures(failures: list[InputError], count: int) -> InputError:
    names = ", ".join(str(failure.path) for failure in failures[:_MAX_FAILURES_NAMED])
    more = ", ..." if len(failures) > _MAX_FAILURES_NAMED else ""
    rest = "; the rest were written" if len(failures) < count else ""
    cause = f"{len(failures)} of {count} inputs could not be predicted ({names}{more}){rest}"
    return InputError(cause, f"The first: {failures[0]}")
