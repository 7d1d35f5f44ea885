"""Predicting image files into an output folder. Every rank stages its outputs, and rank 0 moves them into place."""

import hashlib
import time
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from functools import cache, partial
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import torch

from anysize.distributed.world import World
from anysize.errors import InputError
from anysize.inference.feed import PlaneFeed
from anysize.inference.inputs import Input, PlaneReader
from anysize.inference.jobs import FileJob, FileResult, group_by_sequence, join_sequences, make_jobs
from anysize.inference.link_checks import check_linking
from anysize.inference.output_folder import REMEDY, OutputFolder, Policy
from anysize.inference.predictor import Predictor
from anysize.inference.series import predict_one, read_lines, read_planes, report_lost_frames
from anysize.inference.sharing import share_tiles, split_by_cost
from anysize.inference.staging import remove_folder, staging_folder
from anysize.io.digest import value_digest
from anysize.io.output_record import Entry, location_of
from anysize.io.video_decoder import close_decoders
from anysize.progress import bar, following, say
from anysize.tasks.writer import Outputs, Writer

_MAX_FAILURES_NAMED = 10
_MIN_SHARED_PLANE_COST = 1 << 22
"""The planes of a stack have too few tiles to share among ranks if they cost less than this."""
_FOLDER_TIMEOUT_SECONDS = 60
"""A network file system may take this long to show a new folder."""


def predict_files(
    world: World, predictor: Predictor, inputs: Mapping[str, Input], out: Path, outputs: Outputs, policy: Policy
) -> list[Path]:
    """Write each input's outputs, and return their paths. Rank 0 calls this, and the others call `stage_files`.

    An input that cannot be used is skipped, and its error is raised after the other inputs are done.
    """
    writer = predictor.plan.get_task().writer(predictor.plan.labels, outputs)
    for note in writer.notes():
        say(note)
    if outputs.track and not (writer.traits is None or writer.traits.class_masks):
        inputs = join_sequences(inputs)
    check_linking(inputs, writer)
    folder = OutputFolder(out, writer, _model_digest(predictor), _settings_digest(predictor, outputs, inputs), policy)
    pending = set(folder.plan(inputs))
    failures: dict[str, InputError] = {}
    with staging_folder(out) as staging, predictor.limit_memory():
        jobs = make_jobs(inputs, folder, staging, pending, resume=policy.resume)
        world.broadcast((jobs, outputs))
        with closing(_show_progress(jobs, _run_jobs(world, predictor, writer, jobs))) as results:
            for result in results:
                error = result.error
                if error is None and result.job.name in pending:
                    error = _commit(folder, result, has_rows=bool(writer.tables))
                if not result.is_fatal:
                    _clear_away(result.job)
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
        _require_shared_folder(jobs[0].stem.parents[1], world.rank)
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
        yield from _run_in_order(predictor, writer, jobs)
        return

    groups = group_by_sequence(jobs)
    costs = world.broadcast([sum(job.estimate_cost() for job in group) for group in groups] if world.is_main else None)
    whole, tiled = split_by_cost(list(zip(groups, costs, strict=True)), costs, world.size)
    shared, long = [], []
    for group, cost in tiled:
        planes = group[0].plane_count
        if group[0].source.sequence is not None or (planes > 1 and cost / planes < _MIN_SHARED_PLANE_COST):
            long.append(group)
        else:
            shared.append(group[0])
    world.barrier()  # Nothing is predicted until every rank has found the staging folder.
    groups = [*long, *(group for group, _ in whole)]
    for results in world.map_unordered(lambda group: list(_run_in_order(predictor, writer, group)), groups):
        yield from results
    for job in shared:
        if result := _share_planes(world, predictor, writer, job):
            yield result


def _share_planes(world: World, predictor: Predictor, writer: Writer, job: FileJob) -> FileResult | None:
    """Predict an input whose tiles are shared among all ranks, and return its result on rank 0."""
    open_reader = cache(partial(PlaneReader, job.source.refs, predictor))

    def run(predict: Callable[..., Any]) -> FileResult:
        with predictor.limit_memory(), closing(PlaneFeed(predictor, [job], predict)) as feed:
            return predict_one(predictor, writer, job, feed)

    return share_tiles(world, predictor, lambda ref: open_reader().open(ref), run)


def _commit(folder: OutputFolder, result: FileResult, *, has_rows: bool) -> InputError | None:
    """Move an input's staged files into the output folder. If there is a conflict, return its error."""
    job, stem = result.job, folder.stems[result.job.name]
    entry = Entry(
        name=job.name,
        stem=stem,
        location=location_of(job.source.path, folder.path),
        digest=result.digest,
        planes=tuple(read_planes(job)),
        axes=job.source.refs[0].axes,
        model=folder.model,
        settings=folder.settings,
        files=tuple(replace(file, path=f"{stem}{file.path}") for file in result.files),
        has_rows=has_rows,
        is_in_sequence=job.source.sequence is not None,
    )
    staged = [Path(f"{job.stem}{file.path}") for file in result.files]
    conflict = folder.add(entry, staged, read_lines(job) if has_rows else ())
    report_lost_frames(job, entry.planes)
    return None if conflict is None else InputError(conflict.describe(), REMEDY, conflict.path)


def _clear_away(job: FileJob) -> None:
    remove_folder(job.stem.parent)
    if job.checkpoints is not None and job.source.series[0].is_last:
        remove_folder(job.checkpoints)


def _run_in_order(predictor: Predictor, writer: Writer, jobs: Sequence[FileJob]) -> Generator[FileResult]:
    try:
        with predictor.limit_memory(), closing(PlaneFeed(predictor, jobs)) as feed:
            for job in jobs:
                yield predict_one(predictor, writer, job, feed)
    finally:
        close_decoders()


def _show_progress(jobs: list[FileJob], results: Generator[FileResult]) -> Generator[FileResult]:
    """Yield the results while showing one progress bar, which also advances within an image."""
    waiting = {job.name: (job.estimate_cost(), job.plane_count) for job in jobs}
    total, planes = max(sum(cost for cost, _ in waiting.values()), 1), sum(job.plane_count for job in jobs)
    has_frames = all(job.source.series[0].is_video or job.source.sequence is not None for job in jobs)
    unit = "frames" if has_frames else "planes" if planes > len(jobs) else "images"
    done, planes_done, started = 0, 0, time.monotonic()

    def describe_rate(count: float) -> str:
        return f"{count / max(time.monotonic() - started, 1e-3):,.1f} {unit} a second"

    def report(share: float) -> None:
        cost, count = next(iter(waiting.values()), (0, 0))
        details = [f"{len(jobs) - len(waiting)}/{len(jobs)}"] if len(jobs) > 1 else []
        if planes > 1:
            details.append(describe_rate(planes_done + share * count))
        show((done + share * cost) / total, "  ".join(details))

    if planes > len(jobs):
        say(f"Predicting {planes:,} {unit} of {f'{len(jobs):,} inputs' if len(jobs) > 1 else jobs[0].name}.")
    elif jobs:
        say(f"Predicting {len(jobs)} {unit}." if len(jobs) > 1 else f"Predicting {jobs[0].name}.")
    with bar("Predicting", prompt=True) as show, following(report), closing(results):
        for result in results:
            cost, count = waiting.pop(result.job.name)
            done, planes_done = done + cost, planes_done + (0 if result.error else count)
            report(0)
            yield result
    if has_frames and planes_done > 1:
        say(f"Predicted {describe_rate(planes_done)}.")


def _model_digest(predictor: Predictor) -> str:
    """Digest what must be the same for all predictions in a folder: the weights, classes and thresholds."""
    weights = hashlib.sha256()
    for tensor in predictor.network.state_dict().values():
        if isinstance(tensor, torch.Tensor):
            weights.update(tensor.cpu().float().numpy().tobytes())
    plan = predictor.plan
    sections = {"task", "labels"} if getattr(plan, plan.task, None) is None else {"task", "labels", plan.task}
    return value_digest(weights.hexdigest(), plan.model_dump(mode="json", include=sections))


def _settings_digest(predictor: Predictor, outputs: Outputs, inputs: Mapping[str, Input]) -> str:
    """Digest the other settings that affect outputs. The memory limit is left out, as a resumed job may change it."""
    version = [package.version for package in distributions(name="anysize")][:1]
    plan = predictor.plan
    resizing = plan.data.model_dump(include={"scale", "resize", "resampling", "axes", "bands", "pixel_size"})
    tiling = plan.inference.model_dump(exclude={"memory"})
    # The number and the tracks of a frame depend on the other files of its sequence.
    frames = [(name, source.digest) for name, source in inputs.items() if source.sequence is not None]
    return value_digest(version, plan.input, plan.model, resizing, tiling, outputs, *frames)


def _summarise_failures(failures: list[InputError], count: int) -> InputError:
    names = ", ".join(str(failure.path) for failure in failures[:_MAX_FAILURES_NAMED])
    more = ", ..." if len(failures) > _MAX_FAILURES_NAMED else ""
    rest = "; the rest were written" if len(failures) < count else ""
    cause = f"{len(failures)} of {count} inputs could not be predicted ({names}{more}){rest}"
    return InputError(cause, f"The first: {failures[0]}")
