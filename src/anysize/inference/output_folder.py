"""The rules of an output folder: what a job may replace, and how its outputs get there.

Outputs are written to a staging folder first. They are moved into place while the folder's record is locked, after a
second check for conflicts, which protects the files of concurrent jobs and the files edited in the meantime.
"""

import os
import shutil
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from typing import Literal, NamedTuple

from anysize.errors import InputError
from anysize.findings import count as count_of
from anysize.inference.inputs import Input
from anysize.inference.naming import choose_stems, list_endings
from anysize.io.atomic import atomic, report_write_errors
from anysize.io.output_record import (
    RECORD_FOLDER,
    Entry,
    OutputRecord,
    digest_of,
    is_inside,
    location_of,
    lock_record,
    open_record,
)
from anysize.io.signature import predicted_from, sign
from anysize.progress import say
from anysize.tasks.writer import SpooledLines, Writer, list_table_files

_REPLACED_FOLDER = "replaced"
REMEDY = (
    "Add --skip-existing to keep what is there and predict the rest, add --overwrite to replace it, "
    "or choose another --out."
)


@dataclass(frozen=True)
class Policy:
    """What a job does about outputs that exist already."""

    resume: bool = False
    overwrite: bool = False
    skip_existing: bool = False

    def __post_init__(self) -> None:
        if self.overwrite and self.skip_existing:
            raise InputError("--overwrite and --skip-existing contradict each other", "Give only one of them.")


class Conflict(NamedTuple):
    """A reason not to write an output."""

    kind: Literal["foreign", "edited", "clash"]
    path: Path

    def describe(self) -> str:
        return {
            "foreign": "exists, and this folder has no record that anysize wrote it",
            "edited": "was edited after anysize wrote it",
            "clash": "has the same name as another image whose prediction is in the output folder",
        }[self.kind]


class OutputFolder:
    """One job's access to the folder `path`. `model` and `settings` are the digests that are stored in its entries."""

    def __init__(self, path: Path, writer: Writer, model: str, settings: str, policy: Policy) -> None:
        self.path, self.model, self.settings = path, model, settings
        self._writer, self._policy = writer, policy
        self._inputs: Mapping[str, Input] = {}
        self._sources: set[Path] = set()
        self.stems: dict[str, str] = {}
        self._skipped: set[str] = set()
        self._replaceable_model: str | None = None
        """The model that the folder had at `plan`, until this job adds its first entry."""
        self._backup = path / RECORD_FOLDER / _REPLACED_FOLDER / time.strftime("%Y-%m-%d_%H-%M-%S")

    def plan(self, inputs: Mapping[str, Input]) -> list[str]:
        """Return the names of the inputs to predict. Raise an InputError if that would overwrite a user's file."""
        self._inputs, self._sources = inputs, {file.resolve() for source in inputs.values() for file in source.files}
        for source in inputs.values():
            for series in source.series if source.error is None else ():
                self._writer.check_input(source.path, series)
        with open_record(self.path) as record:
            self._remove_deleted_entries(record)
            entries = {entry.name: entry for entry in record.entries()}
            self.stems = choose_stems(inputs, self.path, self._writer, entries.values())
            self._replaceable_model = record.get("model")
            tables = self._tables(record)
            existing = list_table_files(self._writer.tables, self.path)
            table_conflicts = [self._find_table_conflict(tables, path) for path in existing]
        conflicts = {name: found for name in inputs if (found := self._find_conflict(name, entries.get(name)))}
        self._skipped = {name for name, conflict in conflicts.items() if self._should_skip(conflict)}
        refused = list(filter(self._should_refuse, [*conflicts.values(), *filter(None, table_conflicts)]))
        if refused:
            first, more = refused[0], len(refused) - 1
            others = f" ({count_of(more, 'more file')} would be replaced too)" if more else ""
            raise InputError(f"{first.describe()}{others}. Nothing was predicted", REMEDY, first.path)
        done = {name for name in inputs.keys() - self._skipped if self._is_done(name, entries.get(name))}
        pending = [name for name in inputs if name not in done and name not in self._skipped]
        if pending and self._replaceable_model != self.model:
            self._require_no_mixing(entries.values())
        if self._skipped:
            first = conflicts[next(name for name in inputs if name in self._skipped)]
            say(f"Skipping {count_of(len(self._skipped), 'input')}. For example, {first.path} {first.describe()}.")
        if self._policy.resume or done:
            say(f"{len(done):,} of {count_of(len(inputs), 'input')} are done already with this model.")
        return pending

    def add(self, entry: Entry, staged: Sequence[Path], lines: Iterable[tuple[str, str]]) -> Conflict | None:
        """Move one input's staged files into place, or return a conflict that has arisen since `plan`."""
        with report_write_errors(self.path), lock_record(self.path) as record:
            conflict = self._find_conflict(entry.name, record.entry(entry.name))
            if self._should_refuse(conflict):
                return conflict
            if conflict is not None and self._should_skip(conflict):
                self._skipped.add(entry.name)
                say(f"Skipping {self._inputs[entry.name].path}, because {conflict.path} {conflict.describe()}.")
                return None
            self._switch_model(record)
            # Remove the old files, update the entry, then add the new files, so that no file has the wrong entry.
            self._remove_old_files(entry, record.entry(entry.name))
            record.add(entry, lines)
            record.commit()
            for source, file in zip(staged, entry.files, strict=True):
                self._move(source, self.path / file.path)
        return None

    def finish(self, staging: Path, failed: Iterable[str]) -> list[Path]:
        """Write the tables of all inputs in the folder, and return them after the files of this job's inputs."""
        names = self._inputs.keys() - self._skipped - set(failed)
        if not names:
            return []
        with report_write_errors(self.path), lock_record(self.path) as record:
            if record.get("model") != self.model:
                raise self._make_other_job_error()
            entries = {entry.name: entry for entry in record.entries() if entry.model == self.model}
            job_entries = [entries[name] for name in self._inputs if name in entries]
            ordered = [*(entry for entry in entries.values() if entry.name not in self._inputs), *job_entries]
            readers = [(entry, partial(record.lines, entry.name)) for entry in ordered]
            parts = [SpooledLines(entry.name, plane, lines) for entry, lines in readers for plane in entry.planes]
            staged = [*self._writer.write_tables(parts, staging), *self._writer.export_tables(parts, staging)]
            tables = self._place_tables(record, staging, staged)
            record.set_order(entry.name for entry in ordered)
            record.commit()
        files = [file for entry in job_entries if entry.name in names for file in entry.files]
        unlisted = self._writer.unlisted_tables
        tables = [path for path, table in zip(tables, staged, strict=True) if table.name not in unlisted]
        return [self.path / file.path for file in files if file.role != "sidecar"] + tables

    def _should_skip(self, conflict: Conflict) -> bool:
        policy = self._policy
        return policy.skip_existing or (policy.resume and not policy.overwrite and conflict.kind == "edited")

    def _should_refuse(self, conflict: Conflict | None) -> bool:
        return conflict is not None and not self._policy.overwrite and not self._should_skip(conflict)

    def _is_same_input(self, entry: Entry) -> bool:
        """Return whether this job's input of that name has the entry's location or the entry's content."""
        source = self._inputs.get(entry.name)
        if source is None:
            return False
        return entry.location == location_of(source.path, self.path) or entry.digest == source.digest

    def _is_done(self, name: str, entry: Entry | None) -> bool:
        if entry is None or entry.model != self.model or self._replaceable_model != self.model:
            return False
        if not (self._policy.skip_existing or (self._policy.resume and entry.settings == self.settings)):
            return False
        is_intact = all(file.is_unchanged(self.path) for file in entry.files)
        return is_intact and entry.digest == self._inputs[name].digest

    def _find_conflict(self, name: str, entry: Entry | None) -> Conflict | None:
        if entry is not None and not self._is_same_input(entry):
            return Conflict("clash", self._inputs[name].path)
        recorded = {self.path / file.path for file in entry.files} if entry else set()
        for path in self._existing_files(name, entry):
            if not self._is_replaceable(path, name, entry):
                return Conflict("edited" if path in recorded else "foreign", path)
        return None

    def _existing_files(self, name: str, entry: Entry | None) -> list[Path]:
        """Return the files of an input's previous prediction, and those that the next one might replace."""
        paths = [self.path / f"{self.stems[name]}{ending}" for ending in list_endings(self._writer, self._inputs[name])]
        if entry is not None:
            paths += [self.path / file.path for file in entry.files]
        return [path for path in dict.fromkeys(paths) if os.path.lexists(path)]

    def _is_replaceable(self, path: Path, name: str, entry: Entry | None) -> bool:
        """Return whether a file is an unedited prediction of this input."""
        source = predicted_from(path)
        if source is None:
            # Sidecars and some formats have no place for a signature, so only the record can vouch for them.
            unsigned = [file for file in entry.files if file.role in ("sidecar", "export")] if entry else []
            return any(self.path / file.path == path and file.is_unchanged(self.path) for file in unsigned)
        return (entry is not None and source == entry.digest) or source == self._inputs[name].digest

    def _remove_old_files(self, new: Entry, old: Entry | None) -> None:
        needed = {self.path / file.path for entry in (new, old) if entry for file in entry.files}
        for path in self._existing_files(new.name, old):
            if path.resolve() in self._sources:
                continue
            if self._is_replaceable(path, new.name, old):
                path.unlink()
            elif path in needed:
                self._back_up(path)

    def _move(self, staged: Path, path: Path, replaceable_digests: Sequence[str] = ()) -> None:
        """Give a staged file its final name. A file that a user has saved there since the last check is backed up."""
        # A temporary name comes first, since a subfolder may be on another disk, where a move is a slow copy.
        with atomic(path, suffix="") as temporary:
            shutil.move(staged, temporary)
            if os.path.lexists(path) and digest_of(path) not in replaceable_digests:
                self._back_up(path)

    def _back_up(self, path: Path) -> None:
        """Move a file to the backup folder. Even --overwrite deletes no file that a user may have written."""
        target = self._backup / path.relative_to(self.path)
        target = next(free for free in _numbered(target) if not os.path.lexists(free))
        if not self._backup.exists():
            say(f"Replaced files that anysize did not write, such as {path}, are moved to {self._backup}.")
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(path, target)

    def _require_no_mixing(self, entries: Iterable[Entry]) -> None:
        """Raise an InputError if the folder has another model's outputs for inputs that are not in this job."""
        if self._policy.overwrite:
            return
        outside_job = [
            entry
            for entry in entries
            if entry.model == self._replaceable_model
            and not self._is_same_input(entry)
            and (entry.has_rows or any(file.is_unchanged(self.path) for file in entry.files))
        ]
        if outside_job:
            cause = (
                f"contains predictions of another model or threshold for {count_of(len(outside_job), 'image')} "
                f"outside this job, such as {outside_job[0].name}, and a folder never mixes two models, "
                "even with --skip-existing"
            )
            remedy = "Choose another --out, or add --overwrite to delete the other model's unedited predictions."
            raise InputError(cause, remedy, self.path)

    def _switch_model(self, record: OutputRecord) -> None:
        """Assign the folder to this job's model, and delete the unedited outputs of the previous model."""
        current = record.get("model")
        if current == self.model:
            self._replaceable_model = None
            return
        if current is not None and current != self._replaceable_model:
            raise self._make_other_job_error()
        entries = record.entries()
        self._require_no_mixing(entries)
        for name, digests in self._tables(record).items():
            if digest_of(self.path / name) in digests:
                (self.path / name).unlink()
        for entry in entries:
            self._remove_unedited_files(entry)
            # The entry of an edited file stays, since it tells training which image the correction belongs to.
            if not self._has_files(entry):
                record.remove(entry.name)
        if entries:
            say(f"Replacing the unedited predictions in {self.path}, which another model or other settings made.")
        record.put("model", self.model)
        record.put(f"labels of {self.model}", self._writer.schema.model_dump(mode="json"))
        self._replaceable_model = None

    def _remove_unedited_files(self, entry: Entry) -> None:
        """Delete an entry's unedited files. Its sidecars stay if an edited file does, which may need them."""
        existing = [file for file in entry.files if os.path.lexists(self.path / file.path)]
        unedited = [file for file in existing if file.is_unchanged(self.path)]
        for file in unedited:
            path = self.path / file.path
            if path.resolve() not in self._sources and (file.role != "sidecar" or unedited == existing):
                path.unlink()

    def _make_other_job_error(self) -> InputError:
        return InputError("is being filled by a job with another model", "Choose another --out.", self.path)

    def _has_files(self, entry: Entry) -> bool:
        return any(os.path.lexists(self.path / file.path) for file in entry.files)

    def _remove_deleted_entries(self, record: OutputRecord) -> None:
        """Remove the entries whose outputs the user deleted, so that they neither reserve a name nor reappear."""
        has_tables = any((self.path / name).exists() for name in self._tables(record))
        listed = {entry.name for entry in record.listed_entries()}
        model = record.get("model")
        for entry in record.entries():
            is_in_tables = entry.has_rows and entry.model == model and (has_tables or entry.name not in listed)
            if not is_in_tables and not self._has_files(entry):
                record.remove(entry.name)
        record.commit()

    def _tables(self, record: OutputRecord) -> dict[str, list[str]]:
        """Return each table's name, with the digests that it may have if it is unedited."""
        return {name: digests for name, digests in record.get("tables", {}).items() if is_inside(name)}

    def _find_table_conflict(self, tables: Mapping[str, list[str]], path: Path) -> Conflict | None:
        name = path.relative_to(self.path).as_posix()
        if not os.path.lexists(path) or digest_of(path) in tables.get(name, ()):
            return None
        return Conflict("edited" if name in tables else "foreign", path)

    def _place_tables(self, record: OutputRecord, staging: Path, staged: Sequence[Path]) -> list[Path]:
        """Move the tables into place. One whose name a user's file has, and is to keep, gets a numbered name."""
        tables, moves = self._tables(record), {}
        for table in staged:
            wanted = self.path / table.relative_to(staging)
            if self._policy.overwrite and self._find_table_conflict(tables, wanted):
                self._back_up(wanted)
            path = next(path for path in _numbered(wanted) if not self._find_table_conflict(tables, path))
            if path != wanted:
                cause = "it was edited or anysize did not write it"
                say(f"{wanted} is kept, because {cause}. The new table is {path.name}.")
            sign(table)
            # The old digest stays valid too, in case this process is killed before the move.
            moves[path] = table, [digest for digest in (digest_of(path), digest_of(table)) if digest]
        # A file that is left over in a folder of tables would be read with the new ones.
        for path in list_table_files([name for name in self._writer.tables if name.endswith("/")], self.path):
            if path not in moves and not self._find_table_conflict(tables, path):
                path.unlink()
        placed = {path.relative_to(self.path).as_posix(): digests for path, (_, digests) in moves.items()}
        record.put("tables", tables | placed)
        record.commit()
        for path, (table, digests) in moves.items():
            self._move(table, path, digests)
        return list(moves)


def _numbered(path: Path) -> Iterable[Path]:
    """Yield `a.csv`, `a.2.csv`, `a.3.csv` and so on."""
    return (path if number == 1 else path.with_suffix(f".{number}{path.suffix}") for number in count(1))
