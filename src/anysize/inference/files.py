"""Predicting files: each input on its own, with a record of it, and then the files that they share."""

import os
import zlib
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from importlib.metadata import distributions
from pathlib import Path

import torch

from anysize.errors import InputError
from anysize.geometry import Size
from anysize.inference.fitting import HopelessBudget
from anysize.inference.journal import Done, Journal, digest, fingerprint, stamp
from anysize.inference.naming import find_inputs as find_inputs
from anysize.inference.naming import output_stems as output_stems
from anysize.inference.predictor import Predictor
from anysize.io.allowance import whole_image_bytes
from anysize.io.conform import conform
from anysize.io.open import open_raster
from anysize.io.raster import Raster
from anysize.progress import bar, following, say
from anysize.tasks.base import Outputs, Writer
from anysize.tasks.writing import Entries, FileWriter, Part, Written

Opened = tuple[str, Raster]
"""An input's fingerprint and its image."""

_MOST_FAILURES_NAMED = 10
_WORK_OF_ANY_FILE = 1 << 14
"""For the time left, an input's work is taken to be its bytes and this."""


@dataclass(frozen=True)
class Job:
    source: Path
    name: str
    """What the input is called among the others."""
    stem: Path


@dataclass(frozen=True)
class Outcome:
    """All that the rest of a job needs of one input, in a form that can be sent between processes."""

    job: Job
    paths: list[Path] = field(default_factory=list)
    size: Size = (0, 0)
    entries: Entries = field(default_factory=dict)
    fingerprint: str = ""
    error: InputError | None = None
    stops: bool = False
    """Whether an output could not be written. Then the rest cannot be either."""


def open_input(predictor: Predictor, source: Path) -> Raster:
    return conform(open_raster(source), predictor.plan.input, source)


def _open(predictor: Predictor, source: Path) -> Opened:
    # The fingerprint is taken first, so that an input which changes meanwhile does not count as done.
    return fingerprint(source), open_input(predictor, source)


def predict_one(predictor: Predictor, writer: Writer, job: Job, opened: Callable[[], Opened] | None = None) -> Outcome:
    """Write one input's own files. `opened` gives its image, if that is being opened already."""

    def write() -> Written:
        if isinstance(writer, FileWriter):
            return writer.write(predictor.predict(image), job.source, job.stem)
        return Written(writer.add(predictor.predict(image), job.source, job.name, job.stem))

    try:
        with predictor.limits():
            before, image = opened() if opened else _open(predictor, job.source)
            written = predictor.retrying(write)
    except InputError as error:
        unwritable = isinstance(error.__cause__, OSError) and error.path not in (None, job.source)
        stops = unwritable or isinstance(error, HopelessBudget)
        return Outcome(job, error=InputError(error.cause, error.remedy, error.path or job.source), stops=stops)
    return Outcome(job, written.paths, image.size, written.entries, before)


def predict_files(
    predictor: Predictor,
    inputs: dict[Path, Path],
    stems: dict[Path, Path],
    writer: Writer,
    *,
    resume: bool = False,
    each: Callable[[list[Job]], Iterable[Outcome]] | None = None,
) -> list[Path]:
    """Write each input's outputs. An input that cannot be used is reported, and raised after the rest are done.

    With `resume`, inputs that the same model and options have finished are skipped. `each` does the others, in any
    order, in place of this process alone.
    """
    jobs = [Job(source, inputs[source].as_posix(), stem) for source, stem in stems.items()]
    if not jobs:
        return writer.close()
    out = jobs[0].stem.parents[len(inputs[jobs[0].source].parts) - 1]
    below = {job: job.stem.relative_to(out).as_posix() for job in jobs}
    ours = writer if isinstance(writer, FileWriter) else None
    for remark in ours.remarks() if ours else ():
        say(remark)
    method = _method(predictor, ours.outputs if ours else None)
    failures: dict[Job, InputError] = {}
    with Journal(out, below.values(), method) as journal, predictor.limits():
        if resume and ours:
            journal.take_over({below[job]: job.source for job in jobs})
            say(f"Resuming: {len(journal.done)} of {len(jobs)} inputs are done with this model and these options.")
        todo = [job for job in jobs if below[job] not in journal.done]
        with closing(_with_progress(todo, each or partial(_in_turn, predictor, writer))) as outcomes:
            for outcome in outcomes:
                if outcome.error is None:
                    _record(journal, out, below[outcome.job], outcome)
                    continue
                if len(jobs) == 1 or outcome.stops:
                    raise outcome.error
                failures[outcome.job] = outcome.error
                say(f"Skipped {outcome.error}")
        finished = [(job, journal.done[below[job]]) for job in jobs if job not in failures]
        parts = [
            Part(job.source, job.name, (done.size[0], done.size[1]), partial(journal.lines, done.stem))
            for job, done in finished
        ]
        shared = ours.gather(parts) if ours and parts else writer.close()
        journal.finish(keep=resume)
    if failures:
        raise _summary([failures[job] for job in jobs if job in failures], len(jobs))
    return [out / name for _, done in finished for name in done.outputs] + shared


def _in_turn(predictor: Predictor, writer: Writer, jobs: Sequence[Job]) -> Generator[Outcome]:
    """While a small image is predicted, the next is decoded. A large one needs the memory, and hides the wait."""
    with ThreadPoolExecutor(1, "anysize-opener") as opener:
        ahead: dict[int, Future[Opened]] = {}

        def opened(index: int) -> Opened:
            before, image = ahead.pop(index).result() if index in ahead else _open(predictor, jobs[index].source)
            if index + 1 < len(jobs) and 0 < image.held_bytes <= whole_image_bytes() // 2:
                ahead[index + 1] = opener.submit(_open, predictor, jobs[index + 1].source)
            return before, image

        for index, job in enumerate(jobs):
            yield predict_one(predictor, writer, job, partial(opened, index))


def _with_progress(jobs: list[Job], each: Callable[[list[Job]], Iterable[Outcome]]) -> Generator[Outcome]:
    """The outcomes, under one bar that also moves within an image."""
    waiting = {job: _WORK_OF_ANY_FILE + sum(stamp(job.source)[:1]) for job in jobs}
    total, done = max(sum(waiting.values()), 1), 0

    def report(share: float) -> None:
        count = f"{len(jobs) - len(waiting)}/{len(jobs)}" if len(jobs) > 1 else ""
        show((done + share * next(iter(waiting.values()), 0)) / total, count)

    if jobs:
        say(f"Predicting {len(jobs)} images." if len(jobs) > 1 else f"Predicting {jobs[0].name}.")
    with bar("Predicting", prompt=True) as show, following(report):
        for outcome in each(jobs):
            done += waiting.pop(outcome.job)
            report(0)
            yield outcome


def _record(journal: Journal, out: Path, stem: str, outcome: Outcome) -> None:
    outputs = {os.path.relpath(path, out): stamp(path) for path in outcome.paths}
    entries = {kind: (f"{line}\n".encode() for line in lines) for kind, lines in outcome.entries.items()}
    source = str(outcome.job.source.resolve())
    journal.add(Done(stem, source, outcome.fingerprint, journal.method, outcome.size, outputs, {}), entries)


def _method(predictor: Predictor, outputs: Outputs | None) -> str:
    """A digest of all that the outputs depend on, besides the inputs. A job may go on with more or less memory."""
    checksum = 0
    for tensor in predictor.network.state_dict().values():
        if isinstance(tensor, torch.Tensor):
            checksum = zlib.crc32(tensor.cpu().float().numpy().tobytes(), checksum)
    plan = predictor.plan.model_dump(mode="json", exclude={"inference": {"memory"}})
    return digest([own.version for own in distributions(name="anysize")][:1], plan, checksum, outputs)


def _summary(failures: list[InputError], count: int) -> InputError:
    names = ", ".join(str(failure.path) for failure in failures[:_MOST_FAILURES_NAMED])
    more = ", ..." if len(failures) > _MOST_FAILURES_NAMED else ""
    rest = "; the rest were written" if len(failures) < count else ""
    cause = f"{len(failures)} of {count} inputs could not be predicted ({names}{more}){rest}"
    return InputError(cause, f"The first: {failures[0]}")
