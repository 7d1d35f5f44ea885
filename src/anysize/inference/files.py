"""Predicting files: each input on its own, and then the tables that they share."""

import hashlib
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from importlib.metadata import distributions
from pathlib import Path

import torch

from anysize.errors import InputError
from anysize.geometry import Size
from anysize.inference.fitting import HopelessBudget
from anysize.inference.output_folder import REMEDY, OutputFolder, Policy
from anysize.inference.predictor import Predictor
from anysize.inference.staging import staging_folder
from anysize.io.allowance import whole_image_bytes
from anysize.io.atomic import writing
from anysize.io.conform import conform
from anysize.io.digest import file_digest, value_digest
from anysize.io.open import open_raster
from anysize.io.output_record import MAX_COMPARED_PIXELS, Entry, OutputFile, input_digest, location_of, pixel_digest
from anysize.io.signature import sign
from anysize.progress import bar, following, say
from anysize.structures.raster import Raster
from anysize.tasks.writing import Outputs, Writer

Opened = tuple[str, Raster]
"""An input's digest and its image."""

_MOST_FAILURES_NAMED = 10
_WORK_OF_ANY_FILE = 1 << 14


@dataclass(frozen=True)
class Job:
    source: Path
    name: str
    """What the input is called among the others."""
    stem: Path
    """Where its outputs are staged, without their endings."""

    @property
    def lines_file(self) -> Path:
        return self.stem.with_suffix(".lines")

    def work(self) -> int:
        """An estimate, from the input's bytes, for the time left and for sharing out."""
        with suppress(OSError):
            return _WORK_OF_ANY_FILE + self.source.stat().st_size
        return _WORK_OF_ANY_FILE


@dataclass(frozen=True)
class Outcome:
    """What became of one input, in a form that can be sent between processes."""

    job: Job
    files: list[OutputFile] = field(default_factory=list)
    """Each one's path is only its ending."""
    size: Size = (0, 0)
    digest: str = ""
    error: InputError | None = None
    stops: bool = False
    """Whether the error would recur for all other inputs, as when the disk is full."""


def open_input(predictor: Predictor, source: Path) -> Raster:
    return conform(open_raster(source), predictor.plan.input, source)


def _open(predictor: Predictor, source: Path) -> Opened:
    # The digest is taken first, so that an input which changes meanwhile does not count as done.
    return input_digest(source), open_input(predictor, source)


def predict_one(predictor: Predictor, writer: Writer, job: Job, opened: Callable[[], Opened] | None = None) -> Outcome:
    """Stage one input's files, and its lines of the tables. `opened` gives its image, if that is being read already."""

    def write() -> list[OutputFile]:
        written = writer.write(predictor.predict(image), job.source, job.stem)
        files = []
        with writing(job.stem):
            if writer.tables:
                with job.lines_file.open("w", encoding="ascii") as file:
                    for kind, lines in written.lines.items():
                        file.writelines(f"{kind} {line}\n" for line in lines)
            for path, role in written.files.items():
                sign(path, digest)
                is_compared = role in ("mask", "ids") and image.size[0] * image.size[1] <= MAX_COMPARED_PIXELS
                ending = path.name.removeprefix(job.stem.name)
                pixels = pixel_digest(path) if is_compared else None
                files.append(OutputFile(ending, role, file_digest(path, whole=True), pixels))
        return files

    try:
        with predictor.limits():
            digest, image = opened() if opened else _open(predictor, job.source)
            return Outcome(job, predictor.retrying(write), image.size, digest)
    except InputError as error:
        path = Path(error.path or job.source)
        is_unwritable = isinstance(error.__cause__, OSError) and path != job.source
        if path.is_relative_to(job.stem.parent):
            path = job.stem.parents[2]  # The output folder, since the staged name means nothing to the user.
        stops = is_unwritable or isinstance(error, HopelessBudget)
        return Outcome(job, error=InputError(error.cause, error.remedy, path), stops=stops)


def predict_files(
    predictor: Predictor,
    inputs: Mapping[str, Path],
    out: Path,
    outputs: Outputs,
    policy: Policy,
    run_jobs: Callable[[Writer, list[Job]], Iterable[Outcome]] | None = None,
) -> list[Path]:
    """Write each input's outputs. An input that cannot be used is reported, and raised after the rest are done.

    `run_jobs` predicts the inputs, in any order, in place of this process alone.
    """
    writer = predictor.task.writer(predictor.plan.labels, outputs)
    for note in writer.notes():
        say(note)
    folder = OutputFolder(out, writer, _model_digest(predictor), _settings_digest(predictor, outputs), policy)
    todo = folder.plan(inputs)
    run_jobs = run_jobs or partial(_run_in_turn, predictor)
    failures: dict[str, InputError] = {}
    with staging_folder(out) as staging, predictor.limits():
        jobs = [Job(inputs[name], name, staging / str(index)) for index, name in enumerate(todo)]
        with closing(_with_progress(jobs, partial(run_jobs, writer))) as outcomes:
            for outcome in outcomes:
                error = outcome.error or _add(folder, outcome, has_rows=bool(writer.tables))
                if error is None:
                    continue
                if len(inputs) == 1 or outcome.stops:
                    raise error
                failures[outcome.job.name] = error
                say(f"Skipped {error}")
        written = folder.finish(staging, failures)
    if failures:
        raise _summary([failures[name] for name in inputs if name in failures], len(inputs))
    return written


def _add(folder: OutputFolder, outcome: Outcome, *, has_rows: bool) -> InputError | None:
    job, stem = outcome.job, folder.stems[outcome.job.name]
    entry = Entry(
        name=job.name,
        stem=stem,
        location=location_of(job.source, folder.path),
        digest=outcome.digest,
        size=outcome.size,
        model=folder.model,
        settings=folder.settings,
        files=tuple(replace(file, path=f"{stem}{file.path}") for file in outcome.files),
        has_rows=has_rows,
    )
    staged = [Path(f"{job.stem}{file.path}") for file in outcome.files]
    conflict = folder.add(entry, staged, _read_lines(job.lines_file) if has_rows else ())
    job.lines_file.unlink(missing_ok=True)
    return conflict and InputError(conflict.describe(), REMEDY, conflict.path)


def _read_lines(path: Path) -> Iterator[tuple[str, str]]:
    with path.open(encoding="ascii") as file:
        for text in file:
            kind, _, line = text.rstrip("\n").partition(" ")
            yield kind, line


def _run_in_turn(predictor: Predictor, writer: Writer, jobs: Sequence[Job]) -> Generator[Outcome]:
    """While a small image is predicted, the next is decoded. A large one needs the memory, and hides the wait."""
    with ThreadPoolExecutor(1, "anysize-opener") as opener:
        ahead: dict[int, Future[Opened]] = {}

        def opened(index: int) -> Opened:
            digest, image = ahead.pop(index).result() if index in ahead else _open(predictor, jobs[index].source)
            if index + 1 < len(jobs) and 0 < image.held_bytes <= whole_image_bytes() // 2:
                ahead[index + 1] = opener.submit(_open, predictor, jobs[index + 1].source)
            return digest, image

        for index, job in enumerate(jobs):
            yield predict_one(predictor, writer, job, partial(opened, index))


def _with_progress(jobs: list[Job], run_jobs: Callable[[list[Job]], Iterable[Outcome]]) -> Generator[Outcome]:
    """The outcomes, under one bar that also moves within an image."""
    waiting = {job: job.work() for job in jobs}
    total, done = max(sum(waiting.values()), 1), 0

    def report(share: float) -> None:
        count = f"{len(jobs) - len(waiting)}/{len(jobs)}" if len(jobs) > 1 else ""
        show((done + share * next(iter(waiting.values()), 0)) / total, count)

    if jobs:
        say(f"Predicting {len(jobs)} images." if len(jobs) > 1 else f"Predicting {jobs[0].name}.")
    with bar("Predicting", prompt=True) as show, following(report):
        for outcome in run_jobs(jobs):
            done += waiting.pop(outcome.job)
            report(0)
            yield outcome


def _model_digest(predictor: Predictor) -> str:
    """A digest of what must be the same for all predictions in a folder: the weights, classes and thresholds."""
    weights = hashlib.sha256()
    for tensor in predictor.network.state_dict().values():
        if isinstance(tensor, torch.Tensor):
            weights.update(tensor.cpu().float().numpy().tobytes())
    plan = predictor.plan
    return value_digest(weights.hexdigest(), plan.model_dump(mode="json", include={"task", "labels", plan.task}))


def _settings_digest(predictor: Predictor, outputs: Outputs) -> str:
    """A digest of all else that the outputs depend on. A job may go on with more or less memory."""
    version = [package.version for package in distributions(name="anysize")][:1]
    plan = predictor.plan
    resizing = plan.data.model_dump(include={"scale", "resize", "resampling"})
    tiling = plan.inference.model_dump(exclude={"memory"})
    return value_digest(version, plan.input, plan.model, resizing, tiling, outputs)


def _summary(failures: list[InputError], count: int) -> InputError:
    names = ", ".join(str(failure.path) for failure in failures[:_MOST_FAILURES_NAMED])
    more = ", ..." if len(failures) > _MOST_FAILURES_NAMED else ""
    rest = "; the rest were written" if len(failures) < count else ""
    cause = f"{len(failures)} of {count} inputs could not be predicted ({names}{more}){rest}"
    return InputError(cause, f"The first: {failures[0]}")
