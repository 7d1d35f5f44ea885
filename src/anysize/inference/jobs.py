"""The inputs that a prediction still has to do, and where each of them starts."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import groupby
from pathlib import Path

from anysize.data.groups.names import natural_key
from anysize.errors import InputError
from anysize.inference.batching import MIN_BATCHED_IMAGES
from anysize.inference.checkpoints import PLANES_BETWEEN_CHECKPOINTS, Checkpoint, restore_checkpoint
from anysize.inference.inputs import Input
from anysize.inference.output_folder import OutputFolder
from anysize.inference.staging import adopt_unfinished, remove_folder
from anysize.io.digest import value_digest
from anysize.io.output_record import OutputFile
from anysize.progress import say

_FIXED_COST = 1 << 14
"""The cost that every plane has whatever its size, counted in bytes of input."""
_STEM = "outputs"


@dataclass(frozen=True)
class FileJob:
    """One input that is to be predicted."""

    source: Input
    name: str
    """The name that identifies the input in the output folder."""
    stem: Path
    """The path of its outputs in the staging folder, without their endings. No other job has files in that folder."""
    input_path: str = ""
    """The path of the input, relative to the folder in which its outputs end up."""
    is_batched: bool = False
    checkpoints: Path | None = None
    """The folder for the checkpoints of the input or of its sequence, if it is long enough to have any."""
    key: str = ""
    """A digest of all that a checkpoint depends on."""
    checkpoint: Checkpoint | None = None
    """The checkpoint from which this job continues."""

    @property
    def out(self) -> Path:
        return self.stem.parents[3]

    @property
    def first_plane(self) -> int:
        return self.checkpoint.position if self.checkpoint and self.source.sequence is None else 0

    @property
    def plane_count(self) -> int:
        """The number of planes that are left to predict. An input that cannot be read counts as one."""
        return max(len(self.source.refs) - self.first_plane, 1)

    def estimate_cost(self) -> int:
        """Estimate the work from the files' size, for the progress bar and for sharing inputs among ranks."""
        size = 0
        with suppress(OSError):
            size = sum(file.stat().st_size for file in self.source.files)
        return self.plane_count * (_FIXED_COST + size // max(len(self.source.refs), 1))


@dataclass(frozen=True)
class FileResult:
    """The staged files of one input, or the error that it caused. It can be sent between processes."""

    job: FileJob
    files: list[OutputFile] = field(default_factory=list)
    """Their paths contain only the endings that follow `job.stem`."""
    digest: str = ""
    error: InputError | None = None
    is_fatal: bool = False
    """Whether the error would recur for all other inputs, as when the disk is full."""


def join_sequences(inputs: Mapping[str, Input]) -> dict[str, Input]:
    """Make the files of each folder that have no time axis the frames of one sequence, in natural order."""
    groups: dict[str | Path, list[str]] = defaultdict(list)
    for name, source in inputs.items():
        series = source.series
        is_frame = len(series) == 1 and series[0].frames == 1 and series[0].video is None
        groups[source.path.absolute().parent if is_frame else name].append(name)
    joined = {}
    for key, names in groups.items():
        if isinstance(key, str):
            joined[key] = inputs[key]
            continue
        names.sort(key=lambda name: (natural_key(name.casefold()), name))
        for position, name in enumerate(names):
            series = [inputs[name].series[0]._replace(position=position, sequence_length=len(names))]
            joined[name] = replace(inputs[name], series=series, sequence=names[0])
    return joined


def make_jobs(
    inputs: Mapping[str, Input], folder: OutputFolder, staging: Path, pending: set[str], *, resume: bool
) -> list[FileJob]:
    """Return the jobs for the `pending` inputs, and for the other frames of their sequences, which tracking needs."""
    # All inputs count, so that a resumed job decides in the same way.
    jobs, is_batched = [], sum(len(source.refs) for source in inputs.values()) >= MIN_BATCHED_IMAGES
    for index, (name, source) in enumerate(inputs.items()):
        input_path = _find_relative_path(source.path, (folder.path / folder.stems[name]).parent)
        jobs.append(FileJob(source, name, staging / str(index) / _STEM, input_path, is_batched))
    chosen = []
    for group in group_by_sequence(jobs):
        if not pending.isdisjoint(job.name for job in group):
            is_long = sum(len(job.source.refs) for job in group) > PLANES_BETWEEN_CHECKPOINTS
            if is_long and len(group[0].source.series) == 1:
                group = _add_checkpoints(group, folder, staging, pending, resume)
            chosen += group
    return chosen


def _add_checkpoints(
    group: list[FileJob], folder: OutputFolder, staging: Path, pending: set[str], resume: bool
) -> list[FileJob]:
    """Give the jobs of one input or sequence a folder for checkpoints, and drop what the last of those covers."""
    first = group[0]
    checkpoints = adopt_unfinished(staging, value_digest(first.name))
    key = value_digest(folder.model, folder.settings, first.source.digest)
    checkpoint = restore_checkpoint(checkpoints, key) if resume else None
    if first.source.sequence is None:
        group = [replace(first, stem=checkpoints / _STEM)]
    elif checkpoint and pending.isdisjoint(job.name for job in group[: checkpoint.position]):
        group = group[checkpoint.position :]
    else:
        checkpoint = None
    if checkpoint is None:
        remove_folder(checkpoints)
    elif first.source.sequence is None:
        say(f"Continuing {first.name} from frame {first.source.refs[checkpoint.position].t:,}.")
    group = [replace(job, checkpoints=checkpoints, key=key) for job in group]
    return [replace(group[0], checkpoint=checkpoint), *group[1:]]


def _find_relative_path(path: Path, folder: Path) -> str:
    path, folder = path.absolute().parent.resolve() / path.name, folder.resolve()
    return Path(os.path.relpath(path, folder) if path.anchor == folder.anchor else path).as_posix()


def group_by_sequence(jobs: Sequence[FileJob]) -> list[list[FileJob]]:
    """Return the jobs in groups that one rank must do in order."""
    return [list(group) for _, group in groupby(jobs, lambda job: job.source.sequence or job.name)]
